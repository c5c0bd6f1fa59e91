//! Between runs, refreshes the plan's entries before they expire, restores lost ones, and loads ids whose traffic spikes.
//!
//! It never holds a run's lock and never changes the store's tables, so it cannot make a run fail.

mod backoff;
mod http_server;
mod key_sample;
mod log_follower;
mod metrics;
mod plan_keeper;
mod recent_ids;
mod replayer;
mod session;
mod spike_detector;
mod spike_loader;

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::common::error::format_error;
use crate::common::parallel::join_thread;
use crate::common::stop_flag::StopFlag;
use crate::config::Job;
use crate::load::LoadReport;
use crate::replay::ReplayReport;
pub use http_server::StatusServer;
use metrics::WatchMetrics;
use recent_ids::RecentIds;
use session::Session;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Serialize, strum::IntoStaticStr)]
#[serde(tag = "event", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum WatchEvent {
    Watching,
    /// The job file has changed, and its new settings are in effect.
    JobChanged,
    Reloaded {
        master: String,
        load: LoadReport,
    },
    Refreshed {
        load: LoadReport,
    },
    BackingOff {
        master: String,
        seconds: u64,
    },
    Warmed {
        load: LoadReport,
    },
    Replayed {
        replay: ReplayReport,
    },
    /// Emitted once while the same error repeats.
    #[serde(rename = "fault")]
    #[strum(serialize = "fault")]
    Failed {
        error: String,
    },
}

type EventCallback<'a> = &'a (dyn Fn(WatchEvent) + Sync);

/// Runs until `stop_flag` is set.
pub fn watch_job(job: Job, server: Option<StatusServer>, stop_flag: &StopFlag, on_event: EventCallback) -> Result<()> {
    session::validate_job(&job)?;
    let metrics = WatchMetrics::new(&job.name);
    if let Some(server) = server {
        server.spawn_thread(metrics.clone());
    }
    let emit_event = |event| {
        metrics.record_event(&event);
        on_event(event);
    };
    let mut job_monitor = JobMonitor { job, previous_bytes: None, parsed_bytes: None };
    let mut is_job_edited = false;
    let mut recent_ids = RecentIds::default();
    loop {
        let job = job_monitor.job.clone();
        let session_flag = StopFlag::default();
        let session = Session { stop_flag: &session_flag, metrics: &metrics, emit_event: &emit_event, is_job_edited };
        recent_ids = std::thread::scope(|scope| {
            let handle = scope.spawn(|| session.run_threads(job, recent_ids));
            while !handle.is_finished() && !session_flag.is_set() && stop_flag.sleep(POLL_INTERVAL).is_ok() {
                match job_monitor.adopt_edit() {
                    Ok(true) => break,
                    Ok(false) => {}
                    Err(error) => {
                        let error = format!("keeping the previous settings: {}", format_error(&error));
                        emit_event(WatchEvent::Failed { error });
                    }
                }
            }
            session_flag.set();
            join_thread(handle)
        })?;
        if stop_flag.is_set() {
            return Ok(());
        }
        is_job_edited = true;
    }
}

struct JobMonitor {
    job: Job,
    /// The content of the job file in the previous poll.
    previous_bytes: Option<Vec<u8>>,
    parsed_bytes: Option<Vec<u8>>,
}

impl JobMonitor {
    /// Returns whether `job` has changed. A file is parsed once two polls agree, so that a partial write is not used.
    fn adopt_edit(&mut self) -> Result<bool> {
        // A pipe cannot be read again.
        let bytes = self.job.path.is_file().then(|| std::fs::read(&self.job.path).ok()).flatten();
        let is_stable = std::mem::replace(&mut self.previous_bytes, bytes.clone()) == bytes;
        if !is_stable || bytes.is_none() || bytes == self.parsed_bytes {
            return Ok(false);
        }
        self.parsed_bytes = bytes;
        let job = Job::from_file(&self.job.path)?;
        if job.digest == self.job.digest {
            return Ok(false);
        }
        session::validate_job(&job)?;
        self.job = job;
        Ok(true)
    }
}
