//! The `check` subcommand.

use anyhow::Result;

use super::ui::escape_control_characters;
use super::{JobFile, Ui};
use crate::common::error::ExitStatus;
use crate::setup::check::{self, Finding, Level};

pub fn run_command(job_file: &JobFile, ui: &Ui) -> Result<ExitStatus> {
    let report = check::check_job(&job_file.read_config()?)?;
    let max_level = report.findings.iter().map(|finding| finding.level).max();
    let exit_status = match max_level {
        None | Some(Level::Ok) => ExitStatus::Success,
        Some(Level::Warning) => ExitStatus::Warning,
        Some(Level::Error) => ExitStatus::Failure,
    };
    ui.print_summary("check", &report, exit_status, || report.findings.iter().map(format_finding).collect())?;
    Ok(exit_status)
}

fn format_finding(finding: &Finding) -> String {
    let level = match finding.level {
        Level::Ok => "ok",
        Level::Warning => "warning",
        Level::Error => "error",
    };
    format!("{level:<8} {}: {}\n", finding.subject, escape_control_characters(&finding.message))
}
