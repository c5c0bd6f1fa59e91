//! Follows the live logs through rotation, with ingest's scanner and checkpoints that stay in memory.

use std::ops::Range;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use foldhash::HashMap;
use parking_lot::Mutex;

use super::recent_ids::{RecentIds, get_max_id_age};
use super::spike_detector::SpikeDetector;
use crate::common::event::Event;
use crate::common::progress::NoProgress;
use crate::common::time::{Interval, Timestamp};
use crate::config::Job;
use crate::ingest::input::{self, Input};
use crate::ingest::scan::{Consumer, EventOrigin, LogScanner, ScanResult};
use crate::parse::FormatDetector;
use crate::rank::NOT_FOUND_STATUSES;
use crate::route::Router;
use crate::store::{LogCheckpoint, Store};

/// A file that has not been modified for this long is not followed.
const MAX_IDLE_TIME: Duration = Duration::from_secs(600);
const MAX_CHECKPOINTS: usize = 1000;
/// An event counts if it is at most this many windows older than the newest one.
const MAX_LATE_WINDOWS: i64 = 5;

/// What the live logs have requested.
pub struct LiveTraffic {
    pub spike_detector: SpikeDetector,
    pub recent_ids: RecentIds,
}

impl LiveTraffic {
    pub fn new(job: &Job, previous_ids: RecentIds) -> LiveTraffic {
        LiveTraffic { spike_detector: SpikeDetector::new(&job.watch), recent_ids: RecentIds::new(job, previous_ids) }
    }
}

#[derive(PartialEq)]
struct FileVersion {
    size_bytes: u64,
    modification_time: Option<SystemTime>,
}

impl FileVersion {
    fn from_input(input: &Input) -> FileVersion {
        FileVersion { size_bytes: input.size, modification_time: input.modified }
    }
}

pub struct LogFollower<'a> {
    job: &'a Job,
    formats: &'a FormatDetector<'a>,
    traffic: &'a Mutex<LiveTraffic>,
    checkpoints: Vec<LogCheckpoint>,
    /// `None` before the first poll.
    versions_by_name: Option<HashMap<String, FileVersion>>,
    newest_event_micros: AtomicI64,
}

struct Hit {
    cache_index: usize,
    /// A range of `HitConsumer::id_buffer`.
    id_range: Range<usize>,
    is_not_found: bool,
    /// Set for a hit from before the first poll's window, which is too old to be part of a spike.
    backlog_time: Option<Timestamp>,
}

/// The minimum timestamps of the events that count. Older ones are history, which a rotation or the first poll has read.
#[derive(Clone, Copy)]
struct TimeLimits {
    for_spikes: Timestamp,
    /// At most `for_spikes`.
    for_recent_ids: Timestamp,
}

/// Buffers one scanner thread's hits, so that it locks `traffic` once for each block.
struct HitConsumer<'a> {
    job: &'a Job,
    router: Router<'a>,
    traffic: &'a Mutex<LiveTraffic>,
    newest_event_micros: &'a AtomicI64,
    time_limits: TimeLimits,
    max_seen_timestamp: Timestamp,
    id_buffer: Vec<u8>,
    hits: Vec<Hit>,
}

impl Consumer for HitConsumer<'_> {
    fn consume_event(&mut self, event: &Event, origin: EventOrigin) {
        self.max_seen_timestamp = self.max_seen_timestamp.max(event.timestamp);
        if event.timestamp >= self.time_limits.for_recent_ids && !origin.is_partial_line {
            self.router.route_event(event, |cache_index, id| {
                let start_offset = self.id_buffer.len();
                self.id_buffer.extend_from_slice(id);
                let is_not_found = event.status.is_some_and(|status| NOT_FOUND_STATUSES.contains(&status));
                let backlog_time = (event.timestamp < self.time_limits.for_spikes).then_some(event.timestamp);
                let id_range = start_offset..self.id_buffer.len();
                self.hits.push(Hit { cache_index, id_range, is_not_found, backlog_time });
            });
        }
    }

    fn flush_if_full(&mut self) -> Result<()> {
        let now = Timestamp::now();
        let mut traffic = self.traffic.lock();
        traffic.spike_detector.advance_window();
        for hit in self.hits.drain(..) {
            let id = &self.id_buffer[hit.id_range];
            // The spike itself has warmed a replayed URL.
            if hit.backlog_time.is_none() && self.job.caches[hit.cache_index].replay.is_none() {
                traffic.spike_detector.record_hit(hit.cache_index, id);
            }
            if !hit.is_not_found {
                traffic.recent_ids.record_hit(hit.cache_index, id, hit.backlog_time.unwrap_or(now));
            }
        }
        self.id_buffer.clear();
        self.newest_event_micros.fetch_max(self.max_seen_timestamp.as_micros(), Ordering::Relaxed);
        Ok(())
    }
}

impl<'a> LogFollower<'a> {
    /// Starts from the store's checkpoints, so that ingested lines are not read again.
    pub fn new(
        job: &'a Job,
        formats: &'a FormatDetector<'a>,
        traffic: &'a Mutex<LiveTraffic>,
    ) -> Result<LogFollower<'a>> {
        let checkpoints = match Store::open_if_exists(&job.store)? {
            Some(store) => store.read_manifest()?.checkpoints,
            None => Vec::new(),
        };
        let newest_event_micros = AtomicI64::new(0);
        Ok(LogFollower { job, formats, traffic, checkpoints, versions_by_name: None, newest_event_micros })
    }

    pub fn read_new_lines(&mut self) -> Result<()> {
        let time_limits = self.get_time_limits();
        let inputs = self.find_modified_inputs()?;
        if inputs.is_empty() {
            return Ok(());
        }
        tracing::debug!(file_count = inputs.len(), "reading modified logs");
        let create_consumer = || HitConsumer {
            router: Router::new(self.job),
            job: self.job,
            traffic: self.traffic,
            newest_event_micros: &self.newest_event_micros,
            time_limits,
            max_seen_timestamp: Timestamp::EPOCH,
            id_buffer: Vec::new(),
            hits: Vec::new(),
        };
        let scan = LogScanner::new(self.formats, &self.checkpoints, &NoProgress, create_consumer);
        scan.scan_inputs(&inputs)?;
        let ScanResult { statistics, checkpoints } = scan.into_result();
        self.checkpoints = checkpoints.list_checkpoints().cloned().collect();
        self.checkpoints.sort_by_key(|checkpoint| std::cmp::Reverse(checkpoint.newest));
        self.checkpoints.truncate(MAX_CHECKPOINTS);
        match statistics.unread_files.iter().chain(&statistics.corrupt_files).next() {
            Some(file) => bail!("cannot follow {}: {}", file.name, file.reason),
            None => Ok(()),
        }
    }

    /// The first poll reads the lines since the last ingest, whose ids the stored plan lacks.
    fn get_time_limits(&self) -> TimeLimits {
        let window = Interval::from(self.job.watch.window);
        let now = Timestamp::now();
        if self.versions_by_name.is_none() {
            let max_age = self.job.caches.iter().map(|cache| get_max_id_age(self.job, cache)).max().unwrap_or(window);
            return TimeLimits { for_spikes: now - window, for_recent_ids: now - max_age };
        }
        let newest_timestamp = Timestamp::from_micros(self.newest_event_micros.load(Ordering::Relaxed));
        let min_timestamp = newest_timestamp.min(now) - MAX_LATE_WINDOWS * window;
        TimeLimits { for_spikes: min_timestamp, for_recent_ids: min_timestamp }
    }

    /// Returns the local files that were modified recently, and since the previous call.
    fn find_modified_inputs(&mut self) -> Result<Vec<Input>> {
        let local_globs: Vec<_> = self.job.logs.paths.iter().filter(|glob| glob.starts_with('/')).cloned().collect();
        let mut inputs = input::expand_globs(&local_globs)?.inputs;
        let versions = inputs.iter().map(|input| (input.name.clone(), FileVersion::from_input(input))).collect();
        let previous_versions = self.versions_by_name.replace(versions).unwrap_or_default();
        inputs.retain(|input| {
            let is_modified = previous_versions.get(&input.name) != Some(&FileVersion::from_input(input));
            is_modified && input.modified.is_some_and(|time| time + MAX_IDLE_TIME > SystemTime::now())
        });
        Ok(inputs)
    }
}
