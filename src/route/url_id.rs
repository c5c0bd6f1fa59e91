//! The id of a request in a cache with `replay`: its target as logged, so that the application derives the same key.
//!
//! The target retains only the query parameters that the route names. A host that `replay.hosts` lists precedes it.
//! Under a catch-all route its secrets are masked, because such a target is never requested.

use super::query_string::split_query;
use crate::common::event::Event;
use crate::common::secret_mask::mask_path;
use crate::config::ReplayConfig;
use crate::config::pattern::Pattern;

const MAX_ID_BYTES: usize = 2048;

/// Whether `event` is a GET that was answered with 2xx or 304.
#[inline]
pub(super) fn is_replayable(event: &Event) -> bool {
    event.method.eq_ignore_ascii_case(b"GET") && matches!(event.status, Some(200..=299 | 304))
}

/// Returns `None` if the id would exceed [`MAX_ID_BYTES`].
pub(super) fn build_url_id<'a>(
    event: &Event,
    pattern: &Pattern,
    replay: &ReplayConfig,
    buffer: &'a mut Vec<u8>,
) -> Option<&'a [u8]> {
    buffer.clear();
    if replay.find_host(&event.host).is_some() {
        buffer.extend_from_slice(&event.host);
    }
    if pattern.is_catch_all() {
        buffer.extend_from_slice(&mask_path(&event.path));
    } else {
        buffer.extend_from_slice(&event.path);
    }
    // A route validates only the first occurrence of a parameter.
    let mut remaining_names: Vec<_> = pattern.query.iter().map(|(name, _)| name.as_bytes()).collect();
    let mut separator = b'?';
    for pair in split_query(&event.query) {
        let Some(index) = remaining_names.iter().position(|name| pair.has_name(name)) else { continue };
        remaining_names.swap_remove(index);
        buffer.push(separator);
        buffer.extend_from_slice(pair.name);
        buffer.push(b'=');
        buffer.extend_from_slice(pair.value);
        separator = b'&';
    }
    (buffer.len() <= MAX_ID_BYTES).then_some(buffer)
}

/// The components of an id, still percent-encoded.
pub struct UrlId<'a> {
    /// Empty unless `replay.hosts` listed the logged host.
    pub host: &'a str,
    /// The path and the query.
    pub target: &'a str,
    pub path: &'a str,
    pub query: &'a str,
}

impl<'a> UrlId<'a> {
    /// Returns `None` if `id` has no path.
    pub fn parse(id: &'a str) -> Option<UrlId<'a>> {
        let (host, target) = id.split_at(id.find('/')?);
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        Some(UrlId { host, target, path, query })
    }

    pub(super) fn to_event(&self) -> Event<'a> {
        Event {
            method: b"GET".into(),
            path: self.path.as_bytes().into(),
            query: self.query.as_bytes().into(),
            ..Event::default()
        }
    }
}
