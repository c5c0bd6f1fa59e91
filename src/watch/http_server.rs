//! Serves `/metrics`, `/healthz` and `/readyz`.

use std::sync::Arc;

use anyhow::Result;
use tiny_http::{Header, Response, ResponseBox, Server};

use super::metrics::WatchMetrics;
use crate::common::error::usage_error;

const OPEN_METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct StatusServer(Server);

impl StatusServer {
    pub fn bind_address(address: &str) -> Result<StatusServer> {
        let server = Server::http(address).map_err(|error| {
            usage_error!("--listen: cannot listen on `{address}`: {error}; expected an address such as 127.0.0.1:9464")
        })?;
        Ok(StatusServer(server))
    }

    /// The thread is detached, so that a client that does not read cannot delay the exit.
    pub(super) fn spawn_thread(self, metrics: Arc<WatchMetrics>) {
        std::thread::spawn(move || {
            for request in self.0.incoming_requests() {
                let response = build_response(request.url(), &metrics);
                // Responding reads the rest of the request, so a stalled client would block the other probes.
                std::thread::spawn(move || request.respond(response));
            }
        });
    }
}

fn build_response(target: &str, metrics: &WatchMetrics) -> ResponseBox {
    let build_text = |status: u16, text: &str| Response::from_string(format!("{text}\n")).with_status_code(status);
    let response = match target.split_once('?').map_or(target, |(path, _)| path) {
        "/healthz" => build_text(200, "ok"),
        "/readyz" if metrics.is_ready() => build_text(200, "ready"),
        "/readyz" => build_text(503, "the plan is not loaded yet"),
        "/metrics" => match (metrics.format_metrics(), Header::from_bytes("Content-Type", OPEN_METRICS_TYPE)) {
            (Ok(text), Ok(header)) => Response::from_data(text).with_header(header),
            _ => build_text(500, "cannot encode the metrics"),
        },
        _ => build_text(404, "expected /metrics, /healthz or /readyz"),
    };
    response.boxed()
}
