//! The cards about one cache: coverage, churn, top keys and the backtest.

use anyhow::Result;
use foldhash::HashSet;
use indexmap::IndexMap;
use maud::{Markup, html};
use xxhash_rust::xxh3::xxh3_64;

use super::ReportContext;
use super::charts::{AxisLabels, Bar, Point, render_bar_chart, render_line_chart, render_sparkline};
use super::markup::{render_card, render_empty_card, render_header_row, render_text};
use super::plan_cards::{render_plan, render_savings};
use crate::analytics::backtest::Backtest;
use crate::common::number_format::{format_count, format_percent};
use crate::common::time::Timestamp;
use crate::config::CutoffRule;
use crate::rank::history::History;
use crate::rank::hot_set::for_each_hot_id;
use crate::rank::strays::trim_stray_periods;
use crate::rank::threshold::{build_histogram, compute_skew};
use crate::store::CountFile;

/// The number of periods in the churn chart and the sparklines.
const TREND_PERIOD_COUNT: usize = 14;
const TOP_KEY_COUNT: u64 = 12;

struct TopKey {
    hits: u64,
    hits_by_period: Vec<f32>,
}

pub fn render_cache_cards(context: &ReportContext, backtest: &Backtest) -> Result<Markup> {
    let cache_name = backtest.cache.as_str();
    let all_files = context.snapshot.manifest.counts.iter();
    let mut files: Vec<_> = all_files.filter(|counts| counts.cache == cache_name).cloned().collect();
    // Omit an incomplete period, unless it is the only one.
    if files.len() > 1 {
        files.pop_if(|counts| context.job.get_calendar().get_period_end(counts.period) > Timestamp::now());
    }
    let files = trim_stray_periods(&files, context.job.get_calendar());
    let files = &files[files.len().saturating_sub(TREND_PERIOD_COUNT)..];
    let Some(last_counts) = files.last() else {
        return Ok(render_empty_card("No requests", "No stored request matches this cache."));
    };
    Ok(html! {
        (render_savings(backtest))
        (render_plan(context, cache_name)?)
        (render_coverage(context, last_counts)?)
        (render_churn(context, files)?)
        (render_top_keys(context, files, last_counts)?)
        (render_backtest(backtest))
    })
}

fn render_coverage(context: &ReportContext, counts: &CountFile) -> Result<Markup> {
    let store = &context.snapshot.store;
    let skew = compute_skew(store, counts, context.job.rank.cutoff_rule)?;
    let create_point =
        |key_count: u64, hits: u64| Point { x: key_count as f64 / skew.keys as f64, y: hits as f64 / skew.hits as f64 };
    let mut points = vec![Point { x: 0.0, y: 0.0 }];
    let mut cumulative_keys = 0;
    let mut cumulative_hits = 0;
    for (weight, key_count) in build_histogram(store, counts)?.into_iter().rev() {
        cumulative_keys += key_count;
        cumulative_hits += weight * key_count;
        points.push(create_point(cumulative_keys, cumulative_hits));
    }
    let last_label = format!("all {} keys", format_count(skew.keys));
    let x_labels = AxisLabels { first: "hottest key", last: &last_label };
    let chart = render_line_chart("Coverage curve", x_labels, &points, create_point(skew.hot_keys, skew.hot_hits));
    let period = context.job.get_calendar().format_period(counts.period);
    Ok(render_card("Coverage", &format!("{period}: {skew}."), chart))
}

fn render_churn(context: &ReportContext, files: &[CountFile]) -> Result<Markup> {
    let mut previous_hashes = HashSet::default();
    let mut bars = Vec::new();
    for counts in files {
        let mut hashes = HashSet::default();
        for_each_hot_id(&context.snapshot.store, counts, context.job.rank.cutoff_rule, |id, _| {
            hashes.insert(xxh3_64(id.as_bytes()));
        })?;
        if !previous_hashes.is_empty() {
            let churn_percent = 100 * hashes.difference(&previous_hashes).count() / hashes.len();
            let label = context.job.get_calendar().format_period(counts.period);
            bars.push(Bar { label, value: churn_percent as u64 });
        }
        previous_hashes = hashes;
    }
    if bars.is_empty() {
        return Ok(render_empty_card("Churn", "This needs two periods."));
    }
    let description = "The share of each hot set that was not in the one before.";
    Ok(render_card("Churn", description, render_bar_chart("Churn", &bars, "%")))
}

fn render_top_keys(context: &ReportContext, files: &[CountFile], last_counts: &CountFile) -> Result<Markup> {
    let store = &context.snapshot.store;
    let calendar = context.job.get_calendar();
    let mut top_keys = IndexMap::new();
    for_each_hot_id(store, last_counts, CutoffRule::Top(TOP_KEY_COUNT), |id, hits| {
        top_keys.insert(id.as_bytes().to_vec(), TopKey { hits, hits_by_period: vec![0.0; files.len()] });
    })?;
    History::new(files, calendar).for_each_id(store, |id, counts| {
        let Some(top_key) = top_keys.get_mut(id) else { return Ok(()) };
        for count in counts {
            top_key.hits_by_period[count.period_index] = count.hits;
        }
        Ok(())
    })?;
    let table = html! {
        table class="keys" {
            (render_header_row(&["Id", "Hits", "Share", "Trend"]))
            @for (id, top_key) in &top_keys {
                tr {
                    td { (render_text(&String::from_utf8_lossy(id))) }
                    td { (format_count(top_key.hits)) }
                    td { (format_percent(top_key.hits as f64 / last_counts.hits as f64)) }
                    td { (render_sparkline(&top_key.hits_by_period)) }
                }
            }
        }
    };
    let period = calendar.format_period(last_counts.period);
    Ok(render_card("Top keys", &format!("{period}, with the trend over {} periods.", files.len()), table))
}

fn render_backtest(backtest: &Backtest) -> Markup {
    if backtest.periods.is_empty() {
        return render_empty_card("Backtest", "This needs two periods that have ended.");
    }
    let table = html! {
        table {
            (render_header_row(&["Period", "Last", "Window", "Forecast", "Hindsight"]))
            @for score in backtest.periods.iter().chain([&backtest.overall]) {
                tr {
                    td { (score.period) }
                    @for coverage in [score.last, score.window, score.forecast, score.hindsight] {
                        td { (format_percent(coverage)) }
                    }
                }
            }
        }
    };
    render_card("Backtest", "The requests that each way of planning covered, with equal numbers of keys.", table)
}
