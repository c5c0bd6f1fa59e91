//! The plan as a sorted set of ids, for applications that warm an in-process cache.

use anyhow::Result;

use super::Publisher;
use crate::config::RankingConfig;
use crate::load::plan::RankedIds;
use crate::redis::backend::{ScoredMember, StagedValue};

const MEMBER_OVERHEAD_BYTES: usize = 120;

pub(super) fn publish_ranking(publisher: &mut Publisher, config: &RankingConfig, ids: &RankedIds) -> Result<()> {
    let ranks = 0..ids.count_ids().min(config.max_id_count);
    let members: Vec<_> =
        ranks.map(|rank| ScoredMember { score: ids.scores[rank as usize], member: ids.get(rank) }).collect();
    let size_bytes = members.iter().map(|scored| scored.member.len() + MEMBER_OVERHEAD_BYTES).sum();
    publisher.publish_key(&config.key, StagedValue::SortedSet(&members), size_bytes)?;
    Ok(())
}
