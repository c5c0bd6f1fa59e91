//! The report of a load, as `--json` prints it.

use foldhash::HashMap;
use serde::Serialize;

use super::auxiliary::BloomReport;
use super::outcome::{Outcome, OutcomeCounts};
use crate::config::RedisConfig;
use crate::redis::backend::NodeStatus;

const MAX_HISTOGRAM_BINS: i64 = 48;
/// A plan with fewer keys may have no rows by chance.
const MIN_KEYS_FOR_ABSENCE_WARNING: u64 = 20;

#[derive(Debug, Default, Serialize)]
pub struct LoadReport {
    pub generation: Option<u64>,
    pub dry_run: bool,
    pub planned: u64,
    #[serde(flatten)]
    pub outcomes: OutcomeCounts,
    /// The size of the loaded keys and values.
    pub bytes: u64,
    pub pinned: u64,
    pub unpinned: u64,
    /// The number of keys that Redis evicted during a load that has an `eviction_budget`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evicted: Option<u64>,
    /// The share of expected requests that are for planned keys.
    pub planned_coverage: Option<f64>,
    /// The share of expected requests that are for planned keys that Redis now has.
    pub coverage: Option<f64>,
    #[serde(rename = "slowed_seconds")]
    pub paused_seconds: f64,
    pub expiries: ExpiryHistogram,
    pub shards: Vec<ShardReport>,
    pub filters: Vec<BloomReport>,
    /// The hottest keys of a dry run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub keys: Vec<KeyReport>,
    pub big_keys: Vec<KeyReport>,
    pub notes: Vec<String>,
    #[serde(rename = "attention")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct KeyReport {
    #[serde(skip)]
    pub rank: u32,
    pub key: String,
    pub bytes: usize,
    /// `None` for a key that never expires.
    pub ttl_seconds: Option<i64>,
    pub outcome: Outcome,
}

#[derive(Debug, Serialize)]
pub struct ShardReport {
    pub master: String,
    pub keys: u64,
    /// The master's share of the requests expected for the planned keys.
    pub share: f64,
}

/// The number of keys that expire in each second since the epoch.
pub type ExpiryCounts = HashMap<i64, u64>;

#[derive(Debug, Default, Serialize)]
pub struct ExpiryHistogram {
    pub busiest_second: u64,
    pub busiest_second_without_jitter: u64,
    /// The start of the first bin, in seconds since the epoch.
    pub first: i64,
    pub bin_seconds: i64,
    pub bins: Vec<u64>,
}

impl ExpiryHistogram {
    pub fn from_counts(with_jitter: &ExpiryCounts, without_jitter: &ExpiryCounts) -> ExpiryHistogram {
        let (Some(&first), Some(&last)) = (with_jitter.keys().min(), with_jitter.keys().max()) else {
            return ExpiryHistogram::default();
        };
        let bin_seconds = (last - first) / MAX_HISTOGRAM_BINS + 1;
        let get_bin_index = |second: i64| ((second - first) / bin_seconds) as usize;
        let mut bins = vec![0; get_bin_index(last) + 1];
        for (&second, key_count) in with_jitter {
            bins[get_bin_index(second)] += key_count;
        }
        let get_peak = |counts: &ExpiryCounts| counts.values().copied().max().unwrap_or(0);
        ExpiryHistogram {
            busiest_second: get_peak(with_jitter),
            busiest_second_without_jitter: get_peak(without_jitter),
            first,
            bin_seconds,
            bins,
        }
    }
}

/// Why a load ended early without an error.
pub struct Interruptions {
    pub is_lock_lost: bool,
    pub is_stopped: bool,
    /// A description of the memory limits that rejected entries.
    pub memory_limits: String,
    /// Up to this many keys may lack memory without a warning.
    pub tail_key_count: u64,
}

impl LoadReport {
    /// Adds what follows from the statuses of the masters before and after the load.
    pub(super) fn add_server_diagnostics(&mut self, config: &RedisConfig, before: &[NodeStatus], after: &[NodeStatus]) {
        let is_replaced = |earlier: &NodeStatus| after.iter().all(|later| later.run_id != earlier.run_id);
        if before.iter().filter(|status| status.run_id.is_some()).any(is_replaced) {
            let warning = "a Redis master restarted or failed over during the load, and may have lost keys: load again";
            self.warnings.push(warning.into());
        }
        if config.eviction_budget_bytes > 0 && !self.dry_run {
            let count_evictions =
                |statuses: &[NodeStatus]| statuses.iter().map(|status| status.evicted_key_count).sum::<i64>();
            let evicted_count = (count_evictions(after) - count_evictions(before)).max(0) as u64;
            self.evicted = Some(evicted_count);
            if evicted_count > 0 {
                self.notes
                    .push(format!("Redis evicted {evicted_count} keys during the load (`redis.eviction_budget`)"));
            }
        }
    }

    /// Adds the warnings and notes that follow from the outcome counts.
    pub(super) fn add_diagnostics(&mut self, interruptions: Interruptions) {
        let counts = self.outcomes;
        let planned_count = self.planned;
        let format_coverage = |share: f64| format!("; the loaded keys cover {:.1}% of the requests", 100.0 * share);
        let coverage = self.coverage.map(format_coverage).unwrap_or_default();
        let warnings = &mut self.warnings;
        if counts[Outcome::OutOfMemory] > 0 {
            let is_within_tail = counts[Outcome::OutOfMemory] <= interruptions.tail_key_count;
            let messages = if is_within_tail { &mut self.notes } else { &mut *warnings };
            messages.push(format!(
                "skipped {} of {planned_count} keys for lack of memory in Redis: {}{coverage}",
                counts[Outcome::OutOfMemory],
                interruptions.memory_limits
            ));
        }
        let remaining_count = counts[Outcome::NotReached] + counts[Outcome::Unverified];
        if interruptions.is_lock_lost {
            warnings.push(format!(
                "the lock was lost, so the load stopped with {remaining_count} keys remaining{coverage}"
            ));
        }
        if interruptions.is_stopped && remaining_count > 0 {
            warnings.push(format!(
                "the load was stopped with {remaining_count} keys remaining for the next load{coverage}"
            ));
        }
        if is_verification_failing(&counts) {
            warnings.push(format!(
                "{} rows differed on the second read: SQL with NOW(), RAND() or rows in no fixed order never verifies, \
                 nor does a lagging replica",
                counts[Outcome::Changed]
            ));
        }
        let rowless_count = counts[Outcome::Absent] + counts[Outcome::Invalid];
        if planned_count >= MIN_KEYS_FOR_ABSENCE_WARNING && rowless_count == planned_count {
            warnings.push("no planned id has a row: check `match` against `sql`".into());
        }
        if counts[Outcome::TooLarge] > 0 {
            self.notes.push(format!("skipped {} keys whose values exceed `load.max_value`", counts[Outcome::TooLarge]));
        }
    }
}

/// Whether every row changed between the two reads, or over 90% did with a margin of 20 rows.
fn is_verification_failing(counts: &OutcomeCounts) -> bool {
    let verified_count = counts[Outcome::Written] + counts[Outcome::Renewed] + counts[Outcome::Replaced];
    let max_changed_count = if verified_count == 0 { 0 } else { 9 * verified_count + 20 };
    counts[Outcome::Changed] > max_changed_count
}
