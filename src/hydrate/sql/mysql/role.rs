//! Detects a MySQL or MariaDB replica, also for a user who has only the SELECT privilege.

use foldhash::HashMap;
use mysql::prelude::Queryable;
use mysql::{Conn, Error, Row};

use crate::hydrate::sql::database::driver::{DatabaseError, RoleEvidence};

/// Neither needs a privilege, and each omits the names that a server does not have.
const VARIABLE_QUERIES: [&str; 2] = [
    "SHOW GLOBAL VARIABLES WHERE variable_name IN ('read_only', 'innodb_read_only', 'gtid_slave_pos', 'wsrep_on',
       'group_replication_single_primary_mode')",
    "SHOW GLOBAL STATUS WHERE variable_name IN ('Slave_running', 'Slaves_running', 'Slave_heartbeat_period')",
];
/// Each returns a row for each replication source. They differ in the servers and privileges that allow them.
const SOURCE_QUERIES: [&str; 4] = [
    "SHOW ALL SLAVES STATUS",
    "SHOW REPLICA STATUS",
    "SHOW SLAVE STATUS",
    "SELECT 1 FROM performance_schema.replication_connection_configuration WHERE channel_name NOT LIKE 'group%'",
];

const STOPPED_REPLICATION_REASON: &str = "it has been a replica, and its replication is not running. Grant the user \
    `REPLICA MONITOR`, or set `database.primary = true`";
const MISSING_PRIVILEGE_REASON: &str = "it is writable, but so is a replica by default. Grant the user \
    `REPLICATION CLIENT`, or set `database.primary = true`";

/// Returns `None` if the server rejects `query`.
fn query_if_allowed<T: mysql::prelude::FromRow>(
    connection: &mut Conn,
    query: &str,
) -> Result<Option<Vec<T>>, DatabaseError> {
    match connection.query(query) {
        Err(Error::MySqlError(_)) => Ok(None),
        result => Ok(Some(result?)),
    }
}

pub struct ServerVariables(HashMap<String, String>);

impl ServerVariables {
    pub fn query_server(connection: &mut Conn) -> Result<ServerVariables, DatabaseError> {
        let mut variables = HashMap::default();
        for query in VARIABLE_QUERIES {
            variables.extend(query_if_allowed::<(String, String)>(connection, query)?.unwrap_or_default());
        }
        Ok(ServerVariables(variables))
    }

    /// MariaDB 12's `read_only` has other values than `ON`.
    fn is_set(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| !matches!(value.as_str(), "" | "OFF" | "0" | "0.000"))
    }

    /// Aurora's readers set only `innodb_read_only`.
    fn shows_replica(&self) -> bool {
        ["read_only", "innodb_read_only", "Slave_running", "Slaves_running"].iter().any(|name| self.is_set(name))
    }

    /// Whether writes can commit on another server, as with Galera and multi-primary group replication.
    pub fn has_other_writers(&self) -> bool {
        let is_multi_primary = self.0.get("group_replication_single_primary_mode").is_some_and(|mode| mode == "OFF");
        self.shows_replica() || self.is_set("wsrep_on") || is_multi_primary
    }
}

pub fn detect_role(connection: &mut Conn, variables: &ServerVariables) -> Result<RoleEvidence, DatabaseError> {
    if variables.shows_replica() {
        return Ok(RoleEvidence::Replica);
    }
    for query in SOURCE_QUERIES {
        if let Some(sources) = query_if_allowed::<Row>(connection, query)? {
            return Ok(if sources.is_empty() { RoleEvidence::Primary } else { RoleEvidence::Replica });
        }
    }
    // A promoted replica keeps these two values.
    Ok(if variables.is_set("Slave_heartbeat_period") || variables.is_set("gtid_slave_pos") {
        RoleEvidence::Unknown(STOPPED_REPLICATION_REASON)
    } else if variables.0.contains_key("Slave_running") {
        RoleEvidence::Primary
    } else {
        RoleEvidence::Unknown(MISSING_PRIVILEGE_REASON)
    })
}
