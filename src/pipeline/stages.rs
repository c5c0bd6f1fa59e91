//! Runs ingest, rank and load, and adds each one's result to the run's report.

use std::time::Instant;

use anyhow::Result;

use super::repair::{self, RepairReport};
use super::{RunReport, StageReport, replay_stage};
use crate::common::error::{ErrorKind, format_error};
use crate::common::progress::Progress;
use crate::common::stop_flag::StopFlag;
use crate::config::Job;
use crate::ingest::input::GlobMatches;
use crate::load::plan::Plan;
use crate::load::{LoadError, LoadMode, Loader};
use crate::redis::{Client, Lock, Server};
use crate::store::Store;
use crate::{ingest, load, parse, rank, replay};

/// The options of each stage to run. A stage with `None` is skipped.
#[derive(Default)]
pub struct Stages {
    pub ingest: Option<ingest::IngestOptions>,
    pub rank: Option<rank::RankOptions>,
    pub load: Option<LoadStageOptions>,
}

pub struct LoadStageOptions {
    /// `None` selects the newest generation that is not a trial.
    pub generation: Option<u64>,
    pub is_dry_run: bool,
    pub waits_for_lock: bool,
    pub guard_policy: load::GuardPolicy,
}

impl Stages {
    pub(super) fn is_dry_run(&self) -> bool {
        self.load.as_ref().is_some_and(|options| options.is_dry_run)
    }

    pub(super) fn writes_to_redis(&self) -> bool {
        self.load.is_some() && !self.is_dry_run()
    }

    /// Validates the settings that the selected stages need, before any stage or hook has an effect.
    pub(super) fn validate_job(&self, job: &Job) -> Result<()> {
        if self.ingest.is_some() {
            parse::FormatDetector::new(job)?;
        }
        if self.load.is_some() {
            if let Some(job) = job.select_loaded_caches() {
                job.validate_for_load()?;
            }
            replay::validate_job(job)?;
        }
        Ok(())
    }

    /// If ingest or rank fails, the last plan is still loaded, and the run then fails with that error.
    pub(super) fn run_stages(&self, job: &Job, run: &mut RunReport, progress: &dyn Progress) -> Result<()> {
        let planning_result = self.run_planning_stages(job, run, progress);
        let Some(options) = &self.load else { return planning_result };
        if planning_result
            .as_ref()
            .is_err_and(|error| ErrorKind::from_error(error) == ErrorKind::Usage || !has_plan(job))
        {
            return planning_result;
        }
        let load_result = run_loading_stages(job, options, run, progress);
        if let (Err(_), Err(load_error)) = (&planning_result, &load_result) {
            run.warnings.push(format!("the last plan was not loaded: {}", format_error(load_error)));
        }
        planning_result.and(load_result)
    }

    fn run_planning_stages(&self, job: &Job, run: &mut RunReport, progress: &dyn Progress) -> Result<()> {
        if let Some(options) = &self.ingest {
            run_ingest(job, options, run, progress).inspect_err(|_| run.failed_stage = Some("ingest"))?;
        }
        if let Some(options) = &self.rank {
            run_rank(job, options, run, progress).inspect_err(|_| run.failed_stage = Some("rank"))?;
        }
        Ok(())
    }
}

fn run_loading_stages(
    job: &Job,
    options: &LoadStageOptions,
    run: &mut RunReport,
    progress: &dyn Progress,
) -> Result<()> {
    // The repair needs all caches, and each stage below gets only its own.
    if has_plan(job) && !options.is_dry_run {
        run_with_repair(job, run, progress, || verify_plan(job, options.generation))?;
    }
    // Rows come first, so that the replayed requests find them in Redis.
    if let Some(job) = job.select_loaded_caches() {
        run_load(&job, options, run, progress).inspect_err(|_| run.failed_stage = Some("load"))?;
    }
    if let Some(job) = job.select_replayed_caches() {
        run_replay(&job, options, run, progress).inspect_err(|_| run.failed_stage = Some("replay"))?;
    }
    Ok(())
}

fn run_with_repair<T>(
    job: &Job,
    run: &mut RunReport,
    progress: &dyn Progress,
    operation: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut repair = RepairReport::default();
    let result = repair::run_with_repair(job, &mut repair, progress, operation);
    run.add_repair(repair);
    result
}

/// Checks the files of a generation, by default the current one.
fn verify_plan(job: &Job, generation_number: Option<u64>) -> Result<()> {
    let store = Store::open(&job.store)?;
    store.read_with_retry(|manifest| {
        let generation = match generation_number {
            Some(number) => manifest.generations.iter().find(|generation| generation.number == number),
            None => manifest.get_current_generation(),
        };
        generation
            .iter()
            .flat_map(|generation| &generation.plans)
            .try_for_each(|plan| store.open_file(&plan.file).map(drop))
    })
}

fn has_plan(job: &Job) -> bool {
    let manifest = Store::open(&job.store).and_then(|store| store.read_manifest());
    manifest.is_ok_and(|manifest| manifest.get_current_generation().is_some())
}

fn run_ingest(job: &Job, options: &ingest::IngestOptions, run: &mut RunReport, progress: &dyn Progress) -> Result<()> {
    let timer = StageTimer::start_stage("ingest");
    let GlobMatches { inputs, warnings: unmatched_path_warnings } = ingest::discover_inputs(job, options)?;
    let mut report = run_with_repair(job, run, progress, || {
        ingest::ingest_logs(job, &Store::create(&job.store)?, inputs.clone(), options, progress)
    })?;
    report.warnings.extend(unmatched_path_warnings);
    run.warnings.extend_from_slice(&report.warnings);
    run.ingest = Some(timer.finish_stage(report));
    Ok(())
}

fn run_rank(job: &Job, options: &rank::RankOptions, run: &mut RunReport, progress: &dyn Progress) -> Result<()> {
    let timer = StageTimer::start_stage("rank");
    // Ranking reads few files, so it would not notice most defects.
    if !repair::passes_quick_check(&Store::open(&job.store)?)? {
        let mut repair = RepairReport::default();
        repair::repair_during_run(job, &mut repair, progress)?;
        run.add_repair(repair);
    }
    let report =
        run_with_repair(job, run, progress, || rank::rank_keys(job, &Store::open(&job.store)?, options, progress))?;
    run.warnings.extend_from_slice(&report.warnings);
    run.rank = Some(timer.finish_stage(report));
    Ok(())
}

/// A load that fails after it has begun to write still adds its report to `run`.
fn run_load(job: &Job, options: &LoadStageOptions, run: &mut RunReport, progress: &dyn Progress) -> Result<()> {
    let timer = StageTimer::start_stage("load");
    let stop_flag = StopFlag::install_signal_handlers()?;
    // Fail on an unreachable Redis before acquiring the lock or reading the plan.
    Client::connect(&Server::from_config(job)?)?;
    let should_wait = || options.waits_for_lock && !stop_flag.is_set();
    let lock = if options.is_dry_run { None } else { Some(Lock::acquire_lock(job, should_wait)?) };
    let acquire_maintenance_lock = || Lock::acquire_maintenance_lock(job, || !stop_flag.is_set());
    let _maintenance_lock = lock.is_some().then(acquire_maintenance_lock).transpose()?;
    let plan = Plan::read(job, options.generation, usize::MAX)?;
    let mode = lock.as_ref().map_or(LoadMode::DryRun, |lock| LoadMode::Full { lock });
    let add_report = |report: load::LoadReport| {
        run.warnings.extend_from_slice(&report.warnings);
        run.load = Some(timer.finish_stage(report));
    };
    match Loader::new(job, stop_flag)?.with_guard_policy(options.guard_policy).load_plan(&plan, mode, progress) {
        Ok(report) => add_report(report),
        Err(LoadError { cause, partial_report }) => {
            if let Some(report) = partial_report {
                add_report(*report);
            }
            return Err(cause);
        }
    }
    Ok(())
}

/// A replay that the application's failures stopped still adds its report to `run`.
fn run_replay(job: &Job, options: &LoadStageOptions, run: &mut RunReport, progress: &dyn Progress) -> Result<()> {
    let timer = StageTimer::start_stage("replay");
    let mut report = replay_stage::replay_plan(job, options, progress)?;
    let error = report.error.take();
    run.warnings.extend_from_slice(&report.warnings);
    run.replay = Some(timer.finish_stage(report));
    error.map_or(Ok(()), |message| Err(anyhow::Error::msg(message)))
}

/// Measures a stage, and logs its start and end.
struct StageTimer {
    stage: &'static str,
    start_instant: Instant,
}

impl StageTimer {
    fn start_stage(stage: &'static str) -> StageTimer {
        tracing::info!(stage, "stage started");
        StageTimer { stage, start_instant: Instant::now() }
    }

    fn finish_stage<T>(self, report: T) -> StageReport<T> {
        let duration_seconds = self.start_instant.elapsed().as_secs_f64();
        tracing::info!(stage = self.stage, seconds = duration_seconds, "stage finished");
        StageReport { report, duration_seconds }
    }
}
