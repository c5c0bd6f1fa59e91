//! The store, JSON members, metrics and flags of the released version, from `tests/fixtures`.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;

use crate::support::*;

const FIXTURE: &str = "tests/fixtures/format1";

fn read_snapshot(name: &str) -> String {
    std::fs::read_to_string(get_repository_path(&format!("{FIXTURE}/snapshots/{name}"))).unwrap()
}

fn read_json_snapshot(name: &str) -> Value {
    serde_json::from_str(&read_snapshot(&format!("{name}.json"))).unwrap()
}

fn copy_fixture(redis: &RedisServer) -> TestProject {
    let mut project = TestProject::new();
    project.env.push(("REDIS_URL", redis.get_url()));
    capture_stdout(Command::new("cp").arg("-R").arg(get_repository_path(FIXTURE).join(".")).arg(project.get_path("")));
    project.execute_sqlite(&project.read_file("shop.sql"));
    project
}

/// Asserts that `actual` has each member of `expected`, with the same type. A later version may add members.
#[track_caller]
fn assert_has_members(actual: &Value, expected: &Value, path: &str) {
    match (actual, expected) {
        (_, Value::Null) => {}
        (Value::Object(actual_members), Value::Object(expected_members)) => {
            for (name, expected_member) in expected_members {
                let actual_member = actual_members.get(name).unwrap_or_else(|| panic!("{path}.{name} is missing"));
                assert_has_members(actual_member, expected_member, &format!("{path}.{name}"));
            }
        }
        (Value::Array(actual_items), Value::Array(expected_items)) => {
            assert!(expected_items.is_empty() || !actual_items.is_empty(), "{path} is empty");
            for (actual_item, expected_item) in actual_items.iter().zip(expected_items) {
                assert_has_members(actual_item, expected_item, &format!("{path}[]"));
            }
        }
        _ => assert_eq!(std::mem::discriminant(actual), std::mem::discriminant(expected), "{path} is {actual}"),
    }
}

#[track_caller]
fn assert_table_matches(project: &TestProject, table: &str, order: &str) {
    let expected = read_json_snapshot(&format!("table_{table}"));
    let columns: Vec<_> = expected[0].as_object().unwrap().keys().cloned().collect();
    let sql = format!("SELECT {} FROM {table} ORDER BY {order}", columns.join(", "));
    assert_eq!(project.run_successfully(&format!("query '{sql}'")), expected, "{table}");
}

#[track_caller]
fn assert_tables_match(project: &TestProject) {
    assert_table_matches(project, "events", "ts, path");
    assert_table_matches(project, "counts", "period, id");
    assert_table_matches(project, "hot", "period, rank");
    assert_table_matches(project, "plan", "rank");
}

#[test]
fn format_1_store_opens_whole() {
    let redis = RedisServer::start("");
    let project = copy_fixture(&redis);
    assert_tables_match(&project);
    assert_table_matches(&project, "runs", "started");
    assert_has_members(
        &project.run_subcommand("status").parse_json()["status"]["last_run"],
        &read_json_snapshot("status")["status"]["last_run"],
        "",
    );
    assert_eq!(project.run_successfully("load")["written"], 13);
}

#[test]
fn format_1_store_counts_each_line_once() {
    let project = copy_fixture(&RedisServer::start(""));
    let report = project.run_successfully("ingest");
    assert_eq!(report["events"], 0);
    assert_eq!(report["notes"], serde_json::json!([]), "the stored digests must match");
    assert_tables_match(&project);
    assert_eq!(project.run_successfully("rank")["periods_ranked"], 0);

    project.append_to_file("logs/access.log", "34 \"-\" \"test\"\n");
    project.append_to_file("logs/single.log", format!("56 \"-\" \"test\"\n{}", format_log_line(0, "/p/1")));
    project.append_to_file("logs/export.csv", "2026-03-02T21:00:00Z,GET,/p/2,200\n");
    std::fs::rename(project.get_path("logs/access.log.2.gz"), project.get_path("logs/access.log.3.gz")).unwrap();
    project.run_successfully("ingest");
    assert_eq!(project.query_rows("SELECT count(*) FROM events"), ["214"]);
    assert_eq!(project.query_rows("SELECT sum(hits) FROM counts"), ["190"]);
    let completed_lines = project.query_rows("SELECT bytes FROM events WHERE ts >= '2026-03-03T20:00:00Z' ORDER BY ts");
    assert_eq!(completed_lines, ["1234", "356"]);
}

#[test]
fn released_job_gives_same_tables_json_members_and_metrics() {
    let redis = RedisServer::start("");
    let project = copy_fixture(&redis);
    std::fs::remove_dir_all(project.get_path("store")).unwrap();
    assert_has_members(
        &project.run_subcommand("run").assert_exit_code(0).parse_json(),
        &read_json_snapshot("run"),
        "run",
    );
    assert_tables_match(&project);

    let first_line = project.read_file("logs/access.log").lines().next().unwrap().to_owned();
    let explain = format!("explain {}", shell_words::quote(&first_line));
    for command in ["status", "check", "audit", "backtest", "simulate --sizes 10 --policies lru", &explain] {
        let name = command.split(' ').next().unwrap();
        assert_has_members(&project.run_subcommand(command).parse_json(), &read_json_snapshot(name), name);
    }
    let top = project.run_preheat("top logs/access.log.1 --json").parse_json();
    assert_has_members(&top, &read_json_snapshot("top"), "top");

    let metrics = project.read_file("metrics.prom");
    let expected_metrics = read_snapshot("metrics.prom");
    for line in expected_metrics.lines().filter(|line| !line.starts_with('#')) {
        let (series, expected_value) = line.rsplit_once(' ').unwrap();
        let value = metrics.lines().find_map(|line| line.strip_prefix(series)).unwrap_or_else(|| panic!("no {series}"));
        if !series.contains("_seconds") {
            let difference = value.trim().parse::<f64>().unwrap() - expected_value.parse::<f64>().unwrap();
            assert!(difference.abs() < 1e-6, "{series} is {value}, not {expected_value}");
        }
    }
}

#[test]
fn help_lists_released_commands_and_flags() {
    let project = TestProject::new();
    let flag_or_command = regex::Regex::new(r"(?m)^ +((?:-\w, )?--[\w-]+)|^  ([a-z]+)  ").unwrap();
    let find_names = |help: &str| -> BTreeSet<String> {
        flag_or_command.find_iter(help).map(|name| name.as_str().trim().to_owned()).collect()
    };
    let snapshot = read_snapshot("help.txt");
    let sections: Vec<_> = snapshot.split("$ preheat ").skip(1).collect();
    assert_eq!(sections.len(), 17);
    for section in sections {
        let (arguments, expected_help) = section.split_once('\n').unwrap();
        let names = find_names(&project.run_preheat(arguments).assert_exit_code(0).stdout);
        let expected_names = find_names(expected_help);
        assert!(expected_names.contains("--json") && names.is_superset(&expected_names), "{arguments}: {names:?}");
    }
}
