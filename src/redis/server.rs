//! The address and connection settings of a Redis server, Sentinel group or cluster.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use redis::RedisResult;

use super::connection::{Connection, Connector};
use crate::common::error::usage_error;
use crate::config::connection::{Endpoint, RedisTarget};
use crate::config::{self, Job};

/// Short, so that an unreachable sentinel leaves time to query the next.
const MAX_SENTINEL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Server {
    connector: Connector,
    sentinels: Vec<Connector>,
    reply_timeout: Duration,
    pub retry_timeout: Duration,
}

pub(super) fn get_redis_config(job: &Job) -> Result<&config::RedisConfig> {
    let build_error = || usage_error!("{}: this command requires a [redis] with a `url`", job.path.display());
    job.redis.as_ref().ok_or_else(build_error)
}

/// Returns an empty string for a Unix socket.
fn get_target_host(target: &RedisTarget) -> &str {
    match &target.endpoint {
        Endpoint::Tcp { host, .. } => host,
        Endpoint::Socket(_) => "",
    }
}

/// Nodes announce IP addresses, so their certificates may instead name the host of one of `configured_targets`.
fn build_connector(target: &RedisTarget, configured_targets: &[RedisTarget]) -> Result<Connector> {
    let hosts: Vec<_> = configured_targets.iter().map(|target| get_target_host(target).to_owned()).collect();
    let tls_config = target.tls.as_ref().map(|settings| settings.build_client_config(&hosts)).transpose()?;
    Ok(Connector { target: target.clone(), tls_config: tls_config.map(Arc::new) })
}

impl Server {
    pub fn from_config(job: &Job) -> Result<Server> {
        let config = get_redis_config(job)?;
        let target = config.resolve_url(&job.directory)?;
        let sentinels = config.resolve_sentinel_urls(&job.directory)?;
        let configured_targets = if sentinels.is_empty() { std::slice::from_ref(&target) } else { &sentinels };
        Ok(Server {
            connector: build_connector(&target, configured_targets)?,
            sentinels: sentinels.iter().map(|sentinel| build_connector(sentinel, &[])).collect::<Result<_>>()?,
            reply_timeout: config.timeout,
            retry_timeout: job.load.retry_timeout,
        })
    }

    /// Returns the masters that hold the lock: those of `redis.redlock`, or else the job's server.
    pub(super) fn list_lock_masters(job: &Job) -> Result<Vec<Server>> {
        let cache_server = Server::from_config(job)?;
        let redlock_urls = get_redis_config(job)?.resolve_redlock_urls(&job.directory)?;
        if redlock_urls.is_empty() {
            return Ok(vec![cache_server]);
        }
        let build_master = |target| {
            let connector = build_connector(target, std::slice::from_ref(target))?;
            Ok(Server { connector, sentinels: Vec::new(), ..cache_server.clone() })
        };
        redlock_urls.iter().map(build_master).collect()
    }

    pub fn without_retries(&self) -> Server {
        Server { retry_timeout: Duration::ZERO, ..self.clone() }
    }

    pub(super) fn with_max_timeout(self, max_timeout: Duration) -> Server {
        Server { reply_timeout: self.reply_timeout.min(max_timeout), ..self }
    }

    pub fn get_database_number(&self) -> i64 {
        self.connector.target.database_number
    }

    pub fn with_database(&self, database_number: i64) -> Server {
        let mut server = self.clone();
        server.connector.target.database_number = database_number;
        server
    }

    pub(super) fn has_sentinels(&self) -> bool {
        !self.sentinels.is_empty()
    }

    /// Returns the host in `redis.url`, which is empty for a Unix socket.
    pub(super) fn get_host(&self) -> &str {
        get_target_host(&self.connector.target)
    }

    /// Returns the master's address from the first sentinel that knows it or, without sentinels, that of `redis.url`.
    pub(super) fn resolve_master_address(&self) -> RedisResult<String> {
        let mut result = Ok(self.connector.target.endpoint.to_string());
        for sentinel in &self.sentinels {
            result = self.query_sentinel(sentinel);
            match &result {
                Ok(_) => break,
                Err(error) => {
                    tracing::debug!(sentinel = %sentinel.target.endpoint, %error, "the sentinel named no master")
                }
            }
        }
        result
    }

    fn query_sentinel(&self, sentinel: &Connector) -> RedisResult<String> {
        let mut connection =
            sentinel.open_connection(&sentinel.target.endpoint, self.reply_timeout.min(MAX_SENTINEL_TIMEOUT))?;
        let reply: Option<(String, u16)> =
            connection.query(redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(self.get_host()))?;
        let Some((host, port)) = reply else {
            let message = "the sentinels monitor no master whose name is the host in `redis.url`";
            return Err((redis::ErrorKind::Client, message).into());
        };
        Ok(format!("{host}:{port}"))
    }

    /// Connects to the node at `host:port`, with the credentials and TLS settings of `redis.url`.
    pub(super) fn connect_node(&self, address: &str) -> RedisResult<Connection> {
        let mut endpoint = self.connector.target.endpoint.clone();
        if let Endpoint::Tcp { host, port } = &mut endpoint
            && let Some((node_host, node_port)) = address.rsplit_once(':')
        {
            *host = node_host.trim_matches(['[', ']']).into();
            *port = node_port.parse().unwrap_or(*port);
        }
        let connection = self.connector.open_named_connection(&endpoint, self.reply_timeout)?;
        tracing::debug!(address, "connected to Redis");
        Ok(connection)
    }
}

/// Omits the user and the password.
impl fmt::Display for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.sentinels.first() {
            Some(sentinel) => {
                write!(formatter, "Redis `{}` behind the sentinel at {}", self.get_host(), sentinel.target.endpoint)
            }
            None => write!(formatter, "Redis at {}", self.connector.target.endpoint),
        }
    }
}
