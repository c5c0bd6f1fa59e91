use bstr::{BString, ByteSlice};

use super::*;
use crate::common::error::ErrorKind;
use crate::config::Job;

fn parse_entry(settings: &str) -> EntryConfig {
    let text =
        format!("store = 's'\n[[cache]]\nname = 'c'\nmatch = '/{{id}}'\nkey = 'k:{{id}}'\nttl = '1h'\n{settings}");
    Job::parse(&text, "job.toml".as_ref()).unwrap().caches.remove(0).entries.remove(0)
}

fn parse_rows(row_json: &str) -> [Value; 1] {
    [Value::from_json(row_json.as_bytes()).unwrap()]
}

fn create_context(rows: &[Value]) -> TemplateContext<'_> {
    TemplateContext {
        parameters: &[],
        parameter_values: &[],
        rows,
        now_ms: 0,
        deadline_ms: 1500,
        timezone: chrono_tz::Europe::Berlin,
    }
}

fn encode_row(settings: &str, row_json: &str) -> Result<BString> {
    let entry = parse_entry(settings);
    let rows = parse_rows(row_json);
    let value = create_context(&rows).render_value(&entry.value)?;
    Ok(encode_value(&entry, &value)?.into())
}

#[test]
fn json_preserves_digits_and_escapes_strings() {
    let row = r#"{"a":18446744073709551615,"b":1234567890.12345678901234567890,"c":0.10,"d":"\"\n中"}"#;
    assert_eq!(encode_row("", row).unwrap(), row);
}

#[test]
fn spread_key_inserts_members_of_row() {
    let encoded = encode_row("value = { x = '<{d}>', '...' = '{row}' }", r#"{"d":"\""}"#).unwrap();
    assert_eq!(encoded, r#"{"x":"<\">","d":"\""}"#);
}

#[test]
fn filters_convert_values() {
    let row = r#"{"a":"äB","n":null,"t":"2026-03-01T11:00:07","d":"3.00"}"#;
    let cases = [
        ("{a|upper}{{}}", "ÄB{}"),
        ("{n|upper|default:none} {a|default:none}", "none äB"),
        ("{a|lower|md5}", "9c2eca4a04b5a020dc7ca3972fe26846"),
        ("{a|base64} {a|to_json}", r#"w6RC "äB""#),
        ("{d|int} {d|float} {d|bool} {d|bool|int}", "3 3.0 true 1"),
        ("{t|unix}", "1772359207"),
        ("{t|format:%d.%m. %H%z}", "01.03. 11+0100"),
        ("{deadline|unix_ms} {now|ticks}", "1500 621355968000000000"),
    ];
    for (template, expected) in cases {
        assert_eq!(encode_row(&format!("value = '{template}'"), row).unwrap(), expected, "{template}");
    }
}

#[test]
fn filter_error_names_column_and_omits_value() {
    let error = encode_row("value = '{email|int}'", r#"{"email":"ada@example.com"}"#).unwrap_err();
    assert_eq!(error.to_string(), "filter `int` cannot convert the value of `email`");
    assert_eq!(ErrorKind::from_error(&error), ErrorKind::InvalidData);
}

#[test]
fn unknown_placeholder_error_lists_columns() {
    let error = encode_row("value = '{title}'", r#"{"id":1,"name":"x"}"#).unwrap_err();
    assert_eq!(error.to_string(), "placeholder `{title}` is neither a parameter nor one of the columns (id, name)");
}

#[test]
fn null_placeholder_yields_no_key() {
    let template = parse_entry("").key;
    assert_eq!(create_context(&parse_rows(r#"{"ID":7}"#)).render_key(&template).unwrap(), Some(b"k:7".to_vec()));
    assert_eq!(create_context(&parse_rows(r#"{"id":null}"#)).render_key(&template).unwrap(), None);
}

#[test]
fn every_encoding_round_trips() {
    let row = r#"{"a":"中:","b":"2"}"#;
    for encoding in ["json", "msgpack", "php", "pickle", "hash"] {
        let settings = format!("encoding = '{encoding}'");
        let encoded = encode_row(&settings, row).unwrap();
        assert_eq!(
            decode_payload(parse_entry(&settings).encoding, &encoded),
            Value::from_json(row.as_bytes()),
            "{encoding}"
        );
    }
}

#[test]
fn php_encodes_objects_lists_and_byte_lengths() {
    let row = r#"{"__class":"P","n":"中","l":[1.5,null]}"#;
    let encoded = encode_row("encoding = 'php'", row).unwrap();
    assert_eq!(encoded, r#"O:1:"P":2:{s:1:"n";s:3:"中";s:1:"l";a:2:{i:0;d:1.5;i:1;N;}}"#);
    assert_eq!(php::decode_php(&encoded), Value::from_json(row.as_bytes()));
    for length in 0..encoded.len() {
        assert_eq!(php::decode_php(&encoded[..length]), None, "{}", encoded[..length].as_bstr());
    }
}

#[test]
fn json_number_is_float_whatever_its_digits() {
    let row = r#"{"a":19.90}"#;
    assert_eq!(encode_row("encoding = 'php'", row).unwrap(), r#"a:1:{s:1:"a";d:19.90;}"#);
    for settings in ["encoding = 'pickle'", "encoding = 'msgpack'"] {
        assert_eq!(encode_row(settings, row).unwrap(), encode_row(settings, r#"{"a":19.9}"#).unwrap(), "{settings}");
    }
}

#[test]
fn type_filters_normalize_values() {
    let row = r#"{"z":0.0,"s":"0.00","f":0.30000000000000004,"i":7,"t":"2026-03-01 11:00:07.5",
                  "o":"2026-03-01T01:00:00+02:00","u":"0123456789ABCDEF0123456789abcdef"}"#;
    let cases = [
        ("{z|bool} {s|bool} {f|bool}", "false false true"),
        ("{f|decimal:2} {i|decimal:2} {s|decimal} {s|decimal:0}", "0.30 7.00 0.00 0"),
        ("{t|date} {t|datetime}", "2026-03-01 2026-03-01T11:00:07.500"),
        ("{t|utc} {o|utc}", "2026-03-01T11:00:07.500Z 2026-02-28T23:00:00Z"),
        ("{u|uuid}", "01234567-89ab-cdef-0123-456789abcdef"),
    ];
    for (template, expected) in cases {
        assert_eq!(encode_row(&format!("value = '{template}'"), row).unwrap(), expected, "{template}");
    }
}

#[test]
fn builtin_name_that_is_also_column_must_be_qualified() {
    let row = r#"{"row":3,"deadline":"Friday"}"#;
    assert_eq!(encode_row("", row).unwrap(), row);
    let encoded = encode_row("value = '{row.row} {row.deadline} {builtin.deadline|unix_ms}'", row).unwrap();
    assert_eq!(encoded, "3 Friday 1500");
    let error = encode_row("value = '{deadline}'", row).unwrap_err();
    assert_eq!(
        error.to_string(),
        "placeholder `{deadline}` is ambiguous: write `{row.deadline}` or `{builtin.deadline}`"
    );
}

#[test]
fn member_names_are_templates() {
    let settings = "value = { '{name}' = '{phone}', '{{a}}' = 1 }";
    assert_eq!(encode_row(settings, r#"{"name":"Ada","phone":"555"}"#).unwrap(), r#"{"Ada":"555","{a}":1}"#);
}

#[test]
fn errors_of_one_row_are_invalid_data() {
    for (settings, row) in [
        ("value = { '{a}' = 1 }", r#"{"a":null}"#),
        ("value = { '{a}' = 1 }", r#"{"a":"__class"}"#),
        ("value = { '...' = '{a}' }", r#"{"a":null}"#),
        ("value = '{a}'\nencoding = 'hash'", r#"{"a":1}"#),
        ("value = '{a|decimal:1}'", r#"{"a":"1.25"}"#),
        ("value = '{a|date}'\nencoding = 'pickle'", r#"{"a":"0000-01-01"}"#),
    ] {
        let error = encode_row(settings, row).unwrap_err();
        assert_eq!(ErrorKind::from_error(&error), ErrorKind::InvalidData, "{settings}: {error}");
    }
}

#[test]
fn json_within_a_column_cannot_name_a_php_class() {
    let is_accepted = |settings: &str, row_json: &str| {
        let entry = parse_entry(settings);
        let rows = parse_rows(row_json);
        let value = create_context(&rows).render_value(&entry.value).unwrap();
        super::check_php_objects(&value, &entry.value, &rows).is_ok()
    };
    assert!(is_accepted("", r#"{"__class":"Product","tags":{"a":1}}"#));
    assert!(is_accepted("value = { __class = 'Product', '...' = '{row}' }", r#"{"tags":{"a":1}}"#));
    assert!(!is_accepted("", r#"{"tags":[{"__class":"Other"}]}"#));
    assert!(!is_accepted("value = '{tags|json}'", r#"{"tags":"{\"__class\":\"Other\"}"}"#));
}
