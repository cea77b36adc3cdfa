//! A client for one S3 bucket, configured by the `AWS_` environment variables. Errors are strings that name the cause.
//!
//! This crate is no part of the public interface.

mod transport;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{GetOptions, MultipartUpload, ObjectStore, ObjectStoreExt, RetryConfig};
use std::ops::Range;
use std::time::{Duration, SystemTime};
use tokio::io::AsyncReadExt;

/// Files above this size use a multipart upload, with parts of at least this size.
const PART: u64 = 8 << 20;
/// The most parts that S3 allows in one upload.
const PARTS: u64 = 10_000;
/// The timeout for a request, or for the next chunk of a download.
const S3_REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
/// The timeout for completing a multipart upload, which can take S3 several minutes.
const COMPLETE_UPLOAD_TIMEOUT: Duration = Duration::from_secs(1200);

/// The variables that each source of credentials needs. Unless one set is complete, `object_store` would look
/// for credentials on the network.
const CREDENTIALS: [&[&str]; 5] = [
    &["AWS_ACCESS_KEY_ID"],
    &["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
    &["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"],
    &["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
    &["AWS_METADATA_ENDPOINT"],
];
/// The variables that can name the server. The first one that is set wins.
const ENDPOINTS: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
/// `object_store` copies these variables into requests unchecked, and panics on characters that are invalid there.
const HEADER_VARIABLES: [&str; 4] =
    ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"];

type Result<T, E = String> = std::result::Result<T, E>;
pub type ChunkStream = BoxStream<'static, Result<Bytes>>;

pub struct Bucket(AmazonS3);

pub struct Object {
    pub key: String,
    pub size: u64,
    pub modified: SystemTime,
}

/// Whether this is a valid bucket name, which needs no escaping in a URL.
pub fn is_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

/// Whether this is a valid object key or key prefix.
pub fn is_key(key: &str) -> bool {
    path(key).is_ok()
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

pub fn has_credentials() -> bool {
    are_credentials(variable)
}

fn are_credentials(variable: impl Fn(&str) -> Option<String>) -> bool {
    CREDENTIALS
        .iter()
        .any(|names| names.iter().all(|name| variable(name).is_some_and(|value| !value.is_empty())))
}

/// Rejects variables that `object_store` cannot use. Returns the endpoint that they name, or `None` for Amazon's default.
fn endpoint(variable: impl Fn(&str) -> Option<String>) -> Result<Option<String>> {
    let is_odd =
        |name: &&str| variable(name).is_some_and(|value| !value.bytes().all(|byte| byte.is_ascii_graphic()));
    if !are_credentials(&variable) {
        return Err("S3 needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, all variables of a web identity or a container, or for a machine's own role AWS_METADATA_ENDPOINT".into());
    } else if let Some(name) = ENDPOINTS.into_iter().chain(HEADER_VARIABLES).find(is_odd) {
        return Err(format!(
            "{name} holds a space, a line break or a character that is not ASCII; remove that"
        ));
    }
    match ENDPOINTS.into_iter().find_map(|name| Some((name, variable(name)?))) {
        Some((name, url)) if !url.starts_with("http://") && !url.starts_with("https://") => {
            Err(format!("{name} must start with https:// or http://"))
        }
        found => Ok(found.map(|(_, url)| url)),
    }
}

/// The message of the innermost error. The outer errors repeat the whole request.
fn cause(error: object_store::Error) -> String {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    let text = causes.last().map(ToString::to_string).unwrap_or_default();
    let message = text.split_once("<Message>").and_then(|(_, rest)| rest.split_once("</Message>"));
    format!("S3: {}", message.map_or(&*text, |(message, _)| message))
}

fn path(key: &str) -> Result<Path> {
    Path::parse(key).map_err(|error| error.to_string())
}

async fn with_timeout<T>(request: impl Future<Output = object_store::Result<T>>) -> Result<Option<T>> {
    within(S3_REQUEST_TIMEOUT, request).await
}

async fn within<T>(
    limit: Duration,
    request: impl Future<Output = object_store::Result<T>>,
) -> Result<Option<T>> {
    match tokio::time::timeout(limit, request).await.map_err(|_| "S3 does not answer")? {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        outcome => outcome.map(Some).map_err(cause),
    }
}

async fn write<T>(request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
    with_timeout(request).await?.ok_or_else(|| "S3 has no such bucket; create it first".into())
}

async fn next_part(file: &mut tokio::fs::File, size: u64) -> Result<Vec<u8>> {
    let mut part = Vec::new();
    file.take(size).read_to_end(&mut part).await.map(|_| part).map_err(|error| error.to_string())
}

impl Bucket {
    /// Failed requests are retried for up to `patience`. This call blocks while it reads the system's root certificates.
    pub fn new(name: &str, patience: Duration) -> Result<Self> {
        let endpoint = endpoint(variable)?;
        let retry = RetryConfig { max_retries: 100, retry_timeout: patience, ..RetryConfig::default() };

        let builder = endpoint
            .iter()
            .fold(AmazonS3Builder::from_env(), AmazonS3Builder::with_endpoint)
            .with_bucket_name(name)
            .with_retry(retry)
            .with_allow_http(endpoint.is_some_and(|url| url.starts_with("http://")))
            .with_http_connector(transport::Connector);
        builder.build().map(Self).map_err(cause)
    }

    pub async fn size(&self, key: &str) -> Result<Option<u64>> {
        Ok(with_timeout(self.0.head(&path(key)?)).await?.map(|object| object.size))
    }

    /// Streams the object, or a non-empty range of it. Returns `None` if the object does not exist.
    pub async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<ChunkStream>> {
        let options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
        let Some(object) = with_timeout(self.0.get_opts(&path(key)?, options)).await? else {
            return Ok(None);
        };
        let pieces = futures_util::stream::try_unfold(object.into_stream(), async |mut pieces| {
            let piece =
                with_timeout(pieces.try_next()).await?.ok_or("the object was removed while it was read")?;
            Ok(piece.map(|piece| (piece, pieces)))
        });
        Ok(Some(pieces.boxed()))
    }

    /// Uploads a file, whose read position must be at its start.
    pub async fn put(&self, key: &str, file: std::fs::File) -> Result<()> {
        let (path, size) = (path(key)?, file.metadata().map_err(|error| error.to_string())?.len());
        let mut file = tokio::fs::File::from_std(file);
        if size <= PART {
            return write(self.0.put(&path, next_part(&mut file, size).await?.into())).await.map(drop);
        }
        let (mut upload, part) = (write(self.0.put_multipart(&path)).await?, PART.max(size.div_ceil(PARTS)));
        let send = async |upload: &mut Box<dyn MultipartUpload>, file: &mut tokio::fs::File| {
            for _ in 0..size.div_ceil(part) {
                write(upload.put_part(next_part(file, part).await?.into())).await?;
            }
            let joined = within(COMPLETE_UPLOAD_TIMEOUT, upload.complete()).await?;
            joined.map(drop).ok_or_else(|| String::from("S3 has dropped the unfinished upload; try again"))
        };
        let sent = send(&mut upload, &mut file).await;
        if sent.is_err() {
            write(upload.abort()).await.ok();
        }
        sent
    }

    pub async fn remove(&self, key: &str) -> Result<()> {
        with_timeout(self.0.delete(&path(key)?)).await.map(drop)
    }

    /// Lists all objects whose keys start with `folder` and a slash.
    pub fn list(&self, folder: &str) -> Result<BoxStream<'static, Result<Object>>> {
        let objects =
            futures_util::stream::try_unfold(self.0.list(Some(&path(folder)?)), async |mut objects| {
                let object = write(objects.try_next()).await?.map(|object| Object {
                    key: object.location.into(),
                    size: object.size,
                    modified: object.last_modified.into(),
                });
                Ok(object.map(|object| (object, objects)))
            });
        Ok(objects.boxed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Calls `endpoint` with variables written as `NAME=VALUE,…`, without the `AWS_` prefix.
    fn endpoint_of(variables: &str) -> Result<Option<String>> {
        endpoint(|wanted| {
            let mut pairs = variables.split(',').filter_map(|pair| pair.split_once('='));
            pairs.find(|(name, _)| wanted.strip_prefix("AWS_") == Some(name)).map(|(_, value)| value.into())
        })
    }

    #[test]
    fn variables_are_read_as_the_library_reads_them() {
        for (variables, words) in [
            ("WEB_IDENTITY_TOKEN_FILE=token", "S3 needs"),
            ("CONTAINER_CREDENTIALS_FULL_URI=http://localhost", "S3 needs"),
            ("ACCESS_KEY_ID=key\n", "AWS_ACCESS_KEY_ID holds"),
            ("ACCESS_KEY_ID=key,ENDPOINT_URL_S3=localhost", "AWS_ENDPOINT_URL_S3 must start"),
        ] {
            assert!(endpoint_of(variables).is_err_and(|error| error.contains(words)), "{variables}");
        }
        assert_eq!(endpoint_of("WEB_IDENTITY_TOKEN_FILE=token,ROLE_ARN=role"), Ok(None));
        let both = "ACCESS_KEY_ID=key,ENDPOINT_URL=https://localhost:1,ENDPOINT_URL_S3=http://localhost:2";
        assert_eq!(endpoint_of(both), Ok(Some("http://localhost:2".into())));
    }
}
