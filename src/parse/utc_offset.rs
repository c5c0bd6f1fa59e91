//! Parses the spellings of a UTC offset.

use chrono::FixedOffset;

const SECONDS_PER_HOUR: i32 = 3600;

/// The abbreviations that have one common meaning, by their offset in hours.
const ABBREVIATIONS: [(i32, &str); 15] = [
    (-8, "PST"),
    (-7, "PDT MST"),
    (-6, "MDT"),
    (-5, "EST CDT"),
    (-4, "EDT"),
    (0, "UTC GMT WET"),
    (1, "CET WEST"),
    (2, "CEST EET"),
    (3, "EEST MSK"),
    (8, "HKT SGT AWST"),
    (9, "JST KST"),
    (10, "AEST"),
    (11, "AEDT"),
    (12, "NZST"),
    (13, "NZDT"),
];
/// Each names several zones, so it is valid only if the job's zone has it.
const AMBIGUOUS_ABBREVIATIONS: &str = "AST BST CST IST";

pub fn list_zone_abbreviations() -> impl Iterator<Item = &'static str> {
    let lists = ABBREVIATIONS.iter().map(|(_, names)| *names).chain([AMBIGUOUS_ABBREVIATIONS]);
    lists.flat_map(|names| names.split(' '))
}

/// Accepts `Z`, `CET`, `+01`, `+0100`, `+01:00` and `UTC+1`. Ignores a name after an offset, as in `+0100 CET`.
pub fn parse_utc_offset(text: &str) -> Option<FixedOffset> {
    if text.eq_ignore_ascii_case("Z") {
        return FixedOffset::east_opt(0);
    }
    if let Some((hours, _)) = ABBREVIATIONS.iter().find(|(_, names)| names.split(' ').any(|name| name == text)) {
        return FixedOffset::east_opt(hours * SECONDS_PER_HOUR);
    }
    let offset = text.trim_start_matches("UTC").trim_start_matches("GMT").split_whitespace().next()?;
    let (sign, digits) = offset.split_at_checked(1)?;
    let digits = digits.replace(':', "");
    // Hours can lack their leading zero, and minutes can be omitted.
    let padded_digits = if digits.len() <= "HH".len() { format!("{digits:0>2}00") } else { format!("{digits:0>4}") };
    (!digits.is_empty()).then(|| format!("{sign}{padded_digits}").parse().ok())?
}
