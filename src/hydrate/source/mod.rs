//! The interface through which a load reads the current data of ids.

mod command;
mod http;
mod sql;

use std::hash::{BuildHasher, Hash};

use anyhow::{Context, Result, bail};
use foldhash::quality::FixedState;

pub use command::CommandPool;

pub use super::lookup::ResultTooLarge;
use super::{CommitToken, Database, TransactionSnapshot};
use crate::common::time::Timestamp;
use crate::config::{CacheConfig, Job};
use crate::encode::Value;
use command::CommandSource;
use http::HttpSource;
use sql::SqlSource;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Consistency {
    /// A replica may serve the read.
    Eventual,
    /// The read must see every commit.
    Strong,
}

#[derive(Clone, Copy)]
pub struct RequestedId<'a> {
    /// One value for each parameter of the cache.
    pub parameters: &'a [Value],
    /// When the id's first entry expires.
    pub deadline: Timestamp,
}

#[derive(Clone, Copy)]
pub struct FetchRequest<'a> {
    pub cache: &'a CacheConfig,
    pub ids: &'a [RequestedId<'a>],
    pub consistency: Consistency,
    /// The same in both reads of a batch, so that a value that contains the time verifies.
    pub batch_time: Timestamp,
    /// If the rows of several ids exceed this, the source may fail with [`ResultTooLarge`].
    pub max_result_bytes: usize,
}

/// What a source has for one id.
pub enum SourceData {
    Rows(Vec<Value>),
    /// The value as a command encoded it. Key templates can still read `rows`.
    Encoded {
        bytes: Vec<u8>,
        rows: Vec<Value>,
    },
    Absent,
    /// A command returned null for existing `rows`, which does not make the id absent.
    Declined {
        rows: Vec<Value>,
    },
    /// The id is not a value of its column's type.
    Invalid,
    /// The id's rows are far over `load.max_value`, and were discarded. Key templates can still read `rows`.
    TooLarge {
        rows: Vec<Value>,
        size_bytes: usize,
    },
    /// The id's rows are unusable, for this reason.
    Failed(String),
}

impl SourceData {
    /// Estimates the size of the rows that are in memory.
    pub fn estimate_size(&self) -> usize {
        match self {
            SourceData::Rows(rows) | SourceData::Encoded { rows, .. } | SourceData::Declined { rows } => {
                rows.iter().map(Value::estimate_size).sum()
            }
            _ => 0,
        }
    }
}

pub struct FetchResult {
    pub data: SourceData,
    /// A key from a command, which overrides the key template.
    pub key: Option<Vec<u8>>,
    /// Equal in two reads if the id's data is unchanged.
    pub digest: u64,
}

/// Both fetch methods return one result for each id, in order. `Err` means that the source failed, never a row.
pub trait RowSource: Send {
    fn fetch_rows(&mut self, request: FetchRequest) -> Result<Vec<FetchResult>>;

    /// Returns only each [`FetchResult::digest`], which a source may be able to do more cheaply.
    fn fetch_digests(&mut self, request: FetchRequest) -> Result<Vec<u64>> {
        Ok(self.fetch_rows(request)?.iter().map(|result| result.digest).collect())
    }

    /// Returns the primary database's open write transactions. See [`Database::snapshot_write_transactions`].
    ///
    /// It says nothing about a cache without `sql`, whose data may come from elsewhere.
    fn snapshot_write_transactions(&mut self) -> Result<TransactionSnapshot> {
        Ok(TransactionSnapshot::Hidden)
    }

    /// Returns the transactions of `snapshot` that are still open.
    fn find_open_transactions(&mut self, snapshot: &TransactionSnapshot) -> Result<TransactionSnapshot> {
        Ok(snapshot.intersect(&self.snapshot_write_transactions()?))
    }

    /// Returns a value that every commit changes, if the source has one. See [`Database::read_commit_token`].
    fn read_commit_token(&mut self) -> Result<Option<CommitToken>> {
        Ok(None)
    }

    /// Whether every read of `cache` returns the same data for as long as the token is the same.
    fn is_covered_by_commit_token(&mut self, _cache: &CacheConfig) -> Result<bool> {
        Ok(false)
    }

    /// Returns the connection for queries that are not lookups by id.
    fn get_primary_database(&mut self) -> Result<&mut Database> {
        bail!("this source has no database")
    }

    /// Makes later calls fail on the first transient error.
    fn disable_retries(&mut self) {}

    /// Prepares the source for another load. See [`Database::revalidate_connection`].
    fn revalidate_connections(&mut self) {}
}

/// Returns a hash that is stable within the process.
pub fn compute_digest(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

/// One thread's source for all caches of a job. It dispatches on each cache's `sql`, `command` and `http`.
pub struct JobSource<'a> {
    job: &'a Job,
    sql_source: Option<SqlSource>,
    /// By cache name.
    http_sources: foldhash::HashMap<&'a str, HttpSource<'a>>,
    command_pool: CommandPool,
}

impl<'a> JobSource<'a> {
    pub fn connect(job: &'a Job, command_pool: &CommandPool) -> Result<JobSource<'a>> {
        let needs_database = job.caches.iter().any(|cache| cache.sql.is_some() || cache.bloom.is_some());
        let sql_source = needs_database.then(|| SqlSource::connect(job)).transpose()?;
        let mut http_sources = foldhash::HashMap::default();
        for cache in &job.caches {
            if let Some(config) = &cache.http {
                http_sources.insert(cache.name.as_str(), HttpSource::new(job, cache, config)?);
            }
        }
        Ok(JobSource { job, sql_source, http_sources, command_pool: command_pool.clone() })
    }

    fn dispatch<T>(&mut self, cache: &CacheConfig, fetch: impl FnOnce(&mut dyn RowSource) -> Result<T>) -> Result<T> {
        if let Some(http_source) = self.http_sources.get_mut(cache.name.as_str()) {
            return fetch(http_source);
        }
        let sql_source = self.sql_source.as_mut().filter(|_| cache.sql.is_some());
        match (&cache.command, sql_source) {
            (Some(arguments), sql_source) => {
                fetch(&mut CommandSource { job: self.job, arguments, pool: &self.command_pool, sql_source })
            }
            (None, Some(sql_source)) => fetch(sql_source),
            (None, None) => bail!("cache `{}` needs `sql` or `command` to be loaded", cache.name),
        }
    }
}

impl RowSource for JobSource<'_> {
    fn fetch_rows(&mut self, request: FetchRequest) -> Result<Vec<FetchResult>> {
        self.dispatch(request.cache, |source| source.fetch_rows(request))
    }

    fn fetch_digests(&mut self, request: FetchRequest) -> Result<Vec<u64>> {
        self.dispatch(request.cache, |source| source.fetch_digests(request))
    }

    fn snapshot_write_transactions(&mut self) -> Result<TransactionSnapshot> {
        self.sql_source.as_mut().map_or(Ok(TransactionSnapshot::Hidden), SqlSource::snapshot_write_transactions)
    }

    fn find_open_transactions(&mut self, snapshot: &TransactionSnapshot) -> Result<TransactionSnapshot> {
        let sql_source = self.sql_source.as_mut();
        sql_source.map_or(Ok(TransactionSnapshot::Hidden), |source| source.find_open_transactions(snapshot))
    }

    fn read_commit_token(&mut self) -> Result<Option<CommitToken>> {
        self.sql_source.as_mut().map_or(Ok(None), SqlSource::read_commit_token)
    }

    fn is_covered_by_commit_token(&mut self, cache: &CacheConfig) -> Result<bool> {
        self.dispatch(cache, |source| source.is_covered_by_commit_token(cache))
    }

    fn get_primary_database(&mut self) -> Result<&mut Database> {
        self.sql_source.as_mut().context("the job has no [database]")?.get_primary_database()
    }

    fn disable_retries(&mut self) {
        if let Some(sql_source) = &mut self.sql_source {
            sql_source.disable_retries();
        }
        self.http_sources.values_mut().for_each(RowSource::disable_retries);
    }

    fn revalidate_connections(&mut self) {
        if let Some(sql_source) = &mut self.sql_source {
            sql_source.revalidate_connections();
        }
    }
}
