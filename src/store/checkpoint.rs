//! How much of each log has been read. The serialized member names are a stored format.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::common::time::Timestamp;

/// Identifies the events of one log, or of one partial line, so that they can be deleted together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SourceId(pub(super) i64);

/// How much of one log has been read. A log is identified by its content, under any file name.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LogCheckpoint {
    #[serde(rename = "id")]
    pub source_id: SourceId,
    /// The hash of the content through its first data line. Different logs can share it.
    #[serde(rename = "head")]
    pub head_hash: u64,
    /// The number of bytes that `head_hash` covers, while the first data line is incomplete.
    #[serde(rename = "open_head", default, skip_serializing_if = "Option::is_none")]
    pub partial_head_length: Option<u32>,
    /// The number of bytes read, excluding `partial_line`.
    pub length: u64,
    #[serde(rename = "lines")]
    pub line_count: u64,
    /// Hashes of the content at geometrically increasing offsets, eight hex digits each.
    #[serde(rename = "marks")]
    pub window_hashes: String,
    /// The hash of the last bytes read, including `partial_line`.
    #[serde(rename = "end")]
    pub end_hash: u64,
    #[serde(rename = "tail", default, skip_serializing_if = "Option::is_none")]
    pub partial_line: Option<PartialLine>,
    /// The W3C `#Fields` header in effect at `length`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub header: Option<String>,
    /// Digests of the compressed files and S3 objects that were read to their end, and need not be opened again.
    #[serde(rename = "stamps", default, skip_serializing_if = "Vec::is_empty")]
    pub file_digests: Vec<u64>,
    pub newest: Timestamp,
    /// The time of the oldest event in `sequences`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oldest: Option<Timestamp>,
    /// Whether `sequences` has the events from the log's start. Version 0.1.0 recorded none.
    #[serde(rename = "hashed", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_fully_hashed: bool,
    /// The input that was last read. It only helps users to recognize the log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// A last line with no newline. Its event has its own source id, so that it can be replaced if the line grows.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct PartialLine {
    #[serde(rename = "id")]
    pub source_id: SourceId,
    pub length: u64,
}

impl SourceId {
    pub fn generate() -> SourceId {
        // Other programs read the manifest's numbers as doubles.
        SourceId(rand::random_range(1..1 << f64::MANTISSA_DIGITS))
    }
}

impl LogCheckpoint {
    /// Returns the ids that the log's events have.
    pub fn list_source_ids(&self) -> impl Iterator<Item = SourceId> + use<> {
        std::iter::once(self.source_id).chain(self.partial_line.map(|line| line.source_id))
    }

    /// Returns the number of bytes read, including `partial_line`.
    pub fn get_end_offset(&self) -> u64 {
        self.length + self.partial_line.map_or(0, |line| line.length)
    }
}

impl fmt::Display for SourceId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
