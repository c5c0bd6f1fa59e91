//! Finds the new logs that repeat lines which have no hashes, because version 0.1.0 read them.
//!
//! The stored events have lost their order, so samples of them are compared as multisets.

use std::collections::BTreeSet;

use anyhow::Result;
use foldhash::HashMap;

use super::sequence::{MIN_DISTINCT_REQUESTS, MONITOR_REQUEST_LIMIT};
use crate::common::event::Event;
use crate::common::time::Timestamp;
use crate::config::Job;
use crate::ingest::scan::ReadKind;
use crate::ingest::staging::StagedScan;
use crate::store::{EventFile, LogCheckpoint, Manifest, SourceId, Store, events};

const MAX_SAMPLE_LENGTH: u64 = 2 << 20;
/// Below 1, because a path that is now masked was stored whole.
const MIN_AGREEMENT: f64 = 0.8;

/// The events of `new_ids` replace the equal events of `old_ids`.
pub struct UnhashedOverlap {
    pub name: String,
    pub new_ids: BTreeSet<SourceId>,
    pub old_ids: BTreeSet<SourceId>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct SampledEvent {
    timestamp: Timestamp,
    /// Excludes the time.
    request_hash: u64,
}

/// Each source's events are sorted.
type Samples = HashMap<SourceId, Vec<SampledEvent>>;

/// How far one log's events are in another log.
struct Agreement {
    request_count: u32,
    /// The share of a request's events that both logs have equally often, averaged over the requests. Popular
    /// requests and health checks match by chance, and weigh no more than others.
    mean_share: f64,
}

impl Agreement {
    fn from_events(events: &[SampledEvent], other_events: &[SampledEvent]) -> Agreement {
        let mut results_by_request = HashMap::<u64, Vec<bool>>::default();
        for group in events.chunk_by(PartialEq::eq) {
            let start = other_events.partition_point(|other| *other < group[0]);
            let other_count = other_events[start..].partition_point(|other| *other == group[0]);
            results_by_request.entry(group[0].request_hash).or_default().push(other_count == group.len());
        }
        let get_share =
            |results: &Vec<bool>| results.iter().filter(|&&is_equal| is_equal).count() as f64 / results.len() as f64;
        let request_count = results_by_request.len() as u32;
        let total_share: f64 = results_by_request.values().map(get_share).sum();
        Agreement { request_count, mean_share: total_share / f64::from(request_count.max(1)) }
    }

    fn is_sufficient(&self, min_request_count: u32) -> bool {
        self.request_count >= min_request_count && self.mean_share >= MIN_AGREEMENT
    }
}

/// Returns the events within the time range of `other_events`, which must not be empty.
fn select_concurrent<'e>(events: &'e [SampledEvent], other_events: &[SampledEvent]) -> &'e [SampledEvent] {
    let events = &events[events.partition_point(|event| event.timestamp < other_events[0].timestamp)..];
    &events[..events.partition_point(|event| event.timestamp <= other_events[other_events.len() - 1].timestamp)]
}

/// Returns the time at which the events without hashes end.
fn get_unhashed_end(checkpoint: &LogCheckpoint) -> Timestamp {
    checkpoint.oldest.unwrap_or(checkpoint.newest)
}

fn collect_source_ids(checkpoints: &[&LogCheckpoint]) -> BTreeSet<SourceId> {
    checkpoints.iter().map(|checkpoint| checkpoint.source_id).collect()
}

/// `manifest` must not have the changes of `staged` yet.
pub fn find_unhashed_overlaps(
    job: &Job,
    store: &Store,
    manifest: &Manifest,
    staged: &StagedScan,
) -> Result<Vec<UnhashedOverlap>> {
    let index = &staged.checkpoints;
    let mut old_logs: Vec<_> = manifest.checkpoints.iter().collect();
    old_logs.retain(|old| !old.is_fully_hashed && !index.retracted_ids.contains(&old.source_id));
    let Some(end) = old_logs.iter().map(|old| get_unhashed_end(old)).max() else { return Ok(Vec::new()) };
    let new_reads = index.reads.iter().filter(|read| read.kind == ReadKind::New);
    let read_ids: BTreeSet<_> = new_reads.map(|read| read.source_id).collect();
    let mut new_logs: Vec<_> = index.list_checkpoints().collect();
    new_logs.retain(|new| read_ids.contains(&new.source_id) && new.oldest.is_some_and(|oldest| oldest < end));
    let Some(start) = new_logs.iter().filter_map(|new| new.oldest).min() else { return Ok(Vec::new()) };
    old_logs.retain(|old| get_unhashed_end(old) > start);

    let source_ids = &collect_source_ids(&old_logs) | &collect_source_ids(&new_logs);
    let mut files: Vec<_> = manifest.events.iter().chain(&staged.event_files).collect();
    files.retain(|file| file.oldest <= end && file.newest >= start && !file.source_ids.is_disjoint(&source_ids));
    let samples = sample_events(job, store, &files, &source_ids)?;

    let mut overlaps = Vec::new();
    for new in new_logs {
        let Some(new_events) = samples.get(&new.source_id) else { continue };
        for old in &old_logs {
            let Some(old_events) = samples.get(&old.source_id) else { continue };
            let (new_events, old_events) =
                (select_concurrent(new_events, old_events), select_concurrent(old_events, new_events));
            let agreements =
                [Agreement::from_events(new_events, old_events), Agreement::from_events(old_events, new_events)];
            // Few requests suffice if the old file is gone, and neither log has requests of its own.
            let is_rewrite = !index.matched_ids.contains(&old.source_id)
                && agreements.iter().all(|agreement| agreement.is_sufficient(MIN_DISTINCT_REQUESTS));
            if is_rewrite || agreements.iter().any(|agreement| agreement.is_sufficient(MONITOR_REQUEST_LIMIT)) {
                overlaps.push(UnhashedOverlap {
                    name: new.name.clone().unwrap_or_default(),
                    new_ids: new.list_source_ids().collect(),
                    old_ids: old.list_source_ids().collect(),
                });
            }
        }
    }
    Ok(overlaps)
}

/// Selects events by their hashes, so that equal events of different sources are selected together.
fn sample_events(job: &Job, store: &Store, files: &[&EventFile], source_ids: &BTreeSet<SourceId>) -> Result<Samples> {
    let modulus = files.iter().map(|events| events.file.row_count).sum::<u64>() / MAX_SAMPLE_LENGTH + 1;
    let mut samples = Samples::default();
    for file in files {
        for batch in events::read_event_batches(store, file, &job.extra_fields)? {
            batch?.for_each_event(|event, source_id| {
                if source_ids.contains(&source_id) && events::hash_event(event).is_multiple_of(modulus) {
                    let request_hash = events::hash_event(&Event { timestamp: Timestamp::EPOCH, ..event.clone() });
                    samples
                        .entry(source_id)
                        .or_default()
                        .push(SampledEvent { timestamp: event.timestamp, request_hash });
                }
            });
        }
    }
    samples.values_mut().for_each(|events| events.sort_unstable());
    Ok(samples)
}
