//! An HTTP client that connects only to the server in the request's URL.

use std::io::Read;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use chrono::{DateTime, Utc};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str};
use ureq::http::{HeaderMap, HeaderValue, Response, Uri, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::transport::DefaultConnector;
use ureq::{Agent, Body};

use super::caching_resolver::CachingResolver;

/// The product in the `User-Agent` of every request. The log parser skips the requests that have it.
pub const USER_AGENT_PRODUCT: &str = "preheat-warmer";

/// The bytes that cannot appear in a request target. Existing percent escapes are retained.
pub const TARGET_ESCAPES: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'<').add(b'>').add(b'`');

/// The system's root certificates, or those in `SSL_CERT_FILE`.
static ROOT_CERTIFICATES: LazyLock<RootCerts> = LazyLock::new(|| {
    let certificates = rustls_native_certs::load_native_certs().certs;
    let certificates: Vec<_> = certificates.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    RootCerts::new_with_certs(&certificates)
});

/// Reuses connections. It follows no redirect, uses no proxy and stores no cookie.
pub struct HttpClient(Agent);

impl HttpClient {
    /// `timeout` covers a whole request, including its response's body.
    pub fn new(scheme: &str, timeout: Duration, connection_count: usize) -> HttpClient {
        let mut config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            .timeout_global(Some(timeout))
            .max_idle_connections(connection_count)
            .max_idle_connections_per_host(connection_count);
        if scheme == "https" {
            let tls_config = TlsConfig::builder()
                .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
                .root_certs(ROOT_CERTIFICATES.clone());
            config = config.tls_config(tls_config.build());
        }
        HttpClient(Agent::with_parts(config.build(), DefaultConnector::default(), CachingResolver::default()))
    }

    /// A `User-Agent` in `headers` is followed by [`USER_AGENT_PRODUCT`].
    pub fn send_get(&self, uri: &Uri, headers: &HeaderMap) -> Result<Response<Body>, ureq::Error> {
        let mut user_agent = Vec::new();
        if let Some(configured) = headers.get(header::USER_AGENT) {
            user_agent.extend(configured.as_bytes());
            user_agent.push(b' ');
        }
        user_agent.extend(format!("{USER_AGENT_PRODUCT}/{}", env!("CARGO_PKG_VERSION")).bytes());
        let user_agent = HeaderValue::from_bytes(&user_agent).map_err(ureq::http::Error::from)?;

        let mut request = ureq::http::Request::get(uri).body(())?;
        *request.headers_mut() = headers.clone();
        request.headers_mut().insert(header::USER_AGENT, user_agent);
        self.0.run(request)
    }
}

/// Whether `path` has a `.` or `..` segment for a server that decodes it before normalizing it, as nginx does.
pub fn has_dot_segment(path: &str) -> bool {
    // Servlet containers ignore what follows `;` in a segment.
    let is_dot_segment = |segment: &str| matches!(segment.split(';').next(), Some("." | ".."));
    percent_decode_str(path).decode_utf8_lossy().split(['/', '\\']).any(is_dot_segment)
}

/// Returns the decompressed body, or `None` if it exceeds `max_bytes`.
pub fn read_body(response: &mut Response<Body>, max_bytes: u64) -> std::io::Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    response.body_mut().as_reader().take(max_bytes.saturating_add(1)).read_to_end(&mut body)?;
    Ok((body.len() as u64 <= max_bytes).then_some(body))
}

/// Returns the delay in a `Retry-After` header, which is a number of seconds or an HTTP date.
pub fn parse_retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let retry_time = DateTime::parse_from_rfc2822(text).ok()?;
    Some((retry_time.to_utc() - Utc::now()).to_std().unwrap_or_default())
}
