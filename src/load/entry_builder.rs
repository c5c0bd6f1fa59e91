//! Builds the keys and values of one id from what its source returned.

use anyhow::Result;

use super::batch::{Batch, CacheEntry, EntryKind, key_reads_row};
use crate::common::error::build_error;
use crate::config::{CacheConfig, Encoding, EntryConfig, Job};
use crate::encode::{self, TemplateContext, Value};
use crate::hydrate::source::{FetchResult, SourceData, compute_digest};

/// The prefix of metadata keys, which no entry may overwrite.
const RESERVED_KEY_PREFIX: &[u8] = b"preheat:";

/// An id as its row spells it, which can differ from the logs under a case-insensitive collation.
struct RowSpelling {
    differs_from_id: bool,
    identity: u32,
}

fn get_row_spelling(cache: &CacheConfig, batch: &Batch, id_index: usize, row: Option<&Value>) -> RowSpelling {
    let mut differs_from_id = false;
    let mut digest = batch.cache_index as u64;
    for (parameter, requested) in cache.parameters.iter().zip(&batch.parameters[id_index]) {
        let actual = row.and_then(|row| row.get_member(&parameter.name)).unwrap_or(requested);
        differs_from_id |= actual != requested && actual.to_text() != requested.to_text();
        digest = compute_digest((digest, actual));
    }
    RowSpelling { differs_from_id, identity: digest as u32 }
}

/// Appends one element to `entries` for each entry that the id's rank has.
pub fn append_entries(
    job: &Job,
    batch: &Batch,
    id_index: usize,
    result: &FetchResult,
    entries: &mut Vec<CacheEntry>,
) -> Result<()> {
    let cache = &job.caches[batch.cache_index];
    let rows: &[Value] = match &result.data {
        SourceData::Rows(rows)
        | SourceData::Encoded { rows, .. }
        | SourceData::Declined { rows }
        | SourceData::TooLarge { rows, .. } => rows,
        SourceData::Absent | SourceData::Invalid => &[],
        SourceData::Failed(reason) => return Err(build_error!(InvalidData, "{reason}")),
    };
    let has_value =
        matches!(result.data, SourceData::Rows(_) | SourceData::Encoded { .. } | SourceData::TooLarge { .. });
    let spelling = get_row_spelling(cache, batch, id_index, rows.first());
    let rank = u64::from(batch.ranks[id_index]);
    for (config_index, config) in cache.entries.iter().enumerate().filter(|(_, config)| rank < config.max_id_count) {
        let marker = config.absent.as_ref().filter(|_| matches!(result.data, SourceData::Absent));
        let ttl_without_jitter = marker.map_or(config.ttl, |marker| marker.ttl.0);
        let ttl = batch.apply_jitter(cache, id_index, ttl_without_jitter);
        let scope = TemplateContext {
            parameters: &cache.parameters,
            parameter_values: &batch.parameters[id_index],
            rows,
            now_ms: batch.start_time.as_micros() / 1000,
            deadline_ms: batch.get_deadline(ttl).as_micros() / 1000,
            timezone: job.timezone,
        };
        let reads_row = key_reads_row(cache, config);
        let key = match &result.key {
            Some(key) => Some(key.clone()),
            None if reads_row && !has_value => None,
            None => scope.render_key(&config.key)?,
        };
        let key = key.filter(|key| !key.starts_with(RESERVED_KEY_PREFIX)).unwrap_or_default();
        let value = match marker {
            Some(marker) => Some(marker.value.clone().into_bytes()),
            None => encode_value(cache, config, &result.data, scope)?,
        };
        let kind = match &result.data {
            SourceData::Absent | SourceData::Declined { .. } if marker.is_none() => EntryKind::Absent,
            _ if key.is_empty() || value.is_none() => EntryKind::Invalid,
            SourceData::Absent => EntryKind::AbsentMarker,
            _ => EntryKind::Row,
        };
        entries.push(CacheEntry {
            id_index,
            config_index,
            kind,
            key,
            value: value.unwrap_or_default(),
            is_hash: config.encoding == Encoding::Hash && marker.is_none(),
            ttl,
            ttl_without_jitter,
            key_depends_on_row: reads_row || result.key.is_some() || spelling.differs_from_id,
            row_identity: spelling.identity,
        });
    }
    Ok(())
}

/// Returns `None` if there is no value to store. That includes null text, which an empty string would misrepresent,
/// and a hash without fields.
fn encode_value(
    cache: &CacheConfig,
    config: &EntryConfig,
    data: &SourceData,
    scope: TemplateContext,
) -> Result<Option<Vec<u8>>> {
    match data {
        SourceData::Encoded { .. } if config.encoding == Encoding::Hash => {
            Err(build_error!(InvalidData, "a command must reply with \"data\" for a hash"))
        }
        SourceData::Encoded { bytes, .. } => Ok(Some([&config.prefix[..], bytes, &config.suffix].concat())),
        SourceData::Rows(_) => {
            let value = scope.render_value(&config.value)?;
            // A command is the application's own code, and may name any class.
            if config.encoding == Encoding::Php && cache.command.is_none() {
                encode::check_php_objects(&value, &config.value, scope.rows)?;
            }
            let bytes = encode::encode_value(config, &value)?;
            let is_null_text = config.encoding == Encoding::Text && *value == Value::Null;
            let is_empty_hash = config.encoding == Encoding::Hash && bytes.is_empty();
            Ok((!is_null_text && !is_empty_hash).then_some(bytes))
        }
        _ => Ok(None),
    }
}
