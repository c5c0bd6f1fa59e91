//! Keeps the client library's type lookups from outliving a transaction.
//!
//! The library resolves a custom type, such as an enum, with named prepared statements, and expects them to last for
//! the connection. A transaction pooler hands the server connection to other clients, whose names then collide. So
//! these statements are deallocated in the transaction that prepares them, and restored when they may be needed again.

use foldhash::HashSet;
use postgres::{Client, SimpleQueryMessage};

/// `now()` is the start of the transaction. A pooler that tracks prepared statements gives them other names.
const NEW_STATEMENTS_QUERY: &str = "SELECT name, statement FROM pg_catalog.pg_prepared_statements
    WHERE prepare_time >= now() AND name ~ '^s[0-9]+$'";

#[derive(Default)]
pub struct TypeLookups {
    resolved_queries: HashSet<String>,
    /// A `PREPARE` statement for each lookup that the library believes to exist.
    restore_script: String,
}

impl TypeLookups {
    /// Fills the library's cache with the types that `query_text` uses. A transaction must be open.
    pub fn resolve_types(&mut self, client: &mut Client, query_text: &str) -> Result<(), postgres::Error> {
        if self.resolved_queries.contains(query_text) {
            return Ok(());
        }
        client.batch_execute(&format!("{} SAVEPOINT type_lookups", self.restore_script))?;
        let result = client.prepare(query_text).map(drop);
        if result.is_err() && client.batch_execute("ROLLBACK TO type_lookups").is_err() {
            return result;
        }
        for message in client.simple_query(NEW_STATEMENTS_QUERY)? {
            let SimpleQueryMessage::Row(row) = message else { continue };
            let (Some(name), Some(statement)) = (row.get(0), row.get(1)) else { continue };
            client.batch_execute(&format!("DEALLOCATE {name}"))?;
            let prefix = format!("PREPARE {name} AS ");
            if !self.restore_script.contains(&prefix) {
                self.restore_script += &format!("{prefix}{statement};");
            }
        }
        result?;
        self.resolved_queries.insert(query_text.into());
        Ok(())
    }
}
