//! The outcome of each line and file of a scan.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::common::time::Timestamp;
use crate::parse::{RejectionReason, format_excerpt};

const MAX_EXAMPLES_PER_REASON: usize = 3;

#[derive(Default)]
pub struct BlockStatistics {
    pub line_count: u64,
    pub event_count: u64,
    pub skipped_count: u64,
    /// The skipped lines whose events another log supplied.
    pub duplicate_count: u64,
    /// Both times include duplicates. `oldest` is set only if event hashes are recorded.
    pub oldest: Option<Timestamp>,
    pub newest: Timestamp,
    rejections: BTreeMap<RejectionReason, BlockRejections>,
}

#[derive(Default)]
struct BlockRejections {
    count: u64,
    /// By the line's index in the block.
    excerpts: BTreeMap<u64, String>,
}

impl BlockStatistics {
    pub fn record_rejection(&mut self, line_index: u64, reason: RejectionReason, line: &[u8]) {
        let rejections = self.rejections.entry(reason).or_default();
        rejections.count += 1;
        if rejections.excerpts.len() < MAX_EXAMPLES_PER_REASON {
            rejections.excerpts.insert(line_index, format_excerpt(line));
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct RejectedLine {
    pub reason: RejectionReason,
    pub file: String,
    /// One-based.
    pub line: u64,
    pub excerpt: String,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnreadFile {
    pub name: String,
    pub reason: String,
}

impl fmt::Display for UnreadFile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} was not read: {}", self.name, self.reason)
    }
}

/// The serialized fields are documented members of the JSON output.
#[derive(Debug, Default, Serialize)]
pub struct ScanStatistics {
    pub lines: u64,
    pub events: u64,
    pub rejected: u64,
    pub skipped: u64,
    /// Partial lines that an earlier run counted, and this one read again.
    pub replaced: u64,
    /// Partial lines that do not parse yet.
    pub waiting: u64,
    pub reasons: BTreeMap<RejectionReason, u64>,
    pub examples: Vec<RejectedLine>,
    pub files_read: u64,
    pub files_unchanged: u64,
    /// By format name, the number of files read.
    pub formats: BTreeMap<&'static str, u64>,
    /// The skipped lines whose events another log supplied.
    #[serde(skip)]
    pub duplicates: u64,
    /// Files that failed before any event was consumed.
    #[serde(skip)]
    pub unread_files: Vec<UnreadFile>,
    /// Files that failed while being parsed. The consumers may hold invalid events from them.
    #[serde(skip)]
    pub corrupt_files: Vec<UnreadFile>,
    /// The names of compressed files that end before their trailer.
    #[serde(skip)]
    pub truncated_files: Vec<String>,
    #[serde(skip)]
    pub newest: Option<Timestamp>,
}

impl ScanStatistics {
    /// `blocks` are in file order, and the first starts at `first_line_number`.
    pub fn add_file(&mut self, name: &str, format: &'static str, first_line_number: u64, blocks: Vec<BlockStatistics>) {
        self.files_read += 1;
        *self.formats.entry(format).or_default() += 1;
        let mut line_number = first_line_number;
        for block in blocks {
            for (reason, rejections) in block.rejections {
                self.rejected += rejections.count;
                *self.reasons.entry(reason).or_default() += rejections.count;
                for (index, excerpt) in rejections.excerpts {
                    self.examples.push(RejectedLine { reason, file: name.into(), line: line_number + index, excerpt });
                }
            }
            if block.event_count > 0 {
                self.newest = self.newest.max(Some(block.newest));
            }
            self.events += block.event_count;
            self.skipped += block.skipped_count;
            self.duplicates += block.duplicate_count;
            self.lines += block.line_count;
            line_number += block.line_count;
        }
        self.examples.sort();
        let groups = self.examples.chunk_by(|left, right| left.reason == right.reason);
        self.examples = groups.flat_map(|group| group.iter().take(MAX_EXAMPLES_PER_REASON)).cloned().collect();
    }

    /// Excludes the lines that an earlier run reported, so that all runs' events sum to the store's.
    pub fn subtract_replaced_lines(&mut self) {
        let duplicate_count = self.replaced.min(self.events);
        self.events -= duplicate_count;
        self.lines -= duplicate_count;
    }
}
