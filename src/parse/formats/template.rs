//! Formats that are variables between fixed delimiters: nginx and Apache formats, HAProxy, Envoy and load balancers.

use bstr::ByteSlice;

use super::RecordSplitter;
use super::server_format::ServerFormat;
use crate::parse::conventions::{Conventions, UrlEncoding};
use crate::parse::escaping::Escaping;
use crate::parse::field_mapping::{FieldAliases, FieldIndex, RawFields};
use crate::parse::rejection::{MALFORMED, NonEvent};

/// A complete line, then one that was cut within its request.
pub const HAPROXY_LAYOUTS: [&str; 2] = [
    concat!(
        "$remote_addr:$port [$time] $frontend $backend/$server $tq/$tw/$tc/$tr/$duration_ms $status $bytes ",
        "$captures \"$request\""
    ),
    concat!(
        "$remote_addr:$port [$time] $frontend $backend/$server $tq/$tw/$tc/$tr/$duration_ms $status $bytes ",
        "$captures \"$truncated_request"
    ),
];
/// A last variable with this name holds the start of a request line.
const TRUNCATED_REQUEST: &str = "truncated_request";
/// HAProxy cuts a line at 1,024 bytes, including its syslog header. A shorter line is corrupt or still being written.
const MIN_TRUNCATED_LINE_BYTES: usize = 768;

/// Istio's layout, then Envoy's default.
pub const ENVOY_LAYOUTS: [&str; 2] = [
    concat!(
        "[$time] \"$request\" $status $flags $details $termination \"$failure\" $received $bytes $duration_ms ",
        "$upstream_time \"$remote_addr\" \"$http_user_agent\" \"$request_id\" \"$host\" \""
    ),
    concat!(
        "[$time] \"$request\" $status $flags $received $bytes $duration_ms $upstream_time \"$remote_addr\" ",
        "\"$http_user_agent\" \"$request_id\" \"$host\" \""
    ),
];

/// An application load balancer, then a classic one, which has no leading type.
pub const ALB_LAYOUTS: [&str; 2] = [
    concat!(
        "$type $time $elb $remote_addr $backend $t1 $duration_s $t3 $status $backend_status $received $bytes ",
        "\"$request\" \"$http_user_agent\""
    ),
    concat!(
        "$time $elb $remote_addr $backend $t1 $duration_s $t3 $status $backend_status $received $bytes ",
        "\"$request\" \"$http_user_agent\""
    ),
];

const URI_VARIABLES: [&str; 3] = ["uri", "request_uri", "document_uri"];
const DECODED_URI_VARIABLES: [&str; 2] = ["uri", "document_uri"];
const MAX_STATUS_DIGITS: usize = 3;

/// Splits a line with the first of its templates that matches.
#[derive(Clone)]
pub struct TemplateFormat {
    templates: Vec<Template>,
    escaping: Escaping,
}

#[derive(Clone)]
struct Template {
    /// The text before the first variable.
    prefix: Vec<u8>,
    columns: Vec<Column>,
    conventions: Conventions,
    has_timestamp: bool,
    ends_in_truncated_request: bool,
}

#[derive(Clone)]
struct Column {
    field_indexes: Vec<FieldIndex>,
    /// The text that follows the value. If it is empty, the value extends to the end of the line.
    delimiter: Vec<u8>,
    /// The number of times that `delimiter` occurs within the value, as a space does before a UTC offset.
    inner_delimiter_count: usize,
}

/// A `$name` or `${name}` in a layout, and the text up to the next one.
struct Variable<'a> {
    name: String,
    delimiter: &'a str,
    url_encoding: UrlEncoding,
}

impl TemplateFormat {
    /// Compiles `layouts`, which are in the notation of nginx's `log_format`.
    pub fn from_layouts(layouts: &[&str], aliases: &FieldAliases) -> TemplateFormat {
        let templates = layouts.iter().map(|layout| Template::new(layout, "", aliases)).collect();
        TemplateFormat { templates, escaping: Escaping::Backslash }
    }

    pub fn from_server_format(format: &ServerFormat, aliases: &FieldAliases) -> TemplateFormat {
        let template = Template::new(&format.layout, &format.format_example_time(), aliases);
        TemplateFormat { templates: vec![template], escaping: format.escaping }
    }

    pub fn has_timestamp(&self) -> bool {
        self.templates.iter().all(|template| template.has_timestamp)
    }
}

impl RecordSplitter for TemplateFormat {
    fn get_escaping(&self) -> Escaping {
        self.escaping
    }

    fn split_record<'a>(&mut self, line: &'a [u8], fields: &mut RawFields<'a>) -> Result<(), NonEvent> {
        for template in &self.templates {
            if template.split_line(line, fields).is_some() {
                return Ok(());
            }
            fields.clear();
        }
        Err(MALFORMED)
    }
}

impl Template {
    /// `example_time` is a value of `$time`, which can contain that variable's delimiter.
    fn new(layout: &str, example_time: &str, aliases: &FieldAliases) -> Template {
        let mut parts = layout.split('$');
        let prefix = parts.next().unwrap_or_default().into();
        let variables = merge_adjacent_variables(parts.map(Variable::parse));
        let mapping = aliases.map_columns(variables.iter().map(|variable| &variable.name));
        let has_timestamp = mapping.has_timestamp();
        let mut conventions = mapping.conventions;
        if let Some(index) = mapping.fields_by_column.iter().position(|fields| fields.contains(&FieldIndex::TARGET))
            && !mapping.has_field(FieldIndex::REQUEST)
        {
            conventions.url_encoding = variables[index].url_encoding;
        }
        let ends_in_truncated_request = variables.last().is_some_and(|variable| variable.name == TRUNCATED_REQUEST);
        let columns = variables.iter().zip(mapping.fields_by_column).map(|(variable, field_indexes)| Column {
            field_indexes,
            delimiter: variable.delimiter.into(),
            inner_delimiter_count: variable.count_inner_delimiters(example_time),
        });
        Template { prefix, columns: columns.collect(), conventions, has_timestamp, ends_in_truncated_request }
    }

    fn split_line<'a>(&self, line: &'a [u8], fields: &mut RawFields<'a>) -> Option<()> {
        let mut rest = line.strip_prefix(&self.prefix[..])?;
        let columns = &self.columns[..self.columns.len() - usize::from(self.ends_in_truncated_request)];
        for column in columns {
            let end = column.find_value_end(rest)?;
            fields.set_fields(&column.field_indexes, &rest[..end]);
            rest = &rest[end + column.delimiter.len()..];
        }
        if self.ends_in_truncated_request {
            (line.len() >= MIN_TRUNCATED_LINE_BYTES).then_some(())?;
            fields.set_field(FieldIndex::REQUEST, drop_truncated_component(rest));
        }
        fields.conventions = self.conventions;
        // An invalid status shows that the columns are misaligned.
        let status = fields.get_standard_field(FieldIndex::STATUS);
        let is_status_valid =
            status.len() <= MAX_STATUS_DIGITS && status.iter().all(|&byte| byte.is_ascii_digit() || byte == b'-');
        is_status_valid.then_some(())
    }
}

/// Removes the path or the query parameter that was cut, which would otherwise count for a wrong id.
fn drop_truncated_component(request: &[u8]) -> &[u8] {
    let mut space_indexes = request.find_iter(" ");
    let method_end = space_indexes.next().map_or(0, |index| index + 1);
    let last_query_separator = request.rfind_byteset(b"?&").filter(|_| request.contains(&b'?'));
    &request[..space_indexes.next().or(last_query_separator).unwrap_or(method_end)]
}

impl<'a> Variable<'a> {
    /// `text` follows a `$`.
    fn parse(text: &'a str) -> Variable<'a> {
        let braced = text.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (name, delimiter) = braced.unwrap_or_else(|| {
            let name_end = text.find(|character: char| !character.is_ascii_alphanumeric() && character != '_');
            text.split_at(name_end.unwrap_or(text.len()))
        });
        let url_encoding =
            if DECODED_URI_VARIABLES.contains(&name) { UrlEncoding::DecodedPath } else { UrlEncoding::AsSent };
        Variable { name: name.into(), delimiter, url_encoding }
    }

    fn count_inner_delimiters(&self, example_time: &str) -> usize {
        match (self.name.as_str(), self.delimiter) {
            ("time_local", " ") => 1,
            ("request", " ") => 2,
            ("time", delimiter) if !delimiter.is_empty() => example_time.matches(delimiter).count(),
            _ => 0,
        }
    }
}

/// Variables without a delimiter between them are one column. If one of them is a URI, the column is the target.
fn merge_adjacent_variables<'a>(variables: impl Iterator<Item = Variable<'a>>) -> Vec<Variable<'a>> {
    let mut merged: Vec<Variable> = Vec::new();
    for variable in variables {
        match merged.last_mut() {
            Some(previous) if previous.delimiter.is_empty() => {
                if [previous.url_encoding, variable.url_encoding] != [UrlEncoding::AsSent; 2] {
                    previous.url_encoding = UrlEncoding::DecodedPathAndQuery;
                }
                if URI_VARIABLES.iter().any(|&name| name == previous.name || name == variable.name) {
                    previous.name = "request_uri".into();
                } else {
                    previous.name.push_str(&variable.name);
                }
                previous.delimiter = variable.delimiter;
            }
            _ => merged.push(variable),
        }
    }
    merged
}

impl Column {
    #[inline]
    fn find_value_end(&self, text: &[u8]) -> Option<usize> {
        let Some(&first_byte) = self.delimiter.first() else {
            // A number ends at a space, so that a line can have more columns than the layout.
            let is_numeric = self.field_indexes.iter().any(|field| field.is_numeric());
            return Some(memchr::memchr(b' ', text).filter(|_| is_numeric).unwrap_or(text.len()));
        };
        let mut offset = 0;
        let mut delimiters_to_skip = self.inner_delimiter_count;
        loop {
            let index = offset + memchr::memchr2(first_byte, b'\\', text.get(offset..)?)?;
            if text[index] != first_byte {
                // Skip the backslash and the byte that it escapes.
                offset = index + 2;
                continue;
            }
            offset = index + 1;
            if !self.starts_with_delimiter(&text[index..]) || (self.delimiter == b" " && is_inside_list(text, index)) {
                continue;
            }
            if delimiters_to_skip == 0 {
                return Some(index);
            }
            delimiters_to_skip -= 1;
        }
    }

    /// Compares in a loop, because most delimiters are too short to be worth a call to `memcmp`.
    #[inline(always)]
    fn starts_with_delimiter(&self, text: &[u8]) -> bool {
        text.len() >= self.delimiter.len() && self.delimiter.iter().zip(text).all(|(expected, byte)| expected == byte)
    }
}

/// nginx writes lists of addresses and upstreams as `a, b : c`.
#[inline(always)]
fn is_inside_list(text: &[u8], space_index: usize) -> bool {
    let (before, after) = text.split_at(space_index);
    before.ends_with(b",") || before.ends_with(b" :") || after.starts_with(b" : ")
}
