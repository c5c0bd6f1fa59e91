//! The list `preheat:NAME:written`: a copy of the records for a job whose store does not outlive its container.

use std::time::Duration;

use anyhow::Result;
use bstr::BString;
use serde::{Deserialize, Serialize};

use super::WriteLog;
use super::record::{EntryDigest, EntryHandle, EntryRecord, RecordExpiry};
use super::scope::{JobScope, OwnerTag};
use crate::common::time::Timestamp;
use crate::config::Job;
use crate::redis;
use crate::redis::backend::CacheBackend;

const CHUNKS_PER_READ: usize = 16;
const COMPACTED_CHUNK_BYTES: usize = 16_000;
const KEY_RECORD_OVERHEAD_BYTES: usize = 20;

/// The key that an entry had, where that depends on its row. Stored as positional MessagePack: keep the field order.
#[derive(Serialize, Deserialize)]
struct KeyRecord {
    handle: EntryHandle,
    key: BString,
    expiry: RecordExpiry,
}

/// One list element. Stored as positional MessagePack: keep the field order.
#[derive(Default, Serialize, Deserialize)]
pub struct LogChunk {
    /// 16 bytes for each entry: its digest, then its expiry in little-endian order.
    digest_records: BString,
    key_records: Vec<KeyRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    owner: Option<OwnerTag>,
}

impl LogChunk {
    pub fn from_records(records: &[EntryRecord], owner: Option<OwnerTag>) -> LogChunk {
        let mut chunk = LogChunk { owner, ..LogChunk::default() };
        for &EntryRecord { ref key, digest, expiry, handle, .. } in records {
            chunk.add_digest(digest, expiry);
            chunk.key_records.extend(handle.map(|handle| KeyRecord { handle, key: key.clone(), expiry }));
        }
        chunk
    }

    pub fn add_digest(&mut self, digest: EntryDigest, expiry: RecordExpiry) {
        self.digest_records.extend(digest.0.into_iter().chain(expiry.0.to_le_bytes()));
    }

    pub fn get_size_bytes(&self) -> usize {
        let key_bytes: usize = self.key_records.iter().map(|record| record.key.len() + KEY_RECORD_OVERHEAD_BYTES).sum();
        self.digest_records.len() + key_bytes
    }

    pub fn iter_digests(&self) -> impl Iterator<Item = (EntryDigest, RecordExpiry)> {
        let (records, _) = self.digest_records.as_chunks::<16>();
        records.iter().map(|&[digest @ .., byte0, byte1, byte2, byte3]| {
            (EntryDigest(digest), RecordExpiry(u32::from_le_bytes([byte0, byte1, byte2, byte3])))
        })
    }

    fn get_latest_expiry(&self) -> RecordExpiry {
        let key_expiries = self.key_records.iter().map(|record| record.expiry);
        self.iter_digests().map(|(_, expiry)| expiry).chain(key_expiries).max().unwrap_or_default()
    }
}

pub struct RedisLog {
    pub key: String,
    /// The number of elements that have been read.
    chunk_count: usize,
    /// The last of them. While it has the same index, the list has not been trimmed.
    last_element: Vec<u8>,
}

impl RedisLog {
    pub fn new(job: &Job) -> RedisLog {
        RedisLog { key: redis::build_metadata_key(job, "written"), chunk_count: 0, last_element: Vec::new() }
    }

    /// Adds the job's records that have not been read yet to `write_log`.
    pub fn read_new_records(
        &mut self,
        backend: &mut dyn CacheBackend,
        scope: &JobScope,
        now: Timestamp,
        write_log: &mut WriteLog,
    ) -> Result<()> {
        if let Some(last_index) = self.chunk_count.checked_sub(1)
            && backend.read_list(&self.key, last_index, 1)?.first() != Some(&self.last_element)
        {
            self.chunk_count = 0;
        }
        loop {
            let page = backend.read_list(&self.key, self.chunk_count, CHUNKS_PER_READ)?;
            let Some(last_element) = page.last() else { return Ok(()) };
            self.last_element.clone_from(last_element);
            self.chunk_count += page.len();
            for chunk in parse_chunks(&page).filter(|chunk| scope.accepts_tag(chunk.owner)) {
                for (digest, expiry) in chunk.iter_digests().filter(|(_, expiry)| !expiry.is_expired(now)) {
                    write_log.add_digest(digest, expiry);
                }
                for record in chunk.key_records {
                    if !record.expiry.is_expired(now) && scope.matches_key(&record.key) {
                        write_log.add_key(record.handle, &record.key, record.expiry);
                    }
                }
            }
        }
    }

    pub fn append_chunk(&self, backend: &mut dyn CacheBackend, chunk: &LogChunk, now: Timestamp) -> Result<()> {
        if chunk.get_size_bytes() == 0 {
            return Ok(());
        }
        let min_ttl = Duration::from_secs(chunk.get_latest_expiry().get_remaining_seconds(now).max(1) as u64);
        backend.queue_list_append(&self.key, &rmp_serde::to_vec(chunk)?, min_ttl)
    }

    /// Replaces the elements that were read with their records that are neither expired nor superseded.
    pub fn compact_list(
        &self,
        backend: &mut dyn CacheBackend,
        scope: &JobScope,
        now: Timestamp,
        write_log: &WriteLog,
    ) -> Result<()> {
        let mut live_chunks = Vec::new();
        let mut last_element = None;
        for start_index in (0..self.chunk_count).step_by(CHUNKS_PER_READ) {
            let mut page =
                backend.read_list(&self.key, start_index, CHUNKS_PER_READ.min(self.chunk_count - start_index))?;
            for chunk in parse_chunks(&page) {
                let is_own = scope.accepts_tag(chunk.owner);
                let output = get_open_chunk(&mut live_chunks, chunk.owner);
                for (digest, expiry) in chunk.iter_digests() {
                    if !(expiry.is_expired(now) || is_own && write_log.is_digest_superseded(digest, expiry)) {
                        output.add_digest(digest, expiry);
                    }
                }
                let is_obsolete = |record: &KeyRecord| {
                    let is_superseded = write_log.is_handle_superseded(record.handle) && scope.matches_key(&record.key);
                    record.expiry.is_expired(now) || is_own && is_superseded
                };
                output.key_records.extend(chunk.key_records.into_iter().filter(|record| !is_obsolete(record)));
            }
            last_element = page.pop();
        }
        if last_element.as_ref() != Some(&self.last_element) {
            return Ok(());
        }
        // Trim first: that frees at least as much memory as the appends take, so they cause no eviction.
        backend.remove_list_prefix(&self.key, self.chunk_count, &self.last_element)?;
        live_chunks.iter().try_for_each(|chunk| self.append_chunk(backend, chunk, now))?;
        backend.flush_queued_writes()
    }
}

fn parse_chunks(elements: &[Vec<u8>]) -> impl Iterator<Item = LogChunk> {
    elements.iter().filter_map(|bytes| rmp_serde::from_slice(bytes).ok())
}

/// Returns the last chunk, after adding a new one if it is full or has another owner.
fn get_open_chunk(chunks: &mut Vec<LogChunk>, owner: Option<OwnerTag>) -> &mut LogChunk {
    if chunks.last().is_none_or(|chunk| chunk.owner != owner || chunk.get_size_bytes() > COMPACTED_CHUNK_BYTES) {
        chunks.push(LogChunk { owner, ..LogChunk::default() });
    }
    let last_index = chunks.len() - 1;
    &mut chunks[last_index]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunk_without_owner_has_released_encoding() {
        let mut chunk = LogChunk::default();
        chunk.add_digest(EntryDigest([7; 12]), RecordExpiry(9));
        chunk.key_records.push(KeyRecord { handle: EntryHandle(5), key: "k".into(), expiry: RecordExpiry(9) });
        let expected = [&[0x92, 0xc4, 16][..], &[7; 12], &[9, 0, 0, 0], &[0x91, 0x93, 5, 0xc4, 1, b'k', 9]].concat();
        assert_eq!(rmp_serde::to_vec(&chunk).unwrap(), expected);
        assert_eq!(parse_chunks(&[expected]).count(), 1);
    }
}
