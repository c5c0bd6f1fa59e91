//! Which URLs and headers a replay sends.

use super::*;

#[test]
fn sends_only_successful_gets_with_named_query_parameters() {
    let server = start_caching_server();
    let project =
        create_project(&server, &["/p/007", "/s?token=secret&q=a+b%26c", "/s?page=2&q=x", "/s?q=x", "/other"]);
    project.edit_job(r#""GET /p/{id:int}""#, "['/p/{id:int}', '/s?q={q}&page={page:int}']\ndefaults = { page = 1 }");
    for (old_text, new_text) in [("GET", "POST"), ("GET", "HEAD"), (" 200 ", " 404 "), (" 200 ", " 302 ")] {
        project.append_to_file("logs/a", format_log_line(1, "/p/2").replace(old_text, new_text).repeat(9));
    }
    project.append_to_file("logs/a", format_log_line(1, "/p/3").replace(" 200 ", " 304 "));
    project.run_successfully("run");
    assert_eq!(server.list_targets(), ["/p/007", "/s?q=a+b%26c", "/s?page=2&q=x", "/s?q=x", "/p/3"]);
}

#[test]
fn catch_all_skips_single_requests_tokens_and_dot_segments() {
    let server = start_caching_server();
    let targets = ["/w/a/b/", "/w/é", "/w/u/9f86d081884c7d659a2f", "/w/logout", "/w/%2e%2e/admin", "/w/a%0d%0aX:1"];
    let project = create_project(&server, &targets);
    project.edit_job("/p/{id:int}", "/w/{page:path}");
    project.append_to_file("logs/a", format_log_line(1, "/w/once"));
    let outcomes = &parse_report(project.run_subcommand("run").assert_exit_code(0))["outcomes"];
    assert_eq!(server.list_targets(), ["/w/a/b/", "/w/%C3%A9"]);
    assert_eq!([&outcomes["requested_once"], &outcomes["sensitive"], &outcomes["invalid"]], [1, 2, 2]);
    let stored_paths = "SELECT path FROM events UNION SELECT id FROM counts UNION SELECT id FROM plan";
    let paths = project.query_rows(&format!("SELECT * FROM ({stored_paths}) WHERE path LIKE '/w/u/%'"));
    assert_eq!(paths, ["/w/u/{masked}"]);
}

#[test]
fn catch_all_skips_compound_actions_and_sensitive_query_values() {
    let server = start_caching_server();
    let targets = ["/w/a?v=2", "/w/a?v=logout", "/w/a?v=9f86d081884c7d659a2f", "/w/newsletter-unsubscribe/12?v=1"];
    let project = create_project(&server, &targets);
    project.edit_job("/p/{id:int}", "/w/{page:path}?v={v}");
    assert_eq!(parse_report(project.run_subcommand("run").assert_exit_code(0))["outcomes"]["sensitive"], 3);
    assert_eq!(server.list_targets(), ["/w/a?v=2"]);
}

#[test]
fn query_parameters_that_no_route_names_are_reported() {
    let server = start_caching_server();
    let targets = ["/?p=12", "/?p=13&utm_source=a", "/a?key=hunter2", "/a?hunter2&9f86d081884c7d659a2f=1&%1B\\x1B=1"];
    let project = create_project(&server, &targets);
    let arguments = format!("replay logs/a --url {} --dry-run", server.url);
    let output = project.run_preheat(&format!("{arguments} --match /{{page:path}}")).assert_exit_code(0);
    output.assert_output_contains("omits them: `p` (9), `key` (3). If").assert_output_excludes("hunter2");

    let routes = "--match '/{page:path}?p={value}' --match /{page:path}";
    let output = project.run_preheat(&format!("{arguments} {routes}")).assert_exit_code(0);
    output.assert_output_contains("omits them: `key` (3). If").assert_output_contains("/?p=12\n");
}

#[test]
fn replay_warns_if_catch_all_skips_every_url() {
    let server = start_caching_server();
    let project = create_project(&server, &["/w/67e55044-10b1-426f-9247-bb680e5fe0c8"]);
    project.edit_job("/p/{id:int}", "/w/{page:path}");
    project.append_to_file("logs/a", format_log_line(1, "/w/once"));
    project.run_subcommand("run").assert_exit_code(3).assert_output_contains("all 2 planned URLs were skipped");
    assert!(server.list_requests().is_empty());
}

#[test]
fn load_skips_planned_urls_that_routes_no_longer_name() {
    let server = start_caching_server();
    let project = create_project(&server, &["/p/1", "/p/2"]);
    project.run_successfully("run --dry-run");
    project.edit_job("/p/{id:int}", "/q/{id:int}");
    assert_eq!(parse_report(project.run_subcommand("load"))["outcomes"]["invalid"], 2);
    assert!(server.list_requests().is_empty());
}

#[test]
fn logs_redirects_and_proxy_variables_never_select_the_server() {
    let other_server = start_caching_server();
    let location = format!("Location: {}/p/9", other_server.url);
    let server = HttpServer::start(move |request| {
        let status = if request.target == "/p/3" { 302 } else { 200 };
        build_response(status, &[&location, "Set-Cookie: session=1"], "")
    });
    let targets = ["http://WWW.example.test/p/1".into(), format!("{}/p/2", other_server.url), "/p/3".into()];
    let mut project = create_project(&server, &targets);
    project.env.extend([("ALL_PROXY", other_server.url.clone()), ("NO_PROXY", "".into()), ("no_proxy", "".into())]);
    project.add_settings("[cache.replay]", "hosts = ['www.example.test']");
    assert_eq!(parse_report(project.run_subcommand("run").assert_exit_code(0))["outcomes"]["redirected"], 1);

    let requests = server.list_requests();
    assert_eq!(requests[0].get_header("Host"), Some("www.example.test"));
    assert_eq!(requests[1].get_header("Host"), server.url.strip_prefix("http://"));
    assert!(requests.iter().all(|request| request.get_header("Cookie").is_none()));
    assert!(other_server.list_requests().is_empty());
}

#[test]
fn each_header_value_is_requested_once_across_caches() {
    let server = start_caching_server();
    let project = create_project(&server, &["/p/1"]);
    project.add_settings("[cache.replay]", "headers = { Accept-Language = ['en', 'de'] }");
    let settings = "replay = { url = '${APPLICATION_URL}', headers = { Accept-Language = 'de' } }";
    project.append_to_file("job.toml", format!("[[cache]]\nname = 'other'\nmatch = '/p/*'\n{settings}"));
    let outcomes = &parse_report(project.run_subcommand("run").assert_exit_code(0))["outcomes"];
    assert_eq!([&outcomes["fetched"], &outcomes["duplicate"]], [2, 1]);
    let requests = server.list_requests();
    let mut languages: Vec<_> =
        requests[..2].iter().filter_map(|request| request.get_header("Accept-Language")).collect();
    languages.sort();
    assert_eq!(languages, ["de", "en"]);
}

#[test]
fn path_parameter_captures_remaining_segments() {
    let project = TestProject::new();
    project.edit_job("{id:int}", "{id:path}");
    project.write_file("logs/a", ["/p/a/b%20c/", "/p/d", "/p", "/q/e"].map(|path| format_log_line(0, path)).concat());
    project.run_successfully("ingest");
    assert_eq!(project.query_rows("SELECT id FROM counts ORDER BY id"), ["a/b c/", "d"]);
}
