//! Weighted samples of a history's ids, to fit and evaluate the forecast on.

use std::ops::Range;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::count_input::sum_hits;
use super::history::{History, PeriodCount};
use crate::common::parallel::map_in_parallel;
use crate::store::Store;

/// A history with at most this many rows for each requested id is used whole rather than sampled.
const MAX_UNSAMPLED_ROWS_PER_ID: u64 = 8;
/// The bits of an id's hash that decide whether it is sampled: as many as an `f32` represents exactly.
const HASH_BITS: u32 = f32::MANTISSA_DIGITS;

#[derive(Default)]
pub struct Samples {
    /// Drawn with probability proportional to hits, to estimate numbers of requests.
    pub by_hits: Sample,
    /// Drawn with equal probability, to estimate numbers of ids.
    pub uniform: Sample,
    /// Whether both include every id.
    pub is_complete: bool,
}

#[derive(Default)]
pub struct Sample {
    /// The counts of all sampled ids, concatenated.
    counts: Vec<PeriodCount>,
    entries: Vec<SampleEntry>,
}

struct SampleEntry {
    count_range: Range<usize>,
    sample_weight: f32,
}

pub struct SampledId<'a> {
    /// Oldest first.
    pub counts: &'a [PeriodCount],
    /// The inverse of the probability that the id is sampled.
    pub sample_weight: f32,
}

impl Samples {
    /// Draws about `size` ids by hits. The id's hash decides, so the result is deterministic.
    pub fn draw(store: &Store, history: &History, size: usize) -> Result<Samples> {
        let max_row_count = MAX_UNSAMPLED_ROWS_PER_ID * size as u64;
        let is_complete = history.count_rows() <= max_row_count;
        let probability_per_hit = if is_complete { 1.0 } else { size as f32 / sum_hits(history.files) as f32 };
        let uniform_probability = max_row_count as f32 / history.count_rows() as f32;
        let ranges = history.split_id_ranges(store)?;
        let parts = map_in_parallel(ranges.len(), &ranges, |range| {
            let mut part = Samples::default();
            history.for_each_id_in(store, range, |id, counts| {
                let hits: f32 = counts.iter().map(|count| count.hits).sum();
                let variate = (xxh3_64(id) >> (u64::BITS - HASH_BITS)) as f32 / (1 << HASH_BITS) as f32;
                part.by_hits.add_if_drawn(counts, variate, probability_per_hit * hits);
                part.uniform.add_if_drawn(counts, variate, uniform_probability);
                Ok(())
            })?;
            Ok(part)
        })?;
        let mut samples = Samples { is_complete, ..Samples::default() };
        for part in parts {
            samples.by_hits.append(&part.by_hits);
            samples.uniform.append(&part.uniform);
        }
        Ok(samples)
    }
}

impl Sample {
    /// `variate` is uniform in `0.0..1.0`.
    #[inline]
    fn add_if_drawn(&mut self, counts: &[PeriodCount], variate: f32, probability: f32) {
        if variate < probability {
            self.add_id(counts, 1.0 / probability.min(1.0));
        }
    }

    fn add_id(&mut self, counts: &[PeriodCount], sample_weight: f32) {
        let start = self.counts.len();
        self.counts.extend(counts);
        self.entries.push(SampleEntry { count_range: start..self.counts.len(), sample_weight });
    }

    fn append(&mut self, other: &Sample) {
        for id in other.iter() {
            self.add_id(id.counts, id.sample_weight);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = SampledId<'_>> {
        self.entries.iter().map(|entry| SampledId {
            counts: &self.counts[entry.count_range.clone()],
            sample_weight: entry.sample_weight,
        })
    }

    /// Estimates the sum of `measure_id` over all ids of the history.
    pub fn estimate_total(&self, measure_id: impl Fn(&[PeriodCount]) -> f64) -> f64 {
        self.iter().map(|id| f64::from(id.sample_weight) * measure_id(id.counts)).sum()
    }
}
