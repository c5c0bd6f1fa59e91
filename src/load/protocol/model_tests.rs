//! Drives the loader against a seeded simulation of an application that updates rows during each load.

use std::ops::Range;
use std::path::Path;

use strum::IntoEnumIterator;

use super::simulation::{EventRates, ID_COUNT, Simulation, TransactionVisibility};
use crate::common::progress::NoProgress;
use crate::common::stop_flag::StopFlag;
use crate::config::Job;
use crate::load::environment::Clock;
use crate::load::outcome::OutcomeCounts;
use crate::load::plan::Plan;
use crate::load::{LoadMode, Loader, Outcome};

const SEEDS: Range<u64> = 0..40;

/// The simulation replaces both servers, so their URLs are never opened.
const JOB: &str = r#"
store = "store"
[database]
url = "postgres://unused.invalid/shop"
[redis]
url = "redis://unused.invalid"
[load]
batch = 8
settle = "100ms"
probation = "20s"
adaptive = false
[[cache]]
name = "product"
match = "GET /p/{id:int}"
sql = "SELECT id, version FROM product WHERE id IN (:id)"
key = "product:{id}"
value = "{version}"
absent = { value = "absent", ttl = "1h" }
ttl = "1h"
jitter = 0.0
pin = 5
"#;

fn parse_job(cache_settings: &str) -> Job {
    Job::parse(&format!("{JOB}{cache_settings}"), Path::new("job.toml")).unwrap()
}

fn build_application_rates() -> EventRates {
    EventRates { row_update: 0.1, late_commit: 0.03, cache_fill: 0.03, ..EventRates::default() }
}

fn build_fault_rates() -> EventRates {
    EventRates {
        entry_eviction: 0.03,
        metadata_eviction: 0.002,
        lost_reply: 0.1,
        out_of_memory: 0.01,
        crash: 0.001,
        source_error: 0.01,
        lock_loss: 0.001,
        ..build_application_rates()
    }
}

/// The database shows its transactions for every other seed.
fn build_simulation(seed: u64, rates: EventRates) -> Simulation {
    let visibility = [TransactionVisibility::Visible, TransactionVisibility::Hidden][seed as usize % 2];
    Simulation::new(seed, rates).with_visibility(visibility)
}

/// Loads all ids, and checks that each has one outcome. A load that fails before its workers start has no outcomes.
fn run_load(job: &Job, simulation: &Simulation, mode: LoadMode) -> OutcomeCounts {
    let mut plan = Plan::empty(job);
    for id in 0..ID_COUNT {
        plan.caches[0].push(&id.to_string(), 1.0);
    }
    let mut loader = Loader::with_environment(job, Box::new(simulation), simulation, StopFlag::default()).unwrap();
    let report = match loader.load_plan(&plan, mode, &NoProgress) {
        Ok(report) => Some(report),
        Err(error) => {
            assert!(format!("{:#}", error.cause).contains("injected"), "{:#}", error.cause);
            error.partial_report.map(|report| *report)
        }
    };
    simulation.finish_activity();
    let Some(report) = report else { return OutcomeCounts::default() };
    assert_eq!(report.outcomes.get_total(), ID_COUNT as u64, "{report:?}");
    report.outcomes
}

fn list_writing_modes(simulation: &Simulation) -> [LoadMode<'_>; 4] {
    let full = LoadMode::Full { lock: simulation };
    [full, LoadMode::CreateOnly, LoadMode::Reload { master_address: None }, full]
}

#[test]
fn completed_load_leaves_no_stale_entry() {
    let job = parse_job("");
    for seed in SEEDS {
        let simulation = build_simulation(seed, build_application_rates());
        for mode in list_writing_modes(&simulation) {
            run_load(&job, &simulation, mode);
            assert_eq!(simulation.list_stale_ids(), [0; 0], "seed {seed}");
            assert!(simulation.count_entries() > 0, "seed {seed}");
        }
    }
}

#[test]
fn no_stale_entry_outlives_probation_under_faults() {
    let job = parse_job("");
    let mut totals = OutcomeCounts::default();
    for seed in SEEDS {
        let simulation = build_simulation(seed, build_fault_rates());
        for mode in list_writing_modes(&simulation) {
            let counts = run_load(&job, &simulation, mode);
            Outcome::iter().for_each(|outcome| totals[outcome] += counts[outcome]);
            simulation.sleep(job.load.probation_ttl);
            assert_eq!(simulation.list_stale_ids(), [0; 0], "seed {seed}");
        }
    }
    let expected_outcomes = [
        Outcome::Written,
        Outcome::Renewed,
        Outcome::NegativeCached,
        Outcome::Skipped,
        Outcome::Changed,
        Outcome::Invalidated,
        Outcome::OutOfMemory,
        Outcome::Unverified,
        Outcome::NotReached,
    ];
    for outcome in expected_outcomes {
        assert!(totals[outcome] > 0, "no seed produced {outcome:?}");
    }
}

#[test]
fn no_pin_is_orphaned_by_faults_and_evicted_metadata() {
    let job = parse_job("");
    let mut job_with_other_key = Job::parse(&JOB.replace("product:{id}", "moved:{id}"), &job.path).unwrap();
    job_with_other_key.caches[0].pin_count = 0;
    let mut pin_count = 0;
    for seed in SEEDS {
        let simulation = build_simulation(seed, build_fault_rates());
        for mode in list_writing_modes(&simulation) {
            run_load(&job, &simulation, mode);
        }
        pin_count += simulation.list_persistent_ids().len();
        simulation.set_rates(EventRates { lost_reply: 0.1, ..EventRates::default() });
        simulation.evict_metadata();
        simulation.list_persistent_ids().into_iter().for_each(|id| simulation.update_row_without_invalidation(id));
        run_load(&job_with_other_key, &simulation, LoadMode::Full { lock: &simulation });
        simulation.sleep(job.load.probation_ttl);
        assert_eq!(simulation.list_persistent_ids(), [0; 0], "seed {seed}");
        assert_eq!(simulation.list_stale_ids(), [0; 0], "seed {seed}");
    }
    assert!(pin_count > 0);
}

#[test]
fn repeated_commands_and_evicted_metadata_lose_no_record() {
    let job = parse_job("");
    for seed in 0..10 {
        let rates = EventRates { lost_reply: 0.3, metadata_eviction: 0.01, ..EventRates::default() };
        let simulation = Simulation::new(seed, rates);
        let full = LoadMode::Full { lock: &simulation };
        assert_eq!(run_load(&job, &simulation, full)[Outcome::Written], ID_COUNT as u64, "seed {seed}");
        assert_eq!(run_load(&job, &simulation, full)[Outcome::Renewed], ID_COUNT as u64, "seed {seed}");
        (0..ID_COUNT).for_each(|id| simulation.update_row_without_invalidation(id));
        run_load(&job, &simulation, full);
        assert_eq!(simulation.list_stale_ids(), [0; 0], "seed {seed}");
        assert_eq!(simulation.count_entries(), ID_COUNT as usize, "seed {seed}");
    }
}

/// Updates are rare, so that some batches are verified by the commit token and later ones by a second read.
#[test]
fn commit_token_leaves_no_stale_entry_unless_it_is_wrong() {
    let job = Job::parse(&JOB.replace("batch = 8", "batch = 2"), Path::new("job.toml")).unwrap();
    let leaves_stale_entry = |seed, visibility| {
        let rates = EventRates { row_update: 0.01, late_commit: 0.003, lost_reply: 0.05, ..EventRates::default() };
        let simulation = Simulation::new(seed, rates).with_visibility(visibility);
        run_load(&job, &simulation, LoadMode::Full { lock: &simulation });
        !simulation.list_stale_ids().is_empty()
    };
    for seed in 0..300 {
        assert!(!leaves_stale_entry(seed, TransactionVisibility::Visible), "seed {seed}");
    }
    assert!((0..300).any(|seed| leaves_stale_entry(seed, TransactionVisibility::FrozenToken)));
}

/// A control: the simulation does produce the late commits that a load must wait for.
#[test]
fn stale_entries_remain_without_wait_for_transactions() {
    let job = parse_job("");
    let leaves_stale_entry = |seed| {
        let rates = EventRates { late_commit: 0.03, ..EventRates::default() };
        let simulation = Simulation::new(seed, rates).with_visibility(TransactionVisibility::Incorrect);
        run_load(&job, &simulation, LoadMode::Full { lock: &simulation });
        !simulation.list_stale_ids().is_empty()
    };
    assert!(SEEDS.into_iter().any(leaves_stale_entry));
}

/// A control: the simulation does produce the race that verification prevents.
#[test]
fn stale_entries_remain_without_verification() {
    let job = parse_job("immutable = true");
    let leaves_stale_entry = |seed| {
        let simulation = Simulation::new(seed, EventRates { late_commit: 0.0, ..build_application_rates() });
        run_load(&job, &simulation, LoadMode::Full { lock: &simulation });
        simulation.sleep(job.load.probation_ttl);
        !simulation.list_stale_ids().is_empty()
    };
    assert!(SEEDS.into_iter().any(leaves_stale_entry));
}

#[test]
fn next_load_replaces_owned_entry_and_dry_run_writes_nothing() {
    let job = parse_job("");
    let simulation = Simulation::new(0, EventRates::default());
    let full = LoadMode::Full { lock: &simulation };
    assert_eq!(run_load(&job, &simulation, full)[Outcome::Written], ID_COUNT as u64);
    simulation.update_row_without_invalidation(7);
    assert_eq!(run_load(&job, &simulation, LoadMode::DryRun)[Outcome::Replaced], 1);
    assert_eq!(run_load(&job, &simulation, LoadMode::CreateOnly)[Outcome::Skipped], ID_COUNT as u64);
    assert_eq!(simulation.list_stale_ids(), [7]);
    assert_eq!(run_load(&job, &simulation, full)[Outcome::Replaced], 1);
    assert_eq!(simulation.list_stale_ids(), [0; 0]);
}
