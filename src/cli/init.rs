//! The `init` subcommand.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::Ui;
use super::log_args::{LogArgs, RotatedLogs};
use crate::common::error::ExitStatus;
use crate::setup::init;

#[derive(clap::Args)]
pub struct Args {
    /// Propose the table and SQL from this database; '${NAME}' reads the environment
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    /// Infer keys, encodings and TTLs from the application's entries in this Redis; '${NAME}' reads the environment
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// Write the job to this new file [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    logs: LogArgs,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let output_stem = self.output.as_deref().and_then(Path::file_stem);
        let job_name = output_stem.map_or("preheat".into(), |stem| stem.to_string_lossy());
        let job_prefix = self.logs.format_job_prefix(&format!("{job_name}-store"), RotatedLogs::Include)?;
        let urls = init::ServerUrls { database: self.database.as_deref(), redis: self.redis.as_deref() };
        let init::GeneratedJob { text: job_text, notes } = init::generate_job(&job_prefix, urls)?;
        for note in &notes {
            ui.print_note(note);
        }
        let Some(path) = &self.output else {
            return ui.print_result("init", &serde_json::json!({ "job": job_text }), &[], || job_text.clone());
        };
        File::create_new(path)
            .and_then(|mut file| file.write_all(job_text.as_bytes()))
            .with_context(|| format!("cannot create {}", path.display()))?;
        ui.print_result("init", &serde_json::json!({ "path": path }), &[], || {
            format!("Wrote {0}. Review its caches, then run: preheat check {0}", path.display())
        })
    }
}
