//! `watch` keeps the plan in Redis. Its reloads after a flush and its traffic spikes are in `unattended`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::Signal;

use crate::protocol::format_product_json;
use crate::support::*;

pub struct Watcher {
    process: Process,
    port: u16,
}

impl Watcher {
    pub fn start(project: &TestProject) -> Watcher {
        Watcher::start_with_options(project, "")
    }

    pub fn start_with_options(project: &TestProject, options: &str) -> Watcher {
        let port = reserve_port();
        let process = project.start_subcommand(&format!("watch --listen 127.0.0.1:{port} {options}"));
        wait_for_port(port);
        Watcher { process, port }
    }

    fn request_path(&self, path: &str) -> String {
        request_path(self.port, path)
    }

    pub fn stop(self) -> Output {
        self.process.send_signal(Signal::TERM);
        self.process.wait_for_output()
    }

    pub fn wait_until_ready(&self) {
        wait_until("readiness", || self.request_path("/readyz").contains(" 200 "));
    }

    pub fn wait_for_events(&self, event_name: &str, min_count: u64) {
        wait_until(event_name, || {
            let metrics = self.request_path("/metrics");
            let line = metrics.lines().find(|line| line.contains(&format!("event=\"{event_name}\"")));
            line.is_some_and(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap() >= min_count)
        });
    }
}

/// Returns the response with its status line.
pub fn request_path(port: u16, path: &str) -> String {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

fn format_recent_request(id: u32, age_minutes: i64) -> String {
    let time = (chrono::Utc::now() - chrono::TimeDelta::minutes(age_minutes)).format("%d/%b/%Y:%T");
    format!("192.0.2.1 - - [{time} +0000] \"GET /p/{id} HTTP/1.1\" 200 5 \"-\" \"test\"\n")
}

fn count_products(redis: &RedisServer) -> usize {
    redis.query_command::<Vec<String>>("KEYS product:*").len()
}

/// Runs `command`, a Lua call on `key`, for each key that matches `pattern`, atomically.
fn apply_to_keys(redis: &RedisServer, pattern: &str, command: &str) {
    let script = format!("for _, key in ipairs(redis.call('KEYS', '{pattern}')) do redis.call({command}) end");
    redis::cmd("EVAL").arg(script).arg(0).exec(&mut redis.connect()).unwrap();
}

#[test]
fn refresh_replaces_changed_rows() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(50, &redis.get_url());
    project.edit_job("\"1h\"", "'5s'");
    let watcher = Watcher::start(&project);
    watcher.wait_until_ready();
    project.execute_sqlite("UPDATE product SET name = 'v1'");
    watcher.wait_for_events("refreshed", 3);
    wait_until("the new row", || redis.get_text("product:7").is_some_and(|value| value.contains("v1")));
}

#[test]
fn lost_keys_are_restored_beside_unrelated_keys() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(300, &redis.get_url());
    redis::cmd("EVAL")
        .arg("for i = 1, 5000 do redis.call('SET', 'session:' .. i, 1) end")
        .arg(0)
        .exec(&mut redis.connect())
        .unwrap();
    let watcher = Watcher::start(&project);
    let losses = [("product:2*", "'DEL', key"), ("product:*", "'PEXPIRE', key, 700")];
    for (reload_count, (pattern, command)) in (1..).zip(losses) {
        watcher.wait_for_events("reloaded", reload_count);
        apply_to_keys(&redis, pattern, command);
        watcher.wait_for_events("reloaded", reload_count + 1);
        wait_until("all products", || count_products(&redis) == 300);
    }
}

#[test]
fn auxiliary_keys_and_queried_ids_are_restored() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(30, &redis.get_url());
    let settings = "ids = 'SELECT id FROM product'
        bloom = { key = 'filter', sql = 'SELECT id FROM product', application_adds = true }
        ranking = { key = 'ranking' }";
    project.edit_job("match = \"GET /p/{id:int}\"", settings);
    let watcher = Watcher::start(&project);
    for command in ["FLUSHALL", "DEL filter"] {
        watcher.wait_until_ready();
        redis.execute_command(command);
        wait_until(command, || {
            redis.query_command::<u64>("EXISTS filter ranking") == 2 && count_products(&redis) == 30
        });
    }
    project.run_successfully("load");
}

#[test]
fn reload_includes_ids_repeated_in_live_log() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    project.execute_sqlite("INSERT INTO product VALUES (50, ''), (51, ''), (52, '')");
    let watcher = Watcher::start(&project);
    watcher.wait_until_ready();
    let format_request = |id| format_recent_request(id, 0);
    // The spike of id 52 shows that the lines before it have been read.
    project
        .write_file("logs/live", format_request(50).repeat(2) + &format_request(51) + &format_request(52).repeat(100));
    watcher.wait_for_events("warmed", 1);
    redis.execute_command("FLUSHALL");
    watcher.wait_for_events("reloaded", 2);
    assert!(redis.get_text("product:50").is_some());
    assert_eq!(redis.get_text("product:51"), None);
}

#[test]
fn reload_includes_ids_logged_between_last_ingest_and_start() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    project.execute_sqlite("INSERT INTO product VALUES (50, ''), (51, ''), (52, '')");
    project.run_successfully("load");
    // The TTL is 60 minutes. The spike of id 52 shows that the lines before it have been read.
    let requests = [format_recent_request(51, 90), format_recent_request(50, 30), format_recent_request(52, 0)];
    project.write_file("logs/live", requests.map(|request| request.repeat(100)).concat());
    let watcher = Watcher::start(&project);
    watcher.wait_for_events("warmed", 1);
    assert_eq!(redis.get_text("product:50"), None, "an old spike must not be warmed");
    redis.execute_command("FLUSHALL");
    watcher.wait_for_events("reloaded", 1);
    assert!(redis.get_text("product:50").is_some());
    assert_eq!(redis.get_text("product:51"), None);
}

#[test]
fn edited_job_replaces_entries_of_ids_from_live_log() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    project.execute_sqlite("INSERT INTO product VALUES (50, 'v0')");
    let watcher = Watcher::start(&project);
    watcher.wait_until_ready();
    project.write_file("logs/live", format_recent_request(50, 0).repeat(100));
    watcher.wait_for_events("warmed", 1);
    std::fs::remove_file(project.get_path("logs/live")).unwrap();
    project.add_settings("[[cache]]", "value = 'new {name}'");
    wait_until("the new format", || redis.get_text("product:50").as_deref() == Some("new v0"));
}

#[test]
fn edited_job_replaces_entries_and_invalid_edit_is_ignored() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    let watcher = Watcher::start(&project);
    watcher.wait_until_ready();
    project.edit_job("ttl =", "value = '{name'\nttl =");
    watcher.wait_for_events("fault", 1);
    project.edit_job("'{name'", "'new {name}'");
    wait_until("the new format", || redis.get_text("product:1").as_deref() == Some("new v0"));
    watcher.stop().assert_exit_code(0).assert_output_contains("job_changed");
}

#[test]
fn failed_reload_backs_off_and_delays_readiness() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    project.execute_sqlite("ALTER TABLE product RENAME TO renamed_product");
    let watcher = Watcher::start(&project);
    watcher.wait_for_events("backing_off", 1);
    assert!(watcher.request_path("/healthz").contains(" 200 "));
    assert!(watcher.request_path("/readyz").contains(" 503 "));
    assert!(watcher.request_path("/other").contains(" 404 "));
    project.execute_sqlite("ALTER TABLE renamed_product RENAME TO product");
    watcher.wait_until_ready();
    assert_eq!(count_products(&redis), 3);
}

#[test]
fn listen_rejects_address_in_use() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let arguments = format!("watch --listen {}", listener.local_addr().unwrap());
    TestProject::new().run_subcommand(&arguments).assert_exit_code(2).assert_output_contains("--listen: cannot listen");
}

#[test]
fn replayed_cache_is_requested_at_start_and_after_flush() {
    let redis = RedisServer::start("");
    redis.execute_command("SET page 1");
    let application = tiny_http::Server::http("127.0.0.1:0").unwrap();
    let mut project = TestProject::new();
    project.env.push(("REDIS_URL", redis.get_url()));
    let replay_setting = format!("replay = {{ url = 'http://{}' }}", application.server_addr());
    let load_settings = &DEFAULT_JOB[DEFAULT_JOB.find("sql =").unwrap()..];
    project.edit_job(load_settings, &replay_setting).write_file("logs/a", format_log_line(0, "/p/1"));
    project.run_successfully("ingest");
    project.run_successfully("rank");
    let request_count = Arc::new(AtomicUsize::new(0));
    let server_count = request_count.clone();
    std::thread::spawn(move || {
        for request in application.incoming_requests() {
            server_count.fetch_add(usize::from(request.url() == "/p/1"), Ordering::Relaxed);
            request.respond(tiny_http::Response::from_string("page")).unwrap();
        }
    });

    let watcher = Watcher::start(&project);
    watcher.wait_until_ready();
    let initial_count = request_count.load(Ordering::Relaxed);
    assert!(initial_count > 0);
    redis.execute_command("FLUSHALL");
    wait_until("a second replay", || request_count.load(Ordering::Relaxed) > initial_count);
}

#[test]
fn keys_deleted_during_reload_are_restored() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(200, &redis.get_url());
    project.edit_job("200ms", "2s");
    let _watcher = Watcher::start(&project);
    wait_until("the first writes", || count_products(&redis) == 200);
    apply_to_keys(&redis, "product:*7", "'DEL', key");
    wait_until("all products", || count_products(&redis) == 200);
}

/// The steps of "Moving to a new Redis" in docs/operations.md.
#[test]
fn second_load_after_cutover_removes_stale_entries() {
    let [old_redis, new_redis] = [RedisServer::start(""), RedisServer::start("")];
    let mut project = TestProject::create_shop(20, &old_redis.get_url());
    let old_watcher = Watcher::start(&project);
    old_watcher.wait_until_ready();
    project.env.push(("REDIS_URL", new_redis.get_url()));
    assert_eq!(project.run_successfully("load")["written"], 20);

    project.execute_sqlite("UPDATE product SET name = 'v1' WHERE id = 1; DELETE FROM product WHERE id = 2");
    old_redis.execute_command("DEL product:1 product:2");
    // The old watcher's records of its writes share the store with those of the new Redis.
    old_watcher.wait_for_events("reloaded", 2);
    assert_eq!(new_redis.get_text("product:1"), Some(format_product_json(1, "v0")));

    project.run_successfully("load");
    assert_eq!(new_redis.get_text("product:1"), Some(format_product_json(1, "v1")));
    assert_eq!(new_redis.get_text("product:2"), None);
    assert_eq!(count_products(&new_redis), 19);
}
