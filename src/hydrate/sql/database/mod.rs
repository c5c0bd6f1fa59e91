//! A read-only database connection that reconnects after transient errors.

mod address;
mod commit_token;
mod connector;
pub(super) mod driver;
mod driver_thread;
#[cfg(test)]
pub(super) mod tests;
mod transactions;

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::common::retry::RetryPolicy;
use crate::common::stop_flag::StopFlag;
use crate::config::sql::{Sql, SqlDialect};
use crate::encode::Value;
pub use address::{Address, Timeouts};
pub use commit_token::CommitToken;
use connector::RequiredRole;
use driver::{DatabaseError, Driver, Query, QueryKind, RoleEvidence};
pub use transactions::{TransactionSnapshot, WriteTransaction};

pub struct Database {
    pub address: Address,
    /// `None` after a transient error, until the next attempt.
    driver: Option<Box<dyn Driver>>,
    pub retry_timeout: Duration,
    required_role: RequiredRole,
    /// Of the last connection, if it was read.
    role: Option<RoleEvidence>,
    /// Set once the server has refused to list its transactions.
    denies_transaction_list: bool,
    /// Set once the stop flag has ended a wait, so that later calls do not wait again.
    is_interrupted: bool,
}

impl Database {
    /// Connects for reads that must see every commit, and rejects a replica.
    pub fn connect_primary(address: Address, retry_timeout: Duration) -> Result<Database> {
        Database::connect_with_role(address, retry_timeout, RequiredRole::Primary)
    }

    /// Connects to a primary or a replica.
    pub fn connect_any_role(address: Address, retry_timeout: Duration) -> Result<Database> {
        Database::connect_with_role(address, retry_timeout, RequiredRole::Any)
    }

    fn connect_with_role(address: Address, retry_timeout: Duration, required_role: RequiredRole) -> Result<Database> {
        let mut database = Database {
            address,
            driver: None,
            retry_timeout,
            required_role,
            role: None,
            denies_transaction_list: false,
            is_interrupted: false,
        };
        database.call_driver(|_| Ok(()))?;
        Ok(database)
    }

    /// Returns a note if the server must be a primary, and does not show this user whether it is.
    pub fn format_role_note(&self) -> Option<String> {
        let Some(RoleEvidence::Unknown(reason)) = self.role else { return None };
        (self.required_role == RequiredRole::Primary)
            .then(|| format!("cannot establish that {} is the primary: {reason}", self.address))
    }

    /// Closes a connection that has been idle, if it may no longer see every commit. The next query opens a new one.
    ///
    /// A failover can demote a server without closing its connections, and a SQLite file can be replaced.
    pub fn revalidate_connection(&mut self) {
        let is_file = self.address.get_dialect() == SqlDialect::Sqlite;
        let role = self.role;
        self.driver.take_if(|driver| is_file || role.is_some_and(|role| driver.detect_role() != Ok(role)));
    }

    pub fn get_identifier_quote(&self) -> char {
        if self.address.get_dialect() == SqlDialect::Mysql { '`' } else { '"' }
    }

    /// Runs `operation`, and after a transient error runs it again on a new connection.
    pub fn call_driver<T>(
        &mut self,
        mut operation: impl FnMut(&mut dyn Driver) -> Result<T, DatabaseError>,
    ) -> Result<T> {
        let result = RetryPolicy::new(self.retry_timeout).run_with_retry("database query", || {
            self.call_driver_once(&mut operation).map_err(DatabaseError::attach_kind)
        });
        result.with_context(|| self.address.to_string())
    }

    fn call_driver_once<T>(
        &mut self,
        operation: impl FnOnce(&mut dyn Driver) -> Result<T, DatabaseError>,
    ) -> Result<T, DatabaseError> {
        if self.is_interrupted {
            return Err(DatabaseError::Interrupted);
        }
        let result = self.get_driver().and_then(operation);
        self.is_interrupted = matches!(result, Err(DatabaseError::Interrupted));
        if matches!(result, Err(DatabaseError::Transient(_) | DatabaseError::Abandoned | DatabaseError::Interrupted)) {
            self.driver = None;
        }
        result
    }

    /// Connects if there is no connection.
    fn get_driver(&mut self) -> Result<&mut dyn Driver, DatabaseError> {
        let driver = match self.driver.take() {
            Some(driver) => driver,
            None => {
                let opened = connector::open_driver(&self.address, self.required_role)?;
                self.role = opened.role;
                opened.driver
            }
        };
        Ok(&mut **self.driver.insert(driver))
    }

    /// Binds `sql` and passes it to `operation`. Returns `None` if an argument is invalid for its column's type.
    pub(super) fn call_with_arguments<'v, T>(
        &mut self,
        sql: &Sql,
        get_values: impl Fn(&str) -> &'v [Value],
        operation: impl Fn(&mut dyn Driver, &Query) -> Result<T, DatabaseError>,
    ) -> Result<Option<T>> {
        let query = self.bind_query(sql, get_values)?;
        self.call_driver(|driver| match operation(driver, &query) {
            Err(DatabaseError::InvalidArgument(_)) => Ok(None),
            result => result.map(Some),
        })
    }

    fn bind_query<'v>(&self, sql: &Sql, get_values: impl Fn(&str) -> &'v [Value]) -> Result<Query> {
        let dialect = self.address.get_dialect();
        Ok(Query::bind_statement(dialect, sql.get_statement(dialect)?, get_values))
    }

    /// Returns the rows of `sql`, or `None` if an argument is invalid for its column's type.
    ///
    /// `get_values` returns a parameter's values by name: many for the batched parameter, and one for each other.
    pub fn query_rows<'v>(
        &mut self,
        sql: &Sql,
        get_values: impl Fn(&str) -> &'v [Value],
    ) -> Result<Option<Vec<Value>>> {
        self.call_with_arguments(sql, get_values, |driver, query| driver.collect_rows(query))
    }

    /// Returns the write transactions that are open now. The snapshot is valid on any connection to the same server.
    ///
    /// MySQL refreshes its list every 100 ms at most, so a call can wait that long. One snapshot serves all earlier
    /// writes to Redis.
    pub fn snapshot_write_transactions(&mut self) -> Result<TransactionSnapshot> {
        if self.denies_transaction_list {
            return Ok(TransactionSnapshot::Hidden);
        }
        let snapshot = self.call_driver(|driver| match driver.list_write_transactions() {
            Err(DatabaseError::Permanent(reason)) => {
                tracing::info!(reason, "cannot list the open transactions");
                Ok(None)
            }
            result => result.map(Some),
        })?;
        self.denies_transaction_list = snapshot.is_none();
        Ok(snapshot.unwrap_or(TransactionSnapshot::Hidden))
    }

    /// Returns the transactions of `snapshot` that are still open. A read after this call sees the others' commits.
    pub fn find_open_transactions(&mut self, snapshot: &TransactionSnapshot) -> Result<TransactionSnapshot> {
        match snapshot {
            TransactionSnapshot::Visible(transactions) if !transactions.is_empty() => {
                Ok(snapshot.intersect(&self.snapshot_write_transactions()?))
            }
            _ => Ok(snapshot.clone()),
        }
    }

    /// Whether the query plan of `sql` reads a whole table.
    pub fn has_full_table_scan<'v>(&mut self, sql: &Sql, get_values: impl Fn(&str) -> &'v [Value]) -> Result<bool> {
        let has_scan = self.call_with_arguments(sql, get_values, |driver, query| driver.has_full_table_scan(query))?;
        Ok(has_scan.unwrap_or(false))
    }

    /// Folds the rows of a query that has no parameters, as they arrive. A retry starts again with a new accumulator.
    pub fn fold_rows<T>(
        &mut self,
        sql: &Sql,
        create_accumulator: impl Fn() -> T,
        mut add_row: impl FnMut(&mut T, Value),
    ) -> Result<T> {
        let query = Query { kind: QueryKind::Scan, ..self.bind_query(sql, |_| &[])? };
        let scan_timeout = self.address.timeouts.get_scan_timeout();
        let stop_flag = StopFlag::for_process();
        self.call_driver(|driver| {
            let start_time = Instant::now();
            let mut accumulator = create_accumulator();
            let mut result = Ok(());
            driver.execute_query(&query, &mut |row| {
                add_row(&mut accumulator, row);
                if stop_flag.is_set() {
                    result = Err(DatabaseError::Interrupted);
                } else if start_time.elapsed() > scan_timeout {
                    result = Err(DatabaseError::Permanent(format!(
                        "a scan exceeded {scan_timeout:?}: raise `database.timeout`"
                    )));
                }
                if result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })?;
            result.map(|()| accumulator)
        })
    }
}
