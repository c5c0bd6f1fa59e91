//! Functions that analysts know from DuckDB, PostgreSQL and Polars, defined as SQL over DataFusion's.

use std::ops::ControlFlow;

use datafusion::common::{Result, plan_err};
use datafusion::execution::FunctionRegistry;
use sqlparser::ast::{
    BinaryOperator, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Value, visit_expressions_mut,
};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;

/// The names of a function, its argument count, and its definition, in which `$1` is the first argument.
///
/// A scalar definition uses each argument once, so that nested calls do not grow exponentially.
const MACROS: &[(&str, usize, &str)] = &[
    // DataFusion's `sum` wraps around on overflow, and rejects booleans.
    ("sum", 1, "narrow_sum(sum(widen_summand($1)))"),
    ("total", 1, "coalesce(narrow_sum(sum(widen_summand($1))), 0)"),
    ("count_if countif", 1, "count(*) FILTER (WHERE $1)"),
    ("avg mean", 1, "avg(convert_boolean($1))"),
    ("median", 1, "restore_time(min($1), percentile_cont(convert_to_float($1), 0.5))"),
    ("quantile_cont", 2, "restore_time(min($1), percentile_cont(convert_to_float($1), $2))"),
    ("quantile_disc quantile", 2, "select_quantile(array_agg($1), $2)"),
    ("mode", 1, "select_mode(array_agg($1))"),
    ("arg_max argmax max_by", 2, "first_value($1 ORDER BY $2 DESC) FILTER (WHERE $1 IS NOT NULL AND $2 IS NOT NULL)"),
    ("arg_min argmin min_by", 2, "first_value($1 ORDER BY $2) FILTER (WHERE $1 IS NOT NULL AND $2 IS NOT NULL)"),
    ("any_value", 1, "first_value($1) FILTER (WHERE $1 IS NOT NULL)"),
    ("first", 1, "first_value($1)"),
    ("last", 1, "last_value($1)"),
    ("list", 1, "array_agg($1)"),
    ("string_agg listagg group_concat", 1, "string_agg(CAST($1 AS TEXT), ',')"),
    ("string_agg listagg group_concat", 2, "string_agg(CAST($1 AS TEXT), $2)"),
    ("stdev stdev_samp", 1, "stddev($1)"),
    ("variance", 1, "var_samp($1)"),
    ("approx_count_distinct", 1, "approx_distinct($1)"),
    ("date", 1, "CAST(remove_time_text($1) AS DATE)"),
    ("date", 2, "to_date($1, $2)"),
    ("time", 1, "CAST($1 AS TIME)"),
    ("time", 2, "to_time($1, $2)"),
    ("timestamp datetime", 1, "CAST($1 AS TIMESTAMP)"),
    ("timestamp datetime strptime", 2, "to_timestamp_micros($1, $2)"),
    ("strftime", 2, "to_char($1, $2)"),
    ("dayname", 1, "to_char($1, '%A')"),
    ("monthname", 1, "to_char($1, '%B')"),
    ("year", 1, "date_part('year', $1)"),
    ("quarter", 1, "date_part('quarter', $1)"),
    ("month", 1, "date_part('month', $1)"),
    ("week weekofyear", 1, "date_part('week', $1)"),
    ("day dayofmonth", 1, "date_part('day', split_days($1))"),
    ("dayofweek weekday", 1, "date_part('dow', $1)"),
    ("isodow", 1, "date_part('isodow', $1)"),
    ("dayofyear", 1, "date_part('doy', $1)"),
    ("hour", 1, "date_part('hour', split_days($1))"),
    ("minute", 1, "date_part('minute', split_days($1))"),
    ("second", 1, "date_part('second', split_days($1))"),
    ("date_part datepart", 2, "date_part($1, split_days($2))"),
    ("timezone", 2, "convert_to_utc(timezone($1, $2))"),
    ("epoch", 1, "date_part('epoch', $1)"),
    ("epoch_ms", 1, "count_date_units('millisecond', $1)"),
    ("date_diff datediff", 3, "count_date_units($1, $3) - count_date_units($1, $2)"),
    // DuckDB's origin is a Monday.
    ("time_bucket", 2, "date_bin(CAST($1 AS INTERVAL), $2, TIMESTAMP '2000-01-03')"),
    ("time_bucket", 3, "date_bin(CAST($1 AS INTERVAL), $2, $3)"),
    ("regexp_extract", 2, "extract_regex_group($1, $2, 0)"),
    ("regexp_extract", 3, "extract_regex_group($1, $2, $3)"),
    ("regexp_matches", 2, "regexp_like($1, $2)"),
    ("regexp_matches", 3, "regexp_like($1, $2, $3)"),
    ("regexp_full_match", 2, "regexp_like($1, '^(?:' || $2 || ')$')"),
    ("string_split str_split split", 2, "string_to_array($1, $2)"),
    ("len length", 1, "count_elements($1)"),
    ("strlen", 1, "octet_length($1)"),
    ("if", 3, "CASE WHEN $1 THEN $2 ELSE $3 END"),
    ("mod", 2, "$1 % $2"),
    ("div", 2, "$1 // $2"),
    ("ceiling", 1, "ceil($1)"),
    ("truncate", 1, "trunc($1)"),
    ("truncate", 2, "trunc($1, $2)"),
    ("sign", 1, "signum($1)"),
    ("log", 1, "log10($1)"),
    ("log1p", 1, "ln(1 + $1)"),
    ("bit_and bitand", 2, "$1 & $2"),
    ("bit_or bitor", 2, "$1 | $2"),
    ("bit_xor bitxor xor", 2, "$1 ^ $2"),
    ("array_get", 2, "array_element($1, $2)"),
    ("array_unique", 1, "array_distinct($1)"),
];

/// The definition of `time_bucket` for intervals in months, whose buckets start on the first day.
const MONTH_BUCKET: &str = "date_bin(CAST($1 AS INTERVAL), $2, TIMESTAMP '2000-01-01')";

/// Returns the expression that `call` stands for, or `None` if DataFusion's function of that name applies.
pub fn expand_call(call: &Function, registry: &dyn FunctionRegistry) -> Result<Option<Expr>> {
    let name = call.name.to_string();
    let Some(mut arguments) = get_positional_arguments(call) else { return Ok(None) };
    let argument_contains = |index: usize, text: &str| arguments[index].to_string().to_lowercase().contains(text);
    let definition = match (name.as_str(), arguments.len()) {
        ("log", 2) => return plan_err!("dialects disagree on the argument order of `log`: write ln(x) / ln(base)"),
        ("to_char", 2) if !argument_contains(1, "%") => {
            return plan_err!("`to_char` takes a strftime pattern, such as '%Y-%m-%d %H:%M'");
        }
        ("strftime", 2) if argument_contains(0, "%") && matches!(arguments[0], Expr::Value(_)) => "to_char($2, $1)",
        ("time_bucket", 2) if argument_contains(0, "month") || argument_contains(0, "year") => MONTH_BUCKET,
        ("percentile_disc", 1) | ("mode", 0) if let [order] = &call.within_group[..] => {
            if order.to_string().ends_with(" DESC") {
                return plan_err!("`{name}` supports only ascending order");
            }
            arguments.insert(0, order.expr.clone());
            if name == "mode" { "select_mode(array_agg($1))" } else { "select_quantile(array_agg($1), $2)" }
        }
        (name, argument_count) => match find_definition(name, argument_count) {
            Some(definition) => definition,
            None => return Ok(None),
        },
    };
    let mut expansion = parse_definition(definition);
    let _ = visit_expressions_mut(&mut expansion, |expression| {
        if let Expr::Function(inner_call) = expression
            && registry.udaf(&inner_call.name.to_string()).is_ok()
        {
            copy_aggregate_clauses(call, inner_call);
        }
        ControlFlow::<()>::Continue(())
    });
    Ok(Some(substitute_arguments(expansion, &arguments)))
}

/// Returns `definition` with `$1`, `$2`… replaced by `arguments`.
pub fn build_expression(definition: &str, arguments: &[Expr]) -> Expr {
    substitute_arguments(parse_definition(definition), arguments)
}

fn find_definition(name: &str, argument_count: usize) -> Option<&'static str> {
    let found = MACROS.iter().find(|(names, count, _)| *count == argument_count && names.split(' ').any(|n| n == name));
    found.map(|(.., definition)| *definition)
}

fn parse_definition(definition: &str) -> Expr {
    let parser = Parser::new(&GenericDialect).try_with_sql(definition);
    parser.and_then(|mut parser| parser.parse_expr()).expect("definitions are valid SQL")
}

/// Returns `None` if an argument is named or is `*`.
fn get_positional_arguments(call: &Function) -> Option<Vec<Expr>> {
    let FunctionArguments::List(list) = &call.args else { return None };
    let get_expression = |argument: &FunctionArg| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expression)) => Some(expression.clone()),
        _ => None,
    };
    list.args.iter().map(get_expression).collect()
}

fn substitute_arguments(mut expansion: Expr, arguments: &[Expr]) -> Expr {
    // The visit is in post-order, so it does not descend into a substituted argument.
    let _ = visit_expressions_mut(&mut expansion, |expression| {
        if let Expr::Value(value) = expression
            && let Value::Placeholder(placeholder) = &value.value
            && let Ok(position) = placeholder[1..].parse::<usize>()
        {
            *expression = Expr::Nested(Box::new(arguments[position - 1].clone()));
        }
        ControlFlow::<()>::Continue(())
    });
    Expr::Nested(Box::new(expansion))
}

/// Applies the call's `DISTINCT`, `ORDER BY`, `FILTER` and `OVER` to the aggregate in its definition.
fn copy_aggregate_clauses(call: &Function, aggregate: &mut Function) {
    aggregate.over = call.over.clone();
    aggregate.null_treatment = call.null_treatment;
    aggregate.filter = match (aggregate.filter.take(), call.filter.clone()) {
        (Some(left), Some(right)) => Some(Box::new(Expr::BinaryOp { left, op: BinaryOperator::And, right })),
        (left, right) => left.or(right),
    };
    if let (FunctionArguments::List(source), FunctionArguments::List(target)) = (&call.args, &mut aggregate.args) {
        target.duplicate_treatment = source.duplicate_treatment;
        target.clauses.extend(source.clauses.iter().cloned());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_definition_parses_and_uses_each_argument() {
        for (names, argument_count, definition) in MACROS {
            let arguments: Vec<_> = (0..*argument_count).map(|index| parse_definition(&format!("x{index}"))).collect();
            let sql = build_expression(definition, &arguments).to_string();
            assert!(arguments.iter().all(|argument| sql.contains(&argument.to_string())), "{names}: {sql}");
        }
    }
}
