//! Logs that repeat lines of other logs, and logs that only appear to.

mod rearranged;
mod separate_servers;

use std::ops::Range;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::*;

fn format_lines(ids: Range<i64>) -> String {
    ids.map(|id| format_log_line(id / 3, &format!("/p/{id}"))).collect()
}

fn format_health_checks(seconds: Range<i64>) -> String {
    seconds.map(|second| format_log_line(second, "/health")).collect()
}

/// Returns the lines of one server, whose requests are drawn from `id_count` ids.
fn generate_lines(seed: u64, line_count: i64, lines_per_second: i64, id_count: i64) -> Vec<String> {
    let mut random = StdRng::seed_from_u64(seed);
    let generate_line =
        |index| format_log_line(index / lines_per_second, &format!("/p/{}", random.random_range(0..id_count)));
    (0..line_count).map(generate_line).collect()
}

fn create_project(log: &str) -> TestProject {
    let project = TestProject::new();
    project.write_file("logs/a", log);
    project.run_successfully("ingest");
    project
}

/// Replaces the log with `text`, and returns the number of new events.
#[track_caller]
fn ingest_text(project: &TestProject, text: &str) -> serde_json::Value {
    project.write_file("logs/a", text);
    project.run_successfully("ingest")["events"].clone()
}

#[track_caller]
fn assert_event_count(project: &TestProject, expected: u64) {
    let sql = "SELECT (SELECT count(*) FROM events) AS event_count, (SELECT sum(hits) FROM counts) AS hit_count";
    assert_eq!(project.query_rows(sql), [format!("{expected} {expected}")]);
}

#[test]
fn reordered_concatenation_of_several_blocks_adds_only_new_lines() {
    let project = create_project(&format_lines(0..8000));
    project.write_file("logs/a", format_lines(9000..10_000) + &format_lines(0..9000));
    let output = project.run_subcommand("ingest").assert_exit_code(0);
    assert_eq!(output.parse_json()["ingest"]["events"], 2000);
    output.assert_output_contains("skipped 8000 lines that another log supplied");
    assert_event_count(&project, 10_000);
}

#[test]
fn erased_lines_lost_tail_and_trim_add_only_new_lines() {
    let project = create_project(&format_lines(0..300));
    let erased = [0..2, 3..150, 152..153, 154..298, 299..300].map(format_lines).concat();
    assert_eq!(ingest_text(&project, &erased), 0);
    assert_eq!(ingest_text(&project, &(format_lines(0..280) + &format_lines(400..405))), 5);
    assert_eq!(ingest_text(&project, &(format_lines(250..280) + &format_lines(400..407))), 2);
    assert_event_count(&project, 307);
}

#[test]
fn exports_that_advance_by_few_lines_count_once() {
    let project = create_project(&format_lines(0..40));
    for start in (3..60).step_by(7) {
        ingest_text(&project, &format_lines(start..start + 40));
    }
    assert_event_count(&project, 99);
}

#[test]
fn servers_that_share_health_checks_both_count() {
    let shared_lines = format_health_checks(0..1000);
    let project = create_project(&(shared_lines.clone() + &format_health_checks(1000..1030)));
    assert_eq!(ingest_text(&project, &format_health_checks(0..20)), 0, "an exact start is a copy");
    assert_eq!(ingest_text(&project, &(shared_lines + &format_lines(3000..3003))), 1003);
}

#[test]
fn servers_that_share_a_monitor_of_many_paths_both_count() {
    let format_server_log = |first_id: i64| -> String {
        let format_round = |second: i64| {
            let own_lines = (0..20).map(|index| format!("/p/{}", first_id + second * 20 + index));
            let monitor_lines = (0..20).map(|id| format!("/p/{id}"));
            own_lines.chain(monitor_lines).map(|path| format_log_line(second, &path)).collect::<String>()
        };
        (0..10).map(format_round).collect()
    };
    let project = create_project(&format_server_log(1000));
    project.write_file("logs/b", format_server_log(2000));
    project.run_successfully("ingest");
    assert_event_count(&project, 800);
}

#[test]
fn trimmed_log_of_cyclic_requests_adds_only_new_lines() {
    let format_cycles = |indexes: Range<i64>| {
        indexes.map(|index| format_log_line(index, &format!("/p/{}", index % 20))).collect::<String>()
    };
    let project = create_project(&format_cycles(0..200));
    assert_eq!(ingest_text(&project, &format_cycles(100..230)), 30);
}

#[test]
fn anonymized_log_is_held_until_replaced_or_added() {
    for (flag, expected_count) in [("--replace", 110), ("--add", 210)] {
        let project = create_project(&format_lines(0..100));
        project.write_file("logs/a", format_lines(0..110).replace("192.0.2.1", "192.0.0.0"));
        project.run_subcommand("ingest").assert_exit_code(3).assert_output_contains("`--replace`");
        assert_event_count(&project, 100);
        project.run_successfully(&format!("ingest {flag}"));
        assert_eq!(project.run_successfully("ingest")["events"], 0);
        project.run_successfully("ingest --reread");
        assert_event_count(&project, expected_count);
    }
}

#[test]
fn retracted_source_stays_deleted_until_reread() {
    let project = create_project(&format_lines(0..30));
    project.write_file("logs/b", format_lines(30..50).trim_end());
    project.run_successfully("ingest");
    project.run_subcommand("retract logs/c").assert_exit_code(2).assert_output_contains("matches 0 sources");
    assert_eq!(project.run_successfully("retract logs/b")["events"], 20);
    project.run_successfully("ingest");
    assert_event_count(&project, 30);

    project.run_successfully("ingest --reread logs/b");
    let sources = project.run_successfully("retract")["sources"].clone();
    assert_eq!(project.run_successfully(&format!("retract {}", sources[0]["id"]))["events"], 30);
    assert_event_count(&project, 20);
}
