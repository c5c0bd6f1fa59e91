//! The `headers` of `replay` and `http`.

use anyhow::Result;
use indexmap::IndexMap;
use serde::Deserialize;
use ureq::http::{HeaderMap, HeaderName, HeaderValue, header};

use crate::common::error::usage_error;
use crate::config::deserializers::deserialize_list;
use crate::config::diagnostics::ConfigError;
use crate::config::secret::Secret;

const MAX_VARIANT_COUNT: usize = 64;
/// The client sets these, or they would give a GET a body.
const RESERVED_HEADERS: [HeaderName; 4] =
    [header::CONNECTION, header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::UPGRADE];

#[derive(Debug, Clone, Deserialize)]
pub(super) struct HeaderValues(#[serde(deserialize_with = "deserialize_list")] Vec<Secret>);

#[derive(Default, Deserialize)]
pub(super) struct RawHeadersConfig(IndexMap<String, HeaderValues>);

/// One or more values for each header. A variant is a combination of one value of each.
#[derive(Debug, Clone)]
pub struct HeadersConfig(IndexMap<HeaderName, HeaderValues>);

impl RawHeadersConfig {
    pub fn validate(self) -> Result<HeadersConfig, ConfigError> {
        let build_error = |message: String| ConfigError::new("headers", message);
        let mut headers = IndexMap::new();
        for (text, values) in self.0 {
            let Ok(name) = HeaderName::try_from(&text) else {
                return Err(build_error(
                    r#"invalid header name: expected a table such as { Accept = "text/html" }"#.into(),
                ));
            };
            if RESERVED_HEADERS.contains(&name) {
                return Err(build_error(format!("the header `{text}` cannot be set")));
            }
            if values.0.is_empty() {
                return Err(build_error(format!("the header `{text}` has no value")));
            }
            if headers.insert(name, values).is_some() {
                return Err(build_error(format!("duplicate header `{text}`: list its values in one array")));
            }
        }
        let headers = HeadersConfig(headers);
        if headers.count_variants() > MAX_VARIANT_COUNT {
            return Err(build_error(format!("`headers` has more than {MAX_VARIANT_COUNT} combinations of values")));
        }
        Ok(headers)
    }
}

impl HeadersConfig {
    pub fn count_variants(&self) -> usize {
        self.0.values().fold(1, |count, values| count.saturating_mul(values.0.len()))
    }

    /// Expands the variables in the values, and returns at least one variant. `setting` names the table in errors.
    pub fn resolve_variants(&self, setting: &str) -> Result<Vec<HeaderMap>> {
        let mut variants = vec![HeaderMap::new()];
        for (name, values) in &self.0 {
            let mut extended_variants = Vec::new();
            for value in &values.0 {
                let Ok(value) = HeaderValue::try_from(value.expose_text(setting)?.trim()) else {
                    return Err(usage_error!("{setting}: the value of `{name}` contains a control character"));
                };
                for mut variant in variants.iter().cloned() {
                    variant.insert(name.clone(), value.clone());
                    extended_variants.push(variant);
                }
            }
            variants = extended_variants;
        }
        Ok(variants)
    }
}
