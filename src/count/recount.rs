//! Keeps the `counts` table equal to the result of applying the job's routes to the stored events.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::aggregator::CountAggregator;
use super::spill::{self, CachePeriod, RunsByPeriod, Sign, SortedRun, SpillFile};
use crate::common::event::Event;
use crate::common::time::Timestamp;
use crate::config::{CacheConfig, Job};
use crate::route::{Router, StoredFieldFilter};
use crate::store::schema::Table;
use crate::store::{CountFile, EventFile, Manifest, ManifestTransaction, SourceId, Store, events};

/// In `RebuiltCache::missing_names`, stands for the masked segments of paths. No extra field has this name.
const MASKED_PATH_NAME: &str = "path";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MergeMode {
    /// Leave one count file for each cache and period.
    Merge,
    /// Write new counts to separate files, for Spark to sum.
    Append,
}

#[derive(Default)]
pub struct CountRebuild {
    pub runs: RunsByPeriod,
    pub caches: Vec<RebuiltCache>,
}

pub struct RebuiltCache {
    name: String,
    /// The fields, and `?name` for query parameters, that its routes use and some stored events do not have.
    pub missing_names: BTreeSet<String>,
}

impl RebuiltCache {
    pub fn format_notes(&self) -> Vec<String> {
        let cache_name = &self.name;
        let mut notes =
            vec![format!("cache `{cache_name}` is new or changed, so its counts were rebuilt from the stored events")];
        if !self.missing_names.is_empty() {
            let describe_name = |name: &String| match name.strip_prefix('?') {
                Some(parameter) => format!("the query parameter `{parameter}`"),
                None if name == MASKED_PATH_NAME => "the masked segments of paths".into(),
                None => format!("the field `{name}`"),
            };
            let descriptions: Vec<_> = self.missing_names.iter().map(describe_name).collect();
            notes.push(format!(
                "cache `{cache_name}` needs {}, which earlier events were stored without; \
                 `preheat ingest --reread` reads the remaining logs again",
                descriptions.join(" and ")
            ));
        }
        notes
    }
}

/// Counts the events in `files` that `event_filter` accepts, for the caches that `cache_filter` accepts.
pub fn count_events(
    job: &Job,
    store: &Store,
    files: &[&EventFile],
    cache_filter: impl Fn(&CacheConfig) -> bool + Sync,
    event_filter: impl Fn(&Event, SourceId) -> bool + Sync,
) -> Result<RunsByPeriod> {
    if files.is_empty() {
        return Ok(RunsByPeriod::new());
    }
    let spill = SpillFile::new(store)?;
    files.par_iter().try_for_each(|file| {
        let mut router = Router::with_cache_filter(job, &cache_filter);
        let mut aggregator = CountAggregator::new(&spill, job.get_calendar());
        for batch in events::read_event_batches(store, file, &job.extra_fields)? {
            batch?.for_each_event(|event, source_id| {
                if event_filter(event, source_id) {
                    router.route_event(event, |cache_index, id| aggregator.add_hit(cache_index, event.timestamp, id));
                }
            });
            aggregator.flush_if_full()?;
        }
        aggregator.flush()
    })?;
    Ok(spill.list_runs())
}

fn compute_counting_digests(job: &Job) -> BTreeMap<String, String> {
    let caches = job.caches.iter().filter(|cache| cache.uses_log_ids());
    caches.map(|cache| (cache.name.clone(), job.compute_counting_digest(cache))).collect()
}

/// Whether the counts in `manifest` were computed with the job's present settings.
pub fn are_counts_current(job: &Job, manifest: &Manifest) -> bool {
    manifest.counting_digests == compute_counting_digests(job)
}

/// Removes the counts and hot sets of changed or removed caches from `manifest`, and recounts new or changed caches.
pub fn rebuild_stale_counts(job: &Job, store: &Store, manifest: &mut Manifest) -> Result<CountRebuild> {
    super::ownership::claim_counts(job, manifest)?;
    let old_digests = std::mem::replace(&mut manifest.counting_digests, compute_counting_digests(job));
    let new_digests = &manifest.counting_digests;
    let is_unchanged =
        |name: &String| new_digests.get(name).is_some_and(|digest| old_digests.get(name) == Some(digest));
    manifest.counts.retain(|file| is_unchanged(&file.cache));
    manifest.hot.retain(|file| is_unchanged(&file.cache));

    let is_stale = |cache: &CacheConfig| cache.uses_log_ids() && !is_unchanged(&cache.name);
    if manifest.events.is_empty() || !job.caches.iter().any(is_stale) {
        return Ok(CountRebuild::default());
    }
    let router = Router::with_cache_filter(job, is_stale);
    let masked_cache_indexes = Mutex::new(BTreeSet::new());
    let files: Vec<_> = manifest.events.iter().collect();
    let runs = count_events(job, store, &files, is_stale, |event, _| {
        for cache_index in router.list_caches_hidden_by_mask(event) {
            masked_cache_indexes.lock().insert(cache_index);
        }
        true
    })?;
    let mut caches = Vec::new();
    for (cache_index, cache) in job.caches.iter().enumerate().filter(|(_, cache)| is_stale(cache)) {
        tracing::info!(cache = cache.name, "rebuilt counts from the stored events");
        let masked_name = masked_cache_indexes.lock().contains(&cache_index).then(|| MASKED_PATH_NAME.into());
        let missing_names = manifest
            .events
            .iter()
            .flat_map(|file| StoredFieldFilter::find_missing_names(cache, &file.stored_names))
            .chain(masked_name)
            .collect();
        caches.push(RebuiltCache { name: cache.name.clone(), missing_names });
    }
    Ok(CountRebuild { runs, caches })
}

/// Removes the counts of the periods that start at `period_starts`, and counts their events again.
pub fn recount_periods(
    job: &Job,
    store: &Store,
    manifest: &mut Manifest,
    period_starts: &BTreeSet<Timestamp>,
) -> Result<RunsByPeriod> {
    manifest.counts.retain(|file| !period_starts.contains(&file.period));
    let overlaps_period = |file: &&EventFile| {
        period_starts.range(job.get_calendar().get_period_start(file.oldest)..=file.newest).next().is_some()
    };
    let files: Vec<_> = manifest.events.iter().filter(overlaps_period).collect();
    let mut runs = count_events(job, store, &files, |_| true, |_, _| true)?;
    runs.retain(|cache_period, _| period_starts.contains(&cache_period.period_start));
    Ok(runs)
}

/// The counts of one cache in one period.
#[derive(Default)]
struct PeriodCounts {
    stored_files: Vec<CountFile>,
    runs: Vec<SortedRun>,
}

/// Adds `runs` to the transaction's counts. Call [`rebuild_stale_counts`] first, to remove unknown caches.
pub fn apply_runs(
    job: &Job,
    store: &Store,
    transaction: &mut ManifestTransaction,
    runs: RunsByPeriod,
    mode: MergeMode,
) -> Result<()> {
    let mut periods = BTreeMap::<CachePeriod, PeriodCounts>::new();
    for file in std::mem::take(&mut transaction.manifest.counts) {
        let cache_index = job.find_cache_index(&file.cache).expect("rebuild_stale_counts removes unknown caches");
        periods.entry(CachePeriod { cache_index, period_start: file.period }).or_default().stored_files.push(file);
    }
    for (cache_period, period_runs) in runs {
        periods.entry(cache_period).or_default().runs = period_runs;
    }

    let mut merges = Vec::new();
    for (cache_period, mut counts) in periods {
        // A subtraction needs the stored counts in either mode, because a file holds no negative count.
        let has_subtraction = counts.runs.iter().any(|run| run.sign == Sign::Negative);
        let is_changed = !counts.runs.is_empty() || counts.stored_files.len() > 1;
        let should_merge_stored = has_subtraction || mode == MergeMode::Merge && is_changed;
        if !should_merge_stored {
            transaction.manifest.counts.append(&mut counts.stored_files);
        }
        if should_merge_stored || !counts.runs.is_empty() {
            merges.push((cache_period, counts));
        }
    }
    tracing::info!(period_count = merges.len(), ?mode, "merging counts");
    let merged_files = merges.par_iter().with_max_len(1).map(|(cache_period, counts)| {
        let cache_name = &job.caches[cache_period.cache_index].name;
        spill::merge_runs(store, cache_name, cache_period.period_start, &counts.runs, &counts.stored_files)
    });
    add_count_files(job, transaction, merged_files.collect::<Result<_>>()?);
    Ok(())
}

/// Lists the non-empty `staged_files` in the manifest, and removes the hot sets of periods that have no counts.
fn add_count_files(job: &Job, transaction: &mut ManifestTransaction, staged_files: Vec<CountFile>) {
    for mut counts in staged_files.into_iter().filter(|counts| counts.hits > 0) {
        let period_name = job.get_calendar().format_period(counts.period);
        counts.file = transaction.add_file(&counts.file, Table::Counts, &[&counts.cache, &period_name]);
        transaction.manifest.counts.push(counts);
    }
    let manifest = &mut transaction.manifest;
    manifest.counts.sort_by(|left, right| left.cache.cmp(&right.cache).then(left.period.cmp(&right.period)));
    let counted_periods: BTreeSet<_> = manifest.counts.iter().map(|file| (&file.cache, file.period)).collect();
    manifest.hot.retain(|file| counted_periods.contains(&(&file.cache, file.period)));
}
