//! Detects ids that yield the same key within one load.

use std::num::NonZeroU16;

use anyhow::{Result, bail};
use foldhash::HashMap;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::batch::{Batch, EntryKind};
use super::context::LoadContext;

/// Just below the capacity of a table of 2^16 buckets. A single table could be more than half empty.
const KEYS_PER_SHARD: usize = 55_000;

/// `NonZeroU16` keeps `Option<RowFingerprint>` at 4 bytes for each planned key.
#[derive(Clone, Copy)]
struct RowFingerprint {
    identity: NonZeroU16,
    content_digest: u16,
}

/// Maps the hash of each key to its row, or to `None` if the entry has no row. The hash is an array, to avoid padding.
type Shard = HashMap<[u8; 8], Option<RowFingerprint>>;

pub struct KeyDeduplicator(Mutex<Vec<Shard>>);

impl KeyDeduplicator {
    pub fn with_capacity(key_count: usize) -> KeyDeduplicator {
        let shard_count = key_count.div_ceil(KEYS_PER_SHARD).max(1);
        let create_shard = |_| Shard::with_capacity_and_hasher(key_count / shard_count, Default::default());
        KeyDeduplicator(Mutex::new((0..shard_count).map(create_shard).collect()))
    }

    /// Returns whether each entry is the first with its key. Fails if two different rows yield one key.
    pub fn register_keys(&self, context: &LoadContext, batch: &Batch) -> Result<Vec<bool>> {
        // Hash first, so that the CPU cache misses of the inserts overlap.
        let key_hashes: Vec<_> = batch.entries.iter().map(|entry| xxh3_64(&entry.key)).collect();
        let mut is_first = Vec::with_capacity(key_hashes.len());
        let mut shards = self.0.lock();
        for (entry, key_hash) in batch.entries.iter().zip(key_hashes) {
            if entry.kind == EntryKind::Absent || entry.key.is_empty() {
                is_first.push(true);
                continue;
            }
            let row = (entry.kind == EntryKind::Row).then_some(RowFingerprint {
                identity: NonZeroU16::MIN | entry.row_identity as u16,
                content_digest: batch.digests[entry.id_index] as u16,
            });
            let shard_index = key_hash as usize % shards.len();
            let previous = shards[shard_index].insert(key_hash.to_le_bytes(), row);
            if let (Some(Some(previous_row)), Some(row)) = (previous, row)
                && previous_row.identity != row.identity
                && previous_row.content_digest != row.content_digest
            {
                bail!(
                    "two different rows make the key `{}`: put every parameter in the `key` of cache `{}`",
                    context.format_key(batch, entry),
                    context.get_cache(batch).name
                );
            }
            is_first.push(previous.is_none());
        }
        Ok(is_first)
    }
}
