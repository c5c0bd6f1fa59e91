//! Finds the tables that a query's result depends on.

use std::ops::ControlFlow;

use sqlparser::ast::{
    BinaryOperator, Expr, ObjectName, Query, SetExpr, Statement, TableFactor, TypedString, Visit, Visitor,
};

/// Keywords and literals that read the clock, and that the parser does not take for functions.
const TIME_WORDS: [&str; 13] = [
    "now",
    "today",
    "tomorrow",
    "yesterday",
    "sysdate",
    "utc_date",
    "utc_time",
    "utc_timestamp",
    "current_date",
    "current_time",
    "current_timestamp",
    "localtime",
    "localtimestamp",
];

#[derive(Debug, PartialEq)]
pub struct TableName {
    /// Empty if the name is not qualified.
    pub schema: String,
    pub table: String,
    /// As in the SQL, with its quotes.
    pub text: String,
}

impl TableName {
    fn from_object_name(name: &ObjectName) -> Option<TableName> {
        let (schema, table) = match &name.0[..] {
            [table] => (String::new(), table),
            [schema, table] => (schema.as_ident()?.value.clone(), table),
            _ => return None,
        };
        Some(TableName { schema, table: table.as_ident()?.value.clone(), text: name.to_string() })
    }
}

/// Breaks at anything that can read more than the tables that it names.
#[derive(Default)]
struct TableCollector(Vec<TableName>);

impl Visitor for TableCollector {
    type Break = ();

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        match factor {
            TableFactor::Table { name, args: None, version: None, sample: None, .. }
                if let Some(table_name) = TableName::from_object_name(name) =>
            {
                self.0.push(table_name)
            }
            TableFactor::Derived { .. } | TableFactor::NestedJoin { .. } => {}
            _ => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        if has_only_selects(&query.body) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    fn pre_visit_expr(&mut self, expression: &Expr) -> ControlFlow<()> {
        if can_vary_without_tables(expression) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

/// `TABLE name` reads a table without a table factor. A nested query is visited separately.
fn has_only_selects(body: &SetExpr) -> bool {
    match body {
        SetExpr::SetOperation { left, right, .. } => has_only_selects(left) && has_only_selects(right),
        body => matches!(body, SetExpr::Select(_) | SetExpr::Query(_)),
    }
}

fn can_vary_without_tables(expression: &Expr) -> bool {
    let is_time_word = |text: &str| TIME_WORDS.iter().any(|word| text.trim().eq_ignore_ascii_case(word));
    match expression {
        Expr::Function(_) => true,
        Expr::BinaryOp { op, .. } => {
            matches!(op, BinaryOperator::Custom(_) | BinaryOperator::PGCustomBinaryOperator(_))
        }
        Expr::Identifier(name) => name.value.starts_with('@') || is_time_word(&name.value),
        Expr::CompoundIdentifier(names) => names.iter().any(|name| name.value.starts_with('@')),
        Expr::Value(literal) | Expr::TypedString(TypedString { value: literal, .. }) => {
            literal.clone().into_string().is_some_and(|text| is_time_word(&text))
        }
        _ => false,
    }
}

/// Returns `None` unless `statement` is a query that reads tables, and calls no function.
pub(super) fn list_tables(statement: &Statement) -> Option<Vec<TableName>> {
    let Statement::Query(query) = statement else { return None };
    let mut collector = TableCollector::default();
    let is_complete = query.visit(&mut collector).is_continue();
    (is_complete && !collector.0.is_empty()).then_some(collector.0)
}
