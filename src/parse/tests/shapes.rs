//! Logs that need a setting, or whose host, query or error matters.

use super::*;

const PATH_CACHE: &str = "[[cache]]\nname = 'p'\nmatch = 'GET /p/{id}'";

/// `$EVENT` stands for a JSON request, and `$LINE` for a combined line inside a JSON string.
fn expand_log(template: &str) -> String {
    let event = r#""time":"2026-03-01T10:00:07Z","method":"GET","path":"/p/1?a=b","status":200"#;
    template.replace("$EVENT", event).replace("$LINE", &LINE.replace('"', "\\\"")) + "\n"
}

/// Each log has one request, which gives `EVENT`.
const SINGLE_EVENT_LOGS: &[(&str, &str)] = &[
    (
        "",
        r#"{"request":{"method":"GET","uri":"/p/1?a=b"},"response":{"status":200},"service":{"created_at":1600000000,"host":"u.internal"},"started_at":1772359207000}"#,
    ),
    ("", r#"2026-03-01 11:00:07,123 INFO 192.0.2.1 - - [01/Mar/2026 11:00:07] "GET /p/1?a=b HTTP/1.1" 200 -"#),
    ("", "192.0.2.1|2026-03-01T10:00:07Z|GET|/p/1?a=b|200|512"),
    (
        "",
        "2026-03-01T10:00:07Z app[web.1]: Started GET \"/p/1\"\n2026-03-01T10:00:07Z heroku[router]: method=GET path=\"/p/1?a=b\" status=200",
    ),
    ("", r#"{"labels":{"job":"web"},"line":"$LINE","timestamp":"2026-03-02T00:00:00Z"}"#),
    ("", r#"{"at":1,"data":{"anything":"$LINE"}}"#),
    ("", "{\"message\":\"starting\",\"ts\":1772359200}\n{\"message\":\"$LINE\",\"ts\":1772359200}"),
    ("", r#"{"log":"{\"ts\":1772359207,\"message\":\"GET /p/1?a=b 200 3ms\"}\n","stream":"stdout"}"#),
    ("", r#"{"when":"2026-03-01 11:00:07","a":"GET","b":"/p/1?a=b","c":200,"level":200}"#),
    ("", r#"{"ts":1772359207,"status":"info","path":"/app/main.py","http":{"verb":"GET","u":"/p/1?a=b","code":200}}"#),
    ("", r#"{"time":0.003,"end_time":1772359300,"begin_time":1772359207,"method":"GET","path":"/p/1?a=b","code":200}"#),
    ("", r#"{"host":"192.0.2.1",$EVENT}"#),
    (
        "",
        r#"{"date":"2026-03-01","time":"10:00:07","x-edge-location":"FRA","cs-method":"GET","cs-uri-stem":"/p/1","cs-uri-query":"a=b","sc-status":"200"}"#,
    ),
    ("", "log_date,log_time,verb,page,code\n2026-03-01,11:00:07,GET,/p/1?a=b,200"),
    ("", "time:2026-03-01T10:00:07Z\tmethod:GET\turi:/p/1?a=b\tstatus:200"),
    ("", "I, [2026-03-01T11:00:07.000000 #1]  INFO -- : method=GET path=/p/1?a=b status=200"),
    ("", "\x1b[36mweb-1  | \x1b[0m2026-03-01T10:00:07Z GET /p/1?a=b \x1b[32m200\x1b[0m 3 ms"),
    ("", "2026-03-01 11:00:07 <-- GET /p/1?a=b\n2026-03-01 11:00:07 --> GET /p/1?a=b 200 3ms"),
    ("", "2026-03-02T00:00:00Z 192.0.2.1 - - [01/Mar/2026:11:00:07 +0100] \"GET /p/1?a=b HTTP/1.1\" 200 5"),
    ("", "10.0.0.9 192.0.2.1 - - [01/Mar/2026:11:00:07 +0100] \"GET /p/1;jsessionid=1A?a=b#token=c HTTP/1.1\" 200 5"),
    ("", r#"{"ts":1772359207,"path":"/var/log/nginx/access.log","verb":"GET","request":"/p/1?a=b","response":"200"}"#),
    ("", r#"{"ts":1772359207,"path":"/p/:id","url":"/p/1?a=b","method":"GET","status":200}"#),
    (
        "",
        r#"{"ts":1772359207,"req":{"url":"/1?a=b","method":"GET","originalUrl":"/p/1?a=b"},"res":{"statusCode":200}}"#,
    ),
    ("", "{$EVENT,\"msg\":\"done\"}\n{\"time\":1772359207,\"msg\":\"saved\",\"path\":\"/tmp/a\",\"status\":\"ok\"}"),
    (
        "",
        r#"{"method":"GET","uri":"/p/1?a=b","status":200,"datetime":{"date":"2026-03-01 19:00:07","timezone":"Asia/Tokyo"}}"#,
    ),
    ("", "time,target_status_code,elb_status_code,request_verb,request_url\n1772359207,404,200,GET,/p/1?a=b"),
    ("", "time,method,url,target_status_code\n1772359207,GET,/p/1?a=b,200"),
    ("", "time,method,page,endpoint,status\n1772359207,GET,https://r.example/x,/p/1?a=b,200"),
    ("", "time,method,path,status,original_url\n1772359207,GET,/p/1?a=b,200,https://r.example/x"),
    ("", "release,accessed,watched,method,url,status\n2020-01-02,2026-03-01 11:00:07,01:32:00,GET,/p/1?a=b,200"),
    ("", "date,response_time,time_of_day,method,url,status\n2026-03-01,00:00:01,11:00:07,GET,/p/1?a=b,200"),
    ("", "utc_time,method,url,status\n2026-03-01 10:00:07,GET,/p/1?a=b,200"),
    ("", "Time (UTC -05:00) Eastern,Method,URL,Status\n2026-03-01 05:00:07,GET,/p/1?a=b,200"),
    ("", "checkoutcreated_at,method,url,status\n2026-03-01 11:00:07,GET,/p/1?a=b,200"),
    ("", "2026-03-01 11:00:07-12-INFO GET /p/1?a=b 200"),
    ("", "2026-03-01 11:00:07 pm-worker GET /p/1?a=b 200"),
    ("", "Sun Mar  1 02:00:07 PST 2026 GET /p/1?a=b 200"),
    (
        "",
        r#"{"time":"Sun Mar 01 2026 12:00:07 GMT+0200 (Eastern European Standard Time)","request":"GET /p/1?a=b","status":200}"#,
    ),
    ("", r#"{"request":"GET /p/1?a=b","status":200,"datetime":{"date":"2026-03-01 19:00:07","timezone":"+09:00"}}"#),
    ("", "time,method,landing_page,resource,status\n1772359207,GET,/home,/p/1?a=b,200"),
    ("", "when,came_from,verb,page,result\n2026-03-01 11:00:07,https://r.example/x,GET,/p/1?a=b,200"),
    ("", "date,elapsed,time_of_day,method,url,status\n2026-03-01,00:00:01,11:00:07,GET,/p/1?a=b,200"),
    ("", "date,time,method,url,status\n2026-03-01 00:00:00,11:00:07,GET,/p/1?a=b,200"),
    ("", "Datum;Uhrzeit;Methode;Pfad;Status\n01.03.2026;11:00:07;GET;/p/1?a=b;200"),
    ("", "Time (UTC-05:00),Method,URL,Status\n2026-03-01 05:00:07,GET,/p/1?a=b,200"),
    ("", "time_utc,method,url,status,export_20260301\n2026-03-01 10:00:07,GET,/p/1?a=b,200,1"),
    ("", "2026-03-01T10:00:07Z|INFO|web|method=GET path=/p/1?a=b status=200"),
    ("", "2026-03-01T10:00:07Z h CEF:0|V|P|1|1|req|0|requestMethod=GET request=/p/1?a=b status=200"),
    (
        "",
        "[2026-03-01 10:00:07 +0000] [7] [INFO] 192.0.2.1 - - [01/Mar/2026:11:00:07 +0100] \"GET /p/1?a=b HTTP/1.1\" 200 5",
    ),
    ("", "[2026-03-01 10:00:07 +0000] [7] [INFO] 192.0.2.1 - - web - - \"GET /p/1?a=b HTTP/1.1\" 200 5 \"-\" \"curl\""),
    ("", "[INFO] 192.0.2.1 - - [01/Mar/2026:11:00:07 +0100] \"GET /p/1?a=b HTTP/1.1\" 200 5"),
    (
        "",
        "2026-03-01 11:00:07 Request starting GET /p/1?a=b - -\n2026-03-01 11:00:07 Request finished GET /p/1?a=b - 200 5",
    ),
    (
        "",
        concat!(
            "2026-03-01T10:00:07Z stdout F 192.0.2.1 - - [01/Mar/2026:11:00:07 +0100] \"GET /p/1?a=b HTTP/1.1\" 200 5\n",
            "2026-03-01T10:00:07Z stderr F 2026/03/01 10:00:07 [warn] 7#7: *1 buffered, request: \"GET /p/1 HTTP/1.1\""
        ),
    ),
    ("timezone = 'Asia/Tokyo'", "time,request,status\n2026-03-01 19:00:07,GET /p/1?a=b HTTP/1.1,200"),
    ("filter = { kind = ['in', 1] }", "{$EVENT,\"kind\":\"in\"}\n{$EVENT,\"kind\":\"out\"}"),
    ("filter = 'inbound'", "{$EVENT,\"kind\":\"inbound\"}\n{$EVENT}\nstray"),
    (
        "unwrap = 'b'\nfilter = { unit.name = 'web' }",
        "{\"a\":\"$LINE\",\"b\":\"$LINE\",\"unit\":{\"name\":\"web\"}}\n{\"a\":\"$LINE\"}\n{\"b\":\"$LINE\"}",
    ),
    ("apache = '%{%Y-%m-%d %T}t %m %U%q %>s'", "2026-03-01 11:00:07 GET /p/1?a=b 200"),
    ("apache = '%{%d %b %Y}t %{%T}t %{%z}t %m %U%q %>s'", "01 Mar 2026 12:00:07 +0200 GET /p/1?a=b 200"),
];

pub fn list_shape_cases() -> Vec<FormatCase> {
    let create_case = |(settings, log)| FormatCase { settings, log: expand_log(log), expected_event: EVENT };
    SINGLE_EVENT_LOGS.iter().copied().map(create_case).collect()
}

fn get_detection_error(settings: &str, log: &str) -> String {
    detect_parser(settings, expand_log(log).as_bytes()).err().unwrap_or_else(|| panic!("no error for {log}"))
}

#[test]
fn missing_field_is_reported_with_available_fields() {
    let cases = [
        (PATH_CACHE, r#"{"ts":1772359207,"level":"info"}"#, "field `path`", "ts, level"),
        (PATH_CACHE, "time,path\n1772359207,/p/1", "field `method`", "time, path"),
        ("names = { status = 'http.code' }", "{$EVENT}", "field `http.code`", "time, method, path, status"),
        ("filter = { logger = 'a' }", "{$EVENT}", "field `logger`", "time, method, path, status"),
        ("unwrap = 'text'", "{$EVENT}", "field `text`", "time, method, path, status"),
    ];
    for (settings, log, cause, fields) in cases {
        let error = get_detection_error(settings, log);
        assert!(error.contains(cause) && error.ends_with(fields), "{error}");
    }
}

#[test]
fn layout_without_filtered_host_is_refused() {
    let settings = format!("{PATH_CACHE}\nhost = 'shop.example'");
    assert!(get_detection_error(&settings, LINE).starts_with("no line has the field `host`"));
    assert_eq!(parse_log(&settings, format!("shop.example {LINE}")).len(), 1);
}

#[test]
fn error_names_binary_content_and_suggests_header_only_for_table() {
    assert!(get_detection_error("", "\x7fELF\x02\x01\0\0\0\0,\x03\0").starts_with("the file is binary"));
    assert!(get_detection_error("", "7,3.5,x\n8,4.0,y").contains("needs a header"));
    let prose = "the server started, and then it stopped\nthe server started, and then it ran";
    assert!(get_detection_error("", prose).starts_with("unknown log format"));
    let error_log = r#"2026/03/01 11:00:07 [error] 7#7: *1 open() failed, request: "GET /p/1 HTTP/1.1", host: "h""#;
    assert!(get_detection_error("", error_log).starts_with("unknown log format"));
}

#[test]
fn host_after_client_address_is_the_host() {
    let events = parse_log("", LINE.replace("- - ", "shop.example - "));
    assert_eq!(events, ["2026-03-01 10:00:07 GET|shop.example|/p/1|a=b 200"]);
}

#[test]
fn cloudfront_escapes_are_decoded_once() {
    let log =
        "#Fields: date time x-edge-location cs-uri-stem cs-uri-query\n2026-03-01 10:00:07 FRA /caf%25C3%25A9 q=%2525\n";
    assert_eq!(parse_log("", log), ["2026-03-01 10:00:07 ||/caf%C3%A9|q=%25 0"]);
}

#[test]
fn truncated_haproxy_line_loses_only_its_cut_component() {
    let start = "192.0.2.1:5 [01/Mar/2026:11:00:07.000] in shop/a 1/0/1/9/12 200 5 - - ---- 1/1/1/1/0 0/0 \"GET /p/1";
    let padding = "x".repeat(900);
    let events = parse_log("", format!("{start}?a=b&c={padding}\n{start}{padding}\n{start}\n"));
    assert_eq!(events, [&format!("{EVENT} 12ms"), "2026-03-01 10:00:07 GET||| 200 12ms", "2: Malformed"]);
}

#[test]
fn status_position_is_learned_from_all_lines() {
    let format_line = |duration, status| format!("2026-03-01 11:00:07 GET /p/1?a=b {duration} {status}\n");
    let events = parse_log("", [format_line(404, 200), format_line(17, 200), format_line(123, 200)].concat());
    assert_eq!(events, [EVENT; 3]);
}

#[test]
fn excerpt_masks_client_user_and_path_tokens() {
    let lines = [
        r#"192.0.2.77 - hunter2 [01/Foo/2026:11:00:07 +0100] "GET /reset/hunter2 HTTP/1.1" 200"#,
        "192.0.2.77 - hunter2",
        "x 2001:db8::77 /d/hunter2aB3dE5fG7hJ9kL y",
        r#"{"ip":"192.0.2.77","user_name":"hunter2"#,
        "bad,hunter2,1hunter2,hunter2:24x,YWhunter2Mg==,::ffff:c000:77,GET,/a,200",
        "2026-03-01 xx 192.0.2.77 hunter2 GET /a",
        "hunter2.example.net - hunter2 01/Mar \"GET /a",
    ];
    for line in lines {
        let masked = format_excerpt(line.as_bytes());
        assert!(!masked.contains("hunter2") && !masked.contains("77"), "{masked}");
    }
    assert!(format_excerpt(LINE.as_bytes()).contains("[01/Mar/2026:11:00:07 +0100] \"GET /p/1?a=… HTTP/1.1\" 200"));
}

#[test]
fn zone_and_meridiem_are_read_in_text_and_json() {
    let times = [
        "12:00:07+02",
        "11:00:07 GMT+0100",
        "18:00:07 UTC+8",
        "13:00:07 +03",
        "13:00:07 UTC +03:00",
        "15:30:07 UTC+5:30",
        "02:00:07 PST",
        "18:00:07 CST",
        "10:00:07 +0000 UTC",
        "6:00:07 pm",
        "6:00:07\u{202F}PM",
    ];
    for time in times {
        let text = format!("2026-03-01 {time} GET /p/1?a=b 200\n");
        let json = expand_log("{$EVENT}").replace("T10:00:07Z", &format!(" {time}"));
        for log in [text, json] {
            assert_eq!(parse_log("timezone = 'Asia/Shanghai'", &log), [EVENT], "{log}");
        }
    }
    assert!(get_detection_error("", "2026-03-01 18:00:07 CST GET /p/1 200").contains("18:00:07 CST"));
}

#[test]
fn credentials_of_other_protocol_are_not_a_path() {
    for (method, arguments) in [("AUTH", "hunter2"), ("CONFIG", "SET requirepass hunter2")] {
        let line = LINE.replace("GET /p/1?a=b HTTP/1.1", &format!("{method} {arguments}"));
        assert_eq!(parse_log("", line), [format!("2026-03-01 10:00:07 {method}||| 200")]);
    }
}

#[test]
fn unusual_request_does_not_change_path_column() {
    let cases = [
        ("uri", "/index.php", "/p/:id"),
        ("uri", "/index.php", "/<script>"),
        ("uri", "/p/index.php", "/p/2?q=a/<b>"),
        ("x_original_url", "/admin", "/"),
    ];
    for (other_name, other_value, target) in cases {
        let rows = format!("1772359207,GET,/p/1?a=b,,200\n1772359207,GET,{target},{other_value},200\n");
        assert_eq!(parse_log("", format!("time,method,request_uri,{other_name},status\n{rows}"))[0], EVENT, "{target}");
    }
}

#[test]
fn text_request_without_status_is_an_event() {
    let log = ["200", "-", "200", "-"].map(|status| format!("2026-03-01 11:00:07 GET /p/1 {status}\n")).concat();
    assert_eq!(parse_log("", log).len(), 4);
}

#[test]
fn excerpt_shows_headers_and_unreadable_times() {
    let lines = [
        "Zeit;Seite;IPv4",
        r#"{"time": "2026-03-14_10h"}"#,
        "14 March 2026 10.00.01 Europe/Berlin GET /p/1",
        "14-MAR-26 10:00:01 AM ICT,200",
    ];
    for line in lines {
        assert_eq!(format_excerpt(line.as_bytes()), line);
    }
}
