//! Equal lines that are separate requests to separate servers.

use super::*;

/// Formats one round of a monitor every five seconds.
fn format_monitor_rounds(rounds: Range<i64>) -> String {
    rounds.flat_map(|round| (0..12).map(move |id| format_log_line(round * 5 - 100, &format!("/p/{id}")))).collect()
}

/// Ingests one file after the other, and asserts that every line of both counts.
#[track_caller]
fn assert_both_count(first_log: &str, second_log: &str) {
    let project = create_project(first_log);
    project.write_file("logs/b", second_log);
    project.run_successfully("ingest");
    assert_event_count(&project, (first_log.lines().count() + second_log.lines().count()) as u64);
}

#[test]
fn servers_whose_logs_start_with_monitor_both_count() {
    let [first_log, second_log] = [1, 2].map(|seed| generate_lines(seed, 300, 3, 500).concat());
    for round_count in [1, 10] {
        let monitor_lines = format_monitor_rounds(0..round_count);
        for address in ["192.0.2.1", "192.0.2.2"] {
            let second_lines = monitor_lines.replace("192.0.2.1", address);
            assert_both_count(&(monitor_lines.clone() + &first_log), &(second_lines + &second_log));
        }
    }
}

#[test]
fn monitor_lines_at_start_or_end_of_one_log_count() {
    let earlier_lines = (0..100).map(|id| format_log_line(id - 200, &format!("/p/{}", 1000 + id))).collect::<String>();
    let first_log = earlier_lines + &format_monitor_rounds(0..6);
    assert_both_count(&first_log, &(format_monitor_rounds(3..9) + &format_lines(0..100)));
    assert_both_count(&first_log, &format_monitor_rounds(3..4));
}

#[test]
fn quiet_server_counts_although_busy_server_has_all_its_requests() {
    assert_both_count(&generate_lines(1, 4000, 800, 100).concat(), &generate_lines(2, 300, 60, 100).concat());
}

#[test]
fn health_check_at_joint_of_concatenation_counts_for_both_servers() {
    let shared_line = format_log_line(20, "/p/9999");
    let first_part = format_lines(0..60);
    let second_log = shared_line.clone() + &format_lines(60..120).replace("/p/", "/p/10");
    let logs = [first_part.clone() + &shared_line + &format_lines(60..90), first_part + &second_log, second_log];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let project = TestProject::new();
        for index in order {
            project.write_file(&format!("logs/{index}"), &logs[index]);
            project.run_successfully("ingest");
        }
        assert_event_count(&project, 152);
        project.run_successfully("ingest --reread");
        assert_event_count(&project, 152);
    }
}
