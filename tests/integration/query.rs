//! `preheat query`: its results beside DuckDB's on the same store, and its guards.

use std::fs::File;

use serde_json::{Value, json};

use crate::support::*;

/// 2026-03-28, the day before Europe's clocks change, in `format_log_line`'s seconds.
const FIRST_SECOND: i64 = 27 * 86_400;

/// Three days of skewed requests, with a second log whose lines lack some fields.
fn create_project() -> TestProject {
    let project = TestProject::new();
    project.edit_job("/p/{id:int}", "/product/{id:int}").edit_job("1.0", "0.8");
    let mut access_log = String::new();
    let mut json_log = String::new();
    for index in 0..3000_i64 {
        let second = FIRST_SECOND + 86 * index;
        let id = 1 + (index * index * 7919 % 1009).pow(3) / 3_000_000;
        let status = if index % 17 == 0 { 404 } else { 200 };
        let line = format_log_line(second, &format!("/product/{id}"));
        access_log += &line.replace(" 200 5 ", &format!(" {status} {} ", index * 7907 % 20_011));
        if index % 10 == 0 {
            let time = 1_772_323_200.25 + second as f64;
            let mut event = json!({ "time": time, "method": "POST", "path": "/café", "host": "shop.example" });
            if index % 30 == 0 {
                event["status"] = 500.into();
                event["duration_ms"] = (index as f64 / 8.0).into();
            }
            json_log += &format!("{event}\n");
        }
    }
    project.write_file("logs/access.log", access_log);
    project.write_file("logs/api.jsonl", json_log);
    project.run_successfully("ingest");
    project.run_successfully("rank");
    project
}

fn run_query(project: &TestProject, sql: &str) -> Output {
    project.run_subcommand(&format!("query -- {}", shell_words::quote(sql)))
}

/// Returns each statement with the comments above it.
fn read_queries(file_name: &str) -> Vec<String> {
    let text = std::fs::read_to_string(get_repository_path(&format!("tests/queries/{file_name}"))).unwrap();
    text.split_terminator(";\n").map(String::from).collect()
}

fn run_duckdb(project: &TestProject, queries: &[String]) -> Vec<Value> {
    project.write_file("queries.json", json!(queries).to_string());
    let mut command = project.build_command(get_tool_path("query/bin/python"));
    command.arg(get_repository_path("tests/queries/run_duckdb.py"));
    serde_json::from_str(&capture_stdout(command.stdin(File::open(project.get_path("queries.json")).unwrap()))).unwrap()
}

/// Keeps 10 digits of a fraction. DuckDB's side prints times without `Z`.
fn normalize_value(value: &Value) -> String {
    match value {
        Value::Number(number) if let (true, Some(float)) = (number.is_f64(), number.as_f64()) => {
            let rounded = if float.fract() == 0.0 { float } else { format!("{float:.9e}").parse().unwrap() };
            // Adding zero turns -0.0 into 0.0.
            (rounded + 0.0).to_string()
        }
        Value::String(text) => format!("{:?}", text.trim_end_matches('Z')),
        Value::Array(items) => items.iter().map(normalize_value).collect::<Vec<_>>().join(" "),
        Value::Object(columns) => columns.values().map(normalize_value).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}

fn normalize_rows(rows: &Value, sql: &str) -> Vec<String> {
    let mut rows: Vec<_> = rows.as_array().unwrap().iter().map(normalize_value).collect();
    let has_final_order =
        sql.rsplit_once("ORDER BY").is_some_and(|(_, rest)| rest.matches(')').count() == rest.matches('(').count());
    if !has_final_order {
        rows.sort();
    }
    rows
}

/// Asserts that no result differs from DuckDB's, and returns the queries that only `preheat` refused.
fn compare_with_duckdb(project: &TestProject, queries: &[String]) -> Vec<String> {
    let mut refusals = Vec::new();
    let mut differences = Vec::new();
    for (sql, expected) in queries.iter().zip(run_duckdb(project, queries)) {
        let output = run_query(project, sql);
        if output.exit_code != 0 {
            assert!([1, 2].contains(&output.exit_code) && output.stderr.len() < 500, "{sql}: {output:?}");
            refusals.extend(expected.is_array().then(|| format!("{sql}\n{}", output.stderr)));
        } else if let Value::String(error) = &expected {
            differences.push(format!("{sql}\nDuckDB: {error}"));
        } else {
            let actual_rows = normalize_rows(&output.parse_json(), sql);
            let expected_rows = normalize_rows(&expected, sql);
            if actual_rows != expected_rows {
                let first = actual_rows.iter().zip(&expected_rows).find(|(actual, expected)| actual != expected);
                differences.push(format!("{sql}\n{} and {} rows: {first:?}", actual_rows.len(), expected_rows.len()));
            }
        }
    }
    println!("{} of {} refused:\n{}", refusals.len(), queries.len(), refusals.join("\n"));
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
    refusals
}

#[test]
fn results_match_duckdb() {
    let queries = read_queries("sample_shop.sql");
    assert!(queries.len() >= 100);
    let refusals = compare_with_duckdb(&create_project(), &queries);
    assert!(20 * refusals.len() <= queries.len(), "more than 5% were refused");
}

#[test]
#[ignore = "needs PREHEAT_REAL_DATA"]
fn real_data_results_match_duckdb() {
    let data_directory = std::env::var("PREHEAT_REAL_DATA").expect("PREHEAT_REAL_DATA is set");
    let data_sets = [
        ("erddap", "erddap/access.log*", "match = 'GET /erddap/tabledap/{id}.*'"),
        ("retail", "retail/sales.csv.gz", "fields = { id = 'StockCode' }"),
    ];
    for (name, logs, route) in data_sets {
        let project = TestProject::new();
        project.edit_job("logs/*", &format!("{data_directory}/{logs}")).add_settings("[logs]", "max_rejected = 0.5");
        project.edit_job("match = \"GET /p/{id:int}\"", route).edit_job("1.0", "0.8");
        project.run_successfully("ingest");
        project.run_successfully("rank");
        let mut queries = read_queries("public_logs.sql");
        queries.retain(|sql| sql.contains(&format!("-- {name}\n")));
        assert!(queries.len() >= 6);
        assert_eq!(compare_with_duckdb(&project, &queries), [""; 0]);
    }
}

#[test]
fn only_queries_run() {
    let project = create_project();
    let manifest = project.read_file("store/manifest.json");
    let statements = [
        "COPY hot TO 'written.parquet'",
        "EXPLAIN ANALYZE COPY hot TO 'written.parquet'",
        "CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION 'written.parquet'",
        "CREATE TABLE t AS SELECT 1",
        "SELECT 1 INTO t",
        "INSERT INTO runs SELECT * FROM runs",
        "WITH t AS (SELECT 1) DELETE FROM hot",
        "DROP TABLE hot",
        "SET datafusion.execution.batch_size = 1",
        "SELECT 1; COPY hot TO 'written.parquet'",
    ];
    for sql in statements {
        run_query(&project, sql).assert_exit_code(2);
    }
    assert!(!project.get_path("written.parquet").exists());
    assert_eq!(project.read_file("store/manifest.json"), manifest);
}

#[test]
fn column_names_and_row_order_are_stable() {
    let project = create_project();
    let run_to_csv = |sql: &str| run_query_with(&project, sql, "--format csv").stdout;
    assert_eq!(
        run_to_csv("SELECT count(*), max(status), 1 AS Path, 2 FROM events"),
        "len,status,Path,literal\n3300,500,1,2\n"
    );
    assert_eq!(run_to_csv("SELECT min(status), max(status) FROM events"), "min(status),max(status)\n200,500\n");
    assert_eq!(run_to_csv("SELECT p.id, h.id FROM plan p, hot h LIMIT 0"), "id,id:h\n");
    assert_eq!(run_to_csv("SELECT max(ts) - min(ts) AS d FROM events"), "d\n2d 23h 38m 34s\n");
    let times = run_to_csv("SELECT min(ts) AS utc, min(ts) AT TIME ZONE 'Asia/Tokyo' AS tokyo FROM events");
    assert_eq!(times, "utc,tokyo\n2026-03-28T00:00:00Z,2026-03-28T09:00:00\n");
    assert_eq!(
        project.query_rows("SELECT id FROM hot"),
        project.query_rows("SELECT id FROM hot ORDER BY period, rank")
    );
}

fn run_query_with(project: &TestProject, sql: &str, flags: &str) -> Output {
    project.run_preheat(&format!("query job.toml {} {flags}", shell_words::quote(sql))).assert_exit_code(0)
}

#[test]
fn large_sorts_aggregations_and_joins_spill() {
    let project = create_project();
    // About 100 MB of keys, against a limit of 64 MiB.
    let keys = "WITH k AS (SELECT lpad(CAST(value AS TEXT), 500, 'x') AS key FROM generate_series(1, 200000))";
    let queries = [
        ("SELECT right(key, 6) FROM (SELECT key, row_number() OVER (ORDER BY key) AS n FROM k) WHERE n = 1", "100000"),
        ("SELECT count(*) FROM (SELECT key FROM k GROUP BY key)", "200000"),
        ("SELECT count(*) FROM k a JOIN k b ON a.key = b.key", "200000"),
    ];
    for (sql, expected) in queries {
        let output = run_query_with(&project, &format!("{keys} {sql}"), "--memory 64MiB --format csv");
        assert_eq!(output.stdout.lines().last(), Some(expected), "{sql}");
    }
}

#[test]
fn syntax_that_would_give_another_result_is_refused() {
    let project = create_project();
    let queries = [
        "SELECT id FROM counts EXCEPT ALL SELECT id FROM hot",
        "SELECT id FROM counts INTERSECT ALL SELECT id FROM hot",
        "SELECT count(*) FROM events TABLESAMPLE SYSTEM (1)",
        "SELECT count(*) FROM events WHERE path SIMILAR TO '/p.*'",
        "SELECT log(8, 2)",
        "SELECT 2 ^ 3",
    ];
    for sql in queries {
        run_query(&project, sql).assert_exit_code(2);
    }
    let polars_syntax = "SELECT avg(status = 404) FROM events WHERE path REGEXP '^/caf'";
    assert_eq!(project.query_rows(polars_syntax), ["0.0"]);
}

#[test]
fn deeply_nested_sql_is_refused() {
    let project = create_project();
    for sql in [format!("SELECT {}1{}", "(".repeat(5000), ")".repeat(5000)), format!("SELECT 1{}", "+1".repeat(50_000))]
    {
        run_query(&project, &sql).assert_exit_code(2).assert_output_contains("limit");
    }
}
