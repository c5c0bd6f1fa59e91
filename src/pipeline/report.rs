//! The result of a run. `--json` prints it, and hooks receive it on standard input.

use std::time::Duration;

use anyhow::{Context, Result};
use chrono::{DateTime, Utc};
use serde::Serialize;

use super::repair::RepairReport;
use crate::common::error::{ExitStatus, format_error};
use crate::common::host::get_host_name;
use crate::config::Job;
use crate::store::runs::{RunOutcome, RunRecord, StageCounts};
use crate::{ingest, load, rank, replay};

const MAX_STORED_ERROR_CHARS: usize = 500;

#[derive(Default, Serialize)]
pub struct RunReport {
    #[serde(rename = "job")]
    pub job_name: String,
    pub command: &'static str,
    #[serde(rename = "started")]
    pub start_time: DateTime<Utc>,
    #[serde(rename = "seconds")]
    pub duration_seconds: f64,
    pub outcome: RunOutcome,
    #[serde(rename = "exit_code")]
    pub exit_status: ExitStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ingest: Option<StageReport<ingest::IngestReport>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<StageReport<rank::RankReport>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<StageReport<load::LoadReport>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay: Option<StageReport<replay::ReplayReport>>,
    #[serde(rename = "attention")]
    pub warnings: Vec<String>,
    pub error: Option<String>,
    /// The last stage that failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_stage: Option<&'static str>,
    /// The defective files that the run found in the store, and what replaced them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub repaired: Vec<String>,
}

/// A stage's own report, and the stage's duration.
#[derive(Serialize)]
pub struct StageReport<T> {
    #[serde(flatten)]
    pub report: T,
    #[serde(rename = "seconds")]
    pub duration_seconds: f64,
}

impl RunReport {
    pub(super) fn new(job: &Job, command: &'static str) -> RunReport {
        RunReport { job_name: job.name.clone(), command, start_time: Utc::now(), ..RunReport::default() }
    }

    /// Sets the duration and the outcome from the `result` of the stages.
    pub(super) fn finish_run(&mut self, duration: Duration, result: Result<()>) {
        self.duration_seconds = duration.as_secs_f64();
        match result {
            Ok(()) => self.set_exit_status(ExitStatus::from_warnings(&self.warnings)),
            Err(error) => {
                self.set_exit_status(ExitStatus::from_error(&error));
                self.error = Some(format_error(&error));
            }
        }
    }

    /// Adds the error in `result` as a warning. A run that failed retains its exit status.
    pub(super) fn warn_on_error(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.add_warning(format_error(&error));
        }
    }

    pub(super) fn add_repair(&mut self, repair: RepairReport) {
        self.repaired.extend(repair.repaired);
        for warning in repair.warnings {
            self.add_warning(warning);
        }
    }

    /// Whether the load and the replay ran to their end, whatever happened in earlier stages.
    pub(super) fn has_completed_load(&self) -> bool {
        (self.load.is_some() || self.replay.is_some()) && !matches!(self.failed_stage, Some("load" | "replay"))
    }

    fn add_warning(&mut self, warning: String) {
        self.warnings.push(warning);
        if self.error.is_none() {
            self.set_exit_status(ExitStatus::Warning);
        }
    }

    fn set_exit_status(&mut self, exit_status: ExitStatus) {
        self.exit_status = exit_status;
        self.outcome = exit_status.into();
    }

    pub(super) fn to_record(&self, job: &Job) -> Result<RunRecord> {
        // The stored counts are the subset of this report's JSON members that `StageCounts` declares.
        let counts: StageCounts = serde_json::to_value(self)
            .and_then(serde_json::from_value)
            .context("cannot convert the run's report to a row of the `runs` table")?;
        let loaded_generation = counts.load.as_ref().and_then(|load| load.generation);
        let replayed_generation = counts.replay.as_ref().and_then(|replay| replay.generation);
        let ranked_generation = counts.rank.as_ref().map(|rank| rank.generation);
        // Later lines can quote a log.
        let error_line = self.error.as_ref().and_then(|error| error.lines().next());
        Ok(RunRecord {
            start_time: self.start_time,
            duration_seconds: self.duration_seconds,
            command: self.command.into(),
            host: get_host_name(),
            job_digest: job.digest.clone(),
            generation: loaded_generation.or(replayed_generation).or(ranked_generation),
            outcome: self.outcome,
            counts,
            error: error_line.map(|line| line.chars().take(MAX_STORED_ERROR_CHARS).collect()),
        })
    }
}
