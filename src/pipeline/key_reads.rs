//! Detects a cache whose loaded keys the application does not read, as when `key` is wrong.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use foldhash::HashSet;
use serde::Serialize;

use crate::common::error::format_error;
use crate::common::event::Event;
use crate::common::time::{Interval, MINUTE, SECOND, Timestamp};
use crate::config::{CacheConfig, Job};
use crate::load::ownership::{EntryHandle, WriteLog};
use crate::load::plan::Plan;
use crate::load::presence;
use crate::redis::{Client, Server};
use crate::route::Router;
use crate::store::{Store, events, runs};

const SAMPLE_SIZE: usize = 100;
/// Redis and most logs record time in whole seconds.
const CLOCK_TOLERANCE: Interval = Interval::from_micros(3_000_000);
/// With fewer logged requests for the sampled ids, no read may be a coincidence.
const MIN_REQUEST_COUNT: u64 = 20;

/// A cache of which no sampled key has been read.
#[derive(Debug, Serialize)]
pub struct UnreadCache {
    #[serde(rename = "cache")]
    pub cache_name: String,
    /// The number of the last load's hottest keys that exist.
    #[serde(rename = "keys")]
    pub key_count: usize,
    /// The time since the last load or, under an LFU policy, at most one minute.
    pub unread_seconds: u64,
    /// The stored requests for those keys in that time. Counting stops soon after [`MIN_REQUEST_COUNT`].
    #[serde(rename = "requests")]
    pub request_count: u64,
}

impl UnreadCache {
    pub fn format_summary(&self) -> String {
        let duration = humantime::format_duration(Duration::from_secs(self.unread_seconds));
        format!("none of the last load's {} hottest keys has been read in the last {duration}", self.key_count)
    }

    /// Returns `None` if the logs do not show that the keys should have been read.
    pub fn format_warning(&self) -> Option<String> {
        (self.request_count >= MIN_REQUEST_COUNT).then(|| {
            format!(
                "cache `{}`: {}, although the logs have at least {} requests for them: run `preheat check` to compare \
                 `key` and `redis.url` with the application's",
                self.cache_name,
                self.format_summary(),
                self.request_count
            )
        })
    }
}

/// The caches whose sampled keys are unread. A load touches the keys, so they are inspected before it.
pub(super) struct UnreadSamples(Vec<KeySample>);

struct KeySample {
    cache_name: String,
    /// The ids whose keys exist.
    ids: HashSet<Vec<u8>>,
    /// When none of those keys was read. Empty if one was.
    unread_interval: Range<Timestamp>,
}

/// The caller reports an unavailable store or Redis, and the last load's generation may have been deleted.
fn log_error(error: &anyhow::Error) {
    tracing::info!(error = format_error(error), "cannot check whether the loaded keys are read");
}

impl UnreadSamples {
    /// Omits a cache if Redis cannot tell. Before Redis 7.2, preheat's own reads after the load count as reads.
    pub fn inspect_redis(job: &Job) -> UnreadSamples {
        let samples = job.select_loaded_caches().and_then(|job| sample_last_load(&job).inspect_err(log_error).ok());
        UnreadSamples(samples.unwrap_or_default())
    }

    pub fn compare_with_logs(self, job: &Job) -> Vec<UnreadCache> {
        let summarize_sample = |sample: KeySample| {
            let unread_time = sample.unread_interval.end - sample.unread_interval.start;
            UnreadCache {
                key_count: sample.ids.len(),
                unread_seconds: (unread_time / SECOND).max(1) as u64,
                request_count: sample.count_requests(job).inspect_err(log_error).unwrap_or(0),
                cache_name: sample.cache_name,
            }
        };
        self.0.into_iter().map(summarize_sample).collect()
    }
}

fn sample_last_load(job: &Job) -> Result<Vec<KeySample>> {
    let Some(store) = Store::open_if_exists(&job.store)? else { return Ok(Vec::new()) };
    let records = runs::read_recent_records(&store)?;
    let last_load = records.iter().rev().find_map(|record| Some((record, record.counts.load.as_ref()?)));
    let Some((record, load)) = last_load else { return Ok(Vec::new()) };
    let load_duration = Interval::from(Duration::from_secs_f64(record.duration_seconds));
    let since_load = Timestamp::from(record.start_time) + load_duration + CLOCK_TOLERANCE..Timestamp::now();
    if load.generation.is_none() || since_load.is_empty() {
        return Ok(Vec::new());
    }
    // A cache with `ids` has no logged requests to compare with, and its query need not run again.
    let mut job = job.clone();
    job.caches.retain(CacheConfig::uses_log_ids);
    let plan = Plan::read(&job, load.generation, SAMPLE_SIZE)?;
    let mut client = Client::connect(&Server::from_config(&job)?.without_retries())?;
    let write_log = WriteLog::read(&job, &mut client)?;
    let mut samples = Vec::new();
    for (cache, ranked_ids) in job.caches.iter().zip(&plan.caches) {
        let mut sample =
            KeySample { cache_name: cache.name.clone(), ids: HashSet::default(), unread_interval: since_load.clone() };
        for id in (0..ranked_ids.count_ids()).map(|rank| ranked_ids.get(rank)) {
            let recorded_key = write_log.find_key(EntryHandle::new(&cache.name, 0, id)).map(<[u8]>::to_vec);
            let key = recorded_key.or_else(|| presence::render_key_from_id(&job, cache, 0, id));
            if let Some(key) = key.filter(|_| !sample.unread_interval.is_empty()) {
                sample.inspect_key(id, &key, &mut client)?;
            }
        }
        if !sample.ids.is_empty() && !sample.unread_interval.is_empty() {
            samples.push(sample);
        }
    }
    Ok(samples)
}

impl KeySample {
    fn inspect_key(&mut self, id: &str, key: &[u8], client: &mut Client) -> Result<()> {
        let Range { start, end } = self.unread_interval;
        // Redis answers one of the two subcommands, depending on its eviction policy.
        self.unread_interval.start = if let Some(seconds) = query_object(client, "IDLETIME", key)? {
            let last_access_time = Timestamp::now() - Interval::from(Duration::from_secs(seconds));
            if last_access_time < start { start } else { end }
        } else if let Some(frequency) = query_object(client, "FREQ", key)? {
            // A read increments a counter of 0, and by default each minute decrements it.
            if frequency == 0 { start.max(end - MINUTE) } else { end }
        } else {
            return Ok(());
        };
        self.ids.insert(id.into());
        Ok(())
    }

    /// Counts the stored requests for `ids` in `unread_interval`.
    fn count_requests(&self, job: &Job) -> Result<u64> {
        let store = &Store::open(&job.store)?;
        let mut router = Router::with_cache_filter(job, |cache| cache.name == self.cache_name);
        let mut count_matches = |event: &Event| {
            let mut match_count = 0;
            if self.unread_interval.contains(&event.timestamp) {
                router.route_event(event, |_, id| match_count += u64::from(self.ids.contains(id)));
            }
            match_count
        };
        store.read_with_retry(|manifest| {
            let mut request_count = 0;
            for file in manifest.events.iter().filter(|file| file.newest >= self.unread_interval.start) {
                let mut batches = events::read_event_batches(store, file, &job.extra_fields)?;
                while request_count < MIN_REQUEST_COUNT
                    && let Some(batch) = batches.next()
                {
                    batch?.for_each_event(|event, _| request_count += count_matches(event));
                }
            }
            Ok(request_count)
        })
    }
}

/// Returns `None` if `key` is missing, or `OBJECT subcommand` is unavailable. The command does not touch the key.
fn query_object(client: &mut Client, subcommand: &str, key: &[u8]) -> Result<Option<u64>> {
    let node_index = client.get_node_index(key);
    let reply: Option<Option<u64>> = client.query_node(node_index, redis::cmd("OBJECT").arg(subcommand).arg(key))?;
    Ok(reply.flatten())
}
