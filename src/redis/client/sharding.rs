//! Detects several servers behind one endpoint, as with Redis Enterprise, Envoy and Twemproxy.
//!
//! Such an endpoint rejects a script whose keys are on several shards, or runs it on the shard of its first key.

use anyhow::Result;

use super::Client;
use crate::common::error::ErrorKind;
use crate::redis::{Pipeline, Reply, Script};

/// Returns the address of a Lua table, which differs between server processes. It needs no permission.
static IDENTIFY_PROCESS: Script = Script::new("return tostring(redis)");

const PROBE_COUNT: usize = 16;

impl Client {
    /// Whether one script may access any set of keys. Otherwise they must be in one cluster slot.
    pub fn supports_multi_key_scripts(&mut self) -> Result<bool> {
        self.refresh_topology()?;
        if self.is_cluster() || self.topology.is_proxy() {
            return Ok(false);
        }
        if self.has_single_process.is_none() {
            self.has_single_process = Some(self.probe_single_process()?);
        }
        Ok(self.has_single_process == Some(true))
    }

    fn probe_single_process(&mut self) -> Result<bool> {
        let keys: Vec<_> = (0..=PROBE_COUNT).map(|index| format!("preheat:probe:{index}:{}", index * 7919)).collect();
        let mut pipeline = Pipeline::default();
        for pair in keys.windows(2) {
            pipeline.add_script_call(&IDENTIFY_PROCESS, &[pair[0].as_bytes(), pair[1].as_bytes()], |command| command);
        }
        match self.execute_pipeline(&pipeline) {
            Ok(replies) => {
                Ok(replies.iter().all(|reply| matches!(reply, Reply::BulkString(_)) && *reply == replies[0]))
            }
            Err(error) if ErrorKind::from_error(&error) == ErrorKind::Permanent => Ok(false),
            Err(error) => Err(error),
        }
    }
}
