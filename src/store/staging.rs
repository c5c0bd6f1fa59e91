//! Directories for uncommitted files. Each is locked while its process lives, so an unlocked one can be deleted.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use tempfile::TempDir;

const NAME_PREFIX: &str = "preheat-staging-";
const DIRECTORY_MODE: u32 = 0o700;

pub struct StagingDirectory {
    directory: TempDir,
    _lock: File,
}

impl StagingDirectory {
    pub fn create_in(parent: &Path) -> Result<StagingDirectory> {
        let permissions = Permissions::from_mode(DIRECTORY_MODE);
        // Another process can delete the directory before it is locked.
        loop {
            let mut builder = tempfile::Builder::new();
            let directory = builder.prefix(NAME_PREFIX).permissions(permissions.clone()).tempdir_in(parent)?;
            let lock = match File::open(directory.path()) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                result => result?,
            };
            lock.lock()?;
            if directory.path().try_exists()? {
                return Ok(StagingDirectory { directory, _lock: lock });
            }
        }
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }
}

/// Deletes the staging directories of killed processes. Those of other users are inaccessible, and are skipped.
pub fn delete_abandoned_directories(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let is_staging_directory = entry.file_name().to_string_lossy().starts_with(NAME_PREFIX)
            && entry.file_type().is_ok_and(|file_type| file_type.is_dir());
        if is_staging_directory
            && let Ok(lock) = File::open(entry.path())
            && lock.try_lock().is_ok()
        {
            let result = fs::remove_dir_all(entry.path());
            tracing::info!(path = ?entry.path(), ?result, "deleting an abandoned staging directory");
        }
    }
}
