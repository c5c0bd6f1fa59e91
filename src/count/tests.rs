use std::collections::BTreeMap;

use rand::prelude::*;
use tempfile::TempDir;

use super::aggregator::CountAggregator;
use super::spill::{self, CachePeriod, RunsByPeriod, Sign, SpillFile};
use crate::common::calendar::{Calendar, Period};
use crate::common::time::{DAY, HOUR, Timestamp};
use crate::store::counts::{Count, CountCursor, CountReader};
use crate::store::{CountFile, Store};

const CALENDAR: Calendar = Calendar { zone: chrono_tz::UTC, period: Period::Day };
const FIRST_PERIOD: CachePeriod = CachePeriod { cache_index: 0, period_start: Timestamp::EPOCH };

struct Fixture {
    store: Store,
    _directory: TempDir,
}

impl Fixture {
    fn new() -> Fixture {
        let directory = TempDir::new().unwrap();
        Fixture { store: Store::create(directory.path().to_str().unwrap()).unwrap(), _directory: directory }
    }

    fn aggregate_hits(&self, add_hits: impl FnOnce(&mut CountAggregator)) -> RunsByPeriod {
        let spill = SpillFile::new(&self.store).unwrap();
        let mut aggregator = CountAggregator::new(&spill, CALENDAR);
        add_hits(&mut aggregator);
        aggregator.flush().unwrap();
        spill.list_runs()
    }

    fn merge_first_period(&self, runs: &RunsByPeriod, stored_files: &[CountFile]) -> CountFile {
        spill::merge_runs(&self.store, "product", Timestamp::EPOCH, &runs[&FIRST_PERIOD], stored_files).unwrap()
    }

    fn read_counts(&self, counts: &CountFile) -> Vec<(Vec<u8>, Count)> {
        let mut reader = CountReader::new(&self.store, &counts.file).unwrap();
        let mut rows = Vec::new();
        while reader.advance().unwrap() {
            rows.push((reader.id().to_vec(), reader.count()));
        }
        rows
    }
}

/// The ids cover short and long ones, trailing NULs, and a common prefix longer than a sort prefix.
#[test]
fn merged_runs_equal_reference_counts_in_byte_order() {
    let fixture = Fixture::new();
    let mut random = StdRng::seed_from_u64(1);
    // Each of the four flushes writes one run for each class of id lengths.
    for (common_prefix, expected_run_count) in [("", 12), ("abcdef", 12), ("/catalog/products/", 4)] {
        let mut expected = BTreeMap::<Vec<u8>, i64>::new();
        let runs = fixture.aggregate_hits(|aggregator| {
            for hit_number in 1..=20_000 {
                let mut id = common_prefix.as_bytes().to_vec();
                for _ in 0..random.random_range(0..19) {
                    id.push(*b"\0ab".choose(&mut random).unwrap());
                }
                aggregator.add_hit(0, Timestamp::EPOCH, &id);
                *expected.entry(id).or_default() += 1;
                if hit_number % 6000 == 0 {
                    aggregator.flush().unwrap();
                } else if hit_number % 500 == 0 {
                    aggregator.flush_if_full().unwrap();
                }
            }
        });
        assert_eq!(runs[&FIRST_PERIOD].len(), expected_run_count);
        let merged = fixture.merge_first_period(&runs, &[]);
        let actual: Vec<_> = fixture.read_counts(&merged).into_iter().map(|(id, count)| (id, count.hits)).collect();
        assert_eq!(actual, Vec::from_iter(expected));
        assert_eq!(merged.hits, 20_000);
    }
}

#[test]
fn hits_are_partitioned_by_cache_and_period() {
    let next_day = Timestamp::EPOCH + DAY;
    let runs = Fixture::new().aggregate_hits(|aggregator| {
        aggregator.add_hit(0, next_day, b"1");
        aggregator.add_hit(0, Timestamp::from_micros(next_day.as_micros() - 1), b"1");
        aggregator.add_hit(1, Timestamp::EPOCH, b"1");
        aggregator.add_hit(0, Timestamp::EPOCH, b"1");
    });
    let get_hit_count = |cache_index, period_start| runs[&CachePeriod { cache_index, period_start }][0].hit_count;
    assert_eq!(runs.len(), 3);
    assert_eq!(get_hit_count(0, Timestamp::EPOCH), 2);
    assert_eq!(get_hit_count(0, next_day), 1);
    assert_eq!(get_hit_count(1, Timestamp::EPOCH), 1);
}

#[test]
fn negative_run_subtracts_from_stored_counts() {
    let fixture = Fixture::new();
    let aggregate_ids = |ids: &[&str]| {
        fixture.aggregate_hits(|aggregator| {
            for id in ids {
                aggregator.add_hit(0, Timestamp::EPOCH + 12 * HOUR, id.as_bytes());
            }
        })
    };
    let stored = fixture.merge_first_period(&aggregate_ids(&["a", "a", "b", "c"]), &[]);
    let mut negative_runs = aggregate_ids(&["a", "b"]);
    for run in negative_runs.values_mut().flatten() {
        run.sign = Sign::Negative;
    }
    let actual = fixture.merge_first_period(&negative_runs, &[stored]);
    let expected = fixture.merge_first_period(&aggregate_ids(&["a", "c"]), &[]);
    assert_eq!(fixture.read_counts(&actual), fixture.read_counts(&expected));
    assert_eq!(actual.hits, 2);
}

#[test]
fn recency_weight_doubles_each_hour_of_daily_period() {
    let fixture = Fixture::new();
    let runs = fixture.aggregate_hits(|aggregator| {
        aggregator.add_hit(0, Timestamp::EPOCH + 20 * HOUR + HOUR / 10, b"a");
        aggregator.add_hit(0, Timestamp::EPOCH + 21 * HOUR + HOUR / 10, b"b");
    });
    let rows = fixture.read_counts(&fixture.merge_first_period(&runs, &[]));
    let weights: Vec<_> = rows.iter().map(|(_, count)| count.recency as f64).collect();
    assert!((weights[1] / weights[0] - 2.0).abs() < 0.001, "{weights:?}");
}
