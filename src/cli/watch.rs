//! The `watch` subcommand.

use anyhow::Result;

use super::replay::format_url_outcomes;
use super::summary::format_key_outcomes;
use super::{JobFile, Ui};
use crate::common::error::ExitStatus;
use crate::common::stop_flag::StopFlag;
use crate::watch::{self, StatusServer, WatchEvent};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job_file: JobFile,
    /// Serve /metrics, /healthz and /readyz on this address, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let job = self.job_file.read_config()?;
        let job_name = job.name.clone();
        let stop_flag = StopFlag::install_signal_handlers()?;
        let server = self.listen.as_deref().map(StatusServer::bind_address).transpose()?;
        watch::watch_job(job, server, &stop_flag, &|event| print_event(&event, &job_name, ui))?;
        Ok(ExitStatus::Success)
    }
}

fn print_event(event: &WatchEvent, job_name: &str, ui: &Ui) {
    if ui.is_json {
        // Continue to watch when standard output is closed.
        let _ = ui.print_json(event);
    } else if is_warning(event) || !ui.is_quiet {
        let timestamp = chrono::Utc::now().format("%FT%TZ").to_string();
        ui.print_diagnostic(&timestamp, format_event(event, job_name).trim_end());
    }
}

fn is_warning(event: &WatchEvent) -> bool {
    match event {
        WatchEvent::Watching | WatchEvent::JobChanged | WatchEvent::Warmed { .. } => false,
        WatchEvent::Reloaded { load: report, .. } | WatchEvent::Refreshed { load: report } => {
            !report.warnings.is_empty()
        }
        WatchEvent::Replayed { replay: report } => !report.warnings.is_empty(),
        WatchEvent::BackingOff { .. } | WatchEvent::Failed { .. } => true,
    }
}

fn format_event(event: &WatchEvent, job_name: &str) -> String {
    match event {
        WatchEvent::Watching => format!("watching `{job_name}`"),
        WatchEvent::Reloaded { master: address, load: report } => {
            format!("reloaded {address} with {} {}", format_key_outcomes(report), report.warnings.join("; "))
        }
        WatchEvent::JobChanged => "read the edited job file".into(),
        WatchEvent::Refreshed { load: report } => {
            format!("refreshed {} {}", format_key_outcomes(report), report.warnings.join("; "))
        }
        WatchEvent::Replayed { replay: report } => {
            format!("replayed {} {}", format_url_outcomes(report), report.warnings.join("; "))
        }
        WatchEvent::BackingOff { master: address, seconds: delay } => {
            format!("{address} lacks planned keys again: reloading it in {delay} s")
        }
        WatchEvent::Warmed { load: report } => format!("warmed a surge of {}", format_key_outcomes(report)),
        WatchEvent::Failed { error: message } => format!("{message}; retrying"),
    }
}
