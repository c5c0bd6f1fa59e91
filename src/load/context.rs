//! The inputs of one load, and the state that its workers share.

use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;

use super::batch::{Batch, CacheEntry, EntryKind, key_reads_row};
use super::batch_size::{BatchSizer, ReadMeasurement};
use super::diagnostics::Diagnostics;
use super::environment::{Clock, Throttles};
use super::fetcher::{EntryFetcher, FetchLimits};
use super::memory_budget::MemoryBudget;
use super::mode::LoadMode;
use super::ownership::{EntryHandle, Ownership};
use super::plan::Plan;
use super::preflight::TtlPolicy;
use crate::common::error::ErrorKind;
use crate::common::stop_flag::StopFlag;
use crate::config::{CacheConfig, Job};
use crate::hydrate::source::ResultTooLarge;

/// The limit on the rows that all workers are reading. It applies when wide rows follow narrow ones.
const MAX_READ_BYTES: usize = 48 << 20;
/// After a read exceeds its share of that, this fraction of its ids is read.
const OVERFLOW_DIVISOR: usize = 16;

pub struct LoadContext<'a> {
    pub job: &'a Job,
    pub plan: &'a Plan,
    pub mode: LoadMode<'a>,
    pub clock: &'a dyn Clock,
    pub throttles: &'a Throttles,
    pub stop_flag: &'a StopFlag,
    pub ownership: &'a Ownership,
    pub budget: MemoryBudget<'a>,
    /// One element for each cache.
    pub batch_sizers: &'a [Mutex<BatchSizer>],
    /// One element for each cache. The preflight checks set them.
    pub ttl_policies: Vec<TtlPolicy>,
    pub diagnostics: &'a Mutex<Diagnostics>,
}

impl LoadContext<'_> {
    pub fn get_cache(&self, batch: &Batch) -> &CacheConfig {
        &self.job.caches[batch.cache_index]
    }

    fn get_id(&self, batch: &Batch, entry: &CacheEntry) -> &str {
        self.plan.caches[batch.cache_index].get(batch.get_rank(entry))
    }

    /// Returns the number of ids to read at once.
    pub fn get_batch_size(&self, cache_index: usize) -> usize {
        let max_size = self.job.load.batch_size.get().min(self.throttles.database.get_max_batch_size());
        self.batch_sizers[cache_index].lock().get_batch_size().min(max_size)
    }

    /// Performs the first read of a batch, within the database's rate limit. Returns `None` if the cache has failed.
    ///
    /// If the rows take too much memory, the batch has only a prefix of `ranks`.
    pub fn fetch_prefix(&self, fetcher: &mut EntryFetcher, cache_index: usize, ranks: &[u32]) -> Result<Option<Batch>> {
        if self.diagnostics.lock().has_cache_failed(cache_index) {
            return Ok(None);
        }
        let limits = FetchLimits {
            max_ttl: self.ttl_policies[cache_index].max_ttl.unwrap_or(Duration::MAX),
            max_result_bytes: MAX_READ_BYTES / self.job.load.connection_count,
        };
        let mut id_count = ranks.len();
        let result = loop {
            let fetch_prefix = || self.fetch_measured(fetcher, cache_index, &ranks[..id_count], limits);
            match self.throttles.database.run_throttled(cache_index, id_count, fetch_prefix) {
                Err(error) if error.is::<ResultTooLarge>() => id_count = id_count.div_ceil(OVERFLOW_DIVISOR),
                result => break result,
            }
        };
        result.map(Some).or_else(|error| self.fail_cache(cache_index, error).map(|()| None))
    }

    fn fetch_measured(
        &self,
        fetcher: &mut EntryFetcher,
        cache_index: usize,
        ranks: &[u32],
        limits: FetchLimits,
    ) -> Result<Batch> {
        let start_time = self.clock.get_monotonic_time();
        let batch = fetcher.fetch_partial_batch(self.plan, cache_index, ranks.into(), limits)?;
        self.batch_sizers[cache_index].lock().record_read(ReadMeasurement {
            id_count: ranks.len(),
            size_bytes: batch.estimate_memory_bytes().max(batch.source_bytes),
            duration: self.clock.get_monotonic_time() - start_time,
        });
        Ok(batch)
    }

    /// Ends the loading of one cache after an error from its source. Returns the error if it affects every cache.
    pub fn fail_cache(&self, cache_index: usize, error: anyhow::Error) -> Result<()> {
        match ErrorKind::from_error(&error) {
            ErrorKind::Interrupted => {}
            ErrorKind::Transient => return Err(error),
            _ => self.diagnostics.lock().add_cache_error(cache_index, error),
        }
        Ok(())
    }

    /// Whether an entry is to have no TTL.
    pub fn is_persistent(&self, batch: &Batch, entry: &CacheEntry) -> bool {
        let cache = self.get_cache(batch);
        let is_pinned = u64::from(batch.get_rank(entry)) < cache.pin_count;
        entry.kind == EntryKind::Row && self.mode.can_change_entries() && (is_pinned || !cache.has_redis_ttl)
    }

    /// Whether an entry needs no second read. An absent marker always does: an immutable row can still be inserted.
    pub fn skips_verification(&self, batch: &Batch, entry: &CacheEntry) -> bool {
        self.get_cache(batch).is_immutable && entry.kind == EntryKind::Row
    }

    pub fn is_too_large(&self, entry: &CacheEntry) -> bool {
        entry.value.len() as u64 > self.job.load.max_value_bytes
    }

    pub fn get_entry_handle(&self, batch: &Batch, entry: &CacheEntry) -> EntryHandle {
        EntryHandle::new(&self.get_cache(batch).name, entry.config_index, self.get_id(batch, entry))
    }

    /// Formats a key for output. A key that contains a column is a row value, so only a dry run shows it.
    pub fn format_key(&self, batch: &Batch, entry: &CacheEntry) -> String {
        let cache = self.get_cache(batch);
        let is_redacted = key_reads_row(cache, &cache.entries[entry.config_index]) && !self.mode.is_dry_run();
        if entry.key.is_empty() || is_redacted {
            format!("({} {})", cache.name, self.get_id(batch, entry))
        } else {
            String::from_utf8_lossy(&entry.key).into()
        }
    }
}
