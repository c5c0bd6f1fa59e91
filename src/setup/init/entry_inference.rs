//! Infers a cache's key, encoding, TTL and value from the entries that the application has written.

use std::time::Duration;

use anyhow::Result;
use foldhash::HashSet;

use super::value_inference::{InferredValue, Observation, infer_value};
use crate::common::time::Timestamp;
use crate::config::Encoding;
use crate::encode::Value;
use crate::redis::backend::{CacheBackend, KeyTtl};
use crate::setup::key_discovery::{KeyPattern, KeyQuery, KnownId, find_key_pattern};
use crate::setup::key_sample::KeySample;
use crate::setup::replay_reason::{self, EntryFormat, PlainEntry, ReplayReason};

const MAX_ENTRY_COUNT: usize = 30;
/// The longest remaining TTL is rounded up to a whole unit if that adds at most this fraction.
const MAX_TTL_ROUNDING: f64 = 0.05;
const TTL_UNIT_SECONDS: [u64; 3] = [86_400, 3600, 60];

pub enum EntryInference {
    /// The ids have no recognizable keys. The other keys in Redis may show why.
    NotFound(Option<ReplayReason>),
    NeedsReplay(ReplayReason),
    Loadable(Box<InferredEntry>),
}

pub struct InferredEntry {
    pub pattern: KeyPattern,
    pub database_number: i64,
    pub format: EntryFormat,
    /// `None` if the application's entries do not expire.
    pub ttl: Option<Duration>,
    /// `None` if there are no rows to compare with.
    pub value: Option<InferredValue>,
}

pub struct CacheEvidence<'a> {
    pub ids: &'a [KnownId<'a>],
    pub names: &'a [&'a str],
    pub id_column: &'a str,
}

struct SampledEntry<'a> {
    plain: PlainEntry,
    row: &'a Value,
    remaining_ttl: Option<Duration>,
}

pub fn infer_entry(samples: &mut [KeySample], evidence: &CacheEvidence) -> Result<EntryInference> {
    let query = KeyQuery { ids: evidence.ids, names: evidence.names, excluded_keys: &HashSet::default() };
    let Some(pattern) = find_key_pattern(samples, &query)? else {
        return Ok(EntryInference::NotFound(replay_reason::inspect_samples(samples)));
    };
    let sample = &mut samples[pattern.sample_index];
    let ids: Vec<_> = pattern.id_indexes.iter().take(MAX_ENTRY_COUNT).map(|&index| &evidence.ids[index]).collect();
    let keys: Vec<_> = ids.iter().map(|id| pattern.format_key(id.text)).collect();
    let has_hashed_affix = replay_reason::contains_digest(&pattern.format_key(":"));
    if let Some(reason) =
        replay_reason::inspect_keys(sample, &keys)?.or(has_hashed_affix.then_some(ReplayReason::HashedKeys))
    {
        return Ok(EntryInference::NeedsReplay(reason));
    }
    let mut entries = read_entries(sample, &ids, &keys)?;
    // The entries in other formats are markers for absent rows, for example.
    let count_entries = |format: &EntryFormat| entries.iter().filter(|entry| entry.plain.format == *format).count();
    let formats = entries.iter().map(|entry| entry.plain.format);
    let Some(format) = formats.max_by_key(count_entries) else { return Ok(EntryInference::NotFound(None)) };
    entries.retain(|entry| entry.plain.format == format);
    let ttl = entries.iter().filter_map(|entry| entry.remaining_ttl).max().map(round_ttl);

    entries.retain(|entry| *entry.row != Value::Null);
    let value = infer_entry_value(format.encoding, &entries, evidence.id_column);
    if value.is_none() && !entries.is_empty() {
        return Ok(EntryInference::NeedsReplay(ReplayReason::ComputedValues));
    }
    let database_number = sample.get_database_number();
    Ok(EntryInference::Loadable(Box::new(InferredEntry { pattern, database_number, format, ttl, value })))
}

fn read_entries<'a>(sample: &mut KeySample, ids: &[&KnownId<'a>], keys: &[String]) -> Result<Vec<SampledEntry<'a>>> {
    let ttls = sample.client.get_ttls(&keys.iter().map(String::as_bytes).collect::<Vec<_>>())?;
    let mut entries = Vec::new();
    for ((id, key), ttl) in ids.iter().zip(keys).zip(ttls) {
        let Some(plain) = sample.read_entry(key)?.as_ref().and_then(PlainEntry::decode) else { continue };
        let remaining_ttl = if let KeyTtl::Remaining(remaining) = ttl { Some(remaining) } else { None };
        entries.push(SampledEntry { plain, row: id.data, remaining_ttl });
    }
    Ok(entries)
}

fn infer_entry_value(encoding: Encoding, entries: &[SampledEntry], id_column: &str) -> Option<InferredValue> {
    let now_ms = Timestamp::now().as_micros() / 1000;
    let observations = entries.iter().map(|entry| Observation {
        value: &entry.plain.value,
        row: entry.row,
        deadline_ms: now_ms.saturating_add(entry.remaining_ttl.unwrap_or_default().as_millis() as i64),
    });
    infer_value(encoding, &observations.collect::<Vec<_>>(), id_column)
}

/// Estimates the TTL that the application sets from the longest that remains.
fn round_ttl(remaining: Duration) -> Duration {
    let seconds = remaining.as_secs() + 1;
    let is_close = |rounded: &u64| (rounded - seconds) as f64 <= MAX_TTL_ROUNDING * seconds as f64;
    let rounded = TTL_UNIT_SECONDS.into_iter().map(|unit| seconds.next_multiple_of(unit)).find(is_close);
    Duration::from_secs(rounded.unwrap_or(seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ttl_is_rounded_up_only_slightly() {
        for (remaining, expected) in [(4, 5), (290, 300), (3500, 3600), (2000, 2040), (85_000, 86_400)] {
            assert_eq!(round_ttl(Duration::from_secs(remaining)).as_secs(), expected);
        }
    }
}
