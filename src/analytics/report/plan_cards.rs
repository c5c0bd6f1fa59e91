//! The current plan of each cache, what such plans saved in the backtest, and the page's conclusion.

use anyhow::Result;
use maud::{Markup, html};

use super::ReportContext;
use super::markup::{render_card, render_empty_card, render_facts, render_header_row, render_text};
use crate::analytics::backtest::Backtest;
use crate::common::number_format::{format_count, format_percent};
use crate::rank::savings::UNKNOWN_SAVINGS_MESSAGE;
use crate::store::{QuerySavings, ranked};

const LISTED_ID_COUNT: usize = 5;

/// Summarizes the backtests of all caches in one sentence.
pub fn format_conclusion(backtests: &[Backtest]) -> String {
    if let Some(backtest) =
        backtests.iter().find(|backtest| !backtest.periods.is_empty() && backtest.overall.savings.is_none())
    {
        return format!("In cache {}, {UNKNOWN_SAVINGS_MESSAGE}.", backtest.cache);
    }
    let all_savings = || backtests.iter().filter_map(|backtest| backtest.overall.savings.as_ref());
    let cold_queries: f64 = all_savings().map(|savings| savings.cold_queries).sum();
    if cold_queries == 0.0 {
        return "An estimate of the queries that a plan removes needs two ended periods of matching requests.".into();
    }
    let format_share = |get_share: fn(&QuerySavings) -> f64| {
        format_percent(
            all_savings().map(|savings| get_share(savings) * savings.cold_queries).sum::<f64>() / cold_queries,
        )
    };
    format!(
        "After a flush, preheating removes {} of the database queries (never flushed: {}).",
        format_share(|savings| savings.queries_removed),
        format_share(|savings| savings.never_flushed)
    )
}

pub fn render_plan(context: &ReportContext, cache_name: &str) -> Result<Markup> {
    let generation = context.snapshot.manifest.get_current_generation();
    let Some((generation, plan)) = generation.zip(generation.and_then(|current| current.find_plan(cache_name))) else {
        return Ok(render_empty_card("Plan", "There is no plan yet: run `preheat rank`."));
    };
    let mut facts = vec![("Planned ids", format_count(plan.file.row_count))];
    if let Some(hot_id_count) = plan.hot_id_count {
        facts.push(("In the forecast's hot set", format_count(hot_id_count)));
        facts.push(("In the tail", format_count(plan.file.row_count - hot_id_count)));
    }
    if let Some(savings) = plan.savings {
        facts.push(("Queries it should remove", format_percent(savings.queries_removed)));
        facts.push(("Never flushed", format_percent(savings.never_flushed)));
    }
    facts.push(("Newest period", context.job.get_calendar().format_period(plan.period)));
    let mut rows = Vec::new();
    ranked::for_each_ranked_id(&context.snapshot.store, &plan.file, LISTED_ID_COUNT, |id, score| {
        rows.push(html! { tr { td { (render_text(id)) } td { (format_count(score.round() as u64)) } } });
        Ok(())
    })?;
    let content = html! {
        (render_facts(&facts))
        table class="keys" {
            (render_header_row(&["First ids", "Expected requests"]))
            @for row in rows { (row) }
        }
    };
    let creation_time = context.format_local_time(generation.created_at.into());
    Ok(render_card("Plan", &format!("Generation {}, ranked {creation_time}.", generation.number), content))
}

pub fn render_savings(backtest: &Backtest) -> Markup {
    if backtest.periods.is_empty() {
        return render_empty_card("Queries removed", "This needs two periods that have ended.");
    }
    if backtest.overall.savings.is_none() {
        return render_empty_card("Queries removed", &format!("Unknown: {UNKNOWN_SAVINGS_MESSAGE}."));
    }
    let table = html! {
        table {
            (render_header_row(&["Period", "Plan", "Keys", "Never flushed", "Keys"]))
            @for cells in backtest.format_savings_rows() {
                tr { @for cell in cells { td { (cell) } } }
            }
        }
    };
    render_card(
        "Queries removed",
        "The share of an empty cache's database queries that would not have happened.",
        table,
    )
}
