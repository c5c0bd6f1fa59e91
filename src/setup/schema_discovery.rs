//! Finds a route's table, by looking up its ids in the key columns of the tables with the most similar names.

use std::cmp::Reverse;

use anyhow::Result;
use indexmap::IndexMap;

use crate::config::pattern::is_parameter_name;
use crate::config::sql::Sql;
use crate::encode::Value;
use crate::hydrate::Database;

const MAX_PROBED_TABLE_COUNT: usize = 12;
const RESERVED_WORDS: [&str; 12] =
    ["user", "order", "group", "key", "desc", "index", "table", "default", "from", "to", "rank", "limit"];

struct Column {
    name: String,
    is_key: bool,
}

/// A database connection, and the tables in its schema.
pub struct SchemaInspector {
    database: Database,
    columns_by_table: IndexMap<String, Vec<Column>>,
    identifier_quote: char,
}

pub struct QueryProposal {
    pub table_name: String,
    /// The name of the id's parameter, and of its column in the result.
    pub parameter: String,
    /// The SQL for each column, by its name in the result.
    expressions: IndexMap<String, String>,
    from_clause: String,
}

impl QueryProposal {
    /// `is_selected` takes the name of a column in the result.
    pub fn format_sql(&self, is_selected: impl Fn(&str) -> bool) -> String {
        let selected = self.expressions.iter().filter(|(name, _)| is_selected(name));
        let select_list: Vec<_> = selected.map(|(_, expression)| expression.as_str()).collect();
        format!("SELECT {} {}", select_list.join(", "), self.from_clause)
    }
}

impl SchemaInspector {
    pub fn from_database(mut database: Database) -> Result<SchemaInspector> {
        let rows = database.call_driver(|driver| driver.collect_schema_rows())?;
        let identifier_quote = database.get_identifier_quote();
        let mut columns_by_table = IndexMap::<_, Vec<_>>::new();
        for row in rows {
            let get_text = |name| {
                row.get_member(name)
                    .map(|value| String::from_utf8_lossy(&value.to_text()).into_owned())
                    .unwrap_or_default()
            };
            let column = Column { name: get_text("column"), is_key: get_text("is_key") == "1" };
            columns_by_table.entry(get_text("name")).or_default().push(column);
        }
        tracing::info!(table_count = columns_by_table.len(), "read the database schema");
        Ok(SchemaInspector { database, columns_by_table, identifier_quote })
    }

    /// Returns no rows if the query fails, as it does for a column of an unsupported type.
    pub fn fetch_rows(&mut self, query: &QueryProposal, ids: &[Value]) -> Vec<Value> {
        let Ok(sql) = Sql::try_from(query.format_sql(|_| true)) else { return Vec::new() };
        self.database.query_rows(&sql, |_| ids).ok().flatten().unwrap_or_default()
    }

    /// Returns a query on the first key column that contains at least half of `ids`.
    pub fn propose_query(&mut self, cache_name: &str, ids: &[Value]) -> Option<QueryProposal> {
        let mut tables: Vec<_> = self.columns_by_table.iter().collect();
        tables.sort_by_key(|(table, _)| (Reverse(compute_similarity_percent(table, cache_name)), table.len()));
        let quote = |name: &str| quote_identifier(name, self.identifier_quote);
        for (table, columns) in tables.into_iter().take(MAX_PROBED_TABLE_COUNT) {
            // A lookup in any other column would scan the table.
            for key in columns.iter().filter(|column| column.is_key).map(|column| column.name.as_str()) {
                let parameter = if is_parameter_name(key) { key } else { "id" };
                let from_clause = format!("FROM {} WHERE {} IN (:{parameter})", quote(table), quote(key));
                let probe = Sql::try_from(format!("SELECT {} {from_clause}", quote(key))).ok()?;
                let match_count = count_existing_ids(&mut self.database, &probe, key, ids);
                tracing::debug!(table, column = key, match_count, id_count = ids.len(), "probed a key column");
                if 2 * match_count < ids.len() {
                    continue;
                }
                let select_column = |Column { name, .. }: &Column| {
                    let needs_alias = name == key && parameter != key;
                    if needs_alias { ("id".into(), quote(name) + " AS id") } else { (name.clone(), quote(name)) }
                };
                let expressions = columns.iter().map(select_column).collect();
                let table_name = table.clone();
                return Some(QueryProposal { table_name, parameter: parameter.into(), expressions, from_clause });
            }
        }
        None
    }
}

/// Returns 0 if `probe` fails, as it does when the ids are not of the column's type.
fn count_existing_ids(database: &mut Database, probe: &Sql, key_column: &str, ids: &[Value]) -> usize {
    let Ok(Some(rows)) = database.query_rows(probe, |_| ids) else { return 0 };
    let has_row = |id: &&Value| {
        rows.iter().any(|row| row.get_member(key_column).is_some_and(|key| key.to_text() == id.to_text()))
    };
    ids.iter().filter(has_row).count()
}

/// Returns the highest similarity between `cache_name` and either the name `table` or one of its words.
fn compute_similarity_percent(table: &str, cache_name: &str) -> usize {
    let table = table.to_lowercase();
    let candidates = table.split('_').chain([table.as_str()]);
    candidates.map(|word| (100.0 * strsim::jaro_winkler(word, cache_name)) as usize).max().unwrap_or(0)
}

/// Quotes `name` only if it needs quoting.
fn quote_identifier(name: &str, quote: char) -> String {
    let is_plain = name.starts_with(|character: char| character.is_ascii_lowercase())
        && name.chars().all(|character| matches!(character, 'a'..='z' | '0'..='9' | '_'))
        && !RESERVED_WORDS.contains(&name);
    if is_plain {
        return name.into();
    }
    let escaped = name.replace(quote, &format!("{quote}{quote}"));
    format!("{quote}{escaped}{quote}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identifiers_are_quoted_only_when_necessary() {
        assert_eq!(quote_identifier("product_2", '"'), "product_2");
        assert_eq!(quote_identifier("order", '`'), "`order`");
        assert_eq!(quote_identifier("Unit \"Price\"", '"'), r#""Unit ""Price""""#);
    }
}
