//! The SQLite driver. In SQLite a type belongs to each value, not to its column.

mod files;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::types::{Assign, ValueRef};
use rusqlite::{Connection, ErrorCode, OpenFlags, ToSql};

use super::database::driver::{
    DatabaseError, Driver, Query, QueryKind, RoleEvidence, RowCallback, build_row, collect_column_names,
};
use super::database::{Timeouts, TransactionSnapshot};
use crate::common::deadline::WaitDeadline;
use crate::common::stop_flag::StopFlag;
use crate::encode::Value;
use files::AccessMode;

/// The number of virtual machine instructions between two checks of the query deadline.
const DEADLINE_CHECK_INSTRUCTIONS: i32 = 10_000;
/// A wait for a lock cannot be interrupted, so a longer one consists of retries.
const MAX_BUSY_TIMEOUT: Duration = Duration::from_secs(2);
const UNREADABLE_FILE_MESSAGE: &str = "the file is missing or cannot be read";
const SCHEMA_QUERY: &str = r#"SELECT t.name AS name, c.name AS "column", c.pk > 0 OR EXISTS (
             SELECT 1 FROM pragma_index_list(t.name) i, pragma_index_info(i.name) f
             WHERE i."unique" AND f.name = c.name) AS is_key
           FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table' ORDER BY t.name, c.cid"#;

pub struct SqliteDriver {
    connection: Connection,
    /// Canonical.
    path: PathBuf,
    access_mode: AccessMode,
    query_timeout: Duration,
}

impl From<rusqlite::Error> for DatabaseError {
    fn from(error: rusqlite::Error) -> DatabaseError {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => DatabaseError::Transient(error.to_string()),
            Some(ErrorCode::OperationInterrupted) if StopFlag::for_process().is_set() => DatabaseError::Interrupted,
            Some(ErrorCode::OperationInterrupted) => DatabaseError::from_query_timeout(),
            Some(ErrorCode::CannotOpen) => DatabaseError::Permanent(UNREADABLE_FILE_MESSAGE.into()),
            _ => match error {
                rusqlite::Error::SqlInputError { msg: message, .. } => DatabaseError::Permanent(message),
                other => DatabaseError::Permanent(other.to_string()),
            },
        }
    }
}

/// Once a statement has compiled, a generic error comes from a function that rejects a row's value.
fn classify_step_error(error: rusqlite::Error) -> DatabaseError {
    match error.sqlite_error_code() {
        Some(ErrorCode::Unknown | ErrorCode::TooBig) => DatabaseError::from_data_exception("SQLITE_ERROR"),
        _ => error.into(),
    }
}

impl ToSql for Value {
    fn to_sql(&self, target: Assign) -> rusqlite::Result<()> {
        match self {
            Value::Int(number) => ValueRef::Integer(*number).to_sql(target),
            Value::Bytes(bytes) => ValueRef::Blob(bytes).to_sql(target),
            other => ValueRef::Text(&other.to_text()).to_sql(target),
        }
    }
}

fn decode_value(value: ValueRef) -> Value {
    match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => Value::Int(number),
        ValueRef::Real(number) => Value::Float(number),
        ValueRef::Text(text) => Value::from_bytes(text.into()),
        ValueRef::Blob(bytes) => Value::Bytes(bytes.into()),
    }
}

/// Whether the `detail` of a query plan step describes a scan of a table, and not of a subquery or a constant row.
fn is_table_scan(detail: &[u8]) -> bool {
    detail.starts_with(b"SCAN ") && !detail.starts_with(b"SCAN (") && !detail.ends_with(b"CONSTANT ROW")
}

impl SqliteDriver {
    pub fn connect(path: &Path, timeouts: Timeouts) -> Result<SqliteDriver, DatabaseError> {
        SqliteDriver::connect_as_user(path, timeouts, rustix::process::geteuid().as_raw())
    }

    pub(super) fn connect_as_user(
        path: &Path,
        timeouts: Timeouts,
        user_id: u32,
    ) -> Result<SqliteDriver, DatabaseError> {
        let build_error = |_| DatabaseError::Permanent(UNREADABLE_FILE_MESSAGE.into());
        let path = path.canonicalize().map_err(build_error)?;
        let access_mode = AccessMode::select_for_user(&path, user_id).map_err(build_error)?;
        let mut uri =
            url::Url::from_file_path(&path).map_err(|()| DatabaseError::Permanent("expected sqlite:PATH".into()))?;
        uri.set_query(access_mode.get_uri_parameter());
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX | OpenFlags::SQLITE_OPEN_URI;
        let connection = Connection::open_with_flags(uri.as_str(), flags)?;
        connection.busy_timeout(timeouts.query.min(MAX_BUSY_TIMEOUT))?;
        connection.pragma_update(None, "query_only", true)?;
        Ok(SqliteDriver { connection, path, access_mode, query_timeout: timeouts.query })
    }

    fn stream_rows(&mut self, query: &Query, on_row: RowCallback) -> Result<(), DatabaseError> {
        let deadline = Arc::new(Mutex::new(WaitDeadline::from_timeout(self.query_timeout)));
        let handler_deadline = deadline.clone();
        let is_expired = move || handler_deadline.lock().check_expiry().is_err();
        self.connection.progress_handler(DEADLINE_CHECK_INSTRUCTIONS, Some(is_expired))?;
        let mut statement = self.connection.prepare_cached(&query.text)?;
        if !statement.readonly() {
            return Err(DatabaseError::Permanent("the SQL must be read-only".into()));
        }
        let column_names = collect_column_names(statement.column_names())?;
        let mut rows = statement.query(rusqlite::params_from_iter(&query.arguments))?;
        while let Some(row) = rows.next().map_err(classify_step_error)? {
            let values = (0..column_names.len()).map(|column_index| Ok(decode_value(row.get_ref(column_index)?)));
            if on_row(build_row(&column_names, values)?).is_break() {
                break;
            }
            if query.kind == QueryKind::Scan {
                *deadline.lock() = WaitDeadline::from_timeout(self.query_timeout);
            }
        }
        Ok(())
    }
}

impl Driver for SqliteDriver {
    fn execute_query(&mut self, query: &Query, on_row: RowCallback) -> Result<(), DatabaseError> {
        // A change before the query needs no retry, only a new connection.
        if !self.access_mode.is_valid(&self.path) {
            *self = SqliteDriver::connect(&self.path, Timeouts { query: self.query_timeout })?;
        }
        let result = self.stream_rows(query, on_row);
        if !self.access_mode.is_valid(&self.path) {
            return Err(DatabaseError::Transient("the application opened the file during a query".into()));
        }
        result
    }

    fn detect_role(&mut self) -> Result<RoleEvidence, DatabaseError> {
        Ok(RoleEvidence::Primary)
    }

    fn list_write_transactions(&mut self) -> Result<TransactionSnapshot, DatabaseError> {
        let writer = files::find_writer(&self.path).map_err(|error| DatabaseError::Permanent(error.to_string()))?;
        Ok(TransactionSnapshot::Visible(writer.into_iter().collect()))
    }

    fn has_full_table_scan(&mut self, query: &Query) -> Result<bool, DatabaseError> {
        let steps = self.collect_rows(&query.with_prefix("EXPLAIN QUERY PLAN"))?;
        Ok(steps.iter().filter_map(|step| step.get_member("detail")).any(|detail| is_table_scan(&detail.to_text())))
    }

    fn collect_schema_rows(&mut self) -> Result<Vec<Value>, DatabaseError> {
        self.collect_rows(&Query::from_text(SCHEMA_QUERY))
    }
}
