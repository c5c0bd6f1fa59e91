//! The syntax of a route, such as `GET /api/item?sku={id:int}`.

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

const MISPLACED_REST_PARAMETER: &str = "`{name:path}` is only valid as the whole last segment of a route's path";

/// The serialized names are part of the manifest and of stored digests.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ParameterType {
    #[default]
    Text,
    Int,
    Uuid,
}

#[derive(Debug, Clone, PartialEq)]
pub enum PatternToken {
    Literal(String),
    /// `{name:type}`.
    Parameter(String, ParameterType),
    /// `*`.
    Wildcard,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    /// The route as written in the job file.
    pub text: String,
    /// Empty if any method matches.
    pub methods: Vec<String>,
    /// Whether it matches a Redis key instead of a URL. Colons separate the segments of a key.
    pub is_redis_key: bool,
    pub segments: Vec<Vec<PatternToken>>,
    /// Whether the path ends in `**` or `{name:path}`.
    pub has_trailing_wildcard: bool,
    /// The name in `{name:path}`, which captures everything after `segments` and their separator.
    pub rest_parameter: Option<String>,
    /// The name of each query parameter, and the tokens of its value.
    pub query: Vec<(String, Vec<PatternToken>)>,
}

impl PatternToken {
    fn as_parameter(&self) -> Option<(&str, ParameterType)> {
        if let PatternToken::Parameter(name, kind) = self { Some((name, *kind)) } else { None }
    }
}

impl Pattern {
    /// Returns the name and the type of each captured parameter.
    pub fn iter_parameters(&self) -> impl Iterator<Item = (&str, ParameterType)> {
        let query_values = self.query.iter().map(|(_, tokens)| tokens);
        let path_parameters = self.segments.iter().flatten().filter_map(PatternToken::as_parameter);
        let rest_parameter = self.rest_parameter.as_deref().map(|name| (name, ParameterType::Text));
        path_parameters.chain(rest_parameter).chain(query_values.flatten().filter_map(PatternToken::as_parameter))
    }

    /// Whether the path accepts segments that the route does not name: `*`, `**` or `{name:path}`.
    pub fn is_catch_all(&self) -> bool {
        self.has_trailing_wildcard || self.segments.iter().any(|tokens| tokens[..] == [PatternToken::Wildcard])
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Pattern, String> {
        // The route comes last, because diagnostics redact everything after `://`.
        parse_route(&text).map_err(|reason| format!("{reason}, in route `{text}`"))
    }
}

fn parse_route(text: &str) -> Result<Pattern, String> {
    let is_method_byte = |byte: u8| byte.is_ascii_alphabetic() || b"|*".contains(&byte);
    let (methods, target) = match text.trim().split_once(' ') {
        Some((methods, target)) if methods.bytes().all(is_method_byte) => (methods, target.trim_start()),
        _ => ("*", text.trim()),
    };
    if target.is_empty() || target.contains("://") {
        return Err(r#"expected a method and a path such as "GET /product/{id:int}" (`host` selects the host)"#.into());
    }
    let is_redis_key = !target.starts_with('/');
    let separator = if is_redis_key { ':' } else { '/' };
    let (path, query) = match target.split_once('?') {
        Some(path_and_query) if !is_redis_key => path_and_query,
        _ => (target, ""),
    };
    let (path, rest_parameter) = split_rest_parameter(path, separator)?;
    let has_trailing_wildcard = rest_parameter.is_some() || path.ends_with("**");
    let path = match path.strip_suffix("**").filter(|_| rest_parameter.is_none()) {
        // `/a/**` ends with a whole segment, and `/a**` with the segment `a*`.
        Some(prefix) => prefix.strip_suffix(separator).unwrap_or(&path[..path.len() - 1]),
        None => path,
    };
    if path.contains("**") {
        return Err("`**` is only valid at the end of the path".into());
    }
    // MONITOR logs many read commands, and `GET` matches all of them.
    let is_any_method = |method: &str| method == "*" || (is_redis_key && method.eq_ignore_ascii_case("GET"));
    Ok(Pattern {
        text: text.to_owned(),
        methods: methods.split('|').filter(|method| !is_any_method(method)).map(str::to_uppercase).collect(),
        is_redis_key,
        query: parse_query(query)?,
        segments: parse_segments(path, Some(separator))?,
        has_trailing_wildcard,
        rest_parameter: rest_parameter.map(str::to_owned),
    })
}

/// Splits a final `{name:path}` segment from `path`. Returns the preceding segments and the name.
fn split_rest_parameter(path: &str, separator: char) -> Result<(&str, Option<&str>), String> {
    let Some((prefix, name)) = path.strip_suffix(":path}").and_then(|text| text.rsplit_once('{')) else {
        return Ok((path, None));
    };
    validate_parameter_name(name)?;
    Ok((prefix.strip_suffix(separator).ok_or(MISPLACED_REST_PARAMETER)?, Some(name)))
}

fn parse_query(query: &str) -> Result<Vec<(String, Vec<PatternToken>)>, String> {
    let mut parameters = Vec::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').unwrap_or((pair, "*"));
        let tokens = parse_segments(&value.replace('+', " "), None)?.concat();
        parameters.push((decode_percent_escapes(name), tokens));
    }
    Ok(parameters)
}

/// Splits `text` at each `separator` outside braces, and tokenizes the segments.
fn parse_segments(text: &str, separator: Option<char>) -> Result<Vec<Vec<PatternToken>>, String> {
    let is_delimiter = |character: char| matches!(character, '{' | '*') || Some(character) == separator;
    let mut segments = Vec::new();
    let mut segment = Vec::new();
    let mut remaining = text;
    loop {
        let (literal, suffix) = remaining.split_at(remaining.find(is_delimiter).unwrap_or(remaining.len()));
        if !literal.is_empty() {
            segment.push(PatternToken::Literal(decode_percent_escapes(literal)));
        }
        let Some(delimiter) = suffix.chars().next() else { break };
        remaining = &suffix[delimiter.len_utf8()..];
        match delimiter {
            '*' => segment.push(PatternToken::Wildcard),
            '{' => {
                let (declaration, after_brace) = remaining.split_once('}').ok_or("`{` has no closing `}`")?;
                let (name, kind) = parse_typed_name(declaration)?;
                validate_parameter_name(name)?;
                segment.push(PatternToken::Parameter(name.into(), kind));
                remaining = after_brace;
            }
            _ => segments.push(std::mem::take(&mut segment)),
        }
    }
    segments.push(segment);
    Ok(segments)
}

fn decode_percent_escapes(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// Splits a declaration such as `id:int` into the name and the type.
pub(super) fn parse_typed_name(declaration: &str) -> Result<(&str, ParameterType), String> {
    let Some((name, type_name)) = declaration.rsplit_once(':') else { return Ok((declaration, ParameterType::Text)) };
    if type_name == "path" {
        return Err(MISPLACED_REST_PARAMETER.into());
    }
    let kind = type_name.parse().map_err(|_| format!("invalid type `{type_name}`: expected int, uuid or text"))?;
    Ok((name, kind))
}

pub fn is_parameter_name(name: &str) -> bool {
    name.starts_with(|character: char| character.is_alphabetic() || character == '_')
        && name.chars().all(|character| character.is_alphanumeric() || character == '_')
}

pub(super) fn validate_parameter_name(name: &str) -> Result<(), String> {
    if !is_parameter_name(name) {
        return Err(format!("invalid parameter name `{name}`: expected a letter or _, then letters, digits or _"));
    }
    Ok(())
}
