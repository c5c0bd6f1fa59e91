//! Selects the logs that are worth aligning, in little time and memory. Only the times that two logs share are read.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::Sources;
use super::alignment::pack_window;
use super::sequence::WINDOW_LENGTH;
use super::subset_probes::{ChunkId, EventLocation, SubsetMatch, SubsetProbes};
use crate::common::time::Timestamp;
use crate::store::sequences::{self, SequenceChunk};

/// Evenly spaced, and including the first and last window, because most overlaps reach the start or end of a log.
const PROBES_PER_CHUNK: usize = 5;

/// Disjoint ranges, in ascending order.
struct TimeRanges(Vec<RangeInclusive<Timestamp>>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Bound {
    Start,
    End,
}

impl TimeRanges {
    /// Returns the times that at least `min_count` of `ranges` contain.
    fn from_coverage(ranges: impl Iterator<Item = RangeInclusive<Timestamp>>, min_count: usize) -> TimeRanges {
        let mut bounds: Vec<_> =
            ranges.flat_map(|range| [(*range.start(), Bound::Start), (*range.end(), Bound::End)]).collect();
        bounds.sort_unstable();
        let mut covered_ranges = Vec::new();
        let mut count = 0;
        let mut start = Timestamp::MIN;
        for (time, bound) in bounds {
            count += usize::from(bound == Bound::Start);
            match bound {
                Bound::Start if count == min_count => start = time,
                Bound::End if count == min_count => covered_ranges.push(start..=time),
                _ => {}
            }
            count -= usize::from(bound == Bound::End);
        }
        TimeRanges(covered_ranges)
    }

    fn intersects(&self, oldest: Timestamp, newest: Timestamp) -> bool {
        let index = self.0.partition_point(|range| *range.end() < oldest);
        self.0.get(index).is_some_and(|range| *range.start() <= newest)
    }
}

/// The logs that have a certain window among their probes.
#[derive(Default)]
struct Probe {
    source_indexes: Vec<usize>,
    is_matched: bool,
}

pub struct Candidates {
    /// The logs that contain a probe of another log, and those other logs.
    pub source_indexes: BTreeSet<usize>,
    pub subset_matches: Vec<SubsetMatch>,
}

/// Returns the times that two logs share and that this scan read.
fn find_shared_times(sources: &Sources) -> TimeRanges {
    let log_ranges = sources.checkpoints.iter().filter_map(|checkpoint| Some(checkpoint.oldest?..=checkpoint.newest));
    let shared_times = TimeRanges::from_coverage(log_ranges, 2);
    let staged_files = sources.files.iter().filter(|file| file.file.is_staged());
    let new_times = TimeRanges::from_coverage(staged_files.map(|file| file.oldest..=file.newest), 1);
    TimeRanges::from_coverage(shared_times.0.into_iter().chain(new_times.0), 2)
}

pub fn find_candidates(sources: &Sources) -> Result<Candidates> {
    let times = find_shared_times(sources);
    let mut probes = HashMap::<u128, Probe>::default();
    let mut subset_probes = SubsetProbes::default();
    let mut first_identities = HashSet::default();
    for_each_chunk(sources, &times, |chunk_id, chunk| {
        let length = if chunk.hashes.len() < WINDOW_LENGTH { 1 } else { WINDOW_LENGTH };
        for probe_index in 0..PROBES_PER_CHUNK {
            let index_in_chunk = (chunk.hashes.len() - length) * probe_index / (PROBES_PER_CHUNK - 1);
            let window = &chunk.hashes[index_in_chunk..][..length];
            first_identities.insert(window[0].get_identity());
            let source_indexes = &mut probes.entry(pack_window(window)).or_default().source_indexes;
            if !source_indexes.contains(&chunk_id.source_index) {
                source_indexes.push(chunk_id.source_index);
            }
            let first_hash = subset_probes.add_probe(chunk, EventLocation { chunk_id, index_in_chunk });
            first_identities.extend(first_hash.map(|hash| hash.get_identity()));
        }
    })?;

    let mut source_indexes = BTreeSet::new();
    for_each_chunk(sources, &times, |chunk_id, chunk| {
        let hashes = &chunk.hashes;
        let mut filter = None;
        for start in (0..hashes.len()).filter(|&start| first_identities.contains(&hashes[start].get_identity())) {
            subset_probes.match_event(chunk, EventLocation { chunk_id, index_in_chunk: start }, &mut filter);
            for window in [hashes.get(start..=start), hashes.get(start..start + WINDOW_LENGTH)].into_iter().flatten() {
                let Some(probe) = probes.get_mut(&pack_window(window)) else { continue };
                if probe.source_indexes.iter().any(|&index| index != chunk_id.source_index) {
                    source_indexes.insert(chunk_id.source_index);
                    if !std::mem::replace(&mut probe.is_matched, true) {
                        source_indexes.extend(&probe.source_indexes);
                    }
                }
            }
        }
    })?;
    let locations = subset_probes.matches.iter().flat_map(|found| [found.subset, found.superset]);
    source_indexes.extend(locations.map(|location| location.chunk_id.source_index));
    Ok(Candidates { source_indexes, subset_matches: subset_probes.matches })
}

fn for_each_chunk(sources: &Sources, times: &TimeRanges, mut visit: impl FnMut(ChunkId, &SequenceChunk)) -> Result<()> {
    for file in sources.files.iter().filter(|file| times.intersects(file.oldest, file.newest)) {
        for chunk in sequences::read_chunks(sources.store, file, |chunk| times.intersects(chunk.oldest, chunk.newest))?
        {
            if let Some(&source_index) = sources.indexes_by_id.get(&chunk.source_id) {
                visit(ChunkId { source_index, offset: chunk.offset }, &chunk);
            }
        }
    }
    Ok(())
}
