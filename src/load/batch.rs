//! A batch of one cache's ids, and the entries built from their rows.

use std::time::Duration;

use foldhash::HashMap;

use super::column_digests::ColumnDigests;
use crate::common::time::{Interval, Timestamp};
use crate::config::{CacheConfig, EntryConfig};
use crate::encode::Value;
use crate::hydrate::source::RequestedId;
use crate::redis::backend::EntryRef;

const MIN_TTL_MILLIS: u64 = 1000;
/// This process's memory for an entry, in addition to its key and value.
const ENTRY_OVERHEAD_BYTES: usize = 300;

/// `ranks`, `parameters`, `jitter_fractions` and `digests` have one element for each id.
pub struct Batch {
    pub cache_index: usize,
    /// Positions in the cache's plan, from 0.
    pub ranks: Vec<u32>,
    pub(super) parameters: Vec<Vec<Value>>,
    /// The fraction of `jitter`, from 0 to 1, that is subtracted from each id's TTLs.
    pub(super) jitter_fractions: Vec<f64>,
    /// The time of the first read, in whole milliseconds.
    pub(super) start_time: Timestamp,
    /// The digests from the first read.
    pub(super) digests: Vec<u64>,
    /// By id index, for the hottest ids only.
    pub(super) column_digests: HashMap<usize, ColumnDigests>,
    /// The limit on each TTL, before jitter.
    pub(super) max_ttl: Duration,
    /// The size of the rows that the entries were built from.
    pub(super) source_bytes: usize,
    /// By id index, the size of rows that the source discarded as too large. Their entries are `Invalid`.
    pub(super) discarded_bytes: HashMap<usize, usize>,
    pub entries: Vec<CacheEntry>,
    pub failures: Vec<IdFailure>,
}

/// An id whose rows cannot be read or encoded. Its entries are `Invalid`.
pub struct IdFailure {
    pub id_index: usize,
    pub error: anyhow::Error,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum EntryKind {
    Row,
    /// The id has no row, and the value is the cache's `absent` marker.
    AbsentMarker,
    /// There is nothing to write: the id has no row and no marker, or a command declined it.
    Absent,
    /// The id yields no key, or no value that Redis can store.
    #[default]
    Invalid,
}

/// One entry of one id.
#[derive(Debug, Clone, Default)]
pub struct CacheEntry {
    /// The id's index in the batch.
    pub id_index: usize,
    /// The index of the entry's settings in its cache.
    pub config_index: usize,
    pub kind: EntryKind,
    /// Empty if it is invalid, or if it depends on a row that does not exist.
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    pub is_hash: bool,
    pub ttl: Duration,
    pub ttl_without_jitter: Duration,
    /// Whether the key cannot be derived from the id alone.
    pub key_depends_on_row: bool,
    /// A digest of the cache and of the id as the row spells it. It distinguishes rows that yield the same key.
    pub row_identity: u32,
}

impl CacheEntry {
    pub fn as_entry_ref(&self) -> EntryRef<'_> {
        EntryRef { key: &self.key, value: &self.value, is_hash: self.is_hash }
    }

    pub fn get_size_bytes(&self) -> usize {
        self.key.len() + self.value.len()
    }
}

impl Batch {
    pub fn get_rank(&self, entry: &CacheEntry) -> u32 {
        self.ranks[entry.id_index]
    }

    /// Returns the size of an entry's value or, if its rows were discarded, theirs.
    pub(super) fn get_value_bytes(&self, entry: &CacheEntry) -> usize {
        self.discarded_bytes.get(&entry.id_index).copied().unwrap_or(entry.value.len())
    }

    pub(super) fn is_discarded(&self, entry: &CacheEntry) -> bool {
        self.discarded_bytes.contains_key(&entry.id_index)
    }

    pub(super) fn estimate_memory_bytes(&self) -> usize {
        self.entries.iter().map(|entry| entry.get_size_bytes() + ENTRY_OVERHEAD_BYTES).sum()
    }

    /// Joins the ids of a later batch to a sample. The result cannot be verified, as it has only one `start_time`.
    pub(super) fn append_batch(&mut self, other: Batch) {
        let offset = self.ranks.len();
        self.ranks.extend(other.ranks);
        self.parameters.extend(other.parameters);
        self.jitter_fractions.extend(other.jitter_fractions);
        self.digests.extend(other.digests);
        self.discarded_bytes
            .extend(other.discarded_bytes.into_iter().map(|(id_index, size)| (id_index + offset, size)));
        self.entries
            .extend(other.entries.into_iter().map(|entry| CacheEntry { id_index: entry.id_index + offset, ..entry }));
        let shift_failure = |failure: IdFailure| IdFailure { id_index: failure.id_index + offset, ..failure };
        self.failures.extend(other.failures.into_iter().map(shift_failure));
    }

    /// Also applies `max_ttl`.
    pub(super) fn apply_jitter(&self, cache: &CacheConfig, id_index: usize, ttl: Duration) -> Duration {
        let millis = ttl.min(self.max_ttl).as_millis() as f64 * (1.0 - cache.jitter * self.jitter_fractions[id_index]);
        Duration::from_millis((millis as u64).max(MIN_TTL_MILLIS))
    }

    /// Returns the value of `{deadline}` for an entry with this `ttl`.
    pub(super) fn get_deadline(&self, ttl: Duration) -> Timestamp {
        Timestamp::from_micros(self.start_time.as_micros().saturating_add(Interval::from(ttl).as_micros()))
    }

    pub(super) fn get_requested_id(&self, cache: &CacheConfig, id_index: usize) -> RequestedId<'_> {
        let ttl = cache.entries.first().map_or(Duration::ZERO, |config| self.apply_jitter(cache, id_index, config.ttl));
        RequestedId { parameters: &self.parameters[id_index], deadline: self.get_deadline(ttl) }
    }
}

/// Whether the key template of `config` reads a column, and not only parameters.
pub fn key_reads_row(cache: &CacheConfig, config: &EntryConfig) -> bool {
    config
        .key
        .iter_placeholder_names()
        .any(|name| cache.find_parameter_index(name.trim_start_matches("param.")).is_none())
}

/// Returns the number of entries of the id at `rank`. Only the hottest ids have copies.
pub fn count_entries(cache: &CacheConfig, rank: u32) -> u64 {
    cache.entries.iter().filter(|config| u64::from(rank) < config.max_id_count).count() as u64
}
