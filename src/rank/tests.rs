use std::cmp::Reverse;
use std::collections::BTreeMap;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use super::forecaster::build_forecast_plan;
use super::history::History;
use super::hot_set::select_hot_ids;
use super::id_range::split_ids;
use super::plan::{BuiltPlan, build_last_period_plan};
use super::savings::PlanSettings;
use super::threshold::{apply_share, compute_threshold};
use crate::common::calendar::{Calendar, Period};
use crate::common::time::{DAY, HOUR, Timestamp};
use crate::config::{CutoffRule, RankingMethod};
use crate::store::counts::{self, Count};
use crate::store::{CountFile, Skew, Store, ranked};

const CALENDAR: Calendar = Calendar { zone: chrono_tz::UTC, period: Period::Day };

const DEFAULT_SETTINGS: PlanSettings =
    PlanSettings { method: RankingMethod::Forecast, rule: CutoffRule::Coverage(0.8), has_tail: true, ttl: DAY };

type HitsById = BTreeMap<String, i64>;

#[derive(Debug, PartialEq)]
struct HotRow {
    id: String,
    hits: i64,
    rank: i64,
    share: f64,
}

struct TestStore {
    store: Store,
    _directory: TempDir,
}

impl TestStore {
    fn new() -> TestStore {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::create(directory.path().join("store").to_str().unwrap()).unwrap();
        TestStore { store, _directory: directory }
    }

    /// Writes the counts of a day whose newest event is at 23:00.
    fn write_counts(&self, day: i64, hits_by_id: &HitsById) -> CountFile {
        let mut writer = counts::CountWriter::new(&self.store).unwrap();
        for (id, &hits) in hits_by_id {
            writer.push(id.as_bytes(), Count { hits, recency: hits }).unwrap();
        }
        let period = Timestamp::EPOCH + day * DAY;
        let hits = hits_by_id.values().sum::<i64>() as u64;
        CountFile { file: writer.finish().unwrap(), cache: "product".into(), period, hits, newest: period + 23 * HOUR }
    }

    fn select_rows(&self, counts: &CountFile, rule: CutoffRule, max_buffered_ties: u64) -> Vec<HotRow> {
        let parts = std::slice::from_ref(counts);
        let threshold = compute_threshold(&self.store, parts, rule).unwrap();
        let mut rows = Vec::new();
        select_hot_ids(&self.store, parts, &threshold, max_buffered_ties, |batch| {
            rows.extend((0..batch.ranks.len()).map(|row| HotRow {
                id: batch.ids.value(row).into(),
                hits: batch.weights.value(row),
                rank: batch.ranks.value(row),
                share: batch.shares.value(row),
            }));
            Ok(())
        })
        .unwrap();
        let hot_hits = rows.iter().map(|row| row.hits as u64).sum();
        let expected_skew =
            Skew { keys: counts.file.row_count, hits: counts.hits, hot_keys: rows.len() as u64, hot_hits };
        assert_eq!(threshold.skew, expected_skew);
        rows
    }

    fn read_plan(&self, plan: &BuiltPlan) -> Vec<(String, f64)> {
        let mut scores = Vec::new();
        ranked::for_each_ranked_id(&self.store, &plan.file, usize::MAX, |id, score| {
            scores.push((id.to_owned(), score));
            Ok(())
        })
        .unwrap();
        scores
    }
}

fn collect_hits(pairs: &[(&str, i64)]) -> HitsById {
    pairs.iter().map(|&(id, hits)| (id.to_owned(), hits)).collect()
}

/// Generates short, long and non-ASCII ids with a heavy-tailed distribution of hits, and so with many ties.
fn generate_hits(seed: u64, id_count: usize) -> HitsById {
    let mut random = SmallRng::seed_from_u64(seed);
    let prefixes = ["", "Z", "é", "an-id-longer-than-twelve-bytes-"];
    let mut hits_by_id = HitsById::new();
    while hits_by_id.len() < id_count {
        let id = format!("{}{}", prefixes[random.random_range(0..prefixes.len())], random.random_range(0..100_000));
        hits_by_id.insert(id, 5000 / random.random_range(1..=5000));
    }
    hits_by_id
}

/// The reference implementation: sorts every id, and evaluates the rule on each prefix.
fn rank_naively(hits_by_id: &HitsById, rule: CutoffRule) -> Vec<HotRow> {
    let mut sorted: Vec<_> = hits_by_id.iter().collect();
    sorted.sort_unstable_by_key(|&(id, hits)| (Reverse(hits), id.as_bytes()));
    let total_hits: i64 = hits_by_id.values().sum();
    let to_percent = |share: f64| (100.0 * share).round() as i64;
    let mut rows = Vec::new();
    let mut cumulative_hits = 0;
    for (rank, (id, &hits)) in (1..).zip(sorted) {
        cumulative_hits += hits;
        rows.push(HotRow { id: id.clone(), hits, rank, share: cumulative_hits as f64 / total_hits as f64 });
        let is_complete = match rule {
            CutoffRule::Coverage(share) => 100 * cumulative_hits >= to_percent(share) * total_hits,
            CutoffRule::Top(limit) => rank as u64 == limit,
            CutoffRule::TopShare(share) => 100 * rank >= to_percent(share) * hits_by_id.len() as i64,
        };
        if is_complete {
            break;
        }
    }
    rows
}

#[test]
fn hot_set_equals_naive_sort_with_buffered_and_streamed_ties() {
    let fixture = TestStore::new();
    let rules = [
        CutoffRule::Coverage(0.55),
        CutoffRule::Coverage(0.97),
        CutoffRule::Coverage(1.0),
        CutoffRule::Top(1),
        CutoffRule::Top(9000),
    ];
    // With 20,000 ids, both the ids above the threshold and the ties span several batches.
    for (seed, id_count) in (0..).zip([1, 2, 7, 100, 1000, 20_000]) {
        let hits_by_id = generate_hits(seed, id_count);
        let counts = fixture.write_counts(0, &hits_by_id);
        for rule in rules.into_iter().chain([CutoffRule::TopShare(0.55)]) {
            let expected = rank_naively(&hits_by_id, rule);
            for max_buffered_ties in [0, u64::MAX] {
                let actual = fixture.select_rows(&counts, rule, max_buffered_ties);
                assert!(actual == expected, "{id_count} ids, {rule:?}, max_buffered_ties = {max_buffered_ties}");
            }
        }
    }
}

#[test]
fn final_share_of_full_coverage_is_exactly_one() {
    let fixture = TestStore::new();
    let counts = fixture.write_counts(0, &collect_hits(&[("a", 49)]));
    assert_eq!(fixture.select_rows(&counts, CutoffRule::Coverage(1.0), 0)[0].share, 1.0);
}

#[test]
fn apply_share_rounds_up_exactly() {
    assert_eq!(apply_share(0.55, 100), 55);
    assert_eq!(apply_share(0.55, 101), 56);
    assert_eq!(apply_share(1.0, u64::MAX), u64::MAX);
}

#[test]
fn threshold_rejects_counts_below_their_total() {
    let fixture = TestStore::new();
    let counts = CountFile { hits: 100, ..fixture.write_counts(0, &collect_hits(&[("a", 79)])) };
    let error = compute_threshold(&fixture.store, &[counts], CutoffRule::Coverage(0.8)).err().unwrap();
    assert!(error.to_string().contains("cache `product` have too few ids"), "{error}");
}

#[test]
fn last_period_plan_scores_ids_by_hits() {
    let fixture = TestStore::new();
    let counts = fixture.write_counts(0, &collect_hits(&[("a", 1), ("b", 6), ("c", 3)]));
    let threshold =
        compute_threshold(&fixture.store, std::slice::from_ref(&counts), CutoffRule::Coverage(0.8)).unwrap();
    let plan = build_last_period_plan(&fixture.store, &counts, &threshold).unwrap();
    assert_eq!(fixture.read_plan(&plan), [("b".into(), 6.0), ("c".into(), 3.0)]);
    assert_eq!(plan.total_score, 10.0);
}

#[test]
fn forecast_of_constant_traffic_equals_its_hits() {
    let fixture = TestStore::new();
    let hits_by_id = collect_hits(&[("a", 100), ("b", 600), ("c", 300)]);
    let files: Vec<_> = (0..10).map(|day| fixture.write_counts(day, &hits_by_id)).collect();
    let settings = PlanSettings { rule: CutoffRule::Top(2), has_tail: false, ..DEFAULT_SETTINGS };
    let plan = build_forecast_plan(&fixture.store, &files, CALENDAR, settings).unwrap();
    let scores = fixture.read_plan(&plan);
    assert_eq!(scores.iter().map(|(id, _)| id).collect::<Vec<_>>(), ["b", "c"]);
    for (id, score) in scores {
        assert!((score / hits_by_id[&id] as f64 - 1.0).abs() < 0.05, "id {id} has score {score}");
    }
    assert_eq!(plan.backtested_coverage, Some(0.9));
}

#[test]
fn history_merges_partial_last_period_into_previous_one() {
    let fixture = TestStore::new();
    let complete = fixture.write_counts(0, &collect_hits(&[("a", 2), ("b", 3)]));
    let mut partial = fixture.write_counts(1, &collect_hits(&[("b", 4), ("c", 5)]));
    partial.newest = partial.period + HOUR;
    let files = [complete, partial];
    let history = History::new(&files, CALENDAR).merge_partial_period();
    assert_eq!(history.count_periods(), 1);

    let mut actual = HitsById::new();
    let result = history.for_each_id(&fixture.store, |id, counts| {
        assert_eq!(counts.iter().map(|count| count.period_index).collect::<Vec<_>>(), [0]);
        actual.insert(String::from_utf8(id.into())?, counts[0].hits as i64);
        Ok(())
    });
    result.unwrap();
    assert_eq!(actual, collect_hits(&[("a", 2), ("b", 7), ("c", 5)]));
}

#[test]
fn id_ranges_visit_each_id_once_in_order() {
    let fixture = TestStore::new();
    let files = [fixture.write_counts(0, &generate_hits(0, 50)), fixture.write_counts(1, &generate_hits(1, 300))];
    let history = History::new(&files, CALENDAR);
    let list_ids = |range_count| {
        let mut ids = Vec::new();
        for range in split_ids(&fixture.store, &files[0], range_count).unwrap() {
            let result = history.for_each_id_in(&fixture.store, &range, |id, _| {
                ids.push(id.to_vec());
                Ok(())
            });
            result.unwrap();
        }
        ids
    };
    let expected = list_ids(1);
    assert!(expected.len() >= 300);
    for range_count in [2, 3, 64] {
        assert_eq!(list_ids(range_count), expected, "{range_count} ranges");
    }
}

/// Each day has 5 hot ids, a fifth of 1,000 ids that recur at random, and 200 ids that never recur.
fn write_mixed_history(fixture: &TestStore) -> Vec<CountFile> {
    let mut random = SmallRng::seed_from_u64(7);
    let write_day = |day| {
        let mut hits_by_id: HitsById = (0..5).map(|index| (format!("hot-{index}"), 1000)).collect();
        hits_by_id.extend((0..1000).filter(|_| random.random_bool(0.2)).map(|index| (format!("recurring-{index}"), 1)));
        hits_by_id.extend((0..200).map(|index| (format!("once-{day}-{index}"), 1)));
        fixture.write_counts(day, &hits_by_id)
    };
    (0..20).map(write_day).collect()
}

#[test]
fn tail_follows_hot_set_with_calibrated_scores() {
    let fixture = TestStore::new();
    let files = write_mixed_history(&fixture);
    let build_plan = |settings| build_forecast_plan(&fixture.store, &files, CALENDAR, settings).unwrap();
    let hot_set = fixture.read_plan(&build_plan(PlanSettings { has_tail: false, ..DEFAULT_SETTINGS }));
    let plan = build_plan(DEFAULT_SETTINGS);
    let scores = fixture.read_plan(&plan);
    assert_eq!(scores[..hot_set.len()], hot_set);
    assert!(scores.is_sorted_by(|left, right| left.1 >= right.1));

    let recurring: Vec<_> = scores.iter().filter(|(id, _)| id.starts_with("recurring")).collect();
    assert!(recurring.len() > 900 && scores.len() < 1300, "{} of {} ids", recurring.len(), scores.len());
    let expected_count: f64 = recurring.iter().map(|(_, rate)| 1.0 - (-rate).exp()).sum();
    let mean_probability = expected_count / recurring.len() as f64;
    assert!((mean_probability - 0.2).abs() < 0.04, "{mean_probability}");
    let savings = plan.savings.unwrap();
    assert!(savings.queries_removed > savings.never_flushed + 0.2, "{savings:?}");
}

#[test]
fn short_ttl_excludes_rarely_requested_ids() {
    let fixture = TestStore::new();
    let settings = PlanSettings { ttl: HOUR / 4, ..DEFAULT_SETTINGS };
    let plan = build_forecast_plan(&fixture.store, &write_mixed_history(&fixture), CALENDAR, settings).unwrap();
    assert_eq!(plan.file.row_count, 5);
}
