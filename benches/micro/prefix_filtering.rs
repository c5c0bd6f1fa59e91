//! `route::prefix_filter` against comparing each route's prefix with the path.

use divan::{Bencher, black_box};

use crate::common::byte_search::{find_first_byte, strip_prefix_bytes};
use crate::generate_paths;
use crate::prefix_filter::{PathPrefix, PrefixFilter};

const ROUTE_COUNTS: [usize; 4] = [2, 5, 20, 100];

fn generate_prefixes(route_count: usize) -> Vec<String> {
    let unmatched = (2..route_count).map(|index| format!("/section{index}/"));
    ["/product/".into(), "/api/v1/items/".into()].into_iter().chain(unmatched).collect()
}

/// `count_candidates` returns the number of routes that can match a path.
fn bench_paths(bencher: Bencher, count_candidates: impl Fn(&[u8]) -> usize) {
    let paths = generate_paths();
    bencher.counter(paths.len()).bench_local(|| {
        for path in &paths {
            black_box(count_candidates(black_box(path.as_bytes())));
        }
    });
}

#[divan::bench(args = ROUTE_COUNTS)]
fn filter_with_prefix_filter(bencher: Bencher, route_count: usize) {
    let prefixes = generate_prefixes(route_count);
    let filters: Vec<_> = prefixes.iter().map(|prefix| PrefixFilter::new([prefix.as_bytes()].into_iter())).collect();
    bench_paths(bencher, |path| {
        let prefix = PathPrefix::from_path(path);
        filters.iter().filter(|filter| filter.accepts_prefix(prefix)).count()
    });
}

#[divan::bench(args = ROUTE_COUNTS)]
fn filter_with_std(bencher: Bencher, route_count: usize) {
    let prefixes = generate_prefixes(route_count);
    bench_paths(bencher, |path| {
        let has_escape = path.contains(&b'%');
        prefixes.iter().filter(|prefix| has_escape || path.starts_with(prefix.as_bytes())).count()
    });
}

/// The test that each `RequestMatcher` applies to a path when there is no filter before it.
#[divan::bench(args = ROUTE_COUNTS)]
fn filter_with_matchers_only(bencher: Bencher, route_count: usize) {
    let prefixes = generate_prefixes(route_count);
    bench_paths(bencher, |path| {
        let can_match = |prefix: &&String| {
            strip_prefix_bytes(path, prefix.as_bytes()).is_some() || find_first_byte(*b"%", black_box(path)).is_some()
        };
        prefixes.iter().filter(can_match).count()
    });
}
