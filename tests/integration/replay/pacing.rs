//! How a replay treats a slow or failing application. Durations are only asserted as lower bounds.

use std::time::Duration;

use super::*;

#[test]
fn default_rate_is_ten_requests_per_second() {
    let server = start_caching_server();
    let project = create_project(&server, &build_targets(4));
    project.edit_job("rate = 1000\nconcurrency = 1\n", "");
    let report = parse_report(project.run_subcommand("run").assert_exit_code(0));
    assert_eq!(server.list_requests().len(), 8);
    assert!(report["seconds"].as_f64().unwrap() >= 0.7);
}

#[test]
fn default_pacing_idles_for_nine_times_the_latency() {
    let server = HttpServer::start(|request| {
        if request.repeat_count == 0 {
            std::thread::sleep(Duration::from_millis(50));
        }
        build_response(200, &[], "page")
    });
    let project = create_project(&server, &build_targets(2));
    project.edit_job("rate = 1000\nconcurrency = 1\n", "").run_successfully("run");
    let requests = server.list_requests();
    assert!(requests[1].arrival_time - requests[0].arrival_time >= Duration::from_millis(500));
}

#[test]
fn retry_after_pauses_and_the_url_is_retried() {
    let server = HttpServer::start(|request| match (request.target.as_str(), request.repeat_count) {
        ("/p/2", 0) => build_response(429, &["Retry-After: 2"], ""),
        _ => build_response(200, &[], "page"),
    });
    let report = parse_report(create_project(&server, &build_targets(3)).run_subcommand("run").assert_exit_code(0));
    assert_eq!(report["outcomes"]["fetched"], 3);
    let requests = server.list_requests();
    assert_eq!(requests[2].target, "/p/2");
    assert!(requests[2].arrival_time - requests[1].arrival_time >= Duration::from_secs(2));
}

#[test]
fn distant_retry_after_stops_the_replay() {
    let server = HttpServer::start(|_| build_response(503, &["Retry-After: Fri, 01 Jan 2100 00:00:00 GMT"], ""));
    create_project(&server, &build_targets(3)).run_subcommand("run").assert_exit_code(1);
    assert_eq!(server.list_requests().len(), 1);
}

#[test]
fn sustained_server_errors_reduce_the_rate_and_stop_the_replay() {
    let server = HttpServer::start(|_| build_response(500, &[], ""));
    let output = create_project(&server, &build_targets(40)).run_subcommand("run").assert_exit_code(1);
    let report = parse_report(output.assert_output_contains("10 of the last 20 requests failed"));
    assert_eq!([&report["outcomes"]["server_error"], &report["outcomes"]["not_reached"]], [10, 30]);
    assert!(report["slowed_seconds"].as_f64().unwrap() > 0.0);
    assert_eq!(server.list_requests().len(), 10);
}

#[test]
fn oversized_body_and_timeout_are_counted() {
    let server = HttpServer::start(|_| build_response(200, &[], vec![0; 9 << 20]));
    let report = parse_report(create_project(&server, &["/p/1"]).run_subcommand("run"));
    assert_eq!(report["outcomes"]["too_large"], 1);

    let unresponsive_listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut project = create_project(&server, &["/p/1"]);
    project.env.push(("APPLICATION_URL", format!("http://{}", unresponsive_listener.local_addr().unwrap())));
    project.add_settings("[cache.replay]", "timeout = '100ms'");
    let output = project.run_subcommand("run").assert_exit_code(1).assert_output_contains("timeout");
    assert_eq!(parse_report(output)["outcomes"]["connection_error"], 1);
}

#[test]
fn sigterm_stops_the_replay_with_a_report() {
    let server = start_caching_server();
    let project = create_project(&server, &build_targets(3));
    let run = project.edit_job("rate = 1000", "rate = 0.01").start_subcommand("run");
    wait_until("the first request arrives", || !server.list_requests().is_empty());
    run.send_signal(Signal::TERM);
    assert_eq!(parse_report(run.wait_for_output().assert_exit_code(3))["outcomes"]["not_reached"], 2);
}
