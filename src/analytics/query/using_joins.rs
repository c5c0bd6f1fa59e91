//! Gives `JOIN … USING` its standard columns.
//!
//! DataFusion takes a join column from one side only, which is null in an outer join's unmatched rows.

use std::ops::ControlFlow;

use datafusion::common::{Result, plan_err};
use sqlparser::ast::{
    Expr, Ident, Join, JoinConstraint, JoinOperator, OrderByExpr, Query, Select, SelectItem, TableFactor, VisitMut,
    VisitorMut,
};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;

use super::macros::build_expression;

/// `order_keys` are those of the query that `select` is the body of.
pub fn rewrite_using_joins(select: &mut Select, order_keys: &mut [OrderByExpr]) -> Result<()> {
    let joins: Vec<_> = select.from.iter().flat_map(|table| &table.joins).collect();
    let constraints = || joins.iter().filter_map(|join| get_constraint(join));
    if constraints().any(|constraint| matches!(constraint, JoinConstraint::Natural)) {
        return plan_err!("NATURAL JOIN is not supported: name the columns with USING");
    }
    if !constraints().any(|constraint| matches!(constraint, JoinConstraint::Using(_))) {
        return Ok(());
    }
    let merged_columns = find_merged_columns(select)?;
    expand_wildcards(select, &merged_columns)?;
    if merged_columns.is_empty() {
        return Ok(());
    }
    for item in &mut select.projection {
        if let SelectItem::UnnamedExpr(Expr::Identifier(name)) = item {
            *item = SelectItem::ExprWithAlias { expr: Expr::Identifier(name.clone()), alias: name.clone() };
        }
    }
    let mut merger = ColumnMerger { merged_columns: &merged_columns, subquery_depth: 0 };
    for key in order_keys {
        let is_output_name = |item: &SelectItem| matches!((item, &key.expr), (SelectItem::ExprWithAlias { alias, .. }, Expr::Identifier(name)) if alias.value == name.value);
        if !select.projection.iter().any(is_output_name) {
            let _ = key.visit(&mut merger);
        }
    }
    let _ = select.visit(&mut merger);
    Ok(())
}

/// A `USING` column of a right or full join, and the expression that takes it from either side.
struct MergedColumn {
    name: Ident,
    value: Expr,
}

/// Returns `None` for a join that adds no columns.
fn get_constraint(join: &Join) -> Option<&JoinConstraint> {
    use JoinOperator::*;
    match &join.join_operator {
        Join(constraint) | Inner(constraint) | Left(constraint) | LeftOuter(constraint) => Some(constraint),
        Right(constraint) | RightOuter(constraint) | FullOuter(constraint) | CrossJoin(constraint) => Some(constraint),
        _ => None,
    }
}

fn get_using_columns(join: &Join) -> Vec<Ident> {
    let Some(JoinConstraint::Using(columns)) = get_constraint(join) else { return Vec::new() };
    columns.iter().filter_map(|column| column.0.last()?.as_ident().cloned()).collect()
}

pub fn get_table_name(table: &TableFactor) -> Result<Ident> {
    match table {
        TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. } => {
            Ok(alias.name.clone())
        }
        TableFactor::Table { name, args: None, .. } if let Some(name) = name.0[0].as_ident() => Ok(name.clone()),
        _ => plan_err!("give each subquery of a join with USING an alias"),
    }
}

fn find_merged_columns(select: &Select) -> Result<Vec<MergedColumn>> {
    use JoinOperator::{FullOuter, Right, RightOuter};
    let mut merged_columns = Vec::new();
    for table in &select.from {
        let outer_joins =
            table.joins.iter().filter(|join| matches!(join.join_operator, Right(_) | RightOuter(_) | FullOuter(_)));
        for join in outer_joins {
            for name in get_using_columns(join) {
                if table.joins.len() > 1 {
                    return plan_err!("a RIGHT or FULL JOIN with USING must be the only join: write ON instead");
                }
                let sides = [get_table_name(&table.relation)?, get_table_name(&join.relation)?];
                let sides = sides.map(|side| Expr::CompoundIdentifier(vec![side, name.clone()]));
                merged_columns.push(MergedColumn { value: build_expression("coalesce($1, $2)", &sides), name });
            }
        }
    }
    Ok(merged_columns)
}

/// Replaces `*` with each table's columns, leaving out the `USING` columns of the right side.
fn expand_wildcards(select: &mut Select, merged_columns: &[MergedColumn]) -> Result<()> {
    let Some(index) = select.projection.iter().position(|item| matches!(item, SelectItem::Wildcard(_))) else {
        return Ok(());
    };
    if select.projection[index].to_string() != "*" {
        return plan_err!("`*` takes no options in a join with USING: list the columns");
    }
    let format_clause = |keyword: &str, items: Vec<String>| {
        if items.is_empty() { String::new() } else { format!(" {keyword} ({})", items.join(", ")) }
    };
    let mut items = Vec::new();
    for table in &select.from {
        let replacements = merged_columns.iter().map(|column| format!("{} AS {}", column.value, column.name));
        items.push(format!(
            "{}.*{}",
            get_table_name(&table.relation)?,
            format_clause("REPLACE", replacements.collect())
        ));
        for join in table.joins.iter().filter(|join| get_constraint(join).is_some()) {
            let exclusions = get_using_columns(join).iter().map(Ident::to_string).collect();
            items.push(format!("{}.*{}", get_table_name(&join.relation)?, format_clause("EXCLUDE", exclusions)));
        }
    }
    let items = Parser::new(&GenericDialect).try_with_sql(&items.join(", "))?.parse_projection()?;
    select.projection.splice(index..=index, items);
    Ok(())
}

/// Replaces each unqualified reference to a merged column, except in subqueries, which have their own scope.
struct ColumnMerger<'a> {
    merged_columns: &'a [MergedColumn],
    subquery_depth: usize,
}

impl VisitorMut for ColumnMerger<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        self.subquery_depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<()> {
        self.subquery_depth -= 1;
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expression: &mut Expr) -> ControlFlow<()> {
        if self.subquery_depth == 0
            && let Expr::Identifier(name) = expression
            && let Some(column) = self.merged_columns.iter().find(|column| column.name.value == name.value)
        {
            *expression = column.value.clone();
        }
        ControlFlow::Continue(())
    }
}
