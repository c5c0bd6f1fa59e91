//! The keys that loads left without a TTL. The hash `preheat:NAME:pins` has a copy of their records.
//!
//! A key is recorded before its TTL is removed, so a crash cannot orphan it.

use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::record::{EntryDigest, EntryRecord, RecordExpiry};
use super::scope::{JobScope, OwnerTag};
use super::{Ownership, WriteLog};
use crate::config::Job;
use crate::redis;
use crate::redis::backend::{CacheBackend, Finalization, HashField, KeyExpiration, KeyTtl, StoredValue};

const PIN_OVERHEAD_BYTES: usize = 100;
const RELEASE_BATCH_SIZE: usize = 100;

/// Stored as positional MessagePack: keep the field order.
#[derive(Serialize, Deserialize)]
struct Pin {
    digest: EntryDigest,
    is_hash: bool,
    ttl_millis: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    owner: Option<OwnerTag>,
}

pub struct PinRegistry {
    pub key: String,
    /// The number of the job's pins that Redis had a record of. `None` until they are read.
    redis_pin_count: Option<usize>,
    /// The hashes of the keys whose earlier pin records are obsolete, because this load pinned or released them.
    settled_keys: Mutex<Vec<u64>>,
}

#[derive(Default)]
pub struct ReleaseReport {
    pub released_count: u64,
    /// The number of pins in Redis that have the job's name, but match none of its keys.
    unmatched_count: u64,
}

impl ReleaseReport {
    pub fn format_note(&self, job: &Job) -> Option<String> {
        (self.unmatched_count > 0).then(|| {
            format!(
                "{} lists {} pinned keys that match no `key` of this job: if no other job has the name `{}`, run \
                 `preheat unload` with the job's earlier `key`",
                redis::build_metadata_key(job, "pins"),
                self.unmatched_count,
                job.name
            )
        })
    }
}

fn parse_pins(fields: Vec<HashField>, scope: &JobScope) -> Vec<EntryRecord> {
    let parse_field = |field: HashField| {
        let pin = rmp_serde::from_slice::<Pin>(&field.value).ok().filter(|pin| scope.accepts_tag(pin.owner))?;
        Some(EntryRecord {
            key: field.name.into(),
            is_hash: pin.is_hash,
            digest: pin.digest,
            size_bytes: 0,
            expiry: RecordExpiry::NEVER,
            handle: None,
            pin_ttl_millis: Some(pin.ttl_millis),
        })
    };
    fields.into_iter().filter_map(parse_field).collect()
}

impl PinRegistry {
    pub fn new(job: &Job) -> PinRegistry {
        let key = redis::build_metadata_key(job, "pins");
        PinRegistry { key, redis_pin_count: None, settled_keys: Mutex::default() }
    }

    /// Prepares for a load. The hash is read only once, because later pins arrive through the store.
    pub fn read_new_records(
        &mut self,
        backend: &mut dyn CacheBackend,
        scope: &JobScope,
        write_log: &mut WriteLog,
    ) -> Result<()> {
        self.settled_keys.get_mut().clear();
        if self.redis_pin_count.is_some() {
            return Ok(());
        }
        let mut pin_count = 0;
        backend.for_each_hash_page(&self.key, &mut |_, fields| {
            for record in parse_pins(fields, scope) {
                write_log.add_record(&record);
                pin_count += 1;
            }
            Ok(())
        })?;
        self.redis_pin_count = Some(pin_count);
        Ok(())
    }

    pub fn estimate_additional_bytes(&self, records: &[EntryRecord], write_log: &WriteLog) -> usize {
        let is_new = |record: &&EntryRecord| self.redis_pin_count == Some(0) || !write_log.is_pinned(record.digest);
        let new_pins = records.iter().filter(|record| record.is_pin()).filter(is_new);
        new_pins.map(|record| record.key.len() + PIN_OVERHEAD_BYTES).sum()
    }

    pub fn copy_to_redis(
        &self,
        backend: &mut dyn CacheBackend,
        records: &[EntryRecord],
        owner: Option<OwnerTag>,
    ) -> Result<()> {
        let mut fields = Vec::new();
        for record in records {
            let Some(ttl_millis) = record.pin_ttl_millis else { continue };
            let pin = Pin { digest: record.digest, is_hash: record.is_hash, ttl_millis, owner };
            fields.push(HashField { name: record.key.to_vec(), value: rmp_serde::to_vec(&pin)? });
        }
        backend.set_hash_fields(&self.key, &fields).map(drop)
    }

    pub fn mark_pinned(&self, records: &[EntryRecord]) {
        let pins = records.iter().filter(|record| record.is_pin());
        self.settled_keys.lock().extend(pins.map(|record| xxh3_64(&record.key)));
    }

    /// Returns a predicate for the keys that have been pinned or released so far.
    pub fn snapshot_settled_keys(&self) -> impl Fn(&[u8]) -> bool + use<> {
        let mut key_hashes = self.settled_keys.lock().clone();
        key_hashes.sort_unstable();
        move |key| key_hashes.binary_search(&xxh3_64(key)).is_ok()
    }
}

impl Ownership {
    /// Releases the pins that this load has not renewed, except those of the caches that `is_cache_exempt` selects.
    pub fn release_pins(
        &self,
        job: &Job,
        backend: &mut dyn CacheBackend,
        is_cache_exempt: impl Fn(usize) -> bool,
    ) -> Result<ReleaseReport> {
        let is_settled = self.pins.snapshot_settled_keys();
        let mut released_keys = foldhash::HashSet::default();
        let mut release_unused = |backend: &mut dyn CacheBackend, mut records: Vec<EntryRecord>| {
            records.retain(|record| {
                record.is_pin()
                    && !is_settled(&record.key)
                    && !self.scope.find_cache_index(&record.key).is_some_and(&is_cache_exempt)
                    && released_keys.insert(xxh3_64(&record.key))
            });
            records.chunks(RELEASE_BATCH_SIZE).try_for_each(|records| self.release_batch(job, backend, records))
        };
        if self.has_stored_pins {
            self.journal.for_each_segment(|records| release_unused(backend, records))?;
        }
        let mut unmatched_count = 0;
        backend.for_each_hash_page(&self.pins.key, &mut |backend, fields| {
            let mut records = parse_pins(fields, &self.scope);
            let is_unmatched =
                |record: &mut EntryRecord| !is_settled(&record.key) && !self.scope.matches_key(&record.key);
            unmatched_count += records.extract_if(.., is_unmatched).count() as u64;
            release_unused(backend, records)
        })?;
        let released_count = released_keys.len() as u64;
        self.pins.settled_keys.lock().extend(released_keys);
        Ok(ReleaseReport { released_count, unmatched_count })
    }

    /// Unlinks each key that still has a pinned value, since no read has verified it. A value that the application
    /// has changed, as with INCR, lacks a TTL because of the pin, so its key gets one.
    fn release_batch(&self, job: &Job, backend: &mut dyn CacheBackend, records: &[EntryRecord]) -> Result<()> {
        let entries: Vec<_> = records.iter().map(EntryRecord::as_entry_ref).collect();
        let keys: Vec<_> = entries.iter().map(|entry| entry.key).collect();
        let stored_values = backend.read_values(&entries)?;
        let ttls = backend.get_ttls(&keys)?;
        let mut unlinks = Vec::new();
        let mut expirations = Vec::new();
        for ((record, stored_value), ttl) in records.iter().zip(&stored_values).zip(ttls) {
            let (StoredValue::Value(value), KeyTtl::Persistent) = (stored_value, ttl) else { continue };
            let entry = record.as_entry_ref().with_value(value);
            if self.write_log.is_pinned(EntryDigest::from_entry(entry)) {
                unlinks.push(Finalization::unlink(entry));
            }
            // With `expire = false`, the application's own entries have no TTL either.
            if self.scope.find_cache_index(entry.key).is_none_or(|index| job.caches[index].has_redis_ttl) {
                let ttl = Duration::from_millis(record.pin_ttl_millis.unwrap_or_default());
                expirations.push(KeyExpiration { key: entry.key, ttl });
            }
        }
        backend.finalize_entries(&unlinks)?;
        backend.expire_persistent_keys(&expirations)?;
        backend.queue_hash_field_deletion(&self.pins.key, &keys)?;
        backend.flush_queued_writes()
    }
}
