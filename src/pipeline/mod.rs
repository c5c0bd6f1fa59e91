//! Runs the stages in order, with the hooks, the run record and the metrics around them.

mod hooks;
pub mod key_reads;
mod metrics;
pub mod repair;
mod replay_stage;
mod report;
mod stages;
pub mod status;

use std::time::Instant;

use anyhow::{Context, Result};

pub use report::{RunReport, StageReport};
pub use stages::{LoadStageOptions, Stages};

use crate::common::progress::{NoProgress, Progress};
use crate::config::Job;
use crate::store::Store;
use crate::store::runs::{self, RunOutcome, RunRecord};
use hooks::{Hook, run_hook};
use key_reads::{UnreadCache, UnreadSamples};

/// Runs `stages` on behalf of the CLI subcommand `command`. A failure is returned in the report.
pub fn run_pipeline(job: &Job, command: &'static str, stages: &Stages, progress: &dyn Progress) -> RunReport {
    tracing::info!(job = job.name, command, "run started");
    let start_instant = Instant::now();
    let mut report = RunReport::new(job, command);
    let result = prepare_and_run_stages(job, stages, &mut report, progress);
    report.finish_run(start_instant.elapsed(), result);
    if !stages.is_dry_run() {
        publish_outcome(job, &mut report);
    }
    tracing::info!(outcome = %report.outcome, seconds = report.duration_seconds, "run finished");
    report
}

fn prepare_and_run_stages(job: &Job, stages: &Stages, report: &mut RunReport, progress: &dyn Progress) -> Result<()> {
    stages.validate_job(job)?;
    if stages.writes_to_redis() {
        run_hook(job, Hook::Before, report)?;
    }
    let unread_samples = stages.writes_to_redis().then(|| UnreadSamples::inspect_redis(job));
    stages.run_stages(job, report, progress)?;
    let unread_caches = unread_samples.map(|samples| samples.compare_with_logs(job)).unwrap_or_default();
    report.warnings.extend(unread_caches.iter().filter_map(UnreadCache::format_warning));
    Ok(())
}

/// Runs the closing hooks and records the run. A failure here is a warning, because the stages' work is committed.
fn publish_outcome(job: &Job, report: &mut RunReport) {
    if report.has_completed_load() {
        report.warn_on_error(run_hook(job, Hook::After, report));
    }
    let record_result = record_run(job, report);
    report.warn_on_error(record_result);
    // Whatever `before` did must be undone, even if another run holds the lock.
    let needs_closing_hook = report.outcome == RunOutcome::LockHeld && !job.hooks.before.is_empty();
    if needs_closing_hook || matches!(report.outcome, RunOutcome::Warning | RunOutcome::Failure) {
        report.warn_on_error(run_hook(job, Hook::OnFailure, report));
    }
}

/// Appends the run to the store, and writes the metrics file even if the store is unavailable.
fn record_run(job: &Job, report: &mut RunReport) -> Result<()> {
    let record = report.to_record(job)?;
    let mut repair = repair::RepairReport::default();
    let append_result = repair::run_with_repair(job, &mut repair, &NoProgress, || append_to_history(job, &record));
    report.add_repair(repair);
    if let Some(path) = &job.metrics_path {
        let mut records = read_history(job).unwrap_or_default();
        if !records.iter().any(|stored| stored.start_time.timestamp_micros() == record.start_time.timestamp_micros()) {
            records.push(record.clone());
        }
        report.warn_on_error(metrics::write_metrics(path.as_ref(), &job.name, &records));
    }
    // If a store error failed the run, it has been reported already.
    if record.outcome.is_completed() {
        append_result?;
    }
    Ok(())
}

fn read_history(job: &Job) -> Result<Vec<RunRecord>> {
    runs::read_recent_records(&Store::open(&job.store)?)
}

/// Appends `record` and closes the store.
fn append_to_history(job: &Job, record: &RunRecord) -> Result<()> {
    // A failed run does not create a store.
    let store = if record.outcome.is_completed() {
        Some(Store::create(&job.store)?)
    } else {
        Store::open_if_exists(&job.store)?
    };
    let Some(store) = store else { return Ok(()) };
    runs::append_record(&store, record).context("cannot append to the `runs` table")?;
    tracing::debug!("run recorded");
    store.close()
}
