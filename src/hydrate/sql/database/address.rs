//! A database and its timeouts.

use std::fmt;
use std::time::Duration;

use anyhow::Result;

use crate::common::error::usage_error;
use crate::config::Job;
use crate::config::connection::DatabaseTarget;
use crate::config::sql::SqlDialect;

/// Lets the server report a query timeout before the client stops waiting.
const REPLY_TIMEOUT_MARGIN: Duration = Duration::from_secs(2);
const MAX_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SCAN_TIMEOUT_FACTOR: u32 = 20;

/// The timeouts that follow from `database.timeout`.
#[derive(Debug, Clone, Copy)]
pub struct Timeouts {
    pub query: Duration,
}

impl Timeouts {
    /// How long the server may stay silent.
    pub fn get_reply_timeout(self) -> Duration {
        self.query + REPLY_TIMEOUT_MARGIN
    }

    pub fn get_connect_timeout(self) -> Duration {
        self.get_reply_timeout().min(MAX_CONNECT_TIMEOUT)
    }

    /// Shorter than the query timeout, so that a lock wait is reported as one, and retried.
    pub fn get_lock_timeout(self) -> Duration {
        self.query / 2
    }

    /// The limit for a whole scan, which may continue while rows arrive.
    pub fn get_scan_timeout(self) -> Duration {
        self.query.saturating_mul(SCAN_TIMEOUT_FACTOR)
    }
}

#[derive(Clone)]
pub struct Address {
    pub target: DatabaseTarget,
    pub timeouts: Timeouts,
}

/// The servers of a job's `[database]`.
pub struct Endpoints {
    pub primary: Address,
    pub replica: Option<Address>,
}

impl Address {
    pub fn resolve_endpoints(job: &Job) -> Result<Endpoints> {
        let Some(config) = &job.database else {
            return Err(usage_error!("{}: this command requires a [database] with a `url`", job.path.display()));
        };
        let urls = config.resolve_urls(&job.directory)?;
        let build_address = |target| Address { target, timeouts: Timeouts { query: config.timeout } };
        Ok(Endpoints { primary: build_address(urls.primary), replica: urls.replica.map(build_address) })
    }

    pub fn get_dialect(&self) -> SqlDialect {
        match self.target {
            DatabaseTarget::Mysql(_) => SqlDialect::Mysql,
            DatabaseTarget::Postgres(_) => SqlDialect::Postgres,
            DatabaseTarget::Sqlite(_) => SqlDialect::Sqlite,
        }
    }
}

/// Omits the user, the password and the parameters.
impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.target {
            DatabaseTarget::Sqlite(path) => write!(formatter, "the database at {}", path.display()),
            DatabaseTarget::Mysql(server) | DatabaseTarget::Postgres(server) => {
                let endpoints: Vec<_> = server.endpoints.iter().map(ToString::to_string).collect();
                let database_name = server.database_name.as_deref().unwrap_or_default();
                write!(formatter, "the database at {}/{database_name}", endpoints.join(","))
            }
        }
    }
}
