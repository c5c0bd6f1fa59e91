//! A cache's `http`: each id's value is the response of an API.

use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use ureq::http::HeaderMap;
use url::Position;

use super::headers::{HeadersConfig, RawHeadersConfig};
use super::parameters::has_parameter;
use super::{Parameter, RawCacheConfig};
use crate::common::error::usage_error;
use crate::config::deserializers::HumanDuration;
use crate::config::diagnostics::ConfigError;
use crate::config::secret::{Secret, parse_url};
use crate::config::template::Template;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `url`")]
pub(super) struct RawHttpConfig {
    url: Secret,
    #[serde(default)]
    headers: RawHeadersConfig,
    timeout: Option<HumanDuration>,
}

#[derive(Debug, Clone)]
pub struct HttpConfig {
    url: Secret,
    headers: HeadersConfig,
    pub timeout: Duration,
}

/// The settings of `http`, with their variables expanded.
pub struct HttpEndpoint {
    pub scheme: String,
    /// The scheme, host and port. It has no secret, so errors can name it.
    pub origin: String,
    /// The path and the query.
    pub target: Template,
    pub headers: HeaderMap,
}

impl RawHttpConfig {
    pub fn validate(self) -> Result<HttpConfig, ConfigError> {
        let headers = self.headers.validate()?;
        if headers.count_variants() > 1 {
            return Err(ConfigError::new("headers", "`http.headers` takes one value for each header"));
        }
        let timeout = self.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0);
        if timeout.is_zero() {
            return Err(ConfigError::new("timeout", "`http.timeout` must be greater than 0"));
        }
        Ok(HttpConfig { url: self.url, headers, timeout })
    }
}

pub(super) fn validate_single_source(cache: &RawCacheConfig) -> Result<(), ConfigError> {
    if cache.http.is_some() && (cache.sql.is_some() || cache.command.is_some()) {
        return Err(ConfigError::new("http", "`http` cannot be used with `sql` or `command`: a cache has one source"));
    }
    Ok(())
}

impl HttpConfig {
    /// Placeholders can read only `parameters`, and only after the origin, so that logged text never selects the server.
    pub fn resolve_endpoint(&self, parameters: &[Parameter]) -> Result<HttpEndpoint> {
        let text = self.url.expose_text("http.url")?;
        let text = text.trim();
        let Some((scheme, remainder)) = text.split_once("://") else {
            return Err(usage_error!("http.url has no scheme: expected a URL such as http://api/products/{{id}}"));
        };
        let (authority, target) = remainder.split_at(remainder.find(['/', '?']).unwrap_or(remainder.len()));
        if authority.contains(['{', '}']) {
            return Err(usage_error!("http.url can have placeholders only in its path and query"));
        }
        if authority.contains('@') {
            return Err(usage_error!("http.url cannot have credentials: set `Authorization` in `http.headers`"));
        }
        let url = parse_url("http.url", &format!("{scheme}://{authority}"), &["http", "https"])?;
        // The parser's message would quote the query, which can hold an API key.
        let Ok(target) = Template::try_from(format!("/{}", target.strip_prefix('/').unwrap_or(target))) else {
            return Err(usage_error!("http.url has an unmatched brace or an unknown filter"));
        };
        let is_parameter = |name: &str| has_parameter(parameters, name.strip_prefix("param.").unwrap_or(name));
        if let Some(name) = target.iter_placeholder_names().find(|name| !is_parameter(name)) {
            return Err(usage_error!("http.url: `{{{name}}}` is not a parameter of the cache"));
        }
        if let (None, Some(Parameter { name, .. })) = (target.iter_placeholder_names().next(), parameters.first()) {
            return Err(usage_error!("http.url uses no parameter: add `{{{name}}}` to its path or query"));
        }
        Ok(HttpEndpoint {
            scheme: url.scheme().into(),
            origin: url[..Position::BeforePath].into(),
            target,
            headers: self.headers.resolve_variants("http.headers")?.swap_remove(0),
        })
    }
}
