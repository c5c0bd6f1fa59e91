//! The records of earlier loads in memory, at 16 bytes for each entry.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use foldhash::HashMap;

use super::Ownership;
use super::record::{EntryDigest, EntryHandle, EntryRecord, RecordExpiry};
use crate::common::time::Timestamp;
use crate::config::Job;
use crate::redis::backend::{CacheBackend, EntryRef};

struct DigestRecord {
    digest_prefix: u64,
    expiry: RecordExpiry,
    /// Set when the entry has been replaced or recorded again, so that compaction drops this record.
    is_superseded: AtomicBool,
}

struct KeyRecord {
    key: Box<[u8]>,
    expiry: RecordExpiry,
    is_superseded: AtomicBool,
}

#[derive(Default)]
pub struct WriteLog {
    digest_records: Vec<DigestRecord>,
    /// The length of the prefix of `digest_records` that is sorted, and that lookups search.
    sorted_count: usize,
    key_records: HashMap<EntryHandle, KeyRecord>,
}

impl WriteLog {
    /// Returns an instance without records.
    pub fn new(_job: &Job) -> WriteLog {
        WriteLog::default()
    }

    pub fn read(job: &Job, backend: &mut dyn CacheBackend) -> Result<WriteLog> {
        Ok(Ownership::read(job, backend, Timestamp::now())?.write_log)
    }

    pub fn is_empty(&self) -> bool {
        self.digest_records.is_empty()
    }

    /// Whether a record other than a pin's has not been superseded.
    pub fn has_live_records(&self) -> bool {
        let is_live = |record: &DigestRecord| !record.is_superseded.load(Ordering::Relaxed);
        self.digest_records.iter().filter(|record| record.expiry != RecordExpiry::NEVER).any(is_live)
    }

    pub(super) fn count_live_records(&self, now: Timestamp) -> usize {
        let is_live =
            |record: &&DigestRecord| !record.is_superseded.load(Ordering::Relaxed) && !record.expiry.is_expired(now);
        self.digest_records.iter().filter(is_live).count()
    }

    pub fn has_key_records(&self) -> bool {
        !self.key_records.is_empty()
    }

    pub fn find_key(&self, handle: EntryHandle) -> Option<&[u8]> {
        self.key_records.get(&handle).map(|record| &record.key[..])
    }

    /// Returns the expiry of each record of `digest`.
    pub(super) fn iter_expiries(&self, digest: EntryDigest) -> impl Iterator<Item = RecordExpiry> {
        self.iter_records(digest).map(|record| record.expiry)
    }

    pub(super) fn is_pinned(&self, digest: EntryDigest) -> bool {
        self.find_record(digest, RecordExpiry::NEVER).is_some()
    }

    fn iter_records(&self, digest: EntryDigest) -> impl Iterator<Item = &DigestRecord> {
        let prefix = digest.get_prefix();
        let sorted_records = &self.digest_records[..self.sorted_count];
        let start_index = sorted_records.partition_point(|record| record.digest_prefix < prefix);
        sorted_records[start_index..].iter().take_while(move |record| record.digest_prefix == prefix)
    }

    fn find_record(&self, digest: EntryDigest, expiry: RecordExpiry) -> Option<&DigestRecord> {
        self.iter_records(digest).find(|record| record.expiry == expiry)
    }

    /// Lookups see the record after [`WriteLog::sort_records`].
    pub(super) fn add_digest(&mut self, digest: EntryDigest, expiry: RecordExpiry) {
        if let Some(record) = self.find_record(digest, expiry) {
            record.is_superseded.store(false, Ordering::Relaxed);
            return;
        }
        let is_superseded = AtomicBool::new(false);
        self.digest_records.push(DigestRecord { digest_prefix: digest.get_prefix(), expiry, is_superseded });
    }

    /// Retains the key that expires last.
    pub(super) fn add_key(&mut self, handle: EntryHandle, key: &[u8], expiry: RecordExpiry) {
        let is_outdated = |record: &KeyRecord| record.expiry <= expiry || record.is_superseded.load(Ordering::Relaxed);
        if self.key_records.get(&handle).is_none_or(is_outdated) {
            let is_superseded = AtomicBool::new(false);
            self.key_records.insert(handle, KeyRecord { key: key.into(), expiry, is_superseded });
        }
    }

    pub(super) fn add_record(&mut self, record: &EntryRecord) {
        self.add_digest(record.digest, record.get_retention());
        if let Some(handle) = record.handle {
            self.add_key(handle, &record.key, record.get_retention());
        }
    }

    pub(super) fn sort_records(&mut self) {
        if self.sorted_count == self.digest_records.len() {
            return;
        }
        // A stable sort merges the new records with the sorted prefix in linear time.
        self.digest_records.sort_by_key(|record| (record.digest_prefix, record.expiry));
        self.digest_records.dedup_by_key(|record| (record.digest_prefix, record.expiry));
        self.digest_records.shrink_to_fit();
        self.sorted_count = self.digest_records.len();
    }

    /// Marks the records of an entry that Redis no longer has. A pin's record remains until its key is released.
    pub fn supersede_entry(&self, entry: EntryRef) {
        self.supersede_digest(EntryDigest::from_entry(entry));
    }

    fn supersede_digest(&self, digest: EntryDigest) {
        for record in self.iter_records(digest).filter(|record| record.expiry != RecordExpiry::NEVER) {
            record.is_superseded.store(true, Ordering::Relaxed);
        }
    }

    /// Marks the earlier records of the entry that `record` describes.
    pub(super) fn supersede_records(&self, record: &EntryRecord) {
        self.supersede_digest(record.digest);
        if let Some(key_record) = record.handle.and_then(|handle| self.key_records.get(&handle)) {
            key_record.is_superseded.store(true, Ordering::Relaxed);
        }
    }

    pub(super) fn is_digest_superseded(&self, digest: EntryDigest, expiry: RecordExpiry) -> bool {
        self.find_record(digest, expiry).is_some_and(|record| record.is_superseded.load(Ordering::Relaxed))
    }

    pub(super) fn is_handle_superseded(&self, handle: EntryHandle) -> bool {
        self.key_records.get(&handle).is_some_and(|record| record.is_superseded.load(Ordering::Relaxed))
    }

    /// Returns whether compaction must copy `record`, and marks it so that its duplicates are not copied.
    pub(super) fn claim_live_record(&self, record: &EntryRecord) -> bool {
        let has_moved = !record.is_pin() && record.handle.is_some_and(|handle| self.is_handle_superseded(handle));
        let indexed_record = self.find_record(record.digest, record.get_retention());
        !has_moved && indexed_record.is_some_and(|indexed| !indexed.is_superseded.swap(true, Ordering::Relaxed))
    }
}
