//! The ids that no worker has taken yet, in load order.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::plan::PlanIndex;

pub struct LoadQueue {
    pending: Mutex<VecDeque<PlanIndex>>,
    is_closed: AtomicBool,
}

/// Ids of one cache.
pub struct QueuedBatch {
    pub cache_index: usize,
    pub ranks: Vec<u32>,
}

impl LoadQueue {
    pub fn new(order: Vec<PlanIndex>) -> LoadQueue {
        LoadQueue { pending: Mutex::new(order.into()), is_closed: AtomicBool::new(false) }
    }

    /// Takes consecutive ids of one cache, up to `get_max_size(cache_index)`.
    ///
    /// Returns `None` if the queue is empty or closed.
    pub fn take_next_batch(&self, get_max_size: impl FnOnce(usize) -> usize) -> Option<QueuedBatch> {
        if self.is_closed.load(Ordering::Relaxed) {
            return None;
        }
        let mut pending = self.pending.lock();
        let cache_index = pending.front()?.cache_index;
        let max_size = get_max_size(cache_index.into());
        let size = pending.iter().take(max_size).take_while(|index| index.cache_index == cache_index).count();
        let ranks = pending.drain(..size).map(|index| index.rank).collect();
        Some(QueuedBatch { cache_index: cache_index.into(), ranks })
    }

    /// Puts ids of a batch back at the front.
    pub fn return_ids(&self, cache_index: usize, ranks: &[u32]) {
        let mut pending = self.pending.lock();
        for &rank in ranks.iter().rev() {
            pending.push_front(PlanIndex { cache_index: cache_index as u16, rank });
        }
    }

    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }

    pub fn take_remaining(&self) -> VecDeque<PlanIndex> {
        std::mem::take(&mut self.pending.lock())
    }
}
