//! Missing and corrupt files in the store, and `preheat repair`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::support::*;

const DAY_SECONDS: i64 = 86_400;

#[derive(Clone, Copy)]
enum Fault {
    Delete,
    Truncate,
    FlipBit,
}

fn format_lines(start_second: i64, line_count: i64) -> String {
    (0..line_count).map(|index| format_log_line(start_second + index, &format!("/p/{}", index % 7))).collect()
}

/// `logs/a` and `logs/b` both have events on the first day, and `logs/b` ends in a partial line on the second.
fn create_project() -> TestProject {
    let project = TestProject::new();
    project.write_file("logs/a", format_lines(0, 30));
    project.write_file("logs/b", format_lines(100, 20) + format_lines(DAY_SECONDS, 10).trim_end());
    project.run_successfully("ingest");
    project.run_successfully("rank");
    project
}

fn find_file(project: &TestProject, pattern: &str) -> PathBuf {
    let pattern = project.get_path(&format!("store/{pattern}"));
    glob::glob(pattern.to_str().unwrap()).unwrap().last().unwrap().unwrap()
}

fn inject_fault(path: &PathBuf, fault: Fault) {
    let mut content = fs::read(path).unwrap();
    let middle = content.len() / 2;
    match fault {
        Fault::Delete => return fs::remove_file(path).unwrap(),
        Fault::Truncate => content.truncate(middle),
        Fault::FlipBit => content[middle] ^= 1,
    }
    fs::write(path, content).unwrap();
}

fn read_totals(project: &TestProject) -> Vec<String> {
    project.query_rows(
        "SELECT (SELECT count(*) FROM events) AS event_count, (SELECT sum(hits) FROM counts) AS counted,
                (SELECT sum(hits) FROM hot) AS hot_hits, (SELECT count(*) FROM plan) AS planned",
    )
}

const INTACT_TOTALS: [&str; 1] = ["60 60 60 7"];

#[test]
fn query_detects_flipped_bit_and_repair_rereads_events() {
    let project = create_project();
    inject_fault(&find_file(&project, "events/*-01/*"), Fault::FlipBit);
    project
        .run_subcommand("query 'SELECT count(*) FROM events'")
        .assert_exit_code(1)
        .assert_output_contains("checksum does not match; run `preheat repair`");
    project.append_to_file("logs/a", format_lines(50, 5));
    project.run_subcommand("repair").assert_exit_code(0).assert_output_contains("recovered 50 events");
    assert_eq!(read_totals(&project), ["65 65 65 7"]);
    assert_eq!(project.run_successfully("ingest")["events"], 0);
    assert_eq!(project.run_successfully("repair")["repaired"], serde_json::json!([]));
}

#[test]
fn rank_rebuilds_each_table_without_being_asked() {
    let project = create_project();
    for (pattern, fault) in [
        ("counts/*/*/*", Fault::FlipBit),
        ("hot/*/*/*", Fault::Truncate),
        ("plan/*/*/*", Fault::Delete),
        ("events/*-02/*", Fault::Delete),
    ] {
        inject_fault(&find_file(&project, pattern), fault);
        let report = project.run_subcommand("rank").assert_exit_code(0).parse_json();
        assert!(report["repaired"].is_array(), "{pattern}: {report}");
        assert_eq!(read_totals(&project), INTACT_TOTALS, "{pattern}");
    }
}

#[test]
fn ingest_and_load_repair_the_files_that_they_read() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    inject_fault(&find_file(&project, "plan/*/*/*"), Fault::Truncate);
    assert_eq!(project.run_successfully("load")["written"], 5);

    inject_fault(&find_file(&project, "counts/*/*/*"), Fault::Delete);
    project.append_to_file("logs/a", format_log_line(9, "/p/1"));
    assert_eq!(project.run_successfully("ingest")["events"], 1);
    assert_eq!(project.query_rows("SELECT sum(hits) FROM counts"), ["96"]);

    let runs_file = find_file(&project, "runs/*");
    inject_fault(&runs_file, Fault::Truncate);
    project.run_subcommand("ingest").assert_exit_code(3).assert_output_contains("4 runs cannot be recovered");
    project.run_successfully("ingest");
    assert!(runs_file.exists());
}

#[test]
fn unrecoverable_events_are_reported_and_their_file_and_counts_are_retained() {
    let project = create_project();
    let path = find_file(&project, "events/*-01/*");
    let original_content = fs::read(&path).unwrap();
    inject_fault(&path, Fault::Truncate);
    fs::remove_file(project.get_path("logs/a")).unwrap();
    let output = project.run_subcommand("repair").assert_exit_code(3).assert_output_contains("30 events between");
    assert_eq!(output.parse_json()["repair"]["events_lost"], 30);
    project.run_successfully("rank");
    assert_eq!(read_totals(&project), ["30 60 60 7"]);
    assert!(path.exists());

    fs::write(&path, original_content).unwrap();
    project.run_subcommand("repair").assert_exit_code(0).assert_output_contains("is intact again");
    assert_eq!(read_totals(&project), INTACT_TOTALS);
}

#[test]
fn lost_or_corrupt_manifest_is_rebuilt_and_lines_still_count_once() {
    for fault in [Fault::Delete, Fault::FlipBit] {
        let project = create_project();
        inject_fault(&project.get_path("store/manifest.json"), fault);
        fs::rename(project.get_path("logs/a"), project.get_path("archived")).unwrap();
        project.run_subcommand("ingest").assert_exit_code(1).assert_output_contains("preheat repair");
        project.run_successfully("repair");
        assert_eq!(read_totals(&project), INTACT_TOTALS);
        project.run_successfully("ingest archived");
        assert_eq!(read_totals(&project)[0].split(' ').take(2).collect::<Vec<_>>(), ["60", "60"]);
    }
}

#[test]
fn outdated_manifest_is_refused_and_newer_files_are_recovered() {
    let project = create_project();
    let old_manifest = project.read_file("store/manifest.json");
    project.write_file("logs/c", format_lines(DAY_SECONDS + 100, 5));
    project.run_successfully("ingest");
    fs::remove_file(project.get_path("logs/c")).unwrap();
    project.write_file("store/manifest.json", old_manifest);
    project.run_subcommand("ingest").assert_exit_code(1).assert_output_contains("older than the data files");
    project.run_successfully("repair");
    assert_eq!(read_totals(&project), ["65 65 65 7"]);
}

#[test]
fn repair_adds_checksums_to_format_1_store_and_finds_undecodable_file() {
    let project = TestProject::new();
    let fixture = get_repository_path("tests/fixtures/format1/.");
    capture_stdout(Command::new("cp").arg("-R").arg(fixture).arg(project.get_path("")));
    let path = find_file(&project, "events/*-01/*");
    fs::write(&path, vec![0; fs::read(&path).unwrap().len()]).unwrap();
    project.run_subcommand("repair").assert_exit_code(0).assert_output_contains("recovered 80 events");
    assert!(read_totals(&project)[0].starts_with("212 188 "));

    inject_fault(&find_file(&project, "runs/*"), Fault::FlipBit);
    project.run_subcommand("query 'SELECT * FROM runs'").assert_exit_code(1).assert_output_contains("checksum");
}
