//! A client that routes each command to the master of its key, and retries after transient errors.

mod error;
mod exchange;
mod node_profile;
mod sharding;
mod topology;

use std::time::Duration;

use anyhow::{Context, Result};
use redis::{Cmd, FromRedisValue, Value};

use super::Server;
use super::pipeline::Pipeline;
use crate::common::retry::RetryPolicy;
pub(super) use error::is_wrong_type_error;
use error::{ClientError, is_command_unavailable};
use exchange::Exchange;
pub use node_profile::ServerFeatures;
use topology::Topology;

pub struct Client {
    pub server: Server,
    topology: Topology,
    /// `None` until the endpoint has been probed for shards.
    has_single_process: Option<bool>,
    has_rejected_features: bool,
    /// Writes that precede the commands of a later pipeline, and whose replies are not needed.
    pub(super) queued_writes: Pipeline,
}

impl Client {
    /// Returns a client that connects on first use.
    pub fn new(server: Server) -> Client {
        Client {
            server,
            topology: Topology::default(),
            has_single_process: None,
            has_rejected_features: false,
            queued_writes: Pipeline::default(),
        }
    }

    /// Retries until the server accepts a connection, for up to its `retry_timeout`.
    pub fn connect(server: &Server) -> Result<Client> {
        let mut client = Client::new(server.clone());
        client.refresh_topology()?;
        Ok(client)
    }

    fn refresh_topology(&mut self) -> Result<()> {
        self.run_operation(|_, _| Ok(()))
    }

    /// Runs `operation` on a current topology, and after a transient error runs it again on new connections.
    fn run_operation<T>(
        &mut self,
        mut operation: impl FnMut(&Server, &mut Topology) -> Result<T, ClientError>,
    ) -> Result<T> {
        let Client { server, topology, .. } = self;
        let result = RetryPolicy::new(server.retry_timeout).run_with_retry("Redis request", || {
            let result = topology.refresh_if_stale(server).and_then(|()| operation(server, topology));
            result.map_err(|error| {
                // The connections may have unread replies.
                topology.close_connections();
                if let ClientError::Transient(_) = error {
                    topology.start_new_epoch();
                }
                error.attach_kind()
            })
        });
        result.with_context(|| server.to_string())
    }

    /// A number that increases whenever a connection fails or the master changes.
    pub(super) fn get_connection_epoch(&self) -> u64 {
        self.topology.get_connection_epoch()
    }

    pub fn get_round_trip_time(&self) -> Duration {
        self.topology.get_max_round_trip_time()
    }

    /// Returns a pipeline that starts with the queued writes.
    pub(super) fn take_queued_writes(&mut self) -> Pipeline {
        let mut pipeline = std::mem::take(&mut self.queued_writes);
        pipeline.ignored_reply_count = pipeline.get_commands().len();
        pipeline
    }

    pub fn is_cluster(&self) -> bool {
        self.topology.is_cluster()
    }

    /// Returns the index of the master of `key`.
    pub fn get_node_index(&self, key: &[u8]) -> usize {
        self.topology.get_node_index(key)
    }

    pub fn get_node_address(&self, node_index: usize) -> &str {
        self.topology.get_node_address(node_index)
    }

    /// Returns the node indexes of the current masters. A cluster's slot map is read again.
    pub fn discover_masters(&mut self) -> Result<Vec<usize>> {
        if self.is_cluster() {
            self.topology.mark_stale();
        }
        self.refresh_topology()?;
        Ok(self.topology.get_master_indexes())
    }

    /// Runs a command that has no key on one node. Returns `None` if the command is denied or disabled there.
    pub fn query_node<T: FromRedisValue>(&mut self, node_index: usize, command: &Cmd) -> Result<Option<T>> {
        self.run_operation(|server, topology| {
            let node_index = topology.replace_failed_master(node_index);
            let connection = topology.get_connection(server, node_index)?;
            if connection.accepts_only_keyed_commands {
                return Ok(None);
            }
            match connection.query(command) {
                Err(error) if is_command_unavailable(&error) => Ok(None),
                reply => Ok(Some(reply?)),
            }
        })
    }

    /// Runs `command_name key …` and converts the reply.
    pub fn query_key<T: FromRedisValue>(
        &mut self,
        command_name: &str,
        key: &str,
        add_arguments: impl FnOnce(&mut Cmd) -> &mut Cmd,
    ) -> Result<T> {
        let mut pipeline = Pipeline::default();
        pipeline.add_command(command_name, key.as_bytes(), add_arguments);
        let reply = self.execute_pipeline(&pipeline)?.remove(0);
        let result = reply.extract_error().and_then(|reply| Ok(T::from_redis_value(reply)?));
        result.with_context(|| format!("{}: {command_name} {key}", self.server))
    }

    /// Returns every command's reply, in order. The only errors among the replies are OOM and WRONGTYPE.
    ///
    /// A command whose reply was lost is sent again, so each must be idempotent.
    pub fn execute_pipeline(&mut self, pipeline: &Pipeline) -> Result<Vec<Value>> {
        let mut replies = vec![None; pipeline.get_commands().len()];
        if !replies.is_empty() {
            self.run_operation(|server, topology| {
                Exchange::new(server, topology, pipeline, &mut replies).send_and_receive()
            })?;
        }
        Ok(replies.into_iter().skip(pipeline.ignored_reply_count).flatten().collect())
    }
}
