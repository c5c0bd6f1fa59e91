//! The operations that a load performs on a cache. [`super::Client`] implements them for Redis.

mod entries;
mod finalization;
#[cfg(test)]
pub mod in_memory;
mod redis_backend;
mod staging;

use std::time::Duration;

use anyhow::Result;

pub use entries::check_permissions;

/// A key and a value. A hash's value is in the form of `encode::pack_hash`.
#[derive(Clone, Copy)]
pub struct EntryRef<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub is_hash: bool,
}

impl<'a> EntryRef<'a> {
    pub fn with_value(self, value: &'a [u8]) -> EntryRef<'a> {
        EntryRef { value, ..self }
    }

    /// Exchanges the string and hash types.
    pub fn with_other_type(self) -> EntryRef<'a> {
        EntryRef { is_hash: !self.is_hash, ..self }
    }
}

/// The content of a key, read as one type.
#[derive(Debug, Clone, PartialEq)]
pub enum StoredValue {
    Missing,
    Value(Vec<u8>),
    OtherType,
}

/// A write that applies only if the key is missing or its content is `expected`.
pub struct ConditionalWrite<'a> {
    pub entry: EntryRef<'a>,
    pub expected: &'a StoredValue,
    pub ttl: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WriteResult {
    Written,
    /// The key's content is not the expected one.
    Conflict,
    OutOfMemory,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FinalAction {
    Expire(Duration),
    Persist,
    Unlink,
}

/// An action that applies only if the key still has the value of `entry`.
#[derive(Clone, Copy)]
pub struct Finalization<'a> {
    pub entry: EntryRef<'a>,
    pub action: FinalAction,
}

impl<'a> Finalization<'a> {
    pub fn unlink(entry: EntryRef<'a>) -> Finalization<'a> {
        Finalization { entry, action: FinalAction::Unlink }
    }
}

pub struct KeyExpiration<'a> {
    pub key: &'a [u8],
    pub ttl: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum KeyTtl {
    Missing,
    Persistent,
    Remaining(Duration),
}

/// A master's statistics. A number that it does not report is zero.
#[derive(Debug, Default)]
pub struct NodeStatus {
    /// Changes when the server restarts.
    pub run_id: Option<String>,
    pub max_memory_bytes: i64,
    pub system_memory_bytes: i64,
    /// The memory that counts towards `max_memory_bytes`.
    pub used_memory_bytes: i64,
    pub replica_lag_bytes: i64,
    /// Whether a write at `max_memory_bytes` evicts other keys.
    pub has_eviction_policy: bool,
    pub evicted_key_count: i64,
}

pub struct HashField {
    pub name: Vec<u8>,
    pub value: Vec<u8>,
}

/// Receives the backend, so that it can send commands between pages.
pub type HashPageVisitor<'a> = dyn FnMut(&mut dyn CacheBackend, Vec<HashField>) -> Result<()> + 'a;

pub struct ScoredMember<'a> {
    pub score: f32,
    pub member: &'a str,
}

/// A value that is too large to write in one command.
pub enum StagedValue<'a> {
    SortedSet(&'a [ScoredMember<'a>]),
    /// `header`, followed by `build_bits()`. Bits that the application sets during that call are merged in.
    Bitmap {
        header: &'a str,
        build_bits: &'a mut dyn FnMut() -> Result<Vec<u8>>,
    },
}

/// One connection to a cache. Methods that take a slice return one result for each element, in order.
///
/// A command whose reply is lost is sent again, so any write can be applied twice.
///
/// A `queue_` method takes no round trip. Its write is sent ahead of the next [`CacheBackend::compare_and_set`] or
/// [`CacheBackend::finalize_entries`], and is dropped if Redis has no memory for it.
pub trait CacheBackend {
    /// Reads each key as its entry's type. The entry's value only estimates the size of the reply.
    fn read_values(&mut self, entries: &[EntryRef]) -> Result<Vec<StoredValue>>;

    fn compare_and_set(&mut self, writes: &[ConditionalWrite]) -> Result<Vec<WriteResult>>;

    /// Returns whether each key had the expected value. Never creates a key.
    fn finalize_entries(&mut self, finalizations: &[Finalization]) -> Result<Vec<bool>>;

    fn get_ttls(&mut self, keys: &[&[u8]]) -> Result<Vec<KeyTtl>>;

    /// Sets the TTL of each key that has none, whatever its value.
    fn expire_persistent_keys(&mut self, expirations: &[KeyExpiration]) -> Result<()>;

    /// Unlinks a key that [`CacheBackend::build_and_swap`] wrote. Returns whether it existed.
    fn unlink_key(&mut self, key: &str) -> Result<bool>;

    /// Builds `value` under a staging key, then replaces `key` atomically. `Conflict` means that the staging key was
    /// lost meanwhile.
    fn build_and_swap(&mut self, key: &str, value: StagedValue, ttl: Duration) -> Result<WriteResult>;

    /// Returns the node indexes of the current masters.
    fn list_masters(&mut self) -> Result<Vec<usize>>;

    fn get_node_index(&self, key: &[u8]) -> usize;

    fn get_node_address(&self, node_index: usize) -> &str;

    fn get_node_status(&mut self, node_index: usize) -> Result<NodeStatus>;

    /// Reads up to `count` elements of a metadata list.
    fn read_list(&mut self, key: &str, start_index: usize, count: usize) -> Result<Vec<Vec<u8>>>;

    /// Appends to a metadata list, and extends its TTL to at least `min_ttl`.
    fn queue_list_append(&mut self, key: &str, element: &[u8], min_ttl: Duration) -> Result<()>;

    /// Removes the first `count` elements if the last of them is `last_element`, so a repeated command has no effect.
    fn remove_list_prefix(&mut self, key: &str, count: usize, last_element: &[u8]) -> Result<()>;

    /// Reads all fields of a metadata hash. A field can appear in more than one page.
    fn for_each_hash_page(&mut self, key: &str, visit_page: &mut HashPageVisitor) -> Result<()>;

    /// Sets one field, and the TTL of the whole hash.
    fn queue_expiring_hash_field(&mut self, key: &str, field: &HashField, ttl: Duration) -> Result<()>;

    fn set_hash_fields(&mut self, key: &str, fields: &[HashField]) -> Result<WriteResult>;

    fn queue_hash_field_deletion(&mut self, key: &str, names: &[&[u8]]) -> Result<()>;

    fn flush_queued_writes(&mut self) -> Result<()> {
        Ok(())
    }

    /// Returns the shortest round trip so far to the most distant master.
    fn get_round_trip_time(&self) -> Duration {
        Duration::ZERO
    }

    /// Makes later calls fail on the first transient error.
    fn disable_retries(&mut self) {}

    /// Returns the address of the master that serves `key`.
    fn get_master_address(&self, key: &[u8]) -> &str {
        self.get_node_address(self.get_node_index(key))
    }
}
