//! A pending change to the manifest, and the naming of data files.

use foldhash::HashSet;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::backend::{AddedFile, Commit};
use super::schema::Table;
use super::{DataFile, FORMAT_VERSION, Manifest};

const ESCAPED_IN_PARTITIONS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
/// The number of random hex digits in a data file's name.
const SUFFIX_LENGTH: usize = 12;

/// The next manifest, and the staged files that it adds.
pub struct ManifestTransaction {
    pub manifest: Manifest,
    added_files: Vec<AddedFile>,
}

impl ManifestTransaction {
    pub(super) fn begin(mut manifest: Manifest) -> ManifestTransaction {
        manifest.format = FORMAT_VERSION;
        manifest.version += 1;
        ManifestTransaction { manifest, added_files: Vec::new() }
    }

    /// Assigns `staged_file` a path in `table`, and returns the entry that the caller must list in the manifest.
    ///
    /// `partition_values` are in the order of [`Table::get_partition_names`].
    pub fn add_file(&mut self, staged_file: &DataFile, table: Table, partition_values: &[&str]) -> DataFile {
        let partition_names = table.get_partition_names();
        assert_eq!(partition_values.len(), partition_names.len(), "wrong number of partition values for `{table}`");
        let mut directory = table.to_string();
        for (name, value) in partition_names.iter().zip(partition_values) {
            directory += &format!("/{name}={}", utf8_percent_encode(value, ESCAPED_IN_PARTITIONS));
        }
        let suffix = rand::random_range(0..1u64 << (4 * SUFFIX_LENGTH));
        let path = format!("{directory}/{}-{suffix:0SUFFIX_LENGTH$x}.parquet", self.manifest.version);
        self.added_files.push(AddedFile { staging_path: staged_file.path.clone().into(), path: path.clone() });
        DataFile { path, ..staged_file.clone() }
    }

    /// Omits the added files that the manifest does not list.
    pub(super) fn into_commit(mut self) -> Commit {
        let listed_paths: HashSet<_> = self.manifest.list_files().map(|file| &file.path).collect();
        self.added_files.retain(|file| listed_paths.contains(&file.path));
        Commit { manifest: self.manifest, added_files: self.added_files }
    }
}

/// Returns the manifest version in a path from [`ManifestTransaction::add_file`], or `None` for any other path.
pub(super) fn parse_file_version(path: &str) -> Option<u64> {
    let (table_name, _) = path.split_once('/')?;
    let (_, file_name) = path.rsplit_once('/')?;
    let (version, suffix) = file_name.strip_suffix(".parquet")?.split_once('-')?;
    let is_data_file = suffix.len() == SUFFIX_LENGTH && table_name.parse::<Table>().is_ok();
    version.parse().ok().filter(|_| is_data_file)
}
