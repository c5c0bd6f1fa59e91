//! The `backtest` subcommand.

use anyhow::Result;

use super::{JobFile, Ui, ui};
use crate::analytics::backtest::{self, Backtest, PeriodScore, WINDOW_PERIOD_COUNT};
use crate::common::error::ExitStatus;
use crate::common::number_format::{format_count, format_percent};
use crate::rank::savings::UNKNOWN_SAVINGS_MESSAGE;

const SAVINGS_HEADER: [&str; 5] = ["period", "by the plan", "its keys", "never flushed", "its keys"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job_file: JobFile,
    /// How many of the newest periods to score
    #[arg(long, default_value_t = 14, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=400))]
    periods: u16,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let backtests = backtest::backtest_caches(&self.job_file.read_config()?, self.periods.into())?;
        ui.print_result("backtest", &serde_json::json!({ "caches": backtests }), &[], || {
            backtests.iter().map(format_backtest).collect::<Vec<_>>().join("\n")
        })
    }
}

fn format_backtest(backtest: &Backtest) -> String {
    let cache_name = &backtest.cache;
    if backtest.periods.is_empty() {
        return format!("{cache_name}: a backtest needs two periods that have ended\n");
    }
    let sampling_note = if backtest.estimated { ", estimated from a sample of the ids" } else { "" };
    let header =
        ["period", "requests", "keys", "last", &format!("last {WINDOW_PERIOD_COUNT}"), "forecast", "hindsight"];
    let scores = backtest.periods.iter().chain([&backtest.overall]);
    let table = ui::format_table(&header, scores.map(format_score_row));
    let key_ratio = format_percent(backtest.overall.keys_needed);
    let savings_table = match backtest.overall.savings {
        Some(_) => ui::format_table(&SAVINGS_HEADER, backtest.format_savings_rows()),
        None => format!("Unknown: {UNKNOWN_SAVINGS_MESSAGE}.\n"),
    };
    format!(
        "{cache_name}: the database queries removed after a flush{sampling_note}\n\
         {savings_table}\n\
         {cache_name}: the requests covered with equal numbers of keys{sampling_note}\n\
         {table}\
         To cover as much as `last`, the forecast needs {key_ratio} as many keys.\n"
    )
}

fn format_score_row(score: &PeriodScore) -> Vec<String> {
    vec![
        score.period.clone(),
        format_count(score.requests),
        format_count(score.keys),
        format_percent(score.last),
        format_percent(score.window),
        format_percent(score.forecast),
        format_percent(score.hindsight),
    ]
}
