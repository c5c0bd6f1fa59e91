//! Sends one request, and classifies its response.

use std::time::{Duration, Instant};

use anyhow::Result;
use ureq::http::{HeaderMap, StatusCode, header};

use super::ReplayOutcome;
use super::selection::Request;
use crate::common::error::format_error;
use crate::common::http_client::{parse_retry_after, read_body};

const MAX_BODY_BYTES: u64 = 8 * bytesize::MIB;
/// The pause after a 429 without `Retry-After`.
const DEFAULT_RETRY_DELAY: Duration = Duration::from_secs(1);
/// `Vary` values that need no entry in `replay.headers`: a replay warms the pages of clients that omit these headers.
const OPTIONAL_HEADERS: [&str; 5] = ["cookie", "authorization", "origin", "host", "*"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CacheStatus {
    Hit,
    Miss,
}

pub struct ResponseSummary {
    pub outcome: ReplayOutcome,
    /// The status or the connection error, for messages.
    pub description: String,
    pub latency: Duration,
    pub body_bytes: u64,
    /// Set if the server asked for a pause.
    pub retry_delay: Option<Duration>,
    pub cache_status: Option<CacheStatus>,
    /// The names in `Vary` that the request did not have.
    pub missing_vary_headers: Vec<String>,
}

pub fn send_request(request: &Request) -> ResponseSummary {
    let start_time = Instant::now();
    try_send_request(request, start_time).unwrap_or_else(|error| ResponseSummary {
        outcome: ReplayOutcome::ConnectionError,
        description: format_error(&error),
        latency: start_time.elapsed(),
        body_bytes: 0,
        retry_delay: None,
        cache_status: None,
        missing_vary_headers: Vec::new(),
    })
}

fn try_send_request(request: &Request, start_time: Instant) -> Result<ResponseSummary> {
    let request_headers = request.build_headers()?;
    let mut response = request.cache.client.send_get(&request.uri, &request_headers)?;
    // The body is read, because an application may cache a page only after it has sent all of it.
    let body = read_body(&mut response, MAX_BODY_BYTES)?;
    let status = response.status();
    let outcome = match status.as_u16() {
        200..=299 | 304 if body.is_none() => ReplayOutcome::TooLarge,
        200..=299 | 304 => ReplayOutcome::Fetched,
        300..=399 => ReplayOutcome::Redirected,
        429 => ReplayOutcome::Throttled,
        400..=499 => ReplayOutcome::ClientError,
        _ => ReplayOutcome::ServerError,
    };
    let retry_delay = match parse_retry_after(response.headers()) {
        None if status == StatusCode::TOO_MANY_REQUESTS => Some(DEFAULT_RETRY_DELAY),
        delay => delay.filter(|_| outcome.is_failure()),
    };
    Ok(ResponseSummary {
        outcome,
        description: format!("status {status}"),
        latency: start_time.elapsed(),
        body_bytes: body.map_or(MAX_BODY_BYTES, |body| body.len() as u64),
        retry_delay,
        cache_status: parse_cache_status(response.headers()),
        missing_vary_headers: find_missing_vary_headers(&request_headers, response.headers()),
    })
}

/// Reads headers such as `X-Cache`, `X-Cache-Status` and `Cache-Status`, and `Age`. A hit in any layer is a hit.
fn parse_cache_status(headers: &HeaderMap) -> Option<CacheStatus> {
    let mut status = None;
    for (name, value) in headers {
        let value = value.to_str().unwrap_or_default().to_ascii_lowercase();
        if name == header::AGE && value.parse().is_ok_and(|seconds: u64| seconds > 0) {
            return Some(CacheStatus::Hit);
        }
        if !name.as_str().ends_with("cache") && !name.as_str().ends_with("cache-status") {
            continue;
        }
        for word in value.split(|character: char| !character.is_ascii_alphabetic()) {
            match word {
                "hit" => return Some(CacheStatus::Hit),
                "miss" | "bypass" => status = Some(CacheStatus::Miss),
                _ => {}
            }
        }
    }
    status
}

fn find_missing_vary_headers(request_headers: &HeaderMap, response_headers: &HeaderMap) -> Vec<String> {
    let lists = response_headers.get_all(header::VARY).iter().filter_map(|value| value.to_str().ok());
    let names = lists.flat_map(|list| list.split(',')).map(|name| name.trim().to_ascii_lowercase());
    let is_required = |name: &String| !name.is_empty() && !OPTIONAL_HEADERS.contains(&name.as_str());
    names.filter(is_required).filter(|name| !request_headers.contains_key(name)).collect()
}
