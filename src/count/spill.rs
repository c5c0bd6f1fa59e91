//! Sorted runs of counts in a temporary file, and their merge with a period's stored counts.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Take};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use crate::common::positional_reader::PositionalReader;
use crate::common::time::Timestamp;
use crate::store::counts::{self, Count, CountCursor};
use crate::store::{CountFile, Store};

// A record is the id's length, the id, the hits and the recency. Integers are little-endian.
const LENGTH_BYTES: usize = size_of::<u16>();
const HITS_BYTES: usize = size_of::<u32>();
const COUNT_BYTES: usize = HITS_BYTES + size_of::<u64>();
const RECORD_OVERHEAD_BYTES: usize = LENGTH_BYTES + COUNT_BYTES;
const READ_BUFFER_BYTES: u64 = 1 << 15;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CachePeriod {
    /// An index into `Job::caches`.
    pub cache_index: usize,
    pub period_start: Timestamp,
}

pub type RunsByPeriod = BTreeMap<CachePeriod, Vec<SortedRun>>;

/// Whether a merge adds a run's counts or subtracts them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sign {
    Positive = 1,
    Negative = -1,
}

/// A range of a spill file that holds distinct ids in byte order, with their counts.
#[derive(Clone)]
pub struct SortedRun {
    pub sign: Sign,
    pub hit_count: u64,
    newest: Timestamp,
    file: Arc<File>,
    offset: u64,
    length: u64,
}

pub struct RunEncoder {
    bytes: Vec<u8>,
    hit_count: u64,
}

impl RunEncoder {
    pub fn with_capacity(id_count: usize, total_id_bytes: usize) -> RunEncoder {
        RunEncoder { bytes: Vec::with_capacity(total_id_bytes + RECORD_OVERHEAD_BYTES * id_count), hit_count: 0 }
    }

    #[inline]
    pub fn push(&mut self, id: &[u8], hits: u32, recency: u64) {
        self.bytes.extend_from_slice(&(id.len() as u16).to_le_bytes());
        self.bytes.extend_from_slice(id);
        self.bytes.extend_from_slice(&hits.to_le_bytes());
        self.bytes.extend_from_slice(&recency.to_le_bytes());
        self.hit_count += u64::from(hits);
    }
}

/// An unnamed temporary file to which several threads append runs.
pub struct SpillFile {
    file: Arc<File>,
    length: AtomicU64,
    runs_by_period: Mutex<RunsByPeriod>,
}

impl SpillFile {
    pub fn new(store: &Store) -> Result<Self> {
        let staging_path = store.create_staging_path()?;
        let directory = Path::new(&staging_path).parent().context("the staging path has no parent directory")?;
        let file = Arc::new(tempfile::tempfile_in(directory)?);
        Ok(Self { file, length: AtomicU64::new(0), runs_by_period: Mutex::default() })
    }

    /// Ignores an empty run.
    pub fn write_run(&self, key: CachePeriod, encoder: &RunEncoder, newest: Timestamp) -> Result<()> {
        let hit_count = encoder.hit_count;
        if hit_count == 0 {
            return Ok(());
        }
        let length = encoder.bytes.len() as u64;
        let offset = self.length.fetch_add(length, Ordering::Relaxed);
        self.file.write_all_at(&encoder.bytes, offset)?;
        let run = SortedRun { sign: Sign::Positive, hit_count, newest, file: self.file.clone(), offset, length };
        self.runs_by_period.lock().entry(key).or_default().push(run);
        Ok(())
    }

    pub fn list_runs(&self) -> RunsByPeriod {
        self.runs_by_period.lock().clone()
    }
}

pub fn append_runs(destination: &mut RunsByPeriod, source: RunsByPeriod) {
    for (cache_period, runs) in source {
        destination.entry(cache_period).or_default().extend(runs);
    }
}

/// Sums `runs` and `stored_files` into one staged file, omitting ids that have no hits left.
pub fn merge_runs(
    store: &Store,
    cache_name: &str,
    period: Timestamp,
    runs: &[SortedRun],
    stored_files: &[CountFile],
) -> Result<CountFile> {
    let mut inputs: Vec<_> = runs.iter().map(|run| MergeInput::Run(RunReader::new(run))).collect();
    for stored in stored_files {
        inputs.push(MergeInput::Stored(Box::new(counts::CountReader::new(store, &stored.file)?)));
    }
    let mut writer = counts::CountWriter::new(store)?;
    let mut hits = 0;
    counts::merge_cursors(&mut inputs, |id, counts| {
        let mut total = Count::default();
        for (_, count) in counts {
            total.hits += count.hits;
            total.recency += count.recency;
        }
        if total.hits <= 0 {
            return Ok(());
        }
        hits += total.hits as u64;
        writer.push(id, total)
    })?;
    let run_times = runs.iter().filter(|run| run.sign == Sign::Positive).map(|run| run.newest);
    let newest = run_times.chain(stored_files.iter().map(|stored| stored.newest)).max().unwrap_or(period);
    Ok(CountFile { file: writer.finish()?, cache: cache_name.into(), period, hits, newest })
}

struct RunReader {
    reader: Take<PositionalReader>,
    sign: Sign,
    buffer: Vec<u8>,
    /// The current record is `buffer[record_start..record_end]`.
    record_start: usize,
    record_end: usize,
}

impl RunReader {
    fn new(run: &SortedRun) -> RunReader {
        let reader = PositionalReader::new(run.file.clone(), run.offset).take(run.length);
        RunReader { reader, sign: run.sign, buffer: Vec::new(), record_start: 0, record_end: 0 }
    }

    /// Discards the consumed records and reads more. Returns false at the end of the run.
    fn refill_buffer(&mut self) -> Result<bool> {
        self.buffer.drain(..self.record_end);
        self.record_end = 0;
        let buffered_length = self.buffer.len();
        let read_length = self.reader.limit().min(READ_BUFFER_BYTES) as usize;
        if read_length == 0 {
            ensure!(buffered_length == 0, "a temporary file of counts ends within a record");
            return Ok(false);
        }
        self.buffer.resize(buffered_length + read_length, 0);
        self.reader.read_exact(&mut self.buffer[buffered_length..])?;
        Ok(true)
    }
}

impl CountCursor for RunReader {
    #[inline]
    fn advance(&mut self) -> Result<bool> {
        loop {
            if let Some(length_bytes) = self.buffer[self.record_end..].first_chunk() {
                let next_end = self.record_end + usize::from(u16::from_le_bytes(*length_bytes)) + RECORD_OVERHEAD_BYTES;
                if next_end <= self.buffer.len() {
                    self.record_start = self.record_end;
                    self.record_end = next_end;
                    return Ok(true);
                }
            }
            if !self.refill_buffer()? {
                return Ok(false);
            }
        }
    }

    #[inline]
    fn id(&self) -> &[u8] {
        &self.buffer[self.record_start + LENGTH_BYTES..self.record_end - COUNT_BYTES]
    }

    #[inline]
    fn count(&self) -> Count {
        let (hits, recency) = self.buffer[self.record_end - COUNT_BYTES..self.record_end].split_at(HITS_BYTES);
        let hits = u32::from_le_bytes(hits.try_into().expect("four bytes"));
        let recency = i64::from_le_bytes(recency.try_into().expect("eight bytes"));
        Count { hits: self.sign as i64 * i64::from(hits), recency: self.sign as i64 * recency }
    }
}

/// An enum rather than a trait object, so that the merge loop inlines both cursors.
enum MergeInput {
    Run(RunReader),
    Stored(Box<counts::CountReader>),
}

impl CountCursor for MergeInput {
    #[inline]
    fn advance(&mut self) -> Result<bool> {
        match self {
            MergeInput::Run(reader) => reader.advance(),
            MergeInput::Stored(reader) => reader.advance(),
        }
    }

    #[inline]
    fn id(&self) -> &[u8] {
        match self {
            MergeInput::Run(reader) => reader.id(),
            MergeInput::Stored(reader) => reader.id(),
        }
    }

    #[inline]
    fn count(&self) -> Count {
        match self {
            MergeInput::Run(reader) => reader.count(),
            MergeInput::Stored(reader) => reader.count(),
        }
    }
}
