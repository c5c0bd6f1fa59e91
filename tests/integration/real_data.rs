//! Public logs in the directory `PREHEAT_REAL_DATA`. `make test` runs these tests when that variable is set.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::Read;

use chrono::{DateTime, NaiveDate};
use serde_json::{Value, json};

use crate::support::databases::DatabaseServer;
use crate::support::*;

struct Request {
    date: NaiveDate,
    id: String,
}

fn get_data_path(relative_path: &str) -> String {
    let directory = std::env::var("PREHEAT_REAL_DATA").expect("set PREHEAT_REAL_DATA to the directory of public logs");
    format!("{directory}/{relative_path}")
}

/// Reads a plain or gzip file.
fn read_text(path: &str) -> String {
    let bytes = std::fs::read(path).unwrap();
    let mut decompressed = Vec::new();
    let is_gzip = flate2::read::MultiGzDecoder::new(&bytes[..]).read_to_end(&mut decompressed).is_ok();
    String::from_utf8_lossy(if is_gzip { &decompressed } else { &bytes }).into()
}

fn create_project(log_glob: &str, log_settings: &str, route: &str) -> TestProject {
    let project = TestProject::new();
    project
        .edit_job("logs/*", &get_data_path(log_glob))
        .add_settings("[logs]", log_settings)
        .edit_job("match = \"GET /p/{id:int}\"", route)
        .edit_job("coverage = 1.0", "coverage = 0.8");
    project
}

fn create_movie_project() -> TestProject {
    let log_settings = r"regex = '^\d+::(?<movie>\d+)::\d+::(?<time>\d+)$'";
    create_project("movietweetings/ratings.dat.gz", log_settings, "fields = { id = 'movie' }")
}

fn create_retail_project() -> TestProject {
    create_project("retail/sales.csv.gz", "", "fields = { id = 'StockCode' }")
}

/// Returns `DATE ID HITS` for each id in each day's 80% hot set, in rank order.
fn compute_hot_rows(requests: &[Request]) -> Vec<String> {
    let mut hits_by_date = BTreeMap::<NaiveDate, BTreeMap<&str, u64>>::new();
    for request in requests {
        *hits_by_date.entry(request.date).or_default().entry(&request.id).or_default() += 1;
    }
    let mut rows = Vec::new();
    for (date, hits_by_id) in hits_by_date {
        let total_hits: u64 = hits_by_id.values().sum();
        let mut sorted = Vec::from_iter(hits_by_id);
        sorted.sort_by_key(|&(_, hits)| Reverse(hits));
        let mut cumulative_hits = 0;
        for (id, hits) in sorted {
            rows.push(format!("{date} {id} {hits}"));
            cumulative_hits += hits;
            if 100 * cumulative_hits >= 80 * total_hits {
                break;
            }
        }
    }
    rows
}

fn build_product_sql(names_by_id: &BTreeMap<String, String>) -> String {
    let quote_literal = |text: &str| format!("'{}'", text.replace('\'', "''"));
    let rows: Vec<_> =
        names_by_id.iter().map(|(id, name)| format!("({}, {})", quote_literal(id), quote_literal(name))).collect();
    format!(
        "CREATE TABLE product (id VARCHAR(190) PRIMARY KEY, name TEXT); INSERT INTO product VALUES {}",
        rows.join(",")
    )
}

/// Runs the job against each database, checks the values in Redis and the hot sets, and returns the ingest report.
fn verify_pipeline(mut project: TestProject, requests: &[Request], names_by_id: &BTreeMap<String, String>) -> Value {
    let sql = build_product_sql(names_by_id);
    let databases = DatabaseServer::start_mysql_and_postgres();
    for database in &databases {
        database.open_session()(&sql);
    }
    project.execute_sqlite(&sql);

    let mut reports = Vec::new();
    for database_url in databases.iter().map(DatabaseServer::get_url).chain(["sqlite:shop.db".into()]) {
        let redis = RedisServer::start("");
        project.env.extend([("DATABASE_URL", database_url), ("REDIS_URL", redis.get_url())]);
        reports.push(project.run_successfully("run"));
        let planned_ids = project.query_rows("SELECT id FROM plan");
        assert!(!planned_ids.is_empty());
        for id in planned_ids {
            let expected = json!({ "id": id, "name": names_by_id[&id] }).to_string();
            assert_eq!(redis.get_text(&format!("product:{id}")), Some(expected));
        }
    }
    let hot_rows = project.query_rows("SELECT period, id, hits FROM hot ORDER BY period, rank");
    assert_eq!(hot_rows, compute_hot_rows(requests));
    reports[0]["ingest"].clone()
}

#[test]
#[ignore = "needs PREHEAT_REAL_DATA"]
fn pipeline_ranks_and_loads_movietweetings() {
    let mut requests = Vec::new();
    for line in read_text(&get_data_path("movietweetings/ratings.dat.gz")).lines() {
        let [_user, movie, _rating, epoch_seconds] = line.split("::").collect::<Vec<_>>().try_into().unwrap();
        let date = DateTime::from_timestamp(epoch_seconds.parse().unwrap(), 0).unwrap().date_naive();
        requests.push(Request { date, id: movie.into() });
    }
    let mut names_by_id = BTreeMap::new();
    for line in read_text(&get_data_path("movietweetings/movies.dat")).lines() {
        let [movie, title, _genres] = line.split("::").collect::<Vec<_>>().try_into().unwrap();
        names_by_id.insert(movie.into(), title.into());
    }
    let ingest_report = verify_pipeline(create_movie_project(), &requests, &names_by_id);
    assert_eq!(ingest_report["events"], 100_000);
}

#[test]
#[ignore = "needs PREHEAT_REAL_DATA"]
fn pipeline_ranks_and_loads_erddap() {
    let pattern =
        regex::Regex::new(r#"\[(?<time>[^\]]+)\] "GET /erddap/tabledap/(?<id>[^/?. ]+)\.[^/? ]*[? ]"#).unwrap();
    let log_paths = glob::glob(&get_data_path("erddap/access.log*")).unwrap();
    let logs: String = log_paths.map(|path| read_text(path.unwrap().to_str().unwrap())).collect();
    let parse_request = |captures: regex::Captures| Request {
        date: DateTime::parse_from_str(&captures["time"], "%d/%b/%Y:%T %z").unwrap().to_utc().date_naive(),
        id: percent_encoding::percent_decode_str(&captures["id"]).decode_utf8_lossy().into_owned(),
    };
    let requests: Vec<_> = pattern.captures_iter(&logs).map(parse_request).collect();
    let names_by_id = requests.iter().map(|request| (request.id.clone(), "dataset".into())).collect();

    let project = create_project("erddap/access.log*", "max_rejected = 0.5", "match = 'GET /erddap/tabledap/{id}.*'");
    let ingest_report = verify_pipeline(project, &requests, &names_by_id);
    assert_eq!(ingest_report["events"], 10_479);
    assert_eq!(ingest_report["rejected"], 5796);
}

#[test]
#[ignore = "needs PREHEAT_REAL_DATA"]
fn parsed_events_match_filebeat() {
    let mut expected_by_file = BTreeMap::<String, Vec<String>>::new();
    for record in csv::Reader::from_path(get_data_path("formats/expected.csv")).unwrap().records() {
        let record = record.unwrap();
        let [file_name, time, method, path, status] = std::array::from_fn(|index| &record[index]);
        let row = format!("{} {method} {path} {status}", time.replace(".000Z", "Z"));
        expected_by_file.entry(file_name.into()).or_default().push(row);
    }
    assert!(!expected_by_file.is_empty());
    for (file_name, mut expected) in expected_by_file {
        let project = create_project(&format!("formats/{file_name}"), "keep = 'path'", "match = '/{id}'");
        project.run_successfully("ingest");
        let mut actual =
            project.query_rows("SELECT ts, coalesce(method, '') AS m, coalesce(path, '') AS p, status FROM events");
        actual.sort();
        expected.sort();
        assert_eq!(actual, expected, "{file_name}");
    }
}

#[test]
#[ignore = "needs PREHEAT_REAL_DATA"]
fn forecast_needs_fewer_keys_than_last_period() {
    let cases = [(create_movie_project(), 100_000, 0.40), (create_retail_project(), 541_909, 0.78)];
    for (project, event_count, max_keys_needed) in cases {
        assert_eq!(project.run_successfully("ingest")["events"], event_count);
        let backtest = project.run_successfully("backtest --periods 60");
        let overall = &backtest["caches"][0]["overall"];
        assert!(overall["keys_needed"].as_f64().unwrap() <= max_keys_needed, "{overall}");
    }
}
