//! Serves stored files from the relay's cache. The server authorizes every request.

use super::upstream::Upstream;
use crate::staging::{Cache, Cached};
use axum::body::Body;
use axum::extract::Query;
use axum::http::header::{CONTENT_LENGTH, CONTENT_RANGE, RANGE};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use space_client::Client;
use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use tokio_util::task::AbortOnDropHandle;

type Download = AbortOnDropHandle<space_client::Result<Arc<Cached>>>;

/// Reads a file while it is still being downloaded.
struct Reader {
    source: Source,
    file: Arc<Cached>,
    /// None once the file is complete. If this reader is dropped, another reader's download takes over.
    download: Option<Download>,
    refetches: u32,
    rest: Range<u64>,
}

#[derive(Clone)]
struct Source {
    cache: Arc<Cache>,
    client: Client,
    hash: String,
}

impl Source {
    fn fetch(&self) -> (Arc<Cached>, Option<Download>) {
        let Self { cache, client, hash } = self.clone();
        let file = cache.entry("", &hash);
        let download = tokio::spawn(async move {
            let file = cache.get(crate::staging::Origin::Space(&client), "", &hash).await;
            cache.trim().await;
            file
        });
        (file, Some(AbortOnDropHandle::new(download)))
    }
}

impl Reader {
    async fn next(&mut self) -> io::Result<Vec<u8>> {
        loop {
            let (file, Range { start, end }) = (self.file.clone(), self.rest.clone());
            let read = tokio::task::spawn_blocking(move || file.read_piece(start)).await?;
            match (read, &mut self.download) {
                // The last piece is held back until the whole file has been verified and cached.
                (Ok(piece), download)
                    if !piece.is_empty() && (download.is_none() || start + (piece.len() as u64) < end) =>
                {
                    self.rest.start += piece.len() as u64;
                    return Ok(piece);
                }
                (_, Some(download)) => {
                    if let Ok(done) = tokio::time::timeout(Duration::from_millis(20), download).await {
                        (self.download, self.file) = (None, done?.map_err(io::Error::other)?);
                    }
                }
                // The pieces sent so far were verified, so reading continues at the same offset in a fresh download.
                (Err(_), None) if self.refetches < Cache::REFETCHES => {
                    self.refetches += 1;
                    (self.file, self.download) = self.source.fetch();
                }
                (read, None) => return read.and(Err(io::ErrorKind::UnexpectedEof.into())),
            }
        }
    }
}

/// Serves a file download from the cache. Returns None for a request that must be forwarded unchanged.
pub async fn serve(upstream: &Upstream, head: &Parts) -> space_client::Result<Option<Response>> {
    let hash = head
        .uri
        .path()
        .split_once("/files/")
        .filter(|(space, hash)| space.split('/').count() == 4 && space_model::id::is_hash(hash));
    let from = head.headers.get(RANGE).map_or(Some(0), |range| {
        range.to_str().ok()?.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()
    });
    let query = Query::<HashMap<String, String>>::try_from_uri(&head.uri)
        .ok()
        .filter(|query| query.keys().all(|name| name == "lease"));
    let (Some((_, hash)), Some(from), Some(query), &Method::GET) = (hash, from, query, &head.method) else {
        return Ok(None);
    };

    let mut headers = upstream.headers(head);
    headers.insert(RANGE, HeaderValue::from_static("bytes=0-0"));
    let probe = upstream.forward(head, headers, None).await?;
    let size = probe
        .headers()
        .get(CONTENT_RANGE)
        .and_then(|range| range.to_str().ok()?.rsplit('/').next()?.parse::<u64>().ok());
    let Some(size) = size.filter(|size| probe.status() == StatusCode::PARTIAL_CONTENT && from < *size) else {
        return Ok(None);
    };
    probe.bytes().await.ok();

    let client = query
        .get("lease")
        .into_iter()
        .fold(upstream.client.on_behalf_of(&head.headers), |client, lease| client.for_lease(lease));
    let source = Source { cache: upstream.cache.clone(), client, hash: hash.into() };
    let (file, download) = source.fetch();
    let mut reader = Reader { source, file, download, refetches: 0, rest: from..size };
    // A cache that cannot be written is bypassed.
    let Ok(first) =
        reader.next().await.inspect_err(|error| tracing::warn!("the relay passes a file on: {error}"))
    else {
        return Ok(None);
    };
    let rest = stream::try_unfold(reader, async |mut reader| {
        if reader.rest.is_empty() { Ok(None) } else { reader.next().await.map(|piece| Some((piece, reader))) }
    });
    let body = Body::from_stream(stream::iter([Ok(first)]).chain(rest));
    let (length, range) = (
        (CONTENT_LENGTH, (size - from).to_string()),
        (CONTENT_RANGE, format!("bytes {from}-{}/{size}", size - 1)),
    );
    Ok(Some(match from {
        0 => ([length], body).into_response(),
        _ => (StatusCode::PARTIAL_CONTENT, [length, range], body).into_response(),
    }))
}
