//! Uploads and downloads of the file store.

use super::download::{self, Bytes};
use super::{Asked, blocking, render};
use crate::error::{Result, refuse};
use crate::files::{Files, Upload, stored_inputs};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use space_model::job::{Content, JobResult};
use space_model::limits;
use space_model::spec::JobSpec;
use space_model::wire::{Hashes, Received};
use std::collections::BTreeSet;

/// Writes pieces to an upload on a thread of its own, while the next ones arrive.
async fn receive(
    asked: &Asked,
    mut pieces: impl Stream<Item = Result<bytes::Bytes>> + Unpin,
    finishes: bool,
) -> Result<Upload> {
    let (files, name, offset) =
        (asked.space()?.files.clone(), asked.get("upload")?, asked.get("offset")?.unwrap_or(0));
    let (sender, mut receiver) = tokio::sync::mpsc::channel::<bytes::Bytes>(8);
    let writing = blocking(move || {
        let mut upload = files.upload(name, offset, finishes)?;
        std::iter::from_fn(|| receiver.blocking_recv()).try_for_each(|piece| upload.write(&piece))?;
        Ok(upload)
    });
    let reading = async move {
        while let Some(piece) = pieces.next().await {
            if sender.send(piece?).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    Ok(tokio::try_join!(writing, reading)?.0)
}

/// Keeps a small body to be packed with a result, and stores a large one as a file.
pub async fn receive_content(asked: &Asked) -> Result<Content> {
    let (mut pieces, mut start) = (asked.stream().fuse(), Vec::new());
    while start.len() <= limits::INLINE_BYTES {
        match pieces.next().await {
            Some(piece) => start.extend_from_slice(&piece?),
            None => return Ok(Content::inline(start)),
        }
    }
    let upload = receive(asked, futures_util::stream::iter([Ok(start.into())]).chain(pieces), true).await?;
    let stored = blocking(|| upload.finish()).await?;
    asked.hold_files(stored.hash.as_bytes());
    Ok(Content::stored(stored.hash, stored.size))
}

pub async fn store(asked: Asked) -> Result<Response> {
    let upload = receive(&asked, asked.stream(), true).await?;
    let stored = blocking(|| upload.finish()).await?;
    match asked.wants_json() {
        true => render::json(StatusCode::CREATED, &stored),
        false => Ok((StatusCode::CREATED, format!("{}\n", stored.hash)).into_response()),
    }
}

pub async fn append(asked: Asked) -> Result<Response> {
    let size = receive(&asked, asked.stream(), false).await?.size();
    render::message(&asked, StatusCode::OK, "Received", &Received { size })
}

pub async fn received(asked: Asked) -> Result<Response> {
    let (files, name) = (asked.space()?.files.clone(), asked.text("upload").unwrap_or_default().to_owned());
    let size = blocking(move || files.received(&name)).await?;
    render::message(&asked, StatusCode::OK, "Received", &Received { size })
}

pub async fn get(asked: Asked) -> Result<Response> {
    let (files, hash) = (asked.space()?.files.clone(), asked.text("hash").unwrap_or_default().to_owned());
    download::respond(&asked, Bytes::File(blocking(move || files.open(&hash)).await?)).await
}

/// Those of the hashes for which `find` finds no file.
async fn lacking(
    asked: &Asked,
    hashes: Vec<String>,
    find: fn(&Files, &str) -> Result<Option<u64>>,
) -> Result<Vec<String>> {
    let (files, hashes) = (asked.space()?.files.clone(), hashes.into_iter().collect::<BTreeSet<_>>());
    if hashes.is_empty() {
        return Ok(Vec::new());
    }
    blocking(move || {
        hashes
            .into_iter()
            .filter_map(|hash| find(&files, &hash).map(|size| size.is_none().then_some(hash)).transpose())
            .collect()
    })
    .await
}

pub async fn missing(mut asked: Asked) -> Result<Response> {
    let Hashes { hashes } = asked.json().await?;
    render::json(StatusCode::OK, &Hashes { hashes: lacking(&asked, hashes, Files::pin).await? })
}

pub async fn check_stored(asked: &Asked, hashes: Vec<String>) -> Result<()> {
    match lacking(asked, hashes, Files::size).await?.first() {
        Some(hash) => {
            refuse!(Invalid, "there is no file {hash} in this space; upload it first with POST /files")
        }
        None => Ok(()),
    }
}

/// Refuses jobs whose stored inputs are not all there, those in folders included.
pub fn check_inputs<'a>(
    asked: &'a Asked,
    specs: impl Iterator<Item = &'a JobSpec>,
    values: impl IntoIterator<Item = &'a String>,
) -> impl Future<Output = Result<()>> + 'a {
    let needed = stored_inputs(specs, values);
    async move {
        let mut hashes: Vec<String> = needed.iter().map(|file| file.hash.clone()).collect();
        if needed.iter().any(|file| file.is_tree) {
            let files = asked.space()?.files.clone();
            hashes = blocking(move || files.with_members(needed)).await?;
            asked.hold_files(hashes.join(" ").as_bytes());
        }
        check_stored(asked, hashes).await
    }
}

/// A job turns DONE only once its outputs are safely stored.
pub async fn check_result(asked: &Asked, result: &JobResult) -> Result<()> {
    result.check()?;
    let hashes = result.contents().filter_map(|content| content.hash.clone()).collect();
    check_stored(asked, hashes).await
}
