//! Writes `tracing` events to standard error, as `--verbose` or `RUST_LOG` selects.

use std::io::{self, Write};

use tracing::{Metadata, Subscriber};
use tracing_subscriber::filter::{EnvFilter, filter_fn};
use tracing_subscriber::prelude::*;

use super::ui::escape_control_characters;

/// Enables logging if `verbosity`, the number of `-v` flags, is positive or `RUST_LOG` is set.
pub fn install_subscriber(verbosity: u8) {
    let directives = match verbosity {
        0 => std::env::var(EnvFilter::DEFAULT_ENV).unwrap_or_default(),
        1 => "info".into(),
        2 => "debug".into(),
        _ => "trace".into(),
    };
    if !directives.is_empty() {
        build_subscriber(&directives, io::stderr).init();
    }
}

fn build_subscriber<W: Write + 'static>(
    directives: &str,
    open_output: impl Fn() -> W + Send + Sync + 'static,
) -> impl Subscriber + Send + Sync + 'static {
    let format_layer = tracing_subscriber::fmt::layer()
        .with_writer(move || EscapingWriter(open_output()))
        // The layer would report a write error with `eprintln!`, which panics if standard error is closed.
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(format_layer)
        .with(EnvFilter::builder().parse_lossy(directives))
        .with(filter_fn(is_from_this_crate))
}

/// Dependencies log credentials, query parameters and rows, so no directive can enable their events or spans.
fn is_from_this_crate(metadata: &Metadata) -> bool {
    metadata.target().split("::").next() == Some(env!("CARGO_CRATE_NAME"))
}

/// Writes each event as one line, with its control characters escaped. The format layer writes one event per call.
struct EscapingWriter<W>(W);

impl<W: Write> Write for EscapingWriter<W> {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = escape_control_characters(&String::from_utf8_lossy(event.trim_ascii_end())) + "\n";
        self.0.write_all(line.as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn capture_log(directives: &str, emit_events: impl FnOnce()) -> String {
        let log_file = tempfile::NamedTempFile::new().unwrap();
        let output = log_file.reopen().unwrap();
        let subscriber = build_subscriber(directives, move || output.try_clone().unwrap());
        tracing::subscriber::with_default(subscriber, emit_events);
        std::fs::read_to_string(log_file.path()).unwrap()
    }

    #[test]
    fn dependency_events_and_spans_are_dropped() {
        let log = capture_log("trace,hyper=trace,preheated=trace", || {
            let _span = tracing::error_span!(target: "hyper", "request", token = "secret").entered();
            tracing::error!(target: "hyper::client", "secret");
            tracing::error!(target: "preheated", "secret");
            tracing::trace!("batch written");
        });
        assert!(log.ends_with("batch written\n"), "{log}");
        assert!(!log.contains("secret"), "{log}");
    }

    #[test]
    fn control_characters_are_escaped() {
        let name = "a\x1b[2Jb\nc\rd\u{9b}e\u{202e}f";
        let log = capture_log("info", || tracing::info!(file = %name, "opened {name}"));
        assert_eq!(log.lines().count(), 1, "{log}");
        assert!(!log.contains(['\x1b', '\r', '\u{9b}', '\u{202e}']), "{log:?}");
        assert!(log.contains(r"[2Jb\nc\rd"), "{log}");
    }
}
