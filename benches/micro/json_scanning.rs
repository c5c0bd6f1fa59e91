//! `parse::formats::json_shape` against `serde_json`.
//!
//! The derived struct is the best case for `serde_json`: a job's field names are only known at run time.

use divan::{Bencher, black_box};
use serde_json::value::RawValue;

use crate::json_shape::JsonShape;
use crate::{generate_paths, hash_index};

#[derive(serde::Deserialize)]
struct Request<'a> {
    #[serde(borrow)]
    time: &'a RawValue,
    method: &'a RawValue,
    uri: &'a RawValue,
    status: &'a RawValue,
    bytes: &'a RawValue,
}

fn generate_lines() -> Vec<String> {
    let format_line = |(index, path)| {
        let bytes = hash_index(index, 50_000);
        format!(
            concat!(
                r#"{{"time":"2026-03-01T10:00:07+00:00","remote_addr":"192.0.2.1","method":"GET","uri":"{}","#,
                r#""status":200,"bytes":{},"request_time":0.012,"referer":"https://shop.example/","#,
                r#""user_agent":"Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0"}}"#
            ),
            path, bytes
        )
    };
    generate_paths().iter().enumerate().map(format_line).collect()
}

#[divan::bench]
fn scan_with_json_shape(bencher: Bencher) {
    let lines = generate_lines();
    let first_line = &lines[0];
    let members: indexmap::IndexMap<&str, &RawValue> = serde_json::from_str(first_line).unwrap();
    let values = members.values().map(|value| {
        let start = value.get().as_ptr().addr() - first_line.as_ptr().addr();
        (start..start + value.get().len(), ())
    });
    let shape = JsonShape::new(first_line.as_bytes(), values);
    bencher.counter(lines.len()).bench_local(|| {
        for line in &lines {
            shape.scan_line(line.as_bytes(), |(), text| _ = black_box(text)).unwrap();
        }
    });
}

#[divan::bench]
fn scan_with_serde_json(bencher: Bencher) {
    let lines = generate_lines();
    bencher.counter(lines.len()).bench_local(|| {
        for line in &lines {
            let request: Request = serde_json::from_str(line).unwrap();
            black_box([request.time, request.method, request.uri, request.status, request.bytes]);
        }
    });
}
