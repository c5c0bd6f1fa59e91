//! Reads stored events.

use anyhow::Result;
use arrow_array::{Array, Float64Array, Int32Array, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray};

use crate::common::event::{EVENT_COLUMNS, Event, Text};
use crate::common::time::Timestamp;
use crate::store::schema::SOURCE_COLUMN;
use crate::store::{EventFile, SourceId, Store, parquet_io};

/// A text column is `None` if the file does not have it.
pub struct EventBatch {
    timestamps: TimestampMicrosecondArray,
    methods: Option<StringArray>,
    hosts: Option<StringArray>,
    paths: Option<StringArray>,
    queries: Option<StringArray>,
    statuses: Int32Array,
    byte_counts: Int64Array,
    durations_ms: Float64Array,
    fields: Vec<Option<StringArray>>,
    source_ids: Int64Array,
}

/// Reads `file`. Each event's `fields` are those in `field_names`, and are empty where the file has no such column.
pub fn read_event_batches(
    store: &Store,
    file: &EventFile,
    field_names: &[String],
) -> Result<impl Iterator<Item = Result<EventBatch>>> {
    let mut column_names = EVENT_COLUMNS.to_vec();
    column_names.extend(field_names.iter().map(String::as_str));
    column_names.push(SOURCE_COLUMN);
    let batches = parquet_io::read_batches(store, &file.file, &column_names)?;
    Ok(batches.map(|batch| EventBatch::new(&batch?, field_names)))
}

impl EventBatch {
    fn new(batch: &RecordBatch, field_names: &[String]) -> Result<EventBatch> {
        let find_text_column = |name: &str| parquet_io::find_column::<StringArray>(batch, name).cloned();
        Ok(EventBatch {
            timestamps: parquet_io::get_column(batch, "ts")?,
            methods: find_text_column("method"),
            hosts: find_text_column("host"),
            paths: find_text_column("path"),
            queries: find_text_column("query"),
            statuses: parquet_io::get_column(batch, "status")?,
            byte_counts: parquet_io::get_column(batch, "bytes")?,
            durations_ms: parquet_io::get_column(batch, "duration_ms")?,
            fields: field_names.iter().map(|name| find_text_column(name)).collect(),
            source_ids: parquet_io::get_column(batch, SOURCE_COLUMN)?,
        })
    }

    pub fn for_each_event(&self, mut visit_event: impl FnMut(&Event, SourceId)) {
        let mut event = Event::default();
        for row in 0..self.timestamps.len() {
            event.timestamp = Timestamp::from_micros(self.timestamps.value(row));
            event.method = get_text(&self.methods, row);
            event.host = get_text(&self.hosts, row);
            event.path = get_text(&self.paths, row);
            event.query = get_text(&self.queries, row);
            event.status = self.statuses.is_valid(row).then(|| self.statuses.value(row) as u16);
            event.bytes = self.byte_counts.is_valid(row).then(|| self.byte_counts.value(row));
            event.duration_ms = self.durations_ms.is_valid(row).then(|| self.durations_ms.value(row));
            event.fields.clear();
            event.fields.extend(self.fields.iter().map(|column| get_text(column, row)));
            visit_event(&event, SourceId(self.source_ids.value(row)));
        }
    }
}

#[inline]
fn get_text(column: &Option<StringArray>, row: usize) -> Text<'_> {
    column.as_ref().map_or("", |array| array.value(row)).as_bytes().into()
}
