//! Scoped threads, for work that blocks. A rayon thread that blocked on the disk or a server would idle a core, and one
//! that blocked on polars' pool would nest tasks without bound.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::ScopedJoinHandle;

use anyhow::Result;

/// Returns the thread's result, or resumes its panic.
pub fn join_thread<T>(handle: ScopedJoinHandle<'_, T>) -> T {
    handle.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
}

/// Applies `operation` to each item on up to `thread_count` threads, and returns the results in the items' order.
pub fn map_in_parallel<T: Sync, R: Send>(
    thread_count: usize,
    items: &[T],
    operation: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next_index = AtomicUsize::new(0);
    let run_worker = || -> Result<Vec<(usize, R)>> {
        let take_index = || Some(next_index.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < items.len());
        std::iter::from_fn(take_index).map(|index| Ok((index, operation(&items[index])?))).collect()
    };
    let mut indexed_results = std::thread::scope(|scope| {
        let handles: Vec<_> = (1..thread_count.min(items.len())).map(|_| scope.spawn(run_worker)).collect();
        let mut indexed_results = run_worker()?;
        for handle in handles {
            indexed_results.extend(join_thread(handle)?);
        }
        anyhow::Ok(indexed_results)
    })?;
    indexed_results.sort_by_key(|(index, _)| *index);
    Ok(indexed_results.into_iter().map(|(_, result)| result).collect())
}
