//! Finds the ids with at least `watch.surge` requests in a window, in bounded memory.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::config::WatchConfig;
use crate::rank::requests::hash_id;

/// At this size every count is decremented, which removes the ids seen once (the Misra-Gries algorithm).
const MAX_COUNTERS: usize = 200_000;
const MAX_PENDING_SPIKES: usize = 10_000;

#[derive(Clone)]
pub struct TrafficSpike {
    pub cache_index: usize,
    pub id: String,
    pub hit_count: u32,
    id_hash: u64,
}

#[derive(Default)]
struct Counter {
    hit_count: u32,
    /// Whether the id has been queued in this window.
    is_reported: bool,
}

pub struct SpikeDetector {
    threshold: u32,
    window: Duration,
    window_start_time: Instant,
    counters: HashMap<u64, Counter>,
    pending: HashMap<u64, TrafficSpike>,
}

impl SpikeDetector {
    pub fn new(config: &WatchConfig) -> SpikeDetector {
        SpikeDetector {
            threshold: config.spike_threshold.get(),
            window: config.window,
            window_start_time: Instant::now(),
            counters: HashMap::default(),
            pending: HashMap::default(),
        }
    }

    /// Starts a new window if the current one has ended. Half of each count is kept, to detect a spike that spans both.
    pub fn advance_window(&mut self) {
        if self.window_start_time.elapsed() <= self.window {
            return;
        }
        self.counters.retain(|_, counter| {
            *counter = Counter { hit_count: counter.hit_count.min(self.threshold) / 2, is_reported: false };
            counter.hit_count > 0
        });
        self.window_start_time = Instant::now();
    }

    pub fn record_hit(&mut self, cache_index: usize, id: &[u8]) {
        while self.counters.len() >= MAX_COUNTERS {
            self.counters.retain(|_, counter| {
                counter.hit_count -= 1;
                counter.hit_count > 0
            });
        }
        let id_hash = hash_id(cache_index, id);
        let counter = self.counters.entry(id_hash).or_default();
        counter.hit_count = counter.hit_count.saturating_add(1);
        if counter.hit_count >= self.threshold && !counter.is_reported && self.pending.len() < MAX_PENDING_SPIKES {
            counter.is_reported = true;
            let id = String::from_utf8_lossy(id).into();
            self.pending.insert(id_hash, TrafficSpike { cache_index, id, hit_count: counter.hit_count, id_hash });
        }
    }

    /// Returns the spikes that have not been handled, with their current counts.
    pub fn list_pending(&self) -> Vec<TrafficSpike> {
        let update_count = |spike: &TrafficSpike| TrafficSpike {
            hit_count: self.counters.get(&spike.id_hash).map_or(spike.hit_count, |counter| counter.hit_count),
            ..spike.clone()
        };
        self.pending.values().map(update_count).collect()
    }

    pub fn remove_pending<'a>(&mut self, spikes: impl Iterator<Item = &'a TrafficSpike>) {
        for spike in spikes {
            self.pending.remove(&spike.id_hash);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn detects_frequent_id_among_unique_ids_in_bounded_memory() {
        let mut detector = SpikeDetector::new(&WatchConfig::default());
        for index in 0..450_000 {
            let id = if index % 2000 == 0 { "hot".into() } else { index.to_string() };
            detector.record_hit(0, id.as_bytes());
        }
        assert_eq!(detector.list_pending().iter().map(|spike| &*spike.id).collect::<Vec<_>>(), ["hot"]);
        assert!(detector.counters.len() <= MAX_COUNTERS);
    }
}
