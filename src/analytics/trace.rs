//! The input of a simulation: stored requests and a plan, with each id mapped to a dense key index.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use foldhash::{HashMap, HashSet};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::StoreSnapshot;
use crate::common::number_format::format_count;
use crate::common::time::Timestamp;
use crate::config::Job;
use crate::rank::build_trial_plans;
use crate::rank::requests::{for_each_request, hash_id, list_event_files};
use crate::rank::savings::{PlanSettings, RECOVERY_DURATION};
use crate::store::{QuerySavings, ranked};

const MAX_REQUEST_COUNT: u64 = 200_000_000;
/// The TTL in a cache that has no entries in the job. It exceeds the duration of any replay.
const UNKNOWN_TTL_SECONDS: u32 = u32::MAX / 2;
/// Differs from the seeds of key hashes, which are cache indexes.
const JITTER_SEED: u64 = u64::MAX;

pub struct Request {
    pub timestamp: Timestamp,
    pub key: u32,
}

pub struct PlannedKey {
    score: f64,
    pub key: u32,
    /// Includes jitter. `None` for a key that does not expire.
    pub ttl_seconds: Option<u32>,
}

#[derive(Default)]
pub struct Trace {
    keys_by_hash: HashMap<u64, u32>,
    /// For each key, the TTL in seconds with which the application writes it.
    pub application_ttls: Vec<Option<u32>>,
    /// Oldest first.
    pub requests: Vec<Request>,
    /// Highest score first.
    pub plan: Vec<PlannedKey>,
}

impl Trace {
    pub fn read_requests(job: &Job, snapshot: &StoreSnapshot, time_range: Range<Timestamp>) -> Result<Trace> {
        let event_count: u64 =
            list_event_files(&snapshot.manifest, &time_range).map(|events| events.file.row_count).sum();
        ensure!(
            event_count <= MAX_REQUEST_COUNT,
            "the time range has {} events, and the limit for a replay is {}: narrow --since and --until",
            format_count(event_count),
            format_count(MAX_REQUEST_COUNT)
        );
        let mut trace = Trace::default();
        for_each_request(job, &snapshot.store, &snapshot.manifest, &time_range, |event, cache_index, id| {
            let key = trace.intern_id(job, cache_index, id);
            trace.requests.push(Request { timestamp: event.timestamp, key });
        })?;
        trace.requests.par_sort_by_key(|request| request.timestamp);
        Ok(trace)
    }

    /// Compares the plan with a cache that holds the keys requested within their TTL before `flush_time`.
    ///
    /// Capacity is unlimited. Queries are counted from the first request, for [`RECOVERY_DURATION`] or the TTL.
    pub fn measure_savings(&self, job: &Job, snapshot: &StoreSnapshot, flush_time: Timestamp) -> Result<QuerySavings> {
        let ttls: Vec<_> = job.caches.iter().map(|cache| PlanSettings::new(&job.rank, cache).ttl).collect();
        let max_ttl = ttls.iter().copied().max().unwrap_or_default();
        let mut retained_hashes = HashSet::default();
        for_each_request(
            job,
            &snapshot.store,
            &snapshot.manifest,
            &(flush_time - max_ttl..flush_time),
            |event, cache_index, id| {
                if flush_time - event.timestamp <= ttls[cache_index] {
                    retained_hashes.insert(hash_id(cache_index, id));
                }
            },
        )?;
        let end_time =
            self.requests.first().map_or(flush_time, |first| first.timestamp) + max_ttl.min(RECOVERY_DURATION);
        let early_requests = self.requests.iter().take_while(|request| request.timestamp < end_time);
        let cold_keys: HashSet<_> = early_requests.map(|request| request.key).collect();
        let planned_count = self.plan.iter().filter(|planned| cold_keys.contains(&planned.key)).count();
        let retained_keys = retained_hashes.iter().filter_map(|hash| self.keys_by_hash.get(hash));
        let retained_count = retained_keys.filter(|key| cold_keys.contains(key)).count();
        let cold_queries = cold_keys.len() as f64;
        Ok(QuerySavings {
            cold_queries,
            queries_removed: planned_count as f64 / cold_queries,
            never_flushed: retained_count as f64 / cold_queries,
            planned_keys: self.plan.len() as u64,
            never_flushed_keys: retained_hashes.len() as u64,
        })
    }

    /// Adds the plan that a ranking at `timestamp` would have built.
    pub fn add_plan(&mut self, job: &Job, snapshot: &StoreSnapshot, timestamp: Timestamp) -> Result<()> {
        for plan in build_trial_plans(job, &snapshot.store, &snapshot.manifest, timestamp)? {
            let cache_index =
                job.find_cache_index(&plan.cache).with_context(|| format!("the job has no cache `{}`", plan.cache))?;
            let cache = &job.caches[cache_index];
            let mut rank = 0;
            ranked::for_each_ranked_id(&snapshot.store, &plan.file, usize::MAX, |id, score| {
                rank += 1;
                let key = self.intern_id(job, cache_index, id.as_bytes());
                let is_pinned = rank <= cache.pin_count;
                let full_ttl = if is_pinned { None } else { self.application_ttls[key as usize] };
                let ttl_factor = 1.0 - cache.jitter * compute_jitter_fraction(id);
                let ttl_seconds = full_ttl.map(|ttl| (f64::from(ttl) * ttl_factor) as u32);
                self.plan.push(PlannedKey { score, key, ttl_seconds });
                Ok(())
            })?;
        }
        self.plan.sort_by(|left, right| right.score.total_cmp(&left.score));
        Ok(())
    }

    pub fn count_keys(&self) -> usize {
        self.application_ttls.len()
    }

    fn intern_id(&mut self, job: &Job, cache_index: usize, id: &[u8]) -> u32 {
        *self.keys_by_hash.entry(hash_id(cache_index, id)).or_insert_with(|| {
            let cache = &job.caches[cache_index];
            let ttl_seconds = cache.entries.first().map_or(UNKNOWN_TTL_SECONDS, |entry| entry.ttl.as_secs() as u32);
            self.application_ttls.push(cache.has_redis_ttl.then_some(ttl_seconds));
            self.application_ttls.len() as u32 - 1
        })
    }
}

/// Maps an id to a uniformly distributed number in `0.0..1.0`, so that a simulation is deterministic.
fn compute_jitter_fraction(id: &str) -> f64 {
    let mantissa = xxh3_64_with_seed(id.as_bytes(), JITTER_SEED) >> (u64::BITS - f64::MANTISSA_DIGITS);
    mantissa as f64 / (1u64 << f64::MANTISSA_DIGITS) as f64
}
