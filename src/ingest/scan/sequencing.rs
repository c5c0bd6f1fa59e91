//! What a scan records for the detection of overlaps, and what it omits as a result.

use foldhash::{HashMap, HashSet};

use crate::common::event::Event;
use crate::common::time::Timestamp;
use crate::store::SourceId;
use crate::store::sequences::{EventHash, SequenceChunk};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReadKind {
    New,
    /// The events replace those of an earlier read.
    Replace,
    Resume,
    /// The first event replaces that of a partial line.
    ResumePartialLine,
}

/// The reading of one input's new lines.
pub struct FileRead {
    pub name: String,
    pub source_id: SourceId,
    pub start_offset: u64,
    pub kind: ReadKind,
    /// The logs that this input may be a partial copy of, and that no input contains any more.
    pub longer_source_ids: Vec<SourceId>,
}

#[derive(Default)]
pub struct OverlapPlan {
    /// By input name and block offset, the block's expected events, with the duplicates flagged.
    pub hashes_by_name: HashMap<String, HashMap<u64, Vec<EventHash>>>,
    /// The inputs that are partial copies of a longer log.
    pub copy_names: HashSet<String>,
}

impl OverlapPlan {
    /// Applies the result of a scan that made `reads`. Other inputs retain their entries, because of two equal
    /// files, either can be the one that is read.
    pub fn update_from(&mut self, plan: OverlapPlan, reads: &[FileRead]) {
        for read in reads {
            self.hashes_by_name.remove(&read.name);
        }
        self.hashes_by_name.extend(plan.hashes_by_name);
        self.copy_names.extend(plan.copy_names);
    }

    pub(super) fn create_recorder(&self, name: &str, source_id: SourceId, offset: u64) -> ChunkRecorder<'_> {
        let expected = self.hashes_by_name.get(name).and_then(|hashes_by_offset| hashes_by_offset.get(&offset));
        let hashes = Vec::with_capacity(TYPICAL_BLOCK_EVENT_COUNT);
        ChunkRecorder {
            expected_hashes: expected.map_or(&[], Vec::as_slice),
            chunk: SequenceChunk { source_id, offset, oldest: Timestamp::MAX, newest: Timestamp::MIN, hashes },
        }
    }
}

const TYPICAL_BLOCK_EVENT_COUNT: usize = 1024;

/// Hashes the events of one block.
pub(super) struct ChunkRecorder<'a> {
    expected_hashes: &'a [EventHash],
    pub chunk: SequenceChunk,
}

impl ChunkRecorder<'_> {
    /// Returns whether `event` is a duplicate. It is not if the file has changed since the plan was made.
    #[inline(always)]
    pub fn record_event(&mut self, event: &Event) -> bool {
        let hash = EventHash::from_event(event);
        let is_duplicate = self.expected_hashes.get(self.chunk.hashes.len()) == Some(&hash.with_duplicate_flag(true));
        self.chunk.hashes.push(hash.with_duplicate_flag(is_duplicate));
        self.chunk.oldest = self.chunk.oldest.min(event.timestamp);
        is_duplicate
    }
}
