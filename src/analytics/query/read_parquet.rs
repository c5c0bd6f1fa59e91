//! `read_parquet('FILE')`: a local Parquet file as a table, such as an earlier result.

use std::sync::Arc;

use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl};
use datafusion::logical_expr::Expr;
use parquet::arrow::arrow_reader::ArrowReaderMetadata;

#[derive(Debug)]
pub struct ReadParquet;

impl TableFunctionImpl for ReadParquet {
    fn call_with_args(&self, arguments: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let path = match arguments.exprs() {
            [Expr::Literal(value, _)] if let Some(Some(path)) = value.try_as_str() => path,
            _ => return plan_err!("`read_parquet` takes the path of one file"),
        };
        let file = std::fs::File::open(path).map_err(|error| plan_datafusion_err!("cannot read {path}: {error}"))?;
        let schema = ArrowReaderMetadata::load(&file, Default::default())?.schema().clone();
        let options = ListingOptions::new(Arc::new(ParquetFormat::new())).with_file_extension("");
        let config = ListingTableConfig::new(ListingTableUrl::parse(path)?).with_listing_options(options);
        Ok(Arc::new(ListingTable::try_new(config.with_schema(schema))?))
    }
}
