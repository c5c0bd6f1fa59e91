//! Keeps the caches that have `replay` warm. Their keys and TTLs are unknown, so it repeats the replay periodically.

use std::time::Instant;

use anyhow::{Result, anyhow};
use parking_lot::Mutex;

use super::WatchEvent;
use super::backoff::Backoff;
use super::log_follower::LiveTraffic;
use super::session::Session;
use crate::common::progress::NoProgress;
use crate::config::Job;
use crate::load::plan::{Plan, PlanIndex};
use crate::redis::backend::CacheBackend;
use crate::redis::{Client, Server};
use crate::replay::{self, PlannedId, ReplayOptions};

/// The pause between replays, as a multiple of `watch.window`.
const WINDOWS_PER_PAUSE: u32 = 5;

pub struct Replayer<'a> {
    /// Has only caches with `replay`.
    job: &'a Job,
    session: &'a Session<'a>,
    traffic: &'a Mutex<LiveTraffic>,
    /// For a job that names the application's Redis.
    client: Option<Client>,
    previous_key_count: u64,
    /// `None` if a replay is due regardless of the pause.
    last_replay_time: Option<Instant>,
    backoff: Backoff,
}

impl<'a> Replayer<'a> {
    pub fn new(job: &'a Job, session: &'a Session<'a>, traffic: &'a Mutex<LiveTraffic>) -> Result<Replayer<'a>> {
        let server = job.redis.as_ref().map(|_| Server::from_config(job)).transpose()?;
        let client = server.map(|server| Client::new(server.without_retries()));
        let backoff = Backoff::default();
        Ok(Replayer { job, session, traffic, client, previous_key_count: 0, last_replay_time: None, backoff })
    }

    /// Sends no request while Redis is unreachable, because each would be a miss.
    pub fn replay_if_due(&mut self) -> Result<()> {
        let key_count = self.count_keys()?;
        if 2 * key_count < std::mem::replace(&mut self.previous_key_count, key_count) {
            tracing::info!(key_count, "Redis lost over half of its keys");
            self.last_replay_time = None;
        }
        let pause = self.job.watch.window.saturating_mul(WINDOWS_PER_PAUSE);
        let is_paused = self.last_replay_time.is_some_and(|time| time.elapsed() < pause);
        if is_paused || !self.backoff.get_remaining_delay().is_zero() {
            return Ok(());
        }
        let start_time = Instant::now();
        self.replay_plan().inspect_err(|_| self.backoff.record_failure())?;
        self.backoff.record_reload(start_time.elapsed());
        self.last_replay_time = Some(Instant::now());
        Ok(())
    }

    /// Returns 0 without a Redis, or if it denies DBSIZE.
    fn count_keys(&mut self) -> Result<u64> {
        let Some(client) = &mut self.client else { return Ok(0) };
        let mut key_count = 0;
        for node_index in CacheBackend::list_masters(client)? {
            let node_key_count: Option<u64> = client.query_node(node_index, &redis::cmd("DBSIZE"))?;
            key_count += node_key_count.unwrap_or(0);
        }
        Ok(key_count)
    }

    fn replay_plan(&mut self) -> Result<()> {
        let mut plan = Plan::read(self.job, None, usize::MAX)?;
        self.traffic.lock().recent_ids.extend_plan(self.job, &mut plan);
        let get_planned_id = |index: PlanIndex| {
            let cache_index = usize::from(index.cache_index);
            PlannedId { cache_index, id: plan.caches[cache_index].get(index.rank) }
        };
        let ids: Vec<_> = plan.order_by_score().into_iter().map(get_planned_id).collect();
        let options = ReplayOptions { stop_flag: self.session.stop_flag.clone(), ..ReplayOptions::default() };
        let mut report = replay::replay_without_lock(self.job, &ids, &options, &NoProgress)?;
        report.generation = plan.generation;
        let error = report.error.take();
        if error.is_none() {
            self.previous_key_count = self.previous_key_count.max(self.count_keys().unwrap_or(0));
            self.session.metrics.mark_replayed();
        }
        (self.session.emit_event)(WatchEvent::Replayed { replay: report });
        error.map_or(Ok(()), |message| Err(anyhow!(message)))
    }
}
