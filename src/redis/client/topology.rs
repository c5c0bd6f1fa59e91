//! The known nodes, their connections, and the master of each cluster slot.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use redis::cluster_routing::Slot;
use redis::{FromRedisValue, RedisResult, Value};

use super::error::{ClientError, is_command_unavailable};
use super::node_profile::NodeProfile;
use crate::redis::Server;
use crate::redis::connection::Connection;

/// After a failover the old master accepts writes for a while, and only the sentinels know of the new one.
const SENTINEL_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The node at the job's URL, or the master that the sentinels name.
const SEED_NODE_INDEX: usize = 0;

struct Node {
    address: String,
    connection: Option<Connection>,
    profile: Option<NodeProfile>,
    slot_count: usize,
}

impl Node {
    fn new(address: String) -> Node {
        Node { address, connection: None, profile: None, slot_count: 0 }
    }
}

#[derive(Default)]
pub struct Topology {
    nodes: Vec<Node>,
    /// The node index of each slot's master. Empty unless the server is a cluster.
    slot_masters: HashMap<Slot, usize>,
    /// `None` if the topology must be read before the next request.
    refresh_time: Option<Instant>,
    connection_epoch: u64,
    /// Whether the seed node answered `CLUSTER SLOTS` as no Redis server does.
    is_proxy: bool,
}

/// An element of the reply to `CLUSTER SLOTS`.
struct SlotRange {
    slots: RangeInclusive<i64>,
    master_address: String,
}

impl SlotRange {
    fn from_reply(fields: &[Value]) -> Option<SlotRange> {
        let [Value::Int(first), Value::Int(last), Value::Array(master), ..] = fields else { return None };
        let [host, Value::Int(port), ..] = &master[..] else { return None };
        let host = String::from_redis_value_ref(host).unwrap_or_default();
        Some(SlotRange { slots: *first..=*last, master_address: format!("{host}:{port}") })
    }
}

impl Topology {
    pub fn is_cluster(&self) -> bool {
        !self.slot_masters.is_empty()
    }

    pub fn is_proxy(&self) -> bool {
        self.is_proxy
    }

    pub fn get_connection_epoch(&self) -> u64 {
        self.connection_epoch
    }

    pub fn get_node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn get_node_index(&self, key: &[u8]) -> usize {
        if !self.is_cluster() {
            return SEED_NODE_INDEX;
        }
        self.slot_masters.get(&Slot::for_key(key)).copied().unwrap_or(SEED_NODE_INDEX)
    }

    pub fn get_node_address(&self, node_index: usize) -> &str {
        self.nodes.get(node_index).map_or("", |node| &node.address)
    }

    pub(super) fn get_node_profile(&self, node_index: usize) -> Option<NodeProfile> {
        self.nodes[node_index].profile
    }

    pub(super) fn set_node_profile(&mut self, node_index: usize, profile: NodeProfile) {
        self.nodes[node_index].profile = Some(profile);
    }

    pub fn get_max_round_trip_time(&self) -> Duration {
        let connections = self.nodes.iter().filter_map(|node| node.connection.as_ref());
        connections.map(Connection::get_round_trip_time).max().unwrap_or_default()
    }

    pub fn get_master_indexes(&self) -> Vec<usize> {
        if !self.is_cluster() {
            return vec![SEED_NODE_INDEX];
        }
        (0..self.nodes.len()).filter(|&node_index| self.nodes[node_index].slot_count > 0).collect()
    }

    /// Returns `node_index`, or another master if that node is disconnected and lost its slots in a failover.
    pub fn replace_failed_master(&self, node_index: usize) -> usize {
        let is_usable =
            !self.is_cluster() || self.nodes[node_index].connection.is_some() || self.nodes[node_index].slot_count > 0;
        if is_usable { node_index } else { self.get_node_index(b"") }
    }

    /// Returns the index of the node at `address`, and adds the node if it is new.
    pub fn register_node(&mut self, server: &Server, address: &str) -> usize {
        // A node that does not know its own host announces only `:port`.
        let lacks_host = address.strip_prefix(':').is_some_and(|port| !port.contains(':'));
        let address = if lacks_host { format!("{}{address}", server.get_host()) } else { address.to_owned() };
        if let Some(node_index) = self.nodes.iter().position(|node| node.address == address) {
            return node_index;
        }
        self.nodes.push(Node::new(address));
        self.nodes.len() - 1
    }

    /// Returns the index of the slot's previous master.
    pub fn assign_slot(&mut self, slot: Slot, node_index: usize) -> Option<usize> {
        self.nodes[node_index].slot_count += 1;
        self.slot_masters.insert(slot, node_index).inspect(|&previous_index| self.nodes[previous_index].slot_count -= 1)
    }

    /// Opens the connection if there is none.
    pub fn get_connection(&mut self, server: &Server, node_index: usize) -> RedisResult<&mut Connection> {
        let Node { address, connection, .. } = &mut self.nodes[node_index];
        match connection {
            Some(connection) => Ok(connection),
            None => Ok(connection.insert(server.connect_node(address)?)),
        }
    }

    pub fn close_connections(&mut self) {
        for node in &mut self.nodes {
            node.connection = None;
            node.profile = None;
        }
    }

    pub fn mark_stale(&mut self) {
        self.refresh_time = None;
    }

    /// Records a transient error or a failover, after which a master may have lost its keys.
    pub fn start_new_epoch(&mut self) {
        self.mark_stale();
        self.connection_epoch += 1;
    }

    pub fn refresh_if_stale(&mut self, server: &Server) -> Result<(), ClientError> {
        let is_fresh = |time: Instant| !server.has_sentinels() || time.elapsed() < SENTINEL_CHECK_INTERVAL;
        if self.refresh_time.is_some_and(is_fresh) {
            return Ok(());
        }
        if !self.is_cluster() {
            self.refresh_seed_node(server)?;
        }
        if self.is_cluster() || self.refresh_time.is_none() {
            self.refresh_slots(server)?;
        }
        self.refresh_time = Some(Instant::now());
        Ok(())
    }

    /// Replaces the seed node if it is stale, or if the sentinels name another master.
    fn refresh_seed_node(&mut self, server: &Server) -> Result<(), ClientError> {
        let is_healthy = self.refresh_time.is_some();
        let address = match server.resolve_master_address() {
            Ok(address) => address,
            // The master can be available while its sentinels are not.
            Err(_) if is_healthy => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        match self.nodes.first() {
            Some(seed) if seed.address != address => {
                tracing::info!(old_master = seed.address, new_master = address, "following a Sentinel failover");
                self.start_new_epoch();
            }
            Some(_) if is_healthy => return Ok(()),
            _ => {}
        }
        self.nodes = vec![Node::new(address)];
        Ok(())
    }

    fn refresh_slots(&mut self, server: &Server) -> Result<(), ClientError> {
        let reply = self.query_cluster_slots(server)?;
        for range in reply.iter().filter_map(|fields| SlotRange::from_reply(fields)) {
            let node_index = self.register_node(server, &range.master_address);
            let mut moved_slot_count = 0;
            for slot in range.slots.filter_map(|number| Slot::new(number as u16)) {
                let previous_index = self.assign_slot(slot, node_index);
                moved_slot_count += usize::from(previous_index.is_some_and(|index| index != node_index));
            }
            if moved_slot_count > 0 {
                let new_master = self.get_node_address(node_index);
                tracing::info!(new_master, moved_slot_count, "following a cluster failover or resharding");
            }
        }
        Ok(())
    }

    /// Returns the first reply that any known node gives to `CLUSTER SLOTS`.
    fn query_cluster_slots(&mut self, server: &Server) -> RedisResult<Vec<Vec<Value>>> {
        let mut result = Ok(Vec::new());
        for node_index in 0..self.nodes.len() {
            let connection = self.get_connection(server, node_index);
            if connection.as_ref().is_ok_and(|connection| connection.accepts_only_keyed_commands) {
                self.is_proxy = true;
                return Ok(Vec::new());
            }
            result = connection.and_then(|connection| connection.query(redis::cmd("CLUSTER").arg("SLOTS")));
            if result.is_ok() {
                break;
            }
        }
        match result {
            // A standalone server rejects the command. The slots of a cluster that denies it come from MOVED replies.
            Err(error) if is_command_unavailable(&error) && self.nodes[SEED_NODE_INDEX].connection.is_some() => {
                self.is_proxy = error.code() != Some("NOPERM") && !error.to_string().contains("disabled");
                Ok(Vec::new())
            }
            result => result,
        }
    }
}
