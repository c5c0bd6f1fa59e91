//! The URLs that applications already have.

use super::*;

#[test]
fn postgres_url_selects_schema_and_reachable_host() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_postgres(None);
    let mut project = create_project(&database, &redis);
    database.open_session()(
        r#"CREATE SCHEMA "Shop"; CREATE TABLE "Shop".product AS SELECT id, 'other' AS name FROM product"#,
    );
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", reserve_port(), database.port);
    project.env.push(("DATABASE_URL", format!("postgresql+psycopg://reader@{hosts}/shop?schema=Shop&pgbouncer=true")));
    project.env.push(("DATABASE_PASSWORD", "hunter2".into()));
    project.add_settings("[database]", "password = '${DATABASE_PASSWORD}'");
    assert_loads(&project, &redis);
    assert_eq!(redis.get_text("product:1").unwrap(), r#"{"id":1,"name":"other"}"#);

    project.env.push(("DATABASE_URL", format!("{}_typo;password=hunter2", database.get_url())));
    project
        .run_subcommand("load")
        .assert_exit_code(1)
        .assert_output_contains("shop_typo")
        .assert_output_excludes("hunter");
}

#[test]
fn mysql_accepts_go_dsn_and_socket() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_mysql(None);
    let mut project = create_project(&database, &redis);
    project.env.push(("DATABASE_URL", format!("reader:hunter2@tcp(127.0.0.1:{})/shop?parseTime=true", database.port)));
    assert_loads(&project, &redis);
    let socket = database.get_data_directory().join("socket");
    project.env.push(("DATABASE_URL", format!("mysql2://reader:hunter2@localhost/shop?socket={}", socket.display())));
    assert_loads(&project, &redis);
}

#[test]
fn mariadb_accepts_ed25519_user() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_mariadb(&[]);
    let project = create_project(&database, &redis);
    database.open_session()(
        "INSTALL SONAME 'auth_ed25519'; ALTER USER reader IDENTIFIED VIA ed25519 USING PASSWORD('hunter2')",
    );
    assert_loads(&project, &redis);
}

#[test]
fn redis_url_selects_database_and_socket() {
    let directory = create_temp_directory();
    let socket = directory.path().join("redis.sock").display().to_string();
    let redis = RedisServer::start(&format!("unixsocket {socket}"));
    let mut project = TestProject::create_shop(PRODUCT_COUNT, "");
    for url in [format!("{}?db=3", redis.get_url()), format!("unix://{socket}?db=3")] {
        project.env.push(("REDIS_URL", url));
        assert_loads(&project, &redis);
        assert!(redis.query_command::<String>("INFO keyspace").contains("db3:"));
        assert_eq!(redis.count_keys(), 0);
    }
}
