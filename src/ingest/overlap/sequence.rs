//! One log's event hashes, and the rules that tell an overlap from requests that two servers both received.

use std::cell::OnceCell;
use std::ops::Range;

use foldhash::HashMap;

use crate::ingest::scan::ReadKind;
use crate::store::sequences::EventHash;

/// The length of the shortest common run that is examined.
pub const WINDOW_LENGTH: usize = 4;
/// The number of consecutive events that may have been erased from an overlap.
pub const MAX_GAP_LENGTH: usize = 16;
/// A common run with fewer different requests proves little: separate servers log the same health checks.
pub const MIN_DISTINCT_REQUESTS: u32 = 10;
/// The same, for a run that ends one log and starts the other.
const MIN_CHAINED_REQUESTS: u32 = 3;
/// A monitor is assumed to send fewer different requests, by their classes.
pub const MONITOR_REQUEST_LIMIT: u32 = 40;
/// The number of different requests that have about `MONITOR_REQUEST_LIMIT` classes.
const MONITOR_ROUND_LIMIT: usize = 48;
/// The number of consecutive requests that are compared, without their times, to detect recurrence.
const PATTERN_LENGTH: usize = 8;
/// The distance within which the requests of a short run must not recur.
const RECURRENCE_DISTANCE: usize = 4096;

/// A set of request classes.
#[derive(Default, Clone, Copy, PartialEq)]
pub struct ClassSet(u128);

impl ClassSet {
    fn from_hashes(hashes: &[EventHash]) -> ClassSet {
        let mut classes = ClassSet::default();
        hashes.iter().for_each(|&hash| classes.insert(hash));
        classes
    }

    pub fn insert(&mut self, hash: EventHash) {
        self.0 |= 1 << hash.get_request_class();
    }

    pub fn contains(self, hash: EventHash) -> bool {
        self.0 & 1 << hash.get_request_class() != 0
    }

    pub fn count_classes(self) -> u32 {
        self.0.count_ones()
    }
}

pub fn has_distinct_requests<'h>(hashes: impl IntoIterator<Item = &'h EventHash>, min_count: u32) -> bool {
    let mut classes = ClassSet::default();
    hashes.into_iter().any(|&hash| {
        classes.insert(hash);
        classes.count_classes() >= min_count
    })
}

/// Packs the request classes of at most 8 events.
fn pack_pattern(window: &[EventHash]) -> u64 {
    window.iter().fold(0, |packed, hash| packed << 8 | u64::from(hash.get_request_class()))
}

pub fn count_equal<'h>(left: impl Iterator<Item = &'h EventHash>, right: impl Iterator<Item = &'h EventHash>) -> usize {
    left.zip(right).take_while(|(left, right)| left.get_identity() == right.get_identity()).count()
}

/// Returns the hashes within `distance` of `index`.
pub fn get_neighbors(hashes: &[EventHash], index: usize, distance: usize) -> &[EventHash] {
    &hashes[index.saturating_sub(distance)..hashes.len().min(index + distance + 1)]
}

/// The indexes of equal events in the sequence that is being aligned and in another.
#[derive(Clone, Copy)]
pub struct EventPair {
    pub new: usize,
    pub other: usize,
}

/// One log's events.
pub struct Sequence {
    pub hashes: Vec<EventHash>,
    /// The index of the first event that this scan read.
    pub new_start: usize,
    /// The number of events that other sequences are compared with: all, once the duplicates are marked.
    pub resolved_length: usize,
    /// `None` if this scan read nothing of the log.
    pub read_kind: Option<ReadKind>,
    /// The number of occurrences of each pattern of `PATTERN_LENGTH` requests.
    pattern_counts: OnceCell<HashMap<u64, u32>>,
    classes: OnceCell<ClassSet>,
}

impl Sequence {
    /// The last `new_count` of `hashes` are new.
    pub fn new(hashes: Vec<EventHash>, new_count: usize, read_kind: Option<ReadKind>) -> Sequence {
        let new_start = hashes.len() - new_count;
        Sequence {
            hashes,
            new_start,
            resolved_length: new_start,
            read_kind,
            pattern_counts: OnceCell::new(),
            classes: OnceCell::new(),
        }
    }

    pub fn get_new_hashes(&self) -> &[EventHash] {
        &self.hashes[self.new_start..]
    }

    pub fn get_resolved_hashes(&self) -> &[EventHash] {
        &self.hashes[..self.resolved_length]
    }

    fn get_classes(&self) -> ClassSet {
        *self.classes.get_or_init(|| ClassSet::from_hashes(&self.hashes))
    }

    /// Returns the events in `range` that are in no pattern which the log has more than once.
    fn list_nonrecurring_events(&self, range: Range<usize>) -> Vec<EventHash> {
        let pattern_counts = self.pattern_counts.get_or_init(|| {
            let mut counts = HashMap::<u64, u32>::default();
            for window in self.hashes.windows(PATTERN_LENGTH) {
                *counts.entry(pack_pattern(window)).or_default() += 1;
            }
            counts
        });
        let hashes = &self.hashes[range];
        let mut events = Vec::new();
        let mut recurring_end = 0;
        for (index, &hash) in hashes.iter().enumerate() {
            let window = hashes.get(index..index + PATTERN_LENGTH);
            if window.is_some_and(|window| pattern_counts[&pack_pattern(window)] > 1) {
                recurring_end = index + PATTERN_LENGTH;
            }
            if index >= recurring_end {
                events.push(hash);
            }
        }
        events
    }

    /// Whether the event of `pair` stays stored if this log omits it. If `other` omitted its event, the stored copy
    /// may be the one that this scan deletes.
    pub fn can_rely_on(&self, other: &Sequence, pair: EventPair) -> bool {
        let is_replacement = self.read_kind == Some(ReadKind::Replace)
            || self.read_kind == Some(ReadKind::ResumePartialLine) && pair.new == self.new_start;
        !other.hashes[pair.other].is_duplicate() || !is_replacement || other.read_kind == Some(ReadKind::Replace)
    }
}

/// The numbers of a log's events before and after a run.
#[derive(Clone, Copy)]
struct Margins {
    before: usize,
    after: usize,
}

/// A maximal run of equal events in a sequence and in the resolved part of another.
pub struct CommonRun<'a> {
    sequence: &'a Sequence,
    other: &'a Sequence,
    /// Indexes in `sequence`.
    pub range: Range<usize>,
    margins: Margins,
    other_margins: Margins,
}

impl<'a> CommonRun<'a> {
    pub fn from_seed(sequence: &'a Sequence, other: &'a Sequence, seed: EventPair) -> CommonRun<'a> {
        let (before, after) = sequence.hashes.split_at(seed.new);
        let (other_before, other_after) = other.get_resolved_hashes().split_at(seed.other);
        let backward_count = count_equal(before.iter().rev(), other_before.iter().rev());
        let forward_count = count_equal(after.iter(), other_after.iter());
        CommonRun {
            sequence,
            other,
            range: seed.new - backward_count..seed.new + forward_count,
            margins: Margins { before: before.len() - backward_count, after: after.len() - forward_count },
            other_margins: Margins {
                before: other_before.len() - backward_count,
                after: other_after.len() - forward_count,
            },
        }
    }

    fn get_hashes(&self) -> &'a [EventHash] {
        &self.sequence.hashes[self.range.clone()]
    }

    /// Returns the number of events that both logs have beyond one end of the run. The larger of the two ends counts.
    pub fn measure_divergence(&self) -> usize {
        let before = self.margins.before.min(self.other_margins.before);
        before.max(self.margins.after.min(self.other_margins.after))
    }

    /// Whether the run is one series of lines in both logs, and not a series of requests that each server received.
    pub fn is_overlap(&self) -> bool {
        let hashes = self.get_hashes();
        if has_distinct_requests(hashes, MONITOR_REQUEST_LIMIT) {
            return true;
        }
        if !has_distinct_requests(hashes, MIN_DISTINCT_REQUESTS) {
            return self.is_short_chain();
        }
        if self.is_trim_of_cycle() {
            return true;
        }
        let other_start = self.other_margins.before;
        let events = std::cmp::min_by_key(
            self.sequence.list_nonrecurring_events(self.range.clone()),
            self.other.list_nonrecurring_events(other_start..other_start + hashes.len()),
            Vec::len,
        );
        // One round of a monitor does not recur, but each server has its own requests next to it.
        let can_be_one_round = events.len() < MONITOR_ROUND_LIMIT && self.measure_divergence() > MAX_GAP_LENGTH;
        has_distinct_requests(&events, MIN_DISTINCT_REQUESTS) && !can_be_one_round
    }

    /// Whether the run starts a log, and neither log has another request that would show a separate server.
    fn is_trim_of_cycle(&self) -> bool {
        let is_at_start = self.margins.before.min(self.other_margins.before) <= MAX_GAP_LENGTH;
        let classes = ClassSet::from_hashes(self.get_hashes());
        is_at_start && classes == self.sequence.get_classes() && classes == self.other.get_classes()
    }

    /// Whether the run ends one log and starts the other, with a series of requests that neither log repeats nearby.
    fn is_short_chain(&self) -> bool {
        let is_chained = |first: Margins, second: Margins| first.before > 0 && first.after == 0 && second.before == 0;
        if self.range.len() >= MONITOR_ROUND_LIMIT
            || !is_chained(self.margins, self.other_margins) && !is_chained(self.other_margins, self.margins)
        {
            return false;
        }
        let neighborhoods = [
            get_neighbors(&self.sequence.hashes, self.margins.before, RECURRENCE_DISTANCE),
            get_neighbors(self.other.get_resolved_hashes(), self.other_margins.before, RECURRENCE_DISTANCE),
        ];
        self.get_hashes().windows(WINDOW_LENGTH).any(|window| {
            let pattern = pack_pattern(window);
            let occurs_once = |hashes: &&[EventHash]| {
                hashes.windows(WINDOW_LENGTH).filter(|other| pack_pattern(other) == pattern).count() == 1
            };
            has_distinct_requests(window, MIN_CHAINED_REQUESTS) && neighborhoods.iter().all(occurs_once)
        })
    }
}
