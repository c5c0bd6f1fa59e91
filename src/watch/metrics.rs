//! The watcher's readiness and Prometheus metrics.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::Result;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

use super::WatchEvent;
use crate::load::Outcome;

type Labels = [(&'static str, String); 1];

pub struct WatchMetrics {
    registry: Registry,
    events: Family<Labels, Counter>,
    keys: Family<Labels, Counter>,
    present_shares: Family<Labels, Gauge<f64, AtomicU64>>,
    readiness: Gauge,
    is_loaded: AtomicBool,
    is_replayed: AtomicBool,
}

impl WatchMetrics {
    pub fn new(job_name: &str) -> Arc<WatchMetrics> {
        // The encoder writes label values as they are.
        let escaped_name = job_name.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let job_label = ("name".into(), escaped_name.into());
        let mut metrics = WatchMetrics {
            registry: Registry::with_prefix_and_labels("preheat_watch", std::iter::once(job_label)),
            events: Family::default(),
            keys: Family::default(),
            present_shares: Family::default(),
            readiness: Gauge::default(),
            is_loaded: AtomicBool::new(false),
            is_replayed: AtomicBool::new(false),
        };
        let registry = &mut metrics.registry;
        registry.register("events", "The watcher's events", metrics.events.clone());
        registry.register("keys", "The keys of the watcher's loads, by outcome", metrics.keys.clone());
        registry.register("present_ratio", "The share of planned keys in Redis", metrics.present_shares.clone());
        registry.register("ready", "1 once the plan has been loaded", metrics.readiness.clone());
        Arc::new(metrics)
    }

    pub fn record_event(&self, event: &WatchEvent) {
        self.events.get_or_create(&[("event", <&str>::from(event).into())]).inc();
        if let WatchEvent::Reloaded { load, .. } | WatchEvent::Refreshed { load } | WatchEvent::Warmed { load } = event
        {
            for outcome in Outcome::iter() {
                self.keys.get_or_create(&[("outcome", <&str>::from(outcome).into())]).inc_by(load.outcomes[outcome]);
            }
        }
    }

    pub fn set_present_share(&self, cache_name: &str, share: Option<f64>) {
        if let Some(share) = share {
            self.present_shares.get_or_create(&[("cache", cache_name.into())]).set(share);
        }
    }

    pub fn mark_loaded(&self) {
        self.is_loaded.store(true, Ordering::Relaxed);
    }

    pub fn mark_replayed(&self) {
        self.is_replayed.store(true, Ordering::Relaxed);
    }

    /// It stays true after a loss, so that a flush does not take a pod that the watcher shares out of service.
    pub fn is_ready(&self) -> bool {
        self.is_loaded.load(Ordering::Relaxed) && self.is_replayed.load(Ordering::Relaxed)
    }

    /// Returns the OpenMetrics text format.
    pub fn format_metrics(&self) -> Result<String> {
        self.readiness.set(self.is_ready().into());
        let mut text = String::new();
        encode(&mut text, &self.registry)?;
        Ok(text)
    }
}
