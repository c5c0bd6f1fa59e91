//! Which entries a load may change: the application's entries and TTLs, pins, other jobs, and `unload`.

use std::ops::RangeInclusive;

use crate::protocol::format_product_json;
use crate::support::*;

/// Writes the same bytes as a load would. `options` follow the value in each SET.
fn fill_as_application(redis: &RedisServer, ids: RangeInclusive<i64>, options: &str) {
    for id in ids {
        redis.execute_command(&format!("SET product:{id} '{}' {options}", format_product_json(id, "v0")));
    }
}

fn delete_metadata_keys(redis: &RedisServer) {
    redis.execute_command("DEL preheat:job:pins preheat:job:written");
}

fn list_persistent_ids(redis: &RedisServer) -> Vec<i64> {
    let products = redis.list_products().into_iter().filter(|product| product.ttl_seconds == -1);
    let mut ids: Vec<_> = products.map(|product| product.id).collect();
    ids.sort();
    ids
}

#[test]
fn application_entries_with_equal_bytes_keep_their_ttls() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(100, &redis.get_url());
    project.add_settings("[[cache]]", "pin = 2");
    fill_as_application(&redis, 1..=5, "EX 500");
    // These are in a batch that is written without a read, because the earlier ones were cold.
    fill_as_application(&redis, 90..=94, "EX 500");
    fill_as_application(&redis, 95..=100, "");
    let report = project.run_successfully("load");
    assert_eq!(report["kept"], 16);
    assert!((1..=5).chain(90..=94).all(|id| (1..=500).contains(&redis.get_ttl(&format!("product:{id}")))));
    assert_eq!(list_persistent_ids(&redis), [95, 96, 97, 98, 99, 100]);
}

#[test]
fn ttl_is_capped_to_applications_also_after_flush() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(60, &redis.get_url());
    let get_longest_ttl = || redis.list_products().iter().map(|product| product.ttl_seconds).max().unwrap();
    fill_as_application(&redis, 1..=20, "EX 300");
    for _ in 0..2 {
        project.run_subcommand("load").assert_exit_code(0).assert_output_contains("exceed_application_ttl");
        assert_eq!(redis.list_products().len(), 60);
        assert!(get_longest_ttl() <= 300);
        redis.execute_command("FLUSHALL");
    }
    project.add_settings("[[cache]]", "exceed_application_ttl = true").run_successfully("load");
    assert!(get_longest_ttl() > 3000);
}

#[test]
fn entries_that_application_rewrote_with_equal_bytes_are_not_renewed() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(30, &redis.get_url());
    project.run_successfully("load");
    fill_as_application(&redis, 1..=25, "EX 300");
    assert_eq!(project.run_successfully("load")["kept"], 25);
    assert!(redis.list_products().iter().all(|product| product.ttl_seconds <= 300));
}

#[test]
fn application_ttl_is_kept_on_too_few_entries_for_cap() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(10, &redis.get_url());
    project.add_settings("[[cache]]", "pin = 2").run_successfully("load");
    fill_as_application(&redis, 2..=4, "EX 300");
    let report = project.run_successfully("load");
    assert_eq!(report["kept"], 3);
    assert_eq!(report["renewed"], 7);
    assert!((2..=4).all(|id| (1..=300).contains(&redis.get_ttl(&format!("product:{id}")))));
}

#[test]
fn ownership_survives_loss_of_either_copy() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(10, &redis.get_url());
    project.edit_job("match = \"GET /p/{id:int}\"", "ids = 'SELECT id FROM product ORDER BY id'");
    project.add_settings("[[cache]]", "pin = 5");
    let delete_store = || std::fs::remove_dir_all(project.get_path("store")).unwrap();
    delete_store();
    project.run_successfully("load");

    delete_metadata_keys(&redis);
    project.execute_sqlite("UPDATE product SET name = 'v1'");
    assert_eq!(project.edit_job("pin = 5", "pin = 4").run_successfully("load")["replaced"], 10);
    assert_eq!(list_persistent_ids(&redis), [1, 2, 3, 4]);

    delete_store();
    project.execute_sqlite("UPDATE product SET name = 'v2'; DELETE FROM product WHERE id = 1");
    assert_eq!(project.run_successfully("load")["replaced"], 9);
    assert_eq!(list_persistent_ids(&redis), [2, 3, 4, 5]);
}

#[test]
fn pin_that_leaves_plan_is_unlinked_and_incremented_pin_gets_ttl() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    project.edit_job("match = \"GET /p/{id:int}\"", "ids = 'SELECT id FROM product'");
    project.add_settings("[[cache]]", "pin = 3\nvalue = '{id}'").run_successfully("load");
    redis.execute_command("INCR product:2");
    project.execute_sqlite("DELETE FROM product WHERE id = 3");
    assert_eq!(project.run_successfully("load")["unpinned"], 2);
    assert_eq!(redis.get_ttl("product:1"), -1);
    assert_eq!(redis.get_text("product:2").unwrap(), "3");
    assert!(redis.get_ttl("product:2") > 3000);
    assert_eq!(redis.get_text("product:3"), None);
}

#[test]
fn pins_recorded_by_released_version_are_released() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(1, &redis.get_url());
    for key in ["product:77", "post:77"] {
        let [digest @ .., _, _, _, _] =
            xxhash_rust::xxh3::xxh3_128_with_seed(b"old", xxhash_rust::xxh3::xxh3_64(key.as_bytes())).to_le_bytes();
        let pin = rmp_serde::to_vec(&(digest, false, 3_600_000)).unwrap();
        redis::pipe().set(key, "old").hset("preheat:job:pins", key, pin).exec(&mut redis.connect()).unwrap();
    }
    project.run_subcommand("load").assert_exit_code(0).assert_output_contains("match no `key` of this job");
    assert_eq!(redis.get_text("product:77"), None);
    assert_eq!(redis.get_ttl("post:77"), -1, "it may be another job's");
}

#[test]
fn jobs_with_one_file_name_do_not_touch_each_others_keys() {
    let redis = RedisServer::start("");
    let [shop, blog] = [5, 3].map(|product_count| TestProject::create_shop(product_count, &redis.get_url()));
    shop.add_settings("[[cache]]", "pin = 5").run_successfully("load");
    assert_eq!(blog.run_successfully("load")["kept"], 3);
    assert_eq!(blog.edit_job("product:{id}", "post:{id}").run_successfully("load")["unpinned"], 0);
    assert_eq!(blog.run_successfully("unload")["removed"], 3);
    assert_eq!(list_persistent_ids(&redis), [1, 2, 3, 4, 5]);
}

#[test]
fn unload_removes_only_what_loads_wrote() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(10, &redis.get_url());
    fill_as_application(&redis, 9..=9, "EX 500");
    project.add_settings("[[cache]]", "pin = 2\nranking = { key = 'hot' }").run_successfully("load");
    project.edit_job("product:{id}", "moved:{id}").run_successfully("load");
    redis.execute_command("SET product:8 application");
    assert_eq!(project.run_successfully("unload")["removed"], 16);
    let mut keys: Vec<String> = redis.query_command("KEYS *");
    keys.retain(|key| key != "preheat:job:written");
    keys.sort();
    assert_eq!(keys, ["product:8", "product:9"]);
}

#[test]
fn load_from_database_without_rows_stops_unless_forced() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(30, &redis.get_url());
    project.add_settings("[[cache]]", "absent = { value = '', ttl = '5m' }").run_successfully("load");
    project.execute_sqlite("DELETE FROM product WHERE id > 2");
    project.run_subcommand("load").assert_exit_code(1).assert_output_contains("--force");
    assert!(redis.list_products().iter().all(|product| product.value == format_product_json(product.id, "v0")));

    redis.execute_command("FLUSHALL");
    project.run_subcommand("load").assert_exit_code(1).assert_output_contains("28 of 30");
    assert_eq!(project.run_successfully("load --force")["marked"], 28);
    assert_eq!(project.run_successfully("load")["marked"], 28);
}

#[test]
fn load_from_database_with_only_hottest_rows_stops_unless_forced() {
    for settings in ["absent = { value = '', ttl = '5m' }", ""] {
        let redis = RedisServer::start("");
        let project = TestProject::create_shop(600, &redis.get_url());
        project.add_settings("[[cache]]", settings).run_successfully("load");
        project.execute_sqlite("DELETE FROM product WHERE id > 200");
        project.run_subcommand("load").assert_exit_code(1).assert_output_contains("--force");
        let is_intact = |id: &i64| redis.get_text(&format!("product:{id}")) == Some(format_product_json(*id, "v0"));
        assert_eq!((1..=600).filter(is_intact).count(), 600);
        assert_eq!(project.run_successfully("load --force")["renewed"], 200);
        assert_eq!(project.run_successfully("load")["renewed"], 200);
    }
}

#[test]
fn refusal_outlasts_flush_until_job_changes() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(30, &redis.get_url());
    for id in 1..=25 {
        redis.execute_command(&format!(r#"SET product:{id} '{{"id":{id},"name":"v0","price":1}}'"#));
    }
    project.run_subcommand("load").assert_exit_code(1).assert_output_contains("`price`");
    redis.execute_command("FLUSHALL");
    project.run_subcommand("run").assert_exit_code(1).assert_output_contains("an earlier comparison");
    assert!(redis.list_products().is_empty());
    assert_eq!(project.edit_job("id, name", "id, name, 1 AS price").run_successfully("load")["written"], 30);
}

/// Otherwise the probation of a killed load's entries would pass for the application's TTL.
#[test]
fn pending_record_precedes_first_entry_on_server_without_scripts() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(30, &redis.get_url());
    let mut monitor = redis.connect();
    redis::cmd("MONITOR").exec(&mut monitor).unwrap();
    project.run_successfully("load");

    let mut commands =
        std::iter::repeat_with(|| redis::from_redis_value::<String>(monitor.recv_response().unwrap()).unwrap());
    let is_record = |command: &String| command.contains(r#""HSET" "preheat:job:pending""#);
    let is_entry = |command: &String| command.contains(r#""SET" "product:"#) && command.contains(r#""NX""#);
    let first_write = commands.find(|command| is_record(command) || is_entry(command)).unwrap();
    assert!(is_record(&first_write), "{first_write}");
}
