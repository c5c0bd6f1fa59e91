//! Finds the parts of a value that depend on the time, by building the same entries at other times.
//!
//! This needs no knowledge of the value's format, so it also covers what a command returns.

use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::HashMap;

use crate::common::throttle::Throttle;
use crate::common::time::{Interval, Timestamp};
use crate::config::{CacheConfig, Job};
use crate::hydrate::source::{CommandPool, JobSource};
use crate::load::batch::{Batch, CacheEntry, EntryKind};
use crate::load::environment::{Clock, SystemClock, Throttles};
use crate::load::fetcher::{EntryFetcher, FetchLimits};
use crate::load::plan::Plan;

/// Each field of a formatted time, from the year to the millisecond, differs on at least one of these clocks.
static SHIFTED_CLOCKS: [ShiftedClock; 2] = [
    ShiftedClock(Duration::new(562 * 86_400 + 12 * 3600 + 61, 111_000_000)),
    ShiftedClock(Duration::new(275 * 86_400 + 5 * 3600 + 1817, 537_000_000)),
];

/// A clock whose wall time is ahead by a constant.
struct ShiftedClock(Duration);

impl Clock for ShiftedClock {
    fn get_wall_time(&self) -> Timestamp {
        SystemClock.get_wall_time() + Interval::from(self.0)
    }

    fn get_monotonic_time(&self) -> Instant {
        SystemClock.get_monotonic_time()
    }

    fn sleep(&self, duration: Duration) {
        SystemClock.sleep(duration);
    }
}

/// The values that each key has when its entry is built at other times.
#[derive(Default)]
pub struct TimeVariants(HashMap<Vec<u8>, Vec<Vec<u8>>>);

impl TimeVariants {
    pub fn get_values(&self, key: &[u8]) -> &[Vec<u8>] {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn add_entry(&mut self, entry: &CacheEntry) {
        if entry.kind == EntryKind::Row {
            self.0.entry(entry.key.clone()).or_default().push(entry.value.clone());
        }
    }

    /// Removes and returns the variants of the keys in `batch`.
    pub fn extract_batch(&mut self, batch: &Batch) -> TimeVariants {
        TimeVariants(batch.entries.iter().filter_map(|entry| self.0.remove_entry(&entry.key)).collect())
    }
}

fn can_contain_time(cache: &CacheConfig) -> bool {
    cache.command.is_some() || cache.entries.iter().any(|entry| entry.is_time_dependent)
}

pub struct TimeProbe<'a> {
    job: &'a Job,
    command_pool: &'a CommandPool,
    /// One for each shifted clock, connected on first use.
    fetchers: Vec<EntryFetcher<'a>>,
    throttle: Throttle,
}

impl<'a> TimeProbe<'a> {
    pub fn new(job: &'a Job, command_pool: &'a CommandPool) -> TimeProbe<'a> {
        TimeProbe { job, command_pool, fetchers: Vec::new(), throttle: Throttles::from_config(job).database }
    }

    /// Reads the ids of `batch` again. A column that changes meanwhile is treated like a time, so it is not compared.
    pub fn add_variants(&mut self, plan: &Plan, batch: &Batch, variants: &mut TimeVariants) -> Result<()> {
        if !can_contain_time(&self.job.caches[batch.cache_index]) {
            return Ok(());
        }
        for clock in &SHIFTED_CLOCKS[self.fetchers.len()..] {
            let source = Box::new(JobSource::connect(self.job, self.command_pool)?);
            self.fetchers.push(EntryFetcher::new(self.job, source, clock).with_strong_consistency());
        }
        for fetcher in &mut self.fetchers {
            let shifted_batch = self.throttle.run_throttled(batch.cache_index, batch.ranks.len(), || {
                fetcher.fetch_partial_batch(plan, batch.cache_index, batch.ranks.clone(), FetchLimits::NONE)
            })?;
            for entry in &shifted_batch.entries {
                variants.add_entry(entry);
            }
        }
        Ok(())
    }
}
