//! The `replay` subcommand, and the text summary of a replay.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use anyhow::Result;

use super::Ui;
use super::log_args::{LogArgs, RotatedLogs, format_setting};
use super::stages::{LoadFlags, print_run_report};
use crate::common::error::{ExitStatus, usage_error};
use crate::common::number_format::format_count;
use crate::config::Job;
use crate::pipeline::{Stages, run_pipeline};
use crate::replay::{ReplayLock, ReplayOutcome, ReplayReport};

#[derive(clap::Args)]
pub struct Args {
    /// The application to request the URLs from, such as http://127.0.0.1:8000
    #[arg(long)]
    url: String,
    /// A route to replay, such as "/blog/{slug}" or "/{page:path}"; repeatable
    #[arg(long = "match", value_name = "ROUTE", required = true)]
    routes: Vec<String>,
    /// Plan at most this many URLs
    #[arg(long = "top", value_name = "N", default_value = "10000")]
    max_url_count: NonZeroU32,
    /// The maximum requests per second [default: 10, or fewer if responses take over 10 ms]
    #[arg(long)]
    rate: Option<f64>,
    /// The maximum concurrent requests [default: 1]
    #[arg(long, value_name = "N")]
    concurrency: Option<u32>,
    /// The timeout of each request [default: 10s]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<String>,
    /// A header to send; repeat a name to request each URL with each value
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE")]
    headers: Vec<String>,
    /// A logged host to send as Host; repeatable
    #[arg(long = "host", value_name = "HOST")]
    hosts: Vec<String>,
    #[command(flatten)]
    load_flags: LoadFlags,
    #[command(flatten)]
    logs: LogArgs,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let store_directory = tempfile::tempdir()?;
        let job = self.build_job(&store_directory.path().join("store").to_string_lossy())?;
        let options = self.load_flags.to_options(None);
        // The store is temporary, so its own lock excludes no other process.
        let acquire_lock = || ReplayLock::acquire_for_user(self.url.trim_end_matches('/'), || options.waits_for_lock);
        let _lock = (!options.is_dry_run).then(acquire_lock).transpose()?;
        let stages = Stages { ingest: Some(Default::default()), rank: Some(Default::default()), load: Some(options) };
        print_run_report(&run_pipeline(&job, "replay", &stages, ui), ui)
    }

    fn build_job(&self, store_path: &str) -> Result<Job> {
        let mut text = self.logs.format_job_prefix(store_path, RotatedLogs::Exclude)?;
        text += &format_setting("max_age", "off");
        text += "[rank]\n";
        text += &format_setting("top", self.max_url_count.get());
        text += "[[cache]]\n";
        text += &format_setting("name", "urls");
        text += &format_setting("match", self.routes.clone());
        text += "[cache.replay]\n";
        text += &format_setting("url", self.url.as_str());
        text += &format_setting("hosts", self.hosts.clone());
        text += &format_setting("headers", self.group_headers()?);
        text.extend(self.rate.map(|rate| format_setting("rate", rate)));
        text.extend(self.concurrency.map(|concurrency| format_setting("concurrency", concurrency)));
        text.extend(self.timeout.as_deref().map(|timeout| format_setting("timeout", timeout)));
        Job::parse(&text, "options".as_ref())
    }

    /// Returns the values of each header name.
    fn group_headers(&self) -> Result<BTreeMap<String, Vec<&str>>> {
        let mut values_by_name = BTreeMap::<_, Vec<_>>::new();
        for header in &self.headers {
            let Some((name, value)) = header.split_once(':') else {
                return Err(usage_error!(r#"--header: expected a name and a value, such as "Accept-Language: en""#));
            };
            values_by_name.entry(name.trim().to_lowercase()).or_default().push(value);
        }
        Ok(values_by_name)
    }
}

/// `267 URLs: 264 fetched, 3 redirected`
pub fn format_url_outcomes(report: &ReplayReport) -> String {
    let format_clause = |(outcome, url_count): (&ReplayOutcome, &u64)| {
        (*url_count > 0).then(|| format!("{} {}", format_count(*url_count), outcome.get_description()))
    };
    let clauses: Vec<_> = report.outcomes.iter().filter_map(format_clause).collect();
    let total = format!("{} URLs", format_count(report.planned));
    if clauses.is_empty() { total } else { format!("{total}: {}", clauses.join(", ")) }
}

pub fn format_replay_details(report: &ReplayReport) -> Vec<String> {
    let mut lines = Vec::new();
    for sample in &report.verifications {
        let mut line = format!(
            "{} URLs requested again from {}: median {:.1} ms, after {:.1} ms the first time",
            sample.url_count, sample.url, sample.second_ms, sample.first_ms
        );
        if sample.hit_count + sample.miss_count > 0 {
            line += &format!("; cache headers report {} hits and {} misses", sample.hit_count, sample.miss_count);
        }
        lines.push(line);
    }
    if report.throttled_seconds >= 1.0 {
        lines
            .push(format!("throttled for {:.0} s because of latency, errors or Retry-After", report.throttled_seconds));
    }
    lines
}
