//! Runs the stages of a load: preflight checks, auxiliary keys, the workers, and metadata compaction.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;

use super::batch::count_entries;
use super::batch_size::BatchSizer;
use super::connection_pool::{ConnectionPool, Connections};
use super::context::LoadContext;
use super::deduplication::KeyDeduplicator;
use super::diagnostics::Diagnostics;
use super::environment::{Clock, Connector, JobConnector, SystemClock, Throttles};
use super::fetcher::EntryFetcher;
use super::memory_budget::{MemoryBudget, RefreshPolicy};
use super::ownership::Ownership;
use super::plan::{Plan, PlanIndex};
use super::preflight::{GuardPolicy, Preflight, TtlPolicy};
use super::protocol::{CommitMonitor, Worker, WorkerShared};
use super::queue::LoadQueue;
use super::report::Interruptions;
use super::statistics::LoadStatistics;
use super::{LoadMode, LoadReport, admission, auxiliary};
use crate::common::parallel::join_thread;
use crate::common::progress::Progress;
use crate::common::stop_flag::StopFlag;
use crate::config::{self, Job};
use crate::redis::backend::{CacheBackend, NodeStatus};
use crate::store::job_state::JobState;

const MIN_IDS_PER_EXTRA_WORKER: usize = 1000;

#[derive(Debug)]
pub struct LoadError {
    pub cause: anyhow::Error,
    /// The counts so far, if the workers had started.
    pub partial_report: Option<Box<LoadReport>>,
}

impl From<anyhow::Error> for LoadError {
    fn from(cause: anyhow::Error) -> LoadError {
        LoadError { cause, partial_report: None }
    }
}

/// The arguments of one load, and the problems that it has met.
#[derive(Clone, Copy)]
struct LoadRequest<'a> {
    plan: &'a Plan,
    mode: LoadMode<'a>,
    progress: &'a dyn Progress,
    diagnostics: &'a Mutex<Diagnostics>,
}

/// Loads plans for one job. Its rate limits, batch sizes, connections, commands and ownership records carry over from one load to the next.
pub struct Loader<'a> {
    job: &'a Job,
    redis_config: &'a config::RedisConfig,
    connection_pool: ConnectionPool<'a>,
    clock: &'a dyn Clock,
    throttles: Throttles,
    /// Once it is set, no new batch starts.
    stop_flag: StopFlag,
    guard_policy: GuardPolicy,
    /// One element for each cache.
    batch_sizers: Vec<Mutex<BatchSizer>>,
    state: Arc<dyn JobState>,
    /// The records as of the previous load, so that the next reads only the new ones.
    ownership: Option<Ownership>,
}

impl<'a> Loader<'a> {
    /// Opens no connection.
    pub fn new(job: &'a Job, stop_flag: StopFlag) -> Result<Loader<'a>> {
        Loader::with_environment(job, Box::new(JobConnector::new(job)), &SystemClock, stop_flag)
    }

    pub(super) fn with_environment(
        job: &'a Job,
        connector: Box<dyn Connector<'a> + 'a>,
        clock: &'a dyn Clock,
        stop_flag: StopFlag,
    ) -> Result<Loader<'a>> {
        let redis_config = job.validate_for_load()?;
        Ok(Loader {
            job,
            redis_config,
            state: connector.open_state()?,
            connection_pool: ConnectionPool::new(job, connector, clock),
            clock,
            throttles: Throttles::from_config(job),
            stop_flag,
            guard_policy: GuardPolicy::Enforce,
            batch_sizers: job.caches.iter().map(|_| Mutex::default()).collect(),
            ownership: None,
        })
    }

    pub fn with_guard_policy(self, guard_policy: GuardPolicy) -> Loader<'a> {
        Loader { guard_policy, ..self }
    }

    /// A cache or an id that fails causes a warning. The load fails if a server is unavailable, or every cache fails.
    pub fn load_plan(&mut self, plan: &Plan, mode: LoadMode, progress: &dyn Progress) -> Result<LoadReport, LoadError> {
        let earlier_ownership = self.ownership.take();
        let diagnostics = Mutex::default();
        let mut connections = self.connection_pool.acquire_connections()?;
        let request = LoadRequest { plan, mode, progress, diagnostics: &diagnostics };
        let result = self.run_load(request, &mut connections, earlier_ownership);
        self.connection_pool.release_connections(connections);
        if result.is_err() || diagnostics.lock().has_cache_errors() {
            self.connection_pool.close_connections();
        }
        let (report, ownership) = result?;
        self.ownership = ownership;
        Ok(report)
    }

    /// Returns the ownership records too, if the next load can use them.
    fn run_load(
        &self,
        request: LoadRequest,
        Connections { fetcher, backend, .. }: &mut Connections,
        earlier_ownership: Option<Ownership>,
    ) -> Result<(LoadReport, Option<Ownership>), LoadError> {
        let LoadRequest { plan, mode, diagnostics, .. } = request;
        tracing::info!(mode = <&str>::from(mode), generation = plan.generation, "starting load");
        let backend = &mut **backend;
        let initial_statuses = get_master_statuses(backend)?;
        let mut ownership = match earlier_ownership {
            Some(ownership) if ownership.is_reusable()? => ownership,
            _ => Ownership::new(self.job, self.state.clone())?,
        };
        ownership.read_new_records(backend, self.clock.get_wall_time())?;
        let result = self.load_entries(request, &ownership, fetcher, backend);
        let store_error = ownership.flush_records().map(String::from);
        let (mut report, worker_result) = result?;

        let total_failure = diagnostics.lock().take_total_failure(plan);
        diagnostics.lock().append_messages(self.job, plan, &mut report);
        let is_recorded = store_error.is_none() && mode.can_write();
        report
            .warnings
            .extend(store_error.map(|error| format!("cannot record the loaded entries in the store: {error}")));
        let result = worker_result.and(total_failure.map_or(Ok(()), Err)).and_then(|()| {
            if is_recorded { self.maintain_records(request, ownership, backend, &mut report) } else { Ok(None) }
        });
        let ownership = match result {
            Ok(ownership) => ownership,
            Err(cause) => return Err(LoadError { cause, partial_report: Some(Box::new(report)) }),
        };
        if let Ok(final_statuses) = get_master_statuses(backend) {
            report.add_server_diagnostics(self.redis_config, &initial_statuses, &final_statuses);
        }
        tracing::info!(loaded_bytes = report.bytes, warning_count = report.warnings.len(), "finished load");
        Ok((report, ownership))
    }

    /// Fails before any entry is written. A later error is returned with the report of what was done.
    fn load_entries(
        &self,
        request: LoadRequest,
        ownership: &Ownership,
        fetcher: &mut EntryFetcher,
        backend: &mut dyn CacheBackend,
    ) -> Result<(LoadReport, Result<()>)> {
        let LoadRequest { plan, mode, progress, diagnostics } = request;
        let mut context = self.build_context(request, ownership, backend)?;
        let mut preflight = Preflight { context: &context, fetcher, backend, guard_policy: self.guard_policy };
        let preflight_result = preflight.run_checks(&*self.state)?;
        context.ttl_policies = preflight_result.ttl_policies;
        let context = &context;
        let exceeds_budget = preflight_result.estimated_bytes > context.budget.get_available_bytes();
        // Auxiliary keys are small and cannot be written in part, so they get memory before the entries.
        let auxiliary_report = auxiliary::publish_auxiliary_keys(context, fetcher, backend)?;
        let order =
            if exceeds_budget { admission::order_for_limited_memory(context, fetcher)? } else { plan.order_by_tier() };
        // Concurrent workers would exhaust the budget out of order.
        let worker_count = if exceeds_budget { NonZeroUsize::MIN } else { self.count_workers(&order) };

        self.throttles.redis_turns.set_round_trip_time(backend.get_round_trip_time());
        let planned_count = plan.count_keys(self.job);
        progress.start_stage("load", planned_count);
        tracing::info!(planned_count, worker_count, exceeds_budget, "loading entries");
        let shared = WorkerShared {
            context,
            queue: LoadQueue::new(order),
            deduplicator: KeyDeduplicator::with_capacity(planned_count as usize),
            statistics: LoadStatistics::new(context, progress),
            commit_monitor: CommitMonitor::start(context, fetcher)?,
            pending_bytes: Default::default(),
        };
        let worker_result = self.run_workers(&shared, fetcher, backend, worker_count);
        for index in shared.queue.take_remaining() {
            let cache = &self.job.caches[usize::from(index.cache_index)];
            shared.statistics.record_not_reached(count_entries(cache, index.rank));
        }

        let mut report = shared.statistics.build_report(planned_count);
        report.filters = auxiliary_report.filters;
        diagnostics.lock().warnings.extend(plan.warnings.iter().cloned().chain(auxiliary_report.warnings));
        report.add_diagnostics(Interruptions {
            tail_key_count: plan.count_tail_keys(self.job),
            is_lock_lost: mode.is_lock_lost(),
            is_stopped: self.stop_flag.is_set(),
            memory_limits: context.budget.describe_reached_limits(),
        });
        Ok((report, worker_result))
    }

    fn count_workers(&self, order: &[PlanIndex]) -> NonZeroUsize {
        self.job.load.connection_count.min(NonZeroUsize::MIN.saturating_add(order.len() / MIN_IDS_PER_EXTRA_WORKER))
    }

    fn build_context<'c>(
        &'c self,
        LoadRequest { plan, mode, diagnostics, .. }: LoadRequest<'c>,
        ownership: &'c Ownership,
        backend: &mut dyn CacheBackend,
    ) -> Result<LoadContext<'c>> {
        let refresh_policy = if mode.is_dry_run() { RefreshPolicy::Never } else { RefreshPolicy::Periodic };
        let budget = MemoryBudget::measure(self.redis_config, backend, self.clock, refresh_policy)?;
        if budget.has_default_quota() {
            budget.add_resident_bytes(ownership.estimate_resident_bytes(backend)?);
        }
        Ok(LoadContext {
            job: self.job,
            plan,
            mode,
            clock: self.clock,
            throttles: &self.throttles,
            stop_flag: &self.stop_flag,
            ownership,
            budget,
            batch_sizers: &self.batch_sizers,
            ttl_policies: vec![TtlPolicy::default(); self.job.caches.len()],
            diagnostics,
        })
    }

    /// Releases unused pins, and compacts the records. Returns them if it has not.
    fn maintain_records(
        &self,
        LoadRequest { plan, mode, diagnostics, .. }: LoadRequest,
        ownership: Ownership,
        backend: &mut dyn CacheBackend,
        report: &mut LoadReport,
    ) -> Result<Option<Ownership>> {
        let is_full_load = matches!(mode, LoadMode::Full { .. });
        if self.stop_flag.is_set() || !(is_full_load || ownership.needs_compaction()) {
            return Ok(Some(ownership));
        }
        let diagnostics = diagnostics.lock();
        // Only a load that has tried every id knows which pins are unused.
        if is_full_load && diagnostics.blocking_transaction.is_none() {
            let is_unread = |cache_index: usize| {
                diagnostics.has_cache_failed(cache_index)
                    || plan.caches[cache_index].count_ids() == 0 && !plan.warnings.is_empty()
            };
            let release_report = ownership.release_pins(self.job, backend, is_unread)?;
            report.unpinned = release_report.released_count;
            report.notes.extend(release_report.format_note(self.job));
        }
        ownership.compact_records(backend, self.clock.get_wall_time())?;
        tracing::info!(unpinned_count = report.unpinned, "compacted the ownership records");
        Ok(None)
    }

    /// Runs one worker on this thread with `fetcher` and `backend`, and the others on their own threads. Returns the first error.
    fn run_workers(
        &self,
        shared: &WorkerShared,
        fetcher: &mut EntryFetcher,
        backend: &mut dyn CacheBackend,
        worker_count: NonZeroUsize,
    ) -> Result<()> {
        let run_extra_worker = || {
            let Ok(mut connections) = self.connection_pool.acquire_connections() else {
                // A server may be at its connection limit.
                tracing::info!("cannot open another connection; continuing with fewer workers");
                return Ok(());
            };
            let result = Worker::new(shared, &mut connections.fetcher, &mut *connections.backend).process_queue();
            self.connection_pool.release_connections(connections);
            result
        };
        std::thread::scope(|scope| {
            let handles: Vec<_> = (1..worker_count.get()).map(|_| scope.spawn(run_extra_worker)).collect();
            let result = Worker::new(shared, fetcher, backend).process_queue();
            handles.into_iter().map(join_thread).fold(result, Result::and)
        })
    }
}

fn get_master_statuses(backend: &mut dyn CacheBackend) -> Result<Vec<NodeStatus>> {
    backend.list_masters()?.into_iter().map(|node_index| backend.get_node_status(node_index)).collect()
}
