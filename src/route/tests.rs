use super::*;

fn parse_job(caches: &str) -> Job {
    Job::parse(&format!("store = 's'\n{caches}"), "job.toml".as_ref()).unwrap()
}

fn parse_single_cache_job(settings: &str) -> Job {
    parse_job(&format!("[[cache]]\nname = 'c'\n{settings}"))
}

fn build_event(request: &str) -> Event<'_> {
    let (method, target) = request.split_once(' ').unwrap();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    Event {
        method: method.as_bytes().into(),
        host: b"shop.example".into(),
        path: path.as_bytes().into(),
        query: query.as_bytes().into(),
        status: Some(404),
        ..Event::default()
    }
}

fn route_request(settings: &str, request: &str) -> Vec<String> {
    let job = parse_single_cache_job(settings);
    let mut ids = Vec::new();
    Router::new(&job).route_event(&build_event(request), |_, id| ids.push(String::from_utf8(id.to_vec()).unwrap()));
    ids
}

#[test]
fn patterns_capture_canonical_ids() {
    let uuid = "6ba7b810-9dad-11d1-80b4-00c04fd430c8";
    let cases = [
        ("GET /p/{id:int}", "GET /p/007", Some("7")),
        ("GET /p/{id:int}", "GET /p/000", Some("0")),
        ("GET /p/{id:int}", "GET /p/7abc", None),
        ("GET /p/{id:int}", "GET /p/18446744073709551615", Some("18446744073709551615")),
        ("GET /p/{id:int}", "GET /p/18446744073709551616", None),
        ("GET /p/{id:int}", "POST /p/7", None),
        ("GET /p/{id:int}", "GET /p/7/reviews", None),
        ("GET /p/{id:int}", "GET /%70/%37?x=1", Some("7")),
        ("GET|HEAD /p/{id}", "HEAD /p/a+b%2Fc%2520", Some("a+b/c%20")),
        ("/p/{id}", "PUT /p/", None),
        ("/p/{id}", "GET /p/%FF", None),
        ("/café/{id}", "GET /caf%C3%A9/1", Some("1")),
        ("/p/{id:uuid}", "GET /p/6BA7B810-9DAD-11D1-80B4-00C04FD430C8", Some(uuid)),
        ("/t/{name}.*", "GET /t/sea.csv.gz", Some("sea")),
        ("/t/{name}.json", "GET /t/a.b.json", Some("a.b")),
        ("/t/*-{id:int}", "GET /t/red-shoe-12", Some("12")),
        ("/t/*/{id}", "GET /t/a/b/c", None),
        ("/t/{id}/**", "GET /t/a/b/c", Some("a")),
        ("/s?q={q}&lang=de", "GET /s?x=1&lang=de&q=a+b%2B", Some("a b+")),
        ("/s?q={q}&lang=de", "GET /s?q=a&lang=en", None),
        ("/s?q={q}", "GET /s?qq=a", None),
        ("/{lang}/{slug}", "GET /de/a%2Fb", Some("de/a%2Fb")),
        ("GET /", "GET /", Some("")),
    ];
    for (pattern, request, expected_id) in cases {
        assert_eq!(
            route_request(&format!("match = '{pattern}'"), request),
            Vec::from_iter(expected_id),
            "{pattern} on {request}"
        );
    }
}

#[test]
fn event_counts_once_when_several_patterns_match() {
    assert_eq!(route_request("match = ['/p/{id}', '/*/{id}']", "GET /p/1"), ["1"]);
}

#[test]
fn each_key_of_a_command_counts() {
    assert_eq!(route_request("match = 'GET item:{id:int}'", "MGET item:1 user:2 item:3:tags item:04"), ["1", "4"]);
    for patterns in ["'GET /p/{id:int}', 'item:{id:int}'", "'item:{id:int}', 'GET /p/{id:int}'"] {
        assert_eq!(route_request(&format!("match = [{patterns}]"), "MGET item:1 item:2"), ["1", "2"]);
        assert_eq!(route_request(&format!("match = [{patterns}]"), "GET /p/3"), ["3"]);
    }
}

#[test]
fn defaults_fill_missing_parameters() {
    let paged = "match = ['/s?q={q}&page={page:int}', '/tag/{q}']\ndefaults = { page = 1 }";
    assert_eq!(route_request(paged, "GET /s?q=a"), ["a/1"]);
    assert_eq!(route_request(paged, "GET /s?page=02&q=a"), ["a/2"]);
    assert_eq!(route_request(paged, "GET /tag/b"), ["b/1"]);
}

#[test]
fn fields_supply_parameters() {
    assert_eq!(
        route_request("match = '/p/{id}'\nfields = { site = { from = 'host', pattern = '^(\\w+)' } }", "GET /p/1"),
        ["1/shop"]
    );
    assert_eq!(route_request("match = '/p/{id}'\nfields = { code = { from = 'status' } }", "GET /p/1"), ["1/404"]);
}

#[test]
fn status_and_host_filters_exclude_events() {
    assert!(route_request("match = '/p/{id}'\nstatus = ['2xx', 304]", "GET /p/1").is_empty());
    assert!(route_request("match = '/p/{id}'\nhost = 'blog.example'", "GET /p/1").is_empty());
}

#[test]
fn joined_values_round_trip() {
    let values = ["a/b", "50%2F", ""];
    let joined = String::from_utf8(id::join_values(&values, &mut Vec::new()).to_vec()).unwrap();
    assert_eq!(id::split_values(&joined, 3), values);
}

#[test]
fn prefix_filter_keeps_every_matching_cache() {
    let routes = ["'/p/{id}'", "'/p1/{id}'", "['/a/b/{id}', '/a/c/{id}']", "'/api/v1/catalogue/x/{id}'", "'/{id}/7'"];
    let caches =
        routes.iter().enumerate().map(|(index, route)| format!("[[cache]]\nname = 'c{index}'\nmatch = {route}\n"));
    let job = parse_job(&caches.collect::<String>());
    let cases: [(&str, &[usize]); 7] = [
        ("/p/7", &[0, 4]),
        ("/%701/8", &[1]),
        ("/a/c/8", &[2]),
        ("/api/v1/catalogue/x/8", &[3]),
        ("/api/v1/catalogue/%78/8", &[3]),
        ("/api/v1/catalogue/y/8", &[]),
        ("/p", &[]),
    ];
    for (path, expected) in cases {
        let event = Event { path: path.as_bytes().into(), ..Event::default() };
        let mut cache_indexes = Vec::new();
        Router::new(&job).route_event(&event, |cache_index, _| cache_indexes.push(cache_index));
        assert_eq!(cache_indexes, expected, "{path}");
    }
}

#[test]
fn only_key_lists_are_split_at_spaces() {
    assert_eq!(PathSyntax::KeyList.split_path(b"a:1 b:2").collect::<Vec<_>>(), [b"a:1", b"b:2"]);
    assert_eq!(PathSyntax::Url.split_path(b"/a b").collect::<Vec<_>>(), [b"/a b"]);
}

#[test]
fn explanation_names_matching_pattern_or_each_mismatch() {
    let job = parse_single_cache_job("match = ['item:{id:int}', 'user:{id:int}']");
    let explain_request = |request| Router::new(&job).explain_match(&job.caches[0], &build_event(request));
    assert_eq!(explain_request("MGET cart:1 user:2").unwrap(), "user:{id:int}");
    assert_eq!(
        explain_request("MGET cart:1 item:x").unwrap_err(),
        ["`item:{id:int}`: a segment does not fit its pattern or type", "`user:{id:int}`: the path differs"]
    );
}

#[test]
fn stored_query_has_only_routed_parameters() {
    let job = parse_single_cache_job("match = '/s?q={q}'");
    assert_eq!(StoredFieldFilter::new(&job).filter_query(b"token=secret&%71=a&q=b", &mut Vec::new()), b"%71=a&q=b");
    assert_eq!(StoredFieldFilter::find_missing_names(&job.caches[0], &["?page".to_owned()].into()), ["?q"]);
    assert!(StoredFieldFilter::find_missing_names(&job.caches[0], &["query".to_owned()].into()).is_empty());
}

#[test]
fn text_under_wildcard_is_masked_and_id_is_not() {
    let job = parse_single_cache_job("match = '/u/{id}/**'");
    let mask_request = |request| {
        let masked_event = PathMasker::new(&job).mask_event(&build_event(request), RouteOutcome::Matched);
        masked_event.map(|event| String::from_utf8(event.path.to_vec()).unwrap())
    };
    assert_eq!(mask_request("GET /u/jo/reset/a1b2c3").unwrap(), "/u/jo/reset/{masked}");
    assert_eq!(mask_request("GET /u/jo@example.com/orders"), None);
}
