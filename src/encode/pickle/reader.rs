//! Converts a parsed pickle to a [`Value`], so that equal Python values are equal however they were pickled.

use std::sync::Arc;

use bstr::ByteSlice;
use chrono::{FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, Offset, Utc};

use super::parser::{Graph, NodeIndex, NodeKind};
use crate::common::time::DAY;
use crate::encode::datetime::{IsoDateTime, IsoTime};
use crate::encode::deserialize::format_member_name;
use crate::encode::{CLASS_MEMBER, MAX_DECODE_DEPTH, MAX_DECODED_BYTES, TextType, Value};

const MICROS_PER_SECOND: f64 = 1e6;
const ARGUMENTS_MEMBER: &str = "__arguments";

/// Returns `None` if the value is nested too deeply or expands to too many bytes.
pub fn convert_graph(graph: &Graph) -> Option<Value> {
    Converter { graph, ancestors: Vec::new(), remaining_bytes: MAX_DECODED_BYTES }.convert_node(graph.root)
}

struct Converter<'a> {
    graph: &'a Graph,
    ancestors: Vec<NodeIndex>,
    remaining_bytes: usize,
}

/// A call that constructs an object.
struct Call {
    class_name: String,
    arguments: Vec<Value>,
    state: Option<Value>,
    /// The items of a subclass of `list` or `dict`.
    items: Vec<Value>,
}

impl Converter<'_> {
    /// A reference to an ancestor becomes null.
    fn convert_node(&mut self, index: NodeIndex) -> Option<Value> {
        let node = &self.graph.nodes[index];
        let content_bytes = match &node.kind {
            NodeKind::Scalar(value) => value.estimate_size(),
            NodeKind::Global(name) => name.len(),
            _ => 0,
        };
        self.remaining_bytes = self.remaining_bytes.checked_sub(size_of::<Value>() + content_bytes)?;
        if self.ancestors.contains(&index) {
            return Some(Value::Null);
        }
        if self.ancestors.len() >= MAX_DECODE_DEPTH {
            return None;
        }
        self.ancestors.push(index);
        let mut items = node.children.iter().map(|&child| self.convert_node(child)).collect::<Option<Vec<_>>>()?;
        let value = match node.kind {
            NodeKind::Scalar(ref value) => value.clone(),
            NodeKind::Global(ref name) => Value::Text(name.clone()),
            NodeKind::Sequence => Value::List(items),
            NodeKind::Dict => Value::Map(pair_items(items)),
            NodeKind::Set => {
                items.sort_by_cached_key(Value::to_json);
                Value::from_class("builtins.set", vec![("items".into(), Value::List(items))])
            }
            NodeKind::Call { callable, arguments, state } => {
                let class_name = format_callable(&self.convert_node(callable)?);
                let Value::List(arguments) = self.convert_node(arguments)? else { return None };
                let state = match state {
                    Some(state) => Some(self.convert_node(state)?),
                    None => None,
                };
                Call { class_name, arguments, state, items }.into_value()
            }
        };
        self.ancestors.pop();
        Some(value)
    }
}

/// A method is pickled as `getattr(class, name)`. Its class stands for it.
fn format_callable(callable: &Value) -> String {
    let name = match callable.get_member(ARGUMENTS_MEMBER) {
        Some(Value::List(arguments)) => arguments.first().unwrap_or(callable),
        _ => callable,
    };
    name.to_text().to_str_lossy().into()
}

fn pair_items(items: Vec<Value>) -> Vec<(Arc<str>, Value)> {
    let mut items = items.into_iter();
    std::iter::from_fn(|| Some((format_member_name(&items.next()?).into(), items.next()?))).collect()
}

impl Call {
    fn into_value(mut self) -> Value {
        if let Some(value) = self.convert_scalar() {
            return value;
        }
        match (self.class_name.as_str(), self.arguments.as_mut_slice()) {
            ("collections.OrderedDict", []) => return Value::Map(pair_items(self.items)),
            ("builtins.dict", [map @ Value::Map(_)]) | ("builtins.list", [map @ Value::List(_)]) => {
                return std::mem::take(map);
            }
            _ => {}
        }
        let mut members = match self.state {
            Some(Value::Map(attributes)) => attributes,
            Some(other) => vec![("__state".into(), other)],
            None => Vec::new(),
        };
        members.push((ARGUMENTS_MEMBER.into(), Value::List(self.arguments)));
        members.push(("__items".into(), Value::List(self.items)));
        Value::from_class(&self.class_name, members)
    }

    /// Returns `None` for a class that [`Value`] has no type for. An aware datetime is converted to UTC.
    fn convert_scalar(&self) -> Option<Value> {
        Some(match (self.class_name.as_str(), self.arguments.as_slice()) {
            ("decimal.Decimal", [Value::Text(digits)]) => {
                let is_finite = serde_json::from_str::<serde_json::Number>(digits).is_ok();
                if is_finite { Value::Decimal(digits.clone()) } else { Value::Float(digits.parse().ok()?) }
            }
            ("uuid.UUID", [Value::Text(text)]) => Value::Typed(TextType::Uuid, text.clone()),
            ("uuid.UUID", []) => {
                let number = self.state.as_ref()?.get_member("int")?.to_text().to_str().ok()?.parse().ok()?;
                Value::Typed(TextType::Uuid, uuid::Uuid::from_u128(number).to_string())
            }
            ("datetime.date", [Value::Bytes(packed)]) => Value::Typed(TextType::Date, unpack_date(packed)?.to_string()),
            ("datetime.time", [Value::Bytes(packed), zone @ ..]) => {
                let local = unpack_time(packed)?;
                let offset = find_offset(zone, NaiveDateTime::default())?;
                Value::Typed(TextType::Time, IsoTime { local, offset }.to_string())
            }
            ("datetime.datetime", [Value::Bytes(packed), zone @ ..]) => {
                let (date, time) = packed.split_at_checked(4)?;
                let local = unpack_date(date)?.and_time(unpack_time(time)?);
                let datetime = IsoDateTime { local, offset: find_offset(zone, local)? };
                let datetime = if datetime.offset.is_some() { datetime.to_utc()? } else { datetime };
                Value::Typed(TextType::DateTime, datetime.to_string())
            }
            ("datetime.timedelta", fields) => {
                let units = [DAY.as_micros() as f64, MICROS_PER_SECOND, 1.0];
                let micros = fields.iter().zip(units).map(|(field, unit)| Some(parse_float(field)? * unit));
                let seconds = micros.sum::<Option<f64>>()?.round() / MICROS_PER_SECOND;
                Value::Typed(TextType::Interval, format!("P0M0DT{seconds}S"))
            }
            // Protocol 2 has no bytes, and writes them as Latin-1 text.
            ("_codecs.encode", [Value::Text(text), _]) => {
                Value::Bytes(text.chars().map(|character| u8::try_from(character).ok()).collect::<Option<_>>()?)
            }
            _ => return None,
        })
    }
}

fn parse_float(value: &Value) -> Option<f64> {
    value.to_text().to_str().ok()?.parse().ok()
}

/// The high bit of a datetime's month is its `fold` attribute.
fn unpack_date(packed: &[u8]) -> Option<NaiveDate> {
    let &[year_high, year_low, month, day] = packed else { return None };
    NaiveDate::from_ymd_opt(u16::from_be_bytes([year_high, year_low]).into(), (month & 0x7f).into(), day.into())
}

fn unpack_time(packed: &[u8]) -> Option<NaiveTime> {
    let &[hour, minute, second, high, middle, low] = packed else { return None };
    let microseconds = u32::from_be_bytes([0, high, middle, low]);
    NaiveTime::from_hms_micro_opt((hour & 0x7f).into(), minute.into(), second.into(), microseconds)
}

/// Returns the offset of the `tzinfo` in `zone`, which is `Some(None)` for a naive time and `None` for an unknown class.
fn find_offset(zone: &[Value], local: NaiveDateTime) -> Option<Option<FixedOffset>> {
    let [zone] = zone else { return Some(None) };
    let Value::List(arguments) = zone.get_member(ARGUMENTS_MEMBER)? else { return None };
    let offset = match (zone.get_member(CLASS_MEMBER)?.to_text().as_ref(), arguments.as_slice()) {
        (b"pytz._UTC", _) => Utc.fix(),
        (_, [Value::Typed(TextType::Interval, interval), ..]) => {
            FixedOffset::east_opt(interval.strip_prefix("P0M0DT")?.strip_suffix('S')?.parse().ok()?)?
        }
        (_, [Value::Text(name), ..]) => {
            local.and_local_timezone(name.parse::<chrono_tz::Tz>().ok()?).earliest()?.offset().fix()
        }
        _ => return None,
    };
    Some(Some(offset))
}
