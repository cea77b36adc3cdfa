//! Handles the routes for tokens, quotas, accounts and the audit log.

use super::access_log::with_audit_detail;
use super::{RequestContext, blocking, render};
use crate::auth::check_user;
use axum::http::StatusCode;
use axum::response::Response;
use space_core::error::{Result, refuse};
use space_core::state_machine::*;

use space_model::limits;
use space_model::wire::{ADMIN, Account, EVERY, Quota, Role, TokenInfo, TokenList, Usage};

pub async fn create_token(mut context: RequestContext) -> Result<Response> {
    let (new, app) = (context.json().await?, context.app.clone());
    let request = context.key()?.map(|key| (context.keyed(key), key.to_vec()));
    let info = blocking(move || app.auth.tokens.create(&app.registry.system, new, request)).await?;
    let roles: Vec<_> = info.roles.iter().map(|(space, role)| format!("{space}={role}")).collect();
    let response = render::json(StatusCode::CREATED, &info)?;
    Ok(with_audit_detail(response, format!("token {} for {} with {}", info.name, info.user, roles.join(","))))
}

pub async fn pilot_token(mut context: RequestContext) -> Result<Response> {
    let (new, _) = (context.json().await?, context.space()?);
    let Some(admission) = &context.admission else { refuse!(Unauthorized, "this needs a token") };
    let space = context.text("space").unwrap_or_default();
    let info = context.app.auth.tokens.for_pilot((&admission.identity, &context.caller), space, new)?;
    let response = render::json(StatusCode::CREATED, &info)?;
    Ok(with_audit_detail(response, format!("for {}", info.user)))
}

pub async fn tokens(context: RequestContext) -> Result<Response> {
    render::json(
        StatusCode::OK,
        &TokenList { tokens: blocking(move || Ok(context.app.auth.tokens.list())).await? },
    )
}

pub async fn revoke_token(context: RequestContext) -> Result<Response> {
    let (app, keyed) = (context.app.clone(), context.key()?.map(|key| context.keyed(key)));
    let name = context.text("name").unwrap_or_default().to_owned();
    blocking(move || app.auth.tokens.revoke(&app.registry.system, &name, keyed)).await?;
    render::no_content()
}

pub async fn replace_admin_token(context: RequestContext) -> Result<Response> {
    let (app, keyed) = (context.app.clone(), context.key()?.map(|key| context.keyed(key)));
    let Some(admission) = context.admission.clone() else { refuse!(Unauthorized, "this needs a token") };
    let token =
        blocking(move || app.auth.admin.replace(&app.registry.system, &admission.identity, keyed)).await?;
    let info = TokenInfo {
        name: ADMIN.into(),
        user: ADMIN.into(),
        roles: [(EVERY.into(), Role::Admin)].into(),
        created: jiff::Timestamp::now(),
        expires: None,
        token: Some(token),
    };
    render::json(StatusCode::CREATED, &info)
}

pub async fn quotas(context: RequestContext) -> Result<Response> {
    render::json(StatusCode::OK, &context.app.registry.quotas())
}

pub async fn set_quota(mut context: RequestContext) -> Result<Response> {
    let (given, app): (serde_json::Map<_, _>, _) = (context.json().await?, context.app.clone());
    // `Quota` ignores unknown keys, so that clients can read a newer server's quotas. So they are checked here.
    let known = serde_json::json!(Quota::default());
    if let Some(key) = given.keys().find(|key| known.get(key).is_none()) {
        refuse!(
            Invalid,
            "a quota has no key {:?}; one without limits reads {known}",
            space_model::text::excerpt(key)
        );
    }
    let quota: Quota = super::json::from_value("", given)?;
    let user = context.text("user").unwrap_or_default().to_owned();
    (user != EVERY).then(|| check_user(&user)).transpose()?;
    if quota.rate == Some(0) {
        refuse!(
            Invalid,
            "the rate is at least one request a second; to shut a user out, revoke their tokens"
        );
    } else if quota.weight == Some(0) {
        refuse!(
            Invalid,
            "a weight is at least 1; to keep a user's jobs from starting, set their running jobs to 0"
        );
    }
    blocking(move || app.registry.system.set_quota(&user, quota)).await?;
    context.app.registry.all().iter().for_each(|space| space.engine.wake());
    Ok(with_audit_detail(render::no_content()?, serde_json::json!(quota).to_string()))
}

pub async fn account(context: RequestContext) -> Result<Response> {
    let (caller, app) = (&context.caller, &context.app);
    let user = context.text("user").unwrap_or(&caller.user);
    if *user != *caller.user && !matches!(caller.role, Role::Admin | Role::Viewer) {
        refuse!(Forbidden, "another user's account needs the role viewer or admin");
    }
    let usage = context.query(GetUsage(user.into())).await?;
    let account = Account {
        user: user.into(),
        role: (*user == *caller.user).then_some(caller.role),
        quota: if *user == *caller.user {
            caller.quota(&app.registry.quotas())
        } else {
            app.registry.quotas().of(user)
        },
        usage: Usage { waiters: app.rate_limiter.waiters(user), ..usage },
    };
    render::json(StatusCode::OK, &account)
}

pub async fn audit(context: RequestContext) -> Result<Response> {
    let since = context.since()?;
    let max = context.max()?.unwrap_or(limits::PAGE_ITEMS);
    context.app.audit.sync().await;
    let page =
        blocking(move || context.app.audit.read(since, context.text("user"), context.text("after"), max))
            .await?;
    render::json(StatusCode::OK, &page)
}
