//! Separates the equal lines of two servers at the joint of a concatenation.
//!
//! If one part ends where the other starts with a health check that both servers logged, the concatenation's one line
//! aligns with both servers' logs, and would account for two requests.

use std::collections::BTreeSet;

use super::{Aligner, SEED_SPAN};
use crate::ingest::overlap::EventPosition;
use crate::ingest::overlap::sequence::{CommonRun, EventPair, WINDOW_LENGTH, count_equal};

/// The number of equal lines that a joint can have.
const MAX_JOINT_LENGTH: usize = WINDOW_LENGTH - 1;
/// The number of occurrences of one window that are examined. The copy that stored an event is usually the oldest.
const MAX_COPY_COUNT: usize = 128;

/// The last pair of an overlap in one direction.
pub struct OverlapEnd {
    pub other_index: usize,
    pub pair: EventPair,
    /// 1 or -1, pointing out of the overlap.
    pub step: isize,
}

impl OverlapEnd {
    /// Returns the pair `distance` events inside the overlap.
    fn get_inner_pair(&self, distance: isize) -> Option<EventPair> {
        let offset = -distance * self.step;
        Some(EventPair {
            new: self.pair.new.checked_add_signed(offset)?,
            other: self.pair.other.checked_add_signed(offset)?,
        })
    }
}

impl Aligner {
    /// Clears the flags of the events at `end` that the other sequence's events do not account for.
    pub(super) fn unflag_joint(&self, index: usize, end: &OverlapEnd, duplicate_flags: &mut [bool]) {
        let hashes = &self.sequences[index].hashes;
        let other_hashes = self.sequences[end.other_index].get_resolved_hashes();
        let other_continues = end.pair.other.checked_add_signed(end.step).is_some_and(|next| next < other_hashes.len());
        if !other_continues {
            return;
        }
        for pair in (0..MAX_JOINT_LENGTH as isize).map_while(|distance| end.get_inner_pair(distance)) {
            let (Some(hash), Some(other_hash)) = (hashes.get(pair.new), other_hashes.get(pair.other)) else { return };
            if hash.get_identity() != other_hash.get_identity() || !self.is_contested(index, end.other_index, pair) {
                return;
            }
            duplicate_flags[pair.new] = false;
        }
    }

    /// Whether the one stored event for `pair` belongs to a third log, which diverges there from the one at `index`.
    fn is_contested(&self, index: usize, other_index: usize, pair: EventPair) -> bool {
        let position = EventPosition { sequence_index: other_index, event_index: pair.other };
        let is_divergent = |counterpart: EventPosition| {
            let third = &self.sequences[counterpart.sequence_index];
            let find_run = |sequence_index: usize, new| {
                CommonRun::from_seed(
                    &self.sequences[sequence_index],
                    third,
                    EventPair { new, other: counterpart.event_index },
                )
            };
            let run = find_run(index, pair.new);
            run.range.len() <= MAX_JOINT_LENGTH
                && run.measure_divergence() > 0
                && find_run(other_index, pair.other).is_overlap()
        };
        let mut counterparts = self.find_counterparts(position).into_iter();
        counterparts.any(|counterpart| counterpart.sequence_index != index && is_divergent(counterpart))
            && self.count_stored_copies(position) == 1
    }

    /// Returns the number of stored events among the one at `start`, its counterparts, their counterparts, and so on.
    fn count_stored_copies(&self, start: EventPosition) -> usize {
        let mut positions = BTreeSet::from([start]);
        let mut pending_positions = vec![start];
        while let Some(position) = pending_positions.pop() {
            let counterparts = self.find_counterparts(position).into_iter();
            pending_positions.extend(counterparts.filter(|&counterpart| positions.insert(counterpart)));
        }
        let get_hash = |position: EventPosition| self.sequences[position.sequence_index].hashes[position.event_index];
        positions.into_iter().map(get_hash).filter(|hash| !hash.is_duplicate()).count()
    }

    /// Returns the counterparts of an event in the sequences that have a common run through it.
    fn find_counterparts(
        &self,
        EventPosition { sequence_index, event_index }: EventPosition,
    ) -> BTreeSet<EventPosition> {
        let hashes = &self.sequences[sequence_index].hashes;
        let mut counterparts = BTreeSet::new();
        for window_index in event_index.saturating_sub(SEED_SPAN)..=event_index + SEED_SPAN {
            for occurrence in self.find_occurrences(sequence_index, window_index, MAX_COPY_COUNT) {
                let other_hashes = self.sequences[occurrence.sequence_index].get_resolved_hashes();
                let Some(counterpart) = (occurrence.event_index + event_index).checked_sub(window_index) else {
                    continue;
                };
                let span = &hashes[window_index.min(event_index)..=window_index.max(event_index)];
                let other_span = &other_hashes[occurrence.event_index.min(counterpart)..];
                if count_equal(span.iter(), other_span.iter()) == span.len() {
                    counterparts
                        .insert(EventPosition { sequence_index: occurrence.sequence_index, event_index: counterpart });
                }
            }
        }
        counterparts
    }
}
