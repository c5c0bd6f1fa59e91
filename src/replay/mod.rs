//! Requests planned URLs from the application, which fills its own cache.
//!
//! [`replay_ids`] is the entry point.

mod application;
mod lock;
mod pacer;
mod report;
mod response;
mod safety;
mod selection;
mod sender;
mod verification;

use anyhow::Result;

pub use lock::ReplayLock;
pub use report::{ReplayOutcome, ReplayReport};

use crate::common::progress::Progress;
use crate::common::stop_flag::StopFlag;
use crate::config::Job;
use application::Application;
use sender::Sender;

/// An id of a cache that has `replay`, as the plan or the router gives it.
#[derive(Debug, Clone, Copy)]
pub struct PlannedId<'a> {
    /// An index into `Job::caches`.
    pub cache_index: usize,
    pub id: &'a str,
}

#[derive(Debug, Clone, Default)]
pub struct ReplayOptions {
    /// Lists the URLs, and sends no request.
    pub is_dry_run: bool,
    pub waits_for_lock: bool,
    /// Declares that every id was requested more than once, as in a traffic spike that is not in the store yet.
    pub are_ids_repeated: bool,
    pub stop_flag: StopFlag,
}

/// Resolves the URL and the headers of each cache that has `replay`, without connecting.
pub fn validate_job(job: &Job) -> Result<()> {
    Application::resolve_applications(job).map(drop)
}

/// Requests `ids` in order, under the store's replay lock. Ignores the ids of caches without `replay`.
///
/// An application that fails is reported in [`ReplayReport::error`], with the outcomes up to that point.
pub fn replay_ids(
    job: &Job,
    ids: &[PlannedId],
    options: &ReplayOptions,
    progress: &dyn Progress,
) -> Result<ReplayReport> {
    let should_wait = || options.waits_for_lock && !options.stop_flag.is_set();
    let lock = (!options.is_dry_run).then(|| ReplayLock::acquire_for_store(&job.store, should_wait)).transpose()?;
    replay_applications(job, ids, options, lock.as_ref(), progress)
}

/// For the watcher, which must not make a run fail.
pub fn replay_without_lock(
    job: &Job,
    ids: &[PlannedId],
    options: &ReplayOptions,
    progress: &dyn Progress,
) -> Result<ReplayReport> {
    replay_applications(job, ids, options, None, progress)
}

fn replay_applications(
    job: &Job,
    ids: &[PlannedId],
    options: &ReplayOptions,
    lock: Option<&ReplayLock>,
    progress: &dyn Progress,
) -> Result<ReplayReport> {
    let applications = Application::resolve_applications(job)?;
    let mut report = ReplayReport { dry_run: options.is_dry_run, ..ReplayReport::default() };
    for application in &applications {
        let requests = selection::select_requests(job, application, ids, options, &mut report)?;
        if options.is_dry_run {
            report.list_requests(&requests);
        } else {
            progress.start_stage("replay", requests.len() as u64);
            Sender::new(application, &options.stop_flag, lock).replay_requests(&requests, &mut report, progress);
        }
    }
    report.add_diagnostics();
    Ok(report)
}
