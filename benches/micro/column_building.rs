//! `store::builders` against Arrow's builders.

use arrow_array::builder::{Int64Builder, StringBuilder, StringDictionaryBuilder};
use arrow_array::types::{Int32Type, Int64Type};
use divan::Bencher;

use crate::builders::{DictionaryColumnBuilder, NumberColumnBuilder, StringColumnBuilder};
use crate::{INPUT_COUNT, generate_paths, hash_index};

/// An event holds its text as bytes, so Arrow's builders require UTF-8 validation for each row.
fn generate_path_bytes() -> Vec<Vec<u8>> {
    generate_paths().into_iter().map(String::into_bytes).collect()
}

fn generate_methods() -> Vec<&'static [u8]> {
    (0..INPUT_COUNT).map(|index| if hash_index(index, 10) == 0 { &b"POST"[..] } else { b"GET" }).collect()
}

fn generate_sizes() -> Vec<Option<i64>> {
    (0..INPUT_COUNT).map(|index| (hash_index(index, 20) != 0).then_some(index as i64)).collect()
}

#[divan::bench]
fn build_strings_with_store(bencher: Bencher) {
    let paths = generate_path_bytes();
    let mut builder = StringColumnBuilder::default();
    bencher.counter(INPUT_COUNT).bench_local(|| {
        for path in &paths {
            builder.push(path);
        }
        builder.take_nullable_array().unwrap()
    });
}

#[divan::bench]
fn build_strings_with_arrow(bencher: Bencher) {
    let paths = generate_path_bytes();
    let byte_count = paths.iter().map(Vec::len).sum();
    bencher.counter(INPUT_COUNT).bench_local(|| {
        let mut builder = StringBuilder::with_capacity(INPUT_COUNT, byte_count);
        for path in &paths {
            builder.append_option(str::from_utf8(path).ok().filter(|path| !path.is_empty()));
        }
        builder.finish()
    });
}

#[divan::bench]
fn build_dictionary_with_store(bencher: Bencher) {
    let methods = generate_methods();
    let mut builder = DictionaryColumnBuilder::default();
    bencher.counter(INPUT_COUNT).bench_local(|| {
        for (row, method) in methods.iter().enumerate() {
            builder.set_text(row, method);
        }
        builder.take_array(INPUT_COUNT).unwrap()
    });
}

#[divan::bench]
fn build_dictionary_with_arrow(bencher: Bencher) {
    let methods = generate_methods();
    bencher.counter(INPUT_COUNT).bench_local(|| {
        let mut builder = StringDictionaryBuilder::<Int32Type>::with_capacity(INPUT_COUNT, 8, 64);
        for method in &methods {
            builder.append_option(str::from_utf8(method).ok().filter(|method| !method.is_empty()));
        }
        builder.finish()
    });
}

#[divan::bench]
fn build_numbers_with_store(bencher: Bencher) {
    let sizes = generate_sizes();
    let mut builder = NumberColumnBuilder::<Int64Type>::default();
    bencher.counter(INPUT_COUNT).bench_local(|| {
        for (row, &size) in sizes.iter().enumerate() {
            builder.set_number(row, size);
        }
        builder.take_array(INPUT_COUNT)
    });
}

#[divan::bench]
fn build_numbers_with_arrow(bencher: Bencher) {
    let sizes = generate_sizes();
    bencher.counter(INPUT_COUNT).bench_local(|| {
        let mut builder = Int64Builder::with_capacity(INPUT_COUNT);
        for &size in &sizes {
            builder.append_option(size);
        }
        builder.finish()
    });
}
