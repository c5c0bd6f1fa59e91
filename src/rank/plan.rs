//! A staged plan file, and the plan of `method = "last"`.

use anyhow::Result;
use foldhash::HashSet;
use xxhash_rust::xxh3::xxh3_64;

use super::hot_set::write_hot_set;
use super::threshold::Threshold;
use crate::store::counts::{self, CountCursor};
use crate::store::ranked::{self, RankedTable};
use crate::store::{CountFile, DataFile, PlanFile, QuerySavings, Store};

pub struct BuiltPlan {
    pub file: DataFile,
    /// The sum of the scores of all ids, planned or not.
    pub total_score: f64,
    /// `None` for a plan without a tail.
    pub hot_id_count: Option<u64>,
    pub backtested_coverage: Option<f64>,
    pub savings: Option<QuerySavings>,
}

/// An id's score is its hits in `counts`.
pub fn build_last_period_plan(store: &Store, counts: &CountFile, threshold: &Threshold) -> Result<BuiltPlan> {
    Ok(BuiltPlan {
        file: write_hot_set(store, counts, threshold, RankedTable::Plan { score_unit: 1.0 })?,
        total_score: counts.hits as f64,
        hot_id_count: None,
        backtested_coverage: None,
        savings: None,
    })
}

/// Returns the share of the requests in `counts` that are for ids in `plan`.
pub fn measure_coverage(store: &Store, plan: &PlanFile, counts: &CountFile) -> Result<f64> {
    let mut planned_hashes = HashSet::with_capacity_and_hasher(plan.file.row_count as usize, Default::default());
    ranked::for_each_ranked_id(store, &plan.file, usize::MAX, |id, _| {
        planned_hashes.insert(xxh3_64(id.as_bytes()));
        Ok(())
    })?;
    let mut reader = counts::CountReader::new(store, &counts.file)?;
    let mut covered_hits = 0;
    while reader.advance()? {
        covered_hits += reader.count().hits * i64::from(planned_hashes.contains(&xxh3_64(reader.id())));
    }
    Ok(covered_hits as f64 / counts.hits as f64)
}
