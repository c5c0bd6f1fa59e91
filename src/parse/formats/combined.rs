//! The common and combined log formats, and formats that append columns to them.

use bstr::ByteSlice;

use super::RecordSplitter;
use crate::common::byte_search::{find_closing_quote, find_first_byte};
use crate::parse::conventions::DurationUnit;
use crate::parse::escaping::Escaping;
use crate::parse::field_mapping::{FieldAliases, FieldIndex, RawFields};
use crate::parse::rejection::{MALFORMED, NonEvent};
use crate::parse::request::strip_port;

const CLIENT_COLUMNS: [&str; 4] = ["remote_addr", "remote_user", "http_referer", "http_user_agent"];
const STANDARD_TIME_LENGTH: usize = "01/Mar/2026:11:00:07 +0100".len();
/// The text between the timestamp and the request line.
const TIME_TERMINATOR: &[u8] = b"] \"";

/// Determines what follows the user agent.
#[derive(Clone, Copy, PartialEq)]
pub enum CombinedVariant {
    /// Any further columns are ignored.
    Generic,
    Traefik,
    IngressNginx,
}

#[derive(Clone)]
pub struct CombinedFormat {
    variant: CombinedVariant,
    /// The fields that each of `CLIENT_COLUMNS` supplies. `None` if the job reads none of them.
    client_fields: Option<Vec<Vec<FieldIndex>>>,
}

/// A line, split around `[time] "`.
struct LineSections<'a> {
    /// An optional virtual host, the client address, the identity and the user.
    client: &'a [u8],
    time: &'a [u8],
    /// Starts with the request line.
    rest: &'a [u8],
}

impl CombinedFormat {
    pub fn new(aliases: &FieldAliases, variant: CombinedVariant) -> CombinedFormat {
        let fields_by_column = aliases.map_columns(CLIENT_COLUMNS).fields_by_column;
        let is_any_column_read = fields_by_column.iter().any(|fields| !fields.is_empty());
        CombinedFormat { variant, client_fields: is_any_column_read.then_some(fields_by_column) }
    }

    /// `trailer` is the text after the response size.
    fn split_optional_columns<'a>(&self, client: &'a [u8], trailer: &'a [u8], fields: &mut RawFields<'a>) {
        let (referrer, rest) = split_first_word(trailer);
        let (user_agent, rest) = split_first_word(rest);
        if let Some(client_fields) = &self.client_fields {
            let (address, user) = client.split_once_str(" - ").unwrap_or((client, b""));
            for (field_indexes, text) in client_fields.iter().zip([address, user.trim_ascii(), referrer, user_agent]) {
                fields.set_fields(field_indexes, text);
            }
        }
        match self.variant {
            CombinedVariant::Generic => {}
            CombinedVariant::Traefik => {
                let duration = rest.rsplit_str(" ").next().and_then(|word| word.strip_suffix(b"ms"));
                fields.set_field(FieldIndex::DURATION, duration.unwrap_or_default());
                fields.conventions.duration_unit = DurationUnit::MILLISECONDS;
            }
            CombinedVariant::IngressNginx => {
                let (_request_length, rest) = split_first_word(rest);
                let (duration, _) = split_first_word(rest);
                fields.set_field(FieldIndex::DURATION, duration);
                fields.conventions.duration_unit = DurationUnit::SECONDS;
            }
        }
    }
}

impl RecordSplitter for CombinedFormat {
    #[inline(always)]
    fn get_escaping(&self) -> Escaping {
        Escaping::Backslash
    }

    #[inline(always)]
    fn split_record<'a>(&mut self, line: &'a [u8], fields: &mut RawFields<'a>) -> Result<(), NonEvent> {
        let LineSections { mut client, time, rest } = split_around_time(line).ok_or(MALFORMED)?;
        fields.set_field(FieldIndex::TIME, time);

        let request_end = find_request_end(rest).ok_or(MALFORMED)?;
        fields.set_field(FieldIndex::REQUEST, &rest[..request_end]);
        let rest = &rest[request_end + "\" ".len()..];

        let status_length = if rest[1] == b' ' { 1 } else { 3 };
        fields.set_field(FieldIndex::STATUS, &rest[..status_length]);
        let rest = &rest[status_length + 1..];

        let (size, trailer) = rest.split_at(find_first_byte(*b" ", rest).unwrap_or(rest.len()));
        if size.is_empty() {
            return Err(MALFORMED);
        }
        fields.set_field(FieldIndex::BYTES, size);

        // Usually the client's address is followed by the placeholder for its identity.
        if let Some(space_index) = find_first_byte(*b" ", client)
            && client.get(space_index + 1) != Some(&b'-')
        {
            client = extract_virtual_host(client, space_index, fields);
        }
        if self.client_fields.is_some() || self.variant != CombinedVariant::Generic {
            self.split_optional_columns(client, trailer, fields);
        }
        Ok(())
    }
}

#[inline(always)]
fn split_around_time(line: &[u8]) -> Option<LineSections<'_>> {
    let mut bracket_index = find_first_byte(*b"[", line)?;
    let mut time_end = bracket_index + 1 + STANDARD_TIME_LENGTH;
    if line.get(time_end..time_end + TIME_TERMINATOR.len()) != Some(TIME_TERMINATOR) {
        // The timestamp has another length, or the user name contains a bracket.
        time_end = line.find(TIME_TERMINATOR)?;
        bracket_index = memchr::memrchr(b'[', &line[..time_end])?;
    }
    // A line that starts with `[YYYY-…] "` is in Envoy's format.
    if bracket_index == 0 && line.get("[YYYY".len()) == Some(&b'-') {
        return None;
    }
    Some(LineSections {
        client: &line[..bracket_index],
        time: &line[bracket_index + 1..time_end],
        rest: &line[time_end + TIME_TERMINATOR.len()..],
    })
}

/// Returns the index of the quote that a status follows. Old servers do not escape quotes in the request line.
#[inline(always)]
fn find_request_end(text: &[u8]) -> Option<usize> {
    let mut index = find_closing_quote(text)?;
    loop {
        match &text[index + 1..] {
            [b' ', b'0'..=b'9', b'0'..=b'9', b'0'..=b'9', b' ', ..] | [b' ', b'-' | b'0', b' ', ..] => {
                return Some(index);
            }
            rest => index += 1 + memchr::memchr(b'"', rest)?,
        }
    }
}

/// Sets the host if the first two words of `client` are a host and an address, in either order. Returns the rest.
fn extract_virtual_host<'a>(client: &'a [u8], space_index: usize, fields: &mut RawFields<'a>) -> &'a [u8] {
    let first_word = &client[..space_index];
    let rest = &client[space_index + 1..];
    let (second_word, _) = split_first_word(rest);
    if is_address(first_word) {
        let is_domain_name = second_word.contains(&b'.') && second_word.iter().any(u8::is_ascii_alphabetic);
        if is_domain_name && is_host(second_word) {
            fields.set_field(FieldIndex::HOST, second_word);
        }
    } else if is_host(first_word) && second_word.find_byteset(b".:").is_some() {
        fields.set_field(FieldIndex::HOST, first_word);
        return rest;
    }
    client
}

fn is_address(word: &[u8]) -> bool {
    word.to_str().is_ok_and(|text| text.parse::<std::net::IpAddr>().is_ok())
}

/// Accepts a name or an address, with an optional port.
fn is_host(word: &[u8]) -> bool {
    let name = strip_port(word);
    let is_date = name.iter().all(|&byte| byte.is_ascii_digit() || byte == b'-');
    let is_name = name.iter().all(|byte| byte.is_ascii_alphanumeric() || b".-_*".contains(byte));
    let is_bracketed_address = matches!(name, [b'[', address @ .., b']'] if is_address(address));
    is_bracketed_address || (is_name && !is_date)
}

/// Returns the first word without its quotes, and the remaining text.
fn split_first_word(text: &[u8]) -> (&[u8], &[u8]) {
    match text.trim_ascii_start() {
        [b'"', rest @ ..] => find_closing_quote(rest).map_or((rest, &[]), |end| (&rest[..end], &rest[end + 1..])),
        text => text.split_at(text.find_byte(b' ').unwrap_or(text.len())),
    }
}
