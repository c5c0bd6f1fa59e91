//! Resolves an alias that has the name of a column in its expression, as in `sum(hits) AS hits`.

use std::ops::ControlFlow;

use datafusion::common::{Result, plan_err};
use sqlparser::ast::{Expr, Ident, OrderByExpr, Select, SelectItem, visit_expressions, visit_expressions_mut};

use super::using_joins::get_table_name;

/// In `HAVING hits > 100`, a name that is not grouped by means the alias, but in DataFusion the input column.
pub fn expand_shadowing_aliases_in_having(select: &mut Select) {
    let Some(having) = &mut select.having else { return };
    let group_by_text = select.group_by.to_string();
    for item in &select.projection {
        let SelectItem::ExprWithAlias { expr: aliased, alias } = item else { continue };
        let is_alias = |node: &Expr| is_identifier(node, alias);
        let is_call_on_alias = |node: &Expr| matches!(node, Expr::Function(_)) && contains_node(node, is_alias);
        let is_grouped_by = group_by_text.split([' ', ',']).any(|word| word == alias.value);
        if is_grouped_by || !contains_node(aliased, is_call_on_alias) || contains_node(having, is_call_on_alias) {
            continue;
        }
        let has_subquery =
            |node: &Expr| matches!(node, Expr::Subquery(_) | Expr::InSubquery { .. } | Expr::Exists { .. });
        if contains_node(having, has_subquery) {
            continue;
        }
        let _ = visit_expressions_mut(having, |node| {
            if is_alias(node) {
                *node = Expr::Nested(Box::new(aliased.clone()));
            }
            ControlFlow::<()>::Continue(())
        });
    }
}

/// After `SELECT -hits AS hits`, the key `hits + 1` means the input column in standard SQL, but the alias in DataFusion.
pub fn qualify_shadowed_order_keys(select: &Select, order_keys: &mut [OrderByExpr]) -> Result<()> {
    let is_grouped = !select.group_by.to_string().trim_start_matches("GROUP BY").trim().is_empty();
    for item in &select.projection {
        let SelectItem::ExprWithAlias { expr: aliased, alias } = item else { continue };
        let is_alias = |node: &Expr| is_identifier(node, alias);
        if is_alias(aliased) || !contains_node(aliased, is_alias) {
            continue;
        }
        for key in order_keys.iter_mut().map(|key| &mut key.expr) {
            // After grouping, the input column can appear only as it does in the select list.
            let reads_input =
                if is_grouped { contains_node(key, |node| node == aliased) } else { contains_node(key, is_alias) };
            if is_alias(key) || !reads_input {
                continue;
            }
            let table_name = match &select.from[..] {
                [table] if table.joins.is_empty() => get_table_name(&table.relation).ok(),
                _ => None,
            };
            let Some(table_name) = table_name else {
                return plan_err!("`{alias}` in ORDER BY is both a column and an alias: rename the alias");
            };
            let _ = visit_expressions_mut(key, |node| {
                if is_alias(node) {
                    *node = Expr::CompoundIdentifier(vec![table_name.clone(), alias.clone()]);
                }
                ControlFlow::<()>::Continue(())
            });
        }
    }
    Ok(())
}

fn is_identifier(node: &Expr, expected: &Ident) -> bool {
    matches!(node, Expr::Identifier(name) if name.value == expected.value)
}

fn contains_node(root: &Expr, predicate: impl Fn(&Expr) -> bool) -> bool {
    visit_expressions(root, |node| if predicate(node) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        .is_break()
}
