//! `replay`, against an HTTP server that records its requests.

mod own_traffic;
mod pacing;
mod selection;

use serde_json::Value;

use crate::support::*;

const REPLAY_JOB: &str = r#"store = "store"
metrics = "metrics.prom"
[logs]
paths = ["logs/*"]
max_age = "off"
[rank]
method = "last"
coverage = 1.0
[[cache]]
name = "page"
match = "GET /p/{id:int}"
[cache.replay]
url = "${APPLICATION_URL}"
rate = 1000
concurrency = 1
"#;

/// Logs each of `targets` at least twice, and more often than the next.
pub fn create_project(server: &HttpServer, targets: &[impl AsRef<str>]) -> TestProject {
    let mut project = TestProject::new();
    project.env.push(("APPLICATION_URL", server.url.clone()));
    project.write_file("job.toml", REPLAY_JOB);
    for (index, target) in targets.iter().enumerate() {
        project.append_to_file("logs/a", format_log_line(0, target.as_ref()).repeat(targets.len() + 1 - index));
    }
    project
}

pub fn build_targets(count: usize) -> Vec<String> {
    (1..=count).map(|id| format!("/p/{id}")).collect()
}

/// Starts a server that reports a cache miss for the first request of each target, and then hits.
pub fn start_caching_server() -> HttpServer {
    HttpServer::start(|request| {
        build_response(200, &[if request.repeat_count == 0 { "X-Cache: MISS" } else { "X-Cache: HIT" }], "page")
    })
}

/// Returns the report of a replay, after asserting that every planned URL has one outcome.
#[track_caller]
fn parse_report(output: Output) -> Value {
    let report = output.parse_json()["replay"].clone();
    let sum: u64 = report["outcomes"].as_object().unwrap().values().map(|count| count.as_u64().unwrap()).sum();
    assert_eq!(report["planned"], sum, "{report}");
    report
}

#[test]
fn run_requests_planned_urls_hottest_first_then_a_sample() {
    let server = start_caching_server();
    let targets = build_targets(30);
    let project = create_project(&server, &targets);
    let report = parse_report(project.run_subcommand("run").assert_exit_code(0));
    assert_eq!(report["outcomes"]["fetched"], 30);
    assert_eq!(report["samples"][0]["hits"], 10);

    let requests = server.list_requests();
    assert_eq!(server.list_targets(), targets);
    assert_eq!(requests.len(), 40);
    assert!(requests.iter().all(|request| request.method == "GET"));
    assert!(requests.iter().all(|request| request.client_address == requests[0].client_address));
    assert!(project.read_file("metrics.prom").contains(r#"preheat_replay_urls{name="job",outcome="fetched"} 30"#));
    assert_eq!(project.run_successfully("status")["last_load"]["counts"]["replay"]["planned"], 30);
}

#[test]
fn command_needs_no_job_and_dry_run_sends_nothing() {
    let server = start_caching_server();
    let project = create_project(&server, &["/b/", "/a/c"]);
    let arguments = format!("replay logs/a --url {} --match /{{page:path}}", server.url);
    let output = project.run_preheat(&format!("{arguments} --dry-run")).assert_exit_code(0);
    output.assert_output_contains(&format!("{0}/b/\n{0}/a/c\n", server.url));
    assert!(server.list_requests().is_empty());

    let output = project.run_preheat(&format!("{arguments} -H 'Accept: text/html'")).assert_exit_code(0);
    output.assert_output_contains("2 URLs: 2 fetched");
    assert_eq!(server.list_requests()[0].get_header("Accept"), Some("text/html"));
}

#[test]
fn job_loads_rows_and_replays_urls() {
    let server = start_caching_server();
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    let cache = format!("[[cache]]\nname = 'page'\nmatch = '/p/{{id}}'\nreplay.url = '{}'\n[[cache]]", server.url);
    project.edit_job("[[cache]]", &cache);
    let run = project.run_successfully("run");
    assert_eq!(run["load"]["written"], 3);
    assert_eq!(run["replay"]["outcomes"]["fetched"], 3);
    assert_eq!(project.run_successfully("audit")["checked"], 3);
}

#[test]
fn application_that_does_not_cache_is_reported() {
    let server = HttpServer::start(|request| {
        // A slower second response rules out the other evidence of caching.
        std::thread::sleep(std::time::Duration::from_millis(500 * request.repeat_count as u64));
        build_response(200, &["X-Cache-Status: MISS", "Vary: Accept-Language, Cookie"], "page")
    });
    let output = create_project(&server, &["/p/1"]).run_subcommand("run").assert_exit_code(3);
    output
        .assert_output_contains("reported a cache miss for 1 of 1")
        .assert_output_contains("vary by `accept-language`");
}

/// `prepare_project` can move the store. Its result is dropped at the end.
pub fn assert_lock_excludes_second_replay<T>(prepare_project: impl FnOnce(&mut TestProject) -> T) {
    let (release_sender, release_receiver) = std::sync::mpsc::channel::<()>();
    let server = HttpServer::start(move |_| {
        let _ = release_receiver.recv();
        build_response(200, &[], "page")
    });
    let mut project = create_project(&server, &["/p/1"]);
    let _guard = prepare_project(&mut project);
    project.add_settings("[cache.replay]", "timeout = '5m'");
    let first_run = project.start_subcommand("run");
    wait_until("the first request arrives", || !server.list_requests().is_empty());
    project.run_subcommand("load").assert_exit_code(4);
    drop(release_sender);
    first_run.wait_for_output().assert_exit_code(0);
    project.run_successfully("load");
}

#[test]
fn second_replay_exits_while_lock_is_held() {
    assert_lock_excludes_second_replay(|_| ());
}

#[test]
fn invalid_settings_are_usage_errors() {
    let server = start_caching_server();
    let cases = [
        ("GET /p", "POST /p", "needs a route for GET"),
        ("{id:int}", "{rest:path}/edit", "whole last segment"),
        ("name = \"page\"", "name = 'page'\nttl = '1h'", "`ttl` cannot be used with `replay`"),
        ("rate = 1000", "rate = 0", "`replay.rate` must be"),
        ("rate = 1000", "headers = { A = \"b\\r\\nC: d\" }", "control character"),
        ("${APPLICATION_URL}", "127.0.0.1:1", "has no scheme"),
    ];
    for (old_text, new_text, message) in cases {
        let project = create_project(&server, &["/p/1"]);
        project.edit_job(old_text, new_text).run_subcommand("run").assert_exit_code(2).assert_output_contains(message);
    }
}

#[test]
fn https_requires_a_trusted_certificate() {
    let server = start_caching_server();
    let certificates = create_certificates();
    let directory = certificates.path();
    let port = reserve_port();
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|name| format!("{name}_temp_path .;"));
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
         http {{ access_log off; {} server {{ listen 127.0.0.1:{port} ssl; ssl_certificate server.pem;
         ssl_certificate_key server.key; location / {{ proxy_pass {}; }} }} }}",
        temp_paths.concat(),
        server.url
    );
    std::fs::write(directory.join("nginx.conf"), config).unwrap();
    let mut command = std::process::Command::new("nginx");
    let _nginx = Process::start_server(command.args(["-c", "nginx.conf", "-e", "error.log", "-p"]).arg(directory));
    wait_for_port(port);

    let mut project = create_project(&server, &["/p/1"]);
    let format_path = |name: &str| directory.join(name).display().to_string();
    project.env.extend([
        ("APPLICATION_URL", format!("https://127.0.0.1:{port}")),
        ("SSL_CERT_FILE", format_path("other.pem")),
    ]);
    project.run_subcommand("run").assert_exit_code(1).assert_output_contains("certificate");
    project.env.push(("SSL_CERT_FILE", format_path("ca.pem")));
    project.run_successfully("run");
    assert_eq!(server.list_targets(), ["/p/1"]);
}
