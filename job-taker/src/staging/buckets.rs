//! Downloads inputs from S3 and uploads outputs to it, with the taker's own credentials.

use crate::Site;
use crate::error::JobError;
use crate::os::disk::off_thread;
use futures_util::TryStreamExt;
use reqwest::Url;
use space_bucket::Bucket;
use std::collections::HashMap;
use std::io;
use std::path::{Component, Path};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;

/// How long a request that fails is repeated.
const PATIENCE: Duration = Duration::from_secs(60);
const TRIES: u32 = 3;

pub struct Buckets {
    /// The allowed buckets. None allows all.
    listed: Option<Vec<String>>,
    largest: Option<u64>,
    open: Mutex<HashMap<String, Arc<Bucket>>>,
}

fn key(url: &Url) -> String {
    percent_encoding::percent_decode_str(url.path().trim_start_matches('/')).decode_utf8_lossy().into()
}

impl Buckets {
    pub fn new(site: &Site) -> Self {
        Self { listed: site.buckets().map(Vec::from), largest: site.limits.file_size, open: Mutex::default() }
    }

    pub fn allow<'a>(&self, url: &'a Url) -> Result<&'a str, JobError> {
        let name = url.host_str().unwrap_or_default();
        if !space_bucket::is_name(name) {
            Err(JobError::invalid("an s3: URI must name a bucket, as in s3://bucket/path"))
        } else if self.listed.as_ref().is_some_and(|listed| !listed.iter().any(|listed| listed == name)) {
            Err(JobError::NotAllowed(format!("this site does not allow staging with the bucket \"{name}\"")))
        } else {
            Ok(name)
        }
    }

    async fn bucket(&self, url: &Url) -> Result<Arc<Bucket>, JobError> {
        let (name, mut open) = (self.allow(url)?.to_owned(), self.open.lock().await);
        if let Some(bucket) = open.get(&name) {
            return Ok(bucket.clone());
        } else if open.len() >= 64 {
            open.clear();
        }
        let opened = name.clone();
        let bucket = off_thread(move || Bucket::new(&opened, PATIENCE).map_err(io::Error::other)).await?;
        Ok(open.entry(name).or_insert(bucket.into()).clone())
    }

    async fn download(&self, bucket: &Bucket, (key, size): (&str, u64), path: &Path) -> Result<(), JobError> {
        if let Some(most) = self.largest.filter(|most| size > *most) {
            return Err(JobError::too_large(most));
        }
        let once = async || {
            let mut pieces = bucket
                .get(key, None)
                .await
                .map_err(JobError::transient)?
                .ok_or_else(|| JobError::transfer("it was removed from the bucket"))?;
            tokio::fs::create_dir_all(path.parent().unwrap_or(path)).await?;
            let mut file = tokio::fs::File::create(path).await?;
            while let Some(piece) = pieces.try_next().await.map_err(JobError::transient)? {
                file.write_all(&piece).await?;
            }
            Ok(file.flush().await?)
        };
        let mut outcome = once().await;
        for _ in 1..TRIES {
            if matches!(outcome, Err(JobError::Transient(_))) {
                outcome = once().await;
            }
        }
        outcome
    }

    /// Makes `path` a copy of the object, or else a folder of the objects below that key.
    pub async fn get(&self, url: &Url, path: &Path) -> Result<(), JobError> {
        let (bucket, key) = (self.bucket(url).await?, key(url));
        if !key.is_empty()
            && !key.ends_with('/')
            && let Some(size) = bucket.size(&key).await.map_err(JobError::transfer)?
        {
            return self.download(&bucket, (&key, size), path).await;
        }
        let folder = key.trim_end_matches('/');
        let objects: Vec<_> = bucket
            .list(folder)
            .map_err(JobError::transfer)?
            .try_collect()
            .await
            .map_err(JobError::transfer)?;
        // Some programs mark a folder with an empty object, which is listed without the slash that ends its key.
        let folders: std::collections::HashSet<_> =
            objects.iter().flat_map(|object| Path::new(&object.key).ancestors().skip(1)).collect();
        for object in objects.iter().filter(|object| !folders.contains(Path::new(&object.key))) {
            let below = Path::new(&object.key).strip_prefix(folder).ok();
            let below =
                below.filter(|below| below.components().all(|part| matches!(part, Component::Normal(_))));
            let below = below.ok_or_else(|| JobError::transfer("an object's key leads out of the folder"))?;
            if object.size == 0
                && (object.key == folder
                    || bucket.size(&object.key).await.map_err(JobError::transfer)?.is_none())
            {
                tokio::fs::create_dir_all(path.join(below)).await?;
            } else {
                self.download(&bucket, (&object.key, object.size), &path.join(below)).await?;
            }
        }
        if objects.is_empty() {
            Err(JobError::transfer("the bucket has nothing of that name"))
        } else {
            Ok(())
        }
    }

    /// With `keep`, an object that exists at the target is left as it is.
    pub async fn put(&self, url: &Url, file: std::fs::File, keep: bool) -> Result<(), JobError> {
        let (bucket, key) = (self.bucket(url).await?, key(url));
        if keep && bucket.size(&key).await.map_err(JobError::transfer)?.is_some() {
            Ok(())
        } else {
            bucket.put(&key, file).await.map_err(JobError::transfer)
        }
    }
}
