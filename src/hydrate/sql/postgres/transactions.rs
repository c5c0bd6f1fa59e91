//! Lists PostgreSQL's write transactions from `pg_locks`, which needs no privilege.

use crate::hydrate::sql::database::driver::{DatabaseError, Driver, Query, get_column_text};
use crate::hydrate::sql::database::{TransactionSnapshot, WriteTransaction};

/// A writer holds a lock on its transaction id until its commit is visible. Its oldest id is the top-level one.
///
/// Every transaction holds a lock on its virtual id from `BEGIN`, before its first write. Autovacuum has no user.
///
/// The row without an id is this query's own lock. It is missing on a standby, and on a server that only emulates
/// `pg_locks`, where an empty list proves nothing.
const TRANSACTION_QUERY: &str = "
    WITH locks AS (SELECT * FROM pg_catalog.pg_locks)
    (SELECT DISTINCT ON (l.virtualtransaction) l.transactionid::text AS id, l.pid, a.usename::text AS user_name,
       'xid' AS id_type
     FROM locks l LEFT JOIN pg_catalog.pg_stat_activity a ON a.pid = l.pid
     WHERE l.locktype = 'transactionid' AND l.mode = 'ExclusiveLock' AND l.granted
       AND l.virtualtransaction IN (
         SELECT r.virtualtransaction FROM locks r JOIN pg_catalog.pg_database d ON d.oid = r.database
         WHERE d.datname = current_database() AND r.locktype = 'relation'
           AND r.mode NOT IN ('AccessShareLock', 'SIReadLock'))
     ORDER BY l.virtualtransaction, age(l.transactionid) DESC)
    UNION ALL
    (SELECT l.virtualxid, l.pid, a.usename::text, 'virtualxid'
     FROM locks l JOIN pg_catalog.pg_stat_activity a ON a.pid = l.pid
     WHERE l.locktype = 'virtualxid' AND l.mode = 'ExclusiveLock' AND l.granted AND l.pid <> pg_backend_pid()
       AND a.datname = current_database() AND a.usename IS NOT NULL AND a.application_name <> 'preheat')
    UNION ALL
    (SELECT NULL, NULL, NULL, NULL FROM locks WHERE pid = pg_backend_pid() AND NOT pg_is_in_recovery() LIMIT 1)";

pub fn list_write_transactions(driver: &mut dyn Driver) -> Result<TransactionSnapshot, DatabaseError> {
    let mut transactions = Vec::new();
    let mut has_own_lock = false;
    for row in driver.collect_rows(&Query::from_text(TRANSACTION_QUERY))? {
        let id = get_column_text(&row, "id");
        if id.is_empty() {
            has_own_lock = true;
            continue;
        }
        let name = match get_column_text(&row, "pid") {
            pid if pid.is_empty() => format!("prepared transaction {id}"),
            pid => format!("transaction {id} (pid {pid}, user {})", get_column_text(&row, "user_name")),
        };
        let has_written = get_column_text(&row, "id_type") == "xid";
        transactions.push(WriteTransaction { id, name, has_written });
    }
    Ok(if has_own_lock { TransactionSnapshot::Visible(transactions) } else { TransactionSnapshot::Hidden })
}
