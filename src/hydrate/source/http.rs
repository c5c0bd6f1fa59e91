//! Reads each id's value from the API in a cache's `http`.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode, utf8_percent_encode};
use ureq::http::{HeaderValue, Uri, header};

use super::{FetchRequest, FetchResult, RequestedId, ResultTooLarge, RowSource, SourceData, compute_digest};
use crate::common::error::{ErrorKind, build_error};
use crate::common::http_client::{HttpClient, TARGET_ESCAPES, has_dot_segment, parse_retry_after, read_body};
use crate::common::retry::RetryPolicy;
use crate::config::template::{Builtin, Template, TemplatePart};
use crate::config::{CacheConfig, Encoding, EntryConfig, HttpConfig, HttpEndpoint, Job};
use crate::encode::{TemplateContext, Value};

/// Everything but RFC 3986's unreserved characters.
const PARAMETER_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// The body limit, unless `load.max_value` is larger. A value can be a small part of its response.
const MAX_BODY_BYTES: u64 = 8 * bytesize::MIB;

pub struct HttpSource<'a> {
    job: &'a Job,
    endpoint: HttpEndpoint,
    client: HttpClient,
    retry_policy: RetryPolicy,
}

enum ApiResponse {
    Body {
        media_type: String,
        bytes: Vec<u8>,
    },
    NotFound,
    /// The API rejected the id, or has no usable body for it.
    Unusable,
}

impl<'a> HttpSource<'a> {
    pub fn new(job: &'a Job, cache: &CacheConfig, config: &HttpConfig) -> Result<HttpSource<'a>> {
        let mut endpoint = config.resolve_endpoint(&cache.parameters)?;
        // A response from an intermediate cache would make the second read prove nothing.
        endpoint.headers.entry(header::CACHE_CONTROL).or_insert(HeaderValue::from_static("no-cache"));
        let client = HttpClient::new(&endpoint.scheme, config.timeout, 1);
        Ok(HttpSource { job, endpoint, client, retry_policy: RetryPolicy::new(job.load.retry_timeout) })
    }

    /// Returns `None` if a parameter would make the URL name another resource.
    fn render_uri(&self, context: TemplateContext) -> Result<Option<Uri>> {
        let mut target = String::new();
        for part in &self.endpoint.target.parts {
            if let TemplatePart::Literal(text) = part {
                target.extend(utf8_percent_encode(text, TARGET_ESCAPES));
                continue;
            }
            let is_in_path = !target.contains('?');
            match context.render_key(&Template { parts: vec![part.clone()] })? {
                Some(value) if !(is_in_path && value.is_empty()) => {
                    target.extend(percent_encode(&value, PARAMETER_ESCAPES));
                }
                _ => return Ok(None),
            }
        }
        if has_dot_segment(target.split('?').next().unwrap_or_default()) {
            return Ok(None);
        }
        Ok(Some(format!("{}{target}", self.endpoint.origin).parse().context("`http.url` is not a valid URL")?))
    }

    fn send_request(&self, uri: &Uri) -> Result<ApiResponse> {
        let response = self.client.send_get(uri, &self.endpoint.headers);
        let mut response = response.map_err(|error| ErrorKind::Transient.wrap_error(error))?;
        let body = read_body(&mut response, MAX_BODY_BYTES.max(self.job.load.max_value_bytes));
        let body = body.map_err(|error| ErrorKind::Transient.wrap_error(error))?;
        let status = response.status();
        match (status.as_u16(), body) {
            (200, Some(bytes)) => {
                let media_type = response.body().mime_type().unwrap_or_default().trim().to_lowercase();
                Ok(ApiResponse::Body { media_type, bytes })
            }
            (404 | 410, _) => Ok(ApiResponse::NotFound),
            (200..=299 | 400 | 414 | 422, _) => Ok(ApiResponse::Unusable),
            (408 | 429 | 500..=599, _) => {
                let delay = parse_retry_after(response.headers()).unwrap_or_default();
                if delay > self.retry_policy.timeout {
                    bail!("status {status} with Retry-After {} s, which exceeds `load.retry`", delay.as_secs());
                }
                self.retry_policy.stop_flag.sleep(delay)?;
                Err(build_error!(Transient, "status {status}"))
            }
            (300..=399, _) => bail!("status {status}: redirects are not followed, so set `http.url` to the final URL"),
            _ => bail!("status {status}: check `http.url` and `http.headers`"),
        }
    }

    fn fetch_data(&self, cache: &CacheConfig, context: TemplateContext) -> Result<SourceData> {
        let Some(uri) = self.render_uri(context)? else { return Ok(SourceData::Invalid) };
        Ok(match self.retry_policy.run_with_retry("HTTP request", || self.send_request(&uri))? {
            ApiResponse::Body { media_type, bytes } => self.decode_body(cache, &media_type, bytes),
            ApiResponse::NotFound => SourceData::Absent,
            ApiResponse::Unusable => SourceData::Invalid,
        })
    }

    fn fetch_result(&self, cache: &CacheConfig, id: &RequestedId) -> Result<FetchResult> {
        let context = TemplateContext {
            parameters: &cache.parameters,
            parameter_values: id.parameters,
            rows: &[],
            now_ms: 0,
            deadline_ms: 0,
            timezone: self.job.timezone,
        };
        let describe_error = || format!("cannot read cache `{}` from {}", cache.name, self.endpoint.origin);
        let data = self.fetch_data(cache, context).with_context(describe_error)?;
        Ok(FetchResult { digest: compute_data_digest(cache, context, &data), data, key: None })
    }

    fn decode_body(&self, cache: &CacheConfig, media_type: &str, bytes: Vec<u8>) -> SourceData {
        let is_json = media_type.ends_with("/json") || media_type.ends_with("+json");
        if is_json || !cache.entries.iter().all(can_store_bytes) {
            return match Value::from_json(&bytes) {
                Some(Value::List(rows)) if cache.is_list => SourceData::Rows(rows),
                Some(row) => SourceData::Rows(vec![row]),
                None => SourceData::Failed(format!("the `{media_type}` body from `http.url` is not valid JSON")),
            };
        }
        // A login or maintenance page must not become the value of every key.
        let accepted_types = self.endpoint.headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
        if media_type == "text/html" && !accepted_types.is_some_and(|types| types.contains(media_type)) {
            let reason = r#"`http.url` returned HTML: to store it, set Accept = "text/html" in `http.headers`"#;
            return SourceData::Failed(reason.into());
        }
        SourceData::Encoded { bytes, rows: Vec::new() }
    }
}

impl RowSource for HttpSource<'_> {
    fn fetch_rows(&mut self, request: FetchRequest) -> Result<Vec<FetchResult>> {
        let mut results = Vec::new();
        let mut size_bytes = 0;
        for id in request.ids {
            if size_bytes > request.max_result_bytes {
                bail!(ResultTooLarge);
            }
            let result = self.fetch_result(request.cache, id)?;
            size_bytes += match &result.data {
                SourceData::Encoded { bytes, .. } => bytes.len(),
                data => data.estimate_size(),
            };
            results.push(result);
        }
        Ok(results)
    }

    /// Holds one body at a time.
    fn fetch_digests(&mut self, request: FetchRequest) -> Result<Vec<u64>> {
        request.ids.iter().map(|id| Ok(self.fetch_result(request.cache, id)?.digest)).collect()
    }

    fn disable_retries(&mut self) {
        self.retry_policy.timeout = Duration::ZERO;
    }
}

/// Whether `entry` has the default `value` and `encoding`, which need no parsed body.
fn can_store_bytes(entry: &EntryConfig) -> bool {
    let is_whole_row = entry.value.get_sole_placeholder().is_some_and(|placeholder| {
        placeholder.filters.is_empty() && matches!(Builtin::from_name(&placeholder.name), Some(Builtin::Row))
    });
    is_whole_row && entry.encoding == Encoding::Json
}

/// Hashes only the members that the entries read, because a response often has a request id or a duration too.
fn compute_data_digest(cache: &CacheConfig, context: TemplateContext, data: &SourceData) -> u64 {
    match data {
        SourceData::Rows(rows) => {
            let context = TemplateContext { rows, ..context };
            // A template that fails here fails again when the entry is built, which reports the error.
            let render_entry =
                |entry: &EntryConfig| (context.render_key(&entry.key).ok(), context.render_value(&entry.value).ok());
            compute_digest(cache.entries.iter().map(render_entry).collect::<Vec<_>>())
        }
        SourceData::Encoded { bytes, .. } => compute_digest(bytes),
        other => compute_digest(std::mem::discriminant(other)),
    }
}
