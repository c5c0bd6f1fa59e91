//! Renders key and value templates. Errors name columns and filters, and never include a row's values.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use chrono::{DateTime, SecondsFormat};
use chrono_tz::Tz;
use indexmap::IndexMap;

use super::filter::apply_filter;
use super::{CLASS_MEMBER, TextType, Value};
use crate::common::error::build_error;
use crate::config::Parameter;
use crate::config::template::{
    Builtin, Filter, MemberName, Placeholder, SPREAD_KEY, Template, TemplatePart, ValueTemplate,
};

/// Enough for most keys, so that rendering one allocates once.
const INITIAL_STRING_CAPACITY: usize = 32;
/// The members from which PHP and Jackson read the class to instantiate. A row must not choose it.
const CLASS_MEMBERS: [&str; 2] = [CLASS_MEMBER, "@class"];

/// The values that the templates of one id can read.
#[derive(Clone, Copy)]
pub struct TemplateContext<'a> {
    pub parameters: &'a [Parameter],
    /// One value for each parameter.
    pub parameter_values: &'a [Value],
    pub rows: &'a [Value],
    /// Milliseconds since the Unix epoch.
    pub now_ms: i64,
    /// The entry's expiry time, in milliseconds since the Unix epoch.
    pub deadline_ms: i64,
    pub timezone: Tz,
}

struct RenderedString {
    bytes: Vec<u8>,
    has_null_placeholder: bool,
}

impl<'a> TemplateContext<'a> {
    /// Returns `None` if a placeholder is null, because no application reads such a key.
    pub fn render_key(&self, template: &Template) -> Result<Option<Vec<u8>>> {
        let rendered = self.render_string(template)?;
        Ok((!rendered.has_null_placeholder).then_some(rendered.bytes))
    }

    /// A string that consists of one placeholder has the type of the placeholder's value.
    pub fn render_value(&self, template: &ValueTemplate) -> Result<Cow<'a, Value>> {
        let value = match template {
            ValueTemplate::String(string) => match string.parts.as_slice() {
                [TemplatePart::Placeholder(placeholder)] => return self.evaluate_placeholder(placeholder),
                _ => Value::from_bytes(self.render_string(string)?.bytes),
            },
            ValueTemplate::Bool(flag) => Value::Bool(*flag),
            ValueTemplate::Int(number) => Value::Int(*number),
            ValueTemplate::Float(number) => Value::Float(*number),
            ValueTemplate::List(items) => {
                let items = items.iter().map(|item| self.render_value(item).map(Cow::into_owned));
                Value::List(items.collect::<Result<_>>()?)
            }
            ValueTemplate::Map(members) => self.render_map(members)?,
        };
        Ok(Cow::Owned(value))
    }

    /// A repeated name keeps its first position and its last value.
    fn render_map(&self, templates: &[(MemberName, ValueTemplate)]) -> Result<Value> {
        let mut members: IndexMap<Arc<str>, Value> = IndexMap::new();
        for (name, template) in templates {
            match (name, self.render_value(template)?.into_owned()) {
                (MemberName::Constant(name), member) => members.extend([(name.clone(), member)]),
                (MemberName::Computed(name), member) => members.extend([(self.render_member_name(name)?, member)]),
                (MemberName::Spread, Value::Map(spread_members)) => members.extend(spread_members),
                (MemberName::Spread, other) => {
                    let type_name = other.get_type_name();
                    return Err(build_error!(
                        InvalidData,
                        r#"`"{SPREAD_KEY}"` in `value` needs a map such as "{{row}}", found {type_name}"#
                    ));
                }
            }
        }
        Ok(Value::Map(members.into_iter().collect()))
    }

    fn render_member_name(&self, template: &Template) -> Result<Arc<str>> {
        let name = self.render_key(template)?.and_then(|bytes| String::from_utf8(bytes).ok());
        let is_class_member = |name: &String| CLASS_MEMBERS.iter().any(|member| member.eq_ignore_ascii_case(name));
        name.filter(|name| !is_class_member(name)).map(Arc::from).ok_or_else(|| {
            let placeholder_names = template.iter_placeholder_names().collect::<Vec<_>>().join("`, `");
            build_error!(InvalidData, "the member name from `{placeholder_names}` is null, not UTF-8, or reserved")
        })
    }

    fn render_string(&self, template: &Template) -> Result<RenderedString> {
        let mut bytes = Vec::with_capacity(INITIAL_STRING_CAPACITY);
        let mut has_null_placeholder = false;
        for part in &template.parts {
            match part {
                TemplatePart::Literal(text) => bytes.extend_from_slice(text.as_bytes()),
                TemplatePart::Placeholder(placeholder) => {
                    let value = self.evaluate_placeholder(placeholder)?;
                    has_null_placeholder |= *value == Value::Null;
                    bytes.extend_from_slice(&value.to_text());
                }
            }
        }
        Ok(RenderedString { bytes, has_null_placeholder })
    }

    fn evaluate_placeholder(&self, placeholder: &Placeholder) -> Result<Cow<'a, Value>> {
        let name = &placeholder.name;
        let mut value = self.resolve_name(name)?;
        for filter in &placeholder.filters {
            // Avoids cloning a value that the filter leaves unchanged.
            if matches!(filter, Filter::Default(_)) && *value != Value::Null {
                continue;
            }
            let Some(filtered) = apply_filter(filter, &value, self.timezone) else {
                let filter_name: &str = filter.into();
                return Err(build_error!(InvalidData, "filter `{filter_name}` cannot convert the value of `{name}`"));
            };
            value = Cow::Owned(filtered);
        }
        Ok(value)
    }

    fn resolve_name(&self, name: &str) -> Result<Cow<'a, Value>> {
        let value = match (Builtin::from_name(name), self.find_column_or_parameter(name)) {
            (Some(builtin), Some(_)) => {
                let namespace = if self.find_column(name).is_some() { "row" } else { "param" };
                bail!(
                    "placeholder `{{{name}}}` is ambiguous: write `{{{namespace}.{name}}}` or `{{{}}}`",
                    builtin.get_qualified_name()
                )
            }
            (Some(builtin), None) => self.evaluate_builtin(builtin),
            (None, value) => value.map(Cow::Borrowed),
        };
        value.ok_or_else(|| self.build_unknown_name_error(name))
    }

    fn evaluate_builtin(&self, builtin: Builtin) -> Option<Cow<'a, Value>> {
        Some(Cow::Owned(match builtin {
            Builtin::Row => return self.rows.first().map(Cow::Borrowed),
            Builtin::Rows => Value::List(self.rows.to_vec()),
            Builtin::Now => format_timestamp(self.now_ms),
            Builtin::Deadline => format_timestamp(self.deadline_ms),
            Builtin::Null => Value::Null,
        }))
    }

    /// A column takes precedence over a parameter, so that keys have the database's spelling of an id.
    fn find_column_or_parameter(&self, name: &str) -> Option<&'a Value> {
        if let Some(value) = self.find_column(name).or_else(|| self.find_parameter(name)) {
            return Some(value);
        }
        match name.split_once('.')? {
            ("row", column_name) => self.find_column(column_name),
            ("param", parameter_name) => self.find_parameter(parameter_name),
            _ => None,
        }
    }

    fn find_column(&self, name: &str) -> Option<&'a Value> {
        self.rows.first()?.get_member(name)
    }

    fn find_parameter(&self, name: &str) -> Option<&'a Value> {
        let index = self.parameters.iter().position(|parameter| parameter.name == name)?;
        Some(&self.parameter_values[index])
    }

    fn build_unknown_name_error(&self, name: &str) -> anyhow::Error {
        let column_names: Vec<&str> = match self.rows.first() {
            Some(Value::Map(columns)) => columns.iter().map(|(column_name, _)| &**column_name).collect(),
            _ => Vec::new(),
        };
        anyhow!("placeholder `{{{name}}}` is neither a parameter nor one of the columns ({})", column_names.join(", "))
    }
}

fn format_timestamp(unix_ms: i64) -> Value {
    let datetime = DateTime::from_timestamp_millis(unix_ms).unwrap_or_default();
    Value::Typed(TextType::DateTime, datetime.to_rfc3339_opts(SecondsFormat::Millis, true))
}
