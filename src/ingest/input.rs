//! The files and S3 objects that a job's globs match.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use glob::{MatchOptions, Pattern};
use xxhash_rust::xxh3::xxh3_64;

use super::stream::{BoxedReader, Compression, LogStream};
use crate::common::positional_reader::PositionalReader;
use crate::store::s3_client::{Bucket, S3Url};

/// How much of each end of a compressed file its digest covers. Part of the stored format.
const DIGEST_SAMPLE_BYTES: u64 = 4096;
/// Opening a FIFO blocks until it has a writer.
const FIFO_OPEN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Input {
    pub name: String,
    pub size: u64,
    /// Known only for regular files.
    pub modified: Option<SystemTime>,
    location: InputLocation,
}

#[derive(Clone)]
enum InputLocation {
    Path(PathBuf),
    /// A pipe's content, in an unnamed temporary file so that it can be read twice.
    Spooled(Arc<File>),
    Object(S3Object),
}

#[derive(Clone)]
struct S3Object {
    bucket: Bucket,
    key: String,
    /// The hash of its URL, size and version.
    digest: u64,
}

/// An input's bytes up to the size that it had when opened. Bytes appended later are left for the next scan.
#[derive(Clone)]
pub struct OpenInput {
    pub size: u64,
    handle: InputHandle,
}

#[derive(Clone)]
enum InputHandle {
    File(Arc<File>),
    Object(S3Object),
}

#[derive(Default)]
pub struct GlobMatches {
    /// Largest first, so that no thread starts a large file when the others are finishing.
    pub inputs: Vec<Input>,
    /// One for each glob that matches nothing, and each match that cannot be an input.
    pub warnings: Vec<String>,
}

pub fn expand_globs(globs: &[String]) -> Result<GlobMatches> {
    let mut matches = GlobMatches::default();
    for glob in globs {
        let inputs = match S3Url::parse(glob) {
            Some(url) => list_objects(url, &mut matches.warnings)?,
            None if glob == "-" => vec![spool_pipe("standard input", io::stdin().lock())?],
            None => list_files(glob, &mut matches.warnings)?,
        };
        if inputs.is_empty() {
            matches.warnings.push(format!("no file matches {glob}"));
        }
        matches.inputs.extend(inputs);
    }
    matches.inputs.sort_by(|left, right| right.size.cmp(&left.size).then_with(|| left.name.cmp(&right.name)));
    matches.inputs.dedup_by(|left, right| left.name == right.name);
    Ok(matches)
}

fn list_files(glob: &str, warnings: &mut Vec<String>) -> Result<Vec<Input>> {
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let mut inputs = Vec::new();
    for path in glob::glob_with(glob, options)? {
        let path = path?;
        let name = path.display().to_string();
        let metadata = match path.metadata() {
            Ok(metadata) => metadata,
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(error) => return Err(error).context(name),
        };
        if metadata.is_file() {
            let modified = metadata.modified().ok();
            inputs.push(Input { name, size: metadata.len(), modified, location: InputLocation::Path(path) });
        } else if metadata.is_dir() {
            continue;
        } else if glob != name && glob != Pattern::escape(&name) {
            // Reading it might never end, and would take its data from the intended reader.
            warnings.push(format!("{name} was not read: it is not a regular file, and only a wildcard matches it"));
        } else if let Some(pipe) = open_with_timeout(&path)? {
            inputs.push(spool_pipe(&name, pipe)?);
        } else {
            warnings.push(format!("{name} was not read: no process opened it for writing in {FIFO_OPEN_TIMEOUT:?}"));
        }
    }
    Ok(inputs)
}

/// Returns `None` after `FIFO_OPEN_TIMEOUT`, and leaves a thread blocked.
fn open_with_timeout(path: &Path) -> Result<Option<File>> {
    let (sender, receiver) = crossbeam_channel::bounded(1);
    let owned_path = path.to_owned();
    std::thread::spawn(move || sender.send(File::open(owned_path)));
    let result = receiver.recv_timeout(FIFO_OPEN_TIMEOUT).ok().transpose();
    result.with_context(|| format!("cannot read {}", path.display()))
}

fn spool_pipe(name: &str, mut pipe: impl Read) -> Result<Input> {
    let mut file = tempfile::tempfile()?;
    let size = io::copy(&mut pipe, &mut file).with_context(|| format!("cannot copy {name} to a temporary file"))?;
    Ok(Input { name: name.into(), size, modified: None, location: InputLocation::Spooled(Arc::new(file)) })
}

fn list_objects(url: S3Url, warnings: &mut Vec<String>) -> Result<Vec<Input>> {
    let bucket = Bucket::open(url.bucket_name)?;
    let is_directory = url.key.is_empty() || url.key.ends_with('/');
    let glob = if is_directory { format!("{}**/*", url.key) } else { url.key.into() };
    let pattern = Pattern::new(&glob)?;
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let literal_prefix = &glob[..glob.find(['*', '?', '[']).unwrap_or(glob.len())];
    let directory = literal_prefix.rsplit_once('/').map_or("", |(directory, _)| directory);

    let listing = bucket.list_objects(directory)?;
    for key in listing.unsupported_keys.iter().filter(|key| pattern.matches_with(key, options)) {
        let url = bucket.format_url(key);
        warnings.push(format!("{url} was not read: copy it to a key without `//`, `.`, `..` or a control character"));
    }
    let mut inputs = Vec::new();
    for object in listing.objects {
        let key = object.location.to_string();
        if !pattern.matches_with(&key, options) {
            continue;
        }
        let name = bucket.format_url(&key);
        let version = object.e_tag.unwrap_or_else(|| object.last_modified.to_string());
        let digest = xxh3_64(format!("{name} {} {version}", object.size).as_bytes());
        let location = InputLocation::Object(S3Object { bucket: bucket.clone(), key, digest });
        inputs.push(Input { name, size: object.size, modified: None, location });
    }
    Ok(inputs)
}

impl Input {
    /// Returns `None` if the file was removed after it was listed.
    pub fn open_stream(&self) -> Result<Option<LogStream>> {
        self.open()
            .and_then(|input| input.map(LogStream::new).transpose())
            .with_context(|| format!("cannot read {}", self.name))
    }

    /// Returns `None` if the file was removed after it was listed.
    pub fn open(&self) -> io::Result<Option<OpenInput>> {
        let file = match &self.location {
            InputLocation::Object(object) => {
                return Ok(Some(OpenInput { size: self.size, handle: InputHandle::Object(object.clone()) }));
            }
            InputLocation::Spooled(file) => file.clone(),
            InputLocation::Path(path) => match File::open(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                result => Arc::new(result?),
            },
        };
        Ok(Some(OpenInput { size: file.metadata()?.len(), handle: InputHandle::File(file) }))
    }
}

impl OpenInput {
    pub fn is_file(&self) -> bool {
        matches!(self.handle, InputHandle::File(_))
    }

    pub fn create_reader(&self, offset: u64) -> io::Result<BoxedReader> {
        if offset >= self.size {
            return Ok(Box::new(io::empty()));
        }
        match &self.handle {
            InputHandle::File(file) => {
                Ok(Box::new(PositionalReader::new(file.clone(), offset).take(self.size - offset)))
            }
            InputHandle::Object(object) => match object.bucket.download_object(&object.key, offset) {
                Ok(Some(download)) => Ok(Box::new(download)),
                Ok(None) => Err(io::Error::other("the object was deleted after it was listed")),
                Err(error) => Err(io::Error::other(format!("{error:#}"))),
            },
        }
    }

    /// Identifies an S3 object without downloading it, or a compressed file without decompressing it: its trailer has
    /// a checksum of the content. Returns `None` for an uncompressed file.
    pub fn compute_digest(&self) -> io::Result<Option<u64>> {
        if let InputHandle::Object(object) = &self.handle {
            return Ok(Some(object.digest));
        }
        let mut hashed_bytes = self.size.to_le_bytes().to_vec();
        self.create_reader(0)?.take(DIGEST_SAMPLE_BYTES).read_to_end(&mut hashed_bytes)?;
        if Compression::detect(&hashed_bytes[size_of::<u64>()..]).is_none() {
            return Ok(None);
        }
        self.create_reader(self.size.saturating_sub(DIGEST_SAMPLE_BYTES))?.read_to_end(&mut hashed_bytes)?;
        Ok(Some(xxh3_64(&hashed_bytes)))
    }
}
