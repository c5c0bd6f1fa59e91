//! Caps the hits of ids that one client requested in a loop, so that they do not use up the plan's `coverage`.

use std::collections::BTreeMap;

use anyhow::Result;

use super::threshold::build_histogram;
use crate::common::parallel::map_in_parallel;
use crate::store::counts::{Count, CountCursor, CountReader, CountWriter};
use crate::store::{CountFile, Store};

/// Outliers have this multiple of the hits of every other id. Under Zipf's law, adjacent ranks differ by at most 2.
const MIN_GAP_FACTOR: u64 = 10;
/// Together, outliers have at least the period's hits divided by this.
const MIN_SHARE_DIVISOR: u64 = 4;
/// There is at most one outlier in this many ids.
const MIN_IDS_PER_OUTLIER: u64 = 100;
/// An outlier keeps this multiple of the hits of the hottest other id, so that it still ranks first.
const CAP_FACTOR: u64 = 2;
/// Outliers in every period of a history of at least this length are the site's normal traffic.
const MIN_STEADY_PERIODS: usize = 3;

/// Replaces each of `files` that has outliers with a staged copy in which they are capped.
pub fn cap_outliers(store: &Store, files: &mut [CountFile]) -> Result<()> {
    let caps = find_hit_caps(store, files)?;
    if is_steady(&caps) {
        return Ok(());
    }
    for (counts, cap) in files.iter_mut().zip(caps) {
        if let Some(max_hits) = cap {
            *counts = apply_hit_cap(store, counts, max_hits)?;
        }
    }
    Ok(())
}

/// Returns a staged copy of `counts` if it has outliers. Only then are `earlier_files` read.
pub fn cap_period_outliers(
    store: &Store,
    counts: &CountFile,
    histogram: &BTreeMap<u64, u64>,
    earlier_files: &[CountFile],
) -> Result<Option<CountFile>> {
    let Some(max_hits) = find_hit_cap(counts, histogram) else { return Ok(None) };
    let mut caps = find_hit_caps(store, earlier_files)?;
    caps.push(Some(max_hits));
    (!is_steady(&caps)).then(|| apply_hit_cap(store, counts, max_hits)).transpose()
}

fn find_hit_caps(store: &Store, files: &[CountFile]) -> Result<Vec<Option<u64>>> {
    map_in_parallel(rayon::current_num_threads(), files, |counts| {
        Ok(find_hit_cap(counts, &build_histogram(store, counts)?))
    })
}

fn is_steady(caps: &[Option<u64>]) -> bool {
    caps.len() >= MIN_STEADY_PERIODS && caps.iter().all(Option::is_some)
}

fn apply_hit_cap(store: &Store, counts: &CountFile, max_hits: u64) -> Result<CountFile> {
    tracing::info!(cache = counts.cache.as_str(), max_hits, "capping the hits of outliers");
    rewrite_counts(store, counts, |_, count| Ok(limit_hits(count, max_hits as i64)))
}

/// Returns the cap below the lowest gap in `histogram` that separates outliers from the other ids.
fn find_hit_cap(counts: &CountFile, histogram: &BTreeMap<u64, u64>) -> Option<u64> {
    let mut cap = None;
    let mut outlier_count = 0;
    let mut outlier_hits = 0;
    for ((&hits, &id_count), &next_hits) in histogram.iter().rev().zip(histogram.keys().rev().skip(1)) {
        outlier_count += id_count;
        outlier_hits += hits * id_count;
        if outlier_count * MIN_IDS_PER_OUTLIER > counts.file.row_count {
            break;
        }
        if hits >= MIN_GAP_FACTOR * next_hits && outlier_hits * MIN_SHARE_DIVISOR >= counts.hits {
            cap = Some(CAP_FACTOR * next_hits);
        }
    }
    cap
}

fn limit_hits(count: Count, max_hits: i64) -> Count {
    if count.hits <= max_hits {
        count
    } else {
        Count { hits: max_hits, recency: count.recency / count.hits * max_hits }
    }
}

/// Writes a staged copy of `counts` with `map_count` applied to each id. It omits ids that have no hits left.
pub(super) fn rewrite_counts(
    store: &Store,
    counts: &CountFile,
    mut map_count: impl FnMut(&[u8], Count) -> Result<Count>,
) -> Result<CountFile> {
    let mut reader = CountReader::new(store, &counts.file)?;
    let mut writer = CountWriter::new_temporary(store)?;
    // The total can include ids that are not in the file, so only the change is applied to it.
    let mut total_hits = counts.hits as i64;
    while reader.advance()? {
        let count = map_count(reader.id(), reader.count())?;
        total_hits += count.hits - reader.count().hits;
        if count.hits > 0 {
            writer.push(reader.id(), count)?;
        }
    }
    Ok(CountFile { file: writer.finish()?, hits: total_hits as u64, ..counts.clone() })
}
