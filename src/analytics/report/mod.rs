//! A self-contained HTML page about a job, with no scripts and no external resources.

mod cache_cards;
mod charts;
mod input_cards;
mod job_cards;
mod markup;
mod plan_cards;

use std::ops::Range;

use anyhow::Result;
use maud::{DOCTYPE, PreEscaped, html};

use super::StoreSnapshot;
use super::backtest::backtest_cache;
use crate::common::number_format::format_count;
use crate::common::time::Timestamp;
use crate::config::Job;
use markup::render_text;

const BACKTEST_PERIOD_COUNT: usize = 11;

struct ReportContext<'a> {
    job: &'a Job,
    snapshot: StoreSnapshot,
}

impl ReportContext<'_> {
    /// Returns the times of the oldest and the newest stored event.
    fn get_event_time_range(&self) -> Option<Range<Timestamp>> {
        let manifest = &self.snapshot.manifest;
        Some(manifest.events.iter().map(|events| events.oldest).min()?..manifest.get_newest_event_time()?)
    }

    fn format_local_time(&self, timestamp: Timestamp) -> String {
        timestamp.to_datetime().with_timezone(&self.job.timezone).format("%F %H:%M").to_string()
    }
}

pub fn render_report(job: &Job) -> Result<String> {
    let context = ReportContext { job, snapshot: StoreSnapshot::open(job)? };
    let event_count = context.snapshot.manifest.events.iter().map(|events| events.file.row_count).sum();
    tracing::info!(event_count, "rendering report");
    let caches = job.caches.iter().filter(|cache| cache.uses_log_ids());
    let backtests: Vec<_> = caches
        .map(|cache| backtest_cache(job, &context.snapshot, cache, BACKTEST_PERIOD_COUNT))
        .collect::<Result<_>>()?;
    let title = render_text(&format!("preheat: {}", job.name));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width, initial-scale=1";
            meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
            title { (title) }
            style { (PreEscaped(include_str!("page.css"))) }
            h1 { (title) }
            p class="conclusion" { (plan_cards::format_conclusion(&backtests)) }
            p {
                (format_count(event_count)) " stored requests. "
                "Times are in " (job.timezone.name()) ". "
                "Written " (context.format_local_time(Timestamp::now())) "."
            }
            @for backtest in &backtests {
                h2 { "Cache " (render_text(&backtest.cache)) }
                div class="cards" { (cache_cards::render_cache_cards(&context, backtest)?) }
            }
            h2 { "Traffic and runs" }
            div class="cards" { (job_cards::render_job_cards(&context)?) }
        }
        "\n"
    };
    Ok(page.into_string())
}
