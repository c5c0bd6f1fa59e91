//! The interface that each kind of database implements, and the helpers that the implementations share.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::TransactionSnapshot;
use crate::common::deadline::WaitError;
use crate::common::error::ErrorKind;
use crate::common::tls::TLS_HINT;
use crate::config::sql::{SqlDialect, SqlFragment, Statement};
use crate::encode::Value;

/// A list of placeholders is padded to one of this many lengths below each power of two.
const PADDING_STEP_COUNT: usize = 8;
const MAX_PADDING_STEP: usize = 50;

/// A message never contains a row value.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DatabaseError {
    /// The query may succeed on a new connection.
    #[error("{0}")]
    Transient(String),
    /// A bound value is invalid for its column's type.
    #[error("{0}")]
    InvalidArgument(String),
    /// A value in a row cannot be computed or decoded.
    #[error("{0}")]
    InvalidRow(String),
    #[error("{0}")]
    Permanent(String),
    /// A scan stalled. Its connection is unusable, and it is not retried.
    #[error("a query exceeded `database.timeout` without returning a row")]
    Abandoned,
    #[error("{}", WaitError::Interrupted)]
    Interrupted,
}

impl From<WaitError> for DatabaseError {
    fn from(error: WaitError) -> DatabaseError {
        match error {
            WaitError::TimedOut(_) => DatabaseError::Transient(error.to_string()),
            WaitError::Interrupted => DatabaseError::Interrupted,
        }
    }
}

impl DatabaseError {
    pub fn from_query_timeout() -> DatabaseError {
        DatabaseError::Permanent("a query exceeded `database.timeout`: `preheat check` reports a missing index".into())
    }

    /// For an error that one row causes, such as SQLSTATE class 22. The server's message is omitted, because it quotes the value.
    pub fn from_data_exception(code: &str) -> DatabaseError {
        DatabaseError::InvalidRow(format!("a value is invalid for an expression in the SQL ({code})"))
    }

    pub fn from_tls_failure(cause: impl std::fmt::Display) -> DatabaseError {
        let cause = cause.to_string();
        let hint = if cause.contains("certificate") { TLS_HINT } else { "check `sslmode` in the URL" };
        DatabaseError::Permanent(format!("TLS failed: {cause}: {hint}"))
    }

    pub fn attach_kind(self) -> anyhow::Error {
        let kind = match self {
            DatabaseError::Transient(_) => ErrorKind::Transient,
            DatabaseError::InvalidArgument(_) | DatabaseError::InvalidRow(_) => ErrorKind::InvalidData,
            DatabaseError::Permanent(_) | DatabaseError::Abandoned => ErrorKind::Permanent,
            DatabaseError::Interrupted => ErrorKind::Interrupted,
        };
        kind.wrap_error(self)
    }
}

/// What a server shows of its role to this user.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RoleEvidence {
    Primary,
    Replica,
    /// Contains the reason and the fix.
    Unknown(&'static str),
}

/// Receives each row as it arrives, and can end the query early.
pub type RowCallback<'a> = &'a mut dyn FnMut(Value) -> ControlFlow<()>;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum QueryKind {
    /// `database.timeout` limits the whole query.
    #[default]
    Lookup,
    /// It may read a whole table, so `database.timeout` limits the wait for its next rows.
    Scan,
}

/// A statement with a driver's own placeholders. A `Value::List` argument is one array.
#[derive(Clone, Default)]
pub struct Query {
    pub text: String,
    pub arguments: Vec<Value>,
    pub kind: QueryKind,
}

impl Query {
    pub fn from_text(text: &str) -> Query {
        Query { text: text.into(), ..Query::default() }
    }

    /// `get_values` returns at least one value for each parameter name.
    pub fn bind_statement<'v>(
        dialect: SqlDialect,
        statement: &Statement,
        get_values: impl Fn(&str) -> &'v [Value],
    ) -> Query {
        let mut query = Query::default();
        for fragment in &statement.fragments {
            match fragment {
                SqlFragment::Text(text) => query.text += text,
                SqlFragment::ScalarParameter(name) => query.bind_scalar(dialect, get_values(name)[0].clone()),
                SqlFragment::ListParameter(name) => query.bind_list(dialect, get_values(name)),
            }
        }
        query
    }

    /// Appends a placeholder for `value`.
    fn bind_scalar(&mut self, dialect: SqlDialect, value: Value) {
        self.arguments.push(value);
        match dialect {
            SqlDialect::Postgres => self.text += &format!("${}", self.arguments.len()),
            SqlDialect::Mysql | SqlDialect::Sqlite => self.text.push('?'),
        }
    }

    /// Appends a test for membership in `values`.
    fn bind_list(&mut self, dialect: SqlDialect, values: &[Value]) {
        if dialect == SqlDialect::Postgres {
            self.text += "= ANY(";
            self.bind_scalar(dialect, Value::List(values.into()));
            self.text += ")";
            return;
        }
        // Padding with repeated values leaves few distinct statements to prepare.
        let padding_step = (values.len().next_power_of_two() / PADDING_STEP_COUNT).clamp(1, MAX_PADDING_STEP);
        let padded_length = values.len().next_multiple_of(padding_step);
        self.text += &format!("IN (?{})", ",?".repeat(padded_length - 1));
        self.arguments.extend(values.iter().cycle().take(padded_length).cloned());
    }

    /// Returns this query after `prefix`, such as `EXPLAIN`.
    pub fn with_prefix(&self, prefix: &str) -> Query {
        Query { text: format!("{prefix} {}", self.text), ..self.clone() }
    }
}

pub trait Driver: Send {
    /// Runs `query` in a new snapshot.
    fn execute_query(&mut self, query: &Query, on_row: RowCallback) -> Result<(), DatabaseError>;

    fn detect_role(&mut self) -> Result<RoleEvidence, DatabaseError>;

    fn list_write_transactions(&mut self) -> Result<TransactionSnapshot, DatabaseError>;

    fn has_full_table_scan(&mut self, query: &Query) -> Result<bool, DatabaseError>;

    /// Returns `name` (the table), `column` and `is_key` for each column of each visible table.
    fn collect_schema_rows(&mut self) -> Result<Vec<Value>, DatabaseError>;

    fn collect_rows(&mut self, query: &Query) -> Result<Vec<Value>, DatabaseError> {
        let mut rows = Vec::new();
        self.execute_query(query, &mut |row| {
            rows.push(row);
            ControlFlow::Continue(())
        })?;
        Ok(rows)
    }
}

pub fn build_row(
    column_names: &[Arc<str>],
    values: impl Iterator<Item = Result<Value, DatabaseError>>,
) -> Result<Value, DatabaseError> {
    let mut members = Vec::with_capacity(column_names.len());
    for (name, value) in column_names.iter().zip(values) {
        members.push((name.clone(), value?));
    }
    Ok(Value::Map(members))
}

/// Returns an empty string for a null or missing column.
pub fn get_column_text(row: &Value, column_name: &str) -> String {
    let text = row.get_member(column_name).map(Value::to_text).unwrap_or_default();
    String::from_utf8_lossy(&text).into_owned()
}

/// Rejects a duplicate name, because one column would shadow the other.
pub fn collect_column_names(names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<Arc<str>>, DatabaseError> {
    let mut column_names = Vec::new();
    for name in names {
        let name = Arc::<str>::from(name.as_ref());
        if column_names.contains(&name) {
            return Err(DatabaseError::Permanent(format!("two columns are named `{name}`: rename one with AS")));
        }
        column_names.push(name);
    }
    Ok(column_names)
}

/// Formats a time of day or a duration as `HH:MM:SS`, with six decimals unless they are all zero.
pub fn format_time(hours: u32, minutes: u8, seconds: u8, microseconds: u32) -> String {
    match microseconds {
        0 => format!("{hours:02}:{minutes:02}:{seconds:02}"),
        _ => format!("{hours:02}:{minutes:02}:{seconds:02}.{microseconds:06}"),
    }
}
