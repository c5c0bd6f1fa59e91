//! The logs in `tests/cases`.

use super::*;

const REQUESTS: [&str; 4] = [
    "2026-03-14 10:00:01 GET /product/7 200",
    "2026-03-14 10:00:02 GET /product/7 200",
    "2026-03-14 22:30:03 POST /cart 302",
    "2026-03-15 00:10:04 GET /product/99 404",
];

pub struct FileCase {
    pub name: String,
    pub settings: &'static str,
    pub log: Vec<u8>,
}

/// Omits the files that `ingest` decodes before they are parsed.
pub fn list_file_cases() -> Vec<FileCase> {
    let paths = glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cases/*")).unwrap().map(Result::unwrap);
    let paths =
        paths.filter(|path| !["md", "bz2", "xz", "parquet"].contains(&path.extension().unwrap().to_str().unwrap()));
    let cases = paths.map(|path| {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        FileCase { settings: get_settings(&name), log: std::fs::read(&path).unwrap(), name }
    });
    cases.collect()
}

fn get_settings(name: &str) -> &'static str {
    match name {
        "format-nginx-decoded-uri" => {
            r#"timezone = 'UTC'
            nginx = '[$time_local] $request_method "$uri" $status'"#
        }
        "format-tomcat-pattern" => "apache = '%h %l %u %t &quot;%r&quot; %s %b %D %I'",
        "regex-envelope-time" => r#"regex = '"(?<request>[A-Z]+ [^"]+)" (?<status>\d+)'"#,
        "trace-relative-seconds" => "time = 'relative_unix'\ntime_format = '%s'",
        // These are in UTC whatever the job's zone is.
        "w3c-aligned-columns" | "w3c-quoted-cookie" | "text-rails" => "",
        _ => "timezone = 'UTC'",
    }
}

/// Returns the events, or text that the error must contain.
fn get_expected_result(name: &str) -> Result<Vec<String>, &'static str> {
    let mut events = REQUESTS.map(String::from).to_vec();
    let mut replace_text = |index: usize, old: &str, new: &str| events[index] = events[index].replace(old, new);
    match name {
        "container-json-array-one-line" | "container-json-array-pretty" => return Err("one JSON array"),
        "container-zip" => return Err("zip archive"),
        "json-otlp-file" => return Err("JSON batch, with its records in `resourceLogs`"),
        "text-iis-without-fields-header" => return Err("without its `#Fields:` line"),
        "format-nginx-decoded-uri" => {
            replace_text(0, "/7", "/why%3F");
            replace_text(1, "/7", "/a%2541");
        }
        "json-nginx-default-escape-path" => replace_text(1, "/7", "/café"),
        "mixed-fastify-two-lines" | "text-rails" | "text-ssl-request-log" => {
            events = events.iter().map(|event| format!("{} 0", event.rsplit_once(' ').unwrap().0)).collect();
        }
        "monitor-trailing-spaces" => {
            events = (0..4).map(|index| format!("{} GET product:{index} 0", &REQUESTS[index][..19])).collect();
        }
        "trace-relative-seconds" => {
            let paths = ["/product/7", "/product/7", "/cart", "/product/99"].iter().enumerate();
            events = paths.map(|(second, path)| format!("1970-01-02 00:00:0{second}  {path} 0")).collect();
        }
        "unterminated-unknown-line" => events.truncate(1),
        _ => {}
    }
    Ok(events)
}

/// Keeps the timestamp, the method, the path and the status of a `RecordingSink` entry.
fn summarize_entry(entry: &str) -> String {
    match entry.split('|').collect::<Vec<_>>()[..] {
        [time_and_method, _, path, rest] => format!("{time_and_method} {path} {}", rest.split(' ').nth(1).unwrap()),
        _ => entry.into(),
    }
}

#[test]
fn each_case_gives_its_requests_or_names_the_cause() {
    let cases = list_file_cases();
    assert!(cases.len() > 60);
    let mut failures = Vec::new();
    for case in cases {
        let actual = detect_parser(case.settings, &case.log).map(|_| {
            parse_log(case.settings, &case.log).iter().map(|entry| summarize_entry(entry)).collect::<Vec<_>>()
        });
        match (&actual, get_expected_result(&case.name)) {
            (Ok(events), Ok(expected)) if *events == expected => {}
            (Err(error), Err(cause)) if error.contains(cause) => {}
            _ => failures.push(format!("{}: {actual:?}", case.name)),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
