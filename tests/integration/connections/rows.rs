//! Rows whose zone, size or content needs care.

use super::*;

#[test]
fn mysql_timestamp_is_an_instant_in_any_server_zone() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_mysql_in_zone("CET-1CEST,M3.5.0,M10.5.0/3");
    let project = create_project(&database, &redis);
    // Winter, and the seconds before and after the start of summer time.
    let instants = [1_768_000_000, 1_774_745_999, 1_774_746_000];
    let mut execute_sql = database.open_session();
    execute_sql("ALTER TABLE product ADD created TIMESTAMP NULL");
    for (id, instant) in (1..).zip(instants) {
        execute_sql(&format!("UPDATE product SET created = FROM_UNIXTIME({instant}) WHERE id = {id}"));
    }
    project.edit_job("[logs]", "timezone = 'Asia/Tokyo'\n[logs]").edit_job("id, name", "id, created");
    project.add_settings("[[cache]]", "value = { unix = '{created|unix}', text = '{created}' }");
    assert_loads(&project, &redis);
    let texts = ["2026-01-10T00:06:40+01:00", "2026-03-29T01:59:59+01:00", "2026-03-29T03:00:00+02:00"];
    for ((id, instant), text) in (1..).zip(instants).zip(texts) {
        assert_eq!(
            redis.get_text(&format!("product:{id}")).unwrap(),
            format!(r#"{{"unix":{instant},"text":"{text}"}}"#)
        );
    }
}

/// The query takes over 3 s, and never pauses for long. Only its last row has an id.
fn get_slow_scan_sql(database: &DatabaseServer) -> &'static str {
    if database.is_postgres {
        "SELECT NULLIF(n / 12000, 0) AS id, CASE WHEN n % 1000 = 0 THEN pg_sleep(0.3)::text END AS pause \
         FROM generate_series(1, 12000) n"
    } else {
        "SELECT NULLIF(id DIV 5, 0) AS id, SLEEP(0.7) AS pause, REPEAT('x', 100000) AS padding FROM product"
    }
}

#[test]
fn slow_bloom_query_outlasts_query_timeout() {
    for database in DatabaseServer::start_mysql_and_postgres() {
        let redis = RedisServer::start("");
        let project = create_project(&database, &redis);
        let bloom_sql = get_slow_scan_sql(&database);
        project.add_settings("[[cache]]", &format!("bloom = {{ key = 'ids', sql = \"{bloom_sql}\" }}"));
        let report = project.add_settings("[database]", "timeout = '3s'").run_successfully("load");
        assert_eq!(report["filters"][0]["ids"], 1);
        assert!(redis.get_ttl("ids") > 0);
    }
}

#[test]
fn slow_ids_query_outlasts_query_timeout() {
    let redis = RedisServer::start("");
    for database in DatabaseServer::start_mysql_and_postgres() {
        let project = create_project(&database, &redis);
        let ids_sql = get_slow_scan_sql(&database);
        project.edit_job("match = \"GET /p/{id:int}\"", &format!("ids = \"{ids_sql}\""));
        redis.execute_command("FLUSHALL");
        assert_eq!(project.add_settings("[database]", "timeout = '3s'").run_successfully("load")["written"], 1);
    }
}

#[test]
fn oversized_and_undecodable_rows_fail_only_their_ids() {
    let redis = RedisServer::start("");
    let database = DatabaseServer::start_postgres(None);
    let project = create_project(&database, &redis);
    // Id 1 is too large. Id 2 has a date that cannot be represented, and id 3 divides by zero.
    let columns = "id, repeat('x', CASE id WHEN 1 THEN 5000000 END) AS body, 1 / (id - 3) AS ratio, \
                   CASE id WHEN 2 THEN date '5000000-01-01' END AS day";
    let report = project.edit_job("id, name", columns).run_subcommand("load").assert_exit_code(3).parse_json();
    assert_eq!(["too_big", "invalid", "written"].map(|outcome| report["load"][outcome].clone()), [1, 2, 2]);
}
