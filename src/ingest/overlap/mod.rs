//! Finds the new events that another log has supplied already, as after a trim, a concatenation or a second export.
//!
//! A scan stages every new event, and records its hash. If the hashes reveal duplicates, the scan is repeated with an
//! [`OverlapPlan`] that omits them. So logs that do not overlap are read once.

mod alignment;
mod candidates;
mod interleaving;
mod sequence;
mod subset_probes;
#[cfg(test)]
mod tests;
mod unhashed;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use foldhash::HashMap;

use super::scan::{FileRead, OverlapPlan, ReadKind};
use super::staging::StagedScan;
use super::statistics::UnreadFile;
use crate::store::sequences::{self, SequenceChunk, SequenceFile};
use crate::store::{LogCheckpoint, Manifest, SourceId, Store};
use alignment::Aligner;
use interleaving::{InterleavingSeed, Role};
use sequence::Sequence;
use subset_probes::{ChunkId, EventLocation, SubsetMatch};
pub use unhashed::{UnhashedOverlap, find_unhashed_overlaps};

/// What happens to a new file that has the events of a known log from its start, in lines with different text.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum RewritePolicy {
    /// The file is not read: it may be an anonymized copy, or the log of another server.
    #[default]
    Hold,
    /// The known log's events are deleted.
    Replace,
    /// Every line of every file counts, whatever other logs contain.
    Add,
}

#[derive(Default)]
pub struct Overlaps {
    /// What the scan must omit.
    pub plan: OverlapPlan,
    /// Whether the scan omitted exactly that.
    pub is_applied: bool,
    pub held_files: Vec<UnreadFile>,
    /// The sources and partial lines that rewritten files replace.
    pub replaced_ids: BTreeSet<SourceId>,
}

/// The logs that have event hashes, as they will be after the commit.
struct Sources<'a> {
    store: &'a Store,
    checkpoints: Vec<LogCheckpoint>,
    /// Maps the ids of sources and of their partial lines to indexes in `checkpoints`.
    indexes_by_id: HashMap<SourceId, usize>,
    files: Vec<&'a SequenceFile>,
}

/// A log that may overlap another.
struct Candidate<'a> {
    checkpoint: &'a LogCheckpoint,
    /// In order of offset. Empty if the scan read nothing of it.
    reads: Vec<&'a FileRead>,
    /// In order of offset.
    new_chunks: Vec<SequenceChunk>,
    /// Sorted.
    seeds: Vec<InterleavingSeed>,
}

/// An event among the aligner's sequences.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct EventPosition {
    sequence_index: usize,
    event_index: usize,
}

pub fn find_overlaps(
    store: &Store,
    manifest: &Manifest,
    staged: &StagedScan,
    policy: RewritePolicy,
) -> Result<Overlaps> {
    if policy == RewritePolicy::Add || staged.sequence_files.is_empty() {
        return Ok(Overlaps { is_applied: true, ..Overlaps::default() });
    }
    let sources = Sources::new(store, manifest, staged);
    let mut candidates = Vec::new();
    let mut sequences = Vec::new();
    let mut reads_by_id = HashMap::<_, Vec<_>>::default();
    for read in &staged.checkpoints.reads {
        reads_by_id.entry(read.source_id).or_default().push(read);
    }
    let found = candidates::find_candidates(&sources)?;
    let mut chunk_starts = HashMap::default();
    for (index, chunks) in sources.read_chunks(&found.source_indexes)? {
        let checkpoint = &sources.checkpoints[index];
        let reads = reads_by_id.remove(&checkpoint.source_id).unwrap_or_default();
        let new_offset = reads.first().map_or(u64::MAX, |read| read.start_offset);
        let mut hashes = Vec::new();
        for chunk in &chunks {
            let start = EventPosition { sequence_index: candidates.len(), event_index: hashes.len() };
            chunk_starts.insert(ChunkId { source_index: index, offset: chunk.offset }, start);
            hashes.extend(&chunk.hashes);
        }
        let new_chunks: Vec<_> = chunks.into_iter().filter(|chunk| chunk.offset >= new_offset).collect();
        let new_count = new_chunks.iter().map(|chunk| chunk.hashes.len()).sum();
        sequences.push(Sequence::new(hashes, new_count, reads.first().map(|read| read.kind)));
        candidates.push(Candidate { checkpoint, reads, new_chunks, seeds: Vec::new() });
    }
    add_seeds(&mut candidates, &found.subset_matches, &chunk_starts);

    let mut resolver = Resolver {
        candidates: &candidates,
        aligner: Aligner::new(sequences),
        policy,
        overlaps: Overlaps { is_applied: true, ..Overlaps::default() },
        duplicate_count: 0,
    };
    let mut order: Vec<_> = (0..candidates.len()).filter(|&index| !candidates[index].reads.is_empty()).collect();
    // The order decides which log supplies a shared line, and must be the same when the scan is repeated.
    order.sort_by_key(|&index| {
        let Candidate { checkpoint, reads, .. } = &candidates[index];
        (reads[0].kind == ReadKind::New, checkpoint.oldest, &reads[0].name)
    });
    order.into_iter().for_each(|index| resolver.resolve_candidate(index));
    resolver.overlaps.is_applied &= resolver.duplicate_count == staged.statistics.duplicates;
    Ok(resolver.overlaps)
}

fn add_seeds(candidates: &mut [Candidate], matches: &[SubsetMatch], chunk_starts: &HashMap<ChunkId, EventPosition>) {
    let get_position = |location: EventLocation| {
        let start = chunk_starts[&location.chunk_id];
        EventPosition { event_index: start.event_index + location.index_in_chunk, ..start }
    };
    for found in matches {
        let (subset, superset) = (get_position(found.subset), get_position(found.superset));
        let build_seed = |role, other: EventPosition| InterleavingSeed {
            role,
            other_index: other.sequence_index,
            subset_index: subset.event_index,
            superset_index: superset.event_index,
        };
        candidates[subset.sequence_index].seeds.push(build_seed(Role::Subset, superset));
        candidates[superset.sequence_index].seeds.push(build_seed(Role::Superset, subset));
    }
    candidates.iter_mut().for_each(|candidate| candidate.seeds.sort_unstable());
}

impl<'a> Sources<'a> {
    fn new(store: &'a Store, manifest: &'a Manifest, staged: &'a StagedScan) -> Sources<'a> {
        let mut checkpoints = manifest.checkpoints.clone();
        staged.checkpoints.apply_changes(&mut checkpoints);
        checkpoints.retain(|checkpoint| checkpoint.oldest.is_some());
        let mut indexes_by_id = HashMap::default();
        for (index, checkpoint) in checkpoints.iter().enumerate() {
            indexes_by_id.extend(checkpoint.list_source_ids().map(|source_id| (source_id, index)));
        }
        Sources {
            store,
            checkpoints,
            indexes_by_id,
            files: manifest.sequences.iter().chain(&staged.sequence_files).collect(),
        }
    }

    /// Returns all chunks of each of the sources at `indexes`, in order of offset.
    fn read_chunks(&self, indexes: &BTreeSet<usize>) -> Result<BTreeMap<usize, Vec<SequenceChunk>>> {
        let is_selected =
            |source_id: &SourceId| self.indexes_by_id.get(source_id).is_some_and(|index| indexes.contains(index));
        let mut chunks_by_index = BTreeMap::<_, Vec<_>>::new();
        for file in self.files.iter().filter(|file| file.source_ids.iter().any(is_selected)) {
            for chunk in sequences::read_chunks(self.store, file, |chunk| is_selected(&chunk.source_id))? {
                chunks_by_index.entry(self.indexes_by_id[&chunk.source_id]).or_default().push(chunk);
            }
        }
        for chunks in chunks_by_index.values_mut() {
            chunks.sort_by_key(|chunk| chunk.offset);
        }
        Ok(chunks_by_index)
    }
}

/// Candidates have the same indexes as the aligner's sequences.
struct Resolver<'a> {
    candidates: &'a [Candidate<'a>],
    aligner: Aligner,
    policy: RewritePolicy,
    overlaps: Overlaps,
    duplicate_count: u64,
}

impl Resolver<'_> {
    fn resolve_candidate(&mut self, index: usize) {
        let first_read = self.candidates[index].reads[0];
        let originals = self.find_originals(index);
        if first_read.kind == ReadKind::New && self.is_short_copy(index) {
            self.overlaps.plan.copy_names.insert(first_read.name.clone());
            self.overlaps.is_applied = false;
            return;
        }
        if first_read.kind == ReadKind::New && !originals.is_empty() {
            if self.policy == RewritePolicy::Hold {
                return self.hold_file(first_read, self.candidates[originals[0]].checkpoint);
            }
            let original_ids = originals.iter().flat_map(|&other| self.candidates[other].checkpoint.list_source_ids());
            self.overlaps.replaced_ids.extend(original_ids);
            self.aligner.sequences[index].read_kind = Some(ReadKind::Replace);
        }
        self.aligner.mark_duplicates(index, &originals, &self.candidates[index].seeds);
        self.add_to_plan(index);
    }

    /// Returns the logs that start with the same events as the one at `index`, in different text.
    fn find_originals(&self, index: usize) -> Vec<usize> {
        let checkpoint = self.candidates[index].checkpoint;
        let mut originals = self.aligner.find_sequences_with_same_start(index);
        originals.retain(|&other| {
            let original = self.candidates[other].checkpoint;
            checkpoint.is_fully_hashed && original.is_fully_hashed && original.head_hash != checkpoint.head_hash
        });
        originals
    }

    /// Whether the log is the exact start of a longer one, and too uniform to be aligned. It gets no checkpoint, so
    /// that all its lines count if it proves to be another server's log.
    fn is_short_copy(&self, index: usize) -> bool {
        let Candidate { checkpoint, reads, .. } = &self.candidates[index];
        let partial_line_count = usize::from(checkpoint.partial_line.is_some());
        let is_prefix_of = |source_id: &SourceId| {
            let other = self.candidates.iter().position(|other| other.checkpoint.source_id == *source_id);
            other.is_some_and(|other| self.aligner.is_uniform_prefix(index, partial_line_count, other))
        };
        reads[0].longer_source_ids.iter().any(is_prefix_of)
    }

    fn hold_file(&mut self, read: &FileRead, original: &LogCheckpoint) {
        let original_name = original.name.as_deref().unwrap_or("another log");
        let reason = format!(
            "it starts with the same requests as source {} ({original_name}), in different text: ingest it with \
             `--replace` if it is a rewrite of that log, or with `--add` if its requests are separate",
            original.source_id
        );
        self.overlaps.held_files.push(UnreadFile { name: read.name.clone(), reason });
        self.overlaps.is_applied = false;
    }

    fn add_to_plan(&mut self, index: usize) {
        let Candidate { reads, new_chunks, .. } = &self.candidates[index];
        let mut remaining_hashes = self.aligner.sequences[index].get_new_hashes();
        for chunk in new_chunks {
            let hashes;
            (hashes, remaining_hashes) = remaining_hashes.split_at(chunk.hashes.len());
            self.overlaps.is_applied &= hashes == chunk.hashes;
            let duplicate_count = hashes.iter().filter(|hash| hash.is_duplicate()).count();
            self.duplicate_count += duplicate_count as u64;
            if duplicate_count > 0
                && let Some(read) = reads.iter().rfind(|read| read.start_offset <= chunk.offset)
            {
                let hashes_by_offset = self.overlaps.plan.hashes_by_name.entry(read.name.clone()).or_default();
                hashes_by_offset.insert(chunk.offset, hashes.to_vec());
            }
        }
    }
}
