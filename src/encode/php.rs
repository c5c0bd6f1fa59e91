//! The format of PHP's `serialize`. String lengths are in bytes.

use std::sync::Arc;

use anyhow::Result;
use bstr::ByteSlice;

use super::{CLASS_MEMBER, MAX_DECODE_DEPTH, Value};
use crate::common::error::build_error;
use crate::config::template::{MemberName, ValueTemplate};

pub fn encode_php(value: &Value) -> Vec<u8> {
    let mut output = Vec::new();
    write_value(value, &mut output);
    output
}

/// Fails if `value` has more objects than `template` and the rows' own `__class` columns declare.
///
/// The others come from JSON within a column, which the application's users may write. They must not choose a class for
/// `unserialize` to instantiate.
pub fn check_php_objects(value: &Value, template: &ValueTemplate, rows: &[Value]) -> Result<()> {
    let row_object_count = rows.iter().filter(|row| row.get_member(CLASS_MEMBER).is_some()).count();
    if count_objects(value) > count_declared_objects(template) + row_object_count {
        return Err(build_error!(InvalidData, "JSON within a column has the reserved member `{CLASS_MEMBER}`"));
    }
    Ok(())
}

fn count_objects(value: &Value) -> usize {
    match value {
        Value::List(items) => items.iter().map(count_objects).sum(),
        Value::Map(members) => {
            members.iter().map(|(name, member)| usize::from(**name == *CLASS_MEMBER) + count_objects(member)).sum()
        }
        _ => 0,
    }
}

fn count_declared_objects(template: &ValueTemplate) -> usize {
    let is_class_member = |name: &MemberName| matches!(name, MemberName::Constant(name) if **name == *CLASS_MEMBER);
    match template {
        ValueTemplate::List(items) => items.iter().map(count_declared_objects).sum(),
        ValueTemplate::Map(members) => members
            .iter()
            .map(|(name, member)| usize::from(is_class_member(name)) + count_declared_objects(member))
            .sum(),
        _ => 0,
    }
}

fn write_value(value: &Value, output: &mut Vec<u8>) {
    match value {
        Value::Null => output.extend(b"N;"),
        Value::Bool(flag) => output.extend(format!("b:{};", u8::from(*flag)).bytes()),
        Value::Int(number) => output.extend(format!("i:{number};").bytes()),
        // PHP writes `INF` and `NAN` in upper case.
        Value::Float(number) => output.extend(format!("d:{};", number.to_string().to_uppercase()).bytes()),
        Value::JsonNumber(digits) => output.extend(format!("d:{digits};").bytes()),
        Value::List(items) => {
            output.extend(format!("a:{}:{{", items.len()).bytes());
            for (index, item) in items.iter().enumerate() {
                output.extend(format!("i:{index};").bytes());
                write_value(item, output);
            }
            output.push(b'}');
        }
        Value::Map(members) => {
            match value.get_member(CLASS_MEMBER) {
                Some(class_name) => write_quoted(b'O', &class_name.to_text(), output),
                None => output.push(b'a'),
            }
            let properties = members.iter().filter(|(name, _)| **name != *CLASS_MEMBER);
            output.extend(format!(":{}:{{", properties.clone().count()).bytes());
            for (name, property) in properties {
                write_string(name.as_bytes(), output);
                write_value(property, output);
            }
            output.push(b'}');
        }
        Value::Unsigned(_) | Value::Decimal(_) | Value::Text(_) | Value::Typed(..) | Value::Bytes(_) => {
            write_string(&value.to_text(), output)
        }
    }
}

fn write_string(bytes: &[u8], output: &mut Vec<u8>) {
    write_quoted(b's', bytes, output);
    output.push(b';');
}

/// Writes `tag:length:"bytes"`.
fn write_quoted(tag: u8, bytes: &[u8], output: &mut Vec<u8>) {
    output.push(tag);
    output.extend(format!(":{}:\"", bytes.len()).bytes());
    output.extend_from_slice(bytes);
    output.push(b'"');
}

pub fn decode_php(bytes: &[u8]) -> Option<Value> {
    let mut parser = Parser { remaining: bytes };
    let value = parser.parse_value(0)?;
    parser.remaining.is_empty().then_some(value)
}

/// Each method returns `None` for invalid input.
struct Parser<'a> {
    remaining: &'a [u8],
}

impl<'a> Parser<'a> {
    fn parse_value(&mut self, depth: usize) -> Option<Value> {
        if depth >= MAX_DECODE_DEPTH {
            return None;
        }
        Some(match self.read_bytes(2)? {
            b"N;" => Value::Null,
            b"b:" => Value::Bool(self.read_until(";")? == "1"),
            b"i:" => Value::Int(self.read_until(";")?.parse().ok()?),
            b"d:" => Value::Float(self.read_until(";")?.parse().ok()?),
            b"s:" => self.parse_quoted()?,
            b"a:" => convert_array(self.parse_members(depth)?),
            b"O:" => {
                let mut members = vec![(CLASS_MEMBER.into(), self.parse_quoted()?)];
                members.extend(self.parse_members(depth)?);
                Value::Map(members)
            }
            _ => return None,
        })
    }

    /// Parses `length:"bytes"` and the separator that follows it.
    fn parse_quoted(&mut self) -> Option<Value> {
        let length = self.read_until(":\"")?.parse().ok()?;
        let bytes = self.read_bytes(length)?;
        self.read_bytes(b"\";".len())?;
        Some(Value::from_bytes(bytes.into()))
    }

    /// Parses `count:{key value …}`.
    fn parse_members(&mut self, depth: usize) -> Option<Vec<(Arc<str>, Value)>> {
        let member_count: usize = self.read_until(":{")?.parse().ok()?;
        let mut members = Vec::new();
        for _ in 0..member_count {
            let key = self.parse_value(depth + 1)?;
            let member = self.parse_value(depth + 1)?;
            members.push((key.to_text().to_str_lossy().into(), member));
        }
        self.remaining = self.remaining.strip_prefix(b"}")?;
        Some(members)
    }

    fn read_bytes(&mut self, length: usize) -> Option<&'a [u8]> {
        self.remaining.split_off(..length)
    }

    /// Consumes `delimiter`, and returns the text before it.
    fn read_until(&mut self, delimiter: &str) -> Option<&'a str> {
        let (text, suffix) = self.remaining.split_once_str(delimiter)?;
        self.remaining = suffix;
        text.to_str().ok()
    }
}

/// A PHP array is a list if its keys are 0, 1, 2 and so on.
fn convert_array(members: Vec<(Arc<str>, Value)>) -> Value {
    let is_list = members.iter().enumerate().all(|(index, (key, _))| **key == index.to_string());
    if is_list { Value::List(members.into_iter().map(|(_, item)| item).collect()) } else { Value::Map(members) }
}
