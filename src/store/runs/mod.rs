//! The `runs` table: a row for each command that wrote to the store or to Redis.

mod record;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{Array, ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};

pub use record::*;

use super::schema::Table;
use super::{DataFile, Manifest, Store, parquet_io};
use crate::common::time::Timestamp;

/// An append rewrites the newest file until it has this many rows, and then starts a new file.
const MAX_ROWS_PER_FILE: u64 = 200;

/// The number of files that [`read_recent_records`] reads.
const RECENT_FILE_COUNT: usize = 3;

pub fn append_record(store: &Store, record: &RunRecord) -> Result<()> {
    store.run_transaction(|transaction| {
        let mut last_run_paths = get_last_run_paths(store, &transaction.manifest)?;
        let columns = Table::Runs.get_file_columns(&[]);
        let mut writer = parquet_io::ParquetWriter::new(store, columns.clone(), &[])?;
        let replaced_file = transaction.manifest.runs.pop_if(|file| file.row_count < MAX_ROWS_PER_FILE);
        if let Some(replaced_file) = &replaced_file {
            // Copy the rows without decoding them, so that `counts` retains members that a newer version wrote.
            for batch in read_batches(store, replaced_file)? {
                let get_array = |column: &arrow_schema::Field| match batch.column_by_name(column.name()) {
                    Some(array) => array.clone(),
                    None => arrow_array::new_null_array(column.data_type(), batch.num_rows()),
                };
                writer.write_batch(columns.iter().map(get_array).collect())?;
            }
        }
        writer.write_batch(encode_record(record)?)?;
        let file = transaction.add_file(&writer.finish()?, Table::Runs, &[]);
        for path in last_run_paths.values_mut() {
            if replaced_file.as_ref().is_some_and(|replaced| replaced.path == *path) {
                path.clone_from(&file.path);
            }
        }
        last_run_paths.extend(record.list_index_keys().into_iter().map(|key| (key, file.path.clone())));
        transaction.manifest.last_run_paths = last_run_paths;
        transaction.manifest.runs.push(file);
        Ok(true)
    })
}

/// Returns `manifest.last_run_paths` or, if that is empty, computes it from all records.
fn get_last_run_paths(store: &Store, manifest: &Manifest) -> Result<BTreeMap<String, String>> {
    let mut paths = manifest.last_run_paths.clone();
    if paths.is_empty() {
        for file in &manifest.runs {
            let records = read_records(store, file)?;
            paths.extend(records.iter().flat_map(RunRecord::list_index_keys).map(|key| (key, file.path.clone())));
        }
    }
    Ok(paths)
}

/// Returns the records in the newest [`RECENT_FILE_COUNT`] files, and in those that have the last run of a command or
/// a stage. They are ordered oldest first.
pub fn read_recent_records(store: &Store) -> Result<Vec<RunRecord>> {
    store.read_with_retry(|manifest| {
        let last_run_paths = get_last_run_paths(store, manifest)?;
        let first_recent_index = manifest.runs.len().saturating_sub(RECENT_FILE_COUNT);
        let mut records = Vec::new();
        for (index, file) in manifest.runs.iter().enumerate() {
            if index >= first_recent_index || last_run_paths.values().any(|path| *path == file.path) {
                records.extend(read_records(store, file)?);
            }
        }
        Ok(records)
    })
}

/// Removes from `files`, which are in order of commit, those that an append has rewritten.
pub(super) fn remove_superseded_files(mut files: Vec<DataFile>) -> Vec<DataFile> {
    let newest_file = files.pop();
    files.retain(|file| file.row_count >= MAX_ROWS_PER_FILE);
    files.extend(newest_file);
    files
}

fn read_records(store: &Store, file: &DataFile) -> Result<Vec<RunRecord>> {
    let batches = read_batches(store, file)?;
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(|index| decode_record(batch, index))).collect()
}

/// Returns the newest of `records` in which the load or the replay stage produced a report.
pub fn find_last_load(records: &[RunRecord]) -> Option<&RunRecord> {
    records.iter().rfind(|record| record.counts.load.is_some() || record.counts.replay.is_some())
}

fn read_batches(store: &Store, file: &DataFile) -> Result<Vec<RecordBatch>> {
    let fields = Table::Runs.get_file_columns(&[]);
    let column_names: Vec<&str> = fields.iter().map(|field| field.name().as_str()).collect();
    Ok(parquet_io::read_batches(store, file, &column_names)?.collect::<Result<_, _>>()?)
}

/// Returns a one-row array for each column, in the order of the table's schema.
fn encode_record(record: &RunRecord) -> Result<Vec<ArrayRef>> {
    let encode_text = |text: &str| Arc::new(StringArray::from(vec![text])) as ArrayRef;
    let encode_integer =
        |integer: Option<u64>| Arc::new(Int64Array::from(vec![integer.map(u64::cast_signed)])) as ArrayRef;
    let ingest = record.counts.ingest.as_ref();
    let load = record.counts.load.as_ref();
    Ok(vec![
        Arc::new(TimestampMicrosecondArray::from(vec![record.start_time.timestamp_micros()]).with_timezone("UTC")),
        Arc::new(Float64Array::from(vec![record.duration_seconds])),
        encode_text(&record.command),
        encode_text(&record.host),
        encode_integer(record.generation),
        encode_text(&record.job_digest),
        encode_text(record.outcome.into()),
        encode_integer(ingest.map(|ingest| ingest.line_count)),
        encode_integer(ingest.map(|ingest| ingest.event_count)),
        encode_integer(ingest.map(|ingest| ingest.rejected_line_count)),
        encode_integer(load.map(|load| load.planned_key_count)),
        encode_integer(load.map(|load| load.keys_by_outcome.written)),
        encode_text(&serde_json::to_string(&record.counts)?),
        Arc::new(StringArray::from(vec![record.error.as_deref()])),
    ])
}

fn decode_record(batch: &RecordBatch, row_index: usize) -> Result<RunRecord> {
    let read_text =
        |name| parquet_io::get_column::<StringArray>(batch, name).map(|array| array.value(row_index).to_owned());
    let start_times: TimestampMicrosecondArray = parquet_io::get_column(batch, "started")?;
    let durations: Float64Array = parquet_io::get_column(batch, "seconds")?;
    let generations: Int64Array = parquet_io::get_column(batch, "generation")?;
    let errors = parquet_io::find_column::<StringArray>(batch, "error").filter(|errors| errors.is_valid(row_index));
    let outcome = read_text("outcome")?;
    Ok(RunRecord {
        start_time: Timestamp::from_micros(start_times.value(row_index)).to_datetime(),
        duration_seconds: durations.value(row_index),
        command: read_text("command")?,
        host: read_text("host")?,
        job_digest: read_text("job_digest")?,
        generation: generations.is_valid(row_index).then(|| generations.value(row_index).cast_unsigned()),
        outcome: outcome.parse().ok().with_context(|| format!("unknown value `{outcome}` in `runs.outcome`"))?,
        counts: serde_json::from_str(&read_text("counts")?).context("invalid JSON in `runs.counts`")?,
        error: errors.map(|errors| errors.value(row_index).to_owned()),
    })
}
