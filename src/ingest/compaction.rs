//! Rewrites of stored events: deleting a source's events, and merging small files.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rayon::prelude::*;

use crate::common::event::Event;
use crate::common::time::{DAY, Timestamp};
use crate::config::Job;
use crate::count::recount;
use crate::count::spill::{RunsByPeriod, Sign};
use crate::store::{EventFile, Manifest, SourceId, Store, events};

/// Files are merged when a day has this many in one size tier. It is also the ratio between tiers, so each event is
/// copied a logarithmic number of times.
const COMPACTION_FILE_COUNT: usize = 6;
const SMALLEST_TIER_BYTES: u64 = 256 << 10;
const MAX_COMPACTED_FILE_BYTES: u64 = 16 << 20;

/// Files with equal keys can be merged.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CompactionKey {
    day_start: Timestamp,
    size_tier: Option<u32>,
    fields: Vec<String>,
    stored_names: BTreeSet<String>,
}

/// Copies the events that `event_filter` accepts from each group of files, and lists the copies in `manifest`.
pub fn rewrite_files(
    store: &Store,
    manifest: &mut Manifest,
    groups: Vec<Vec<EventFile>>,
    event_filter: impl Fn(&Event, SourceId) -> bool + Sync,
) -> Result<()> {
    let copies: Vec<_> =
        groups.par_iter().map(|files| events::copy_events(store, files, &event_filter)).collect::<Result<_>>()?;
    manifest.events.extend(copies.into_iter().flatten());
    Ok(())
}

/// Removes the events of `source_ids`, and returns the runs that subtract their hits.
pub fn delete_source_events(
    job: &Job,
    store: &Store,
    manifest: &mut Manifest,
    source_ids: &BTreeSet<SourceId>,
) -> Result<RunsByPeriod> {
    let affected: Vec<_> = manifest.events.extract_if(.., |file| !file.source_ids.is_disjoint(source_ids)).collect();
    let is_deleted = |_: &Event, source_id| source_ids.contains(&source_id);
    let mut runs = recount::count_events(job, store, &Vec::from_iter(&affected), |_| true, is_deleted)?;
    for run in runs.values_mut().flatten() {
        run.sign = Sign::Negative;
    }
    let mixed_files = affected.into_iter().filter(|file| !file.source_ids.is_subset(source_ids));
    let groups = mixed_files.map(|file| vec![file]).collect();
    rewrite_files(store, manifest, groups, |event, source_id| !is_deleted(event, source_id))?;
    Ok(runs)
}

pub fn compact_event_files(store: &Store, manifest: &mut Manifest) -> Result<()> {
    let mut files_by_key = BTreeMap::<_, Vec<_>>::new();
    for events in manifest.events.extract_if(.., |events| events.file.byte_count < MAX_COMPACTED_FILE_BYTES) {
        let key = CompactionKey {
            day_start: events.oldest.truncate_to(DAY),
            size_tier: (events.file.byte_count / SMALLEST_TIER_BYTES).checked_ilog(COMPACTION_FILE_COUNT as u64),
            fields: events.fields.clone(),
            stored_names: events.stored_names.clone(),
        };
        files_by_key.entry(key).or_default().push(events);
    }
    let mut groups = Vec::new();
    for files in files_by_key.into_values() {
        if files.len() >= COMPACTION_FILE_COUNT {
            tracing::info!(file_count = files.len(), "compacting event files");
            groups.push(files);
        } else {
            manifest.events.extend(files);
        }
    }
    rewrite_files(store, manifest, groups, |_, _| true)
}
