//! Detects data files that differ from what the manifest records.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::panic::AssertUnwindSafe;

use anyhow::{Context, Result};
use arrow_schema::ArrowError;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::errors::ParquetError;
use strum::VariantArray;
use xxhash_rust::xxh3::Xxh3;

use super::schema::Table;
use super::{DataFile, Store};
use crate::common::parallel::map_in_parallel;

const READ_BUFFER_BYTES: usize = 128 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Defect {
    #[error("is missing")]
    Missing,
    #[error("is corrupt: it has {actual} bytes, expected {expected}")]
    WrongSize { actual: u64, expected: u64 },
    #[error("is corrupt: its checksum does not match")]
    WrongChecksum,
    #[error("is corrupt: it is not valid Parquet")]
    InvalidParquet,
}

#[derive(Debug, thiserror::Error)]
#[error("{location} {defect}; run `preheat repair`")]
pub struct CorruptFileError {
    location: String,
    defect: Defect,
}

/// Whether a missing or corrupt file may have caused `error`. A file without a checksum fails only when decoded.
pub fn may_be_corruption(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| cause.is::<CorruptFileError>() || cause.is::<ParquetError>() || cause.is::<ArrowError>())
}

pub(super) fn format_checksum(hash: u64) -> String {
    format!("{hash:016x}")
}

pub(super) fn compute_checksum(mut handle: &File) -> Result<String> {
    let mut hasher = Xxh3::new();
    let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, handle);
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hasher.update(bytes);
        let length = bytes.len();
        reader.consume(length);
    }
    handle.rewind()?;
    Ok(format_checksum(hasher.digest()))
}

/// Decodes every column. The decoder can panic on corrupt input.
pub(super) fn is_valid_parquet(handle: File) -> bool {
    let decode_batches = || -> Result<()> {
        for batch in ParquetRecordBatchReaderBuilder::try_new(handle)?.build()? {
            batch?;
        }
        Ok(())
    };
    matches!(std::panic::catch_unwind(AssertUnwindSafe(decode_batches)), Ok(Ok(())))
}

fn compare_size(file: &DataFile, actual: u64) -> Option<Defect> {
    (actual != file.byte_count).then_some(Defect::WrongSize { actual, expected: file.byte_count })
}

/// How much of a file is checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verification {
    /// Its existence and size, from a listing.
    Size,
    /// Also its checksum, if it has one.
    Checksum,
    /// Also, if it has no checksum, that it can be decoded.
    Complete,
}

pub struct DefectiveFile {
    pub path: String,
    pub defect: Defect,
}

impl Store {
    /// The outer error is a failure to read, which says nothing about the file.
    fn open_and_compare(&self, file: &DataFile) -> Result<Result<File, Defect>> {
        let describe_error = || format!("cannot read {} in {}", file.path, self.description);
        let Some(handle) = self.backend.open_file(&file.path).with_context(describe_error)? else {
            return Ok(Err(Defect::Missing));
        };
        if let Some(defect) = compare_size(file, handle.metadata()?.len()) {
            return Ok(Err(defect));
        }
        if let Some(expected) = &file.checksum
            && compute_checksum(&handle).with_context(describe_error)? != *expected
        {
            return Ok(Err(Defect::WrongChecksum));
        }
        Ok(Ok(handle))
    }

    /// Opens a staged file, or a committed file after checking its size and checksum.
    pub fn open_file(&self, file: &DataFile) -> Result<File> {
        if file.is_staged() {
            return File::open(&file.path).with_context(|| format!("cannot read {}", file.path));
        }
        let build_error = |defect| CorruptFileError { location: self.backend.get_file_location(&file.path), defect };
        Ok(self.open_and_compare(file)?.map_err(build_error)?)
    }

    /// Returns the checksum of the content that `file` has now.
    pub fn compute_file_checksum(&self, file: &DataFile) -> Result<String> {
        compute_checksum(&self.open_file(file)?)
    }

    pub fn find_defects(&self, files: &[&DataFile], verification: Verification) -> Result<Vec<DefectiveFile>> {
        let defects: Vec<Option<Defect>> = if verification == Verification::Size {
            let sizes_by_path = self.list_data_files(Table::VARIANTS)?;
            let find_defect = |file: &&DataFile| match sizes_by_path.get(&file.path) {
                Some(&size) => compare_size(file, size),
                None => Some(Defect::Missing),
            };
            files.iter().map(find_defect).collect()
        } else {
            map_in_parallel(rayon::current_num_threads(), files, |file| {
                let should_decode = verification == Verification::Complete && file.checksum.is_none();
                Ok(match self.open_and_compare(file)? {
                    Err(defect) => Some(defect),
                    Ok(handle) => (should_decode && !is_valid_parquet(handle)).then_some(Defect::InvalidParquet),
                })
            })?
        };
        let results = files.iter().zip(defects);
        Ok(results
            .filter_map(|(file, defect)| Some(DefectiveFile { path: file.path.clone(), defect: defect? }))
            .collect())
    }
}
