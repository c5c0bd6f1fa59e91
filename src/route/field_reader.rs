//! Reads a parameter from an event's column or extra field, as a cache's `fields` setting specifies.

use std::borrow::Cow;

use bstr::ByteSlice;

use super::segment::{ParameterIndex, ParameterValues};
use crate::common::event::Event;
use crate::common::secret_mask::MASK;
use crate::config::{CacheConfig, FieldConfig, Job};

#[derive(Clone)]
pub struct FieldReader<'job> {
    pub config: &'job FieldConfig,
    parameter: ParameterIndex,
    source: FieldSource,
    default: Option<&'job str>,
}

#[derive(Clone, Copy)]
enum FieldSource {
    /// An index into `Event::fields`.
    Extra(usize),
    Method,
    Host,
    Path,
    Query,
    Status,
    Bytes,
    /// A column that cannot be a parameter. It reads as empty.
    Unsupported,
}

impl<'job> FieldReader<'job> {
    /// Returns `None` if `cache` has no parameter called `name`.
    pub fn new(
        job: &Job,
        cache: &'job CacheConfig,
        name: &str,
        config: &'job FieldConfig,
    ) -> Option<FieldReader<'job>> {
        Some(FieldReader {
            config,
            parameter: ParameterIndex(cache.find_parameter_index(name)?),
            source: FieldSource::from_name(job, &config.source_field),
            default: config.default.as_ref().or(cache.defaults.get(name)).map(String::as_str),
        })
    }

    /// Writes the parameter to `values`. Returns false if it is invalid, or is empty and has no default.
    #[inline(always)]
    pub fn read_parameter(&self, event: &Event, values: &mut ParameterValues) -> bool {
        let text = self.source.get_text(event);
        let value = match &self.config.pattern {
            Some(pattern) => {
                let group = pattern.captures(&text).and_then(|groups| groups.get(1).or(groups.get(0)));
                group.map_or(&[][..], |group| group.as_bytes())
            }
            None => &text,
        };
        if matches!(self.source, FieldSource::Path) && value.contains_str(MASK) {
            return false;
        }
        let value = match self.default {
            _ if !value.is_empty() => value,
            Some(default) => default.as_bytes(),
            None => return false,
        };
        values.set_value(self.parameter, value)
    }
}

impl FieldSource {
    fn from_name(job: &Job, name: &str) -> FieldSource {
        if let Some(index) = job.extra_fields.iter().position(|field| field.eq_ignore_ascii_case(name)) {
            return FieldSource::Extra(index);
        }
        match name.to_ascii_lowercase().as_str() {
            "method" => FieldSource::Method,
            "host" => FieldSource::Host,
            "path" => FieldSource::Path,
            "query" => FieldSource::Query,
            "status" => FieldSource::Status,
            "bytes" => FieldSource::Bytes,
            _ => FieldSource::Unsupported,
        }
    }

    #[inline(always)]
    fn get_text<'a>(self, event: &'a Event) -> Cow<'a, [u8]> {
        match self {
            FieldSource::Extra(index) => Cow::Borrowed(&event.fields[index]),
            FieldSource::Method => Cow::Borrowed(&event.method),
            FieldSource::Host => Cow::Borrowed(&event.host),
            FieldSource::Path => Cow::Borrowed(&event.path),
            FieldSource::Query => Cow::Borrowed(&event.query),
            FieldSource::Status => format_number(event.status.map(i64::from)).into(),
            FieldSource::Bytes => format_number(event.bytes).into(),
            FieldSource::Unsupported => Cow::Borrowed(&[]),
        }
    }
}

fn format_number(number: Option<i64>) -> Vec<u8> {
    number.map(|number| number.to_string().into_bytes()).unwrap_or_default()
}
