//! Adds staged hot sets and plans to the manifest.

use std::collections::BTreeMap;

use crate::common::calendar::Calendar;
use crate::store::schema::Table;
use crate::store::{Generation, HotFile, ManifestTransaction};

/// The limit applies separately to trials and to other generations.
const MAX_RETAINED_GENERATIONS: usize = 30;

/// Each of `hot_sets` replaces the one for the same cache and period.
pub fn add_hot_sets(transaction: &mut ManifestTransaction, hot_sets: &[HotFile], calendar: Calendar) {
    let get_partition = |hot_set: &HotFile| (hot_set.cache.clone(), hot_set.period);
    let mut by_partition: BTreeMap<_, _> =
        transaction.manifest.hot.drain(..).map(|hot_set| (get_partition(&hot_set), hot_set)).collect();
    for hot_set in hot_sets {
        let period = calendar.format_period(hot_set.period);
        let file = transaction.add_file(&hot_set.file, Table::Hot, &[&hot_set.cache, &period]);
        by_partition.insert(get_partition(hot_set), HotFile { file, ..hot_set.clone() });
    }
    transaction.manifest.hot = by_partition.into_values().collect();
}

/// Assigns the next number to `generation`, and returns that number.
pub fn add_generation(transaction: &mut ManifestTransaction, mut generation: Generation) -> u64 {
    let number = transaction.manifest.generations.last().map_or(1, |last| last.number + 1);
    generation.number = number;
    for plan in &mut generation.plans {
        plan.file = transaction.add_file(&plan.file, Table::Plan, &[&number.to_string(), &plan.cache]);
    }

    let is_trial = generation.until.is_some();
    let is_same_kind = |other: &Generation| other.until.is_some() == is_trial;
    let generations = &mut transaction.manifest.generations;
    generations.push(generation);
    let oldest_retained =
        generations.iter().rev().filter(|other| is_same_kind(other)).nth(MAX_RETAINED_GENERATIONS - 1);
    if let Some(oldest_number) = oldest_retained.map(|oldest| oldest.number) {
        generations.retain(|other| !is_same_kind(other) || other.number >= oldest_number);
    }
    number
}
