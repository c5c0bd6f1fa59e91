//! Lists InnoDB's write transactions from `information_schema.innodb_trx`, which needs the PROCESS privilege.
//!
//! The server refreshes that table only after 100 ms without a reader. So this process spaces its reads and shares
//! their results, and each read proves that it is fresh by finding its own text in the table.

use std::time::{Duration, Instant};

use mysql::Conn;
use mysql::prelude::Queryable;
use parking_lot::Mutex;

use crate::hydrate::sql::database::driver::DatabaseError;
use crate::hydrate::sql::database::{TransactionSnapshot, WriteTransaction};

const MIN_READ_INTERVAL: Duration = Duration::from_millis(110);
/// Another client's reads can keep the table stale.
const MAX_ATTEMPT_COUNT: usize = 5;

struct Listing {
    server_name: String,
    start_time: Instant,
    end_time: Instant,
    snapshot: TransactionSnapshot,
}

static LAST_LISTING: Mutex<Option<Listing>> = Mutex::new(None);

/// Returns a snapshot that was taken after this call began.
pub fn list_write_transactions(connection: &mut Conn, server_name: &str) -> Result<TransactionSnapshot, DatabaseError> {
    let request_time = Instant::now();
    let mut last_listing = LAST_LISTING.lock();
    for _ in 0..MAX_ATTEMPT_COUNT {
        if let Some(listing) = last_listing.as_ref().filter(|listing| listing.server_name == server_name) {
            if listing.start_time > request_time && listing.snapshot != TransactionSnapshot::Hidden {
                return Ok(listing.snapshot.clone());
            }
            std::thread::sleep(MIN_READ_INTERVAL.saturating_sub(listing.end_time.elapsed()));
        }
        let start_time = Instant::now();
        // An open transaction gives this connection a row in the table.
        connection.query_drop("START TRANSACTION WITH CONSISTENT SNAPSHOT")?;
        let result = read_transaction_table(connection);
        connection.query_drop("ROLLBACK")?;
        let snapshot = result?;
        *last_listing =
            Some(Listing { server_name: server_name.into(), start_time, end_time: Instant::now(), snapshot });
    }
    Ok(last_listing.as_ref().map_or(TransactionSnapshot::Hidden, |listing| listing.snapshot.clone()))
}

/// Returns `Hidden` if the table is stale.
fn read_transaction_table(connection: &mut Conn) -> Result<TransactionSnapshot, DatabaseError> {
    let nonce = format!("{:016x}", rand::random::<u64>());
    let rows: Vec<(String, u64, String, bool, bool)> = connection.query(format!(
        "SELECT CONCAT(trx_id), trx_mysql_thread_id, CONCAT(trx_started),
           trx_rows_modified > 0 OR trx_lock_structs > 0, COALESCE(LOCATE('{nonce}', trx_query), 0) > 0
         FROM information_schema.innodb_trx"
    ))?;
    let mut transactions = Vec::new();
    let mut is_fresh = false;
    for (id, connection_id, start_time, has_written, is_own_transaction) in rows {
        if is_own_transaction {
            is_fresh = true;
            continue;
        }
        let name = format!("transaction {id} (connection {connection_id})");
        if has_written {
            transactions.push(WriteTransaction { id, name: name.clone(), has_written });
        }
        // `trx_id` changes at the first write, so each transaction is also listed under an id that does not.
        transactions.push(WriteTransaction { id: format!("{connection_id} {start_time}"), name, has_written: false });
    }
    Ok(if is_fresh { TransactionSnapshot::Visible(transactions) } else { TransactionSnapshot::Hidden })
}
