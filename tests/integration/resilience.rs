//! Runs that meet a failed stage, a killed predecessor, an outlier, a copied job, a FIFO or an unreliable S3 server.

use std::io::Write;
use std::net::TcpStream;

use crate::support::*;

const DAY_SECONDS: i64 = 86_400;

#[test]
fn run_loads_last_plan_after_ingest_fails_and_records_error() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    project.edit_job("[logs]", "metrics = 'shop.prom'\n[logs]");
    std::fs::remove_file(project.get_path("logs/a")).unwrap();
    let report = project.run_subcommand("run").assert_exit_code(1).parse_json();
    assert_eq!(report["load"]["written"], 5);
    assert!(project.read_file("shop.prom").contains(r#"last_success_timestamp_seconds{name="job",stage="load"}"#));
    assert!(project.query_rows("SELECT error FROM runs WHERE command = 'run'")[0].starts_with("no file matches"));
    project.run_subcommand("status").assert_exit_code(3).assert_output_contains("ended as: failed: no file matches");
}

#[test]
fn held_lock_is_shown_by_status_and_is_followed_by_closing_hook() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    project.edit_job("[logs]", "[hooks]\nbefore = ['touch', 'drained']\non_failure = ['rm', 'drained']\n[logs]");
    assert!(project.run_successfully("status")["running_load"].is_null());
    redis.execute_command("SET preheat:job:lock other-process");
    assert_eq!(project.run_successfully("status")["running_load"], "other-process");
    project.run_subcommand("load").assert_exit_code(4);
    assert!(!project.get_path("drained").exists());
}

#[test]
fn staging_files_of_killed_ingest_are_deleted_before_scan() {
    let project = TestProject::create_shop(3, "");
    let write_lock = std::fs::File::open(project.get_path("store/write.lock")).unwrap();
    write_lock.lock().unwrap();
    let list_directories = || -> Vec<_> {
        glob::glob(project.get_path("store/_staging/*").to_str().unwrap()).unwrap().flatten().collect()
    };
    let killed_ingest = project.start_subcommand("ingest");
    wait_until("the ingest creates its staging directory", || !list_directories().is_empty());
    let abandoned_directory = list_directories().remove(0);
    drop(killed_ingest);

    let ingest = project.start_subcommand("ingest");
    wait_until("the directory is deleted while no commit is possible", || !abandoned_directory.exists());
    drop(write_lock);
    ingest.wait_for_output().assert_exit_code(0);
}

#[test]
fn outlier_does_not_drive_retention_and_deletion_is_reported() {
    let project = TestProject::new();
    project.edit_job("[logs]", "retain = '30d'\n[logs]");
    let format_day =
        |day: i64| -> String { (0..50).map(|index| format_log_line(day * DAY_SECONDS + index, "/p/1")).collect() };
    project.write_file("logs/a", format_day(0) + &format_log_line(100 * DAY_SECONDS, "/p/2"));
    project.run_successfully("ingest");
    assert_eq!(project.query_rows("SELECT count(*) FROM events"), ["51"]);

    project.append_to_file("logs/a", format_day(100));
    assert_eq!(project.run_successfully("ingest")["events"], 50);
    assert_eq!(project.query_rows("SELECT count(*) FROM events"), ["101"], "a burst of any size deletes nothing");

    project.append_to_file("logs/a", format_day(101));
    let output = project.run_subcommand("ingest").assert_exit_code(0).assert_output_contains("deleted 50 events");
    assert_eq!(output.parse_json()["ingest"]["expired"], 50);
}

#[test]
fn copied_job_cannot_replace_counts_of_original() {
    let project = TestProject::create_shop(3, "");
    let job = project.read_file("job.toml");
    project.write_file("copy.toml", &job);
    project.run_preheat("rank copy.toml").assert_exit_code(0);
    for name_setting in ["", "name = 'job'\n"] {
        project.write_file("copy.toml", name_setting.to_owned() + &job.replace("name = \"product\"", "name = 'item'"));
        project.run_preheat("rank copy.toml").assert_exit_code(2).assert_output_contains("belongs to the job `job`");
    }
    assert_eq!(project.query_rows("SELECT DISTINCT cache FROM plan"), ["product"]);
    project.run_preheat("repair copy.toml --take-over").assert_exit_code(0);
    project.run_preheat("rank copy.toml").assert_exit_code(0);
    assert_eq!(project.query_rows("SELECT DISTINCT cache FROM plan"), ["item"]);
}

#[test]
fn copied_job_cannot_expire_events_or_shrink_plan_of_original() {
    let project = TestProject::new();
    let format_day = |day: i64| -> String {
        (0..20).map(|index| format_log_line(day * DAY_SECONDS + index, &format!("/p/{index}"))).collect()
    };
    project.write_file("logs/a", [0, 9, 10].map(format_day).concat());
    project.run_successfully("ingest");
    project.run_successfully("rank");
    let job = project.read_file("job.toml");
    project.write_file("copy.toml", format!("retain = '2d'\n{job}"));
    project.run_preheat("ingest copy.toml").assert_exit_code(2).assert_output_contains("`retain` is longer");
    project.write_file("copy.toml", job.replace("coverage = 1.0", "top = 1"));
    project.run_preheat("rank copy.toml").assert_exit_code(2).assert_output_contains("`[rank]` settings differ");
    assert_eq!(project.query_rows("SELECT count(*) FROM events"), ["60"]);
    assert_eq!(project.query_rows("SELECT count(*) FROM plan"), ["20"]);

    project.edit_job("[logs]", "retain = '2d'\n[logs]");
    assert_eq!(project.run_successfully("ingest")["expired"], 20);
    project.write_file("copy.toml", project.read_file("job.toml"));
    project.write_file("logs/b", format_day(11));
    project.run_preheat("ingest copy.toml").assert_exit_code(0);
}

#[test]
fn password_inside_another_url_parameter_is_rejected() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(1, &redis.get_url());
    let job = project.read_file("job.toml");
    for url in [
        "postgres://127.0.0.1:1/shop?user=app;password=hunter2",
        "postgres://127.0.0.1:1/?dbname=shop?password=hunter2",
        "host=127.0.0.1 port=1 dbname=shop;Password=hunter2",
        "app@tcp(127.0.0.1:1)/shop;password=hunter2",
    ] {
        project.write_file("job.toml", job.replace("${DATABASE_URL}", url));
        let output = project.run_subcommand("load").assert_exit_code(2);
        output.assert_output_contains("`password=` inside another value");
    }
}

#[test]
fn fifo_is_read_only_when_named() {
    let project = TestProject::new();
    project.write_file("logs/a", format_log_line(0, "/p/1"));
    capture_stdout(project.build_command("mkfifo").arg("logs/pipe"));
    let output = project.run_subcommand("ingest").assert_exit_code(3).assert_output_contains("not a regular file");
    assert_eq!(output.parse_json()["ingest"]["events"], 1);

    let path = project.get_path("logs/pipe");
    std::thread::spawn(move || std::fs::write(path, format_log_line(1, "/p/2")));
    assert_eq!(project.run_successfully("ingest logs/pipe")["events"], 1);
    project.run_subcommand("ingest logs/pipe").assert_exit_code(1).assert_output_contains("no process opened it");
}

pub const S3_RESUME_MESSAGE: &str = "resuming an interrupted download";

#[test]
fn interrupted_s3_download_is_resumed_and_unsupported_key_is_reported() {
    let mut project = TestProject::new();
    let content = (0..2000).map(|second| format_log_line(second, "/p/1")).collect();
    let send_body = |stream: &mut TcpStream, body: &[u8]| stream.write_all(&body[..body.len().min(30_000)]);
    S3Mock { keys: &["logs//b", "logs/a"], content, send_body }.start(&mut project);
    let output = project.run_subcommand("ingest s3://shop/logs/ -v").assert_exit_code(3);
    assert_eq!(output.parse_json()["ingest"]["events"], 2000);
    output.assert_output_contains("s3://shop/logs//b was not read").assert_output_contains(S3_RESUME_MESSAGE);
}
