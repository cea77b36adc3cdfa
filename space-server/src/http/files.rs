//! Handles uploads to and downloads from the file store.

use super::download::{self, Bytes};
use super::{RequestContext, blocking, leases, render};
use crate::files::{Allowance, Files, Upload, check_hash, is_granted, no_file, stored_inputs};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use space_core::error::{Result, refuse};
use space_core::jobs::LargeInput;
use space_core::state_machine::*;
use space_model::job::{Content, JobResult};
use space_model::limits;
use space_model::spec::JobSpec;
use space_model::spec::Page;
use space_model::wire::{ADMIN, Hashes, Received, StoredFile};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// The most large inputs of a batch that are considered when takers are compared.
const LARGE_INPUTS: usize = 16;

/// How many bytes the caller may store. Job outputs may exceed the owner's quota: the owner's own taker may store up to twice the
/// quota, and a site's taker is limited only if the site has a quota itself.
async fn allowance(context: &RequestContext) -> Result<Option<Allowance>> {
    let user = context.caller.user.clone();
    let Some(most) = context.caller.quota(&context.app.registry.quotas()).bytes else {
        return Ok(None);
    };
    let is_output = match leases::token(context) {
        Ok(token) => context.query(GetLeasedJob(token)).await.is_ok(),
        Err(_) => false,
    };
    let usage = context.query(GetUsage(user.to_string())).await?;
    Ok(Some(Allowance { user, most: most.saturating_mul(1 + u64::from(is_output)), stored: usage.bytes }))
}

async fn grant(
    context: &RequestContext,
    user: &str,
    files: Vec<StoredFile>,
    most: Option<u64>,
) -> Result<()> {
    let space = context.space()?;
    // `admin` needs no grants but also waits for this lock, since a job's owner is granted the files that admin's taker uploads.
    let _granting = space.granting.read().await;
    for files in files.chunks(limits::PAGE_ITEMS).filter(|_| user != ADMIN) {
        let request = GrantFiles { user: user.into(), files: files.into(), most };
        space.engine.call(context.caller.clone(), None, Duration::ZERO, request).await?;
    }
    Ok(())
}

/// Grants the caller a file that was just stored.
pub async fn keep(context: &RequestContext, hash: String, most: Option<u64>) -> Result<StoredFile> {
    let (files, stored) = (context.space()?.files.clone(), hash.clone());
    let size = blocking(move || files.size(&stored)).await?.unwrap_or(0);
    keep_sized(context, StoredFile { hash, size }, most).await
}

async fn keep_sized(context: &RequestContext, file: StoredFile, most: Option<u64>) -> Result<StoredFile> {
    let Err(refusal) = grant(context, &context.caller.user, vec![file.clone()], most).await else {
        return Ok(file);
    };
    let files = context.space()?.files.clone();
    blocking(move || files.unpin([file.hash])).await.and(Err(refusal))
}

async fn finish(context: &RequestContext, upload: Upload) -> Result<StoredFile> {
    let most = upload.allowance.as_ref().map(|allowance| allowance.most);
    keep_sized(context, blocking(|| upload.finish()).await?, most).await
}

/// Writes chunks to an upload while the next ones arrive. No thread is blocked by a slow sender.
async fn receive(
    context: &RequestContext,
    pieces: impl Stream<Item = Result<bytes::Bytes>> + Unpin,
    finishes: bool,
) -> Result<Upload> {
    let (files, name, offset) =
        (context.space()?.files.clone(), context.get("upload")?, context.get("offset")?.unwrap_or(0));
    let (sender, mut receiver) = tokio::sync::mpsc::channel::<bytes::Bytes>(8);
    let (user, allowance) = (context.caller.user.clone(), allowance(context).await?);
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

/// Returns a small body inline, to be stored with a result, and stores a large one as a file.
pub async fn receive_content(context: &RequestContext) -> Result<Content> {
    let (mut pieces, mut start) = (context.stream().fuse(), Vec::new());
    while start.len() <= limits::INLINE_BYTES {
        match pieces.next().await {
            Some(piece) => start.extend_from_slice(&piece?),
            None => return Ok(Content::inline(start)),
        }
    }
    let upload = receive(context, futures_util::stream::iter([Ok(start.into())]).chain(pieces), true).await?;
    let stored = finish(context, upload).await?;
    context.hold_files(stored.hash.as_bytes());
    Ok(Content::stored(stored.hash, stored.size))
}

pub async fn store(context: RequestContext) -> Result<Response> {
    let upload = receive(&context, context.stream(), true).await?;
    let stored = finish(&context, upload).await?;
    match context.wants_json() {
        true => render::json(StatusCode::CREATED, &stored),
        false => Ok((StatusCode::CREATED, format!("{}\n", stored.hash)).into_response()),
    }
}

pub async fn append(context: RequestContext) -> Result<Response> {
    let size = receive(&context, context.stream(), false).await?.size();
    render::message(&context, StatusCode::OK, "Received", &Received { size })
}

pub async fn received(context: RequestContext) -> Result<Response> {
    let (files, name) =
        (context.space()?.files.clone(), context.text("upload").unwrap_or_default().to_owned());
    let user = context.caller.user.clone();
    let size = blocking(move || files.received(&user, &name)).await?;
    render::message(&context, StatusCode::OK, "Received", &Received { size })
}

/// Whether a taker may read this file: it must be an input of a job that the taker holds, and readable by the job's owner.
async fn is_input(context: &RequestContext, hash: String) -> Result<bool> {
    if context.text("lease").is_none() {
        refuse!(
            Forbidden,
            "the taker role reads only the inputs of a job that it holds; add ?lease= with that job's lease"
        );
    }
    let LeasedJob { owner, spec } = context.query(GetLeasedJob(leases::token(context)?)).await?;
    let (space, store) = (context.space()?, context.app.registry.database.space(context.space()?.number));
    blocking(move || {
        if space.sharing().is_none() && !is_granted(&*store, &hash, &owner)? {
            return Ok(false);
        }
        let mut inputs = stored_inputs(std::iter::once(&spec), []).into_iter();
        inputs.try_fold(false, |found, input| Ok(found || space.files.is_among(&hash, &input)?))
    })
    .await
}

pub async fn get(context: RequestContext) -> Result<Response> {
    let (files, hash) = (context.space()?.files.clone(), context.text("hash").unwrap_or_default().to_owned());
    check_hash(&hash)?;
    let (file_access_check, is_input) = (
        context.file_access_check()?,
        if context.caller.is_taker() { Some(is_input(&context, hash.clone()).await?) } else { None },
    );
    let open = move || {
        if is_input.map_or_else(|| file_access_check(&hash), Ok)? {
            files.open(&hash)
        } else {
            Err(no_file(&hash))
        }
    };
    download::respond(&context, Bytes::Stored(blocking(open).await?)).await
}

/// Looks up file sizes with `find`. A file that the caller may not use is reported as missing.
async fn sizes(
    context: &RequestContext,
    hashes: Vec<String>,
    find: impl FnOnce(&Arc<Files>, Vec<String>) -> Result<Vec<Option<u64>>> + Send + 'static,
) -> Result<BTreeMap<String, Option<u64>>> {
    if hashes.is_empty() {
        return Ok(BTreeMap::new());
    }
    let (files, file_access_check) = (context.space()?.files.clone(), context.file_access_check()?);
    blocking(move || {
        let (mut sizes, mut reached) = (BTreeMap::new(), Vec::new());
        for hash in hashes {
            check_hash(&hash)?;
            if sizes.insert(hash.clone(), None).is_none() && file_access_check(&hash)? {
                reached.push(hash);
            }
        }
        sizes.extend(reached.clone().into_iter().zip(find(&files, reached)?));
        Ok(sizes)
    })
    .await
}

pub async fn missing(mut context: RequestContext) -> Result<Response> {
    let Hashes { hashes } = context.json().await?;
    let lacking = sizes(&context, hashes, Files::pin).await?.into_iter().filter(|(_, size)| size.is_none());
    render::json(StatusCode::OK, &Hashes { hashes: lacking.map(|(hash, _)| hash).collect() })
}

async fn stored(context: &RequestContext, hashes: Vec<String>) -> Result<Vec<StoredFile>> {
    let file = |(hash, size)| match size {
        Some(size) => Ok(StoredFile { hash, size }),
        None => refuse!(
            Invalid,
            "there is no file {hash} of yours in this space; upload it first with POST /files"
        ),
    };
    sizes(context, hashes, |files, hashes| hashes.iter().map(|hash| files.size(hash)).collect())
        .await?
        .into_iter()
        .map(file)
        .collect()
}

/// Refuses files that the caller may not use. If the caller sees all files, these are granted to `owner`.
pub async fn check_stored(context: &RequestContext, owner: &str, hashes: Vec<String>) -> Result<()> {
    let files = stored(context, hashes).await?;
    if context.caller.sees_all && !files.is_empty() {
        grant(context, owner, files, None).await
    } else {
        Ok(())
    }
}

/// Refuses jobs if any stored input is missing, including the files inside folder inputs.
pub fn check_inputs<'a>(
    context: &'a RequestContext,
    owner: &'a str,
    specs: impl Iterator<Item = &'a JobSpec>,
    values: impl IntoIterator<Item = &'a String>,
) -> impl Future<Output = Result<()>> + 'a {
    let needed = stored_inputs(specs, values);
    async move {
        let mut hashes: Vec<String> = needed.iter().map(|file| file.hash.clone()).collect();
        if needed.iter().any(|file| file.is_tree) {
            let (files, file_access_check) = (context.space()?.files.clone(), context.file_access_check()?);
            hashes = blocking(move || files.with_members_in(needed, &file_access_check)).await?;
            context.hold_files(hashes.join(" ").as_bytes());
        }
        check_stored(context, owner, hashes).await
    }
}

/// The large inputs of a batch's first job. If the job is a sweep, its first value is in the first page.
pub async fn large_inputs(context: &RequestContext, pages: &[Page]) -> Result<Vec<LargeInput>> {
    let job = pages.iter().find_map(|page| page.jobs.first());
    let inputs = stored_inputs(job.into_iter(), job.and_then(|_| pages.first()?.values.first()));
    if inputs.is_empty() {
        return Ok(Vec::new());
    }
    let (files, file_access_check) = (context.space()?.files.clone(), context.file_access_check()?);
    blocking(move || {
        let mut large = Vec::new();
        for input in inputs {
            let hash = input.hash.clone();
            let sizes = files
                .with_members_in(vec![input], &file_access_check)?
                .into_iter()
                .map(|hash| Ok(files.size(&hash)?.unwrap_or(0)));
            large.extend(LargeInput::new(&hash, sizes.sum::<Result<u64>>()?));
            if large.len() == LARGE_INPUTS {
                break;
            }
        }
        Ok(large)
    })
    .await
}

/// Checks that a result's outputs are stored, which they must be before the job turns DONE. Their sizes count against a quota, so
/// the reported sizes are replaced with the stored ones.
pub async fn check_result(context: &RequestContext, result: &mut JobResult) -> Result<()> {
    result.check()?;
    let files =
        stored(context, result.contents().filter_map(|content| content.hash.clone()).collect()).await?;
    for content in result.contents_mut() {
        if let Ok(position) = files.binary_search_by_key(&content.hash.as_ref(), |file| Some(&file.hash)) {
            content.size = files[position].size;
        }
    }
    Ok(())
}
