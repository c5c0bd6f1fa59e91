//! A cache's `fields`: parameters that are read from log fields.

use regex::bytes::Regex;
use serde::Deserialize;
use toml::Value;

use crate::config::deserializers::convert_to_string;
use crate::config::pattern::{ParameterType, parse_typed_name};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"a field such as "article_id:int", or a table with `from`"#)]
struct RawFieldConfig {
    from: String,
    default: Option<Value>,
    pattern: Option<String>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct FieldConfig {
    /// The name of the log field.
    pub source_field: String,
    pub kind: ParameterType,
    pub default: Option<String>,
    /// Extracts the value: the first capture group, or else the whole match.
    pub pattern: Option<Regex>,
}

impl RawFieldConfig {
    fn validate(self) -> Result<FieldConfig, String> {
        let (source_field, kind) = parse_typed_name(&self.from)?;
        let pattern = self.pattern.as_deref().map(Regex::new).transpose().map_err(|error| error.to_string())?;
        Ok(FieldConfig {
            source_field: source_field.into(),
            kind,
            default: self.default.map(convert_to_string),
            pattern,
        })
    }
}

/// A string is shorthand for a table with only `from`.
impl TryFrom<Value> for FieldConfig {
    type Error = String;

    fn try_from(value: Value) -> Result<FieldConfig, String> {
        let raw_field = match value {
            Value::String(from) => RawFieldConfig { from, default: None, pattern: None },
            table => RawFieldConfig::deserialize(table).map_err(|error| error.message().to_owned())?,
        };
        raw_field.validate()
    }
}
