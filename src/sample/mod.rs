//! Generates a sample shop: access logs, an SQLite database and a job for them.

mod database;
mod options;
mod traffic;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use rayon::iter::{IntoParallelIterator, ParallelIterator};

pub use self::options::SampleOptions;

const JOB_TEMPLATE: &str = include_str!("job.toml");
/// The start of `JOB_TEMPLATE`, which identifies a directory that may be overwritten.
const JOB_MARKER: &str = "# The sample shop";
const WRITE_BUFFER_BYTES: usize = 1 << 16;
/// Logs of this age in days and older are gzipped, as with logrotate's `delaycompress`.
const MIN_COMPRESSED_AGE: u32 = 2;

pub fn write_sample(directory: &Path, options: &SampleOptions) -> Result<()> {
    prepare_directory(directory)?;
    fs::write(directory.join("job.toml"), build_job_text(options))?;
    let log_directory = directory.join("logs");
    (0..options.days).into_par_iter().try_for_each(|day_index| write_log_file(&log_directory, options, day_index))?;
    tracing::info!(line_count = options.lines, day_count = options.days, "wrote the sample logs");
    database::write_database(&directory.join("shop.db"), options)
}

/// Deletes the logs and store of an earlier sample. Fails if `directory` has any other content.
fn prepare_directory(directory: &Path) -> Result<()> {
    let is_empty = fs::read_dir(directory).map_or(true, |mut entries| entries.next().is_none());
    let is_sample = fs::read_to_string(directory.join("job.toml")).is_ok_and(|text| text.starts_with(JOB_MARKER));
    ensure!(is_empty || is_sample, "{} contains other files: specify an empty directory", directory.display());
    for name in ["logs", "store"] {
        let subdirectory = directory.join(name);
        if subdirectory.exists() {
            fs::remove_dir_all(subdirectory)?;
        }
    }
    fs::create_dir_all(directory.join("logs")).with_context(|| format!("cannot create {}", directory.display()))
}

fn build_job_text(options: &SampleOptions) -> String {
    if !options.text_ids {
        return JOB_TEMPLATE.into();
    }
    JOB_TEMPLATE
        .replace("{id:int}", "{id}")
        .replace("SELECT id,", "SELECT slug AS id,")
        .replace("WHERE id", "WHERE slug")
}

fn write_log_file(log_directory: &Path, options: &SampleOptions, day_index: u32) -> io::Result<()> {
    let age = options.get_age_in_days(day_index);
    if age >= MIN_COMPRESSED_AGE {
        let file = File::create(log_directory.join(format!("access.log.{age}.gz")))?;
        let mut output = BufWriter::with_capacity(WRITE_BUFFER_BYTES, GzEncoder::new(file, Compression::fast()));
        traffic::write_day(options, day_index, &mut output)?;
        return output.into_inner()?.try_finish();
    }
    let name = if age == 0 { "access.log".into() } else { format!("access.log.{age}") };
    let mut output = BufWriter::with_capacity(WRITE_BUFFER_BYTES, File::create(log_directory.join(name))?);
    traffic::write_day(options, day_index, &mut output)?;
    output.flush()
}
