mod diagnostics;
mod digests;
mod valid_jobs;

use super::Job;

const JOB_PATH: &str = "/jobs/shop.toml";

/// Parses `settings` after a first line that sets `store`.
fn parse_settings(settings: &str) -> anyhow::Result<Job> {
    Job::parse(&format!("store = 'store'\n{settings}"), JOB_PATH.as_ref())
}

/// Returns a three-line `[[cache]]` table followed by `settings`, which therefore start at line 5 of the job.
fn format_cache(settings: &str) -> String {
    format!("[[cache]]\nname = 'product'\nmatch = '/p/{{id:int}}'\n{settings}")
}
