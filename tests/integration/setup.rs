//! `init`, `explain`, `check` and `sample`.

mod inference;
mod variables;

use crate::support::*;

fn assert_init_generates_loadable_job(database_url: &str) {
    let redis = RedisServer::start("");
    let mut project = TestProject::create_shop(60, &redis.get_url());
    project.env.push(("DATABASE_URL", database_url.into()));
    std::fs::remove_file(project.get_path("job.toml")).unwrap();

    project.run_preheat(&format!("init logs/a --database {database_url} -o job.toml")).assert_exit_code(0);

    let job = project.read_file("job.toml");
    assert!(job.contains("SELECT id, name FROM product WHERE id IN (:id)"), "{job}");
    assert!(!job.contains("hunter2"), "{job}");
    let written_count = project.run_successfully("run")["load"]["written"].as_u64().unwrap();
    assert!(written_count > 10, "{written_count}");
    assert_eq!(redis.get_text("p:1").unwrap(), r#"{"id":1,"name":"v0"}"#);
}

fn explain_request(project: &TestProject, target: &str, options: &str) -> Output {
    project.run_preheat(&format!("explain job.toml '{}' {options}", format_log_line(0, target))).assert_exit_code(0)
}

/// Writes 25 entries that have a text id and an extra member.
fn write_incompatible_entries(redis: &RedisServer) {
    for id in 1..=25 {
        redis
            .execute_command(&format!(r#"SET product:{id} '{{"id":"{id}","name":"v0","password":"hunter2"}}' EX 300"#));
    }
}

#[test]
fn init_generates_loadable_job_for_sqlite() {
    assert_init_generates_loadable_job("sqlite:shop.db");
}

#[test]
fn init_generates_loadable_job_for_mysql_and_postgres() {
    for database in DatabaseServer::start_mysql_and_postgres() {
        database.add_products(60);
        assert_init_generates_loadable_job(&database.get_url());
    }
}

#[test]
fn init_does_not_overwrite_existing_file() {
    let project = TestProject::new();
    project.write_file("logs/a", format_log_line(0, "/p/1"));
    project.run_preheat("init logs/a -o job.toml").assert_exit_code(1).assert_output_contains("exists");
    assert_eq!(project.read_file("job.toml"), DEFAULT_JOB);
}

#[test]
fn init_infers_slug_route_and_ignores_assets() {
    let project = TestProject::new();
    for second in 0..20 {
        project.append_to_file("web", format_log_line(second, &format!("/wiki/page-{second}")));
        project.append_to_file("web", format_log_line(second, "/app.js"));
    }
    project
        .run_preheat("init web")
        .assert_exit_code(0)
        .assert_output_contains(r#"match = ["GET /wiki/{id}"]"#)
        .assert_output_excludes("app.js");
}

#[test]
fn init_infers_id_column_for_logs_without_paths() {
    let project = TestProject::new();
    project.write_file("clicks.csv", "user_id,sku,clicked_at\n9,12,2026-03-01 10:00\n");
    let output = project.run_preheat("init clicks.csv").assert_exit_code(0).assert_output_contains("sku:int");
    project.write_file("job.toml", output.stdout);
    assert_eq!(project.run_successfully("ingest")["matched"]["sku"], 1);
}

#[test]
fn explain_prints_key_ttl_and_sql_but_no_values_or_secrets() {
    explain_request(&TestProject::create_shop(9, ""), "/p/007?token=hunter2", "")
        .assert_output_contains("product:7")
        .assert_output_contains("54m to 1h")
        .assert_output_contains("SELECT id")
        .assert_output_excludes("v0")
        .assert_output_excludes("hunter2");
}

#[test]
fn explain_prints_value_on_request() {
    explain_request(&TestProject::create_shop(9, ""), "/p/7", "--values")
        .assert_output_contains(r#"{"id":7,"name":"v0"}"#);
}

#[test]
fn explain_prints_reason_for_route_mismatch() {
    explain_request(&TestProject::create_shop(9, ""), "/p/7abc", "").assert_output_contains("a segment does not fit");
}

#[test]
fn check_reports_incompatible_entries_without_writing() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(40, &redis.get_url());
    write_incompatible_entries(&redis);
    let change_count = redis.get_info_field("rdb_changes_since_last_save");
    project
        .run_subcommand("check")
        .assert_exit_code(1)
        .assert_output_contains("25 of 40 sampled keys")
        .assert_output_contains("`password` is missing from ours (25)")
        .assert_output_contains("`id` is number in ours and text")
        .assert_output_contains("`ttl` is 1h")
        .assert_output_excludes("hunter2");
    assert_eq!(redis.get_info_field("rdb_changes_since_last_save"), change_count);
}

#[test]
fn load_aborts_until_entries_are_compatible() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(40, &redis.get_url());
    write_incompatible_entries(&redis);
    project
        .run_subcommand("load")
        .assert_exit_code(1)
        .assert_output_contains("Nothing was written")
        .assert_output_excludes("hunter2");
    assert_eq!(redis.count_keys(), 25);

    project.edit_job("id, name", "CAST(id AS TEXT) AS id, name, 'x' AS password");
    assert_eq!(project.run_successfully("load")["written"], 15);
}

#[test]
fn check_detects_other_key_prefix() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(40, &redis.get_url());
    for id in 1..=9 {
        redis.execute_command(&format!("SET :1:product:{id} x"));
    }
    project
        .run_subcommand("check")
        .assert_exit_code(3)
        .assert_output_contains("9 of these ids have keys spelled `:1:product:{…}`");
}

#[test]
fn check_detects_other_redis_database() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(40, &redis.get_url());
    for id in 1..=9 {
        redis.execute_command(&format!("SET product:{id} x"));
        redis.execute_command(&format!("MOVE product:{id} 2"));
    }
    project
        .run_subcommand("check")
        .assert_exit_code(3)
        .assert_output_contains("9 of these keys are in Redis database 2");
}

#[test]
fn check_detects_full_table_scan() {
    const WARNING: &str = "would scan a whole table";
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(40, &redis.get_url());
    project
        .run_subcommand("check")
        .assert_output_contains("40 of the 40 hottest ids have a row")
        .assert_output_excludes(WARNING);
    project.edit_job("WHERE id", "WHERE id + 0");
    project.run_subcommand("check").assert_exit_code(3).assert_output_contains(WARNING);
}

#[test]
fn check_detects_ttl_that_expires_before_peak() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(40, &redis.get_url());
    project.edit_job("\"1h\"", "'1s'");
    project.run_subcommand("check").assert_exit_code(3).assert_output_contains("expire before the daily peak at 00:00");
}

#[test]
fn check_samples_ids_from_logs_when_there_is_no_plan() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(40, &redis.get_url());
    std::fs::remove_dir_all(project.get_path("store")).unwrap();
    project
        .run_subcommand("check")
        .assert_output_contains("there is no plan yet")
        .assert_output_contains("40 of the 40 hottest ids have a row");
}

#[test]
fn sample_output_is_determined_by_seed() {
    let project = TestProject::new();
    let generate_log = |seed: u32| {
        let arguments = format!("sample shop --lines 200 --days 1 --ids 50 --end 2026-03-01 --seed {seed}");
        project.run_preheat(&arguments).assert_exit_code(0);
        project.read_file("shop/logs/access.log")
    };
    let log = generate_log(1);
    assert_eq!(log.lines().count(), 200);
    assert_eq!(generate_log(1), log);
    assert_ne!(generate_log(2), log);
}

#[test]
fn sample_rejects_directory_with_other_files() {
    let project = TestProject::new();
    project.write_file("logs/a", "existing");
    project.run_preheat("sample .").assert_exit_code(1).assert_output_contains("contains other files");
    assert_eq!(project.read_file("logs/a"), "existing");
}
