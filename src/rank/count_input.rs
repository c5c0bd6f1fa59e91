//! The counts that ranking reads: the store's, Spark's sums, or those of events before a given time.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::RankContext;
use super::requests::list_event_files;
use crate::common::event::Event;
use crate::common::time::Timestamp;
use crate::config::CacheConfig;
use crate::count::recount;
use crate::count::spill::{self, RunsByPeriod};
use crate::store::{CountFile, Manifest};

/// The `totals.json` that the Spark job writes. Each file has only the candidates for the hot set, but its totals are
/// those of the whole period.
#[derive(serde::Deserialize)]
struct SparkTotals {
    store_version: u64,
    counts: Vec<CountFile>,
}

pub fn read_summed_counts(directory: &Path, manifest: &Manifest) -> Result<Vec<CountFile>> {
    let path = std::path::absolute(directory)?.join("totals.json");
    let read_totals = || -> Result<SparkTotals> { Ok(serde_json::from_slice(&std::fs::read(&path)?)?) };
    let SparkTotals { store_version, mut counts } =
        read_totals().with_context(|| format!("cannot read {}", path.display()))?;
    let summed_hits = sum_hits(&counts);
    let stored_hits = sum_hits(&manifest.counts);
    ensure!(
        summed_hits == stored_hits,
        "the store's counts have changed since commit {store_version} was summed ({summed_hits} hits in {}, \
         {stored_hits} in the store): sum them again",
        path.display()
    );
    for period_counts in &mut counts {
        period_counts.file.path = path.with_file_name(&period_counts.file.path).to_string_lossy().into_owned();
    }
    counts.sort_by_key(|period_counts| period_counts.period);
    Ok(counts)
}

pub fn sum_hits(files: &[CountFile]) -> u64 {
    files.iter().map(|counts| counts.hits).sum()
}

/// Returns a cache's count files, oldest first. In a trial, the period that contains `context.until` is recounted from
/// the events before that time.
pub fn get_cache_counts(context: &RankContext, cache_name: &str, all_files: &[CountFile]) -> Result<Vec<CountFile>> {
    let until = context.until.unwrap_or(Timestamp::MAX);
    let mut files: Vec<_> =
        all_files.iter().filter(|counts| counts.cache == cache_name && counts.period < until).cloned().collect();
    if let Some(CountFile { period, .. }) = files.pop_if(|counts| counts.newest >= until) {
        let runs = recount_period(context, period, |cache| cache.name == cache_name, |_| true)?;
        files.extend(merge_cache_runs(context, cache_name, &runs)?);
    }
    Ok(files)
}

/// Returns the part of `period` that the ranking reads.
pub fn get_time_range(context: &RankContext, period: Timestamp) -> Range<Timestamp> {
    period..context.until.unwrap_or(Timestamp::MAX).min(context.job.get_calendar().get_period_end(period))
}

/// Counts the events in `period` that `event_filter` accepts, for the caches that `cache_filter` accepts.
pub fn recount_period(
    context: &RankContext,
    period: Timestamp,
    cache_filter: impl Fn(&CacheConfig) -> bool + Sync,
    event_filter: impl Fn(&Event) -> bool + Sync,
) -> Result<RunsByPeriod> {
    let time_range = get_time_range(context, period);
    let event_files: Vec<_> = list_event_files(context.manifest, &time_range).collect();
    tracing::info!(file_count = event_files.len(), "recounting a period");
    recount::count_events(context.job, context.store, &event_files, cache_filter, |event, _| {
        time_range.contains(&event.timestamp) && event_filter(event)
    })
}

/// Merges one cache's part of a result of [`recount_period`]. Returns `None` if it has no hits.
pub fn merge_cache_runs(context: &RankContext, cache_name: &str, runs: &RunsByPeriod) -> Result<Option<CountFile>> {
    let cache_index = context.job.find_cache_index(cache_name);
    let Some((key, cache_runs)) = runs.iter().find(|(key, _)| Some(key.cache_index) == cache_index) else {
        return Ok(None);
    };
    spill::merge_runs(context.store, cache_name, key.period_start, cache_runs, &[]).map(Some)
}
