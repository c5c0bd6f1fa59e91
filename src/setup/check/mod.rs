//! Tests a job against its logs, database and Redis, without writing to any of them.

mod entries;
mod missing_keys;
mod peak_hour;
mod replayed;
mod report;
mod rows;
mod sample_plan;

use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;

use self::entries::EntryChecker;
pub use self::report::{CheckReport, Finding, Level};
use crate::config::{Job, LoadConfig};
use crate::hydrate::source::CommandPool;
use crate::load::compare::time_probe::{TimeProbe, TimeVariants};
use crate::load::fetcher::EntryFetcher;
use crate::load::memory_budget::measure_available_bytes;
use crate::redis::{Client, Server};

pub fn check_job(job: &Job) -> Result<CheckReport> {
    let mut report = match job.select_loaded_caches() {
        Some(loaded_job) => check_loaded_caches(&loaded_job)?,
        None => CheckReport::default(),
    };
    if let Some(replayed_job) = job.select_replayed_caches() {
        replayed::check_replayed_caches(&replayed_job, &mut report)?;
    }
    Ok(report)
}

fn check_loaded_caches(job: &Job) -> Result<CheckReport> {
    // A server that is down is a finding, and not a reason to wait.
    let job = &Job { load: LoadConfig { retry_timeout: Duration::ZERO, ..job.load.clone() }, ..job.clone() };
    let redis_config = job.validate_for_load()?;
    let commands = CommandPool::new(job);
    let mut report = CheckReport::default();
    let plan = sample_plan::build_sample_plan(job, &mut report);
    let mut reader = report.record_error("database", EntryFetcher::connect(job, &commands));
    if let Some(note) = reader.as_mut().and_then(|reader| reader.get_primary_database().ok()?.format_role_note()) {
        report.add_finding(Level::Warning, "database", note);
    }

    let mut entry_checker = None;
    let connection = Server::from_config(job).and_then(|server| Client::connect(&server));
    if let Some(mut client) = report.record_error("redis", connection) {
        if let Some(available_bytes) = report.record_error("redis", measure_available_bytes(redis_config, &mut client))
        {
            let available = ByteSize(available_bytes as u64);
            let message = format!("connected; {available} is available for a load");
            if available_bytes > 0 {
                report.add_finding(Level::Ok, "redis", message);
            } else {
                report.add_finding(Level::Warning, "redis", message + ", so it would add no key");
            }
        }
        entry_checker = report.record_error("redis", EntryChecker::new(job, client));
    }

    let Some(mut reader) = reader else { return Ok(report) };
    let mut time_probe = TimeProbe::new(job, &commands);
    for (cache_index, cache) in job.caches.iter().enumerate() {
        let ids = &plan.caches[cache_index];
        tracing::info!(cache = %cache.name, id_count = ids.count_ids(), "checking a cache");
        let result = rows::check_rows(&mut reader, &plan, cache_index, cache, &mut report);
        let Some(Some(batch)) = report.record_error(&cache.name, result) else { continue };
        if let Some(checker) = &mut entry_checker {
            report.record_error(&cache.name, checker.check_permissions(&batch));
            let mut time_variants = TimeVariants::default();
            let result = time_probe
                .add_variants(&plan, &batch, &mut time_variants)
                .and_then(|()| checker.check_entries(cache, ids, &batch, &time_variants, &mut report));
            report.record_error(&cache.name, result);
        }
    }
    let result = peak_hour::check_ttls_cover_peak(job, &mut report);
    report.record_error("store", result);
    Ok(report)
}
