//! Read-only SQL over the store, on DataFusion.

mod column_names;
mod conversions;
mod dialect;
mod functions;
mod macros;
mod manifest_table;
mod memory_pool;
mod operators;
mod planning;
mod read_parquet;
pub mod rows;
mod session;
mod shadowing;
mod tables;
mod using_joins;

use std::sync::Arc;

use anyhow::{Result, anyhow};
use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, SchemaRef};
use datafusion::common::DataFusionError;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::{DataFrame, SessionContext};
use futures_util::StreamExt;
use tokio::runtime::Runtime;

use crate::common::error::usage_error;
use crate::config::Job;
use crate::store::Store;
use crate::store::schema::Table;

pub struct QueryEngine {
    context: SessionContext,
    columns: Vec<TableColumn>,
    runtime: Runtime,
    /// While a local store is open, no writer deletes its files.
    _store: Arc<Store>,
}

struct TableColumn {
    table: Table,
    field: Field,
}

/// A result in batches, so that it need not fit in memory.
pub struct QueryResult<'a> {
    first_batch: Option<RecordBatch>,
    stream: SendableRecordBatchStream,
    runtime: &'a Runtime,
}

impl QueryEngine {
    pub fn open(job: &Job, memory_limit: usize) -> Result<QueryEngine> {
        let store = Arc::new(Store::open(&job.store)?);
        let manifest = store.read_manifest()?;
        let context = session::create_session(memory_limit)?;
        context.register_object_store(&manifest_table::STORE_URL.parse()?, store.get_object_store()?);
        let mut columns = Vec::new();
        for &table in Table::QUERYABLE {
            let view = tables::build_view(&context, job, &store, &manifest, table)?;
            columns.extend(view.schema().fields().iter().map(|field| TableColumn { table, field: (**field).clone() }));
            context.register_table(table.to_string(), view.into_view())?;
        }
        Ok(QueryEngine { context, columns, runtime: Runtime::new()?, _store: store })
    }

    /// Returns a row for each column of each table.
    pub fn describe_tables(&self) -> Result<QueryResult<'_>> {
        let build_array = |get_text: fn(&TableColumn) -> String| {
            Arc::new(StringArray::from_iter_values(self.columns.iter().map(get_text))) as ArrayRef
        };
        let batch = RecordBatch::try_from_iter([
            ("table", build_array(|column| column.table.to_string())),
            ("column", build_array(|column| column.field.name().clone())),
            ("type", build_array(|column| format_type(column.field.data_type()))),
        ])?;
        Ok(self.start_execution(self.context.state(), self.context.read_batch(batch)?.logical_plan())?)
    }

    /// Returns once the first batch is ready, so that most errors come before any output.
    pub fn execute_sql(&self, sql: &str) -> Result<QueryResult<'_>> {
        let schema_names: Vec<_> =
            self.columns.iter().flat_map(|column| [column.table.to_string(), column.field.name().clone()]).collect();
        let mut state = self.context.state();
        let plan = self.runtime.block_on(planning::plan_query(&state, sql, &schema_names)).map_err(convert_error)?;
        if planning::depends_on_scan_order(&plan)? {
            state.config_mut().options_mut().execution.target_partitions = 1;
        }
        match self.start_execution(state.clone(), &plan) {
            Err(error) if matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)) => {
                tracing::info!("memory limit reached: retrying with sort-merge joins, which can spill");
                session::configure_for_spilling(state.config_mut().options_mut())?;
                self.start_execution(state, &plan)
            }
            result => result,
        }
        .map_err(convert_error)
    }

    fn start_execution(&self, state: SessionState, plan: &LogicalPlan) -> Result<QueryResult<'_>, DataFusionError> {
        self.runtime.block_on(async {
            let mut stream = DataFrame::new(state, plan.clone()).execute_stream().await?;
            let first_batch = stream.next().await.transpose()?;
            Ok(QueryResult { first_batch, stream, runtime: &self.runtime })
        })
    }
}

impl QueryResult<'_> {
    pub fn get_schema(&self) -> SchemaRef {
        self.stream.schema()
    }
}

impl Iterator for QueryResult<'_> {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Result<RecordBatch>> {
        let batch = self.first_batch.take().map(Ok).or_else(|| self.runtime.block_on(self.stream.next()))?;
        Some(batch.map_err(convert_error))
    }
}

fn format_type(data_type: &DataType) -> String {
    match data_type {
        DataType::Timestamp(..) => "datetime[μs, UTC]".into(),
        DataType::Date32 => "date".into(),
        DataType::Utf8View => "str".into(),
        other => other.to_string().replace("Int", "i").replace("Float", "f"),
    }
}

/// Keeps the root cause, and classifies an error in the SQL as a usage error.
fn convert_error(error: DataFusionError) -> anyhow::Error {
    /// An unsupported expression is reported with its whole syntax tree.
    const MAX_MESSAGE_CHARS: usize = 400;
    let root = error.find_root();
    let message: String = root.message().chars().take(MAX_MESSAGE_CHARS).collect();
    match root {
        DataFusionError::SQL(error, _) => usage_error!("{error}"),
        DataFusionError::SchemaError(..) => {
            usage_error!("{message}\n`preheat query JOB --tables` lists the tables and columns")
        }
        DataFusionError::Plan(_) => usage_error!("{message}"),
        DataFusionError::NotImplemented(_) => usage_error!("unsupported SQL: {message}"),
        DataFusionError::ResourcesExhausted(_) => {
            tracing::info!(message, "memory limit reached");
            anyhow!("the query cannot spill enough to stay within its memory limit: raise --memory")
        }
        _ => anyhow!("the query failed: {root}"),
    }
}
