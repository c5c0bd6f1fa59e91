//! Loads into Redis Cluster, Sentinel and TLS deployments, during resharding, failovers and restarts.

use std::collections::HashSet;

use redis::ConnectionLike;

use crate::protocol::{count_stale_entries, run_with_updates};
use crate::support::*;

/// In seconds. A verified entry has the job's TTL of one hour, less jitter.
const MIN_VERIFIED_TTL: i64 = 3000;

/// Updates a row and then deletes its key, as a cache-aside application does.
fn update_product(project: &TestProject, connection: &mut impl ConnectionLike, id: i64) {
    project.execute_sqlite(&format!("PRAGMA synchronous = OFF; UPDATE product SET name = 'v1' WHERE id = {id}"));
    redis::cmd("DEL").arg(format!("product:{id}")).exec(connection).unwrap();
}

fn list_keys(redis: &RedisServer, pattern: &str) -> Vec<String> {
    redis.query_command(&format!("KEYS {pattern}"))
}

#[track_caller]
fn assert_no_stale_or_persistent_keys(redis: &RedisServer, updated_ids: &HashSet<i64>) {
    assert_eq!(count_stale_entries(redis, updated_ids), 0);
    assert!(list_keys(redis, "preheat:*").iter().all(|key| redis.get_ttl(key) > 0));
    assert!(redis.list_products().iter().all(|product| product.ttl_seconds >= 0));
}

fn get_node_id(node: &RedisServer) -> String {
    node.query_command("CLUSTER MYID")
}

/// Starts to migrate `slot` from the first node to the second. Its missing keys then get ASK redirects.
fn start_slot_migration([source, target, _]: &[RedisServer; 3], slot: u16) {
    target.execute_command(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", get_node_id(source)));
    source.execute_command(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", get_node_id(target)));
}

fn migrate_slot(nodes: &[RedisServer; 3], slot: u16) {
    start_slot_migration(nodes, slot);
    let [source, target, third_node] = nodes;
    while let keys @ [_, ..] = &source.query_command::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 99"))[..] {
        source.execute_command(&format!("MIGRATE 127.0.0.1 {} '' 0 5000 KEYS {}", target.port, keys.join(" ")));
    }
    let target_id = get_node_id(target);
    for node in [target, source, third_node] {
        node.execute_command(&format!("CLUSTER SETSLOT {slot} NODE {target_id}"));
    }
}

#[test]
fn load_survives_cluster_resharding() {
    const PRODUCT_COUNT: i64 = 6000;
    let nodes = RedisServer::start_cluster();
    let project = TestProject::create_shop(PRODUCT_COUNT, &nodes[2].get_url());
    let mut connection = redis::cluster::ClusterClient::new([nodes[0].get_url()]).unwrap().get_connection().unwrap();
    let partly_migrated_slots = 1000..1300;
    let apply_update = |id| update_product(&project, &mut connection, id);
    let updated_ids = run_with_updates(PRODUCT_COUNT, apply_update, || {
        let load = project.add_settings("[redis]", "rate = 1500").start_subcommand("load");
        for slot in partly_migrated_slots.clone() {
            start_slot_migration(&nodes, slot);
        }
        for slot in 0..400 {
            migrate_slot(&nodes, slot);
        }
        let report = load.wait_for_output().assert_exit_code(0).parse_json();
        assert_eq!(report["load"]["shards"].as_array().unwrap().len(), 3);
        assert_eq!(report["load"]["unverified"], 0);
    });
    for slot in partly_migrated_slots {
        migrate_slot(&nodes, slot);
    }
    for node in &nodes {
        assert_no_stale_or_persistent_keys(node, &updated_ids);
    }
    let products = nodes.iter().flat_map(RedisServer::list_products);
    let verified_ids: HashSet<_> =
        products.filter(|product| product.ttl_seconds > MIN_VERIFIED_TTL).map(|product| product.id).collect();
    assert!((1..=PRODUCT_COUNT).all(|id| verified_ids.contains(&id) || updated_ids.contains(&id)));
}

#[test]
fn load_writes_copies_bloom_filter_and_ranking_to_cluster() {
    let nodes = RedisServer::start_cluster();
    let project = TestProject::create_shop(50, &nodes[0].get_url());
    project.add_settings("[[cache]]", "copies = { key = 'copy:{id}:{copy}', count = 8, top = 2 }");
    project.run_subcommand("load").assert_exit_code(2).assert_output_contains("application_deletes");

    project.add_settings("[[cache]]", "immutable = true");
    project.add_settings("[[cache]]", "ranking = { key = 'hot', top = 3 }");
    project.add_settings("[[cache]]", "bloom = { key = 'ids', sql = 'SELECT id FROM product' }");
    assert_eq!(project.run_successfully("load")["written"], 66);
    assert!(nodes.iter().all(|node| !list_keys(node, "copy:*").is_empty()));
    assert!(nodes.iter().any(|node| !list_keys(node, "ids").is_empty()));
    let ranking_node = nodes.iter().find(|node| !list_keys(node, "hot").is_empty()).unwrap();
    assert_eq!(ranking_node.query_command::<Vec<String>>("ZREVRANGE hot 0 -1"), ["1", "2", "3"]);
}

#[test]
fn load_survives_sentinel_failover() {
    const PRODUCT_COUNT: i64 = 4000;
    let mut master = RedisServer::start("repl-diskless-sync-delay 0");
    let replica = RedisServer::start(&format!("replicaof 127.0.0.1 {}", master.port));
    let get_replication_info = || replica.query_command::<String>("INFO replication");
    wait_until("the replica is synchronized", || get_replication_info().contains("master_link_status:up"));
    let sentinel = RedisServer::start_sentinel(&master);
    wait_until("the sentinel discovers the replica", || {
        format!("{:?}", sentinel.query_command::<redis::Value>("SENTINEL REPLICAS shop")).contains("\"ok\"")
    });
    let project = TestProject::create_shop(PRODUCT_COUNT, "redis://shop");
    project.add_settings("[redis]", &format!("sentinels = ['{}']\nrate = 1500", sentinel.get_url()));
    let load = project.start_subcommand("load");
    wait_until("the load writes keys", || replica.count_keys() > 600);
    master.stop();
    wait_until("the replica is promoted", || get_replication_info().contains("role:master"));

    let mut connection = replica.connect();
    let apply_update = |id| update_product(&project, &mut connection, id);
    let updated_ids = run_with_updates(PRODUCT_COUNT, apply_update, || {
        let report = load.wait_for_output().assert_exit_code(3).assert_output_contains("failed over").parse_json();
        assert_eq!(report["load"]["not_reached"], 0);
    });
    assert_no_stale_or_persistent_keys(&replica, &updated_ids);
    assert!(replica.count_keys() > 2000);
}

#[test]
fn load_survives_redis_restart() {
    const PRODUCT_COUNT: i64 = 3000;
    let mut redis = RedisServer::start("");
    let project = TestProject::create_shop(PRODUCT_COUNT, &redis.get_url());
    let load = project.add_settings("[redis]", "rate = 1500\nlease = '2s'").start_subcommand("load");
    wait_until("the load writes keys", || redis.count_keys() > 600);
    redis.restart();

    let mut connection = redis.connect();
    let apply_update = |id| update_product(&project, &mut connection, id);
    let updated_ids = run_with_updates(PRODUCT_COUNT, apply_update, || {
        let report = load.wait_for_output().assert_exit_code(3).assert_output_contains("restarted").parse_json();
        assert_eq!(report["load"]["not_reached"], 0);
    });
    assert_no_stale_or_persistent_keys(&redis, &updated_ids);
    assert!(redis.count_keys() > 500);
}

#[test]
fn load_works_with_tls_restricted_acl_user_and_database_number() {
    let certificates = create_certificates();
    let directory = certificates.path().display();
    let port = reserve_port();
    let permissions = "~product:* ~preheat:* +@read +@write +@scripting +@connection +select +cluster|slots";
    let redis = RedisServer::start(&format!(
        "tls-port {port}
         tls-cert-file {directory}/server.pem
         tls-key-file {directory}/server.key
         tls-auth-clients no
         rename-command CONFIG \"\"
         user warm on >hunter2 {permissions}"
    ));
    let mut project = TestProject::create_shop(5, &format!("rediss://warm:hunter2@localhost:{port}/3"));
    project
        .run_subcommand("load")
        .assert_exit_code(1)
        .assert_output_contains("certificate")
        .assert_output_excludes("hunter2");

    // Without INFO, the available memory is unknown.
    project.add_settings("[redis]", &format!("ca_file = '{directory}/ca.pem'"));
    project.run_subcommand("load").assert_exit_code(1).assert_output_contains("set `max_memory`");
    assert_eq!(project.add_settings("[redis]", "max_memory = '1MB'").run_successfully("load")["written"], 5);
    assert!(redis.query_command::<String>("INFO keyspace").contains("db3:keys=6"));
    redis.execute_command("ACL SETUSER warm +info");
    assert_eq!(project.edit_job("max_memory = '1MB'", "").run_successfully("load")["renewed"], 5);

    project
        .edit_job("product:{id}", "other:{id}")
        .run_subcommand("check")
        .assert_exit_code(1)
        .assert_output_contains("NOPERM");
    project.env.push(("REDIS_URL", format!("rediss://warm:hunter3@localhost:{port}")));
    project.run_subcommand("load").assert_exit_code(1).assert_output_excludes("hunter3");
}
