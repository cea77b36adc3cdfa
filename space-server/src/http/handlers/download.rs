//! Sends a file or an output, whole or as one byte range.

use crate::http::parameters::{FIRST_BYTE, LENGTH};
use crate::http::render::{self, add_header};
use crate::http::request::HttpRequest;
use crate::service::{Chunks, Download};
use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::RANGE;
use axum::response::{IntoResponse, Response};
use space_core::error::{Result, refuse};
use std::ops::Range;

/// Parses a `Range` header. Anything but a single byte range is ignored, as RFC 9110 allows.
fn wanted(header: &str, size: u64) -> Option<Range<u64>> {
    match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", last) => Some(size.saturating_sub(last.parse().ok()?)..size),
        (first, "") => Some(first.parse().ok()?..size),
        (first, last) => Some(first.parse().ok()?..last.parse::<u64>().ok()?.saturating_add(1).min(size)),
    }
}

/// `name` is what a browser saves the file as.
pub async fn respond(request: &HttpRequest, download: Download, name: &str) -> Result<Response> {
    let (size, dropped) = (download.size, download.dropped);
    let part = request.header(RANGE).and_then(|header| wanted(header, size));
    if part.as_ref().is_some_and(Range::is_empty) {
        refuse!(BadRange, "the range lies outside the {size} bytes that there are");
    }
    let from = request.get::<u64>(FIRST_BYTE)?.unwrap_or(0).min(size);
    let range =
        part.clone().unwrap_or(from..from.saturating_add(request.get(LENGTH)?.unwrap_or(size)).min(size));
    let body = match download.read(range.clone()).await? {
        Chunks::Whole(bytes) => Body::from(bytes),
        Chunks::Stream(chunks) => Body::from_stream(chunks),
    };
    let mut response =
        ([("content-type", "application/octet-stream"), ("accept-ranges", "bytes")], body).into_response();
    add_header(&mut response, "content-length", &(range.end - range.start).to_string());
    render::attach(&mut response, name);
    if part.is_some() {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
        add_header(
            &mut response,
            "content-range",
            &format!("bytes {}-{}/{size}", range.start, range.end - 1),
        );
    }
    if dropped > 0 {
        add_header(&mut response, "dropped-bytes", &dropped.to_string());
    }
    Ok(response)
}
