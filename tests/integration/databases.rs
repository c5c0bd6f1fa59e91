//! Loads from real MySQL and PostgreSQL servers.

use crate::protocol::{count_stale_entries, run_with_updates};
use crate::support::databases::DatabaseServer;
use crate::support::*;

const PRODUCT_SQL: &str = "SELECT id, name FROM product WHERE id IN (:id)";
const ABSENT_SETTING: &str = "absent = { value = '', ttl = '1m' }";
/// In seconds. A verified entry has the job's TTL of one hour, less jitter.
const MIN_VERIFIED_TTL: i64 = 3000;

fn create_project(product_count: i64, database: &DatabaseServer, redis: &RedisServer) -> TestProject {
    let mut project = TestProject::create_shop(product_count, &redis.get_url());
    project.env.push(("DATABASE_URL", database.get_url()));
    project
}

fn set_job_sql(project: &TestProject, sql: &str) {
    project.edit_job(&format!("\"{PRODUCT_SQL}\""), &format!("'''{sql}'''"));
}

/// Each case is a column type, an SQL literal and the expected JSON.
fn assert_columns_encode_as_json(database: &DatabaseServer, cases: &[[&str; 3]]) {
    let mut definitions = String::new();
    let mut literals = String::new();
    let mut expected_members = String::new();
    for (index, [column_type, literal, json]) in cases.iter().enumerate() {
        definitions += &format!(", c{index} {column_type}");
        literals += &format!(", {literal}");
        expected_members += &format!(r#","c{index}":{json}"#);
    }
    let setup_sql = if database.is_postgres { "CREATE TYPE mood AS ENUM ('ok')" } else { "SET sql_mode = ''" };
    database.open_session()(&format!(
        "{setup_sql}; CREATE TABLE product (id INT{definitions}); INSERT INTO product VALUES (1{literals})"
    ));
    let redis = RedisServer::start("");
    create_project(1, database, &redis).edit_job("id, name", "*").run_successfully("load");
    assert_eq!(redis.get_text("product:1").unwrap(), format!(r#"{{"id":1{expected_members}}}"#));
}

#[test]
fn mysql_column_types_encode_as_json() {
    let cases = [
        ["DECIMAL(30,10)", "-12345678901234567890.5", "-12345678901234567890.5000000000"],
        ["DECIMAL(6,2) ZEROFILL", "0.5", "0.50"],
        ["BIGINT UNSIGNED", "18446744073709551615", "18446744073709551615"],
        ["FLOAT", "0.1", "0.1"],
        ["DATE", "'0000-00-00'", r#""0000-00-00""#],
        ["DATETIME(6)", "'2026-03-01 10:00:00.5'", r#""2026-03-01T10:00:00.500000""#],
        ["TIME", "'-100:00:01'", r#""-100:00:01""#],
        ["BLOB", "x'00ff'", r#""AP8=""#],
        ["TEXT", "'\"中😀'", r#""\"中😀""#],
        ["BIT(9)", "b'100000001'", "257"],
        ["ENUM('a')", "'a'", r#""a""#],
        ["INT", "NULL", "null"],
    ];
    assert_columns_encode_as_json(&DatabaseServer::start_mysql(None), &cases);
}

#[test]
fn postgres_column_types_encode_as_json() {
    let cases = [
        ["NUMERIC", "-12345678901234567890.050", "-12345678901234567890.050"],
        ["NUMERIC", "0.00001", "0.00001"],
        ["NUMERIC", "100000000", "100000000"],
        ["NUMERIC", "'NaN'", r#""NaN""#],
        ["REAL", "0.1", "0.1"],
        ["TIMESTAMPTZ", "'1999-03-01 10:00:00.5+01'", r#""1999-03-01T09:00:00.500000Z""#],
        ["TIMETZ", "'10:00:01+02'", r#""10:00:01+02:00""#],
        ["INTERVAL", "'1 month 2 days 1.5 seconds'", r#""P1M2DT1.5S""#],
        ["DATE", "'infinity'", r#""infinity""#],
        ["INET", "'192.0.2.1'", r#""192.0.2.1""#],
        ["VARBIT", "B'100000001'", r#""100000001""#],
        ["INT[][]", "'{{1,NULL},{3,4}}'", "[[1,null],[3,4]]"],
        ["JSONB", r#"'{"a": 1.10}'"#, r#"{"a":1.10}"#],
        ["UUID", "'6BA7B810-9DAD-11D1-80B4-00C04FD430C8'", r#""6ba7b810-9dad-11d1-80b4-00c04fd430c8""#],
        ["BYTEA", r"'\x00ff'", r#""AP8=""#],
        ["mood", "'ok'", r#""ok""#],
        ["BOOL", "true", "true"],
    ];
    assert_columns_encode_as_json(&DatabaseServer::start_postgres(None), &cases);
}

#[test]
fn mysql_accepts_backslash_escapes_and_hash_comments() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_mysql(None);
    database.add_products(2);
    let project = create_project(2, &database, &redis);
    set_job_sql(&project, "SELECT id, '5\\' pole' AS name # was = :name; why?\nFROM product WHERE id IN (:id)");
    project.run_successfully("load");
    assert_eq!(redis.get_text("product:2").unwrap(), r#"{"id":2,"name":"5' pole"}"#);
}

#[test]
fn postgres_accepts_array_slices_and_not_in() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_postgres(None);
    database.add_products(3);
    let project = create_project(3, &database, &redis);
    set_job_sql(&project, "SELECT (ARRAY[7, 8, 9])[1:id] AS slice FROM product WHERE id NOT IN (:id) ORDER BY id");
    project.add_settings("[[cache]]", "list = true").run_successfully("load");
    assert_eq!(redis.get_text("product:1").unwrap(), r#"[{"slice":[7,8]},{"slice":[7,8,9]}]"#);
    assert_eq!(redis.get_text("product:3").unwrap(), r#"[{"slice":[7]},{"slice":[7,8]}]"#);
}

#[test]
fn ids_are_bound_as_data_and_collation_matches_are_not_absent() {
    for database in DatabaseServer::start_mysql_and_postgres() {
        let redis = RedisServer::start("");
        let project = create_project(1, &database, &redis);
        database.open_session()(
            "CREATE TABLE product (id INT PRIMARY KEY, name VARCHAR(9));
             INSERT INTO product VALUES (7, 'Abc'), (8, 'it''s')",
        );
        let ids =
            ["7", "007", "99999999999", "abc", "Abc", "it's", "%22%5C,%7D", "%00", "x'%20OR%201=1--", "%F0%9F%98%80"];
        project.append_to_file("logs/a", ids.map(|id| format_log_line(9, &format!("/t/{id}"))).concat());
        project.edit_job("/p/{id:int}", "/t/{id}").add_settings("[[cache]]", ABSENT_SETTING).run_successfully("run");
        assert_eq!(redis.get_text("product:7").unwrap(), r#"{"id":7,"name":"Abc"}"#);
        assert_eq!(redis.get_text("product:007"), None);

        set_job_sql(&project, "SELECT name AS id FROM product WHERE name IN (:id)");
        project.edit_job("product:{id}", "name:{id}").run_successfully("load");
        assert_eq!(redis.get_text("\"name:it's\"").unwrap(), r#"{"id":"it's"}"#);
        // Only MySQL's default collation matches `abc` to `Abc`.
        assert_eq!(redis.get_text("name:abc"), database.is_postgres.then(String::new));
        assert_eq!(redis.get_text("\"name:x' OR 1=1--\"").unwrap(), "");
    }
}

/// Asserts that `run` fails with `expected_message`, prints no password, and writes no key or absent marker.
#[track_caller]
fn assert_run_fails(project: &TestProject, redis: &RedisServer, expected_message: &str) -> Output {
    let output = project.run_subcommand("run").assert_exit_code(1).assert_output_contains(expected_message);
    assert_eq!(redis.count_keys(), 0);
    output.assert_output_excludes("hunter")
}

#[test]
fn query_errors_name_their_cause_and_write_nothing() {
    for database in DatabaseServer::start_mysql_and_postgres() {
        let redis = RedisServer::start("");
        let project = create_project(5, &database, &redis);
        project.add_settings("[[cache]]", ABSENT_SETTING);
        let missing_table_message = if database.is_postgres {
            r#"/shop: relation "product" does not exist"#
        } else {
            "/shop: Table 'shop.product' doesn't exist"
        };
        assert_run_fails(&project, &redis, missing_table_message);

        database.add_products(5);
        let slow_expression = if database.is_postgres {
            "pg_sleep(5)::text"
        } else {
            "(SELECT count(*) FROM information_schema.columns a, information_schema.columns b, \
             information_schema.columns c)"
        };
        project.add_settings("[database]", "timeout = '500ms'").edit_job("id, name", &format!("id, {slow_expression}"));
        assert_run_fails(&project, &redis, "a query exceeded `database.timeout`");
    }
}

#[test]
fn postgres_errors_are_classified_in_any_message_language() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_postgres_in_locale("de_DE");
    let project = create_project(5, &database, &redis);
    assert_run_fails(&project, &redis, "Relation »product« existiert nicht");

    // An id outside the column's range is an invalid argument. An invalid row would give exit code 3.
    database.add_products(5);
    project.append_to_file("logs/a", format_log_line(9, "/p/99999999999"));
    let report = project.run_successfully("run");
    assert_eq!(report["load"]["invalid"], 1);
    assert_eq!(report["load"]["written"], 5);

    redis.execute_command("FLUSHALL");
    project.add_settings("[database]", "timeout = '500ms'").add_settings("[load]", "retry = '0s'");
    project.edit_job("id, name", "id, pg_sleep(5)::text");
    assert_run_fails(&project, &redis, "a query exceeded `database.timeout`");
}

#[test]
fn connection_errors_name_their_cause_and_write_nothing() {
    for database in DatabaseServer::start_mysql_and_postgres() {
        let redis = RedisServer::start("");
        let mut project = create_project(5, &database, &redis);
        project.add_settings("[[cache]]", ABSENT_SETTING);
        project.env.push(("DATABASE_URL", database.get_url().replace("hunter2", "hunter3")));
        let denial_message = if database.is_postgres {
            r#"password authentication failed for user "reader""#
        } else {
            "Access denied for user 'reader'"
        };
        assert_run_fails(&project, &redis, denial_message);

        let mut closed_port_url = url::Url::parse(&database.get_url()).unwrap();
        closed_port_url.set_port(Some(reserve_port())).unwrap();
        project.env.push(("DATABASE_URL", closed_port_url.into()));
        project.add_settings("[load]", "retry = '0s'");
        let report = assert_run_fails(&project, &redis, "refused").parse_json();
        // Ranking runs without the database: once in `create_project`, and once in each `run`.
        assert_eq!(report["rank"]["generation"], 3);
    }
}

#[test]
fn load_reconnects_after_killed_connections() {
    const PRODUCT_COUNT: i64 = 4000;
    for database in DatabaseServer::start_mysql_and_postgres() {
        let redis = RedisServer::start("");
        let project = create_project(PRODUCT_COUNT, &database, &redis);
        database.add_products(PRODUCT_COUNT);
        let mut execute_sql = database.open_session();
        let mut redis_connection = redis.connect();
        let update_product = |id| {
            execute_sql(&format!("UPDATE product SET name = 'v1' WHERE id = {id}"));
            redis::cmd("DEL").arg(format!("product:{id}")).exec(&mut redis_connection).unwrap();
        };
        let updated_ids = run_with_updates(PRODUCT_COUNT, update_product, || {
            let load = project.add_settings("[redis]", "rate = 2000").start_subcommand("load");
            for key_count in [300, 900, 1500] {
                wait_until("the load writes more keys", || redis.count_keys() > key_count);
                database.kill_readers();
            }
            assert_eq!(load.wait_for_output().assert_exit_code(0).parse_json()["load"]["unverified"], 0);
        });
        assert_eq!(count_stale_entries(&redis, &updated_ids), 0);
        assert!(redis.list_products().iter().all(|product| product.ttl_seconds > MIN_VERIFIED_TTL));
    }
}

#[test]
fn replica_serves_only_first_read() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_mysql(None);
    let project = create_project(50, &database, &redis);
    database.add_products(50);
    // The project's SQLite file keeps the old rows, as a lagging replica would.
    database.open_session()("UPDATE product SET name = 'v1' WHERE id <= 5");
    let output = project.add_settings("[database]", "replica = 'sqlite:shop.db'").run_subcommand("load");
    let output = output.assert_exit_code(3).assert_output_contains("lagging replica");
    assert_eq!(output.parse_json()["load"]["changed"], 5);
    assert_eq!(redis.get_text("product:1"), None);
    assert_eq!(redis.list_products().len(), 45);

    database.open_session()("SET GLOBAL read_only = 1");
    project.run_subcommand("load").assert_exit_code(1).assert_output_contains("it is a replica");
}

#[test]
fn tls_certificates_are_verified() {
    let redis = RedisServer::start("");
    let certificates = create_certificates();
    for database in [
        DatabaseServer::start_mysql(Some(certificates.path())),
        DatabaseServer::start_postgres(Some(certificates.path())),
    ] {
        let mut project = create_project(5, &database, &redis);
        database.add_products(5);
        project.env.push(("DATABASE_URL", database.get_url().replace(":hunter2", "") + "?sslmode=require"));
        project.write_file("password", "hunter2\n");
        project.add_settings("[database]", "password_file = 'password'");
        project.run_subcommand("load").assert_exit_code(1).assert_output_contains("certificate");

        project.add_settings("[database]", &format!("ca_file = '{}/other.pem'", certificates.path().display()));
        project.run_subcommand("load").assert_exit_code(1).assert_output_contains("certificate");

        assert_eq!(project.edit_job("other.pem", "ca.pem").run_successfully("load")["planned"], 5);
    }
}
