//! Aligns sequences of event hashes: finds a common window in an index, and extends it in both directions.

mod joints;

use foldhash::HashMap;

use super::interleaving::{InterleavingAligner, InterleavingSeed};
use super::sequence::{CommonRun, EventPair, MAX_GAP_LENGTH, Sequence, WINDOW_LENGTH};
use crate::store::sequences::EventHash;
use joints::OverlapEnd;

/// The distance between indexed windows.
const INDEX_STRIDE: usize = 7;
/// A common run of this length contains an indexed window.
const SEED_SPAN: usize = INDEX_STRIDE + WINDOW_LENGTH;
/// The number of occurrences of one window that are examined, newest first.
const MAX_OCCURRENCES: usize = 16;
/// The search jumps to the end of a longer uniform run, which it would otherwise extend from each window.
const MAX_SEARCHED_RUN_LENGTH: usize = 256;

/// An indexed window.
#[derive(Clone, Copy)]
struct Occurrence {
    sequence_index: usize,
    event_index: usize,
    /// The previous occurrence of the same window.
    previous: Option<u32>,
}

/// The progress of aligning a sequence with one other.
struct PairState {
    /// The new events before this index are not examined again.
    aligned_end: usize,
    /// Each event of the other sequence accounts for at most one new event.
    is_used: Vec<bool>,
}

pub struct Aligner {
    pub sequences: Vec<Sequence>,
    occurrences: Vec<Occurrence>,
    /// Maps a window to its newest element of `occurrences`.
    newest_by_window: HashMap<u128, u32>,
}

/// Windows of different lengths have different results.
pub fn pack_window(window: &[EventHash]) -> u128 {
    window.iter().fold(1, |packed, hash| packed << 24 | u128::from(hash.get_identity()))
}

impl Aligner {
    pub fn new(sequences: Vec<Sequence>) -> Aligner {
        let mut aligner = Aligner { sequences, occurrences: Vec::new(), newest_by_window: HashMap::default() };
        for index in 0..aligner.sequences.len() {
            aligner.index_windows(index, 0);
        }
        aligner
    }

    /// Indexes the resolved windows that end after the first `indexed_length` events. A short overlap contains the
    /// first or the last window.
    fn index_windows(&mut self, sequence_index: usize, indexed_length: usize) {
        let hashes = self.sequences[sequence_index].get_resolved_hashes();
        let Some(last_index) = hashes.len().checked_sub(WINDOW_LENGTH) else { return };
        for event_index in (0..last_index).step_by(INDEX_STRIDE).chain([last_index]) {
            let window = &hashes[event_index..][..WINDOW_LENGTH];
            if event_index + WINDOW_LENGTH > indexed_length {
                let previous = self.newest_by_window.insert(pack_window(window), self.occurrences.len() as u32);
                self.occurrences.push(Occurrence { sequence_index, event_index, previous });
            }
        }
    }

    /// Returns those of the newest `max_count` occurrences of the window at `event_index` that are in other sequences.
    fn find_occurrences(
        &self,
        sequence_index: usize,
        event_index: usize,
        max_count: usize,
    ) -> impl Iterator<Item = Occurrence> {
        let window = self.sequences[sequence_index].hashes.get(event_index..event_index + WINDOW_LENGTH);
        let get_occurrence = |index: u32| self.occurrences[index as usize];
        let newest = window.and_then(|window| self.newest_by_window.get(&pack_window(window))).copied();
        std::iter::successors(newest.map(get_occurrence), move |occurrence| occurrence.previous.map(get_occurrence))
            .take(max_count)
            .filter(move |occurrence| occurrence.sequence_index != sequence_index)
    }

    fn get_common_prefix(&self, index: usize, other_index: usize) -> CommonRun<'_> {
        CommonRun::from_seed(&self.sequences[index], &self.sequences[other_index], EventPair { new: 0, other: 0 })
    }

    pub fn find_sequences_with_same_start(&self, index: usize) -> Vec<usize> {
        let starts = self.find_occurrences(index, 0, MAX_OCCURRENCES).filter(|occurrence| occurrence.event_index == 0);
        let other_indexes = starts.map(|occurrence| occurrence.sequence_index);
        other_indexes.filter(|&other_index| self.get_common_prefix(index, other_index).is_overlap()).collect()
    }

    /// Whether a sequence, without its last `ignored_count` events, is a prefix of another and cannot be aligned.
    pub fn is_uniform_prefix(&self, index: usize, ignored_count: usize, other_index: usize) -> bool {
        let prefix = self.get_common_prefix(index, other_index);
        prefix.range.len() + ignored_count >= self.sequences[index].hashes.len() && !prefix.is_overlap()
    }

    /// Flags the new events of a sequence that resolved sequences other than `excluded_indexes` contain, and resolves it.
    /// `seeds` must be sorted.
    pub fn mark_duplicates(&mut self, index: usize, excluded_indexes: &[usize], seeds: &[InterleavingSeed]) {
        let mut duplicate_flags = vec![false; self.sequences[index].hashes.len()];
        let overlap_ends = self.align_runs(index, excluded_indexes, &mut duplicate_flags);
        let mut aligner = InterleavingAligner::new(&self.sequences[index], &mut duplicate_flags);
        for group in seeds.chunk_by(|left, right| left.role == right.role && left.other_index == right.other_index) {
            if !excluded_indexes.contains(&group[0].other_index) {
                aligner.align_with(&self.sequences[group[0].other_index], group);
            }
        }
        for end in &overlap_ends {
            self.unflag_joint(index, end, &mut duplicate_flags);
        }
        let sequence = &mut self.sequences[index];
        let new_start = sequence.new_start;
        for (hash, is_duplicate) in sequence.hashes.iter_mut().zip(duplicate_flags).skip(new_start) {
            *hash = hash.with_duplicate_flag(is_duplicate);
        }
        sequence.resolved_length = sequence.hashes.len();
        self.index_windows(index, new_start);
    }

    /// Flags the events of the common runs, and returns their ends.
    fn align_runs(&self, index: usize, excluded_indexes: &[usize], duplicate_flags: &mut [bool]) -> Vec<OverlapEnd> {
        let sequence = &self.sequences[index];
        let mut states = HashMap::<usize, PairState>::default();
        let mut overlap_ends = Vec::new();
        let mut event_index = sequence.new_start.saturating_sub(SEED_SPAN);
        while event_index < sequence.hashes.len() {
            let mut next_index = event_index + 1;
            for occurrence in self.find_occurrences(index, event_index, MAX_OCCURRENCES) {
                let other_index = occurrence.sequence_index;
                let other = &self.sequences[other_index];
                let seed = EventPair { new: event_index, other: occurrence.event_index };
                let state = states.get(&other_index);
                let is_examined = state.is_some_and(|state| seed.new < state.aligned_end || state.is_used[seed.other]);
                if is_examined || excluded_indexes.contains(&other_index) {
                    continue;
                }
                let run = CommonRun::from_seed(sequence, other, seed);
                if run.is_overlap() {
                    let create_state = || PairState { aligned_end: 0, is_used: vec![false; other.resolved_length] };
                    let state = states.entry(other_index).or_insert_with(create_state);
                    let mut extension = Extension { sequence, other, state, duplicate_flags };
                    overlap_ends.extend(extension.extend_seed(other_index, seed));
                } else if run.range.len() > MAX_SEARCHED_RUN_LENGTH {
                    next_index = next_index.max(run.range.end - SEED_SPAN);
                }
            }
            event_index = next_index;
        }
        overlap_ends
    }
}

/// Follows an overlap to its ends, past events that only the other sequence has.
struct Extension<'a> {
    sequence: &'a Sequence,
    other: &'a Sequence,
    state: &'a mut PairState,
    duplicate_flags: &'a mut [bool],
}

impl Extension<'_> {
    fn extend_seed(&mut self, other_index: usize, seed: EventPair) -> [OverlapEnd; 2] {
        self.accept_pair(seed);
        let ends = [-1, 1].map(|step| OverlapEnd { other_index, pair: self.follow_overlap(seed, step), step });
        self.state.aligned_end = ends[1].pair.new + 1;
        ends
    }

    /// `step` is 1 or -1. Returns the last pair.
    fn follow_overlap(&mut self, mut pair: EventPair, step: isize) -> EventPair {
        while let Some(next) = self.find_next_pair(pair, step) {
            // One equal event after a gap can be a coincidence, so the event after it must match too.
            let is_adjacent = next.other.abs_diff(pair.other) == 1;
            let is_last = self.get_next_index(next, step).is_none();
            if !is_adjacent && !is_last && self.find_next_pair(next, step).is_none() {
                break;
            }
            self.accept_pair(next);
            pair = next;
        }
        pair
    }

    fn get_next_index(&self, pair: EventPair, step: isize) -> Option<usize> {
        pair.new
            .checked_add_signed(step)
            .filter(|index| (self.state.aligned_end..self.sequence.hashes.len()).contains(index))
    }

    fn find_next_pair(&self, pair: EventPair, step: isize) -> Option<EventPair> {
        let new = self.get_next_index(pair, step)?;
        let identity = self.sequence.hashes[new].get_identity();
        let other_indexes =
            (1..=MAX_GAP_LENGTH as isize + 1).map_while(|distance| pair.other.checked_add_signed(distance * step));
        let other = other_indexes
            .take_while(|&index| self.state.is_used.get(index) == Some(&false))
            .find(|&index| self.other.hashes[index].get_identity() == identity)?;
        Some(EventPair { new, other })
    }

    fn accept_pair(&mut self, pair: EventPair) {
        self.state.is_used[pair.other] = true;
        self.duplicate_flags[pair.new] |= self.sequence.can_rely_on(self.other, pair);
    }
}
