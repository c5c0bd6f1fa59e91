//! Builds a large value in short commands under a staging key, then swaps it in, so readers never see a partial value.
//!
//! Every staging key has a TTL, so a crash leaves nothing behind.

use std::time::Duration;

use anyhow::Result;
use foldhash::HashSet;

use super::entries::parse_write_reply;
use super::redis_backend::execute_writes;
use super::{ScoredMember, StagedValue, WriteResult};
use crate::redis::{Client, Pipeline, Script};

const MEMBERS_PER_COMMAND: usize = 200;
const BITMAP_BYTES_PER_COMMAND: usize = 64 << 10;
const BITMAP_STAGING_TTL_SECONDS: u64 = 3600;

static ADD_MEMBERS: Script =
    Script::new("redis.call('ZADD', KEYS[1], unpack(ARGV)) redis.call('EXPIRE', KEYS[1], 600)");
/// KEYS are the target and the staging key. ARGV is the TTL and the member count. An empty set changes nothing.
/// A call that is repeated after a lost reply finds a target of that size, with a new TTL.
static SWAP_SORTED_SET: Script = Script::new(
    "if ARGV[2] == '0' then return 1 end
     local member_count = tonumber(ARGV[2])
     if redis.call('ZCARD', KEYS[2]) ~= member_count then
       return redis.pcall('ZCARD', KEYS[1]) == member_count and redis.call('PTTL', KEYS[1]) > ARGV[1] - 60000
     end
     redis.call('UNLINK', KEYS[1]) redis.call('RENAME', KEYS[2], KEYS[1]) redis.call('PEXPIRE', KEYS[1], ARGV[1])
     return 1",
);
/// Skips an evicted key, which SETRANGE would recreate with a gap and without a TTL.
static SET_RANGE: Script =
    Script::new("if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('SETRANGE', KEYS[1], ARGV[1], ARGV[2]) end");
/// KEYS are the target, the application's additions and the staging key. ARGV is the TTL, the size and the header.
static SWAP_BITMAP: Script = Script::new(
    "local header = ARGV[3]
     local is_complete = redis.call('STRLEN', KEYS[3]) == tonumber(ARGV[2])
       and redis.call('GETRANGE', KEYS[3], 0, #header - 1) == header
       and redis.call('GETRANGE', KEYS[2], 0, #header - 1) == header
     if is_complete then
       redis.call('BITOP', 'OR', KEYS[1], KEYS[2], KEYS[3])
       redis.call('PEXPIRE', KEYS[1], ARGV[1])
     end
     redis.call('UNLINK', KEYS[2], KEYS[3])
     return is_complete",
);

/// The commands that build one value and swap it in.
struct StagedWrite {
    staging_key: String,
    build_steps: Vec<Pipeline>,
    swap: Pipeline,
}

pub(super) fn build_and_swap(client: &mut Client, key: &str, value: StagedValue, ttl: Duration) -> Result<WriteResult> {
    let ttl_millis = ttl.as_millis() as u64;
    let write = match value {
        StagedValue::SortedSet(members) => prepare_sorted_set(client, key, members, ttl_millis)?,
        StagedValue::Bitmap { header, build_bits } => prepare_bitmap(client, key, header, build_bits, ttl_millis)?,
    };
    for step in write.build_steps {
        if execute_writes(client, &step)? == WriteResult::OutOfMemory {
            client.query_key::<()>("UNLINK", &write.staging_key, |command| command)?;
            return Ok(WriteResult::OutOfMemory);
        }
    }
    Ok(parse_write_reply(&client.execute_pipeline(&write.swap)?[0]))
}

fn prepare_sorted_set(
    client: &mut Client,
    key: &str,
    members: &[ScoredMember],
    ttl_millis: u64,
) -> Result<StagedWrite> {
    let staging_key = build_same_slot_key(key, "ranking-next");
    client.query_key::<()>("UNLINK", &staging_key, |command| command)?;
    let mut additions = Pipeline::default();
    for chunk in members.chunks(MEMBERS_PER_COMMAND) {
        additions.add_script_call(&ADD_MEMBERS, &[staging_key.as_bytes()], |command| {
            chunk.iter().fold(command, |command, scored| command.arg(scored.score).arg(scored.member))
        });
    }
    let member_count = members.iter().map(|scored| scored.member).collect::<HashSet<_>>().len();
    let mut swap = Pipeline::default();
    swap.add_script_call(&SWAP_SORTED_SET, &[key.as_bytes(), staging_key.as_bytes()], |command| {
        command.arg(ttl_millis).arg(member_count)
    });
    Ok(StagedWrite { staging_key, build_steps: vec![additions], swap })
}

fn prepare_bitmap(
    client: &mut Client,
    key: &str,
    header: &str,
    build_bits: &mut dyn FnMut() -> Result<Vec<u8>>,
    ttl_millis: u64,
) -> Result<StagedWrite> {
    let additions_key = build_same_slot_key(key, "bloom-next");
    let staging_key = build_same_slot_key(key, "bloom-bits");
    for new_key in [&additions_key, &staging_key] {
        client
            .query_key::<()>("SET", new_key, |command| command.arg(header).arg("EX").arg(BITMAP_STAGING_TTL_SECONDS))?;
    }
    let bits = build_bits()?;
    let mut build_steps = Vec::new();
    // The last chunk is written first, so that Redis allocates once.
    for (index, chunk) in bits.chunks(BITMAP_BYTES_PER_COMMAND).enumerate().rev() {
        let offset = header.len() + index * BITMAP_BYTES_PER_COMMAND;
        let mut step = Pipeline::default();
        step.add_script_call(&SET_RANGE, &[staging_key.as_bytes()], |command| command.arg(offset).arg(chunk));
        build_steps.push(step);
    }
    let mut swap = Pipeline::default();
    swap.add_script_call(
        &SWAP_BITMAP,
        &[key.as_bytes(), additions_key.as_bytes(), staging_key.as_bytes()],
        |command| command.arg(ttl_millis).arg(header.len() + bits.len()).arg(header),
    );
    Ok(StagedWrite { staging_key, build_steps, swap })
}

/// Returns a key under `preheat:` that has the same cluster slot as `key`.
fn build_same_slot_key(key: &str, suffix: &str) -> String {
    let hash_tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
    format!("preheat:{{{}}}:{suffix}", hash_tag.filter(|tag| !tag.is_empty()).unwrap_or(key))
}
