use super::SqlDialect::{Mysql, Postgres, Sqlite};
use super::*;

fn parse_sql(text: &str) -> Sql {
    Sql::try_from(text.to_owned()).unwrap()
}

/// Renders scalar parameters as `<name>` and list parameters as `<name…>`, and collapses whitespace.
fn render_statement(text: &str, dialect: SqlDialect) -> String {
    let render_fragment = |fragment: &SqlFragment| match fragment {
        SqlFragment::Text(text) => text.clone(),
        SqlFragment::ScalarParameter(name) => format!("<{name}>"),
        SqlFragment::ListParameter(name) => format!("<{name}…>"),
    };
    let rendered: String =
        parse_sql(text).get_statement(dialect).unwrap().fragments.iter().map(render_fragment).collect();
    rendered.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Asserts that `prefix` has no parameter, is not modified, and does not hide the parameter that follows it.
#[track_caller]
fn assert_prefix_is_text(prefix: &str, dialect: SqlDialect) {
    let rendered = render_statement(&format!("{prefix} FROM t WHERE id IN (:id)"), dialect);
    assert_eq!(rendered, format!("{prefix} FROM t WHERE id <id…>"));
}

fn is_id_batchable(text: &str) -> bool {
    parse_sql(text).get_statement(Postgres).unwrap().is_batchable("id")
}

#[test]
fn finds_parameters_in_every_dialect() {
    let text =
        "SELECT 'é:x', \"a:b\" /* :c */ -- it's :d\r\nFROM t\nWHERE a=:größe AND b in ( :b ) AND c = ANY(:c); -- end";
    for &dialect in SqlDialect::VARIANTS {
        let expected = "SELECT 'é:x', \"a:b\" /* :c */ FROM t WHERE a=<größe> AND b <b…> AND c <c…>";
        assert_eq!(render_statement(text, dialect), expected);
    }
}

#[test]
fn backslash_escapes_quote_only_in_mysql() {
    assert_prefix_is_text(r"SELECT '5\' pole'", Mysql);
    assert_prefix_is_text(r"SELECT '5\' :a', '6\'; :b'", Mysql);
    assert_prefix_is_text(r"SELECT E'5\' :a'", Postgres);
    assert_prefix_is_text(r"SELECT 'C:\', ':a'", Postgres);
    assert_prefix_is_text(r"SELECT 'C:\', ':a'", Sqlite);
}

#[test]
fn hash_starts_comment_only_in_mysql() {
    for comment in ["# the owner's row", "# was = :name; LIMIT 1", "# see :name"] {
        let text = format!("SELECT id {comment}\nFROM t WHERE id IN (:id)");
        assert_eq!(render_statement(&text, Mysql), "SELECT id FROM t WHERE id <id…>");
    }
    assert_prefix_is_text("SELECT data #> '{a}'", Postgres);
    assert_prefix_is_text("SELECT flags # mask", Postgres);
}

#[test]
fn array_slice_bound_is_not_parameter() {
    assert_prefix_is_text("SELECT array[1:id]", Postgres);
    assert_prefix_is_text("SELECT tags[first:last], tags[f(1) :id]", Postgres);
    let rendered = render_statement("SELECT ARRAY[:a, :b], tags[1 + :c], tags[1: :d]", Postgres);
    assert_eq!(rendered, "SELECT ARRAY[<a>, <b>], tags[1 + <c>], tags[1: <d>]");
}

#[test]
fn dialect_specific_quoting_hides_colons() {
    assert_prefix_is_text("SELECT id::text, $tag$ :a; $tag$, $$ :b $$", Postgres);
    assert_prefix_is_text("SELECT /*!50000 SQL_NO_CACHE */ `a :b`", Mysql);
    assert_prefix_is_text("SELECT [a:b], `c :d`", Sqlite);
}

#[test]
fn not_in_takes_one_id() {
    let text = "SELECT id FROM t WHERE id IN (:id) AND parent NOT IN (:id)";
    assert_eq!(render_statement(text, Postgres), "SELECT id FROM t WHERE id <id…> AND parent NOT IN (<id>)");
    assert!(!is_id_batchable(text));
}

#[test]
fn row_limit_or_scalar_use_disables_batching() {
    assert!(is_id_batchable("SELECT \"limit\", 'LIMIT', :limit FROM t WHERE id IN (:id)"));
    assert!(!is_id_batchable("SELECT id FROM t WHERE id IN (:id) limit 5"));
    assert!(!is_id_batchable("SELECT id FROM t WHERE id IN (:id) FETCH FIRST 5 ROWS ONLY"));
    assert!(!is_id_batchable("SELECT id FROM t WHERE id = :id"));
}

#[test]
fn rejects_second_statement_and_unterminated_string() {
    let get_message = |text: &str| Sql::try_from(text.to_owned()).unwrap_err();
    assert_eq!(get_message("SELECT 1; DELETE FROM t"), "the SQL must be one statement");
    assert!(get_message("SELECT 'a FROM t").contains("Unterminated string literal"));
}

#[test]
fn rejects_dialect_that_reads_other_parameters() {
    // Both are valid in PostgreSQL, where `#` is an operator.
    for text in ["SELECT data #> '{a}' FROM t WHERE id IN (:id)", "SELECT flags #:id\nFROM t"] {
        let message = parse_sql(text).get_statement(Mysql).unwrap_err().to_string();
        assert!(message.contains("ambiguous SQL for MySQL") && message.contains("`:id`"), "{message}");
    }
}

#[test]
fn only_query_without_functions_depends_on_its_tables_alone() {
    let list_tables = |text: &str, dialect| {
        let tables = Sql::try_from(text.to_owned()).unwrap().list_table_dependencies(dialect)?;
        Some(tables.iter().map(|name| format!("{}.{}", name.schema, name.table)).collect::<Vec<_>>().join(" "))
    };
    let join = "SELECT * FROM shop.a JOIN b ON a.id = b.id WHERE a.id IN (:id) AND EXISTS (SELECT 1 FROM c)";
    for dialect in [SqlDialect::Mysql, SqlDialect::Postgres] {
        assert_eq!(list_tables(join, dialect).as_deref(), Some("shop.a .b .c"));
        for text in [
            "SELECT id, get_price(id) FROM a WHERE id IN (:id)",
            "SELECT id FROM a WHERE id IN (:id) AND published < CURRENT_TIMESTAMP",
            "SELECT id FROM a WHERE id IN (:id) ORDER BY RAND()",
            "SELECT * FROM get_products() p WHERE id IN (:id)",
            "SELECT id /*!, get_price(id) */ FROM a WHERE id IN (:id)",
            "WITH a AS (TABLE shop.remote) SELECT * FROM a WHERE id IN (:id)",
            "SELECT id, UTC_TIMESTAMP FROM a WHERE id IN (:id)",
            "SELECT id, CAST('now' AS TIMESTAMP) FROM a WHERE id IN (:id)",
            "SELECT :id",
        ] {
            assert_eq!(list_tables(text, dialect), None, "{text}");
        }
    }
    assert_eq!(list_tables("SELECT id, @@global.max_connections FROM a WHERE id IN (:id)", SqlDialect::Mysql), None);
}
