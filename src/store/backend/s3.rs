//! A store in an S3 bucket. A conditional PUT of the manifest is the commit, so writers need no coordinator.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Seek;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use foldhash::HashSet;
use object_store::{ObjectStore, UpdateVersion};
use strum::VariantArray;

use super::{Commit, CommitBuilder, CommitOutcome, REPLACED_MANIFEST_FILE_NAME, StorageBackend};
use crate::common::parallel::map_in_parallel;
use crate::store::s3_client::{Bucket, S3Url};
use crate::store::schema::Table;
use crate::store::transaction::parse_file_version;
use crate::store::{MANIFEST_FILE_NAME, Manifest};

const UPLOAD_THREAD_COUNT: usize = 4;
const MAX_COMMIT_IDS: usize = 64;

pub struct S3Backend {
    bucket: Bucket,
    /// Empty, or ending in a slash.
    prefix: String,
}

impl S3Backend {
    pub fn open(url: S3Url) -> Result<S3Backend> {
        let segments = url.key.split('/').filter(|segment| !segment.is_empty());
        let prefix = segments.map(|segment| format!("{segment}/")).collect();
        Ok(S3Backend { bucket: Bucket::open(url.bucket_name)?, prefix })
    }

    fn build_key(&self, path: &str) -> String {
        format!("{}{path}", self.prefix)
    }

    /// Returns the path of each object in the tables' directories.
    fn list_table_paths(&self) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        for table in Table::VARIANTS {
            paths.extend(self.list_files(*table)?.into_keys());
        }
        Ok(paths)
    }

    fn write_commit(&self, mut commit: Commit, expected_version: Option<UpdateVersion>) -> Result<CommitOutcome> {
        map_in_parallel(UPLOAD_THREAD_COUNT, &commit.added_files, |file| {
            self.bucket.upload_file(&file.staging_path, &self.build_key(&file.path))
        })?;
        let commit_id = format!("{:016x}", rand::random::<u64>());
        commit.manifest.commit_ids.insert(0, commit_id.clone());
        commit.manifest.commit_ids.truncate(MAX_COMMIT_IDS);

        let manifest_json = commit.manifest.serialize_with_checksum()?;
        let is_accepted =
            self.bucket.compare_and_put(&self.build_key(MANIFEST_FILE_NAME), manifest_json, expected_version)?;
        // If the reply to a successful PUT is lost, the client's retry fails its precondition.
        if is_accepted || self.read_manifest()?.is_some_and(|manifest| manifest.commit_ids.contains(&commit_id)) {
            commit.log_success();
            return Ok(CommitOutcome::Committed);
        }
        Ok(CommitOutcome::Conflict)
    }
}

impl StorageBackend for S3Backend {
    fn read_manifest(&self) -> Result<Option<Manifest>> {
        let object = self.bucket.get_object(&self.build_key(MANIFEST_FILE_NAME))?;
        object.map(|object| Manifest::parse(&object.content)).transpose()
    }

    fn try_commit(&self, build_commit: &mut CommitBuilder) -> Result<CommitOutcome> {
        let object = self.bucket.get_object(&self.build_key(MANIFEST_FILE_NAME))?;
        let base = object.as_ref().map(|object| Manifest::parse(&object.content)).transpose()?;
        let base_version = base.as_ref().map(|manifest| manifest.version);
        match build_commit(base) {
            Ok(Some(commit)) => self.write_commit(commit, object.map(|object| object.version)),
            Ok(None) => Ok(CommitOutcome::Unchanged),
            Err(error) => {
                // The writer of a later version may have deleted a file that `build_commit` read.
                let latest_version = self.read_manifest()?.map(|manifest| manifest.version);
                if latest_version == base_version { Err(error) } else { Ok(CommitOutcome::Conflict) }
            }
        }
    }

    fn overwrite_manifest(&self, manifest: Manifest) -> Result<()> {
        let object = self.bucket.get_object(&self.build_key(MANIFEST_FILE_NAME))?;
        if let Some(object) = &object {
            self.bucket.put_object(&self.build_key(REPLACED_MANIFEST_FILE_NAME), object.content.clone())?;
        }
        let commit = Commit { manifest, added_files: Vec::new() };
        let outcome = self.write_commit(commit, object.map(|object| object.version))?;
        ensure!(outcome == CommitOutcome::Committed, "another writer replaced {MANIFEST_FILE_NAME} during the repair");
        Ok(())
    }

    fn open_file(&self, path: &str) -> Result<Option<File>> {
        let Some(mut download) = self.bucket.download_object(&self.build_key(path), 0)? else { return Ok(None) };
        let mut local_copy = tempfile::tempfile()?;
        std::io::copy(&mut download, &mut local_copy)?;
        local_copy.rewind()?;
        Ok(Some(local_copy))
    }

    fn get_file_location(&self, path: &str) -> String {
        self.bucket.format_url(&self.build_key(path))
    }

    fn get_object_store(&self) -> Result<Arc<dyn ObjectStore>> {
        self.bucket.get_object_store(&self.prefix)
    }

    fn list_files(&self, table: Table) -> Result<BTreeMap<String, u64>> {
        let objects = self.bucket.list_objects(&self.build_key(&table.to_string()))?.objects;
        Ok(objects.iter().map(|object| (object.location.as_ref()[self.prefix.len()..].into(), object.size)).collect())
    }

    fn is_local(&self) -> bool {
        false
    }

    fn get_staging_root(&self) -> PathBuf {
        std::env::temp_dir()
    }

    fn delete_orphan_files(&self) -> Result<()> {
        let Some(manifest) = self.read_manifest()? else { return Ok(()) };
        let listed_paths: HashSet<_> = manifest.list_files().map(|file| &file.path).collect();
        for path in self.list_table_paths()? {
            // A file with a later version may belong to a commit in progress.
            let is_from_past_commit = parse_file_version(&path).is_some_and(|version| version <= manifest.version);
            if is_from_past_commit && !listed_paths.contains(&path) {
                tracing::debug!(path, "deleting an orphan file");
                self.bucket.delete_object(&self.build_key(&path))?;
            }
        }
        Ok(())
    }
}
