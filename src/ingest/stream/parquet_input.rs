//! Presents a Parquet file as JSON lines, so that its columns are mapped like the members of any JSON log.

use std::io::{self, Cursor, Read};

use arrow_array::RecordBatch;
use arrow_schema::ArrowError;
use datafusion::arrow::json::WriterBuilder;
use datafusion::arrow::json::writer::LineDelimited;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};

pub struct ParquetDecoder {
    batches: ParquetRecordBatchReader,
    /// The rows of the current batch.
    lines: Cursor<Vec<u8>>,
}

impl ParquetDecoder {
    /// Copies `input` to an unnamed temporary file, because Parquet's metadata is at its end.
    pub fn new(mut input: impl Read) -> io::Result<ParquetDecoder> {
        let mut file = tempfile::tempfile()?;
        io::copy(&mut input, &mut file)?;
        let batches = ParquetRecordBatchReaderBuilder::try_new(file).and_then(|builder| builder.build());
        Ok(ParquetDecoder { batches: batches.map_err(io::Error::other)?, lines: Cursor::default() })
    }
}

impl Read for ParquetDecoder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.lines.position() == self.lines.get_ref().len() as u64 {
            let Some(batch) = self.batches.next() else { return Ok(0) };
            let lines = batch.and_then(|batch| format_json_lines(&batch));
            self.lines = Cursor::new(lines.map_err(io::Error::other)?);
        }
        self.lines.read(buffer)
    }
}

fn format_json_lines(batch: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    // Explicit nulls give every line the same shape.
    let mut writer = WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
    writer.write(batch)?;
    writer.finish()?;
    Ok(writer.into_inner())
}
