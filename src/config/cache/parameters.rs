//! Derives a cache's parameters from its `match`, `fields` and SQL, and checks that they agree.

use serde::{Deserialize, Serialize};

use super::RawCacheConfig;
use crate::config::diagnostics::ConfigError;
use crate::config::pattern::{ParameterType, Pattern, validate_parameter_name};

const MAX_PARAMETER_COUNT: usize = 16;

/// One component of an id. The manifest stores it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    pub name: String,
    pub kind: ParameterType,
}

pub(super) fn has_parameter(parameters: &[Parameter], name: &str) -> bool {
    parameters.iter().any(|parameter| parameter.name == name)
}

/// Returns the parameters in order of first appearance.
pub(super) fn collect_parameters(cache: &RawCacheConfig) -> Result<Vec<Parameter>, ConfigError> {
    let uses_logs = !cache.patterns.is_empty() || !cache.fields.is_empty();
    if uses_logs == cache.ids.is_some() {
        let message = "a cache needs exactly one source of ids: the logs (`match` or `fields`), or a query (`ids`)";
        return Err(ConfigError::new("name", message));
    }
    let mut parameters = Vec::new();
    for (name, kind) in cache.patterns.iter().flat_map(Pattern::iter_parameters) {
        add_parameter(&mut parameters, name, kind)?;
    }
    for (name, field) in &cache.fields {
        add_parameter(&mut parameters, name, field.kind)?;
    }
    if !uses_logs {
        let names = cache.sql.as_ref().map_or(vec!["id"], |sql| sql.get_parameter_names().collect());
        for name in names {
            add_parameter(&mut parameters, name, ParameterType::Text)?;
        }
    }
    for pattern in &cache.patterns {
        for parameter in &parameters {
            validate_value_source(cache, pattern, &parameter.name)?;
        }
    }
    if let Some(name) = cache.defaults.keys().find(|name| !has_parameter(&parameters, name)) {
        return Err(ConfigError::new("defaults", format!("`{name}` in `defaults` is not a parameter of this cache")));
    }
    if parameters.len() > MAX_PARAMETER_COUNT {
        let message =
            format!("the cache has {} parameters, and the maximum is {MAX_PARAMETER_COUNT}", parameters.len());
        return Err(ConfigError::new("match", message));
    }
    Ok(parameters)
}

fn add_parameter(parameters: &mut Vec<Parameter>, name: &str, kind: ParameterType) -> Result<(), ConfigError> {
    validate_parameter_name(name).map_err(|message| ConfigError::new("fields", message))?;
    match parameters.iter().find(|parameter| parameter.name == name) {
        None => parameters.push(Parameter { name: name.into(), kind }),
        Some(existing) if existing.kind == kind => {}
        Some(_) => {
            let message = format!("parameter `{name}` has conflicting types: declare the same type everywhere");
            return Err(ConfigError::new("match", message));
        }
    }
    Ok(())
}

/// Checks that a request that matches `pattern` yields exactly one value for the parameter `name`.
fn validate_value_source(cache: &RawCacheConfig, pattern: &Pattern, name: &str) -> Result<(), ConfigError> {
    let capture_count = pattern.iter_parameters().filter(|(captured_name, _)| *captured_name == name).count();
    let source_count = capture_count + usize::from(cache.fields.contains_key(name));
    let route = &pattern.text;
    let message = match source_count {
        0 if cache.defaults.contains_key(name) => return Ok(()),
        // The id of a replayed cache is its URL, so its routes need not have the same parameters.
        0 if cache.replay.is_some() => return Ok(()),
        0 => format!("route `{route}` does not capture `{name}`: add it to the route or to `defaults`"),
        1 => return Ok(()),
        _ => format!("parameter `{name}` is captured more than once for route `{route}`"),
    };
    Err(ConfigError::new("match", message))
}

pub(super) fn validate_sql_parameters(cache: &RawCacheConfig, parameters: &[Parameter]) -> Result<(), ConfigError> {
    if let Some(name) = cache.ids.as_ref().and_then(|sql| sql.get_parameter_names().next()) {
        return Err(ConfigError::new("ids", format!("`ids` takes no parameters, but uses `:{name}`")));
    }
    let Some(sql) = &cache.sql else { return Ok(()) };
    if let Some(name) = sql.get_parameter_names().find(|name| !has_parameter(parameters, name)) {
        let message = format!("`:{name}` is not a parameter of this cache's `match` or `fields`");
        return Err(ConfigError::new("sql", message));
    }
    if sql.get_parameter_names().next().is_none()
        && let Some(Parameter { name, .. }) = parameters.first()
    {
        return Err(ConfigError::new("sql", format!("`sql` uses no parameter: add `WHERE {name} IN (:{name})`")));
    }
    Ok(())
}
