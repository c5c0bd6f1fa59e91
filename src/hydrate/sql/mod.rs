//! Connections to MySQL, PostgreSQL and SQLite, and batched lookups by id.

mod database;
pub mod lookup;
mod mysql;
mod postgres;
mod sqlite;

pub use database::{Address, CommitToken, Database, TransactionSnapshot, WriteTransaction};
