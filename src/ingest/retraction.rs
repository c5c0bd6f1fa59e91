//! Lists the logs whose events are stored, and deletes the events of some.

use std::collections::BTreeSet;

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::Serialize;

use super::staging::StagedScan;
use super::{IngestOptions, commit};
use crate::common::error::usage_error;
use crate::config::Job;
use crate::store::{LogCheckpoint, Manifest, SourceId, Store};

#[derive(Serialize)]
pub struct SourceSummary {
    pub id: SourceId,
    /// The file that was last read.
    pub name: Option<String>,
    pub lines: u64,
    pub newest: DateTime<Utc>,
}

fn list_stored_checkpoints(manifest: &Manifest) -> Vec<&LogCheckpoint> {
    let stored_ids: BTreeSet<_> = manifest.events.iter().flat_map(|file| &file.source_ids).collect();
    let has_events = |checkpoint: &&LogCheckpoint| checkpoint.list_source_ids().any(|id| stored_ids.contains(&id));
    let mut checkpoints: Vec<_> = manifest.checkpoints.iter().filter(has_events).collect();
    checkpoints.sort_by_key(|checkpoint| checkpoint.newest);
    checkpoints
}

/// Returns the sources that have events, oldest first.
pub fn list_sources(store: &Store) -> Result<Vec<SourceSummary>> {
    let summarize = |checkpoint: &LogCheckpoint| SourceSummary {
        id: checkpoint.source_id,
        name: checkpoint.name.clone(),
        lines: checkpoint.line_count + u64::from(checkpoint.partial_line.is_some()),
        newest: checkpoint.newest.to_datetime(),
    };
    Ok(list_stored_checkpoints(&store.read_manifest()?).into_iter().map(summarize).collect())
}

/// Each of `selectors` is a source's id or file name. Returns the number of events deleted. The checkpoints remain, so
/// that the same lines are not read again.
pub fn retract_sources(job: &Job, store: &Store, selectors: &[String]) -> Result<u64> {
    let mut deleted_count = 0;
    store.run_transaction(|transaction| {
        let mut retracted_ids = BTreeSet::new();
        for selector in selectors {
            retracted_ids.extend(find_checkpoint(&transaction.manifest, selector)?.list_source_ids());
        }
        let previous_count = transaction.manifest.count_events();
        commit::apply_scan(job, store, transaction, &StagedScan::default(), &retracted_ids, &IngestOptions::default())?;
        deleted_count = previous_count - transaction.manifest.count_events();
        Ok(true)
    })?;
    Ok(deleted_count)
}

fn find_checkpoint<'m>(manifest: &'m Manifest, selector: &str) -> Result<&'m LogCheckpoint> {
    let path = std::path::absolute(selector)?;
    let mut matches = list_stored_checkpoints(manifest);
    matches.retain(|checkpoint| {
        checkpoint.source_id.to_string() == selector
            || checkpoint.name.as_ref().is_some_and(|name| name == selector || path.as_os_str() == name.as_str())
    });
    match matches[..] {
        [checkpoint] => Ok(checkpoint),
        _ => Err(usage_error!(
            "`{selector}` matches {} sources, expected one: pass an id from `preheat retract JOB`",
            matches.len()
        )),
    }
}
