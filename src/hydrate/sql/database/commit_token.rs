//! A value of the server that changes with every commit. It can replace a second read of some tables.

use anyhow::Result;

use super::Database;
use super::driver::{DatabaseError, Query, get_column_text};
use crate::config::sql::{Sql, SqlDialect, TableName};
use crate::encode::Value;

/// MariaDB takes a new InnoDB transaction id at a transaction's first write, and another at its commit. The position
/// in the redo log would also change with every checkpoint.
const MARIADB_TOKEN_QUERY: &str = "
    SELECT variable_value AS token FROM information_schema.global_status
    WHERE variable_name = 'INNODB_MAX_TRX_ID' AND VERSION() LIKE '%MariaDB%'";
/// A view or another engine can read data that changes without an InnoDB transaction.
const MARIADB_TABLE_QUERY: &str = "
    SELECT MIN(table_type = 'BASE TABLE' AND engine <=> 'InnoDB') AS is_covered FROM information_schema.tables
    WHERE table_schema = COALESCE(NULLIF(?, ''), DATABASE()) AND table_name = ?";

/// Equal snapshots see the same transactions, unless a crash has lost some.
const POSTGRES_TOKEN_QUERY: &str = "SELECT concat(txid_current_snapshot(), ' ', pg_postmaster_start_time()) AS token";
/// A view, a child table or a policy can read foreign tables, and so can a function of the row, which can be called
/// like a column. A crash empties an unlogged table. Citus and YugabyteDB commit on other nodes.
const POSTGRES_TABLE_QUERY: &str = "
    SELECT (c.relkind = 'r' AND a.amname = 'heap' AND NOT c.relhassubclass AND NOT c.relrowsecurity
      AND c.relpersistence = 'p'
      AND NOT EXISTS (
        SELECT 1 FROM pg_catalog.pg_proc p WHERE p.pronamespace <> 'pg_catalog'::regnamespace
          AND p.proargtypes[0] IN (c.reltype, 'anyelement'::regtype, 'record'::regtype))
      AND version() NOT LIKE '%-YB-%'
      AND NOT EXISTS (SELECT 1 FROM pg_catalog.pg_extension WHERE extname = 'citus'))::int AS is_covered
    FROM pg_catalog.pg_class c JOIN pg_catalog.pg_am a ON a.oid = c.relam WHERE c.oid = to_regclass($1::text)";

#[derive(Debug, Clone, PartialEq)]
pub struct CommitToken(pub String);

impl Database {
    /// Returns a column of the first row, or `None` if the server rejects `query` or has no row.
    fn query_optional_text(&mut self, query: &Query, column_name: &str) -> Result<Option<String>> {
        self.call_driver(|driver| match driver.collect_rows(query) {
            Err(DatabaseError::Permanent(_) | DatabaseError::InvalidArgument(_) | DatabaseError::InvalidRow(_)) => {
                Ok(None)
            }
            result => Ok(result?.first().map(|row| get_column_text(row, column_name))),
        })
    }

    /// Returns `None` if the server has no exact token.
    pub fn read_commit_token(&mut self) -> Result<Option<CommitToken>> {
        let text = match self.address.get_dialect() {
            SqlDialect::Mysql => MARIADB_TOKEN_QUERY,
            SqlDialect::Postgres => POSTGRES_TOKEN_QUERY,
            SqlDialect::Sqlite => return Ok(None),
        };
        Ok(self.query_optional_text(&Query::from_text(text), "token")?.map(CommitToken))
    }

    /// Whether the result of `sql` can change only together with the token.
    pub fn is_covered_by_commit_token(&mut self, sql: &Sql) -> Result<bool> {
        let dialect = self.address.get_dialect();
        let Some(table_names) = sql.list_table_dependencies(dialect) else { return Ok(false) };
        for TableName { schema, table, text } in table_names {
            let (query_text, arguments) = match dialect {
                SqlDialect::Mysql => (MARIADB_TABLE_QUERY, vec![Value::Text(schema), Value::Text(table)]),
                SqlDialect::Postgres => (POSTGRES_TABLE_QUERY, vec![Value::Text(text)]),
                SqlDialect::Sqlite => return Ok(false),
            };
            let query = Query { arguments, ..Query::from_text(query_text) };
            if self.query_optional_text(&query, "is_covered")?.as_deref() != Some("1") {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
