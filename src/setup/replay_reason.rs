//! Recognizes the entries that only the application can build.

use std::sync::LazyLock;

use anyhow::Result;
use foldhash::HashSet;
use regex::Regex;

use super::key_discovery::KEY_SEPARATORS;
use super::key_sample::{KeySample, StoredEntry};
use crate::config::Encoding;
use crate::encode::{self, CLASS_MEMBER, Framing, Value};
use crate::redis::Pipeline;

const MIN_HASHED_KEY_COUNT: usize = 3;
const MAX_INSPECTED_ENTRY_COUNT: usize = 30;
const MAX_TAG_INDEX_COUNT: usize = 100;
const MAX_TAG_MEMBER_COUNT: usize = 100;

/// An MD5 or a longer digest.
static DIGEST: LazyLock<Regex> = LazyLock::new(|| Regex::new("[0-9a-f]{32}").expect("a valid regex"));
/// The names of the sets in which django-cacheops, Laravel, Symfony and others list the keys of a tag.
static TAG_INDEX: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i)(conj|tags?)[:\x00\x01]|_ref$").expect("a valid regex"));

/// Why `sql` cannot safely build a cache's entries.
#[derive(Debug, Clone, Copy, PartialEq, strum::Display)]
pub enum ReplayReason {
    #[strum(to_string = "the application's keys contain hashes that only its own code computes")]
    HashedKeys,
    #[strum(to_string = "the application's entries are objects or in a format that only its own code can build")]
    Objects,
    #[strum(to_string = "the application invalidates entries through tags, so it would never invalidate a loaded one")]
    Tags,
    #[strum(to_string = "the application's entries are not built from the columns of one row")]
    ComputedValues,
}

/// How the bytes of an entry are structured.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct EntryFormat {
    pub encoding: Encoding,
    pub framing: Option<Framing>,
}

/// An entry that a job's templates could build.
pub struct PlainEntry {
    pub format: EntryFormat,
    pub value: Value,
}

impl PlainEntry {
    /// Returns `None` for an unknown format, and for an entry that contains an object of an application's class.
    pub fn decode(entry: &StoredEntry) -> Option<PlainEntry> {
        let decode_framed = |framing: Option<Framing>| {
            let payload = match framing {
                Some(framing) => framing.extract_payload(&entry.bytes).ok()?,
                None => entry.bytes.as_slice().into(),
            };
            let encoding = match framing {
                _ if entry.is_hash => Encoding::Hash,
                Some(Framing::Rails) => Encoding::Text,
                Some(Framing::GoRedisCache) => Encoding::Msgpack,
                None => encode::detect_encoding(&payload)?,
            };
            let value = encode::decode_payload(encoding, &payload)?;
            Some(PlainEntry { format: EntryFormat { encoding, framing }, value })
        };
        let framings = [Some(Framing::Rails), None, Some(Framing::GoRedisCache)];
        framings.into_iter().find_map(decode_framed).filter(|plain| !contains_object(&plain.value))
    }
}

/// PHP's `stdClass` has no code, so it counts as plain data.
fn contains_object(value: &Value) -> bool {
    match value {
        Value::List(items) => items.iter().any(contains_object),
        Value::Map(members) => members.iter().any(|(name, member)| {
            (**name == *CLASS_MEMBER && *member.to_text() != *b"stdClass") || contains_object(member)
        }),
        _ => false,
    }
}

/// Judges a cache by some of its `keys`, in the database of `sample`.
pub fn inspect_keys(sample: &mut KeySample, keys: &[String]) -> Result<Option<ReplayReason>> {
    if contains_tagged_key(&read_tag_members(sample), keys) {
        return Ok(Some(ReplayReason::Tags));
    }
    let mut entry_count = 0;
    let mut object_count = 0;
    for key in keys.iter().take(MAX_INSPECTED_ENTRY_COUNT) {
        if let Some(entry) = sample.read_entry(key)? {
            entry_count += 1;
            object_count += usize::from(PlainEntry::decode(&entry).is_none());
        }
    }
    Ok((2 * object_count > entry_count).then_some(ReplayReason::Objects))
}

/// Judges a cache whose keys were not found, by the other keys in Redis.
pub fn inspect_samples(samples: &mut [KeySample]) -> Option<ReplayReason> {
    if samples.iter_mut().any(|sample| contains_tagged_key(&read_tag_members(sample), &sample.keys)) {
        return Some(ReplayReason::Tags);
    }
    let keys = samples.iter().flat_map(|sample| &sample.keys);
    let hashed_key_count = keys.filter(|key| contains_digest(key) && !key.to_lowercase().contains("sess")).count();
    (hashed_key_count >= MIN_HASHED_KEY_COUNT).then_some(ReplayReason::HashedKeys)
}

pub fn contains_digest(text: &str) -> bool {
    DIGEST.is_match(text)
}

/// Returns some members of the sets that are named like tag indexes, or none if an ACL denies reading them.
fn read_tag_members(sample: &mut KeySample) -> HashSet<String> {
    let mut pipeline = Pipeline::default();
    for key in sample.keys.iter().filter(|key| TAG_INDEX.is_match(key)).take(MAX_TAG_INDEX_COUNT) {
        pipeline.add_command("SRANDMEMBER", key.as_bytes(), |command| command.arg(MAX_TAG_MEMBER_COUNT));
        pipeline.add_command("ZRANGE", key.as_bytes(), |command| command.arg(0).arg(MAX_TAG_MEMBER_COUNT - 1));
    }
    let replies = sample.client.execute_pipeline(&pipeline).unwrap_or_default();
    let members = replies.into_iter().filter_map(|reply| redis::from_redis_value::<Vec<String>>(reply).ok()).flatten();
    // A set of bare ids is data, such as the posts that have a tag.
    members.filter(|member| member.contains(':')).collect()
}

/// A member can omit a key's prefix.
fn contains_tagged_key(members: &HashSet<String>, keys: &[String]) -> bool {
    keys.iter().any(|key| {
        let mut suffixes = key.match_indices(KEY_SEPARATORS).map(|(offset, _)| &key[offset + 1..]);
        members.contains(key) || suffixes.any(|suffix| members.contains(suffix))
    })
}
