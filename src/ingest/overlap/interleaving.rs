//! Aligns two logs that have no long common run, because lines were merged by time, split, filtered or reordered.
//!
//! Within such an overlap, each event of one log, the subset, has an equal event in the other, the superset, near that
//! of its predecessor. The logs of separate servers each have events that the other lacks.

use std::collections::VecDeque;
use std::ops::Range;

use super::sequence::{
    ClassSet, EventPair, MAX_GAP_LENGTH, MONITOR_REQUEST_LIMIT, Sequence, count_equal, get_neighbors,
    has_distinct_requests,
};
use super::subset_probes::PROBE_LENGTH;
use crate::store::sequences::EventHash;

/// The distance in the superset between the counterparts of consecutive events.
const MAX_DISTANCE: usize = 2048;
/// The distance within which an event that another alignment flagged is preferred to a nearer, equal one.
const FLAGGED_EVENT_DISTANCE: usize = 32;
/// A seed in a common run of this length is left to the alignment of runs.
const LONG_RUN_LENGTH: usize = 512;
/// A busy server has an equal event for each popular request of another server, but seldom exactly one. So a stretch
/// is rejected if this many of the examined events have several.
const MAX_AMBIGUOUS_EVENTS: usize = 144;

/// The part that the sequence being aligned has in an overlap.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Subset,
    Superset,
}

/// Equal events, around which the sequence being aligned may be interleaved with another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct InterleavingSeed {
    pub role: Role,
    pub other_index: usize,
    pub subset_index: usize,
    pub superset_index: usize,
}

/// Consecutive events of the subset that all have a counterpart in the superset.
struct Stretch<'a> {
    subset: &'a [EventHash],
    superset: &'a [EventHash],
    /// An index in `subset`.
    start: usize,
    /// For each event from `start`, an index in `superset`.
    counterparts: VecDeque<u32>,
}

/// Returns the index nearest to `center` that has the event `hash` and that `is_available` accepts.
fn find_nearest_event(
    hashes: &[EventHash],
    hash: EventHash,
    center: usize,
    max_distance: usize,
    is_available: impl Fn(usize) -> bool,
) -> Option<usize> {
    let identity = hash.get_identity();
    let is_match =
        |index: usize| index < hashes.len() && hashes[index].get_identity() == identity && is_available(index);
    for distance in 0..=max_distance.min(hashes.len()) {
        if is_match(center + distance) {
            return Some(center + distance);
        }
        if distance <= center && is_match(center - distance) {
            return Some(center - distance);
        }
    }
    None
}

impl<'a> Stretch<'a> {
    /// The stretch does not start before `min_start`.
    fn from_seed(subset: &'a [EventHash], superset: &'a [EventHash], seed: InterleavingSeed, min_start: usize) -> Self {
        let mut is_used = vec![false; superset.len()];
        let mut take_counterpart = |center: &mut usize, &hash: &EventHash| {
            *center = find_nearest_event(superset, hash, *center, MAX_DISTANCE, |index| !is_used[index])?;
            is_used[*center] = true;
            Some(*center as u32)
        };
        let (before, after) = subset.split_at(seed.subset_index);
        let mut counterparts: VecDeque<_> = after.iter().scan(seed.superset_index, &mut take_counterpart).collect();
        let mut start = seed.subset_index;
        for counterpart in before[min_start..].iter().rev().scan(seed.superset_index, &mut take_counterpart) {
            counterparts.push_front(counterpart);
            start -= 1;
        }
        Stretch { subset, superset, start, counterparts }
    }

    fn get_range(&self) -> Range<usize> {
        self.start..self.start + self.counterparts.len()
    }

    fn get_counterpart(&self, subset_index: usize) -> usize {
        self.counterparts[subset_index - self.start] as usize
    }

    /// Whether more requests than a monitor sends have exactly one counterpart.
    fn is_overlap(&self) -> bool {
        if !has_distinct_requests(&self.subset[self.get_range()], MONITOR_REQUEST_LIMIT) {
            return false;
        }
        let mut classes = ClassSet::default();
        let mut ambiguous_count = 0;
        for index in self.get_range() {
            let hash = self.subset[index];
            if classes.contains(hash) {
                continue;
            }
            let neighbors = get_neighbors(self.superset, self.get_counterpart(index), MAX_DISTANCE);
            if neighbors.iter().filter(|other| other.get_identity() == hash.get_identity()).count() == 1 {
                classes.insert(hash);
            } else {
                ambiguous_count += 1;
            }
            if classes.count_classes() >= MONITOR_REQUEST_LIMIT || ambiguous_count >= MAX_AMBIGUOUS_EVENTS {
                break;
            }
        }
        classes.count_classes() >= MONITOR_REQUEST_LIMIT
    }

    /// Extends `range` to each end of the subset that the stretch reaches in short steps.
    fn extend_to_ends(&self, range: Range<usize>) -> Range<usize> {
        let has_short_steps = |mut indexes: Range<usize>| {
            indexes.all(|index| self.get_counterpart(index).abs_diff(self.get_counterpart(index + 1)) <= MAX_GAP_LENGTH)
        };
        let end = self.get_range().end;
        let reaches_start = self.start == 0 && has_short_steps(0..range.start);
        let reaches_end = end == self.subset.len() && has_short_steps(range.end - 1..end - 1);
        (if reaches_start { 0 } else { range.start })..(if reaches_end { end } else { range.end })
    }
}

/// Moves `seed` to the last event of its probe. Its first event can be a health check that was matched in another part
/// of a concatenation.
fn follow_probe(subset: &[EventHash], superset: &[EventHash], seed: InterleavingSeed) -> Option<InterleavingSeed> {
    let probe = subset.get(seed.subset_index..)?.first_chunk::<PROBE_LENGTH>()?;
    let find_counterpart = |center, &hash| find_nearest_event(superset, hash, center, MAX_DISTANCE, |_| true);
    let superset_index = probe.iter().try_fold(seed.superset_index, find_counterpart)?;
    Some(InterleavingSeed { subset_index: seed.subset_index + PROBE_LENGTH - 1, superset_index, ..seed })
}

fn is_in_long_run(subset: &[EventHash], superset: &[EventHash], seed: InterleavingSeed) -> bool {
    let (before, after) = subset.split_at(seed.subset_index);
    let (superset_before, superset_after) = superset.split_at(seed.superset_index);
    let backward_count = count_equal(before.iter().rev().take(LONG_RUN_LENGTH), superset_before.iter().rev());
    backward_count + count_equal(after.iter().take(LONG_RUN_LENGTH), superset_after.iter()) >= LONG_RUN_LENGTH
}

pub struct InterleavingAligner<'a> {
    sequence: &'a Sequence,
    duplicate_flags: &'a mut [bool],
    /// Each stored event of a subset accounts for a different event of `sequence`.
    is_claimed: Vec<bool>,
}

impl<'a> InterleavingAligner<'a> {
    /// `duplicate_flags` has the result of aligning the runs of `sequence`.
    pub fn new(sequence: &'a Sequence, duplicate_flags: &'a mut [bool]) -> Self {
        InterleavingAligner { sequence, duplicate_flags, is_claimed: vec![false; sequence.hashes.len()] }
    }

    /// `seeds` are sorted, have one role, and refer to `other`.
    pub fn align_with(&mut self, other: &Sequence, seeds: &[InterleavingSeed]) {
        let role = seeds[0].role;
        let (subset, superset) = match role {
            Role::Subset => (&self.sequence.hashes[..], other.get_resolved_hashes()),
            Role::Superset => (other.get_resolved_hashes(), &self.sequence.hashes[..]),
        };
        let mut examined_end = 0;
        for &seed in seeds {
            if seed.subset_index < examined_end {
                continue;
            }
            let Some(seed) = follow_probe(subset, superset, seed) else { continue };
            if is_in_long_run(subset, superset, seed) {
                continue;
            }
            let stretch = Stretch::from_seed(subset, superset, seed, examined_end);
            examined_end = stretch.get_range().end;
            if stretch.is_overlap() {
                self.flag_stretch(other, &stretch, role);
            }
        }
    }

    fn is_flagged(&self, index: usize) -> bool {
        index < self.sequence.new_start || self.duplicate_flags[index]
    }

    fn flag_stretch(&mut self, other: &Sequence, stretch: &Stretch, role: Role) {
        let sequence = self.sequence;
        // Returns the index of the event of `sequence` that `other` supplies.
        let find_supplied_event = |index: usize| match role {
            Role::Subset => {
                let pair = EventPair { new: index, other: stretch.get_counterpart(index) };
                sequence.can_rely_on(other, pair).then_some(index)
            }
            // If `other` omitted the event, the log that stored it accounts for it.
            Role::Superset => (!other.hashes[index].is_duplicate()).then(|| stretch.get_counterpart(index)),
        };
        let mut range = stretch.get_range();
        let unflagged_indexes = range.clone().filter_map(find_supplied_event).filter(|&index| !self.is_flagged(index));
        if !has_distinct_requests(unflagged_indexes.map(|index| &sequence.hashes[index]), MONITOR_REQUEST_LIMIT) {
            // The few events beyond a known overlap can match health checks in another part of a concatenation.
            let is_known = |&index: &usize| find_supplied_event(index).is_some_and(|index| self.is_flagged(index));
            let Some(first) = range.find(is_known) else { return };
            range = stretch.extend_to_ends(first..range.rfind(is_known).unwrap_or(first) + 1);
        }
        for index in range.filter(|&index| find_supplied_event(index).is_some()) {
            match role {
                Role::Subset => self.duplicate_flags[index] = true,
                Role::Superset => self.claim_counterpart(stretch, index),
            }
        }
    }

    /// Flags the counterpart of an event or, if another subset has claimed it, an equal event.
    fn claim_counterpart(&mut self, stretch: &Stretch, subset_index: usize) {
        let hashes = &self.sequence.hashes;
        let center = stretch.get_counterpart(subset_index);
        let is_unclaimed = |index: usize| !self.is_claimed[index];
        let is_preferred = |index: usize| is_unclaimed(index) && self.is_flagged(index);
        // Where the stretch jumps to another part of a concatenation, the right event is next to a neighbor's.
        let index = [subset_index, subset_index + 1, subset_index.saturating_sub(1)]
            .into_iter()
            .filter(|index| stretch.get_range().contains(index))
            .map(|index| stretch.get_counterpart(index))
            .find_map(|start| find_nearest_event(hashes, hashes[center], start, FLAGGED_EVENT_DISTANCE, is_preferred))
            .or_else(|| find_nearest_event(hashes, hashes[center], center, MAX_DISTANCE, is_unclaimed));
        if let Some(index) = index {
            self.is_claimed[index] = true;
            self.duplicate_flags[index] = true;
        }
    }
}
