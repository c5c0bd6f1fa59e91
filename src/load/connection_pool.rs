//! Keeps the workers' connections open from one load to the next.

use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;

use super::environment::{Clock, Connector};
use super::fetcher::EntryFetcher;
use crate::config::Job;
use crate::redis::backend::CacheBackend;

/// A new connection resolves its host name again. A firewall may also have dropped an older one without a reset.
const MAX_CONNECTION_AGE: Duration = Duration::from_secs(300);

/// The connections of one worker.
pub struct Connections<'a> {
    pub fetcher: EntryFetcher<'a>,
    pub backend: Box<dyn CacheBackend + Send + 'a>,
    open_time: Instant,
}

pub struct ConnectionPool<'a> {
    job: &'a Job,
    connector: Box<dyn Connector<'a> + 'a>,
    clock: &'a dyn Clock,
    idle: Mutex<Vec<Connections<'a>>>,
}

impl<'a> ConnectionPool<'a> {
    pub fn new(job: &'a Job, connector: Box<dyn Connector<'a> + 'a>, clock: &'a dyn Clock) -> ConnectionPool<'a> {
        ConnectionPool { job, connector, clock, idle: Mutex::default() }
    }

    pub fn acquire_connections(&self) -> Result<Connections<'a>> {
        let now = self.clock.get_monotonic_time();
        let is_recent = |connections: &Connections| now - connections.open_time < MAX_CONNECTION_AGE;
        self.idle.lock().retain(is_recent);
        let idle_connections = self.idle.lock().pop();
        if let Some(mut connections) = idle_connections {
            connections.fetcher.revalidate_connections();
            return Ok(connections);
        }
        let backend = self.connector.connect_backend()?;
        let fetcher = EntryFetcher::new(self.job, self.connector.connect_source()?, self.clock);
        Ok(Connections { fetcher, backend, open_time: now })
    }

    pub fn release_connections(&self, connections: Connections<'a>) {
        self.idle.lock().push(connections);
    }

    /// After a failure, connections have their retries disabled, and a command may reject all requests.
    pub fn close_connections(&self) {
        self.idle.lock().clear();
        self.connector.reset_shared_state();
    }
}
