//! Sizes batches by the bytes and the duration of earlier reads.
//!
//! An entry can be stale from its write until its second read, so slow reads need small batches.

use std::time::Duration;

const TARGET_BATCH_BYTES: usize = 4 << 20;
const TARGET_READ_DURATION: Duration = Duration::from_secs(1);
/// A smaller batch cannot reduce a query's fixed cost, so the target is at least this multiple of the fastest read.
const FIXED_COST_FACTOR: u32 = 2;
const MAX_GROWTH_FACTOR: usize = 16;

pub struct ReadMeasurement {
    pub id_count: usize,
    pub size_bytes: usize,
    pub duration: Duration,
}

pub struct BatchSizer {
    id_count: usize,
    min_read_duration: Duration,
}

impl Default for BatchSizer {
    /// The first batch has one id, which measures the fixed cost.
    fn default() -> BatchSizer {
        BatchSizer { id_count: 1, min_read_duration: Duration::MAX }
    }
}

impl BatchSizer {
    pub fn get_batch_size(&self) -> usize {
        self.id_count
    }

    pub fn record_read(&mut self, ReadMeasurement { id_count, size_bytes, duration }: ReadMeasurement) {
        if id_count == 0 {
            return;
        }
        self.min_read_duration = self.min_read_duration.min(duration);
        let target_duration = TARGET_READ_DURATION.max(self.min_read_duration * FIXED_COST_FACTOR);
        let limit_by_time = (id_count as f64 * target_duration.div_duration_f64(duration)) as usize;
        let limit_by_bytes = TARGET_BATCH_BYTES * id_count / size_bytes.max(1);
        let limit_by_growth = self.id_count.max(id_count * MAX_GROWTH_FACTOR);
        self.id_count = limit_by_time.min(limit_by_bytes).min(limit_by_growth).max(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the batch size after 20 reads of at most 900 ids.
    fn find_steady_size(fixed_millis: u64, millis_per_id: u64, bytes_per_id: usize) -> usize {
        let mut sizer = BatchSizer::default();
        for _ in 0..20 {
            let id_count = sizer.get_batch_size().min(900);
            let duration = Duration::from_millis(fixed_millis + millis_per_id * id_count as u64);
            sizer.record_read(ReadMeasurement { id_count, size_bytes: bytes_per_id * id_count, duration });
        }
        sizer.get_batch_size().min(900)
    }

    #[test]
    fn size_follows_cost_of_each_id_and_ignores_fixed_cost() {
        assert_eq!(find_steady_size(0, 0, 100), 900);
        assert_eq!(find_steady_size(0, 70, 100), 14);
        assert_eq!(find_steady_size(5000, 0, 100), 900);
        assert_eq!(find_steady_size(0, 0, 1 << 20), 4);
    }
}
