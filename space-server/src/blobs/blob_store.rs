//! Stores the bytes of files in a folder or an S3 bucket. Everything here blocks.

use super::errors::{failure, unless_missing};
use bytes::{Buf, Bytes};
use futures_util::TryStreamExt;
use space_bucket::{Bucket, ChunkStream};
use space_core::error::{Error, Kind, Result, refuse};
use space_store::background::wait;
use space_store::disk::{create_folder, sync_folder};
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};
use tokio::sync::Semaphore;

/// S3 requests are retried only briefly. Callers retry later, and hold no thread while they wait.
const S3_RETRY_TIME: Duration = Duration::from_secs(2);

/// Limits concurrent S3 requests. Each takes a thread, and a hanging S3 must leave threads for other work.
static REQUESTS: Semaphore = Semaphore::const_new(192);
/// The marker file in an installation's own folder, which proves that the server was given the right location.
pub const MARK: &str = "jobspace";

enum BlobLocation {
    Folder(PathBuf),
    /// The bucket, its name, and the folder in it.
    Bucket(Bucket, String, String),
}

pub struct BlobStore {
    place: BlobLocation,
    /// The local folder for unfinished uploads. If files are stored in a folder, it is on the same disk.
    staging: PathBuf,
    /// Keeps this server's unfinished uploads apart from those of the others.
    pub server: String,
    /// Whether the marker file must be checked: in a bucket until it was seen once, and in a folder always, since that
    /// can be unmounted.
    needs_check: AtomicBool,
}

fn outage(cause: String) -> Error {
    tracing::warn!("the file store fails: {cause}");
    Kind::Unavailable.because(format!("the server's file store fails: {cause}"))
}

fn s3_request<T>(request: impl Future<Output = Result<T, String>>) -> Result<T> {
    let Ok(_permit) = REQUESTS.try_acquire() else {
        refuse!(Unavailable, "the server's file store is slow, and has too many requests; try again");
    };
    wait(async { request.await.map_err(outage) })
}

fn key(folder: &str, name: &str) -> String {
    format!("{folder}/{name}").trim_matches('/').into()
}

struct Download(ChunkStream, Bytes);

impl Read for Download {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        while self.1.is_empty() {
            let Some(piece) = s3_request(self.0.try_next()).map_err(io::Error::other)? else { break };
            self.1 = piece;
        }
        (&mut self.1).reader().read(bytes)
    }
}

pub fn read_range(mut file: File, range: Range<u64>) -> Result<Box<dyn Read + Send>> {
    file.seek(io::SeekFrom::Start(range.start)).map_err(failure)?;
    Ok(Box::new(file.take(range.end - range.start)))
}

impl BlobStore {
    /// `files` is a folder or an `s3:` URL. `scratch` is a folder on this machine.
    pub fn new(files: &Path, scratch: PathBuf) -> Result<Self> {
        let text = files.to_string_lossy();
        let Some(rest) = text.strip_prefix("s3://") else {
            if text.contains("://") {
                refuse!(Invalid, "--files takes a folder, or a URL like s3://bucket/folder");
            }
            return Ok(Self {
                place: BlobLocation::Folder(files.into()),
                staging: files.into(),
                server: String::new(),
                needs_check: false.into(),
            });
        };
        let (name, folder) = rest.split_once('/').unwrap_or((rest, ""));
        if !space_bucket::is_name(name) {
            refuse!(
                Invalid,
                "--files needs a bucket's name, as in s3://bucket/folder; AWS_ENDPOINT_URL names its server"
            );
        } else if !space_bucket::is_key(&key(folder, "")) {
            refuse!(
                Invalid,
                "the folder in --files has a part that is empty, . or .., or a control character; remove that"
            );
        }
        let bucket = Bucket::new(name, S3_RETRY_TIME).map_err(|error| Kind::Invalid.because(error))?;
        Ok(Self {
            place: BlobLocation::Bucket(bucket, name.into(), key(folder, "")),
            staging: scratch,
            server: String::new(),
            needs_check: false.into(),
        })
    }

    pub fn is_bucket(&self) -> bool {
        matches!(self.place, BlobLocation::Bucket(..))
    }

    /// Whether the folder directly holds a stored file of any space. Subfolders with a marker file do not count.
    pub fn holds_files(&self) -> bool {
        let BlobLocation::Folder(folder) = &self.place else { return false };
        let mut entries = walkdir::WalkDir::new(folder).min_depth(3).max_depth(3).into_iter().flatten();
        entries.any(|entry| entry.file_name().to_str().and_then(super::catalogue::read_name).is_some())
    }

    /// Narrows the store to the subfolder `name`, which must have a marker file.
    pub fn within(mut self, name: &str) -> Self {
        self.needs_check = true.into();
        self.staging.push(name);
        match &mut self.place {
            BlobLocation::Folder(folder) => folder.push(name),
            BlobLocation::Bucket(_, _, folder) => *folder = key(folder, name),
        }
        self
    }

    pub fn check_mark(&self) -> Result<()> {
        if self.needs_check.load(Relaxed) && self.size(MARK)?.is_none() {
            refuse!(Files, "the server's file store is not in its place: {} is missing", self.show(MARK));
        }
        self.needs_check.fetch_and(!self.is_bucket(), Relaxed);
        Ok(())
    }

    pub fn uploads(&self, space: u32) -> PathBuf {
        self.staging.join(format!("{space}/uploads"))
    }

    /// A blob's path or URL, for messages.
    pub fn show(&self, name: &str) -> String {
        match &self.place {
            BlobLocation::Folder(folder) => folder.join(name).display().to_string(),
            BlobLocation::Bucket(_, bucket, folder) => format!("s3://{bucket}/{}", key(folder, name)),
        }
    }

    pub fn size(&self, name: &str) -> Result<Option<u64>> {
        match &self.place {
            BlobLocation::Folder(folder) => {
                Ok(unless_missing(fs::metadata(folder.join(name)))?.map(|file| file.len()))
            }
            BlobLocation::Bucket(bucket, _, folder) => s3_request(bucket.size(&key(folder, name))),
        }
    }

    pub fn read(&self, name: &str, range: Range<u64>) -> Result<Option<Box<dyn Read + Send>>> {
        match &self.place {
            _ if range.is_empty() => Ok(Some(Box::new(io::empty()))),
            BlobLocation::Folder(folder) => {
                unless_missing(File::open(folder.join(name)))?.map(|file| read_range(file, range)).transpose()
            }
            BlobLocation::Bucket(bucket, _, folder) => {
                Ok(s3_request(bucket.get(&key(folder, name), Some(range)))?
                    .map(|pieces| Box::new(Download(pieces, Bytes::new())) as _))
            }
        }
    }

    /// Moves a finished upload into the store. It is durable when this returns.
    pub fn put(&self, name: &str, upload: &Path) -> Result<()> {
        self.check_mark()?;
        let file = File::open(upload).map_err(failure)?;
        match &self.place {
            BlobLocation::Folder(folder) => {
                let path = folder.join(name);
                let folder = path.parent().unwrap_or(folder);
                let put = || {
                    file.sync_data()?;
                    create_folder(folder)?;
                    fs::rename(upload, &path)?;
                    sync_folder(folder)
                };
                put().map_err(failure)
            }
            BlobLocation::Bucket(bucket, _, folder) => {
                s3_request(bucket.put(&key(folder, name), file))?;
                fs::remove_file(upload).map_err(failure)
            }
        }
    }

    pub fn put_empty(&self, name: &str) -> Result<()> {
        let upload = self.staging.join(uuid::Uuid::new_v4().to_string());
        create_folder(&self.staging)
            .and_then(|()| fs::write(&upload, ""))
            .map_err(space_store::disk::failure(&self.staging))?;
        self.put(name, &upload).inspect_err(|_| drop(fs::remove_file(&upload)))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        match &self.place {
            BlobLocation::Folder(folder) => unless_missing(fs::remove_file(folder.join(name))).map(drop),
            BlobLocation::Bucket(bucket, _, folder) => s3_request(bucket.remove(&key(folder, name))),
        }
    }

    /// Visits each of a space's blobs, with its name and modification time.
    pub fn each(&self, space: u32, mut visit: impl FnMut(&str, SystemTime) -> Result<()>) -> Result<()> {
        match &self.place {
            BlobLocation::Folder(folder) => {
                for entry in walkdir::WalkDir::new(folder.join(space.to_string())).min_depth(2).max_depth(2) {
                    let Some(entry) = unless_missing(entry.map_err(io::Error::from))? else { continue };
                    let written = entry
                        .metadata()
                        .ok()
                        .filter(fs::Metadata::is_file)
                        .and_then(|file| file.modified().ok());
                    let name = entry.path().strip_prefix(folder).ok().and_then(Path::to_str);
                    name.zip(written).map(|(name, written)| visit(name, written)).transpose()?;
                }
            }
            BlobLocation::Bucket(bucket, _, folder) => {
                let mut objects = bucket.list(&key(folder, &space.to_string())).map_err(outage)?;
                while let Some(object) = s3_request(objects.try_next())? {
                    visit(
                        object.key.strip_prefix(folder).unwrap_or_default().trim_start_matches('/'),
                        object.modified,
                    )?;
                }
            }
        }
        Ok(())
    }

    pub fn remove_space(&self, space: u32) -> Result<()> {
        if self.is_bucket() {
            self.each(space, |name, _| self.remove(name))?;
        }
        unless_missing(fs::remove_dir_all(self.staging.join(space.to_string()))).map(drop)
    }
}
