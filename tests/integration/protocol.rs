//! The load protocol against real servers.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use redis::TypedCommands;

use crate::support::databases::DatabaseServer;
use crate::support::*;

/// A prime, so that consecutive updates go to distinct, scattered ids.
const ID_STRIDE: i64 = 7919;

/// Returns the entry that the default job writes for a product.
pub fn format_product_json(id: i64, name: &str) -> String {
    format!(r#"{{"id":{id},"name":"{name}"}}"#)
}

/// Calls `update_row` on another thread for up to half of the ids while `operation` runs. Returns the updated ids.
pub fn run_with_updates(
    product_count: i64,
    mut update_row: impl FnMut(i64) + Send,
    operation: impl FnOnce(),
) -> HashSet<i64> {
    let is_finished = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let updater = scope.spawn(|| {
            let mut updated_ids = HashSet::new();
            for index in (0..product_count / 2).take_while(|_| !is_finished.load(Ordering::Relaxed)) {
                let id = index * ID_STRIDE % product_count + 1;
                update_row(id);
                updated_ids.insert(id);
                std::thread::sleep(Duration::from_millis(1));
            }
            updated_ids
        });
        let result = catch_unwind(AssertUnwindSafe(operation));
        is_finished.store(true, Ordering::Relaxed);
        result.unwrap_or_else(|payload| resume_unwind(payload));
        updater.join().unwrap()
    })
}

/// Expects the name `v1` for `updated_ids`, and `v0` for the others.
pub fn count_stale_entries(redis: &RedisServer, updated_ids: &HashSet<i64>) -> usize {
    let get_expected = |id: i64| format_product_json(id, if updated_ids.contains(&id) { "v1" } else { "v0" });
    redis.list_products().iter().filter(|product| product.value != get_expected(product.id)).count()
}

#[test]
fn concurrent_updates_leave_stale_entries_only_without_verification() {
    let redis = RedisServer::start("");
    let mut project = TestProject::create_shop(6000, &redis.get_url());
    // The rate limit delays each batch between its read and its write.
    project.add_settings("[redis]", "rate = 3000").add_settings("[[cache]]", "immutable = false");
    for database in DatabaseServer::start_mysql_and_postgres() {
        project.env.push(("DATABASE_URL", database.get_url()));
        database.add_products(6000);
        for is_immutable in [true, false] {
            project.edit_job(&format!("immutable = {}", !is_immutable), &format!("immutable = {is_immutable}"));
            let mut execute_sql = database.open_session();
            let mut connection = redis.connect();
            execute_sql("UPDATE product SET name = 'v0'");
            redis.execute_command("FLUSHALL");
            let update_row = |id| {
                execute_sql(&format!("UPDATE product SET name = 'v1' WHERE id = {id}"));
                connection.del(format!("product:{id}")).unwrap();
            };
            let updated_ids = run_with_updates(6000, update_row, || drop(project.run_successfully("load")));
            assert_eq!(count_stale_entries(&redis, &updated_ids) > 0, is_immutable);
            assert!(redis.count_keys() > 2500);
        }
    }
}

#[test]
fn unverified_keys_expire_within_probation_after_sigkill() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(500, &redis.get_url());
    project.edit_job("\"200ms\"", "'4s'\nprobation = '5s'").add_settings("[[cache]]", "pin = 10");
    let process = project.start_subcommand("load");
    wait_until("the keys are written", || redis.count_keys() > 500);
    drop(process);
    assert!(redis.list_products().iter().all(|product| (0..=5).contains(&product.ttl_seconds)));
    wait_until("the keys expire", || redis.list_products().is_empty());
}

#[test]
fn existing_keys_are_renewed_replaced_removed_or_skipped() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(6, &redis.get_url());
    project.edit_job("\"1h\"", "'10m'").run_successfully("load");
    project.edit_job("'10m'", "'1h'");
    project.execute_sqlite("UPDATE product SET name = 'v1' WHERE id IN (2, 4); DELETE FROM product WHERE id IN (3, 6)");
    redis.execute_command("SET product:4 application");
    redis.execute_command("DEL product:5");
    redis.execute_command("LPUSH product:5 application");
    redis.execute_command("SET product:6 application");

    let report = project.run_successfully("load");
    for (outcome, expected_count) in [("renewed", 1), ("replaced", 1), ("removed", 1), ("kept", 2), ("absent", 1)] {
        assert_eq!(report[outcome], expected_count, "{outcome}");
    }
    assert!(redis.get_ttl("product:1") > 3200);
    assert_eq!(redis.get_text("product:2"), Some(format_product_json(2, "v1")));
    assert!(redis.get_ttl("product:2") > 3200);
    assert_eq!(redis.get_text("product:3"), None);
    assert_eq!(redis.get_text("product:4").unwrap(), "application");
    assert_eq!(redis.get_ttl("product:4"), -1);
    assert_eq!(redis.get_text("product:6").unwrap(), "application");

    project.add_settings("[[cache]]", "replace = true");
    assert_eq!(project.run_successfully("load")["replaced"], 2);
    assert_eq!(redis.get_text("product:5"), Some(format_product_json(5, "v0")));
}

#[test]
fn dry_run_writes_nothing() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(2000, &redis.get_url());
    let output = project.run_preheat("load job.toml --dry-run").assert_exit_code(0);
    output.assert_output_contains("product:1 ").assert_output_contains("2,000 written");
    assert_eq!(redis.get_info_field("rdb_changes_since_last_save"), 0);
}

#[test]
fn jitter_spreads_ttls_below_configured_ttl() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(2000, &redis.get_url());
    let report = project.run_successfully("load");
    let get_peak = |name: &str| report["expiries"][name].as_u64().unwrap();
    assert!(10 * get_peak("busiest_second") < get_peak("busiest_second_without_jitter"));
    let ttls: Vec<_> = redis.list_products().into_iter().map(|product| product.ttl_seconds).collect();
    assert!(ttls.iter().all(|ttl| (3200..=3600).contains(ttl)));
    let lower_half_count = ttls.iter().filter(|&&ttl| ttl < 3420).count();
    assert!((800..1300).contains(&lower_half_count), "{lower_half_count}");
}

#[test]
fn two_rows_with_one_key_fail_the_load() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(2, &redis.get_url());
    project.edit_job("product:{id}", "by-name:{name}");
    project.run_subcommand("load").assert_exit_code(1).assert_output_contains("two different rows make the key");
}

#[test]
fn key_built_from_column_is_deleted_when_row_changes() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(2, &redis.get_url());
    project.edit_job("product:{id}", "by-name:{name}");
    project.execute_sqlite("UPDATE product SET name = 'n' || id");
    project.run_successfully("load");
    project.execute_sqlite("UPDATE product SET name = 'moved' WHERE id = 1; DELETE FROM product WHERE id = 2");
    project.run_successfully("load");
    assert_eq!(redis.query_command::<Vec<String>>("KEYS by-name:*"), ["by-name:moved"]);
}

#[test]
fn loads_lists_composite_ids_and_ids_from_sql() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(1, &redis.get_url());
    project.execute_sqlite(
        "CREATE TABLE review (id, lang, stars);
         INSERT INTO review VALUES (1, 'de', 4), (1, 'de', 5), (1, 'en', 3), (2, 'de', 1)",
    );
    for target in ["/r/1?lang=de", "/r/1", "/r/2?lang=de"] {
        project.append_to_file("logs/a", format_log_line(9, target));
    }
    let caches = "
        [[cache]]
        name = 'reviews'
        match = '/r/{id:int}?lang={lang}'
        defaults = { lang = 'en' }
        sql = 'SELECT id, stars FROM review WHERE lang = :lang AND id IN (:id) ORDER BY stars'
        list = false
        key = 'r:{lang}:{id}'
        ttl = '1h'
        [[cache]]
        name = 'langs'
        ids = 'SELECT DISTINCT lang FROM review'
        sql = 'SELECT count(*) AS n FROM review WHERE lang = :lang'
        key = 'n:{lang}'
        value = '{n}'
        ttl = '1h'";
    project.append_to_file("job.toml", caches);
    project.run_subcommand("run").assert_exit_code(3).assert_output_contains("set `list = true`");
    project.edit_job("list = false", "list = true").run_successfully("run");
    assert_eq!(redis.get_text("r:de:1").unwrap(), r#"[{"id":1,"stars":4},{"id":1,"stars":5}]"#);
    assert_eq!(redis.get_text("r:en:1").unwrap(), r#"[{"id":1,"stars":3}]"#);
    assert_eq!(redis.get_text("n:de").unwrap(), "3");
}

#[test]
fn command_encodes_rows_or_replaces_sql() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    let script = "
import json, sys
def encode_item(item):
    return None if item['params']['id'] == 3 else {'text': str(item.get('row', 'no row'))}
for line in sys.stdin:
    print(json.dumps([encode_item(item) for item in json.loads(line)]), flush=True)
";
    project.write_file("encode.py", script);
    project.add_settings("[[cache]]", "command = ['python3', 'encode.py']").run_successfully("load");
    assert_eq!(redis.get_text("product:1").unwrap(), "{'id': 1, 'name': 'v0'}");
    assert_eq!(project.edit_job("sql =", "# sql =").run_successfully("load")["replaced"], 2);
    assert_eq!(redis.get_text("product:2").unwrap(), "no row");
    assert_eq!(redis.get_text("product:3"), None);
}

#[test]
fn command_timeout_invalid_reply_and_exit_fail_the_load() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    project.add_settings("[[cache]]", "command = ['python3', 'encode.py']\ncommand_timeout = '1s'");
    for (script, expected_message) in [
        ("import time; time.sleep(60)", "no reply in 1s"),
        ("print('hello')", "not a JSON list"),
        ("exit(7)", "exit status: 7"),
    ] {
        project.write_file("encode.py", script);
        project.run_subcommand("load").assert_exit_code(1).assert_output_contains(expected_message);
    }
}

#[test]
fn nondeterministic_sql_causes_warning_and_loads_nothing() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(30, &redis.get_url());
    project.edit_job("id, name", "id, random() AS name");
    project.run_subcommand("load").assert_exit_code(3).assert_output_contains("never verifies");
    assert!(redis.list_products().is_empty());
}

#[test]
fn sigterm_finalizes_pending_batches_and_next_load_completes() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3000, &redis.get_url());
    let process = project.add_settings("[redis]", "rate = 500").start_subcommand("load");
    wait_until("the load has started", || redis.count_keys() > 100);
    process.send_signal(Signal::TERM);
    let json = process.wait_for_output().assert_exit_code(3).parse_json();
    assert!(json["load"]["not_reached"].as_u64().unwrap() > 0);
    assert!(redis.list_products().iter().all(|product| product.ttl_seconds > 3000));

    project.edit_job("rate = 500", "");
    assert_eq!(project.run_successfully("load")["renewed"], json["load"]["written"]);
    assert_eq!(redis.list_products().len(), 3000);
}
