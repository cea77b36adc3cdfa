//! Receives files into the file store, within the sender's quota.

use super::admission::{Admission, Authorized};
use super::permission::can;
use crate::blobs::{Allowance, Files, Upload};
use crate::blocking::blocking;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use space_core::error::Result;
use space_core::state_machine::{GetLeasedJob, GetUsage};
use space_core::tuples::Token;
use space_model::job::Content;
use space_model::limits;
use space_model::wire::{Hashes, Received, StoredFile};

#[derive(Default)]
pub struct UploadOptions<'a> {
    /// A name of the sender's choice, under which the upload can resume.
    pub name: Option<String>,
    /// Where in the upload these bytes start.
    pub offset: u64,
    /// The lease of the running job that the file is an output of.
    pub lease: Option<&'a str>,
}

impl Admission {
    /// How many bytes the caller may store. Job outputs may exceed the owner's quota: the owner's own taker may store up to
    /// twice the quota, and a site's taker is limited only if the site has a quota itself.
    async fn allowance(&self, lease: Option<&str>) -> Result<Option<Allowance>> {
        let Some(most) = self.caller.quota(&self.service.registry.quotas()).bytes else { return Ok(None) };
        let is_output = match lease.and_then(Token::parse) {
            Some(token) => self.ask(GetLeasedJob(token)).await.is_ok(),
            None => false,
        };
        let user = self.caller.user.clone();
        let stored = self.ask(GetUsage(user.to_string())).await?.bytes;
        Ok(Some(Allowance { user, most: most.saturating_mul(1 + u64::from(is_output)), stored }))
    }

    /// Writes chunks to an upload while the next ones arrive. No thread is blocked by a slow sender.
    async fn receive(
        &self,
        options: UploadOptions<'_>,
        pieces: impl Stream<Item = Result<Bytes>> + Unpin,
        finishes: bool,
    ) -> Result<Upload> {
        let (UploadOptions { name, offset, lease }, files) = (options, self.space()?.files.clone());
        let (sender, mut receiver) = tokio::sync::mpsc::channel::<Bytes>(8);
        let (user, allowance) = (self.caller.user.clone(), self.allowance(lease).await?);
        let writing = async move {
            let mut upload = blocking(move || files.upload(&user, name, offset, finishes)).await?;
            upload.allowance = allowance;
            while let Some(first) = receiver.recv().await {
                (upload, receiver) = blocking(move || {
                    let arrived = std::iter::from_fn(|| receiver.try_recv().ok());
                    std::iter::once(first).chain(arrived).try_for_each(|piece| upload.write(&piece))?;
                    Ok((upload, receiver))
                })
                .await?;
            }
            Ok(upload)
        };
        let reading = async move {
            let mut pieces = pieces;
            while let Some(piece) = pieces.next().await {
                if sender.send(piece?).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        // What has arrived is written even if the rest never does, so that the upload can resume.
        let (upload, read) = tokio::join!(writing, reading);
        upload.and_then(|upload| read.map(|()| upload))
    }

    async fn receive_file(
        &self,
        options: UploadOptions<'_>,
        pieces: impl Stream<Item = Result<Bytes>> + Unpin,
    ) -> Result<StoredFile> {
        let upload = self.receive(options, pieces, true).await?;
        let most = upload.allowance.as_ref().map(|allowance| allowance.most);
        self.keep(blocking(|| upload.finish()).await?, most).await
    }

    /// Returns a small output inline, to be stored with a result, and stores a large one as a file.
    pub(super) async fn receive_content(
        &self,
        lease: &str,
        pieces: impl Stream<Item = Result<Bytes>> + Unpin,
    ) -> Result<Content> {
        let (mut pieces, mut start) = (pieces.fuse(), Vec::new());
        while start.len() <= limits::INLINE_BYTES {
            match pieces.next().await {
                Some(piece) => start.extend_from_slice(&piece?),
                None => return Ok(Content::inline(start)),
            }
        }
        let pieces = futures_util::stream::iter([Ok(start.into())]).chain(pieces);
        let stored = self
            .receive_file(UploadOptions { lease: Some(lease), ..UploadOptions::default() }, pieces)
            .await?;
        Ok(Content::stored(stored.hash, stored.size))
    }
}

impl Authorized<can::Upload> {
    /// Stores a file under its SHA-256. With a name and an offset, the bytes are the end of an unfinished upload.
    pub async fn put_file(
        &self,
        options: UploadOptions<'_>,
        bytes: impl Stream<Item = Result<Bytes>> + Unpin,
    ) -> Result<StoredFile> {
        self.receive_file(options, bytes).await
    }

    /// Adds to an unfinished upload.
    pub async fn append(
        &self,
        options: UploadOptions<'_>,
        bytes: impl Stream<Item = Result<Bytes>> + Unpin,
    ) -> Result<Received> {
        Ok(Received { size: self.receive(options, bytes, false).await?.size() })
    }

    /// How much of the upload of this name has arrived.
    pub async fn received(&self, name: String) -> Result<Received> {
        let (files, user) = (self.space()?.files.clone(), self.caller.user.clone());
        blocking(move || Ok(Received { size: files.received(&user, &name)? })).await
    }

    /// Returns those of the files that the caller must upload. The others are pinned, so that they stay until they are used.
    pub async fn missing_files(&self, Hashes { hashes }: Hashes) -> Result<Hashes> {
        let sizes = self.sizes(hashes, Files::pin).await?.into_iter();
        Ok(Hashes { hashes: sizes.filter(|(_, size)| size.is_none()).map(|(hash, _)| hash).collect() })
    }
}
