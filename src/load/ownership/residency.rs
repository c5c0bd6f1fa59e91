//! Estimates the memory of the recorded entries that Redis still has, from a sample.

use std::collections::BTreeMap;

use anyhow::Result;

use super::record::{EntryDigest, EntryRecord};
use crate::redis::backend::{CacheBackend, EntryRef, StoredValue};

const SAMPLE_SIZE: usize = 512;
/// Below this total, the estimate is not worth its reads.
const MIN_RECORDED_BYTES: u64 = 1 << 20;
const READ_BATCH_SIZE: usize = 32;

/// A priority sample: a record's chance to be in it is proportional to its size, and the same for its duplicates.
#[derive(Default)]
pub struct ResidencySample {
    records_by_priority: BTreeMap<u128, EntryRecord>,
    recorded_bytes: u64,
}

/// Returns the size divided by a uniform number in (0, 1], with 32 fractional bits.
fn compute_priority(record: &EntryRecord) -> u128 {
    (u128::from(record.size_bytes) << 96) / (u128::from(record.digest.get_prefix()) + 1)
}

impl ResidencySample {
    pub fn add_record(&mut self, record: EntryRecord) {
        self.recorded_bytes += u64::from(record.size_bytes);
        let priority = compute_priority(&record);
        let is_full = self.records_by_priority.len() > SAMPLE_SIZE;
        if is_full && self.records_by_priority.first_key_value().is_some_and(|(&lowest, _)| priority < lowest) {
            return;
        }
        if self.records_by_priority.insert(priority, record).is_none() && is_full {
            self.records_by_priority.pop_first();
        }
    }

    pub fn estimate_resident_bytes(&self, backend: &mut dyn CacheBackend) -> Result<i64> {
        if self.recorded_bytes < MIN_RECORDED_BYTES {
            return Ok(0);
        }
        // Each sampled record stands for at least as many bytes as the highest priority that is not sampled.
        let threshold_bytes =
            self.records_by_priority.keys().rev().nth(SAMPLE_SIZE).map_or(0, |priority| priority >> 32);
        let records: Vec<_> = self.records_by_priority.values().rev().take(SAMPLE_SIZE).collect();
        let mut resident_bytes = 0;
        for records in records.chunks(READ_BATCH_SIZE) {
            let entries: Vec<EntryRef> = records.iter().map(|record| record.as_entry_ref()).collect();
            for (record, stored_value) in records.iter().zip(backend.read_values(&entries)?) {
                if let StoredValue::Value(value) = stored_value
                    && EntryDigest::from_entry(record.as_entry_ref().with_value(&value)) == record.digest
                {
                    resident_bytes += threshold_bytes.max(record.size_bytes.into());
                }
            }
        }
        Ok(resident_bytes as i64)
    }
}
