//! Infers parameterized routes from sampled requests.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::log_sample::is_successful;
use crate::common::event::Event;
use crate::config::pattern::is_parameter_name;
use crate::route::patterns::{self, MIN_DISTINCT_VALUES};

/// Substrings of the names of query parameters that track or authorize a request, and so identify no resource.
const IGNORED_PARAMETER_SUBSTRINGS: [&str; 12] =
    ["utm", "ref", "token", "key", "sig", "session", "auth", "pass", "mail", "clid", "callback", "time"];
const ASSET_EXTENSIONS: [&str; 14] =
    ["js", "css", "png", "jpg", "jpeg", "gif", "svg", "ico", "webp", "woff", "woff2", "ttf", "map", "mp4"];
const IGNORED_METHODS: [&str; 5] = ["POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
/// The percentage of a parameter's values that must have a type for the parameter to be given that type.
const MIN_TYPED_PERCENT: usize = 98;

pub struct DiscoveredRoute {
    /// In the syntax of `match`.
    pub pattern: String,
    pub request_count: usize,
}

/// Returns the routes that have a parameter, in descending order of `request_count`.
pub fn discover_routes(events: &[Event]) -> Vec<DiscoveredRoute> {
    let mut events_by_path = HashMap::<Vec<u8>, Vec<&Event>>::default();
    for event in events.iter().filter(|event| is_cacheable_request(event)) {
        events_by_path.entry(build_typed_path(&event.path)).or_default().push(event);
    }
    let paths: Vec<_> = events_by_path.keys().map(|path| decode_utf8(path)).collect();
    let mut events_by_pattern = HashMap::<String, Vec<&Event>>::default();
    for (pattern, path_events) in patterns::infer_patterns(&paths).into_iter().zip(events_by_path.values()) {
        events_by_pattern.entry(pattern).or_default().extend(path_events);
    }
    let mut routes: Vec<_> =
        events_by_pattern.iter().filter_map(|(pattern, events)| build_route(pattern, events)).collect();
    routes.sort_by_cached_key(|route| (Reverse(route.request_count), route.pattern.clone()));
    routes
}

/// Returns `:int` or `:uuid` if nearly all `values` have that type, and otherwise an empty string.
pub fn infer_type_suffix(values: &[&[u8]]) -> &'static str {
    let is_dominant = |suffix: &&str| {
        let has_type =
            |value: &[u8]| patterns::infer_placeholder(value).is_some_and(|placeholder| placeholder.contains(suffix));
        let typed_count = values.iter().filter(|value| has_type(value)).count();
        100 * typed_count >= MIN_TYPED_PERCENT * values.len()
    };
    [":int", ":uuid"].into_iter().find(is_dominant).unwrap_or_default()
}

/// Returns an empty string for invalid UTF-8.
fn decode_utf8(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap_or_default()
}

fn is_cacheable_request(event: &Event) -> bool {
    let path = decode_utf8(&event.path);
    let is_asset = path.rsplit_once('.').is_some_and(|(_, extension)| ASSET_EXTENSIONS.contains(&extension));
    let is_read = !IGNORED_METHODS.contains(&decode_utf8(&event.method));
    is_successful(event) && is_read && !event.path.is_empty() && !is_asset
}

/// Replaces typed segments with placeholders. A path with no leading slash lists Redis keys, of which the first is used.
fn build_typed_path(path: &[u8]) -> Vec<u8> {
    let target = if path.starts_with(b"/") {
        path
    } else {
        crate::route::PathSyntax::KeyList.split_path(path).next().unwrap_or(path)
    };
    let mut typed_path = Vec::new();
    patterns::append_typed_path(target, &mut typed_path);
    typed_path
}

fn build_route(path_pattern: &str, events: &[&Event]) -> Option<DiscoveredRoute> {
    let mut route = if path_pattern.contains('{') {
        DiscoveredRoute { pattern: number_placeholders(path_pattern), request_count: events.len() }
    } else {
        build_query_route(path_pattern, events)?
    };
    if !events[0].method.is_empty() {
        route.pattern.insert_str(0, "GET ");
    }
    Some(route)
}

/// Makes placeholder names unique: `/{id}/{id}/{id}` becomes `/{id1}/{id2}/{id}`.
fn number_placeholders(pattern: &str) -> String {
    let parts: Vec<_> = pattern.split("{id").collect();
    let mut numbered = parts[0].to_owned();
    for (number, suffix) in parts.iter().enumerate().skip(1) {
        numbered += "{id";
        if number < parts.len() - 1 {
            numbered += &number.to_string();
        }
        numbered += suffix;
    }
    numbered
}

/// Builds a route from a constant `path` and the query parameter with the most distinct values.
fn build_query_route(path: &str, events: &[&Event]) -> Option<DiscoveredRoute> {
    let mut values_by_name = BTreeMap::<&str, Vec<&[u8]>>::new();
    let pairs = events.iter().flat_map(|event| decode_utf8(&event.query).split('&'));
    for (name, value) in pairs.filter_map(|pair| pair.split_once('=')) {
        values_by_name.entry(name).or_default().push(value.as_bytes());
    }
    values_by_name.retain(|name, values| {
        let is_ignored = IGNORED_PARAMETER_SUBSTRINGS.iter().any(|substring| name.to_lowercase().contains(substring));
        let is_frequent = 2 * values.len() >= events.len();
        is_parameter_name(name) && is_frequent && !is_ignored
    });
    let (name, values) = values_by_name.iter().max_by_key(|(_, values)| count_distinct(values))?;
    if count_distinct(values) < MIN_DISTINCT_VALUES.min(values.len() / 2 + 1) {
        return None;
    }
    let pattern = format!("{path}?{name}={{id{}}}", infer_type_suffix(values));
    Some(DiscoveredRoute { pattern, request_count: values.len() })
}

fn count_distinct(values: &[&[u8]]) -> usize {
    values.iter().collect::<HashSet<_>>().len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_get_unique_names() {
        assert_eq!(number_placeholders("/a/{id:int}"), "/a/{id:int}");
        assert_eq!(number_placeholders("/{id}/b/{id:int}/{id}"), "/{id1}/b/{id2:int}/{id}");
    }

    #[test]
    fn type_inference_tolerates_two_percent_of_outliers() {
        let mut values: Vec<&[u8]> = vec![b"12"; 98];
        values.extend([b"new".as_slice(); 2]);
        assert_eq!(infer_type_suffix(&values), ":int");
        values.push(b"edit");
        assert_eq!(infer_type_suffix(&values), "");
    }
}
