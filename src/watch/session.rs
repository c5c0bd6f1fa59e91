//! The watcher's threads, for one version of the job file.

use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;

use super::log_follower::{LiveTraffic, LogFollower};
use super::metrics::WatchMetrics;
use super::plan_keeper::PlanKeeper;
use super::recent_ids::RecentIds;
use super::replayer::Replayer;
use super::spike_loader::SpikeLoader;
use super::{EventCallback, POLL_INTERVAL, WatchEvent};
use crate::common::error::format_error;
use crate::common::stop_flag::StopFlag;
use crate::config::Job;
use crate::parse::FormatDetector;
use crate::replay;

const POLL_INTERVAL_AFTER_ERROR: Duration = Duration::from_secs(1);

pub struct Session<'a> {
    pub stop_flag: &'a StopFlag,
    pub metrics: &'a WatchMetrics,
    pub emit_event: EventCallback<'a>,
    /// Whether the entries in Redis may have been built from an earlier version of the job.
    pub is_job_edited: bool,
}

/// Checks the settings that a session needs, without connecting.
pub fn validate_job(job: &Job) -> Result<()> {
    if let Some(loaded_job) = job.select_loaded_caches() {
        loaded_job.validate_for_load()?;
    }
    FormatDetector::new(job)?;
    replay::validate_job(job)
}

/// Ends the session when one of its threads panics.
struct StopGuard<'a>(&'a StopFlag);

impl Drop for StopGuard<'_> {
    fn drop(&mut self) {
        self.0.set();
    }
}

impl Session<'_> {
    /// Runs until `stop_flag` is set. Returns the live log's ids, which are the next session's `previous_ids`.
    pub fn run_threads(&self, mut job: Job, previous_ids: RecentIds) -> Result<RecentIds> {
        // With the loaded caches first, each has the same index in `job` and in `loaded_job`.
        job.caches.sort_by_key(|cache| cache.replay.is_some());
        let loaded_job = job.select_loaded_caches();
        let replayed_job = job.select_replayed_caches();
        let formats = FormatDetector::new(&job)?;
        let traffic = Mutex::new(LiveTraffic::new(&job, previous_ids));
        let mut follower = LogFollower::new(&job, &formats, &traffic)?;
        // Each thread has its own loader, so that a spike does not wait for a reload.
        let keeper = loaded_job.as_ref().map(|job| PlanKeeper::new(job, self, &traffic)).transpose()?;
        let spike_loader =
            loaded_job.as_ref().map(|job| SpikeLoader::new(job, self.stop_flag, &traffic)).transpose()?;
        let replayer = replayed_job.as_ref().map(|job| Replayer::new(job, self, &traffic)).transpose()?;
        if keeper.is_none() {
            self.metrics.mark_loaded();
        }
        if replayer.is_none() {
            self.metrics.mark_replayed();
        }
        (self.emit_event)(if self.is_job_edited { WatchEvent::JobChanged } else { WatchEvent::Watching });
        std::thread::scope(|scope| {
            if let Some(mut keeper) = keeper {
                scope.spawn(move || self.poll_until_stopped(|| keeper.maintain_entries()));
            }
            if let Some(mut loader) = spike_loader {
                scope.spawn(move || self.poll_until_stopped(|| loader.load_spiking_ids(self.emit_event)));
            }
            if let Some(mut replayer) = replayer {
                scope.spawn(move || self.poll_until_stopped(|| replayer.replay_if_due()));
            }
            self.poll_until_stopped(|| follower.read_new_lines());
        });
        Ok(std::mem::take(&mut traffic.lock().recent_ids))
    }

    /// Calls `poll` periodically. An error is emitted as an event, and polling continues.
    fn poll_until_stopped(&self, mut poll: impl FnMut() -> Result<()>) {
        let _guard = StopGuard(self.stop_flag);
        let mut previous_error = None;
        while !self.stop_flag.is_set() {
            let current_error = poll().err().map(|error| format_error(&error));
            if let Some(message) = &current_error
                && current_error != previous_error
            {
                (self.emit_event)(WatchEvent::Failed { error: message.clone() });
            }
            let interval = if current_error.is_some() { POLL_INTERVAL_AFTER_ERROR } else { POLL_INTERVAL };
            if self.stop_flag.sleep(interval).is_err() {
                return;
            }
            previous_error = current_error;
        }
    }
}
