//! The durable copy of the records: immutable segment files in the store.
//!
//! Each writer adds segments with unique names. Compaction writes its output before it deletes its input, and deletes
//! only segments that it has read. So neither needs the lock, and a crash or a race can only duplicate a record.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Arc;

use anyhow::{Result, bail};
use parking_lot::Mutex;

use super::record::EntryRecord;
use crate::common::time::Timestamp;
use crate::store::job_state::JobState;

const SEGMENT_SUFFIX: &str = ".records";
const MAX_SEGMENT_RECORD_COUNT: usize = 20_000;
const MIN_COMPACTED_SEGMENT_COUNT: usize = 32;
const MAX_READ_ATTEMPTS: usize = 10;
const COMPRESSION_LEVEL: i32 = 1;

pub struct Journal {
    state: Arc<dyn JobState>,
    /// The names of the segments that have been read.
    segment_names: BTreeSet<String>,
    unwritten_records: Mutex<Vec<EntryRecord>>,
}

impl Journal {
    pub fn new(state: Arc<dyn JobState>) -> Journal {
        Journal { state, segment_names: BTreeSet::new(), unwritten_records: Mutex::default() }
    }

    /// Whether there are far more segments than `count_live_records()` records need.
    pub fn has_excess_segments(&self, count_live_records: impl FnOnce() -> usize) -> bool {
        let excess_count = self.segment_names.len().saturating_sub(MIN_COMPACTED_SEGMENT_COUNT);
        excess_count > 0 && excess_count * MAX_SEGMENT_RECORD_COUNT > 2 * count_live_records()
    }

    fn list_segments(&self) -> Result<BTreeSet<String>> {
        Ok(self.state.list_files()?.into_iter().filter(|name| name.ends_with(SEGMENT_SUFFIX)).collect())
    }

    /// Whether another process has compacted a segment that was read.
    pub fn is_outdated(&self) -> Result<bool> {
        Ok(!self.segment_names.is_empty() && !self.segment_names.is_subset(&self.list_segments()?))
    }

    /// Returns `None` if the segment has been deleted. A corrupt one has no records, and Redis has a copy of them.
    fn read_segment(&self, name: &str) -> Result<Option<Vec<EntryRecord>>> {
        let Some(content) = self.state.read_file(name)? else { return Ok(None) };
        let records = zstd::decode_all(&content[..]).ok().and_then(|bytes| rmp_serde::from_slice(&bytes).ok());
        if records.is_none() {
            tracing::info!(name, "ignoring a corrupt segment of ownership records");
        }
        Ok(Some(records.unwrap_or_default()))
    }

    fn write_segment(&self, records: &[EntryRecord]) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let mut encoder = zstd::Encoder::new(Vec::new(), COMPRESSION_LEVEL)?;
        encoder.include_checksum(true)?;
        encoder.write_all(&rmp_serde::to_vec(records)?)?;
        let name = format!("{}-{:016x}{SEGMENT_SUFFIX}", Timestamp::now().as_micros(), rand::random::<u64>());
        self.state.write_file(&name, &encoder.finish()?)
    }

    /// Passes on the records of the segments that have not been read yet.
    pub fn read_new_records(&mut self, mut add_record: impl FnMut(EntryRecord)) -> Result<()> {
        for _ in 0..MAX_READ_ATTEMPTS {
            let mut is_complete = true;
            for name in &self.list_segments()? - &self.segment_names {
                let Some(records) = self.read_segment(&name)? else {
                    // A concurrent compaction has moved the records to a segment that is not listed yet.
                    is_complete = false;
                    continue;
                };
                records.into_iter().for_each(&mut add_record);
                self.segment_names.insert(name);
            }
            if is_complete {
                return Ok(());
            }
        }
        bail!("cannot read the ownership records in the store: they were compacted during {MAX_READ_ATTEMPTS} reads")
    }

    /// Reads the known segments again, one at a time.
    pub fn for_each_segment(&self, mut visit_records: impl FnMut(Vec<EntryRecord>) -> Result<()>) -> Result<()> {
        self.segment_names.iter().try_for_each(|name| visit_records(self.read_segment(name)?.unwrap_or_default()))
    }

    /// Buffers `records`, unless one is a pin: that must be durable before its key loses its TTL.
    pub fn append_records(&self, records: Vec<EntryRecord>) -> Result<()> {
        if records.iter().any(EntryRecord::is_pin) {
            return self.write_segment(&records);
        }
        let mut unwritten_records = self.unwritten_records.lock();
        unwritten_records.extend(records);
        let is_full = unwritten_records.len() >= MAX_SEGMENT_RECORD_COUNT;
        drop(unwritten_records);
        if is_full { self.flush_records() } else { Ok(()) }
    }

    pub fn flush_records(&self) -> Result<()> {
        let records = std::mem::take(&mut *self.unwritten_records.lock());
        self.write_segment(&records)
    }

    /// Replaces the known segments with their records that pass `is_live`.
    pub fn compact_segments(&self, is_live: impl Fn(&EntryRecord) -> bool) -> Result<()> {
        let mut live_records = Vec::new();
        self.for_each_segment(|records| {
            live_records.extend(records.into_iter().filter(&is_live));
            if live_records.len() >= MAX_SEGMENT_RECORD_COUNT {
                self.write_segment(&std::mem::take(&mut live_records))?;
            }
            Ok(())
        })?;
        self.write_segment(&live_records)?;
        self.segment_names.iter().try_for_each(|name| self.state.delete_file(name))
    }
}
