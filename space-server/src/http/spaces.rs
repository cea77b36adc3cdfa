//! Creates, lists, inspects and deletes spaces.

use super::{Asked, blocking, expect_reply, render};
use crate::error::{Result, refuse};
use crate::machine::{Query, Reply, Request};
use crate::registry::NamedSpace;
use crate::space::Documents;
use axum::http::StatusCode;
use axum::response::Response;
use space_model::limits;
use space_model::wire::{Hints, SpaceInfo, SpaceList};
use space_model::xml::Document;
use std::time::Duration;

async fn info(asked: &Asked, space: &NamedSpace) -> Result<SpaceInfo> {
    expect_reply!(
        space.engine.call(asked.caller.clone(), None, Duration::ZERO, Request::Query(Query::Info)).await?,
        Reply::Info(info)
    );
    Ok(SpaceInfo { name: space.name.clone(), ..info })
}

pub async fn list(asked: Asked) -> Result<Response> {
    let mut spaces = Vec::new();
    for space in asked.app.registry.all() {
        spaces.push(info(&asked, &space).await?);
    }
    render::message(&asked, StatusCode::OK, "Spaces", &SpaceList { spaces })
}

pub async fn get(asked: Asked) -> Result<Response> {
    let info = info(&asked, &*asked.space()?).await?;
    render::message(&asked, StatusCode::OK, "SpaceInfo", &info)
}

/// An empty body leaves the hints as they are.
async fn hints(asked: &mut Asked) -> Result<Option<Hints>> {
    if asked.sends_json() {
        return asked.json().await;
    }
    let bytes = asked.xml(limits::TEMPLATE_BYTES).await?;
    if bytes.trim_ascii().is_empty() {
        return Ok(None);
    }
    let (document, mut hints) = (Document::read(&bytes)?, Hints::default());
    if document.root().local() != "Space" {
        refuse!(Invalid, "hints stand in <Space>, as in <Space><Index path=\"/Doc/@id\"/></Space>");
    }
    for hint in &document.root().children {
        match (hint.local(), hint.attribute("path")) {
            ("Partition", Some(path)) => hints.partitions.push(path.trim().into()),
            ("Index", Some(path)) => hints.indexes.push(path.trim().into()),
            (other, _) => {
                refuse!(Invalid, "<{other}> is no hint; write <Partition path=\"…\"/> or <Index path=\"…\"/>")
            }
        }
    }
    Ok(Some(hints))
}

pub async fn put(mut asked: Asked) -> Result<Response> {
    let hints = hints(&mut asked).await?;
    hints.as_ref().map(Documents::check_hints).transpose()?;
    let (app, name) = (asked.app.clone(), asked.text("space").unwrap_or_default().to_owned());
    let (space, created) = blocking(move || app.registry.get_or_create(&name)).await?;
    let reply = match hints {
        Some(hints) => asked.change(Request::SetHints(hints)).await?,
        None => asked.query(Query::Info).await?,
    };
    expect_reply!(reply, Reply::Info(info));
    let info = SpaceInfo { name: space.name.clone(), ..info };
    render::message(&asked, if created { StatusCode::CREATED } else { StatusCode::OK }, "SpaceInfo", &info)
}

pub async fn delete(asked: Asked) -> Result<Response> {
    let (app, name) = (asked.app.clone(), asked.text("space").unwrap_or_default().to_owned());
    let (runtime, keyed) = (tokio::runtime::Handle::current(), asked.key()?.map(|key| asked.keyed(key)));
    // On a thread of its own, this ends even if the caller hangs up.
    blocking(move || {
        let Some(space) = app.registry.delete(&name, keyed)? else { return Ok(()) };
        runtime.block_on(space.engine.stop());
        app.registry.free(&space)
    })
    .await?;
    render::no_content()
}
