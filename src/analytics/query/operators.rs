//! Arithmetic by operand type: `/` is true division, and integer overflow is an error instead of wrapping around.

use datafusion::arrow::datatypes::{DataType, IntervalUnit};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::functions::core::expr_fn::nullif;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{Expr, ExprSchemable, cast, lit};
use sqlparser::ast::BinaryOperator;

use super::functions::{self, ArrayFunction};

#[derive(Debug)]
pub struct ArithmeticPlanner;

impl ExprPlanner for ArithmeticPlanner {
    fn plan_binary_op(&self, raw: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator::{Divide, DuckIntegerDivide, Minus, Modulo, Multiply, Plus};
        if !matches!(raw.op, Plus | Minus | Multiply | Divide | DuckIntegerDivide | Modulo) {
            return Ok(PlannerResult::Original(raw));
        }
        let left_type = raw.left.get_type(schema)?;
        let right_type = raw.right.get_type(schema)?;
        let are_integers = left_type.is_integer() && right_type.is_integer();
        let are_numbers = left_type.is_numeric() && right_type.is_numeric();
        let RawBinaryExpr { op, left, right } = raw;
        let to_integer = |operand| cast(operand, DataType::Int64);
        let to_float = |operand| cast(operand, DataType::Float64);
        let to_divisor = |operand| nullif(to_integer(operand), lit(0i64));
        let call =
            |function: ArrayFunction, left, right| function.into_udf().call(vec![to_integer(left), to_integer(right)]);
        Ok(PlannerResult::Planned(match op {
            Plus if are_integers => call(functions::CHECKED_ADD, left, right),
            Minus if are_integers => call(functions::CHECKED_SUBTRACT, left, right),
            Multiply if are_integers => call(functions::CHECKED_MULTIPLY, left, right),
            Modulo if are_integers => to_integer(left) % to_divisor(right),
            DuckIntegerDivide if are_integers => to_integer(left) / to_divisor(right),
            Divide if are_numbers => to_float(left) / to_float(right),
            Multiply if right_type.is_integer() && is_interval(&left_type) => scale_interval(left, to_integer(right)),
            Multiply if left_type.is_integer() && is_interval(&right_type) => scale_interval(right, to_integer(left)),
            // DataFusion would drop the hours.
            Plus if left_type == DataType::Date32 && may_have_time_part(&right, &right_type) => {
                to_timestamp(left) + right
            }
            Minus if left_type == DataType::Date32 && may_have_time_part(&right, &right_type) => {
                to_timestamp(left) - right
            }
            op => return Ok(PlannerResult::Original(RawBinaryExpr { op, left, right })),
        }))
    }
}

fn is_interval(data_type: &DataType) -> bool {
    *data_type == DataType::Interval(IntervalUnit::MonthDayNano)
}

fn scale_interval(interval: Expr, factor: Expr) -> Expr {
    functions::CHECKED_MULTIPLY.into_udf().call(vec![interval, factor])
}

fn to_timestamp(date: Expr) -> Expr {
    cast(date, functions::get_utc_timestamp_type())
}

fn may_have_time_part(operand: &Expr, data_type: &DataType) -> bool {
    match operand {
        Expr::Literal(ScalarValue::IntervalMonthDayNano(Some(interval)), _) => interval.nanoseconds != 0,
        _ => is_interval(data_type) || matches!(data_type, DataType::Duration(_)),
    }
}
