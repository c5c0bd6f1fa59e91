//! The `simulate` subcommand.

use std::num::NonZeroUsize;

use anyhow::Result;
use clap::ValueEnum;

use super::{JobFile, Ui, parse_time_option, ui};
use crate::analytics::EvictionPolicy;
use crate::analytics::simulate::{self, ScenarioResult, Simulation, SimulationOptions};
use crate::common::error::ExitStatus;
use crate::common::number_format::{format_count, format_percent};

const TABLE_HEADER: [&str; 8] =
    ["policy", "keys", "hits, cold", "preheated", "early queries, cold", "preheated", "expiry peak, cold", "preheated"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job_file: JobFile,
    /// Cache sizes in keys [default: half, once and twice the plan]
    #[arg(long, value_delimiter = ',', value_name = "KEYS")]
    sizes: Vec<NonZeroUsize>,
    /// [default: all]
    #[arg(long, value_enum, value_delimiter = ',', value_name = "POLICY")]
    policies: Vec<EvictionPolicy>,
    /// Replay from this time, with the plan that a rank would have made then [default: the newest period that has ended]
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Replay up to this time
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// How many of the first minutes count as early
    #[arg(long, default_value_t = 10)]
    minutes: u16,
}

impl Args {
    pub fn run_command(self, ui: &Ui) -> Result<ExitStatus> {
        let job = self.job_file.read_config()?;
        let options = SimulationOptions {
            since: parse_time_option(&job, "--since", self.since.as_deref())?,
            until: parse_time_option(&job, "--until", self.until.as_deref())?,
            sizes: self.sizes.iter().map(|size| size.get()).collect(),
            policies: if self.policies.is_empty() { EvictionPolicy::value_variants().into() } else { self.policies },
            early_minutes: self.minutes.into(),
        };
        let simulation = simulate::run_simulation(&job, &options)?;
        ui.print_result("simulate", &simulation, &[], || format_simulation(&simulation))
    }
}

fn format_simulation(simulation: &Simulation) -> String {
    let mut text = format!(
        "After a flush, the plan removes {}.\n{} requests for {} keys from {}, with a plan of {} keys\n",
        simulation.savings,
        format_count(simulation.requests as u64),
        format_count(simulation.keys as u64),
        simulation.since.format("%F %H:%M UTC"),
        format_count(simulation.planned as u64)
    );
    text += &ui::format_table(&TABLE_HEADER, simulation.results.iter().map(format_result_row));
    if let Some((policy, capacity)) = simulation.recommendation {
        text += &format!(
            "Use {} with room for {} keys: no size tried gains over a point on it.\n",
            format_policy(policy),
            format_count(capacity as u64)
        );
    }
    text += &format!(
        "A preloaded key saves only its first miss, so the gain is in the early queries: \
         those of the first {} minutes.\n",
        simulation.early_minutes
    );
    text
}

fn format_result_row(row: &ScenarioResult) -> Vec<String> {
    vec![
        format_policy(row.policy),
        format_count(row.size as u64),
        format_percent(row.cold.hit_ratio),
        format_percent(row.preheated.hit_ratio),
        format_count(row.cold.early_queries),
        format_count(row.preheated.early_queries),
        format_count(row.cold.expiry_peak),
        format_count(row.preheated.expiry_peak),
    ]
}

/// Returns the name that `--policies` accepts.
fn format_policy(policy: EvictionPolicy) -> String {
    policy.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}
