//! Open transactions, as MySQL shows them to a user with the PROCESS privilege.

use super::*;

#[test]
fn mysql_names_open_writer_and_ignores_open_reader() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_mysql(None);
    let project = create_project(&database, &redis);
    let mut execute_sql = database.open_session();
    execute_sql("GRANT PROCESS ON *.* TO reader; BEGIN; SELECT * FROM product");
    assert_loads(&project, &redis);

    redis.execute_command("FLUSHALL");
    execute_sql("UPDATE product SET name = 'private' WHERE id = 1");
    let output = project.add_settings("[load]", "probation = '4s'").run_subcommand("load").assert_exit_code(3);
    output.assert_output_contains("(connection ").assert_output_excludes("private");
    assert!(redis.list_products().is_empty());
}
