//! Opens a connection to the first of a URL's servers that has a suitable role.

use super::address::{Address, Timeouts};
use super::driver::{DatabaseError, Driver, RoleEvidence};
use super::driver_thread::DriverThread;
use crate::config::connection::{DatabaseTarget, Endpoint, ServerRole, ServerTarget};
use crate::hydrate::sql::mysql::MysqlDriver;
use crate::hydrate::sql::postgres::PostgresDriver;
use crate::hydrate::sql::sqlite::SqliteDriver;

const REPLICA_MESSAGE: &str = "it is a replica, so a verification read can be stale: set `database.url` to the primary \
    and `database.replica` to this server, or set `database.primary = true` if it has no replication lag";

/// The role that a server must have. It is checked on every connection, because a failover can change it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RequiredRole {
    Primary,
    Any,
}

pub struct OpenedDriver {
    pub driver: Box<dyn Driver>,
    /// `None` if the role was not read.
    pub role: Option<RoleEvidence>,
}

pub fn open_driver(address: &Address, required_role: RequiredRole) -> Result<OpenedDriver, DatabaseError> {
    let timeouts = address.timeouts;
    match &address.target {
        DatabaseTarget::Mysql(server) => select_server(server, timeouts, required_role, MysqlDriver::connect),
        DatabaseTarget::Postgres(server) => select_server(server, timeouts, required_role, PostgresDriver::connect),
        DatabaseTarget::Sqlite(path) => {
            Ok(OpenedDriver { driver: Box::new(SqliteDriver::connect(path, timeouts)?), role: None })
        }
    }
}

fn select_server<D: Driver + 'static>(
    server: &ServerTarget,
    timeouts: Timeouts,
    required_role: RequiredRole,
    connect: fn(&ServerTarget, &Endpoint, Timeouts) -> Result<D, DatabaseError>,
) -> Result<OpenedDriver, DatabaseError> {
    let preferred_role = match required_role {
        RequiredRole::Primary => Some(ServerRole::Primary),
        RequiredRole::Any => server.preferred_role,
    };
    let connect_endpoint = |endpoint: &Endpoint| {
        let (server, endpoint) = (server.clone(), endpoint.clone());
        let mut driver = DriverThread::connect(timeouts, move || connect(&server, &endpoint, timeouts))?;
        let role = preferred_role.map(|_| driver.detect_role()).transpose()?;
        Ok(OpenedDriver { driver: Box::new(driver), role })
    };
    let mut fallback = None;
    let mut errors = Vec::new();
    for endpoint in &server.endpoints {
        match connect_endpoint(endpoint) {
            Ok(opened) => {
                let is_replica = opened.role == Some(RoleEvidence::Replica);
                if is_replica == (preferred_role == Some(ServerRole::Replica)) {
                    tracing::info!(%endpoint, "connected to the database");
                    return Ok(opened);
                }
                fallback.get_or_insert(opened);
            }
            Err(DatabaseError::Interrupted) => return Err(DatabaseError::Interrupted),
            Err(error) => errors.push(error),
        }
    }
    match (fallback, errors.into_iter().max_by_key(|error| matches!(error, DatabaseError::Transient(_)))) {
        (Some(opened), _) if required_role == RequiredRole::Any => Ok(opened),
        // A server that is down may be the primary.
        (_, Some(error)) => Err(error),
        // During a failover, every server of a list is a replica.
        _ if server.endpoints.len() > 1 => Err(DatabaseError::Transient(REPLICA_MESSAGE.into())),
        _ => Err(DatabaseError::Permanent(REPLICA_MESSAGE.into())),
    }
}
