//! Writes the file for the node exporter's textfile collector.
//!
//! Each series takes its value from the newest run that has one, so `load` alone retains the last `rank`'s metrics.

mod gauges;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::encoding::text::encode_registry;
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::common::atomic_file::replace_file;
use crate::store::runs::RunRecord;
use gauges::{Gauge, StageTiming};

/// World-readable, because the node exporter runs as another user.
const METRICS_FILE_MODE: u32 = 0o644;

/// Label names and values, in output order.
type Labels = Vec<(&'static str, String)>;

/// Replaces the file at `path` with the metrics of `runs`, which are ordered oldest first.
pub fn write_metrics(path: &Path, job_name: &str, runs: &[RunRecord]) -> Result<()> {
    let text = format_metrics(job_name, runs)?;
    write_file(path, &text).with_context(|| format!("cannot write the metrics to {}", path.display()))?;
    tracing::debug!(run_count = runs.len(), "metrics written");
    Ok(())
}

fn write_file(path: &Path, text: &str) -> Result<()> {
    if let Some(directory) = path.parent() {
        std::fs::create_dir_all(directory)?;
    }
    replace_file(path, METRICS_FILE_MODE, |mut file| Ok(file.write_all(text.as_bytes())?))
}

fn format_metrics(job_name: &str, runs: &[RunRecord]) -> Result<String> {
    let mut metrics = JobMetrics { job_name: job_name.into(), families_by_name: BTreeMap::new() };
    for run in runs {
        metrics.add_run(run);
    }
    let mut registry = Registry::default();
    registry.register_collector(Box::new(metrics));
    let mut text = String::new();
    // For gauges, OpenMetrics without its `# EOF` line is the Prometheus text format.
    encode_registry(&mut text, &registry)?;
    Ok(text)
}

#[derive(Debug)]
struct JobMetrics {
    job_name: String,
    families_by_name: BTreeMap<&'static str, MetricFamily>,
}

#[derive(Debug, Default)]
struct MetricFamily {
    help: &'static str,
    values_by_labels: BTreeMap<Labels, f64>,
}

impl JobMetrics {
    fn add_run(&mut self, run: &RunRecord) {
        self.set_gauges(gauges::COMMAND_GAUGES, run, &[("command", &run.command)]);
        if let Some(ingest) = &run.counts.ingest {
            self.set_stage_gauges(run, "ingest", ingest.duration_seconds);
            self.set_gauges(gauges::INGEST_GAUGES, ingest, &[]);
        }
        if let Some(rank) = &run.counts.rank {
            self.set_stage_gauges(run, "rank", rank.duration_seconds);
            self.set_gauges(gauges::RANK_GAUGES, rank, &[]);
            for cache in &rank.caches {
                self.set_gauges(gauges::CACHE_GAUGES, cache, &[("cache", &cache.cache_name)]);
            }
        }
        if let Some(load) = &run.counts.load {
            self.set_stage_gauges(run, "load", load.duration_seconds);
            self.set_gauges(gauges::LOAD_GAUGES, load, &[]);
            for (outcome, key_count) in gauges::label_key_outcomes(&load.keys_by_outcome) {
                self.set_gauges(gauges::KEY_OUTCOME_GAUGES, &key_count, &[("outcome", outcome)]);
            }
        }
        if let Some(replay) = &run.counts.replay {
            self.set_stage_gauges(run, "replay", replay.duration_seconds);
            self.set_gauges(gauges::REPLAY_GAUGES, replay, &[]);
            for (outcome, url_count) in &replay.urls_by_outcome {
                self.set_gauges(gauges::URL_OUTCOME_GAUGES, url_count, &[("outcome", outcome)]);
            }
        }
    }

    fn set_stage_gauges(&mut self, run: &RunRecord, stage: &str, duration_seconds: f64) {
        let success_epoch_seconds = run.has_completed_stage(stage).then(|| gauges::get_end_epoch_seconds(run));
        let timing = StageTiming { duration_seconds, success_epoch_seconds };
        self.set_gauges(gauges::STAGE_GAUGES, &timing, &[("stage", stage)]);
    }

    fn set_gauges<Source>(&mut self, gauges: &[Gauge<Source>], source: &Source, extra_labels: &[(&'static str, &str)]) {
        // The label is `name`, because Prometheus reserves `job` for the scrape configuration.
        let mut labels = vec![("name", self.job_name.clone())];
        labels.extend(extra_labels.iter().map(|&(name, value)| (name, value.to_owned())));
        for gauge in gauges {
            let Some(value) = (gauge.get_value)(source) else { continue };
            let family = self.families_by_name.entry(gauge.name).or_default();
            family.help = gauge.help;
            family.values_by_labels.insert(labels.clone(), value);
        }
    }
}

impl Collector for JobMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, family) in &self.families_by_name {
            let mut family_encoder = encoder.encode_descriptor(name, family.help, None, MetricType::Gauge)?;
            for (labels, &value) in &family.values_by_labels {
                let mut series_encoder = family_encoder.encode_family(labels)?;
                // Write a count as `5`, not `5.0`.
                if value.fract() == 0.0 {
                    series_encoder.encode_gauge(&(value as i64))?;
                } else {
                    series_encoder.encode_gauge(&value)?;
                }
            }
        }
        Ok(())
    }
}
