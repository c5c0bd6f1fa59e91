//! Each line is counted once across appends, rotations, concurrent ingests and kills.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::*;

/// What `Process::finish` reports for a process that a signal terminated.
const KILLED_EXIT_CODE: i32 = -1;

fn format_lines(ids: std::ops::Range<i64>) -> String {
    ids.map(|id| format_log_line(id / 3, &format!("/p/{id}"))).collect()
}

fn list_files(project: &TestProject, pattern: &str) -> BTreeSet<PathBuf> {
    glob::glob(project.get_path(pattern).to_str().unwrap()).unwrap().map(Result::unwrap).collect()
}

/// Kills an ingest after it has created a path that matches `staging_pattern`, and before it commits.
#[track_caller]
fn kill_ingest_before_commit(project: &TestProject, staging_pattern: &str) {
    // While this lock is held, the ingest cannot commit, however fast it runs.
    let write_lock = fs::File::open(project.get_path("store/write.lock")).unwrap();
    write_lock.lock().unwrap();
    let old_paths = list_files(project, staging_pattern);
    let ingest = project.start_subcommand("ingest");
    wait_until("the ingest stages its output", || !list_files(project, staging_pattern).is_subset(&old_paths));
    ingest.send_signal(Signal::KILL);
    ingest.wait_for_output().assert_exit_code(KILLED_EXIT_CODE);
}

/// Asserts that `count` distinct ids are each stored and counted once, and that no orphan file remains.
#[track_caller]
fn assert_counted_once(project: &TestProject, count: i64) {
    assert_eq!(
        project.query_rows("SELECT count(*) AS n, count(DISTINCT path) AS m FROM events"),
        [format!("{count} {count}")]
    );
    assert_eq!(
        project.query_rows("SELECT sum(hits) AS n, count(DISTINCT id) AS m FROM counts"),
        [format!("{count} {count}")]
    );
    let manifest = project.read_file("store/manifest.json");
    for path in list_files(project, "store/**/*.parquet") {
        assert!(manifest.contains(path.file_name().unwrap().to_str().unwrap()), "{path:?} is an orphan");
    }
}

#[test]
fn partial_line_is_counted_and_replaced_when_it_grows() {
    let project = TestProject::new();
    project.edit_job("match = \"GET /p/{id:int}\"", "fields = { id = 'item:int' }");
    for (text, expected_counts) in [
        ("time,item\n17723", vec![]),
        ("23200,1", vec!["1 1"]),
        ("2", vec!["12 1"]),
        ("3\n1772323201,4\n", vec!["123 1", "4 1"]),
    ] {
        project.append_to_file("logs/a", text);
        project.run_subcommand("ingest");
        assert_eq!(project.query_rows("SELECT id, hits FROM counts ORDER BY id"), expected_counts);
    }
    assert_eq!(project.query_rows("SELECT sum(events) FROM runs"), ["2"]);
    assert_eq!(project.query_rows("SELECT item FROM events ORDER BY ts"), ["123", "4"]);
}

#[test]
fn truncated_gzip_is_resumed_when_complete() {
    let project = TestProject::new();
    let compressed = compress_gzip(format_lines(0..20_000));
    project.write_file("logs/a.gz", &compressed[..compressed.len() / 2]);
    project.run_subcommand("ingest").assert_exit_code(0).assert_output_contains("ends early");
    project.write_file("logs/a.gz", &compressed);
    project.run_successfully("ingest");
    assert_counted_once(&project, 20_000);
}

#[test]
fn corrupt_gzip_contributes_no_events() {
    let project = TestProject::new();
    project.write_file("logs/a", format_lines(0..100));
    let mut compressed = compress_gzip(format_lines(100..20_000));
    let checksum_offset = compressed.len() - 6;
    compressed[checksum_offset] ^= 1;
    project.write_file("logs/b.gz", compressed);
    project.run_subcommand("ingest").assert_exit_code(3).assert_output_contains("b.gz was not read: is corrupt");
    assert_counted_once(&project, 100);
}

#[test]
fn each_line_is_reported_as_event_rejected_or_skipped() {
    let project = TestProject::new();
    project.write_file("logs/a", format_lines(0..9000) + "\n\nnot a request\n\n" + &format_lines(9000..9010));
    let report = project.run_successfully("ingest");
    for (member, expected) in [("lines", 9014), ("events", 9010), ("rejected", 1), ("skipped", 3)] {
        assert_eq!(report[member], expected, "{member}");
    }
}

#[test]
fn kill_before_commit_loses_and_duplicates_no_lines() {
    let project = TestProject::new();
    project.write_file("logs/a", format_lines(0..10));
    project.run_successfully("ingest");
    let old_manifest = project.read_file("store/manifest.json");
    project.append_to_file("logs/a", format_lines(10..20_000));
    kill_ingest_before_commit(&project, "store/_staging/*/*.part");
    assert_eq!(project.read_file("store/manifest.json"), old_manifest);
    assert_eq!(project.run_successfully("ingest")["events"], 19_990);
    assert_counted_once(&project, 20_000);
    assert!(!project.get_path("store/_staging").exists());
}

#[test]
fn renamed_gzip_is_not_decompressed_again() {
    let project = TestProject::new();
    let mut compressed = compress_gzip(format_lines(0..20_000));
    project.write_file("logs/a.2.gz", &compressed);
    project.run_successfully("ingest");
    fs::remove_file(project.get_path("logs/a.2.gz")).unwrap();
    // Decompressing this would fail.
    compressed[5000..9000].fill(0);
    project.write_file("logs/a.3.gz", compressed);
    assert_eq!(project.run_successfully("ingest")["files_unchanged"], 1);
}

#[test]
fn copies_and_long_common_prefix_count_once_and_common_first_line_counts_separately() {
    let project = TestProject::new();
    project.write_file("logs/a", format_lines(0..500));
    project.write_file("logs/older-copy.gz", compress_gzip(format_lines(0..300)));
    fs::hard_link(project.get_path("logs/a"), project.get_path("logs/link")).unwrap();
    project.run_successfully("ingest");
    assert_counted_once(&project, 500);
    project.write_file("logs/b", format_lines(0..400) + &format_lines(900..901));
    project.write_file("logs/c", format_lines(0..1) + &format_lines(901..902));
    assert_eq!(project.run_successfully("ingest")["events"], 3);
    assert_eq!(project.run_successfully("ingest")["events"], 0);
}

#[test]
fn write_failure_loses_no_lines() {
    let project = TestProject::new();
    project.write_file("logs/a", format_lines(0..10));
    project.run_successfully("ingest");
    project.append_to_file("logs/a", format_lines(10..30_000));
    // A limit on the size of files fails writes as a full disk does.
    Process::start(project.build_command("sh").args([
        "-c",
        "trap '' XFSZ; ulimit -f 40; exec \"$0\" ingest job.toml",
        PREHEAT_BINARY,
    ]))
    .wait_for_output()
    .assert_exit_code(1)
    .assert_output_contains("cannot write");
    assert_eq!(project.query_rows("SELECT count(*) FROM events"), ["10"]);
    project.run_successfully("ingest");
    assert_counted_once(&project, 30_000);
}

#[test]
fn concurrent_ingests_count_once_and_queries_see_consistent_snapshots() {
    let project = TestProject::new();
    project.write_file("logs/a", format_lines(0..5000));
    project.run_successfully("ingest");
    for round in 2..5 {
        project.append_to_file("logs/a", format_lines(5000 * (round - 1)..5000 * round));
        let ingests = [0, 1, 2].map(|_| project.start_subcommand("ingest"));
        let row_counts =
            project.query_rows("SELECT count(*) AS n FROM events UNION ALL SELECT count(*) AS n FROM counts");
        assert!(row_counts[0] == row_counts[1] && row_counts[0].ends_with("000"), "{row_counts:?}");
        let reports = ingests.map(|ingest| ingest.wait_for_output().assert_exit_code(0).parse_json());
        let event_count: u64 = reports.iter().map(|report| report["ingest"]["events"].as_u64().unwrap()).sum();
        assert_eq!(event_count, 5000);
    }
    assert_counted_once(&project, 20_000);
}

/// A web server and a log rotator that act at random.
struct LogSimulator {
    project: TestProject,
    random: StdRng,
    line_count: i64,
    /// The end of the last line, which the server has not written yet.
    buffered_text: String,
    rotated_names: Vec<String>,
}

impl LogSimulator {
    const LIVE_LOG: &str = "logs/live";

    fn generate_lines(&mut self) -> String {
        let first_id = self.line_count;
        self.line_count += [1, 3, 900][self.random.random_range(0..3)];
        format_lines(first_id..self.line_count)
    }

    fn append_lines(&mut self) {
        let text = self.generate_lines();
        self.buffered_text += &text;
        let withheld_length = if self.random.random_bool(0.5) { self.random.random_range(0..40) } else { 0 };
        let written_length = self.buffered_text.len() - withheld_length;
        self.project.append_to_file(Self::LIVE_LOG, self.buffered_text.drain(..written_length).as_str());
    }

    fn flush_buffer(&mut self) {
        self.project.append_to_file(Self::LIVE_LOG, std::mem::take(&mut self.buffered_text));
    }

    fn rotate_by_rename(&mut self, name: String) {
        self.flush_buffer();
        fs::rename(self.project.get_path(Self::LIVE_LOG), self.project.get_path(&name)).unwrap();
        self.project.write_file(Self::LIVE_LOG, "");
        self.rotated_names.push(name);
    }

    fn rotate_by_copytruncate(&mut self, name: String) {
        self.flush_buffer();
        let length = fs::copy(self.project.get_path(Self::LIVE_LOG), self.project.get_path(&name)).unwrap();
        let nul_count = if self.random.random_bool(0.5) { length as usize } else { 0 };
        self.project.write_file(Self::LIVE_LOG, vec![0; nul_count]);
        self.rotated_names.push(name);
    }

    fn append_to_rotated_log(&mut self) {
        let Some(name) = self.rotated_names.last().cloned() else { return };
        let text = self.generate_lines();
        self.project.append_to_file(&name, text);
    }

    fn compress_rotated_log(&mut self) {
        let Some(name) = self.rotated_names.pop() else { return };
        self.project.write_file(&format!("{name}.gz"), compress_gzip(self.project.read_file(&name)));
        if self.random.random_bool(0.7) {
            fs::remove_file(self.project.get_path(&name)).unwrap();
        }
    }

    /// The kill can arrive at any point, including during the commit or after the exit.
    fn kill_ingest_after_random_delay(&mut self) {
        let ingest = self.project.start_subcommand("ingest");
        std::thread::sleep(Duration::from_millis(self.random.random_range(0..120)));
        drop(ingest);
    }
}

/// `PREHEAT_SEEDS` sets the number of random sequences.
#[test]
fn random_appends_rotations_and_kills_count_each_line_once() {
    let seed_count = std::env::var("PREHEAT_SEEDS").map_or(4, |text| text.parse().unwrap());
    let mut confirmed_kill_count = 0;
    for seed in 0..seed_count {
        let mut simulator = LogSimulator {
            project: TestProject::new(),
            random: StdRng::seed_from_u64(seed),
            line_count: 1,
            buffered_text: String::new(),
            rotated_names: Vec::new(),
        };
        simulator.project.write_file(LogSimulator::LIVE_LOG, format_lines(0..1));
        simulator.project.run_successfully("ingest");
        for step in 0..60 {
            match simulator.random.random_range(0..11) {
                0..3 => simulator.append_lines(),
                3 => simulator.rotate_by_rename(format!("logs/old{step}")),
                4 => simulator.rotate_by_copytruncate(format!("logs/old{step}")),
                5 => simulator.append_to_rotated_log(),
                6 => simulator.compress_rotated_log(),
                7 => simulator.kill_ingest_after_random_delay(),
                8 => {
                    kill_ingest_before_commit(&simulator.project, "store/_staging/*");
                    confirmed_kill_count += 1;
                }
                _ => _ = simulator.project.run_successfully("ingest"),
            }
        }
        simulator.flush_buffer();
        simulator.project.run_successfully("ingest");
        assert_counted_once(&simulator.project, simulator.line_count);
    }
    assert!(confirmed_kill_count > 0);
}

/// Starts nginx on a port, with `server_directives` in its only server block.
pub fn start_nginx(project: &TestProject, port: u16, server_directives: &str) -> Process {
    let root = project.get_path("").display().to_string();
    let temp_paths: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|module| format!("{module}_temp_path {root}{module};"))
        .concat();
    let http = format!(
        "{temp_paths} access_log {root}logs/access.log; server {{ listen 127.0.0.1:{port}; {server_directives} }}"
    );
    project.write_file(
        "nginx.conf",
        format!("daemon off; master_process off; pid {root}nginx.pid; events {{}} http {{ {http} }}"),
    );
    let process =
        Process::start_server(project.build_command("nginx").args(["-e", "stderr", "-p", &root, "-c", "nginx.conf"]));
    wait_for_port(port);
    process
}

pub fn send_request(port: u16, target: &str) -> String {
    let mut stream = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    let mut reply = String::new();
    write!(stream, "GET {target} HTTP/1.0\r\nHost: localhost\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut reply))
        .unwrap();
    reply
}

#[test]
fn nginx_log_is_counted_once_under_logrotate() {
    for mode in ["create\ndelaycompress\npostrotate\nkill -USR1 $(cat ROOTnginx.pid)\nendscript", "copytruncate"] {
        let project = TestProject::new();
        let port = reserve_port();
        let _nginx = start_nginx(&project, port, "return 200;");
        let root = project.get_path("").display().to_string();
        project.write_file(
            "rotate.conf",
            format!("{root}logs/access.log {{\nrotate 9\ncompress\n{}\n}}\n", mode.replace("ROOT", &root)),
        );
        capture_stdout(project.build_command("chmod").args(["-R", "go-w", "."]));
        let rotate_log =
            || capture_stdout(project.build_command("logrotate").args(["-f", "-s", "rotate.state", "rotate.conf"]));
        for round in 0..6 {
            std::thread::scope(|scope| {
                scope.spawn(|| (0..400).for_each(|n| _ = send_request(port, &format!("/p/{}", round * 400 + n))));
                // `copytruncate` itself loses what is written between the copy and the truncation, so it runs between rounds.
                if mode != "copytruncate" {
                    rotate_log();
                }
                project.run_subcommand("ingest");
            });
            if mode == "copytruncate" {
                rotate_log();
            }
        }
        project.run_successfully("ingest");
        assert_counted_once(&project, 2400);
    }
}
