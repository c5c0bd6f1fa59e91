//! The `top` subcommand.

use anyhow::Result;

use super::log_args::{LogArgs, RotatedLogs, format_setting};
use super::{Ui, summary, ui};
use crate::analytics::top;
use crate::common::calendar::Period;
use crate::common::error::ExitStatus;
use crate::common::number_format::{format_count, format_percent};
use crate::config::Job;

#[derive(clap::Args)]
pub struct Args {
    /// Count URL patterns, such as /product/{id:int}, in place of paths
    #[arg(long)]
    patterns: bool,
    /// Count this column or field in place of paths; `path` counts paths without masking secrets
    #[arg(long, value_name = "NAME")]
    field: Option<String>,
    #[arg(long, value_enum, default_value = "day")]
    period: Period,
    /// How many to list for each period
    #[arg(long, short = 'n', default_value_t = 10)]
    limit: usize,
    #[command(flatten)]
    logs: LogArgs,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let job = self.build_job()?;
        let grouping = if self.patterns { top::Grouping::ByPattern } else { top::Grouping::ByValue };
        let report = top::find_top_ids(&job, grouping, self.limit, ui)?;
        if !ui.is_quiet {
            summary::print_rejected_lines(&report.statistics, ui);
        }
        let id_heading = job.extra_fields.first().map_or("path", |name| name);
        ui.print_result("top", &report, &report.warnings, || {
            let sections: Vec<_> = report.periods.iter().map(|period| format_period(period, id_heading)).collect();
            sections.join("\n")
        })
    }

    /// Builds a job with no caches, whose store is never opened.
    fn build_job(&self) -> Result<Job> {
        let mut job_text = self.logs.format_job_prefix("unused", RotatedLogs::Exclude)?;
        job_text += &format_setting("keep", Vec::from_iter(self.field.as_deref()));
        let mut job = Job::parse(&job_text, "options".as_ref())?;
        job.rank.period = self.period;
        Ok(job)
    }
}

fn format_period(period: &top::PeriodSummary, id_heading: &str) -> String {
    let rows =
        period.top.iter().map(|entry| vec![format_count(entry.hits), format_percent(entry.share), entry.id.clone()]);
    let table = ui::format_table(&["hits", "share", id_heading], rows);
    format!("{}: {}\n{table}", period.period, period.skew)
}
