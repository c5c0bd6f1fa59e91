//! Matches one path segment or query value, and captures the parameters in it.

use std::borrow::Cow;

use encoding_rs::Encoding;
use regex::bytes::Regex;

use super::id;
use crate::common::byte_search::are_bytes_equal;
use crate::common::secret_mask::MASK;
use crate::config::CacheConfig;
use crate::config::pattern::{ParameterType, PatternToken};

/// An index into a cache's parameters.
#[derive(Clone, Copy, PartialEq)]
pub struct ParameterIndex(pub usize);

/// The canonical values captured for a cache's parameters. The buffers are reused between events.
#[derive(Clone)]
pub struct ParameterValues {
    types: Vec<ParameterType>,
    values: Vec<Vec<u8>>,
    encoding: Option<&'static Encoding>,
}

impl ParameterValues {
    pub fn new(cache: &CacheConfig, encoding: Option<&'static Encoding>) -> ParameterValues {
        let types = cache.parameters.iter().map(|parameter| parameter.kind).collect();
        ParameterValues { types, values: vec![Vec::new(); cache.parameters.len()], encoding }
    }

    pub fn as_slice(&self) -> &[Vec<u8>] {
        &self.values
    }

    /// Returns false if `value` is not valid for the parameter's type.
    #[inline(always)]
    pub fn set_value(&mut self, parameter: ParameterIndex, value: &[u8]) -> bool {
        let parameter_type = self.types[parameter.0];
        let output = &mut self.values[parameter.0];
        output.clear();
        if parameter_type == ParameterType::Text && !value.is_ascii() && str::from_utf8(value).is_err() {
            return false;
        }
        id::append_canonical_value(parameter_type, value, output)
    }

    /// Percent-decodes `text` once. A site that logs in `logs.encoding` also encodes its URLs in it.
    pub fn decode_text<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        let bytes: Cow<[u8]> = percent_encoding::percent_decode(text).into();
        match self.encoding {
            Some(encoding) if str::from_utf8(&bytes).is_err() => {
                let (decoded, _) = encoding.decode_without_bom_handling(&bytes);
                decoded.into_owned().into_bytes().into()
            }
            _ => bytes,
        }
    }
}

#[derive(Clone)]
pub enum SegmentMatcher {
    Literal(Vec<u8>),
    Wildcard,
    Parameter(ParameterIndex),
    /// Several tokens. A regex matches them in linear time on any input.
    Composite {
        regex: Regex,
        parameters: Vec<ParameterIndex>,
    },
}

impl SegmentMatcher {
    pub fn new(tokens: &[PatternToken], cache: &CacheConfig) -> SegmentMatcher {
        match tokens {
            [] => SegmentMatcher::Literal(Vec::new()),
            [PatternToken::Literal(text)] => SegmentMatcher::Literal(text.clone().into_bytes()),
            [PatternToken::Wildcard] => SegmentMatcher::Wildcard,
            [PatternToken::Parameter(name, _)] => SegmentMatcher::Parameter(get_parameter_index(cache, name)),
            _ => SegmentMatcher::compile_composite(tokens, cache),
        }
    }

    fn compile_composite(tokens: &[PatternToken], cache: &CacheConfig) -> SegmentMatcher {
        let mut pattern = String::from("(?s)^");
        let mut parameters = Vec::new();
        for token in tokens {
            match token {
                PatternToken::Literal(text) => pattern += &regex::escape(text),
                PatternToken::Wildcard => pattern += "(?-u:.)*?",
                PatternToken::Parameter(name, parameter_type) => {
                    parameters.push(get_parameter_index(cache, name));
                    pattern += match parameter_type {
                        ParameterType::Text => "(.+?)",
                        ParameterType::Int => "([0-9]+)",
                        ParameterType::Uuid => "([0-9a-fA-F]{8}(?:-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12})",
                    };
                }
            }
        }
        pattern += "$";
        SegmentMatcher::Composite { regex: Regex::new(&pattern).expect("literals are escaped"), parameters }
    }

    pub fn get_parameters(&self) -> &[ParameterIndex] {
        match self {
            SegmentMatcher::Parameter(parameter) => std::slice::from_ref(parameter),
            SegmentMatcher::Composite { parameters, .. } => parameters,
            SegmentMatcher::Literal(_) | SegmentMatcher::Wildcard => &[],
        }
    }

    /// Returns whether the percent-decoded `text` matches, and writes its parameters to `values`. A mask is no id.
    #[inline(always)]
    pub fn match_text(&self, text: &[u8], values: &mut ParameterValues) -> bool {
        match self {
            SegmentMatcher::Literal(literal) => are_bytes_equal(literal, text),
            SegmentMatcher::Wildcard => true,
            SegmentMatcher::Parameter(parameter) => {
                !text.is_empty() && text != MASK.as_bytes() && values.set_value(*parameter, text)
            }
            SegmentMatcher::Composite { regex, parameters } => {
                let Some(groups) = regex.captures(text).filter(|_| text != MASK.as_bytes()) else { return false };
                for (index, &parameter) in parameters.iter().enumerate() {
                    if !values.set_value(parameter, &groups[index + 1]) {
                        return false;
                    }
                }
                true
            }
        }
    }
}

fn get_parameter_index(cache: &CacheConfig, name: &str) -> ParameterIndex {
    ParameterIndex(cache.find_parameter_index(name).expect("a cache's parameters include those of its patterns"))
}
