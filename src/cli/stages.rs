//! The `run`, `ingest`, `rank` and `load` subcommands.

use std::path::PathBuf;

use anyhow::Result;

use super::log_args::resolve_glob;
use super::{JobFile, Ui, parse_time_option, summary};
use crate::common::error::ExitStatus;
use crate::config::Job;
use crate::load::GuardPolicy;
use crate::pipeline::{LoadStageOptions, RunReport, Stages, run_pipeline};
use crate::{ingest, rank};

const HOST_VARIABLE: &str = "PREHEAT_HOST";

#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    job_file: JobFile,
    #[command(flatten)]
    load_flags: LoadFlags,
}

#[derive(clap::Args)]
pub(super) struct LoadFlags {
    /// List the keys or URLs, and write or request nothing
    #[arg(long)]
    dry_run: bool,
    /// Wait for another run's lock, where the default is to exit 4
    #[arg(long)]
    wait: bool,
}

#[derive(clap::Args)]
pub struct IngestArgs {
    #[command(flatten)]
    job_file: JobFile,
    /// Files, globs or s3:// URLs to read in place of the job's; - is standard input
    files: Vec<String>,
    /// Read the files again, replacing the events that came from them
    #[arg(long)]
    reread: bool,
    /// Let a rewritten file, such as an anonymized one, replace the events of its original
    #[arg(long, conflicts_with = "add")]
    replace: bool,
    /// Count the files' new lines even if other logs have the same requests
    #[arg(long)]
    add: bool,
    /// This writer's name, for noticing that it has gone silent [default: the machine's]
    #[arg(long, env = HOST_VARIABLE)]
    host: Option<String>,
    /// Leave the new counts in files of their own, for Spark or the next rank to sum
    #[arg(long)]
    no_merge: bool,
    /// Name the files that would be looked at, and read none
    #[arg(long)]
    list: bool,
}

#[derive(clap::Args)]
pub struct RankArgs {
    #[command(flatten)]
    job_file: JobFile,
    /// Make a trial plan from the events before this time; only `load --generation` loads it
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Rank the counts that jobs/spark left in this directory
    #[arg(long = "summed", value_name = "DIRECTORY", conflicts_with = "until")]
    summed_directory: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct LoadArgs {
    #[command(flatten)]
    job_file: JobFile,
    /// Load this generation of the plan, with fresh values [default: the newest that is no trial]
    #[arg(long, value_name = "N")]
    generation: Option<u64>,
    /// Load even if most sampled entries would be removed, and discard what earlier loads found
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    load_flags: LoadFlags,
}

impl LoadFlags {
    pub fn to_options(&self, generation: Option<u64>) -> LoadStageOptions {
        LoadStageOptions {
            generation,
            is_dry_run: self.dry_run,
            waits_for_lock: self.wait,
            guard_policy: GuardPolicy::Enforce,
        }
    }
}

impl RunArgs {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let job = self.job_file.read_config()?;
        let stages = Stages {
            ingest: Some(ingest::IngestOptions { host: std::env::var(HOST_VARIABLE).ok(), ..Default::default() }),
            rank: Some(rank::RankOptions::default()),
            load: Some(self.load_flags.to_options(None)),
        };
        print_run_report(&run_pipeline(&job, "run", &stages, ui), ui)
    }
}

impl IngestArgs {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let globs = self.files.iter().map(|file| resolve_glob(file)).collect::<Result<_>>()?;
        let rewrite_policy = match (self.replace, self.add) {
            (true, _) => ingest::RewritePolicy::Replace,
            (_, true) => ingest::RewritePolicy::Add,
            _ => ingest::RewritePolicy::Hold,
        };
        let reread = if self.reread { ingest::RereadScope::All } else { ingest::RereadScope::None };
        let options =
            ingest::IngestOptions { paths: globs, reread, rewrite_policy, no_merge: self.no_merge, host: self.host };
        let job = self.job_file.read_config()?;
        if self.list {
            return list_inputs(&job, &options, ui);
        }
        let stages = Stages { ingest: Some(options), ..Stages::default() };
        print_run_report(&run_pipeline(&job, "ingest", &stages, ui), ui)
    }
}

impl RankArgs {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let job = self.job_file.read_config()?;
        let cutoff_time = parse_time_option(&job, "--until", self.until.as_deref())?;
        let options = rank::RankOptions { until: cutoff_time, summed_directory: self.summed_directory };
        let stages = Stages { rank: Some(options), ..Stages::default() };
        print_run_report(&run_pipeline(&job, "rank", &stages, ui), ui)
    }
}

impl LoadArgs {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let job = self.job_file.read_config()?;
        let guard_policy = if self.force { GuardPolicy::Override } else { GuardPolicy::Enforce };
        let options = LoadStageOptions { guard_policy, ..self.load_flags.to_options(self.generation) };
        let stages = Stages { load: Some(options), ..Stages::default() };
        print_run_report(&run_pipeline(&job, "load", &stages, ui), ui)
    }
}

fn list_inputs(job: &Job, options: &ingest::IngestOptions, ui: &Ui) -> Result<ExitStatus> {
    let inputs = ingest::discover_inputs(job, options)?.inputs;
    let file_names: Vec<_> = inputs.into_iter().map(|input| input.name).collect();
    let listing = serde_json::json!({ "files": file_names, "store": job.store, "rule": job.rank.cutoff_rule });
    ui.print_result("list", &listing, &[], || file_names.join("\n"))
}

pub(super) fn print_run_report(run: &RunReport, ui: &Ui) -> Result<ExitStatus> {
    let is_success = run.exit_status == ExitStatus::Success;
    let shows_summary = !ui.is_quiet || !is_success;
    if shows_summary && let Some(ingest) = &run.ingest {
        summary::print_rejected_lines(&ingest.report.statistics, ui);
    }
    print_notes(run, ui);
    let print_result = if ui.is_json {
        ui.print_json(run)
    } else if shows_summary {
        ui.print_text(&summary::format_run(run))
    } else {
        Ok(())
    };
    ui.print_warnings(&run.warnings);
    if let Some(error) = &run.error {
        ui.print_diagnostic("error", error);
    }
    // An output error must not mask the exit status of a run that failed or has warnings.
    if is_success {
        print_result?;
    }
    Ok(run.exit_status)
}

fn print_notes(run: &RunReport, ui: &Ui) {
    let ingest_notes = run.ingest.iter().flat_map(|stage| &stage.report.notes);
    let rank_notes = run.rank.iter().flat_map(|stage| &stage.report.notes);
    let load_notes = run.load.iter().flat_map(|stage| &stage.report.notes);
    let replay_notes = run.replay.iter().flat_map(|stage| &stage.report.notes);
    for note in run.repaired.iter().chain(ingest_notes).chain(rank_notes).chain(load_notes).chain(replay_notes) {
        ui.print_note(note);
    }
}
