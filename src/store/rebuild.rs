//! Rebuilds a missing, corrupt or outdated manifest from the `events` and `runs` files.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use strum::VariantArray;

use super::events::{hash_event, read_event_batches};
use super::integrity::{compute_checksum, is_valid_parquet};
use super::schema::Table;
use super::transaction::parse_file_version;
use super::{DataFile, EventFile, FORMAT_VERSION, Manifest, ManifestDefect, Store, runs};
use crate::common::time::{DAY, Timestamp};

pub struct RebuiltManifest {
    /// What was wrong with the previous manifest.
    pub defect: ManifestDefect,
    /// The paths of the files that cannot be decoded.
    pub unreadable_paths: Vec<String>,
}

/// An event file, with the sorted hashes of its events and their source ids.
struct HashedFile {
    events: EventFile,
    hashes: Vec<u64>,
}

/// Returns `None`, and changes nothing, unless the manifest at `location` needs to be rebuilt.
///
/// The new manifest has no checkpoints and no derived tables. All its sources are unmatched.
pub fn rebuild_defective_manifest(location: &str) -> Result<Option<RebuiltManifest>> {
    let store = Store::open_backend(location)?;
    let Some(defect) = find_manifest_defect(&store)? else { return Ok(None) };
    let versions = store.list_data_files(Table::VARIANTS)?.into_keys().filter_map(|path| parse_file_version(&path));
    let version = versions.max().unwrap_or(0) + 1;
    let mut manifest = Manifest { format: FORMAT_VERSION, version, ..Manifest::default() };

    let mut event_files = Vec::new();
    for file in list_readable_files(&store, Table::Events, &mut manifest.quarantined)? {
        event_files.push(describe_event_file(&store, file)?);
    }
    event_files.sort_by_key(|events| events.oldest);
    for day_files in event_files.chunk_by(|left, right| left.oldest.truncate_to(DAY) == right.oldest.truncate_to(DAY)) {
        manifest.events.extend(remove_superseded_files(&store, day_files)?);
    }
    manifest.unmatched_source_ids = manifest.events.iter().flat_map(|file| &file.source_ids).copied().collect();
    manifest.runs = runs::remove_superseded_files(list_readable_files(&store, Table::Runs, &mut manifest.quarantined)?);

    store.backend.overwrite_manifest(manifest.clone()).with_context(|| store.describe_write_error())?;
    let unreadable_paths = manifest.quarantined.into_iter().map(|file| file.path).collect();
    Ok(Some(RebuiltManifest { defect, unreadable_paths }))
}

fn find_manifest_defect(store: &Store) -> Result<Option<ManifestDefect>> {
    match store.check_manifest() {
        Ok(()) => Ok(None),
        Err(error) => error.downcast_ref::<ManifestDefect>().copied().map(Some).ok_or(error),
    }
}

/// Returns the files of `table` in order of commit, and adds those that cannot be decoded to `unreadable_files`.
fn list_readable_files(store: &Store, table: Table, unreadable_files: &mut Vec<DataFile>) -> Result<Vec<DataFile>> {
    let mut files = Vec::new();
    for (path, byte_count) in store.list_data_files(&[table])? {
        let mut file = DataFile { path, byte_count, ..DataFile::default() };
        let handle = store.open_file(&file)?;
        file.checksum = Some(compute_checksum(&handle)?);
        if is_valid_parquet(handle.try_clone()?) {
            let reader = ParquetRecordBatchReaderBuilder::try_new(handle)?;
            file.row_count = reader.metadata().file_metadata().num_rows().cast_unsigned();
            files.push(file);
        } else {
            unreadable_files.push(file);
        }
    }
    files.sort_by_key(|file| parse_file_version(&file.path));
    Ok(files)
}

fn describe_event_file(store: &Store, file: DataFile) -> Result<EventFile> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(store.open_file(&file)?)?;
    let standard_columns = Table::Events.get_file_columns(&[]);
    let mut fields: Vec<String> = reader.schema().fields().iter().map(|field| field.name().clone()).collect();
    fields.retain(|name| standard_columns.iter().all(|column| column.name() != name));

    let stored_names = BTreeSet::from_iter(fields.clone());
    let initial = EventFile { file, fields, stored_names, oldest: Timestamp::MAX, ..EventFile::default() };
    let mut events = initial.clone();
    for batch in read_event_batches(store, &initial, &[])? {
        batch?.for_each_event(|event, source_id| {
            events.oldest = events.oldest.min(event.timestamp);
            events.newest = events.newest.max(event.timestamp);
            events.source_ids.insert(source_id);
        });
    }
    Ok(events)
}

/// Removes each file whose events another file has too. A rewrite leaves such a file until orphans are deleted.
fn remove_superseded_files(store: &Store, day_files: &[EventFile]) -> Result<Vec<EventFile>> {
    let mut hashed_files = Vec::new();
    for events in day_files {
        let mut hashes = Vec::new();
        for batch in read_event_batches(store, events, &events.fields)? {
            batch?.for_each_event(|event, source_id| hashes.push(hash_event(event) ^ source_id.0.cast_unsigned()));
        }
        hashes.sort_unstable();
        hashed_files.push(HashedFile { events: events.clone(), hashes });
    }
    hashed_files.sort_by_key(|file| std::cmp::Reverse(file.hashes.len()));
    let mut retained: Vec<HashedFile> = Vec::new();
    for file in hashed_files {
        if !retained.iter().any(|larger| is_subsequence(&file.hashes, &larger.hashes)) {
            retained.push(file);
        }
    }
    Ok(retained.into_iter().map(|file| file.events).collect())
}

fn is_subsequence(shorter: &[u64], longer: &[u64]) -> bool {
    let mut remaining = longer.iter();
    shorter.iter().all(|hash| remaining.any(|other| other == hash))
}
