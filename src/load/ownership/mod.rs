//! Distinguishes the entries that loads wrote from the application's.
//!
//! The store has the durable records (`journal`). Redis has a copy (`redis_log`, `pins`), which it may evict.

mod journal;
mod pending;
mod pins;
mod record;
mod redis_log;
mod residency;
mod scope;
mod write_log;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use foldhash::HashMap;

pub use pending::PendingId;
pub use record::{EntryDigest, EntryHandle, EntryRecord, RecordExpiry};
pub use write_log::WriteLog;

use super::memory_budget::{KeyPurpose, MemoryBudget};
use crate::common::error::format_error;
use crate::common::time::Timestamp;
use crate::config::Job;
use crate::redis::backend::{CacheBackend, EntryRef, KeyTtl, StoredValue};
use crate::store::job_state::{JobState, open_job_state};
use journal::Journal;
use pending::PendingWrites;
use pins::PinRegistry;
use redis_log::{LogChunk, RedisLog};
use residency::ResidencySample;
use scope::JobScope;

/// How far a key's expiry may be from its record's, because of latency and clock skew.
const VERIFIED_EXPIRY_TOLERANCE: Duration = Duration::from_secs(30);
/// Smaller, because a pending write may have lost to an entry of the application that has the same value.
const PENDING_EXPIRY_TOLERANCE: Duration = Duration::from_secs(3);

/// Who wrote a stored entry, as far as its value and TTL show.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Provenance {
    /// A load wrote and verified it.
    Verified,
    /// A concurrent or killed load wrote it, and has not verified it.
    Unverified,
    /// A load wrote this value, but not this TTL. The application may have written the same value since.
    ModifiedTtl,
    Application,
}

/// Whether the store has the records of a batch.
#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    Stored,
    NotStored,
}

/// The records of earlier loads. What a load records is visible after the next [`Ownership::read_new_records`].
pub struct Ownership {
    pub write_log: WriteLog,
    pub pending: PendingWrites,
    pending_expiries: HashMap<EntryDigest, RecordExpiry>,
    read_time: Timestamp,
    scope: JobScope,
    journal: Journal,
    has_stored_pins: bool,
    redis_log: RedisLog,
    pins: PinRegistry,
    residency_sample: ResidencySample,
    /// The first error from a write to the store.
    store_error: OnceLock<String>,
}

impl Ownership {
    /// Returns an instance that has read no records.
    pub(super) fn new(job: &Job, state: Arc<dyn JobState>) -> Result<Ownership> {
        Ok(Ownership {
            write_log: WriteLog::default(),
            pending: PendingWrites::new(job),
            pending_expiries: HashMap::default(),
            read_time: Timestamp::EPOCH,
            scope: JobScope::from_config(job)?,
            journal: Journal::new(state),
            has_stored_pins: false,
            redis_log: RedisLog::new(job),
            pins: PinRegistry::new(job),
            residency_sample: ResidencySample::default(),
            store_error: OnceLock::new(),
        })
    }

    pub fn read(job: &Job, backend: &mut dyn CacheBackend, now: Timestamp) -> Result<Ownership> {
        let mut ownership = Ownership::new(job, open_job_state(&job.store, &job.name)?)?;
        ownership.read_new_records(backend, now)?;
        Ok(ownership)
    }

    /// Whether [`Ownership::read_new_records`] would bring this instance up to date.
    pub(super) fn is_reusable(&self) -> Result<bool> {
        Ok(!self.has_store_error() && !self.journal.is_outdated()?)
    }

    pub(super) fn read_new_records(&mut self, backend: &mut dyn CacheBackend, now: Timestamp) -> Result<()> {
        self.read_time = now;
        self.pending_expiries = self.pending.read_expiries(backend, now)?;
        self.journal.read_new_records(|record| {
            self.has_stored_pins |= record.is_pin();
            if !record.get_retention().is_expired(now) {
                self.write_log.add_record(&record);
                self.residency_sample.add_record(record);
            }
        })?;
        // Once these are sorted, their copies in Redis take no memory.
        self.write_log.sort_records();
        self.redis_log.read_new_records(backend, &self.scope, now, &mut self.write_log)?;
        self.pins.read_new_records(backend, &self.scope, &mut self.write_log)?;
        self.write_log.sort_records();
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.write_log.is_empty()
    }

    pub(super) fn estimate_resident_bytes(&self, backend: &mut dyn CacheBackend) -> Result<i64> {
        self.residency_sample.estimate_resident_bytes(backend)
    }

    /// Whether an earlier load wrote this value under this key.
    pub fn is_owned(&self, entry: EntryRef) -> bool {
        self.write_log.iter_expiries(EntryDigest::from_entry(entry)).next().is_some()
    }

    /// Whether a load that has not verified it may have written this value under this key.
    pub(super) fn is_pending(&self, entry: EntryRef) -> bool {
        self.pending_expiries.contains_key(&EntryDigest::from_entry(entry))
    }

    pub(super) fn is_pinned(&self, entry: EntryRef) -> bool {
        self.write_log.is_pinned(EntryDigest::from_entry(entry))
    }

    /// Returns the key of `entry` with `stored_value`, if an earlier load wrote that value.
    pub fn find_owned_entry<'a>(&self, entry: EntryRef<'a>, stored_value: &'a StoredValue) -> Option<EntryRef<'a>> {
        let StoredValue::Value(value) = stored_value else { return None };
        Some(entry.with_value(value)).filter(|stored| self.is_owned(*stored))
    }

    pub(super) fn get_provenance(&self, stored_entry: EntryRef, ttl: KeyTtl, now: Timestamp) -> Provenance {
        let digest = EntryDigest::from_entry(stored_entry);
        let actual_expiry = match ttl {
            KeyTtl::Remaining(remaining) => RecordExpiry::from_ttl(now, remaining),
            KeyTtl::Persistent | KeyTtl::Missing => RecordExpiry::NEVER,
        };
        let pending_expiry = self.pending_expiries.get(&digest);
        if pending_expiry.is_some_and(|expiry| expiry.is_within(PENDING_EXPIRY_TOLERANCE, actual_expiry)) {
            return Provenance::Unverified;
        }
        let mut expiries = self.write_log.iter_expiries(digest).peekable();
        if expiries.peek().is_none() {
            Provenance::Application
        } else if expiries.any(|expiry| expiry.is_within(VERIFIED_EXPIRY_TOLERANCE, actual_expiry)) {
            Provenance::Verified
        } else {
            Provenance::ModifiedTtl
        }
    }

    /// Records verified entries, before their TTL is extended. Redis gets a copy if it has the memory.
    pub(super) fn record_entries(
        &self,
        backend: &mut dyn CacheBackend,
        budget: &MemoryBudget,
        records: Vec<EntryRecord>,
        now: Timestamp,
    ) -> Result<Durability> {
        let chunk = LogChunk::from_records(&records, self.scope.tag);
        if budget.reserve_key(backend, &self.redis_log.key, chunk.get_size_bytes() * 5 / 4, KeyPurpose::Metadata)? {
            self.redis_log.append_chunk(backend, &chunk, now)?;
        }
        let pin_bytes = self.pins.estimate_additional_bytes(&records, &self.write_log);
        if pin_bytes == 0 || budget.reserve_key(backend, &self.pins.key, pin_bytes, KeyPurpose::Metadata)? {
            self.pins.copy_to_redis(backend, &records, self.scope.tag)?;
        }
        self.pins.mark_pinned(&records);
        for record in &records {
            self.write_log.supersede_records(record);
        }
        Ok(self.check_store_write(self.journal.append_records(records)))
    }

    fn check_store_write(&self, result: Result<()>) -> Durability {
        let Err(error) = result else { return Durability::Stored };
        self.store_error.get_or_init(|| format_error(&error));
        Durability::NotStored
    }

    /// Writes the buffered records. Returns the first error of this load's writes to the store.
    pub(super) fn flush_records(&self) -> Option<&str> {
        self.check_store_write(self.journal.flush_records());
        self.store_error.get().map(String::as_str)
    }

    pub(super) fn has_store_error(&self) -> bool {
        self.store_error.get().is_some()
    }

    /// Whether a load that does not hold the lock should compact the records.
    pub(super) fn needs_compaction(&self) -> bool {
        // A store that cannot be written gains no segments, while the list in Redis grows.
        self.has_store_error() || self.journal.has_excess_segments(|| self.write_log.count_live_records(self.read_time))
    }

    /// Removes the expired and superseded records. Call it after [`Ownership::flush_records`].
    pub(super) fn compact_records(self, backend: &mut dyn CacheBackend, now: Timestamp) -> Result<()> {
        self.redis_log.compact_list(backend, &self.scope, now, &self.write_log)?;
        if self.has_store_error() {
            return Ok(());
        }
        let is_settled = self.pins.snapshot_settled_keys();
        self.journal.compact_segments(|record| {
            let is_obsolete = if record.is_pin() { is_settled(&record.key) } else { record.expiry.is_expired(now) };
            !is_obsolete && self.write_log.claim_live_record(record)
        })
    }

    /// Passes each recorded key to `visit_entries`, without its value, and marks its records as superseded.
    pub(super) fn drain_recorded_entries(
        &self,
        mut visit_entries: impl FnMut(&[EntryRef]) -> Result<()>,
    ) -> Result<()> {
        self.journal.for_each_segment(|records| {
            records.iter().for_each(|record| self.write_log.supersede_records(record));
            visit_entries(&records.iter().map(EntryRecord::as_entry_ref).collect::<Vec<_>>())
        })
    }
}
