//! The `repair` subcommand.

use anyhow::Result;

use super::log_args::resolve_glob;
use super::{JobFile, Ui};
use crate::common::error::ExitStatus;
use crate::common::number_format::format_count;
use crate::pipeline::repair::{RepairOptions, RepairReport, repair_store};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job_file: JobFile,
    /// Files, globs or s3:// URLs to recover events from, in place of the job's
    files: Vec<String>,
    /// Let this job replace the counts and plans of the job that the store belongs to
    #[arg(long)]
    take_over: bool,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let paths = self.files.iter().map(|file| resolve_glob(file)).collect::<Result<_>>()?;
        let options = RepairOptions { paths, takes_over: self.take_over };
        let report = repair_store(&self.job_file.read_config()?, &options, ui)?;
        ui.print_result("repair", &report, &report.warnings, || format_report(&report))
    }
}

fn format_report(report: &RepairReport) -> String {
    let mut text: String = report.repaired.iter().map(|message| format!("{message}\n")).collect();
    let file_count = format_count(report.checked_file_count as u64);
    text += &format!("{file_count} files checked, {} events lost\n", format_count(report.lost_event_count));
    text
}
