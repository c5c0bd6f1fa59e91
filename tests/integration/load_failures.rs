//! Loads that meet open transactions, slow or failing sources, volatile columns, and a full Redis.

use std::time::Duration;

use crate::protocol::format_product_json;
use crate::support::*;

const MIN_VERIFIED_TTL_SECONDS: i64 = 3000;

/// Waits for `load`, during which a transaction has updated product 7.
#[track_caller]
fn assert_only_updated_entry_is_unlinked(load: Process, redis: &RedisServer) {
    assert_eq!(load.wait_for_output().parse_json()["load"]["changed"], 1);
    assert_eq!(redis.get_text("product:7"), None);
    assert!(redis.get_ttl("product:8") > MIN_VERIFIED_TTL_SECONDS);
}

#[test]
fn commit_after_settle_leaves_no_stale_entry() {
    let redis = RedisServer::start("");
    let mut project = TestProject::create_shop(20, &redis.get_url());
    for database in DatabaseServer::start_mysql_and_postgres() {
        project.env.push(("DATABASE_URL", database.get_url()));
        database.add_products(20);
        redis.execute_command("FLUSHALL");
        let mut execute_sql = database.open_session();
        execute_sql("BEGIN");
        execute_sql("UPDATE product SET name = 'v1' WHERE id = 7");
        let load = project.start_subcommand("load");
        wait_until("the old row is written", || redis.get_text("product:7").is_some());
        std::thread::sleep(Duration::from_secs(2));
        execute_sql("COMMIT");
        assert_only_updated_entry_is_unlinked(load, &redis);
    }
}

#[test]
fn transaction_that_outlasts_wait_is_named() {
    let redis = RedisServer::start("");
    let mut project = TestProject::create_shop(20, &redis.get_url());
    let database = DatabaseServer::start_postgres(None);
    project.env.push(("DATABASE_URL", database.get_url()));
    database.add_products(20);
    let mut execute_sql = database.open_session();
    execute_sql("BEGIN; UPDATE product SET name = 'v1' WHERE id = 7");
    project.add_settings("[load]", "probation = '2s'");
    project.run_subcommand("load").assert_exit_code(3).assert_output_contains("because transaction ").parse_json();
    assert!(redis.list_products().is_empty());
}

#[test]
fn keys_that_expire_during_load_are_not_reported_as_invalidated() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(5, &redis.get_url());
    project.edit_job("200ms", "1500ms").edit_job("\"1h\"", "'1s'");
    let output = project.run_subcommand("load").assert_exit_code(3).assert_output_contains("5 keys expired before");
    assert_eq!(output.parse_json()["load"]["unverified"], 5);
}

#[test]
fn load_that_outlasts_ttl_reports_expired_keys() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(100, &redis.get_url());
    project.edit_job("\"1h\"", "'1s'\nimmutable = true").add_settings("[redis]", "rate = 30");
    let output = project.run_subcommand("load").assert_exit_code(3).assert_output_contains("before the load ended");
    assert!(output.parse_json()["load"]["coverage"].as_f64().unwrap() < 0.9);
}

#[test]
fn failed_row_cache_and_filter_are_named_and_others_load() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(30, &redis.get_url());
    project.execute_sqlite("UPDATE product SET name = '5' WHERE id <> 7");
    project
        .add_settings("[[cache]]", "value = { n = '{name|int}' }\nbloom = { key = 'ids', sql = 'SELECT id FROM no1' }");
    let broken_caches = "[[cache]]
        name = 'bad-sql'
        ids = 'SELECT id FROM product'
        sql = 'SELECT id FROM no2 WHERE id IN (:id)'
        key = 'a:{id}'
        ttl = '1h'
        [[cache]]
        name = 'bad-ids'
        ids = 'SELECT id FROM no3'
        sql = 'SELECT id FROM product WHERE id IN (:id)'
        key = 'b:{id}'
        ttl = '1h'
        [[cache]]
        name = 'unranked'
        match = '/p/{id:int}'
        sql = 'SELECT id FROM product WHERE id IN (:id)'
        key = 'c:{id}'
        ttl = '1h'
        [[cache]]";
    let json = project
        .edit_job("[[cache]]", broken_caches)
        .run_subcommand("load")
        .assert_exit_code(3)
        .assert_output_contains("cache `product`: skipped 1 ids, including 7")
        .assert_output_contains("cache `bad-sql` failed")
        .assert_output_contains("the `ids` of cache `bad-ids`")
        .assert_output_contains("cache `unranked` has no plan")
        .assert_output_contains("skipped ids: ")
        .parse_json();
    assert_eq!(json["load"]["written"], 29);
    assert_eq!(json["load"]["not_reached"], 30);
}

struct Measurement {
    json: serde_json::Value,
    peak_mib: u64,
}

/// Accepts exit code 0 or 3.
fn measure_subcommand(project: &TestProject, subcommand: &str) -> Measurement {
    let script = "import resource, subprocess, sys
assert subprocess.run(sys.argv[1:]).returncode in (0, 3)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024, file=sys.stderr)";
    let arguments = ["-c", script, PREHEAT_BINARY, subcommand, "job.toml", "--json", "--quiet"];
    let output = Process::start(project.build_command("python3").args(arguments)).wait_for_output().assert_exit_code(0);
    Measurement { json: output.parse_json(), peak_mib: output.stderr.lines().last().unwrap().parse().unwrap() }
}

#[test]
fn wide_rows_behind_narrow_ones_are_read_in_small_batches() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(1000, &redis.get_url());
    project.edit_job("id, name", "id, zeroblob(iif(id = 900, 5000000, iif(id > 400, 900000, 1))) AS body");
    project.edit_job("match = \"GET /p/{id:int}\"", "ids = 'SELECT id FROM product'\nvalue = '{id}'");
    let Measurement { json, peak_mib } = measure_subcommand(&project, "load");
    assert_eq!(json["load"]["written"], 999);
    assert!(json["load"]["big_keys"][0]["bytes"].as_u64().unwrap() >= 5_000_000);
    assert!(peak_mib < 256, "{peak_mib} MiB for 540 MB of rows");
    let peak_mib = measure_subcommand(&project, "audit").peak_mib;
    assert!(peak_mib < 256, "audit took {peak_mib} MiB for 540 MB of rows");
}

#[test]
fn oversized_lists_are_discarded_as_their_rows_arrive() {
    let redis = RedisServer::start("");
    // SQLite does not reorder a CROSS JOIN, so the rows arrive one list at a time, or with the lists interleaved.
    for tables in ["product CROSS JOIN item", "item CROSS JOIN product"] {
        let project = TestProject::create_shop(210, &redis.get_url());
        project.execute_sqlite("CREATE TABLE item AS SELECT id AS position FROM product WHERE id <= 100");
        let selection = format!("id, zeroblob(iif(id > 10, 50000, 1)) AS body FROM {tables}");
        project.edit_job("id, name FROM product", &selection).add_settings("[[cache]]", "list = true");
        redis.execute_command("FLUSHALL");
        let Measurement { json, peak_mib } = measure_subcommand(&project, "load");
        assert_eq!(json["load"]["too_big"], 200, "{tables}");
        assert_eq!(json["load"]["written"], 10, "{tables}");
        assert!(peak_mib < 512, "{peak_mib} MiB for 200 lists of 5 MB from {tables}");
    }
}

#[test]
fn bloom_query_does_not_retain_its_rows() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(1000, &redis.get_url());
    project.add_settings("[[cache]]", "bloom = { key = 'ids', sql = 'SELECT id, zeroblob(400000) FROM product' }");
    let Measurement { json, peak_mib } = measure_subcommand(&project, "load");
    assert_eq!(json["load"]["filters"][0]["ids"], 1000);
    assert!(peak_mib < 256, "{peak_mib} MiB for 400 MB of rows");
}

#[test]
fn audit_reads_wide_entries_of_deleted_rows_in_small_groups() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(500, &redis.get_url());
    project.execute_sqlite("DELETE FROM product");
    redis.execute_command("EVAL \"for id = 1, 500 do redis.call('SETRANGE', 'product:' .. id, 500000, 'x') end\" 0");
    let Measurement { json, peak_mib } = measure_subcommand(&project, "audit");
    assert_eq!(json["audit"]["stale"], 500);
    assert!(peak_mib < 200, "{peak_mib} MiB for 250 MB of entries");
}

#[test]
fn changing_column_is_named_and_volatile_ignores_it() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(30, &redis.get_url());
    project.edit_job("id, name", "id, name, iif(id <= 8, random(), 0) AS visit_count");
    let output = project.run_subcommand("load").assert_exit_code(3).assert_output_contains("`visit_count` changed");
    assert_eq!(output.parse_json()["load"]["changed"], 8);
    project.add_settings("[[cache]]", "volatile = ['visit_count']").run_successfully("load");
    assert_eq!(redis.list_products().len(), 30);
    assert_eq!(project.run_successfully("audit")["stale"], 0);
}

#[test]
fn rate_limited_load_starts_writing_before_it_has_read_whole_sample() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(200, &redis.get_url());
    let load = project.add_settings("[database]", "rate = 10").start_subcommand("load -vv");
    wait_until("a key is written", || redis.get_text("product:1") == Some(format_product_json(1, "v0")));
    load.send_signal(Signal::TERM);
    let output = load.wait_for_output().assert_exit_code(3).assert_output_contains("id_count=1\n");
    assert!(output.assert_output_excludes("id_count=200").parse_json()["load"]["not_reached"].as_u64().unwrap() > 0);
}

#[test]
fn full_redis_evicts_only_within_eviction_budget() {
    let redis = RedisServer::start("maxmemory 8mb\nmaxmemory-policy allkeys-lru");
    let project = TestProject::create_shop(1000, &redis.get_url());
    project.execute_sqlite("UPDATE product SET name = hex(randomblob(500))");
    let mut session_count = 0;
    while redis.get_info_field("used_memory") < 7_700_000 {
        session_count += 1;
        redis.execute_command(&format!("SETRANGE session:{session_count} 50000 x"));
    }
    project.run_subcommand("load").assert_exit_code(3).assert_output_contains("set `eviction_budget`");
    assert_eq!(redis.get_info_field("evicted_keys"), 0);

    project.add_settings("[redis]", "eviction_budget = '1MiB'");
    let output =
        project.run_subcommand("load").assert_exit_code(3).assert_output_contains("used `redis.eviction_budget`");
    let report = &output.parse_json()["load"];
    assert!((500..760).contains(&report["written"].as_u64().unwrap()), "{report}");
    // Redis can also evict for the commands that release the lock, after the report is complete.
    let evicted_count = report["evicted"].as_i64().unwrap();
    let server_count = redis.get_info_field("evicted_keys");
    assert!(
        evicted_count > 0 && (evicted_count..evicted_count + 3).contains(&server_count),
        "{server_count}: {report}"
    );
    output.assert_output_contains(&format!("Redis evicted {evicted_count} keys"));
    assert!(redis.query_command::<Vec<String>>("KEYS session:*").len() >= session_count - 20);

    redis.execute_command("FLUSHALL");
    assert_eq!(project.run_successfully("load")["evicted"], 0, "earlier evictions must not be counted");
}

#[test]
fn without_any_memory_limit_entries_take_at_most_128_mib() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(150, &redis.get_url());
    project.edit_job("id, name", "id, zeroblob(1000000) AS name");
    project.add_settings("[[cache]]", "value = '{name}'\nimmutable = true");
    for key in ["product:{id}", "moved:{id}"] {
        project.edit_job("product:{id}", key);
        project.run_subcommand("load").assert_exit_code(3).assert_output_contains("set `max_memory`");
        assert!((90 << 20..128 << 20).contains(&redis.get_info_field("used_memory")));
    }
}

#[test]
fn slow_source_gets_small_batches_and_late_read_finds_late_change() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(80, &redis.get_url());
    let script = "
import json, os, sys, time
for line in sys.stdin:
    ids = [item['params']['id'] for item in json.loads(line)]
    open('sizes', 'a').write(f'{len(ids)}\\n')
    time.sleep(0.03 * len(ids))
    print(json.dumps([{'text': str(id == 1 and os.path.exists('committed'))} for id in ids]), flush=True)
";
    project.write_file("source.py", script);
    let load = project.edit_job("sql =", "command = ['python3', 'source.py']\n# sql =").start_subcommand("load");
    wait_until("the old value is written", || redis.get_text("product:1").is_some());
    std::thread::sleep(Duration::from_secs(3));
    project.write_file("committed", "");
    assert_eq!(load.wait_for_output().parse_json()["load"]["written"], 79);
    assert_eq!(redis.get_text("product:1"), None);
    assert!(project.read_file("sizes").lines().all(|size| size.parse::<u32>().unwrap() < 60));
}

#[test]
fn transaction_that_writes_after_settle_leaves_no_stale_entry() {
    let redis = RedisServer::start("");
    let mut project = TestProject::create_shop(20, &redis.get_url());
    for database in DatabaseServer::start_mysql_and_postgres() {
        project.env.push(("DATABASE_URL", database.get_url()));
        database.add_products(20);
        redis.execute_command("FLUSHALL");
        let mut execute_sql = database.open_session();
        if !database.is_postgres {
            execute_sql("GRANT PROCESS ON *.* TO reader");
        }
        execute_sql("BEGIN");
        execute_sql("SELECT * FROM product WHERE id = 7");
        let load = project.start_subcommand("load");
        wait_until("the old row is written", || redis.get_text("product:7").is_some());
        std::thread::sleep(Duration::from_secs(1));
        execute_sql("UPDATE product SET name = 'v1' WHERE id = 7");
        std::thread::sleep(Duration::from_secs(1));
        execute_sql("COMMIT");
        assert_only_updated_entry_is_unlinked(load, &redis);
    }
}

#[test]
fn read_only_transaction_that_stays_open_does_not_fail_load() {
    let redis = RedisServer::start("");
    let mut project = TestProject::create_shop(20, &redis.get_url());
    let database = DatabaseServer::start_postgres(None);
    project.env.push(("DATABASE_URL", database.get_url()));
    database.add_products(20);
    let mut execute_sql = database.open_session();
    execute_sql("BEGIN; SELECT * FROM product");
    assert_eq!(project.run_successfully("load")["written"], 20);
}
