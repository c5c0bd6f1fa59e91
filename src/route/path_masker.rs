//! Masks secrets in the paths that are stored, without changing the ids that they count for.

use std::borrow::Cow;

use super::Router;
use crate::common::event::Event;
use crate::common::secret_mask::mask_path;
use crate::config::pattern::PatternToken;
use crate::config::{CacheConfig, Job};

/// Whether an event counted for any cache.
#[derive(Clone, Copy, PartialEq)]
pub enum RouteOutcome {
    Matched,
    Unmatched,
}

#[derive(Clone, Copy)]
enum MaskScope {
    Disabled,
    /// Every segment of a matched path is a literal or an id.
    UnmatchedPaths,
    AllPaths,
}

pub struct PathMasker<'job> {
    scope: MaskScope,
    router: Router<'job>,
}

#[derive(PartialEq)]
struct RoutedId {
    cache_index: usize,
    id: Vec<u8>,
}

impl<'job> PathMasker<'job> {
    pub fn new(job: &'job Job) -> PathMasker<'job> {
        let scope = if job.logs.keeps_whole_paths() {
            MaskScope::Disabled
        } else if job.caches.iter().any(matches_arbitrary_text) {
            MaskScope::AllPaths
        } else {
            MaskScope::UnmatchedPaths
        };
        PathMasker { scope, router: Router::new(job) }
    }

    /// Returns the event to store, or `None` if that is `event` itself.
    #[inline(always)]
    pub fn mask_event<'a>(&mut self, event: &Event<'a>, outcome: RouteOutcome) -> Option<Box<Event<'a>>> {
        if let (MaskScope::Disabled, _) | (MaskScope::UnmatchedPaths, RouteOutcome::Matched) = (self.scope, outcome) {
            return None;
        }
        let Cow::Owned(path) = mask_path(&event.path) else { return None };
        self.replace_path(event, path)
    }

    /// Counts are rebuilt and retracted from stored events, so an event whose id would change is stored whole.
    #[cold]
    fn replace_path<'a>(&mut self, event: &Event<'a>, path: Vec<u8>) -> Option<Box<Event<'a>>> {
        let masked_event = Box::new(Event { path: path.into(), ..event.clone() });
        (self.collect_ids(&masked_event) == self.collect_ids(event)).then_some(masked_event)
    }

    fn collect_ids(&mut self, event: &Event) -> Vec<RoutedId> {
        let mut ids = Vec::new();
        self.router.route_event(event, |cache_index, id| ids.push(RoutedId { cache_index, id: id.to_vec() }));
        ids
    }
}

/// Returns whether a path that counts for `cache` can contain text that no pattern names.
fn matches_arbitrary_text(cache: &CacheConfig) -> bool {
    let has_wildcard = cache.patterns.iter().any(|pattern| {
        let mut tokens = pattern.segments.iter().flatten();
        // A command can read other keys along with the one that matches.
        pattern.is_redis_key
            || pattern.has_trailing_wildcard
            || tokens.any(|token| matches!(token, PatternToken::Wildcard))
    });
    cache.uses_log_ids() && (cache.patterns.is_empty() || has_wildcard)
}
