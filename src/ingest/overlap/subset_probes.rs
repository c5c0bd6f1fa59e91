//! Finds where one log may have all the events of another, in any order and among other events.

use foldhash::HashMap;

use super::sequence::{MIN_DISTINCT_REQUESTS, has_distinct_requests};
use crate::common::time::Timestamp;
use crate::store::sequences::{EventHash, SequenceChunk};

/// Long enough that the popular requests of two servers seldom match all its events.
pub const PROBE_LENGTH: usize = 24;
const FILTER_BIT_COUNT: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ChunkId {
    pub source_index: usize,
    pub offset: u64,
}

#[derive(Clone, Copy)]
pub struct EventLocation {
    pub chunk_id: ChunkId,
    pub index_in_chunk: usize,
}

/// The first event of a probe, and an equal event in a chunk that has all the probe's events.
pub struct SubsetMatch {
    pub subset: EventLocation,
    pub superset: EventLocation,
}

struct SubsetProbe {
    location: EventLocation,
    oldest: Timestamp,
    newest: Timestamp,
    hashes: [EventHash; PROBE_LENGTH],
    /// Several equal events of a chunk give one match.
    last_examined_chunk: Option<ChunkId>,
}

/// A Bloom filter of one chunk's events.
pub struct ChunkFilter(Vec<u64>);

impl ChunkFilter {
    fn from_hashes(hashes: &[EventHash]) -> ChunkFilter {
        let mut words = vec![0; FILTER_BIT_COUNT / 64];
        for bit in hashes.iter().map(ChunkFilter::get_bit) {
            words[bit / 64] |= 1 << (bit % 64);
        }
        ChunkFilter(words)
    }

    fn get_bit(hash: &EventHash) -> usize {
        hash.get_identity() as usize % FILTER_BIT_COUNT
    }

    fn contains_all(&self, hashes: &[EventHash]) -> bool {
        hashes.iter().map(ChunkFilter::get_bit).all(|bit| self.0[bit / 64] & 1 << (bit % 64) != 0)
    }
}

#[derive(Default)]
pub struct SubsetProbes {
    probes_by_first_identity: HashMap<u32, Vec<SubsetProbe>>,
    pub matches: Vec<SubsetMatch>,
}

impl SubsetProbes {
    /// Adds the probe that starts at `location`, or as near to it as fits in `chunk`. Returns its first event.
    pub fn add_probe(&mut self, chunk: &SequenceChunk, mut location: EventLocation) -> Option<EventHash> {
        location.index_in_chunk = location.index_in_chunk.min(chunk.hashes.len().checked_sub(PROBE_LENGTH)?);
        let hashes = *chunk.hashes[location.index_in_chunk..].first_chunk::<PROBE_LENGTH>()?;
        if !has_distinct_requests(&hashes, MIN_DISTINCT_REQUESTS) {
            return None;
        }
        let (oldest, newest) = (chunk.oldest, chunk.newest);
        let probes = self.probes_by_first_identity.entry(hashes[0].get_identity()).or_default();
        probes.push(SubsetProbe { location, oldest, newest, hashes, last_examined_chunk: None });
        Some(hashes[0])
    }

    /// Compares `chunk` with the probes that start with its event at `location`. `filter` is built on first use.
    pub fn match_event(&mut self, chunk: &SequenceChunk, location: EventLocation, filter: &mut Option<ChunkFilter>) {
        let identity = chunk.hashes[location.index_in_chunk].get_identity();
        for probe in self.probes_by_first_identity.get_mut(&identity).into_iter().flatten() {
            let is_other_log = probe.location.chunk_id.source_index != location.chunk_id.source_index;
            let is_concurrent = probe.oldest <= chunk.newest && chunk.oldest <= probe.newest;
            if is_other_log
                && is_concurrent
                && probe.last_examined_chunk.replace(location.chunk_id) != Some(location.chunk_id)
                && filter.get_or_insert_with(|| ChunkFilter::from_hashes(&chunk.hashes)).contains_all(&probe.hashes)
            {
                self.matches.push(SubsetMatch { subset: probe.location, superset: location });
            }
        }
    }
}
