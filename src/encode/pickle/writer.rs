//! Writes pickle protocol 3.

use anyhow::Result;
use chrono::{Datelike, FixedOffset, NaiveDate, NaiveTime, Timelike};

use super::opcode::*;
use crate::common::error::build_error;
use crate::encode::datetime::{IsoDateTime, IsoTime};
use crate::encode::{TextType, Value};

const PROTOCOL: u8 = 3;
/// Python's database drivers convert an interval's months with these lengths.
const DAYS_PER_YEAR: i64 = 365;
const DAYS_PER_MONTH: i64 = 30;

pub fn encode_pickle(value: &Value) -> Result<Vec<u8>> {
    let mut writer = Writer { output: vec![PROTO, PROTOCOL] };
    writer.write_value(value)?;
    writer.output.push(STOP);
    Ok(writer.output)
}

struct Writer {
    output: Vec<u8>,
}

impl Writer {
    fn write_value(&mut self, value: &Value) -> Result<()> {
        match value {
            Value::Null => self.output.push(NONE),
            Value::Bool(flag) => self.output.push(if *flag { NEWTRUE } else { NEWFALSE }),
            Value::Int(number) => self.write_integer((*number).into()),
            Value::Unsigned(number) => self.write_integer((*number).into()),
            Value::Float(number) => self.write_float(*number),
            Value::JsonNumber(digits) => match digits.parse() {
                Ok(integer) => self.write_integer(integer),
                Err(_) => self.write_float(digits.parse()?),
            },
            Value::Decimal(digits) => self.write_call("decimal", "Decimal", |writer| writer.write_text(digits)),
            Value::Text(text) => self.write_text(text),
            Value::Typed(text_type, text) => self.write_typed(*text_type, text).ok_or_else(|| {
                let type_name = value.get_type_name();
                build_error!(
                    InvalidData,
                    "a {type_name} is outside of Python's range: convert it with the `text` filter"
                )
            })?,
            Value::Bytes(bytes) => self.write_sized(BINBYTES, bytes),
            Value::List(items) if items.is_empty() => self.output.push(EMPTY_LIST),
            Value::List(items) => {
                self.output.extend([EMPTY_LIST, MARK]);
                items.iter().try_for_each(|item| self.write_value(item))?;
                self.output.push(APPENDS);
            }
            Value::Map(members) if members.is_empty() => self.output.push(EMPTY_DICT),
            Value::Map(members) => {
                self.output.extend([EMPTY_DICT, MARK]);
                for (name, member) in members {
                    self.write_text(name);
                    self.write_value(member)?;
                }
                self.output.push(SETITEMS);
            }
        }
        Ok(())
    }

    /// Returns `None` if Python's class cannot represent `text`.
    fn write_typed(&mut self, text_type: TextType, text: &str) -> Option<()> {
        match text_type {
            TextType::Uuid => self.write_call("uuid", "UUID", |writer| writer.write_text(text)),
            TextType::Date => self.write_temporal("date", &pack_date(text.parse().ok()?)?, None),
            TextType::Time => {
                let time = IsoTime::parse(text)?;
                self.write_temporal("time", &pack_time(time.local)?, time.offset);
            }
            TextType::DateTime => {
                let IsoDateTime { local, offset } = IsoDateTime::parse(text)?;
                self.write_temporal("datetime", &[pack_date(local.date())?, pack_time(local.time())?].concat(), offset);
            }
            TextType::Interval => {
                let (months, suffix) = text.strip_prefix('P')?.strip_suffix('S')?.split_once('M')?;
                let (days, seconds) = suffix.split_once("DT")?;
                let months: i64 = months.parse().ok()?;
                let days = days.parse::<i64>().ok()? + months / 12 * DAYS_PER_YEAR + months % 12 * DAYS_PER_MONTH;
                self.write_timedelta(days, seconds.parse().ok()?);
            }
        }
        Some(())
    }

    /// Writes an object of the `datetime` module, from the packed fields that its constructor accepts.
    fn write_temporal(&mut self, class_name: &str, packed_fields: &[u8], offset: Option<FixedOffset>) {
        self.write_call("datetime", class_name, |writer| {
            writer.write_sized(BINBYTES, packed_fields);
            if let Some(offset) = offset {
                let seconds = offset.local_minus_utc().into();
                writer.write_call("datetime", "timezone", |writer| writer.write_timedelta(0, seconds));
            }
        });
    }

    fn write_timedelta(&mut self, days: i64, seconds: f64) {
        self.write_call("datetime", "timedelta", |writer| {
            writer.write_integer(days.into());
            writer.write_float(seconds);
        });
    }

    fn write_call(&mut self, module: &str, class_name: &str, write_arguments: impl FnOnce(&mut Writer)) {
        self.output.push(GLOBAL);
        self.output.extend(format!("{module}\n{class_name}\n").bytes());
        self.output.push(MARK);
        write_arguments(self);
        self.output.extend([TUPLE, REDUCE]);
    }

    fn write_integer(&mut self, number: i128) {
        if let Ok(number) = i32::try_from(number) {
            self.output.push(BININT);
            self.output.extend(number.to_le_bytes());
        } else {
            let magnitude_bits = i128::BITS - (if number < 0 { !number } else { number }).leading_zeros();
            let width = (magnitude_bits + 1).div_ceil(8) as usize;
            self.output.extend([LONG1, width as u8]);
            self.output.extend(&number.to_le_bytes()[..width]);
        }
    }

    fn write_float(&mut self, number: f64) {
        self.output.push(BINFLOAT);
        self.output.extend(number.to_be_bytes());
    }

    fn write_text(&mut self, text: &str) {
        self.write_sized(BINUNICODE, text.as_bytes());
    }

    fn write_sized(&mut self, opcode: u8, bytes: &[u8]) {
        self.output.push(opcode);
        self.output.extend((bytes.len() as u32).to_le_bytes());
        self.output.extend_from_slice(bytes);
    }
}

fn pack_date(date: NaiveDate) -> Option<Vec<u8>> {
    let year = u16::try_from(date.year()).ok().filter(|year| (1..=9999).contains(year))?;
    Some([year.to_be_bytes(), [date.month() as u8, date.day() as u8]].concat())
}

/// Returns `None` for a leap second.
fn pack_time(time: NaiveTime) -> Option<Vec<u8>> {
    let microseconds = time.nanosecond() / 1000;
    let fields = [time.hour() as u8, time.minute() as u8, time.second() as u8];
    (microseconds < 1_000_000).then(|| [&fields, &microseconds.to_be_bytes()[1..]].concat())
}
