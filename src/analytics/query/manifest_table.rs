//! A DataFusion table over exactly the files that a manifest lists.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::cast::as_boolean_array;
use datafusion::common::stats::Precision;
use datafusion::common::{DFSchema, Result, ScalarValue, Statistics, exec_datafusion_err};
use datafusion::datasource::TableType;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use datafusion::physical_plan::ExecutionPlan;
use percent_encoding::percent_decode_str;

use crate::common::parallel::map_in_parallel;
use crate::store::{DataFile, Store};

/// The URL under which the session registers the store's root.
pub const STORE_URL: &str = "store://root";

#[derive(Debug)]
pub struct ManifestTable {
    schema: TableSchema,
    files: Vec<TableFile>,
    store: Arc<Store>,
}

#[derive(Debug)]
struct TableFile {
    location: PartitionedFile,
    data_file: DataFile,
}

impl ManifestTable {
    pub fn new(
        store: Arc<Store>,
        file_columns: Vec<Field>,
        partition_columns: Vec<Field>,
        files: &[&DataFile],
    ) -> Result<ManifestTable> {
        let files = files.iter().map(|file| describe_file(file, &partition_columns)).collect::<Result<_>>()?;
        let schema_builder = TableSchema::builder(Arc::new(Schema::new(file_columns)));
        Ok(ManifestTable { schema: schema_builder.with_table_partition_cols(partition_columns).build(), files, store })
    }

    /// Checks the sizes and checksums of `files`, because corrupt Parquet can decode to wrong values.
    async fn verify_files(&self, files: &[&TableFile]) -> Result<()> {
        let store = self.store.clone();
        let files: Vec<_> = files.iter().map(|file| file.data_file.clone()).collect();
        let verify =
            move || map_in_parallel(rayon::current_num_threads(), &files, |file| store.open_file(file).map(drop));
        let result = tokio::task::spawn_blocking(verify).await.map_err(|error| exec_datafusion_err!("{error}"))?;
        result.map(drop).map_err(|error| exec_datafusion_err!("{error:#}"))
    }

    fn is_partition_filter(&self, filter: &Expr) -> bool {
        let partition_columns = self.schema.table_partition_cols();
        let columns = filter.column_refs();
        !columns.is_empty()
            && !filter.is_volatile()
            && columns.iter().all(|column| partition_columns.find(&column.name).is_some())
    }

    /// Returns the files whose partition values pass `filters`.
    fn select_files(&self, session: &dyn Session, filters: &[Expr]) -> Result<Vec<&TableFile>> {
        let predicate = conjunction(filters.iter().cloned()).filter(|_| !self.files.is_empty());
        let Some(predicate) = predicate else { return Ok(self.files.iter().collect()) };
        let partition_schema = Arc::new(Schema::new(self.schema.table_partition_cols().clone()));
        let build_column = |index: usize| {
            ScalarValue::iter_to_array(self.files.iter().map(|file| file.location.partition_values[index].clone()))
        };
        let columns = (0..partition_schema.fields().len()).map(build_column).collect::<Result<_>>()?;
        let partitions = RecordBatch::try_new(partition_schema.clone(), columns)?;
        let predicate = session.create_physical_expr(predicate, &DFSchema::try_from(partition_schema)?)?;
        let results = predicate.evaluate(&partitions)?.into_array(self.files.len())?;
        let results: &BooleanArray = as_boolean_array(&results)?;
        let selected = self.files.iter().zip(results).filter(|(_, result)| *result == Some(true));
        Ok(selected.map(|(file, _)| file).collect())
    }
}

fn describe_file(file: &DataFile, partition_columns: &[Field]) -> Result<TableFile> {
    let parse_partition = |column: &Field| {
        let mut directories = file.path.split('/').filter_map(|directory| directory.split_once('='));
        let (_, value) = directories
            .find(|(name, _)| name == column.name())
            .ok_or_else(|| exec_datafusion_err!("{} has no partition `{}`", file.path, column.name()))?;
        ScalarValue::try_from_string(percent_decode_str(value).decode_utf8_lossy().into_owned(), column.data_type())
    };
    let partition_values = partition_columns.iter().map(parse_partition).collect::<Result<_>>()?;
    let mut location = PartitionedFile::new(String::new(), file.byte_count).with_partition_values(partition_values);
    // `PartitionedFile::new` would percent-encode the path a second time.
    location.object_meta.location = object_store::path::Path::parse(&file.path)?;
    Ok(TableFile { location, data_file: file.clone() })
}

#[async_trait]
impl TableProvider for ManifestTable {
    fn schema(&self) -> SchemaRef {
        self.schema.table_schema().clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        use TableProviderFilterPushDown::{Exact, Unsupported};
        Ok(filters.iter().map(|filter| if self.is_partition_filter(filter) { Exact } else { Unsupported }).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let source = ParquetSource::new(self.schema.clone());
        let files = self.select_files(session, filters)?;
        self.verify_files(&files).await?;
        // The planner builds a join's hash table from the side with fewer rows.
        let row_count = files.iter().map(|file| file.data_file.row_count as usize).sum();
        let statistics = Statistics::new_unknown(&self.schema()).with_num_rows(Precision::Inexact(row_count));
        let files = FileGroup::new(files.into_iter().map(|file| file.location.clone()).collect());
        let config = FileScanConfigBuilder::new(ObjectStoreUrl::parse(STORE_URL)?, Arc::new(source))
            .with_file_group(files)
            .with_statistics(statistics)
            .with_projection_indices(projection.map(<[usize]>::to_vec))?
            .with_limit(limit)
            .build();
        Ok(DataSourceExec::from_data_source(config))
    }
}
