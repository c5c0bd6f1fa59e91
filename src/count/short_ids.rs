//! Counts ids of up to 15 bytes by sorting their hits. That takes a third of the time of a hash table that exceeds the
//! CPU's caches, and a run must be sorted anyway.

use super::spill::RunEncoder;
use crate::store::counts::{PREFIX_LENGTH, RECENCY_STEP_COUNT, compute_sort_prefix};

/// A zero-padded id in big-endian order, and then one byte for the recency step.
#[derive(Clone, Copy)]
struct Hit<const WORD_COUNT: usize>([u64; WORD_COUNT]);

impl<const WORD_COUNT: usize> Hit<WORD_COUNT> {
    const MAX_ID_BYTES: usize = size_of::<Self>() - 1;

    #[inline(always)]
    fn new(id: &[u8], step: u8) -> Self {
        let mut words = std::array::from_fn(|index| {
            let remaining_bytes = id.get(index * PREFIX_LENGTH..).unwrap_or_default();
            compute_sort_prefix(remaining_bytes)
        });
        words[WORD_COUNT - 1] |= u64::from(step);
        Hit(words)
    }

    #[inline(always)]
    fn get_padded_id(self) -> u128 {
        let bits = self.0.iter().fold(0, |bits, &word| bits << u64::BITS | u128::from(word));
        bits & !u128::from(u8::MAX)
    }

    #[inline(always)]
    fn get_step(self) -> usize {
        usize::from(self.0[WORD_COUNT - 1] as u8)
    }
}

#[derive(Default)]
pub struct ShortIdHits {
    /// Ids of up to 7 bytes, such as most integers. They sort faster, in half the memory.
    narrow: Vec<Hit<1>>,
    wide: Vec<Hit<2>>,
}

impl ShortIdHits {
    /// A trailing NUL could not be told from padding.
    #[inline(always)]
    pub fn accepts_id(id: &[u8]) -> bool {
        id.len() <= Hit::<2>::MAX_ID_BYTES && id.last() != Some(&0)
    }

    #[inline(always)]
    pub fn add_hit(&mut self, id: &[u8], step: u8) {
        if id.len() <= Hit::<1>::MAX_ID_BYTES {
            self.narrow.push(Hit::new(id, step));
        } else {
            self.wide.push(Hit::new(id, step));
        }
    }

    pub fn get_hit_count(&self) -> usize {
        self.narrow.len() + self.wide.len()
    }

    pub fn estimate_bytes(&self) -> usize {
        size_of_val(self.narrow.as_slice()) + size_of_val(self.wide.as_slice())
    }

    /// Moves the hits to the allocations of `spare`, which must be empty, if those are larger.
    pub fn adopt_allocation(&mut self, spare: &mut ShortIdHits) {
        move_to_larger_allocation(&mut self.narrow, &mut spare.narrow);
        move_to_larger_allocation(&mut self.wide, &mut spare.wide);
    }

    /// Removes all hits, and keeps the allocations. A run can be empty.
    pub fn drain_into_runs(&mut self, recency_weights: &[u64; RECENCY_STEP_COUNT]) -> [RunEncoder; 2] {
        [drain_into_run(&mut self.narrow, recency_weights), drain_into_run(&mut self.wide, recency_weights)]
    }
}

fn move_to_larger_allocation<T>(values: &mut Vec<T>, spare: &mut Vec<T>) {
    if spare.capacity() > values.capacity() {
        spare.append(values);
        *values = std::mem::take(spare);
    }
}

fn drain_into_run<const WORD_COUNT: usize>(
    all_hits: &mut Vec<Hit<WORD_COUNT>>,
    recency_weights: &[u64; RECENCY_STEP_COUNT],
) -> RunEncoder {
    all_hits.sort_unstable_by_key(|hit| hit.get_padded_id());
    let hit_bytes = size_of::<Hit<WORD_COUNT>>();
    let mut encoder = RunEncoder::with_capacity(all_hits.len(), hit_bytes * all_hits.len());
    for hits in all_hits.chunk_by(|left, right| left.get_padded_id() == right.get_padded_id()) {
        let padded_id = hits[0].get_padded_id();
        let id_length = hit_bytes.saturating_sub(padded_id.trailing_zeros() as usize / 8);
        let id = &padded_id.to_be_bytes()[size_of::<u128>() - hit_bytes..][..id_length];
        let recency = hits.iter().map(|hit| recency_weights[hit.get_step()]).sum();
        encoder.push(id, hits.len() as u32, recency);
    }
    all_hits.clear();
    encoder
}
