//! Ingests randomly rearranged excerpts of two servers' logs, and compares the store with the lines that were shown.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use crate::common::progress::NoProgress;
use crate::config::Job;
use crate::ingest::{IngestOptions, RereadScope, discover_inputs, ingest_logs};
use crate::store::{Store, events};

const JOB: &str = "store = 'store'\n[logs]\npaths = ['*.log']\n[[cache]]\nname = 'p'\nmatch = '/p/{id:int}'\n";
const SERVER_COUNT: usize = 2;
const LINES_PER_SECOND: usize = 5;
/// Excerpts are cut at multiples of this, so that each overlap is longer than one round of a monitor.
const UNIT_LINES: usize = 54;

/// A line of a server's complete log.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Line {
    server: usize,
    index: usize,
}

impl Line {
    fn get_second(self) -> i64 {
        1_772_323_200 + (self.index / LINES_PER_SECOND) as i64
    }

    /// In each second, both servers log the same health check, and each has one request twice.
    fn get_path(self) -> String {
        match self.index % LINES_PER_SECOND {
            0 => "/health".into(),
            1 => format!("/p/{}", (self.index + 1) * SERVER_COUNT + self.server),
            _ => format!("/p/{}", self.index * SERVER_COUNT + self.server),
        }
    }

    fn format_text(self) -> String {
        let time = chrono::DateTime::from_timestamp(self.get_second(), 0).unwrap().format("%d/%b/%Y:%T");
        format!("192.0.2.1 - - [{time} +0000] \"GET {} HTTP/1.1\" 200 5 \"-\" \"test\"\n", self.get_path())
    }
}

struct Simulation {
    directory: TempDir,
    job: Job,
    random: StdRng,
    /// By server, the lines in its live log.
    live_lines: [Vec<Line>; SERVER_COUNT],
    line_counts: [usize; SERVER_COUNT],
    files: BTreeMap<String, Vec<Line>>,
    ingested_lines: BTreeSet<Line>,
}

fn list_lines(server: usize, indexes: Range<usize>) -> Vec<Line> {
    indexes.map(|index| Line { server, index }).collect()
}

impl Simulation {
    fn new(seed: u64) -> Simulation {
        let directory = TempDir::new().unwrap();
        std::fs::write(directory.path().join("job.toml"), JOB).unwrap();
        let mut simulation = Simulation {
            job: Job::from_file(&directory.path().join("job.toml")).unwrap(),
            directory,
            random: StdRng::seed_from_u64(seed),
            live_lines: Default::default(),
            line_counts: [0; SERVER_COUNT],
            files: BTreeMap::new(),
            ingested_lines: BTreeSet::new(),
        };
        (0..SERVER_COUNT).for_each(|server| simulation.append_lines(server));
        simulation
    }

    fn append_lines(&mut self, server: usize) {
        let start = self.line_counts[server];
        self.line_counts[server] += UNIT_LINES * self.random.random_range(1..4);
        self.live_lines[server].extend(list_lines(server, start..self.line_counts[server]));
    }

    /// Returns a positive multiple of `UNIT_LINES` that is at most `line_count`.
    fn draw_length(&mut self, line_count: usize) -> usize {
        UNIT_LINES * self.random.random_range(1..=line_count / UNIT_LINES)
    }

    fn apply_random_change(&mut self, name: String) {
        let server = self.random.random_range(0..SERVER_COUNT);
        let live_count = self.live_lines[server].len();
        match self.random.random_range(0..8) {
            0 => self.append_lines(server),
            // A rotation.
            1 => {
                self.files.insert(name, std::mem::take(&mut self.live_lines[server]));
                self.append_lines(server);
            }
            // `tail -n`.
            2 => {
                let length = self.draw_length(live_count);
                self.live_lines[server].drain(..live_count - length);
            }
            // An export of the latest lines, or of earlier ones.
            3 | 4 => {
                let end = self.line_counts[server];
                let end = if self.random.random() { end } else { self.draw_length(end) };
                let length = self.draw_length(end);
                self.files.insert(name, list_lines(server, end - length..end));
            }
            // A concatenation of both servers' logs. Only its parts show whose health check is at the joint.
            5 => {
                let parts = [server, 1 - server].map(|server| self.live_lines[server].clone());
                self.files.insert(name.clone(), parts.concat());
                self.files.extend((0..).map(|index| format!("part{index}-{name}")).zip(parts));
            }
            6 => _ = self.files.pop_first(),
            _ => self.ingest_files(RereadScope::None),
        }
    }

    fn ingest_files(&mut self, reread: RereadScope) {
        for path in glob::glob(self.directory.path().join("*.log").to_str().unwrap()).unwrap() {
            std::fs::remove_file(path.unwrap()).unwrap();
        }
        let live_files = self.live_lines.iter().enumerate().map(|(server, lines)| (format!("live{server}"), lines));
        for (name, lines) in self.files.iter().map(|(name, lines)| (name.clone(), lines)).chain(live_files) {
            let text: String = lines.iter().map(|line| line.format_text()).collect();
            let text = if self.random.random_bool(0.2) { text.trim_end() } else { &text };
            std::fs::write(self.directory.path().join(name + ".log"), text).unwrap();
            self.ingested_lines.extend(lines);
        }
        let options = IngestOptions { reread, ..IngestOptions::default() };
        let inputs = discover_inputs(&self.job, &options).unwrap().inputs;
        let report = ingest_logs(&self.job, &Store::create(&self.job.store).unwrap(), inputs, &options, &NoProgress);
        assert_eq!(report.unwrap().files_refused, 0);
    }

    #[track_caller]
    fn assert_counted_once(&self, seed: u64) {
        let store = Store::open(&self.job.store).unwrap();
        let manifest = store.read_manifest().unwrap();
        let mut surpluses = BTreeMap::<(i64, String), i64>::new();
        for file in &manifest.events {
            for batch in events::read_event_batches(&store, file, &[]).unwrap() {
                batch.unwrap().for_each_event(|event, _| {
                    let path = String::from_utf8_lossy(&event.path).into_owned();
                    *surpluses.entry((event.timestamp.to_datetime().timestamp(), path)).or_default() += 1;
                });
            }
        }
        for line in &self.ingested_lines {
            *surpluses.entry((line.get_second(), line.get_path())).or_default() -= 1;
        }
        surpluses.retain(|_, surplus| *surplus != 0);
        assert!(surpluses.is_empty(), "seed {seed}: stored minus expected: {surpluses:?}");
        let hit_count = self.ingested_lines.iter().filter(|line| line.get_path() != "/health").count();
        assert_eq!(manifest.counts.iter().map(|counts| counts.hits).sum::<u64>(), hit_count as u64, "seed {seed}");
    }
}

/// `PREHEAT_SEEDS` sets the number of random sequences.
#[test]
fn random_rotations_trims_exports_and_concatenations_count_each_line_once() {
    let seed_count = std::env::var("PREHEAT_SEEDS").map_or(12, |text| text.parse().unwrap());
    for seed in 0..seed_count {
        let mut simulation = Simulation::new(seed);
        for step in 0..40 {
            simulation.apply_random_change(format!("file{step}"));
        }
        for reread in [RereadScope::None, RereadScope::All] {
            simulation.ingest_files(reread);
            simulation.assert_counted_once(seed);
        }
    }
}
