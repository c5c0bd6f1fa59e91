use std::path::Path;

use super::*;
use crate::config::Job;
use crate::hydrate::sql::database::tests::TestDatabase;

const REVIEW_SCRIPT: &str = "CREATE TABLE review (id INTEGER, author TEXT COLLATE NOCASE, body TEXT);
    INSERT INTO review VALUES (1, 'Ann', 'a'), (1, 'Bob', 'b'), (2, 'Ann', 'c'), (7, 'Cy', 'd')";

/// Returns, for each id, the concatenated `body` columns of its rows. An id is its values joined by `/`.
fn fetch_bodies(route: &str, sql: &str, settings: &str, ids: &[&str]) -> Result<Vec<String>> {
    let job_text = format!("store = 'store'\n[[cache]]\nname = 'review'\nmatch = '{route}'\nsql = '{sql}'\n{settings}");
    let job = Job::parse(&job_text, Path::new("job.toml")).unwrap();
    let parse_value = |text: &str| match text.parse() {
        Ok(number) if route.contains(":int") => Value::Int(number),
        _ => Value::Text(text.into()),
    };
    let ids: Vec<Vec<_>> = ids.iter().map(|id| id.split('/').map(parse_value).collect()).collect();
    let ids: Vec<_> = ids.iter().map(Vec::as_slice).collect();
    let mut fixture = TestDatabase::from_script(REVIEW_SCRIPT);
    let sql = Sql::try_from(sql.to_owned()).unwrap();
    let results = fetch_rows_by_id(&mut fixture.database, &job.caches[0], &sql, &ids, 1000, usize::MAX)?;
    let get_body = |row: &Value| String::from_utf8(row.get_member("body").unwrap().to_text().into()).unwrap();
    let format_rows = |id_rows: Rows| match id_rows {
        Rows::Found(rows) => rows.iter().map(get_body).collect(),
        Rows::TooLarge { row, .. } => format!("too large: {}", get_body(&row).len()),
        other => format!("{other:?}"),
    };
    Ok(results.into_iter().map(format_rows).collect())
}

#[test]
fn returns_rows_in_id_order() {
    let sql = "SELECT id, body FROM review WHERE id IN (:id) ORDER BY body";
    assert_eq!(fetch_bodies("/{id:int}", sql, "list = true", &["2", "9", "1"]).unwrap(), ["c", "", "ab"]);
}

#[test]
fn row_limit_applies_to_each_id() {
    let sql = "SELECT body FROM review WHERE id IN (:id) ORDER BY body LIMIT 1";
    assert_eq!(fetch_bodies("/{id:int}", sql, "", &["1", "2"]).unwrap(), ["a", "c"]);
}

#[test]
fn not_in_excludes_only_the_requested_id() {
    let sql = "SELECT id, body FROM review WHERE id NOT IN (:id) ORDER BY body";
    assert_eq!(fetch_bodies("/{id:int}", sql, "list = true", &["1", "2"]).unwrap(), ["cd", "abd"]);
}

#[test]
fn groups_ids_by_unbatched_parameters() {
    let sql = "SELECT id, author, body FROM review WHERE id IN (:id) AND author IN (:author)";
    let ids = ["1/Ann/en", "1/Bob/en", "2/Ann/en", "7/Ann/en", "1/Ann/de"];
    assert_eq!(fetch_bodies("/{id:int}/{author}/{locale}", sql, "", &ids).unwrap(), ["a", "b", "c", "", "a"]);
}

#[test]
fn id_matched_by_collation_is_not_absent() {
    let sql = "SELECT author, body FROM review WHERE author IN (:author) ORDER BY body";
    for settings in ["list = true", "list = false"] {
        let bodies = fetch_bodies("/{author}", sql, settings, &["Ann", "ann", "BOB", "Dee"]).unwrap();
        assert_eq!(bodies, ["ac", "ac", "b", ""]);
    }
}

#[test]
fn id_matched_by_cast_is_not_absent() {
    let sql = "SELECT id, body FROM review WHERE id IN (:id)";
    assert_eq!(fetch_bodies("/{id}", sql, "", &["7", "007", "x"]).unwrap(), ["d", "d", ""]);
}

#[test]
fn batched_query_requires_parameter_column() {
    let error = fetch_bodies("/{id:int}", "SELECT body FROM review WHERE id IN (:id)", "", &["1", "2"]).unwrap_err();
    assert!(error.to_string().contains("must select a column named `id`"), "{error}");
}

#[test]
fn invalid_row_fails_only_its_id() {
    let sql = "SELECT id, json(iif(id = 2, body, id)) AS body FROM review WHERE id IN (:id)";
    let bodies = fetch_bodies("/{id:int}", sql, "", &["1", "2", "7", "9"]).unwrap();
    assert_eq!(bodies, ["11", r#"Failed("a value is invalid for an expression in the SQL (SQLITE_ERROR)")"#, "7", ""]);
}

#[test]
fn oversized_rows_are_discarded_for_their_id_alone() {
    let sql = "SELECT id, iif(id = 1, hex(zeroblob(300000)), body) AS body FROM review WHERE id IN (:id)";
    assert_eq!(fetch_bodies("/{id:int}", sql, "list = true", &["2", "1", "9"]).unwrap(), ["c", "too large: 0", ""]);
    assert_eq!(fetch_bodies("/{id:int}", sql, "list = true", &["1"]).unwrap(), ["too large: 0"]);
}

#[test]
fn interleaved_lists_over_query_limit_are_complete() {
    // 30 ids with 3 rows of 200 kB each. Id 1 has 10 such rows.
    let sql = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 30), \
               item AS (SELECT a.i AS id, b.i AS position FROM n a, n b WHERE b.i <= iif(a.i = 1, 10, 3)) \
               SELECT id, position AS body, zeroblob(200000) AS padding FROM item WHERE id IN (:id) ORDER BY position";
    let ids: Vec<_> = (1..=30).map(|id| id.to_string()).collect();
    let ids: Vec<_> = ids.iter().map(String::as_str).collect();
    let bodies = fetch_bodies("/{id:int}", sql, "list = true", &ids).unwrap();
    assert_eq!(bodies[0], "too large: 1");
    assert_eq!(bodies[1..], ["123"; 29]);
}
