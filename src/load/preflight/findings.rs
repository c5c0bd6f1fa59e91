//! What preflight checks have learned from the application's entries, for the loads that find Redis empty.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::store::job_state::JobState;

const FILE_NAME: &str = "findings.json";

/// The verdict of a comparison that forbade loading.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    /// It applies only to the job file with this digest.
    pub job_digest: String,
    pub reason: String,
}

#[derive(Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CacheFindings {
    /// The longest remaining TTL among the application's entries, at the last sample that had enough of them.
    pub application_ttl_seconds: Option<u64>,
    pub refusal: Option<Refusal>,
    /// Whether most ids of the last accepted sample had rows.
    pub had_rows: bool,
}

/// By cache name.
pub type Findings = BTreeMap<String, CacheFindings>;

/// A corrupt file counts as empty, and the next load replaces it.
pub fn read_findings(state: &dyn JobState) -> Result<Findings> {
    Ok(state.read_file(FILE_NAME)?.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default())
}

pub fn write_findings(state: &dyn JobState, findings: &Findings) -> Result<()> {
    state.write_file(FILE_NAME, &serde_json::to_vec(findings)?)
}
