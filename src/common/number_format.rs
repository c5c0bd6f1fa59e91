//! Number formats for summaries and messages.

/// `1,234,567`
pub fn format_count(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

/// `12.3%`
pub fn format_percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
