//! The `retract` subcommand.

use anyhow::Result;

use super::ui::format_table;
use super::{JobFile, Ui};
use crate::common::error::ExitStatus;
use crate::common::number_format::format_count;
use crate::ingest::retraction::{SourceSummary, list_sources, retract_sources};
use crate::store::Store;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job_file: JobFile,
    /// Ids of sources, or the names that their files had when last read [default: list the sources]
    sources: Vec<String>,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let job = self.job_file.read_config()?;
        let store = Store::open(&job.store)?;
        if self.sources.is_empty() {
            let sources = list_sources(&store)?;
            let format_sources = || format_table(&["id", "lines", "newest", "file"], sources.iter().map(format_row));
            return ui.print_result("sources", &sources, &[], format_sources);
        }
        let event_count = retract_sources(&job, &store, &self.sources)?;
        store.close()?;
        let result = serde_json::json!({ "events": event_count });
        ui.print_result("retract", &result, &[], || format!("deleted {} events\n", format_count(event_count)))
    }
}

fn format_row(source: &SourceSummary) -> Vec<String> {
    let newest = source.newest.format("%F %T UTC").to_string();
    vec![source.id.to_string(), format_count(source.lines), newest, source.name.clone().unwrap_or_default()]
}
