//! Opens stored files and outputs for those who may read them, and reads any range of their bytes.

use super::admission::Authorized;
use super::input::lease_token;
use super::permission::can;
use crate::blobs::{Files, Stored, check_hash, is_granted, no_file, read_range, stored_inputs};
use crate::blocking::blocking;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use space_core::error::{Kind, Result, refuse};
use space_core::state_machine::{GetLeasedJob, LeasedJob};
use space_model::job::Content;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

const PIECE: u64 = 512 << 10;

enum Source {
    Inline(Bytes),
    Upload(File),
    Stored(Stored),
}

/// A file or an output that is ready to be read.
pub struct Download {
    source: Source,
    pub size: u64,
    /// How many more bytes the job wrote than its taker kept.
    pub dropped: u64,
}

pub enum Chunks {
    Whole(Bytes),
    Stream(BoxStream<'static, io::Result<Vec<u8>>>),
}

impl Download {
    fn inline(data: Bytes) -> Self {
        Self { size: data.len() as u64, source: Source::Inline(data), dropped: 0 }
    }

    fn stored(file: Stored) -> Self {
        Self { size: file.size, source: Source::Stored(file), dropped: 0 }
    }

    pub(super) fn of_upload(file: Option<File>) -> Result<Self> {
        let Some(file) = file else { return Ok(Self::inline(Bytes::new())) };
        let size = file.metadata().map_err(|error| Kind::Files.because(error.to_string()))?.len();
        Ok(Self { source: Source::Upload(file), size, dropped: 0 })
    }

    pub(super) async fn of_content(files: Arc<Files>, content: Content) -> Result<Self> {
        let download = match content.hash {
            Some(hash) => Self::stored(blocking(move || files.open(&hash)).await?),
            None => Self::inline(content.data.unwrap_or_default()),
        };
        Ok(Self { dropped: content.dropped, ..download })
    }

    pub(super) async fn whole(self) -> Result<Bytes> {
        match self.read(0..u64::MAX).await? {
            Chunks::Whole(bytes) => Ok(bytes),
            Chunks::Stream(chunks) => chunks
                .try_concat()
                .await
                .map(Bytes::from)
                .map_err(|error| Kind::Files.because(error.to_string())),
        }
    }

    /// Reads as much of this range as exists.
    pub async fn read(self, range: Range<u64>) -> Result<Chunks> {
        let end = range.end.min(self.size);
        let range = range.start.min(end)..end;
        Ok(match self.source {
            Source::Inline(data) => Chunks::Whole(data.slice(range.start as usize..range.end as usize)),
            Source::Upload(file) => stream(read_range(file, range)?),
            Source::Stored(file) => stream(blocking(move || read_stored(&file, range)).await?),
        })
    }
}

/// Reads the first chunk before the reply begins. A body that ends early looks like a broken connection, so the client would
/// resume a truncated file for ever. This way, it gets an error when it resumes at the point of truncation.
fn read_stored(file: &Stored, range: Range<u64>) -> Result<Box<dyn Read + Send>> {
    let expected = PIECE.min(range.end - range.start);
    let (mut source, mut piece) = (file.read(range)?, Vec::with_capacity(expected as usize));
    if let Err(error) = source.by_ref().take(expected).read_to_end(&mut piece) {
        refuse!(Unavailable, "the server cannot read this file: {error}");
    } else if (piece.len() as u64) < expected {
        refuse!(Files, "this file is damaged on the server: it has less than its {} bytes", file.size);
    }
    Ok(Box::new(io::Cursor::new(piece).chain(source)))
}

fn stream(source: Box<dyn Read + Send>) -> Chunks {
    Chunks::Stream(
        futures_util::stream::try_unfold(source, async |mut source| {
            let read = move || {
                let mut piece = Vec::with_capacity(PIECE as usize);
                source.by_ref().take(PIECE).read_to_end(&mut piece)?;
                Ok::<_, io::Error>((!piece.is_empty()).then_some((piece, source)))
            };
            tokio::task::spawn_blocking(read).await?
        })
        .boxed(),
    )
}

impl Authorized<can::Download> {
    /// For the taker role: the owner of the leased job, if this file is one of its inputs.
    async fn owner_of_input(&self, hash: String, lease: Option<&str>) -> Result<String> {
        let Some(lease) = lease else {
            refuse!(
                Forbidden,
                "the taker role reads only the inputs of a job that it holds; add ?lease= with that job's lease"
            );
        };
        let (LeasedJob { owner, spec }, space) =
            (self.ask(GetLeasedJob(lease_token(lease)?)).await?, self.space()?);
        blocking(move || {
            let mut inputs = stored_inputs(std::iter::once(&spec), []).into_iter();
            match inputs
                .try_fold(false, |found, input| space.files.is_among(&hash, &input).map(|is| found || is))?
            {
                true => Ok(owner),
                false => Err(no_file(&hash)),
            }
        })
        .await
    }

    /// Opens a file, if it is stored and the caller may use it. For the taker role, the job's `owner` must be able to.
    async fn open_file(&self, hash: String, owner: Option<String>) -> Result<Download> {
        let (space, may_use) = (self.space()?, self.may_use()?);
        self.blocking(move |service| {
            let is_allowed = match owner {
                Some(owner) => {
                    space.sharing().is_some()
                        || is_granted(&*service.registry.database.space(space.number), &hash, &owner)?
                }
                None => may_use(&hash)?,
            };
            if is_allowed { space.files.open(&hash).map(Download::stored) } else { Err(no_file(&hash)) }
        })
        .await
    }

    /// Opens a stored file, after waiting for it if a site keeps it. A taker must give the lease of a job that has it as an input.
    pub async fn get_file(&self, hash: String, lease: Option<&str>) -> Result<Download> {
        check_hash(&hash)?;
        let owner =
            if self.caller.is_taker() { Some(self.owner_of_input(hash.clone(), lease).await?) } else { None };
        match self.open_file(hash.clone(), owner.clone()).await {
            Err(error) if error.kind == Kind::NotFound => {
                self.await_files(vec![hash.clone()], owner.clone()).await?;
                self.open_file(hash, owner).await
            }
            opened => opened,
        }
    }
}
