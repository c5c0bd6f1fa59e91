//! Compares each hand-written fast path with the library code that it replaces: `cargo bench --bench micro`.
//!
//! The sources are private to the library, so they are included by path.

#[path = "../../src/common"]
mod common {
    pub mod byte_search;
}
#[path = "../../src/parse/formats/json_shape.rs"]
mod json_shape;
#[path = "../../src/route/prefix_filter.rs"]
mod prefix_filter;

#[path = "../../src/store/builders.rs"]
#[allow(dead_code, reason = "only the builders' hot paths are measured")]
mod builders;

mod byte_searching;
mod column_building;
mod json_scanning;
mod prefix_filtering;

/// The number of inputs in one iteration. They vary, so that branches are as unpredictable as in a log.
const INPUT_COUNT: usize = 4096;

fn main() {
    divan::main();
}

/// Returns a reproducible pseudorandom number below `limit`.
fn hash_index(index: usize, limit: usize) -> usize {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::new().hash_one((index, limit)) as usize % limit
}

fn generate_paths() -> Vec<String> {
    let generate_path = |index| {
        let id = hash_index(index, 200_000);
        match hash_index(index, 5) {
            0 | 1 => format!("/product/{id}"),
            2 => format!("/api/v1/items/{id}/reviews"),
            3 => format!("/search?q=term{id}&page=2"),
            _ => format!("/static/images/catalog/{id}.webp"),
        }
    };
    (0..INPUT_COUNT).map(generate_path).collect()
}
