//! The lock's lease, on one master or on a majority of several.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use redis::Value;

use crate::common::host::get_host_name;
use crate::common::parallel::join_thread;
use crate::config::Job;
use crate::redis::client::is_wrong_type_error;
use crate::redis::server::get_redis_config;
use crate::redis::{Client, Pipeline, Script, Server};

/// Takes a token, a duration in milliseconds and a `ClaimMode`. Returns the holder's token.
static CLAIM_SCRIPT: Script = Script::new(
    "if redis.call('GET', KEYS[1]) == ARGV[1] then
       redis.call('PEXPIRE', KEYS[1], ARGV[2])
     elseif ARGV[3] == '1' and redis.call('EXISTS', KEYS[1]) == 0 then
       redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2])
     end
     return redis.call('GET', KEYS[1])",
);
static RELEASE_SCRIPT: Script =
    Script::new("if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('UNLINK', KEYS[1]) end");

const RENEWALS_PER_LEASE: u32 = 3;
/// The fraction of the lease that is relied on, because a master's clock may run faster than the local one.
const CLOCK_DRIFT_FACTOR: f64 = 0.9;
/// A token is a description of its holder, this separator and a random number.
pub(super) const TOKEN_SEPARATOR: &str = " #";
const JOB_TAG_PREFIX: &str = ", for job ";

#[derive(Clone, Copy)]
enum ClaimMode {
    RenewOnly = 0,
    RenewOrAcquire = 1,
}

/// One master's reply to a claim.
pub enum Vote {
    Granted,
    /// Contains the description of the holder.
    HeldByOther(String),
    Expired,
    /// Counts as granted: a master at `maxmemory` cannot store the lock, and accepts no other new key either.
    OutOfMemory,
    Failed(anyhow::Error),
}

pub struct ClaimResult {
    pub votes: Vec<Vote>,
    /// When the lease expires, if a majority granted it in time.
    pub expiry_time: Option<Instant>,
}

struct LeaseParameters {
    key: String,
    token: String,
    duration: Duration,
}

struct Master {
    client: Client,
    /// The client's connection epoch when this master last granted the lease.
    granted_epoch: Option<u64>,
}

pub struct Lease {
    parameters: LeaseParameters,
    masters: Vec<Master>,
}

fn format_job_tag(job: &Job) -> Option<String> {
    crate::redis::compute_job_tag(job).map(|tag| format!("{JOB_TAG_PREFIX}{tag:016x}"))
}

/// Whether `holder` runs another job, whose file has the same name as that of `job`.
pub fn is_other_job(job: &Job, holder: &str) -> bool {
    holder.contains(JOB_TAG_PREFIX) && format_job_tag(job).is_some_and(|tag| !holder.ends_with(&tag))
}

fn generate_token(job: &Job) -> String {
    let process_id = std::process::id();
    let start_time = chrono::Utc::now().format("%F %T UTC");
    let nonce = rand::random::<u128>();
    let job_tag = format_job_tag(job).unwrap_or_default();
    format!("process {process_id} on {}, since {start_time}{job_tag}{TOKEN_SEPARATOR}{nonce:032x}", get_host_name())
}

impl Master {
    fn run_claim_script(&mut self, lease: &LeaseParameters, mode: ClaimMode) -> Result<Value> {
        let mut pipeline = Pipeline::default();
        pipeline.add_script_call(&CLAIM_SCRIPT, &[lease.key.as_bytes()], |command| {
            command.arg(&lease.token).arg(lease.duration.as_millis() as u64).arg(mode as u8)
        });
        Ok(self.client.execute_pipeline(&pipeline)?.remove(0))
    }

    fn request_vote(&mut self, lease: &LeaseParameters) -> Vote {
        let mode = if self.granted_epoch.is_some() { ClaimMode::RenewOnly } else { ClaimMode::RenewOrAcquire };
        let mut reply = self.run_claim_script(lease, mode);
        // A master that restarted or failed over has lost the key. On any other, a missing key has expired.
        if matches!(reply, Ok(Value::Nil)) && self.granted_epoch != Some(self.client.get_connection_epoch()) {
            tracing::info!(server = %self.client.server, "acquiring the lock again after a reconnection");
            reply = self.run_claim_script(lease, ClaimMode::RenewOrAcquire);
        }
        match reply {
            Ok(Value::BulkString(token)) if token == lease.token.as_bytes() => {
                self.granted_epoch = Some(self.client.get_connection_epoch());
                Vote::Granted
            }
            Ok(Value::BulkString(token)) => {
                let token = String::from_utf8_lossy(&token);
                Vote::HeldByOther(token.split(TOKEN_SEPARATOR).next().unwrap_or_default().into())
            }
            Ok(Value::ServerError(error)) if is_wrong_type_error(&error) => {
                Vote::Failed(anyhow!("the lock key {} is not a string: delete it", lease.key))
            }
            Ok(Value::ServerError(_)) => Vote::OutOfMemory,
            Ok(_) => Vote::Expired,
            Err(error) => Vote::Failed(error),
        }
    }

    fn release_lease(&mut self, lease: &LeaseParameters) {
        self.granted_epoch = None;
        let mut pipeline = Pipeline::default();
        pipeline.add_script_call(&RELEASE_SCRIPT, &[lease.key.as_bytes()], |command| command.arg(&lease.token));
        if self.client.execute_pipeline(&pipeline).is_err() {
            tracing::debug!(server = %self.client.server, "cannot release the lease, which will expire");
        }
    }
}

impl Lease {
    pub fn from_config(job: &Job) -> Result<Lease> {
        let duration = get_redis_config(job)?.lease_duration;
        // An unresponsive master must not delay the next renewal on the others.
        let build_master = |server: Server| {
            let server = server.without_retries().with_max_timeout(duration / RENEWALS_PER_LEASE);
            Master { client: Client::new(server), granted_epoch: None }
        };
        let masters = Server::list_lock_masters(job)?.into_iter().map(build_master).collect();
        let key = crate::redis::build_metadata_key(job, "lock");
        Ok(Lease { parameters: LeaseParameters { key, token: generate_token(job), duration }, masters })
    }

    pub fn get_master_count(&self) -> usize {
        self.masters.len()
    }

    pub fn get_renewal_interval(&self) -> Duration {
        self.parameters.duration / RENEWALS_PER_LEASE
    }

    pub fn is_majority(&self, vote_count: usize) -> bool {
        2 * vote_count > self.masters.len()
    }

    /// Whether the masters other than `vote_count` of them are too few for a majority.
    pub fn prevents_majority(&self, vote_count: usize) -> bool {
        !self.is_majority(self.masters.len() - vote_count)
    }

    /// Acquires or renews the lease on every master.
    pub fn collect_votes(&mut self) -> ClaimResult {
        let expiry_time = Instant::now() + self.parameters.duration.mul_f64(CLOCK_DRIFT_FACTOR);
        let votes = self.map_masters(Master::request_vote);
        let granted_count = votes.iter().filter(|vote| matches!(vote, Vote::Granted | Vote::OutOfMemory)).count();
        let is_granted = self.is_majority(granted_count) && Instant::now() < expiry_time;
        ClaimResult { votes, expiry_time: is_granted.then_some(expiry_time) }
    }

    pub fn release_masters(&mut self) {
        self.map_masters(Master::release_lease);
    }

    /// Runs `operation` on all masters concurrently.
    fn map_masters<T: Send>(&mut self, operation: fn(&mut Master, &LeaseParameters) -> T) -> Vec<T> {
        let parameters = &self.parameters;
        std::thread::scope(|scope| {
            let handles: Vec<_> =
                self.masters.iter_mut().map(|master| scope.spawn(move || operation(master, parameters))).collect();
            handles.into_iter().map(join_thread).collect()
        })
    }
}
