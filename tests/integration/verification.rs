//! The cheaper forms of steps 3 and 4: the commit token, digests and `SET … IFEQ`.
//!
//! Older Redis servers use scripts throughout. `make test-compat` runs these tests on newer ones.

use crate::protocol::format_product_json;
use crate::support::*;

const PRODUCT_COUNT: i64 = 100;
/// In seconds. A verified entry has the job's TTL of one hour, less jitter.
const MIN_VERIFIED_TTL: i64 = 3000;
const LOOKUP_MESSAGE: &str = "queried the database";

fn start_databases() -> [DatabaseServer; 2] {
    let databases =
        [DatabaseServer::start_mariadb(&["--innodb-stats-persistent=0"]), DatabaseServer::start_postgres(None)];
    databases[0].open_session()("GRANT PROCESS ON *.* TO reader");
    databases[1].open_session()("ALTER SYSTEM SET autovacuum = off");
    databases[1].open_session()("SELECT pg_reload_conf()");
    databases
}

/// Loads into an empty Redis. Returns the number of queries for rows.
fn count_lookups(project: &TestProject, redis: &RedisServer) -> usize {
    redis.execute_command("FLUSHALL");
    let output = project.run_subcommand("load -vv").assert_exit_code(0);
    assert_eq!(output.parse_json()["load"]["written"], PRODUCT_COUNT);
    output.stderr.matches(LOOKUP_MESSAGE).count()
}

#[test]
fn second_read_is_omitted_only_for_plain_tables_without_commits() {
    let redis = RedisServer::start("");
    for database in start_databases() {
        database.add_products(PRODUCT_COUNT);
        let mut execute_sql = database.open_session();
        execute_sql("CREATE VIEW product_view AS SELECT * FROM product");
        let mut project = TestProject::create_shop(PRODUCT_COUNT, &redis.get_url());
        project.env.push(("DATABASE_URL", database.get_url()));
        project.add_settings("[load]", "batch = 5").edit_job("FROM product", "FROM product_view");
        let view_lookup_count = count_lookups(&project, &redis);
        project.edit_job("FROM product_view", "FROM product");
        // Background writes of a new server can change the token.
        wait_until("a load omits its 20 second reads", || count_lookups(&project, &redis) + 20 <= view_lookup_count);

        let uncovering_changes: &[[&str; 2]] = if database.is_postgres {
            &[
                ["ALTER TABLE product SET UNLOGGED", "ALTER TABLE product SET LOGGED"],
                ["CREATE FUNCTION price(product) RETURNS int RETURN 1", "DROP FUNCTION price"],
            ]
        } else {
            &[["ALTER TABLE product ENGINE = MyISAM", "ALTER TABLE product ENGINE = InnoDB"]]
        };
        for [change_sql, undo_sql] in uncovering_changes {
            execute_sql(change_sql);
            assert!(count_lookups(&project, &redis) + 20 > view_lookup_count, "{change_sql}");
            execute_sql(undo_sql);
        }

        // The application does not delete the key, so only a second read can find the update.
        redis.execute_command("FLUSHALL");
        let process = project.edit_job("\"200ms\"", "'3s'").start_subcommand("load");
        wait_until("the key is written", || redis.get_text("product:1").is_some());
        execute_sql("UPDATE product SET name = 'v1' WHERE id = 1");
        assert_eq!(process.wait_for_output().parse_json()["load"]["changed"], 1);
        assert_eq!(redis.get_text("product:1"), None);
    }
}

/// Changes three keys and one row between their write and their verification.
fn assert_changed_keys_are_not_extended(project: &TestProject, name: &str, nodes: &[RedisServer]) {
    let list_products = || nodes.iter().flat_map(RedisServer::list_products).collect::<Vec<_>>();
    let find_node = |id: i64| nodes.iter().find(|node| node.list_products().iter().any(|product| product.id == id));
    project.execute_sqlite(&format!("UPDATE product SET name = '{name}'"));
    let process = project.edit_job("\"200ms\"", "'3s'").start_subcommand("load");
    wait_until("the keys are written", || list_products().len() == PRODUCT_COUNT as usize);
    let [rewritten_node, deleted_node, retyped_node] = [1, 2, 3].map(|id| find_node(id).unwrap());
    project.execute_sqlite("UPDATE product SET name = 'v1' WHERE id = 4");
    rewritten_node.execute_command("SET product:1 application EX 500");
    deleted_node.execute_command("DEL product:2");
    retyped_node.execute_command("DEL product:3");
    retyped_node.execute_command("LPUSH product:3 application");

    let report = &process.wait_for_output().parse_json()["load"];
    assert_eq!([&report["written"], &report["invalidated"], &report["changed"]], [PRODUCT_COUNT - 4, 3, 1]);
    assert_eq!(retyped_node.get_ttl("product:3"), -1);
    retyped_node.execute_command("DEL product:3");
    let products = list_products();
    assert_eq!(products.len(), PRODUCT_COUNT as usize - 3);
    for product in products {
        let expected = if product.id == 1 { "application".into() } else { format_product_json(product.id, name) };
        assert_eq!(product.value, expected);
        assert_eq!(product.ttl_seconds > MIN_VERIFIED_TTL, product.id != 1, "product {}", product.id);
    }
}

fn has_digest_command(redis: &RedisServer) -> bool {
    redis.query_command::<Vec<redis::Value>>("COMMAND INFO digest") != [redis::Value::Nil]
}

#[test]
fn large_values_are_compared_by_digest_where_server_has_it() {
    let nodes = [RedisServer::start("")];
    let project = TestProject::create_shop(PRODUCT_COUNT, &nodes[0].get_url());
    assert_changed_keys_are_not_extended(&project, &"x".repeat(2000), &nodes);
    let statistics: String = nodes[0].query_command("INFO commandstats");
    assert_eq!(statistics.contains("cmdstat_digest"), has_digest_command(&nodes[0]));
}

#[test]
fn large_values_are_compared_whole_if_acl_denies_digest() {
    let redis = RedisServer::start("");
    let denied_command = if has_digest_command(&redis) { "-digest" } else { "" };
    redis.execute_command(&format!("ACL SETUSER loader on >secret ~* +@all {denied_command}"));
    let project = TestProject::create_shop(PRODUCT_COUNT, &redis.get_url().replace("//", "//loader:secret@"));
    assert_changed_keys_are_not_extended(&project, &"x".repeat(2000), &[redis]);
}

#[test]
fn cluster_extends_only_unchanged_keys_even_when_full() {
    let nodes = RedisServer::start_cluster();
    let project = TestProject::create_shop(PRODUCT_COUNT, &nodes[0].get_url());
    assert_changed_keys_are_not_extended(&project, "v0", &nodes);

    for node in &nodes {
        node.execute_command("CONFIG SET maxmemory 1");
    }
    let output = project.edit_job("\"1h\"", "'9h'").edit_job("'3s'", "'200ms'").run_subcommand("load");
    let products = nodes.iter().flat_map(RedisServer::list_products);
    assert_eq!(products.filter(|product| product.ttl_seconds > 3600).count(), PRODUCT_COUNT as usize - 4, "{output:?}");
}
