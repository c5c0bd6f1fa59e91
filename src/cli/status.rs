//! The `status` subcommand.

use anyhow::Result;
use chrono::{DateTime, Utc};

use super::ui::escape_control_characters;
use super::{JobFile, Ui};
use crate::common::error::ExitStatus;
use crate::common::number_format::{format_count, format_percent};
use crate::pipeline::status::{CacheStatus, JobStatus, get_status};
use crate::store::runs::RunRecord;

pub fn run_command(job_file: &JobFile, ui: &Ui) -> Result<ExitStatus> {
    let status = get_status(&job_file.read_config()?)?;
    ui.print_result("status", &status, &status.warnings, || format_status(&status))
}

fn format_status(status: &JobStatus) -> String {
    let mut text = format_field("last run", status.last_run.as_ref().map(format_run));
    text += &format_field("last load", status.last_load.as_ref().map(format_run));
    if status.running_load.is_some() {
        text += &format_field("running load", status.running_load.as_deref().map(escape_control_characters));
    }
    text += &format_field("newest event", status.newest_event_time.map(format_time_with_age));
    text += &format_field("plan", format_plan(status));
    for cache in &status.caches {
        text += &format_field("in Redis", Some(format_cache(cache)));
    }
    for cache in &status.unread_caches {
        text += &format_field("unread", Some(format!("{}: {}", cache.cache_name, cache.format_summary())));
    }
    text
}

fn format_field(name: &str, value: Option<String>) -> String {
    format!("{name:<13} {}\n", value.as_deref().unwrap_or("none"))
}

fn format_run(run: &RunRecord) -> String {
    let start_time = format_time_with_age(run.start_time);
    format!("{start_time}: `{}`, {}, {:.1} s", run.command, run.outcome, run.duration_seconds)
}

fn format_plan(status: &JobStatus) -> Option<String> {
    let creation_time = format_time_with_age(status.plan_creation_time?);
    Some(format!("generation {}, made {creation_time}", status.generation?))
}

fn format_cache(cache: &CacheStatus) -> String {
    let cached_count = format_count(cache.cached_id_count.into());
    let planned_count = format_count(cache.planned_id_count.into());
    let mut text = format!("{}: {cached_count} of {planned_count} planned ids", cache.cache_name);
    if let Some(coverage) = cache.coverage {
        text += &format!(", forecast to get {} of the requests", format_percent(coverage));
    }
    text
}

fn format_time_with_age(time: DateTime<Utc>) -> String {
    let age = (Utc::now() - time).to_std().unwrap_or_default();
    format!("{} ({} ago)", time.format("%F %T UTC"), indicatif::HumanDuration(age))
}
