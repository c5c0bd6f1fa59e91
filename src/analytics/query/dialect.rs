//! Rewrites a parsed statement where DataFusion lacks its syntax, or would give another result than DuckDB.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::execution::FunctionRegistry;
use sqlparser::ast::{
    BinaryOperator, DataType, Expr, Ident, JoinOperator, LimitClause, ObjectName, OrderByExpr, OrderByKind, Query,
    Select, SelectItem, SetExpr, SetOperator, SetQuantifier, Statement, TableFactor, Value, VisitMut, VisitorMut,
};

use super::macros::{build_expression, expand_call};
use super::shadowing::{expand_shadowing_aliases_in_having, qualify_shadowed_order_keys};
use super::using_joins::rewrite_using_joins;

/// `schema_names` are the names of the tables and their columns.
pub fn rewrite_statement(
    statement: &mut Statement,
    schema_names: &[String],
    registry: &dyn FunctionRegistry,
) -> Result<()> {
    let spellings = schema_names.iter().map(|name| (name.to_lowercase(), name.clone())).collect();
    let _ = statement.visit(&mut CaseNormalizer { spellings });
    statement.visit(&mut SyntaxRewriter { registry }).break_value().map_or(Ok(()), Err)
}

/// Makes names case-insensitive, by giving each the spelling that it has in the schema or at its first use.
struct CaseNormalizer {
    spellings: HashMap<String, String>,
}

impl VisitorMut for CaseNormalizer {
    type Break = ();

    fn pre_visit_ident(&mut self, identifier: &mut Ident) -> ControlFlow<()> {
        let spelling = self.spellings.entry(identifier.value.to_lowercase());
        identifier.value = spelling.or_insert_with(|| identifier.value.clone()).clone();
        ControlFlow::Continue(())
    }
}

struct SyntaxRewriter<'a> {
    registry: &'a dyn FunctionRegistry,
}

impl VisitorMut for SyntaxRewriter<'_> {
    type Break = DataFusionError;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<DataFusionError> {
        expand_order_by_all(query);
        convert_fetch_to_limit(query);
        let order_keys = match query.order_by.as_mut().map(|order_by| &mut order_by.kind) {
            Some(OrderByKind::Expressions(keys)) => &mut keys[..],
            _ => &mut [],
        };
        break_on_error(rewrite_selects(&mut query.body, order_keys))
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<DataFusionError> {
        for join in select.from.iter_mut().flat_map(|table| &mut table.joins) {
            match &join.join_operator {
                JoinOperator::Semi(constraint) => join.join_operator = JoinOperator::LeftSemi(constraint.clone()),
                JoinOperator::Anti(constraint) => join.join_operator = JoinOperator::LeftAnti(constraint.clone()),
                _ => {}
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<DataFusionError> {
        // DataFusion would ignore the clause.
        let is_sampled =
            matches!(table, TableFactor::Table { sample: Some(_), .. } | TableFactor::Derived { sample: Some(_), .. });
        break_on_error(if is_sampled {
            plan_err!("TABLESAMPLE is not supported: use WHERE random() < 0.01")
        } else {
            Ok(())
        })
    }

    fn post_visit_expr(&mut self, expression: &mut Expr) -> ControlFlow<DataFusionError> {
        break_on_error(self.rewrite_expression(expression))
    }
}

impl SyntaxRewriter<'_> {
    fn rewrite_expression(&self, expression: &mut Expr) -> Result<()> {
        match expression {
            Expr::Function(call) => {
                call.name = ObjectName::from(vec![Ident::new(call.name.to_string().to_lowercase())]);
                if let Some(expansion) = expand_call(call, self.registry)? {
                    *expression = expansion;
                }
            }
            Expr::Cast { expr: operand, data_type, .. } => {
                if let Some(definition) = get_cast_preparation(operand, data_type) {
                    apply_definition(definition, operand);
                }
            }
            // DataFusion does not count a negative start from the end.
            Expr::Substring { expr: text, substring_from: Some(start), substring_for: length, .. }
                if !matches!(**start, Expr::Value(_)) =>
            {
                let length = length.as_deref().cloned().unwrap_or_else(|| build_position(u32::MAX as usize));
                *expression =
                    build_expression("slice_text($1, $2, $3)", &[(**text).clone(), (**start).clone(), length]);
            }
            Expr::Extract { expr: operand, .. } => apply_definition("split_days($1)", operand),
            Expr::AtTimeZone { .. } => apply_definition("convert_to_utc($1)", expression),
            Expr::BinaryOp { op: BinaryOperator::StringConcat, left, right } => {
                apply_definition("format_timestamp($1)", left);
                apply_definition("format_timestamp($1)", right);
            }
            Expr::RLike { negated, expr: text, pattern, .. } => {
                let definition = if *negated { "NOT regexp_like($1, $2)" } else { "regexp_like($1, $2)" };
                *expression = build_expression(definition, &[(**text).clone(), (**pattern).clone()]);
            }
            Expr::SimilarTo { .. } => {
                return plan_err!("dialects disagree on SIMILAR TO: use LIKE or regexp_full_match");
            }
            Expr::BinaryOp { op: BinaryOperator::BitwiseXor, .. } => {
                return plan_err!("dialects disagree on `^`: write power(x, y) or xor(x, y)");
            }
            _ => {}
        }
        Ok(())
    }
}

fn apply_definition(definition: &str, operand: &mut Expr) {
    *operand = build_expression(definition, std::slice::from_ref(operand));
}

/// Turns `FETCH FIRST n ROWS ONLY` into `LIMIT n`.
fn convert_fetch_to_limit(query: &mut Query) {
    let Some(fetch) = query.fetch.take_if(|fetch| !fetch.with_ties && !fetch.percent) else { return };
    let no_limit = LimitClause::LimitOffset { limit: None, offset: None, limit_by: Vec::new() };
    match query.limit_clause.get_or_insert(no_limit) {
        LimitClause::LimitOffset { limit: limit @ None, .. } => *limit = fetch.quantity.or(Some(build_position(1))),
        _ => query.fetch = Some(fetch),
    }
}

fn break_on_error(result: Result<()>) -> ControlFlow<DataFusionError> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

/// Applies the rewrites that need a `SELECT` together with its query's `ORDER BY`.
fn rewrite_selects(body: &mut SetExpr, order_keys: &mut [OrderByExpr]) -> Result<()> {
    match body {
        SetExpr::Select(select) => {
            expand_shadowing_aliases_in_having(select);
            qualify_shadowed_order_keys(select, order_keys)?;
            rewrite_using_joins(select, order_keys)
        }
        // DataFusion ignores how often a row occurs.
        SetExpr::SetOperation { op, set_quantifier: SetQuantifier::All, .. } if *op != SetOperator::Union => {
            plan_err!("{op} ALL is not supported: omit ALL, or compare the counts of each row")
        }
        SetExpr::SetOperation { left, right, .. } => {
            rewrite_selects(left, &mut [])?;
            rewrite_selects(right, &mut [])
        }
        _ => Ok(()),
    }
}

/// Returns the function to apply to an operand before it is cast to `target`.
fn get_cast_preparation(operand: &Expr, target: &DataType) -> Option<&'static str> {
    use DataType::*;
    match target {
        TinyInt(_) | SmallInt(_) | Int(_) | Integer(_) | BigInt(_) => match operand {
            // A literal is a decimal in DuckDB, and rounds half away from zero.
            Expr::Value(literal) if matches!(literal.value, Value::Number(..)) => Some("round($1)"),
            _ => Some("round_fraction($1)"),
        },
        Date => Some("remove_time_text($1)"),
        Text | String(_) | Varchar(_) | Char(_) => Some("format_timestamp($1)"),
        _ => None,
    }
}

fn build_position(position: usize) -> Expr {
    Expr::value(Value::Number(position.to_string(), false))
}

fn expand_order_by_all(query: &mut Query) {
    let (Some(order_by), SetExpr::Select(select)) = (&mut query.order_by, &*query.body) else { return };
    let OrderByKind::Expressions(keys) = &mut order_by.kind else { return };
    let [key] = &keys[..] else { return };
    let is_wildcard = |item: &SelectItem| matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..));
    if key.expr.to_string().eq_ignore_ascii_case("all") && !select.projection.iter().any(is_wildcard) {
        let positions = 1..=select.projection.len();
        *keys = positions.map(|position| OrderByExpr { expr: build_position(position), ..key.clone() }).collect();
    }
}
