//! The time and outcome of a job's last run, and how much of its plan is in Redis now.

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::Serialize;

use super::key_reads::{UnreadCache, UnreadSamples};
use crate::common::error::format_error;
use crate::common::time::Timestamp;
use crate::config::Job;
use crate::load::ownership::WriteLog;
use crate::load::plan::Plan;
use crate::load::presence;
use crate::redis::{Client, Lock, Server};
use crate::store::Store;
use crate::store::runs::{self, RunOutcome, RunRecord};

/// The number of ids that one presence check looks up in Redis.
const PRESENCE_BATCH_SIZE: u32 = 10_000;

#[derive(Debug, Default, Serialize)]
pub struct JobStatus {
    /// Excludes runs that exited because the lock was held.
    pub last_run: Option<RunRecord>,
    pub last_load: Option<RunRecord>,
    /// The process that holds the job's lock.
    pub running_load: Option<String>,
    #[serde(rename = "newest_event")]
    pub newest_event_time: Option<DateTime<Utc>>,
    pub generation: Option<u64>,
    #[serde(rename = "plan_made")]
    pub plan_creation_time: Option<DateTime<Utc>>,
    pub caches: Vec<CacheStatus>,
    #[serde(rename = "unread")]
    pub unread_caches: Vec<UnreadCache>,
    #[serde(rename = "attention")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct CacheStatus {
    #[serde(rename = "cache")]
    pub cache_name: String,
    #[serde(rename = "planned")]
    pub planned_id_count: u32,
    #[serde(rename = "in_redis")]
    pub cached_id_count: u32,
    /// The fraction of the expected requests that are for the cached ids.
    pub coverage: Option<f64>,
}

pub fn get_status(job: &Job) -> Result<JobStatus> {
    let Some(store) = Store::open_if_exists(&job.store)? else {
        return Ok(JobStatus { warnings: vec!["this job has never run".into()], ..JobStatus::default() });
    };
    let mut status = read_stored_status(&store)?;
    drop(store);
    if let Some(run) = &status.last_run
        && run.outcome != RunOutcome::Success
    {
        let cause = run.error.as_ref().map_or_else(String::new, |error| format!(": {error}"));
        status.warnings.push(format!("the last `{}` ended as: {}{cause}", run.command, run.outcome));
    }
    status.running_load = Lock::find_holder(job);
    let has_plan = status.generation.is_some() || status.last_load.is_some();
    if job.redis.is_some()
        && has_plan
        && let Some(job) = job.select_loaded_caches()
    {
        match query_cache_statuses(&job) {
            Ok(caches) => status.caches = caches,
            Err(error) => status.warnings.push(format_error(&error)),
        }
        status.unread_caches = UnreadSamples::inspect_redis(&job).compare_with_logs(&job);
        status.warnings.extend(status.unread_caches.iter().filter_map(UnreadCache::format_warning));
    }
    Ok(status)
}

fn read_stored_status(store: &Store) -> Result<JobStatus> {
    let manifest = store.read_manifest()?;
    let records = runs::read_recent_records(store)?;
    let current_generation = manifest.get_current_generation();
    Ok(JobStatus {
        last_run: records.iter().rfind(|record| record.outcome != RunOutcome::LockHeld).cloned(),
        last_load: runs::find_last_load(&records).cloned(),
        newest_event_time: manifest.get_newest_event_time().map(Timestamp::to_datetime),
        generation: current_generation.map(|generation| generation.number),
        plan_creation_time: current_generation.map(|generation| generation.created_at),
        ..JobStatus::default()
    })
}

fn query_cache_statuses(job: &Job) -> Result<Vec<CacheStatus>> {
    let plan = Plan::read(job, None, usize::MAX)?;
    let mut client = Client::connect(&Server::from_config(job)?.without_retries())?;
    let write_log = WriteLog::read(job, &mut client)?;
    let mut statuses = Vec::new();
    for (cache, ranked_ids) in job.caches.iter().zip(&plan.caches) {
        let mut cached_id_count = 0;
        let mut cached_score = 0.0;
        for start_index in (0..ranked_ids.count_ids()).step_by(PRESENCE_BATCH_SIZE as usize) {
            let end_index = ranked_ids.count_ids().min(start_index + PRESENCE_BATCH_SIZE);
            let ids: Vec<_> = (start_index..end_index).map(|index| ranked_ids.get(index)).collect();
            let presence_flags = presence::check_presence(job, cache, &ids, &write_log, &mut client)?;
            let scores = &ranked_ids.scores[start_index as usize..];
            for (_, &score) in presence_flags.into_iter().zip(scores).filter(|(is_present, _)| *is_present) {
                cached_id_count += 1;
                cached_score += f64::from(score);
            }
        }
        statuses.push(CacheStatus {
            cache_name: cache.name.clone(),
            planned_id_count: ranked_ids.count_ids(),
            cached_id_count,
            coverage: (ranked_ids.total_score > 0.0).then(|| cached_score / ranked_ids.total_score),
        });
    }
    Ok(statuses)
}
