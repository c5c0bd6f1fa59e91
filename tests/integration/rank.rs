//! `rank` and `backtest`.

use serde::Deserialize;

use crate::support::*;

const DAY_SECONDS: i64 = 86_400;

/// Formats one log line for each of the space-separated `ids`.
fn format_requests(second: i64, ids: &str) -> String {
    ids.split(' ').map(|id| format_log_line(second, &format!("/p/{id}"))).collect()
}

/// Ingests ten requests with ties, and replaces the cutoff rule with `rule`.
fn create_tied_project(rule: &str) -> TestProject {
    let project = TestProject::new();
    project.write_file("logs/a", format_requests(0, "5 5 5 5 9 9 10 10 2 100"));
    project.edit_job("coverage = 1.0", rule).run_successfully("ingest");
    project
}

#[test]
fn changed_cutoff_rule_rebuilds_hot_set_with_ties_in_byte_order() {
    let mut previous_rule = "coverage = 1.0";
    let project = create_tied_project(previous_rule);
    let cases = [
        ("coverage = 0.8", "5 10 9"),
        ("coverage = 0.81", "5 10 9 100"),
        ("top = 2", "5 10"),
        ("top_share = 0.2", "5"),
    ];
    for (rule, expected_ids) in cases {
        project.edit_job(previous_rule, rule).run_successfully("rank");
        assert_eq!(project.query_rows("SELECT id FROM hot ORDER BY rank").join(" "), expected_ids, "{rule}");
        previous_rule = rule;
    }
}

#[test]
fn hot_table_has_rank_and_running_share() {
    let project = create_tied_project("top = 2");
    project.run_successfully("rank");
    assert_eq!(
        project.query_rows("SELECT period, cache, id, hits, rank, share FROM hot ORDER BY rank"),
        ["2026-03-01 product 5 4 1 0.4", "2026-03-01 product 10 2 2 0.6"]
    );
}

#[test]
fn unchanged_counts_get_new_generation_without_reranking() {
    let project = create_tied_project("top = 1");
    assert_eq!(project.run_successfully("rank")["periods_ranked"], 1);
    assert_eq!(project.run_successfully("rank")["periods_ranked"], 0);
    project
        .run_preheat("rank job.toml")
        .assert_output_contains("generation 3")
        .assert_output_contains("20% of the keys took 40% of the requests");
}

#[test]
fn repeated_hour_at_end_of_daylight_saving_is_two_periods() {
    let project = TestProject::new();
    project.edit_job("[logs]", "timezone = 'Europe/Berlin'\n[logs]").add_settings("[rank]", "period = 'hour'");
    let october_25 = 238 * DAY_SECONDS;
    project.write_file("logs/a", format_requests(october_25 + 1800, "1") + &format_requests(october_25 + 5400, "2"));
    project.run_successfully("ingest");
    assert_eq!(
        project.query_rows("SELECT period FROM counts ORDER BY id"),
        ["2026-10-25T02:00:00+02:00", "2026-10-25T02:00:00+01:00"]
    );
}

#[test]
fn trial_ignores_later_events_and_loads_only_by_generation_number() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(3, &redis.get_url());
    project.append_to_file("logs/a", format_requests(DAY_SECONDS, "2") + &format_requests(DAY_SECONDS + 7200, "3 3"));
    project.run_successfully("ingest");
    project.run_successfully("rank");
    project.edit_job("\"last\"", "'forecast'");
    let run_trial = || {
        project.run_successfully("rank --until '2026-03-02 01:00'");
        project.query_rows("SELECT id, score FROM plan ORDER BY rank")
    };
    let expected_plan = run_trial();
    assert_eq!(expected_plan.len(), 3);

    project.append_to_file(
        "logs/a",
        format_requests(DAY_SECONDS + 7300, "7 7 7") + &format_requests(2 * DAY_SECONDS, "8"),
    );
    project.run_successfully("ingest");
    assert_eq!(run_trial(), expected_plan);

    assert_eq!(project.run_successfully("load")["generation"], 2);
    assert_eq!(redis.list_products().len(), 2);
    assert_eq!(project.run_successfully("load --generation 1")["planned"], 3);
    project.run_subcommand("load --generation 9").assert_exit_code(2).assert_output_contains("1, 2, 3, 4");
}

#[test]
fn cache_without_matches_warns_and_retains_plan() {
    let redis = RedisServer::start("");
    let project = TestProject::create_shop(30, &redis.get_url());
    project.append_to_file("logs/a", format_log_line(DAY_SECONDS, "/moved/1").repeat(50));
    let output =
        project.run_subcommand("run").assert_exit_code(3).assert_output_contains("has matched no request since");
    assert_eq!(output.parse_json()["load"]["written"], 30);

    project.edit_job("GET /p/", "GET /typo/").edit_job("max_age = \"off\"", "");
    let output = project
        .run_subcommand("run")
        .assert_exit_code(3)
        .assert_output_contains("matches no request")
        .assert_output_contains("stopped arriving");
    assert_eq!(output.parse_json()["load"]["renewed"], 30);
}

#[test]
fn host_without_recent_events_is_reported() {
    let project = TestProject::new();
    project.edit_job("\"off\"", "'2d'");
    for (host, day) in [("web1", 0), ("web2", 3)] {
        project.write_file(host, format_requests(day * DAY_SECONDS, "1"));
        project.run_subcommand(&format!("ingest {host} --host {host}"));
    }
    project
        .run_subcommand("rank")
        .assert_exit_code(3)
        .assert_output_contains("the host web1 has sent no event since 2026-03-01")
        .assert_output_excludes("web2");
}

/// Deserializing fails on a missing or null member.
#[derive(Debug, Deserialize)]
struct BacktestScore {
    last: f64,
    window: f64,
    forecast: f64,
    hindsight: f64,
    keys_needed: f64,
}

fn backtest_sample_traffic(sample_arguments: &str) -> BacktestScore {
    let project = TestProject::new();
    let sample_command = format!("sample shop --lines 150000 --days 12 --end 2026-03-12 {sample_arguments}");
    project.run_preheat(&sample_command).assert_exit_code(0);
    project.run_preheat("ingest shop/job.toml").assert_exit_code(0);
    let output = project.run_preheat("backtest shop/job.toml --periods 5 --json").assert_exit_code(0);
    BacktestScore::deserialize(&output.parse_json()["backtest"]["caches"][0]["overall"]).unwrap()
}

#[test]
fn forecast_needs_at_most_half_the_keys_for_drifting_traffic() {
    let score = backtest_sample_traffic("--drift 2 --ids 500000 --skew 1.2");
    assert!(score.keys_needed > 0.0 && score.keys_needed <= 0.5, "{score:?}");
    assert!(score.forecast > score.last, "{score:?}");
}

#[test]
fn forecast_beats_last_period_and_matches_window_for_stationary_traffic() {
    let score = backtest_sample_traffic("--drift 0");
    println!("{score:?}");
    assert!(score.last > 0.5, "{score:?}");
    assert!(score.forecast >= score.last + 0.02, "{score:?}");
    assert!(score.forecast >= score.window - 0.003, "{score:?}");
    // A forecast that read the evaluated period would approach `hindsight`.
    assert!(score.forecast <= score.hindsight - 0.02, "{score:?}");
}

const HISTORY_DAY_COUNT: i64 = 3;

/// Creates a job with `rank_settings`, and a log in which id N of 300 is requested about 60 / N times a day.
fn create_steady_project(rank_settings: &str) -> TestProject {
    let project = TestProject::new();
    project.edit_job("method = \"last\"\ncoverage = 1.0", rank_settings).edit_job("\"1h\"", "'26h'");
    let ids: Vec<i64> = (1..=300).flat_map(|id| std::iter::repeat_n(id, 60_usize.div_ceil(id as usize))).collect();
    let format_request = |index: usize| {
        // 7919 is prime, so each day is a permutation of `ids`.
        let id = ids[index * 7919 % ids.len()];
        format_log_line(index as i64 * DAY_SECONDS / ids.len() as i64, &format!("/p/{id}"))
    };
    project.write_file("logs/a", (0..HISTORY_DAY_COUNT as usize * ids.len()).map(format_request).collect::<String>());
    project
}

fn rank_new_lines(project: &TestProject) -> Vec<String> {
    project.run_successfully("ingest");
    project.run_subcommand("rank");
    project.query_rows("SELECT id FROM plan ORDER BY rank")
}

#[test]
fn default_plan_extends_hot_set_and_reports_queries_removed() {
    let project = create_steady_project("coverage = 0.8");
    let hot_set = rank_new_lines(&project);
    let plan = rank_new_lines(project.edit_job("coverage = 0.8", ""));
    assert!(hot_set.len() < 200, "{}", hot_set.len());
    assert_eq!(plan[..hot_set.len()], hot_set);
    assert_eq!(plan.len(), 300);
    assert_eq!(project.query_rows("SELECT max(rank) FROM plan"), ["300"]);

    assert_eq!(project.run_successfully("rank")["caches"][0]["savings"]["queries_removed"], 1.0);
    assert_eq!(project.run_successfully("backtest")["caches"][0]["overall"]["savings"]["planned_keys"], 300);
    let savings = &project.run_successfully("simulate --policies allkeys-lrm")["savings"];
    assert_eq!([&savings["queries_removed"], &savings["never_flushed"], &savings["cold_queries"]], [1.0, 1.0, 21.0]);
}

#[test]
fn id_requested_in_a_loop_does_not_shrink_plan() {
    for rank_settings in ["coverage = 0.8", "method = 'last'"] {
        let project = create_steady_project(rank_settings);
        let clean_count = rank_new_lines(&project).len();
        project.write_file("logs/b", format_log_line(HISTORY_DAY_COUNT * DAY_SECONDS - 600, "/p/999").repeat(20_000));
        let plan = rank_new_lines(&project);
        assert!(plan.len() * 10 > clean_count * 8, "{rank_settings}: {} of {clean_count} ids", plan.len());
        assert_eq!(project.query_rows("SELECT hits, share > 0.9 FROM hot WHERE id = '999'"), ["20000 true"]);
    }
}

#[test]
fn id_that_dominates_every_period_is_normal_traffic() {
    let project = create_steady_project("method = 'last'");
    let format_day = |day| format_log_line(day * DAY_SECONDS, "/p/999").repeat(3000);
    project.write_file("logs/b", (0..HISTORY_DAY_COUNT).map(format_day).collect::<String>());
    assert_eq!(rank_new_lines(&project), ["999"]);
}

#[test]
fn flood_of_missing_ids_does_not_grow_plan() {
    let format_missing =
        |id: i64| format_log_line(HISTORY_DAY_COUNT * DAY_SECONDS - 600, &format!("/p/{id}")).replace(" 200 ", " 404 ");
    let flood: String = (10_000..12_000).map(format_missing).collect();
    for rank_settings in ["", "method = 'last'\ncoverage = 1.0"] {
        let project = create_steady_project(rank_settings);
        project.write_file("logs/b", flood.repeat(2) + &format_missing(999).repeat(30));
        let plan = rank_new_lines(&project);
        assert_eq!(plan.len(), 301, "{rank_settings}");
        assert!(plan.contains(&"999".into()));
    }
}

#[test]
fn flood_is_recounted_once_for_all_caches() {
    let project = create_steady_project("");
    project.append_to_file("job.toml", "\n[[cache]]\nname = 'user'\nmatch = 'GET /u/{id:int}'\n");
    let format_request = |path: String| format_log_line(HISTORY_DAY_COUNT * DAY_SECONDS - 600, &path);
    let flood: String =
        (10_000..12_000).map(|id| format_request(format!("/p/{id}")).replace(" 200 ", " 404 ")).collect();
    let users: String = (10_000..12_000).map(|id| format_request(format!("/u/{id}"))).collect();
    project.write_file("logs/b", flood.repeat(2) + &users);
    project.run_successfully("ingest");
    let output = project.run_subcommand("rank -v").assert_exit_code(0);
    assert_eq!(output.stderr.matches("recounting a period").count(), 1);
    let sql = "SELECT DISTINCT cache FROM plan WHERE CAST(id AS INT) >= 10000";
    assert_eq!(project.query_rows(sql), ["user"]);
}

#[test]
fn ids_that_live_for_hours_are_planned_from_partial_period_and_get_no_estimate() {
    let project = create_steady_project("");
    // A new id appears in each hour until 14:00, and is requested during that hour.
    let format_minute = |minute: i64| format_log_line(minute * 60, &format!("/p/{}", 1000 + minute / 60));
    let hour_count = HISTORY_DAY_COUNT * 24 + 14;
    project.write_file("logs/b", (0..hour_count * 60).map(format_minute).collect::<String>());
    assert!(rank_new_lines(&project).contains(&(1000 + hour_count - 1).to_string()));

    assert!(project.run_successfully("rank")["caches"][0]["savings"].is_null());
    for command in ["rank job.toml", "backtest job.toml"] {
        project.run_preheat(command).assert_output_contains("run `preheat simulate`");
    }
    project.run_subcommand("report -o report.html").assert_exit_code(0);
    assert!(project.read_file("report.html").contains("In cache product, many ids appear within a period"));
}

#[test]
fn stray_line_in_next_period_does_not_change_plan() {
    for rank_settings in ["", "top_share = 0.5", "method = 'last'"] {
        let project = create_steady_project(rank_settings);
        let expected = rank_new_lines(&project);
        project.write_file("logs/b", format_log_line(HISTORY_DAY_COUNT * DAY_SECONDS + 23 * 3600, "/p/999"));
        assert_eq!(rank_new_lines(&project), expected, "{rank_settings}");
    }
}

#[test]
fn stray_line_does_not_complete_partial_period() {
    let project = create_steady_project("top_share = 0.5");
    let day_start = HISTORY_DAY_COUNT * DAY_SECONDS;
    let early_requests = (1..=120).map(|id| format_log_line(day_start + id, &format!("/p/{id}")));
    project
        .write_file("logs/b", early_requests.collect::<String>() + &format_log_line(day_start + 23 * 3600, "/p/999"));
    assert_eq!(rank_new_lines(&project).len(), 150);
}

#[test]
fn report_shows_conclusion_plan_and_input_quality() {
    let project = create_steady_project("");
    project
        .write_file("logs/b", format_log_line(0, "/cart/7") + &format_log_line(9 * DAY_SECONDS, "/cart/8") + "noise\n");
    rank_new_lines(&project);
    project.run_subcommand("report -o report.html").assert_exit_code(0);
    let page = project.read_file("report.html");
    let expected_texts = [
        "preheating removes 100.0% of the database queries",
        "Planned ids</th><td>300<",
        "Oldest request</th><td>2026-03-01 00:00<",
        "Lines rejected</th><td>0.1% of",
        "Requests matched</th><td>99.9% of",
        "GET /cart/{",
        "Traffic by day",
    ];
    for text in expected_texts {
        assert!(page.contains(text), "{text} is not in {page}");
    }
}

#[test]
fn tight_budget_prefers_slow_ids_and_skips_tail_without_warning() {
    let redis = RedisServer::start("");
    let mut project = TestProject::new();
    project.env.push(("REDIS_URL", redis.get_url()));
    project.execute_sqlite(
        "CREATE TABLE product (id INTEGER PRIMARY KEY, name TEXT);
         WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < 200)
         INSERT INTO product SELECT id, hex(zeroblob(500)) FROM n",
    );
    project.edit_job("method = \"last\"\ncoverage = 1.0", "").add_settings("[redis]", "max_memory = '100KiB'");
    project.edit_job("\"1h\"", "'26h'");
    let format_request = |id: i64| {
        let duration_ms = if id > 180 { 900 } else { 5 };
        format!(
            "{{\"time\":\"2026-03-01T23:00:00Z\",\"method\":\"GET\",\"path\":\"/p/{id}\",\"duration_ms\":{duration_ms}}}\n"
        )
    };
    let hot_requests: String = (1..=20).map(format_request).collect();
    project.write_file("logs/a", hot_requests.repeat(50) + &(21..=200).map(format_request).collect::<String>());
    let report = project.run_successfully("run");
    assert_eq!(report["load"]["planned"], 200);
    assert!(report["load"]["no_room"].as_u64().unwrap() > 50, "{report}");
    for id in (1..=20).chain(181..=200) {
        assert!(redis.get_text(&format!("product:{id}")).is_some(), "product:{id}");
    }
}
