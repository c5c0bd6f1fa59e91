//! The subcommands. Only this module prints, renders progress and chooses the exit code.

mod audit;
mod backtest;
mod check;
mod explain;
mod init;
mod log_args;
mod logging;
mod manual;
mod output_file;
mod query;
mod repair;
mod replay;
mod report;
mod retract;
mod sample;
mod simulate;
mod stages;
mod status;
mod summary;
mod top;
mod ui;
mod unload;
mod watch;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::common::error::{ExitStatus, format_error, usage_error};
use crate::common::time::Timestamp;
use crate::config::Job;
use crate::parse::parse_timestamp_argument;
use crate::store::runs::RunOutcome;
use ui::Ui;

const EXIT_CODES_HELP: &str = "Exit codes:
  0  done
  1  failed
  2  bad usage or job file
  3  done, but someone should look
  4  another run holds the lock";

/// Fills Redis with the keys that access logs say are about to be asked for
#[derive(Parser)]
#[command(name = "preheat", version, after_help = EXIT_CODES_HELP, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(clap::Args)]
struct OutputArgs {
    /// Print the result as one JSON object
    #[arg(long = "json", global = true, help_heading = "Output")]
    is_json: bool,
    /// Print no summary, note or progress unless something is wrong
    #[arg(long = "quiet", short = 'q', global = true, help_heading = "Output")]
    is_quiet: bool,
    /// Log stages, batches and retries to standard error; -vv adds detail. Overrides RUST_LOG
    #[arg(long = "verbose", short = 'v', action = clap::ArgAction::Count, global = true, help_heading = "Output")]
    verbosity: u8,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Ingest, rank and load: the cron entry
    Run(stages::RunArgs),
    /// Add the log lines not seen before to the store
    Ingest(stages::IngestArgs),
    /// Rank each period, and write the next generation of the plan
    Rank(stages::RankArgs),
    /// Read fresh values for a plan, and write them to Redis
    Load(stages::LoadArgs),
    /// Remove the entries that loads wrote, and no others
    Unload(unload::Args),
    /// Request a log's most popular URLs from the application, with no job
    Replay(Box<replay::Args>),
    /// Keep the plan in Redis between runs, and warm sudden surges
    Watch(watch::Args),
    /// Say when the job last ran, how that went, and how much of the plan is in Redis
    Status(JobFile),
    /// Compare the cached hot entries with the database
    Audit(audit::Args),
    /// Verify the store, and rebuild what is corrupt or missing
    Repair(repair::Args),
    /// Delete a log's events from the store, or list the logs
    Retract(retract::Args),
    /// Write a first job for some logs
    Init(init::Args),
    /// Trace one log line through a job
    Explain(explain::Args),
    /// Test connections and rights, and compare a sample with the application's own entries
    Check(JobFile),
    /// Run SQL over events, counts, hot, plan and runs
    Query(query::Args),
    /// Show the busiest paths and the skew of any log, with no job
    Top(top::Args),
    /// Score the forecast and simpler plans on past periods
    Backtest(backtest::Args),
    /// Replay stored requests through caches of several sizes and policies
    Simulate(simulate::Args),
    /// Write one HTML page about the traffic, the plans and the runs
    Report(report::Args),
    /// Write a made-up shop's logs, database and job
    Sample(sample::Args),
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Manual {
        #[arg(value_name = "DIRECTORY")]
        output_directory: PathBuf,
    },
}

impl Command {
    fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        match self {
            Command::Run(args) => args.run_command(ui),
            Command::Ingest(args) => args.run_command(ui),
            Command::Rank(args) => args.run_command(ui),
            Command::Load(args) => args.run_command(ui),
            Command::Replay(args) => args.run_command(ui),
            Command::Watch(args) => args.run_command(ui),
            Command::Status(job_file) => status::run_command(&job_file, ui),
            Command::Unload(args) => args.run_command(ui),
            Command::Audit(args) => args.run_command(ui),
            Command::Repair(args) => args.run_command(ui),
            Command::Retract(args) => args.run_command(ui),
            Command::Init(args) => args.run_command(ui),
            Command::Explain(args) => args.run_command(ui),
            Command::Check(job_file) => check::run_command(&job_file, ui),
            Command::Query(args) => args.run_command(ui),
            Command::Top(args) => args.run_command(ui),
            Command::Backtest(args) => args.run_command(ui),
            Command::Simulate(args) => args.run_command(ui),
            Command::Report(args) => args.run_command(ui),
            Command::Sample(args) => args.run_command(ui),
            Command::Manual { output_directory } => manual::write_manual(&output_directory),
        }
    }
}

#[derive(clap::Args)]
struct JobFile {
    /// The job file
    #[arg(value_name = "JOB")]
    path: PathBuf,
}

impl JobFile {
    fn read_config(&self) -> Result<Job> {
        Job::from_file(&self.path)
    }
}

/// Parses the `value` of a time option. A time without an offset is in the job's time zone.
fn parse_time_option(job: &Job, option_name: &str, value: Option<&str>) -> Result<Option<Timestamp>> {
    let Some(value) = value else { return Ok(None) };
    let Some(timestamp) = parse_timestamp_argument(value, job.timezone) else {
        return Err(usage_error!(
            "{option_name}: expected a time such as 2026-03-01, \"2026-03-01 14:00\" or 2026-03-01T14:00:00Z, \
             found `{value}`"
        ));
    };
    Ok(Some(timestamp))
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    logging::install_subscriber(cli.output.verbosity);
    let ui = Ui::new(&cli.output);
    let exit_status = cli.command.run_command(&ui).unwrap_or_else(|error| report_error(&error, &ui));
    ExitCode::from(u8::from(exit_status))
}

fn report_error(error: &anyhow::Error, ui: &Ui) -> ExitStatus {
    if ui::is_closed_pipe(error) {
        return ExitStatus::Success;
    }
    let message = format_error(error);
    let exit_status = ExitStatus::from_error(error);
    ui.print_diagnostic("error", &message);
    if ui.is_json {
        let result = serde_json::json!({ "outcome": RunOutcome::Failure, "exit_code": exit_status, "error": message });
        // The error is already on standard error, so a failure to print it again is ignored.
        let _ = ui.print_json(&result);
    }
    exit_status
}
