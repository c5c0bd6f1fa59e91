//! Limits the memory that a load takes on each master, so that it causes no OOM error and no unrequested eviction.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bytesize::ByteSize;
use parking_lot::Mutex;

use super::environment::{Clock, SystemClock};
use crate::config;
use crate::redis::backend::{CacheBackend, EntryRef, NodeStatus};

const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(250);
const MAX_REFRESH_INTERVAL: Duration = Duration::from_secs(2);
/// The interval as a multiple of the time that it takes to measure all masters.
const REFRESH_INTERVAL_FACTOR: u32 = 20;
/// Client buffers count towards a server's memory too.
const MIN_HEADROOM_BYTES: i64 = 512 << 10;
const KEY_OVERHEAD_BYTES: usize = 130;
/// A hash with a long field is stored as a table, with an allocation for each name and value.
const HASH_PART_OVERHEAD_BYTES: usize = 40;
/// The limit on a job's entries on a master without `maxmemory`, whose host's memory may not be its container's.
const DEFAULT_NODE_QUOTA_BYTES: i64 = 128 << 20;
/// Large enough never to apply, and small enough not to overflow.
const UNLIMITED_BYTES: i64 = i64::MAX / 4;

/// Estimates the memory of an entry in Redis, with a quarter added to the value for allocator rounding.
pub fn estimate_entry_bytes(entry: EntryRef) -> i64 {
    let count_parts = || entry.value.iter().filter(|&&byte| byte == b':').count().min(entry.value.len() / 3);
    let part_count = if entry.is_hash { count_parts() } else { 0 };
    (entry.key.len() + entry.value.len() * 5 / 4 + KEY_OVERHEAD_BYTES + HASH_PART_OVERHEAD_BYTES * part_count) as i64
}

/// Returns the memory that a load could take now.
pub fn measure_available_bytes(config: &config::RedisConfig, backend: &mut dyn CacheBackend) -> Result<i64> {
    Ok(MemoryBudget::measure(config, backend, &SystemClock, RefreshPolicy::Never)?.get_available_bytes())
}

#[derive(Clone, Copy, PartialEq)]
pub enum RefreshPolicy {
    Periodic,
    /// For a dry run, where a new measurement would discard the simulated writes.
    Never,
}

/// The purpose of a key that is not an entry.
#[derive(Clone, Copy, PartialEq)]
pub enum KeyPurpose {
    Auxiliary,
    /// May also use half of the headroom.
    Metadata,
}

pub struct MemoryRequest {
    pub node_index: usize,
    /// The entry's size, which counts towards `max_memory`.
    pub entry_bytes: i64,
    /// How much the write adds to the node's memory.
    pub additional_bytes: i64,
}

/// Memory that is granted but may not be written yet.
pub struct Reservation {
    /// One element for each request.
    pub is_granted: Vec<bool>,
    bytes_by_address: Vec<(String, i64)>,
}

/// The limit that rejected a request.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum MemoryLimit {
    /// `redis.max_memory`.
    JobQuota,
    DefaultNodeQuota,
    ServerMemory,
    /// The server's memory, under a policy that could evict other keys.
    EvictableMemory,
}

struct NodeBudget {
    /// What is left below the headroom.
    available_bytes: i64,
    measurement_time: Instant,
    available_bytes_at_measurement: i64,
    headroom_bytes: i64,
    reserved_bytes: i64,
    /// What is left of `DEFAULT_NODE_QUOTA_BYTES`, or unlimited. Negative after the first rejection.
    quota_bytes: i64,
    /// What is left of the node's share of `eviction_budget`. `None` if the node does not evict.
    evictable_bytes: Option<i64>,
    /// Set by the first rejection, so that no colder key is admitted in place of a hotter one.
    is_full: bool,
    replica_lag_bytes: i64,
}

impl NodeBudget {
    /// Whether the measurement is old, or a quarter of its memory has been granted since.
    fn needs_refresh(&self, now: Instant, interval: Duration) -> bool {
        let is_depleted = 4 * self.available_bytes < 3 * self.available_bytes_at_measurement.max(0);
        now - self.measurement_time > interval || (is_depleted && !self.is_full)
    }

    fn get_usable_bytes(&self) -> i64 {
        self.available_bytes.max(0) + self.evictable_bytes.unwrap_or(0)
    }

    /// Takes the available memory first, and the rest from the eviction budget.
    fn consume_bytes(&mut self, size_bytes: i64) {
        let excess_bytes = (size_bytes - self.available_bytes.max(0)).max(0);
        self.evictable_bytes = self.evictable_bytes.map(|bytes| (bytes - excess_bytes).max(0));
        self.available_bytes -= size_bytes;
    }
}

struct BudgetState {
    nodes_by_address: BTreeMap<String, NodeBudget>,
    /// What is left of `max_memory`. `None` after the first rejection.
    remaining_quota_bytes: Option<i64>,
    reached_limits: BTreeSet<MemoryLimit>,
}

impl BudgetState {
    fn try_grant(&mut self, address: &str, request: &MemoryRequest) -> Result<(), MemoryLimit> {
        let node = self.nodes_by_address.get_mut(address).ok_or(MemoryLimit::ServerMemory)?;
        node.is_full |= request.additional_bytes > node.get_usable_bytes();
        self.remaining_quota_bytes = self.remaining_quota_bytes.filter(|&quota| request.entry_bytes <= quota);
        let quota_bytes = self.remaining_quota_bytes.as_mut().ok_or(MemoryLimit::JobQuota)?;
        if request.additional_bytes > 0 && request.additional_bytes > node.quota_bytes {
            node.quota_bytes = -UNLIMITED_BYTES;
            return Err(MemoryLimit::DefaultNodeQuota);
        }
        if node.is_full && request.additional_bytes > 0 {
            return Err(node.evictable_bytes.map_or(MemoryLimit::ServerMemory, |_| MemoryLimit::EvictableMemory));
        }
        *quota_bytes -= request.entry_bytes;
        node.quota_bytes -= request.additional_bytes;
        node.consume_bytes(request.additional_bytes);
        node.reserved_bytes += request.additional_bytes;
        Ok(())
    }
}

pub struct MemoryBudget<'a> {
    config: &'a config::RedisConfig,
    clock: &'a dyn Clock,
    refresh_policy: RefreshPolicy,
    master_count: i64,
    state: Mutex<BudgetState>,
}

impl<'a> MemoryBudget<'a> {
    pub(super) fn measure(
        config: &'a config::RedisConfig,
        backend: &mut dyn CacheBackend,
        clock: &'a dyn Clock,
        refresh_policy: RefreshPolicy,
    ) -> Result<MemoryBudget<'a>> {
        let quota_bytes = config.max_memory_bytes.and_then(|bytes| bytes.try_into().ok()).unwrap_or(i64::MAX);
        let state = BudgetState {
            nodes_by_address: BTreeMap::new(),
            remaining_quota_bytes: Some(quota_bytes),
            reached_limits: BTreeSet::new(),
        };
        let node_indexes = backend.list_masters()?;
        let master_count = node_indexes.len().max(1) as i64;
        let budget = MemoryBudget { config, clock, refresh_policy, master_count, state: Mutex::new(state) };
        for node_index in node_indexes {
            budget.measure_node(backend, node_index)?;
        }
        Ok(budget)
    }

    /// Returns the memory left on all masters, assuming that keys are distributed evenly.
    pub fn get_available_bytes(&self) -> i64 {
        let state = self.state.lock();
        let node_bytes = state.nodes_by_address.values().map(|node| node.get_usable_bytes().min(node.quota_bytes));
        let total_bytes = node_bytes.min().unwrap_or(0).saturating_mul(state.nodes_by_address.len() as i64);
        total_bytes.min(state.remaining_quota_bytes.unwrap_or(0)).max(0)
    }

    /// Whether a master has the default quota.
    pub fn has_default_quota(&self) -> bool {
        self.state.lock().nodes_by_address.values().any(|node| node.quota_bytes <= DEFAULT_NODE_QUOTA_BYTES)
    }

    /// Counts the job's entries that Redis already has towards the default quota.
    pub fn add_resident_bytes(&self, size_bytes: i64) {
        for node in self.state.lock().nodes_by_address.values_mut() {
            node.quota_bytes -= size_bytes / self.master_count;
        }
    }

    /// Names the settings that rejected entries.
    pub fn describe_reached_limits(&self) -> String {
        let describe_limit = |limit: &MemoryLimit| match limit {
            MemoryLimit::JobQuota => "the entries have reached `redis.max_memory`".into(),
            MemoryLimit::DefaultNodeQuota => format!(
                "Redis has no `maxmemory`, so a job's entries may take {} on each master; set `max_memory` under \
                 [redis] to allow more",
                ByteSize(DEFAULT_NODE_QUOTA_BYTES as u64)
            ),
            MemoryLimit::EvictableMemory if self.config.eviction_budget_bytes > 0 => {
                "Redis is full, and the load has used `redis.eviction_budget`".into()
            }
            MemoryLimit::EvictableMemory => "Redis is within `redis.headroom` of `maxmemory`; set `eviction_budget` \
                                             under [redis] to let a load evict other keys"
                .into(),
            MemoryLimit::ServerMemory => "Redis is within `redis.headroom` of `maxmemory` and has no eviction policy \
                                          for `redis.eviction_budget` to use, or has half of its host's memory"
                .into(),
        };
        self.state.lock().reached_limits.iter().map(describe_limit).collect::<Vec<String>>().join("; ")
    }

    pub fn get_max_replica_lag_bytes(&self) -> i64 {
        self.state.lock().nodes_by_address.values().map(|node| node.replica_lag_bytes).max().unwrap_or(0)
    }

    /// Measures the node if it is new or its measurement is outdated.
    pub fn refresh_node(&self, backend: &mut dyn CacheBackend, node_index: usize) -> Result<()> {
        let now = self.clock.get_monotonic_time();
        let measurement_duration = backend.get_round_trip_time() * self.master_count as u32;
        let interval =
            (measurement_duration * REFRESH_INTERVAL_FACTOR).clamp(MIN_REFRESH_INTERVAL, MAX_REFRESH_INTERVAL);
        let is_outdated =
            |node: &NodeBudget| self.refresh_policy == RefreshPolicy::Periodic && node.needs_refresh(now, interval);
        let address = backend.get_node_address(node_index);
        let needs_measurement = self.state.lock().nodes_by_address.get(address).is_none_or(is_outdated);
        if needs_measurement { self.measure_node(backend, node_index) } else { Ok(()) }
    }

    fn measure_node(&self, backend: &mut dyn CacheBackend, node_index: usize) -> Result<()> {
        let (available_before, reserved_before) = {
            let state = self.state.lock();
            let node = state.nodes_by_address.get(backend.get_node_address(node_index));
            node.map_or((0, 0), |node| (node.available_bytes, node.reserved_bytes))
        };
        let status = backend.get_node_status(node_index)?;
        let address = backend.get_node_address(node_index);
        let headroom_bytes = match status.max_memory_bytes {
            0 => 0,
            max_bytes => ((max_bytes as f64 * self.config.headroom) as i64).max(MIN_HEADROOM_BYTES),
        };
        let limit_bytes = match (status.max_memory_bytes, status.system_memory_bytes) {
            (0, 0) if self.config.max_memory_bytes.is_some() => UNLIMITED_BYTES,
            (0, 0) => bail!(
                "Redis at {address} does not report its memory: allow this user INFO, or set `max_memory` under [redis]"
            ),
            (0, system_bytes) => system_bytes / 2,
            (max_bytes, _) => max_bytes - headroom_bytes,
        };
        let now = self.clock.get_monotonic_time();
        let mut state = self.state.lock();
        let node =
            state.nodes_by_address.entry(address.into()).or_insert(self.build_node(&status, headroom_bytes, now));
        // The status may not include what was reserved before the request, or granted during it.
        let unreported_bytes = reserved_before + (available_before - node.available_bytes).max(0);
        node.available_bytes = limit_bytes - status.used_memory_bytes - unreported_bytes;
        node.available_bytes_at_measurement = node.available_bytes;
        node.measurement_time = now;
        node.replica_lag_bytes = status.replica_lag_bytes;
        tracing::debug!(address, available_bytes = node.available_bytes, "measured memory");
        Ok(())
    }

    fn build_node(&self, status: &NodeStatus, headroom_bytes: i64, now: Instant) -> NodeBudget {
        let has_limit = status.max_memory_bytes > 0 || self.config.max_memory_bytes.is_some();
        let can_evict = status.max_memory_bytes > 0 && status.has_eviction_policy;
        let eviction_budget_bytes = self.config.eviction_budget_bytes.min(UNLIMITED_BYTES as u64) as i64;
        NodeBudget {
            available_bytes: 0,
            measurement_time: now,
            available_bytes_at_measurement: 0,
            headroom_bytes,
            reserved_bytes: 0,
            quota_bytes: if has_limit { UNLIMITED_BYTES } else { DEFAULT_NODE_QUOTA_BYTES },
            evictable_bytes: can_evict.then_some(eviction_budget_bytes / self.master_count),
            is_full: false,
            replica_lag_bytes: 0,
        }
    }

    /// Grants the requests that fit, in order.
    pub fn reserve_entries(&self, backend: &mut dyn CacheBackend, requests: &[MemoryRequest]) -> Result<Reservation> {
        let node_indexes: BTreeSet<_> = requests.iter().map(|request| request.node_index).collect();
        for &node_index in &node_indexes {
            self.refresh_node(backend, node_index)?;
        }
        let mut bytes_by_node = vec![0; node_indexes.last().map_or(0, |last| last + 1)];
        let mut is_granted = Vec::with_capacity(requests.len());
        let mut state = self.state.lock();
        for request in requests {
            let result = state.try_grant(backend.get_node_address(request.node_index), request);
            match result {
                Ok(()) => bytes_by_node[request.node_index] += request.additional_bytes,
                Err(limit) => drop(state.reached_limits.insert(limit)),
            }
            is_granted.push(result.is_ok());
        }
        let to_address_total = |index: usize| (backend.get_node_address(index).into(), bytes_by_node[index]);
        Ok(Reservation { is_granted, bytes_by_address: node_indexes.into_iter().map(to_address_total).collect() })
    }

    /// Ends a reservation after its writes, and returns the memory of `unused_requests` to the quotas.
    pub fn release_reservation(
        &self,
        backend: &dyn CacheBackend,
        reservation: Reservation,
        unused_requests: &[MemoryRequest],
    ) {
        let state = &mut *self.state.lock();
        for request in unused_requests {
            state.remaining_quota_bytes = state.remaining_quota_bytes.map(|quota| quota + request.entry_bytes);
            if let Some(node) = state.nodes_by_address.get_mut(backend.get_node_address(request.node_index)) {
                node.quota_bytes += request.additional_bytes;
            }
        }
        for (address, bytes) in reservation.bytes_by_address {
            state.nodes_by_address.entry(address).and_modify(|node| node.reserved_bytes -= bytes);
        }
    }

    /// Grants `size_bytes` for a key that is not an entry. Returns whether it fits.
    pub fn reserve_key(
        &self,
        backend: &mut dyn CacheBackend,
        key: &str,
        size_bytes: usize,
        purpose: KeyPurpose,
    ) -> Result<bool> {
        let node_index = backend.get_node_index(key.as_bytes());
        self.refresh_node(backend, node_index)?;
        let mut state = self.state.lock();
        let Some(node) = state.nodes_by_address.get_mut(backend.get_node_address(node_index)) else { return Ok(false) };
        let usable_headroom_bytes = if purpose == KeyPurpose::Metadata { node.headroom_bytes / 2 } else { 0 };
        let fits = size_bytes as i64 <= node.get_usable_bytes().max(node.available_bytes + usable_headroom_bytes);
        if fits {
            node.consume_bytes(size_bytes as i64);
        }
        Ok(fits)
    }

    /// Records that the master at `address` replied with an OOM error.
    pub fn mark_node_full(&self, address: &str) {
        let state = &mut *self.state.lock();
        if let Some(node) = state.nodes_by_address.get_mut(address) {
            node.is_full = true;
            state.reached_limits.insert(MemoryLimit::ServerMemory);
        }
    }
}
