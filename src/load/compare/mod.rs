//! Compares the entries that a load would write with the application's. Results name fields, and contain no value.

mod time_mask;
pub mod time_probe;
mod values;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::Serialize;

use self::time_probe::TimeVariants;
pub use self::values::{find_differences, is_volatile_difference};
use super::batch::{Batch, CacheEntry, EntryKind};
use crate::config::CacheConfig;
use crate::redis::backend::{CacheBackend, EntryRef, KeyTtl, StoredValue};

/// The number of ids that are compared for each cache.
pub const SAMPLE_SIZE: u32 = 200;
/// With fewer application entries than this, no load is refused.
const MIN_SAMPLE_COUNT: u64 = 20;
const MAX_SUMMARY_DIFFERENCES: usize = 8;

#[derive(Debug, Default, Serialize)]
pub struct Comparison {
    pub sampled: u64,
    pub present: u64,
    /// The number of present entries that no load wrote.
    pub application: u64,
    pub identical: u64,
    /// The number of application entries with another Redis type, encoding or set of fields.
    pub other_shape: u64,
    /// The number of entries that have each difference.
    pub differences: BTreeMap<String, u64>,
    /// The longest remaining TTL of an application entry.
    pub longest_ttl_seconds: Option<i64>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Difference {
    pub description: String,
    /// Whether the type, encoding or set of fields differs, and not only a value.
    pub affects_shape: bool,
}

pub type Differences = BTreeSet<Difference>;

impl Difference {
    pub fn in_value(description: impl Into<String>) -> Difference {
        Difference { description: description.into(), affects_shape: false }
    }

    fn in_shape(description: impl Into<String>) -> Difference {
        Difference { description: description.into(), affects_shape: true }
    }
}

/// Whether most of a sufficient sample of entries has another shape than the job's.
pub fn is_shape_incompatible(entry_count: u64, other_shape_count: u64) -> bool {
    entry_count >= MIN_SAMPLE_COUNT && 2 * other_shape_count > entry_count
}

impl Comparison {
    /// A time within a longer value counts as a difference in value, which does not affect the shape.
    pub fn compare_batch(
        cache: &CacheConfig,
        batch: &Batch,
        backend: &mut dyn CacheBackend,
        is_owned: impl Fn(EntryRef) -> bool,
    ) -> Result<Comparison> {
        Comparison::compare_ignoring_times(cache, batch, &TimeVariants::default(), backend, is_owned)
    }

    pub fn compare_ignoring_times(
        cache: &CacheConfig,
        batch: &Batch,
        time_variants: &TimeVariants,
        backend: &mut dyn CacheBackend,
        is_owned: impl Fn(EntryRef) -> bool,
    ) -> Result<Comparison> {
        let entries: Vec<_> = batch.entries.iter().filter(|entry| entry.kind == EntryKind::Row).collect();
        let entry_refs: Vec<_> = entries.iter().map(|entry| entry.as_entry_ref()).collect();
        let stored_values = backend.read_values(&entry_refs)?;
        let ttls = backend.get_ttls(&entry_refs.iter().map(|entry| entry.key).collect::<Vec<_>>())?;
        let mismatches = entry_refs.iter().zip(&stored_values).filter(|(_, stored)| **stored == StoredValue::OtherType);
        let retyped_entries: Vec<_> = mismatches.map(|(entry, _)| entry.with_other_type()).collect();
        let mut retyped_values = backend.read_values(&retyped_entries)?.into_iter();
        let mut comparison = Comparison { sampled: entries.len() as u64, ..Comparison::default() };
        for ((entry, stored_value), ttl) in entries.into_iter().zip(stored_values).zip(ttls) {
            if stored_value == StoredValue::Missing {
                continue;
            }
            comparison.present += 1;
            let config = &cache.entries[entry.config_index];
            let has_same_type = stored_value != StoredValue::OtherType;
            let actual = if has_same_type { Some(stored_value) } else { retyped_values.next() };
            // An absent marker says nothing about the shape of the application's rows.
            let is_marker =
                |value: &[u8]| config.absent.as_ref().is_some_and(|marker| marker.value.as_bytes() == value);
            let differences = match &actual {
                Some(StoredValue::Value(value))
                    if is_owned(entry.as_entry_ref().with_value(value)) || is_marker(value) =>
                {
                    continue;
                }
                Some(StoredValue::Value(value)) if has_same_type => {
                    find_differences(config, &entry.value, value, time_variants.get_values(&entry.key))
                }
                _ => [describe_type_mismatch(entry)].into(),
            };
            comparison.add_application_entry(differences, ttl);
        }
        Ok(comparison)
    }

    fn add_application_entry(&mut self, differences: Differences, ttl: KeyTtl) {
        self.application += 1;
        self.identical += u64::from(differences.is_empty());
        self.other_shape += u64::from(differences.iter().any(|difference| difference.affects_shape));
        if let KeyTtl::Remaining(remaining) = ttl {
            self.longest_ttl_seconds = self.longest_ttl_seconds.max(Some(remaining.as_secs() as i64));
        }
        for difference in differences {
            *self.differences.entry(difference.description).or_default() += 1;
        }
    }

    /// Formats the most frequent differences.
    pub fn format_summary(&self) -> String {
        let mut differences: Vec<_> = self.differences.iter().collect();
        differences.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        differences.truncate(MAX_SUMMARY_DIFFERENCES);
        let parts: Vec<_> = differences.iter().map(|(description, count)| format!("{description} ({count})")).collect();
        parts.join("; ")
    }
}

fn describe_type_mismatch(entry: &CacheEntry) -> Difference {
    let type_name = if entry.is_hash { "hash" } else { "string" };
    Difference::in_shape(format!("the application's entry is not a Redis {type_name}"))
}
