//! Operation under a scheduler: quiet runs, logging, hooks, metrics, `status`, `audit` and `watch`.

use std::time::Duration;

use serde_json::Value;

use crate::support::*;

/// The Unix time that `format_log_line` counts from.
const LOG_START_EPOCH_SECONDS: i64 = 1_772_323_200;

/// A verified entry has about an hour to live, and an unverified entry far less.
const VERIFIED_TTL_THRESHOLD_SECONDS: i64 = 3000;

fn format_current_log_line(target: &str) -> String {
    format_log_line(chrono::Utc::now().timestamp() - LOG_START_EPOCH_SECONDS, target)
}

#[track_caller]
fn wait_for_verified_products(redis: &RedisServer, expected_count: usize) {
    wait_until("the products are loaded and verified", || {
        let products = redis.list_products();
        products.iter().filter(|product| product.ttl_seconds > VERIFIED_TTL_THRESHOLD_SECONDS).count() == expected_count
    });
}

#[track_caller]
fn wait_for_verified_key(redis: &RedisServer, key: &str) {
    wait_until(&format!("{key} is loaded and verified"), || redis.get_ttl(key) > VERIFIED_TTL_THRESHOLD_SECONDS);
}

/// Each hook saves its standard input to `NAME.json`, and writes to its standard output.
fn add_recording_hooks(project: &TestProject) {
    let hooks = ["before", "after", "on_failure"]
        .map(|name| format!("{name} = ['sh', '-c', 'cat > {name}.json; echo hook output']\n"));
    project.edit_job("[logs]", &format!("[hooks]\n{}[logs]", hooks.concat()));
}

fn read_hook_input(project: &TestProject, hook_name: &str) -> Value {
    serde_json::from_str(&project.read_file(&format!("{hook_name}.json"))).unwrap()
}

#[test]
fn quiet_run_in_empty_environment_prints_nothing() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    project.append_to_file("logs/a", "junk\n".to_owned() + &format_log_line(9, "/p/1").repeat(50));
    let mut command = project.build_command(PREHEAT_BINARY);
    command.env_clear().envs(project.env.clone()).current_dir("/");
    command.args(["run", "--quiet"]).arg(project.get_path("job.toml"));
    let output = Process::start(&mut command).wait_for_output().assert_exit_code(0);
    assert_eq!(output.stdout, "");
    assert_eq!(output.stderr, "");
    assert_eq!(redis.list_products().len(), 5);
}

#[test]
fn verbose_flag_logs_each_stage_with_timestamp() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    let output = project.run_subcommand("run -v --quiet").assert_exit_code(0);
    assert_eq!(output.parse_json()["load"]["written"], 5);
    for stage in ["ingest", "rank", "load"] {
        assert!(output.stderr.contains(&format!("stage finished stage=\"{stage}\"")), "{}", output.stderr);
    }
    for line in output.stderr.lines() {
        let (timestamp, event) = line.split_once(' ').unwrap();
        assert!(chrono::DateTime::parse_from_rfc3339(timestamp).is_ok(), "{line}");
        assert!(!event.starts_with("DEBUG"), "{line}");
    }
    project
        .run_subcommand("ingest --verbose --verbose")
        .assert_output_contains("DEBUG preheat::pipeline: run recorded");
}

#[test]
fn rust_log_selects_events_by_module() {
    let mut project = TestProject::create_shop(5, "");
    project.env.push(("RUST_LOG", "preheat::pipeline::stages=info".into()));
    project.run_subcommand("ingest").assert_output_contains("stage started").assert_output_excludes("run started");
}

#[test]
fn trace_log_excludes_secrets_row_values_and_dependency_events() {
    let redis = RedisServer::start("requirepass secret-password");
    let mut project = TestProject::create_shop(5, &format!("redis://:secret-password@127.0.0.1:{}", redis.port));
    project.env.push(("RUST_LOG", "trace".into()));
    project.execute_sqlite("UPDATE product SET name = 'secret-row-value'");
    project.append_to_file("logs/a", format_log_line(9, "/p/1?token=secret-token"));
    project.edit_job("[logs]", "[hooks]\nafter = ['true', 'secret-argument']\n[logs]");
    for command in ["run", "audit", "status"] {
        let output = project.run_subcommand(&format!("{command} --quiet")).assert_exit_code(0);
        assert!(!output.stderr.contains("secret-"), "{}", output.stderr);
        for line in output.stderr.lines() {
            assert!(line.contains(" preheat::"), "{line}");
        }
        if command == "run" {
            assert_eq!(output.parse_json()["load"]["written"], 5);
            output.assert_output_contains("hook finished");
        }
    }
}

#[test]
fn log_escapes_control_characters() {
    let project = TestProject::create_shop(5, "");
    project.write_file("logs/b\x1b[2J\nforged", format_log_line(9, "/p/1"));
    let output = project.run_subcommand("ingest -vvv").assert_exit_code(0).assert_output_contains("stage finished");
    assert_eq!(output.parse_json()["ingest"]["events"], 1);
    assert!(!output.stderr.contains('\x1b'), "{:?}", output.stderr);
    assert!(!output.stderr.contains("\nforged"), "{:?}", output.stderr);
}

#[test]
fn successful_run_calls_before_and_after_hooks() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    add_recording_hooks(&project);
    project.run_successfully("run");
    assert_eq!(read_hook_input(&project, "before")["outcome"], "running");
    assert_eq!(read_hook_input(&project, "after")["load"]["written"], 5);
    assert!(!project.get_path("on_failure.json").exists());
}

#[test]
fn failed_before_hook_prevents_load_and_calls_failure_hook() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    add_recording_hooks(&project);
    project.edit_job("cat > before.json", "exit 9");
    project.run_subcommand("run").assert_exit_code(1).assert_output_contains("the `before` hook");
    assert_eq!(redis.count_keys(), 0);
    assert_eq!(read_hook_input(&project, "on_failure")["outcome"], "failed");
    assert!(!project.get_path("after.json").exists());
}

#[test]
fn status_counts_cached_ids() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    project.run_successfully("load");
    redis.execute_command("DEL product:1");
    assert_eq!(project.run_successfully("status")["caches"][0]["in_redis"], 4);
}

#[test]
fn failed_load_is_reported_by_hook_status_and_metrics() {
    let mut redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    project.edit_job("[logs]", "metrics = 'out/shop.prom'\n[logs]");
    add_recording_hooks(&project);
    project.add_settings("[load]", "retry = '0s'").run_successfully("run");
    redis.stop();

    project.run_subcommand("load").assert_exit_code(1);
    assert!(project.read_file("on_failure.json").contains("refused"));
    project.run_subcommand("status").assert_exit_code(3).assert_output_contains("ended as: failed");
    let metrics = project.read_file("out/shop.prom");
    for expected in [
        r#"preheat_load_keys{name="job",outcome="written"} 5"#,
        r#"preheat_last_run_exit_code{name="job",command="load"} 1"#,
        r#"preheat_last_success_timestamp_seconds{name="job",stage="load"}"#,
        r#"preheat_load_coverage{name="job"} 1"#,
    ] {
        assert!(metrics.contains(expected), "no `{expected}` in:\n{metrics}");
    }
}

/// Fails when a stage's report gains a member that the run record or the `outcome` label lacks.
#[test]
fn run_record_and_metrics_contain_every_reported_count() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    project.edit_job("[logs]", "metrics = 'shop.prom'\n[logs]");
    project.append_to_file("logs/a", "junk\n".to_owned() + &format_log_line(9, "/p/1").repeat(50));
    let mut result = project.run_successfully("run");

    let stored: Value =
        serde_json::from_str(&project.query_rows("SELECT counts FROM runs WHERE command = 'run'")[0]).unwrap();
    for stage in ["ingest", "rank", "load"] {
        let expected = result[stage].as_object_mut().unwrap();
        expected.retain(|name, _| !["examples", "attention", "notes", "big_keys"].contains(&name.as_str()));
        assert_eq!(stored[stage], result[stage]);
    }
    let metrics = project.read_file("shop.prom");
    for outcome in LOAD_OUTCOMES.split(' ') {
        let expected = format!("preheat_load_keys{{name=\"job\",outcome=\"{outcome}\"}} {}\n", result["load"][outcome]);
        assert!(metrics.contains(&expected), "no `{expected}` in:\n{metrics}");
    }
}

#[test]
fn audit_reports_and_repairs_stale_entries() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    project.add_settings("[[cache]]", "value = { until = '{deadline|unix_ms}', data = '{row}' }");
    project.run_successfully("load");
    assert_eq!(project.run_successfully("audit")["present"], 5);

    project.execute_sqlite("UPDATE product SET name = 'hunter2' WHERE id = 1; DELETE FROM product WHERE id = 2");
    project
        .run_subcommand("audit")
        .assert_exit_code(3)
        .assert_output_contains("`data.name` has another value")
        .assert_output_contains("the row is gone")
        .assert_output_excludes("hunter2");
    assert_eq!(project.run_successfully("audit --repair")["repaired"], 2);
    assert_eq!(redis.list_products().len(), 3);
}

#[test]
fn watch_reloads_after_flush_and_restart_without_blocking_runs() {
    let mut redis = RedisServer::start("");
    let project = TestProject::create_shop(500, &redis.get_url());
    let watcher = project.start_subcommand("watch");
    wait_for_verified_products(&redis, 500);

    redis.execute_command("FLUSHALL");
    wait_for_verified_products(&redis, 500);

    redis.stop();
    std::thread::sleep(Duration::from_secs(1));
    redis.restart();
    wait_for_verified_products(&redis, 500);

    assert_eq!(project.run_successfully("run")["load"]["renewed"], 500);
    watcher.send_signal(Signal::TERM);
    watcher.wait_for_output().assert_exit_code(0).assert_output_contains("backing_off").assert_output_contains("fault");
}

#[test]
fn watch_reloads_only_flushed_master() {
    let [intact_node, flushed_node, _third_node] = RedisServer::start_cluster();
    let project = TestProject::create_shop(300, &intact_node.get_url());
    project.run_successfully("load");
    let flushed_key_count = flushed_node.list_products().len();
    let deleted_id = intact_node.list_products()[0].id;
    intact_node.execute_command(&format!("DEL product:{deleted_id}"));
    flushed_node.execute_command("FLUSHALL");

    let _watcher = project.start_subcommand("watch");
    wait_for_verified_products(&flushed_node, flushed_key_count);
    assert_eq!(intact_node.get_text(&format!("product:{deleted_id}")), None);
}

#[test]
fn watch_loads_spiking_ids_across_rotation_and_outage_and_ignores_scan() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    project.execute_sqlite(
        "WITH RECURSIVE n(id) AS (SELECT 4 UNION ALL SELECT id + 1 FROM n WHERE id < 5000)
         INSERT INTO product SELECT id, '' FROM n",
    );
    project.run_successfully("load");
    let _watcher = project.start_subcommand("watch");
    let scan_lines: String = (100..5000).map(|id| format_current_log_line(&format!("/p/{id}"))).collect();
    project.append_to_file("logs/live", scan_lines + &format_current_log_line("/p/50").repeat(2000));
    wait_for_verified_key(&redis, "product:50");

    // The second spike spans a log rotation, and occurs while the table is unavailable.
    project.execute_sqlite("ALTER TABLE product RENAME TO renamed_product");
    project.append_to_file("logs/live", format_current_log_line("/p/51").repeat(60));
    std::fs::rename(project.get_path("logs/live"), project.get_path("logs/live.1")).unwrap();
    project.append_to_file("logs/live", format_current_log_line("/p/51").repeat(60));
    std::thread::sleep(Duration::from_secs(2));
    project.execute_sqlite("ALTER TABLE renamed_product RENAME TO product");
    wait_for_verified_key(&redis, "product:51");

    assert_eq!(redis.list_products().len(), 5);
    assert_eq!(project.run_successfully("ingest")["events"], 7020);
}
