//! A deterministic database, application, cache and clock for the model tests.
//!
//! Everything runs on the loader's thread. Before each cache command and each row read, time advances and the
//! application may act, so one seed always yields the same interleaving.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::common::time::{DAY, Interval, Timestamp};
use crate::config::CacheConfig;
use crate::encode::Value;
use crate::hydrate::source::{FetchRequest, FetchResult, RowSource, SourceData, compute_digest};
use crate::hydrate::{CommitToken, TransactionSnapshot, WriteTransaction};
use crate::load::environment::{Clock, Connector};
use crate::load::mode::LoadLock;
use crate::redis::backend::in_memory::{InMemoryBackend, InjectedFault, Keyspace, Simulator};
use crate::redis::backend::{CacheBackend, EntryRef, KeyTtl};
use crate::store::job_state::{InMemoryState, JobState};

pub const ID_COUNT: i64 = 40;
const ABSENT_MARKER: &str = "absent";
/// The application's entries differ from a load's by this suffix.
const APPLICATION_SUFFIX: &str = " (application)";
const MAX_STEP_MILLIS: u64 = 10;
const MAX_INVALIDATION_DELAY_MILLIS: u64 = 50;
const MAX_COMMIT_DELAY_MILLIS: u64 = 5000;
const APPLICATION_TTL: Duration = Duration::from_secs(7200);

/// The probability of each event in one step.
#[derive(Debug, Default, Clone, Copy)]
pub struct EventRates {
    pub row_update: f64,
    /// The application deletes a key inside a transaction, and commits up to 5 s later.
    pub late_commit: f64,
    pub cache_fill: f64,
    pub entry_eviction: f64,
    pub metadata_eviction: f64,
    pub lost_reply: f64,
    pub out_of_memory: f64,
    /// Every later command of the load fails, which leaves the cache as a killed process would.
    pub crash: f64,
    pub source_error: f64,
    pub lock_loss: f64,
}

struct Invalidation {
    id: i64,
    due_time: Duration,
}

struct OpenTransaction {
    number: u64,
    id: i64,
    commit_time: Duration,
}

/// What the database tells a load about its open transactions.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TransactionVisibility {
    Visible,
    Hidden,
    /// It always reports that none is open.
    Incorrect,
    /// As `Visible`, but its commit token never changes.
    FrozenToken,
}

/// A store that accepts no change from a load that has crashed.
#[derive(Default)]
struct SimulatedStore {
    files: InMemoryState,
    has_crashed: AtomicBool,
}

impl SimulatedStore {
    fn get_writable_files(&self) -> Result<&InMemoryState> {
        anyhow::ensure!(!self.has_crashed.load(Ordering::Relaxed), "injected crash");
        Ok(&self.files)
    }
}

impl JobState for SimulatedStore {
    fn list_files(&self) -> Result<Vec<String>> {
        self.files.list_files()
    }

    fn read_file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.files.read_file(name)
    }

    fn write_file(&self, name: &str, content: &[u8]) -> Result<()> {
        self.get_writable_files()?.write_file(name, content)
    }

    fn delete_file(&self, name: &str) -> Result<()> {
        self.get_writable_files()?.delete_file(name)
    }
}

struct State {
    rng: StdRng,
    rates: EventRates,
    keyspace: Keyspace,
    /// The database. An id without a version has no row.
    versions_by_id: BTreeMap<i64, u64>,
    last_version: u64,
    pending_invalidations: Vec<Invalidation>,
    open_transactions: Vec<OpenTransaction>,
    visibility: TransactionVisibility,
    /// The entries that the application wrote, and that have not been invalidated or evicted.
    application_values: BTreeMap<i64, String>,
    store: Arc<SimulatedStore>,
    is_lock_lost: bool,
    commit_count: u64,
}

fn format_key(id: i64) -> Vec<u8> {
    format!("product:{id}").into_bytes()
}

impl State {
    fn get_current_value(&self, id: i64) -> String {
        self.versions_by_id.get(&id).map_or(ABSENT_MARKER.into(), u64::to_string)
    }

    /// Returns a random id with the given probability.
    fn sample_id(&mut self, probability: f64) -> Option<i64> {
        self.rng.random_bool(probability).then(|| self.rng.random_range(0..ID_COUNT))
    }

    fn remove_entry(&mut self, id: i64) {
        self.keyspace.remove_entry(&format_key(id));
        self.application_values.remove(&id);
    }

    fn advance_time(&mut self, duration: Duration) {
        self.keyspace.advance_time(duration);
        let now = self.keyspace.elapsed();
        let due: Vec<_> = self.pending_invalidations.extract_if(.., |pending| pending.due_time <= now).collect();
        for invalidation in due {
            self.remove_entry(invalidation.id);
        }
        for transaction in self.open_transactions.extract_if(.., |transaction| transaction.commit_time <= now) {
            self.versions_by_id.insert(transaction.id, transaction.number);
            self.commit_count += 1;
        }
    }

    fn has_crashed(&self) -> bool {
        self.store.has_crashed.load(Ordering::Relaxed)
    }

    fn begin_transaction(&mut self, id: i64) {
        self.last_version += 1;
        self.remove_entry(id);
        let delay = Duration::from_millis(self.rng.random_range(1..MAX_COMMIT_DELAY_MILLIS));
        let commit_time = self.keyspace.elapsed() + delay;
        self.open_transactions.push(OpenTransaction { number: self.last_version, id, commit_time });
    }

    /// Commits an insert, update or delete. The key is deleted a little later.
    fn update_row(&mut self, id: i64) {
        self.commit_count += 1;
        self.last_version += 1;
        if self.rng.random_bool(0.2) {
            self.versions_by_id.remove(&id);
        } else {
            self.versions_by_id.insert(id, self.last_version);
        }
        let delay = Duration::from_millis(self.rng.random_range(0..MAX_INVALIDATION_DELAY_MILLIS));
        self.pending_invalidations.push(Invalidation { id, due_time: self.keyspace.elapsed() + delay });
    }

    fn fill_cache_on_miss(&mut self, id: i64) {
        let key = format_key(id);
        // A fill during a transaction would be the application's own stale entry.
        let is_in_transaction = self.open_transactions.iter().any(|transaction| transaction.id == id);
        if self.keyspace.get_value(&key).is_none() && !is_in_transaction {
            let value = self.get_current_value(id) + APPLICATION_SUFFIX;
            self.keyspace
                .set_entry(EntryRef { key: &key, value: value.as_bytes(), is_hash: false }, Some(APPLICATION_TTL));
            self.application_values.insert(id, value);
        }
    }

    fn assert_application_entries_intact(&self) {
        for (&id, value) in &self.application_values {
            let actual = self.keyspace.get_value(&format_key(id));
            assert_eq!(actual, Some(value.as_bytes()), "the load changed the application's entry for id {id}");
        }
    }

    fn run_step(&mut self) {
        self.assert_application_entries_intact();
        let duration = Duration::from_millis(self.rng.random_range(0..MAX_STEP_MILLIS));
        self.advance_time(duration);
        if let Some(id) = self.sample_id(self.rates.row_update) {
            self.update_row(id);
        }
        if let Some(id) = self.sample_id(self.rates.late_commit) {
            self.begin_transaction(id);
        }
        if let Some(id) = self.sample_id(self.rates.cache_fill) {
            self.fill_cache_on_miss(id);
        }
        if let Some(id) = self.sample_id(self.rates.entry_eviction) {
            self.remove_entry(id);
        }
        if self.rng.random_bool(self.rates.metadata_eviction) {
            self.keyspace.evict_metadata();
        }
        self.store.has_crashed.fetch_or(self.rng.random_bool(self.rates.crash), Ordering::Relaxed);
        self.is_lock_lost |= self.rng.random_bool(self.rates.lock_loss);
    }
}

pub struct Simulation {
    start_time: Instant,
    state: Mutex<State>,
}

impl Simulation {
    /// Every id has a row, and the cache is empty.
    pub fn new(seed: u64, rates: EventRates) -> Simulation {
        let state = State {
            rng: StdRng::seed_from_u64(seed),
            rates,
            keyspace: Keyspace::default(),
            versions_by_id: (0..ID_COUNT).map(|id| (id, 0)).collect(),
            last_version: 0,
            pending_invalidations: Vec::new(),
            application_values: BTreeMap::new(),
            open_transactions: Vec::new(),
            visibility: TransactionVisibility::Visible,
            store: Arc::default(),
            is_lock_lost: false,
            commit_count: 0,
        };
        Simulation { start_time: Instant::now(), state: Mutex::new(state) }
    }

    pub fn with_visibility(mut self, visibility: TransactionVisibility) -> Simulation {
        self.state.get_mut().visibility = visibility;
        self
    }

    pub fn set_rates(&self, rates: EventRates) {
        self.state.lock().rates = rates;
    }

    pub fn evict_metadata(&self) {
        self.state.lock().keyspace.evict_metadata();
    }

    pub fn list_persistent_ids(&self) -> Vec<i64> {
        let state = self.state.lock();
        (0..ID_COUNT).filter(|&id| state.keyspace.get_ttl(&format_key(id)) == KeyTtl::Persistent).collect()
    }

    /// Completes the application's commits and invalidations, and clears a crash or a lost lock for the next load.
    pub fn finish_activity(&self) {
        let mut state = self.state.lock();
        state.assert_application_entries_intact();
        state.advance_time(Duration::from_millis(MAX_COMMIT_DELAY_MILLIS));
        state.store.has_crashed.store(false, Ordering::Relaxed);
        state.is_lock_lost = false;
    }

    /// Changes a row as a batch job would, without invalidating its key.
    pub fn update_row_without_invalidation(&self, id: i64) {
        let mut state = self.state.lock();
        state.last_version += 1;
        let version = state.last_version;
        state.versions_by_id.insert(id, version);
    }

    pub fn count_entries(&self) -> usize {
        let state = self.state.lock();
        (0..ID_COUNT).filter(|&id| state.keyspace.get_value(&format_key(id)).is_some()).count()
    }

    pub fn list_stale_ids(&self) -> Vec<i64> {
        let state = self.state.lock();
        let is_stale = |&id: &i64| {
            let Some(value) = state.keyspace.get_value(&format_key(id)) else { return false };
            value.strip_suffix(APPLICATION_SUFFIX.as_bytes()).unwrap_or(value) != state.get_current_value(id).as_bytes()
        };
        (0..ID_COUNT).filter(is_stale).collect()
    }
}

impl Simulator for Simulation {
    fn prepare_command(&self) -> Option<InjectedFault> {
        let state = &mut *self.state.lock();
        state.run_step();
        if state.has_crashed() {
            Some(InjectedFault::Disconnect)
        } else if state.rng.random_bool(state.rates.lost_reply) {
            Some(InjectedFault::LostReply)
        } else if state.rng.random_bool(state.rates.out_of_memory) {
            Some(InjectedFault::OutOfMemory)
        } else {
            None
        }
    }

    fn access_keyspace<T>(&self, operation: impl FnOnce(&mut Keyspace) -> T) -> T {
        operation(&mut self.state.lock().keyspace)
    }
}

impl RowSource for &Simulation {
    fn fetch_rows(&mut self, request: FetchRequest) -> Result<Vec<FetchResult>> {
        let state = &mut *self.state.lock();
        if state.has_crashed() || state.rng.random_bool(state.rates.source_error) {
            bail!("injected source error");
        }
        let mut results = Vec::new();
        for requested in request.ids {
            let [Value::Int(id)] = requested.parameters else { panic!("expected one integer parameter") };
            state.run_step();
            let version = state.versions_by_id.get(id);
            let build_row = |&version: &u64| Value::Map(vec![("version".into(), Value::Int(version as i64))]);
            let data = version.map_or(SourceData::Absent, |version| SourceData::Rows(vec![build_row(version)]));
            results.push(FetchResult { data, key: None, digest: compute_digest(version) });
        }
        Ok(results)
    }

    fn read_commit_token(&mut self) -> Result<Option<CommitToken>> {
        let state = &mut *self.state.lock();
        state.run_step();
        let commit_count = if state.visibility == TransactionVisibility::FrozenToken { 0 } else { state.commit_count };
        Ok(Some(CommitToken(commit_count.to_string())))
    }

    fn is_covered_by_commit_token(&mut self, _cache: &CacheConfig) -> Result<bool> {
        Ok(true)
    }

    fn snapshot_write_transactions(&mut self) -> Result<TransactionSnapshot> {
        let state = self.state.lock();
        let describe = |open: &OpenTransaction| WriteTransaction {
            id: open.number.to_string(),
            name: "test".into(),
            has_written: true,
        };
        Ok(match state.visibility {
            TransactionVisibility::Visible | TransactionVisibility::FrozenToken => {
                TransactionSnapshot::Visible(state.open_transactions.iter().map(describe).collect())
            }
            TransactionVisibility::Hidden => TransactionSnapshot::Hidden,
            TransactionVisibility::Incorrect => TransactionSnapshot::Visible(Vec::new()),
        })
    }
}

impl<'a> Connector<'a> for &'a Simulation {
    fn connect_source(&self) -> Result<Box<dyn RowSource + 'a>> {
        Ok(Box::new(*self))
    }

    fn connect_backend(&self) -> Result<Box<dyn CacheBackend + Send + 'a>> {
        Ok(Box::new(InMemoryBackend(*self)))
    }

    fn open_state(&self) -> Result<Arc<dyn JobState>> {
        Ok(self.state.lock().store.clone())
    }
}

impl Clock for Simulation {
    fn get_wall_time(&self) -> Timestamp {
        Timestamp::EPOCH + DAY + Interval::from(self.state.lock().keyspace.elapsed())
    }

    fn get_monotonic_time(&self) -> Instant {
        self.start_time + self.state.lock().keyspace.elapsed()
    }

    fn sleep(&self, duration: Duration) {
        self.state.lock().advance_time(duration);
    }
}

impl LoadLock for Simulation {
    fn is_lease_valid(&self) -> bool {
        !self.state.lock().is_lock_lost
    }
}
