//! Connection URLs, TLS, proxies, replicas and stalled servers.

mod key_routing;
mod proxies;
mod replicas;
mod reuse;
mod rows;
mod tls;
mod transactions;
mod urls;
mod waiting;

use crate::support::*;

const PRODUCT_COUNT: i64 = 5;

/// Creates the table `product` in `database`, and a project that loads it.
fn create_project(database: &DatabaseServer, redis: &RedisServer) -> TestProject {
    database.add_products(PRODUCT_COUNT);
    let mut project = TestProject::create_shop(PRODUCT_COUNT, &redis.get_url());
    project.env.push(("DATABASE_URL", database.get_url()));
    project
}

/// Empties Redis, and asserts that a load fills it.
#[track_caller]
fn assert_loads(project: &TestProject, redis: &RedisServer) {
    redis.execute_command("FLUSHALL");
    assert_eq!(project.run_successfully("load")["written"], PRODUCT_COUNT);
}

/// Makes `redis` a cluster of one node.
fn assign_all_slots(redis: &RedisServer) {
    let slots: Vec<_> = (0..16_384).map(|slot| slot.to_string()).collect();
    redis.execute_command(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
    wait_until("the cluster is up", || redis.query_command::<String>("CLUSTER INFO").contains("cluster_state:ok"));
}
