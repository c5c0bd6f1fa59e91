//! Checks that a cache's query uses an index, finds rows and is deterministic.

use anyhow::Result;

use super::{CheckReport, Level};
use crate::config::CacheConfig;
use crate::load::batch::{Batch, EntryKind};
use crate::load::fetcher::EntryFetcher;
use crate::load::plan::{self, Plan};

/// Returns the entries for the sampled ids, or `None` if there are no ids.
pub fn check_rows(
    reader: &mut EntryFetcher,
    plan: &Plan,
    cache_index: usize,
    cache: &CacheConfig,
    report: &mut CheckReport,
) -> Result<Option<Batch>> {
    let ids = &plan.caches[cache_index];
    let id_count = ids.count_ids();
    if id_count == 0 {
        let message = "there are no ids to test: `preheat explain` shows why a line does not match";
        report.add_finding(Level::Warning, &cache.name, message);
        return Ok(None);
    }
    if has_full_table_scan(reader, cache, ids.get(0))? {
        let message = "`sql` would scan a whole table for every batch: add an index, and check the parameter's type";
        report.add_finding(Level::Warning, &cache.name, message);
    }

    let batch = reader.fetch_batch(plan, cache_index, (0..id_count).collect())?;
    let row_count = batch.entries.iter().filter(|item| item.config_index == 0 && item.kind == EntryKind::Row).count();
    let level = if row_count == 0 { Level::Warning } else { Level::Ok };
    report.add_finding(level, &cache.name, format!("{row_count} of the {id_count} hottest ids have a row"));

    let id_indexes: Vec<_> = (0..batch.ranks.len()).collect();
    let changed_count = reader.verify_rows(&batch, &id_indexes)?.iter().filter(|&&is_unchanged| !is_unchanged).count();
    if changed_count > row_count / 2 {
        let message = "most rows differ on a second read, so verification would always fail: \
                       remove NOW() and RAND() from `sql`, and give its rows a fixed order";
        report.add_finding(Level::Warning, &cache.name, message);
    }
    Ok(Some(batch))
}

fn has_full_table_scan(reader: &mut EntryFetcher, cache: &CacheConfig, id: &str) -> Result<bool> {
    let Some(sql) = &cache.sql else { return Ok(false) };
    let values = plan::parse_id_parameters(cache, id);
    reader
        .get_primary_database()?
        .has_full_table_scan(sql, |name| cache.find_parameter_index(name).map_or(&[], |index| &values[index..=index]))
}
