//! Cancels, holds, releases, retries and purges a batch, a range or one job, and changes a batch's goal.

use super::json;
use super::{RequestContext, files, render};
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::{Map, Value};
use space_core::error::{Result, refuse};
use space_core::state_machine::*;
use space_model::limits;
use space_model::spec::Goal;
use space_model::wire::{Changed, Rerun};

async fn control(context: RequestContext, control: Control) -> Result<Response> {
    let Changed { changed } = context.change(ControlJobs(context.id()?, control)).await?;
    Ok(super::access_log::with_audit_detail(
        render::message(&context, StatusCode::OK, "Changed", &Changed { changed })?,
        format!("jobs: {changed}"),
    ))
}

pub async fn cancel(context: RequestContext) -> Result<Response> {
    control(context, Control::Cancel).await
}

pub async fn hold(context: RequestContext) -> Result<Response> {
    control(context, Control::Hold).await
}

pub async fn release(context: RequestContext) -> Result<Response> {
    control(context, Control::Release).await
}

pub async fn purge(context: RequestContext) -> Result<Response> {
    control(context, Control::Purge).await
}

pub async fn goal(mut context: RequestContext) -> Result<Response> {
    let goal: Goal = context.json().await?;
    goal.check()?;
    control(context, Control::SetGoal(goal)).await
}

fn from_json(bytes: &[u8]) -> Result<Rerun> {
    let mut fields: Map<String, Value> = json::from_bytes(bytes)?;
    let changes: Option<_> = json::from_value("changes", fields.remove("changes"))?;
    let changes = changes.map(|changes| super::batches::spec_from_json("changes", changes)).transpose()?;
    Ok(Rerun { changes, ..json::from_value("", fields)? })
}

pub async fn retry(mut context: RequestContext) -> Result<Response> {
    let rerun = match context.body(2 * limits::SPEC_BYTES).await?.trim_ascii() {
        [] => Rerun::default(),
        bytes if context.sends_json() => from_json(bytes)?,
        _ => refuse!(
            Invalid,
            "a retry takes no body, or JSON that is declared with \"Content-Type: application/json\""
        ),
    };
    rerun.changes.iter().try_for_each(|changes| changes.check_changes())?;
    if let Some(changes) = &rerun.changes {
        if context.admission.as_ref().is_some_and(|admission| admission.identity.is_browser) {
            refuse!(Forbidden, "a session retries jobs only as they are; use a token to change them");
        }
        // New inputs are granted to the jobs' owner, who may not be the caller.
        let status = context.query(GetStatus(context.id()?)).await?;
        files::check_inputs(&context, &status.owner, std::iter::once(changes), []).await?;
    }
    control(context, Control::Rerun(Box::new(rerun))).await
}
