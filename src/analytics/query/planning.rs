//! From SQL text to a checked, read-only logical plan.

use std::ops::ControlFlow;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast};
use datafusion::prelude::SQLOptions;
use sqlparser::ast::{self, Statement, Visit, Visitor};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;

use super::column_names::ColumnNames;
use super::dialect::rewrite_statement;
use super::functions::get_utc_timestamp_type;

const MAX_SQL_BYTES: usize = 1 << 20;
/// A chain of operators is a tree as deep as it is long, and planning time grows faster than that depth.
const MAX_EXPRESSION_DEPTH: usize = 200;
const SHOW_TABLES_SQL: &str =
    "SELECT table_name AS name FROM information_schema.tables WHERE table_schema = 'public' ORDER BY name";

/// `schema_names` are the names of the tables and their columns.
pub async fn plan_query(state: &SessionState, sql: &str, schema_names: &[String]) -> Result<LogicalPlan> {
    let mut statement = parse_statement(sql)?;
    let column_names = ColumnNames::assign_aliases(&mut statement);
    rewrite_statement(&mut statement, schema_names, state)?;
    let plan = state.statement_to_plan(datafusion::sql::parser::Statement::Statement(Box::new(statement))).await?;
    // This also rejects what hides in a query, such as SELECT INTO.
    SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false).verify_plan(&plan)?;
    if matches!(plan, LogicalPlan::Explain(_) | LogicalPlan::Analyze(_)) {
        return Ok(plan);
    }
    project_output(plan, &column_names)
}

fn parse_statement(sql: &str) -> Result<Statement> {
    if sql.len() > MAX_SQL_BYTES {
        return plan_err!("the query has {} bytes, and the limit is {MAX_SQL_BYTES}", sql.len());
    }
    let Ok([statement]) = <[Statement; 1]>::try_from(Parser::parse_sql(&GenericDialect, sql)?) else {
        return plan_err!("expected exactly one SQL statement");
    };
    if statement.visit(&mut DepthLimiter::default()).is_break() {
        return plan_err!(
            "an expression is deeper than the limit of {MAX_EXPRESSION_DEPTH} operators: use IN for a list"
        );
    }
    match &statement {
        Statement::Query(_) | Statement::ExplainTable { .. } => Ok(statement),
        Statement::Explain { statement: inner, .. } if matches!(**inner, Statement::Query(_)) => Ok(statement),
        Statement::ShowTables { .. } => parse_statement(SHOW_TABLES_SQL),
        _ => plan_err!("only queries run: use --output to write a result to a file"),
    }
}

#[derive(Default)]
struct DepthLimiter {
    depth: usize,
}

impl Visitor for DepthLimiter {
    type Break = ();

    fn pre_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<()> {
        self.depth += 1;
        if self.depth > MAX_EXPRESSION_DEPTH { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn post_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<()> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}

/// Names the output columns, and marks times as UTC unless the query converts to local times.
fn project_output(plan: LogicalPlan, column_names: &ColumnNames) -> Result<LogicalPlan> {
    let has_local_times = contains_expression(
        &plan,
        |expression| matches!(expression, Expr::ScalarFunction(call) if ["timezone", "to_local_time"].contains(&call.name())),
    )?;
    let mut columns = Vec::new();
    for ((table, field), name) in plan.schema().iter().zip(column_names.get_output_names(plan.schema())) {
        let column = Expr::from((table, field));
        let column = match field.data_type() {
            DataType::Timestamp(_, None) if has_local_times => {
                cast(column, DataType::Timestamp(TimeUnit::Microsecond, None))
            }
            DataType::Timestamp(..) => cast(column, get_utc_timestamp_type()),
            _ => column,
        };
        columns.push(column.alias(name));
    }
    LogicalPlanBuilder::from(plan).project(columns)?.build()
}

/// Whether the result depends on the order of the store's rows, which only a single partition preserves.
pub fn depends_on_scan_order(plan: &LogicalPlan) -> Result<bool> {
    const ORDERED_AGGREGATES: [&str; 5] = ["first_value", "last_value", "nth_value", "array_agg", "string_agg"];
    let reorders_rows = plan.exists(|node| {
        Ok(matches!(node, LogicalPlan::Sort(_) | LogicalPlan::Aggregate(_) | LogicalPlan::Distinct(_)))
    })?;
    let is_limited_scan = |node: &LogicalPlan| match node {
        LogicalPlan::Limit(limit) => {
            Ok(!limit.input.exists(|node| Ok(matches!(node, LogicalPlan::Sort(_) | LogicalPlan::Aggregate(_))))?)
        }
        _ => Ok(false),
    };
    let reads_input_order = contains_expression(plan, |expression| match expression {
        Expr::AggregateFunction(call) => {
            call.params.order_by.is_empty() && ORDERED_AGGREGATES.contains(&call.func.name())
        }
        Expr::WindowFunction(call) => call.params.order_by.is_empty(),
        _ => false,
    })?;
    Ok(!reorders_rows || reads_input_order || plan.exists(is_limited_scan)?)
}

fn contains_expression(plan: &LogicalPlan, predicate: impl Fn(&Expr) -> bool) -> Result<bool> {
    let stop_if = |is_found| if is_found { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue };
    let outcome = plan.apply_with_subqueries(|node| {
        node.apply_expressions(|root| root.exists(|expression| Ok(predicate(expression))).map(stop_if))
    })?;
    Ok(outcome == TreeNodeRecursion::Stop)
}
