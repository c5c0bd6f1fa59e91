//! DataFusion's settings and extensions.

use std::num::NonZeroUsize;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::config::ConfigOptions;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};

use super::conversions::CONVERSIONS;
use super::functions::NAMED_FUNCTIONS;
use super::memory_pool::EarlySpillPool;
use super::operators::ArithmeticPlanner;
use super::read_parquet::ReadParquet;

/// Each partition needs about this much memory to sort and merge.
const MIN_PARTITION_BYTES: usize = 256 << 20;
/// DataFusion plans a sort-merge join only with several partitions.
const SPILL_PARTITION_COUNT: usize = 2;
/// Without a limit, one merge of spill files reserves all the memory that is free.
const MAX_MERGE_FAN_IN: usize = 6;

/// Sorts and aggregations spill to the temporary directory when they reach `memory_limit` bytes.
pub fn create_session(memory_limit: usize) -> Result<SessionContext> {
    let core_count = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let partition_count = (memory_limit / MIN_PARTITION_BYTES).clamp(1, core_count);
    let mut config = SessionConfig::new().with_information_schema(true).with_target_partitions(partition_count);
    let options = config.options_mut();
    options.set("datafusion.execution.time_zone", "UTC")?;
    // `dialect::CaseNormalizer` makes names case-insensitive instead.
    options.sql_parser.enable_ident_normalization = false;
    options.sql_parser.default_null_ordering = "nulls_last".into();
    options.sql_parser.enable_subquery_sort_elimination = false;

    let memory_pool = EarlySpillPool::new(memory_limit, partition_count.max(SPILL_PARTITION_COUNT));
    let runtime = RuntimeEnvBuilder::new()
        .with_memory_pool(Arc::new(memory_pool))
        .with_max_spill_merge_fan_in(MAX_MERGE_FAN_IN)
        .build_arc()?;
    let mut builder = SessionStateBuilder::new().with_config(config).with_runtime_env(runtime).with_default_features();
    builder.expr_planners().get_or_insert_default().insert(0, Arc::new(ArithmeticPlanner));
    let context = SessionContext::new_with_state(builder.build());
    for function in NAMED_FUNCTIONS.into_iter().chain(CONVERSIONS) {
        context.register_udf(function.into_udf());
    }
    context.register_udtf("read_parquet", Arc::new(ReadParquet));
    Ok(context)
}

/// Trades speed for memory, for a query that has exceeded its limit.
pub fn configure_for_spilling(options: &mut ConfigOptions) -> Result<()> {
    // A hash join cannot spill.
    options.optimizer.prefer_hash_join = false;
    options.execution.target_partitions = SPILL_PARTITION_COUNT;
    options.execution.sort_spill_reservation_bytes = 2 << 20;
    options.set("datafusion.execution.batch_size", "1024")
}
