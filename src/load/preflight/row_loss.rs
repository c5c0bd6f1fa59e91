//! Detects a source that lacks most rows, such as a staging database that is paired with the production Redis.

use anyhow::{Result, bail};

use crate::config::Encoding;
use crate::load::batch::{Batch, CacheEntry, EntryKind};
use crate::load::context::LoadContext;
use crate::redis::backend::{CacheBackend, EntryRef, StoredValue};

/// Fewer rows than this may have been deleted on purpose.
const MIN_AFFECTED_COUNT: usize = 10;

pub fn has_mostly_rows(sample: &Batch) -> bool {
    let has_row = |entry: &&CacheEntry| entry.kind == EntryKind::Row || sample.is_discarded(entry);
    2 * sample.entries.iter().filter(has_row).count() >= sample.entries.len()
}

/// Fails if loading `sample` would remove most of its entries, or mark their ids absent.
///
/// With `had_rows`, an earlier load found rows for most ids, so a marker counts even if its key is missing.
pub fn check_row_loss(
    context: &LoadContext,
    sample: &Batch,
    had_rows: bool,
    backend: &mut dyn CacheBackend,
) -> Result<()> {
    if has_mostly_rows(sample) {
        return Ok(());
    }
    let cache = context.get_cache(sample);
    let ownership = context.ownership;
    let mut entry_refs = Vec::new();
    for entry in &sample.entries {
        let recorded_key = ownership.write_log.find_key(context.get_entry_handle(sample, entry));
        let config = &cache.entries[entry.config_index];
        let is_hash = config.encoding == Encoding::Hash;
        entry_refs.push(EntryRef { key: recorded_key.unwrap_or(&entry.key), value: &[], is_hash });
    }
    let stored_values = backend.read_values(&entry_refs)?;
    // An API answers 404 to a mistyped URL too, where a database would fail.
    let is_api_empty = cache.http.is_some() && sample.entries.iter().all(|entry| entry.kind != EntryKind::Row);
    let source_setting = if cache.http.is_some() { "http.url" } else { "database.url" };
    let mut compared_count = 0;
    let mut affected_count = 0;
    for ((entry, entry_ref), stored_value) in sample.entries.iter().zip(entry_refs).zip(&stored_values) {
        let is_marker = entry.kind == EntryKind::AbsentMarker;
        let is_affected = match stored_value {
            StoredValue::Missing if had_rows || is_api_empty => is_marker,
            StoredValue::Value(value) if !(is_marker && *value == entry.value) => {
                is_marker || entry.kind != EntryKind::Row && ownership.is_owned(entry_ref.with_value(value))
            }
            _ => continue,
        };
        compared_count += 1;
        affected_count += usize::from(is_affected);
    }
    if affected_count >= MIN_AFFECTED_COUNT && 2 * affected_count > compared_count {
        bail!(
            "cache `{}`: the load would remove or mark absent {affected_count} of {compared_count} sampled entries, \
             because their ids have no usable row. Nothing was written. Check that `{source_setting}` is correct, and that it and `redis.url` \
             belong to the same environment; `--force` loads anyway",
            cache.name
        );
    }
    Ok(())
}
