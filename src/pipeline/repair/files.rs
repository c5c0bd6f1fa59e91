//! Removes defective files from their tables, and recounts the periods of defective count files.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::config::Job;
use crate::count::recount::{self, MergeMode};
use crate::count::spill::append_runs;
use crate::store::integrity::{Defect, Verification};
use crate::store::{DataFile, Manifest, Store, events};

#[derive(Default)]
pub struct FileRepair {
    pub checked_file_count: usize,
    pub repaired: Vec<String>,
    pub warnings: Vec<String>,
    /// Whether a hot set or the current plan was removed, or their counts have changed.
    pub needs_ranking: bool,
}

type DefectsByPath = BTreeMap<String, Defect>;

pub fn remove_defective_files(job: &Job, store: &Store) -> Result<FileRepair> {
    let snapshot = store.read_manifest()?;
    let lost_files = snapshot.lost_events.iter().map(|lost| &lost.file);
    let files: Vec<_> = snapshot.list_table_files().chain(lost_files).collect();
    let defective_files = store.find_defects(&files, Verification::Complete)?;
    let defects: DefectsByPath = defective_files.into_iter().map(|file| (file.path, file.defect)).collect();
    let mut repair = FileRepair::default();
    // The transaction ignores a file that another writer has replaced since the snapshot.
    store.run_transaction(|transaction| {
        let manifest = &mut transaction.manifest;
        repair = FileRepair { checked_file_count: files.len(), ..FileRepair::default() };
        repair.restore_lost_files(store, manifest, &snapshot, &defects)?;
        repair.remove_primary_files(manifest, &defects);
        repair.remove_ranked_files(manifest, &defects);
        repair.remove_sequence_files(manifest, &defects);
        let mut periods = BTreeSet::new();
        for counts in &manifest.counts {
            if let Some(defect) = defects.get(&counts.file.path) {
                repair.repaired.push(format!("{} {defect}: recounted it from the events", counts.file.path));
                repair.needs_ranking = true;
                periods.insert(counts.period);
            }
        }
        if repair.repaired.is_empty() && repair.warnings.is_empty() {
            return Ok(false);
        }
        let mut runs = recount::rebuild_stale_counts(job, store, manifest)?.runs;
        runs.retain(|cache_period, _| !periods.contains(&cache_period.period_start));
        append_runs(&mut runs, recount::recount_periods(job, store, manifest, &periods)?);
        events::assign_partition_paths(transaction);
        recount::apply_runs(job, store, transaction, runs, MergeMode::Merge)?;
        Ok(true)
    })?;
    Ok(repair)
}

impl FileRepair {
    /// Lists again the events of each lost file that is now intact, except those that were read again since.
    fn restore_lost_files(
        &mut self,
        store: &Store,
        manifest: &mut Manifest,
        snapshot: &Manifest,
        defects: &DefectsByPath,
    ) -> Result<()> {
        let was_checked = |file: &DataFile| snapshot.lost_events.iter().any(|lost| lost.file.path == file.path);
        let is_intact = |file: &DataFile| was_checked(file) && !defects.contains_key(&file.path);
        for lost in manifest.lost_events.extract_if(.., |lost| is_intact(&lost.file)) {
            let copies =
                events::copy_events(store, std::slice::from_ref(&lost), |_, id| lost.source_ids.contains(&id))?;
            manifest.events.extend(copies);
            self.repaired.push(format!("{} is intact again: restored its events", lost.file.path));
            // The counts may have been rebuilt without these events.
            manifest.counting_digests.clear();
            self.needs_ranking = true;
        }
        Ok(())
    }

    /// `events` and `runs` derive from no other table, so their files stay listed and are not deleted.
    fn remove_primary_files(&mut self, manifest: &mut Manifest, defects: &DefectsByPath) {
        for events in manifest.events.extract_if(.., |events| defects.contains_key(&events.file.path)) {
            let DataFile { path, row_count, .. } = &events.file;
            self.repaired.push(format!("{path} {}: it had {row_count} events", defects[path]));
            manifest.lost_events.push(events);
        }
        for file in manifest.runs.extract_if(.., |file| defects.contains_key(&file.path)) {
            let DataFile { path, row_count, .. } = &file;
            self.warnings
                .push(format!("{path} {}: the records of {row_count} runs cannot be recovered", defects[path]));
            manifest.last_run_paths.clear();
            manifest.quarantined.push(file);
        }
    }

    fn remove_sequence_files(&mut self, manifest: &mut Manifest, defects: &DefectsByPath) {
        for sequence in manifest.sequences.extract_if(.., |sequence| defects.contains_key(&sequence.file.path)) {
            let path = &sequence.file.path;
            self.warnings.push(format!(
                "{path} {}: overlaps with its logs are not recognized until `preheat ingest --reread`",
                defects[path]
            ));
            for checkpoint in &mut manifest.checkpoints {
                checkpoint.is_fully_hashed &= !sequence.source_ids.contains(&checkpoint.source_id);
            }
        }
    }

    fn remove_ranked_files(&mut self, manifest: &mut Manifest, defects: &DefectsByPath) {
        for hot_set in manifest.hot.extract_if(.., |hot_set| defects.contains_key(&hot_set.file.path)) {
            let path = &hot_set.file.path;
            self.repaired.push(format!("{path} {}: ranked its period again", defects[path]));
            self.needs_ranking = true;
        }
        let current_number = manifest.get_current_generation().map(|generation| generation.number);
        for generation in &mut manifest.generations {
            for plan in generation.plans.extract_if(.., |plan| defects.contains_key(&plan.file.path)) {
                let path = &plan.file.path;
                if Some(generation.number) == current_number {
                    self.repaired.push(format!("{path} {}: built a new generation", defects[path]));
                    self.needs_ranking = true;
                } else {
                    self.warnings.push(format!("{path} {}: that earlier plan cannot be recovered", defects[path]));
                }
            }
        }
    }
}

/// Records the checksums of the files that have none, so that later changes to them are detected.
pub fn add_missing_checksums(store: &Store) -> Result<()> {
    store.run_transaction(|transaction| {
        let mut has_changes = false;
        for file in transaction.manifest.list_table_files_mut().filter(|file| file.checksum.is_none()) {
            file.checksum = Some(store.compute_file_checksum(file)?);
            has_changes = true;
        }
        Ok(has_changes)
    })
}
