//! Handles the routes that create, list, describe and delete spaces, on whichever server these run.

use crate::http::parameters::{POLICY, SHARED, SPACE};
use crate::http::render::{self, with_audit_detail};
use crate::http::request::HttpRequest;
use crate::service::{Authorized, SpaceSettings, can};
use axum::http::StatusCode;
use axum::response::Response;
use space_core::error::{Result, refuse};
use space_model::limits;
use space_model::wire::{Hints, SpaceInfo, SpaceList};
use space_model::xml::Document;

/// Reads the reply of the server that owns a space.
async fn forwarded_info(response: Response) -> Option<SpaceInfo> {
    let body = response.status().is_success().then(|| response.into_body())?;
    serde_json::from_slice(&axum::body::to_bytes(body, limits::BODY_BYTES).await.ok()?).ok()
}

pub async fn list(caller: Authorized<can::Browse>, request: HttpRequest) -> Result<Response> {
    let mut spaces = Vec::new();
    for name in caller.space_names() {
        spaces.push(match request.forward_to_owner(&name, true).await? {
            Some(response) => forwarded_info(response).await.ok_or_else(|| crate::registry::moving(&name))?,
            None => caller.describe_space(&name).await?,
        });
    }
    render::message(&request, StatusCode::OK, "Spaces", &SpaceList { spaces })
}

pub async fn get(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    render::message(&request, StatusCode::OK, "SpaceInfo", &caller.space_info().await?)
}

pub async fn usage(caller: Authorized<can::View>, _: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.usage_report().await?)
}

/// An empty body leaves the hints as they are.
async fn hints(request: &mut HttpRequest) -> Result<Option<Hints>> {
    if request.sends_json() {
        return request.json().await;
    }
    let bytes = request.xml(limits::TEMPLATE_BYTES).await?;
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
                refuse!(
                    Invalid,
                    "<{other}> is not a hint; write <Partition path=\"…\"/> or <Index path=\"…\"/>"
                )
            }
        }
    }
    Ok(Some(hints))
}

pub async fn put(caller: Authorized<can::ManageSpace>, mut request: HttpRequest) -> Result<Response> {
    let settings = SpaceSettings {
        hints: hints(&mut request).await?,
        shared: request.get(SHARED)?,
        policy: request.get(POLICY)?,
    };
    let status = if caller.create_space(&settings).await? { StatusCode::CREATED } else { StatusCode::OK };
    if let Some(mut response) = request.forward_to_owner(request.segment(SPACE), false).await? {
        if response.status() == StatusCode::OK {
            *response.status_mut() = status;
        }
        return Ok(response);
    }
    let info = caller.configure_space(settings, request.once()).await?;
    let detail = if info.shared { "shared" } else { "private" };
    Ok(with_audit_detail(render::message(&request, status, "SpaceInfo", &info)?, detail.into()))
}

pub async fn delete(caller: Authorized<can::ManageSpace>, request: HttpRequest) -> Result<Response> {
    caller.delete_space(request.once()).await?;
    render::no_content()
}
