//! Commits a scan's events, counts and checkpoints in one transaction.

use std::collections::BTreeSet;

use anyhow::Result;

use super::overlap::{self, Overlaps, RewritePolicy, UnhashedOverlap};
use super::staging::StagedScan;
use super::{IngestOptions, RereadScope, compaction, recovery, retention};
use crate::common::host::get_host_name;
use crate::common::time::{DAY, Interval, Timestamp};
use crate::config::Job;
use crate::count::recount::{self, MergeMode, RebuiltCache};
use crate::count::spill::{RunsByPeriod, append_runs};
use crate::store::{Manifest, ManifestTransaction, SourceId, Store, events, sequences};

/// How long the manifest lists a host that is not recurring.
const ONE_TIME_HOST_RETENTION: Interval = Interval::from_micros(7 * DAY.as_micros());

#[derive(Default)]
pub struct CommitSummary {
    pub expired_event_count: Option<u64>,
    pub newest_event_time: Option<Timestamp>,
    pub notes: Vec<String>,
}

pub enum CommitResult {
    Committed(CommitSummary),
    /// Another writer has changed the same checkpoints since `base_manifest`.
    Conflict,
    /// The scan must be repeated without the lines that other logs supply.
    Overlap(Overlaps),
}

/// The stored events that a scan replaces.
struct Replacements<'a> {
    retracted_ids: &'a BTreeSet<SourceId>,
    unhashed_overlaps: Vec<UnhashedOverlap>,
}

pub fn commit_scan(
    job: &Job,
    store: &Store,
    base_manifest: &Manifest,
    staged: &StagedScan,
    options: &IngestOptions,
) -> Result<CommitResult> {
    let mut result = CommitResult::Conflict;
    store.run_transaction(|transaction| {
        let manifest = &transaction.manifest;
        if staged.checkpoints.has_conflict(&base_manifest.checkpoints, &manifest.checkpoints) {
            result = CommitResult::Conflict;
            return Ok(false);
        }
        // Within the transaction, because a concurrent ingest may have committed an overlapping log.
        let overlaps = overlap::find_overlaps(store, manifest, staged, options.rewrite_policy)?;
        if !overlaps.is_applied {
            result = CommitResult::Overlap(overlaps);
            return Ok(false);
        }
        let retracted_ids = &staged.checkpoints.retracted_ids | &overlaps.replaced_ids;
        let has_changes = staged.checkpoints.has_changes()
            || !recount::are_counts_current(job, manifest)
            || retention::find_expiry_cutoff(job, manifest).is_some();
        let changes = if has_changes {
            apply_scan(job, store, transaction, staged, &retracted_ids, options)?
        } else {
            CommitSummary::default()
        };
        result = CommitResult::Committed(CommitSummary {
            newest_event_time: transaction.manifest.get_newest_event_time(),
            ..changes
        });
        Ok(has_changes)
    })?;
    Ok(result)
}

/// Adds `staged`, and deletes the events of `retracted_ids`.
pub fn apply_scan(
    job: &Job,
    store: &Store,
    transaction: &mut ManifestTransaction,
    staged: &StagedScan,
    retracted_ids: &BTreeSet<SourceId>,
    options: &IngestOptions,
) -> Result<CommitSummary> {
    sequences::update_table(store, transaction, &staged.sequence_files, retracted_ids)?;
    let manifest = &mut transaction.manifest;
    let checkpoints = &staged.checkpoints;
    let mut rebuild = recount::rebuild_stale_counts(job, store, manifest)?;
    if options.reread == RereadScope::All {
        // This scan has supplied the missing fields.
        for cache in &mut rebuild.caches {
            cache.missing_names.clear();
        }
    }

    let notes = rebuild.caches.iter().flat_map(RebuiltCache::format_notes).collect();
    let mut summary = CommitSummary { notes, ..CommitSummary::default() };
    let unhashed_overlaps = match options.rewrite_policy {
        RewritePolicy::Add => Vec::new(),
        _ => overlap::find_unhashed_overlaps(job, store, manifest, staged)?,
    };
    for name in BTreeSet::from_iter(unhashed_overlaps.iter().map(|overlap| &overlap.name)) {
        summary.notes.push(format!("{name} repeats lines that version 0.1.0 read, and its events replace theirs"));
    }
    let replacements = Replacements { retracted_ids, unhashed_overlaps };
    let mut runs = apply_events(job, store, manifest, staged, replacements, &options.reread, rebuild.runs)?;
    checkpoints.apply_changes(&mut manifest.checkpoints);
    for checkpoint in manifest.checkpoints.iter_mut().filter(|checkpoint| retracted_ids.contains(&checkpoint.source_id))
    {
        checkpoint.oldest = None;
        checkpoint.is_fully_hashed = false;
    }

    if let Some(cutoff) = retention::find_expiry_cutoff(job, manifest) {
        runs.retain(|cache_period, _| cache_period.period_start >= cutoff);
        let event_count = retention::delete_expired_data(store, manifest, cutoff)?;
        let cutoff_time = cutoff.to_datetime().format("%F %T UTC");
        summary.notes.push(format!("deleted {event_count} events from before {cutoff_time}, because of `retain`"));
        summary.expired_event_count = Some(event_count);
        // If such a log reappeared, all its events would expire again.
        manifest.checkpoints.retain(|checkpoint| {
            checkpoint.newest >= cutoff || checkpoints.matched_ids.contains(&checkpoint.source_id)
        });
    }
    if let Some(newest) = staged.statistics.newest {
        record_host(manifest, options, newest);
    }
    compaction::compact_event_files(store, manifest)?;
    events::assign_partition_paths(transaction);

    let merge_mode = if options.no_merge { MergeMode::Append } else { MergeMode::Merge };
    let sequence_files = staged.sequence_files.iter().map(|sequences| &sequences.file);
    let staged_files = staged.event_files.iter().map(|events| &events.file).chain(sequence_files);
    store.sync_files_during(staged_files, || recount::apply_runs(job, store, transaction, runs, merge_mode))?;
    Ok(summary)
}

/// Adds the scan's events, and deletes those that they replace. Returns `runs` with the changes to the counts.
fn apply_events(
    job: &Job,
    store: &Store,
    manifest: &mut Manifest,
    staged: &StagedScan,
    Replacements { retracted_ids, unhashed_overlaps }: Replacements,
    reread: &RereadScope,
    mut runs: RunsByPeriod,
) -> Result<RunsByPeriod> {
    let calendar = job.get_calendar();
    let previous_counts_by_day = recovery::count_events_by_day(manifest);
    let mut stale_periods = recovery::delete_unmatched_duplicates(calendar, store, manifest, &staged.event_files)?;
    for UnhashedOverlap { new_ids, old_ids, .. } in &unhashed_overlaps {
        let new_files = &staged.event_files;
        stale_periods.extend(recovery::delete_replaced_events(calendar, store, manifest, new_files, new_ids, old_ids)?);
    }
    manifest.events.extend(staged.event_files.iter().cloned());
    let mut scan_runs = staged.runs.clone();
    append_runs(&mut scan_runs, compaction::delete_source_events(job, store, manifest, retracted_ids)?);

    // The stored counts include lost events, whose hits cannot be subtracted.
    let lost_periods = recovery::update_lost_events(calendar, manifest, retracted_ids, &previous_counts_by_day);
    stale_periods.extend(lost_periods.complete);
    match reread {
        RereadScope::None => {}
        // The stored counts are complete, and a recount would not be.
        RereadScope::Sources(_) => scan_runs.retain(|key, _| !lost_periods.incomplete.contains(&key.period_start)),
        RereadScope::All => stale_periods.extend(lost_periods.incomplete),
    }
    append_runs(&mut runs, scan_runs);
    runs.retain(|key, _| !stale_periods.contains(&key.period_start));
    append_runs(&mut runs, recount::recount_periods(job, store, manifest, &stale_periods)?);
    Ok(runs)
}

fn record_host(manifest: &mut Manifest, options: &IngestOptions, newest: Timestamp) {
    let name = options.host.clone().unwrap_or_else(get_host_name);
    let is_recurring = options.host.is_some() || manifest.hosts.contains_key(&name);
    manifest.hosts.retain(|_, host| host.is_recurring || host.newest > newest - ONE_TIME_HOST_RETENTION);
    let host = manifest.hosts.entry(name).or_default();
    host.newest = host.newest.max(newest);
    host.is_recurring = is_recurring;
}
