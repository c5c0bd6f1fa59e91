//! Decides when a batch's second read is conclusive.
//!
//! An application may delete a key inside a transaction, and commit later. If a load writes in between, nothing deletes
//! its entry, so the second read must follow that commit.

use std::time::Duration;

use crate::config::LoadConfig;
use crate::hydrate::{TransactionSnapshot, WriteTransaction};

/// The age of a batch at its last read, if the source does not show its open transactions, or one of them
/// had not written yet.
const LATE_READ_DELAY: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub enum CommitStatus<'a> {
    /// Every transaction that was open at the write has ended, or is assumed to have.
    Complete,
    Waiting,
    /// This transaction has outlasted the wait.
    TimedOut(&'a WriteTransaction),
}

pub fn get_late_read_delay(config: &LoadConfig) -> Duration {
    LATE_READ_DELAY.min(config.probation_ttl * 3 / 4)
}

/// `open_transactions` are those that were open at the write, and still are. `age` is the time since the write.
pub fn get_commit_status<'a>(
    config: &LoadConfig,
    open_transactions: &'a TransactionSnapshot,
    age: Duration,
) -> CommitStatus<'a> {
    let late_read_delay = get_late_read_delay(config);
    match open_transactions {
        TransactionSnapshot::Hidden if age < late_read_delay => CommitStatus::Waiting,
        TransactionSnapshot::Hidden => CommitStatus::Complete,
        TransactionSnapshot::Visible(transactions) if !transactions.is_empty() && age < late_read_delay => {
            CommitStatus::Waiting
        }
        TransactionSnapshot::Visible(transactions) => match transactions.iter().find(|open| open.has_written) {
            None => CommitStatus::Complete,
            Some(_) if age < config.probation_ttl / 2 => CommitStatus::Waiting,
            Some(transaction) => CommitStatus::TimedOut(transaction),
        },
    }
}
