//! Write transactions that have not committed yet. A read cannot see their changes.

use std::fmt;

/// An open transaction that has written or locked rows, or may still do so.
#[derive(Debug, Clone, PartialEq)]
pub struct WriteTransaction {
    /// Identifies the transaction on its server, from any connection.
    pub id: String,
    /// For messages, as in `transaction 731 (pid 52, user app)`. It never contains SQL text.
    pub name: String,
    /// If false, the transaction may be read-only, so it cannot make a load fail.
    pub has_written: bool,
}

impl fmt::Display for WriteTransaction {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}

/// The write transactions that were open at one instant.
#[derive(Debug, Clone, PartialEq)]
pub enum TransactionSnapshot {
    Visible(Vec<WriteTransaction>),
    /// This source and user cannot show them, so any number may be open.
    Hidden,
}

impl TransactionSnapshot {
    /// Returns the transactions of this snapshot that `later` still contains.
    pub fn intersect(&self, later: &TransactionSnapshot) -> TransactionSnapshot {
        let (TransactionSnapshot::Visible(earlier), TransactionSnapshot::Visible(later)) = (self, later) else {
            return TransactionSnapshot::Hidden;
        };
        let is_open = |transaction: &&WriteTransaction| later.iter().any(|other| other.id == transaction.id);
        TransactionSnapshot::Visible(earlier.iter().filter(is_open).cloned().collect())
    }
}
