//! Writes events to one staged file for each UTC day. Each thread encodes its own row groups, and appends them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use arrow_array::types::{Float64Type, Int32Type, Int64Type};
use arrow_array::{ArrayRef, Int64Array, TimestampMicrosecondArray};
use arrow_schema::{Schema, SchemaRef};
use parking_lot::Mutex;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::Encoding;
use parquet::file::properties::EnabledStatistics;
use parquet::file::writer::SerializedFileWriter;

use crate::common::event::Event;
use crate::common::time::{DAY, Timestamp};
use crate::store::builders::{DictionaryColumnBuilder, NumberColumnBuilder, StringColumnBuilder, take_values};
use crate::store::parquet_io::{FileAppender, build_writer_properties};
use crate::store::schema::{SOURCE_COLUMN, Table};
use crate::store::{DataFile, EventFile, SourceId, Store};

/// A day's buffer is written once it has this many rows.
const ROW_GROUP_ROWS: usize = 1 << 16;
/// The limit on one `EventWriter`'s buffers, for all days together.
const MAX_BUFFERED_BYTES: usize = 16 << 20;
/// The size of one row's timestamp, status, byte count, duration and source id.
const NUMERIC_BYTES_PER_ROW: usize = 8 + 4 + 8 + 8 + 8;

const ENCODINGS: [(&str, Encoding); 6] = [
    ("ts", Encoding::PLAIN),
    ("path", Encoding::PLAIN),
    ("query", Encoding::PLAIN),
    ("bytes", Encoding::DELTA_BINARY_PACKED),
    ("duration_ms", Encoding::PLAIN),
    // Nearly constant, and zstd compresses that faster than the delta encoder does.
    (SOURCE_COLUMN, Encoding::PLAIN),
];

/// The staged files that several `EventWriter`s share.
pub struct EventFileSet<'s> {
    store: &'s Store,
    schema: SchemaRef,
    /// The metadata of a file with no rows.
    empty_metadata: EventFile,
    files_by_day: Mutex<BTreeMap<Timestamp, Arc<DayFile>>>,
}

struct DayFile {
    column_writer_factory: ArrowRowGroupWriterFactory,
    output: Mutex<DayOutput>,
}

struct DayOutput {
    writer: SerializedFileWriter<FileAppender>,
    metadata: EventFile,
}

impl<'s> EventFileSet<'s> {
    pub fn new(store: &'s Store, field_names: &[String], stored_names: &BTreeSet<String>) -> EventFileSet<'s> {
        let empty_metadata = EventFile {
            fields: field_names.into(),
            stored_names: stored_names.clone(),
            oldest: Timestamp::MAX,
            ..EventFile::default()
        };
        let schema = Arc::new(Schema::new(Table::Events.get_file_columns(field_names)));
        EventFileSet { store, schema, empty_metadata, files_by_day: Mutex::default() }
    }

    pub fn create_writer(&self) -> EventWriter<'_> {
        EventWriter { file_set: self, buffers: Vec::new(), current_index: 0 }
    }

    fn get_or_create_file(&self, day_start: Timestamp) -> Result<Arc<DayFile>> {
        let mut files_by_day = self.files_by_day.lock();
        if let Some(file) = files_by_day.get(&day_start) {
            return Ok(file.clone());
        }
        // `ts` is delta-encoded here rather than in `ENCODINGS`, where that would disable its compression.
        let properties = build_writer_properties(&ENCODINGS)
            .set_column_encoding("ts".into(), Encoding::DELTA_BINARY_PACKED)
            .set_column_statistics_enabled("ts".into(), EnabledStatistics::Chunk)
            .build();
        let path = self.store.create_staging_path()?;
        let arrow_writer = ArrowWriter::try_new(FileAppender::new(&path), self.schema.clone(), Some(properties))?;
        let (writer, column_writer_factory) = arrow_writer.into_serialized_writer()?;
        let metadata = EventFile { file: DataFile { path, ..DataFile::default() }, ..self.empty_metadata.clone() };
        let file = Arc::new(DayFile { column_writer_factory, output: Mutex::new(DayOutput { writer, metadata }) });
        files_by_day.insert(day_start, file.clone());
        Ok(file)
    }

    /// Empties `buffer` into a row group of its day's file.
    fn write_row_group(&self, buffer: &mut DayBuffer) -> Result<()> {
        let Some(&first_micros) = buffer.timestamps.first() else { return Ok(()) };
        let row_count = buffer.timestamps.len();
        let oldest_micros = buffer.timestamps.iter().copied().fold(first_micros, i64::min);
        let newest_micros = buffer.timestamps.iter().copied().fold(first_micros, i64::max);
        let source_ids: BTreeSet<_> = buffer.source_ids.chunk_by(i64::eq).map(|chunk| SourceId(chunk[0])).collect();

        let file = self.get_or_create_file(buffer.day_start)?;
        // Encoding is most of the work, so it precedes the lock.
        let chunks = self.encode_columns(&file, buffer.take_arrays()?)?;
        let DayOutput { writer, metadata } = &mut *file.output.lock();
        let mut row_group = writer.next_row_group()?;
        for chunk in chunks {
            chunk.append_to_row_group(&mut row_group)?;
        }
        row_group.close()?;
        writer.flush()?;

        metadata.oldest = metadata.oldest.min(Timestamp::from_micros(oldest_micros));
        metadata.newest = metadata.newest.max(Timestamp::from_micros(newest_micros));
        metadata.file.row_count += row_count as u64;
        metadata.source_ids.extend(source_ids);
        Ok(())
    }

    fn encode_columns(&self, file: &DayFile, arrays: Vec<ArrayRef>) -> Result<Vec<ArrowColumnChunk>> {
        let column_writers = file.column_writer_factory.create_column_writers(0)?;
        let mut chunks = Vec::new();
        for ((mut column_writer, field), array) in column_writers.into_iter().zip(self.schema.fields()).zip(arrays) {
            for leaf in compute_leaves(field, &array)? {
                column_writer.write(&leaf)?;
            }
            chunks.push(column_writer.close()?);
        }
        Ok(chunks)
    }

    /// Writes each file's footer. Flush every writer first.
    pub fn finish(&self) -> Result<Vec<EventFile>> {
        let files_by_day = std::mem::take(&mut *self.files_by_day.lock());
        let mut finished_files = Vec::new();
        for file in files_by_day.into_values() {
            let DayOutput { writer, metadata } = &mut *file.output.lock();
            writer.finish()?;
            metadata.file.byte_count = writer.bytes_written() as u64;
            metadata.file.checksum = Some(writer.inner().get_checksum());
            finished_files.push(metadata.clone());
        }
        Ok(finished_files)
    }
}

/// Buffers one thread's events.
pub struct EventWriter<'f> {
    file_set: &'f EventFileSet<'f>,
    /// Sorted by day.
    buffers: Vec<DayBuffer>,
    /// The buffer that the last event went to. Removing a buffer can invalidate it, so `push` checks it.
    current_index: usize,
}

impl EventWriter<'_> {
    /// Stores `stored_query` in place of `event.query`.
    #[inline(always)]
    pub fn push(&mut self, event: &Event, stored_query: &[u8], source_id: SourceId) {
        let is_same_day = |buffer: &DayBuffer| (buffer.day_start..buffer.day_start + DAY).contains(&event.timestamp);
        if !self.buffers.get(self.current_index).is_some_and(is_same_day) {
            self.select_buffer(event.timestamp.truncate_to(DAY));
        }
        let buffer = &mut self.buffers[self.current_index];
        let row = buffer.timestamps.len();
        buffer.timestamps.push(event.timestamp.as_micros());
        buffer.methods.set_text(row, &event.method);
        buffer.hosts.set_text(row, &event.host);
        buffer.paths.push(&event.path);
        buffer.queries.push(stored_query);
        buffer.statuses.set_number(row, event.status.map(i32::from));
        buffer.byte_counts.set_number(row, event.bytes);
        buffer.durations_ms.set_number(row, event.duration_ms);
        for (column, text) in buffer.fields.iter_mut().zip(&event.fields) {
            column.push(text);
        }
        buffer.source_ids.push(source_id.0);
    }

    fn select_buffer(&mut self, day_start: Timestamp) {
        self.current_index = match self.buffers.binary_search_by_key(&day_start, |buffer| buffer.day_start) {
            Ok(index) => index,
            Err(index) => {
                let fields = vec![StringColumnBuilder::default(); self.file_set.empty_metadata.fields.len()];
                self.buffers.insert(index, DayBuffer { day_start, fields, ..DayBuffer::default() });
                index
            }
        };
    }

    /// Writes the largest buffer while it has `ROW_GROUP_ROWS` rows or the total exceeds `MAX_BUFFERED_BYTES`.
    pub fn flush_if_full(&mut self) -> Result<()> {
        while let Some(largest) = (0..self.buffers.len()).max_by_key(|&index| self.buffers[index].get_buffered_bytes())
        {
            if self.buffers[largest].timestamps.len() >= ROW_GROUP_ROWS {
                self.file_set.write_row_group(&mut self.buffers[largest])?;
            } else if self.buffers.iter().map(DayBuffer::get_buffered_bytes).sum::<usize>() > MAX_BUFFERED_BYTES {
                self.file_set.write_row_group(&mut self.buffers.remove(largest))?;
            } else {
                break;
            }
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        self.buffers.drain(..).try_for_each(|mut buffer| self.file_set.write_row_group(&mut buffer))
    }
}

/// The unwritten rows of one day.
#[derive(Default)]
struct DayBuffer {
    day_start: Timestamp,
    timestamps: Vec<i64>,
    methods: DictionaryColumnBuilder,
    hosts: DictionaryColumnBuilder,
    paths: StringColumnBuilder,
    queries: StringColumnBuilder,
    statuses: NumberColumnBuilder<Int32Type>,
    byte_counts: NumberColumnBuilder<Int64Type>,
    durations_ms: NumberColumnBuilder<Float64Type>,
    fields: Vec<StringColumnBuilder>,
    source_ids: Vec<i64>,
}

impl DayBuffer {
    fn get_buffered_bytes(&self) -> usize {
        let text_columns = self.fields.iter().chain([&self.paths, &self.queries]);
        let text_bytes: usize = text_columns.map(StringColumnBuilder::get_buffered_bytes).sum();
        let dictionary_bytes = self.methods.get_buffered_bytes() + self.hosts.get_buffered_bytes();
        NUMERIC_BYTES_PER_ROW * self.timestamps.len() + dictionary_bytes + text_bytes
    }

    /// Empties the buffer into arrays, in the order of `Table::get_file_columns`.
    fn take_arrays(&mut self) -> Result<Vec<ArrayRef>> {
        let row_count = self.timestamps.len();
        let mut arrays: Vec<ArrayRef> = vec![
            Arc::new(TimestampMicrosecondArray::from(take_values(&mut self.timestamps)).with_timezone("UTC")),
            self.methods.take_array(row_count)?,
            self.hosts.take_array(row_count)?,
            self.paths.take_nullable_array()?,
            self.queries.take_nullable_array()?,
            Arc::new(self.statuses.take_array(row_count)),
            Arc::new(self.byte_counts.take_array(row_count)),
            Arc::new(self.durations_ms.take_array(row_count)),
        ];
        for column in &mut self.fields {
            arrays.push(column.take_nullable_array()?);
        }
        arrays.push(Arc::new(Int64Array::from(take_values(&mut self.source_ids))));
        Ok(arrays)
    }
}
