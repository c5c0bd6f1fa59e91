//! `init --redis`, and what `check` says about keys that are not the job's.

use redis::Commands;

use crate::support::*;

const ENTRY_COUNT: i64 = 12;
/// The application is never contacted.
const APPLICATION_URL: &str = "http://127.0.0.1:9";

/// Product 3 is named `name-3`, costs 3.5 and is active.
fn create_project(redis: &RedisServer) -> TestProject {
    let mut project = TestProject::create_shop(30, &redis.get_url());
    project.env.push(("APPLICATION_URL", APPLICATION_URL.into()));
    project.execute_sqlite(
        "ALTER TABLE product ADD unit_price; ALTER TABLE product ADD active; ALTER TABLE product ADD password;
         UPDATE product SET name = 'name-' || id, unit_price = id + 0.5, active = id % 2, password = 'hunter2'",
    );
    project
}

/// Replaces `ID` in both arguments, and `ACTIVE` in `value`. The TTL is 10 minutes.
fn write_entries(redis: &RedisServer, key: &str, value: &str) {
    let mut connection = redis.connect();
    for id in 1..=ENTRY_COUNT {
        let value = value.replace("ID", &id.to_string()).replace("ACTIVE", &(id % 2 == 1).to_string());
        let () = connection.set_ex(key.replace("ID", &id.to_string()), value, 600).unwrap();
    }
}

fn run_init(project: &TestProject) -> Output {
    std::fs::remove_file(project.get_path("job.toml")).unwrap();
    project.run_preheat("init logs/a --database sqlite:shop.db --redis '${REDIS_URL}' -o job.toml").assert_exit_code(0)
}

#[track_caller]
fn assert_job_contains(project: &TestProject, expected_texts: &[&str]) {
    let job = project.read_file("job.toml");
    for expected in expected_texts {
        assert!(job.contains(expected), "expected `{expected}` in:\n{job}");
    }
    assert!(!job.contains("hunter2"), "{job}");
}

#[track_caller]
fn assert_job_builds_application_entries(project: &TestProject) {
    let report = project.run_subcommand("check").parse_json();
    assert_eq!(report["check"]["caches"]["p"]["identical"], ENTRY_COUNT, "{report}\n{}", project.read_file("job.toml"));
}

#[test]
fn init_infers_key_ttl_members_and_casts() {
    let redis = RedisServer::start("");
    let project = create_project(&redis);
    let expiry_ms = chrono::Utc::now().timestamp_millis() + 600_000;
    let value = format!(
        r#"{{"value":{{"id":"ID","title":"name-ID","unitPrice":ID.50,"active":ACTIVE}},"expires":{expiry_ms}}}"#
    );
    write_entries(&redis, "{shop}:item:ID:v2", &value);
    write_entries(&redis, "user:ID", r#"{"id":ID,"name":"user-ID"}"#);
    let change_count = redis.get_info_field("rdb_changes_since_last_save");
    run_init(&project);
    assert_job_contains(
        &project,
        &[
            r#"key = "{{shop}}:item:{id}:v2""#,
            r#"ttl = "10m""#,
            "{active|bool}",
            "SELECT id, name, unit_price, active FROM",
        ],
    );
    assert_job_builds_application_entries(&project);
    assert_eq!(redis.get_info_field("rdb_changes_since_last_save"), change_count);
}

#[test]
fn init_infers_pickle_with_decimals() {
    let redis = RedisServer::start("");
    let project = create_project(&redis);
    for id in 1..=ENTRY_COUNT {
        let price = format!("{id}.50");
        let pickled = [
            &b"\x80\x04}(\x8c\x02idK"[..],
            &[id as u8],
            b"\x8c\x0aunit_pricecdecimal\nDecimal\n\x8c",
            &[price.len() as u8],
            price.as_bytes(),
            b"\x85Ru.",
        ];
        let () = redis.connect().set(format!(":1:product:{id}"), pickled.concat()).unwrap();
    }
    run_init(&project);
    assert_job_contains(&project, &[r#"key = ":1:product:{id}""#, r#"encoding = "pickle""#, "{unit_price|decimal:2}"]);
    assert_job_builds_application_entries(&project);
}

#[test]
fn init_merges_routes_with_same_keys_and_disables_unknown_route() {
    let redis = RedisServer::start("");
    let project = create_project(&redis);
    for id in 1..=30 {
        project.append_to_file("logs/a", format_log_line(id, &format!("/api/item?sku={id}")));
        project.append_to_file("logs/a", format_log_line(id, &format!("/search?q=term-{id}")));
    }
    write_entries(&redis, "product:ID", r#"{"id":ID,"name":"name-ID"}"#);
    run_init(&project);
    assert_job_contains(&project, &[r#"["GET /p/{id:int}", "GET /api/item?sku={id:int}"]"#, r#"# name = "search""#]);
    redis.execute_command("FLUSHALL");
    project.run_successfully("run");
    assert_eq!(redis.get_text("product:1").unwrap(), r#"{"id":1,"name":"name-1"}"#);
}

#[test]
fn init_disables_sql_that_lacks_a_member() {
    let redis = RedisServer::start("");
    let project = create_project(&redis);
    write_entries(&redis, "product:ID", r#"{"id":ID,"name":"name-ID","owner":"hunter2-ID"}"#);
    run_init(&project).assert_output_contains("no column matches `owner`");
    assert_job_contains(&project, &["# sql = "]);
}

#[test]
fn init_writes_replay_and_check_explains_why() {
    let cases = [
        ("page.0123456789abcdef0123456789abcdef.ID", "<html>", "", "contain hashes"),
        ("product:ID", r#"O:7:"Product":1:{s:2:"id";i:ID;}"#, "", "are objects"),
        ("product:ID", r#"{"id":ID,"name":"name-ID"}"#, "SADD conj:product:all product:1 product:2", "through tags"),
    ];
    for (key, value, command, expected_reason) in cases {
        let redis = RedisServer::start("");
        let project = create_project(&redis);
        write_entries(&redis, key, value);
        if !command.is_empty() {
            redis.execute_command(command);
        }
        let output = project.run_subcommand("check").assert_output_contains(expected_reason);
        assert_ne!(output.assert_output_contains("with `replay` instead").exit_code, 0);

        run_init(&project).assert_output_contains(expected_reason);
        assert_job_contains(&project, &["replay = {", "GET /{path:path}"]);
        assert!(!project.read_file("job.toml").contains("sql = "));
        project.run_subcommand("check").assert_exit_code(0).assert_output_contains(expected_reason);
    }
}

#[test]
fn init_reports_missing_table_and_missing_entries() {
    let redis = RedisServer::start("");
    let project = create_project(&redis);
    project.execute_sqlite("DELETE FROM product");
    run_init(&project).assert_output_contains("no table was found").assert_output_contains("no entry for its ids");
}

#[test]
fn check_proposes_no_key_of_another_cache() {
    let redis = RedisServer::start("");
    let project = create_project(&redis);
    project.append_to_file(
        "job.toml",
        "[[cache]]\nname = 'title'\nmatch = 'GET /p/{id:int}'\nkey = 'title:{id}'\nvalue = '{name}'\nttl = '1h'\n\
         sql = 'SELECT id, name FROM product WHERE id IN (:id)'",
    );
    write_entries(&redis, "title:ID", "name-ID");
    write_entries(&redis, "user:ID", r#"{"id":ID,"name":"user-ID"}"#);
    write_entries(&redis, "product:ID:reviews", "[]");
    project.run_subcommand("check").assert_exit_code(3).assert_output_excludes("spelled");

    write_entries(&redis, "item/ID/json", r#"{"id":ID,"name":"name-ID"}"#);
    project.run_subcommand("check").assert_output_contains("keys spelled `item/{…}/json`");
}

#[test]
fn check_warns_about_empty_comparison_and_full_redis() {
    let redis = RedisServer::start("maxmemory 100kb");
    let report = create_project(&redis).run_subcommand("check").assert_exit_code(3).parse_json();
    for text in ["nothing was compared", "0 B is available"] {
        let findings = report["check"]["findings"].as_array().unwrap();
        let finding = findings.iter().find(|finding| finding["message"].as_str().unwrap().contains(text));
        assert_eq!(finding.unwrap_or_else(|| panic!("no `{text}` in {report}"))["level"], "warning");
    }
}

#[test]
fn check_and_explain_handle_replayed_cache_beside_loaded_one() {
    let redis = RedisServer::start("");
    let project = create_project(&redis);
    project.append_to_file(
        "job.toml",
        "[[cache]]\nname = 'page'\nmatch = '/p/{id}'\nreplay = { url = '${APPLICATION_URL}' }",
    );
    write_entries(&redis, "product:ID", r#"{"id":ID,"name":"name-ID"}"#);
    project
        .run_subcommand("check")
        .assert_output_contains("12 of them the same as ours")
        .assert_output_contains("the logs have URLs to replay");
    super::explain_request(&project, "/p/7?token=hunter2", "--values")
        .assert_output_contains("GET /p/7\n")
        .assert_output_excludes("hunter2");
}
