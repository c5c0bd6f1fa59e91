//! Checks the caches that have `replay`. It sends no request, because a request fills the application's cache.

use anyhow::Result;

use super::{CheckReport, Level, sample_plan};
use crate::config::Job;
use crate::redis::{Client, Server};
use crate::replay;
use crate::setup::key_sample::sample_databases;
use crate::setup::replay_reason::{self, ReplayReason};

/// Each cache of `job` has `replay`.
pub fn check_replayed_caches(job: &Job, report: &mut CheckReport) -> Result<()> {
    replay::validate_job(job)?;
    let plan = sample_plan::build_sample_plan(job, report);
    for (cache, ids) in job.caches.iter().zip(&plan.caches) {
        if ids.count_ids() == 0 {
            let message = "there are no URLs to replay: `preheat explain` shows why a line does not match";
            report.add_finding(Level::Warning, &cache.name, message);
        } else {
            let message = "the logs have URLs to replay; none was requested, and `preheat run --dry-run` lists them";
            report.add_finding(Level::Ok, &cache.name, message);
        }
    }
    // A replay does not use Redis, so it works even if Redis cannot be inspected.
    match find_replay_reason(job) {
        Ok(Some(reason)) => report.add_finding(Level::Ok, "replay", format!("`sql` is unsafe here: {reason}")),
        Ok(None) => {}
        Err(error) => tracing::info!(%error, "cannot inspect the entries in Redis"),
    }
    Ok(())
}

fn find_replay_reason(job: &Job) -> Result<Option<ReplayReason>> {
    if job.redis.is_none() {
        return Ok(None);
    }
    let mut samples = sample_databases(&mut Client::connect(&Server::from_config(job)?.without_retries())?)?;
    if let Some(reason) = replay_reason::inspect_samples(&mut samples) {
        return Ok(Some(reason));
    }
    for sample in &mut samples {
        let keys = sample.keys.clone();
        if let Some(reason) = replay_reason::inspect_keys(sample, &keys)? {
            return Ok(Some(reason));
        }
    }
    Ok(None)
}
