//! The MySQL and MariaDB driver.

mod connection;
mod role;
mod time_zone;
mod transactions;

use std::time::Duration;

use mysql::consts::ColumnType;
use mysql::prelude::Queryable;
use mysql::{Column, Conn, DriverError, Error, MySqlError, Value as WireValue};

use super::database::driver::{
    DatabaseError, Driver, Query, QueryKind, RoleEvidence, RowCallback, build_row, collect_column_names, format_time,
    get_column_text,
};
use super::database::{Timeouts, TransactionSnapshot};
use crate::config::connection::{Endpoint, ServerTarget};
use crate::encode::{TextType, Value};
use role::ServerVariables;
use time_zone::SessionZone;

const BINARY_CHARACTER_SET: u16 = 63;
/// The optimizer may scan a table of up to this many rows although it has a usable index.
const MAX_SMALL_TABLE_ROWS: u64 = 1000;

/// Too many connections, a shutdown, a lock wait timeout, a deadlock, and a killed query or connection.
const TRANSIENT_ERROR_CODES: [u16; 9] = [1040, 1053, 1205, 1213, 1317, 1927, 2006, 2013, 4031];
/// MariaDB's code and MySQL's.
const QUERY_TIMEOUT_ERROR_CODES: [u16; 2] = [1969, 3024];
/// The column's character set cannot represent the argument.
const COLLATION_ERROR_CODES: [u16; 4] = [1267, 1270, 1271, 3988];
const SUBQUERY_ROW_COUNT_ERROR_CODE: u16 = 1242;

const SCHEMA_QUERY: &str = "SELECT table_name AS name, column_name AS `column`, column_key IN ('PRI', 'UNI') AS is_key
         FROM information_schema.columns WHERE table_schema = DATABASE() ORDER BY table_name, ordinal_position";

pub struct MysqlDriver {
    connection: Conn,
    server_name: String,
    is_mariadb: bool,
    timeouts: Timeouts,
    /// The kind of query that the session's timeout is set for.
    timeout_kind: QueryKind,
    variables: ServerVariables,
    /// Read when the first `TIMESTAMP` column is selected.
    zone: Option<SessionZone>,
}

fn classify_server_error(error: MySqlError) -> DatabaseError {
    match error.code {
        code if TRANSIENT_ERROR_CODES.contains(&code) => DatabaseError::Transient(error.message),
        code if QUERY_TIMEOUT_ERROR_CODES.contains(&code) => DatabaseError::from_query_timeout(),
        code if COLLATION_ERROR_CODES.contains(&code) => DatabaseError::InvalidArgument(error.message),
        code if error.state.starts_with("22") || code == SUBQUERY_ROW_COUNT_ERROR_CODE => {
            DatabaseError::from_data_exception(&format!("error {code}"))
        }
        _ => DatabaseError::Permanent(error.message),
    }
}

impl From<Error> for DatabaseError {
    fn from(error: Error) -> DatabaseError {
        match error {
            Error::MySqlError(cause) => classify_server_error(cause),
            _ if connection::is_tls_error(&error) => DatabaseError::from_tls_failure(error),
            Error::IoError(cause) => DatabaseError::Transient(cause.to_string()),
            Error::CodecError(cause) => DatabaseError::Transient(cause.to_string()),
            Error::DriverError(
                cause @ (DriverError::ConnectTimeout
                | DriverError::CouldNotConnect(_)
                | DriverError::PacketOutOfSync
                | DriverError::UnexpectedPacket),
            ) => DatabaseError::Transient(cause.to_string()),
            other => DatabaseError::Permanent(other.to_string()),
        }
    }
}

impl MysqlDriver {
    pub fn connect(
        server: &ServerTarget,
        endpoint: &Endpoint,
        timeouts: Timeouts,
    ) -> Result<MysqlDriver, DatabaseError> {
        let mut connection = connection::open_connection(server, endpoint, timeouts)?;
        let version: String = connection.query_first("SELECT VERSION()")?.unwrap_or_default();
        let lock_seconds = timeouts.get_lock_timeout().as_secs();
        connection.query_drop(format!("SET SESSION autocommit = 1, lock_wait_timeout = {lock_seconds}"))?;
        connection.query_drop("SET NAMES utf8mb4")?;
        connection.query_drop("SET SESSION TRANSACTION READ ONLY, ISOLATION LEVEL REPEATABLE READ")?;
        for setting in &server.session_settings {
            connection.exec_drop(format!("SET SESSION {} = ?", setting.name), (&setting.value,))?;
        }
        let mut driver = MysqlDriver {
            variables: ServerVariables::query_server(&mut connection)?,
            connection,
            server_name: endpoint.to_string(),
            is_mariadb: version.contains("MariaDB"),
            timeouts,
            timeout_kind: QueryKind::Lookup,
            zone: None,
        };
        driver.set_statement_timeout(timeouts.query)?;
        Ok(driver)
    }

    fn set_statement_timeout(&mut self, timeout: Duration) -> Result<(), DatabaseError> {
        let setting = if self.is_mariadb {
            format!("max_statement_time = {}", timeout.as_secs_f64())
        } else {
            format!("max_execution_time = {}", timeout.as_millis())
        };
        Ok(self.connection.query_drop(format!("SET SESSION {setting}"))?)
    }

    fn select_timeout(&mut self, kind: QueryKind) -> Result<(), DatabaseError> {
        if kind != self.timeout_kind {
            self.set_statement_timeout(match kind {
                QueryKind::Lookup => self.timeouts.query,
                QueryKind::Scan => self.timeouts.get_scan_timeout(),
            })?;
            self.timeout_kind = kind;
        }
        Ok(())
    }
}

fn is_timestamp(column: &Column) -> bool {
    matches!(column.column_type(), ColumnType::MYSQL_TYPE_TIMESTAMP | ColumnType::MYSQL_TYPE_TIMESTAMP2)
}

fn encode_argument(argument: &Value) -> WireValue {
    match argument {
        Value::Int(number) => WireValue::Int(*number),
        Value::Unsigned(number) => WireValue::UInt(*number),
        other => WireValue::Bytes(other.to_text().into_owned()),
    }
}

fn decode_value(value: WireValue, column: &Column, zone: Option<&SessionZone>) -> Value {
    match value {
        WireValue::NULL => Value::Null,
        WireValue::Int(number) => Value::Int(number),
        WireValue::UInt(number) => Value::from_u64(number),
        WireValue::Float(number) => Value::from_f32(number),
        WireValue::Double(number) => Value::Float(number),
        WireValue::Date(year, month, day, hours, minutes, seconds, microseconds) => {
            let mut text = format!("{year:04}-{month:02}-{day:02}");
            if matches!(column.column_type(), ColumnType::MYSQL_TYPE_DATE | ColumnType::MYSQL_TYPE_NEWDATE) {
                return Value::Typed(TextType::Date, text);
            }
            text.push('T');
            text += &format_time(hours.into(), minutes, seconds, microseconds);
            // A zero date does not parse, and gets no offset.
            if let Some(zone) = zone.filter(|_| is_timestamp(column))
                && let Ok(local_time) = text.parse()
            {
                text += &zone.format_offset(local_time);
            }
            Value::Typed(TextType::DateTime, text)
        }
        WireValue::Time(is_negative, days, hours, minutes, seconds, microseconds) => {
            let sign = if is_negative { "-" } else { "" };
            let total_hours = days * 24 + u32::from(hours);
            Value::Typed(TextType::Time, format!("{sign}{}", format_time(total_hours, minutes, seconds, microseconds)))
        }
        WireValue::Bytes(bytes) => decode_bytes(bytes, column),
    }
}

fn decode_bytes(mut bytes: Vec<u8>, column: &Column) -> Value {
    match column.column_type() {
        ColumnType::MYSQL_TYPE_NEWDECIMAL | ColumnType::MYSQL_TYPE_DECIMAL => {
            // ZEROFILL adds leading zeros, which JSON does not allow.
            let zero_count = bytes.windows(2).take_while(|pair| pair[0] == b'0' && pair[1].is_ascii_digit()).count();
            bytes.drain(..zero_count);
            Value::Decimal(String::from_utf8(bytes).unwrap_or_default())
        }
        ColumnType::MYSQL_TYPE_BIT => Value::from_u64(bytes.iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte))),
        ColumnType::MYSQL_TYPE_JSON => Value::from_json(&bytes).unwrap_or_else(|| Value::from_bytes(bytes)),
        _ if column.character_set() == BINARY_CHARACTER_SET => Value::Bytes(bytes),
        _ => Value::from_bytes(bytes),
    }
}

/// Whether a row of `EXPLAIN` reads all of a table that is large or has no usable index.
fn is_table_scan(step: &Value) -> bool {
    let get_column = |name| get_column_text(step, name);
    let reads_all_rows = matches!(get_column("type").as_str(), "ALL" | "index");
    let is_derived_table = get_column("table").starts_with('<');
    let is_large = get_column("rows").parse::<u64>().is_ok_and(|row_count| row_count > MAX_SMALL_TABLE_ROWS);
    reads_all_rows && !is_derived_table && (is_large || get_column("possible_keys").is_empty())
}

impl Driver for MysqlDriver {
    fn execute_query(&mut self, query: &Query, on_row: RowCallback) -> Result<(), DatabaseError> {
        let arguments: Vec<_> = query.arguments.iter().map(encode_argument).collect();
        self.select_timeout(query.kind)?;
        let statement = self.connection.prep(&query.text)?;
        if self.zone.is_none() && statement.columns().iter().any(is_timestamp) {
            self.zone = Some(SessionZone::query_server(&mut self.connection)?);
        }
        let zone = self.zone.as_ref();
        let rows = self.connection.exec_iter(&statement, arguments)?;
        let columns = rows.columns().as_ref().to_vec();
        let column_names = collect_column_names(columns.iter().map(Column::name_str))?;
        for row in rows {
            let wire_values = row?.unwrap_raw().into_iter().flatten();
            let values = wire_values.zip(&columns).map(|(value, column)| Ok(decode_value(value, column, zone)));
            if on_row(build_row(&column_names, values)?).is_break() {
                break;
            }
        }
        Ok(())
    }

    fn detect_role(&mut self) -> Result<RoleEvidence, DatabaseError> {
        // A failover changes them while the connection is open.
        self.variables = ServerVariables::query_server(&mut self.connection)?;
        role::detect_role(&mut self.connection, &self.variables)
    }

    fn list_write_transactions(&mut self) -> Result<TransactionSnapshot, DatabaseError> {
        if self.variables.has_other_writers() {
            return Ok(TransactionSnapshot::Hidden);
        }
        transactions::list_write_transactions(&mut self.connection, &self.server_name)
    }

    fn has_full_table_scan(&mut self, query: &Query) -> Result<bool, DatabaseError> {
        let steps = self
            .collect_rows(&query.with_prefix("EXPLAIN FORMAT=TRADITIONAL"))
            .or_else(|_| self.collect_rows(&query.with_prefix("EXPLAIN")))?;
        Ok(steps.iter().any(is_table_scan))
    }

    fn collect_schema_rows(&mut self) -> Result<Vec<Value>, DatabaseError> {
        self.collect_rows(&Query::from_text(SCHEMA_QUERY))
    }
}
