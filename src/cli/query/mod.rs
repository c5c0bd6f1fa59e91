//! `query`

mod output;

use std::io::{BufWriter, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::ValueEnum;

use super::output_file::save_output;
use super::{JobFile, Ui};
use crate::analytics::query::QueryEngine;
use crate::common::error::{ExitStatus, usage_error};
use output::{Destination, OutputFormat, write_result};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: JobFile,
    /// The query; without it, or with -, it is read from standard input
    sql: Option<String>,
    /// Read the query from this file
    #[arg(long, short, conflicts_with = "sql")]
    file: Option<PathBuf>,
    /// List the tables and their columns
    #[arg(long, conflicts_with_all = ["sql", "file"])]
    tables: bool,
    /// [default: table, or what the name of --output says]
    #[arg(long, value_enum)]
    format: Option<OutputFormat>,
    /// Write the result to this file
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The memory limit of sorts, joins and aggregations, which spill to the temporary directory
    #[arg(long, value_name = "SIZE", default_value = "2GiB")]
    memory: ByteSize,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let job = self.job.read_config()?;
        let default_format = if ui.is_json { OutputFormat::Json } else { OutputFormat::Table };
        let format = self.format.or_else(|| self.get_format_from_extension()).unwrap_or(default_format);
        let is_terminal = self.output.is_none() && std::io::stdout().is_terminal();
        if format == OutputFormat::Parquet && is_terminal {
            return Err(usage_error!("cannot write Parquet to a terminal: add --output FILE"));
        }
        let destination = if is_terminal { Destination::Terminal } else { Destination::File };
        let sql = self.read_sql()?;
        let engine = QueryEngine::open(&job, self.memory.as_u64() as usize)?;
        let result = match sql {
            Some(sql) => engine.execute_sql(&sql)?,
            None => engine.describe_tables()?,
        };
        match &self.output {
            Some(path) => save_output(path, |file| write_result(result, format, destination, BufWriter::new(file)))?,
            None => write_result(result, format, destination, BufWriter::new(std::io::stdout()))?,
        }
        Ok(ExitStatus::Success)
    }

    fn get_format_from_extension(&self) -> Option<OutputFormat> {
        OutputFormat::from_str(self.output.as_ref()?.extension()?.to_str()?, true).ok()
    }

    /// Returns `None` if there is no query, which asks for the list of tables.
    fn read_sql(&self) -> Result<Option<String>> {
        let bytes = match (&self.sql, &self.file) {
            (Some(sql), _) if sql != "-" => return Ok(Some(sql.clone())),
            (_, Some(path)) => std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?,
            (None, _) if self.tables || std::io::stdin().is_terminal() => return Ok(None),
            _ => std::io::read_to_string(std::io::stdin())?.into(),
        };
        let (sql, ..) = encoding_rs::UTF_8.decode(&bytes);
        Ok(Some(sql.into_owned()).filter(|sql| !sql.trim().is_empty()))
    }
}
