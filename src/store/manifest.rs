//! The list of a store's files and checkpoints. A file is part of the store once a manifest lists it.
//!
//! The serialized member names are a stored format, which the Spark job also reads.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context, Result, bail};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::checkpoint::{LogCheckpoint, SourceId};
use super::integrity::format_checksum;
use super::sequences::SequenceFile;
use crate::common::number_format::{format_count, format_percent};
use crate::common::time::Timestamp;
use crate::config::{CutoffRule, Parameter, RankingMethod};

pub const FORMAT_VERSION: u32 = 1;
pub const MANIFEST_FILE_NAME: &str = "manifest.json";
/// Starts the manifest's last member, which is the checksum of all bytes before this text.
const CHECKSUM_PREFIX: &[u8] = b",\"manifest_checksum\":\"";

#[derive(Debug, Clone, Copy, thiserror::Error)]
pub enum ManifestDefect {
    #[error("there are tables but no manifest.json: restore that file, or run `preheat repair`")]
    Missing,
    #[error("manifest.json is corrupt: run `preheat repair`")]
    Corrupt,
    #[error("manifest.json is older than the data files: run `preheat repair`")]
    Outdated,
}

impl ManifestDefect {
    pub fn get_description(self) -> &'static str {
        match self {
            ManifestDefect::Missing => "was missing",
            ManifestDefect::Corrupt => "was corrupt",
            ManifestDefect::Outdated => "was older than the data files",
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    /// Incremented by each commit.
    pub version: u64,
    /// Random ids of the latest commits to S3, so that a writer that lost a reply can tell whether it committed.
    #[serde(rename = "commits")]
    pub commit_ids: Vec<String>,
    pub events: Vec<EventFile>,
    /// Sorted by cache and period.
    pub counts: Vec<CountFile>,
    pub hot: Vec<HotFile>,
    pub generations: Vec<Generation>,
    pub runs: Vec<DataFile>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sequences: Vec<SequenceFile>,
    /// By cache name, the digest of the settings that its counts were computed with.
    #[serde(rename = "counted")]
    pub counting_digests: BTreeMap<String, String>,
    #[serde(rename = "sources")]
    pub checkpoints: Vec<LogCheckpoint>,
    pub hosts: BTreeMap<String, Host>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
    /// For each command and stage, the file in `runs` that has its last record.
    #[serde(rename = "last_runs", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub last_run_paths: BTreeMap<String, String>,
    /// Defective event files. `source_ids` and `row_count` cover only the events that have not been recovered.
    #[serde(rename = "lost", default, skip_serializing_if = "Vec::is_empty")]
    pub lost_events: Vec<EventFile>,
    /// Other defective files that cannot be replaced. They are listed so that they are not deleted as orphans.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub quarantined: Vec<DataFile>,
    /// Sources whose checkpoints were lost with a manifest. An equal event from any log replaces one of theirs.
    #[serde(rename = "unmatched", default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unmatched_source_ids: BTreeSet<SourceId>,
}

/// The job whose caches the counts and plans are for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Owner {
    pub name: String,
    /// The job file's absolute path.
    pub path: String,
    /// The job's `retain`, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention_seconds: Option<u64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct DataFile {
    /// Relative to the store's root, or absolute while the file is staged.
    pub path: String,
    #[serde(rename = "rows")]
    pub row_count: u64,
    #[serde(rename = "bytes")]
    pub byte_count: u64,
    /// The content's XXH3-64, in hexadecimal. Files that version 0.1.0 wrote have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum: Option<String>,
}

/// Events of one UTC day.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct EventFile {
    #[serde(flatten)]
    pub file: DataFile,
    pub oldest: Timestamp,
    pub newest: Timestamp,
    /// The columns other than `EVENT_COLUMNS`.
    pub fields: Vec<String>,
    /// The fields and query parameters that the job allowed to be stored.
    #[serde(rename = "kept")]
    pub stored_names: BTreeSet<String>,
    #[serde(rename = "sources")]
    pub source_ids: BTreeSet<SourceId>,
}

/// One cache's distinct ids in one period, in byte order.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CountFile {
    #[serde(flatten)]
    pub file: DataFile,
    pub cache: String,
    pub period: Timestamp,
    pub hits: u64,
    pub newest: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HotFile {
    #[serde(flatten)]
    pub file: DataFile,
    pub cache: String,
    pub period: Timestamp,
    /// The digest of the counts and the cutoff rule that it was computed from.
    #[serde(rename = "from")]
    pub input_digest: String,
    pub skew: Skew,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Skew {
    pub keys: u64,
    pub hits: u64,
    pub hot_keys: u64,
    pub hot_hits: u64,
}

/// The plans that one `rank` built.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Generation {
    pub number: u64,
    #[serde(rename = "made")]
    pub created_at: DateTime<Utc>,
    /// The value of `rank --until`, which makes the generation a trial.
    pub until: Option<DateTime<Utc>>,
    pub job_digest: String,
    /// The manifest version whose counts were ranked.
    pub store_version: u64,
    pub method: RankingMethod,
    pub rule: CutoffRule,
    pub plans: Vec<PlanFile>,
}

/// One cache's ids, by descending score.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PlanFile {
    #[serde(flatten)]
    pub file: DataFile,
    pub cache: String,
    pub params: Vec<Parameter>,
    /// The newest period among its inputs.
    pub period: Timestamp,
    /// The sum of all ids' scores, planned or not.
    #[serde(rename = "total")]
    pub total_score: f64,
    /// The digest of all its inputs.
    #[serde(rename = "from")]
    pub input_digest: String,
    /// The share of a period's requests that such plans covered in the backtest.
    #[serde(rename = "backtested")]
    pub backtested_coverage: Option<f64>,
    /// The share of the newest complete period's requests that the preceding plan covered.
    #[serde(rename = "achieved")]
    pub last_plan_coverage: Option<f64>,
    /// The number of ids before the tail. `None` for a plan without one.
    #[serde(rename = "hot_keys")]
    pub hot_id_count: Option<u64>,
    /// What such plans saved in the backtest.
    pub savings: Option<QuerySavings>,
}

/// The effect of a plan on the database queries that follow a flush, beside that of a cache that was never flushed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct QuerySavings {
    /// The queries that an empty cache makes.
    pub cold_queries: f64,
    /// The share of `cold_queries` that the plan removes.
    pub queries_removed: f64,
    /// The share of `cold_queries` that the keys requested within their TTL before the flush would remove.
    pub never_flushed: f64,
    pub planned_keys: u64,
    pub never_flushed_keys: u64,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Host {
    pub newest: Timestamp,
    /// Whether it was named with `--host` or has ingested twice. A container's name is often used only once.
    #[serde(rename = "regular")]
    pub is_recurring: bool,
}

impl Manifest {
    pub fn parse(json: &[u8]) -> Result<Manifest> {
        /// The one member that every format has.
        #[derive(Deserialize)]
        struct FormatHeader {
            format: u32,
        }
        if let Some(offset) = memchr::memmem::rfind(json, CHECKSUM_PREFIX) {
            let expected = format_checksum(xxh3_64(&json[..offset]));
            if !json[offset + CHECKSUM_PREFIX.len()..].starts_with(expected.as_bytes()) {
                bail!(ManifestDefect::Corrupt);
            }
        }
        let result = serde_json::from_slice::<Manifest>(json);
        let format = match &result {
            Ok(manifest) => Some(manifest.format),
            Err(_) => serde_json::from_slice::<FormatHeader>(json).ok().map(|header| header.format),
        };
        if let Some(format) = format
            && format > FORMAT_VERSION
        {
            bail!(
                "{MANIFEST_FILE_NAME} has format {format}, and this release reads up to {FORMAT_VERSION}: upgrade preheat"
            );
        }
        result.context(ManifestDefect::Corrupt)
    }

    pub fn serialize_with_checksum(&self) -> Result<Vec<u8>> {
        let mut json = serde_json::to_vec(self)?;
        // The closing brace.
        json.pop();
        let checksum = format_checksum(xxh3_64(&json));
        json.extend([CHECKSUM_PREFIX, checksum.as_bytes(), b"\"}"].concat());
        Ok(json)
    }

    /// Returns every file that must not be deleted.
    pub fn list_files(&self) -> impl Iterator<Item = &DataFile> {
        self.list_table_files().chain(self.lost_events.iter().map(|lost| &lost.file)).chain(&self.quarantined)
    }

    pub fn list_table_files_mut(&mut self) -> impl Iterator<Item = &mut DataFile> {
        let events = self.events.iter_mut().map(|events| &mut events.file);
        let counts = self.counts.iter_mut().map(|counts| &mut counts.file);
        let hot_sets = self.hot.iter_mut().map(|hot_set| &mut hot_set.file);
        let plans = self.generations.iter_mut().flat_map(|generation| &mut generation.plans).map(|plan| &mut plan.file);
        let sequences = self.sequences.iter_mut().map(|sequence| &mut sequence.file);
        events.chain(sequences).chain(counts).chain(hot_sets).chain(plans).chain(&mut self.runs)
    }

    /// Returns the files of every table and generation, starting with `events` and `sequences`.
    pub fn list_table_files(&self) -> impl Iterator<Item = &DataFile> {
        let events = self.events.iter().map(|events| &events.file);
        let counts = self.counts.iter().map(|counts| &counts.file);
        let hot_sets = self.hot.iter().map(|hot_set| &hot_set.file);
        let plans = self.generations.iter().flat_map(|generation| &generation.plans).map(|plan| &plan.file);
        let sequences = self.sequences.iter().map(|sequence| &sequence.file);
        events.chain(sequences).chain(counts).chain(hot_sets).chain(plans).chain(&self.runs)
    }

    pub fn count_events(&self) -> u64 {
        self.events.iter().map(|events| events.file.row_count).sum()
    }

    pub fn get_newest_event_time(&self) -> Option<Timestamp> {
        self.events.iter().map(|file| file.newest).max()
    }

    /// Whether a cache has several count files for one period, as `ingest --no-merge` leaves.
    pub fn has_split_counts(&self) -> bool {
        self.counts.array_windows().any(|[left, right]| left.cache == right.cache && left.period == right.period)
    }

    /// Returns the newest generation that is not a trial, which `load` uses by default.
    pub fn get_current_generation(&self) -> Option<&Generation> {
        self.generations.iter().rfind(|generation| generation.until.is_none())
    }
}

impl Generation {
    pub fn find_plan(&self, cache_name: &str) -> Option<&PlanFile> {
        self.plans.iter().find(|plan| plan.cache == cache_name)
    }
}

impl DataFile {
    /// Whether no transaction has assigned it a path in the store.
    pub fn is_staged(&self) -> bool {
        self.path.starts_with('/')
    }
}

impl fmt::Display for QuerySavings {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{} of the database queries with {} keys (never flushed: {} with {})",
            format_percent(self.queries_removed),
            format_count(self.planned_keys),
            format_percent(self.never_flushed),
            format_count(self.never_flushed_keys)
        )
    }
}

impl fmt::Display for Skew {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let key_percent = 100.0 * self.hot_keys as f64 / self.keys as f64;
        let hit_percent = 100.0 * self.hot_hits as f64 / self.hits as f64;
        let precision = if key_percent < 1.0 { 2 } else { 0 };
        write!(
            formatter,
            "{key_percent:.precision$}% of the keys took {hit_percent:.0}% of the requests ({} of {} keys)",
            format_count(self.hot_keys),
            format_count(self.keys)
        )
    }
}
