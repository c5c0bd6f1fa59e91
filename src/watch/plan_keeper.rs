//! Keeps the plan's entries in Redis: refreshes them before they expire, and reloads them when they are lost.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;

use super::WatchEvent;
use super::backoff::Backoff;
use super::key_sample::{KeySample, Sampler, is_loss_during_load};
use super::log_follower::LiveTraffic;
use super::session::Session;
use crate::common::progress::NoProgress;
use crate::config::{CacheConfig, Job};
use crate::load::ownership::WriteLog;
use crate::load::plan::{Plan, RankedIds};
use crate::load::{LoadMode, LoadReport, Loader, Outcome};
use crate::redis::backend::CacheBackend;
use crate::redis::{Client, Lock, Server};
use crate::store::Store;

const TOPOLOGY_REFRESH_INTERVAL: Duration = Duration::from_secs(2);
const GENERATION_POLL_INTERVAL: Duration = Duration::from_secs(10);
/// A refresh starts at least the shortest TTL divided by this before the first expiry.
const LEAD_TIME_DIVISOR: u32 = 5;
/// A refresh also starts at least this, plus twice the duration of the last load, before the first expiry.
const POLL_MARGIN: Duration = Duration::from_millis(1500);

#[derive(Default)]
struct CacheState {
    sample: KeySample,
    last_load: Option<LoadTiming>,
    /// Requests a reload regardless of the sample.
    needs_reload: bool,
}

#[derive(Clone, Copy)]
struct LoadTiming {
    start_time: Instant,
    duration: Duration,
}

impl CacheState {
    fn is_refresh_due(&self, job: &Job, cache: &CacheConfig) -> bool {
        let shortest_ttl = cache.entries.iter().map(|entry| entry.ttl).min().unwrap_or_default();
        let lifetime = shortest_ttl.mul_f64(1.0 - cache.jitter);
        let load_duration = self.last_load.map_or(job.load.settle_delay, |load| load.duration);
        let lead_time = (lifetime / LEAD_TIME_DIVISOR).max(POLL_MARGIN + 2 * load_duration);
        // Without this, a short TTL that a load does not extend, such as an absent marker's, would repeat the refresh.
        if self.last_load.is_some_and(|load| load.start_time.elapsed() + lead_time < lifetime) {
            return false;
        }
        // A run may have renewed the entries. With `expire = false`, the deadline is inside the value.
        !cache.has_redis_ttl || self.sample.get_min_ttl().map_or(self.last_load.is_some(), |ttl| ttl <= lead_time)
    }
}

/// The part of the plan that one load covers.
struct LoadScope {
    /// By cache index.
    is_selected: Vec<bool>,
    master_address: Option<String>,
}

/// Whether a load left keys missing that a later one may restore.
#[derive(PartialEq)]
enum Completeness {
    Complete,
    Incomplete,
}

pub struct PlanKeeper<'a> {
    job: &'a Job,
    session: &'a Session<'a>,
    traffic: &'a Mutex<LiveTraffic>,
    client: Client,
    loader: Loader<'a>,
    /// By cache index.
    states: Vec<CacheState>,
    /// The generation that the samples are from.
    generation: Option<u64>,
    /// `None` until the plan has been sampled.
    generation_poll_time: Option<Instant>,
    /// `None` after an error.
    topology_query_time: Option<Instant>,
    master_addresses: Vec<String>,
    reload_backoff: Backoff,
    failure_backoff: Backoff,
    is_backoff_reported: bool,
}

impl<'a> PlanKeeper<'a> {
    pub fn new(job: &'a Job, session: &'a Session<'a>, traffic: &'a Mutex<LiveTraffic>) -> Result<PlanKeeper<'a>> {
        let create_state = |_| CacheState { needs_reload: session.is_job_edited, ..CacheState::default() };
        Ok(PlanKeeper {
            job,
            session,
            traffic,
            client: Client::new(Server::from_config(job)?.without_retries()),
            loader: Loader::new(job, session.stop_flag.clone())?,
            states: job.caches.iter().map(create_state).collect(),
            generation: None,
            generation_poll_time: None,
            topology_query_time: None,
            master_addresses: Vec::new(),
            reload_backoff: Backoff::default(),
            failure_backoff: Backoff::default(),
            is_backoff_reported: false,
        })
    }

    pub fn maintain_entries(&mut self) -> Result<()> {
        self.observe_samples().inspect_err(|_| self.topology_query_time = None)?;
        let mut lost_masters = BTreeSet::new();
        let mut is_lost = Vec::new();
        for state in &self.states {
            let masters = if state.needs_reload {
                self.master_addresses.clone()
            } else {
                state.sample.find_lost_masters(&self.client)
            };
            is_lost.push(!masters.is_empty());
            lost_masters.extend(masters);
        }
        if lost_masters.is_empty() {
            self.session.metrics.mark_loaded();
        } else if self.reload_if_allowed(is_lost, Vec::from_iter(lost_masters))? {
            return Ok(());
        }
        let caches = self.job.caches.iter().zip(&self.states);
        let is_due: Vec<_> = caches.map(|(cache, state)| state.is_refresh_due(self.job, cache)).collect();
        if is_due.contains(&true) && self.failure_backoff.get_remaining_delay().is_zero() {
            let (report, _) = self.load_scope(LoadScope { is_selected: is_due, master_address: None })?;
            (self.session.emit_event)(WatchEvent::Refreshed { load: report });
        }
        Ok(())
    }

    fn observe_samples(&mut self) -> Result<()> {
        if self.topology_query_time.is_none_or(|time| time.elapsed() >= TOPOLOGY_REFRESH_INTERVAL) {
            let node_indexes = CacheBackend::list_masters(&mut self.client)?;
            let get_address = |index| CacheBackend::get_node_address(&self.client, index).to_owned();
            self.master_addresses = node_indexes.into_iter().map(get_address).collect();
            self.topology_query_time = Some(Instant::now());
        }
        if self.is_sample_outdated() {
            let plan = Plan::read(self.job, None, usize::MAX)?;
            let sampler = self.create_sampler()?;
            for ((cache, ids), state) in self.job.caches.iter().zip(&plan.caches).zip(&mut self.states) {
                state.sample = sampler.sample_keys(cache, ids);
                state.needs_reload |= state.sample.has_unknown_keys;
            }
            self.generation = plan.generation;
            self.generation_poll_time = Some(Instant::now());
        }
        for (cache, state) in self.job.caches.iter().zip(&mut self.states) {
            state.sample.observe_keys(&mut self.client)?;
            self.session.metrics.set_present_share(&cache.name, state.sample.get_present_share());
        }
        Ok(())
    }

    /// A new generation is sampled only after the run that loads it has released the lock.
    fn is_sample_outdated(&mut self) -> bool {
        let Some(poll_time) = &mut self.generation_poll_time else { return true };
        if self.generation.is_none() || poll_time.elapsed() < GENERATION_POLL_INTERVAL {
            return false;
        }
        *poll_time = Instant::now();
        let manifest = Store::open(&self.job.store).and_then(|store| store.read_manifest());
        let Ok(manifest) = manifest else { return false };
        manifest.get_current_generation().map(|current| current.number) != self.generation && self.try_lock().is_some()
    }

    fn try_lock(&self) -> Option<Lock> {
        let result = Lock::acquire_maintenance_lock(self.job, || false);
        result.inspect_err(|_| tracing::info!("continuing without the maintenance lock")).ok()
    }

    fn create_sampler(&mut self) -> Result<Sampler<'a>> {
        let write_log = WriteLog::read(self.job, &mut self.client)?;
        Ok(Sampler { job: self.job, write_log, master_count: self.master_addresses.len() })
    }

    /// Returns false during a backoff.
    fn reload_if_allowed(&mut self, is_lost: Vec<bool>, lost_masters: Vec<String>) -> Result<bool> {
        let master = lost_masters.join(", ");
        let delay = self.reload_backoff.get_remaining_delay().max(self.failure_backoff.get_remaining_delay());
        if !delay.is_zero() {
            if !std::mem::replace(&mut self.is_backoff_reported, true) {
                (self.session.emit_event)(WatchEvent::BackingOff { master, seconds: delay.as_secs() + 1 });
            }
            return Ok(false);
        }
        self.is_backoff_reported = false;
        tracing::info!(master, "reloading lost keys");
        let start_time = Instant::now();
        let master_address = (lost_masters.len() == 1 && self.master_addresses.len() > 1).then(|| master.clone());
        let (report, completeness) = self.load_scope(LoadScope { is_selected: is_lost, master_address })?;
        match completeness {
            Completeness::Complete => self.reload_backoff.record_reload(start_time.elapsed()),
            Completeness::Incomplete => self.reload_backoff.record_incomplete_reload(),
        }
        (self.session.emit_event)(WatchEvent::Reloaded { master, load: report });
        Ok(true)
    }

    fn load_scope(&mut self, scope: LoadScope) -> Result<(LoadReport, Completeness)> {
        let result = self.load_and_resample(scope);
        match result {
            Ok(_) => self.failure_backoff = Backoff::default(),
            Err(_) => self.failure_backoff.record_failure(),
        }
        result
    }

    fn load_and_resample(&mut self, mut scope: LoadScope) -> Result<(LoadReport, Completeness)> {
        let start_time = Instant::now();
        // Only a full load publishes Bloom filters and rankings.
        let has_auxiliary_keys = |cache: &CacheConfig| cache.bloom.is_some() || cache.ranking.is_some();
        let mut caches = self.job.caches.iter().zip(&scope.is_selected);
        let needs_lock = caches.any(|(cache, &is_selected)| is_selected && has_auxiliary_keys(cache));
        let lock = if needs_lock { self.try_lock() } else { None };
        if lock.is_some() {
            scope = LoadScope { is_selected: vec![true; self.states.len()], master_address: None };
        }
        let plan = self.read_plan(&scope)?;
        let reload_mode = LoadMode::Reload { master_address: scope.master_address.as_deref() };
        let mode = lock.as_ref().map_or(reload_mode, |lock| LoadMode::Full { lock });
        let report = self.loader.load_plan(&plan, mode, &NoProgress).map_err(|error| error.cause)?;
        let is_unfinished = (needs_lock && lock.is_none()) || report.outcomes[Outcome::NotReached] > 0;
        drop(lock);

        let is_out_of_memory = report.outcomes[Outcome::OutOfMemory] > 0;
        let present_count = self.resample_keys(&plan, &scope, &report)?;
        let was_disturbed = is_loss_during_load(&report, present_count);
        let needs_reload = is_unfinished || was_disturbed || (is_out_of_memory && present_count == 0.0);
        let timing = LoadTiming { start_time, duration: start_time.elapsed() };
        for (state, _) in self.states.iter_mut().zip(&scope.is_selected).filter(|(_, is_selected)| **is_selected) {
            state.needs_reload = needs_reload;
            if scope.master_address.is_none() {
                state.last_load = Some(timing);
            }
        }
        if !needs_reload {
            self.session.metrics.mark_loaded();
        }
        let is_incomplete = is_unfinished || is_out_of_memory || !report.warnings.is_empty();
        Ok((report, if is_incomplete { Completeness::Incomplete } else { Completeness::Complete }))
    }

    /// Returns the current plan merged with the live log's ids, for the caches in `scope`.
    fn read_plan(&self, scope: &LoadScope) -> Result<Plan> {
        let mut plan = Plan::read(self.job, None, usize::MAX)?;
        self.traffic.lock().recent_ids.extend_plan(self.job, &mut plan);
        for (ids, _) in plan.caches.iter_mut().zip(&scope.is_selected).filter(|(_, is_selected)| !**is_selected) {
            *ids = RankedIds::default();
        }
        Ok(plan)
    }

    /// Replaces the samples of the loaded caches, and returns the estimated number of their entries in Redis.
    fn resample_keys(&mut self, plan: &Plan, scope: &LoadScope, report: &LoadReport) -> Result<f64> {
        let sampler = self.create_sampler()?;
        let has_memory = report.outcomes[Outcome::OutOfMemory] == 0;
        let mut present_count = 0.0;
        for (cache_index, state) in self.states.iter_mut().enumerate().filter(|(index, _)| scope.is_selected[*index]) {
            let mut sample = sampler.sample_keys(&self.job.caches[cache_index], &plan.caches[cache_index]);
            sample.observe_keys(&mut self.client)?;
            let is_in_scope = |key: &[u8]| {
                scope.master_address.as_ref().is_none_or(|address| address == self.client.get_master_address(key))
            };
            sample.accept_missing_keys(&state.sample, |key| has_memory && is_in_scope(key));
            present_count += sample.estimate_present_entries();
            state.sample = sample;
        }
        Ok(present_count)
    }
}
