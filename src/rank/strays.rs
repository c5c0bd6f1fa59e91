//! Excludes lines with a wrong timestamp, which would otherwise be taken for the newest traffic.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use anyhow::Result;
use arrow_array::Int64Array;

use super::history::{compute_median, get_lookback_count};
use super::outliers::rewrite_counts;
use crate::common::calendar::Calendar;
use crate::common::time::{Interval, Timestamp};
use crate::store::counts::{Count, PERIOD_GAIN};
use crate::store::{CountFile, Store, parquet_io};

/// A period with fewer hits is no reference for the size of another.
const MIN_REFERENCE_HITS: u64 = 100;
const REFERENCE_PERIOD_COUNT: usize = 7;
/// A sparse period has less than the typical hits divided by this.
const SPARSE_HITS_DIVISOR: u64 = 100;
/// A sparse period also has less than the typical number of ids divided by this.
const SPARSE_IDS_DIVISOR: u64 = 20;
/// Events are stray if they follow the rest of the traffic by a period divided by this.
const STRAY_GAP_DIVISOR: i64 = 4;
/// The traffic of a period ends at the time after which only this many ids were requested.
const MAX_STRAY_IDS: usize = 10;
/// A period with fewer ids has too few to tell when its traffic ends.
const MIN_DATED_IDS: u64 = 100;

/// Whether the period at `index` has a negligible fraction of the traffic of those before it.
fn is_sparse_period(files: &[CountFile], index: usize, calendar: Calendar) -> bool {
    let earlier_files = files[..index].iter().rev().take(get_lookback_count(calendar.period));
    let references = earlier_files.filter(|counts| counts.hits >= MIN_REFERENCE_HITS).take(REFERENCE_PERIOD_COUNT);
    let typical_hits = compute_median(references.clone().map(|counts| counts.hits));
    let typical_id_count = compute_median(references.map(|counts| counts.file.row_count));
    files[index].hits * SPARSE_HITS_DIVISOR < typical_hits
        && files[index].file.row_count * SPARSE_IDS_DIVISOR < typical_id_count
}

/// Returns the newest period that is complete at `now` and not sparse or, if there is none, the newest not sparse.
pub fn find_reference_period(files: &[CountFile], calendar: Calendar, now: Timestamp) -> Option<&CountFile> {
    let indexes = (0..files.len()).rev().filter(|&index| !is_sparse_period(files, index, calendar));
    let mut candidates = indexes.map(|index| &files[index]);
    candidates.clone().find(|counts| calendar.get_period_end(counts.period) <= now).or_else(|| candidates.next())
}

/// Removes the sparse periods at the end of `files`, except one that continues the traffic before it.
pub fn trim_stray_periods(files: &[CountFile], calendar: Calendar) -> &[CountFile] {
    let Some(last_index) = (0..files.len()).rfind(|&index| !is_sparse_period(files, index, calendar)) else {
        return files;
    };
    let stray_time = files[last_index].newest + Interval::from(calendar.period.get_duration()) / STRAY_GAP_DIVISOR;
    let is_continued = files.get(last_index + 1).is_some_and(|next| next.newest < stray_time);
    &files[..=last_index + usize::from(is_continued)]
}

/// If a few events are long after the rest of their period, returns counts that end with the rest.
pub fn clamp_stray_times(store: &Store, counts: &CountFile, calendar: Calendar) -> Result<Option<CountFile>> {
    if counts.file.row_count < MIN_DATED_IDS {
        return Ok(None);
    }
    let end_weight = find_end_weight(store, counts)?;
    let duration = calendar.get_period_end(counts.period) - counts.period;
    let end_fraction = (end_weight as f64).log(PERIOD_GAIN);
    let end_time = counts.period + Interval::from_micros((end_fraction * duration.as_micros() as f64) as i64);
    if counts.newest - end_time < duration / STRAY_GAP_DIVISOR {
        return Ok(None);
    }
    let clamped = rewrite_counts(store, counts, |_, count| {
        Ok(Count { hits: count.hits, recency: count.recency.min(count.hits.saturating_mul(end_weight)) })
    })?;
    Ok(Some(CountFile { newest: end_time, ..clamped }))
}

/// Returns the highest mean recency weight of an id's hits, excluding the first [`MAX_STRAY_IDS`] ids.
fn find_end_weight(store: &Store, counts: &CountFile) -> Result<i64> {
    let mut highest_weights = BinaryHeap::from([Reverse(1_i64); MAX_STRAY_IDS + 1]);
    for batch in parquet_io::read_batches(store, &counts.file, &["hits", "recency"])? {
        let batch = batch?;
        let all_hits: Int64Array = parquet_io::get_column(&batch, "hits")?;
        let all_recencies: Int64Array = parquet_io::get_column(&batch, "recency")?;
        for (&hits, &recency) in all_hits.values().iter().zip(all_recencies.values()) {
            if let Some(mut lowest) = highest_weights.peek_mut()
                && recency > lowest.0.saturating_mul(hits)
            {
                *lowest = Reverse(recency / hits.max(1));
            }
        }
    }
    Ok(highest_weights.peek().map_or(1, |lowest| lowest.0))
}
