//! The metrics file and the shipped alert rules, in `promtool`.

use std::fs::File;

use serde_json::{Value, json};

use crate::support::*;

const RULES_PATH: &str = "jobs/schedules/alerts.yaml";

/// Runs a job that writes `shop.prom`.
fn create_project_with_metrics() -> TestProject {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    project.edit_job("[logs]", "metrics = 'shop.prom'\n[logs]").run_successfully("run");
    project
}

#[test]
#[ignore = "make test-clients"]
fn promtool_accepts_metrics_and_alert_rules() {
    let project = create_project_with_metrics();
    let metrics_file = File::open(project.get_path("shop.prom")).unwrap();
    capture_stdout(project.build_command("promtool").args(["check", "metrics"]).stdin(metrics_file));

    let rules_path = get_repository_path(RULES_PATH);
    let output = capture_stdout(project.build_command("promtool").args(["check", "rules"]).arg(rules_path));
    assert!(output.contains("6 rules"), "{output}");
}

/// Repeats a line of the metrics file each hour. The series of the load stage end after hour 30, and the others go on.
fn build_input_series(line: &str) -> Value {
    let (series, value) = line.rsplit_once(' ').unwrap();
    let hour_count = if series.contains(r#"stage="load""#) { 30 } else { 60 };
    json!({ "series": series, "values": format!("{value}+0x{hour_count}") })
}

#[test]
#[ignore = "make test-clients"]
fn absent_alert_fires_26_hours_after_load_metric_disappears() {
    let project = create_project_with_metrics();
    let metrics = project.read_file("shop.prom");
    let input_series: Vec<_> = metrics.lines().filter(|line| !line.starts_with('#')).map(build_input_series).collect();
    let alert = json!({
        "exp_labels": { "severity": "page" },
        "exp_annotations": { "summary": "No job reports a completed load" },
    });
    let alert_tests = json!([
        { "alertname": "PreheatMetricsAbsent", "eval_time": "30h", "exp_alerts": [] },
        { "alertname": "PreheatMetricsAbsent", "eval_time": "56h", "exp_alerts": [] },
        { "alertname": "PreheatMetricsAbsent", "eval_time": "57h", "exp_alerts": [alert] },
    ]);
    let test_file = json!({
        "rule_files": [get_repository_path(RULES_PATH)],
        "evaluation_interval": "1h",
        "tests": [{ "interval": "1h", "input_series": input_series, "alert_rule_test": alert_tests }],
    });
    project.write_file("alert_tests.yaml", test_file.to_string());
    capture_stdout(project.build_command("promtool").args(["test", "rules", "alert_tests.yaml"]));
}
