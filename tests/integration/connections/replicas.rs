//! Replica detection, for a user who has only the SELECT privilege.

use super::*;

#[test]
fn writable_mariadb_replica_is_rejected() {
    let redis = RedisServer::start("");
    let primary = DatabaseServer::start_mariadb(&["--server-id=1", "--log-bin=binlog"]);
    let replica = DatabaseServer::start_mariadb(&["--server-id=2"]);
    primary.add_products(PRODUCT_COUNT);
    let mut project = create_project(&replica, &redis);
    primary.open_session()("RESET MASTER");
    replica.open_session()(&format!(
        "CHANGE MASTER TO master_host = '127.0.0.1', master_port = {}, master_user = 'root', master_delay = 600; START SLAVE",
        primary.port
    ));
    project.run_subcommand("load").assert_exit_code(1).assert_output_contains("it is a replica");

    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", replica.port, primary.port);
    project.env.push(("DATABASE_URL", format!("mysql://reader:hunter2@{hosts}/shop")));
    assert_loads(&project, &redis);

    replica.open_session()("STOP SLAVE");
    project.env.push(("DATABASE_URL", replica.get_url()));
    project.run_subcommand("check").assert_output_contains("cannot establish");
    project
        .edit_job("\"1h\"", "'1h'\nimmutable = true")
        .run_subcommand("load")
        .assert_output_excludes("cannot establish");
    project
        .edit_job("immutable = true", "")
        .run_subcommand("load")
        .assert_exit_code(0)
        .assert_output_contains("cannot establish");
}
