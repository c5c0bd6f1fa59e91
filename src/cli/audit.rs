//! The `audit` subcommand.

use anyhow::Result;

use super::ui::escape_control_characters;
use super::{JobFile, Ui};
use crate::common::error::{ExitStatus, usage_error};
use crate::common::number_format::format_count;
use crate::load::audit;
use crate::load::plan::Plan;

const MAX_PRINTED_DIFFERENCES: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job_file: JobFile,
    /// Unlink the entries that are still stale on a second look
    #[arg(long)]
    repair: bool,
    /// Check only the hottest N ids of each cache
    #[arg(long, value_name = "N")]
    top: Option<usize>,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let Some(job) = self.job_file.read_config()?.select_loaded_caches() else {
            return Err(usage_error!(
                "nothing to audit: every cache has `replay`, so the application owns its entries"
            ));
        };
        let plan = Plan::read(&job, None, self.top.unwrap_or(usize::MAX))?;
        let mode = if self.repair { audit::AuditMode::Repair } else { audit::AuditMode::ReportOnly };
        let report = audit::audit_plan(&job, &plan, mode, ui)?;
        ui.print_result("audit", &report, &report.warnings, || {
            let mut text = format!(
                "{} keys checked: {} in Redis, {} stale, {} repaired\n",
                format_count(report.checked),
                format_count(report.present),
                format_count(report.stale),
                format_count(report.repaired)
            );
            for (difference, entry_count) in report.differences.iter().take(MAX_PRINTED_DIFFERENCES) {
                text += &format!("  {} × {}\n", format_count(*entry_count), escape_control_characters(difference));
            }
            for (cache_name, id) in &report.examples {
                text += &format!("  stale: {cache_name} {}\n", escape_control_characters(id));
            }
            text
        })
    }
}
