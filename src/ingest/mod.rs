//! Reads log files into the `events` and `counts` tables, each line exactly once.

mod blocks;
pub mod checkpoints;
mod commit;
mod compaction;
mod fingerprint;
pub mod input;
mod overlap;
mod recovery;
mod report;
mod retention;
pub mod retraction;
pub mod scan;
mod staging;
pub mod statistics;
pub mod stream;

use anyhow::{Context, Result, bail};

use crate::common::error::usage_error;
use crate::common::progress::Progress;
use crate::config::Job;
use crate::count::recount::{self, MergeMode, RebuiltCache};
use crate::store::{Manifest, Store};
use commit::CommitResult;
use input::{GlobMatches, Input};
pub use overlap::RewritePolicy;
pub use report::IngestReport;
use scan::OverlapPlan;
pub use scan::RereadScope;

/// A scan is repeated if it finds a corrupt file or an overlap, or if another writer commits the same lines first.
const MAX_SCAN_ATTEMPTS: u32 = 20;

#[derive(Debug, Default, Clone)]
pub struct IngestOptions {
    /// Globs that override `logs.paths`.
    pub paths: Vec<String>,
    pub reread: RereadScope,
    pub rewrite_policy: RewritePolicy,
    /// Selects [`MergeMode::Append`].
    pub no_merge: bool,
    /// Overrides the machine's host name as this writer's name.
    pub host: Option<String>,
}

/// Lists the files to read. Call it before opening the store, so that an invalid glob creates no store.
pub fn discover_inputs(job: &Job, options: &IngestOptions) -> Result<GlobMatches> {
    let globs = if options.paths.is_empty() { &job.logs.paths } else { &options.paths };
    let needs_logs = job.caches.is_empty() || job.caches.iter().any(|cache| cache.uses_log_ids());
    if globs.is_empty() && needs_logs {
        return Err(usage_error!("{}: there are no logs to read: set `paths` under [logs]", job.path.display()));
    }
    let matches = input::expand_globs(globs)?;
    if matches.inputs.is_empty() && !globs.is_empty() {
        if let Some(warning) = matches.warnings.iter().find(|warning| !warning.starts_with("no file matches")) {
            bail!("{warning}");
        }
        bail!(
            "no file matches {}: check `paths` under [logs], and that this user may list the directory",
            globs.join(" or ")
        );
    }
    Ok(matches)
}

pub fn ingest_logs(
    job: &Job,
    store: &Store,
    mut inputs: Vec<Input>,
    options: &IngestOptions,
    progress: &dyn Progress,
) -> Result<IngestReport> {
    let mut overlap_plan = OverlapPlan::default();
    let mut held_files = Vec::new();
    let mut corrupt_files = Vec::new();
    for attempt in 1..=MAX_SCAN_ATTEMPTS {
        let base_manifest = store.read_manifest()?;
        let total_bytes = inputs.iter().map(|input| input.size).sum();
        tracing::info!(attempt, file_count = inputs.len(), total_bytes, "scanning logs");
        progress.start_stage("ingest", total_bytes);
        let mut staged =
            staging::stage_new_lines(job, store, &base_manifest, &inputs, options, &overlap_plan, progress)
                .with_context(|| format!("cannot write to the store {}", job.store))?;

        let statistics = &mut staged.statistics;
        if !statistics.corrupt_files.is_empty() {
            // Their events share staged files and count tables with the other inputs' events.
            tracing::info!(file_count = statistics.corrupt_files.len(), "discarding a scan that read corrupt files");
            inputs.retain(|input| statistics.corrupt_files.iter().all(|file| file.name != input.name));
            corrupt_files.append(&mut statistics.corrupt_files);
            continue;
        }
        statistics.unread_files.extend(corrupt_files.iter().cloned());
        statistics.unread_files.sort();
        if let Some(unread_file) = statistics.unread_files.first()
            && statistics.files_read == 0
            && staged.checkpoints.matched_ids.is_empty()
        {
            bail!("{unread_file}");
        }
        statistics.unread_files.extend(held_files.iter().cloned());
        tracing::info!(statistics.lines, statistics.events, statistics.rejected, statistics.files_read, "scanned logs");

        match commit::commit_scan(job, store, &base_manifest, &staged, options)? {
            CommitResult::Committed(summary) => return Ok(IngestReport::new(job, staged, summary)),
            CommitResult::Conflict => tracing::info!("discarding a scan of logs that another ingest committed first"),
            CommitResult::Overlap(overlaps) => {
                tracing::info!("discarding a scan that read lines of other logs");
                overlap_plan.update_from(overlaps.plan, &staged.checkpoints.reads);
                inputs.retain(|input| overlaps.held_files.iter().all(|file| file.name != input.name));
                held_files.extend(overlaps.held_files);
            }
        }
    }
    bail!("other ingests committed the same files first in {MAX_SCAN_ATTEMPTS} attempts: run one ingest at a time")
}

/// Whether [`reconcile_counts`] would change the store.
pub fn needs_reconciliation(job: &Job, manifest: &Manifest, mode: MergeMode) -> bool {
    !recount::are_counts_current(job, manifest) || mode == MergeMode::Merge && manifest.has_split_counts()
}

/// Rebuilds the counts of edited caches, and merges count files according to `mode`. Returns notes for the user.
pub fn reconcile_counts(job: &Job, store: &Store, mode: MergeMode) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    if needs_reconciliation(job, &store.read_manifest()?, mode) {
        store.run_transaction(|transaction| {
            let rebuild = recount::rebuild_stale_counts(job, store, &mut transaction.manifest)?;
            notes = rebuild.caches.iter().flat_map(RebuiltCache::format_notes).collect();
            recount::apply_runs(job, store, transaction, rebuild.runs, mode)?;
            Ok(true)
        })?;
    }
    Ok(notes)
}
