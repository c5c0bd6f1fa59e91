//! Counts ids of any length in a hash table, with their bytes in an arena.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::spill::RunEncoder;
use crate::common::byte_search::find_common_prefix;
use crate::store::counts::compute_sort_prefix;

const LENGTH_BYTES: usize = size_of::<u16>();

/// Ids, each after its `u16` length.
#[derive(Default)]
struct IdArena(Vec<u8>);

impl IdArena {
    /// Returns the id's offset.
    #[inline(always)]
    fn append_id(&mut self, id: &[u8]) -> u32 {
        let offset = self.0.len() as u32;
        self.0.extend_from_slice(&(id.len() as u16).to_le_bytes());
        self.0.extend_from_slice(id);
        offset
    }

    #[inline(always)]
    fn get_id(&self, offset: u32) -> &[u8] {
        let bytes = &self.0[offset as usize..];
        &bytes[LENGTH_BYTES..][..usize::from(u16::from_le_bytes([bytes[0], bytes[1]]))]
    }

    /// Returns the length of the prefix that all ids share.
    fn get_common_prefix_length(&self) -> usize {
        let mut common = if self.0.is_empty() { &[] } else { self.get_id(0) };
        let mut offset = 0;
        while offset < self.0.len() && !common.is_empty() {
            let id = self.get_id(offset as u32);
            if !id.starts_with(common) {
                common = find_common_prefix(common, id);
            }
            offset += LENGTH_BYTES + id.len();
        }
        common.len()
    }
}

#[derive(Clone, Copy)]
struct Entry {
    /// The id's hash or, while the entries are sorted, its sort prefix.
    key: u64,
    id_offset: u32,
    hits: u32,
    recency: u64,
}

#[derive(Default)]
pub struct LongIdTable {
    entries: HashTable<Entry>,
    arena: IdArena,
    /// Hits that are inserted into `entries` as a batch, so that their CPU cache misses overlap.
    pending_hits: Vec<Entry>,
    pending_arena: IdArena,
    hit_count: usize,
}

impl LongIdTable {
    /// Every call must have the same `hasher`.
    #[inline(always)]
    pub fn add_hit(&mut self, id: &[u8], recency: u64, hasher: &RandomState) {
        let id_offset = self.pending_arena.append_id(id);
        self.pending_hits.push(Entry { key: hasher.hash_one(id), id_offset, hits: 1, recency });
    }

    /// Excludes the pending hits.
    pub fn get_hit_count(&self) -> usize {
        self.hit_count
    }

    pub fn get_id_count(&self) -> usize {
        self.entries.len()
    }

    /// Assumes that the hash table is half full.
    pub fn estimate_bytes(&self) -> usize {
        self.entries.len() * 2 * size_of::<Entry>() + self.arena.0.len()
    }

    /// Moves the entries to the allocation of `spare`, which must be empty, if that is larger.
    pub fn adopt_allocation(&mut self, spare: &mut LongIdTable) {
        if spare.entries.capacity() > self.entries.capacity() {
            for entry in std::mem::replace(&mut self.entries, std::mem::take(&mut spare.entries)) {
                self.entries.insert_unique(entry.key, entry, |entry| entry.key);
            }
        }
    }

    pub fn insert_pending_hits(&mut self) {
        if self.pending_hits.is_empty() {
            self.pending_hits = Vec::new();
            self.pending_arena = IdArena::default();
        }
        self.hit_count += self.pending_hits.len();
        for hit in self.pending_hits.drain(..) {
            let id = self.pending_arena.get_id(hit.id_offset);
            let has_same_id = |entry: &Entry| entry.key == hit.key && self.arena.get_id(entry.id_offset) == id;
            if let Some(entry) = self.entries.find_mut(hit.key, has_same_id) {
                entry.hits += 1;
                entry.recency += hit.recency;
            } else {
                let entry = Entry { id_offset: self.arena.append_id(id), ..hit };
                self.entries.insert_unique(hit.key, entry, |entry| entry.key);
            }
        }
        self.pending_arena.0.clear();
    }

    /// Removes all but the pending hits, and keeps the hash table's allocation.
    pub fn drain_into_run(&mut self) -> RunEncoder {
        let mut entries: Vec<Entry> = self.entries.drain().collect();
        let arena = std::mem::take(&mut self.arena);
        self.hit_count = 0;
        // Long ids often share a prefix, so they are compared by the bytes after it.
        let common_length = arena.get_common_prefix_length();
        for entry in &mut entries {
            entry.key = compute_sort_prefix(&arena.get_id(entry.id_offset)[common_length..]);
        }
        entries.sort_unstable_by_key(|entry| entry.key);
        for ties in entries.chunk_by_mut(|left, right| left.key == right.key).filter(|ties| ties.len() > 1) {
            ties.sort_unstable_by_key(|entry| arena.get_id(entry.id_offset));
        }
        let mut encoder = RunEncoder::with_capacity(entries.len(), arena.0.len());
        for entry in &entries {
            encoder.push(arena.get_id(entry.id_offset), entry.hits, entry.recency);
        }
        encoder
    }
}
