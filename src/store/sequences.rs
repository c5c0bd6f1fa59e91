//! The `sequences` table: a short hash of each event, in the order of its log. It reveals where two logs overlap.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use arrow_array::{ArrayRef, BinaryArray, Int64Array};
use parking_lot::Mutex;
use parquet::basic::Encoding;
use serde::{Deserialize, Serialize};

use super::parquet_io::{self, BATCH_ROW_COUNT, ParquetWriter};
use super::schema::Table;
use super::{DataFile, ManifestTransaction, SourceId, Store};
use crate::common::event::Event;
use crate::common::time::Timestamp;

/// Files are small, so that a search in a short time range reads little.
const MAX_EVENTS_PER_FILE: usize = 1 << 20;
/// Files are merged when this many are in one size tier. It is also the ratio between tiers.
const COMPACTION_FILE_COUNT: usize = 6;
const SMALLEST_TIER_BYTES: u64 = 16 << 10;
const MAX_COMPACTED_FILE_BYTES: u64 = 512 << 10;

/// From the lowest bit: 16 bits of a hash of the whole event, 7 of a hash that excludes its time and duration, and a
/// flag for an event that was not stored because another log had it. The computation is part of the stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EventHash(u32);

impl EventHash {
    const BYTES: usize = 3;
    const DUPLICATE_FLAG: u32 = 1 << 23;

    #[inline(always)]
    pub fn from_event(event: &Event) -> EventHash {
        let mut request = 0;
        for text in [&event.path, &event.query, &event.host] {
            if !text.is_empty() {
                request = mix_text(request, text);
            }
        }
        if event.path.is_empty() {
            request = event.fields.iter().fold(request, |hash, field| mix_text(hash, field));
        }
        // After the text, so that consecutive ids do not get classes in a recurring arithmetic progression.
        let response = u64::from(event.status.unwrap_or(0)) << 48 ^ event.bytes.unwrap_or(0).cast_unsigned();
        request = mix_word(request, response);
        let timing = event.timestamp.as_micros().cast_unsigned() ^ event.duration_ms.map_or(0, f64::to_bits);
        let whole = mix_word(request, timing);
        EventHash(((request >> 57) << 16 | whole >> 48) as u32)
    }

    /// Equal events have equal identities.
    #[inline]
    pub fn get_identity(self) -> u32 {
        self.0 & !EventHash::DUPLICATE_FLAG
    }

    /// Returns a number below 128 that is equal for repetitions of a request, such as a health check.
    pub fn get_request_class(self) -> u32 {
        self.get_identity() >> 16
    }

    #[inline]
    pub fn is_duplicate(self) -> bool {
        self.0 & EventHash::DUPLICATE_FLAG != 0
    }

    #[inline]
    pub fn with_duplicate_flag(self, is_duplicate: bool) -> EventHash {
        EventHash(self.get_identity() | if is_duplicate { EventHash::DUPLICATE_FLAG } else { 0 })
    }
}

/// Multiplicative hashing, so only the high bits of the result are well distributed.
#[inline(always)]
fn mix_word(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(29) ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// Runs for every line. On short paths, it takes about two thirds of the time of XXH3.
#[inline(always)]
fn mix_text(hash: u64, text: &[u8]) -> u64 {
    let Some(last_word) = text.last_chunk() else {
        return mix_word(hash, text.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)));
    };
    let (words, _) = text[..text.len() - 1].as_chunks();
    let hash = words.iter().fold(hash ^ text.len() as u64, |hash, word| mix_word(hash, u64::from_le_bytes(*word)));
    mix_word(hash, u64::from_be_bytes(*last_word))
}

/// The events of one block of a log.
pub struct SequenceChunk {
    pub source_id: SourceId,
    /// The block's offset in the log, in bytes.
    pub offset: u64,
    pub oldest: Timestamp,
    pub newest: Timestamp,
    pub hashes: Vec<EventHash>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SequenceFile {
    #[serde(flatten)]
    pub file: DataFile,
    pub oldest: Timestamp,
    pub newest: Timestamp,
    /// Rows of other sources have been retracted, and are ignored.
    #[serde(rename = "sources")]
    pub source_ids: BTreeSet<SourceId>,
}

#[derive(Default)]
struct ChunkBuffer {
    chunks: Vec<SequenceChunk>,
    event_count: usize,
}

/// Writes the chunks of several threads to staged files.
pub struct SequenceWriter<'s> {
    store: &'s Store,
    buffer: Mutex<ChunkBuffer>,
    files: Mutex<Vec<SequenceFile>>,
}

impl<'s> SequenceWriter<'s> {
    pub fn new(store: &'s Store) -> Self {
        SequenceWriter { store, buffer: Mutex::default(), files: Mutex::default() }
    }

    pub fn push(&self, chunk: SequenceChunk) -> Result<()> {
        let mut buffer = self.buffer.lock();
        buffer.event_count += chunk.hashes.len();
        buffer.chunks.push(chunk);
        if buffer.event_count < MAX_EVENTS_PER_FILE && buffer.chunks.len() < BATCH_ROW_COUNT {
            return Ok(());
        }
        let chunks = std::mem::take(&mut *buffer).chunks;
        drop(buffer);
        self.write_file(&chunks)
    }

    pub fn finish(&self) -> Result<Vec<SequenceFile>> {
        self.write_file(&std::mem::take(&mut *self.buffer.lock()).chunks)?;
        Ok(std::mem::take(&mut self.files.lock()))
    }

    fn write_file(&self, chunks: &[SequenceChunk]) -> Result<()> {
        let Some(first_chunk) = chunks.first() else { return Ok(()) };
        let encode_integers = |get_value: fn(&SequenceChunk) -> i64| {
            Arc::new(Int64Array::from_iter_values(chunks.iter().map(get_value))) as ArrayRef
        };
        let encodings = [("hashes", Encoding::DELTA_LENGTH_BYTE_ARRAY)];
        let mut writer = ParquetWriter::new(self.store, Table::Sequences.get_file_columns(&[]), &encodings)?;
        writer.write_batch(vec![
            encode_integers(|chunk| chunk.source_id.0),
            encode_integers(|chunk| chunk.offset.cast_signed()),
            encode_integers(|chunk| chunk.oldest.as_micros()),
            encode_integers(|chunk| chunk.newest.as_micros()),
            Arc::new(BinaryArray::from_iter_values(chunks.iter().map(|chunk| encode_hashes(&chunk.hashes)))),
        ])?;
        let file = SequenceFile {
            file: writer.finish()?,
            oldest: chunks.iter().map(|chunk| chunk.oldest).fold(first_chunk.oldest, Ord::min),
            newest: chunks.iter().map(|chunk| chunk.newest).fold(first_chunk.newest, Ord::max),
            source_ids: chunks.iter().map(|chunk| chunk.source_id).collect(),
        };
        self.files.lock().push(file);
        Ok(())
    }
}

fn encode_hashes(hashes: &[EventHash]) -> Vec<u8> {
    let encode_hash = |hash: &EventHash| {
        let [low, middle, high, _] = hash.0.to_le_bytes();
        [low, middle, high]
    };
    hashes.iter().map(encode_hash).collect::<Vec<_>>().into_flattened()
}

fn decode_hashes(bytes: &[u8]) -> Vec<EventHash> {
    let (encoded_hashes, _) = bytes.as_chunks::<{ EventHash::BYTES }>();
    encoded_hashes.iter().map(|&[low, middle, high]| EventHash(u32::from_le_bytes([low, middle, high, 0]))).collect()
}

/// Returns the chunks of `file` that `chunk_filter` accepts. The filter sees them without their hashes.
pub fn read_chunks(
    store: &Store,
    file: &SequenceFile,
    chunk_filter: impl Fn(&SequenceChunk) -> bool,
) -> Result<Vec<SequenceChunk>> {
    let mut chunks = Vec::new();
    for batch in parquet_io::read_batches(store, &file.file, &["source", "offset", "oldest", "newest", "hashes"])? {
        let batch = batch?;
        let source_ids: Int64Array = parquet_io::get_column(&batch, "source")?;
        let offsets: Int64Array = parquet_io::get_column(&batch, "offset")?;
        let oldest_times: Int64Array = parquet_io::get_column(&batch, "oldest")?;
        let newest_times: Int64Array = parquet_io::get_column(&batch, "newest")?;
        let hashes: BinaryArray = parquet_io::get_column(&batch, "hashes")?;
        for row in 0..batch.num_rows() {
            let chunk = SequenceChunk {
                source_id: SourceId(source_ids.value(row)),
                offset: offsets.value(row).cast_unsigned(),
                oldest: Timestamp::from_micros(oldest_times.value(row)),
                newest: Timestamp::from_micros(newest_times.value(row)),
                hashes: Vec::new(),
            };
            if file.source_ids.contains(&chunk.source_id) && chunk_filter(&chunk) {
                chunks.push(SequenceChunk { hashes: decode_hashes(hashes.value(row)), ..chunk });
            }
        }
    }
    Ok(chunks)
}

/// Adds `staged_files` to the table, removes the rows of `retracted_ids`, and merges small files.
pub fn update_table(
    store: &Store,
    transaction: &mut ManifestTransaction,
    staged_files: &[SequenceFile],
    retracted_ids: &BTreeSet<SourceId>,
) -> Result<()> {
    let mut files = std::mem::take(&mut transaction.manifest.sequences);
    files.extend_from_slice(staged_files);
    for file in &mut files {
        file.source_ids.retain(|source_id| !retracted_ids.contains(source_id));
    }
    files.retain(|file| !file.source_ids.is_empty());

    let mut files_by_tier = BTreeMap::<_, Vec<_>>::new();
    for file in files.extract_if(.., |file| file.file.byte_count < MAX_COMPACTED_FILE_BYTES) {
        let tier = (file.file.byte_count / SMALLEST_TIER_BYTES).checked_ilog(COMPACTION_FILE_COUNT as u64);
        files_by_tier.entry(tier).or_default().push(file);
    }
    for tier_files in files_by_tier.into_values() {
        let should_merge = tier_files.len() >= COMPACTION_FILE_COUNT;
        files.extend(if should_merge { merge_files(store, &tier_files)? } else { tier_files });
    }
    for file in files.iter_mut().filter(|file| file.file.is_staged()) {
        file.file = transaction.add_file(&file.file, Table::Sequences, &[]);
    }
    transaction.manifest.sequences = files;
    Ok(())
}

fn merge_files(store: &Store, files: &[SequenceFile]) -> Result<Vec<SequenceFile>> {
    let writer = SequenceWriter::new(store);
    for file in files {
        read_chunks(store, file, |_| true)?.into_iter().try_for_each(|chunk| writer.push(chunk))?;
    }
    writer.finish()
}
