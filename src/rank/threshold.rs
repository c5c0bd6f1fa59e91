//! The weight at which a cutoff rule ends a hot set.
//!
//! This is not a Polars step. An eager sort needs all of a period's ids in memory, whereas a histogram streams the
//! `hits` column and has one entry for each distinct weight.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use arrow_array::Int64Array;
use foldhash::HashMap;

use crate::config::CutoffRule;
use crate::store::{CountFile, Skew, Store, parquet_io};

/// Weights below this are counted in an array, which is faster than a hash map.
const DENSE_WEIGHT_LIMIT: usize = 1024;
/// The denominator of a share in fixed point.
const SHARE_SCALE: u128 = 1_000_000_000_000;

/// A hot set is every id above `weight`, followed by the first `tie_count` ids at `weight` in byte order.
pub struct Threshold {
    pub weight: u64,
    pub tie_count: u64,
    pub skew: Skew,
    /// Of all ids. See [`build_histogram`].
    pub histogram: BTreeMap<u64, u64>,
}

/// Returns `share` of `total`, rounded up. It uses integers because, in floating point, 0.55 * 100 exceeds 55.
pub fn apply_share(share: f64, total: u64) -> u64 {
    let scaled_share = (share * SHARE_SCALE as f64).round() as u128;
    (scaled_share * u128::from(total)).div_ceil(SHARE_SCALE) as u64
}

/// Maps each weight in `counts` to the number of ids that have it.
pub fn build_histogram(store: &Store, counts: &CountFile) -> Result<BTreeMap<u64, u64>> {
    let mut dense_counts = vec![0u64; DENSE_WEIGHT_LIMIT];
    let mut sparse_counts = HashMap::<u64, u64>::default();
    for batch in parquet_io::read_batches(store, &counts.file, &["hits"])? {
        for &hits in parquet_io::get_column::<Int64Array>(&batch?, "hits")?.values() {
            match dense_counts.get_mut(hits as usize) {
                Some(id_count) => *id_count += 1,
                None => *sparse_counts.entry(hits as u64).or_default() += 1,
            }
        }
    }
    Ok((0..).zip(dense_counts).chain(sparse_counts).filter(|&(_, id_count)| id_count > 0).collect())
}

pub fn compute_skew(store: &Store, counts: &CountFile, rule: CutoffRule) -> Result<Skew> {
    Ok(compute_threshold(store, std::slice::from_ref(counts), rule)?.skew)
}

/// `parts` are at least one file, with disjoint ids.
pub fn compute_threshold(store: &Store, parts: &[CountFile], rule: CutoffRule) -> Result<Threshold> {
    let mut skew = Skew::default();
    let mut histogram = BTreeMap::<u64, u64>::new();
    for counts in parts {
        skew.keys += counts.file.row_count;
        skew.hits += counts.hits;
        for (weight, id_count) in build_histogram(store, counts)? {
            *histogram.entry(weight).or_default() += id_count;
        }
    }
    // In hits for `Coverage`, and otherwise in ids.
    let target = match rule {
        CutoffRule::Coverage(share) => apply_share(share, skew.hits),
        CutoffRule::Top(id_count) => id_count.min(skew.keys),
        CutoffRule::TopShare(share) => apply_share(share, skew.keys),
    };
    let mut remaining = target.max(1);
    for (&weight, &id_count) in histogram.iter().rev() {
        let units_per_id = if matches!(rule, CutoffRule::Coverage(_)) { weight.max(1) } else { 1 };
        let required_count = remaining.div_ceil(units_per_id);
        let selected_count = required_count.min(id_count);
        skew.hot_keys += selected_count;
        skew.hot_hits += selected_count * weight;
        if required_count <= id_count {
            return Ok(Threshold { weight, tie_count: required_count, skew, histogram });
        }
        remaining -= units_per_id * id_count;
    }
    bail!(
        "the counts of cache `{}` have too few ids for the cutoff in [rank]: sum them again with the current settings",
        parts[0].cache
    )
}
