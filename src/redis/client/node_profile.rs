//! What a client knows about the masters' versions and memory, from their replies to `INFO`.

use anyhow::Result;

use super::Client;
use crate::redis::Info;

/// Commands that newer servers have. The default is none.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct ServerFeatures {
    /// `DIGEST`, since Redis 8.4.
    pub has_digest: bool,
    /// `SET … IFEQ`, since Redis 8.4 and Valkey 8.1.
    pub has_conditional_set: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct NodeProfile {
    features: ServerFeatures,
    /// The distance to `maxmemory`. Zero if it is unknown.
    pub free_bytes: usize,
}

impl NodeProfile {
    fn from_info(info: &Info) -> NodeProfile {
        let has_digest = info.is_version_at_least("redis_version", [8, 4]);
        let has_conditional_set = has_digest || info.is_version_at_least("valkey_version", [8, 1]);
        let free_bytes = match info.get_integer("maxmemory") {
            0 => usize::MAX,
            max_bytes => (max_bytes - info.get_integer("used_memory")).max(0) as usize,
        };
        NodeProfile { features: ServerFeatures { has_digest, has_conditional_set }, free_bytes }
    }
}

impl Client {
    /// Queries a node's `INFO`, and updates its profile. Returns `None` if the node denies the command.
    pub fn refresh_node_profile(&mut self, node_index: usize) -> Result<Option<Info>> {
        let info = Info::query_node(self, node_index)?;
        self.topology.set_node_profile(node_index, info.as_ref().map(NodeProfile::from_info).unwrap_or_default());
        Ok(info)
    }

    /// Queries the masters that have no profile yet.
    pub(in crate::redis) fn load_node_profiles(&mut self) -> Result<()> {
        self.refresh_topology()?;
        for node_index in self.topology.get_master_indexes() {
            if self.topology.get_node_profile(node_index).is_none() {
                self.refresh_node_profile(node_index)?;
            }
        }
        Ok(())
    }

    /// Returns the features that all masters have.
    pub(in crate::redis) fn detect_features(&mut self) -> Result<ServerFeatures> {
        self.load_node_profiles()?;
        if self.has_rejected_features || self.topology.is_proxy() {
            return Ok(ServerFeatures::default());
        }
        let get_features = |node_index| self.topology.get_node_profile(node_index).unwrap_or_default().features;
        let features: Vec<_> = self.topology.get_master_indexes().into_iter().map(get_features).collect();
        Ok(ServerFeatures {
            has_digest: features.iter().all(|features| features.has_digest),
            has_conditional_set: features.iter().all(|features| features.has_conditional_set),
        })
    }

    /// For a server that rejects a command of its own version, as when an ACL denies it.
    pub(in crate::redis) fn disable_features(&mut self) {
        self.has_rejected_features = true;
    }
}
