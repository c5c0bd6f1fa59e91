//! Converts nginx's `log_format` and Apache's `LogFormat` to template layouts.
//!
//! The input is either the entire directive or only its format string.

use std::borrow::Cow;
use std::sync::LazyLock;

use chrono::{TimeZone, Utc};
use regex::{Captures, Regex};

use crate::parse::escaping::Escaping;

/// A single-quoted string, a double-quoted string or a comment.
static STRING_OR_COMMENT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?s)'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|#[^\n]*"#).expect("a valid regex"));

static APACHE_SPECIFIER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"%[<>!\d,]*(?:\{(?<argument>[^}]*)\})?[<>]?(?<code>\^t[io]|[a-zA-Z%])").expect("a valid regex")
});

/// Two strftime formats, and the separator between them.
static SPLIT_TIME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"%\{((?:begin:|end:)?%[^}]*)\}t([ :T_|\t-]*)%\{(?:begin:|end:)?(%[^}]*)\}t").expect("a valid regex")
});

/// Layout text that continues a timestamp, and the strftime specifier that parses it.
const TIME_SUFFIXES: [(&str, &str); 3] = [(".${fraction}", "%.f"), (" ${offset}", " %z"), ("${offset}", "%z")];

pub struct ServerFormat {
    /// In the notation of nginx's `log_format`.
    pub layout: String,
    pub escaping: Escaping,
    /// The strftime format of the timestamp, if the directive specifies one.
    pub time_format: Option<String>,
}

impl ServerFormat {
    /// Returns a timestamp in `time_format` that has no padding, or empty text.
    pub fn format_example_time(&self) -> String {
        let time = Utc.with_ymd_and_hms(2020, 11, 11, 11, 11, 11).unwrap();
        let mut text = String::new();
        // An invalid format is reported when the first line's timestamp fails to parse.
        _ = time.format(self.time_format.as_deref().unwrap_or_default()).write_to(&mut text);
        text
    }
}

pub fn convert_nginx_format(directive: &str) -> ServerFormat {
    let layout = extract_format_string(directive, "log_format");
    let is_json = directive.contains("escape=json") || layout.starts_with('{');
    let escaping = if is_json { Escaping::Json } else { Escaping::Backslash };
    ServerFormat { layout, escaping, time_format: None }
}

pub fn convert_apache_format(directive: &str) -> ServerFormat {
    // Tomcat's patterns are attributes in XML.
    let mut format = extract_format_string(directive, "LogFormat").replace("&quot;", "\"");
    while let Cow::Owned(merged) = SPLIT_TIME.replace(&format, "%{${1}${2}${3}}t") {
        format = merged;
    }
    let mut time_format = None;
    let layout = APACHE_SPECIFIER.replace_all(&format, |specifier: &Captures| {
        let argument = specifier.name("argument").map(|argument| argument.as_str());
        match (&specifier["code"], argument) {
            ("%", _) => "%".into(),
            ("t", None) => "[${time_local}]".into(),
            ("t", Some(argument)) => format!("${{{}}}", convert_time_specifier(argument, &mut time_format)),
            (code, _) => format!("${{{}}}", get_variable_name(code, argument)),
        }
    });
    // Merge a timestamp that several specifiers write into one variable.
    let mut layout = layout.into_owned();
    for (suffix, specifier) in TIME_SUFFIXES {
        if layout.contains(&format!("${{time}}{suffix}")) {
            layout = layout.replace(suffix, "");
            time_format = time_format.map(|format| format + specifier);
        }
    }
    ServerFormat { layout, escaping: Escaping::Backslash, time_format }
}

/// Returns the variable name for `%{argument}t`. If `argument` is a strftime format, stores it in `time_format`.
fn convert_time_specifier(argument: &str, time_format: &mut Option<String>) -> &'static str {
    match argument.trim_start_matches("begin:").trim_start_matches("end:") {
        "sec" | "msec" | "usec" => "time",
        "msec_frac" | "usec_frac" => "fraction",
        "%z" if time_format.is_some() => "offset",
        format => {
            *time_format = Some(format.to_owned());
            "time"
        }
    }
}

/// Returns the variable name for Apache's `%{argument}code`.
fn get_variable_name<'a>(code: &str, argument: Option<&'a str>) -> Cow<'a, str> {
    let name = match (code, argument) {
        ("i", Some(header)) => return format!("http_{header}").into(),
        ("C", Some(cookie)) => return format!("cookie_{cookie}").into(),
        ("o", Some(header)) => return format!("sent_http_{header}").into(),
        ("e" | "n" | "x", Some(name)) => name,
        ("T", Some("ms")) => "duration_ms",
        ("T", Some("us")) | ("D", _) => "duration_us",
        ("T", _) => "duration_s",
        ("h" | "a", _) => "remote_addr",
        ("u", _) => "remote_user",
        ("r", _) => "request",
        ("m", _) => "request_method",
        ("U", _) => "uri",
        ("q", _) => "args",
        ("s", _) => "status",
        ("b" | "B", _) => "body_bytes_sent",
        ("O", _) => "bytes_sent",
        ("v" | "V", _) => "server_name",
        _ => "other",
    };
    name.into()
}

/// Concatenates the quoted strings in `text`. Text that is neither quoted nor a directive is the format string itself.
fn extract_format_string(text: &str, directive_name: &str) -> String {
    let text = text.trim();
    let is_quoted = text.starts_with('\'') || (text.starts_with('"') && text.contains("\\\""));
    let format = if text.starts_with(directive_name) || is_quoted {
        let strings = STRING_OR_COMMENT.captures_iter(text).filter_map(|groups| groups.get(1).or(groups.get(2)));
        strings.map(|string| string.as_str()).collect()
    } else {
        text.to_owned()
    };
    format.replace("\\\"", "\"").replace("\\'", "'").replace("\\t", "\t")
}
