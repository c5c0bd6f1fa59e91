//! The `sample` subcommand.

use std::path::PathBuf;

use anyhow::Result;

use super::Ui;
use crate::common::error::ExitStatus;
use crate::common::number_format::format_count;
use crate::sample::{self, SampleOptions};

#[derive(clap::Args)]
pub struct Args {
    /// An empty directory, or one that holds an earlier sample
    #[arg(value_name = "DIRECTORY")]
    output_directory: PathBuf,
    #[command(flatten)]
    options: SampleOptions,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        sample::write_sample(&self.output_directory, &self.options)?;
        let job_path = self.output_directory.join("job.toml");
        ui.print_result("sample", &serde_json::json!({ "job": job_path }), &[], || {
            let line_count = format_count(self.options.lines);
            let product_count = format_count(self.options.ids.into());
            format!("Wrote {line_count} log lines, a shop of {product_count} products, and {}", job_path.display())
        })
    }
}
