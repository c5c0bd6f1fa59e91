//! Runs the protocol on one pair of connections, writing new batches while earlier ones wait for their second read.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::commit_monitor::CommitMonitor;
use super::commit_wait::{CommitStatus, get_commit_status, get_late_read_delay};
use super::verifier::{BatchVerifier, VerificationError};
use super::writer::{BatchWriter, UnverifiedWrite};
use crate::common::throttle::set_batch_scheduling;
use crate::hydrate::TransactionSnapshot;
use crate::load::batch::{Batch, count_entries};
use crate::load::context::LoadContext;
use crate::load::deduplication::KeyDeduplicator;
use crate::load::fetcher::EntryFetcher;
use crate::load::ownership::PendingId;
use crate::load::queue::{LoadQueue, QueuedBatch};
use crate::load::statistics::LoadStatistics;
use crate::redis::backend::CacheBackend;

/// The limit on the unverified batches of all workers. It is reduced by what the plan's ids take, down to the minimum.
const MAX_PENDING_BYTES: usize = 256 << 20;
const MIN_PENDING_BYTES: usize = 48 << 20;
const BYTES_PER_PLANNED_ID: usize = 50;
/// Half of the backlog at which Redis resynchronizes a replica in full.
const MAX_REPLICA_LAG_BYTES: i64 = 32 << 20;
const REPLICA_WAIT_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// If open transactions delay a batch by more than this, its rows are also read in the meantime.
const INTERIM_READ_DELAY: Duration = Duration::from_millis(500);
const NO_TRANSACTIONS: TransactionSnapshot = TransactionSnapshot::Visible(Vec::new());

/// What the workers of one load share.
pub struct WorkerShared<'a> {
    pub context: &'a LoadContext<'a>,
    pub queue: LoadQueue,
    pub deduplicator: KeyDeduplicator,
    pub statistics: LoadStatistics<'a>,
    pub commit_monitor: CommitMonitor,
    pub pending_bytes: AtomicUsize,
}

/// A batch that is written and not yet verified.
struct PendingBatch {
    batch: Batch,
    unverified: Vec<UnverifiedWrite>,
    pending_ids: Vec<PendingId>,
    write_time: Instant,
    due_time: Instant,
    size_bytes: usize,
    /// The transactions to wait for. `None` until they are listed, at some time after the write.
    open_transactions: Option<TransactionSnapshot>,
    has_interim_read: bool,
}

pub struct Worker<'a, 'f> {
    shared: &'a WorkerShared<'a>,
    fetcher: &'a mut EntryFetcher<'f>,
    backend: &'a mut dyn CacheBackend,
    /// In the order of their writes.
    pending: VecDeque<PendingBatch>,
    /// Whether under a quarter of the previous batch's keys existed.
    is_cache_cold: bool,
}

impl<'a, 'f> Worker<'a, 'f> {
    pub fn new(
        shared: &'a WorkerShared<'a>,
        fetcher: &'a mut EntryFetcher<'f>,
        backend: &'a mut dyn CacheBackend,
    ) -> Self {
        Worker { shared, fetcher, backend, pending: VecDeque::new(), is_cache_cold: false }
    }

    /// Processes batches until none is left, and returns the first error. Pending batches are verified even after one.
    pub fn process_queue(mut self) -> Result<()> {
        set_batch_scheduling();
        let mut result = Ok(());
        loop {
            let step_result = if let Some(queued) = self.take_next_batch() {
                self.write_batch(queued)
            } else if let Some(index) = (0..self.pending.len()).min_by_key(|&index| self.pending[index].due_time) {
                self.advance_batch(index)
            } else {
                return result.and(self.backend.flush_queued_writes());
            };
            if step_result.is_err() {
                self.shared.queue.close();
                // The retry timeout has been spent on this outage, so pending batches must fail immediately.
                self.backend.disable_retries();
                self.fetcher.disable_retries();
            }
            result = result.and(step_result);
        }
    }

    /// Returns `None` if a pending batch must be verified first, or if the load is ending.
    fn take_next_batch(&self) -> Option<QueuedBatch> {
        let context = self.shared.context;
        let now = context.clock.get_monotonic_time();
        let is_due = self.pending.iter().any(|pending| pending.due_time <= now);
        let id_count: usize = context.plan.caches.iter().map(|ids| ids.count_ids() as usize).sum();
        let max_bytes = MAX_PENDING_BYTES.saturating_sub(id_count * BYTES_PER_PLANNED_ID).max(MIN_PENDING_BYTES);
        let is_full = self.shared.pending_bytes.load(Ordering::Relaxed) >= max_bytes && !self.pending.is_empty();
        if is_due || is_full || context.stop_flag.is_set() || context.mode.is_lock_lost() {
            return None;
        }
        let max_size = context.throttles.redis.get_max_batch_size();
        self.shared.queue.take_next_batch(|cache_index| context.get_batch_size(cache_index).min(max_size))
    }

    /// Steps 1 and 2.
    fn write_batch(&mut self, QueuedBatch { cache_index, ranks }: QueuedBatch) -> Result<()> {
        let WorkerShared { context, deduplicator, statistics, .. } = self.shared;
        let cache = &context.job.caches[cache_index];
        let batch =
            match self.wait_for_replicas().and_then(|()| context.fetch_prefix(self.fetcher, cache_index, &ranks)) {
                Ok(Some(batch)) if !context.mode.is_lock_lost() => batch,
                abandoned => {
                    statistics.record_not_reached(ranks.iter().map(|&rank| count_entries(cache, rank)).sum());
                    return abandoned.map(drop);
                }
            };
        self.shared.queue.return_ids(cache_index, &ranks[batch.ranks.len()..]);
        let key_count = batch.entries.len();
        for failure in &batch.failures {
            let id = context.plan.caches[cache_index].get(batch.ranks[failure.id_index]);
            context.diagnostics.lock().add_failed_id(cache_index, id, &failure.error);
        }

        let mut writer = BatchWriter::new(context, self.backend, &batch);
        writer.assumes_missing_keys = self.is_cache_cold && !context.mode.is_dry_run();
        let result = writer.write_entries(deduplicator);
        let summary = writer.into_summary();
        self.is_cache_cold = 4 * summary.existing_count < batch.entries.len();
        statistics.record_outcomes(self.backend, &batch, &summary.completed);
        statistics.record_not_reached(summary.not_reached_count);
        tracing::info!(cache = cache.name, key_count, unverified_count = summary.unverified.len(), "wrote batch");
        self.add_pending_batch(batch, summary.unverified, summary.pending_ids);
        result
    }

    fn add_pending_batch(&mut self, batch: Batch, unverified: Vec<UnverifiedWrite>, pending_ids: Vec<PendingId>) {
        let context = self.shared.context;
        let mut reread_writes = unverified.iter().filter(|write| {
            !context.mode.is_dry_run() && !context.skips_verification(&batch, &batch.entries[write.entry_index])
        });
        let needs_second_read = reread_writes.clone().next().is_some();
        let open_transactions = if !reread_writes.any(|write| !write.was_verified) {
            // An entry that has stayed in Redis since its verification has not been deleted by any transaction.
            Some(NO_TRANSACTIONS)
        } else if context.get_cache(&batch).sql.is_none() {
            Some(TransactionSnapshot::Hidden)
        } else {
            None
        };
        let write_time = context.clock.get_monotonic_time();
        let due_time = if needs_second_read { write_time + context.job.load.settle_delay } else { write_time };
        let size_bytes = batch.estimate_memory_bytes();
        self.shared.pending_bytes.fetch_add(size_bytes, Ordering::Relaxed);
        self.pending.push_back(PendingBatch {
            batch,
            unverified,
            pending_ids,
            write_time,
            due_time,
            size_bytes,
            open_transactions,
            has_interim_read: false,
        });
    }

    fn wait_for_replicas(&mut self) -> Result<()> {
        let LoadContext { job, clock, budget, stop_flag, .. } = self.shared.context;
        let is_lagging = || job.load.is_adaptive && budget.get_max_replica_lag_bytes() > MAX_REPLICA_LAG_BYTES;
        if !is_lagging() {
            return Ok(());
        }
        tracing::info!(lag_bytes = budget.get_max_replica_lag_bytes(), "pausing for a Redis replica");
        let deadline = clock.get_monotonic_time() + REPLICA_WAIT_TIMEOUT;
        while is_lagging() && clock.get_monotonic_time() < deadline && !stop_flag.is_set() {
            clock.sleep(POLL_INTERVAL);
            for node_index in self.backend.list_masters()? {
                budget.refresh_node(self.backend, node_index)?;
            }
        }
        Ok(())
    }

    /// Waits until the batch at `index` is due, and updates its open transactions. One query serves many batches.
    fn poll_transactions(&mut self, index: usize) -> Result<TransactionSnapshot> {
        let clock = self.shared.context.clock;
        let earlier = self.pending[index].open_transactions.clone();
        let mut snapshot = match earlier {
            Some(snapshot) => snapshot,
            None => self.fetcher.snapshot_write_transactions()?,
        };
        if self.pending[index].open_transactions.is_none() {
            for pending in &mut self.pending {
                pending.open_transactions.get_or_insert_with(|| snapshot.clone());
            }
        }
        clock.sleep(self.pending[index].due_time.saturating_duration_since(clock.get_monotonic_time()));
        if matches!(&snapshot, TransactionSnapshot::Visible(transactions) if !transactions.is_empty()) {
            let remaining = self.fetcher.find_open_transactions(&snapshot)?;
            for known in self.pending.iter_mut().flat_map(|pending| &mut pending.open_transactions) {
                if *known == snapshot {
                    known.clone_from(&remaining);
                }
            }
            snapshot = remaining;
        }
        Ok(snapshot)
    }

    /// Takes the batch at `index` one step towards its verification.
    fn advance_batch(&mut self, index: usize) -> Result<()> {
        let context = self.shared.context;
        let config = &context.job.load;
        if context.mode.is_lock_lost() {
            return self.complete_batch(index, |_, _| Ok(()));
        }
        let snapshot = match self.poll_transactions(index) {
            Ok(snapshot) => snapshot,
            Err(error) => return self.abandon_batch(index, Err(VerificationError::Source(error))),
        };
        let pending = &self.pending[index];
        let age = context.clock.get_monotonic_time() - pending.write_time;
        // Such entries would not last until a late read, and their TTL bounds their staleness as `probation` does.
        let max_short_ttl = config.probation_ttl.min(2 * get_late_read_delay(config));
        let is_short_lived = |write: &UnverifiedWrite| {
            let entry = &pending.batch.entries[write.entry_index];
            entry.ttl <= max_short_ttl && !context.is_persistent(&pending.batch, entry)
        };
        let status = match get_commit_status(config, &snapshot, age) {
            CommitStatus::Waiting if pending.unverified.iter().all(is_short_lived) => CommitStatus::Complete,
            status => status,
        };
        if let CommitStatus::TimedOut(transaction) = status {
            context.diagnostics.lock().blocking_transaction.get_or_insert_with(|| transaction.to_string());
            self.shared.queue.close();
        }
        let is_ending = context.stop_flag.is_set() || context.diagnostics.lock().blocking_transaction.is_some();
        match status {
            CommitStatus::Complete => self.complete_batch(index, |verifier, fetcher| verifier.verify_entries(fetcher)),
            CommitStatus::Waiting if !is_ending => self.postpone_batch(index, &snapshot, age),
            _ => self.abandon_batch(index, Ok(())),
        }
    }

    /// Reads the rows once during a long wait, so that an entry that is already stale does not stay for all of it.
    fn postpone_batch(&mut self, index: usize, snapshot: &TransactionSnapshot, age: Duration) -> Result<()> {
        let WorkerShared { context, statistics, commit_monitor, .. } = self.shared;
        let pending = &mut self.pending[index];
        let is_long_wait =
            *snapshot == TransactionSnapshot::Hidden || age > context.job.load.settle_delay + INTERIM_READ_DELAY;
        if is_long_wait && !pending.has_interim_read {
            pending.has_interim_read = true;
            let mut verifier =
                BatchVerifier::new(context, commit_monitor, self.backend, &pending.batch, &mut pending.unverified);
            let result = verifier.unlink_changed_entries(self.fetcher);
            let outcomes = verifier.into_outcomes();
            statistics.record_outcomes(self.backend, &pending.batch, &outcomes);
            if result.is_err() {
                return self.abandon_batch(index, result);
            }
        }
        let due_time = context.clock.get_monotonic_time() + POLL_INTERVAL;
        self.pending[index].due_time = due_time;
        // Later batches wait for the same transactions, so they need no queries of their own.
        for later in self.pending.range_mut(index + 1..).filter(|later| later.has_interim_read) {
            later.due_time = later.due_time.max(due_time);
        }
        Ok(())
    }

    fn abandon_batch(&mut self, index: usize, result: Result<(), VerificationError>) -> Result<()> {
        self.complete_batch(index, |verifier, _| {
            verifier.roll_back_writes();
            result
        })
    }

    /// Removes the batch at `index`, and records the outcome that `finalize` gives each entry, or else `Unverified`.
    fn complete_batch(
        &mut self,
        index: usize,
        finalize: impl FnOnce(&mut BatchVerifier, &mut EntryFetcher) -> Result<(), VerificationError>,
    ) -> Result<()> {
        let WorkerShared { context, commit_monitor, .. } = self.shared;
        let Some(mut pending) = self.pending.remove(index) else { return Ok(()) };
        self.shared.pending_bytes.fetch_sub(pending.size_bytes, Ordering::Relaxed);
        let batch = &pending.batch;
        let mut verifier = BatchVerifier::new(context, commit_monitor, self.backend, batch, &mut pending.unverified);
        let result = finalize(&mut verifier, self.fetcher);
        let is_settled = verifier.abandon_remaining_writes() == 0;
        let outcomes = verifier.into_outcomes();
        let loaded_count = outcomes.iter().filter(|entry| entry.outcome.is_loaded()).count();
        tracing::info!(
            cache = context.get_cache(batch).name,
            key_count = outcomes.len(),
            loaded_count,
            "verified batch"
        );
        self.shared.statistics.record_outcomes(self.backend, batch, &outcomes);
        match result {
            Ok(()) if is_settled => context.ownership.pending.remove_writes(self.backend, &pending.pending_ids),
            Ok(()) => Ok(()),
            Err(VerificationError::Source(error)) => context.fail_cache(batch.cache_index, error),
            Err(VerificationError::Backend(error)) => Err(error),
        }
    }
}
