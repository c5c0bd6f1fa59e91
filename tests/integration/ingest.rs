mod log_formats;

use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[test]
fn rejected_line_is_reported_masked_with_line_number_and_not_stored() {
    let project = TestProject::new();
    project.write_file(
        "logs/a",
        [
            format_log_line(0, "/p/1?token=hunter2").repeat(9000),
            "\nalice /broken?token=hunter2\n".into(),
            format_log_line(1, "/p/2"),
        ]
        .concat(),
    );
    let report = project
        .run_subcommand("ingest")
        .assert_exit_code(0)
        .assert_output_contains("logs/a:9002: … /broken?token=…")
        .assert_output_excludes("hunter2")
        .parse_json();
    assert_eq!(
        ["lines", "events", "rejected", "skipped"].map(|name| report["ingest"][name].clone()),
        [9003, 9001, 1, 1]
    );
    assert_eq!(project.query_rows("SELECT DISTINCT query FROM events"), ["null"]);
    assert!(!project.query_rows("SELECT counts FROM runs")[0].contains("broken"));
}

#[test]
fn store_is_inaccessible_to_other_users() {
    let project = TestProject::new();
    project.write_file("logs/a", format_log_line(0, "/p/1"));
    project.run_successfully("ingest");
    assert_eq!(project.get_path("store").metadata().unwrap().permissions().mode() & 0o007, 0);
}

#[test]
fn rejected_appended_lines_cause_warning_with_absolute_line_numbers() {
    let project = TestProject::new();
    project.write_file("logs/a", format_log_line(0, "/p/1").repeat(9003));
    project.run_successfully("ingest");
    project.append_to_file("logs/a", "junk\n".repeat(5));
    project
        .run_subcommand("ingest")
        .assert_exit_code(3)
        .assert_output_contains("logs/a:9004")
        .assert_output_contains("5 of 5 lines were rejected");
}

#[test]
fn file_in_unknown_format_is_ingested_after_format_is_configured() {
    let project = TestProject::new();
    project.write_file("logs/a", "/p/1?token=hunter2 at 1772323200\n/p/2 at 1772323201\n");
    project
        .run_subcommand("ingest")
        .assert_exit_code(1)
        .assert_output_contains("set `regex`")
        .assert_output_contains("/p/1?token=…")
        .assert_output_excludes("hunter2");
    project.add_settings("[logs]", r"regex = '^(?<path>/p/1\S*) at (?<time>\d+)'").edit_job("GET /p", "/p");
    project.run_subcommand("ingest").assert_exit_code(3);
    project.edit_job("/p/1", "/p/");
    assert_eq!(project.run_successfully("ingest")["events"], 0);
    assert_eq!(project.run_successfully("ingest --reread")["events"], 2);
    assert_eq!(project.query_rows("SELECT id, hits FROM counts ORDER BY id"), ["1 1", "2 1"]);
    assert_eq!(project.query_rows("SELECT count(*) FROM events"), ["2"]);
}

#[test]
fn compressed_and_utf16_files_are_decoded() {
    let project = TestProject::new();
    project.write_file(
        "logs/members.gz",
        [compress_gzip(format_log_line(0, "/p/1")), compress_gzip(format_log_line(1, "/p/1"))].concat(),
    );
    project.write_file("logs/compressed.zst", zstd::encode_all(format_log_line(2, "/p/2").as_bytes(), 1).unwrap());
    project.write_file(
        "logs/windows",
        format!("\u{FEFF}{}", format_log_line(3, "/p/3").replace('\n', "\r\n"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>(),
    );
    project.run_successfully("ingest");
    assert_eq!(project.query_rows("SELECT id, hits FROM counts ORDER BY id"), ["1 2", "2 1", "3 1"]);
}

#[test]
fn repeated_standard_input_is_counted_once() {
    let project = TestProject::new();
    project.write_file("piped", format_log_line(4, "/p/4"));
    for _ in 0..2 {
        capture_stdout(
            project
                .build_command(PREHEAT_BINARY)
                .args(["ingest", "job.toml", "-"])
                .stdin(std::fs::File::open(project.get_path("piped")).unwrap()),
        );
    }
    assert_eq!(project.query_rows("SELECT id, hits FROM counts ORDER BY id"), ["4 1"]);
}

#[test]
fn multiline_csv_records_are_parsed_across_block_boundaries() {
    let project = TestProject::new();
    let rows = (0..40_000).map(|index| format!("{},GET,/p/1,\"two\nlines, {index}\"\n", 1_772_323_200 + index));
    project.write_file("logs/a.csv", "time,method,path,note\n".to_owned() + &rows.collect::<String>());
    assert_eq!(project.run_successfully("ingest")["rejected"], 0);
    assert_eq!(project.query_rows("SELECT id, hits FROM counts"), ["1 40000"]);
}

#[test]
fn changed_w3c_header_applies_to_later_blocks_and_runs() {
    let project = TestProject::new();
    let first = "2026-03-01 00:00:00 GET /p/2\n".repeat(20_000);
    let second = "/p/3 GET 2026-03-01 00:00:00\n".repeat(20_000);
    project.write_file(
        "logs/iis",
        format!("#Fields: date time cs-method cs-uri-stem\n{first}#Fields: cs-uri-stem cs-method date time\n{second}"),
    );
    assert_eq!(project.run_successfully("ingest")["rejected"], 0);
    project.append_to_file("logs/iis", "/p/3 GET 2026-03-01 00:00:01\n");
    project.run_successfully("ingest");
    assert_eq!(project.query_rows("SELECT id, hits FROM counts ORDER BY id"), ["2 20000", "3 20001"]);
}

#[test]
fn oversized_line_is_rejected_within_memory_limit() {
    let project = TestProject::new();
    project.add_settings("[logs]", "max_rejected = 0.5");
    project.write_file(
        "logs/a.gz",
        [
            compress_gzip(format_log_line(0, "/p/1")),
            compress_gzip("x".repeat(1 << 20)).repeat(300),
            compress_gzip(format!("\n{}", format_log_line(1, "/p/2"))),
        ]
        .concat(),
    );
    let process = Process::start(
        project
            .build_command("sh")
            .args(["-c", "ulimit -d 200000; exec \"$0\" ingest job.toml --json", PREHEAT_BINARY])
            .env("RAYON_NUM_THREADS", "2"),
    );
    let report = process.wait_for_output().assert_exit_code(0).parse_json();
    assert_eq!(report["ingest"]["events"], 2);
    assert_eq!(report["ingest"]["reasons"]["too_long"], 1);
}

#[test]
fn counts_are_rebuilt_from_events_after_route_change() {
    let project = TestProject::new();
    project.write_file("logs/a", format_log_line(0, "/p/1") + &format_log_line(1, "/q/2?sku=3"));
    project.run_successfully("ingest");
    project.edit_job("GET /p/{id:int}\"", "GET /q/{id:int}\"");
    project.run_subcommand("rank").assert_exit_code(0).assert_output_contains("rebuilt from the stored events");
    assert_eq!(project.query_rows("SELECT id FROM hot"), ["2"]);
    project.edit_job("/q/{id:int}", "/q/*?sku={id:int}");
    project.run_subcommand("ingest").assert_exit_code(0).assert_output_contains("needs the query parameter `sku`");
    project.run_successfully("ingest --reread");
    assert_eq!(project.query_rows("SELECT id FROM counts"), ["3"]);
}

#[test]
fn small_files_are_compacted_and_old_periods_are_deleted_only_with_retain() {
    let project = TestProject::new();
    for second in (0..12).chain([86_400 * 5, 86_400 * 6]) {
        project.append_to_file("logs/a", format_log_line(second, "/p/1"));
        project.run_successfully("ingest");
    }
    assert!(std::fs::read_dir(project.get_path("store/events/utc_date=2026-03-01")).unwrap().count() < 6);
    assert_eq!(project.query_rows("SELECT count(*) FROM events"), ["14"]);
    project.edit_job("[logs]", "retain = '2d'\n[logs]").run_successfully("ingest");
    assert_eq!(project.query_rows("SELECT period, hits FROM counts ORDER BY period"), ["2026-03-06 1", "2026-03-07 1"]);
    assert!(!project.get_path("store/events/utc_date=2026-03-01").exists());
    assert_eq!(project.run_successfully("ingest")["lines"], 0);
}

#[test]
fn missing_logs_fail_without_creating_store() {
    let project = TestProject::new();
    project.run_subcommand("ingest").assert_exit_code(1).assert_output_contains("no file matches");
    assert!(!project.get_path("store").exists());
}

#[test]
fn unset_environment_variable_is_usage_error() {
    let project = TestProject::new();
    project.run_subcommand("run").assert_exit_code(2).assert_output_contains("REDIS_URL is not set");
}

#[test]
fn misspelled_setting_reports_line_and_suggestion() {
    let project = TestProject::new();
    project
        .edit_job("coverage", "coverge")
        .run_subcommand("ingest")
        .assert_exit_code(2)
        .assert_output_contains("job.toml:7")
        .assert_output_contains("did you mean `coverage`");
}

#[test]
fn job_syntax_error_does_not_print_password() {
    let project = TestProject::new();
    project
        .edit_job("\"${REDIS_URL}\"", "redis://:hunter2@h")
        .run_subcommand("ingest")
        .assert_exit_code(2)
        .assert_output_excludes("hunter2");
}

#[test]
fn ingest_rejects_newer_format_and_missing_manifest() {
    let project = TestProject::create_shop(3, "");
    project.write_file("store/manifest.json", r#"{"format": 2}"#);
    project.run_subcommand("ingest").assert_exit_code(1).assert_output_contains("upgrade preheat");
    std::fs::remove_file(project.get_path("store/manifest.json")).unwrap();
    project.run_subcommand("ingest").assert_exit_code(1).assert_output_contains("no manifest.json");
    assert!(project.get_path("store/events/utc_date=2026-03-01").exists());
}
