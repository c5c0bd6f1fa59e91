//! Overlaps without a long common run, and overlaps with logs that version 0.1.0 read.

use std::process::Command;

use super::*;

/// Returns two servers' lines, with one equal line in every third second.
fn generate_server_logs() -> [Vec<String>; 2] {
    [1, 2].map(|seed| {
        let mut lines = generate_lines(seed, 600, 3, 500);
        for index in (0..lines.len()).step_by(9) {
            lines[index] = format_log_line(index as i64 / 3, "/p/9999");
        }
        lines
    })
}

/// Also sorts the lines of each second by their text, as `sort` does.
fn merge_by_time(logs: &[&[String]]) -> String {
    let mut lines = logs.concat();
    lines.sort();
    lines.concat()
}

#[test]
fn logs_merged_by_time_add_only_new_lines() {
    let [first, second] = generate_server_logs();
    for known_count in [0, 300, 600] {
        let project = create_project(&first.concat());
        project.write_file("logs/b", second[..known_count].concat());
        project.run_successfully("ingest");
        project.write_file("logs/c", merge_by_time(&[&first, &second]));
        assert_eq!(project.run_successfully("ingest")["events"], 600 - known_count);
        project.run_successfully("ingest --reread");
        assert_event_count(&project, 1200);
    }
}

#[test]
fn logs_split_from_merged_log_add_only_new_lines() {
    let [first, second] = generate_server_logs();
    let project = create_project(&merge_by_time(&[&first[..450], &second[..450]]));
    assert_eq!(ingest_text(&project, &first.concat()), 150);
    assert_eq!(ingest_text(&project, &second.concat()), 150);
    assert_event_count(&project, 1200);
}

#[test]
fn log_with_many_erased_lines_adds_only_new_lines() {
    let lines = generate_lines(1, 900, 3, 500);
    for (period, kept_count) in [(4, 3), (2, 1), (40, 6)] {
        let project = create_project(&lines[..800].concat());
        let kept_lines = lines[1..800].chunks(period).flat_map(|chunk| chunk.iter().take(kept_count));
        assert_eq!(ingest_text(&project, &kept_lines.chain(&lines[800..]).cloned().collect::<String>()), 100);
    }
}

#[test]
fn concatenation_in_other_order_keeps_health_check_of_new_lines() {
    let shared_line = format_log_line(50, "/p/9999");
    let other_log = shared_line.clone() + &format_lines(151..300).replace("/p/", "/p/10");
    let project = create_project(&(format_lines(0..100) + &other_log));
    assert_eq!(ingest_text(&project, &(other_log + &format_lines(0..150) + &shared_line)), 51);
}

#[test]
fn reversed_export_of_several_blocks_adds_only_new_lines() {
    let lines = generate_lines(1, 9000, 3, 500);
    let project = create_project(&lines[..7000].concat());
    assert_eq!(ingest_text(&project, &lines[2000..].iter().rev().cloned().collect::<String>()), 2000);
    assert_event_count(&project, 9000);
}

#[test]
fn short_overlap_of_consecutive_exports_counts_once() {
    let project = create_project(&format_lines(100..200));
    assert_eq!(ingest_text(&project, &format_lines(196..300)), 100);
    assert_eq!(ingest_text(&project, &format_lines(0..105)), 100);
    assert_event_count(&project, 300);
}

#[test]
fn trimmed_or_anonymized_log_of_format_1_store_counts_once() {
    let fixture = get_repository_path("tests/fixtures/format1");
    let log = std::fs::read_to_string(fixture.join("logs/access.log.1")).unwrap();
    let trimmed_log: String = log.split_inclusive('\n').skip(3).collect();
    for text in [trimmed_log, log.replace("192.0.2.", "192.0.0.")] {
        let project = TestProject::new();
        capture_stdout(Command::new("cp").arg("-R").arg(fixture.join(".")).arg(project.get_path("")));
        let sql = "SELECT (SELECT count(*) FROM events) AS event_count, (SELECT sum(hits) FROM counts) AS hit_count";
        let expected_counts = project.query_rows(sql);
        project.write_file("logs/access.log.1", text);
        project.run_subcommand("ingest").assert_exit_code(0).assert_output_contains("version 0.1.0");
        assert_eq!(project.query_rows(sql), expected_counts);
    }
}
