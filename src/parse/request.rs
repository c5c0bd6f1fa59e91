//! Splits request lines and URLs into their components, without decoding them.

use bstr::ByteSlice;

use super::conventions::UrlEncoding;
use super::text_search::{COLOR_CODE, HTTP_METHODS, is_http_method};
use crate::common::byte_search::find_first_byte;
use crate::common::event::Event;

/// The path parameter in which servlet containers put a session id.
const SESSION_PARAMETER: &[u8] = b";jsessionid=";

#[derive(Clone, Copy, PartialEq)]
pub enum TargetPolicy {
    KeepAll,
    /// Removes a session id and a fragment with parameters. Servers ignore both when they route a request.
    StripCredentials,
}

/// The components of a request, still escaped. An absent component is empty.
pub struct RawRequest<'a> {
    pub method: &'a [u8],
    pub host: &'a [u8],
    pub target: &'a [u8],
    pub query: &'a [u8],
}

#[derive(Default)]
pub struct RequestLine<'a> {
    pub method: &'a [u8],
    /// Can contain spaces.
    pub target: &'a [u8],
}

struct Url<'a> {
    /// Without credentials.
    host: &'a [u8],
    path: &'a [u8],
}

impl RawRequest<'_> {
    /// Moves a query or a host in `target` to its own field, which leaves the path.
    #[inline(always)]
    pub fn split_target(&mut self, policy: TargetPolicy) {
        let is_path = self.target.first().is_none_or(|&first| first == b'/');
        if !is_path {
            self.split_embedded_request_line();
        }
        if let Some(index) = find_first_byte(*b"?;#", self.target) {
            if self.target[index] == b'?' {
                self.query = &self.target[index + 1..];
                self.target = &self.target[..index];
            } else {
                self.split_target_with_suffix(policy);
            }
        }
        if !self.query.is_empty() && policy == TargetPolicy::StripCredentials {
            self.query = strip_fragment(self.query);
        }
        if !is_path && let Some(url) = split_url(self.target) {
            self.host = url.host;
            self.target = url.path;
        }
    }

    /// A column that is named like a URL can hold the entire request line.
    fn split_embedded_request_line(&mut self) {
        if let Some(line) = split_request_line(self.target)
            && HTTP_METHODS.split('|').any(|method| method.as_bytes() == line.method)
        {
            self.method = line.method;
            self.target = line.target;
        }
    }

    /// Splits a target whose path is followed by a parameter or a fragment.
    #[cold]
    fn split_target_with_suffix(&mut self, policy: TargetPolicy) {
        if let Some((path, query)) = self.target.split_once_str("?") {
            self.target = path;
            self.query = query;
        }
        if policy == TargetPolicy::StripCredentials {
            let path = strip_fragment(self.target);
            let mut windows = path.windows(SESSION_PARAMETER.len());
            let session_index = windows.position(|window| window.eq_ignore_ascii_case(SESSION_PARAMETER));
            // In an earlier segment, the session id is masked when the event is stored.
            self.target = &path[..session_index.filter(|&index| !path[index..].contains(&b'/')).unwrap_or(path.len())];
        }
    }
}

/// Keeps a `#` that no parameter follows, as in `/tag/c#`.
#[inline(always)]
fn strip_fragment(text: &[u8]) -> &[u8] {
    match find_first_byte(*b"#", text) {
        Some(index) if text[index..].contains(&b'=') => &text[..index],
        _ => text,
    }
}

/// Converts the path and the query of `event` from the log's `encoding` to the one that the client sent.
#[inline(never)]
pub fn restore_url_encoding(event: &mut Event, encoding: UrlEncoding) {
    if encoding == UrlEncoding::Double {
        for text in [&mut event.path, &mut event.query].into_iter().filter(|text| text.contains(&b'%')) {
            *text = text.replace("%25", "%").into();
        }
    } else if event.path.find_byteset(b"%?#").is_some() {
        event.path = event.path.replace("%", "%25").replace("?", "%3F").replace("#", "%23").into();
    }
}

/// Returns `None` if `line` does not start with a method, as when a client sends a TLS handshake to an HTTP port.
#[inline(always)]
pub fn split_request_line(line: &[u8]) -> Option<RequestLine<'_>> {
    let is_method_byte = |byte: &u8| byte.is_ascii_alphabetic() || *byte == b'_';
    let method_length =
        if line.starts_with(b"GET ") { "GET".len() } else { line.iter().position(|byte| !is_method_byte(byte))? };
    let [b' ', rest @ ..] = &line[method_length..] else {
        // Envoy and AWS load balancers log a connection without a request this way.
        return if line == b"- - -" { Some(RequestLine::default()) } else { split_colored_request_line(line) };
    };
    let target = match rest {
        [target @ .., b' ', b'H', b'T', b'T', b'P', b'/', _, b'.', _] => target,
        _ => extract_unversioned_target(&line[..method_length], rest),
    };
    (method_length > 0).then_some(RequestLine { method: &line[..method_length], target })
}

/// A client of Redis, mail or FTP that reaches an HTTP port sends arguments that can be credentials. They are no target.
fn extract_unversioned_target<'a>(method: &[u8], rest: &'a [u8]) -> &'a [u8] {
    if let Some(index) = rest.rfind(" HTTP") {
        return &rest[..index];
    }
    let is_http = rest.starts_with(b"/") || rest.starts_with(b"http") || is_http_method(method);
    if is_http { rest } else { &[] }
}

/// Development servers color a request line by its status, so a sample need not contain a color code.
#[cold]
fn split_colored_request_line(line: &[u8]) -> Option<RequestLine<'_>> {
    let text = COLOR_CODE.split(line).find(|text| !text.is_empty()).filter(|text| text.len() < line.len())?;
    split_request_line(text)
}

/// Accepts a URL without a scheme, as nginx's `$host$request_uri` produces, and one with JSON-escaped slashes.
fn split_url(url: &[u8]) -> Option<Url<'_>> {
    let scheme_split = url.split_once_str("://").or_else(|| url.split_once_str(r":\/\/"));
    let scheme_split = scheme_split.filter(|(scheme, _)| scheme.iter().all(u8::is_ascii_alphanumeric));
    let rest = match scheme_split {
        Some((_, rest)) => rest,
        None if url.contains(&b'/') && !url.starts_with(b"\\") => url,
        None => return None,
    };
    let (authority, path) = rest.find_byteset(b"/\\").map_or((rest, &b"/"[..]), |index| rest.split_at(index));
    let is_host = scheme_split.is_some() || authority.find_byteset(b".:").is_some() || authority == b"localhost";
    let host = authority.rsplit_str("@").next()?;
    is_host.then_some(Url { host, path })
}

/// Leaves an IPv6 address without brackets unchanged.
#[inline]
pub fn strip_port(host: &[u8]) -> &[u8] {
    match host.iter().rposition(|byte| !byte.is_ascii_digit()) {
        Some(index) if host[index] == b':' && (host[0] == b'[' || !host[..index].contains(&b':')) => &host[..index],
        _ => host,
    }
}
