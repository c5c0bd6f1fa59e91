//! Counts the query parameters that a replay omits from its URLs, because the matching route does not name them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bstr::ByteSlice;
use foldhash::HashMap;

use super::query_string::split_query;
use crate::common::number_format::format_count;
use crate::common::secret_mask::mask_path;
use crate::config::Job;

/// The limit on distinct names for each cache and thread.
const MAX_NAME_COUNT: usize = 1000;
const MAX_NAME_BYTES: usize = 32;
const MAX_REPORTED_NAME_COUNT: usize = 5;
/// These and `utm_*` identify a link, and select no page.
const TRACKING_NAMES: [&[u8]; 3] = [b"fbclid", b"gclid", b"msclkid"];

#[derive(Default)]
pub struct UnnamedParameters {
    /// By the index into `Job::caches`, the number of occurrences of each name.
    counts_by_cache: BTreeMap<usize, HashMap<Vec<u8>, u64>>,
}

impl UnnamedParameters {
    /// Counts the names that `logged_query` has and `url_id`, the request's id in a replayed cache, does not.
    pub fn add_request(&mut self, cache_index: usize, logged_query: &[u8], url_id: &[u8]) {
        let retained_query = url_id.split_once_str("?").map_or(&[][..], |(_, query)| query);
        let counts = self.counts_by_cache.entry(cache_index).or_default();
        // Without a value, the name itself can be a token.
        for pair in split_query(logged_query).filter(|pair| !pair.value.is_empty()) {
            if split_query(retained_query).any(|retained| retained.name == pair.name) {
                continue;
            }
            if let Some(count) = counts.get_mut(pair.name) {
                *count += 1;
            } else if counts.len() < MAX_NAME_COUNT && is_reportable_name(pair.name) {
                counts.insert(pair.name.to_vec(), 1);
            }
        }
    }

    pub fn merge_from(&mut self, other: &UnnamedParameters) {
        for (cache_index, other_counts) in &other.counts_by_cache {
            let counts = self.counts_by_cache.entry(*cache_index).or_default();
            for (name, count) in other_counts {
                *counts.entry(name.clone()).or_default() += count;
            }
        }
    }

    /// Returns one note for each cache that omits a parameter.
    pub fn format_notes(&self, job: &Job) -> Vec<String> {
        let caches = self.counts_by_cache.iter();
        caches.filter_map(|(cache_index, counts)| format_note(&job.caches[*cache_index].name, counts)).collect()
    }
}

fn is_reportable_name(name: &[u8]) -> bool {
    let is_name_byte = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.[]%".contains(byte);
    let is_identifier = (1..=MAX_NAME_BYTES).contains(&name.len()) && name.iter().all(is_name_byte);
    let is_tracking = name.starts_with(b"utm_") || TRACKING_NAMES.contains(&name);
    is_identifier && !is_tracking && *mask_path(name) == *name
}

fn format_note(cache_name: &str, counts: &HashMap<Vec<u8>, u64>) -> Option<String> {
    let mut counts: Vec<_> = counts.iter().map(|(name, count)| (name.as_bstr(), *count)).collect();
    counts.sort_by_key(|&(name, count)| (Reverse(count), name));
    let (first_name, _) = counts.first()?;
    let reported_counts = counts.iter().take(MAX_REPORTED_NAME_COUNT);
    let mut items: Vec<_> =
        reported_counts.map(|(name, count)| format!("`{name}` ({})", format_count(*count))).collect();
    if counts.len() > items.len() {
        items.push(format!("and {} more", counts.len() - items.len()));
    }
    Some(format!(
        "cache `{cache_name}`: logged requests have query parameters that their route does not name, so the replay \
         omits them: {}. If one selects the page, list a copy of the route with `?{first_name}={{value}}` first in `match`",
        items.join(", ")
    ))
}
