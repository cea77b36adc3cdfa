//! Makes inputs of results, and keeps data under names. No bytes pass through the client.

use super::{Asked, blocking, expect_reply, files, render};
use crate::error::{Result, refuse};
use crate::files::outputs::{collect, store_tree};
use crate::machine::{Query, Reply, Request};
use axum::http::StatusCode;
use axum::response::Response;
use space_model::id::{Id, check_plain_name};
use space_model::job::{Content, JobInfo};
use space_model::spec::Source;
use space_model::wire::{Data, DataList};
use space_model::workflow::{Pick, join};

/// One job gives a file or a folder. Several give a folder that has a folder for each index.
pub async fn of_results(asked: Asked) -> Result<Response> {
    let (id, path) = (asked.id()?, asked.text("path").unwrap_or_default().trim_end_matches('/'));
    let (one_job, pick) = (matches!(id, Id::Job(..) | Id::Named(_)), Pick::Path(path.into()));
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
    let mut all = collect(&*asked.space()?, &asked.caller, (id.clone(), &pick), name).await?;
    let (files, size) = (asked.space()?.files.clone(), all.values().map(|content| content.size).sum());
    let (pinning, hashes) =
        (files.clone(), all.values().filter_map(|content| content.hash.clone()).collect::<Vec<_>>());
    // The results may be purged before the source is used.
    blocking(move || pinning.pin(hashes)).await?;
    let made = blocking(move || match all.remove("").map(Content::source) {
        Some(Source::Inline { bytes, mode }) => Ok(Source::File { hash: files.put(&bytes)?.hash, mode }),
        Some(source) => Ok(source),
        None => Ok(Source::Tree { hash: store_tree(&files, all)?.hash }),
    });
    let source = made.await?;
    files::keep(
        &asked,
        source.hash().unwrap_or_default().into(),
        asked.app.registry.quotas().of(&asked.caller.user).bytes,
    )
    .await?;
    let data =
        Data { name: id.to_string(), source: source.to_string(), size, owner: asked.caller.user.to_string() };
    render::message(&asked, StatusCode::OK, "Data", &data)
}

async fn all(asked: &Asked, name: Option<String>) -> Result<Vec<Data>> {
    expect_reply!(asked.query(Query::Data(name)).await?, Reply::Data(data));
    Ok(data)
}

fn name(asked: &Asked) -> Result<String> {
    let name = asked.text("name").unwrap_or_default();
    check_plain_name("data's name", name)?;
    Ok(name.into())
}

pub async fn list(asked: Asked) -> Result<Response> {
    render::message(&asked, StatusCode::OK, "DataList", &DataList { data: all(&asked, None).await? })
}

pub async fn get(asked: Asked) -> Result<Response> {
    let data = all(&asked, Some(name(&asked)?)).await?.pop().ok_or_else(super::mismatch)?;
    render::message(&asked, StatusCode::OK, "Data", &data)
}

pub async fn put(mut asked: Asked) -> Result<Response> {
    let data = Data { name: name(&asked)?, ..asked.json().await? };
    let Some(hash) = data.source.parse::<Source>()?.hash().map(String::from) else {
        refuse!(Invalid, "only what is in the file store can be kept under a name; upload it first");
    };
    files::check_stored(&asked, &asked.caller.user, vec![hash]).await?;
    asked.change(Request::PutData(data)).await?;
    render::no_content()
}

pub async fn delete(asked: Asked) -> Result<Response> {
    asked.change(Request::RemoveData(name(&asked)?)).await?;
    render::no_content()
}
