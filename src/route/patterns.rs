//! Infers patterns such as `/product/{id:int}` from URL paths and Redis keys.

use foldhash::{HashMap, HashSet};

/// A segment is a parameter if it has this many distinct values in paths that are otherwise equal.
pub const MIN_DISTINCT_VALUES: usize = 8;
/// The first segment of a URL path usually names a section of the site, so it needs more values to be a parameter.
const MIN_DISTINCT_FIRST_SEGMENTS: usize = 64;
/// Later segments are not generalized.
const MAX_SEGMENT_COUNT: usize = 12;
/// Every number with this many digits fits in an `i64`.
const MAX_INTEGER_DIGITS: usize = 18;
const MAX_EXTENSION_LENGTH: usize = 10;
/// A parameter is followed by `.*` if more than this percentage of its values have a file extension.
const EXTENSION_PERCENT: usize = 80;
/// These have a meaning in a pattern, so they are percent-encoded in literal segments.
const METACHARACTERS: &[u8] = b"{}*";

/// Returns `/` for a URL path and `:` for a Redis key.
fn detect_separator(path: &[u8]) -> u8 {
    if path.starts_with(b"/") { b'/' } else { b':' }
}

/// Returns the placeholder for an integer or a UUID.
pub fn infer_placeholder(text: &[u8]) -> Option<&'static str> {
    // A number with a leading zero is a string id.
    let has_canonical_start = matches!(text, [b'1'..=b'9', ..] | [b'0']);
    if has_canonical_start && text.len() <= MAX_INTEGER_DIGITS && text.iter().all(u8::is_ascii_digit) {
        Some("{id:int}")
    } else if text.len() == uuid::fmt::Hyphenated::LENGTH && uuid::Uuid::try_parse_ascii(text).is_ok() {
        Some("{id:uuid}")
    } else {
        None
    }
}

/// Appends `path` to `output`, with placeholders for its integers and UUIDs.
pub fn append_typed_path(path: &[u8], output: &mut Vec<u8>) {
    let separator = detect_separator(path);
    for (index, segment) in path.split(|&byte| byte == separator).enumerate() {
        if index > 0 {
            output.push(separator);
        }
        let first_dot = segment.iter().position(|&byte| byte == b'.');
        let extension_start = first_dot.filter(|&dot| segment.get(dot + 1).is_some_and(u8::is_ascii_alphabetic));
        let (stem, extension) = segment.split_at(extension_start.unwrap_or(segment.len()));
        match infer_placeholder(stem) {
            Some(placeholder) => {
                output.extend_from_slice(placeholder.as_bytes());
                output.extend_from_slice(extension);
            }
            None => append_escaped(segment, output),
        }
    }
}

fn append_escaped(segment: &[u8], output: &mut Vec<u8>) {
    for &byte in segment {
        if METACHARACTERS.contains(&byte) {
            output.extend_from_slice(percent_encoding::percent_encode_byte(byte).as_bytes());
        } else {
            output.push(byte);
        }
    }
}

/// Returns the pattern of each typed path, with a placeholder for each segment that has many distinct values.
pub fn infer_patterns(paths: &[&str]) -> Vec<String> {
    let get_separator = |path: &str| char::from(detect_separator(path.as_bytes()));
    let mut split_paths: Vec<Vec<&str>> = paths.iter().map(|path| path.split(get_separator(path)).collect()).collect();
    let segment_count = split_paths.iter().map(Vec::len).max().unwrap_or(0).min(MAX_SEGMENT_COUNT);
    for segment_index in (1..segment_count).rev() {
        for path_indexes in group_by_other_segments(&split_paths, segment_index) {
            let values: HashSet<&str> = path_indexes.iter().map(|&index| split_paths[index][segment_index]).collect();
            let is_first_url_segment = segment_index == 1 && paths[path_indexes[0]].starts_with('/');
            let min_value_count = if is_first_url_segment { MIN_DISTINCT_FIRST_SEGMENTS } else { MIN_DISTINCT_VALUES };
            if values.len() < min_value_count {
                continue;
            }
            let extension_count = values.iter().filter(|value| has_extension(value)).count();
            let placeholder = if 100 * extension_count > EXTENSION_PERCENT * values.len() { "{id}.*" } else { "{id}" };
            for index in path_indexes {
                split_paths[index][segment_index] = placeholder;
            }
        }
    }
    split_paths.iter().zip(paths).map(|(segments, path)| segments.join(&get_separator(path).to_string())).collect()
}

/// Groups the indexes of the paths that differ only in a literal segment at `segment_index`.
fn group_by_other_segments(split_paths: &[Vec<&str>], segment_index: usize) -> Vec<Vec<usize>> {
    let mut groups = HashMap::<Vec<&str>, Vec<usize>>::default();
    for (path_index, segments) in split_paths.iter().enumerate() {
        if segments.get(segment_index).is_some_and(|segment| !segment.is_empty() && !segment.contains('{')) {
            let other_segments = [&segments[..segment_index], &segments[segment_index + 1..]].concat();
            groups.entry(other_segments).or_default().push(path_index);
        }
    }
    groups.into_values().collect()
}

fn has_extension(segment: &str) -> bool {
    let Some((_, extension)) = segment.rsplit_once('.') else { return false };
    extension.len() <= MAX_EXTENSION_LENGTH && extension.starts_with(char::is_alphabetic)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_and_uuids_become_placeholders() {
        let cases = [
            ("/p/12.json", "/p/{id:int}.json"),
            ("/p/012/v1.2/a*", "/p/012/v1.2/a%2A"),
            ("user:67e55044-10b1-426f-9247-bb680e5fe0c8:cart", "user:{id:uuid}:cart"),
        ];
        for (path, expected) in cases {
            let mut actual = Vec::new();
            append_typed_path(path.as_bytes(), &mut actual);
            assert_eq!(String::from_utf8(actual).unwrap(), expected);
        }
    }

    #[test]
    fn segment_becomes_parameter_at_minimum_distinct_values() {
        let infer_first_pattern = |template: &str, path_count: usize| {
            let paths: Vec<_> = (0..path_count).map(|index| template.replace('#', &index.to_string())).collect();
            infer_patterns(&paths.iter().map(String::as_str).collect::<Vec<_>>()).remove(0)
        };
        assert_eq!(infer_first_pattern("/tag/t#", 7), "/tag/t0");
        assert_eq!(infer_first_pattern("/tag/t#", 8), "/tag/{id}");
        assert_eq!(infer_first_pattern("/image/i#.png", 8), "/image/{id}.*");
        assert_eq!(infer_first_pattern("/section#", 63), "/section0");
        assert_eq!(infer_first_pattern("/section#", 64), "/{id}");
    }
}
