//! One row of the `runs` table. The serialized names are stored, and `status --json` prints them.
//!
//! Notes and examples can quote log lines, so these types have no field for them.

use chrono::{DateTime, Utc};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::common::error::ExitStatus;
use crate::config::RankingMethod;
use crate::store::Skew;

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct RunRecord {
    #[serde(rename = "started")]
    pub start_time: DateTime<Utc>,
    #[serde(rename = "seconds")]
    pub duration_seconds: f64,
    pub command: String,
    pub host: String,
    pub job_digest: String,
    pub generation: Option<u64>,
    pub outcome: RunOutcome,
    pub counts: StageCounts,
    /// The first line of the error.
    pub error: Option<String>,
}

impl RunRecord {
    /// Whether `stage`, which produced a report, completed. A `run` loads even after an earlier stage has failed.
    pub fn has_completed_stage(&self, stage: &str) -> bool {
        self.outcome.is_completed() || self.counts.failed_stage.as_ref().is_some_and(|failed| failed != stage)
    }

    /// Returns the keys of `Manifest::last_run_paths` for which this record replaces earlier ones.
    pub(super) fn list_index_keys(&self) -> Vec<String> {
        let StageCounts { ingest, rank, load, replay, .. } = &self.counts;
        let mut keys = vec![format!("command {}", self.command)];
        let stages = [
            ("ingest", ingest.is_some()),
            ("rank", rank.is_some()),
            ("load", load.is_some()),
            ("replay", replay.is_some()),
        ];
        for (stage, has_report) in stages {
            keys.extend(has_report.then(|| format!("stage {stage}")));
            keys.extend((has_report && self.has_completed_stage(stage)).then(|| format!("completed {stage}")));
        }
        keys
    }
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
#[serde(into = "&'static str")]
pub enum RunOutcome {
    /// Passed to the `before` hook, and never stored.
    #[default]
    #[strum(serialize = "running")]
    Running,
    #[strum(serialize = "ok")]
    Success,
    #[strum(serialize = "attention")]
    Warning,
    #[strum(serialize = "locked")]
    LockHeld,
    #[strum(serialize = "failed")]
    Failure,
}

impl RunOutcome {
    /// Whether every stage completed, with or without warnings.
    pub fn is_completed(self) -> bool {
        matches!(self, RunOutcome::Success | RunOutcome::Warning)
    }

    /// The record does not distinguish a usage error from any other failure.
    pub fn to_exit_status(self) -> Option<ExitStatus> {
        match self {
            RunOutcome::Running => None,
            RunOutcome::Success => Some(ExitStatus::Success),
            RunOutcome::Warning => Some(ExitStatus::Warning),
            RunOutcome::LockHeld => Some(ExitStatus::LockHeld),
            RunOutcome::Failure => Some(ExitStatus::Failure),
        }
    }
}

impl From<ExitStatus> for RunOutcome {
    fn from(status: ExitStatus) -> RunOutcome {
        match status {
            ExitStatus::Success => RunOutcome::Success,
            ExitStatus::Warning => RunOutcome::Warning,
            ExitStatus::LockHeld => RunOutcome::LockHeld,
            ExitStatus::Failure | ExitStatus::Usage => RunOutcome::Failure,
        }
    }
}

/// The JSON in the `counts` column. A stage is `None` unless it produced a report.
///
/// A field added to any of these types must be an `Option` or have `#[serde(default)]`, because stored records lack it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StageCounts {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ingest: Option<IngestCounts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<RankCounts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<LoadCounts>,
    /// The last stage that failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_stage: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replay: Option<ReplayCounts>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplayCounts {
    pub generation: Option<u64>,
    #[serde(rename = "planned")]
    pub planned_url_count: u64,
    #[serde(rename = "outcomes")]
    pub urls_by_outcome: IndexMap<String, u64>,
    #[serde(rename = "slowed_seconds")]
    pub throttled_seconds: f64,
    #[serde(rename = "seconds")]
    pub duration_seconds: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct IngestCounts {
    #[serde(rename = "lines")]
    pub line_count: u64,
    #[serde(rename = "events")]
    pub event_count: u64,
    #[serde(rename = "rejected")]
    pub rejected_line_count: u64,
    #[serde(rename = "skipped")]
    pub skipped_line_count: u64,
    /// Partial last lines that an earlier run counted, and this run read again.
    #[serde(rename = "replaced")]
    pub replaced_line_count: u64,
    /// Partial last lines that do not parse yet.
    #[serde(rename = "waiting")]
    pub pending_line_count: u64,
    #[serde(rename = "reasons")]
    pub rejections_by_reason: IndexMap<String, u64>,
    #[serde(rename = "files_read")]
    pub read_file_count: u64,
    #[serde(rename = "files_unchanged")]
    pub unchanged_file_count: u64,
    #[serde(rename = "formats")]
    pub files_by_format: IndexMap<String, u64>,
    #[serde(rename = "files_refused")]
    pub refused_file_count: u64,
    /// The events that `retain` deleted, if any.
    #[serde(rename = "expired", skip_serializing_if = "Option::is_none")]
    pub expired_event_count: Option<u64>,
    #[serde(rename = "matched")]
    pub matches_by_cache: IndexMap<String, u64>,
    #[serde(rename = "newest_event")]
    pub newest_event_time: Option<DateTime<Utc>>,
    #[serde(rename = "seconds")]
    pub duration_seconds: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RankCounts {
    pub generation: u64,
    pub method: RankingMethod,
    /// Set for a trial plan.
    pub until: Option<DateTime<Utc>>,
    #[serde(rename = "periods_ranked")]
    pub ranked_period_count: u64,
    #[serde(rename = "planned")]
    pub planned_id_count: u64,
    pub caches: Vec<CacheCounts>,
    #[serde(rename = "seconds")]
    pub duration_seconds: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CacheCounts {
    #[serde(rename = "cache")]
    pub cache_name: String,
    /// The newest complete period, which `skew` describes.
    pub period: Option<String>,
    #[serde(flatten)]
    pub skew: Skew,
    #[serde(rename = "planned")]
    pub planned_id_count: u64,
    /// As the report has it, including `null`. Records of version 0.1.0 have no such member.
    #[serde(default, deserialize_with = "deserialize_present", skip_serializing_if = "Option::is_none")]
    pub savings: Option<serde_json::Value>,
    pub backtested_coverage: Option<f64>,
    pub last_plan_coverage: Option<f64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LoadCounts {
    pub generation: Option<u64>,
    #[serde(rename = "dry_run")]
    pub is_dry_run: bool,
    #[serde(rename = "planned")]
    pub planned_key_count: u64,
    #[serde(flatten)]
    pub keys_by_outcome: KeyOutcomeCounts,
    #[serde(rename = "bytes")]
    pub byte_count: u64,
    #[serde(rename = "pinned")]
    pub pinned_key_count: u64,
    #[serde(rename = "unpinned")]
    pub unpinned_key_count: u64,
    pub planned_coverage: Option<f64>,
    pub coverage: Option<f64>,
    #[serde(rename = "slowed_seconds")]
    pub throttled_seconds: f64,
    pub expiries: ExpiryCounts,
    pub shards: Vec<ShardCounts>,
    #[serde(rename = "filters")]
    pub bloom_filters: Vec<BloomFilterCounts>,
    #[serde(rename = "seconds")]
    pub duration_seconds: f64,
}

/// The number of planned keys with each outcome.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyOutcomeCounts {
    pub written: u64,
    pub renewed: u64,
    pub replaced: u64,
    #[serde(rename = "marked")]
    pub negative_cached: u64,
    #[serde(rename = "kept")]
    pub skipped: u64,
    pub absent: u64,
    pub removed: u64,
    pub changed: u64,
    pub invalidated: u64,
    pub duplicate: u64,
    pub invalid: u64,
    #[serde(rename = "too_big")]
    pub too_large: u64,
    #[serde(rename = "no_room")]
    pub out_of_memory: u64,
    pub unverified: u64,
    pub not_reached: u64,
}

/// A histogram of the times at which the loaded keys expire.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ExpiryCounts {
    #[serde(rename = "busiest_second")]
    pub peak_per_second: u64,
    #[serde(rename = "busiest_second_without_jitter")]
    pub peak_per_second_without_jitter: u64,
    /// The start of `bins[0]`.
    #[serde(rename = "first")]
    pub start_epoch_seconds: i64,
    pub bin_seconds: i64,
    pub bins: Vec<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ShardCounts {
    #[serde(rename = "master")]
    pub master_address: String,
    #[serde(rename = "keys")]
    pub key_count: u64,
    /// The fraction of the planned keys' expected requests. JSON represents a NaN as `null`.
    #[serde(rename = "share")]
    pub request_share: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BloomFilterCounts {
    pub key: String,
    #[serde(rename = "ids")]
    pub id_count: u64,
    #[serde(rename = "bytes")]
    pub byte_count: u64,
}

fn deserialize_present<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<serde_json::Value>, D::Error> {
    serde_json::Value::deserialize(input).map(Some)
}
