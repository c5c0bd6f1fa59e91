//! `top`, `query`, `simulate` and `report`.

use std::time::Instant;

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand_distr::{Distribution, Zipf};
use serde_json::json;

use crate::support::*;

const DAY_SECONDS: i64 = 86_400;

fn create_top_project() -> TestProject {
    let project = TestProject::new();
    let lines = [
        format_log_line(0, "/p/1?token=hunter2").repeat(8),
        format_log_line(1, "/p/2"),
        format_log_line(2, r"/x\x1b[2J"),
    ];
    project.write_file("a.log", lines.concat());
    project
}

#[test]
fn top_prints_skew_without_query_strings_or_control_characters() {
    create_top_project()
        .run_preheat("top a.log")
        .assert_exit_code(0)
        .assert_output_contains("2026-03-01: 33% of the keys took 80% of the requests")
        .assert_output_excludes("hunter2")
        .assert_output_excludes("\x1b");
}

#[test]
fn top_groups_paths_by_pattern() {
    let result = create_top_project().run_preheat("top a.log --patterns --json").parse_json();
    assert_eq!(result["top"]["periods"][0]["top"][0], json!({ "id": "/p/{id:int}", "hits": 9, "share": 0.9 }));
}

/// The ids start with a spreadsheet's formula characters, and the store's path has partition and glob syntax.
fn create_query_project() -> TestProject {
    let project = TestProject::new();
    project.edit_job("{id:int}", "{id}").edit_job("store = \"store\"", "store = 'env=prod/[a] store'");
    project.write_file("logs/a", format_log_line(0, "/p/=1+1") + &format_log_line(DAY_SECONDS, "/p/-5"));
    project.run_successfully("ingest");
    project.write_file("q.sql", "\u{FEFF}SELECT id, hits FROM counts ORDER BY period;\n");
    project
}

#[test]
fn query_escapes_formulas_in_csv() {
    let output = create_query_project().run_preheat("query job.toml -f q.sql --format csv");
    assert_eq!(output.stdout, "id,hits\n'=1+1,1\n-5,1\n");
}

#[test]
fn query_reads_populated_and_empty_tables() {
    let project = create_query_project();
    assert_eq!(project.query_rows("SELECT ts, status FROM events WHERE path = '/p/-5'"), ["2026-03-02T00:00:00Z 200"]);
    assert_eq!(project.query_rows("SELECT * FROM hot"), [""; 0]);
}

#[test]
fn query_lists_columns_and_rejects_unknown_ones() {
    let project = create_query_project();
    project.run_preheat("query job.toml --tables").assert_output_contains("duration_ms");
    let output = project.run_preheat("query job.toml 'SELECT unknown_column FROM hot'");
    output.assert_exit_code(2).assert_output_contains("unknown_column");
}

#[test]
fn query_writes_and_reads_parquet() {
    let project = create_query_project();
    project.run_preheat("query job.toml -f q.sql -o out.parquet").assert_exit_code(0);
    assert_eq!(project.query_rows("SELECT sum(hits) FROM read_parquet('out.parquet')"), ["2"]);
}

#[test]
fn query_returns_null_for_field_missing_from_older_files() {
    let project = create_query_project();
    project
        .add_settings("[logs]", "keep = ['user_agent']")
        .append_to_file("logs/a", format_log_line(DAY_SECONDS + 1, "/p/9"));
    project.run_successfully("ingest");
    assert_eq!(project.query_rows("SELECT user_agent FROM events ORDER BY ts"), ["null", "null", "test"]);
}

#[test]
fn query_prunes_partitions() {
    let project = TestProject::new();
    let log: String = (0..3).map(|day| format_log_line(day * DAY_SECONDS, &format!("/p/{}", day + 1))).collect();
    project.write_file("logs/a", log);
    project.run_successfully("ingest");
    let pruned_paths: Vec<_> =
        glob::glob(project.get_path("store/**/*=2026-03-02/*").to_str().unwrap()).unwrap().collect();
    assert_eq!(pruned_paths.len(), 2);
    for path in pruned_paths {
        std::fs::write(path.unwrap(), "").unwrap();
    }
    assert_eq!(project.query_rows("SELECT id FROM counts WHERE period = '2026-03-03'"), ["3"]);
    assert_eq!(project.query_rows("SELECT path FROM events WHERE utc_date > '2026-03-02'"), ["/p/3"]);
}

/// Sends Zipf-distributed cache-aside requests to `redis`, logs them in `project`, and returns the hit ratio.
fn measure_hit_ratio(redis: &RedisServer, project: &TestProject) -> f64 {
    const REQUEST_COUNT: usize = 60_000;
    let ids = Zipf::new(50_000.0, 0.9).unwrap().sample_iter(StdRng::seed_from_u64(1)).take(REQUEST_COUNT);
    let mut connection = redis.connect();
    let value = "x".repeat(1000);
    // Redis's LRU and LFU clocks follow wall-clock seconds and minutes, so the log has the same timing.
    let start_time = Instant::now();
    let start_second = chrono::Utc::now().timestamp() % 60;
    let mut log = String::new();
    let mut hit_count = 0;
    for id in ids {
        let key = format!("product:{id}");
        match redis::cmd("GET").arg(&key).query::<Option<Vec<u8>>>(&mut connection).unwrap() {
            Some(_) => hit_count += 1,
            None => redis::cmd("SET").arg(&key).arg(&value).exec(&mut connection).unwrap(),
        }
        log += &format_log_line(start_second + start_time.elapsed().as_secs() as i64, &format!("/p/{id}"));
    }
    project.write_file("logs/a", log);
    f64::from(hit_count) / REQUEST_COUNT as f64
}

#[test]
fn simulated_hit_ratio_is_within_two_points_of_redis() {
    for policy in ["allkeys-lru", "allkeys-lfu"] {
        let redis = RedisServer::start(&format!("maxmemory 6mb\nmaxmemory-policy {policy}"));
        let project = TestProject::new();
        let expected = measure_hit_ratio(&redis, &project);
        assert!(redis.get_info_field("evicted_keys") > 5000);

        project.run_successfully("ingest");
        let result = project.run_successfully(&format!("simulate --policies {policy} --sizes {}", redis.count_keys()));
        let actual = result["results"][0]["cold"]["hit_ratio"].as_f64().unwrap();
        assert!((actual - expected).abs() < 0.02, "{policy}: simulated {actual:.4}, measured {expected:.4}");
    }
}

#[test]
fn simulated_preheating_removes_early_queries() {
    let project = TestProject::new();
    for day_start in [0, DAY_SECONDS] {
        for id in 1..=10 {
            project.append_to_file("logs/a", format_log_line(day_start + id, &format!("/p/{id}")).repeat(2));
        }
    }
    project.run_successfully("ingest");
    let simulation = project.run_successfully("simulate --sizes 10,20");
    let results = simulation["results"].as_array().unwrap();
    assert_eq!(results.len(), 28);
    assert_eq!(results[0]["cold"]["early_queries"], 10);
    assert_eq!(results[0]["preheated"]["early_queries"], 0);
    assert_eq!(simulation["advice"][1], 10);
}

/// Writes `report.html` for a project whose ids include markup, Chinese text and a long word.
pub fn create_report_project() -> TestProject {
    let redis = RedisServer::start("");
    let mut project = TestProject::new();
    project.env.push(("REDIS_URL", redis.get_url()));
    project.execute_sqlite("CREATE TABLE product (id, name); INSERT INTO product VALUES ('1', 'a')");
    let ids = [
        "1",
        "%3Cscript%3Edocument.title='run'%3C%2Fscript%3E",
        "%E7%83%AD%E9%97%A8%E5%95%86%E5%93%81",
        &"long".repeat(40),
    ];
    let format_request = |index: usize| {
        let id = ids[index * index / 7 % ids.len()];
        format_log_line(index as i64 * 1000, &format!("/p/{id}"))
    };
    project.edit_job("{id:int}", "{id}").write_file("logs/a", (0..400).map(format_request).collect::<String>());
    project.run_successfully("run");
    project.run_successfully("report -o report.html");
    project
}

#[test]
fn report_has_every_card_and_escapes_ids() {
    let page = create_report_project().read_file("report.html");
    for title in ["Coverage", "Traffic by hour", "Top keys", "Churn", "Backtest", "Expiries", "Past runs"] {
        assert!(page.contains(&format!("<h3>{title}</h3>")), "missing card `{title}`");
    }
    for text in ["热门商品", "&lt;script&gt;", "aria-label=\"Expiries\""] {
        assert!(page.contains(text), "missing `{text}`");
    }
    for text in ["<script", "src=", "href=", "NaN"] {
        assert!(!page.contains(text), "unexpected `{text}`");
    }
}
