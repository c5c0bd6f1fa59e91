//! The commands for [`Finalization`]s: the cheapest that the server has for each size of value.

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::{FinalAction, Finalization};
use crate::common::error::ErrorKind;
use crate::redis::client::ServerFeatures;
use crate::redis::{Client, Pipeline, Reply, Script};

static FINALIZE_STRINGS: Script =
    Script::new(concat!("local strings = redis.call('mGET', unpack(KEYS))\n", include_str!("finalize.lua")));
static FINALIZE_DIGESTS: Script = Script::new(concat!(include_str!("digests.lua"), include_str!("finalize.lua")));
static FINALIZE_HASHES: Script =
    Script::new(concat!(include_str!("hash.lua"), "local strings = false\n", include_str!("finalize.lua")));

/// A script blocks all other clients, so each call is kept short. The reply's bit mask holds at most 53 keys.
const MAX_SCRIPT_KEYS: usize = 32;
const MAX_SCRIPT_BYTES: usize = 32 << 10;
/// For smaller values, one `MGET` costs Redis less than a `DIGEST` for each key.
const MIN_DIGESTED_BYTES: usize = 1 << 10;

/// How a key's content is compared with its entry.
#[derive(Clone, Copy, PartialEq)]
enum ComparisonMethod {
    HashScript,
    ValueScript,
    /// The value is not sent again.
    DigestScript,
    /// `SET … IFEQ` costs half as much as a script for one key.
    ConditionalSet,
}

#[derive(Clone, Copy)]
struct CommandPlanner {
    features: ServerFeatures,
    max_key_count: usize,
}

impl CommandPlanner {
    fn select_method(self, &Finalization { entry, action }: &Finalization) -> ComparisonMethod {
        let is_large = entry.value.len() >= MIN_DIGESTED_BYTES;
        let can_set = self.features.has_conditional_set && matches!(action, FinalAction::Expire(_));
        if entry.is_hash {
            ComparisonMethod::HashScript
        } else if is_large && self.features.has_digest {
            ComparisonMethod::DigestScript
        } else if !is_large && can_set && self.max_key_count == 1 {
            ComparisonMethod::ConditionalSet
        } else {
            ComparisonMethod::ValueScript
        }
    }

    /// Returns the number of keys of each command.
    fn add_commands(self, pipeline: &mut Pipeline, finalizations: &[Finalization]) -> Vec<usize> {
        let mut key_counts = Vec::new();
        for group in finalizations.chunk_by(|left, right| self.select_method(left) == self.select_method(right)) {
            let method = self.select_method(&group[0]);
            let max_value_bytes = group.iter().map(|finalization| finalization.entry.value.len()).max().unwrap_or(0);
            for chunk in group.chunks((MAX_SCRIPT_BYTES / (max_value_bytes + 1)).clamp(1, self.max_key_count)) {
                add_command(pipeline, method, chunk);
                key_counts.push(chunk.len());
            }
        }
        key_counts
    }
}

fn add_command(pipeline: &mut Pipeline, method: ComparisonMethod, chunk: &[Finalization]) {
    let script = match method {
        ComparisonMethod::HashScript => &FINALIZE_HASHES,
        ComparisonMethod::ValueScript => &FINALIZE_STRINGS,
        ComparisonMethod::DigestScript => &FINALIZE_DIGESTS,
        ComparisonMethod::ConditionalSet => {
            let Finalization { entry, action } = chunk[0];
            pipeline.add_command("SET", entry.key, |command| {
                command.arg(entry.value).arg("IFEQ").arg(entry.value).arg("PX").arg(encode_action(action))
            });
            return;
        }
    };
    let keys: Vec<_> = chunk.iter().map(|finalization| finalization.entry.key).collect();
    pipeline.add_script_call(script, &keys, |command| {
        for Finalization { entry, action } in chunk {
            if method == ComparisonMethod::DigestScript {
                command.arg(format!("{:016x}", xxh3_64(entry.value)));
            } else {
                command.arg(entry.value);
            }
            command.arg(encode_action(*action));
        }
        command
    });
}

/// Returns the argument that finalize.lua expects.
fn encode_action(action: FinalAction) -> i64 {
    match action {
        FinalAction::Expire(ttl) => (ttl.as_millis() as i64).max(1),
        FinalAction::Persist => 0,
        FinalAction::Unlink => -1,
    }
}

/// Returns `None` for each entry whose command had an error reply.
fn send_commands(
    client: &mut Client,
    planner: CommandPlanner,
    finalizations: &[Finalization],
) -> Result<Vec<Option<bool>>> {
    let mut pipeline = client.take_queued_writes();
    let key_counts = planner.add_commands(&mut pipeline, finalizations);
    let mut matches = Vec::with_capacity(finalizations.len());
    for (reply, key_count) in client.execute_pipeline(&pipeline)?.into_iter().zip(key_counts) {
        let mask = match reply {
            Reply::Int(mask) => Some(mask),
            Reply::Okay => Some(1),
            Reply::ServerError(_) => None,
            _ => Some(0),
        };
        matches.extend((0..key_count).map(|bit| mask.map(|mask| (mask >> bit) & 1 == 1)));
    }
    Ok(matches)
}

pub(super) fn finalize_entries(client: &mut Client, finalizations: &[Finalization]) -> Result<Vec<bool>> {
    if finalizations.is_empty() {
        return Ok(Vec::new());
    }
    let max_key_count = if client.supports_multi_key_scripts()? { MAX_SCRIPT_KEYS } else { 1 };
    let features = client.detect_features()?;
    let uses_features = features != ServerFeatures::default();
    let mut matches = match send_commands(client, CommandPlanner { features, max_key_count }, finalizations) {
        Err(error) if uses_features && ErrorKind::from_error(&error) == ErrorKind::Permanent => {
            client.disable_features();
            vec![None; finalizations.len()]
        }
        result => result?,
    };
    // A full server rejects `SET`, but not the commands of a script.
    let failed_indexes: Vec<_> = (0..matches.len()).filter(|&index| matches[index].is_none()).collect();
    if uses_features && !failed_indexes.is_empty() {
        let failed: Vec<_> = failed_indexes.iter().map(|&index| finalizations[index]).collect();
        let planner = CommandPlanner { features: ServerFeatures::default(), max_key_count };
        for (index, is_match) in failed_indexes.into_iter().zip(send_commands(client, planner, &failed)?) {
            matches[index] = is_match;
        }
    }
    Ok(matches.into_iter().map(|is_match| is_match == Some(true)).collect())
}
