//! Reads batches from a `RowSource`: first to build their entries, then again to verify them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::batch::{Batch, CacheEntry, EntryKind, IdFailure};
use super::column_digests::{ColumnDigests, compute_stable_digest};
use super::entry_builder::append_entries;
use super::environment::{Clock, SystemClock};
use super::plan::{self, Plan};
use crate::common::time::Interval;
use crate::config::Job;
use crate::hydrate::source::{CommandPool, Consistency, FetchRequest, FetchResult, JobSource, RowSource, SourceData};
use crate::hydrate::{CommitToken, Database, TransactionSnapshot};

const MILLISECOND: Interval = Interval::from_micros(1000);
/// Changed columns are identified for this many of a cache's hottest ids.
const DIAGNOSED_ID_COUNT: u32 = 200;

#[derive(Clone, Copy)]
pub struct FetchLimits {
    /// The limit on each entry's TTL, before jitter.
    pub max_ttl: Duration,
    /// See [`FetchRequest::max_result_bytes`].
    pub max_result_bytes: usize,
}

impl FetchLimits {
    pub const NONE: FetchLimits = FetchLimits { max_ttl: Duration::MAX, max_result_bytes: usize::MAX };
}

pub struct EntryFetcher<'a> {
    job: &'a Job,
    source: Box<dyn RowSource + 'a>,
    clock: &'a dyn Clock,
    first_read_consistency: Consistency,
}

impl<'a> EntryFetcher<'a> {
    pub(super) fn new(job: &'a Job, source: Box<dyn RowSource + 'a>, clock: &'a dyn Clock) -> Self {
        Self { job, source, clock, first_read_consistency: Consistency::Eventual }
    }

    pub fn connect(job: &'a Job, command_pool: &'a CommandPool) -> Result<Self> {
        Ok(Self::new(job, Box::new(JobSource::connect(job, command_pool)?), &SystemClock))
    }

    /// Sends first reads to the primary too.
    pub fn with_strong_consistency(mut self) -> Self {
        self.first_read_consistency = Consistency::Strong;
        self
    }

    pub fn get_primary_database(&mut self) -> Result<&mut Database> {
        self.source.get_primary_database()
    }

    pub fn disable_retries(&mut self) {
        self.source.disable_retries();
    }

    pub(super) fn revalidate_connections(&mut self) {
        self.source.revalidate_connections();
    }

    pub(super) fn snapshot_write_transactions(&mut self) -> Result<TransactionSnapshot> {
        self.source.snapshot_write_transactions()
    }

    pub(super) fn find_open_transactions(&mut self, snapshot: &TransactionSnapshot) -> Result<TransactionSnapshot> {
        self.source.find_open_transactions(snapshot)
    }

    pub(super) fn read_commit_token(&mut self) -> Result<Option<CommitToken>> {
        self.source.read_commit_token()
    }

    pub(super) fn is_covered_by_commit_token(&mut self, cache_index: usize) -> Result<bool> {
        self.source.is_covered_by_commit_token(&self.job.caches[cache_index])
    }

    /// Reads the ids at `ranks`, and builds their entries. Fails if one id does.
    pub fn fetch_batch(&mut self, plan: &Plan, cache_index: usize, ranks: Vec<u32>) -> Result<Batch> {
        let mut batch = self.fetch_partial_batch(plan, cache_index, ranks, FetchLimits::NONE)?;
        match std::mem::take(&mut batch.failures).into_iter().next() {
            Some(failure) => Err(failure.error.context(format!("cache `{}`", self.job.caches[cache_index].name))),
            None => Ok(batch),
        }
    }

    /// Reads the ids at `ranks`, and builds their entries. The ids that fail are listed in [`Batch::failures`].
    pub fn fetch_partial_batch(
        &mut self,
        plan: &Plan,
        cache_index: usize,
        ranks: Vec<u32>,
        FetchLimits { max_ttl, max_result_bytes }: FetchLimits,
    ) -> Result<Batch> {
        let cache = &self.job.caches[cache_index];
        // The ids are scattered in memory. In a separate loop, their CPU cache misses overlap.
        let ids: Vec<_> = ranks.iter().map(|&rank| plan.caches[cache_index].get(rank)).collect();
        let mut batch = Batch {
            cache_index,
            parameters: ids.into_iter().map(|id| plan::parse_id_parameters(cache, id)).collect(),
            jitter_fractions: ranks.iter().map(|_| rand::random()).collect(),
            start_time: self.clock.get_wall_time().truncate_to(MILLISECOND),
            digests: Vec::new(),
            column_digests: Default::default(),
            max_ttl,
            source_bytes: 0,
            discarded_bytes: Default::default(),
            entries: Vec::new(),
            failures: Vec::new(),
            ranks,
        };
        let ids: Vec<_> = (0..batch.ranks.len()).map(|id_index| batch.get_requested_id(cache, id_index)).collect();
        let consistency = self.first_read_consistency;
        let results = self.source.fetch_rows(FetchRequest {
            cache,
            ids: &ids,
            consistency,
            batch_time: batch.start_time,
            max_result_bytes,
        })?;
        batch.digests = results.iter().map(|result| compute_stable_digest(cache, result)).collect();
        let mut entries = Vec::with_capacity(results.len());
        for (id_index, result) in results.into_iter().enumerate() {
            if batch.ranks[id_index] < DIAGNOSED_ID_COUNT {
                batch.column_digests.insert(id_index, ColumnDigests::from_data(&result.data));
            }
            batch.source_bytes += result.data.estimate_size();
            if let SourceData::TooLarge { size_bytes, .. } = result.data {
                batch.discarded_bytes.insert(id_index, size_bytes);
            }
            let start_index = entries.len();
            if let Err(error) = append_entries(self.job, &batch, id_index, &result, &mut entries) {
                entries.truncate(start_index);
                entries.extend(self.build_invalid_entries(&batch, id_index));
                batch.failures.push(IdFailure { id_index, error });
            }
            for entry in &mut entries[start_index..] {
                entry.ttl_without_jitter = entry.ttl_without_jitter.min(max_ttl);
            }
        }
        batch.entries = entries;
        Ok(batch)
    }

    /// Returns the entries of an id that failed. They have keys if possible, so that its earlier entries are deleted.
    fn build_invalid_entries(&self, batch: &Batch, id_index: usize) -> Vec<CacheEntry> {
        let mut entries = Vec::new();
        let result = FetchResult { data: SourceData::Invalid, key: None, digest: 0 };
        if append_entries(self.job, batch, id_index, &result, &mut entries).is_ok() {
            return entries;
        }
        let configs = self.job.caches[batch.cache_index].entries.iter().enumerate();
        let configs = configs.filter(|(_, config)| u64::from(batch.ranks[id_index]) < config.max_id_count);
        let build_entry =
            |config_index| CacheEntry { id_index, config_index, kind: EntryKind::Invalid, ..CacheEntry::default() };
        configs.map(|(config_index, _)| build_entry(config_index)).collect()
    }

    /// Calls `fetch` with a request for the ids at `id_indexes` from the primary.
    fn reread_ids<T>(
        &mut self,
        batch: &Batch,
        id_indexes: &[usize],
        fetch: impl FnOnce(&mut dyn RowSource, FetchRequest) -> Result<T>,
    ) -> Result<T> {
        let cache = &self.job.caches[batch.cache_index];
        let ids: Vec<_> = id_indexes.iter().map(|&id_index| batch.get_requested_id(cache, id_index)).collect();
        let request = FetchRequest {
            cache,
            ids: &ids,
            consistency: Consistency::Strong,
            batch_time: batch.start_time,
            max_result_bytes: usize::MAX,
        };
        fetch(&mut *self.source, request)
    }

    /// Reads the ids at `id_indexes` again, which must have column digests. Returns the changed columns of each.
    pub(super) fn find_changed_columns(&mut self, batch: &Batch, id_indexes: &[usize]) -> Result<Vec<Vec<Arc<str>>>> {
        let cache = &self.job.caches[batch.cache_index];
        let results = self.reread_ids(batch, id_indexes, |source, request| source.fetch_rows(request))?;
        let find_columns = |(id_index, result): (&usize, FetchResult)| {
            let mut columns =
                batch.column_digests[id_index].list_changed_columns(&ColumnDigests::from_data(&result.data));
            columns.retain(|name| !cache.is_volatile(name));
            columns
        };
        Ok(id_indexes.iter().zip(results).map(find_columns).collect())
    }

    /// Reads the ids at `id_indexes` again, from the primary. Returns whether each is unchanged.
    pub fn verify_rows(&mut self, batch: &Batch, id_indexes: &[usize]) -> Result<Vec<bool>> {
        let digests = self.reread_ids(batch, id_indexes, |source, request| {
            if request.cache.volatile_columns.is_empty() {
                return source.fetch_digests(request);
            }
            Ok(source.fetch_rows(request)?.iter().map(|result| compute_stable_digest(request.cache, result)).collect())
        })?;
        Ok(digests.into_iter().zip(id_indexes).map(|(digest, &id_index)| digest == batch.digests[id_index]).collect())
    }
}
