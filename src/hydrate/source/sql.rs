//! Reads rows with a cache's `sql`.

use std::time::Duration;

use anyhow::{Context, Result};

use super::{Consistency, FetchRequest, FetchResult, RowSource, SourceData, compute_digest};
use crate::config::{CacheConfig, Job};
use crate::hydrate::lookup::Rows;
use crate::hydrate::{Address, CommitToken, Database, TransactionSnapshot, lookup};

pub struct SqlSource {
    primary: Database,
    replica: Option<Database>,
    max_value_bytes: u64,
}

impl SqlSource {
    pub fn connect(job: &Job) -> Result<SqlSource> {
        let endpoints = Address::resolve_endpoints(job)?;

        let is_declared_primary = job.database.as_ref().is_some_and(|database| database.is_declared_primary);
        let needs_verification = job.caches.iter().any(|cache| !cache.is_immutable);
        let primary = if needs_verification && !is_declared_primary {
            Database::connect_primary(endpoints.primary, job.load.retry_timeout)?
        } else {
            Database::connect_any_role(endpoints.primary, job.load.retry_timeout)?
        };
        let replica =
            endpoints.replica.map(|address| Database::connect_any_role(address, job.load.retry_timeout)).transpose()?;
        Ok(SqlSource { primary, replica, max_value_bytes: job.load.max_value_bytes })
    }
}

impl RowSource for SqlSource {
    fn fetch_rows(&mut self, request: FetchRequest) -> Result<Vec<FetchResult>> {
        if request.ids.is_empty() {
            return Ok(Vec::new());
        }
        let cache = request.cache;
        let sql = cache.sql.as_ref().with_context(|| format!("cache `{}` has no `sql`", cache.name))?;
        let database = match (request.consistency, &mut self.replica) {
            (Consistency::Eventual, Some(replica)) => replica,
            _ => &mut self.primary,
        };
        let parameters: Vec<_> = request.ids.iter().map(|id| id.parameters).collect();
        let rows_by_id =
            lookup::fetch_rows_by_id(database, cache, sql, &parameters, self.max_value_bytes, request.max_result_bytes)
                .with_context(|| format!("cannot read the rows of cache `{}`", cache.name))?;
        Ok(rows_by_id.into_iter().map(|rows| build_result(cache, rows)).collect())
    }

    fn snapshot_write_transactions(&mut self) -> Result<TransactionSnapshot> {
        self.primary.snapshot_write_transactions()
    }

    fn find_open_transactions(&mut self, snapshot: &TransactionSnapshot) -> Result<TransactionSnapshot> {
        self.primary.find_open_transactions(snapshot)
    }

    fn read_commit_token(&mut self) -> Result<Option<CommitToken>> {
        self.primary.read_commit_token()
    }

    fn is_covered_by_commit_token(&mut self, cache: &CacheConfig) -> Result<bool> {
        // A first read from a replica can predate the primary's token.
        let sql = cache.sql.as_ref().filter(|_| self.replica.is_none());
        sql.map_or(Ok(false), |sql| self.primary.is_covered_by_commit_token(sql))
    }

    fn get_primary_database(&mut self) -> Result<&mut Database> {
        Ok(&mut self.primary)
    }

    fn disable_retries(&mut self) {
        self.primary.retry_timeout = Duration::ZERO;
    }

    fn revalidate_connections(&mut self) {
        self.primary.revalidate_connection();
        if let Some(replica) = &mut self.replica {
            replica.revalidate_connection();
        }
    }
}

fn build_result(cache: &CacheConfig, rows: Rows) -> FetchResult {
    let digest = compute_digest(&rows);
    let data = match rows {
        Rows::TooLarge { row, size_bytes } => SourceData::TooLarge { rows: vec![row], size_bytes },
        Rows::InvalidId => SourceData::Invalid,
        Rows::Failed(reason) => SourceData::Failed(reason),
        Rows::Found(rows) if rows.is_empty() => SourceData::Absent,
        Rows::Found(rows) if rows.len() > 1 && !cache.is_list => SourceData::Failed(format!(
            "`sql` returned {} rows for one id: make it return one, or set `list = true`",
            rows.len()
        )),
        Rows::Found(rows) => SourceData::Rows(rows),
    };
    FetchResult { data, key: None, digest }
}
