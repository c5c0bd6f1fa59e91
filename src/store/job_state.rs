//! Small files that the loads of one job leave for later loads, under `_state/JOB/`.
//!
//! They are outside the manifest, so a writer needs no lock and no commit, and the store needs no tables.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::backend::local::create_root_directory;
use super::s3_client::{Bucket, S3Url};
use crate::common::atomic_file::replace_file;

const STATE_DIRECTORY_NAME: &str = "_state";
const ESCAPED_IN_JOB_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
const DIRECTORY_MODE: u32 = 0o750;
const FILE_MODE: u32 = 0o640;

/// A flat directory. Each operation is atomic, and any number of processes may use it at once.
pub trait JobState: Send + Sync {
    /// Returns the names in ascending order.
    fn list_files(&self) -> Result<Vec<String>>;

    /// Returns `None` if the file does not exist.
    fn read_file(&self, name: &str) -> Result<Option<Vec<u8>>>;

    /// Creates or replaces a file durably. Of concurrent writes, any one may take effect.
    fn write_file(&self, name: &str, content: &[u8]) -> Result<()>;

    /// Succeeds if the file does not exist.
    fn delete_file(&self, name: &str) -> Result<()>;
}

/// Creates nothing until the first write.
pub fn open_job_state(store_location: &str, job_name: &str) -> Result<Arc<dyn JobState>> {
    let relative_path = format!("{STATE_DIRECTORY_NAME}/{}", utf8_percent_encode(job_name, ESCAPED_IN_JOB_NAMES));
    let Some(url) = S3Url::parse(store_location) else {
        let root = PathBuf::from(store_location);
        return Ok(Arc::new(LocalState { directory: root.join(relative_path), root }));
    };
    let segments = url.key.split('/').filter(|segment| !segment.is_empty());
    let prefix = segments.chain([relative_path.as_str()]).collect::<Vec<_>>().join("/");
    Ok(Arc::new(S3State { bucket: Bucket::open(url.bucket_name)?, prefix }))
}

struct LocalState {
    root: PathBuf,
    directory: PathBuf,
}

/// Converts a `NotFound` error to `None`.
fn allow_missing<T>(result: io::Result<T>, path: &Path) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).with_context(|| format!("cannot access {}", path.display())),
    }
}

impl LocalState {
    fn write_and_sync(&self, path: &Path, content: &[u8]) -> Result<()> {
        create_root_directory(&self.root)?;
        DirBuilder::new().recursive(true).mode(DIRECTORY_MODE).create(&self.directory)?;
        replace_file(path, FILE_MODE, |mut file| {
            file.write_all(content)?;
            Ok(file.sync_all()?)
        })?;
        Ok(File::open(&self.directory)?.sync_all()?)
    }
}

impl JobState for LocalState {
    fn list_files(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in allow_missing(fs::read_dir(&self.directory), &self.directory)?.into_iter().flatten() {
            names.push(entry?.file_name().to_string_lossy().into_owned());
        }
        names.sort();
        Ok(names)
    }

    fn read_file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let path = self.directory.join(name);
        allow_missing(fs::read(&path), &path)
    }

    fn write_file(&self, name: &str, content: &[u8]) -> Result<()> {
        let path = self.directory.join(name);
        self.write_and_sync(&path, content).with_context(|| format!("cannot write to {}", self.directory.display()))
    }

    fn delete_file(&self, name: &str) -> Result<()> {
        let path = self.directory.join(name);
        allow_missing(fs::remove_file(&path), &path).map(drop)
    }
}

struct S3State {
    bucket: Bucket,
    /// Without a trailing slash.
    prefix: String,
}

impl S3State {
    fn build_key(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix)
    }
}

impl JobState for S3State {
    fn list_files(&self) -> Result<Vec<String>> {
        let objects = self.bucket.list_objects(&self.prefix)?.objects;
        let mut names: Vec<_> =
            objects.iter().filter_map(|object| object.location.filename()).map(String::from).collect();
        names.sort();
        Ok(names)
    }

    fn read_file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.bucket.get_object(&self.build_key(name))?.map(|object| object.content.into()))
    }

    fn write_file(&self, name: &str, content: &[u8]) -> Result<()> {
        let key = self.build_key(name);
        let expected_version = self.bucket.get_object(&key)?.map(|object| object.version);
        // A failed precondition means a concurrent write, or this one's own after a lost reply.
        self.bucket.compare_and_put(&key, content.into(), expected_version).map(drop)
    }

    fn delete_file(&self, name: &str) -> Result<()> {
        self.bucket.delete_object(&self.build_key(name))
    }
}

#[cfg(test)]
#[derive(Default)]
pub struct InMemoryState(parking_lot::Mutex<std::collections::BTreeMap<String, Vec<u8>>>);

#[cfg(test)]
impl JobState for InMemoryState {
    fn list_files(&self) -> Result<Vec<String>> {
        Ok(self.0.lock().keys().cloned().collect())
    }

    fn read_file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.0.lock().get(name).cloned())
    }

    fn write_file(&self, name: &str, content: &[u8]) -> Result<()> {
        self.0.lock().insert(name.into(), content.into());
        Ok(())
    }

    fn delete_file(&self, name: &str) -> Result<()> {
        self.0.lock().remove(name);
        Ok(())
    }
}
