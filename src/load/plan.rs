//! The ids to load, and their order.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use rayon::slice::ParallelSliceMut;

use crate::common::error::{ErrorKind, format_error, usage_error};
use crate::config::pattern::ParameterType;
use crate::config::{CacheConfig, Job, RankingMethod};
use crate::encode::Value;
use crate::hydrate::{Address, Database};
use crate::route::id;
use crate::store::{Store, ranked};

const FIRST_TIER_SIZE: usize = 1000;
const TIER_GROWTH_FACTOR: usize = 8;

/// One cache's ids, in descending order of score.
#[derive(Default)]
pub struct RankedIds {
    concatenated_ids: String,
    end_offsets: Vec<usize>,
    pub scores: Vec<f32>,
    /// The sum of the scores of all ids, including those that are not planned.
    pub total_score: f64,
    /// The number of ids before the tail, which is loaded as far as memory allows. `None` without a tail.
    hot_id_count: Option<u64>,
}

#[derive(Default)]
pub struct Plan {
    pub generation: Option<u64>,
    pub is_forecast: bool,
    /// One element for each cache of the job, in the job's order.
    pub caches: Vec<RankedIds>,
    /// Why caches have no ids.
    pub warnings: Vec<String>,
}

/// The position of an id in a plan.
#[derive(Debug, Clone, Copy)]
pub struct PlanIndex {
    pub cache_index: u16,
    pub rank: u32,
}

impl RankedIds {
    pub fn push(&mut self, id: &str, score: f64) {
        self.concatenated_ids += id;
        self.end_offsets.push(self.concatenated_ids.len());
        self.scores.push(score as f32);
    }

    pub fn get(&self, rank: u32) -> &str {
        let index = rank as usize;
        let start_offset = if index == 0 { 0 } else { self.end_offsets[index - 1] };
        &self.concatenated_ids[start_offset..self.end_offsets[index]]
    }

    pub fn count_ids(&self) -> u32 {
        self.end_offsets.len() as u32
    }

    /// Returns the share of the planned requests that are for `ranks`. Without scores, each id has an equal share.
    pub(super) fn compute_request_share(&self, ranks: &BTreeSet<u32>) -> f64 {
        let planned_score: f64 = self.scores.iter().copied().map(f64::from).sum();
        if planned_score > 0.0 {
            ranks.iter().map(|&rank| f64::from(self.scores[rank as usize])).sum::<f64>() / planned_score
        } else {
            ranks.len() as f64 / f64::from(self.count_ids())
        }
    }

    /// Returns the number of keys that `cache` has for these ids.
    pub fn count_keys(&self, cache: &CacheConfig) -> u64 {
        cache.entries.iter().map(|config| config.max_id_count.min(self.count_ids().into())).sum()
    }
}

/// Splits an id into the values of its parameters, typed for binding.
pub fn parse_id_parameters(cache: &CacheConfig, id: &str) -> Vec<Value> {
    let parse_value = |parameter_type: ParameterType, text: &str| {
        let integer = if parameter_type == ParameterType::Int { Value::parse_integer(text) } else { None };
        integer.unwrap_or_else(|| Value::Text(text.into()))
    };
    match &cache.parameters[..] {
        [parameter] => vec![parse_value(parameter.kind, id)],
        parameters => {
            let texts = id::split_values(id, parameters.len());
            parameters.iter().zip(texts).map(|(parameter, text)| parse_value(parameter.kind, &text)).collect()
        }
    }
}

impl Plan {
    /// Reads at most `limit` ids for each cache, from its `ids` query or from a generation, by default the current one.
    pub fn read(job: &Job, generation_number: Option<u64>, limit: usize) -> Result<Plan> {
        let mut plan = if job.caches.iter().any(CacheConfig::uses_log_ids) {
            Plan::read_generation(job, &Store::open(&job.store)?, generation_number, limit)?
        } else {
            Plan::empty(job)
        };
        let mut errors = Vec::new();
        for (cache, ids) in job.caches.iter().zip(&mut plan.caches).filter(|(cache, _)| !cache.uses_log_ids()) {
            match query_ids(job, cache, limit) {
                Ok(queried_ids) => *ids = queried_ids,
                Err(error) if ErrorKind::from_error(&error) != ErrorKind::Permanent => return Err(error),
                Err(error) => errors.push(error.context(format!("cannot read the `ids` of cache `{}`", cache.name))),
            }
        }
        // One cache's bad query does not leave the others empty.
        if !errors.is_empty() && plan.caches.iter().all(|ids| ids.count_ids() == 0) {
            return Err(errors.swap_remove(0));
        }
        plan.warnings.extend(errors.iter().map(format_error));
        Ok(plan)
    }

    pub fn empty(job: &Job) -> Plan {
        Plan { caches: job.caches.iter().map(|_| RankedIds::default()).collect(), ..Plan::default() }
    }

    fn read_generation(job: &Job, store: &Store, generation_number: Option<u64>, limit: usize) -> Result<Plan> {
        store.read_with_retry(|manifest| {
            let generation = match generation_number {
                Some(number) => {
                    manifest.generations.iter().find(|stored| stored.number == number).ok_or_else(|| {
                        let numbers: Vec<_> =
                            manifest.generations.iter().map(|stored| stored.number.to_string()).collect();
                        usage_error!("there is no generation {number}; the store has: {}", numbers.join(", "))
                    })?
                }
                None => manifest.get_current_generation().context(
                    "there is no plan yet: run `preheat rank`; a trial with --until is loaded only by --generation",
                )?,
            };
            let mut plan = Plan::empty(job);
            plan.generation = Some(generation.number);
            plan.is_forecast = generation.method == RankingMethod::Forecast;
            for (cache, ids) in job.caches.iter().zip(&mut plan.caches).filter(|(cache, _)| cache.uses_log_ids()) {
                let Some(stored_plan) = generation.find_plan(&cache.name) else {
                    plan.warnings.push(format!(
                        "cache `{}` has no plan in generation {}, so nothing is loaded for it: run `preheat rank` if \
                         it was added since, or check its `match`",
                        cache.name, generation.number
                    ));
                    continue;
                };
                if stored_plan.params != cache.parameters {
                    bail!(
                        "the parameters of cache `{}` have changed since generation {}: run `preheat rank`",
                        cache.name,
                        generation.number
                    );
                }
                ids.total_score = stored_plan.total_score;
                ids.hot_id_count = stored_plan.hot_id_count;
                ranked::for_each_ranked_id(store, &stored_plan.file, limit, |id, score| {
                    ids.push(id, score);
                    Ok(())
                })?;
            }
            Ok(plan)
        })
    }

    pub fn count_keys(&self, job: &Job) -> u64 {
        job.caches.iter().zip(&self.caches).map(|(cache, ids)| ids.count_keys(cache)).sum()
    }

    /// Returns the number of keys that belong to the tails of the caches' plans.
    pub(super) fn count_tail_keys(&self, job: &Job) -> u64 {
        let count_keys = |(cache, ids): (&CacheConfig, &RankedIds)| {
            let hot_id_count = ids.hot_id_count.unwrap_or(u64::MAX);
            let id_counts = cache.entries.iter().map(|config| config.max_id_count.min(ids.count_ids().into()));
            id_counts.map(|id_count| id_count.saturating_sub(hot_id_count)).sum::<u64>()
        };
        job.caches.iter().zip(&self.caches).map(count_keys).sum()
    }

    pub fn get_score(&self, index: PlanIndex) -> f32 {
        self.caches[usize::from(index.cache_index)].scores[index.rank as usize]
    }

    /// Returns the ids of all caches in descending order of score.
    pub fn order_by_score(&self) -> Vec<PlanIndex> {
        let mut order = Vec::new();
        for (cache_index, ids) in (0..).zip(&self.caches) {
            order.extend((0..ids.count_ids()).map(|rank| PlanIndex { cache_index, rank }));
        }
        order.sort_by(|left, right| self.get_score(*right).total_cmp(&self.get_score(*left)));
        order
    }

    /// Divides the order by score into tiers of growing size, and sorts each by id: adjacent rows are faster to read.
    pub fn order_by_tier(&self) -> Vec<PlanIndex> {
        let mut order = self.order_by_score();
        let mut remaining = &mut order[..];
        let mut tier_size = FIRST_TIER_SIZE;
        while !remaining.is_empty() {
            let tier;
            (tier, remaining) = remaining.split_at_mut(tier_size.min(remaining.len()));
            tier.par_sort_by_cached_key(|index| {
                let id = self.caches[usize::from(index.cache_index)].get(index.rank);
                (
                    index.cache_index,
                    id.parse().unwrap_or_else(|_| crate::store::counts::compute_sort_prefix(id.as_bytes())),
                )
            });
            tier_size *= TIER_GROWTH_FACTOR;
        }
        order
    }
}

/// Runs a cache's `ids` query. Its ids keep their order and have a score of zero, so they follow those from the logs.
fn query_ids(job: &Job, cache: &CacheConfig, limit: usize) -> Result<RankedIds> {
    let Some(sql) = &cache.ids_sql else { return Ok(RankedIds::default()) };
    let endpoints = Address::resolve_endpoints(job)?;

    let mut database =
        Database::connect_any_role(endpoints.replica.unwrap_or(endpoints.primary), job.load.retry_timeout)?;
    let mut missing_column = None;
    let ids = database.fold_rows(sql, RankedIds::default, |ids, row| match get_parameter_columns(cache, &row) {
        Ok(values) if ids.scores.len() < limit && !values.contains(&&Value::Null) => {
            let texts: Vec<_> = values.iter().map(|value| value.to_text()).collect();
            ids.push(&String::from_utf8_lossy(id::join_values(&texts, &mut Vec::new())), 0.0);
        }
        Ok(_) => {}
        Err(name) => missing_column = Some(name),
    })?;
    match missing_column {
        Some(name) => bail!("the `ids` of cache `{}` must select a column named `{name}`", cache.name),
        None => Ok(ids),
    }
}

/// Returns the column of each parameter, or the name of a missing one. A single parameter defaults to the first column.
fn get_parameter_columns<'c, 'r>(cache: &'c CacheConfig, row: &'r Value) -> Result<Vec<&'r Value>, &'c str> {
    let default_column = match row {
        Value::Map(columns) if cache.parameters.len() == 1 => columns.first().map(|(_, value)| value),
        _ => None,
    };
    cache
        .parameters
        .iter()
        .map(|parameter| row.get_member(&parameter.name).or(default_column).ok_or(&*parameter.name))
        .collect()
}
