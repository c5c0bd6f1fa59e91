//! Proposes caches for the requests in a log sample.

use anyhow::{Context, Result};
use foldhash::HashSet;

use crate::setup::log_sample::LogSample;
use crate::setup::route_discovery::{discover_routes, infer_type_suffix};

const MAX_CACHE_COUNT: usize = 5;
/// A route is proposed only if the busiest route has at most this many times its requests.
const MAX_TRAFFIC_RATIO: usize = 20;
/// Substrings of the names of columns that identify the requester or the time.
const IGNORED_COLUMN_SUBSTRINGS: [&str; 9] =
    ["user", "session", "client", "customer", "visitor", "time", "date", "_at", "mail"];
/// Substrings of the names of columns that identify the requested resource.
const ID_COLUMN_SUBSTRINGS: [&str; 8] = ["product", "item", "sku", "code", "query", "key", "article", "_id"];
/// A log with one of these columns is an application's, whose other columns are mostly not ids.
const LOG_LEVEL_COLUMNS: [&str; 6] = ["level", "levelname", "lvl", "severity", "log.level", "@l"];
/// Substrings of the names of an application log's own ids and codes.
const TRACING_COLUMN_SUBSTRINGS: [&str; 7] = ["req", "trace", "span", "thread", "process", "status", "error"];

pub enum IdSource {
    /// A pattern for `match`, whose last placeholder is named `id`.
    Route(String),
    /// A log field for `fields`, with an optional type suffix.
    Field(String),
}

pub struct CacheProposal {
    pub name: String,
    pub id_source: IdSource,
    pub request_share: f64,
}

impl CacheProposal {
    /// Uses each whole path as an id.
    pub fn from_paths() -> CacheProposal {
        CacheProposal { name: "page".into(), id_source: IdSource::Field("path".into()), request_share: 1.0 }
    }

    /// Matches the path of every GET request.
    pub fn from_catch_all() -> CacheProposal {
        CacheProposal { id_source: IdSource::Route("GET /{path:path}".into()), ..CacheProposal::from_paths() }
    }

    /// `column` must be the first kept field of the events in `sample`.
    pub fn from_column(column: &str, sample: &LogSample) -> CacheProposal {
        let values: Vec<_> =
            sample.events.iter().filter_map(|event| event.fields.first()).map(|field| &field[..]).collect();
        let id_source = IdSource::Field(format!("{column}{}", infer_type_suffix(&values)));
        CacheProposal { name: derive_cache_name(column), id_source, request_share: 1.0 }
    }
}

/// Proposes a cache for each of the busiest routes.
pub fn propose_route_caches(sample: &LogSample) -> Vec<CacheProposal> {
    let mut routes = discover_routes(&sample.events);
    let min_request_count = routes.first().map_or(0, |route| route.request_count / MAX_TRAFFIC_RATIO);
    routes.truncate(MAX_CACHE_COUNT);
    routes.retain(|route| route.request_count >= min_request_count);
    let mut used_names = HashSet::default();
    let mut proposals = Vec::new();
    for (index, route) in routes.into_iter().enumerate() {
        let mut name = derive_cache_name(get_last_constant_segment(&route.pattern));
        if !used_names.insert(name.clone()) {
            name = format!("{name}_{}", index + 1);
        }
        let request_share = route.request_count as f64 / sample.events.len() as f64;
        proposals.push(CacheProposal { name, id_source: IdSource::Route(route.pattern), request_share });
    }
    proposals
}

/// Returns the column most likely to identify the requested resource.
pub fn select_id_column(columns: &[String]) -> Result<&String> {
    let contains_any = |column: &str, substrings: &[&str]| {
        substrings.iter().any(|substring| column.to_lowercase().contains(substring))
    };
    let is_application_log = columns.iter().any(|column| LOG_LEVEL_COLUMNS.contains(&column.to_lowercase().as_str()));
    let is_resource_id =
        |column: &str| contains_any(column, &ID_COLUMN_SUBSTRINGS) && !contains_any(column, &TRACING_COLUMN_SUBSTRINGS);
    columns
        .iter()
        .filter(|column| !is_application_log || is_resource_id(column))
        .filter(|column| !column.is_empty() && *column != "ts" && !contains_any(column, &IGNORED_COLUMN_SUBSTRINGS))
        .min_by_key(|column| !contains_any(column, &ID_COLUMN_SUBSTRINGS))
        .with_context(|| {
            format!(
                "the logs have no paths and no recognizable id column: set --names path=FIELD or --unwrap FIELD, \
                 or write a [[cache]] with `fields` manually. Their fields are: {}",
                columns.join(", ")
            )
        })
}

/// Returns the segment before the first placeholder or the query string.
fn get_last_constant_segment(route: &str) -> &str {
    let constant_prefix = route.trim_start_matches("GET ").split(['{', '?']).next().unwrap_or_default();
    constant_prefix.rsplit(['/', ':']).find(|segment| !segment.is_empty()).unwrap_or_default()
}

fn derive_cache_name(text: &str) -> String {
    let sanitized = text.to_lowercase().replace(|character: char| !character.is_alphanumeric(), "_");
    let name = sanitized.trim_end_matches("_id").trim_matches('_');
    if name.is_empty() { "item".into() } else { name.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cache_name_is_the_last_constant_segment() {
        let derive_name = |route| derive_cache_name(get_last_constant_segment(route));
        assert_eq!(derive_name("GET /api/Blog-Posts/{id:int}/comments"), "blog_posts");
        assert_eq!(derive_name("GET /search?q={id}"), "search");
        assert_eq!(derive_name("GET /{id}"), "item");
    }

    #[test]
    fn id_column_identifies_the_resource_and_not_the_user() {
        let columns = ["user_id", "colour", "sku", "clicked_at"].map(String::from);
        assert_eq!(select_id_column(&columns).unwrap(), "sku");
        assert!(select_id_column(&columns[..1]).is_err());
        let application_columns = ["level", "msg", "request_id", "sku"].map(String::from);
        assert_eq!(select_id_column(&application_columns).unwrap(), "sku");
        assert!(select_id_column(&application_columns[..3]).is_err());
    }
}
