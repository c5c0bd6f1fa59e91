//! The cost of a miss for each planned id, from the durations in the logs.

use anyhow::Result;
use arrow_array::{Array, Float64Array};
use foldhash::HashMap;

use super::history::compute_median;
use super::requests::{for_each_request, hash_id, list_event_files};
use crate::common::time::{Interval, Timestamp};
use crate::config::Job;
use crate::store::{EventFile, Store, parquet_io};

/// A cost is within this factor of the median, so that one timeout does not outweigh every score.
const MAX_COST_RATIO: f32 = 100.0;
/// Logs round short durations to zero.
const MIN_DURATION_MS: f32 = 1.0;

/// The slowest of an id's recent requests is taken to be a miss. The default has equal costs.
#[derive(Default)]
pub struct MissCosts {
    durations_ms_by_hash: HashMap<u64, f32>,
    median_ms: f32,
}

impl MissCosts {
    /// Reads the events of the last period's duration, for `ids`: pairs of an index into `Job::caches` and an id.
    pub fn measure<'a>(job: &Job, ids: impl Iterator<Item = (usize, &'a str)>) -> Result<MissCosts> {
        let store = Store::open(&job.store)?;
        let manifest = store.read_manifest()?;
        let Some(newest) = manifest.get_newest_event_time() else { return Ok(MissCosts::default()) };
        let start = newest.min(Timestamp::now()) - Interval::from(job.rank.period.get_duration());
        let time_range = start..Timestamp::MAX;
        let largest_file = list_event_files(&manifest, &time_range).max_by_key(|events| events.file.row_count);
        if !largest_file.map_or(Ok(false), |events| has_durations(&store, events))? {
            return Ok(MissCosts::default());
        }
        let mut durations_ms_by_hash: HashMap<_, _> =
            ids.map(|(cache_index, id)| (hash_id(cache_index, id.as_bytes()), 0.0_f32)).collect();
        for_each_request(job, &store, &manifest, &time_range, |event, cache_index, id| {
            if let Some(duration_ms) = event.duration_ms
                && let Some(max_ms) = durations_ms_by_hash.get_mut(&hash_id(cache_index, id))
            {
                *max_ms = max_ms.max(duration_ms as f32).max(MIN_DURATION_MS);
            }
        })?;
        durations_ms_by_hash.retain(|_, duration_ms| *duration_ms > 0.0);
        let median_ms = compute_median(durations_ms_by_hash.values().map(|&duration_ms| duration_ms as u64)) as f32;
        Ok(MissCosts { durations_ms_by_hash, median_ms })
    }

    /// Returns the cost as a multiple of the median, or 1 if it is unknown.
    pub fn get_relative_cost(&self, cache_index: usize, id: &str) -> f32 {
        let duration_ms = self.durations_ms_by_hash.get(&hash_id(cache_index, id.as_bytes()));
        duration_ms
            .map_or(1.0, |duration_ms| (duration_ms / self.median_ms).clamp(1.0 / MAX_COST_RATIO, MAX_COST_RATIO))
    }
}

fn has_durations(store: &Store, events: &EventFile) -> Result<bool> {
    for batch in parquet_io::read_batches(store, &events.file, &["duration_ms"])? {
        let durations: Float64Array = parquet_io::get_column(&batch?, "duration_ms")?;
        if durations.null_count() < durations.len() {
            return Ok(true);
        }
    }
    Ok(false)
}
