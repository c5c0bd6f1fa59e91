//! Matches a request's method, path and query against one pattern.

use bstr::ByteSlice;

use super::path_syntax::PathSyntax;
use super::query_string::split_query;
use super::segment::{ParameterIndex, ParameterValues, SegmentMatcher};
use crate::common::byte_search::{are_bytes_equal, find_first_byte, strip_prefix_bytes};
use crate::common::event::Event;
use crate::common::secret_mask::{MASK, mask_path};
use crate::config::CacheConfig;
use crate::config::pattern::{ParameterType, Pattern, PatternToken};

/// Why a request does not match a pattern. Of the mismatches of a command's keys, `explain` reports the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mismatch {
    InvalidDefault,
    InvalidQueryParameter,
    MissingQueryParameter,
    InvalidSegment,
    Method,
    LiteralSegment,
    TooManySegments,
    TooFewSegments,
}

impl Mismatch {
    pub fn get_description(self) -> &'static str {
        match self {
            Mismatch::InvalidDefault => "a value in `defaults` is not valid for its parameter's type",
            Mismatch::InvalidQueryParameter => "a query parameter does not fit its pattern or type",
            Mismatch::MissingQueryParameter => "a query parameter is missing",
            Mismatch::InvalidSegment => "a segment does not fit its pattern or type",
            Mismatch::Method => "the method differs",
            Mismatch::LiteralSegment => "the path differs",
            Mismatch::TooManySegments => "the path has more segments than the pattern",
            Mismatch::TooFewSegments => "the path has fewer segments than the pattern",
        }
    }
}

#[derive(Clone)]
pub struct RequestMatcher {
    pub syntax: PathSyntax,
    /// Empty if every method matches.
    methods: Vec<Vec<u8>>,
    prefix: LiteralPrefix,
    segments: Vec<SegmentMatcher>,
    /// For each of `segments`, text that matches it and that is masked if any such text is.
    example_segments: Vec<Vec<u8>>,
    allows_trailing_segments: bool,
    /// Captures the trailing segments.
    rest_parameter: Option<ParameterIndex>,
    query: Vec<QueryMatcher>,
    defaults: Vec<ParameterDefault>,
}

/// A pattern's leading literal segments with their separators, so that one comparison matches them all.
#[derive(Clone, Default)]
struct LiteralPrefix {
    text: Vec<u8>,
    segment_count: usize,
}

#[derive(Clone)]
struct QueryMatcher {
    name: Vec<u8>,
    value: SegmentMatcher,
}

#[derive(Clone)]
struct ParameterDefault {
    parameter: ParameterIndex,
    value: Vec<u8>,
    /// If false, the default applies to every request that matches the pattern.
    is_in_pattern: bool,
}

impl LiteralPrefix {
    fn new(segments: &[SegmentMatcher], separator: u8) -> LiteralPrefix {
        let mut prefix = LiteralPrefix::default();
        // No separator follows the last segment.
        for segment in &segments[..segments.len() - 1] {
            let SegmentMatcher::Literal(text) = segment else { break };
            if text.contains(&b'%') || text.contains(&separator) {
                break;
            }
            prefix.text.extend(text);
            prefix.text.push(separator);
            prefix.segment_count += 1;
        }
        prefix
    }
}

impl RequestMatcher {
    pub fn new(pattern: &Pattern, cache: &CacheConfig) -> RequestMatcher {
        let syntax = if pattern.is_redis_key { PathSyntax::KeyList } else { PathSyntax::Url };
        let segments: Vec<_> = pattern.segments.iter().map(|tokens| SegmentMatcher::new(tokens, cache)).collect();
        let query = pattern.query.iter().map(|(name, tokens)| QueryMatcher {
            name: name.clone().into_bytes(),
            value: SegmentMatcher::new(tokens, cache),
        });
        let rest_parameter_index = pattern.rest_parameter.as_ref().and_then(|name| cache.find_parameter_index(name));
        RequestMatcher {
            syntax,
            methods: pattern.methods.iter().map(|method| method.clone().into_bytes()).collect(),
            prefix: LiteralPrefix::new(&segments, syntax.get_segment_separator()),
            segments,
            example_segments: pattern.segments.iter().map(|tokens| create_example_segment(tokens)).collect(),
            allows_trailing_segments: pattern.has_trailing_wildcard,
            rest_parameter: rest_parameter_index.map(ParameterIndex),
            query: query.collect(),
            defaults: collect_defaults(pattern, cache),
        }
    }

    /// Returns a prefix of every matching `Event::path` that has no percent escape.
    pub fn get_path_prefix(&self) -> &[u8] {
        match self.syntax {
            PathSyntax::Url => &self.prefix.text,
            // The matching key need not be the first.
            PathSyntax::KeyList => &[],
        }
    }

    /// Writes the parameters to `values`. `path` is the URL path of `event`, or one of its keys.
    #[inline(always)]
    pub fn match_request(&self, event: &Event, path: &[u8], values: &mut ParameterValues) -> Result<(), Mismatch> {
        if !self.accepts_method(&event.method) {
            return Err(Mismatch::Method);
        }
        self.match_path(path, values)?;
        for matcher in &self.query {
            self.match_query_parameter(matcher, &event.query, values)?;
        }
        for default in &self.defaults {
            if !default.is_in_pattern {
                default.apply_default(values).ok_or(Mismatch::InvalidDefault)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn accepts_method(&self, actual: &[u8]) -> bool {
        for expected in &self.methods {
            // The exact comparison is the fast path.
            if are_bytes_equal(expected, actual) || expected.eq_ignore_ascii_case(actual) {
                return true;
            }
        }
        self.methods.is_empty()
    }

    /// Returns whether the masked `path` does not match, although a path that is masked in the same way does.
    pub fn is_hidden_by_mask(&self, event: &Event, path: &[u8], values: &mut ParameterValues) -> bool {
        let separator = self.syntax.get_segment_separator();
        let mut segments: Vec<&[u8]> = path.split(|&byte| byte == separator).collect();
        if self.match_request(event, path, values).is_ok() {
            return false;
        }
        for (segment, example) in segments.iter_mut().zip(&self.example_segments) {
            if *segment == MASK.as_bytes() {
                *segment = example;
            }
        }
        let example_path = segments.join(&separator);
        mask_path(&example_path) == path && self.match_request(event, &example_path, values).is_ok()
    }

    #[inline(always)]
    fn match_path(&self, path: &[u8], values: &mut ParameterValues) -> Result<(), Mismatch> {
        let separator = self.syntax.get_segment_separator();
        let (mut remainder, matchers) = match strip_prefix_bytes(path, &self.prefix.text) {
            Some(rest) => (Some(rest), &self.segments[self.prefix.segment_count..]),
            None if find_first_byte(*b"%", path).is_none() => return Err(Mismatch::LiteralSegment),
            // The prefix can still match after decoding.
            None => (Some(path), &self.segments[..]),
        };
        for matcher in matchers {
            let text = remainder.ok_or(Mismatch::TooFewSegments)?;
            let mut end = find_first_byte([separator, b'%'], text).unwrap_or(text.len());
            let is_match = if text.get(end) == Some(&b'%') {
                end = memchr::memchr(separator, text).unwrap_or(text.len());
                matcher.match_text(&values.decode_text(&text[..end]), values)
            } else {
                matcher.match_text(&text[..end], values)
            };
            if !is_match {
                let is_literal = matcher.get_parameters().is_empty();
                return Err(if is_literal { Mismatch::LiteralSegment } else { Mismatch::InvalidSegment });
            }
            remainder = text.get(end + 1..);
        }
        if let Some(parameter) = self.rest_parameter {
            let text = values.decode_text(remainder.ok_or(Mismatch::TooFewSegments)?);
            return values.set_value(parameter, &text).ok_or(Mismatch::InvalidSegment);
        }
        if remainder.is_some() && !self.allows_trailing_segments {
            return Err(Mismatch::TooManySegments);
        }
        Ok(())
    }

    #[inline(always)]
    fn match_query_parameter(
        &self,
        matcher: &QueryMatcher,
        query: &[u8],
        values: &mut ParameterValues,
    ) -> Result<(), Mismatch> {
        let value = split_query(query).find(|pair| pair.has_name(&matcher.name)).map(|pair| pair.value);
        let parameters = matcher.value.get_parameters();
        let is_match = match value {
            None | Some([]) if self.has_defaults(parameters) => {
                for default in parameters.iter().filter_map(|&parameter| self.find_default(parameter)) {
                    default.apply_default(values).ok_or(Mismatch::InvalidQueryParameter)?;
                }
                true
            }
            None => return Err(Mismatch::MissingQueryParameter),
            Some(value) if find_first_byte(*b"+%", value).is_none() => matcher.value.match_text(value, values),
            Some(value) => matcher.value.match_text(&values.decode_text(&value.replace("+", " ")), values),
        };
        is_match.ok_or(Mismatch::InvalidQueryParameter)
    }

    fn has_defaults(&self, parameters: &[ParameterIndex]) -> bool {
        !parameters.is_empty() && parameters.iter().all(|&parameter| self.find_default(parameter).is_some())
    }

    fn find_default(&self, parameter: ParameterIndex) -> Option<&ParameterDefault> {
        self.defaults.iter().find(|default| default.parameter == parameter)
    }
}

impl ParameterDefault {
    /// Returns false if the default is not valid for the parameter's type.
    #[inline(always)]
    fn apply_default(&self, values: &mut ParameterValues) -> bool {
        values.set_value(self.parameter, &self.value)
    }
}

/// Omits the defaults of parameters that come from `fields`, which `FieldReader` applies.
fn collect_defaults(pattern: &Pattern, cache: &CacheConfig) -> Vec<ParameterDefault> {
    let defaults = cache.defaults.iter().filter(|(name, _)| !cache.fields.contains_key(*name));
    let defaults = defaults.filter_map(|(name, value)| {
        Some(ParameterDefault {
            parameter: ParameterIndex(cache.find_parameter_index(name)?),
            value: value.clone().into_bytes(),
            is_in_pattern: pattern.iter_parameters().any(|(parameter_name, _)| parameter_name == name),
        })
    });
    defaults.collect()
}

fn create_example_segment(tokens: &[PatternToken]) -> Vec<u8> {
    let texts = tokens.iter().map(|token| match token {
        PatternToken::Literal(text) => text.as_str(),
        PatternToken::Parameter(_, ParameterType::Int) => "1234567890",
        PatternToken::Parameter(_, ParameterType::Uuid) => "67e55044-10b1-426f-9247-bb680e5fe0c8",
        PatternToken::Parameter(_, ParameterType::Text) | PatternToken::Wildcard => "9f86d081884c7d659a2feaa0c55ad015",
    });
    texts.collect::<String>().into_bytes()
}
