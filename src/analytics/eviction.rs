//! A simulated cache with a capacity in keys, under the exact eviction policies and Redis's approximated ones.
//!
//! Keys are dense indexes. Times and TTLs are in seconds.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde::Serialize;

/// Redis's default `maxmemory-samples`.
const EVICTION_SAMPLE_COUNT: usize = 5;
/// Redis's `EVPOOL_SIZE`.
const EVICTION_POOL_SIZE: usize = 16;
/// Redis's default `lfu-log-factor`.
const LFU_LOG_FACTOR: f64 = 10.0;
/// Redis's default `lfu-decay-time`.
const LFU_DECAY_SECONDS: u32 = 60;
/// Redis's `LFU_INIT_VAL`.
const INITIAL_FREQUENCY: u32 = 5;
const MAX_LFU_FREQUENCY: u32 = 255;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum EvictionPolicy {
    Fifo,
    Lru,
    Lfu,
    Random,
    AllkeysLru,
    AllkeysLfu,
    AllkeysLrm,
    AllkeysRandom,
    VolatileLru,
    VolatileLfu,
    VolatileLrm,
    VolatileRandom,
    VolatileTtl,
    Noeviction,
}

impl EvictionPolicy {
    /// Whether it is a value of `maxmemory-policy`.
    pub fn is_redis_policy(self) -> bool {
        !self.is_exact() && self != EvictionPolicy::Random
    }

    fn is_exact(self) -> bool {
        matches!(self, EvictionPolicy::Fifo | EvictionPolicy::Lru | EvictionPolicy::Lfu)
    }

    fn is_volatile(self) -> bool {
        matches!(
            self,
            EvictionPolicy::VolatileLru
                | EvictionPolicy::VolatileLfu
                | EvictionPolicy::VolatileLrm
                | EvictionPolicy::VolatileRandom
                | EvictionPolicy::VolatileTtl
        )
    }
}

#[derive(Clone, Copy, Default)]
struct Entry {
    is_present: bool,
    /// The key's index in `evictable_keys`.
    evictable_index: Option<u32>,
    frequency: u32,
    /// The sequence number of the last access or, for FIFO, of the insertion.
    sequence_number: u32,
    /// The time of the last access or, for LRM (least recently modified), of the insertion.
    access_time: u32,
    expiry_time: Option<u32>,
}

impl Entry {
    /// Redis decrements the LFU counter for each decay interval without an access.
    fn get_decayed_frequency(&self, now: u32) -> u32 {
        self.frequency.saturating_sub(now / LFU_DECAY_SECONDS - self.access_time / LFU_DECAY_SECONDS)
    }

    fn get_priority(&self, key: u32) -> Priority {
        Priority { frequency: self.frequency, sequence_number: self.sequence_number, key }
    }
}

/// The exact policies evict the key with the lowest priority.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Priority {
    frequency: u32,
    sequence_number: u32,
    key: u32,
}

/// Redis's policies evict the candidate with the highest score.
struct Candidate {
    idle_score: u32,
    key: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Expiry {
    time: u32,
    key: u32,
}

/// Tracks the maximum number of expiries in one second.
#[derive(Default)]
struct ExpiryCounter {
    current_second: u32,
    current_count: u64,
    peak_count: u64,
}

impl ExpiryCounter {
    fn record_expiry(&mut self, time: u32) {
        self.current_count = if time == self.current_second { self.current_count + 1 } else { 1 };
        self.current_second = time;
        self.peak_count = self.peak_count.max(self.current_count);
    }
}

pub struct SimulatedCache {
    policy: EvictionPolicy,
    free_capacity: usize,
    /// Indexed by key.
    entries: Vec<Entry>,
    evictable_keys: Vec<u32>,
    /// For the exact policies. It is updated lazily: an outdated priority is replaced when it is popped.
    priority_queue: BinaryHeap<Reverse<Priority>>,
    /// For Redis's policies, in ascending order of score.
    candidate_pool: Vec<Candidate>,
    expiry_queue: BinaryHeap<Reverse<Expiry>>,
    expiry_counter: ExpiryCounter,
    sequence_number: u32,
    random: SmallRng,
}

impl SimulatedCache {
    /// Keys must be less than `key_count`.
    pub fn new(policy: EvictionPolicy, capacity: usize, key_count: usize) -> SimulatedCache {
        SimulatedCache {
            policy,
            free_capacity: capacity,
            entries: vec![Entry::default(); key_count],
            evictable_keys: Vec::new(),
            priority_queue: BinaryHeap::new(),
            candidate_pool: Vec::new(),
            expiry_queue: BinaryHeap::new(),
            expiry_counter: ExpiryCounter::default(),
            sequence_number: 0,
            random: SmallRng::seed_from_u64(1),
        }
    }

    /// Returns whether the request is a hit. On a miss, inserts the key with `ttl`, as the application would.
    pub fn request_key(&mut self, key: u32, now: u32, ttl: Option<u32>) -> bool {
        self.expire_keys(now);
        let mut entry = self.entries[key as usize];
        if !entry.is_present {
            self.insert_key(key, now, ttl);
            return false;
        }
        entry.frequency = match self.policy {
            EvictionPolicy::AllkeysLfu | EvictionPolicy::VolatileLfu => {
                self.increment_lfu_counter(entry.get_decayed_frequency(now))
            }
            EvictionPolicy::Lfu => entry.frequency + 1,
            _ => entry.frequency,
        };
        if !matches!(self.policy, EvictionPolicy::AllkeysLrm | EvictionPolicy::VolatileLrm) {
            entry.access_time = now;
        }
        if self.policy != EvictionPolicy::Fifo {
            self.sequence_number += 1;
            entry.sequence_number = self.sequence_number;
        }
        self.entries[key as usize] = entry;
        true
    }

    /// Redis's counter is logarithmic: the probability of an increment falls as it grows.
    fn increment_lfu_counter(&mut self, frequency: u32) -> u32 {
        let probability = 1.0 / (f64::from(frequency.saturating_sub(INITIAL_FREQUENCY)) * LFU_LOG_FACTOR + 1.0);
        if frequency < MAX_LFU_FREQUENCY && self.random.random_bool(probability) { frequency + 1 } else { frequency }
    }

    /// Does nothing if the cache is full and the policy evicts no key.
    pub fn insert_key(&mut self, key: u32, now: u32, ttl: Option<u32>) {
        if self.free_capacity == 0 {
            let Some(victim) = self.select_victim(now) else { return };
            self.remove_key(victim);
        }
        self.free_capacity -= 1;
        self.sequence_number += 1;
        let mut entry = Entry {
            is_present: true,
            evictable_index: None,
            frequency: INITIAL_FREQUENCY,
            sequence_number: self.sequence_number,
            access_time: now,
            expiry_time: ttl.map(|ttl| now.saturating_add(ttl)),
        };
        if ttl.is_some() || !self.policy.is_volatile() {
            entry.evictable_index = Some(self.evictable_keys.len() as u32);
            self.evictable_keys.push(key);
        }
        if let Some(time) = entry.expiry_time {
            self.expiry_queue.push(Reverse(Expiry { time, key }));
        }
        if self.policy.is_exact() {
            self.priority_queue.push(Reverse(entry.get_priority(key)));
        }
        self.entries[key as usize] = entry;
    }

    fn remove_key(&mut self, key: u32) {
        self.free_capacity += 1;
        let entry = std::mem::take(&mut self.entries[key as usize]);
        let Some(index) = entry.evictable_index else { return };
        self.evictable_keys.swap_remove(index as usize);
        if let Some(&moved_key) = self.evictable_keys.get(index as usize) {
            self.entries[moved_key as usize].evictable_index = Some(index);
        }
    }

    fn expire_keys(&mut self, now: u32) {
        while let Some(&Reverse(expiry)) = self.expiry_queue.peek()
            && expiry.time <= now
        {
            self.expiry_queue.pop();
            if self.entries[expiry.key as usize].expiry_time == Some(expiry.time) {
                self.remove_key(expiry.key);
                self.expiry_counter.record_expiry(expiry.time);
            }
        }
    }

    /// Expires the remaining keys, and returns the maximum number that expired in one second.
    pub fn measure_expiry_peak(mut self) -> u64 {
        self.expire_keys(u32::MAX);
        self.expiry_counter.peak_count
    }

    fn select_victim(&mut self, now: u32) -> Option<u32> {
        if self.evictable_keys.is_empty() {
            return None;
        }
        match self.policy {
            EvictionPolicy::Noeviction => None,
            EvictionPolicy::Random | EvictionPolicy::AllkeysRandom | EvictionPolicy::VolatileRandom => {
                Some(self.sample_key())
            }
            EvictionPolicy::Fifo | EvictionPolicy::Lru | EvictionPolicy::Lfu => self.pop_lowest_priority(),
            _ => Some(self.pop_best_candidate(now)),
        }
    }

    fn sample_key(&mut self) -> u32 {
        self.evictable_keys[self.random.random_range(0..self.evictable_keys.len())]
    }

    fn pop_lowest_priority(&mut self) -> Option<u32> {
        loop {
            let Reverse(queued_priority) = self.priority_queue.pop()?;
            let entry = &self.entries[queued_priority.key as usize];
            if !entry.is_present {
                continue;
            }
            let current_priority = entry.get_priority(queued_priority.key);
            if current_priority == queued_priority {
                return Some(queued_priority.key);
            }
            self.priority_queue.push(Reverse(current_priority));
        }
    }

    fn pop_best_candidate(&mut self, now: u32) -> u32 {
        loop {
            self.refill_candidate_pool(now);
            while let Some(Candidate { key, .. }) = self.candidate_pool.pop() {
                if self.entries[key as usize].evictable_index.is_some() {
                    return key;
                }
            }
        }
    }

    fn refill_candidate_pool(&mut self, now: u32) {
        for _ in 0..EVICTION_SAMPLE_COUNT {
            let key = self.sample_key();
            let entry = &self.entries[key as usize];
            let idle_score = match self.policy {
                EvictionPolicy::VolatileTtl => u32::MAX - entry.expiry_time.unwrap_or(0),
                EvictionPolicy::AllkeysLfu | EvictionPolicy::VolatileLfu => {
                    MAX_LFU_FREQUENCY - entry.get_decayed_frequency(now)
                }
                _ => now - entry.access_time,
            };
            let index = self.candidate_pool.partition_point(|candidate| candidate.idle_score < idle_score);
            self.candidate_pool.insert(index, Candidate { idle_score, key });
        }
        let excess_count = self.candidate_pool.len().saturating_sub(EVICTION_POOL_SIZE);
        self.candidate_pool.drain(..excess_count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Requests one key each second, and returns `H` for each hit and `.` for each miss.
    fn replay_keys(policy: EvictionPolicy, capacity: usize, keys: &str, ttl: Option<u32>) -> String {
        let mut cache = SimulatedCache::new(policy, capacity, 256);
        let requests = keys.bytes().zip(0..);
        requests.map(|(key, now)| if cache.request_key(key.into(), now, ttl) { 'H' } else { '.' }).collect()
    }

    #[test]
    fn fifo_shows_beladys_anomaly() {
        assert_eq!(replay_keys(EvictionPolicy::Fifo, 3, "123412512345", None), ".......HH..H");
        assert_eq!(replay_keys(EvictionPolicy::Fifo, 4, "123412512345", None), "....HH......");
    }

    #[test]
    fn lru_evicts_by_recency_and_lfu_by_frequency() {
        assert_eq!(replay_keys(EvictionPolicy::Lru, 3, "123412512345", None), ".......HH...");
        assert_eq!(replay_keys(EvictionPolicy::Lru, 2, "aabcba", None), ".H..H.");
        assert_eq!(replay_keys(EvictionPolicy::Lfu, 2, "aabcba", None), ".H...H");
    }

    #[test]
    fn full_cache_without_evictable_keys_rejects_inserts() {
        assert_eq!(replay_keys(EvictionPolicy::Noeviction, 2, "abccab", None), "....HH");
        assert_eq!(replay_keys(EvictionPolicy::VolatileLru, 2, "abccab", None), "....HH");
    }

    #[test]
    fn lrm_evicts_oldest_write_regardless_of_reads() {
        assert_eq!(replay_keys(EvictionPolicy::AllkeysLru, 2, "abaca", Some(60)), "..H.H");
        assert_eq!(replay_keys(EvictionPolicy::AllkeysLrm, 2, "abaca", Some(60)), "..H..");
        assert_eq!(replay_keys(EvictionPolicy::VolatileLrm, 2, "abaca", Some(60)), "..H..");
        assert_eq!(replay_keys(EvictionPolicy::VolatileLrm, 2, "abccab", None), "....HH");
    }

    #[test]
    fn hit_does_not_extend_ttl() {
        assert_eq!(replay_keys(EvictionPolicy::Lru, 2, "aaaaa", Some(2)), ".H.H.");
    }
}
