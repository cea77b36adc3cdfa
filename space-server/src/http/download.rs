//! Sends a file or an output, whole or as one byte range.

use super::render::add_header;
use super::{RequestContext, blocking};
use crate::files::{Stored, read_range};
use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::RANGE;
use axum::response::{IntoResponse, Response};
use space_core::error::{Kind, Result, refuse};
use space_model::job::Content;
use std::fs::File;
use std::io::Read;
use std::ops::Range;

const PIECE: u64 = 512 << 10;

pub enum Bytes {
    Inline(bytes::Bytes),
    Upload(File),
    Stored(Stored),
}

pub async fn content(context: &RequestContext, content: Content) -> Result<Response> {
    let files = context.space()?.files.clone();
    let bytes = match content.hash {
        Some(hash) => Bytes::Stored(blocking(move || files.open(&hash)).await?),
        None => Bytes::Inline(content.data.unwrap_or_default()),
    };
    let mut response = respond(context, bytes).await?;
    if content.dropped > 0 {
        add_header(&mut response, "dropped-bytes", &content.dropped.to_string());
    }
    Ok(response)
}

/// Parses a `Range` header. Anything but a single byte range is ignored, as RFC 9110 allows.
fn wanted(header: &str, size: u64) -> Option<Range<u64>> {
    match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", last) => Some(size.saturating_sub(last.parse().ok()?)..size),
        (first, "") => Some(first.parse().ok()?..size),
        (first, last) => Some(first.parse().ok()?..last.parse::<u64>().ok()?.saturating_add(1).min(size)),
    }
}

pub async fn respond(context: &RequestContext, bytes: Bytes) -> Result<Response> {
    let size = match &bytes {
        Bytes::Inline(data) => data.len() as u64,
        Bytes::Stored(file) => file.size,
        Bytes::Upload(file) => file.metadata().map_err(|error| Kind::Files.because(error.to_string()))?.len(),
    };
    let part = context.header(RANGE).and_then(|header| wanted(header, size));
    if part.as_ref().is_some_and(Range::is_empty) {
        refuse!(BadRange, "the range lies outside the {size} bytes that there are");
    }
    let from = context.get::<u64>("offset")?.unwrap_or(0).min(size);
    let range =
        part.clone().unwrap_or(from..from.saturating_add(context.get("length")?.unwrap_or(size)).min(size));
    let body = match bytes {
        Bytes::Inline(data) => Body::from(data.slice(range.start as usize..range.end as usize)),
        Bytes::Upload(file) => stream(read_range(file, range.clone())?),
        Bytes::Stored(file) => {
            let range = range.clone();
            stream(blocking(move || read_stored(&file, range)).await?)
        }
    };
    let headers = [("content-type", "application/octet-stream"), ("accept-ranges", "bytes")];
    let mut response =
        (if part.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK }, headers, body)
            .into_response();
    add_header(&mut response, "content-length", &(range.end - range.start).to_string());
    let name = context.text("path").and_then(|path| path.rsplit('/').next()).or(context.text("hash"));
    super::render::attach(&mut response, name.unwrap_or("output.txt"));
    if part.is_some() {
        add_header(
            &mut response,
            "content-range",
            &format!("bytes {}-{}/{size}", range.start, range.end - 1),
        );
    }
    Ok(response)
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
    Ok(Box::new(std::io::Cursor::new(piece).chain(source)))
}

fn stream(source: Box<dyn Read + Send>) -> Body {
    Body::from_stream(futures_util::stream::try_unfold(source, async |mut source| {
        let read = move || {
            let mut piece = Vec::with_capacity(PIECE as usize);
            source.by_ref().take(PIECE).read_to_end(&mut piece)?;
            Ok::<_, std::io::Error>((!piece.is_empty()).then_some((piece, source)))
        };
        tokio::task::spawn_blocking(read).await?
    }))
}
