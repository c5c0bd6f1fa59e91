mod cases;
mod shapes;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::common::event::Event;
use crate::config::Job;

/// Formats each event and rejection as one string.
#[derive(Default)]
struct RecordingSink(Vec<String>);

impl RecordSink for RecordingSink {
    fn accept_event(&mut self, event: &Event) {
        let texts = [&event.method, &event.host, &event.path, &event.query].into_iter().chain(&event.fields);
        let texts: Vec<_> = texts.map(|text| std::str::from_utf8(text).expect("events are UTF-8")).collect();
        let duration = event.duration_ms.map(|millis| format!(" {millis:.0}ms")).unwrap_or_default();
        self.0.push(format!(
            "{} {} {}{duration}",
            event.timestamp.to_datetime().format("%F %T%.f"),
            texts.join("|"),
            event.status.unwrap_or(0)
        ));
    }

    fn reject_line(&mut self, index: u64, reason: RejectionReason, _: &[u8]) {
        self.0.push(format!("{index}: {reason:?}"));
    }
}

fn detect_parser(settings: &str, text: &[u8]) -> Result<Option<Parser>, String> {
    let job = Job::parse(&format!("store = 's'\ntimezone = 'Europe/Berlin'\n[logs]\n{settings}"), "job.toml".as_ref())
        .unwrap();
    FormatDetector::new(&job).unwrap().detect_format(text)
}

fn parse_log(settings: &str, text: impl AsRef<[u8]>) -> Vec<String> {
    let mut sink = RecordingSink::default();
    detect_parser(settings, text.as_ref()).unwrap().unwrap().parse_block(
        text.as_ref(),
        BlockPosition::FileStart,
        &mut sink,
    );
    sink.0
}

const LINE: &str = r#"192.0.2.1 - - [01/Mar/2026:11:00:07 +0100] "GET /p/1?a=b HTTP/1.1" 200 5 "-" "curl""#;
const EVENT: &str = "2026-03-01 10:00:07 GET||/p/1|a=b 200";
const EVENT_WITH_HOST: &str = "2026-03-01 10:00:07 GET|shop.example|/p/1|a=b 200 12ms";

/// A log with exactly one event.
pub struct FormatCase {
    settings: &'static str,
    log: String,
    expected_event: &'static str,
}

impl FormatCase {
    fn new(settings: &'static str, log: String, expected_event: &'static str) -> FormatCase {
        FormatCase { settings, log: log + "\n", expected_event }
    }
}

fn list_server_log_cases() -> Vec<FormatCase> {
    vec![
        FormatCase::new("", LINE.into(), EVENT),
        FormatCase::new("", format!("Shop.example:443 {LINE} 0.5 more"), "2026-03-01 10:00:07 GET|shop.example|/p/1|a=b 200"),
        FormatCase::new("", format!("10.0.0.1, {}", LINE.replace("- - ", "- Jo [x] Doe ")), EVENT),
        FormatCase::new("", LINE.replace("/p/1", r#"http://u:pw@h.example/a b\x22\"\xFF"#), "2026-03-01 10:00:07 GET|h.example|/a b\"\"%FF|a=b 200"),
        FormatCase::new("", format!(r#"{LINE} 17 "web@docker" "http://10.0.0.2:80" 12ms"#), "2026-03-01 10:00:07 GET||/p/1|a=b 200 12ms"),
        FormatCase::new("", format!("{LINE} 310 0.012 [shop-80] [] 10.0.0.2:80 5 0.011 200 ab12"), "2026-03-01 10:00:07 GET||/p/1|a=b 200 12ms"),
        FormatCase::new("keep = ['user_agent', 'client']", LINE.into(), "2026-03-01 10:00:07 GET||/p/1|a=b|curl|192.0.2.1 200"),
        FormatCase::new("encoding = 'gbk'", LINE.replace("/p/1", r"/\xD6\xD0"), "2026-03-01 10:00:07 GET||/中|a=b 200"),
        FormatCase::new(
            r#"nginx = """log_format main '$host $time_local "$request" '
                 '$upstream_addr $status $request_time';""""#,
            r#"shop.example 01/Mar/2026:11:00:07 +0100 "GET /p/1?a=b HTTP/2.0" a:1, b:2 200 0.012"#.into(),
            EVENT_WITH_HOST,
        ),
        FormatCase::new(r#"nginx = '$msec $request_method $scheme://$host$request_uri $status $request_time'"#, "1772359207.000 GET https://shop.example/p/1?a=b 200 0.012".into(), EVENT_WITH_HOST),
        FormatCase::new(r#"nginx = '$msec $request_method $host$request_uri $status $request_time'"#, "1772359207.000 GET shop.example/p/1?a=b 200 0.012".into(), EVENT_WITH_HOST),
        FormatCase::new(
            r#"apache = 'LogFormat "%v %{%Y-%m-%d %T}t \"%m %U%q\" %>s %D" own'"#,
            r#"shop.example 2026-03-01 11:00:07 "GET /p/1?a=b" 200 12000"#.into(),
            EVENT_WITH_HOST,
        ),
        FormatCase::new(
            "",
            r#"Mar  1 11:00:07 lb haproxy[9]: 192.0.2.1:5 [01/Mar/2026:11:00:07.250] in shop/a 1/0/1/9/12 200 5 - - ---- 1/1/1/1/0 0/0 {h} "GET /p/1?a=b HTTP/1.1""#.into(),
            "2026-03-01 10:00:07.250 GET||/p/1|a=b 200 12ms",
        ),
        FormatCase::new("", r#"[2026-03-01T10:00:07.000Z] "GET /p/1?a=b HTTP/2" 200 - 0 5 12 9 "192.0.2.1" "curl" "id" "shop.example" "10.0.0.2:80""#.into(), EVENT_WITH_HOST),
        FormatCase::new("", r#"[2026-03-01T10:00:07.000Z] "GET /p/1?a=b HTTP/2" 200 - via_upstream - "-" 0 5 12 9 "-" "curl" "id" "shop.example" "10.0.0.2:80" in"#.into(), EVENT_WITH_HOST),
        FormatCase::new(
            "",
            r#"https 2026-03-01T10:00:07.000000Z app/a/1 192.0.2.1:5 10.0.0.2:80 0.000 0.012 0.000 200 200 34 5 "GET https://shop.example:443/p/1?a=b HTTP/1.1" "curl" - - arn"#.into(),
            EVENT_WITH_HOST,
        ),
        FormatCase::new(
            "",
            "#Version: 1.0\n#Fields: date time x-edge-location cs-method cs(Host) cs-uri-stem sc-status cs-uri-query x-host-header time-taken\n\
             2026-03-01\t10:00:07\tFRA\tGET\td1.cloudfront.net\t/p/1\t200\ta=b\tshop.example\t0.012".into(),
            EVENT_WITH_HOST,
        ),
    ]
}

fn list_structured_log_cases() -> Vec<FormatCase> {
    vec![
        FormatCase::new("", r#"{"ts":1772359207.0,"request":{"method":"GET","host":"shop.example","uri":"/p/1?a=b","headers":{"A":["}"]}},"duration":0.012,"status":200}"#.into(), EVENT_WITH_HOST),
        FormatCase::new("", r#"{"DownstreamStatus":200,"Duration":12000000,"RequestHost":"shop.example","RequestMethod":"GET","RequestPath":"\/p\/1?a=b","StartUTC":"2026-03-01T10:00:07Z"}"#.into(), EVENT_WITH_HOST),
        FormatCase::new("", r#"{ "time_local": "01/Mar/2026:11:00:07 +0100", "request": "GET /p/1?a=b HTTP/1.1", "status": "200" }"#.into(), EVENT),
        FormatCase::new("time = 'meta.at'\nkeep = ['item.sku']", r#"{"meta":{"at":1772359207000},"item":{"sku":"\u4e2d"}}"#.into(), "2026-03-01 10:00:07 ||||中 0"),
        FormatCase::new("keep = ['q']", "Searches\n\nQ;Created At\r\n\"a;\"\"b\"\"\nc\";01.03.2026 11:00:07\r\n;\r".into(), "2026-03-01 10:00:07 ||||a;\"b\"\nc 0"),
        FormatCase::new("keep = ['q']\ntime = ['day', 'at']", "day\tat\tq\n3/13/2026\t1:00 PM\tx".into(), "2026-03-13 12:00:00 ||||x 0"),
        FormatCase::new("keep = ['q']\ntime_format = '%d/%m/%Y %H:%M'", "time,q\n01/03/2026 11:00,x".into(), "2026-03-01 10:00:00 ||||x 0"),
        FormatCase::new("", r#"{"ts":1.7723592075e+9,"path":"/p"}"#.into(), "2026-03-01 10:00:07.500 ||/p| 0"),
        FormatCase::new(r"regex = '^(?<path>\S+)::(?<time>\d+)$'", "/p::1772359207".into(), "2026-03-01 10:00:07 ||/p| 0"),
        FormatCase::new("", "OK\n1772359207.000000 [0 [::1]:5] \"mget\" \"a:1\" \"b c\"".into(), "2026-03-01 10:00:07 MGET||a:1 b%20c| 0"),
        FormatCase::new("", "1772359207.000000 [0 lua] \"AUTH\" \"secret\"".into(), "2026-03-01 10:00:07 AUTH||| 0"),
    ]
}

fn list_envelope_cases() -> Vec<FormatCase> {
    let wrap_in_docker_entry =
        |text: &str| serde_json::json!({ "log": text, "stream": "stdout", "time": "2026-03-01T10:00:08Z" }).to_string();
    let (start, end) = LINE.split_at(50);
    vec![
        FormatCase::new("", format!("<190>1 2026-03-01T10:00:08Z web nginx 9 - - {LINE}"), EVENT),
        FormatCase::new(
            "",
            format!("{}\n{}", wrap_in_docker_entry(start), wrap_in_docker_entry(&format!("{end}\n"))),
            EVENT,
        ),
        FormatCase::new(
            "",
            format!("2026-03-01T10:00:08Z stdout P {start}\n2026-03-01T10:00:08Z stdout F {end}"),
            EVENT,
        ),
    ]
}

fn list_format_cases() -> impl Iterator<Item = FormatCase> {
    [list_server_log_cases(), list_structured_log_cases(), list_envelope_cases(), shapes::list_shape_cases()]
        .into_iter()
        .flatten()
}

#[test]
fn each_format_is_detected_and_parsed() {
    let mut failures = Vec::new();
    for case in list_format_cases() {
        let actual = detect_parser(case.settings, case.log.as_bytes()).map(|_| parse_log(case.settings, &case.log));
        if !actual.as_ref().is_ok_and(|events| *events == [case.expected_event]) {
            failures.push(format!("{}{actual:?}", case.log));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn invalid_lines_are_rejected_with_reason() {
    let tls_handshake = LINE.replace("GET /p/1?a=b HTTP/1.1", r"\x16\x03\x01");
    let text = [
        LINE,
        "stray",
        &LINE.replace("Mar", "Foo"),
        &LINE.replace("2026", "2126"),
        &tls_handshake,
        &"x".repeat(MAX_LINE_BYTES + 1),
    ]
    .join("\n");
    assert_eq!(
        parse_log("", text),
        [EVENT, "1: Malformed", "2: BadTime", "3: InTheFuture", "2026-03-01 10:00:07 ||| 200", "5: TooLong"]
    );
}

#[test]
fn json_beyond_max_depth_is_rejected() {
    let log = format!("{{\"ts\":1772359207}}\n{{\"ts\":1772359207,\"a\":{}{}}}\n", "[".repeat(70), "]".repeat(70));
    assert_eq!(parse_log("", log)[1], "1: TooDeep");
}

#[test]
fn unmatched_quote_rejects_only_its_row() {
    let rows =
        parse_log("keep = ['q']", "time,q\n1772359207,\"open\n1772359208,7\" disc\n1772359209,b\n1772359210,c,d\n");
    assert_eq!(
        rows,
        ["1: Malformed", "2026-03-01 10:00:08 ||||7\" disc 0", "2026-03-01 10:00:09 ||||b 0", "4: Malformed"]
    );
}

#[test]
fn detection_error_names_carriage_returns_and_json_arrays() {
    let cases = [
        (format!("{LINE}\r{LINE}\r"), "bare carriage return"),
        ("#Fields: date time\r2026-03-01 10:00:07".into(), "bare carriage return"),
        ("[\n  {\"ts\": 1772359207},\n  {\"ts\": 1772359208},\n]\n".into(), "one JSON array"),
    ];
    for (text, cause) in cases {
        assert!(detect_parser("", text.as_bytes()).err().unwrap().contains(cause), "{text}");
    }
}

#[test]
fn detection_error_names_ambiguous_date() {
    assert!(
        detect_parser("", b"time,q\n01/03/2026 11:00,x\n")
            .err()
            .unwrap()
            .contains("line 2: the date could be day/month or month/day")
    );
}

#[test]
fn excerpt_masks_secrets_and_control_characters() {
    let lines = [
        "x \"GET /a?token=hunter2&b=hunter2 HTTP/1.1\" 200",
        "x /reset?hunter2 y",
        "1772359207.1 [0 lua] \"AUTH\" \"hunter2",
        r#"{"password": "hunter2"#,
        "http://me:hunter2@h/ hunter2@example.com \x1b[2J",
    ];
    for line in lines {
        let masked = format_excerpt(line.as_bytes());
        assert!(!masked.contains("hunter2") && !masked.contains('\x1b'), "{masked}");
    }
}

#[test]
fn cached_minute_gives_same_timestamps_as_uncached_parsing() {
    let mut cached_parser = timestamp::TimestampParser::new(chrono_tz::UTC, None);
    for time in ["11:00:07 +0100", "11:00:07 +0100", "11:00:59.25 +0100", "11:00:08 +0200", "11:01:00 +0200"] {
        let text = format!("01/Mar/2026:{time}");
        let expected = parse_timestamp_argument(&text, chrono_tz::UTC).unwrap();
        assert_eq!(cached_parser.parse_timestamp(text.as_bytes()), Some(expected), "{text}");
    }
}

#[test]
fn last_record_end_excludes_partial_line_of_either_stream() {
    let complete = format!("2026-03-01T10:00:08Z stdout F {LINE}\n");
    let parser = detect_parser("", complete.as_bytes()).unwrap().unwrap();
    let log = format!("{complete}2026-03-01T10:00:08Z stderr P partial\n{complete}");
    assert_eq!(parser.find_last_record_end(log.as_bytes()), complete.len());
}

/// Appends, deletes or replaces a few random ranges of `bytes`.
fn mutate_bytes(bytes: &mut Vec<u8>, rng: &mut StdRng) {
    let special_bytes = b"\"\\ \t,;:[]{}?%/-09\n\r\0\xFF\xC3#";
    for _ in 0..rng.random_range(1..6) {
        let start = rng.random_range(0..bytes.len());
        let length = rng.random_range(0..3) * rng.random_range(1..12);
        let range = start..(start + length).min(bytes.len() - 1);
        if rng.random_range(0..3) == 0 {
            bytes.extend_from_within(range);
        } else {
            let replacement = rng.random_bool(0.8).then(|| special_bytes[rng.random_range(0..special_bytes.len())]);
            bytes.splice(range, replacement);
        }
    }
}

/// `PREHEAT_FUZZ` sets the number of rounds for each format.
#[test]
fn mutated_logs_never_panic_and_every_line_is_counted() {
    let round_count = std::env::var("PREHEAT_FUZZ").map_or(100, |count| count.parse().unwrap());
    let mut rng = StdRng::seed_from_u64(1);
    let inline_logs = list_format_cases().map(|case| (case.settings, case.log.into_bytes()));
    let file_logs = cases::list_file_cases().into_iter().map(|case| (case.settings, case.log));
    for (settings, log) in inline_logs.chain(file_logs) {
        let Ok(Some(mut parser)) = detect_parser(settings, &log) else { continue };
        for round in 0..round_count {
            let mut bytes = log.repeat(2);
            mutate_bytes(&mut bytes, &mut rng);
            assert!(parser.find_last_record_end(&bytes) <= bytes.len());

            let mut sink = RecordingSink::default();
            let line_count = parser.parse_block(&bytes, BlockPosition::FileStart, &mut sink) as usize;
            assert!(sink.0.len() <= line_count, "{}", bytes.escape_ascii());
            assert!(line_count >= line::count_byte(b'\n', &bytes), "{}", bytes.escape_ascii());
            // Detection is slow, so only some rounds check that it does not panic.
            if round % 50 == 0 {
                _ = detect_parser(settings, &bytes);
                format_excerpt(&bytes);
            }
        }
    }
}
