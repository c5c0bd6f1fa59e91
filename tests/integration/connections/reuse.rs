//! The watcher's connections and commands, which stay open between its loads.

use super::*;
use crate::protocol::format_product_json;
use crate::watch::Watcher;

/// In seconds. A verified entry has the job's TTL of one hour, less jitter.
const MIN_VERIFIED_TTL: i64 = 3000;

fn flush_and_wait_for_reload(redis: &RedisServer) {
    redis.execute_command("FLUSHALL");
    let is_verified = |id| redis.get_ttl(&format!("product:{id}")) > MIN_VERIFIED_TTL;
    wait_until("every entry is verified", || (1..=PRODUCT_COUNT).all(is_verified));
}

fn list_preheat_client_ids(redis: &RedisServer) -> Vec<String> {
    let clients: String = redis.query_command("CLIENT LIST");
    let lines = clients.lines().filter(|line| line.contains(" name=preheat "));
    lines.map(|line| line.split(' ').next().unwrap().into()).collect()
}

const ENCODER_SCRIPT: &str = "import json, sys
open('starts', 'a').write('x')
for line in sys.stdin:
    print(json.dumps([{'base64': 'eA=='} for _ in json.loads(line)]), flush=True)
";

#[test]
fn reloads_share_connections_and_command_until_database_is_demoted() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_mariadb(&[]);
    let project = create_project(&database, &redis);
    project.add_settings("[[cache]]", "command = ['python3', 'encode.py']").write_file("encode.py", ENCODER_SCRIPT);
    let watcher = Watcher::start_with_options(&project, "-v");
    watcher.wait_until_ready();
    let client_ids = list_preheat_client_ids(&redis);
    assert_eq!(client_ids.len(), 2, "expected one connection for samples and one for loads");
    flush_and_wait_for_reload(&redis);
    watcher.wait_for_events("reloaded", 2);
    assert_eq!(list_preheat_client_ids(&redis), client_ids);
    assert_eq!(project.read_file("starts"), "x");

    database.open_session()("SET GLOBAL read_only = 1");
    redis.execute_command("FLUSHALL");
    watcher.wait_for_events("fault", 1);
    assert!(redis.list_products().is_empty());
    let output = watcher.stop().assert_output_contains("it is a replica");
    assert_eq!(output.stderr.matches("connected to the database").count(), 1, "{}", output.stderr);
}

#[test]
fn reload_reads_replaced_sqlite_file() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(PRODUCT_COUNT, &redis.get_url());
    project.execute_sqlite("PRAGMA journal_mode = DELETE; UPDATE product SET name = 'v1'");
    std::fs::copy(project.get_path("shop.db"), project.get_path("new.db")).unwrap();
    project.execute_sqlite("UPDATE product SET name = 'v0'");
    let watcher = Watcher::start(&project);
    watcher.wait_until_ready();
    std::fs::rename(project.get_path("new.db"), project.get_path("shop.db")).unwrap();
    flush_and_wait_for_reload(&redis);
    assert_eq!(redis.get_text("product:1"), Some(format_product_json(1, "v1")));
}
