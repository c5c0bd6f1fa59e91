use super::*;
use crate::store::runs::{IngestCounts, KeyOutcomeCounts, LoadCounts, RunOutcome, StageCounts};

fn build_load_record(outcome: RunOutcome, start_epoch_seconds: i64) -> RunRecord {
    let keys_by_outcome = KeyOutcomeCounts { replaced: 7, ..KeyOutcomeCounts::default() };
    let load = LoadCounts { keys_by_outcome, ..LoadCounts::default() };
    RunRecord {
        start_time: chrono::DateTime::from_timestamp(start_epoch_seconds, 0).unwrap(),
        command: "load".into(),
        outcome,
        counts: StageCounts { load: Some(load), ..StageCounts::default() },
        ..RunRecord::default()
    }
}

#[track_caller]
fn assert_has_line(text: &str, expected: &str) {
    assert!(text.lines().any(|line| line == expected), "no `{expected}` in:\n{text}");
}

#[test]
fn label_values_are_escaped() {
    let text = format_metrics("a\"b\\c\nd", &[build_load_record(RunOutcome::Success, 0)]).unwrap();
    assert_has_line(&text, r#"preheat_last_run_exit_code{name="a\"b\\c\nd",command="load"} 0"#);
}

#[test]
fn failed_run_retains_last_success_timestamp() {
    let runs = [build_load_record(RunOutcome::Warning, 100), build_load_record(RunOutcome::Failure, 200)];
    let text = format_metrics("shop", &runs).unwrap();
    assert_has_line(&text, r#"preheat_last_success_timestamp_seconds{name="shop",stage="load"} 100"#);
    assert_has_line(&text, r#"preheat_last_run_timestamp_seconds{name="shop",command="load"} 200"#);
    assert_has_line(&text, r#"preheat_last_run_exit_code{name="shop",command="load"} 1"#);
}

#[test]
fn replaced_line_count_does_not_overwrite_replaced_key_count() {
    let ingest = IngestCounts { replaced_line_count: 1, ..IngestCounts::default() };
    let counts = StageCounts { ingest: Some(ingest), ..StageCounts::default() };
    let ingest_record = RunRecord { command: "ingest".into(), counts, ..RunRecord::default() };
    let text = format_metrics("shop", &[build_load_record(RunOutcome::Success, 0), ingest_record]).unwrap();
    assert_has_line(&text, r#"preheat_load_keys{name="shop",outcome="replaced"} 7"#);
}
