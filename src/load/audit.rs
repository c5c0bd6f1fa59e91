//! Finds cached entries that differ from their rows.
//!
//! A row may be between its commit and the deletion of its key, so an entry is stale only if it still differs, with the
//! same bytes, after `settle`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use foldhash::HashMap;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

use super::batch::{Batch, CacheEntry, EntryKind};
use super::compare::time_probe::{TimeProbe, TimeVariants};
use super::compare::{self, Difference, Differences};
use super::environment::{SystemClock, Throttles};
use super::fetcher::{EntryFetcher, FetchLimits};
use super::plan::Plan;
use crate::common::progress::Progress;
use crate::common::throttle::Throttle;
use crate::config::Job;
use crate::hydrate::source::{
    CommandPool, FetchRequest, FetchResult, JobSource, ResultTooLarge, RowSource, SourceData,
};
use crate::redis::backend::{CacheBackend, EntryRef, Finalization, StoredValue};
use crate::redis::{Client, Server};

const MAX_EXAMPLES: usize = 10;
const READ_LIMITS: FetchLimits = FetchLimits { max_result_bytes: 32 << 20, ..FetchLimits::NONE };
/// A stored value can be much wider than its row, so the size of a batch's rows does not limit a read from Redis.
const MAX_KEYS_PER_READ: usize = 64;
/// The first pass pauses for the second when the candidates' retained values exceed this.
const MAX_CANDIDATE_BYTES: usize = 64 << 20;
/// The minimum delay between the two passes over a cache with a command, so that a time in seconds differs.
const MIN_COMMAND_DELAY: Duration = Duration::from_secs(1);
/// The values that applications commonly cache for a missing row.
const COMMON_ABSENT_MARKERS: [&[u8]; 3] = [b"", b"*", b"null"];

#[derive(Debug, Default, Serialize)]
pub struct AuditReport {
    pub checked: u64,
    pub present: u64,
    pub stale: u64,
    pub repaired: u64,
    pub differences: BTreeMap<String, u64>,
    /// The cache name and id of the first stale entries. JSON has each as an array.
    pub examples: Vec<(String, String)>,
    #[serde(rename = "attention")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum AuditMode {
    ReportOnly,
    /// Unlinks the stale entries.
    Repair,
}

/// An entry whose stored value differs from its row.
struct Mismatch<'a> {
    entry: &'a CacheEntry,
    stored_value: Vec<u8>,
    differences: Differences,
}

struct GroupComparison<'a> {
    present_count: u64,
    mismatches: Vec<Mismatch<'a>>,
}

/// The result of the first pass over some ids of one cache.
#[derive(Default)]
struct Candidates {
    ranks: Vec<u32>,
    value_hashes_by_key: HashMap<Vec<u8>, u64>,
    /// The values that a command returned. They reveal the times that it takes from its own clock.
    time_variants: TimeVariants,
    time_variant_bytes: usize,
}

/// An entry that differed from its row in both passes.
struct StaleEntry {
    key: Vec<u8>,
    is_hash: bool,
    value_hash: u64,
}

impl StaleEntry {
    fn as_entry_ref(&self) -> EntryRef<'_> {
        EntryRef { key: &self.key, value: &[], is_hash: self.is_hash }
    }
}

#[derive(Default)]
struct CacheTotals {
    present_count: u64,
    other_shape_count: u64,
    failed_id_count: usize,
}

/// Reports an id that a command declined as invalid, which excludes it: its row exists, but has no value to compare.
struct AuditSource<'a>(JobSource<'a>);

impl RowSource for AuditSource<'_> {
    fn fetch_rows(&mut self, request: FetchRequest) -> Result<Vec<FetchResult>> {
        let mut results = self.0.fetch_rows(request)?;
        for result in results.iter_mut().filter(|result| matches!(result.data, SourceData::Declined { .. })) {
            result.data = SourceData::Invalid;
        }
        Ok(results)
    }
}

struct Auditor<'a> {
    job: &'a Job,
    plan: &'a Plan,
    client: Client,
    fetcher: EntryFetcher<'a>,
    time_probe: TimeProbe<'a>,
    throttle: Throttle,
    /// Halved whenever a read of the current cache exceeds [`READ_LIMITS`].
    max_batch_size: usize,
    report: AuditReport,
}

pub fn audit_plan(job: &Job, plan: &Plan, mode: AuditMode, progress: &dyn Progress) -> Result<AuditReport> {
    job.validate_for_load()?;
    let command_pool = CommandPool::new(job);
    let source = Box::new(AuditSource(JobSource::connect(job, &command_pool)?));
    let mut auditor = Auditor {
        job,
        plan,
        client: Client::connect(&Server::from_config(job)?)?,
        fetcher: EntryFetcher::new(job, source, &SystemClock).with_strong_consistency(),
        time_probe: TimeProbe::new(job, &command_pool),
        throttle: Throttles::from_config(job).database,
        max_batch_size: job.load.batch_size.get(),
        report: AuditReport::default(),
    };
    progress.start_stage("audit", plan.caches.iter().map(|ids| u64::from(ids.count_ids())).sum());
    for cache_index in 0..job.caches.len() {
        auditor.audit_cache(cache_index, mode, progress)?;
    }
    let mut report = auditor.report;
    if report.stale > 0 && mode == AuditMode::ReportOnly {
        report.warnings.push(format!("{} cached entries are stale: `--repair` unlinks them", report.stale));
    }
    Ok(report)
}

/// Returns the entries of `batch` that have a key and a value, in groups that are read from Redis together.
fn group_comparable_entries(batch: &Batch) -> Vec<Vec<&CacheEntry>> {
    let mut entries: Vec<_> = batch.entries.iter().collect();
    entries.retain(|entry| !entry.key.is_empty() && entry.kind != EntryKind::Invalid);
    entries.chunks(MAX_KEYS_PER_READ).map(Vec::from).collect()
}

impl Auditor<'_> {
    fn audit_cache(&mut self, cache_index: usize, mode: AuditMode, progress: &dyn Progress) -> Result<()> {
        let cache = &self.job.caches[cache_index];
        self.max_batch_size = self.job.load.batch_size.get();
        let all_ranks: Vec<_> = (0..self.plan.caches[cache_index].count_ids()).collect();
        let mut remaining_ranks = all_ranks.as_slice();
        let mut totals = CacheTotals::default();
        let mut entries_to_unlink = Vec::new();
        while !remaining_ranks.is_empty() {
            let candidates = self.find_candidates(cache_index, &mut remaining_ranks, &mut totals, progress)?;
            tracing::info!(cache = cache.name, candidate_count = candidates.ranks.len(), "compared entries with rows");
            if !candidates.ranks.is_empty() {
                let min_delay = if cache.command.is_some() { MIN_COMMAND_DELAY } else { Duration::ZERO };
                std::thread::sleep(self.job.load.settle_delay.max(min_delay));
                let confirmed_entries = self.confirm_candidates(cache_index, candidates)?;
                if mode == AuditMode::Repair {
                    entries_to_unlink.extend(confirmed_entries);
                }
            }
        }
        self.report.present += totals.present_count;
        if totals.failed_id_count > 0 {
            self.report.warnings.push(format!(
                "cache `{}`: {} ids were not compared, because their rows cannot be encoded: \
                 `preheat load --dry-run` names them",
                cache.name, totals.failed_id_count
            ));
        }
        if compare::is_shape_incompatible(totals.present_count, totals.other_shape_count) {
            self.report.warnings.push(format!(
                "cache `{}`: most entries have another shape than the job's, so none is repaired: see `preheat check`",
                cache.name
            ));
        } else {
            entries_to_unlink.chunks(MAX_KEYS_PER_READ).try_for_each(|entries| self.unlink_entries(entries))?;
        }
        Ok(())
    }

    /// Reads a prefix of `remaining_ranks`, and removes it from them. Returns `None` if they are empty.
    fn fetch_next_batch(&mut self, cache_index: usize, remaining_ranks: &mut &[u32]) -> Result<Option<Batch>> {
        while !remaining_ranks.is_empty() {
            let id_count = remaining_ranks.len().min(self.max_batch_size).min(self.throttle.get_max_batch_size());
            let (ranks, later_ranks) = remaining_ranks.split_at(id_count);
            let fetch_batch = || self.fetcher.fetch_partial_batch(self.plan, cache_index, ranks.into(), READ_LIMITS);
            match self.throttle.run_throttled(cache_index, id_count, fetch_batch) {
                Err(error) if error.is::<ResultTooLarge>() => self.max_batch_size = id_count.div_ceil(2),
                result => {
                    *remaining_ranks = later_ranks;
                    return result.map(Some);
                }
            }
        }
        Ok(None)
    }

    fn compare_entries<'b>(
        &mut self,
        cache_index: usize,
        entries: Vec<&'b CacheEntry>,
        time_variants: &TimeVariants,
    ) -> Result<GroupComparison<'b>> {
        let cache = &self.job.caches[cache_index];
        let entry_refs: Vec<_> = entries.iter().map(|entry| entry.as_entry_ref()).collect();
        let stored_values = self.client.read_values(&entry_refs)?;
        let mut comparison = GroupComparison { present_count: 0, mismatches: Vec::new() };
        for (entry, stored_value) in entries.into_iter().zip(stored_values) {
            comparison.present_count += u64::from(stored_value != StoredValue::Missing);
            let StoredValue::Value(stored_value) = stored_value else { continue };
            let mut differences = match entry.kind {
                EntryKind::Row => {
                    let config = &cache.entries[entry.config_index];
                    compare::find_differences(config, &entry.value, &stored_value, time_variants.get_values(&entry.key))
                }
                _ if stored_value == entry.value || COMMON_ABSENT_MARKERS.contains(&&stored_value[..]) => continue,
                _ => [Difference::in_value("the row is gone")].into(),
            };
            differences.retain(|difference| !compare::is_volatile_difference(cache, difference));
            if !differences.is_empty() {
                comparison.mismatches.push(Mismatch { entry, stored_value, differences });
            }
        }
        Ok(comparison)
    }

    /// Compares a prefix of `remaining_ranks`, and removes it from them.
    fn find_candidates(
        &mut self,
        cache_index: usize,
        remaining_ranks: &mut &[u32],
        totals: &mut CacheTotals,
        progress: &dyn Progress,
    ) -> Result<Candidates> {
        let mut candidates = Candidates::default();
        while candidates.time_variant_bytes < MAX_CANDIDATE_BYTES
            && let Some(batch) = self.fetch_next_batch(cache_index, remaining_ranks)?
        {
            totals.failed_id_count += batch.failures.len();
            self.report.checked += batch.entries.len() as u64;
            for entries in group_comparable_entries(&batch) {
                let comparison = self.compare_entries(cache_index, entries, &TimeVariants::default())?;
                totals.present_count += comparison.present_count;
                for Mismatch { entry, stored_value, differences } in comparison.mismatches {
                    totals.other_shape_count +=
                        u64::from(differences.iter().any(|difference| difference.affects_shape));
                    candidates.ranks.push(batch.get_rank(entry));
                    candidates.value_hashes_by_key.insert(entry.key.clone(), xxh3_64(&stored_value));
                    if self.job.caches[cache_index].command.is_some() {
                        candidates.time_variants.add_entry(entry);
                        candidates.time_variant_bytes += entry.get_size_bytes();
                    }
                }
            }
            progress.add_progress(batch.ranks.len() as u64);
        }
        candidates.ranks.dedup();
        Ok(candidates)
    }

    fn confirm_candidates(&mut self, cache_index: usize, mut candidates: Candidates) -> Result<Vec<StaleEntry>> {
        let mut stale_entries = Vec::new();
        let mut remaining_ranks = candidates.ranks.as_slice();
        while let Some(batch) = self.fetch_next_batch(cache_index, &mut remaining_ranks)? {
            let mut time_variants = candidates.time_variants.extract_batch(&batch);
            self.time_probe.add_variants(self.plan, &batch, &mut time_variants)?;
            for entries in group_comparable_entries(&batch) {
                for mismatch in self.compare_entries(cache_index, entries, &time_variants)?.mismatches {
                    let CacheEntry { key, is_hash, .. } = mismatch.entry;
                    let value_hash = xxh3_64(&mismatch.stored_value);
                    if candidates.value_hashes_by_key.remove(key) == Some(value_hash) {
                        self.record_stale_entry(&batch, &mismatch);
                        stale_entries.push(StaleEntry { key: key.clone(), is_hash: *is_hash, value_hash });
                    }
                }
            }
        }
        Ok(stale_entries)
    }

    /// Unlinks those of `entries` that still have their stale value.
    fn unlink_entries(&mut self, entries: &[StaleEntry]) -> Result<()> {
        let entry_refs: Vec<_> = entries.iter().map(StaleEntry::as_entry_ref).collect();
        let stored_values = self.client.read_values(&entry_refs)?;
        let mut unlinks = Vec::new();
        for (entry, stored_value) in entries.iter().zip(&stored_values) {
            if let StoredValue::Value(value) = stored_value
                && xxh3_64(value) == entry.value_hash
            {
                unlinks.push(Finalization::unlink(entry.as_entry_ref().with_value(value)));
            }
        }
        let matches = self.client.finalize_entries(&unlinks)?;
        self.report.repaired += matches.into_iter().filter(|&is_match| is_match).count() as u64;
        Ok(())
    }

    fn record_stale_entry(&mut self, batch: &Batch, mismatch: &Mismatch) {
        self.report.stale += 1;
        for difference in &mismatch.differences {
            *self.report.differences.entry(difference.description.clone()).or_default() += 1;
        }
        if self.report.examples.len() < MAX_EXAMPLES {
            let id = self.plan.caches[batch.cache_index].get(batch.get_rank(mismatch.entry));
            self.report.examples.push((self.job.caches[batch.cache_index].name.clone(), id.into()));
        }
    }
}
