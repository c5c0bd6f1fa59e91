//! Any format, defined by a regex whose capture groups are named like columns.

use regex::bytes::{CaptureLocations, Regex};

use super::RecordSplitter;
use crate::parse::escaping::Escaping;
use crate::parse::field_mapping::{ColumnMapping, FieldAliases, RawFields};
use crate::parse::rejection::{MALFORMED, NonEvent};

#[derive(Clone)]
pub struct RegexFormat {
    regex: Regex,
    groups: CaptureLocations,
    pub mapping: ColumnMapping,
}

impl RegexFormat {
    pub fn new(regex: &Regex, aliases: &FieldAliases) -> RegexFormat {
        let mapping = aliases.map_columns(regex.capture_names().map(Option::unwrap_or_default));
        RegexFormat { regex: regex.clone(), groups: regex.capture_locations(), mapping }
    }
}

impl RecordSplitter for RegexFormat {
    fn get_escaping(&self) -> Escaping {
        Escaping::Verbatim
    }

    fn split_record<'a>(&mut self, line: &'a [u8], fields: &mut RawFields<'a>) -> Result<(), NonEvent> {
        self.regex.captures_read(&mut self.groups, line).ok_or(MALFORMED)?;
        for (group_index, field_indexes) in self.mapping.fields_by_column.iter().enumerate() {
            if let Some((start, end)) = self.groups.get(group_index) {
                fields.set_fields(field_indexes, &line[start..end]);
            }
        }
        fields.conventions = self.mapping.conventions;
        Ok(())
    }
}
