//! Encodes arguments in PostgreSQL's text format, and decodes columns from its binary format.

use std::borrow::Cow;
use std::error::Error;
use std::fmt::Write;

use bytes::{Buf, BufMut, BytesMut};
use chrono::{FixedOffset, NaiveDate, NaiveDateTime, TimeDelta};
use fallible_iterator::FallibleIterator;
use postgres::types::{Format, FromSql, IsNull, Kind, ToSql, Type, to_sql_checked};
use postgres_protocol::types as wire;

use crate::common::time::{DAY, SECOND};
use crate::encode::{TextType, Value};
use crate::hydrate::sql::database::driver::format_time;

type Result<T> = std::result::Result<T, Box<dyn Error + Sync + Send>>;

// The values of a NUMERIC's sign field.
const NUMERIC_POSITIVE: u16 = 0x0000;
const NUMERIC_NEGATIVE: u16 = 0x4000;
const NUMERIC_NAN: u16 = 0xC000;
const NUMERIC_INFINITY: u16 = 0xD000;
const DIGITS_PER_NUMERIC_GROUP: usize = 4;

#[derive(Debug, thiserror::Error)]
#[error("unsupported type {0}: cast it in the SQL, as with ::text")]
pub struct UnsupportedTypeError(String);

/// An argument that is sent as text, which the server parses as the column's type.
#[derive(Debug)]
pub struct TextArgument<'a>(pub &'a Value);

impl ToSql for TextArgument<'_> {
    fn to_sql(&self, _: &Type, output: &mut BytesMut) -> Result<IsNull> {
        match self.0 {
            Value::List(elements) => encode_array(elements, output),
            scalar => output.put_slice(&encode_scalar(scalar)),
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

fn encode_scalar(value: &Value) -> Cow<'_, [u8]> {
    match value {
        Value::Bytes(bytes) => format!("\\x{}", hex::encode(bytes)).into_bytes().into(),
        other => other.to_text(),
    }
}

/// Writes an array literal in which every element is quoted.
fn encode_array(elements: &[Value], output: &mut BytesMut) {
    output.put_u8(b'{');
    for (index, element) in elements.iter().enumerate() {
        if index > 0 {
            output.put_u8(b',');
        }
        output.put_u8(b'"');
        for &byte in encode_scalar(element).iter() {
            if matches!(byte, b'\\' | b'"') {
                output.put_u8(b'\\');
            }
            output.put_u8(byte);
        }
        output.put_u8(b'"');
    }
    output.put_u8(b'}');
}

pub struct DecodedValue(pub Value);

impl FromSql<'_> for DecodedValue {
    fn from_sql(column_type: &Type, bytes: &[u8]) -> Result<DecodedValue> {
        decode_value(column_type, bytes).map(DecodedValue)
    }

    fn from_sql_null(_: &Type) -> Result<DecodedValue> {
        Ok(DecodedValue(Value::Null))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

fn decode_value(column_type: &Type, mut bytes: &[u8]) -> Result<Value> {
    Ok(match *column_type {
        Type::BOOL => Value::Bool(wire::bool_from_sql(bytes)?),
        Type::INT2 => Value::Int(bytes.try_get_i16()?.into()),
        Type::INT4 => Value::Int(bytes.try_get_i32()?.into()),
        Type::INT8 => Value::Int(bytes.try_get_i64()?),
        Type::OID => Value::Int(bytes.try_get_u32()?.into()),
        Type::FLOAT4 => Value::from_f32(bytes.try_get_f32()?),
        Type::FLOAT8 => Value::Float(bytes.try_get_f64()?),
        Type::NUMERIC => decode_numeric(bytes)?,
        Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::CHAR | Type::XML | Type::UNKNOWN => {
            Value::from_bytes(bytes.into())
        }
        Type::BYTEA => Value::Bytes(bytes.into()),
        Type::JSON => decode_json(bytes)?,
        Type::JSONB => {
            let _format_version = bytes.try_get_u8()?;
            decode_json(bytes)?
        }
        Type::UUID => Value::Typed(TextType::Uuid, uuid::Uuid::from_slice(bytes)?.to_string()),
        Type::DATE => Value::Typed(TextType::Date, decode_date(bytes)?),
        Type::TIMESTAMP => Value::Typed(TextType::DateTime, decode_timestamp(bytes, "")?),
        Type::TIMESTAMPTZ => Value::Typed(TextType::DateTime, decode_timestamp(bytes, "Z")?),
        Type::TIME => Value::Typed(TextType::Time, format_time_of_day(bytes.try_get_i64()?)),
        Type::TIMETZ => Value::Typed(TextType::Time, decode_time_with_offset(bytes)?),
        Type::INTERVAL => Value::Typed(TextType::Interval, decode_interval(bytes)?),
        Type::INET | Type::CIDR => Value::Text(decode_network_address(column_type, bytes)?),
        Type::BIT | Type::VARBIT => Value::Text(decode_bit_string(bytes)?),
        _ => match column_type.kind() {
            Kind::Domain(base_type) => decode_value(base_type, bytes)?,
            Kind::Array(element_type) => decode_array(element_type, bytes)?,
            Kind::Enum(_) => Value::from_bytes(bytes.into()),
            _ if column_type.name() == "citext" => Value::from_bytes(bytes.into()),
            _ => return Err(UnsupportedTypeError(column_type.name().into()).into()),
        },
    })
}

fn decode_json(bytes: &[u8]) -> Result<Value> {
    Ok(Value::from_json(bytes).ok_or("the JSON is nested too deeply")?)
}

/// PostgreSQL's epoch is 2000-01-01.
fn add_to_epoch(offset: TimeDelta) -> Result<NaiveDateTime> {
    let epoch = NaiveDate::from_ymd_opt(2000, 1, 1).map(NaiveDateTime::from);
    Ok(epoch.and_then(|epoch| epoch.checked_add_signed(offset)).ok_or("the date is out of range")?)
}

fn decode_date(mut bytes: &[u8]) -> Result<String> {
    Ok(match bytes.try_get_i32()? {
        i32::MIN => "-infinity".into(),
        i32::MAX => "infinity".into(),
        days => add_to_epoch(TimeDelta::days(days.into()))?.date().to_string(),
    })
}

fn decode_timestamp(mut bytes: &[u8], zone_suffix: &str) -> Result<String> {
    Ok(match bytes.try_get_i64()? {
        i64::MIN => "-infinity".into(),
        i64::MAX => "infinity".into(),
        microseconds => {
            let date = add_to_epoch(TimeDelta::microseconds(microseconds))?.date();
            let time = format_time_of_day(microseconds.rem_euclid(DAY.as_micros()));
            format!("{date}T{time}{zone_suffix}")
        }
    })
}

/// `microseconds` can be a whole day, which is 24:00:00.
fn format_time_of_day(microseconds: i64) -> String {
    let seconds = (microseconds / SECOND.as_micros()) as u32;
    let fraction = (microseconds % SECOND.as_micros()) as u32;
    format_time(seconds / 3600, (seconds / 60 % 60) as u8, (seconds % 60) as u8, fraction)
}

fn decode_time_with_offset(mut bytes: &[u8]) -> Result<String> {
    let time = format_time_of_day(bytes.try_get_i64()?);
    let offset = FixedOffset::west_opt(bytes.try_get_i32()?).ok_or("the UTC offset is out of range")?;
    Ok(format!("{time}{offset}"))
}

fn decode_interval(mut bytes: &[u8]) -> Result<String> {
    let seconds = bytes.try_get_i64()? as f64 / SECOND.as_micros() as f64;
    let days = bytes.try_get_i32()?;
    let months = bytes.try_get_i32()?;
    Ok(format!("P{months}M{days}DT{seconds}S"))
}

/// Omits the prefix length of a single `inet` host, as PostgreSQL does.
fn decode_network_address(column_type: &Type, bytes: &[u8]) -> Result<String> {
    let network = wire::inet_from_sql(bytes)?;
    let host_prefix_length = if network.addr().is_ipv4() { 32 } else { 128 };
    if *column_type == Type::INET && network.netmask() == host_prefix_length {
        return Ok(network.addr().to_string());
    }
    Ok(format!("{}/{}", network.addr(), network.netmask()))
}

fn decode_bit_string(bytes: &[u8]) -> Result<String> {
    let bits = wire::varbit_from_sql(bytes)?;
    let mut digits = String::new();
    for byte in bits.bytes() {
        write!(digits, "{byte:08b}")?;
    }
    digits.truncate(bits.len());
    Ok(digits)
}

/// The digits are in groups of four. The first group is multiplied by 10,000 to the power of `weight`.
fn decode_numeric(mut bytes: &[u8]) -> Result<Value> {
    let _group_count = bytes.try_get_u16()?;
    let weight = i32::from(bytes.try_get_i16()?);
    let sign = bytes.try_get_u16()?;
    let scale = usize::from(bytes.try_get_u16()?);
    let mut digits = match sign {
        NUMERIC_POSITIVE => String::new(),
        NUMERIC_NEGATIVE => String::from("-"),
        NUMERIC_NAN => return Ok(Value::Float(f64::NAN)),
        NUMERIC_INFINITY => return Ok(Value::Float(f64::INFINITY)),
        _ => return Ok(Value::Float(f64::NEG_INFINITY)),
    };
    // Leading and trailing groups of zeros are not sent.
    let (groups, _) = bytes.as_chunks::<2>();
    let get_group = |exponent: i32| {
        let group = usize::try_from(weight - exponent).ok().and_then(|index| groups.get(index));
        group.map_or(0, |group| u16::from_be_bytes(*group))
    };
    write!(digits, "{}", get_group(weight.max(0)))?;
    for exponent in (0..weight).rev() {
        write!(digits, "{:04}", get_group(exponent))?;
    }
    if scale > 0 {
        digits.push('.');
        let total_length = digits.len() + scale;
        for position in 1..=scale.div_ceil(DIGITS_PER_NUMERIC_GROUP) as i32 {
            write!(digits, "{:04}", get_group(-position))?;
        }
        digits.truncate(total_length);
    }
    Ok(Value::Decimal(digits))
}

/// Returns nested lists, with one level for each dimension.
fn decode_array(element_type: &Type, bytes: &[u8]) -> Result<Value> {
    let array = wire::array_from_sql(bytes)?;
    let decode_element =
        |bytes: Option<&[u8]>| bytes.map_or(Ok(Value::Null), |bytes| decode_value(element_type, bytes));
    let mut elements: Vec<Value> = array.values().map(decode_element).collect()?;
    let lengths: Vec<usize> = array.dimensions().map(|dimension| Ok(dimension.len as usize)).collect()?;
    for &length in lengths.iter().skip(1).rev() {
        elements = elements.chunks(length.max(1)).map(|chunk| Value::List(chunk.into())).collect();
    }
    Ok(Value::List(elements))
}
