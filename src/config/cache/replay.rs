//! A cache's `replay`: its planned URLs are requested from the application, which fills its own cache.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use ureq::http::uri::Authority;
use url::Url;

use super::RawCacheConfig;
use super::headers::{HeadersConfig, RawHeadersConfig};
use crate::common::error::usage_error;
use crate::config::Job;
use crate::config::deserializers::{HumanDuration, deserialize_list};
use crate::config::diagnostics::ConfigError;
use crate::config::secret::{Secret, parse_url};

const RATE_RANGE: RangeInclusive<f64> = 0.01..=100_000.0;
const DEFAULT_CONCURRENCY: usize = 1;
const MAX_CONCURRENCY: usize = 64;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `url`")]
pub(super) struct RawReplayConfig {
    url: Secret,
    rate: Option<f64>,
    concurrency: Option<NonZeroUsize>,
    timeout: Option<HumanDuration>,
    #[serde(default)]
    headers: RawHeadersConfig,
    #[serde(default, deserialize_with = "deserialize_list")]
    hosts: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct ReplayConfig {
    url: Secret,
    /// The maximum number of requests per second. With `None`, the application's latency sets it.
    pub rate: Option<f64>,
    pub concurrency: usize,
    pub timeout: Duration,
    pub headers: HeadersConfig,
    /// The logged hosts that are sent as `Host`.
    pub hosts: Vec<Authority>,
}

impl RawReplayConfig {
    pub fn validate(self) -> Result<ReplayConfig, ConfigError> {
        let rate = self.rate;
        if rate.is_some_and(|rate| !RATE_RANGE.contains(&rate)) {
            let message = format!(
                "`replay.rate` must be from {} to {} requests per second",
                RATE_RANGE.start(),
                RATE_RANGE.end()
            );
            return Err(ConfigError::new("rate", message));
        }
        let concurrency = self.concurrency.map_or(DEFAULT_CONCURRENCY, NonZeroUsize::get);
        if concurrency > MAX_CONCURRENCY {
            let message = format!("`replay.concurrency` must be at most {MAX_CONCURRENCY}");
            return Err(ConfigError::new("concurrency", message));
        }
        let timeout = self.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0);
        if timeout.is_zero() {
            return Err(ConfigError::new("timeout", "`replay.timeout` must be greater than 0"));
        }
        let hosts = self.hosts.iter().map(|host| parse_host(host)).collect::<Result<_, _>>()?;
        Ok(ReplayConfig { url: self.url, rate, concurrency, timeout, headers: self.headers.validate()?, hosts })
    }
}

fn parse_host(text: &str) -> Result<Authority, ConfigError> {
    let authority = text.to_lowercase().parse().ok().filter(|_| !text.contains(['@', '*']));
    let message = r#"`replay.hosts` takes host names with an optional port, such as "www.example.com""#;
    authority.ok_or_else(|| ConfigError::new("hosts", message))
}

/// Checks the other settings of a cache that has `replay`.
pub(super) fn validate_replayed_cache(cache: &RawCacheConfig) -> Result<(), ConfigError> {
    let load_settings = [
        ("sql", cache.sql.is_some()),
        ("command", cache.command.is_some()),
        ("http", cache.http.is_some()),
        ("ids", cache.ids.is_some()),
        ("fields", !cache.fields.is_empty()),
        ("key", cache.key.is_some()),
        ("ttl", cache.ttl.is_some()),
        ("entry", !cache.entries.is_empty()),
        ("bloom", cache.bloom.is_some()),
        ("ranking", cache.ranking.is_some()),
    ];
    if let Some((name, _)) = load_settings.into_iter().find(|(_, is_set)| *is_set) {
        let message = format!(
            "`{name}` cannot be used with `replay`: the URLs come from `match`, and the application writes the entries"
        );
        return Err(ConfigError::new(name, message));
    }
    let is_get = |method: &String| method == "GET";
    for pattern in &cache.patterns {
        if pattern.is_redis_key || !(pattern.methods.is_empty() || pattern.methods.iter().any(is_get)) {
            let message = format!("`replay` needs a route for GET that starts with /, found `{}`", pattern.text);
            return Err(ConfigError::new("match", message));
        }
    }
    Ok(())
}

impl ReplayConfig {
    /// Returns the URL that each request's target is appended to.
    pub fn resolve_url(&self) -> Result<Url> {
        let text = self.url.expose_text("replay.url")?;
        if !text.contains("://") {
            return Err(usage_error!("replay.url has no scheme: expected a URL such as http://127.0.0.1:8000"));
        }
        let url = parse_url("replay.url", &text, &["http", "https"])?;
        if url.query().is_some() || url.fragment().is_some() {
            return Err(usage_error!("replay.url cannot have a query or a fragment"));
        }
        if !url.username().is_empty() || url.password().is_some() {
            return Err(usage_error!("replay.url cannot have credentials: set `Authorization` in `replay.headers`"));
        }
        Ok(url)
    }

    /// Returns the element of `hosts` with the name `logged_host`, which has no port.
    pub fn find_host(&self, logged_host: &[u8]) -> Option<&Authority> {
        self.hosts.iter().find(|host| host.host().as_bytes() == logged_host)
    }
}

impl Job {
    /// Returns the job with only the caches that have `replay`, or `None` if it has none.
    pub fn select_replayed_caches(&self) -> Option<Job> {
        let mut job = self.clone();
        job.caches.retain(|cache| cache.replay.is_some());
        (!job.caches.is_empty()).then_some(job)
    }

    /// Returns the job without the caches that have `replay`, or `None` if that removes every cache.
    pub fn select_loaded_caches(&self) -> Option<Job> {
        let mut job = self.clone();
        job.caches.retain(|cache| cache.replay.is_none());
        (!job.caches.is_empty() || self.caches.is_empty()).then_some(job)
    }
}
