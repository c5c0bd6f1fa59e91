//! A blocking S3 client. Credentials and the endpoint come from the standard `AWS_` environment variables.

use std::io::{self, Read};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::{Buf, Bytes};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{ClientConfigKey, Error, GetOptions, GetRange, ObjectMeta, ObjectStore, ObjectStoreExt};
use object_store::{GetResult, PutMode, RetryConfig, UpdateVersion, WriteMultipart};
use tokio::runtime::Runtime;

use super::s3_listing::ListingFilter;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(RUNTIME_THREAD_COUNT).enable_all().build().expect("cannot start the S3 client's threads")
});

const RUNTIME_THREAD_COUNT: usize = 2;
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
/// A transfer fails when no byte arrives for this long. Its total time has no practical limit.
const READ_TIMEOUT: &str = "30s";
const REQUEST_TIMEOUT: &str = "24h";
/// The size of each part of a multipart upload. A smaller file is uploaded with one PUT.
const PART_BYTES: usize = 16 << 20;
const MAX_CONCURRENT_PARTS: usize = 2;

#[derive(Clone)]
pub struct Bucket {
    name: String,
    client: Arc<dyn ObjectStore>,
    listing_filter: ListingFilter,
}

pub struct Listing {
    pub objects: Vec<ObjectMeta>,
    /// Keys with an empty, `.` or `..` segment or a control character, which the client cannot request.
    pub unsupported_keys: Vec<String>,
}

pub struct VersionedObject {
    pub content: Bytes,
    pub version: UpdateVersion,
}

#[derive(Clone, Copy)]
pub struct S3Url<'a> {
    pub bucket_name: &'a str,
    pub key: &'a str,
}

impl S3Url<'_> {
    /// Returns `None` unless `location` starts with `s3://`.
    pub fn parse(location: &str) -> Option<S3Url<'_>> {
        let without_scheme = location.strip_prefix("s3://")?;
        let (bucket_name, key) = without_scheme.split_once('/').unwrap_or((without_scheme, ""));
        Some(S3Url { bucket_name, key })
    }
}

/// An `http://` endpoint implies `AWS_ALLOW_HTTP`.
fn is_http_endpoint() -> bool {
    let is_http = |name| std::env::var(name).is_ok_and(|url| url.starts_with("http://"));
    ["AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"].into_iter().any(is_http)
}

impl Bucket {
    pub fn open(name: &str) -> Result<Bucket> {
        let retry = RetryConfig { retry_timeout: RETRY_TIMEOUT, ..RetryConfig::default() };
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(name).with_retry(retry);
        let listing_filter = ListingFilter::default();
        builder = builder.with_http_connector(listing_filter.clone());
        if std::env::var_os("AWS_TIMEOUT").is_none() {
            builder = builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), REQUEST_TIMEOUT);
        }
        if std::env::var_os("AWS_READ_TIMEOUT").is_none() {
            builder = builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::ReadTimeout), READ_TIMEOUT);
        }
        if is_http_endpoint() {
            builder = builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp), "true");
        }
        let client = builder.build().with_context(|| format!("cannot use the bucket {name}"))?;
        Ok(Bucket { name: name.into(), client: Arc::new(client), listing_filter })
    }

    /// Returns a client whose paths are relative to `prefix`.
    pub fn get_object_store(&self, prefix: &str) -> Result<Arc<dyn ObjectStore>> {
        Ok(Arc::new(object_store::prefix::PrefixStore::new(self.client.clone(), Path::parse(prefix)?)))
    }

    pub fn format_url(&self, key: &str) -> String {
        format!("s3://{}/{key}", self.name)
    }

    fn send_request<T>(&self, key: &str, request: impl AsyncFnOnce(&Path) -> Result<T, Error>) -> Result<T> {
        // An S3 error's body can echo the request's credentials.
        let strip_body = |error: Error| {
            let message = error.to_string();
            let before_body = message.split("<?xml").next().unwrap_or_default();
            anyhow!("{}", before_body.trim_end_matches([' ', ':']))
        };
        RUNTIME.block_on(request(&Path::parse(key)?)).map_err(strip_body).with_context(|| self.format_url(key))
    }

    pub fn list_objects(&self, prefix: &str) -> Result<Listing> {
        let objects = self.send_request(prefix, async |path| self.client.list(Some(path)).try_collect().await)?;
        Ok(Listing { objects, unsupported_keys: self.listing_filter.take_removed_keys() })
    }

    pub fn put_object(&self, key: &str, content: Bytes) -> Result<()> {
        self.send_request(key, async |path| self.client.put(path, content.into()).await.map(drop))
    }

    /// Reads a whole object into memory. Returns `None` if it does not exist.
    pub fn get_object(&self, key: &str) -> Result<Option<VersionedObject>> {
        self.send_request(key, async |path| match self.client.get(path).await {
            Err(Error::NotFound { .. }) => Ok(None),
            result => {
                let response = result?;
                let version =
                    UpdateVersion { e_tag: response.meta.e_tag.clone(), version: response.meta.version.clone() };
                Ok(Some(VersionedObject { content: response.bytes().await?, version }))
            }
        })
    }

    /// Writes only if the object has `expected_version`, where `None` means absent. Returns whether it wrote.
    pub fn compare_and_put(&self, key: &str, bytes: Vec<u8>, expected_version: Option<UpdateVersion>) -> Result<bool> {
        let mode = expected_version.map_or(PutMode::Create, PutMode::Update);
        self.send_request(key, async |path| match self.client.put_opts(path, bytes.into(), mode.into()).await {
            Err(Error::Precondition { .. } | Error::AlreadyExists { .. }) => Ok(false),
            result => result.map(|_| true),
        })
    }

    pub fn upload_file(&self, local_path: &std::path::Path, key: &str) -> Result<()> {
        let mut file = std::fs::File::open(local_path)?;
        let mut read_part = || -> Result<Vec<u8>, Error> {
            let mut bytes = Vec::new();
            let result = file.by_ref().take(PART_BYTES as u64).read_to_end(&mut bytes);
            result.map(|_| bytes).map_err(|error| Error::Generic { store: "staging", source: error.into() })
        };
        self.send_request(key, async |path| {
            let mut bytes = read_part()?;
            if bytes.len() < PART_BYTES {
                return self.client.put(path, bytes.into()).await.map(drop);
            }
            let mut upload = WriteMultipart::new_with_chunk_size(self.client.put_multipart(path).await?, PART_BYTES);
            while !bytes.is_empty() {
                upload.wait_for_capacity(MAX_CONCURRENT_PARTS).await?;
                upload.put(bytes.into());
                bytes = read_part()?;
            }
            upload.finish().await.map(drop)
        })
    }

    pub fn delete_object(&self, key: &str) -> Result<()> {
        self.send_request(key, async |path| match self.client.delete(path).await {
            Err(Error::NotFound { .. }) => Ok(()),
            result => result,
        })
    }

    /// Streams an object from `offset`. Returns `None` if it does not exist.
    pub fn download_object(&self, key: &str, offset: u64) -> Result<Option<Download>> {
        let Some(response) = self.request_content(key, GetOptions::new(), offset)? else { return Ok(None) };
        let preconditions = match &response.meta.e_tag {
            Some(e_tag) => GetOptions::new().with_if_match(Some(e_tag.clone())),
            None => GetOptions::new().with_if_unmodified_since(Some(response.meta.last_modified)),
        };
        Ok(Some(Download {
            bucket: self.clone(),
            key: key.into(),
            preconditions,
            request_offset: offset,
            offset,
            chunks: response.into_stream(),
            chunk: Bytes::new(),
        }))
    }

    fn request_content(&self, key: &str, options: GetOptions, offset: u64) -> Result<Option<GetResult>> {
        let options = options.with_range((offset > 0).then_some(GetRange::Offset(offset)));
        self.send_request(key, async |path| match self.client.get_opts(path, options).await {
            Err(Error::NotFound { .. }) => Ok(None),
            result => result.map(Some),
        })
    }
}

/// Resumes an interrupted transfer for as long as each request makes progress. The client itself resumes only within
/// `RETRY_TIMEOUT` of the first request. A failure has the kind `ConnectionAborted`.
pub struct Download {
    bucket: Bucket,
    key: String,
    /// They require the version that the first response had.
    preconditions: GetOptions,
    /// Where the current request started.
    request_offset: u64,
    /// The offset of the next byte from `chunks`.
    offset: u64,
    chunks: BoxStream<'static, Result<Bytes, Error>>,
    chunk: Bytes,
}

impl Download {
    /// Returns `None` at the end of the object.
    fn receive_chunk(&mut self) -> Result<Option<Bytes>> {
        loop {
            match RUNTIME.block_on(self.chunks.next()).transpose() {
                Err(_) if self.offset > self.request_offset => {
                    tracing::info!(offset = self.offset, "resuming an interrupted download");
                    let response = self.bucket.request_content(&self.key, self.preconditions.clone(), self.offset)?;
                    self.chunks = response.context("the object was deleted")?.into_stream();
                    self.request_offset = self.offset;
                }
                result => return Ok(result?),
            }
        }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let convert_error =
            |error: anyhow::Error| io::Error::new(io::ErrorKind::ConnectionAborted, format!("{error:#}"));
        while self.chunk.is_empty() {
            let Some(chunk) = self.receive_chunk().map_err(convert_error)? else { return Ok(0) };
            self.offset += chunk.len() as u64;
            self.chunk = chunk;
        }
        (&mut self.chunk).reader().read(buffer)
    }
}
