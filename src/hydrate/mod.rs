//! Reads ids' current rows, from a database or from the application's own code.

mod command;
pub mod source;
mod sql;

pub use command::{Command, Reply, ReplyBody};
pub use sql::{Address, CommitToken, Database, TransactionSnapshot, WriteTransaction, lookup};
