//! The loader's access to servers and to time, which the model test replaces with a simulation.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::send_turns::SendTurns;
use crate::common::throttle::{Throttle, ThrottleSettings};
use crate::common::time::Timestamp;
use crate::config::Job;
use crate::hydrate::source::{CommandPool, JobSource, RowSource};
use crate::redis::backend::CacheBackend;
use crate::redis::{Client, Server};
use crate::store::job_state::{JobState, open_job_state};

pub trait Clock: Sync {
    fn get_wall_time(&self) -> Timestamp;

    fn get_monotonic_time(&self) -> Instant;

    fn sleep(&self, duration: Duration);
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn get_wall_time(&self) -> Timestamp {
        Timestamp::now()
    }

    fn get_monotonic_time(&self) -> Instant {
        Instant::now()
    }

    fn sleep(&self, duration: Duration) {
        std::thread::sleep(duration);
    }
}

/// Opens the connections of one worker thread.
pub trait Connector<'a>: Send + Sync {
    fn connect_source(&self) -> Result<Box<dyn RowSource + 'a>>;

    fn connect_backend(&self) -> Result<Box<dyn CacheBackend + Send + 'a>>;

    fn open_state(&self) -> Result<Arc<dyn JobState>>;

    /// Discards what the connections share, after a failure.
    fn reset_shared_state(&self) {}
}

/// Connects to the servers and commands that a job names.
pub struct JobConnector<'a> {
    job: &'a Job,
    command_pool: CommandPool,
}

impl<'a> JobConnector<'a> {
    pub fn new(job: &'a Job) -> JobConnector<'a> {
        JobConnector { job, command_pool: CommandPool::new(job) }
    }
}

impl<'a> Connector<'a> for JobConnector<'a> {
    fn connect_source(&self) -> Result<Box<dyn RowSource + 'a>> {
        Ok(Box::new(JobSource::connect(self.job, &self.command_pool)?))
    }

    fn connect_backend(&self) -> Result<Box<dyn CacheBackend + Send + 'a>> {
        Ok(Box::new(Client::connect(&Server::from_config(self.job)?)?))
    }

    fn open_state(&self) -> Result<Arc<dyn JobState>> {
        open_job_state(&self.job.store, &self.job.name)
    }

    /// A command that has failed rejects all later requests.
    fn reset_shared_state(&self) {
        self.command_pool.stop_commands();
    }
}

pub struct Throttles {
    pub database: Throttle,
    pub redis: Throttle,
    pub redis_turns: SendTurns,
}

impl Throttles {
    pub fn from_config(job: &Job) -> Throttles {
        let database = Throttle::new(ThrottleSettings {
            server_name: "database",
            rate: job.database.as_ref().and_then(|database| database.rate_limit),
            is_adaptive: job.load.is_adaptive,
        });
        let redis = Throttle::new(ThrottleSettings {
            server_name: "redis",
            rate: job.redis.as_ref().and_then(|redis| redis.rate_limit),
            is_adaptive: job.load.is_adaptive,
        });
        Throttles { database, redis, redis_turns: SendTurns::default() }
    }
}
