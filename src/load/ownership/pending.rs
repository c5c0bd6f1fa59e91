//! The hash `preheat:NAME:pending`, which lists the entries that are written and not yet verified.
//!
//! Without it, the short-lived entries of a concurrent or killed load would look like the application's.

use std::time::Duration;

use anyhow::Result;
use foldhash::HashMap;

use super::record::{EntryDigest, RecordExpiry};
use super::redis_log::LogChunk;
use crate::common::time::Timestamp;
use crate::config::Job;
use crate::load::memory_budget::{KeyPurpose, MemoryBudget};
use crate::redis;
use crate::redis::backend::{CacheBackend, ConditionalWrite, HashField};

/// Names the field of one round of writes.
#[derive(Clone, Copy)]
pub struct PendingId([u8; 8]);

pub struct PendingWrites {
    pub key: String,
    probation_ttl: Duration,
}

impl PendingWrites {
    pub fn new(job: &Job) -> PendingWrites {
        PendingWrites { key: redis::build_metadata_key(job, "pending"), probation_ttl: job.load.probation_ttl }
    }

    pub fn read_expiries(
        &self,
        backend: &mut dyn CacheBackend,
        now: Timestamp,
    ) -> Result<HashMap<EntryDigest, RecordExpiry>> {
        let mut expiries = HashMap::default();
        backend.for_each_hash_page(&self.key, &mut |_, fields| {
            for chunk in fields.iter().filter_map(|field| rmp_serde::from_slice::<LogChunk>(&field.value).ok()) {
                expiries.extend(chunk.iter_digests().filter(|(_, expiry)| !expiry.is_expired(now)));
            }
            Ok(())
        })?;
        Ok(expiries)
    }

    /// Must precede the writes. Returns `None` if there are none, or if Redis has no memory for the record.
    pub fn add_writes(
        &self,
        backend: &mut dyn CacheBackend,
        budget: &MemoryBudget,
        writes: &[ConditionalWrite],
        now: Timestamp,
    ) -> Result<Option<PendingId>> {
        let mut chunk = LogChunk::default();
        for write in writes {
            chunk.add_digest(EntryDigest::from_entry(write.entry), RecordExpiry::from_ttl(now, write.ttl));
        }
        if writes.is_empty() || !budget.reserve_key(backend, &self.key, chunk.get_size_bytes(), KeyPurpose::Metadata)? {
            return Ok(None);
        }
        let id = PendingId(rand::random());
        let field = HashField { name: id.0.into(), value: rmp_serde::to_vec(&chunk)? };
        // The margin covers the time between this command and the last write.
        backend.queue_expiring_hash_field(&self.key, &field, self.probation_ttl + Duration::from_secs(5))?;
        Ok(Some(id))
    }

    pub fn remove_writes(&self, backend: &mut dyn CacheBackend, ids: &[PendingId]) -> Result<()> {
        let names: Vec<_> = ids.iter().map(|id| &id.0[..]).collect();
        backend.queue_hash_field_deletion(&self.key, &names)
    }
}
