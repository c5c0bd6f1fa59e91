//! The Redis commands for an application's keys. Each write is conditional on the key's content.
//!
//! Reads are spelled with a lowercase first letter, as in `gET`, here and in the scripts. Redis ignores the case but
//! `MONITOR` prints it, so the log parser can tell these reads from the application's.

use std::time::Duration;

use anyhow::Result;

use super::finalization::finalize_entries;
use super::{ConditionalWrite, EntryRef, FinalAction, Finalization, KeyTtl, StoredValue, WriteResult};
use crate::encode::pack_hash;
use crate::redis::{Client, Pipeline, Reply, Script};

static COMPARE_AND_SET: Script = Script::new(concat!(include_str!("hash.lua"), include_str!("compare_and_set.lua")));

pub(super) fn read_values(client: &mut Client, entries: &[EntryRef]) -> Result<Vec<StoredValue>> {
    if entries.is_empty() {
        return Ok(Vec::new());
    }
    // The masters' free memory limits the replies in flight.
    client.load_node_profiles()?;
    let mut pipeline = Pipeline::default();
    for entry in entries {
        let name = if entry.is_hash { "hGETALL" } else { "gET" };
        pipeline.add_command(name, entry.key, |command| command).expect_reply_bytes(entry.value.len());
    }
    let parse_reply = |reply| match reply {
        Reply::Nil => StoredValue::Missing,
        Reply::BulkString(bytes) => StoredValue::Value(bytes),
        Reply::Array(parts) if parts.is_empty() => StoredValue::Missing,
        hash @ Reply::Array(_) => {
            redis::from_redis_value(hash).map_or(StoredValue::OtherType, |fields| StoredValue::Value(pack_hash(fields)))
        }
        _ => StoredValue::OtherType,
    };
    Ok(client.execute_pipeline(&pipeline)?.into_iter().map(parse_reply).collect())
}

pub(super) fn compare_and_set(client: &mut Client, writes: &[ConditionalWrite]) -> Result<Vec<WriteResult>> {
    if writes.is_empty() {
        return Ok(Vec::new());
    }
    let mut pipeline = client.take_queued_writes();
    for ConditionalWrite { entry, expected, ttl } in writes {
        let ttl_millis = ttl.as_millis() as u64;
        let (expectation, expected_value): (&str, &[u8]) = match expected {
            StoredValue::Missing if !entry.is_hash => {
                pipeline.add_command("SET", entry.key, |command| {
                    command.arg(entry.value).arg("NX").arg("PX").arg(ttl_millis)
                });
                continue;
            }
            StoredValue::Missing => ("missing", &[]),
            StoredValue::OtherType => ("other_type", &[]),
            StoredValue::Value(value) => ("value", value),
        };
        let type_name = if entry.is_hash { "hash" } else { "string" };
        pipeline.add_script_call(&COMPARE_AND_SET, &[entry.key], |command| {
            command.arg(type_name).arg(entry.value).arg(ttl_millis).arg(expectation).arg(expected_value)
        });
    }
    Ok(client.execute_pipeline(&pipeline)?.iter().map(parse_write_reply).collect())
}

pub(super) fn parse_write_reply(reply: &Reply) -> WriteResult {
    match reply {
        Reply::Okay | Reply::Int(1) => WriteResult::Written,
        Reply::ServerError(_) => WriteResult::OutOfMemory,
        _ => WriteResult::Conflict,
    }
}

pub(super) fn get_ttls(client: &mut Client, keys: &[&[u8]]) -> Result<Vec<KeyTtl>> {
    let mut pipeline = Pipeline::default();
    for key in keys {
        pipeline.add_command("PTTL", key, |command| command);
    }
    let parse_reply = |reply| match reply {
        Reply::Int(millis @ 0..) => KeyTtl::Remaining(Duration::from_millis(millis as u64)),
        Reply::Int(-1) => KeyTtl::Persistent,
        _ => KeyTtl::Missing,
    };
    Ok(client.execute_pipeline(&pipeline)?.into_iter().map(parse_reply).collect())
}

/// Fails if the ACL denies a write to keys that start with `key`. The commands target a missing key and change nothing.
pub fn check_permissions(client: &mut Client, key: &[u8]) -> Result<()> {
    let missing_key = [key, format!(":{:032x}", rand::random::<u128>()).as_bytes()].concat();
    let mut pipeline = Pipeline::default();
    pipeline.add_command("SET", &missing_key, |command| command.arg("").arg("XX"));
    pipeline.add_command("PEXPIRE", &missing_key, |command| command.arg(1));
    pipeline.add_command("UNLINK", &missing_key, |command| command);
    client.execute_pipeline(&pipeline)?;
    let entry = EntryRef { key: &missing_key, value: b"", is_hash: false };
    finalize_entries(client, &[Finalization { entry, action: FinalAction::Expire(Duration::ZERO) }])?;
    Ok(())
}
