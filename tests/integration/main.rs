//! The `preheat` binary, as users run it, against real servers on loopback.

mod support;

mod analysis;
mod clients;
mod cloud;
mod connections;
mod databases;
mod deployments;
mod docs;
mod exactly_once;
mod guards;
mod http_source;
mod import_order;
mod ingest;
mod key_reads;
mod load_failures;
mod lock;
mod overlap;
mod ownership;
mod protocol;
mod query;
mod rank;
mod real_data;
mod recipes;
mod release_compatibility;
mod repair;
mod replay;
mod resilience;
mod setup;
mod unattended;
mod verification;
mod watch;
