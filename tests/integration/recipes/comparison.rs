//! Typed values, and the comparison of values that contain a time, in `check` and `audit`.

use crate::support::databases::DatabaseServer;
use crate::support::*;

/// Declines product 3. `expires` comes from the request, and `written` from the command's own clock.
const ENCODER_SCRIPT: &str = r#"
import json, sys, time
def encode(item):
    value = {"expires": item["deadline_ms"], "written": int(time.time()), "name": item["row"]["name"]}
    return None if item["row"]["id"] == 3 else {"text": json.dumps(value), "base64": None}
for line in sys.stdin:
    print(json.dumps([encode(item) for item in json.loads(line)]), flush=True)
"#;

/// Changes product 1, and expects `audit --repair` to unlink only its entry.
fn assert_audit_repairs_only_changed_row(project: &TestProject, redis: &RedisServer) {
    project.execute_sqlite("UPDATE product SET name = 'v1' WHERE id = 1");
    assert_eq!(project.run_successfully("audit --repair")["examples"], serde_json::json!([["product", "1"]]));
    assert_eq!(redis.get_text("product:1"), None);
    assert_eq!(redis.list_products().len(), 2);
}

#[test]
fn audit_ignores_only_time_within_text() {
    for template in ["{deadline|unix}:{name}", r#"{{"until": "{deadline}", "data": {row|to_json}}}"#] {
        let redis = RedisServer::start("");
        let project = TestProject::create_shop(3, &redis.get_url());
        project.add_settings("[[cache]]", &format!("value = '{template}'")).run_successfully("load");
        assert_audit_repairs_only_changed_row(&project, &redis);
    }
}

#[test]
fn audit_keeps_command_entries_with_time_and_declined_entries() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    project.write_file("encode.py", ENCODER_SCRIPT);
    project.add_settings("[[cache]]", "command = ['python3', 'encode.py']").run_successfully("load");
    redis.execute_command("SET product:3 from-the-application");
    assert_audit_repairs_only_changed_row(&project, &redis);
}

#[test]
fn check_ignores_time_within_application_entry() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(2, &redis.get_url());
    project.add_settings("[[cache]]", "value = '{deadline|unix}:{name}'");
    redis.execute_command("MSET product:1 1700000000:v0 product:2 1700000000:other");
    assert_eq!(project.run_subcommand("check").parse_json()["check"]["caches"]["product"]["identical"], 1);
}

#[test]
fn column_types_are_pickled_as_python_objects() {
    let script = "import pickle; print(pickle.load(open('entry', 'rb')))";
    let expected = "{'id': 1, 'price': Decimal('39.90'), 'day': datetime.date(2026, 3, 1), \
                    'updated': datetime.datetime(2026, 3, 1, 10, 0, 7), 'opens': datetime.time(9, 30)";
    for database in DatabaseServer::start_mysql_and_postgres() {
        let redis = RedisServer::start("");
        let datetime_type = if database.is_postgres { "TIMESTAMP" } else { "DATETIME" };
        database.open_session()(&format!(
            "CREATE TABLE product (id INT, price DECIMAL(6,2), day DATE, updated {datetime_type}, opens TIME);
             INSERT INTO product VALUES (1, 39.9, '2026-03-01', '2026-03-01 10:00:07', '09:30')"
        ));
        let mut project = TestProject::create_shop(1, &redis.get_url());
        project.env.push(("DATABASE_URL", database.get_url()));
        let columns =
            if database.is_postgres { "*, CAST(md5('') AS uuid) AS token, NOW() - NOW() AS age" } else { "*" };
        project.edit_job("id, name", columns).add_settings("[[cache]]", "encoding = 'pickle'").run_successfully("load");
        project.write_file("entry", redis.query_command::<Vec<u8>>("GET product:1"));
        let suffix = match database.is_postgres {
            true => ", 'token': UUID('d41d8cd9-8f00-b204-e980-0998ecf8427e'), 'age': datetime.timedelta(0)",
            false => "",
        };
        let actual = capture_stdout(project.build_command("python3").args(["-c", script]));
        assert_eq!(actual.trim(), format!("{expected}{suffix}}}"));
    }
}

/// The first values of 70 ids exceed what an audit retains, so it confirms them before it compares the others.
#[test]
fn audit_repairs_nothing_if_later_entries_have_other_shape() {
    let script = r#"
import json, sys
wide_ids = {*range(1, 21), *range(100, 150)}
def encode(row):
    body = "x" * (1_000_000 if row["id"] in wide_ids else 1)
    wide_ids.discard(row["id"])
    return {"text": json.dumps({"name": row["name"], "body": body})}
for line in sys.stdin:
    print(json.dumps([encode(item["row"]) for item in json.loads(line)]), flush=True)
"#;
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(200, &redis.get_url());
    project.write_file("encode.py", script);
    project.add_settings("[[cache]]", "command = ['python3', 'encode.py']").add_settings("[load]", "batch = 10");
    for id in 1..=200 {
        // The plan orders equally hot ids as text.
        let is_among_first_ids = id <= 20 || (100..150).contains(&id);
        let value = if is_among_first_ids { r#"{"name": "old", "body": "x"}"# } else { r#"{"title": "old"}"# };
        redis::cmd("SET").arg(format!("product:{id}")).arg(value).exec(&mut redis.connect()).unwrap();
    }
    let output =
        project.run_subcommand("audit --repair").assert_exit_code(3).assert_output_contains("none is repaired");
    assert_eq!(output.parse_json()["audit"]["stale"], 200);
    assert_eq!(redis.count_keys(), 200);
}
