//! Builds the formats that a job's `[logs]` settings allow, except for tables, which depend on a file's header.

use anyhow::Result;

use super::FormatSplitter;
use super::combined::{CombinedFormat, CombinedVariant};
use super::json::JsonFormat;
use super::monitor::MonitorFormat;
use super::named_groups::RegexFormat;
use super::server_format::{ServerFormat, convert_apache_format, convert_nginx_format};
use super::template::{ALB_LAYOUTS, ENVOY_LAYOUTS, HAPROXY_LAYOUTS, TemplateFormat};
use super::w3c::W3cFormat;
use crate::common::error::usage_error;
use crate::config::{Job, LogFormat};
use crate::parse::field_mapping::{FieldAliases, TimeColumn, find_missing_extra_field};

/// In order of preference. The variants of `combined` are detected after it has been selected.
const DETECTABLE_FORMATS: [LogFormat; 7] = [
    LogFormat::Combined,
    LogFormat::Json,
    LogFormat::W3c,
    LogFormat::Monitor,
    LogFormat::Haproxy,
    LogFormat::Envoy,
    LogFormat::Alb,
];

#[derive(Clone)]
pub struct NamedFormat {
    pub name: &'static str,
    pub format: FormatSplitter,
}

/// The format that `logs.nginx`, `logs.apache` or `logs.regex` defines.
pub struct CustomFormat {
    pub named_format: NamedFormat,
    /// The strftime format of the timestamp, if the definition includes one.
    pub time_format: Option<String>,
}

pub fn compile_custom_format(job: &Job, aliases: &FieldAliases) -> Result<Option<CustomFormat>> {
    let compile_server_format = |name, converted: ServerFormat| {
        let format = FormatSplitter::Templates(TemplateFormat::from_server_format(&converted, aliases));
        CustomFormat { named_format: NamedFormat { name, format }, time_format: converted.time_format }
    };
    Ok(if let Some(directive) = &job.logs.nginx_format {
        Some(compile_server_format("nginx", convert_nginx_format(directive)))
    } else if let Some(directive) = &job.logs.apache_format {
        Some(compile_server_format("apache", convert_apache_format(directive)))
    } else if let Some(regex) = &job.logs.regex {
        Some(compile_regex_format(job, regex, aliases)?)
    } else {
        None
    })
}

/// Fails if every cache requires a group that `regex` lacks, so that no line could count.
fn compile_regex_format(job: &Job, regex: &regex::bytes::Regex, aliases: &FieldAliases) -> Result<CustomFormat> {
    let format = RegexFormat::new(regex, aliases);
    let caches = job.caches.iter().filter(|cache| cache.uses_log_ids());
    let missing_fields: Option<Vec<_>> =
        caches.map(|cache| find_missing_extra_field(job, cache, |field| format.mapping.has_field(field))).collect();
    if let Some(field) = missing_fields.unwrap_or_default().first() {
        let path = job.path.display();
        return Err(usage_error!(
            "{path}: invalid `logs.regex`: the regex has no group `{field}`, which a cache reads"
        ));
    }
    Ok(CustomFormat {
        named_format: NamedFormat { name: "regex", format: FormatSplitter::Regex(format) },
        time_format: None,
    })
}

/// Lists the format that `logs.format` names, or else every detectable format.
pub fn list_builtin_formats(job: &Job, aliases: &FieldAliases) -> Vec<NamedFormat> {
    let formats = if job.logs.format.is_some() { job.logs.format.as_slice() } else { &DETECTABLE_FORMATS };
    formats.iter().filter_map(|&format| create_builtin_format(format, job, aliases)).collect()
}

/// Returns `None` for the formats that depend on a sample, and for a template that lacks the column that `logs.time` names.
pub fn create_builtin_format(format: LogFormat, job: &Job, aliases: &FieldAliases) -> Option<NamedFormat> {
    let create_combined = |variant| FormatSplitter::Combined(CombinedFormat::new(aliases, variant));
    let compile_templates = |layouts: &[&str]| {
        Some(TemplateFormat::from_layouts(layouts, aliases))
            .filter(TemplateFormat::has_timestamp)
            .map(FormatSplitter::Templates)
    };
    let (name, format) = match format {
        LogFormat::Combined => ("combined", create_combined(CombinedVariant::Generic)),
        LogFormat::Traefik => ("traefik", create_combined(CombinedVariant::Traefik)),
        LogFormat::IngressNginx => ("ingress-nginx", create_combined(CombinedVariant::IngressNginx)),
        LogFormat::Json | LogFormat::Logfmt => {
            ("json", FormatSplitter::Json(JsonFormat::new(aliases, TimeColumn::from_job(job))))
        }
        LogFormat::W3c => ("w3c", FormatSplitter::W3c(W3cFormat::new(aliases))),
        LogFormat::Monitor => ("monitor", FormatSplitter::Monitor(MonitorFormat)),
        LogFormat::Haproxy => ("haproxy", compile_templates(&HAPROXY_LAYOUTS)?),
        LogFormat::Envoy => ("envoy", compile_templates(&ENVOY_LAYOUTS)?),
        LogFormat::Alb => ("alb", compile_templates(&ALB_LAYOUTS)?),
        LogFormat::Csv | LogFormat::Text => return None,
    };
    Some(NamedFormat { name, format })
}
