//! Python itself reads and writes the pickles of these tests.

use std::process::Command;

use proptest::prelude::*;

use super::*;
use crate::encode::{CLASS_MEMBER, TextType};

const PRELUDE: &str = "
import pickle, sys
from datetime import *
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo
";
const TYPED_LIST: &str = "[Decimal('39.90'), date(2026, 3, 1), time(23, 59, 1, 5), datetime(2026, 3, 1, 11, 0, 7), \
    datetime(2026, 3, 1, 11, 0, 7, 500000, timezone.utc), timedelta(days=396, seconds=-1.5), \
    UUID('ffffffff-89ab-cdef-0123-456789abcdef'), b'a', -2**31 - 1, 2**64 - 1, {'a': [], 'b': None}]";

fn build_typed_list() -> Value {
    Value::List(vec![
        Value::Decimal("39.90".into()),
        Value::Typed(TextType::Date, "2026-03-01".into()),
        Value::Typed(TextType::Time, "23:59:01.000005".into()),
        Value::Typed(TextType::DateTime, "2026-03-01T11:00:07".into()),
        Value::Typed(TextType::DateTime, "2026-03-01T09:00:07.5-02:00".into()),
        Value::Typed(TextType::Interval, "P13M1DT-1.5S".into()),
        Value::Typed(TextType::Uuid, "ffffffff-89ab-cdef-0123-456789abcdef".into()),
        Value::Bytes(b"a".into()),
        Value::Int(i64::from(i32::MIN) - 1),
        Value::Unsigned(u64::MAX),
        Value::from_json(br#"{"a":[],"b":null}"#).unwrap(),
    ])
}

fn run_python(script: &str) -> Vec<u8> {
    let output = Command::new("python3").args(["-c", &format!("{PRELUDE}{script}")]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn dump_expression(expression: &str, protocol: u8) -> Vec<u8> {
    run_python(&format!("sys.stdout.buffer.write(pickle.dumps({expression}, {protocol}))"))
}

#[test]
fn python_loads_objects_of_standard_classes() {
    let digits = hex::encode(encode_pickle(&build_typed_list()).unwrap());
    let script = format!("actual = pickle.loads(bytes.fromhex('{digits}'))\nprint(actual == {TYPED_LIST} or actual)");
    assert_eq!(String::from_utf8(run_python(&script)).unwrap(), "True\n");
}

#[test]
fn equal_values_decode_equally_in_each_protocol() {
    let expected = decode_pickle(&encode_pickle(&build_typed_list()).unwrap()).unwrap();
    for protocol in 2..=5 {
        assert_eq!(decode_pickle(&dump_expression(TYPED_LIST, protocol)).unwrap(), expected, "protocol {protocol}");
    }
    let zoned = dump_expression("datetime(2026, 7, 1, 12, tzinfo=ZoneInfo('Europe/Berlin'))", 3);
    assert_eq!(decode_pickle(&zoned), Some(Value::Typed(TextType::DateTime, "2026-07-01T10:00:00Z".into())));
    assert_eq!(decode_pickle(&dump_expression("{'a': 1}", 0)), Value::from_json(br#"{"a":1}"#));
}

#[test]
fn object_with_cycle_keeps_its_class() {
    let pickled = dump_expression("(p := SimpleNamespace(id=1), setattr(p, 'parent', p))[0]", 5);
    let object = decode_pickle(&pickled).unwrap();
    assert_eq!(object.get_member(CLASS_MEMBER), Some(&Value::Text("types.SimpleNamespace".into())));
    assert_eq!(object.get_member("id"), Some(&Value::Int(1)));
}

#[test]
fn exponential_expansion_is_refused() {
    let script = "x = 'a' * 9999\nfor _ in range(40): x = [x, x]\nsys.stdout.buffer.write(pickle.dumps(x))";
    assert_eq!(decode_pickle(&run_python(script)), None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn integers_round_trip(number: i64) {
        prop_assert_eq!(decode_pickle(&encode_pickle(&Value::Int(number)).unwrap()), Some(Value::Int(number)));
    }

    #[test]
    fn truncated_or_corrupt_input_does_not_panic(index: prop::sample::Index, byte: u8) {
        let mut bytes = encode_pickle(&build_typed_list()).unwrap();
        let index = index.index(bytes.len());
        prop_assert_eq!(decode_pickle(&bytes[..index]), None);
        bytes[index] = byte;
        decode_pickle(&bytes);
    }
}
