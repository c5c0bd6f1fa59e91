//! Splits a connection string into its parts. The `url` crate rejects host lists, and a user without a host.

use std::fmt;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Result, anyhow, bail};
use percent_encoding::percent_decode_str;
use regex::Regex;

/// The DSN of Go's MySQL driver, whose password is not percent-encoded.
static GO_DSN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(?:mysql://)?(?:([^:]*?)(?::(.*))?@)?(?:tcp|unix)\(([^)]*)\)/([^?]*)(?:\?(.*))?$").unwrap()
});
/// One of libpq's `name=value` pairs, at the start of the text.
static KEYWORD_PAIR: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(\w+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|((?:[^\s'\\]|\\.)(?:[^\s\\]|\\.)*))\s*").unwrap()
});
static EMBEDDED_PASSWORD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?i)[;,?&\s](?:password|pwd)=").unwrap());
static BACKSLASH_ESCAPE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\\(.)").unwrap());
static HOST_AND_PORT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^(?:\[([\w:.%]+)\]|([\w.-]*)|([/.][^:=]*))(?::(\d*))?$").unwrap());

/// A `@` in any other parameter means that an unencoded `?` split the password.
const FREE_TEXT_PARAMETERS: [&str; 6] = ["user", "username", "password", "pass", "options", "applicationname"];
const PASSWORD_PARAMETERS: [&str; 5] = ["password", "pass", "pwd", "auth", "sslpassword"];

#[derive(Debug, Clone, PartialEq)]
pub enum Endpoint {
    Tcp { host: String, port: u16 },
    Socket(PathBuf),
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Endpoint::Tcp { host, port } if host.contains(':') => write!(formatter, "[{host}]:{port}"),
            Endpoint::Tcp { host, port } => write!(formatter, "{host}:{port}"),
            Endpoint::Socket(path) => path.display().fmt(formatter),
        }
    }
}

pub struct Host {
    /// A host name, an IP address or a socket's path. It can be empty.
    pub name: String,
    pub port: Option<u16>,
}

struct Parameter {
    name: String,
    value: String,
}

#[derive(Default)]
pub struct ConnectionString {
    pub scheme: String,
    pub user: Option<String>,
    pub password: Option<String>,
    pub hosts: Vec<Host>,
    pub path: String,
    pub fragment: Option<String>,
    parameters: Vec<Parameter>,
    /// The names of the parameters after a password parameter. An unencoded separator makes them part of the password.
    secret_names: Vec<String>,
}

pub fn build_syntax_error() -> anyhow::Error {
    anyhow!("is not a URL: percent-encode any / ? # @ in its password, or use `password` or `password_file`")
}

pub fn build_value_error(name: &str, expected: &str) -> anyhow::Error {
    anyhow!("has an unsupported `{name}`: expected {expected}")
}

/// Drivers differ in case and separators, as in `sslMode`, `ssl-mode` and `ssl_mode`.
pub fn normalize_name(name: &str) -> String {
    name.to_lowercase().replace(['_', '-'], "")
}

fn decode_text(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn keep_non_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

/// Parses `host:port,host:port`.
pub fn parse_hosts(text: &str) -> Result<Vec<Host>> {
    let parse_host = |text: &str| {
        if text.parse::<std::net::Ipv6Addr>().is_ok() {
            return Some(Host { name: text.into(), port: None });
        }
        // A Cloud SQL socket's path contains colons.
        let Some(captures) = HOST_AND_PORT.captures(text) else {
            return (text.starts_with('/') && !text.contains('=')).then(|| Host { name: text.into(), port: None });
        };
        let name = (1..=3).find_map(|index| captures.get(index))?.as_str().into();
        let port = captures.get(4).filter(|port| !port.is_empty()).map(|port| port.as_str().parse());
        Some(Host { name, port: port.transpose().ok()? })
    };
    text.split(',').map(|text| parse_host(text).ok_or_else(build_syntax_error)).collect()
}

fn parse_parameters(query: &str) -> Vec<Parameter> {
    let parse_pair = |pair: &str| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        Parameter { name: decode_text(name), value: decode_text(value) }
    };
    query.split('&').filter(|pair| !pair.is_empty()).map(parse_pair).collect()
}

impl ConnectionString {
    pub fn parse(text: &str) -> Result<ConnectionString> {
        let mut connection = ConnectionString::parse_any_form(text)?;
        // Servers quote names and settings in their errors, so a password inside another value would be printed.
        let has_embedded_password = |parameter: &Parameter| {
            !normalize_name(&parameter.name).contains("pass") && EMBEDDED_PASSWORD.is_match(&parameter.value)
        };
        if connection.parameters.iter().any(has_embedded_password) || EMBEDDED_PASSWORD.is_match(&connection.path) {
            bail!("has `password=` inside another value: separate parameters with `&`, or use the `password` setting");
        }
        let names = connection.parameters.iter().map(|parameter| &parameter.name);
        let is_password = |name: &String| PASSWORD_PARAMETERS.contains(&normalize_name(name).as_str());
        connection.secret_names = names.skip_while(|name| !is_password(name)).skip(1).cloned().collect();
        Ok(connection)
    }

    fn parse_any_form(text: &str) -> Result<ConnectionString> {
        let text = text.trim();
        let text = text.strip_prefix("jdbc:").unwrap_or(text);
        if let Some(captures) = GO_DSN.captures(text) {
            let get_group = |index| captures.get(index).map_or("", |group| group.as_str());
            return Ok(ConnectionString {
                scheme: "mysql".into(),
                user: keep_non_empty(get_group(1).into()),
                password: keep_non_empty(get_group(2).into()),
                hosts: parse_hosts(get_group(3))?,
                path: decode_text(get_group(4)),
                parameters: parse_parameters(get_group(5)),
                ..ConnectionString::default()
            });
        }
        if KEYWORD_PAIR.is_match(text) {
            ConnectionString::parse_keywords(text)
        } else {
            ConnectionString::parse_url(text)
        }
    }

    fn parse_keywords(mut text: &str) -> Result<ConnectionString> {
        let mut parameters = Vec::new();
        while !text.is_empty() {
            let captures = KEYWORD_PAIR.captures(text).ok_or_else(build_syntax_error)?;
            let value = captures.get(2).or(captures.get(3)).map_or("", |group| group.as_str());
            let value = BACKSLASH_ESCAPE.replace_all(value, "$1").into_owned();
            parameters.push(Parameter { name: captures[1].into(), value });
            text = &text[captures[0].len()..];
        }
        Ok(ConnectionString { scheme: "postgres".into(), parameters, ..ConnectionString::default() })
    }

    fn parse_url(text: &str) -> Result<ConnectionString> {
        let (scheme, text) = text.split_once(':').ok_or_else(build_syntax_error)?;
        let (text, fragment) = text.split_once('#').unwrap_or((text, ""));
        let (text, query) = text.split_once('?').unwrap_or((text, ""));
        let (authority, path) = match text.strip_prefix("//") {
            Some(text) => text.split_at(text.find('/').unwrap_or(text.len())),
            None if text.starts_with('/') => ("", text),
            None => return Err(build_syntax_error()),
        };
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        // JDBC and ODBC strings append their parameters with semicolons.
        let (hosts, host_parameters) = hosts.split_once(';').unwrap_or((hosts, ""));
        let (path, path_parameters) = path.split_once(';').unwrap_or((path, ""));
        let mut parameters = parse_parameters(&format!("{host_parameters};{path_parameters}").replace(';', "&"));
        parameters.extend(parse_parameters(query));

        let has_stray_separator = |parameter: &Parameter| {
            let is_free_text = FREE_TEXT_PARAMETERS.contains(&normalize_name(&parameter.name).as_str());
            parameter.name.contains('@') || (parameter.value.contains('@') && !is_free_text)
        };
        if path.contains(['@', '=']) || fragment.contains('@') || parameters.iter().any(has_stray_separator) {
            return Err(build_syntax_error());
        }
        Ok(ConnectionString {
            scheme: scheme.to_lowercase(),
            user: keep_non_empty(decode_text(user)),
            password: keep_non_empty(decode_text(password)),
            hosts: parse_hosts(&decode_text(hosts))?,
            path: decode_text(path),
            fragment: keep_non_empty(fragment.into()),
            parameters,
            secret_names: Vec::new(),
        })
    }

    /// Removes the parameters with one of the normalized `names`, and returns their values in order.
    pub fn take_values(&mut self, names: &[&str]) -> Vec<String> {
        let is_match = |parameter: &mut Parameter| names.contains(&normalize_name(&parameter.name).as_str());
        self.parameters.extract_if(.., is_match).map(|parameter| parameter.value).collect()
    }

    /// Like [`ConnectionString::take_values`], but returns the last value, unless it is empty.
    pub fn take_value(&mut self, names: &[&str]) -> Option<String> {
        self.take_values(names).pop().and_then(keep_non_empty)
    }

    /// Fails if a parameter remains that is not among the space-separated, normalized `ignored_names`.
    pub fn reject_unknown_parameters(&self, ignored_names: &str) -> Result<()> {
        for Parameter { name, value } in &self.parameters {
            let normalized_name = normalize_name(name);
            if ignored_names.split_whitespace().any(|ignored_name| ignored_name == normalized_name) {
                continue;
            }
            // An unencoded `&` in a password parameter leaves its remainder as a name.
            if value.is_empty()
                || !normalized_name.chars().all(|character| character.is_alphanumeric() || character == '.')
            {
                return Err(build_syntax_error());
            }
            if self.secret_names.contains(name) {
                bail!(
                    "has an unsupported parameter after its password: remove it (docs/connections.md lists the \
                     supported ones), or percent-encode any & ; in the password"
                );
            }
            bail!("has the unsupported parameter `{name}`: remove it (docs/connections.md lists the supported ones)");
        }
        Ok(())
    }
}
