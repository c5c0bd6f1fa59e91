//! The result of a load for each planned key.

use std::ops::{Index, IndexMut};

use serde::{Serialize, Serializer};
use strum::{EnumCount, EnumIter, EnumMessage, IntoEnumIterator, IntoStaticStr};

/// Converts to the `&str` that names it in JSON and in metrics.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, EnumCount, EnumIter, EnumMessage, IntoStaticStr)]
#[serde(into = "&'static str")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    #[strum(message = "written")]
    Written,
    #[strum(message = "renewed")]
    Renewed,
    #[strum(message = "replaced")]
    Replaced,
    #[strum(serialize = "marked", message = "marked absent")]
    NegativeCached,
    #[strum(serialize = "kept", message = "left to the application")]
    Skipped,
    #[strum(message = "not in the database")]
    Absent,
    #[strum(message = "removed, as their rows were deleted")]
    Removed,
    #[strum(message = "changed between the two reads")]
    Changed,
    #[strum(message = "deleted or rewritten meanwhile")]
    Invalidated,
    #[strum(message = "the same key as another id's")]
    Duplicate,
    #[strum(message = "with no valid key or value")]
    Invalid,
    #[strum(serialize = "too_big", message = "over `max_value`")]
    TooLarge,
    #[strum(serialize = "no_room", message = "over the memory budget")]
    OutOfMemory,
    #[strum(message = "unverified")]
    Unverified,
    #[strum(message = "not reached")]
    NotReached,
}

impl Outcome {
    /// Returns the words that follow a key count in a summary.
    pub fn get_description(self) -> &'static str {
        self.get_message().unwrap_or(self.into())
    }

    /// Whether the key has this load's value afterwards.
    pub fn is_loaded(self) -> bool {
        matches!(self, Outcome::Written | Outcome::Renewed | Outcome::Replaced | Outcome::NegativeCached)
    }

    /// Whether the key has any value afterwards.
    pub fn is_cached(self) -> bool {
        self.is_loaded() || matches!(self, Outcome::Skipped | Outcome::Duplicate)
    }
}

/// The outcome of the entry at `entry_index` in a batch.
#[derive(Debug, Clone, Copy)]
pub struct EntryOutcome {
    pub entry_index: usize,
    pub outcome: Outcome,
}

/// The number of keys with each outcome.
#[derive(Debug, Default, Clone, Copy)]
pub struct OutcomeCounts([u64; Outcome::COUNT]);

impl OutcomeCounts {
    pub fn get_total(&self) -> u64 {
        self.0.iter().sum()
    }
}

impl Index<Outcome> for OutcomeCounts {
    type Output = u64;

    fn index(&self, outcome: Outcome) -> &u64 {
        &self.0[outcome as usize]
    }
}

impl IndexMut<Outcome> for OutcomeCounts {
    fn index_mut(&mut self, outcome: Outcome) -> &mut u64 {
        &mut self.0[outcome as usize]
    }
}

impl Serialize for OutcomeCounts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(Outcome::iter().map(|outcome| (outcome, self[outcome])))
    }
}
