//! Hive-partitioned Parquet files under one manifest, in a directory or an S3 bucket.

mod backend;
mod builders;
mod checkpoint;
pub mod counts;
pub mod events;
pub mod integrity;
pub mod job_state;
mod manifest;
pub mod parquet_io;
pub mod ranked;
pub mod rebuild;
pub mod runs;
pub mod s3_client;
mod s3_listing;
pub mod schema;
pub mod sequences;
mod staging;
#[cfg(test)]
mod tests;
mod transaction;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use object_store::ObjectStore;
use parking_lot::Mutex;
use strum::VariantArray;

use crate::common::parallel::join_thread;
use backend::local::{self, LocalBackend};
use backend::s3::S3Backend;
use backend::{CommitOutcome, StorageBackend};
pub use checkpoint::*;
pub use manifest::*;
use s3_client::S3Url;
use schema::Table;
use staging::StagingDirectory;
pub use transaction::ManifestTransaction;
use transaction::parse_file_version;

/// Commits are limited by attempts rather than by a `RetryPolicy`'s timeout, as one attempt can merge for minutes.
const MAX_COMMIT_ATTEMPTS: u32 = 200;
const COMMIT_DELAY_STEP: Duration = Duration::from_millis(50);
const MAX_COMMIT_DELAY: Duration = Duration::from_secs(2);
const MAX_READ_RETRIES: u32 = 10;

pub struct Store {
    /// "the store {location}", for error messages.
    description: String,
    /// Created on first use, so that readers need no write permission.
    staging_directory: Mutex<Option<StagingDirectory>>,
    staged_file_count: AtomicU64,
    backend: Box<dyn StorageBackend>,
}

impl fmt::Debug for Store {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.description)
    }
}

impl Store {
    /// Opens the store at `location` for writing, and creates it if it does not exist.
    pub fn create(location: &str) -> Result<Store> {
        if S3Url::parse(location).is_none() {
            local::create_root_directory(Path::new(location))
                .with_context(|| format!("cannot open the store {location}"))?;
        }
        let store = Store::open_backend(location)?;
        // Before any write, because these files may have filled the disk.
        staging::delete_abandoned_directories(&store.backend.get_staging_root());
        if store.find_manifest()?.is_some() {
            return Ok(store);
        }
        // The manifest is written before any table, so tables without one must never be deleted as orphans.
        store.check_manifest()?;
        store.run_transaction(|transaction| Ok(transaction.manifest.version == 1))?;
        Ok(store)
    }

    /// Returns `None` if `location` has no manifest.
    pub fn open_if_exists(location: &str) -> Result<Option<Store>> {
        let is_local = S3Url::parse(location).is_none();
        if is_local && !Path::new(location).try_exists().with_context(|| format!("the store {location}"))? {
            return Ok(None);
        }
        let store = Store::open_backend(location)?;
        if store.find_manifest()?.is_some() {
            return Ok(Some(store));
        }
        store.check_manifest()?;
        Ok(None)
    }

    pub fn open(location: &str) -> Result<Store> {
        Store::open_if_exists(location)?
            .with_context(|| format!("there is no store at {location} yet: run `preheat ingest` first"))
    }

    fn open_backend(location: &str) -> Result<Store> {
        let description = format!("the store {location}");
        let backend: Box<dyn StorageBackend> = match S3Url::parse(location) {
            Some(url) => Box::new(S3Backend::open(url)?),
            None => {
                Box::new(LocalBackend::open(Path::new(location)).with_context(|| format!("cannot open {description}"))?)
            }
        };
        Ok(Store { description, backend, staging_directory: Mutex::default(), staged_file_count: AtomicU64::new(0) })
    }

    fn find_manifest(&self) -> Result<Option<Manifest>> {
        self.backend.read_manifest().with_context(|| self.description.clone())
    }

    /// Fails with a [`ManifestDefect`] unless the manifest accounts for the data files.
    fn check_manifest(&self) -> Result<()> {
        // The listing precedes the read, so that a concurrent commit cannot appear to be missing from the manifest.
        let newest_version = self.find_newest_file_version(Table::VARIANTS)?;
        check_version(self.find_manifest()?.as_ref(), newest_version).with_context(|| self.description.clone())
    }

    fn find_newest_file_version(&self, tables: &[Table]) -> Result<Option<u64>> {
        Ok(self.list_data_files(tables)?.keys().filter_map(|path| parse_file_version(path)).max())
    }

    /// Returns the size of each data file in `tables` by its path, whether or not the manifest lists it.
    fn list_data_files(&self, tables: &[Table]) -> Result<BTreeMap<String, u64>> {
        let mut sizes_by_path = BTreeMap::new();
        for &table in tables {
            sizes_by_path.append(&mut self.backend.list_files(table).with_context(|| self.description.clone())?);
        }
        sizes_by_path.retain(|path, _| parse_file_version(path).is_some());
        Ok(sizes_by_path)
    }

    pub fn is_local(&self) -> bool {
        self.backend.is_local()
    }

    pub fn read_manifest(&self) -> Result<Manifest> {
        Ok(self.find_manifest()?.unwrap_or_default())
    }

    /// Commits the changes that `apply_changes` makes, if it returns true. Calls it again after a write conflict.
    pub fn run_transaction(
        &self,
        mut apply_changes: impl FnMut(&mut ManifestTransaction) -> Result<bool>,
    ) -> Result<()> {
        // Every run adds a file to `runs`, so that table alone reveals an outdated manifest.
        let newest_version = self.find_newest_file_version(&[Table::Runs])?;
        let mut build_commit = |base: Option<Manifest>| {
            check_version(base.as_ref(), newest_version)?;
            let mut transaction = ManifestTransaction::begin(base.unwrap_or_default());
            let should_commit = apply_changes(&mut transaction)?;
            Ok(should_commit.then(|| transaction.into_commit()))
        };
        for attempt in 1..=MAX_COMMIT_ATTEMPTS {
            let outcome = self.backend.try_commit(&mut build_commit).with_context(|| self.describe_write_error())?;
            if outcome != CommitOutcome::Conflict {
                return Ok(());
            }
            let delay = (attempt * COMMIT_DELAY_STEP).min(MAX_COMMIT_DELAY).mul_f64(rand::random());
            tracing::info!(attempt, ?delay, "retrying the commit after a write conflict");
            std::thread::sleep(delay);
        }
        bail!("cannot commit to {}: {MAX_COMMIT_ATTEMPTS} attempts conflicted with other writers", self.description)
    }

    /// Runs `operation` while another thread syncs `staged_files`, which shortens the commit that follows.
    pub fn sync_files_during<'f>(
        &self,
        staged_files: impl Iterator<Item = &'f DataFile>,
        operation: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let paths: Vec<_> = staged_files.map(|file| Path::new(&file.path)).collect();
        std::thread::scope(|scope| {
            let sync_thread = scope.spawn(|| self.backend.sync_staged_files(&paths));
            operation().and(join_thread(sync_thread))
        })
    }

    /// Calls `read_snapshot` with the manifest. If it fails and the manifest has changed, calls it with the new one:
    /// a writer may have deleted a file that the old one lists.
    pub fn read_with_retry<T>(&self, mut read_snapshot: impl FnMut(&Manifest) -> Result<T>) -> Result<T> {
        let mut manifest = self.read_manifest()?;
        for _ in 0..MAX_READ_RETRIES {
            let error = match read_snapshot(&manifest) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            match self.read_manifest() {
                Ok(latest) if latest.version != manifest.version => manifest = latest,
                _ => return Err(error),
            }
            tracing::info!(version = manifest.version, "retrying the read with a newer manifest");
        }
        read_snapshot(&manifest)
    }

    /// Returns an unused absolute path. A file there is deleted with the `Store`, unless a transaction adds it.
    pub fn create_staging_path(&self) -> Result<String> {
        let mut staging_directory = self.staging_directory.lock();
        let directory = match &mut *staging_directory {
            Some(directory) => directory,
            unset => {
                let root = self.backend.get_staging_root();
                let result = local::create_private_directory(&root).map_err(anyhow::Error::from);
                let result = result.and_then(|()| StagingDirectory::create_in(&root));
                unset.insert(result.with_context(|| self.describe_write_error())?)
            }
        };
        let file_number = self.staged_file_count.fetch_add(1, Ordering::Relaxed);
        Ok(format!("{}/{file_number}.part", directory.path().display()))
    }

    /// Copies `file` to the staging directory, and returns the copy's path.
    pub fn stage_copy(&self, file: &DataFile) -> Result<String> {
        let path = self.create_staging_path()?;
        std::io::copy(&mut self.open_file(file)?, &mut local::build_private_options().open(&path)?)?;
        Ok(path)
    }

    /// Returns an object store whose paths are those in the manifest.
    pub fn get_object_store(&self) -> Result<Arc<dyn ObjectStore>> {
        self.backend.get_object_store()
    }

    /// Deletes the staging directory, and the data files that the manifest does not list.
    pub fn close(self) -> Result<()> {
        drop(self.staging_directory);
        self.backend
            .delete_orphan_files()
            .with_context(|| format!("cannot delete unused files in {}", self.description))
    }

    fn describe_write_error(&self) -> String {
        format!("cannot write to {}", self.description)
    }
}

/// `newest_file_version` may be one ahead of `manifest`, because a commit adds its files first.
fn check_version(manifest: Option<&Manifest>, newest_file_version: Option<u64>) -> Result<(), ManifestDefect> {
    match (manifest, newest_file_version) {
        (None, Some(_)) => Err(ManifestDefect::Missing),
        (Some(manifest), Some(version)) if version > manifest.version + 1 => Err(ManifestDefect::Outdated),
        _ => Ok(()),
    }
}
