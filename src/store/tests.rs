use std::collections::BTreeSet;

use serde_json::json;
use tempfile::TempDir;

use super::events::{EventFileSet, read_event_batches};
use super::schema::Table;
use super::*;
use crate::common::event::Event;
use crate::common::time::{DAY, Timestamp};

fn create_store(directory: &TempDir) -> Store {
    Store::create(directory.path().to_str().unwrap()).unwrap()
}

fn stage_file(store: &Store) -> DataFile {
    let path = store.create_staging_path().unwrap();
    std::fs::write(&path, "content").unwrap();
    DataFile { path, ..DataFile::default() }
}

/// Commits a manifest whose `runs` table is one new file, and returns that file.
fn replace_runs_file(store: &Store) -> DataFile {
    let staged_file = stage_file(store);
    let replace_runs = |transaction: &mut ManifestTransaction| {
        transaction.manifest.runs = vec![transaction.add_file(&staged_file, Table::Runs, &[])];
        Ok(true)
    };
    store.run_transaction(replace_runs).unwrap();
    store.read_manifest().unwrap().runs.remove(0)
}

#[test]
fn format_1_manifest_round_trips_with_every_member() {
    let stored = json!({
        "format": 1, "version": 7, "commits": ["ab"], "generations": [], "counted": {"product": "cd"},
        "events": [{"path": "e", "rows": 1, "bytes": 2, "oldest": 3, "newest": 4, "fields": ["f"], "kept": ["?k"],
                    "sources": [5]}],
        "counts": [{"path": "c", "rows": 1, "bytes": 2, "cache": "product", "period": 3, "hits": 4, "newest": 5}],
        "hot": [{"path": "h", "rows": 1, "bytes": 2, "cache": "product", "period": 3, "from": "ef",
                 "skew": {"keys": 1, "hits": 2, "hot_keys": 3, "hot_hits": 4}}],
        "runs": [{"path": "r", "rows": 1, "bytes": 2}],
        "sources": [{"id": 5, "head": 6, "open_head": 7, "length": 8, "lines": 9, "marks": "0123abcd", "end": 10,
                     "tail": {"id": 11, "length": 12}, "header": "date time", "stamps": [13], "newest": 14}],
        "hosts": {"web1": {"newest": 1, "regular": true}},
    });
    let manifest = Manifest::parse(stored.to_string().as_bytes()).unwrap();
    assert_eq!(serde_json::to_value(manifest).unwrap(), stored);
}

#[test]
fn newer_format_is_distinguished_from_corrupt_manifest() {
    let get_message = |json: &str| Manifest::parse(json.as_bytes()).unwrap_err().to_string();
    assert!(get_message(r#"{"format": 2}"#).contains("upgrade preheat"));
    assert!(get_message(r#"{"format": 1, "ver"#).contains("is corrupt"));
}

#[test]
fn declined_and_failed_transactions_leave_manifest_unchanged() {
    let directory = TempDir::new().unwrap();
    let store = create_store(&directory);
    store.run_transaction(|_| Ok(false)).unwrap();
    store.run_transaction(|_| bail!("injected failure")).unwrap_err();
    assert_eq!(store.read_manifest().unwrap().version, 1);
}

#[test]
fn partition_values_are_escaped_in_file_path() {
    let mut transaction = ManifestTransaction::begin(Manifest::default());
    let path = transaction.add_file(&DataFile::default(), Table::Counts, &["a/b c", "2026-03-01"]).path;
    assert!(path.starts_with("counts/cache=a%2Fb%20c/period=2026-03-01/1-"), "{path}");
    assert_eq!(transaction::parse_file_version(&path), Some(1));
}

#[test]
fn close_deletes_only_unlisted_data_files() {
    let directory = TempDir::new().unwrap();
    let store = create_store(&directory);
    let replaced_file = replace_runs_file(&store);
    let listed_file = replace_runs_file(&store);
    let user_file = directory.path().join("runs/1-export.parquet");
    std::fs::write(&user_file, "content").unwrap();
    store.close().unwrap();
    assert!(!directory.path().join(replaced_file.path).exists());
    assert!(directory.path().join(listed_file.path).exists());
    assert!(user_file.exists());
}

#[test]
fn failed_read_is_retried_only_after_manifest_changes() {
    let directory = TempDir::new().unwrap();
    let store = create_store(&directory);
    let mut versions = Vec::new();
    let result: Result<()> = store.read_with_retry(|manifest| {
        versions.push(manifest.version);
        if manifest.version == 1 {
            replace_runs_file(&store);
        }
        bail!("injected failure")
    });
    assert!(result.is_err());
    assert_eq!(versions, [1, 2]);
}

#[test]
fn events_round_trip_in_one_file_per_day() {
    let directory = TempDir::new().unwrap();
    let store = create_store(&directory);
    let field_names = ["tenant".to_owned()];
    let full_event = Event {
        timestamp: Timestamp::from_micros(5),
        method: b"GET".into(),
        host: b"shop.example".into(),
        path: b"/p/1".into(),
        query: b"page=2".into(),
        status: Some(200),
        bytes: Some(0),
        duration_ms: Some(1.5),
        fields: vec![b"acme".into()],
    };
    let empty_event = Event { timestamp: Timestamp::EPOCH + DAY, fields: vec![b"".into()], ..Event::default() };
    let source_id = SourceId::generate();
    let file_set = EventFileSet::new(&store, &field_names, &BTreeSet::new());
    let mut writer = file_set.create_writer();
    writer.push(&empty_event, b"", source_id);
    writer.push(&full_event, &full_event.query, source_id);
    writer.flush().unwrap();

    let files = file_set.finish().unwrap();
    assert_eq!(files.len(), 2);
    for (file, expected) in files.iter().zip([full_event, empty_event]) {
        let mut actual = Vec::new();
        for batch in read_event_batches(&store, file, &field_names).unwrap() {
            batch.unwrap().for_each_event(|event, source_id| actual.push(format!("{event:?} {source_id:?}")));
        }
        assert_eq!(actual, [format!("{expected:?} {source_id:?}")]);
        assert_eq!([file.oldest, file.newest], [expected.timestamp; 2]);
        assert_eq!(file.source_ids, BTreeSet::from([source_id]));
    }
}
