//! The commands under `[hooks]`. Each receives the run's report as JSON on standard input.

use std::io::Write;

use anyhow::{Result, bail, ensure};
use wait_timeout::ChildExt;

use super::RunReport;
use crate::common::process::Subprocess;
use crate::config::Job;

/// Displayed as the name of its setting.
#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Hook {
    Before,
    After,
    OnFailure,
}

/// Runs `hook` if the job defines it, and waits up to `hooks.timeout` for it to exit.
pub fn run_hook(job: &Job, hook: Hook, report: &RunReport) -> Result<()> {
    let arguments = match hook {
        Hook::Before => &job.hooks.before,
        Hook::After => &job.hooks.after,
        Hook::OnFailure => &job.hooks.on_failure,
    };
    let Some(program) = arguments.first() else { return Ok(()) };
    // The arguments can contain secrets, so they are not logged.
    tracing::info!(%hook, "hook started");
    let report_json = serde_json::to_string(report)?;
    // Redirect the hook's standard output, because ours is reserved for the run's result.
    let mut process = Subprocess::spawn(arguments, &job.directory, std::io::stderr().into())?;
    if let Some(mut stdin) = process.child.stdin.take() {
        // The hook need not read its input, so the write may block or fail. The thread is detached.
        std::thread::spawn(move || writeln!(stdin, "{report_json}"));
    }
    let Some(exit_status) = process.child.wait_timeout(job.hooks.timeout)? else {
        let timeout = humantime::format_duration(job.hooks.timeout);
        bail!("the `{hook}` hook `{program}` exceeded `hooks.timeout` = {timeout} and was killed");
    };
    tracing::info!(%hook, exit_code = exit_status.code(), "hook finished");
    ensure!(exit_status.success(), "the `{hook}` hook `{program}` failed ({exit_status})");
    Ok(())
}
