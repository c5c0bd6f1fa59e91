//! `common::byte_search` against `memchr` and the slice methods of `std`.

use divan::{Bencher, black_box};

use crate::common::byte_search::{are_bytes_equal, find_first_byte, parse_decimal, strip_prefix_bytes};
use crate::{INPUT_COUNT, generate_paths, hash_index};

/// Calls `operation` with each path, and with `argument` hidden from the optimizer.
fn bench_paths<T>(bencher: Bencher, argument: &[u8], operation: impl Fn(&[u8], &[u8]) -> T) {
    let paths = generate_paths();
    bencher.counter(paths.len()).bench_local(|| {
        let argument = black_box(argument);
        for path in &paths {
            black_box(operation(path.as_bytes(), argument));
        }
    });
}

#[divan::bench]
fn find_query_with_byte_search(bencher: Bencher) {
    bench_paths(bencher, b"", |path, _| find_first_byte(*b"?", path));
}

#[divan::bench]
fn find_query_with_memchr(bencher: Bencher) {
    bench_paths(bencher, b"", |path, _| memchr::memchr(b'?', path));
}

#[divan::bench]
fn find_segment_end_with_byte_search(bencher: Bencher) {
    bench_paths(bencher, b"/", |path, separator| find_first_byte([separator[0], b'%'], &path[1..]));
}

#[divan::bench]
fn find_segment_end_with_memchr(bencher: Bencher) {
    bench_paths(bencher, b"/", |path, separator| memchr::memchr2(separator[0], b'%', &path[1..]));
}

#[divan::bench]
fn compare_bytes_with_byte_search(bencher: Bencher) {
    bench_paths(bencher, b"/product", |path, literal| are_bytes_equal(&path[..literal.len()], literal));
}

#[divan::bench]
fn compare_bytes_with_std(bencher: Bencher) {
    bench_paths(bencher, b"/product", |path, literal| &path[..literal.len()] == literal);
}

#[divan::bench]
fn strip_prefix_with_byte_search(bencher: Bencher) {
    bench_paths(bencher, b"/product/", |path, prefix| strip_prefix_bytes(path, prefix).map(<[u8]>::len));
}

#[divan::bench]
fn strip_prefix_with_std(bencher: Bencher) {
    bench_paths(bencher, b"/product/", |path, prefix| path.strip_prefix(prefix).map(<[u8]>::len));
}

fn bench_numbers(bencher: Bencher, parse_number: impl Fn(&str) -> Option<i64>) {
    let numbers: Vec<_> = (0..INPUT_COUNT).map(|index| hash_index(index, 30_000).to_string()).collect();
    bencher.counter(INPUT_COUNT).bench_local(|| {
        for number in &numbers {
            black_box(parse_number(number));
        }
    });
}

#[divan::bench]
fn parse_number_with_byte_search(bencher: Bencher) {
    bench_numbers(bencher, |text| parse_decimal(text.as_bytes()));
}

#[divan::bench]
fn parse_number_with_std(bencher: Bencher) {
    bench_numbers(bencher, |text| text.parse().ok());
}
