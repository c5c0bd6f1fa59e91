//! Step 2 of the protocol: writes a batch's entries with the probation TTL, and deletes obsolete entries.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::decision::{KeyContent, ReplacePolicy, WriteDecision, decide_write};
use super::obsolete::{delete_obsolete_entries, read_values_of_same_type, unlink_owned_entries};
use crate::load::batch::{Batch, CacheEntry, EntryKind};
use crate::load::context::LoadContext;
use crate::load::deduplication::KeyDeduplicator;
use crate::load::environment::Throttles;
use crate::load::memory_budget::{MemoryRequest, estimate_entry_bytes};
use crate::load::outcome::{EntryOutcome, Outcome};
use crate::load::ownership::{PendingId, Provenance};
use crate::redis::backend::{CacheBackend, ConditionalWrite, EntryRef, KeyTtl, StoredValue, WriteResult};

/// A key can change between its read and its write, and a write that is sent twice conflicts with itself.
const MAX_WRITE_ATTEMPTS: usize = 3;
/// Redis counts TTLs in whole milliseconds.
const TTL_RESOLUTION: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq)]
enum EntryState {
    Unprocessed,
    /// The key belongs to a master that this load excludes.
    Excluded,
    /// A write that was sent at this time met an existing key, which may be its own effect after a lost reply.
    Conflicted(Instant),
    Unverified(UnverifiedWrite),
    Completed(Outcome),
}

/// How the expected value of a write was obtained.
#[derive(Clone, Copy, PartialEq)]
enum Expectation {
    Read,
    AssumedMissing,
}

/// An entry whose key has its value.
#[derive(Clone, Copy, PartialEq)]
pub struct UnverifiedWrite {
    pub entry_index: usize,
    /// The outcome if the row verifies: `Written`, `Renewed` or `Replaced`.
    pub outcome: Outcome,
    /// When the key expires without verification.
    pub expiry_time: Option<Instant>,
    /// Whether an earlier load verified this entry.
    pub was_verified: bool,
}

/// What a read found under an entry's key.
#[derive(Clone)]
struct Observation {
    stored_value: StoredValue,
    /// Read only if the value is the entry's.
    ttl: KeyTtl,
}

struct PlannedWrite {
    write: UnverifiedWrite,
    stored_value: StoredValue,
    /// False if the key already has the value.
    needs_command: bool,
}

#[derive(Default)]
pub struct WriteSummary {
    pub unverified: Vec<UnverifiedWrite>,
    pub completed: Vec<EntryOutcome>,
    pub pending_ids: Vec<PendingId>,
    pub not_reached_count: u64,
    pub existing_count: usize,
}

pub struct BatchWriter<'a> {
    context: &'a LoadContext<'a>,
    backend: &'a mut dyn CacheBackend,
    batch: &'a Batch,
    /// Whether to try the writes without reading the keys first, which saves a command per key on a cold cache.
    pub assumes_missing_keys: bool,
    /// One element for each entry of the batch.
    states: Vec<EntryState>,
    existing_count: usize,
    pending_ids: Vec<PendingId>,
    /// Replacements that had no memory. Their stored values are outdated.
    rejected_replacements: Vec<PlannedWrite>,
    /// Set by an error or by the loss of the lock.
    is_aborted: bool,
}

impl<'a> BatchWriter<'a> {
    pub fn new(context: &'a LoadContext<'a>, backend: &'a mut dyn CacheBackend, batch: &'a Batch) -> Self {
        BatchWriter {
            context,
            backend,
            batch,
            assumes_missing_keys: false,
            states: vec![EntryState::Unprocessed; batch.entries.len()],
            existing_count: 0,
            pending_ids: Vec::new(),
            rejected_replacements: Vec::new(),
            is_aborted: false,
        }
    }

    pub fn write_entries(&mut self, deduplicator: &KeyDeduplicator) -> Result<()> {
        let result = self.process_entries(deduplicator);
        self.is_aborted |= result.is_err();
        result
    }

    /// Valid after an error too: what was written must still be verified.
    pub fn into_summary(self) -> WriteSummary {
        let mut summary = WriteSummary {
            existing_count: self.existing_count,
            pending_ids: self.pending_ids,
            ..WriteSummary::default()
        };
        for (entry_index, state) in self.states.into_iter().enumerate() {
            match state {
                EntryState::Unverified(write) => summary.unverified.push(write),
                EntryState::Completed(outcome) => summary.completed.push(EntryOutcome { entry_index, outcome }),
                // Without an abort this state is a bug, which must show as counts that do not add up.
                EntryState::Unprocessed | EntryState::Conflicted(_) => {
                    summary.not_reached_count += u64::from(self.is_aborted)
                }
                EntryState::Excluded => {}
            }
        }
        summary
    }

    fn get_entry_ref(&self, entry_index: usize) -> EntryRef<'a> {
        self.batch.entries[entry_index].as_entry_ref()
    }

    fn process_entries(&mut self, deduplicator: &KeyDeduplicator) -> Result<()> {
        let context = self.context;
        let master_filter = context.mode.get_master_filter();
        let is_first = deduplicator.register_keys(context, self.batch)?;
        let mut entry_indexes = Vec::new();
        let mut unwritable = Vec::new();
        for (entry_index, entry) in self.batch.entries.iter().enumerate() {
            let mut add_unwritable = |outcome| unwritable.push(EntryOutcome { entry_index, outcome });
            match entry.kind {
                _ if master_filter.is_some_and(|address| address != self.backend.get_master_address(&entry.key)) => {
                    self.states[entry_index] = EntryState::Excluded;
                }
                _ if !is_first[entry_index] => self.states[entry_index] = EntryState::Completed(Outcome::Duplicate),
                EntryKind::Absent => add_unwritable(Outcome::Absent),
                EntryKind::Invalid if self.batch.is_discarded(entry) => add_unwritable(Outcome::TooLarge),
                EntryKind::Invalid => add_unwritable(Outcome::Invalid),
                _ if context.is_too_large(entry) => add_unwritable(Outcome::TooLarge),
                _ => entry_indexes.push(entry_index),
            }
        }
        if self.assumes_missing_keys {
            let missing = Observation { stored_value: StoredValue::Missing, ttl: KeyTtl::Missing };
            entry_indexes =
                self.attempt_writes(&entry_indexes, vec![missing; entry_indexes.len()], Expectation::AssumedMissing)?;
        }
        for _ in 0..MAX_WRITE_ATTEMPTS {
            if entry_indexes.is_empty() {
                break;
            }
            let observations = self.observe_keys(&entry_indexes)?;
            entry_indexes = self.attempt_writes(&entry_indexes, observations, Expectation::Read)?;
        }
        for entry_index in entry_indexes {
            self.states[entry_index] = EntryState::Completed(Outcome::Skipped);
        }
        self.complete_unwritable_entries(&unwritable)
    }

    fn observe_keys(&mut self, entry_indexes: &[usize]) -> Result<Vec<Observation>> {
        let turns = &self.context.throttles.redis_turns;
        let entries: Vec<_> = entry_indexes.iter().map(|&entry_index| self.get_entry_ref(entry_index)).collect();
        let turn = turns.acquire_turn(entries.len());
        let stored_values = read_values_of_same_type(self.context, self.backend, &entries)?;
        drop(turn);
        let is_same = |&index: &usize| matches!(&stored_values[index], StoredValue::Value(value) if value == entries[index].value);
        let same_indexes: Vec<_> = (0..entries.len()).filter(is_same).collect();
        let _turn = turns.acquire_turn(same_indexes.len());
        let ttls = self.backend.get_ttls(&same_indexes.iter().map(|&index| entries[index].key).collect::<Vec<_>>())?;
        let mut observations: Vec<_> =
            stored_values.into_iter().map(|stored_value| Observation { stored_value, ttl: KeyTtl::Missing }).collect();
        for (index, ttl) in same_indexes.into_iter().zip(ttls) {
            observations[index].ttl = ttl;
            if ttl == KeyTtl::Missing {
                observations[index].stored_value = StoredValue::Missing;
            }
        }
        Ok(observations)
    }

    /// Returns the indexes of the entries that need another attempt.
    fn attempt_writes(
        &mut self,
        entry_indexes: &[usize],
        observations: Vec<Observation>,
        expectation: Expectation,
    ) -> Result<Vec<usize>> {
        let LoadContext { budget, clock, ownership, .. } = self.context;
        let plan_write = |(&entry_index, observation)| self.plan_write(entry_index, observation);
        let writes: Vec<_> = entry_indexes.iter().zip(observations).filter_map(plan_write).collect();
        let requests: Vec<_> = writes.iter().map(|planned| self.build_memory_request(planned)).collect();
        let reservation = budget.reserve_entries(self.backend, &requests)?;
        let mut send_time = clock.get_monotonic_time();
        let Some(results) = self.send_writes(&writes, &reservation.is_granted, &mut send_time)? else {
            self.is_aborted = true;
            return Ok(Vec::new());
        };
        let mut retry_indexes = Vec::new();
        let mut unused_requests = Vec::new();
        for ((mut planned, request), result) in writes.into_iter().zip(requests).zip(results) {
            let entry_index = planned.write.entry_index;
            match result {
                WriteResult::Written => {
                    let entry = &self.batch.entries[entry_index];
                    if planned.needs_command {
                        planned.write.expiry_time = Some(send_time + self.get_initial_ttl(entry));
                    }
                    if let (Outcome::Replaced, StoredValue::Value(value)) =
                        (planned.write.outcome, &planned.stored_value)
                    {
                        ownership.write_log.supersede_entry(entry.as_entry_ref().with_value(value));
                    }
                    self.states[entry_index] = EntryState::Unverified(planned.write);
                }
                WriteResult::Conflict => {
                    unused_requests.push(request);
                    retry_indexes.push(entry_index);
                    self.states[entry_index] = EntryState::Conflicted(send_time);
                }
                // The key may exist, and then needs no additional memory.
                WriteResult::OutOfMemory if expectation == Expectation::AssumedMissing => {
                    retry_indexes.push(entry_index)
                }
                WriteResult::OutOfMemory => {
                    self.states[entry_index] = EntryState::Completed(Outcome::OutOfMemory);
                    if planned.write.outcome == Outcome::Replaced {
                        self.rejected_replacements.push(planned);
                    }
                }
            }
        }
        budget.release_reservation(self.backend, reservation, &unused_requests);
        Ok(retry_indexes)
    }

    fn get_initial_ttl(&self, entry: &CacheEntry) -> Duration {
        let context = self.context;
        if context.skips_verification(self.batch, entry) {
            entry.ttl
        } else {
            entry.ttl.min(context.job.load.probation_ttl)
        }
    }

    /// Whether a key with the entry's value has the TTL that this load's conflicting write would have left.
    fn is_own_write(&self, entry_index: usize, ttl: KeyTtl) -> bool {
        let (EntryState::Conflicted(send_time), KeyTtl::Remaining(remaining)) = (self.states[entry_index], ttl) else {
            return false;
        };
        let elapsed = self.context.clock.get_monotonic_time() - send_time + TTL_RESOLUTION;
        let initial_ttl = self.get_initial_ttl(&self.batch.entries[entry_index]);
        (initial_ttl.saturating_sub(elapsed)..=initial_ttl).contains(&remaining)
    }

    fn classify_content(&self, entry: EntryRef, observation: &Observation) -> KeyContent {
        let LoadContext { ownership, clock, .. } = self.context;
        match &observation.stored_value {
            StoredValue::Missing => KeyContent::Missing,
            StoredValue::Value(value) if value == entry.value => {
                KeyContent::SameValue(ownership.get_provenance(entry, observation.ttl, clock.get_wall_time()))
            }
            StoredValue::Value(value) if ownership.is_owned(entry.with_value(value)) => KeyContent::OwnedValue,
            _ => KeyContent::ApplicationValue,
        }
    }

    fn select_policy(&self, entry: &CacheEntry, ttl: KeyTtl) -> ReplacePolicy {
        let context = self.context;
        // Renewing a pin that has no TTL changes nothing in Redis, and restores a record that was lost.
        let is_intact_pin = ttl == KeyTtl::Persistent && context.is_persistent(self.batch, entry);
        if context.get_cache(self.batch).replaces_entries {
            ReplacePolicy::Always
        } else if is_intact_pin {
            ReplacePolicy::OwnedValue
        } else {
            ReplacePolicy::OwnedValueAndTtl
        }
    }

    /// Returns `None`, and completes the entry, if its key is left to the application.
    fn plan_write(&mut self, entry_index: usize, observation: Observation) -> Option<PlannedWrite> {
        let entry = &self.batch.entries[entry_index];
        let content = self.classify_content(entry.as_entry_ref(), &observation);
        self.existing_count += usize::from(content != KeyContent::Missing);
        let outcome = match decide_write(content, self.select_policy(entry, observation.ttl), self.context.mode) {
            _ if self.is_own_write(entry_index, observation.ttl) => Outcome::Written,
            WriteDecision::Create => Outcome::Written,
            WriteDecision::Renew => Outcome::Renewed,
            WriteDecision::Replace => Outcome::Replaced,
            WriteDecision::Skip => {
                self.states[entry_index] = EntryState::Completed(Outcome::Skipped);
                return None;
            }
        };
        let expiry_time = match observation.ttl {
            KeyTtl::Remaining(remaining) => Some(self.context.clock.get_monotonic_time() + remaining),
            _ => None,
        };
        let was_verified = outcome == Outcome::Renewed && content == KeyContent::SameValue(Provenance::Verified);
        Some(PlannedWrite {
            write: UnverifiedWrite { entry_index, outcome, expiry_time, was_verified },
            stored_value: observation.stored_value,
            needs_command: !matches!(content, KeyContent::SameValue(_)),
        })
    }

    fn build_memory_request(&self, planned: &PlannedWrite) -> MemoryRequest {
        let entry = self.get_entry_ref(planned.write.entry_index);
        let entry_bytes = estimate_entry_bytes(entry);
        let freed_bytes = match &planned.stored_value {
            StoredValue::Value(value) => estimate_entry_bytes(entry.with_value(value)),
            _ => 0,
        };
        let node_index = self.backend.get_node_index(entry.key);
        MemoryRequest { node_index, entry_bytes, additional_bytes: (entry_bytes - freed_bytes).max(0) }
    }

    /// Returns one result for each write, or `None` if the lock is lost. A renewal or a dry run sends nothing.
    fn send_writes(
        &mut self,
        writes: &[PlannedWrite],
        is_granted: &[bool],
        send_time: &mut Instant,
    ) -> Result<Option<Vec<WriteResult>>> {
        let context = self.context;
        let is_sent = |&index: &usize| is_granted[index] && writes[index].needs_command && !context.mode.is_dry_run();
        let sent_indexes: Vec<_> = (0..writes.len()).filter(is_sent).collect();
        let batch = self.batch;
        let build_command = |&index: &usize| {
            let entry = &batch.entries[writes[index].write.entry_index];
            let expected = &writes[index].stored_value;
            ConditionalWrite { entry: entry.as_entry_ref(), expected, ttl: self.get_initial_ttl(entry) }
        };
        let commands: Vec<_> = sent_indexes.iter().map(build_command).collect();
        let Throttles { redis: throttle, redis_turns, .. } = context.throttles;
        throttle.wait_for_quota(writes.len());
        let turn = redis_turns.acquire_turn(commands.len());
        // The lease can expire during either wait.
        if context.mode.is_lock_lost() {
            return Ok(None);
        }
        let pending = &context.ownership.pending;
        let now = context.clock.get_wall_time();
        self.pending_ids.extend(pending.add_writes(self.backend, &context.budget, &commands, now)?);
        *send_time = context.clock.get_monotonic_time();
        let replies =
            throttle.run_measured(batch.cache_index, commands.len(), || self.backend.compare_and_set(&commands))?;
        drop(turn);
        let get_default_result =
            |&granted: &bool| if granted { WriteResult::Written } else { WriteResult::OutOfMemory };
        let mut results: Vec<_> = is_granted.iter().map(get_default_result).collect();
        for ((index, command), reply) in sent_indexes.into_iter().zip(&commands).zip(replies) {
            if reply == WriteResult::OutOfMemory {
                context.budget.mark_node_full(self.backend.get_master_address(command.entry.key));
            }
            results[index] = reply;
        }
        Ok(Some(results))
    }

    /// Unlinks the owned entries that no longer match a row, and completes the `unwritable` entries.
    fn complete_unwritable_entries(&mut self, unwritable: &[EntryOutcome]) -> Result<()> {
        let context = self.context;
        let is_removed = delete_obsolete_entries(context, self.backend, self.batch, unwritable)?;
        let mut outdated_entries = Vec::new();
        for planned in &self.rejected_replacements {
            let entry = self.get_entry_ref(planned.write.entry_index);
            outdated_entries.extend(context.ownership.find_owned_entry(entry, &planned.stored_value));
        }
        unlink_owned_entries(context, self.backend, &outdated_entries)?;
        for &EntryOutcome { entry_index, outcome } in unwritable {
            let outcome =
                if outcome == Outcome::Absent && is_removed[entry_index] { Outcome::Removed } else { outcome };
            self.states[entry_index] = EntryState::Completed(outcome);
        }
        Ok(())
    }
}
