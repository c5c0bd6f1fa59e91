use std::io::Write;

use flate2::write::ZlibEncoder;

use super::*;
use crate::config::{EntryConfig, Job};
use crate::encode::{self, Value};

const RAILS_SETTINGS: &str = "value = '{name}'\nprefix = { hex = '001102000000000000f0bfffffffff' }";

fn parse_entry(settings: &str) -> EntryConfig {
    let text = format!("store = 's'\n[[cache]]\nname = 'c'\nmatch = '/{{id}}'\nkey = 'k'\nttl = '1h'\n{settings}");
    Job::parse(&text, "job.toml".as_ref()).unwrap().caches.remove(0).entries.remove(0)
}

/// Compares `expected_json`, encoded by `settings`, with `actual`. A difference in shape starts with `shape: `.
fn describe_differences(settings: &str, expected_json: &str, actual: &[u8]) -> String {
    let entry = parse_entry(settings);
    let expected = encode::encode_value(&entry, &Value::from_json(expected_json.as_bytes()).unwrap()).unwrap();
    let format_difference = |difference: Difference| {
        format!("{}{}", if difference.affects_shape { "shape: " } else { "" }, difference.description)
    };
    find_differences(&entry, &expected, actual, &[]).into_iter().map(format_difference).collect::<Vec<_>>().join("; ")
}

#[test]
fn objects_and_scalar_types_affect_shape() {
    let pickle = "encoding = 'pickle'";
    let cases: [(&str, &str, &[u8], &str); 6] = [
        (
            pickle,
            r#"{"a":1}"#,
            b"\x80\x03cshop\nP\n)\x81}\x8c\x01aK\x01sb.",
            "map in ours and an object of class shop.P",
        ),
        (pickle, r#""1.5""#, b"\x80\x03cdecimal\nDecimal\n\x8c\x031.5\x85R.", "text in ours and decimal"),
        (pickle, "1.0", b"\x80\x03K\x01.", "float in ours and integer"),
        ("encoding = 'msgpack'", r#""a""#, b"\xc4\x01a", "text in ours and bytes"),
        ("encoding = 'php'", r#"{"__class":"A"}"#, br#"O:1:"B":0:{}"#, "class A in ours and an object of class B"),
        ("", r#"{"@class":"A"}"#, br#"{"@class":"B"}"#, "class A in ours and an object of class B"),
    ];
    for (settings, expected_json, actual, expected) in cases {
        let description = describe_differences(settings, expected_json, actual);
        assert!(description.starts_with("shape: ") && description.contains(expected), "{description}");
    }
}

#[test]
fn numbers_are_compared_by_value() {
    assert_eq!(describe_differences("", "[3.0, 19.90]", b"[3, 19.9]"), "");
    assert_eq!(describe_differences("", "-9007199254740993", b"-9007199254740992"), "the entry has another value");
}

#[test]
fn json_in_hash_field_is_compared_by_member() {
    let compare_field = |actual: &str| {
        let packed = encode::pack_hash(vec![("data".into(), actual.into())]);
        describe_differences("encoding = 'hash'", r#"{"data":{"id":1}}"#, &packed)
    };
    assert_eq!(compare_field(r#"{ "id": 1 }"#), "");
    assert_eq!(compare_field(r#"{"Id":1}"#), "shape: `data.Id` is missing from ours; shape: `data.id` is only in ours");
    assert_eq!(compare_field("\x08\x01"), "shape: `data` is JSON in ours and not JSON in the application's");
}

#[test]
fn rails_expiry_and_compression_are_ignored() {
    let compare_entry = |type_code: u8, version_length: i32, payload: &[u8]| {
        let header = [&[0x00, 0x11, type_code][..], &1.8e9f64.to_le_bytes(), &version_length.to_le_bytes()].concat();
        describe_differences(RAILS_SETTINGS, r#""Tea""#, &[&header, payload].concat())
    };
    let mut encoder = ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(b"Tea").unwrap();
    assert_eq!(compare_entry(0x02, -1, b"Tea"), "");
    assert_eq!(compare_entry(0x82, -1, &encoder.finish().unwrap()), "");
    assert_eq!(compare_entry(0x04, -1, b"Pot"), "the entry has another value");
    assert_eq!(compare_entry(0x02, 1, b"7Tea"), "shape: the application's entry has a Rails cache version");
    assert_eq!(compare_entry(0x01, -1, b"\x04\x08"), "shape: the application's entry is a serialized Ruby object");
}

#[test]
fn go_redis_cache_compression_is_ignored() {
    // The output of tests/clients/go_cache.go. It has literals, copies and repeats.
    let digits = "91255c82a2494401a44e616d65da12845468c3a920766572742c20110b190019100078ee24111900130001";
    let actual = hex::decode(digits).unwrap();
    let expected_json =
        format!(r#"{{"ID":1,"Name":"{}xé vert, {}"}}"#, "Thé vert, ".repeat(400), "Thé vert, ".repeat(30));
    let settings = "encoding = 'msgpack'\nsuffix = { hex = '00' }";
    assert_eq!(describe_differences(settings, &expected_json, &actual), "");
    for length in 0..actual.len() - 1 {
        let truncated = [&actual[..length], &[1]].concat();
        assert!(describe_differences(settings, &expected_json, &truncated).starts_with("shape: "), "{length}");
    }
}

#[test]
fn only_parts_that_vary_with_time_are_ignored() {
    let entry = parse_entry("");
    let is_same = |expected: &[u8], variant: &[u8], actual: &[u8]| {
        find_differences(&entry, expected, actual, &[variant.into()]).is_empty()
    };
    assert!(is_same(b"10:Tea:20", b"55:Tea:65", b"9:Tea:19"));
    assert!(!is_same(b"10:Tea:20", b"55:Tea:65", b"9:Pot:19"));
    assert!(!is_same(b"10:Tea", b"55:Tea", b"9:Green Tea"));
    assert!(is_same(br#"{"t":10,"a":1}"#, br#"{"t":55,"a":1}"#, br#"{"a": 1, "t": 9}"#));
    assert!(!is_same(br#"{"t":10,"a":1}"#, br#"{"t":55,"a":1}"#, br#"{"a": 2, "t": 9}"#));
    assert!(is_same(b"\xff\x01\x02 Teapot", b"\xff\x07\x08 Teapot", b"\xff\x00\x09 Teapot"));
    assert!(!is_same(b"\xff\x01\x02 Teapot", b"\xff\x07\x08 Teapot", b"\xff\x00\x09 Teacup"));
}
