//! The server behind one `replay.url`, and the caches that are warmed through it.

use anyhow::Result;
use ureq::http::{HeaderMap, HeaderValue, header};
use url::Url;

use super::pacer::PacerLimits;
use crate::common::http_client::HttpClient;
use crate::config::{Job, ReplayConfig};

/// What current browsers send, because a page that varies by this header is cached under its exact value.
const DEFAULT_ACCEPT_ENCODING: &str = "gzip, deflate, br, zstd";
const DEFAULT_RATE: f64 = 10.0;
/// Applies unless `replay.rate` is set. A request in flight holds a worker and a core, so live requests can queue behind
/// it. The rise in their p99 follows the fraction of the time that this lasts, and a fixed rate does not bound that.
const DEFAULT_DUTY_CYCLE: f64 = 0.1;

pub struct Application<'job> {
    pub base_url: Url,
    pub caches: Vec<ReplayedCache<'job>>,
}

pub struct ReplayedCache<'job> {
    /// An index into `Job::caches`.
    pub cache_index: usize,
    pub config: &'job ReplayConfig,
    pub header_variants: Vec<HeaderMap>,
    pub client: HttpClient,
}

impl<'job> Application<'job> {
    pub fn resolve_applications(job: &'job Job) -> Result<Vec<Application<'job>>> {
        let mut applications: Vec<Application> = Vec::new();
        for (cache_index, cache) in job.caches.iter().enumerate() {
            let Some(config) = &cache.replay else { continue };
            let base_url = config.resolve_url()?;
            let mut header_variants = config.headers.resolve_variants("replay.headers")?;
            for headers in &mut header_variants {
                headers.entry(header::ACCEPT_ENCODING).or_insert(HeaderValue::from_static(DEFAULT_ACCEPT_ENCODING));
            }
            let client = HttpClient::new(base_url.scheme(), config.timeout, config.concurrency);
            let cache = ReplayedCache { cache_index, config, header_variants, client };
            match applications.iter_mut().find(|application| application.base_url == base_url) {
                Some(application) => application.caches.push(cache),
                None => applications.push(Application { base_url, caches: vec![cache] }),
            }
        }
        Ok(applications)
    }

    /// Returns the base URL without a trailing slash.
    pub fn get_url_prefix(&self) -> &str {
        self.base_url.as_str().trim_end_matches('/')
    }

    /// Returns the lowest of each limit among the caches, which share it.
    pub fn get_limits(&self) -> PacerLimits {
        let configs = self.caches.iter().map(|cache| cache.config);
        PacerLimits {
            rate: configs.clone().map(|config| config.rate.unwrap_or(DEFAULT_RATE)).fold(f64::INFINITY, f64::min),
            concurrency: configs.clone().map(|config| config.concurrency).min().unwrap_or(1),
            duty_cycle: configs.clone().any(|config| config.rate.is_none()).then_some(DEFAULT_DUTY_CYCLE),
        }
    }
}
