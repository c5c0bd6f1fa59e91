//! Names the columns of a result. An expression without an alias is named after its first column, and `count(*)` is
//! `len`. Where that would repeat a name, the expression's text is its name.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use datafusion::common::DFSchema;
use sqlparser::ast::{
    Expr, Ident, Query, Select, SelectItem, SetExpr, Statement, VisitMut, VisitorMut, visit_expressions,
};

const ROW_COUNT_NAME: &str = "len";
const CONSTANT_NAME: &str = "literal";

/// The output name for each alias in the rewritten statement, in lowercase.
#[derive(Default)]
pub struct ColumnNames {
    by_alias: HashMap<String, String>,
}

impl ColumnNames {
    /// Gives each expression in `statement` an alias, since later rewrites change its text.
    ///
    /// The aliases are not the output names, which would shadow the columns that `ORDER BY` refers to.
    pub fn assign_aliases(statement: &mut Statement) -> ColumnNames {
        let mut names = ColumnNames::default();
        if let Statement::Query(query) = statement
            && let Some(select) = find_first_select(query)
        {
            names.record_output_names(select);
        }
        let _ = statement.visit(&mut AliasAssigner);
        names
    }

    fn record_output_names(&mut self, select: &Select) {
        let short_names: Vec<_> = select.projection.iter().filter_map(get_short_name).collect();
        let mut name_counts = HashMap::<&str, usize>::new();
        for name in &short_names {
            *name_counts.entry(name).or_default() += 1;
        }
        for item in &select.projection {
            let Some(short_name) = get_short_name(item) else { continue };
            match item {
                SelectItem::UnnamedExpr(expression) if !is_column(expression) => {
                    let is_unique = name_counts[short_name.as_str()] == 1;
                    let name = if is_unique { short_name } else { expression.to_string() };
                    self.by_alias.insert(build_alias(expression).to_lowercase(), name);
                }
                SelectItem::ExprWithAlias { .. } => _ = self.by_alias.insert(short_name.to_lowercase(), short_name),
                _ => {}
            }
        }
    }

    /// Returns a distinct name for each column. A column that a join repeats gets `:` and its table as a suffix.
    pub fn get_output_names(&self, schema: &DFSchema) -> Vec<String> {
        let mut used_names = HashSet::new();
        let mut output_names = Vec::new();
        for (table, field) in schema.iter() {
            let mut name = self.by_alias.get(&field.name().to_lowercase()).unwrap_or(field.name()).clone();
            while !used_names.insert(name.clone()) {
                name = format!("{name}:{}", table.map_or("1", |table| table.table()));
            }
            output_names.push(name);
        }
        output_names
    }
}

struct AliasAssigner;

impl VisitorMut for AliasAssigner {
    type Break = ();

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        let mut used_aliases = HashSet::new();
        for (index, item) in select.projection.iter_mut().enumerate() {
            let SelectItem::UnnamedExpr(expression) = item else { continue };
            let mut alias = build_alias(expression);
            let is_repeated = !used_aliases.insert(alias.clone());
            if is_repeated {
                alias = format!("{alias}:{index}");
            }
            if is_repeated || !is_column(expression) {
                *item = SelectItem::ExprWithAlias { expr: expression.clone(), alias: Ident::with_quote('"', alias) };
            }
        }
        ControlFlow::Continue(())
    }
}

fn find_first_select(query: &Query) -> Option<&Select> {
    let mut body = &*query.body;
    loop {
        body = match body {
            SetExpr::Select(select) => return Some(select),
            SetExpr::Query(query) => &query.body,
            SetExpr::SetOperation { left, .. } => left,
            _ => return None,
        };
    }
}

fn is_column(expression: &Expr) -> bool {
    matches!(expression, Expr::Identifier(_) | Expr::CompoundIdentifier(_))
}

fn build_alias(expression: &Expr) -> String {
    let text = expression.to_string();
    if text.eq_ignore_ascii_case("count(*)") { ROW_COUNT_NAME.into() } else { text }
}

fn get_short_name(item: &SelectItem) -> Option<String> {
    let expression = match item {
        SelectItem::UnnamedExpr(expression) => expression,
        SelectItem::ExprWithAlias { alias, .. } => return Some(alias.value.clone()),
        _ => return None,
    };
    let first_column = visit_expressions(expression, |node| match node {
        Expr::Identifier(identifier) => ControlFlow::Break(identifier.value.clone()),
        Expr::CompoundIdentifier(parts) if let Some(last) = parts.last() => ControlFlow::Break(last.value.clone()),
        Expr::Function(call) if call.args.to_string() == "(*)" => ControlFlow::Break(ROW_COUNT_NAME.into()),
        _ => ControlFlow::Continue(()),
    });
    Some(first_column.break_value().unwrap_or_else(|| CONSTANT_NAME.into()))
}
