//! What is recorded about an entry that a load wrote.

use std::time::Duration;

use bstr::BString;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::common::time::{SECOND, Timestamp};
use crate::redis::backend::EntryRef;

/// A record outlives its entry by this margin, because the clocks of machines differ.
const CLOCK_SKEW_MARGIN_SECONDS: i64 = 300;

/// A digest of a key and its value.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct EntryDigest(pub(super) [u8; 12]);

impl EntryDigest {
    pub fn from_entry(entry: EntryRef) -> EntryDigest {
        let [digest @ .., _, _, _, _] = xxh3_128_with_seed(entry.value, xxh3_64(entry.key)).to_le_bytes();
        EntryDigest(digest)
    }

    /// Returns the first 64 bits.
    pub(super) fn get_prefix(self) -> u64 {
        let [prefix @ .., _, _, _, _] = self.0;
        u64::from_le_bytes(prefix)
    }
}

/// Identifies one entry of one id, whatever its key.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct EntryHandle(pub(super) u64);

impl EntryHandle {
    pub fn new(cache_name: &str, config_index: usize, id: &str) -> EntryHandle {
        EntryHandle(xxh3_64(format!("{cache_name} {config_index} {id}").as_bytes()))
    }
}

/// When a record may be discarded, in seconds since the epoch.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RecordExpiry(pub(super) u32);

impl RecordExpiry {
    /// The expiry of a pin's record.
    pub(super) const NEVER: RecordExpiry = RecordExpiry(u32::MAX);

    pub fn from_ttl(now: Timestamp, ttl: Duration) -> RecordExpiry {
        let seconds = (now - Timestamp::EPOCH) / SECOND + ttl.as_secs() as i64 + CLOCK_SKEW_MARGIN_SECONDS;
        RecordExpiry(u32::try_from(seconds).unwrap_or(u32::MAX).min(u32::MAX - 1))
    }

    pub(super) fn get_remaining_seconds(self, now: Timestamp) -> i64 {
        i64::from(self.0) - (now - Timestamp::EPOCH) / SECOND
    }

    pub(super) fn is_expired(self, now: Timestamp) -> bool {
        self.get_remaining_seconds(now) <= 0
    }

    pub(super) fn is_within(self, tolerance: Duration, other: RecordExpiry) -> bool {
        u64::from(self.0.abs_diff(other.0)) <= tolerance.as_secs()
    }
}

/// Stored as positional MessagePack: keep the field order.
#[derive(Serialize, Deserialize)]
pub struct EntryRecord {
    pub key: BString,
    pub is_hash: bool,
    pub digest: EntryDigest,
    /// The entry's estimated memory in Redis.
    pub size_bytes: u32,
    /// Follows from the entry's TTL. For a pin, from the TTL that it would have had.
    pub expiry: RecordExpiry,
    /// Set if the key cannot be derived from the id.
    pub handle: Option<EntryHandle>,
    /// Set for a pin: the TTL to give its key if the application changes the value.
    pub pin_ttl_millis: Option<u64>,
}

impl EntryRecord {
    pub(super) fn is_pin(&self) -> bool {
        self.pin_ttl_millis.is_some()
    }

    /// Returns when the record itself may be discarded.
    pub(super) fn get_retention(&self) -> RecordExpiry {
        if self.is_pin() { RecordExpiry::NEVER } else { self.expiry }
    }

    /// Returns the entry without its value, for a read.
    pub(super) fn as_entry_ref(&self) -> EntryRef<'_> {
        EntryRef { key: &self.key, value: &[], is_hash: self.is_hash }
    }
}
