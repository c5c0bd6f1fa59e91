//! Converts planned ids to requests, and counts the ids that are skipped.

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use percent_encoding::utf8_percent_encode;
use ureq::http::uri::Authority;
use ureq::http::{HeaderMap, HeaderValue, Uri, header};

use super::application::{Application, ReplayedCache};
use super::{PlannedId, ReplayOptions, ReplayOutcome, ReplayReport, safety};
use crate::common::http_client::TARGET_ESCAPES;
use crate::config::Job;
use crate::route::{Router, UrlId};
use crate::store::Store;
use crate::store::counts::{CountCursor, CountReader};

/// Under a catch-all route, a URL with fewer hits is skipped.
const MIN_CATCH_ALL_HITS: i64 = 2;

#[derive(Clone)]
pub struct Request<'a> {
    pub cache: &'a ReplayedCache<'a>,
    pub uri: Uri,
    /// The element of `replay.hosts` that was logged.
    host: Option<&'a Authority>,
    /// An index into `ReplayedCache::header_variants`.
    variant_index: usize,
}

impl Request<'_> {
    pub fn build_headers(&self) -> Result<HeaderMap> {
        let mut headers = self.cache.header_variants[self.variant_index].clone();
        if let Some(host) = self.host {
            headers.insert(header::HOST, HeaderValue::from_str(host.as_str())?);
        }
        Ok(headers)
    }

    pub fn format_url(&self) -> String {
        match self.host {
            Some(host) => format!("{} (Host: {host})", self.uri),
            None => self.uri.to_string(),
        }
    }

    /// Returns a hash that is equal for requests with the same URL and headers.
    fn compute_digest(&self) -> Result<u128> {
        let mut headers = self.build_headers()?;
        let default_host = self.uri.authority().map_or("", Authority::as_str);
        headers.entry(header::HOST).or_insert(HeaderValue::from_str(default_host)?);
        let mut lines: Vec<_> = headers.iter().map(|(name, value)| format!("{name}: {value:?}")).collect();
        lines.sort();
        Ok(xxhash_rust::xxh3::xxh3_128(format!("{} {lines:?}", self.uri).as_bytes()))
    }
}

/// An id that a route names, as a request for the first header variant.
struct Candidate<'a> {
    id: &'a str,
    request: Request<'a>,
    is_catch_all: bool,
}

/// Returns the requests for those of `ids` that belong to `application`, in order.
pub fn select_requests<'a>(
    job: &Job,
    application: &'a Application,
    ids: &[PlannedId<'a>],
    options: &ReplayOptions,
    report: &mut ReplayReport,
) -> Result<Vec<Request<'a>>> {
    let mut router = Router::new(job);
    let mut candidates = Vec::new();
    for planned in ids {
        let Some(cache) = application.caches.iter().find(|cache| cache.cache_index == planned.cache_index) else {
            continue;
        };
        match build_candidate(application, cache, planned.id, &mut router) {
            Ok(candidate) => candidates.push(candidate),
            Err(outcome) => report.add_outcomes(outcome, cache.header_variants.len()),
        }
    }
    for cache in &application.caches {
        let is_in_cache = |candidate: &Candidate| candidate.request.cache.cache_index == cache.cache_index;
        let name = &job.caches[cache.cache_index].name;
        let cache_candidates: Vec<_> = candidates.iter().filter(|candidate| is_in_cache(candidate)).collect();
        let has_host = cache_candidates.iter().any(|candidate| candidate.request.host.is_some());
        if !cache.config.hosts.is_empty() && !cache_candidates.is_empty() && !has_host {
            report.warnings.push(format!(
                "cache `{name}`: no planned URL was logged with a host in `replay.hosts`; if the logs have no host, \
                 set `Host` in `replay.headers`"
            ));
        }
        if !options.are_ids_repeated {
            let rare_ids = find_rare_ids(job, name, &cache_candidates)?;
            candidates.retain(|candidate| !is_in_cache(candidate) || !rare_ids.contains(candidate.id));
            report.add_outcomes(ReplayOutcome::RequestedOnce, rare_ids.len() * cache.header_variants.len());
        }
    }
    expand_variants(&candidates, report)
}

/// Matches `id` against the current routes, which may be narrower than those that the plan was built with.
fn build_candidate<'a>(
    application: &Application,
    cache: &'a ReplayedCache,
    id: &'a str,
    router: &mut Router,
) -> Result<Candidate<'a>, ReplayOutcome> {
    let url_id = UrlId::parse(id).ok_or(ReplayOutcome::Invalid)?;
    let pattern = router.find_url_pattern(cache.cache_index, &url_id).ok_or(ReplayOutcome::Invalid)?;
    let host = cache.config.find_host(url_id.host.as_bytes());
    if safety::is_ambiguous_target(&url_id) || (host.is_none() && !url_id.host.is_empty()) {
        return Err(ReplayOutcome::Invalid);
    }
    let is_catch_all = pattern.is_catch_all();
    if is_catch_all && safety::is_sensitive_target(&url_id) {
        return Err(ReplayOutcome::Sensitive);
    }
    // The target starts with `/`, so it cannot extend the authority.
    let url = format!("{}{}", application.get_url_prefix(), utf8_percent_encode(url_id.target, TARGET_ESCAPES));
    let uri = url.parse().map_err(|_| ReplayOutcome::Invalid)?;
    Ok(Candidate { id, request: Request { cache, uri, host, variant_index: 0 }, is_catch_all })
}

/// Returns the ids under a catch-all route that have fewer than [`MIN_CATCH_ALL_HITS`] in all stored periods.
fn find_rare_ids<'a>(job: &Job, cache_name: &str, candidates: &[&Candidate<'a>]) -> Result<HashSet<&'a str>> {
    let catch_all_candidates = candidates.iter().filter(|candidate| candidate.is_catch_all);
    let initial_hits: HashMap<&str, i64> = catch_all_candidates.map(|candidate| (candidate.id, 0)).collect();
    if initial_hits.is_empty() {
        return Ok(HashSet::default());
    }
    let store = Store::open(&job.store)?;
    store.read_with_retry(|manifest| {
        let mut hits_by_id = initial_hits.clone();
        for counts in manifest.counts.iter().rev().filter(|counts| counts.cache == cache_name) {
            let mut reader = CountReader::new(&store, &counts.file)?;
            while !hits_by_id.is_empty() && reader.advance()? {
                let id = String::from_utf8_lossy(reader.id());
                let Some(hits) = hits_by_id.get_mut(&*id) else { continue };
                *hits += reader.count().hits;
                if *hits >= MIN_CATCH_ALL_HITS {
                    hits_by_id.remove(&*id);
                }
            }
        }
        Ok(hits_by_id.into_keys().collect())
    })
}

fn expand_variants<'a>(candidates: &[Candidate<'a>], report: &mut ReplayReport) -> Result<Vec<Request<'a>>> {
    let mut digests = HashSet::default();
    let mut requests = Vec::new();
    for candidate in candidates {
        for variant_index in 0..candidate.request.cache.header_variants.len() {
            let request = Request { variant_index, ..candidate.request.clone() };
            if digests.insert(request.compute_digest()?) {
                requests.push(request);
            } else {
                report.add_outcomes(ReplayOutcome::Duplicate, 1);
            }
        }
    }
    Ok(requests)
}
