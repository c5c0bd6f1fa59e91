//! JSON lines. A server writes the same keys in the same order, so `serde_json` parses only the first line of a shape.

use std::borrow::Cow;
use std::ops::Range;

use foldhash::HashMap;
use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::RecordSplitter;
use super::json_shape::{JsonShape, exceeds_max_depth};
use crate::parse::conventions::Conventions;
use crate::parse::escaping::Escaping;
use crate::parse::field_mapping::{FieldAliases, FieldIndex, RawFields, TimeColumn, normalize_name};
use crate::parse::rejection::{MALFORMED, NonEvent, RejectionReason};

const MAX_CACHED_SHAPES: usize = 8;
const MAX_CACHED_OBJECT_PATHS: usize = 4096;

#[derive(Clone)]
pub struct JsonFormat {
    aliases: FieldAliases,
    time_column: TimeColumn,
    /// The fields that distinguish a request from an application's other lines, which are skipped. Must be set before
    /// the first record is split.
    pub required_fields: Vec<FieldIndex>,
    /// The most recently used shape is first.
    shapes: Vec<MappedShape>,
    /// Memoizes `FieldAliases::has_nested_alias`.
    nested_alias_cache: HashMap<String, bool>,
}

#[derive(Clone)]
struct MappedShape {
    shape: JsonShape<Vec<FieldIndex>>,
    conventions: Conventions,
    /// The result for every line of this shape.
    split_result: Result<(), NonEvent>,
}

/// A scalar, or a container that has no member that the job reads.
struct Leaf {
    /// The normalized keys that lead to the value, joined by `.`.
    path: String,
    range: Range<usize>,
}

impl JsonFormat {
    pub fn new(aliases: &FieldAliases, time_column: TimeColumn) -> JsonFormat {
        JsonFormat {
            aliases: aliases.clone(),
            time_column,
            required_fields: Vec::new(),
            shapes: Vec::new(),
            nested_alias_cache: HashMap::default(),
        }
    }

    fn build_shape(&mut self, line: &[u8]) -> Result<MappedShape, NonEvent> {
        if exceeds_max_depth(line) {
            return Err(NonEvent::Rejected(RejectionReason::TooDeep));
        }
        let text = replace_invalid_syntax(line);
        let mut leaves = Vec::new();
        self.collect_leaves(&text, &text, "", &mut leaves).ok_or(MALFORMED)?;
        leaves.sort_by_key(|leaf| leaf.range.start);
        let (paths, ranges): (Vec<_>, Vec<_>) = leaves.into_iter().map(|leaf| (leaf.path, leaf.range)).unzip();
        let mut mapping = self.aliases.map_columns(&paths);
        if self.time_column == TimeColumn::Inferred {
            mapping.infer_time_column(&paths);
        }
        let has_request_line = mapping.has_field(FieldIndex::REQUEST);
        let has_field =
            |&field: &FieldIndex| mapping.has_field(field) || (has_request_line && field != FieldIndex::STATUS);
        let split_result = self.required_fields.iter().all(has_field).ok_or(NonEvent::Skipped);
        let shape = JsonShape::new(line, ranges.into_iter().zip(mapping.fields_by_column));
        Ok(MappedShape { shape, conventions: mapping.conventions, split_result })
    }

    /// `object` is a substring of `line`. Returns `None` if it is not a JSON object.
    fn collect_leaves(&mut self, line: &str, object: &str, path_prefix: &str, leaves: &mut Vec<Leaf>) -> Option<()> {
        for (key, value) in serde_json::from_str::<IndexMap<String, &RawValue>>(object).ok()? {
            let path = normalize_name(&format!("{path_prefix}{key}"));
            let value = value.get();
            if value.starts_with('{') && self.has_nested_alias(&path) {
                self.collect_leaves(line, value, &(path + "."), leaves)?;
            } else {
                let start = value.as_ptr().addr() - line.as_ptr().addr();
                leaves.push(Leaf { path, range: start..start + value.len() });
            }
        }
        Some(())
    }

    fn has_nested_alias(&mut self, object_path: &str) -> bool {
        if self.nested_alias_cache.len() > MAX_CACHED_OBJECT_PATHS {
            self.nested_alias_cache.clear();
        }
        let entry = self.nested_alias_cache.entry(object_path.to_owned());
        *entry.or_insert_with(|| self.aliases.has_nested_alias(object_path))
    }
}

/// nginx can log invalid UTF-8 and `\xHH` in JSON. Replacing bytes one for one preserves the offsets.
pub fn replace_invalid_syntax(line: &[u8]) -> Cow<'_, str> {
    let text: Cow<str> = match str::from_utf8(line) {
        Ok(text) => text.into(),
        Err(_) => line.iter().map(|&byte| if byte.is_ascii() { char::from(byte) } else { '_' }).collect(),
    };
    if text.contains(r"\x") { text.replace(r"\\", "__").replace(r"\x", "__").into() } else { text }
}

impl MappedShape {
    #[inline]
    fn split_line<'a>(&self, line: &'a [u8], fields: &mut RawFields<'a>) -> Option<()> {
        fields.conventions = self.conventions;
        self.shape.scan_line(line, |field_indexes, text| fields.set_fields(field_indexes, text))
    }
}

impl RecordSplitter for JsonFormat {
    #[inline]
    fn get_escaping(&self) -> Escaping {
        Escaping::Json
    }

    #[inline]
    fn split_record<'a>(&mut self, line: &'a [u8], fields: &mut RawFields<'a>) -> Result<(), NonEvent> {
        for index in 0..self.shapes.len() {
            if self.shapes[index].split_line(line, fields).is_some() {
                if index > 0 {
                    self.shapes[..=index].rotate_right(1);
                }
                return self.shapes[0].split_result;
            }
            fields.clear();
        }
        let shape = self.build_shape(line)?;
        shape.split_line(line, fields).ok_or(MALFORMED)?;
        self.shapes.truncate(MAX_CACHED_SHAPES - 1);
        self.shapes.insert(0, shape);
        self.shapes[0].split_result
    }
}
