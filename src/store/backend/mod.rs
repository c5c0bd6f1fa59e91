//! The operations that differ between a local directory and an S3 bucket.

pub mod local;
pub mod s3;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use object_store::ObjectStore;

use super::Manifest;
use super::schema::Table;

/// Where `overwrite_manifest` saves the manifest that it replaces.
const REPLACED_MANIFEST_FILE_NAME: &str = "manifest.replaced";

pub struct Commit {
    pub manifest: Manifest,
    pub added_files: Vec<AddedFile>,
}

pub struct AddedFile {
    pub staging_path: PathBuf,
    /// Relative to the store's root.
    pub path: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CommitOutcome {
    Committed,
    /// There was nothing to commit.
    Unchanged,
    /// Another writer replaced the manifest first.
    Conflict,
}

/// Builds a commit from the current manifest, or returns `None` to commit nothing.
pub type CommitBuilder<'a> = dyn FnMut(Option<Manifest>) -> Result<Option<Commit>> + 'a;

/// A `path` parameter is relative to the store's root.
pub trait StorageBackend: Send + Sync {
    fn read_manifest(&self) -> Result<Option<Manifest>>;

    /// Moves the commit's files into the store, then replaces the manifest atomically.
    fn try_commit(&self, build_commit: &mut CommitBuilder) -> Result<CommitOutcome>;

    /// Writes `manifest` without parsing the current one.
    fn overwrite_manifest(&self, manifest: Manifest) -> Result<()>;

    /// Returns `None` if the file does not exist.
    fn open_file(&self, path: &str) -> Result<Option<File>>;

    /// Syncs files ahead of `try_commit`, on a backend whose commits sync them.
    fn sync_staged_files(&self, _staging_paths: &[&Path]) -> Result<()> {
        Ok(())
    }

    /// Returns an absolute path or a URL.
    fn get_file_location(&self, path: &str) -> String;

    fn get_object_store(&self) -> Result<Arc<dyn ObjectStore>>;

    /// Returns the size of each file below the directory of `table`, by its path.
    fn list_files(&self, table: Table) -> Result<BTreeMap<String, u64>>;

    fn is_local(&self) -> bool;

    /// Returns the local directory in which staging directories are created.
    fn get_staging_root(&self) -> PathBuf;

    /// Deletes the data files that neither the manifest nor a pending commit lists.
    fn delete_orphan_files(&self) -> Result<()>;
}

impl Commit {
    fn log_success(&self) {
        tracing::info!(version = self.manifest.version, added_files = self.added_files.len(), "committed the manifest");
    }
}
