//! A cache's `status`: the HTTP status codes of the requests that are counted.

use serde::Deserialize;
use toml::Value;

use crate::config::deserializers::convert_to_string;

/// The first and the last status code of an inclusive range.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct StatusRange(pub u16, pub u16);

impl TryFrom<Value> for StatusRange {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<StatusRange, Self::Error> {
        let text = convert_to_string(value).to_lowercase();
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        let first = first.replace('x', "0").parse();
        let last = last.replace('x', "9").parse();
        match (first, last) {
            (Ok(first @ 100..=999), Ok(last @ 100..=999)) if first <= last => Ok(StatusRange(first, last)),
            _ => Err(r#"expected status codes such as 200, "2xx" or "200-304""#),
        }
    }
}
