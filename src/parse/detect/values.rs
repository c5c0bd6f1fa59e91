//! Recognizes the kind of a column's values.

use crate::parse::numbers::parse_duration_with_unit;
use crate::parse::text_search::{is_http_method, is_known_status};

/// The share of a column's values that must be valid for a field.
const MIN_VALID_PERCENT: usize = 75;
/// The share of a column of routes that must have a parameter.
const MIN_TEMPLATE_PERCENT: usize = 20;

pub fn are_values_valid(values: &[String], mut is_valid: impl FnMut(&str) -> bool) -> bool {
    let valid_count = values.iter().filter(|value| is_valid(value)).count();
    valid_count > 0 && 100 * valid_count >= MIN_VALID_PERCENT * values.len()
}

pub fn is_method(text: &str) -> bool {
    is_http_method(text.as_bytes())
}

pub fn is_target(text: &str) -> bool {
    text.starts_with('/') || text.starts_with("http://") || text.starts_with("https://")
}

pub fn are_log_files(values: &[String]) -> bool {
    !values.is_empty() && values.iter().all(|text| text.starts_with("/var/log/") || text.ends_with(".log"))
}

/// Returns whether `routes` has templates such as `/product/:id`, and `targets` has none, but an instance of each.
pub fn has_instances_of_templates(targets: &[String], routes: &[String]) -> bool {
    let prefixes: Vec<_> = routes.iter().filter_map(|route| find_template_prefix(route)).collect();
    // A client can send a template by mistake, but not that often.
    let has_enough_templates = 100 * prefixes.len() >= MIN_TEMPLATE_PERCENT * routes.len();
    // The prefix `/` is no evidence, because every target has it.
    let literal_prefixes: Vec<_> = prefixes.into_iter().filter(|&prefix| prefix != "/").collect();
    has_enough_templates
        && !literal_prefixes.is_empty()
        && targets.iter().all(|target| find_template_prefix(target).is_none())
        && literal_prefixes.iter().all(|prefix| targets.iter().any(|target| target.contains(prefix)))
}

/// Returns the text before the first segment that is a parameter.
fn find_template_prefix(route: &str) -> Option<&str> {
    let path = route.split('?').next()?;
    let slash_index = ["/:", "/{", "/<"].iter().filter_map(|marker| path.find(marker)).min()?;
    Some(&path[..=slash_index])
}

/// Returns whether each of `targets` is the corresponding one of `relative_targets` under a router's mount path.
pub fn has_mounted_paths(targets: &[String], relative_targets: &[String]) -> bool {
    let is_mounted = |(target, relative): (&String, &String)| target.ends_with(relative.trim_start_matches('/'));
    targets.len() == relative_targets.len() && targets.iter().zip(relative_targets).all(is_mounted)
}

pub fn is_request_line(text: &str) -> bool {
    match text.splitn(4, ' ').collect::<Vec<_>>()[..] {
        [method, target] => is_method(method) && is_target(target),
        [method, target, version] => is_method(method) && is_target(target) && version.starts_with("HTTP"),
        _ => false,
    }
}

pub fn is_query(text: &str) -> bool {
    text.contains('=') && !text.contains(' ') && !is_target(text)
}

pub fn is_host_name(text: &str) -> bool {
    text.contains('.') && text.contains(char::is_alphabetic) && !text.contains([' ', '/'])
}

pub fn is_status(text: &str) -> bool {
    is_known_status(text.trim_end_matches(".0").as_bytes())
}

pub fn is_number(text: &str) -> bool {
    text.parse::<f64>().is_ok()
}

/// Too small to be a Unix time, and not zero-padded like `093000`.
pub fn is_small_number(text: &str) -> bool {
    text.parse::<f64>().is_ok_and(|number| number < 1e5) && (text.contains('.') || text.len() < "HHMMSS".len())
}

pub fn is_duration(text: &str) -> bool {
    parse_duration_with_unit(text).is_some()
}

pub fn is_clock_time(text: &str) -> bool {
    matches!(text.as_bytes(), [b'0'..=b'9', b':', ..] | [b'0'..=b'2', b'0'..=b'9', b':', ..])
        && text.len() <= "HH:MM:SS.nnnnnnnnn".len()
}
