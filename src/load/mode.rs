//! The kinds of load, and what each may do.

use crate::redis::Lock;

/// The lock that makes a load the only one that maintains a job's metadata.
pub trait LoadLock: Sync {
    fn is_lease_valid(&self) -> bool;
}

impl LoadLock for Lock {
    fn is_lease_valid(&self) -> bool {
        self.is_held()
    }
}

#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum LoadMode<'a> {
    /// Loads the whole plan, publishes Bloom filters and rankings, and compacts the metadata.
    Full { lock: &'a dyn LoadLock },
    /// Reports what `Full` would do with the entries, and writes nothing.
    DryRun,
    /// Loads the whole plan without the lock. With `master_address`, only the keys of that master.
    Reload { master_address: Option<&'a str> },
    /// Creates missing keys for ids outside the plan. Never renews, replaces or pins an entry.
    CreateOnly,
}

impl<'a> LoadMode<'a> {
    pub fn is_dry_run(self) -> bool {
        matches!(self, LoadMode::DryRun)
    }

    pub fn is_whole_plan(self) -> bool {
        !matches!(self, LoadMode::CreateOnly)
    }

    /// Whether the load may renew, replace or pin an entry.
    pub fn can_change_entries(self) -> bool {
        !matches!(self, LoadMode::CreateOnly)
    }

    /// Blocks while the state of the lease is unknown.
    pub fn is_lock_lost(self) -> bool {
        matches!(self, LoadMode::Full { lock } if !lock.is_lease_valid())
    }

    pub fn can_write(self) -> bool {
        !self.is_dry_run() && !self.is_lock_lost()
    }

    /// Returns the address of the master that the load is restricted to.
    pub fn get_master_filter(self) -> Option<&'a str> {
        if let LoadMode::Reload { master_address } = self { master_address } else { None }
    }
}
