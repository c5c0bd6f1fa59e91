//! [`CacheBackend`] for Redis.

use std::time::Duration;

use anyhow::Result;

use super::{
    CacheBackend, ConditionalWrite, EntryRef, Finalization, HashField, HashPageVisitor, KeyExpiration, KeyTtl,
    NodeStatus, StagedValue, StoredValue, WriteResult, entries, finalization, staging,
};
use crate::redis::{Client, Pipeline, Reply, Script};

static APPEND_TO_LIST: Script = Script::new(
    "redis.call('RPUSH', KEYS[1], ARGV[1])
     if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[2]) then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end",
);
static REMOVE_LIST_PREFIX: Script = Script::new(
    "if redis.call('LINDEX', KEYS[1], ARGV[1] - 1) == ARGV[2] then redis.call('LTRIM', KEYS[1], ARGV[1], -1) end",
);
static SET_EXPIRING_FIELD: Script =
    Script::new("redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) redis.call('PEXPIRE', KEYS[1], ARGV[3])");
static EXPIRE_PERSISTENT_KEY: Script =
    Script::new("if redis.call('PTTL', KEYS[1]) == -1 then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end");

const FIELDS_PER_SCAN: usize = 500;
const FIELDS_PER_WRITE: usize = 100;

/// Executes unconditional writes, whose only error reply is OOM.
pub(super) fn execute_writes(client: &mut Client, pipeline: &Pipeline) -> Result<WriteResult> {
    let has_error = client.execute_pipeline(pipeline)?.iter().any(|reply| matches!(reply, Reply::ServerError(_)));
    Ok(if has_error { WriteResult::OutOfMemory } else { WriteResult::Written })
}

impl CacheBackend for Client {
    fn read_values(&mut self, entries: &[EntryRef]) -> Result<Vec<StoredValue>> {
        entries::read_values(self, entries)
    }

    fn compare_and_set(&mut self, writes: &[ConditionalWrite]) -> Result<Vec<WriteResult>> {
        entries::compare_and_set(self, writes)
    }

    fn finalize_entries(&mut self, finalizations: &[Finalization]) -> Result<Vec<bool>> {
        finalization::finalize_entries(self, finalizations)
    }

    fn get_ttls(&mut self, keys: &[&[u8]]) -> Result<Vec<KeyTtl>> {
        entries::get_ttls(self, keys)
    }

    fn expire_persistent_keys(&mut self, expirations: &[KeyExpiration]) -> Result<()> {
        let mut pipeline = Pipeline::default();
        for &KeyExpiration { key, ttl } in expirations {
            pipeline.add_script_call(&EXPIRE_PERSISTENT_KEY, &[key], |command| command.arg(ttl.as_millis() as u64));
        }
        self.execute_pipeline(&pipeline).map(drop)
    }

    fn unlink_key(&mut self, key: &str) -> Result<bool> {
        self.query_key("UNLINK", key, |command| command)
    }

    fn build_and_swap(&mut self, key: &str, value: StagedValue, ttl: Duration) -> Result<WriteResult> {
        staging::build_and_swap(self, key, value, ttl)
    }

    fn list_masters(&mut self) -> Result<Vec<usize>> {
        Client::discover_masters(self)
    }

    fn get_node_index(&self, key: &[u8]) -> usize {
        Client::get_node_index(self, key)
    }

    fn get_node_address(&self, node_index: usize) -> &str {
        Client::get_node_address(self, node_index)
    }

    fn get_node_status(&mut self, node_index: usize) -> Result<NodeStatus> {
        let Some(info) = self.refresh_node_profile(node_index)? else { return Ok(NodeStatus::default()) };
        Ok(NodeStatus {
            run_id: info.get_text("run_id").map(String::from),
            max_memory_bytes: info.get_integer("maxmemory"),
            system_memory_bytes: info.get_integer("total_system_memory"),
            used_memory_bytes: info.get_integer("used_memory") - info.get_integer("mem_not_counted_for_evict"),
            replica_lag_bytes: info.get_replica_lag_bytes(),
            has_eviction_policy: info.get_text("maxmemory_policy").is_some_and(|policy| policy != "noeviction"),
            evicted_key_count: info.get_integer("evicted_keys"),
        })
    }

    fn read_list(&mut self, key: &str, start_index: usize, count: usize) -> Result<Vec<Vec<u8>>> {
        self.query_key("LRANGE", key, |command| command.arg(start_index).arg(start_index + count - 1))
    }

    fn queue_list_append(&mut self, key: &str, element: &[u8], min_ttl: Duration) -> Result<()> {
        self.queued_writes.add_script_call(&APPEND_TO_LIST, &[key.as_bytes()], |command| {
            command.arg(element).arg(min_ttl.as_millis() as u64)
        });
        Ok(())
    }

    fn remove_list_prefix(&mut self, key: &str, count: usize, last_element: &[u8]) -> Result<()> {
        let mut pipeline = Pipeline::default();
        pipeline
            .add_script_call(&REMOVE_LIST_PREFIX, &[key.as_bytes()], |command| command.arg(count).arg(last_element));
        self.execute_pipeline(&pipeline).map(drop)
    }

    fn for_each_hash_page(&mut self, key: &str, visit_page: &mut HashPageVisitor) -> Result<()> {
        let mut cursor = 0u64;
        loop {
            let page: Vec<(Vec<u8>, Vec<u8>)>;
            (cursor, page) =
                self.query_key("HSCAN", key, |command| command.arg(cursor).arg("COUNT").arg(FIELDS_PER_SCAN))?;
            visit_page(self, page.into_iter().map(|(name, value)| HashField { name, value }).collect())?;
            if cursor == 0 {
                return Ok(());
            }
        }
    }

    fn queue_expiring_hash_field(&mut self, key: &str, field: &HashField, ttl: Duration) -> Result<()> {
        self.queued_writes.add_script_call(&SET_EXPIRING_FIELD, &[key.as_bytes()], |command| {
            command.arg(&field.name).arg(&field.value).arg(ttl.as_millis() as u64)
        });
        Ok(())
    }

    fn set_hash_fields(&mut self, key: &str, fields: &[HashField]) -> Result<WriteResult> {
        let mut pipeline = Pipeline::default();
        for chunk in fields.chunks(FIELDS_PER_WRITE) {
            pipeline.add_command("HSET", key.as_bytes(), |command| {
                chunk.iter().fold(command, |command, field| command.arg(&field.name).arg(&field.value))
            });
        }
        execute_writes(self, &pipeline)
    }

    fn queue_hash_field_deletion(&mut self, key: &str, names: &[&[u8]]) -> Result<()> {
        if !names.is_empty() {
            self.queued_writes.add_command("HDEL", key.as_bytes(), |command| command.arg(names));
        }
        Ok(())
    }

    fn flush_queued_writes(&mut self) -> Result<()> {
        let pipeline = self.take_queued_writes();
        self.execute_pipeline(&pipeline).map(drop)
    }

    fn get_round_trip_time(&self) -> Duration {
        Client::get_round_trip_time(self)
    }

    fn disable_retries(&mut self) {
        self.server.retry_timeout = Duration::ZERO;
    }
}
