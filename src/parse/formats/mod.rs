//! The log formats. Each splits a record into raw fields, and leaves their interpretation to the event builder.

pub mod catalog;
pub mod combined;
pub mod csv;
pub mod json;
mod json_shape;
pub mod monitor;
mod named_groups;
mod server_format;
mod template;
pub mod text;
pub mod w3c;

use super::escaping::Escaping;
use super::field_mapping::RawFields;
use super::rejection::NonEvent;

#[derive(Clone)]
pub enum FormatSplitter {
    Combined(combined::CombinedFormat),
    Templates(template::TemplateFormat),
    W3c(w3c::W3cFormat),
    Json(json::JsonFormat),
    Csv(csv::CsvFormat),
    Monitor(monitor::MonitorFormat),
    Regex(named_groups::RegexFormat),
    Text(text::TextFormat),
}

pub trait RecordSplitter {
    fn get_escaping(&self) -> Escaping;

    /// `record` is not blank, and `fields` is cleared.
    fn split_record<'a>(&mut self, record: &'a [u8], fields: &mut RawFields<'a>) -> Result<(), NonEvent>;

    /// Returns the end of the record at the start of `input`. `line_end` is the end of its first line.
    #[inline]
    fn find_record_end(&self, _input: &[u8], line_end: usize) -> usize {
        line_end
    }
}
