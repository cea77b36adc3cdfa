//! Creates, lists, inspects and deletes spaces.

use super::{RequestContext, blocking, render};
use crate::registry::NamedSpace;
use axum::http::StatusCode;
use axum::response::Response;
use space_core::caller::Caller;
use space_core::error::{Result, refuse};
use space_core::space::Documents;
use space_core::state_machine::*;
use space_model::limits;
use space_model::wire::{Hints, Role, SpaceInfo, SpaceList, UsageReport};
use space_model::xml::Document;
use std::time::Duration;

fn named(space: &NamedSpace, info: SpaceInfo) -> Result<SpaceInfo> {
    Ok(SpaceInfo { name: space.name.clone(), shared: space.sharing().is_some(), ..info })
}

async fn info(context: &RequestContext, name: &str, role: Role) -> Result<SpaceInfo> {
    if let Some(response) = context.forward_to_owner(name, true).await? {
        let (status, body) =
            (response.status(), axum::body::to_bytes(response.into_body(), limits::BODY_BYTES).await);
        let info =
            body.ok().filter(|_| status.is_success()).and_then(|body| serde_json::from_slice(&body).ok());
        return info.ok_or_else(|| crate::registry::moving(name));
    }
    let space = context.app.registry.get(name)?;
    let caller = Caller::new(context.caller.user.clone(), role, space.sharing().is_some());
    named(&space, space.engine.call(caller, None, Duration::ZERO, GetInfo).await?)
}

/// Lists the spaces that the caller may read.
pub async fn list(context: RequestContext) -> Result<Response> {
    let (mut spaces, names) =
        (Vec::new(), Vec::from_iter(context.app.registry.system.spaces().numbers.keys().cloned()));
    for name in names {
        let role = context.admission.as_ref().and_then(|admission| admission.identity.roles.in_space(&name));
        if let Some(role) = role.filter(|role| *role != Role::Taker) {
            spaces.push(info(&context, &name, role).await?);
        }
    }
    render::message(&context, StatusCode::OK, "Spaces", &SpaceList { spaces })
}

pub async fn get(context: RequestContext) -> Result<Response> {
    let info = named(&*context.space()?, context.query(GetInfo).await?)?;
    render::message(&context, StatusCode::OK, "SpaceInfo", &info)
}

pub async fn usage(context: RequestContext) -> Result<Response> {
    let UsageReport { usage } = context.query(GetUsageReport).await?;
    render::json(StatusCode::OK, &UsageReport { usage })
}

/// An empty body leaves the hints as they are.
async fn hints(context: &mut RequestContext) -> Result<Option<Hints>> {
    if context.sends_json() {
        return context.json().await;
    }
    let bytes = context.xml(limits::TEMPLATE_BYTES).await?;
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

pub async fn put(mut context: RequestContext) -> Result<Response> {
    let hints = hints(&mut context).await?;
    hints.as_ref().map(Documents::check_hints).transpose()?;
    let (app, name) = (context.app.clone(), context.text("space").unwrap_or_default().to_owned());
    let shared: Option<bool> = context.get("shared")?;
    let policy = context.text("policy").map(space_core::schedule::policy).transpose()?;
    let named_so = name.clone();
    let created = blocking(move || app.registry.create(&named_so)).await?;
    if let Some(mut response) = context.forward_to_owner(&name, false).await? {
        if created && response.status() == StatusCode::OK {
            *response.status_mut() = StatusCode::CREATED;
        }
        return Ok(response);
    }
    let (app, space) = (context.app.clone(), context.space()?);
    blocking(move || shared.map_or(Ok(()), |shared| app.registry.share(&name, shared))).await?;
    if let Some(policy) = policy {
        context.ask(None, SetPolicy(policy)).await?;
    }
    let reply = match hints {
        Some(hints) => context.change(SetHints(hints)).await?,
        None => context.query(GetInfo).await?,
    };
    let (info, status) = (named(&space, reply)?, if created { StatusCode::CREATED } else { StatusCode::OK });
    Ok(super::access_log::with_audit_detail(
        render::message(&context, status, "SpaceInfo", &info)?,
        if info.shared { "shared" } else { "private" }.into(),
    ))
}

pub async fn delete(context: RequestContext) -> Result<Response> {
    let (app, name) = (context.app.clone(), context.text("space").unwrap_or_default().to_owned());
    let keyed = context.key()?.map(|key| context.keyed(key));
    // On a blocking thread, the deletion finishes even if the caller hangs up.
    blocking(move || app.registry.delete(&name, keyed)).await?;
    render::no_content()
}
