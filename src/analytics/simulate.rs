//! Replays stored requests through simulated caches of several sizes, each starting empty and starting preheated.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use chrono::{DateTime, Utc};
use rayon::prelude::*;
use serde::Serialize;

use super::StoreSnapshot;
use super::eviction::{EvictionPolicy, SimulatedCache};
use super::trace::{PlannedKey, Trace};
use crate::common::calendar::Calendar;
use crate::common::time::{MINUTE, SECOND, Timestamp};
use crate::config::Job;
use crate::store::{Manifest, QuerySavings};

/// A size is sufficient if its hit ratio is within this of the best.
const HIT_RATIO_TOLERANCE: f64 = 0.01;

pub struct SimulationOptions {
    /// The default is the start of the newest complete period.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// Capacities in keys. If empty, they are half, once and twice the size of the plan.
    pub sizes: Vec<usize>,
    pub policies: Vec<EvictionPolicy>,
    pub early_minutes: u32,
}

#[derive(Debug, Default, Serialize)]
pub struct ReplayStatistics {
    pub hit_ratio: f64,
    /// The number of misses.
    pub queries: u64,
    /// The number of misses in the first `early_minutes`.
    pub early_queries: u64,
    /// The maximum number of keys that expire in one second.
    pub expiry_peak: u64,
}

#[derive(Debug, Serialize)]
pub struct ScenarioResult {
    pub policy: EvictionPolicy,
    pub size: usize,
    pub cold: ReplayStatistics,
    pub preheated: ReplayStatistics,
}

#[derive(Debug, Serialize)]
pub struct Simulation {
    pub since: DateTime<Utc>,
    pub savings: QuerySavings,
    pub requests: usize,
    pub keys: usize,
    pub planned: usize,
    pub early_minutes: u32,
    pub results: Vec<ScenarioResult>,
    /// Redis's best policy at the smallest sufficient size. It is a pair because the JSON member is an array.
    #[serde(rename = "advice")]
    pub recommendation: Option<(EvictionPolicy, usize)>,
}

pub fn run_simulation(job: &Job, options: &SimulationOptions) -> Result<Simulation> {
    let snapshot = StoreSnapshot::open(job)?;
    let time_range = resolve_time_range(options, &snapshot.manifest, job.get_calendar())?;
    let since = time_range.start;
    let mut trace = Trace::read_requests(job, &snapshot, time_range)?;
    ensure!(
        !trace.requests.is_empty(),
        "no stored request matches a cache in the time range from {}: check --since and --until",
        since.to_datetime()
    );
    let requested_key_count = trace.count_keys();
    trace.add_plan(job, &snapshot, since)?;

    let sizes = resolve_sizes(options, &trace);
    let scenarios: Vec<_> =
        sizes.iter().flat_map(|&size| options.policies.iter().map(move |&policy| Scenario { policy, size })).collect();
    tracing::info!(request_count = trace.requests.len(), scenario_count = scenarios.len(), "replaying requests");
    let results: Vec<_> =
        scenarios.par_iter().map(|scenario| scenario.compare_starts(&trace, options.early_minutes)).collect();
    Ok(Simulation {
        since: since.to_datetime(),
        savings: trace.measure_savings(job, &snapshot, since)?,
        requests: trace.requests.len(),
        keys: requested_key_count,
        planned: trace.plan.len(),
        early_minutes: options.early_minutes,
        recommendation: recommend_scenario(&results).map(|result| (result.policy, result.size)),
        results,
    })
}

fn resolve_time_range(
    options: &SimulationOptions,
    manifest: &Manifest,
    calendar: Calendar,
) -> Result<Range<Timestamp>> {
    if let Some(since) = options.since {
        return Ok(since..options.until.unwrap_or(Timestamp::MAX));
    }
    let now = options.until.unwrap_or_else(Timestamp::now);
    let periods = manifest.counts.iter().map(|counts| counts.period);
    let last_complete = periods.clone().filter(|&period| calendar.get_period_end(period) <= now).max();
    let since =
        last_complete.or(periods.max()).context("no stored request matches a cache: run `preheat ingest` first")?;
    Ok(since..options.until.unwrap_or(calendar.get_period_end(since)))
}

/// Returns distinct sizes in ascending order.
fn resolve_sizes(options: &SimulationOptions, trace: &Trace) -> Vec<usize> {
    let mut sizes = options.sizes.clone();
    if sizes.is_empty() {
        let base_size = if trace.plan.is_empty() { trace.count_keys() / 4 } else { trace.plan.len() };
        sizes.extend([base_size / 2, base_size, base_size * 2].map(|size| size.max(1)));
    }
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

fn recommend_scenario(results: &[ScenarioResult]) -> Option<&ScenarioResult> {
    // With `noeviction`, the application's writes fail once Redis is full.
    let eligible =
        results.iter().filter(|result| result.policy.is_redis_policy() && result.policy != EvictionPolicy::Noeviction);
    let best_hit_ratio = eligible.clone().map(|result| result.preheated.hit_ratio).fold(0.0, f64::max);
    eligible
        .filter(|result| result.preheated.hit_ratio >= best_hit_ratio - HIT_RATIO_TOLERANCE)
        .min_by_key(|result| (result.size, result.preheated.queries))
}

struct Scenario {
    policy: EvictionPolicy,
    size: usize,
}

impl Scenario {
    fn compare_starts(&self, trace: &Trace, early_minutes: u32) -> ScenarioResult {
        ScenarioResult {
            policy: self.policy,
            size: self.size,
            cold: self.replay_trace(trace, &[], early_minutes),
            preheated: self.replay_trace(trace, &trace.plan, early_minutes),
        }
    }

    /// `trace` must have at least one request.
    fn replay_trace(&self, trace: &Trace, preloaded_keys: &[PlannedKey], early_minutes: u32) -> ReplayStatistics {
        // The clock starts on a whole minute, because Redis's LFU counters decay at minute boundaries.
        let clock_origin = trace.requests[0].timestamp.truncate_to(MINUTE);
        let convert_to_seconds = |timestamp: Timestamp| ((timestamp - clock_origin) / SECOND) as u32;
        let start_time = convert_to_seconds(trace.requests[0].timestamp);
        let early_end_time = start_time + 60 * early_minutes;

        let mut cache = SimulatedCache::new(self.policy, self.size, trace.count_keys());
        for planned_key in preloaded_keys.iter().take(self.size) {
            cache.insert_key(planned_key.key, start_time, planned_key.ttl_seconds);
        }
        let mut statistics = ReplayStatistics::default();
        for request in &trace.requests {
            let now = convert_to_seconds(request.timestamp);
            let is_hit = cache.request_key(request.key, now, trace.application_ttls[request.key as usize]);
            if !is_hit {
                statistics.queries += 1;
                statistics.early_queries += u64::from(now < early_end_time);
            }
        }
        statistics.hit_ratio = 1.0 - statistics.queries as f64 / trace.requests.len() as f64;
        statistics.expiry_peak = cache.measure_expiry_peak();
        statistics
    }
}
