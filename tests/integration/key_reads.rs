//! Loaded keys that the application does not read are reported.

use std::time::Duration;

use crate::support::*;

/// Logs 25 requests for product 1, after Redis's one-second clock has clearly passed the end of the last load.
fn log_requests_after_load(project: &TestProject, file_name: &str) {
    std::thread::sleep(Duration::from_millis(4500));
    let second = chrono::Utc::now().timestamp() - LOG_START_UNIX_SECONDS;
    project.write_file(file_name, format_log_line(second, "/p/1").repeat(25));
}

#[test]
fn status_reports_keys_that_are_requested_but_not_read() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    project.run_preheat("load job.toml").assert_exit_code(0).assert_output_contains("100.0% of the plan is loaded");

    log_requests_after_load(&project, "logs/b");
    let summary = "none of the last load's 3 hottest keys has been read";
    project.run_preheat("status job.toml").assert_exit_code(0).assert_output_contains(summary);
    project.run_successfully("ingest");
    project.run_subcommand("status").assert_exit_code(3).assert_output_contains(summary);
    redis.get_text("product:1");
    project.run_preheat("status job.toml").assert_exit_code(0).assert_output_excludes(summary);
}

#[test]
fn run_reports_unread_keys_although_its_load_touches_them() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    project.run_successfully("load");
    log_requests_after_load(&project, "logs/b");
    project.run_subcommand("run").assert_exit_code(3).assert_output_contains("at least 25 requests");
}

#[test]
fn under_lfu_only_zero_frequency_is_unread() {
    let redis = RedisServer::start("");
    redis.execute_command("CONFIG SET maxmemory-policy allkeys-lfu");
    let project = TestProject::create_shop(1, &redis.get_url());
    project.run_successfully("load");
    log_requests_after_load(&project, "logs/b");
    project.run_successfully("ingest");
    project.run_successfully("status");

    // Sets the counter that several idle minutes would leave.
    let dump: Vec<u8> = redis.query_command("DUMP product:1");
    let mut restore = redis::cmd("RESTORE");
    restore.arg("product:1").arg(0).arg(dump).arg(&["REPLACE", "FREQ", "0"]).exec(&mut redis.connect()).unwrap();
    project.run_subcommand("status").assert_exit_code(3).assert_output_contains("at least 25 requests");
}
