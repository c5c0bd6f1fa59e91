//! Steps 3 and 4 of the protocol: reads a batch's rows again, then gives each entry its full TTL or unlinks it.

use std::time::Duration;

use anyhow::Result;

use super::commit_monitor::CommitMonitor;
use super::writer::UnverifiedWrite;
use crate::common::time::Timestamp;
use crate::load::batch::{Batch, CacheEntry, EntryKind};
use crate::load::context::LoadContext;
use crate::load::fetcher::EntryFetcher;
use crate::load::memory_budget::estimate_entry_bytes;
use crate::load::outcome::{EntryOutcome, Outcome};
use crate::load::ownership::{Durability, EntryDigest, EntryRecord, RecordExpiry};
use crate::redis::backend::{CacheBackend, FinalAction, Finalization};

pub enum VerificationError {
    /// It may affect only the batch's cache.
    Source(anyhow::Error),
    Backend(anyhow::Error),
}

pub struct BatchVerifier<'a> {
    context: &'a LoadContext<'a>,
    commit_monitor: &'a CommitMonitor,
    backend: &'a mut dyn CacheBackend,
    batch: &'a Batch,
    /// The writes that have no outcome yet.
    writes: &'a mut Vec<UnverifiedWrite>,
    outcomes: Vec<EntryOutcome>,
}

impl<'a> BatchVerifier<'a> {
    pub fn new(
        context: &'a LoadContext<'a>,
        commit_monitor: &'a CommitMonitor,
        backend: &'a mut dyn CacheBackend,
        batch: &'a Batch,
        writes: &'a mut Vec<UnverifiedWrite>,
    ) -> Self {
        BatchVerifier { context, commit_monitor, backend, batch, writes, outcomes: Vec::new() }
    }

    /// Reads the rows again and finalizes the entries. Stops without an error if the lock is lost.
    pub fn verify_entries(&mut self, fetcher: &mut EntryFetcher) -> Result<(), VerificationError> {
        if self.context.mode.is_dry_run() {
            for write in std::mem::take(self.writes) {
                self.add_outcome(&write, write.outcome);
            }
            return Ok(());
        }
        self.unlink_changed_entries(fetcher).inspect_err(|_| self.roll_back_writes())?;
        self.extend_ttls().map_err(VerificationError::Backend)
    }

    /// Reads the rows again, and completes the entries whose rows have changed.
    pub fn unlink_changed_entries(&mut self, fetcher: &mut EntryFetcher) -> Result<(), VerificationError> {
        let is_unchanged = self.reread_rows(fetcher).map_err(VerificationError::Source)?;
        let batch = self.batch;
        let is_changed = |write: &UnverifiedWrite| !is_unchanged[batch.entries[write.entry_index].id_index];
        let changed_entries: Vec<_> =
            self.writes.iter().filter(|write| is_changed(write)).map(|write| self.get_entry(write)).collect();
        if changed_entries.is_empty() || self.context.mode.is_lock_lost() {
            return Ok(());
        }
        let unlinks: Vec<_> = changed_entries.iter().map(|entry| Finalization::unlink(entry.as_entry_ref())).collect();
        let was_present = self.backend.finalize_entries(&unlinks).map_err(VerificationError::Backend)?;
        let changed_writes: Vec<_> = self.writes.extract_if(.., |write| is_changed(write)).collect();
        for write in changed_writes {
            self.add_outcome(&write, Outcome::Changed);
        }
        let uninvalidated = changed_entries.into_iter().zip(was_present).filter(|(_, was_present)| *was_present);
        self.diagnose_changed_rows(fetcher, uninvalidated.map(|(entry, _)| entry.id_index).collect())
            .map_err(VerificationError::Source)
    }

    /// Unlinks the values that this load wrote and cannot verify.
    pub fn roll_back_writes(&mut self) {
        let writes =
            self.writes.iter().filter(|write| self.needs_verification(write) && write.outcome != Outcome::Renewed);
        let unlinks: Vec<_> = writes.map(|write| Finalization::unlink(self.get_entry(write).as_entry_ref())).collect();
        if self.backend.finalize_entries(&unlinks).is_ok() {
            self.abandon_remaining_writes();
        } else {
            tracing::info!(key_count = unlinks.len(), "cannot unlink unverified keys; they expire with `probation`");
        }
    }

    /// Gives the outcome `Unverified` to the writes that have none, and returns their number.
    pub fn abandon_remaining_writes(&mut self) -> usize {
        let writes = std::mem::take(self.writes);
        writes.iter().for_each(|write| self.add_outcome(write, Outcome::Unverified));
        writes.len()
    }

    pub fn into_outcomes(self) -> Vec<EntryOutcome> {
        self.outcomes
    }

    fn add_outcome(&mut self, write: &UnverifiedWrite, outcome: Outcome) {
        let is_cached_marker = self.get_entry(write).kind == EntryKind::AbsentMarker && outcome.is_cached();
        let outcome = if is_cached_marker { Outcome::NegativeCached } else { outcome };
        self.outcomes.push(EntryOutcome { entry_index: write.entry_index, outcome });
    }

    fn get_entry(&self, write: &UnverifiedWrite) -> &'a CacheEntry {
        &self.batch.entries[write.entry_index]
    }

    fn needs_verification(&self, write: &UnverifiedWrite) -> bool {
        !self.context.skips_verification(self.batch, self.get_entry(write))
    }

    /// Returns whether each id of the batch is unchanged. An id that needs no verification counts as unchanged.
    fn reread_rows(&self, fetcher: &mut EntryFetcher) -> Result<Vec<bool>> {
        let writes = self.writes.iter().filter(|write| self.needs_verification(write));
        let mut id_indexes: Vec<_> = writes.map(|write| self.get_entry(write).id_index).collect();
        id_indexes.sort_unstable();
        id_indexes.dedup();
        let mut is_unchanged = vec![true; self.batch.ranks.len()];
        if self.commit_monitor.proves_rows_unchanged(fetcher, self.batch.cache_index)? {
            return Ok(is_unchanged);
        }
        let throttle = &self.context.throttles.database;
        let results = throttle
            .run_throttled(self.batch.cache_index, id_indexes.len(), || fetcher.verify_rows(self.batch, &id_indexes))?;
        for (id_index, result) in id_indexes.into_iter().zip(results) {
            is_unchanged[id_index] = result;
        }
        Ok(is_unchanged)
    }

    /// Records which columns have changed, for those of `id_indexes` that are among the hottest ids.
    fn diagnose_changed_rows(&self, fetcher: &mut EntryFetcher, mut id_indexes: Vec<usize>) -> Result<()> {
        let LoadContext { throttles, diagnostics, .. } = self.context;
        id_indexes.retain(|id_index| self.batch.column_digests.contains_key(id_index));
        id_indexes.dedup();
        if id_indexes.is_empty() {
            return Ok(());
        }
        let find_columns = || fetcher.find_changed_columns(self.batch, &id_indexes);
        let changed_columns =
            throttles.database.run_throttled(self.batch.cache_index, id_indexes.len(), find_columns)?;
        for (id_index, columns) in id_indexes.into_iter().zip(changed_columns).filter(|(_, names)| !names.is_empty()) {
            diagnostics.lock().add_changed_row(self.batch.cache_index, self.batch.ranks[id_index], columns);
        }
        Ok(())
    }

    /// A value that contains its deadline must expire at that time.
    fn get_final_ttl(&self, entry: &CacheEntry, now: Timestamp) -> Duration {
        let cache = self.context.get_cache(self.batch);
        if cache.entries[entry.config_index].is_time_dependent || cache.command.is_some() {
            Duration::from_micros((self.batch.get_deadline(entry.ttl) - now).as_micros().max(0) as u64)
        } else {
            entry.ttl
        }
    }

    fn build_record(&self, entry: &CacheEntry, now: Timestamp) -> EntryRecord {
        let context = self.context;
        EntryRecord {
            key: entry.key.as_slice().into(),
            is_hash: entry.is_hash,
            digest: EntryDigest::from_entry(entry.as_entry_ref()),
            size_bytes: estimate_entry_bytes(entry.as_entry_ref()) as u32,
            expiry: RecordExpiry::from_ttl(now, self.get_final_ttl(entry, now)),
            handle: entry.key_depends_on_row.then(|| context.get_entry_handle(self.batch, entry)),
            pin_ttl_millis: context.is_persistent(self.batch, entry).then_some(entry.ttl.as_millis() as u64),
        }
    }

    /// Returns `None` for an entry that was written with its full TTL.
    fn choose_action(&self, write: &UnverifiedWrite, durability: Durability, now: Timestamp) -> Option<FinalAction> {
        let context = self.context;
        let entry = self.get_entry(write);
        let is_pin_recorded = || durability == Durability::Stored || context.ownership.is_pinned(entry.as_entry_ref());
        if context.is_persistent(self.batch, entry) && is_pin_recorded() {
            return Some(FinalAction::Persist);
        }
        let has_full_ttl = !self.needs_verification(write) && write.outcome != Outcome::Renewed;
        (!has_full_ttl).then(|| FinalAction::Expire(self.get_final_ttl(entry, now)))
    }

    /// Records the remaining entries as owned, then gives each its full TTL if its key still has its value.
    fn extend_ttls(&mut self) -> Result<()> {
        let context = self.context;
        if self.writes.is_empty() || context.mode.is_lock_lost() {
            return Ok(());
        }
        let now = context.clock.get_wall_time();
        let records = self.writes.iter().map(|write| self.build_record(self.get_entry(write), now)).collect();
        let durability = context.ownership.record_entries(self.backend, &context.budget, records, now)?;
        let actions: Vec<_> = self.writes.iter().map(|write| self.choose_action(write, durability, now)).collect();
        let build_finalization = |(write, &action): (&UnverifiedWrite, &Option<FinalAction>)| {
            Some(Finalization { entry: self.get_entry(write).as_entry_ref(), action: action? })
        };
        let finalizations: Vec<_> = self.writes.iter().zip(&actions).filter_map(build_finalization).collect();
        let turn = context.throttles.redis_turns.acquire_turn(finalizations.len());
        // The lease can expire during the wait for a turn.
        if context.mode.is_lock_lost() {
            return Ok(());
        }
        let mut matches = self.backend.finalize_entries(&finalizations)?.into_iter();
        drop(turn);
        let end_time = context.clock.get_monotonic_time();
        for (write, action) in std::mem::take(self.writes).into_iter().zip(actions) {
            let outcome = if action.is_none() || matches.next() == Some(true) {
                write.outcome
            } else if write.expiry_time.is_some_and(|expiry_time| expiry_time <= end_time) {
                context.diagnostics.lock().lapsed_count += 1;
                Outcome::Unverified
            } else {
                Outcome::Invalidated
            };
            self.add_outcome(&write, outcome);
        }
        Ok(())
    }
}
