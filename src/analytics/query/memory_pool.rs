//! A memory pool that makes operators spill early enough to leave room for those that cannot spill.
//!
//! DataFusion's `FairSpillPool` lets sorts fill the pool, and the merges and joins above them then fail.

use std::fmt;

use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::{GreedyMemoryPool, MemoryLimit, MemoryPool, MemoryReservation};

/// A partition of a join sorts two inputs, and merging them takes as much memory again.
const OPERATORS_PER_PARTITION: usize = 4;

#[derive(Debug)]
pub struct EarlySpillPool {
    pool: GreedyMemoryPool,
    max_spillable_bytes: usize,
}

impl EarlySpillPool {
    pub fn new(memory_limit: usize, partition_count: usize) -> EarlySpillPool {
        let max_spillable_bytes = memory_limit / (OPERATORS_PER_PARTITION * partition_count);
        EarlySpillPool { pool: GreedyMemoryPool::new(memory_limit), max_spillable_bytes }
    }
}

impl fmt::Display for EarlySpillPool {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.pool.fmt(formatter)
    }
}

impl MemoryPool for EarlySpillPool {
    fn name(&self) -> &str {
        "early_spill"
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        let has_data_to_spill = reservation.consumer().can_spill() && reservation.size() > 0;
        if has_data_to_spill && reservation.size() + additional > self.max_spillable_bytes {
            return resources_err!("{} exceeds {} bytes", reservation.consumer().name(), self.max_spillable_bytes);
        }
        self.pool.try_grow(reservation, additional)
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.pool.grow(reservation, additional);
    }

    fn shrink(&self, reservation: &MemoryReservation, released: usize) {
        self.pool.shrink(reservation, released);
    }

    fn reserved(&self) -> usize {
        self.pool.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.pool.memory_limit()
    }
}
