//! The syntax of keys and values, such as `product:{id}` and `{deadline|unix_ms}`.

use std::sync::Arc;

use chrono::format::StrftimeItems;
use serde::Deserialize;
use strum::{EnumString, IntoStaticStr, VariantNames};
use toml::Value;

/// In a table, the member with this name is replaced by the members of its value.
pub const SPREAD_KEY: &str = "...";
/// Selects a built-in name, where a column or parameter has the same name.
const BUILTIN_PREFIX: &str = "builtin.";

/// A placeholder name that is not a column or a parameter.
#[derive(Debug, Clone, Copy, PartialEq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Builtin {
    Row,
    Rows,
    Now,
    Deadline,
    Null,
}

impl Builtin {
    /// Parses a name such as `now` or `builtin.now`.
    pub fn from_name(name: &str) -> Option<Builtin> {
        name.strip_prefix(BUILTIN_PREFIX).unwrap_or(name).parse().ok()
    }

    pub fn get_qualified_name(self) -> String {
        format!("{BUILTIN_PREFIX}{}", <&str>::from(self))
    }
}

#[derive(Debug, Clone, PartialEq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Filter {
    #[strum(serialize = "default:TEXT")]
    Default(String),
    #[strum(serialize = "format:PATTERN")]
    Format(String),
    Lower,
    Upper,
    Md5,
    Sha256,
    Base64,
    Text,
    Int,
    Float,
    Bool,
    /// With the number of fractional digits, as in `decimal:2`.
    Decimal(Option<u8>),
    Date,
    Time,
    Datetime,
    Utc,
    Uuid,
    Json,
    ToJson,
    Unix,
    UnixMs,
    Ticks,
}

/// `{name|filter|filter}`.
#[derive(Debug, Clone, PartialEq)]
pub struct Placeholder {
    pub name: String,
    pub filters: Vec<Filter>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum TemplatePart {
    Literal(String),
    Placeholder(Placeholder),
}

/// A string with placeholders.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Template {
    pub parts: Vec<TemplatePart>,
}

/// A TOML value whose strings are templates.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub enum ValueTemplate {
    String(Template),
    Bool(bool),
    Int(i64),
    Float(f64),
    List(Vec<ValueTemplate>),
    Map(Vec<(MemberName, ValueTemplate)>),
}

/// The name of a member of a TOML table.
#[derive(Debug, Clone, PartialEq)]
pub enum MemberName {
    Spread,
    Constant(Arc<str>),
    Computed(Template),
}

pub(super) fn is_time_placeholder(name: &str) -> bool {
    matches!(Builtin::from_name(name), Some(Builtin::Now | Builtin::Deadline))
}

impl Template {
    pub fn iter_placeholder_names(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().filter_map(|part| match part {
            TemplatePart::Placeholder(placeholder) => Some(placeholder.name.as_str()),
            TemplatePart::Literal(_) => None,
        })
    }

    /// Returns a copy in which `literal` replaces each placeholder called `name`.
    pub(super) fn replace_placeholder(&self, name: &str, literal: &str) -> Template {
        let parts = self.parts.iter().map(|part| match part {
            TemplatePart::Placeholder(placeholder) if placeholder.name == name => TemplatePart::Literal(literal.into()),
            other => other.clone(),
        });
        Template { parts: parts.collect() }
    }

    /// Appends `text`, merging it with a preceding literal.
    fn push_literal(&mut self, text: &str) {
        match self.parts.last_mut() {
            Some(TemplatePart::Literal(literal)) => literal.push_str(text),
            _ if text.is_empty() => {}
            _ => self.parts.push(TemplatePart::Literal(text.into())),
        }
    }
}

impl ValueTemplate {
    pub(super) fn from_builtin(builtin: Builtin) -> ValueTemplate {
        let placeholder = Placeholder { name: builtin.get_qualified_name(), filters: Vec::new() };
        ValueTemplate::String(Template { parts: vec![TemplatePart::Placeholder(placeholder)] })
    }

    /// Returns the placeholder of a string that consists of nothing else.
    pub fn get_sole_placeholder(&self) -> Option<&Placeholder> {
        let ValueTemplate::String(template) = self else { return None };
        let [TemplatePart::Placeholder(placeholder)] = template.parts.as_slice() else { return None };
        Some(placeholder)
    }

    pub(super) fn is_time_dependent(&self) -> bool {
        match self {
            ValueTemplate::Map(members) => members.iter().any(|(_, member)| member.is_time_dependent()),
            ValueTemplate::List(items) => items.iter().any(ValueTemplate::is_time_dependent),
            ValueTemplate::String(template) => template.iter_placeholder_names().any(is_time_placeholder),
            _ => false,
        }
    }

    /// Returns the paths, such as `meta.expires`, of the members that consist of `{now}` or `{deadline}` alone.
    ///
    /// The path of the whole value is empty.
    pub fn find_time_paths(&self) -> Vec<String> {
        let ValueTemplate::Map(members) = self else {
            let is_time = self.get_sole_placeholder().is_some_and(|placeholder| is_time_placeholder(&placeholder.name));
            return if is_time { vec![String::new()] } else { Vec::new() };
        };
        let mut paths = Vec::new();
        for (name, member) in members {
            let MemberName::Constant(name) = name else { continue };
            let join_path = |path: String| if path.is_empty() { name.to_string() } else { format!("{name}.{path}") };
            paths.extend(member.find_time_paths().into_iter().map(join_path));
        }
        paths
    }
}

impl TryFrom<String> for MemberName {
    type Error = String;

    fn try_from(text: String) -> Result<MemberName, String> {
        if text == SPREAD_KEY {
            return Ok(MemberName::Spread);
        }
        let template = Template::try_from(text)?;
        if let Some(name) = template.iter_placeholder_names().find(|name| is_time_placeholder(name)) {
            return Err(format!("a member's name cannot contain `{{{name}}}`: write `{{row.{name}}}` for a column"));
        }
        Ok(match template.parts.as_slice() {
            [] => MemberName::Constant("".into()),
            [TemplatePart::Literal(name)] => MemberName::Constant(name.as_str().into()),
            _ => MemberName::Computed(template),
        })
    }
}

impl TryFrom<Value> for ValueTemplate {
    type Error = String;

    fn try_from(value: Value) -> Result<ValueTemplate, String> {
        Ok(match value {
            Value::String(text) => ValueTemplate::String(text.try_into()?),
            Value::Datetime(datetime) => ValueTemplate::String(datetime.to_string().try_into()?),
            Value::Boolean(flag) => ValueTemplate::Bool(flag),
            Value::Integer(number) => ValueTemplate::Int(number),
            Value::Float(number) => ValueTemplate::Float(number),
            Value::Array(items) => {
                ValueTemplate::List(items.into_iter().map(ValueTemplate::try_from).collect::<Result<_, _>>()?)
            }
            Value::Table(table) => {
                let members = table
                    .into_iter()
                    .map(|(name, member)| Ok((MemberName::try_from(name)?, ValueTemplate::try_from(member)?)));
                ValueTemplate::Map(members.collect::<Result<_, String>>()?)
            }
        })
    }
}

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(text: String) -> Result<Template, String> {
        let mut template = Template { parts: Vec::new() };
        let mut remaining = text.as_str();
        while let Some(brace_offset) = remaining.find(['{', '}']) {
            let (literal, suffix) = remaining.split_at(brace_offset);
            template.push_literal(literal);
            if suffix.starts_with("{{") || suffix.starts_with("}}") {
                template.push_literal(&suffix[..1]);
                remaining = &suffix[2..];
                continue;
            }
            let Some((content, after_brace)) = split_placeholder(suffix) else {
                return Err(format!("unmatched brace: write {{{{ or }}}} for a literal brace in `{text}`"));
            };
            let placeholder = parse_placeholder(content)?;
            if placeholder.name.is_empty() {
                return Err(format!("placeholder without a name in `{text}`"));
            }
            template.parts.push(TemplatePart::Placeholder(placeholder));
            remaining = after_brace;
        }
        template.push_literal(remaining);
        Ok(template)
    }
}

/// Splits `{content}suffix` at the closing brace. Returns `None` for nested braces and for a JSON object.
fn split_placeholder(text: &str) -> Option<(&str, &str)> {
    let (content, suffix) = text.strip_prefix('{')?.split_once('}')?;
    let is_placeholder = !content.contains('{') && !content.trim_start().starts_with('"');
    is_placeholder.then_some((content, suffix))
}

fn parse_placeholder(content: &str) -> Result<Placeholder, String> {
    let mut components = content.split('|');
    let name = components.next().unwrap_or_default().trim().to_owned();
    let filters = components.map(parse_filter).collect::<Result<_, _>>()?;
    Ok(Placeholder { name, filters })
}

fn parse_filter(text: &str) -> Result<Filter, String> {
    let text = text.trim();
    match text.split_once(':') {
        Some(("default", value)) => Ok(Filter::Default(value.into())),
        Some(("decimal", scale)) => match scale.parse() {
            Ok(scale) => Ok(Filter::Decimal(Some(scale))),
            Err(_) => Err(format!("`{text}` needs a number of fractional digits, as in `decimal:2`")),
        },
        Some(("format", pattern)) => match StrftimeItems::new(pattern).parse() {
            Ok(_) => Ok(Filter::Format(pattern.into())),
            Err(_) => Err(format!("`{pattern}` is not a strftime pattern")),
        },
        _ => text
            .parse()
            .map_err(|_| format!("unknown filter `{text}`: expected one of {}", Filter::VARIANTS.join(", "))),
    }
}
