//! The PostgreSQL driver. Each query runs in its own transaction, so that no setting leaks through a pooler.

mod connection;
mod transactions;
mod type_lookups;
mod types;

use std::error::Error;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use fallible_iterator::FallibleIterator;
use postgres::error::{DbError, SqlState};
use postgres::{Client, Row};
use postgres_protocol::escape::escape_literal;

use super::database::driver::{
    DatabaseError, Driver, Query, QueryKind, RoleEvidence, RowCallback, build_row, collect_column_names,
    get_column_text,
};
use super::database::{Timeouts, TransactionSnapshot};
use crate::config::connection::{Endpoint, ServerTarget};
use crate::encode::Value;
use type_lookups::TypeLookups;
use types::{DecodedValue, TextArgument, UnsupportedTypeError};

/// A batch's estimated cost can trigger JIT compilation or parallel workers, which take longer than the query.
const QUERY_SETTINGS: &str = "SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0";
/// The planner prefers to scan a small table. With this setting, only an unavoidable scan remains.
const EXPLAIN_SETTINGS: &str = "SET LOCAL enable_seqscan = off";

// SQLSTATE classes.
const CONNECTION_EXCEPTION: &str = "08";
const CARDINALITY_VIOLATION: &str = "21";
const DATA_EXCEPTION: &str = "22";
const TRANSACTION_ROLLBACK: &str = "40";
const INSUFFICIENT_RESOURCES: &str = "53";
const OPERATOR_INTERVENTION: &str = "57";
const PLPGSQL_ERROR: &str = "P0";

/// A lock timeout, and a prepared statement that a pooler has lost or that another client has left behind.
const TRANSIENT_STATES: [SqlState; 3] =
    [SqlState::LOCK_NOT_AVAILABLE, SqlState::INVALID_SQL_STATEMENT_NAME, SqlState::DUPLICATE_PSTATEMENT];

/// The statement timeout applies to each page.
const FETCH_PAGE: &str = "FETCH 1000 FROM scan";
const ROLE_QUERY: &str = "SELECT pg_is_in_recovery() AS is_standby, EXISTS (
    SELECT 1 FROM pg_catalog.pg_subscription s JOIN pg_catalog.pg_database d ON d.oid = s.subdbid
    WHERE d.datname = current_database()) AS is_subscriber";
const SUBSCRIBER_REASON: &str = "it has a logical replication subscription. If the job's tables are written here, set \
    `database.primary = true`";
const SCHEMA_QUERY: &str = r#"SELECT t.relname::text AS name, a.attname::text AS "column", EXISTS (
             SELECT 1 FROM pg_index i
             WHERE i.indrelid = t.oid AND i.indisunique AND a.attnum = ANY(i.indkey))::int AS is_key
           FROM pg_class t JOIN pg_attribute a ON a.attrelid = t.oid AND a.attnum > 0 AND NOT a.attisdropped
           WHERE t.relkind IN ('r', 'p') AND pg_table_is_visible(t.oid) AND t.relnamespace <> 'pg_catalog'::regnamespace
           ORDER BY t.relname, a.attnum"#;

pub struct PostgresDriver {
    client: Client,
    query_timeout: Duration,
    /// Starts a read-only transaction with the timeouts and the URL's settings.
    begin_script: String,
    type_lookups: TypeLookups,
}

/// Uses only the SQLSTATE, because messages are in the server's language.
fn classify_server_error(error: &DbError) -> DatabaseError {
    let code = error.code().code();
    match code.get(..2).unwrap_or_default() {
        _ if *error.code() == SqlState::QUERY_CANCELED => DatabaseError::from_query_timeout(),
        _ if TRANSIENT_STATES.contains(error.code()) => DatabaseError::Transient(error.message().into()),
        CONNECTION_EXCEPTION | TRANSACTION_ROLLBACK | INSUFFICIENT_RESOURCES | OPERATOR_INTERVENTION => {
            DatabaseError::Transient(error.message().into())
        }
        CARDINALITY_VIOLATION | DATA_EXCEPTION | PLPGSQL_ERROR => {
            DatabaseError::from_data_exception(&format!("SQLSTATE {code}"))
        }
        _ => DatabaseError::Permanent(error.message().into()),
    }
}

/// While the server binds a statement, a data exception has a context only if a parameter causes it.
fn classify_bind_error(error: postgres::Error) -> DatabaseError {
    match error.as_db_error() {
        Some(cause) if cause.code().code().starts_with(DATA_EXCEPTION) && cause.where_().is_some() => {
            let code = cause.code().code();
            DatabaseError::InvalidArgument(format!("an id is invalid for its column's type (SQLSTATE {code})"))
        }
        _ => error.into(),
    }
}

fn is_tls_error(error: &postgres::Error) -> bool {
    let io_error = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>());
    io_error.and_then(std::io::Error::get_ref).is_some_and(|cause| cause.is::<rustls::Error>())
}

impl From<postgres::Error> for DatabaseError {
    fn from(error: postgres::Error) -> DatabaseError {
        if let Some(server_error) = error.as_db_error() {
            return classify_server_error(server_error);
        }
        match error.source() {
            Some(cause) if is_tls_error(&error) => DatabaseError::from_tls_failure(cause),
            Some(cause) if cause.is::<std::io::Error>() => DatabaseError::Transient(format!("{error}: {cause}")),
            Some(cause) => DatabaseError::Permanent(format!("{error}: {cause}")),
            None if error.is_closed() => DatabaseError::Transient(error.to_string()),
            None => DatabaseError::Permanent(error.to_string()),
        }
    }
}

fn decode_column(row: &Row, column_index: usize) -> Result<Value, DatabaseError> {
    let error = match row.try_get(column_index) {
        Ok(DecodedValue(value)) => return Ok(value),
        Err(error) => error,
    };
    let cause = error.source().unwrap_or(&error);
    let message = format!("cannot decode column `{}`: {cause}", row.columns()[column_index].name());
    if cause.is::<UnsupportedTypeError>() {
        Err(DatabaseError::Permanent(message))
    } else {
        Err(DatabaseError::InvalidRow(message))
    }
}

/// PostgreSQL takes a 32-bit number of milliseconds, and 0 disables a timeout.
fn convert_to_milliseconds(timeout: Duration) -> i32 {
    i32::try_from(timeout.as_millis()).unwrap_or(i32::MAX).max(1)
}

impl PostgresDriver {
    pub fn connect(
        server: &ServerTarget,
        endpoint: &Endpoint,
        timeouts: Timeouts,
    ) -> Result<PostgresDriver, DatabaseError> {
        let mut begin_script = format!(
            "BEGIN READ ONLY; SET LOCAL statement_timeout = {}; SET LOCAL lock_timeout = {};",
            convert_to_milliseconds(timeouts.query),
            convert_to_milliseconds(timeouts.get_lock_timeout())
        );
        for setting in &server.session_settings {
            begin_script +=
                &format!("SELECT set_config('{}', {}, true);", setting.name, escape_literal(&setting.value));
        }
        let client = connection::open_client(server, endpoint, timeouts)?;
        Ok(PostgresDriver { client, query_timeout: timeouts.query, begin_script, type_lookups: TypeLookups::default() })
    }

    /// Runs `query` in a read-only transaction, after the `SET LOCAL` statements in `settings`.
    fn run_transaction(&mut self, settings: &str, query: &Query, on_row: RowCallback) -> Result<(), DatabaseError> {
        let start_time = Instant::now();
        let query_result = self.begin_and_stream_rows(settings, query, on_row);
        let rollback_result = self.client.batch_execute("ROLLBACK");
        match query_result {
            // A timeout and a cancellation by an administrator have the same SQLSTATE.
            Err(error) if error == DatabaseError::from_query_timeout() && start_time.elapsed() < self.query_timeout => {
                Err(DatabaseError::Transient("the query was canceled".into()))
            }
            Err(error) => Err(error),
            Ok(()) => Ok(rollback_result?),
        }
    }

    fn begin_and_stream_rows(
        &mut self,
        settings: &str,
        query: &Query,
        on_row: RowCallback,
    ) -> Result<(), DatabaseError> {
        self.client.batch_execute(&format!("{} {settings}", self.begin_script))?;
        self.type_lookups.resolve_types(&mut self.client, &query.text)?;
        if query.kind == QueryKind::Lookup {
            return self.stream_rows(query, on_row).map(drop);
        }
        self.client.execute(&query.with_prefix("DECLARE scan NO SCROLL CURSOR FOR").text, &[])?;
        while self.stream_rows(&Query::from_text(FETCH_PAGE), on_row)?.is_continue() {}
        Ok(())
    }

    /// Returns `Break` if `on_row` does, or if there is no row.
    fn stream_rows(&mut self, query: &Query, on_row: RowCallback) -> Result<ControlFlow<()>, DatabaseError> {
        let statement = self.client.prepare(&query.text)?;
        let column_names = collect_column_names(statement.columns().iter().map(|column| column.name()))?;
        let arguments = query.arguments.iter().map(TextArgument);
        let mut rows = self.client.query_raw(&statement, arguments).map_err(classify_bind_error)?;
        let mut flow = ControlFlow::Break(());
        while let Some(row) = rows.next()? {
            let values = (0..column_names.len()).map(|column_index| decode_column(&row, column_index));
            flow = on_row(build_row(&column_names, values)?);
            if flow.is_break() {
                break;
            }
        }
        Ok(flow)
    }
}

impl Driver for PostgresDriver {
    fn execute_query(&mut self, query: &Query, on_row: RowCallback) -> Result<(), DatabaseError> {
        self.run_transaction(QUERY_SETTINGS, query, on_row)
    }

    fn detect_role(&mut self) -> Result<RoleEvidence, DatabaseError> {
        let rows = match self.collect_rows(&Query::from_text(ROLE_QUERY)) {
            // An administrator can revoke access to `pg_subscription`.
            Err(DatabaseError::Permanent(_)) => {
                self.collect_rows(&Query::from_text("SELECT pg_is_in_recovery() AS is_standby"))?
            }
            result => result?,
        };
        let is_true = |name| rows.iter().any(|row| row.get_member(name) == Some(&Value::Bool(true)));
        Ok(if is_true("is_standby") {
            RoleEvidence::Replica
        } else if is_true("is_subscriber") {
            RoleEvidence::Unknown(SUBSCRIBER_REASON)
        } else {
            RoleEvidence::Primary
        })
    }

    fn list_write_transactions(&mut self) -> Result<TransactionSnapshot, DatabaseError> {
        transactions::list_write_transactions(self)
    }

    fn has_full_table_scan(&mut self, query: &Query) -> Result<bool, DatabaseError> {
        let mut has_scan = false;
        self.run_transaction(EXPLAIN_SETTINGS, &query.with_prefix("EXPLAIN"), &mut |step| {
            has_scan |= get_column_text(&step, "QUERY PLAN").contains("Seq Scan");
            ControlFlow::Continue(())
        })?;
        Ok(has_scan)
    }

    fn collect_schema_rows(&mut self) -> Result<Vec<Value>, DatabaseError> {
        self.collect_rows(&Query::from_text(SCHEMA_QUERY))
    }
}
