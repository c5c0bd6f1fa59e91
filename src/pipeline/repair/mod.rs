//! Verifies the store, and rebuilds what is missing or corrupt from the events and the remaining logs.

mod files;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::common::error::format_error;
use crate::common::progress::Progress;
use crate::config::Job;
use crate::count::ownership;
use crate::ingest::{self, IngestOptions, RereadScope};
use crate::rank::{self, RankOptions};
use crate::store::integrity::{Verification, may_be_corruption};
use crate::store::{DataFile, EventFile, Store, rebuild};

#[derive(Default)]
pub struct RepairOptions {
    /// Globs that override `logs.paths`.
    pub paths: Vec<String>,
    /// Whether the job becomes the owner of the store's counts.
    pub takes_over: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct RepairReport {
    #[serde(rename = "files_checked")]
    pub checked_file_count: usize,
    /// One message for each defect and each recovery.
    pub repaired: Vec<String>,
    #[serde(rename = "events_lost")]
    pub lost_event_count: u64,
    /// What cannot be recovered.
    #[serde(rename = "attention")]
    pub warnings: Vec<String>,
}

/// Runs the `repair` command.
pub fn repair_store(job: &Job, options: &RepairOptions, progress: &dyn Progress) -> Result<RepairReport> {
    let mut report = RepairReport::default();
    let rebuilt = rebuild::rebuild_defective_manifest(&job.store)?;
    let store = Store::open(&job.store)?;
    if options.takes_over {
        store.run_transaction(|transaction| ownership::set_owner(job, &mut transaction.manifest).map(|()| true))?;
    }
    let ingest_options = IngestOptions { paths: options.paths.clone(), ..IngestOptions::default() };
    let mut repair = Repair { job, store: &store, ingest_options, progress, report: &mut report };
    if let Some(rebuilt) = rebuilt {
        let cause = rebuilt.defect.get_description();
        repair
            .report
            .repaired
            .push(format!("manifest.json {cause}: rebuilt it, and the tables derived from the events"));
        for path in rebuilt.unreadable_paths {
            repair
                .report
                .warnings
                .push(format!("{path} is corrupt: only what the remaining logs contain is recovered"));
        }
        repair.ingest_logs(RereadScope::None)?;
        rank::rank_keys(job, &store, &RankOptions::default(), progress)?;
    }
    repair.repair_files()?;
    files::add_missing_checksums(&store)?;
    store.close()?;
    Ok(report)
}

/// Whether the sizes of all files, and the checksums of local derived files, are as the manifest records.
pub fn passes_quick_check(store: &Store) -> Result<bool> {
    let manifest = store.read_manifest()?;
    let files: Vec<&DataFile> = manifest.list_table_files().collect();
    let derived_files = if store.is_local() { &files[manifest.events.len() + manifest.sequences.len()..] } else { &[] };
    let has_defects = !store.find_defects(&files, Verification::Size)?.is_empty()
        || !store.find_defects(derived_files, Verification::Checksum)?.is_empty();
    Ok(!has_defects)
}

/// Repairs the data files during a run, and adds to `report`. Returns whether any was defective.
pub fn repair_during_run(job: &Job, report: &mut RepairReport, progress: &dyn Progress) -> Result<bool> {
    let store = Store::open(&job.store)?;
    let mut repair = Repair { job, store: &store, ingest_options: IngestOptions::default(), progress, report };
    repair.repair_files().context("cannot repair the store")
}

/// Calls `operation`. If a defective file fails it, repairs the store and calls it once more.
pub fn run_with_repair<T>(
    job: &Job,
    report: &mut RepairReport,
    progress: &dyn Progress,
    mut operation: impl FnMut() -> Result<T>,
) -> Result<T> {
    match operation() {
        Err(error) if may_be_corruption(&error) => {
            if repair_during_run(job, report, progress)? {
                operation()
            } else {
                Err(error)
            }
        }
        result => result,
    }
}

struct Repair<'a> {
    job: &'a Job,
    store: &'a Store,
    ingest_options: IngestOptions,
    progress: &'a dyn Progress,
    report: &'a mut RepairReport,
}

impl Repair<'_> {
    /// Returns whether any file was defective.
    fn repair_files(&mut self) -> Result<bool> {
        let outcome = files::remove_defective_files(self.job, self.store)?;
        self.report.checked_file_count = outcome.checked_file_count;
        let has_defects = !outcome.repaired.is_empty() || !outcome.warnings.is_empty();
        self.report.repaired.extend(outcome.repaired);
        self.report.warnings.extend(outcome.warnings);
        let has_recovered_events = self.recover_lost_events()?;
        let has_plan = self.store.read_manifest()?.get_current_generation().is_some();
        if has_plan && (outcome.needs_ranking || has_recovered_events) {
            rank::rank_keys(self.job, self.store, &RankOptions::default(), self.progress)?;
        }
        Ok(has_defects)
    }

    /// Reads again the logs that lost events came from. Returns whether any event was recovered.
    fn recover_lost_events(&mut self) -> Result<bool> {
        let previous_count = count_lost_events(&self.store.read_manifest()?.lost_events);
        if previous_count == 0 {
            return Ok(false);
        }
        // New lines are ingested first, so that all events that the second scan adds are recovered ones.
        if self.ingest_logs(RereadScope::None)? {
            let lost_files = self.store.read_manifest()?.lost_events;
            let source_ids: BTreeSet<_> = lost_files.into_iter().flat_map(|lost| lost.source_ids).collect();
            self.ingest_logs(RereadScope::Sources(source_ids))?;
        }
        let lost_files = self.store.read_manifest()?.lost_events;
        self.report.lost_event_count = count_lost_events(&lost_files);
        self.report.warnings.extend(lost_files.iter().map(describe_lost_events));
        let recovered_count = previous_count.saturating_sub(self.report.lost_event_count);
        if recovered_count > 0 {
            self.report.repaired.push(format!("recovered {recovered_count} events from the logs"));
        }
        Ok(recovered_count > 0)
    }

    /// Returns false if there are no logs.
    fn ingest_logs(&mut self, reread: RereadScope) -> Result<bool> {
        let options = IngestOptions { reread, ..self.ingest_options.clone() };
        match ingest::discover_inputs(self.job, &options) {
            Ok(matches) => {
                ingest::ingest_logs(self.job, self.store, matches.inputs, &options, self.progress)?;
                Ok(true)
            }
            Err(error) => {
                self.report.repaired.push(format!("no log was read: {}", format_error(&error)));
                Ok(false)
            }
        }
    }
}

fn count_lost_events(lost_files: &[EventFile]) -> u64 {
    lost_files.iter().map(|lost| lost.file.row_count).sum()
}

fn describe_lost_events(lost: &EventFile) -> String {
    format!(
        "{} events between {} and {} cannot be recovered: restore {}, or pass their logs to `preheat repair`",
        lost.file.row_count,
        lost.oldest.to_datetime().format("%F %T"),
        lost.newest.to_datetime().format("%F %T UTC"),
        lost.file.path
    )
}
