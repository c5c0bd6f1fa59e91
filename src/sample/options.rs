//! The options of `sample`. Their doc comments are the `--help` text.

use chrono::NaiveDate;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Combined,
    Json,
    Csv,
}

#[derive(Debug, Clone, clap::Args)]
pub struct SampleOptions {
    /// Log lines in all
    #[arg(long, default_value_t = 200_000)]
    pub lines: u64,
    #[arg(long, default_value_t = 14, value_parser = clap::value_parser!(u32).range(1..=3660))]
    pub days: u32,
    /// Products in the shop
    #[arg(long, default_value_t = 20_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub ids: u32,
    /// The exponent of Zipf's law: 0 is even, 1 is typical of the web
    #[arg(long, default_value_t = 1.1)]
    pub skew: f64,
    /// How far traffic swings over the day, from 0 to 1
    #[arg(long, default_value_t = 0.7)]
    pub rhythm: f64,
    /// How often in a day each place in the ranking passes to another product; 4 is like a news site
    #[arg(long, default_value_t = 0.05)]
    pub drift: f64,
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// The last day [default: yesterday]
    #[arg(long, value_name = "DATE")]
    pub end: Option<NaiveDate>,
    #[arg(long, value_enum, default_value = "combined")]
    pub format: LogFormat,
    /// Long text ids in place of numbers
    #[arg(long)]
    pub text_ids: bool,
}

impl SampleOptions {
    /// Returns 0 for the last day.
    pub(super) fn get_age_in_days(&self, day_index: u32) -> u32 {
        self.days - 1 - day_index
    }
}
