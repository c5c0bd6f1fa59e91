use std::io::{Read, Write};
use std::process::Stdio;

use tempfile::TempDir;

use super::*;
use crate::common::error::{ErrorKind, format_error};
use crate::config::connection::DatabaseTarget;
use crate::hydrate::sql::sqlite::SqliteDriver;

/// A connection to a temporary SQLite file.
pub struct TestDatabase {
    pub database: Database,
    _directory: TempDir,
}

impl TestDatabase {
    pub fn from_script(script: &str) -> TestDatabase {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("test.db");
        rusqlite::Connection::open(&path).unwrap().execute_batch(script).unwrap();
        let address = Address { target: DatabaseTarget::Sqlite(path), timeouts: TIMEOUTS };
        let database = Database::connect_primary(address, Duration::from_secs(60)).unwrap();
        TestDatabase { database, _directory: directory }
    }
}

const PRODUCT_SCRIPT: &str =
    "CREATE TABLE product (id INTEGER PRIMARY KEY, name TEXT); INSERT INTO product VALUES (1, 'a'), (2, 'b')";

/// Executes each line of its input, and then prints an empty line.
const WRITER_SCRIPT: &str = "import sqlite3, sys
connection = sqlite3.connect(sys.argv[1], isolation_level=None)
for line in sys.stdin: connection.execute(line).fetchall(); print()";

const TIMEOUTS: Timeouts = Timeouts { query: Duration::from_secs(60) };

fn parse_sql(text: &str) -> Sql {
    Sql::try_from(text.to_owned()).unwrap()
}

#[test]
fn transient_error_is_retried_on_new_connection() {
    let mut fixture = TestDatabase::from_script(PRODUCT_SCRIPT);
    let mut connection_settings = Vec::new();
    let result = fixture.database.call_driver(|driver| {
        // `busy_timeout` belongs to the connection, so the value shows whether the connection is new.
        let rows = driver.collect_rows(&Query::from_text("PRAGMA busy_timeout"))?;
        connection_settings.push(rows[0].get_member("timeout").cloned().unwrap());
        driver.collect_rows(&Query::from_text("PRAGMA busy_timeout = 7"))?;
        if connection_settings.len() < 3 { Err(DatabaseError::Transient("reset".into())) } else { Ok(()) }
    });
    result.unwrap();
    assert_eq!(connection_settings, vec![Value::Int(2000); 3]);
}

#[test]
fn errors_keep_their_kind_and_name_the_database() {
    let mut fixture = TestDatabase::from_script(PRODUCT_SCRIPT);
    fixture.database.retry_timeout = Duration::ZERO;
    let mut assert_kind = |build_error: fn(String) -> DatabaseError, expected: ErrorKind| {
        let error = fixture.database.call_driver::<()>(|_| Err(build_error("cause".into()))).unwrap_err();
        assert_eq!(ErrorKind::from_error(&error), expected);
        assert!(format_error(&error).ends_with("test.db: cause"), "{error:#}");
    };
    assert_kind(DatabaseError::Transient, ErrorKind::Transient);
    assert_kind(DatabaseError::InvalidArgument, ErrorKind::InvalidData);
    assert_kind(DatabaseError::InvalidRow, ErrorKind::InvalidData);
    assert_kind(DatabaseError::Permanent, ErrorKind::Permanent);
}

#[test]
fn invalid_queries_fail_permanently() {
    let mut fixture = TestDatabase::from_script(PRODUCT_SCRIPT);
    for (text, expected) in [
        ("DELETE FROM product RETURNING id", "the SQL must be read-only"),
        ("SELECT id, name AS id FROM product", "two columns are named `id`"),
        ("SELECT id FROM missing", "no such table: missing"),
    ] {
        let error = fixture.database.query_rows(&parse_sql(text), |_| &[]).unwrap_err();
        assert_eq!(ErrorKind::from_error(&error), ErrorKind::Permanent);
        assert!(format_error(&error).contains(expected), "{error:#}");
    }
}

#[test]
fn detects_full_table_scan() {
    let mut fixture = TestDatabase::from_script(PRODUCT_SCRIPT);
    let values = [Value::Int(1)];
    let mut has_scan = |text| fixture.database.has_full_table_scan(&parse_sql(text), |_| &values).unwrap();
    assert!(!has_scan("SELECT name FROM product WHERE id IN (:id)"));
    assert!(has_scan("SELECT name FROM product WHERE name IN (:id)"));
}

#[test]
fn sqlite_snapshot_follows_writer_in_another_process() {
    for journal_mode in ["wal", "delete"] {
        let mut fixture = TestDatabase::from_script(&format!("PRAGMA journal_mode = {journal_mode}; {PRODUCT_SCRIPT}"));
        let database = &mut fixture.database;
        let mut writer = std::process::Command::new("python3")
            .args(["-uc", WRITER_SCRIPT])
            .arg(fixture._directory.path().join("test.db"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let writer_name = format!("the write transaction of process {}", writer.id());
        let mut execute = |sql: &str| {
            writeln!(writer.stdin.as_mut().unwrap(), "{sql}").unwrap();
            writer.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        };
        let no_transactions = TransactionSnapshot::Visible(Vec::new());
        execute("BEGIN");
        execute("SELECT * FROM product");
        assert_eq!(database.snapshot_write_transactions().unwrap(), no_transactions);

        execute("UPDATE product SET name = 'c'");
        let snapshot = database.snapshot_write_transactions().unwrap();
        assert!(matches!(&snapshot, TransactionSnapshot::Visible(open) if open[0].name == writer_name), "{snapshot:?}");
        assert_eq!(database.find_open_transactions(&snapshot).unwrap(), snapshot);

        execute("COMMIT");
        execute("BEGIN IMMEDIATE");
        assert_ne!(database.snapshot_write_transactions().unwrap(), no_transactions);
        assert_eq!(database.find_open_transactions(&snapshot).unwrap(), no_transactions);
        writer.wait().unwrap();
    }
}

#[test]
fn another_user_creates_no_wal_files_and_sees_later_commits() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("test.db");
    let execute = |sql: &str| rusqlite::Connection::open(&path).unwrap().execute_batch(sql).unwrap();
    execute(&format!("PRAGMA journal_mode = WAL; {PRODUCT_SCRIPT}"));
    let other_user_id = rustix::process::geteuid().as_raw() + 1;
    let mut driver = SqliteDriver::connect_as_user(&path, TIMEOUTS, other_user_id).unwrap();
    let query = Query::from_text("SELECT id FROM product");
    assert_eq!(driver.collect_rows(&query).unwrap().len(), 2);
    assert_eq!(directory.path().read_dir().unwrap().count(), 1);

    execute("DELETE FROM product WHERE id = 1");
    assert_eq!(driver.collect_rows(&query).unwrap().len(), 1);
}
