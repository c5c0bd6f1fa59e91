//! A store in a directory. Each open store holds a shared lock on the root, and deleting orphans takes it exclusively,
//! so no file is deleted while a reader may need it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use strum::VariantArray;

use super::{Commit, CommitBuilder, CommitOutcome, REPLACED_MANIFEST_FILE_NAME, StorageBackend};
use crate::common::parallel::map_in_parallel;
use crate::store::schema::Table;
use crate::store::transaction::parse_file_version;
use crate::store::{MANIFEST_FILE_NAME, Manifest};

const STAGING_DIRECTORY_NAME: &str = "_staging";
const WRITE_LOCK_FILE_NAME: &str = "write.lock";
const NEXT_MANIFEST_FILE_NAME: &str = "manifest.next";
const DIRECTORY_MODE: u32 = 0o750;
const FILE_MODE: u32 = 0o640;
/// More than the number of cores, because `fsync` mostly waits for the disk.
const SYNC_THREAD_COUNT: usize = 16;
const EXCLUSIVE_LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct LocalBackend {
    root: PathBuf,
    /// The open root directory, which holds the shared lock.
    root_handle: File,
}

/// Creates `root` with `DIRECTORY_MODE`, and its missing ancestors with the default mode.
pub fn create_root_directory(root: &Path) -> io::Result<()> {
    if let Some(parent) = root.parent() {
        fs::create_dir_all(parent)?;
    }
    create_private_directory(root)
}

pub fn create_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(DIRECTORY_MODE).create(path)
}

/// Returns options that create a file that only its owner and group can read.
pub fn build_private_options() -> OpenOptions {
    let mut options = File::options();
    options.create(true).write(true).mode(FILE_MODE);
    options
}

fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn sync_paths(paths: &[&Path]) -> Result<()> {
    map_in_parallel(SYNC_THREAD_COUNT, paths, |path| Ok(File::open(path)?.sync_all()?))?;
    Ok(())
}

impl LocalBackend {
    pub fn open(root: &Path) -> Result<LocalBackend> {
        let root_handle = File::open(root)?;
        root_handle.lock_shared()?;
        Ok(LocalBackend { root: std::path::absolute(root)?, root_handle })
    }

    /// Does not use `replace_file`: the new manifest is synced with the data files, in one round, before its rename.
    fn write_commit(&self, commit: &Commit) -> Result<()> {
        let next_manifest_path = self.root.join(NEXT_MANIFEST_FILE_NAME);
        let manifest_json = commit.manifest.serialize_with_checksum()?;
        build_private_options().truncate(true).open(&next_manifest_path)?.write_all(&manifest_json)?;

        let mut unsynced_paths = BTreeSet::from([next_manifest_path.clone()]);
        for file in &commit.added_files {
            let path = self.root.join(&file.path);
            create_private_directory(path.parent().unwrap_or(&self.root))?;
            fs::rename(&file.staging_path, &path)?;
            let ancestors = path.ancestors().take_while(|ancestor| ancestor.starts_with(&self.root));
            unsynced_paths.extend(ancestors.map(Path::to_owned));
        }
        sync_paths(&unsynced_paths.iter().map(PathBuf::as_path).collect::<Vec<_>>())?;

        fs::rename(next_manifest_path, self.root.join(MANIFEST_FILE_NAME))?;
        Ok(self.root_handle.sync_all()?)
    }

    fn acquire_write_lock(&self) -> Result<File> {
        let write_lock = build_private_options().open(self.root.join(WRITE_LOCK_FILE_NAME))?;
        write_lock.lock()?;
        Ok(write_lock)
    }

    /// Adds the size of the file at `path`, or of each file below it.
    fn collect_sizes(&self, path: String, sizes_by_path: &mut BTreeMap<String, u64>) -> Result<()> {
        let absolute_path = self.root.join(&path);
        match ignore_not_found(fs::metadata(&absolute_path))? {
            Some(metadata) if metadata.is_dir() => {
                for entry in ignore_not_found(fs::read_dir(absolute_path))?.into_iter().flatten() {
                    self.collect_sizes(format!("{path}/{}", entry?.file_name().to_string_lossy()), sizes_by_path)?;
                }
            }
            Some(metadata) => _ = sizes_by_path.insert(path, metadata.len()),
            None => {}
        }
        Ok(())
    }

    /// Exchanges the shared lock for an exclusive one. Returns false if the store stays open elsewhere.
    fn try_lock_exclusively(&self) -> Result<bool> {
        let deadline = Instant::now() + EXCLUSIVE_LOCK_TIMEOUT;
        self.root_handle.unlock()?;
        while self.root_handle.try_lock().is_err() {
            if Instant::now() > deadline {
                return Ok(false);
            }
            std::thread::sleep(LOCK_POLL_INTERVAL);
        }
        Ok(true)
    }

    /// Deletes the data files below `directory` that are not in `listed_paths`, then the empty directories.
    fn prune_directory(&self, directory: &str, listed_paths: &BTreeSet<&str>) -> Result<()> {
        let Some(entries) = ignore_not_found(fs::read_dir(self.root.join(directory)))? else { return Ok(()) };
        let mut has_listed_file = false;
        for entry in entries {
            let entry = entry?;
            let path = format!("{directory}/{}", entry.file_name().to_string_lossy());
            if entry.file_type()?.is_dir() {
                self.prune_directory(&path, listed_paths)?;
            } else if listed_paths.contains(path.as_str()) {
                has_listed_file = true;
            } else if parse_file_version(&path).is_some() {
                tracing::debug!(path, "deleting an orphan file");
                fs::remove_file(entry.path())?;
            }
        }
        if !has_listed_file {
            // The expected error is that the directory is not empty.
            let _ = fs::remove_dir(self.root.join(directory));
        }
        Ok(())
    }
}

impl StorageBackend for LocalBackend {
    fn read_manifest(&self) -> Result<Option<Manifest>> {
        let json = ignore_not_found(fs::read(self.root.join(MANIFEST_FILE_NAME)))?;
        json.map(|json| Manifest::parse(&json)).transpose()
    }

    fn try_commit(&self, build_commit: &mut CommitBuilder) -> Result<CommitOutcome> {
        let _write_lock = self.acquire_write_lock()?;
        let Some(commit) = build_commit(self.read_manifest()?)? else { return Ok(CommitOutcome::Unchanged) };
        self.write_commit(&commit)?;
        commit.log_success();
        Ok(CommitOutcome::Committed)
    }

    fn overwrite_manifest(&self, manifest: Manifest) -> Result<()> {
        let _write_lock = self.acquire_write_lock()?;
        ignore_not_found(fs::copy(self.root.join(MANIFEST_FILE_NAME), self.root.join(REPLACED_MANIFEST_FILE_NAME)))?;
        self.write_commit(&Commit { manifest, added_files: Vec::new() })
    }

    fn open_file(&self, path: &str) -> Result<Option<File>> {
        Ok(ignore_not_found(File::open(self.root.join(path)))?)
    }

    fn sync_staged_files(&self, staging_paths: &[&Path]) -> Result<()> {
        sync_paths(staging_paths)
    }

    fn get_file_location(&self, path: &str) -> String {
        self.root.join(path).to_string_lossy().into_owned()
    }

    fn get_object_store(&self) -> Result<Arc<dyn ObjectStore>> {
        Ok(Arc::new(LocalFileSystem::new_with_prefix(&self.root)?))
    }

    fn list_files(&self, table: Table) -> Result<BTreeMap<String, u64>> {
        let mut sizes_by_path = BTreeMap::new();
        self.collect_sizes(table.to_string(), &mut sizes_by_path)?;
        Ok(sizes_by_path)
    }

    fn is_local(&self) -> bool {
        true
    }

    fn get_staging_root(&self) -> PathBuf {
        self.root.join(STAGING_DIRECTORY_NAME)
    }

    fn delete_orphan_files(&self) -> Result<()> {
        if !self.try_lock_exclusively()? {
            tracing::info!("the store is open in another process, so a later run will delete orphan files");
            return Ok(());
        }
        let Some(manifest) = self.read_manifest()? else { return Ok(()) };
        let listed_paths = manifest.list_files().map(|file| file.path.as_str()).collect();
        for table in Table::VARIANTS {
            self.prune_directory(&table.to_string(), &listed_paths)?;
        }
        ignore_not_found(fs::remove_dir_all(self.get_staging_root()))?;
        Ok(())
    }
}
