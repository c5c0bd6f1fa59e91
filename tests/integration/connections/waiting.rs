//! Servers that are down, locked or stalled.

use super::*;

/// Starts a load, and returns once it has logged `message`.
fn start_load_until_logged(project: &TestProject, message: &str) -> Process {
    project.write_file("load.log", "");
    let log = std::fs::File::options().append(true).open(project.get_path("load.log")).unwrap();
    let load =
        Process::start(project.build_command(PREHEAT_BINARY).args(["load", "job.toml", "--json", "-v"]).stderr(log));
    wait_until(&format!("the load logs `{message}`"), || project.read_file("load.log").contains(message));
    load
}

#[test]
fn first_connections_are_retried() {
    let mut redis = RedisServer::start("");
    let mut database = DatabaseServer::start_mysql(None);
    let project = create_project(&database, &redis);
    redis.stop();
    database.stop();
    let load = start_load_until_logged(project.add_settings("[load]", "retry = '90s'"), "Redis request");
    redis.restart();
    wait_until("the load retries the database", || project.read_file("load.log").contains("database query"));
    database.restart();
    assert_eq!(load.wait_for_output().assert_exit_code(0).parse_json()["load"]["written"], PRODUCT_COUNT);
}

#[test]
fn lock_wait_is_retried() {
    for database in DatabaseServer::start_mysql_and_postgres() {
        let redis = RedisServer::start("");
        let project = create_project(&database, &redis);
        let mut execute_sql = database.open_session();
        execute_sql(if database.is_postgres { "BEGIN; LOCK TABLE product" } else { "LOCK TABLES product WRITE" });
        let load = start_load_until_logged(project.add_settings("[database]", "timeout = '2s'"), "retrying");
        drop(execute_sql);
        assert_eq!(load.wait_for_output().assert_exit_code(0).parse_json()["load"]["written"], PRODUCT_COUNT);
    }
}

#[test]
fn signal_ends_wait_for_database_and_releases_lock() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_postgres(None);
    let project = create_project(&database, &redis);
    let mut execute_sql = database.open_session();
    execute_sql("BEGIN; LOCK TABLE product");
    let load =
        start_load_until_logged(project.add_settings("[database]", "timeout = '5m'"), "connected to the database");
    execute_sql(
        "SET statement_timeout = '90s';
         DO $$ BEGIN WHILE NOT EXISTS (SELECT FROM pg_locks WHERE NOT granted) LOOP PERFORM pg_sleep(0.02); END LOOP; END $$",
    );
    let clients: String = redis.query_command("CLIENT LIST");
    assert!(clients.contains("name=preheat"), "{clients}");
    let has_no_touch = redis::cmd("CLIENT").arg("NO-TOUCH").arg("OFF").exec(&mut redis.connect()).is_ok();
    assert_eq!(clients.contains("flags=T"), has_no_touch, "{clients}");
    load.send_signal(Signal::TERM);
    assert_eq!(load.wait_for_output().assert_exit_code(3).parse_json()["load"]["not_reached"], PRODUCT_COUNT);
    assert_eq!(redis.query_command::<Vec<String>>("KEYS *:lock"), [""; 0]);
}

#[test]
fn signal_ends_wait_for_redis() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let project = TestProject::create_shop(PRODUCT_COUNT, &format!("redis://{}", listener.local_addr().unwrap()));
    let load = project.add_settings("[redis]", "timeout = '5m'").start_subcommand("load");
    let _silent_connection = listener.accept().unwrap();
    load.send_signal(Signal::TERM);
    load.wait_for_output().assert_output_contains("interrupted by a signal");
}

#[test]
fn silent_database_times_out() {
    let redis = RedisServer::start("");
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut project = TestProject::create_shop(PRODUCT_COUNT, &redis.get_url());
    project.env.push(("DATABASE_URL", format!("postgres://reader@{}/shop", listener.local_addr().unwrap())));
    project.add_settings("[database]", "timeout = '100ms'").add_settings("[load]", "retry = '0s'");
    project.run_subcommand("load").assert_exit_code(1).assert_output_contains("no reply within");
}

#[test]
fn signal_ends_wait_for_rate_limit() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(200, &redis.get_url());
    let load = start_load_until_logged(project.add_settings("[database]", "rate = 1"), "loading entries");
    load.send_signal(Signal::TERM);
    wait_until("the load releases its lock", || redis.query_command::<Vec<String>>("KEYS *:lock").is_empty());
}
