//! Uploads and downloads files. Transfers stream in constant memory, are verified by hash, detect stalls, and resume.

use crate::transport::{Call, GRACE, POLL};
use crate::{Client, Error, Result};
use bytes::Bytes;
use futures_util::TryStreamExt;
use reqwest::Method;
use reqwest::header::RANGE;
use sha2::{Digest, Sha256};
use space_model::id::Id;
use space_model::job::{Content, Status};
use space_model::wire::{Data, DataList, Hashes, Received, StoredFile, live_upload};
use std::io::SeekFrom;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWrite, AsyncWriteExt};

const PIECE: usize = 512 << 10;
/// A transfer that moves no byte for this long is started again.
const STALL: Duration = POLL;
const BYTES: &str = "application/octet-stream";

/// One of a job's two output streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

impl Stream {
    /// `stdout` or `stderr`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

/// A piece of what a job has written so far.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LiveOutput {
    /// Empty if nothing new has arrived.
    pub bytes: Bytes,
    /// The attempt that wrote it. Each starts its output anew.
    pub attempt: u32,
    /// The job's Status.
    pub status: Status,
}

fn local(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::Local(format!("cannot read {}: {error}", path.display()))
}

fn unwritable(error: std::io::Error) -> Error {
    Error::Local(format!("cannot write the download: {error}"))
}

/// The SHA-256 and size of a file on this machine.
pub async fn hash_file(path: &Path) -> Result<StoredFile> {
    let owned = path.to_owned();
    let hash = move || {
        let mut hash = Sha256::new();
        let size = std::io::copy(
            &mut std::io::BufReader::with_capacity(128 << 10, std::fs::File::open(owned)?),
            &mut hash,
        )?;
        let hash = format!("{:x}", hash.finalize());
        Ok(message!(StoredFile { hash, size }))
    };
    tokio::task::spawn_blocking(hash).await.unwrap_or_else(|error| Err(error.into())).map_err(local(path))
}

fn check_uploaded_hash(sent: &str, stored: StoredFile, what: impl std::fmt::Display) -> Result<StoredFile> {
    if stored.hash != sent {
        return Err(Error::BadReply(format!(
            "{what} changed while it was sent, or was damaged on the way; send it again"
        )));
    }
    Ok(stored)
}

impl Client {
    /// Stores a file unless the server has it. Its hash is the source for [`crate::JobSpec::input`].
    pub async fn put_file(&self, path: impl AsRef<Path>) -> Result<StoredFile> {
        let file = hash_file(path.as_ref()).await?;
        if self.missing_files(vec![file.hash.clone()]).await?.is_empty() {
            return Ok(file);
        }
        self.upload(path.as_ref(), Some(&file.hash)).await
    }

    /// Stores bytes that are in memory.
    pub async fn put_bytes(&self, bytes: impl Into<Bytes>) -> Result<StoredFile> {
        let bytes = bytes.into();
        let hash = format!("{:x}", Sha256::digest(&bytes));
        check_uploaded_hash(
            &hash,
            self.ask(Call::post(&["files"]).with("lease", self.lease.as_ref()).body(BYTES, bytes)).await?,
            "the data",
        )
    }

    /// Returns the hashes of the files that the server does not have.
    pub async fn missing_files(&self, hashes: Vec<String>) -> Result<Vec<String>> {
        let mut missing = Vec::new();
        for hashes in hashes.chunks(10_000).map(Vec::from) {
            missing.extend(
                self.ask::<Hashes>(Call::post(&["missing-files"]).json(&message!(Hashes { hashes }))?)
                    .await?
                    .hashes,
            );
        }
        Ok(missing)
    }

    /// Sends a file without asking whether the server has it. A `hash` that is known saves
    /// reading the file twice, and lets a later run of the program resume the upload.
    pub async fn upload(&self, path: &Path, hash: Option<&str>) -> Result<StoredFile> {
        let size = tokio::fs::metadata(path).await.map_err(local(path))?.len();
        let hashing = async {
            if let Some(hash) = hash { Ok(hash.into()) } else { hash_file(path).await.map(|file| file.hash) }
        };
        let sending = async {
            if size <= PIECE as u64 {
                return self.put_bytes(tokio::fs::read(path).await.map_err(local(path))?).await;
            }
            self.send_resuming(
                path,
                size,
                &hash.map_or_else(|| uuid::Uuid::new_v4().to_string(), String::from),
            )
            .await
        };
        let (hash, stored): (String, _) = tokio::try_join!(hashing, sending)?;
        check_uploaded_hash(&hash, stored, path.display())
    }

    async fn send_resuming(&self, path: &Path, size: u64, name: &str) -> Result<StoredFile> {
        let (mut retrier, mut furthest) = (self.retrier(false), 0);
        loop {
            let offset = self.ask::<Received>(Call::get(&["uploads", name])).await?.size.min(size);
            if offset > furthest {
                furthest = offset;
                retrier.progressed();
            }
            match self.send_from(path, offset..size, name).await {
                // Another sender of the same file has finished this upload meanwhile.
                Err(error) if error.status() == Some(409) => {}
                Err(error) => retrier.after(error).await?,
                stored => return stored,
            }
        }
    }

    async fn send_from(&self, path: &Path, range: std::ops::Range<u64>, name: &str) -> Result<StoredFile> {
        let mut file = tokio::fs::File::open(path).await.map_err(local(path))?;
        file.seek(SeekFrom::Start(range.start)).await.map_err(local(path))?;
        let position = Arc::new(AtomicU64::new(range.start));
        let counter = position.clone();
        let pieces = tokio_util::io::ReaderStream::with_capacity(file.take(range.end - range.start), PIECE);
        let body = reqwest::Body::wrap_stream(
            pieces.inspect_ok(move |piece| _ = counter.fetch_add(piece.len() as u64, Ordering::Relaxed)),
        );
        let call = Call::post(&["files"])
            .with("lease", self.lease.as_ref())
            .with("upload", Some(name))
            .with("offset", Some(range.start));
        let mut sending = std::pin::pin!(async {
            self.finish(self.open(self.request(&call).body(body)).await?).await?.parse()
        });
        loop {
            let before = position.load(Ordering::Relaxed);
            // After the last byte the server writes the file to its disk, which takes its time.
            match tokio::time::timeout(if before == range.end { 5 * GRACE } else { STALL }, &mut sending)
                .await
            {
                Ok(stored) => return stored,
                Err(elapsed) if position.load(Ordering::Relaxed) == before => {
                    return Err(self.unreachable(&elapsed));
                }
                Err(_) => {}
            }
        }
    }

    /// Writes a stored file to `sink`, and fails at its end if the bytes do not match the hash.
    pub async fn download(&self, hash: &str, sink: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
        let (mut retrier, mut digest, mut received) = (self.retrier(false), Sha256::new(), 0);
        loop {
            let before = received;
            match self.receive_from(hash, &mut received, &mut digest, sink).await {
                Ok(()) => break,
                // The connection broke just after the last byte, so nothing is left to fetch.
                Err(error) if error.status() == Some(416) => break,
                Err(error) => {
                    if received > before {
                        retrier.progressed();
                    }
                    retrier.after(error).await?;
                }
            }
        }
        sink.flush().await.map_err(unwritable)?;
        if format!("{:x}", digest.finalize()) != hash {
            return Err(Error::BadReply(format!(
                "the bytes of file {hash} do not match its hash; it is damaged on the server or on the way"
            )));
        }
        Ok(())
    }

    async fn receive_from(
        &self,
        hash: &str,
        received: &mut u64,
        digest: &mut Sha256,
        sink: &mut (impl AsyncWrite + Unpin),
    ) -> Result<()> {
        let mut request = self.request(&Call::get(&["files", hash]).with("lease", self.lease.as_ref()));
        if *received > 0 {
            request = request.header(RANGE, format!("bytes={received}-"));
        }
        let stalled = |elapsed| self.unreachable(&elapsed);
        let mut response = tokio::time::timeout(STALL, self.open(request)).await.map_err(stalled)??;
        // A proxy may ignore the range.
        let mut skip = if response.status() == 206 { 0 } else { *received };
        while let Some(mut piece) = tokio::time::timeout(STALL, self.abort_if_unresponsive(response.chunk()))
            .await
            .map_err(stalled)?
            .map_err(|error| self.unreachable(&error))?
        {
            skip -= piece.split_to(skip.min(piece.len() as u64) as usize).len() as u64;
            sink.write_all(&piece).await.map_err(unwritable)?;
            digest.update(&piece);
            *received += piece.len() as u64;
        }
        Ok(())
    }

    /// Writes a backup of all the server's spaces to `sink`.
    pub async fn backup(&self, sink: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
        let (mut retrier, stalled) = (self.retrier(false), |elapsed| self.unreachable(&elapsed));
        let mut response = loop {
            match tokio::time::timeout(GRACE, self.open(self.request(&Call::get(&["", "backup"]))))
                .await
                .map_err(stalled)?
            {
                Ok(response) => break response,
                Err(error) => retrier.after(error).await?,
            }
        };
        while let Some(piece) = tokio::time::timeout(GRACE, self.abort_if_unresponsive(response.chunk()))
            .await
            .map_err(stalled)?
            .map_err(|error| self.unreachable(&error))?
        {
            sink.write_all(&piece).await.map_err(unwritable)?;
        }
        sink.flush().await.map_err(unwritable)
    }

    /// Writes a job's output or file to `sink`. An absent one is empty.
    pub async fn copy(&self, content: Option<&Content>, sink: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
        match content.map(|content| (&content.hash, &content.data)) {
            Some((Some(hash), _)) => self.download(hash, sink).await,
            Some((None, Some(data))) => sink.write_all(data).await.map_err(unwritable),
            _ => Ok(()),
        }
    }

    /// A job's output or file, read into memory. An absent one is empty.
    pub async fn bytes(&self, content: Option<&Content>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy(content, &mut bytes).await?;
        Ok(bytes)
    }

    /// Up to a megabyte of a job's output from `offset` on, also while the job runs.
    pub async fn live_output(&self, id: impl Into<Id>, stream: Stream, offset: u64) -> Result<LiveOutput> {
        let call = Call::get(&["jobs", &id.into().to_string(), stream.name()])
            .with("offset", Some(offset))
            .with("length", Some(1 << 20));
        let answer = self.send(call).await?;
        match (
            answer.header("job-attempt").and_then(|text| text.parse().ok()),
            answer.header("job-status").and_then(|text| text.parse().ok()),
        ) {
            (Some(attempt), Some(status)) => Ok(LiveOutput { bytes: answer.body, attempt, status }),
            _ => Err(Error::BadReply("the reply does not say which attempt wrote the output".into())),
        }
    }

    /// For takers: appends to a running job's live output, and returns how many bytes the server has.
    pub async fn send_live_output(
        &self,
        lease: &str,
        stream: Stream,
        offset: u64,
        bytes: Bytes,
    ) -> Result<u64> {
        let path = ["uploads", &live_upload(lease, stream.name())];
        let received: Received = match self
            .ask(
                Call::new(Method::PUT, &path)
                    .with("lease", Some(lease))
                    .with("offset", Some(offset))
                    .body(BYTES, bytes),
            )
            .await
        {
            Err(error) if error.status() == Some(409) => self.ask(Call::get(&path)).await?,
            received => received?,
        };
        Ok(received.size)
    }

    /// Turns finished jobs' results into an input source, without downloading them. For one job, this is its file or folder at
    /// `path`, or without `path` all its files plus `stdout` and `stderr`. For several jobs, it is a folder with one such entry
    /// per job index.
    pub async fn source_of(&self, id: impl Into<Id>, path: Option<&str>) -> Result<Data> {
        self.ask(Call::post(&["batches", &id.into().to_string(), "source"]).with("path", path)).await
    }

    /// Gives a stored file or folder a name, replacing any data with that name.
    pub async fn keep_data(&self, data: &Data) -> Result<()> {
        space_model::id::check_plain_name("data's name", &data.name)?;
        self.send(Call::new(Method::PUT, &["data", &data.name]).keyed().json(data)?).await.map(drop)
    }

    /// Looks up named data.
    pub async fn data(&self, name: &str) -> Result<Data> {
        space_model::id::check_plain_name("data's name", name)?;
        self.ask(Call::get(&["data", name])).await
    }

    /// Lists all named data.
    pub async fn data_list(&self) -> Result<Vec<Data>> {
        self.ask(Call::get(&["data"])).await.map(|list: DataList| list.data)
    }

    /// Forgets a name.
    pub async fn remove_data(&self, name: &str) -> Result<()> {
        space_model::id::check_plain_name("data's name", name)?;
        self.send(Call::new(Method::DELETE, &["data", name]).keyed()).await.map(drop)
    }

    /// Has sites send the files that they keep, or make them again. Returns how many are on their way.
    pub async fn want_files(&self, hashes: &[String]) -> Result<u64> {
        let mut coming = 0;
        for hashes in hashes.chunks(space_model::limits::PAGE_ITEMS).map(Vec::from) {
            coming += self
                .ask::<Hashes>(Call::post(&["wanted-files"]).json(&message!(Hashes { hashes }))?)
                .await?
                .hashes
                .len() as u64;
        }
        Ok(coming)
    }
}
