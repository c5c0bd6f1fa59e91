use super::*;

/// The `counts` column of a `run`, as version 0.1.0 stored it.
const RELEASED_COUNTS: &str = include_str!("released_counts.json");

#[test]
fn released_counts_serialize_to_identical_json() {
    let counts: StageCounts = serde_json::from_str(RELEASED_COUNTS).unwrap();
    assert_eq!(counts.load.as_ref().unwrap().keys_by_outcome.negative_cached, 3);
    assert_eq!(serde_json::to_string(&counts).unwrap(), RELEASED_COUNTS.trim_end());
}

#[test]
fn appended_records_are_read_back_in_order() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::create(directory.path().join("store").to_str().unwrap()).unwrap();
    let completed = RunRecord {
        start_time: "2026-03-01T04:00:00.123456Z".parse().unwrap(),
        duration_seconds: 1.5,
        command: "run".into(),
        host: "web1".into(),
        job_digest: "digest".into(),
        generation: Some(1),
        outcome: RunOutcome::Warning,
        counts: serde_json::from_str(RELEASED_COUNTS).unwrap(),
        error: Some("disk full".into()),
    };
    let locked_out = RunRecord { command: "load".into(), outcome: RunOutcome::LockHeld, ..RunRecord::default() };
    append_record(&store, &completed).unwrap();
    append_record(&store, &locked_out).unwrap();

    let records = read_recent_records(&store).unwrap();
    assert_eq!(find_last_load(&records), Some(&completed));
    assert_eq!(records, [completed, locked_out]);
}

#[test]
fn last_load_is_read_after_many_later_runs() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::create(directory.path().join("store").to_str().unwrap()).unwrap();
    let counts = StageCounts { load: Some(LoadCounts::default()), ..StageCounts::default() };
    let load = RunRecord { command: "load".into(), outcome: RunOutcome::Success, counts, ..RunRecord::default() };
    let ingest = RunRecord { command: "ingest".into(), outcome: RunOutcome::Success, ..RunRecord::default() };
    append_record(&store, &load).unwrap();
    for _ in 0..=RECENT_FILE_COUNT {
        append_record(&store, &ingest).unwrap();
        let mark_file_full = |transaction: &mut crate::store::ManifestTransaction| {
            transaction.manifest.runs.last_mut().unwrap().row_count = MAX_ROWS_PER_FILE;
            Ok(true)
        };
        store.run_transaction(mark_file_full).unwrap();
    }
    assert_eq!(store.read_manifest().unwrap().runs.len(), RECENT_FILE_COUNT + 1);
    assert_eq!(find_last_load(&read_recent_records(&store).unwrap()), Some(&load));
}
