//! The `unload` subcommand.

use anyhow::Result;

use super::{JobFile, Ui};
use crate::common::error::ExitStatus;
use crate::common::number_format::format_count;
use crate::common::stop_flag::StopFlag;
use crate::load::unload::unload_job;
use crate::redis::{Client, Lock, Server};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job_file: JobFile,
    /// Wait for another run's lock, where the default is to exit 4
    #[arg(long)]
    wait: bool,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let job = self.job_file.read_config()?;
        let stop_flag = StopFlag::install_signal_handlers()?;
        let mut client = Client::connect(&Server::from_config(&job)?)?;
        let lock = Lock::acquire_lock(&job, || self.wait && !stop_flag.is_set())?;
        let report = unload_job(&job, &mut client, &lock, &stop_flag)?;
        for note in &report.notes {
            ui.print_note(note);
        }
        ui.print_result("unload", &report, &report.warnings, || {
            format!(
                "removed {} entries, and {} Bloom filters and rankings\n",
                format_count(report.removed_count),
                format_count(report.removed_auxiliary_count)
            )
        })
    }
}
