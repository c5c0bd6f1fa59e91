//! Loads whose values come from a cache's `http`.

use crate::support::*;

const JSON_TYPE: &str = "Content-Type: application/json; charset=utf-8";
const SQL_SETTING: &str = r#"sql = "SELECT id, name FROM product WHERE id IN (:id)""#;

/// Returns a project with no database, whose log has one request for each of `ids`.
fn create_project(api: &HttpServer, redis: &RedisServer, ids: &[&str]) -> TestProject {
    let mut project = TestProject::new();
    project.env.extend([("REDIS_URL", redis.get_url()), ("API_URL", api.url.clone()), ("API_KEY", "hunter2".into())]);
    project.edit_job("[database]\nurl = \"${DATABASE_URL}\"\n", "").edit_job("{id:int}", "{id}");
    project.edit_job(SQL_SETTING, "http = { url = '${API_URL}/items/{id}', headers = { X-Key = '${API_KEY}' } }");
    project.write_file("logs/a", ids.iter().map(|id| format_log_line(0, &format!("/p/{id}"))).collect::<String>());
    project
}

#[test]
fn json_bodies_are_rendered_verified_and_marked_absent() {
    let api = HttpServer::start(|request| {
        let read_count = request.repeat_count;
        match request.target.as_str() {
            "/items/stable" => build_response(200, &[JSON_TYPE], format!(r#"{{"name":"a","took":{read_count}}}"#)),
            "/items/edited" => build_response(200, &[JSON_TYPE], format!(r#"{{"name":"v{read_count}"}}"#)),
            "/items/rejected" => build_response(400, &[], ""),
            _ => build_response(404, &[], ""),
        }
    });
    let redis = RedisServer::start("");
    let project = create_project(&api, &redis, &["stable", "edited", "missing", "rejected"]);
    project.append_to_file("job.toml", "value = { title = '{name}' }\nabsent = { value = 'none', ttl = '5m' }");
    let output = project.run_subcommand("run").assert_exit_code(3).assert_output_contains("`name` changed");
    let load = &output.parse_json()["load"];
    assert_eq!([&load["written"], &load["changed"], &load["marked"], &load["invalid"]], [1, 1, 1, 1]);
    assert_eq!(redis.get_text("product:stable").unwrap(), r#"{"title":"a"}"#);
    assert_eq!(redis.get_text("product:edited"), None);
    assert_eq!(redis.get_text("product:missing").unwrap(), "none");
    assert!(api.list_requests().iter().all(|request| request.get_header("X-Key") == Some("hunter2")));
}

#[test]
fn parameters_are_encoded_and_byte_bodies_are_stored_unchanged() {
    let api = HttpServer::start(|_| build_response(200, &["Content-Type: application/x-protobuf"], b"\x08\xff\x00"));
    let redis = RedisServer::start("");
    let project = create_project(&api, &redis, &["a%3Fb=%23%0D%0A", "%2E%2E", "..%2Fadmin"]);
    assert_eq!(project.run_successfully("run")["load"]["invalid"], 2);
    assert_eq!(api.list_targets(), ["/items/a%3Fb%3D%23%0D%0A"]);
    let value: Vec<u8> = redis::cmd("GET").arg("product:a?b=#\r\n").query(&mut redis.connect()).unwrap();
    assert_eq!(value, b"\x08\xff\x00");
}

#[test]
fn transient_status_is_retried() {
    let api = HttpServer::start(|request| match request.repeat_count {
        0 => build_response(503, &[], ""),
        _ => build_response(200, &[JSON_TYPE], "[1]"),
    });
    let redis = RedisServer::start("");
    create_project(&api, &redis, &["1"]).run_successfully("run");
    assert_eq!(redis.get_text("product:1").unwrap(), "[1]");
}

#[test]
fn error_pages_fail_the_load_and_store_nothing() {
    let redis = RedisServer::start("");
    let cases = [
        (403, JSON_TYPE, "403 Forbidden"),
        (302, "Location: /login", "redirects are not followed"),
        (200, "Content-Type: text/html", "returned HTML"),
        (200, JSON_TYPE, "not valid JSON"),
    ];
    for (status, header, message) in cases {
        let api = HttpServer::start(move |_| build_response(status, &[header], "<h1>Sign in</h1>"));
        let output = create_project(&api, &redis, &["1"]).run_subcommand("run -vv").assert_exit_code(1);
        output.assert_output_contains(message).assert_output_excludes("hunter2");
        assert_eq!(redis.get_text("product:1"), None);
    }
}

#[test]
fn placeholder_cannot_select_the_server() {
    let api = HttpServer::start(|_| build_response(404, &[], ""));
    let project = create_project(&api, &RedisServer::start(""), &["1"]);
    let output = project.edit_job("/items/{id}", "{id}").run_subcommand("run").assert_exit_code(2);
    output.assert_output_contains("only in its path and query");
}

#[test]
fn api_that_finds_no_id_writes_no_marker() {
    let api = HttpServer::start(|_| build_response(404, &[], ""));
    let redis = RedisServer::start("");
    let project = create_project(&api, &redis, &["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"]);
    project.append_to_file("job.toml", "absent = { value = '', ttl = '5m' }");
    project.run_subcommand("run").assert_exit_code(1).assert_output_contains("`http.url`");
    assert_eq!(redis.get_text("product:a"), None);
}

#[test]
fn check_compares_entries_with_the_api() {
    let api = HttpServer::start(|_| build_response(200, &[JSON_TYPE], r#"{"name":"a"}"#));
    let redis = RedisServer::start("");
    let project = create_project(&api, &redis, &["1", "2"]);
    redis::cmd("SET").arg("product:1").arg(r#"{"name":"a"}"#).arg("EX").arg(3600).exec(&mut redis.connect()).unwrap();
    let output = project.run_preheat("check job.toml").assert_exit_code(0);
    output.assert_output_contains("2 of the 2 hottest ids have a row").assert_output_excludes("hunter2");
    assert_eq!(redis.get_text("product:2"), None);

    let failing_api = HttpServer::start(|_| build_response(403, &[], ""));
    let output = create_project(&failing_api, &redis, &["1"]).run_preheat("check job.toml").assert_exit_code(1);
    output.assert_output_contains("403 Forbidden").assert_output_excludes("hunter2");
}

#[test]
fn explain_requests_the_api_only_to_show_a_value() {
    let api = HttpServer::start(|_| build_response(200, &[JSON_TYPE], r#"{"name":"kettle"}"#));
    let project = create_project(&api, &RedisServer::start(""), &["1"]);
    let arguments = format!("explain job.toml '{}'", format_log_line(0, "/p/7"));
    project.run_preheat(&arguments).assert_exit_code(0).assert_output_contains("product:7");
    assert!(api.list_requests().is_empty());

    let output = project.run_preheat(&format!("{arguments} --values")).assert_exit_code(0);
    output.assert_output_contains(r#"{"name":"kettle"}"#).assert_output_excludes("hunter2");
    assert_eq!(api.list_targets(), ["/items/7"]);
}

#[test]
fn read_of_large_bodies_ends_at_its_byte_limit() {
    // The first id is small, so the second batch has the four others. With 64 connections, a read may hold 768 KiB.
    let api = HttpServer::start(|request| {
        let size_bytes = if request.target == "/items/a" { 1 } else { 500_000 };
        build_response(200, &["Content-Type: application/octet-stream"], vec![b'x'; size_bytes])
    });
    let redis = RedisServer::start("");
    let project = create_project(&api, &redis, &["a", "b", "c", "d", "e"]);
    project.add_settings("[load]", "connections = 64").append_to_file("job.toml", "immutable = true");
    assert_eq!(project.run_successfully("run")["load"]["written"], 5);
    let targets: Vec<_> = api.list_requests().into_iter().map(|request| request.target).collect();
    assert_eq!(targets[..4], ["/items/a", "/items/b", "/items/c", "/items/b"]);
}

#[test]
fn audit_splits_a_batch_that_exceeds_its_byte_limit() {
    let api = HttpServer::start(|_| build_response(200, &["Content-Type: application/octet-stream"], vec![0; 7 << 20]));
    let redis = RedisServer::start("");
    let project = create_project(&api, &redis, &["a", "b", "c", "d", "e", "f"]);
    project.run_successfully("ingest");
    project.run_successfully("rank");
    assert_eq!(project.run_successfully("audit")["checked"], 6);
    assert_eq!(api.list_requests()[5].target, "/items/a");
}
