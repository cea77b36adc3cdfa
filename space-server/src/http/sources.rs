//! Turns results into inputs, and keeps data under names. The bytes never pass through the client.

use super::{RequestContext, blocking, files, render};
use crate::files::outputs::{collect, store_tree};
use axum::http::StatusCode;
use axum::response::Response;
use space_core::error::{Result, refuse};
use space_core::state_machine::*;
use space_model::id::{Id, check_plain_name};
use space_model::job::{Content, JobInfo};
use space_model::spec::Source;
use space_model::wire::Data;
use space_model::workflow::{OutputSelector, join};

/// Makes an input source from results. One job gives a file or a folder. Several give a folder with a subfolder for each index.
pub async fn of_results(context: RequestContext) -> Result<Response> {
    let (id, path) = (context.id()?, context.text("path").unwrap_or_default().trim_end_matches('/'));
    let (one_job, pick) = (matches!(id, Id::Job(..) | Id::Named(_)), OutputSelector::Path(path.into()));
    let name = |job: JobInfo| {
        let (id, folder) =
            (job.id.clone(), if one_job { String::new() } else { join(&[&job.index.to_string(), path]) });
        if !job.succeeded() {
            refuse!(Conflict, "job {id} has not succeeded, so its result is no input");
        }
        let picked = pick.from(job);
        if picked.is_empty() {
            refuse!(NotFound, "job {id} has no file \"{path}\"");
        }
        Ok(picked.into_iter().map(|(name, content)| (join(&[&folder, &name]), content)).collect())
    };
    let mut all = collect(&*context.space()?, &context.caller, (id.clone(), &pick), name).await?;
    let (files, size) = (context.space()?.files.clone(), all.values().map(|content| content.size).sum());
    let (pinning, hashes) =
        (files.clone(), all.values().filter_map(|content| content.hash.clone()).collect::<Vec<_>>());
    // Pin the files, since the results may be purged before the source is used.
    blocking(move || pinning.pin(hashes)).await?;
    let made = blocking(move || match all.remove("").map(Content::source) {
        Some(Source::Inline { bytes, mode }) => Ok(Source::File { hash: files.put(&bytes)?.hash, mode }),
        Some(source) => Ok(source),
        None => Ok(Source::Tree { hash: store_tree(&files, all)?.hash }),
    });
    let source = made.await?;
    files::keep(
        &context,
        source.hash().unwrap_or_default().into(),
        context.app.registry.quotas().of(&context.caller.user).bytes,
    )
    .await?;
    let data = Data {
        name: id.to_string(),
        source: source.to_string(),
        size,
        owner: context.caller.user.to_string(),
    };
    render::message(&context, StatusCode::OK, "Data", &data)
}

fn name(context: &RequestContext) -> Result<String> {
    let name = context.text("name").unwrap_or_default();
    check_plain_name("data's name", name)?;
    Ok(name.into())
}

pub async fn list(context: RequestContext) -> Result<Response> {
    render::message(&context, StatusCode::OK, "DataList", &context.query(ListData).await?)
}

pub async fn get(context: RequestContext) -> Result<Response> {
    let data = context.query(GetData(name(&context)?)).await?;
    render::message(&context, StatusCode::OK, "Data", &data)
}

pub async fn put(mut context: RequestContext) -> Result<Response> {
    let data = Data { name: name(&context)?, ..context.json().await? };
    let Some(hash) = data.source.parse::<Source>()?.hash().map(String::from) else {
        refuse!(Invalid, "only what is in the file store can be kept under a name; upload it first");
    };
    files::check_stored(&context, &context.caller.user, vec![hash]).await?;
    context.change(PutData(data)).await?;
    render::no_content()
}

pub async fn delete(context: RequestContext) -> Result<Response> {
    context.change(RemoveData(name(&context)?)).await?;
    render::no_content()
}
