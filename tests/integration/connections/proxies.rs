//! Poolers and sharding proxies. `make test-proxies` installs PgBouncer and Twemproxy, and runs their tests.

use std::os::unix::process::CommandExt;
use std::process::Command;

use super::*;

/// Starts PgBouncer in transaction mode with one server connection, and points `project` at it.
fn start_pgbouncer(project: &mut TestProject, database: &DatabaseServer) -> Process {
    let port = reserve_port();
    let settings = format!(
        "[databases]\nshop = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
         listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n",
        database.port
    );
    project.write_file("pgbouncer.ini", settings);
    let mut command = Command::new("pgbouncer");
    if is_root() {
        command.uid(NOBODY_UID).gid(NOBODY_UID);
    }
    let process = Process::start_server(command.arg(project.get_path("pgbouncer.ini")));
    wait_for_port(port);
    project.env.push(("DATABASE_URL", format!("postgres://reader@127.0.0.1:{port}/shop")));
    process
}

#[test]
#[ignore = "make test-proxies"]
fn pgbouncer_serves_enum_columns_in_every_run() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_postgres(None);
    let mut project = create_project(&database, &redis);
    database.open_session()("CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE size AS ENUM ('xl')");
    let _pgbouncer = start_pgbouncer(&mut project, &database);
    // Without retries, no collision of statement names is hidden. The filter's query needs a second type lookup.
    project.edit_job("id, name", "id, 'ok'::mood AS mood").add_settings("[load]", "retry = '0s'");
    project.add_settings("[[cache]]", r#"bloom = { key = "ids", sql = "SELECT id, 'xl'::size FROM product" }"#);
    for _ in 0..3 {
        assert_loads(&project, &redis);
        assert_eq!(redis.get_text("product:1").unwrap(), r#"{"id":1,"mood":"ok"}"#);
        assert!(redis.get_ttl("ids") > 0);
    }
}

#[test]
#[ignore = "make test-proxies"]
fn stopped_pgbouncer_ends_load_and_releases_lock() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_postgres(None);
    let mut project = create_project(&database, &redis);
    let pgbouncer = start_pgbouncer(&mut project, &database);
    project.edit_job("200ms", "2s").add_settings("[database]", "timeout = '1s'").add_settings("[load]", "retry = '0s'");
    let load = project.start_subcommand("load");
    wait_until("the load writes", || redis.get_text("product:1").is_some());
    pgbouncer.send_signal(Signal::STOP);
    load.wait_for_output().assert_exit_code(1).assert_output_contains("no reply within");
    assert_eq!(redis.query_command::<Vec<String>>("KEYS *:lock"), [""; 0]);
}

#[test]
#[ignore = "make test-proxies"]
fn twemproxy_gets_verified_entries_on_every_shard() {
    let shards = [RedisServer::start(""), RedisServer::start("")];
    let port = reserve_port();
    let project = TestProject::create_shop(100, &format!("redis://127.0.0.1:{port}"));
    let servers = shards.each_ref().map(|shard| format!("    - 127.0.0.1:{}:1\n", shard.port)).concat();
    let settings = format!(
        "pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n  hash: md5\n  hash_tag: \"{{}}\"\n  servers:\n{servers}"
    );
    project.write_file("proxy.yml", settings);
    let arguments = ["-c", "proxy.yml", "-a", "127.0.0.1", "-s", &reserve_port().to_string()];
    let _proxy = Process::start_server(project.build_command("nutcracker").args(arguments));
    wait_for_port(port);

    project.add_settings("[redis]", "max_memory = '10MB'");
    project.add_settings("[[cache]]", r#"bloom = { key = "ids", sql = "SELECT id FROM product" }"#);
    assert_eq!(project.run_successfully("load")["written"], 100);
    for shard in &shards {
        let products = shard.list_products();
        assert!(!products.is_empty() && products.iter().all(|product| product.ttl_seconds > 3000));
    }
    assert!(shards.iter().any(|shard| shard.get_ttl("ids") > 0));
    project.execute_sqlite("UPDATE product SET name = 'v1' WHERE id <= 10");
    assert_eq!(project.run_successfully("load")["replaced"], 10);
}

/// A cluster node that denies `CLUSTER` behaves like Redis Enterprise: it shows no slots, and replies CROSSSLOT.
#[test]
fn endpoint_that_rejects_cross_slot_scripts_is_loaded() {
    let redis = RedisServer::start("cluster-enabled yes\nuser warm on >hunter2 ~* +@all -cluster");
    assign_all_slots(&redis);
    let project = TestProject::create_shop(PRODUCT_COUNT, &format!("redis://warm:hunter2@127.0.0.1:{}", redis.port));
    assert_loads(&project, &redis);
}
