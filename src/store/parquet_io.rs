//! The Parquet settings, reader and writer that all tables share.

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{Field, Schema, SchemaRef};
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use xxhash_rust::xxh3::Xxh3;

use super::backend::local::build_private_options;
use super::integrity::format_checksum;
use super::{DataFile, Store};

/// The number of rows in a record batch, for both reading and writing.
pub const BATCH_ROW_COUNT: usize = 8192;
const MAX_PAGE_ROWS: usize = 1 << 16;
const MAX_ROW_GROUP_ROWS: usize = 1 << 18;

/// `encodings` maps column names to encodings. Other columns are dictionary-encoded.
pub fn build_writer_properties(encodings: &[(&str, Encoding)]) -> WriterPropertiesBuilder {
    let mut builder = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true)
        .set_write_batch_size(BATCH_ROW_COUNT)
        .set_data_page_row_count_limit(MAX_PAGE_ROWS)
        .set_max_row_group_row_count(Some(MAX_ROW_GROUP_ROWS));
    for &(name, encoding) in encodings {
        builder = builder.set_column_dictionary_enabled(name.into(), false).set_column_encoding(name.into(), encoding);
        if matches!(encoding, Encoding::DELTA_BINARY_PACKED | Encoding::DELTA_LENGTH_BYTE_ARRAY) {
            builder = builder.set_column_compression(name.into(), Compression::UNCOMPRESSED);
        }
    }
    builder
}

/// Closes its file on each flush, because a scan can write thousands of files at once, one for each day.
pub struct FileAppender {
    path: String,
    file: Option<std::fs::File>,
    hasher: Xxh3,
}

impl FileAppender {
    pub fn new(path: &str) -> FileAppender {
        FileAppender { path: path.into(), file: None, hasher: Xxh3::new() }
    }

    /// Returns the checksum of the bytes written so far.
    pub fn get_checksum(&self) -> String {
        format_checksum(self.hasher.digest())
    }
}

impl Write for FileAppender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = match &mut self.file {
            Some(file) => file.write(bytes),
            closed => closed.insert(build_private_options().append(true).open(&self.path)?).write(bytes),
        }?;
        self.hasher.update(&bytes[..length]);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file = None;
        Ok(())
    }
}

/// Writes one staged file.
pub struct ParquetWriter {
    writer: ArrowWriter<FileAppender>,
    schema: SchemaRef,
    file: DataFile,
}

impl ParquetWriter {
    /// `columns` come from `Table::get_file_columns`. See [`build_writer_properties`] for `encodings`.
    pub fn new(store: &Store, columns: Vec<Field>, encodings: &[(&str, Encoding)]) -> Result<Self> {
        let path = store.create_staging_path()?;
        let schema = Arc::new(Schema::new(columns));
        let properties = build_writer_properties(encodings).build();
        let writer = ArrowWriter::try_new(FileAppender::new(&path), schema.clone(), Some(properties))?;
        Ok(Self { writer, schema, file: DataFile { path, ..DataFile::default() } })
    }

    pub fn write_batch(&mut self, arrays: Vec<ArrayRef>) -> Result<()> {
        let batch = RecordBatch::try_new(self.schema.clone(), arrays)?;
        self.file.row_count += batch.num_rows() as u64;
        Ok(self.writer.write(&batch)?)
    }

    pub fn finish(mut self) -> Result<DataFile> {
        self.writer.finish()?;
        self.file.byte_count = self.writer.bytes_written() as u64;
        self.file.checksum = Some(self.writer.inner().get_checksum());
        Ok(self.file)
    }
}

/// Reads those of `column_names` that `file` has. Names are case-insensitive.
pub fn read_batches(store: &Store, file: &DataFile, column_names: &[&str]) -> Result<ParquetRecordBatchReader> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(store.open_file(file)?)
        .with_context(|| format!("{} is corrupt; run `preheat repair`", store.backend.get_file_location(&file.path)))?;
    let is_selected = |field: &Field| column_names.iter().any(|name| name.eq_ignore_ascii_case(field.name()));
    let fields = builder.schema().fields();
    let selected_indexes = (0..fields.len()).filter(|&index| is_selected(&fields[index]));
    let projection = ProjectionMask::roots(builder.parquet_schema(), selected_indexes);
    Ok(builder.with_projection(projection).with_batch_size(BATCH_ROW_COUNT).build()?)
}

/// Returns `None` if `batch` has no column `name` of array type `A`.
pub fn find_column<'b, A: 'static>(batch: &'b RecordBatch, name: &str) -> Option<&'b A> {
    let index = batch.schema_ref().fields().iter().position(|field| field.name().eq_ignore_ascii_case(name))?;
    batch.column(index).as_any().downcast_ref()
}

pub fn get_column<A: Clone + 'static>(batch: &RecordBatch, name: &str) -> Result<A> {
    find_column::<A>(batch, name)
        .cloned()
        .with_context(|| format!("a Parquet file has no column `{name}` of the expected type"))
}
