//! Redis `MONITOR` output. The command becomes the method, and the keys that it reads the path. Values are dropped.

use bstr::ByteSlice;

use super::RecordSplitter;
use crate::common::byte_search::find_closing_quote;
use crate::common::event::Text;
use crate::parse::escaping::Escaping;
use crate::parse::field_mapping::{FieldIndex, RawFields};
use crate::parse::rejection::{MALFORMED, NonEvent};

/// Commands that read the key in their first argument.
const SINGLE_KEY_COMMANDS: [&str; 19] = [
    "GET",
    "GETEX",
    "GETRANGE",
    "HGET",
    "HGETALL",
    "HMGET",
    "HVALS",
    "HKEYS",
    "HEXISTS",
    "LRANGE",
    "LINDEX",
    "SMEMBERS",
    "SISMEMBER",
    "ZRANGE",
    "ZREVRANGE",
    "ZRANGEBYSCORE",
    "ZSCORE",
    "JSON.GET",
    "STRLEN",
];
/// Commands that read a key in every argument.
const MULTI_KEY_COMMANDS: [&str; 2] = ["MGET", "EXISTS"];

#[derive(Clone)]
pub struct MonitorFormat;

impl RecordSplitter for MonitorFormat {
    fn get_escaping(&self) -> Escaping {
        Escaping::RedisArguments
    }

    /// Splits `SECONDS.MICROS [DATABASE CLIENT] "COMMAND" "ARGUMENT"…`.
    fn split_record<'a>(&mut self, line: &'a [u8], fields: &mut RawFields<'a>) -> Result<(), NonEvent> {
        let line = line.strip_prefix(b"+").unwrap_or(line).trim_ascii_end();
        if line == b"OK" {
            return Err(NonEvent::Skipped);
        }
        let (time, rest) = line.split_once_str(" [").ok_or(MALFORMED)?;
        let (_, rest) = rest.split_once_str("] \"").ok_or(MALFORMED)?;
        let command_end = find_closing_quote(rest).ok_or(MALFORMED)?;
        let is_unix_time = time.iter().all(|&byte| byte.is_ascii_digit() || byte == b'.');
        if !is_unix_time || !line.ends_with(b"\"") {
            return Err(MALFORMED);
        }
        fields.set_field(FieldIndex::TIME, time);

        let command = &rest[..command_end];
        let mut read_commands = SINGLE_KEY_COMMANDS.iter().chain(&MULTI_KEY_COMMANDS).map(|name| name.as_bytes());
        match read_commands.find(|name| name.eq_ignore_ascii_case(command)) {
            Some(name) if is_own_read(command, name) => return Err(NonEvent::Skipped),
            // Clients differ in letter case, so store the uppercase name.
            Some(name) => {
                fields.set_field(FieldIndex::METHOD, name);
                fields.set_field(FieldIndex::TARGET, &rest[command_end + 1..]);
            }
            None => fields.set_field(FieldIndex::METHOD, command),
        }
        Ok(())
    }
}

/// preheat spells its reads with only the first letter in lowercase. `name` is the uppercase spelling.
fn is_own_read(command: &[u8], name: &[u8]) -> bool {
    command[0] != name[0] && command[1..] == name[1..]
}

/// Joins the keys among `arguments` with spaces, after percent-encoding `%` and spaces within each key.
///
/// `route::PathSyntax::KeyList` splits the result.
pub fn build_key_list(command: &[u8], arguments: &[u8], decode_key: impl Fn(&[u8]) -> Text) -> Vec<u8> {
    let is_multi_key = MULTI_KEY_COMMANDS.iter().any(|name| name.as_bytes() == command);
    let mut key_list = Vec::new();
    let mut remainder = arguments;
    while let Some(rest) = remainder.strip_prefix(b" \"")
        && let Some(end) = find_closing_quote(rest)
    {
        if !key_list.is_empty() {
            key_list.push(b' ');
        }
        let encoded_key = rest[..end].replace("%", "%25").replace(" ", "%20");
        key_list.extend_from_slice(&decode_key(&encoded_key));
        if !is_multi_key {
            break;
        }
        remainder = &rest[end + 1..];
    }
    key_list
}
