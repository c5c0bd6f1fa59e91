//! Maps an event to the id that it counts for in each cache.

mod field_reader;
pub mod id;
mod path_masker;
mod path_syntax;
pub mod patterns;
mod prefix_filter;
mod privacy;
mod query_string;
mod request_matcher;
mod segment;
mod unnamed_parameters;
mod url_id;

pub use path_masker::{PathMasker, RouteOutcome};
pub use path_syntax::PathSyntax;
pub use privacy::StoredFieldFilter;
pub use unnamed_parameters::UnnamedParameters;
pub use url_id::UrlId;

use bstr::ByteSlice;

use crate::common::event::Event;
use crate::common::secret_mask::MASK;
use crate::config::pattern::Pattern;
use crate::config::{CacheConfig, FieldConfig, Job};
use field_reader::FieldReader;
use prefix_filter::{PathPrefix, PrefixFilter};
use request_matcher::RequestMatcher;
use segment::ParameterValues;

/// Holds mutable buffers, so each thread needs its own instance.
#[derive(Clone)]
pub struct Router<'job> {
    routes: Vec<Route<'job>>,
    id_buffer: Vec<u8>,
}

/// The compiled patterns and filters of one cache.
#[derive(Clone)]
struct Route<'job> {
    /// An index into `Job::caches`.
    cache_index: usize,
    cache: &'job CacheConfig,
    /// `None` if the patterns include both URL paths and Redis keys.
    syntax: Option<PathSyntax>,
    prefix_filter: PrefixFilter,
    matchers: Vec<RequestMatcher>,
    field_readers: Vec<FieldReader<'job>>,
    values: ParameterValues,
}

/// The setting that excludes an event from a cache, regardless of the cache's patterns.
enum Exclusion<'job> {
    NotReplayable,
    Status,
    Host,
    Field(&'job FieldConfig),
}

impl<'job> Router<'job> {
    pub fn new(job: &'job Job) -> Router<'job> {
        Router::with_cache_filter(job, |_| true)
    }

    /// Routes only to the caches for which `is_selected` returns true.
    pub fn with_cache_filter(job: &'job Job, is_selected: impl Fn(&CacheConfig) -> bool) -> Router<'job> {
        let caches = job.caches.iter().enumerate().filter(|(_, cache)| cache.uses_log_ids() && is_selected(cache));
        let routes = caches.map(|(cache_index, _)| Route::new(job, cache_index)).collect();
        Router { routes, id_buffer: Vec::new() }
    }

    /// Calls `on_match` with the index into `Job::caches` and the id, for each match.
    #[inline]
    pub fn route_event(&mut self, event: &Event, mut on_match: impl FnMut(usize, &[u8])) {
        // With one route, the prefix filter costs more than it saves.
        let prefix = if self.routes.len() > 1 { PathPrefix::from_path(&event.path) } else { PathPrefix::default() };
        for route in &mut self.routes {
            if !route.prefix_filter.accepts_prefix(prefix) || route.apply_filters(event).is_err() {
                continue;
            }
            let syntax = route.syntax.unwrap_or_else(|| PathSyntax::detect_syntax(&event.path));
            for path in syntax.split_path(&event.path) {
                let Some(pattern_index) = route.find_matching_pattern(event, path) else { continue };
                let id = match &route.cache.replay {
                    None => Some(id::join_values(route.values.as_slice(), &mut self.id_buffer)),
                    Some(replay) => {
                        url_id::build_url_id(event, &route.cache.patterns[pattern_index], replay, &mut self.id_buffer)
                    }
                };
                if let Some(id) = id {
                    on_match(route.cache_index, id);
                }
            }
        }
    }

    /// Returns the first pattern of a replayed cache that matches the path and the query of `url_id`.
    pub fn find_url_pattern(&mut self, cache_index: usize, url_id: &UrlId) -> Option<&'job Pattern> {
        let route = self.routes.iter_mut().find(|route| route.cache_index == cache_index)?;
        let event = url_id.to_event();
        let pattern_index = route.find_matching_pattern(&event, &event.path)?;
        route.cache.patterns.get(pattern_index)
    }

    /// Lists the indexes of the caches that a stored event could have counted for if its path had not been masked.
    pub fn list_caches_hidden_by_mask(&self, event: &Event) -> Vec<usize> {
        if !event.path.contains_str(MASK) {
            return Vec::new();
        }
        let routes = self.routes.iter().filter(|route| route.is_hidden_by_mask(event));
        routes.map(|route| route.cache_index).collect()
    }

    /// Returns the pattern of `cache` that matches `event`, or the reasons why none does.
    pub fn explain_match(&mut self, cache: &CacheConfig, event: &Event) -> Result<String, Vec<String>> {
        let Some(route) = self.routes.iter_mut().find(|route| route.cache.name == cache.name) else {
            return Err(vec!["its ids come from `ids`, not from the logs".into()]);
        };
        route.apply_filters(event).map_err(|exclusion| vec![exclusion.format_reason()])?;
        if route.matchers.is_empty() {
            return Ok("fields".into());
        }
        let mut reasons = Vec::new();
        for (matcher, pattern) in route.matchers.iter().zip(&cache.patterns) {
            let paths = matcher.syntax.split_path(&event.path);
            // `Ok` sorts before `Err`, so one matching key is enough.
            match paths.map(|path| matcher.match_request(event, path, &mut route.values)).min() {
                Some(Err(mismatch)) => reasons.push(format!("`{}`: {}", pattern.text, mismatch.get_description())),
                _ => return Ok(pattern.text.clone()),
            }
        }
        Err(reasons)
    }
}

impl<'job> Route<'job> {
    fn new(job: &'job Job, cache_index: usize) -> Route<'job> {
        let cache = &job.caches[cache_index];
        let matchers: Vec<_> = cache.patterns.iter().map(|pattern| RequestMatcher::new(pattern, cache)).collect();
        let field_readers = cache.fields.iter().filter_map(|(name, field)| FieldReader::new(job, cache, name, field));
        let first_syntax = matchers.first().map_or(PathSyntax::Url, |matcher| matcher.syntax);
        Route {
            cache_index,
            cache,
            syntax: matchers.iter().all(|matcher| matcher.syntax == first_syntax).then_some(first_syntax),
            prefix_filter: PrefixFilter::new(matchers.iter().map(RequestMatcher::get_path_prefix)),
            matchers,
            field_readers: field_readers.collect(),
            values: ParameterValues::new(cache, job.logs.encoding),
        }
    }

    /// Returns the index of the first pattern that matches. A cache without patterns matches every event.
    #[inline(always)]
    fn find_matching_pattern(&mut self, event: &Event, path: &[u8]) -> Option<usize> {
        for (index, matcher) in self.matchers.iter().enumerate() {
            if matcher.match_request(event, path, &mut self.values).is_ok() {
                return Some(index);
            }
        }
        self.matchers.is_empty().then_some(0)
    }

    fn is_hidden_by_mask(&self, event: &Event) -> bool {
        let mut values = self.values.clone();
        self.matchers.iter().any(|matcher| {
            matcher.syntax.split_path(&event.path).any(|path| matcher.is_hidden_by_mask(event, path, &mut values))
        })
    }

    /// Applies the cache's `status` and `host` filters, and reads the parameters that come from `fields`.
    #[inline(always)]
    fn apply_filters(&mut self, event: &Event) -> Result<(), Exclusion<'job>> {
        if self.cache.replay.is_some() && !url_id::is_replayable(event) {
            return Err(Exclusion::NotReplayable);
        }
        let statuses = &self.cache.status_ranges;
        let is_listed_status = |status| statuses.iter().any(|range| (range.0..=range.1).contains(&status));
        if !statuses.is_empty() && !event.status.is_some_and(is_listed_status) {
            return Err(Exclusion::Status);
        }
        let hosts = &self.cache.hosts;
        if !hosts.is_empty() && !hosts.iter().any(|host| host.as_bytes().eq_ignore_ascii_case(&event.host)) {
            return Err(Exclusion::Host);
        }
        for reader in &self.field_readers {
            if !reader.read_parameter(event, &mut self.values) {
                return Err(Exclusion::Field(reader.config));
            }
        }
        Ok(())
    }
}

impl Exclusion<'_> {
    fn format_reason(&self) -> String {
        match self {
            Exclusion::NotReplayable => "`replay` counts only GET requests that were answered with 2xx or 304".into(),
            Exclusion::Status => "`status` excludes the request's status".into(),
            Exclusion::Host => "`host` excludes the request's host".into(),
            Exclusion::Field(field) => {
                format!("the field `{}` is missing or does not match its pattern or type", field.source_field)
            }
        }
    }
}

#[cfg(test)]
mod tests;
