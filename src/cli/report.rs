//! The `report` subcommand.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::output_file::save_output;
use super::{JobFile, Ui};
use crate::analytics::report;
use crate::common::error::ExitStatus;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job_file: JobFile,
    /// The page to write, or - for standard output [default: NAME-report.html]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let job = self.job_file.read_config()?;
        let page = report::render_report(&job)?;
        let path = self.output.unwrap_or_else(|| format!("{}-report.html", job.name.replace('/', "-")).into());
        if path == Path::new("-") {
            ui.print_text(&page)?;
            return Ok(ExitStatus::Success);
        }
        save_output(&path, |mut file| Ok(file.write_all(page.as_bytes())?))?;
        let result = serde_json::json!({ "path": path });
        ui.print_result("report", &result, &[], || format!("The report is at {}", path.display()))
    }
}
