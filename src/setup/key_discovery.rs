//! Finds the pattern of the keys under which the application caches a set of ids.
//!
//! Other caches have the same integer ids, so a pattern also needs the cache's name, or entries with its rows' strings.

use std::collections::BTreeMap;

use anyhow::Result;
use bstr::ByteSlice;
use foldhash::{HashMap, HashSet};

use super::key_sample::KeySample;
use crate::encode::Value;

/// The characters that can precede or follow an id in a key.
pub const KEY_SEPARATORS: [char; 10] = [':', '_', '-', '.', '/', '|', '#', '=', '{', '}'];
/// A single match can be a coincidence.
const MIN_MATCH_COUNT: usize = 2;
const MAX_PROBED_PATTERN_COUNT: usize = 20;
const MAX_PROBED_ENTRY_COUNT: usize = 8;
/// A shorter string can occur in any entry by coincidence.
const MIN_EVIDENCE_LENGTH: usize = 4;

pub struct KnownId<'a> {
    pub text: &'a str,
    /// The id's row or entry, or null if it is unknown.
    pub data: &'a Value,
}

pub struct KeyQuery<'a> {
    pub ids: &'a [KnownId<'a>],
    /// What the application may call the cache, such as the names of its route and its table.
    pub names: &'a [&'a str],
    /// The keys that belong to other caches.
    pub excluded_keys: &'a HashSet<Vec<u8>>,
}

/// The keys of the form `prefix + id + suffix`.
pub struct KeyPattern {
    pub sample_index: usize,
    pub prefix: String,
    pub suffix: String,
    /// The ids that have such a key, as indexes into [`KeyQuery::ids`].
    pub id_indexes: Vec<usize>,
}

impl KeyPattern {
    pub fn format_key(&self, id: &str) -> String {
        format!("{}{id}{}", self.prefix, self.suffix)
    }

    /// Whether the word before the id is one of `names`, and at most a version follows the id.
    fn has_name(&self, names: &[&str]) -> bool {
        let Some(word) = find_last_word(&self.prefix) else { return false };
        let is_version = |character: char| character == 'v' || !character.is_alphabetic();
        self.suffix.chars().all(is_version) && names.iter().any(|name| find_last_word(name).as_ref() == Some(&word))
    }
}

/// Returns the last word other than a version, in lower case and without a plural `s`.
fn find_last_word(text: &str) -> Option<String> {
    let word = text.rsplit(|character: char| !character.is_alphabetic()).find(|word| !["", "v"].contains(word))?;
    Some(word.to_lowercase().trim_end_matches('s').into())
}

pub fn find_key_pattern(samples: &mut [KeySample], query: &KeyQuery) -> Result<Option<KeyPattern>> {
    let mut patterns = Vec::new();
    for (sample_index, sample) in samples.iter().enumerate() {
        patterns.extend(group_keys(sample_index, sample, query));
    }
    patterns.sort_by_cached_key(|pattern| std::cmp::Reverse((pattern.has_name(query.names), pattern.id_indexes.len())));
    patterns.truncate(MAX_PROBED_PATTERN_COUNT);
    let evidence = collect_evidence(query.ids);
    for (index, pattern) in patterns.iter().enumerate() {
        if contains_evidence(&mut samples[pattern.sample_index], pattern, query.ids, &evidence)? {
            return Ok(Some(patterns.swap_remove(index)));
        }
    }
    Ok(patterns.into_iter().find(|pattern| pattern.has_name(query.names)))
}

fn group_keys(sample_index: usize, sample: &KeySample, query: &KeyQuery) -> Vec<KeyPattern> {
    let indexes_by_id: HashMap<&str, usize> = query.ids.iter().map(|id| id.text).zip(0..).collect();
    let mut indexes_by_affixes = BTreeMap::<(&str, &str), Vec<usize>>::new();
    for key in sample.keys.iter().filter(|key| !query.excluded_keys.contains(key.as_bytes())) {
        let ends: Vec<_> = key.match_indices(KEY_SEPARATORS).map(|(offset, _)| offset).chain([key.len()]).collect();
        let starts = std::iter::once(0).chain(ends.iter().map(|end| end + 1));
        for (start, end) in starts.flat_map(|start| ends.iter().map(move |&end| (start, end))) {
            if start < end
                && let Some(&id_index) = indexes_by_id.get(&key[start..end])
            {
                indexes_by_affixes.entry((&key[..start], &key[end..])).or_default().push(id_index);
            }
        }
    }
    let groups = indexes_by_affixes.into_iter().filter(|(_, id_indexes)| id_indexes.len() >= MIN_MATCH_COUNT);
    let build_pattern = |((prefix, suffix), id_indexes): ((&str, &str), _)| KeyPattern {
        sample_index,
        prefix: prefix.into(),
        suffix: suffix.into(),
        id_indexes,
    };
    groups.map(build_pattern).collect()
}

/// Returns, for each id, the strings of its data that no other id has and that the id itself does not explain.
fn collect_evidence<'a>(ids: &[KnownId<'a>]) -> Vec<Vec<&'a str>> {
    let mut evidence: Vec<_> = ids.iter().map(|id| collect_strings(id.data)).collect();
    let mut id_counts = HashMap::<&str, usize>::default();
    for text in evidence.iter().flat_map(|strings| HashSet::from_iter(strings.iter().copied())) {
        *id_counts.entry(text).or_default() += 1;
    }
    for (strings, id) in evidence.iter_mut().zip(ids) {
        strings.retain(|text| text.len() >= MIN_EVIDENCE_LENGTH && id_counts[text] == 1 && *text != id.text);
    }
    evidence
}

fn collect_strings(value: &Value) -> Vec<&str> {
    match value {
        Value::Text(text) => vec![text],
        Value::List(items) => items.iter().flat_map(collect_strings).collect(),
        Value::Map(members) => members.iter().flat_map(|(_, member)| collect_strings(member)).collect(),
        _ => Vec::new(),
    }
}

/// Whether at least half of the probed entries contain a string of their own id.
fn contains_evidence(
    sample: &mut KeySample,
    pattern: &KeyPattern,
    ids: &[KnownId],
    evidence: &[Vec<&str>],
) -> Result<bool> {
    let id_indexes = pattern.id_indexes.iter().filter(|&&id_index| !evidence[id_index].is_empty());
    let id_indexes: Vec<_> = id_indexes.take(MAX_PROBED_ENTRY_COUNT).collect();
    let mut match_count = 0;
    for &&id_index in &id_indexes {
        if let Some(entry) = sample.read_entry(&pattern.format_key(ids[id_index].text))? {
            match_count += usize::from(evidence[id_index].iter().any(|text| entry.bytes.contains_str(text)));
        }
    }
    Ok(match_count > 0 && 2 * match_count >= id_indexes.len())
}
