//! Loads the spiking ids that Redis lacks, within `watch.rate`.

use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;

use super::log_follower::LiveTraffic;
use super::{EventCallback, WatchEvent};
use crate::common::progress::NoProgress;
use crate::common::stop_flag::StopFlag;
use crate::config::Job;
use crate::load::ownership::WriteLog;
use crate::load::plan::Plan;
use crate::load::{LoadMode, Loader, presence};
use crate::redis::{Client, Server};

/// Unused quota accumulates for at most this long, so that a stall is not followed by a burst.
const MAX_QUOTA_INTERVAL: Duration = Duration::from_secs(2);

pub struct SpikeLoader<'a> {
    job: &'a Job,
    client: Client,
    loader: Loader<'a>,
    traffic: &'a Mutex<LiveTraffic>,
    quota_start_time: Instant,
}

impl<'a> SpikeLoader<'a> {
    pub fn new(job: &'a Job, stop_flag: &StopFlag, traffic: &'a Mutex<LiveTraffic>) -> Result<Self> {
        let client = Client::new(Server::from_config(job)?.without_retries());
        let loader = Loader::new(job, stop_flag.clone())?;
        Ok(SpikeLoader { job, client, loader, traffic, quota_start_time: Instant::now() })
    }

    /// Loads the most requested ids first. The others stay pending.
    pub fn load_spiking_ids(&mut self, emit_event: EventCallback) -> Result<()> {
        let quota_interval = self.quota_start_time.elapsed().min(MAX_QUOTA_INTERVAL);
        let max_id_count = (quota_interval.as_secs_f64() * f64::from(self.job.watch.rate_limit.get())) as usize;
        if max_id_count == 0 {
            return Ok(());
        }
        self.quota_start_time = Instant::now();
        let pending = self.traffic.lock().spike_detector.list_pending();
        let write_log = WriteLog::new(self.job);
        let mut cached = Vec::new();
        let mut missing = Vec::new();
        for (cache_index, cache) in self.job.caches.iter().enumerate() {
            let spikes = pending.iter().filter(|spike| spike.cache_index == cache_index);
            let ids: Vec<_> = spikes.clone().map(|spike| spike.id.as_str()).collect();
            for (spike, is_present) in
                spikes.zip(presence::check_presence(self.job, cache, &ids, &write_log, &mut self.client)?)
            {
                if is_present { cached.push(spike) } else { missing.push(spike) }
            }
        }
        missing.sort_by_key(|spike| std::cmp::Reverse(spike.hit_count));
        missing.truncate(max_id_count);
        if !missing.is_empty() {
            let mut plan = Plan::empty(self.job);
            for spike in &missing {
                plan.caches[spike.cache_index].push(&spike.id, spike.hit_count.into());
            }
            let report =
                self.loader.load_plan(&plan, LoadMode::CreateOnly, &NoProgress).map_err(|error| error.cause)?;
            emit_event(WatchEvent::Warmed { load: report });
        }
        self.traffic.lock().spike_detector.remove_pending(cached.into_iter().chain(missing));
        Ok(())
    }
}
