//! Selects the ids that `check` tests.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{CheckReport, Level};
use crate::config::{CacheConfig, Job};
use crate::load::compare::SAMPLE_SIZE;
use crate::load::plan::Plan;
use crate::route::Router;
use crate::setup::log_sample::LogSample;

/// Returns the stored plan's hottest ids. A cache that has none gets the hottest ids at the start of the logs.
pub fn build_sample_plan(job: &Job, report: &mut CheckReport) -> Plan {
    let stored_plan = Plan::read(job, None, SAMPLE_SIZE as usize);
    if !job.caches.iter().any(CacheConfig::uses_log_ids) {
        return report.record_error("ids", stored_plan).unwrap_or_else(|| Plan::empty(job));
    }
    let mut plan = stored_plan.unwrap_or_else(|_| Plan::empty(job));
    let needs_logs =
        job.caches.iter().zip(&plan.caches).any(|(cache, ids)| cache.uses_log_ids() && ids.count_ids() == 0);
    if needs_logs && let Some(sample) = report.record_error("logs", LogSample::from_job(job)) {
        let message = format!("{} format; there is no plan yet, so ids come from the first lines", sample.format);
        report.add_finding(Level::Ok, "logs", message);
        fill_empty_caches(job, &sample, &mut plan);
    }
    plan
}

fn fill_empty_caches(job: &Job, sample: &LogSample, plan: &mut Plan) {
    let mut router = Router::new(job);
    let mut hit_counts_by_cache = vec![BTreeMap::<String, u32>::new(); job.caches.len()];
    for event in &sample.events {
        router.route_event(event, |cache_index, id| {
            *hit_counts_by_cache[cache_index].entry(String::from_utf8_lossy(id).into_owned()).or_default() += 1;
        });
    }
    for (ids, hit_counts) in plan.caches.iter_mut().zip(hit_counts_by_cache) {
        if ids.count_ids() > 0 {
            continue;
        }
        let mut hit_counts = Vec::from_iter(hit_counts);
        hit_counts.sort_by_key(|(_, hit_count)| Reverse(*hit_count));
        for (id, hit_count) in hit_counts.into_iter().take(SAMPLE_SIZE as usize) {
            ids.push(&id, hit_count.into());
        }
    }
}
