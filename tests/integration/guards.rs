//! Memory limits, oversized values, pins, absent markers and the Bloom filter.

use crate::protocol;
use crate::support::*;

#[test]
fn plan_larger_than_maxmemory_evicts_nothing() {
    for policy in ["allkeys-lru", "volatile-ttl", "noeviction"] {
        let redis = RedisServer::start(&format!("maxmemory 8mb\nmaxmemory-policy {policy}"));
        let project = TestProject::create_shop(10_000, &redis.get_url());
        project.execute_sqlite("UPDATE product SET name = hex(randomblob(1000))");
        redis.execute_command("SET session live EX 100");
        for _ in 0..2 {
            let json = project
                .run_subcommand("load")
                .assert_exit_code(3)
                .assert_output_contains("% of the requests")
                .parse_json();
            assert!((5000..9000).contains(&json["load"]["no_room"].as_u64().unwrap()), "{json}");
            assert_eq!(redis.get_info_field("evicted_keys"), 0);
            assert!(redis.get_ttl("session") > 0);
        }
        assert!((1..=20).all(|id| redis.get_ttl(&format!("product:{id}")) > 3000));
        redis.execute_command(&format!("SET written-later {}", "x".repeat(100_000)));
        assert_eq!(redis.get_info_field("evicted_keys"), 0);
    }
}

#[test]
fn max_memory_admits_by_rank_or_by_forecast_score_per_byte() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(100, &redis.get_url());
    project.execute_sqlite("UPDATE product SET name = hex(randomblob(1500)) WHERE id = 2");
    project.add_settings("[redis]", "max_memory = 5000").run_subcommand("load").assert_exit_code(3);
    let mut ids: Vec<_> = redis.list_products().into_iter().map(|product| product.id).collect();
    ids.sort();
    assert_eq!(ids, [1, 2, 3, 4, 5, 6, 7]);

    redis.execute_command("FLUSHALL");
    project.edit_job("\"last\"", "'forecast'").run_subcommand("run").assert_exit_code(3);
    assert_eq!(redis.get_text("product:2"), None);
    assert!(redis.list_products().len() > 20);
}

#[test]
fn oversized_value_is_skipped_and_previous_value_deleted() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(2, &redis.get_url());
    project.add_settings("[load]", "max_value = '1KB'").run_successfully("load");
    project.execute_sqlite("UPDATE product SET name = hex(randomblob(1000)) WHERE id = 2");
    assert_eq!(project.run_successfully("load")["big_keys"][0]["key"], "product:2");
    assert_eq!(redis.get_text("product:2"), None);
}

#[test]
fn pins_survive_crash_and_unpinned_keys_get_ttl() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(1500, &redis.get_url());
    let count_persistent_keys = || redis.list_products().iter().filter(|product| product.ttl_seconds == -1).count();
    project.add_settings("[[cache]]", "pin = 5\nabsent = { value = '', ttl = '1m' }");
    project.add_settings("[redis]", "rate = 200\nlease = '1s'");
    let process = project.start_subcommand("load");
    wait_until("the hottest keys are pinned", || count_persistent_keys() == 5);
    drop(process);

    project.execute_sqlite("UPDATE product SET name = 'v1' WHERE id = 1; DELETE FROM product WHERE id = 2");
    project.edit_job("rate = 200", "").edit_job("pin = 5", "pin = 3").run_successfully("load --wait");
    assert_eq!(count_persistent_keys(), 2);
    assert_eq!(redis.get_text("product:1").unwrap(), protocol::format_product_json(1, "v1"));
    assert_eq!(redis.get_text("product:2").unwrap(), "");
    assert!((1..=60).contains(&redis.get_ttl("product:2")));

    project.execute_sqlite("INSERT INTO product VALUES (2, 'restored')");
    project.run_successfully("load");
    assert_eq!(count_persistent_keys(), 3);
    assert_eq!(redis.get_text("product:2").unwrap(), protocol::format_product_json(2, "restored"));

    project.edit_job("product:{id}", "moved:{id}").edit_job("pin = 3", "").run_successfully("load");
    assert_eq!(count_persistent_keys(), 0);
    assert_eq!(redis.get_ttl("preheat:job:pins"), -2);
}

const BLOOM_SETTINGS: &str = "bloom = { key = 'ids', sql = 'SELECT id FROM product', false_positives = 0.02 }";

#[test]
fn python_reader_reads_bloom_filter() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    project.execute_sqlite(
        "WITH RECURSIVE n(id) AS (SELECT 4 UNION ALL SELECT id + 2 FROM n WHERE id < 20000)
         INSERT INTO product SELECT id, '' FROM n",
    );
    let count_accepted_ids = |ids_expression: &str| -> u32 {
        let script = format!(
            "import bloom, redis\n\
             reader = bloom.Filter(redis.Redis(port={}), 'ids')\n\
             print(sum(reader.may_exist(id) for id in {ids_expression}))",
            redis.port
        );
        let mut command = project.build_command("/usr/bin/python3");
        command.args(["-B", "-c", &script]).env("PYTHONPATH", get_repository_path("jobs/readers"));
        capture_stdout(&mut command).trim().parse().unwrap()
    };
    assert_eq!(count_accepted_ids("range(5, 205, 2)"), 100, "without a filter, every id is accepted");
    project.add_settings("[[cache]]", BLOOM_SETTINGS).run_successfully("load");
    assert_eq!(count_accepted_ids("range(2, 20001, 2)"), 10_000, "existing ids");
    assert!((130..=230).contains(&count_accepted_ids("range(5, 18005, 2)")), "2% false positives");
    assert_eq!(count_accepted_ids("range(19001, 21001, 2)"), 1000, "ids above the watermark");
    assert_eq!(count_accepted_ids("[reader.add(5) or 5, reader.add(7) or 7]"), 2, "ids added by the application");
}

#[test]
fn bloom_filter_rejects_text_ids() {
    let project = TestProject::new();
    project.add_settings("[[cache]]", BLOOM_SETTINGS).edit_job("{id:int}", "{id}");
    project.run_subcommand("run").assert_exit_code(2).assert_output_contains("these ids do not increase");
}
