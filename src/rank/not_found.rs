//! Removes a flood of requests for ids that do not exist from the counts that a plan is built from.
//!
//! Counts have no status, so a flood is recounted from the events. That is too slow for every period of every ranking.

use std::collections::btree_map::{BTreeMap, Entry};

use anyhow::Result;
use arrow_array::Int32Array;
use parking_lot::Mutex;

use super::RankContext;
use super::count_input::{get_time_range, merge_cache_runs, recount_period};
use super::history::compute_median;
use super::outliers::rewrite_counts;
use super::requests::list_event_files;
use super::threshold::build_histogram;
use crate::common::event::Event;
use crate::common::time::Timestamp;
use crate::count::spill::RunsByPeriod;
use crate::store::counts::{Count, CountCursor, CountReader};
use crate::store::{CountFile, parquet_io};

pub const NOT_FOUND_STATUSES: [u16; 2] = [404, 410];
const MIN_FLOOD_IDS: u64 = 1000;
/// In a flood, the missing ids are at least the period's ids divided by this.
const FLOOD_SHARE_DIVISOR: u64 = 3;
/// The most requested missing ids stay, up to the number of existing ids divided by this. Their markers save queries.
const RETAINED_SHARE_DIVISOR: u64 = 20;
/// The newest periods are always checked: the last complete one, and the one in progress.
const ALWAYS_CHECKED_PERIODS: usize = 2;

/// The requests that were answered with 404 or 410. Each period's events are read once, for all caches.
#[derive(Default)]
pub struct NotFoundCounts(Mutex<BTreeMap<Timestamp, NotFoundPeriod>>);

struct NotFoundPeriod {
    event_count: u64,
    /// `None` until a cache needs them.
    runs: Option<RunsByPeriod>,
}

impl NotFoundCounts {
    /// Returns `None` if the period of `counts` has fewer than `min_id_count` such requests, or its cache has none.
    fn stage_missing_id_counts(
        &self,
        context: &RankContext,
        counts: &CountFile,
        min_id_count: u64,
    ) -> Result<Option<CountFile>> {
        let mut periods = self.0.lock();
        let period = match periods.entry(counts.period) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(NotFoundPeriod { event_count: count_not_found_events(context, counts)?, runs: None })
            }
        };
        if period.event_count < min_id_count {
            return Ok(None);
        }
        let is_not_found = |event: &Event| event.status.is_some_and(|status| NOT_FOUND_STATUSES.contains(&status));
        let runs = match period.runs.take() {
            Some(runs) => runs,
            None => recount_period(context, counts.period, |_| true, is_not_found)?,
        };
        merge_cache_runs(context, &counts.cache, period.runs.insert(runs))
    }
}

/// Replaces each of `files` that has a flood with a staged copy without it.
pub fn remove_floods(context: &RankContext, files: &mut [CountFile]) -> Result<()> {
    let mut typical_id_count = compute_median(files.iter().map(|counts| counts.file.row_count));
    for (age, counts) in files.iter_mut().rev().enumerate() {
        if (age < ALWAYS_CHECKED_PERIODS || is_unusually_large(counts, typical_id_count))
            && let Some(cleaned) = remove_flood(context, counts)?
        {
            // The median is that of flooded periods if the flood has lasted.
            typical_id_count = typical_id_count.min(cleaned.file.row_count);
            *counts = cleaned;
        }
    }
    Ok(())
}

/// Returns a staged copy of `counts` without its flood. Reads nothing unless it has far more ids than `earlier_files`.
pub fn remove_period_flood(
    context: &RankContext,
    counts: &CountFile,
    earlier_files: &[CountFile],
) -> Result<Option<CountFile>> {
    let typical_id_count = compute_median(earlier_files.iter().map(|counts| counts.file.row_count));
    let is_suspect = !earlier_files.is_empty() && is_unusually_large(counts, typical_id_count);
    if is_suspect { remove_flood(context, counts) } else { Ok(None) }
}

fn is_unusually_large(counts: &CountFile, typical_id_count: u64) -> bool {
    let id_count = counts.file.row_count;
    id_count - id_count / FLOOD_SHARE_DIVISOR > typical_id_count
}

fn remove_flood(context: &RankContext, counts: &CountFile) -> Result<Option<CountFile>> {
    let min_id_count = MIN_FLOOD_IDS.max(counts.file.row_count / FLOOD_SHARE_DIVISOR);
    if counts.file.row_count < min_id_count {
        return Ok(None);
    }
    let missing = context.not_found_counts.stage_missing_id_counts(context, counts, min_id_count)?;
    // A cache in which every request is answered 404 counts them deliberately.
    let Some(missing) = missing.filter(|missing| missing.file.row_count >= min_id_count && missing.hits < counts.hits)
    else {
        return Ok(None);
    };
    let retained_count = counts.file.row_count.saturating_sub(missing.file.row_count) / RETAINED_SHARE_DIVISOR;
    let max_removed_hits = find_hits_after(context, &missing, retained_count)?;

    let mut reader = CountReader::new(context.store, &missing.file)?;
    let mut has_row = reader.advance()?;
    let cleaned = rewrite_counts(context.store, counts, |id, count| {
        while has_row && reader.id() < id {
            has_row = reader.advance()?;
        }
        let is_removed = has_row && reader.id() == id && reader.count().hits <= max_removed_hits;
        let removed = if is_removed { reader.count() } else { Count::default() };
        Ok(Count { hits: (count.hits - removed.hits).max(0), recency: (count.recency - removed.recency).max(0) })
    })?;
    let removed_id_count = counts.file.row_count - cleaned.file.row_count;
    tracing::info!(cache = counts.cache.as_str(), removed_id_count, "ignoring a flood of missing ids");
    Ok(Some(cleaned))
}

/// Returns the hits of the id that follows the `id_count` most requested ones.
fn find_hits_after(context: &RankContext, counts: &CountFile, id_count: u64) -> Result<i64> {
    let mut cumulative_count = 0;
    let bucket = build_histogram(context.store, counts)?.into_iter().rev().find(|(_, bucket_size)| {
        cumulative_count += bucket_size;
        cumulative_count > id_count
    });
    Ok(bucket.map_or(0, |(hits, _)| hits as i64))
}

/// Reads only the `status` column, so the result includes other routes: it is an upper bound of the missing ids.
fn count_not_found_events(context: &RankContext, counts: &CountFile) -> Result<u64> {
    let mut event_count = 0;
    for events in list_event_files(context.manifest, &get_time_range(context, counts.period)) {
        for batch in parquet_io::read_batches(context.store, &events.file, &["status"])? {
            let statuses: Int32Array = parquet_io::get_column(&batch?, "status")?;
            let known_statuses = statuses.iter().flatten();
            event_count +=
                known_statuses.filter(|&status| NOT_FOUND_STATUSES.contains(&(status as u16))).count() as u64;
        }
    }
    Ok(event_count)
}
