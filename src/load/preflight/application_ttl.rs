//! Limits a cache's TTLs to the application's own.
//!
//! An application that relies on expiry never invalidates, so a longer TTL would serve stale values.

use std::time::Duration;

use anyhow::Result;
use humantime::format_duration;

use super::findings::CacheFindings;
use crate::config::CacheConfig;
use crate::load::batch::{Batch, EntryKind};
use crate::load::context::LoadContext;
use crate::load::ownership::{EntryDigest, Provenance};
use crate::redis::backend::{CacheBackend, KeyTtl, StoredValue};

const MIN_SAMPLE_COUNT: usize = 20;
/// A `ttl` above this multiple of the application's is capped.
const MAX_TTL_RATIO: u32 = 4;
/// A TTL above this multiple of the 90th percentile is an outlier.
const OUTLIER_FACTOR: u32 = 2;

#[derive(Clone, Copy, Default)]
pub struct TtlPolicy {
    pub max_ttl: Option<Duration>,
}

impl TtlPolicy {
    pub fn from_findings(cache: &CacheConfig, findings: &CacheFindings) -> TtlPolicy {
        let application_ttl = findings.application_ttl_seconds.map(Duration::from_secs);
        let is_capped = |ttl: &Duration| {
            let is_excessive = get_longest_ttl(cache) > ttl.saturating_mul(MAX_TTL_RATIO);
            is_excessive && cache.has_redis_ttl && !cache.may_exceed_application_ttl
        };
        TtlPolicy { max_ttl: application_ttl.filter(is_capped) }
    }

    pub fn format_note(self, cache: &CacheConfig) -> Option<String> {
        Some(format!(
            "cache `{}`: capped `ttl` from {} to {}, the TTL of the application's own entries; set \
             `exceed_application_ttl = true` if it invalidates an entry on every change",
            cache.name,
            format_duration(get_longest_ttl(cache)),
            format_duration(self.max_ttl?)
        ))
    }
}

fn get_longest_ttl(cache: &CacheConfig) -> Duration {
    cache.entries.iter().map(|config| config.ttl).max().unwrap_or_default()
}

/// Returns the application's TTL in seconds, if enough of its entries are in `sample`. With several entries for each
/// id, returns the shortest.
pub fn measure_application_ttl(
    context: &LoadContext,
    sample: &Batch,
    backend: &mut dyn CacheBackend,
) -> Result<Option<u64>> {
    let cache = context.get_cache(sample);
    let ownership = context.ownership;
    let entries: Vec<_> = sample.entries.iter().filter(|entry| entry.kind == EntryKind::Row).collect();
    let entry_refs: Vec<_> = entries.iter().map(|entry| entry.as_entry_ref()).collect();
    let stored_values = backend.read_values(&entry_refs)?;
    let ttls = backend.get_ttls(&entry_refs.iter().map(|entry| entry.key).collect::<Vec<_>>())?;
    let now = context.clock.get_wall_time();
    // A concurrent load may have written since this one read the records.
    let pending_expiries = ownership.pending.read_expiries(backend, now)?;
    let mut ttls_by_config = vec![Vec::new(); cache.entries.len()];
    for ((entry, stored_value), ttl) in entries.into_iter().zip(&stored_values).zip(ttls) {
        let (StoredValue::Value(value), KeyTtl::Remaining(remaining)) = (stored_value, ttl) else { continue };
        let stored_entry = entry.as_entry_ref().with_value(value);
        let marker = cache.entries[entry.config_index].absent.as_ref();
        let is_excluded = marker.is_some_and(|marker| marker.value.as_bytes() == value)
            || ownership.is_pending(stored_entry)
            || pending_expiries.contains_key(&EntryDigest::from_entry(stored_entry))
            || ownership.get_provenance(stored_entry, ttl, now) == Provenance::Verified;
        if !is_excluded {
            ttls_by_config[entry.config_index].push(remaining);
        }
    }
    Ok(ttls_by_config.into_iter().filter_map(estimate_ttl_seconds).min())
}

fn estimate_ttl_seconds(mut remaining_ttls: Vec<Duration>) -> Option<u64> {
    if remaining_ttls.len() < MIN_SAMPLE_COUNT {
        return None;
    }
    remaining_ttls.sort_unstable();
    let max_ttl = remaining_ttls[remaining_ttls.len() * 9 / 10].saturating_mul(OUTLIER_FACTOR);
    let longest_ttl = remaining_ttls.into_iter().rfind(|&ttl| ttl <= max_ttl)?;
    Some((longest_ttl.as_secs_f64().ceil() as u64).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimate_needs_20_entries_and_ignores_outlier() {
        let build_ttls = |count: u64| (1..=count).map(Duration::from_secs).collect::<Vec<_>>();
        assert_eq!(estimate_ttl_seconds(build_ttls(19)), None);
        assert_eq!(estimate_ttl_seconds(build_ttls(20)), Some(20));
        assert_eq!(estimate_ttl_seconds([build_ttls(30), vec![Duration::from_secs(86_400)]].concat()), Some(30));
    }
}
