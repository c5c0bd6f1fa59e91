//! Explains why Redis has none of the application's entries under a cache's keys.

use anyhow::Result;
use foldhash::HashSet;

use crate::config::{CacheConfig, Job};
use crate::encode::{self, Value};
use crate::load::batch::{Batch, CacheEntry, EntryKind};
use crate::load::plan::RankedIds;
use crate::load::presence::render_key_from_id;
use crate::redis::backend::{CacheBackend, KeyTtl};
use crate::setup::key_discovery::{KeyQuery, KnownId, find_key_pattern};
use crate::setup::key_sample::KeySample;
use crate::setup::replay_reason::{self, ReplayReason};

pub fn recommend_replay(reason: ReplayReason) -> String {
    format!("{reason}: warm this cache with `replay` instead")
}

/// The first of `samples` is the job's database.
pub fn diagnose_missing_keys(
    job: &Job,
    ids: &RankedIds,
    batch: &Batch,
    samples: &mut [KeySample],
) -> Result<Option<String>> {
    let cache = &job.caches[batch.cache_index];
    let entries: Vec<_> = batch.entries.iter().filter(|entry| entry.kind == EntryKind::Row).collect();
    if let Some(message) = search_other_databases(&entries, samples)? {
        return Ok(Some(message));
    }
    let entries: Vec<_> = entries.into_iter().filter(|entry| entry.config_index == 0).collect();
    let values: Vec<_> = entries.iter().map(|entry| decode_entry(cache, entry).unwrap_or_default()).collect();
    let known_ids =
        entries.iter().zip(&values).map(|(entry, data)| KnownId { text: ids.get(batch.get_rank(entry)), data });
    let known_ids: Vec<_> = known_ids.collect();
    let first_key = entries.first().map(|entry| String::from_utf8_lossy(&entry.key)).unwrap_or_default();
    let key_prefix = known_ids.first().and_then(|id| first_key.rsplit_once(id.text)).map_or("", |(prefix, _)| prefix);
    let mut excluded_keys = collect_job_keys(job, cache, &known_ids);
    excluded_keys.extend(batch.entries.iter().map(|entry| entry.key.clone()));
    let query = KeyQuery { ids: &known_ids, names: &[key_prefix, &cache.name], excluded_keys: &excluded_keys };
    let Some(pattern) = find_key_pattern(samples, &query)? else {
        let describe_reason = |reason| format!("no key has one of these ids, and {}", recommend_replay(reason));
        return Ok(replay_reason::inspect_samples(samples).map(describe_reason));
    };
    let mut message =
        format!("{} of these ids have keys spelled `{}`", pattern.id_indexes.len(), pattern.format_key("{…}"));
    if pattern.sample_index > 0 {
        message += &format!(" in Redis database {}", samples[pattern.sample_index].get_database_number());
    }
    Ok(Some(message + ": check the prefix and the suffix in `key`"))
}

fn search_other_databases(entries: &[&CacheEntry], samples: &mut [KeySample]) -> Result<Option<String>> {
    let keys: Vec<_> = entries.iter().map(|entry| entry.key.as_slice()).collect();
    let mut max_key_count = 0;
    let mut message = None;
    for sample in samples.iter_mut().skip(1) {
        let key_count = sample.client.get_ttls(&keys)?.into_iter().filter(|ttl| *ttl != KeyTtl::Missing).count();
        if key_count > max_key_count {
            max_key_count = key_count;
            let database = sample.get_database_number();
            message = Some(format!(
                "{key_count} of these keys are in Redis database {database}: end `redis.url` with /{database}"
            ));
        }
    }
    Ok(message)
}

fn decode_entry(cache: &CacheConfig, entry: &CacheEntry) -> Option<Value> {
    let config = &cache.entries[entry.config_index];
    encode::decode_payload(config.encoding, &encode::extract_payload(config, &entry.value).ok()?)
}

/// Returns the keys that the job's caches would have for `ids`, which belong to `cache`.
fn collect_job_keys(job: &Job, cache: &CacheConfig, ids: &[KnownId]) -> HashSet<Vec<u8>> {
    let mut keys = HashSet::default();
    for other_cache in job.caches.iter().filter(|other| other.parameters.len() == cache.parameters.len()) {
        for config_index in 0..other_cache.entries.len() {
            keys.extend(ids.iter().filter_map(|id| render_key_from_id(job, other_cache, config_index, id.text)));
        }
    }
    keys
}
