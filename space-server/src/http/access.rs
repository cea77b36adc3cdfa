//! Tokens, quotas, accounts and the audit log.

use super::visit::noted;
use super::{Asked, blocking, expect_reply, render};
use crate::auth::check_user;
use crate::error::{Result, refuse};
use crate::machine::{Query, Reply};
use axum::http::StatusCode;
use axum::response::Response;

use space_model::limits;
use space_model::wire::{ADMIN, Account, EVERY, Quota, Role, TokenInfo, TokenList, Usage};

pub async fn create_token(mut asked: Asked) -> Result<Response> {
    let (new, app) = (asked.json().await?, asked.app.clone());
    let request = asked.key()?.map(|key| (asked.keyed(key), key.to_vec()));
    let info = blocking(move || app.auth.tokens.create(&app.registry.system, new, request)).await?;
    let roles: Vec<_> = info.roles.iter().map(|(space, role)| format!("{space}={role}")).collect();
    let response = render::json(StatusCode::CREATED, &info)?;
    Ok(noted(response, format!("token {} for {} with {}", info.name, info.user, roles.join(","))))
}

pub async fn pilot_token(mut asked: Asked) -> Result<Response> {
    let (new, _) = (asked.json().await?, asked.space()?);
    let Some(admission) = &asked.admission else { refuse!(Unauthorized, "this needs a token") };
    let space = asked.text("space").unwrap_or_default();
    let info = asked.app.auth.tokens.for_pilot((&admission.identity, &asked.caller), space, new)?;
    let response = render::json(StatusCode::CREATED, &info)?;
    Ok(noted(response, format!("for {}", info.user)))
}

pub async fn tokens(asked: Asked) -> Result<Response> {
    render::json(
        StatusCode::OK,
        &TokenList { tokens: blocking(move || Ok(asked.app.auth.tokens.list())).await? },
    )
}

pub async fn revoke_token(asked: Asked) -> Result<Response> {
    let (app, keyed) = (asked.app.clone(), asked.key()?.map(|key| asked.keyed(key)));
    let name = asked.text("name").unwrap_or_default().to_owned();
    blocking(move || app.auth.tokens.revoke(&app.registry.system, &name, keyed)).await?;
    render::no_content()
}

pub async fn replace_admin_token(asked: Asked) -> Result<Response> {
    let (app, keyed) = (asked.app.clone(), asked.key()?.map(|key| asked.keyed(key)));
    let Some(admission) = asked.admission.clone() else { refuse!(Unauthorized, "this needs a token") };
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

pub async fn quotas(asked: Asked) -> Result<Response> {
    render::json(StatusCode::OK, &asked.app.registry.quotas())
}

pub async fn set_quota(mut asked: Asked) -> Result<Response> {
    let (given, app): (serde_json::Map<_, _>, _) = (asked.json().await?, asked.app.clone());
    // The type lets unknown keys pass, for clients that read a later server's quotas.
    let known = serde_json::json!(Quota::default());
    if let Some(key) = given.keys().find(|key| known.get(key).is_none()) {
        refuse!(
            Invalid,
            "a quota has no key {:?}; one without limits reads {known}",
            space_model::text::excerpt(key)
        );
    }
    let quota: Quota = super::json::from_value("", given)?;
    let user = asked.text("user").unwrap_or_default().to_owned();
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
    asked.app.registry.all().iter().for_each(|space| space.engine.wake());
    Ok(noted(render::no_content()?, serde_json::json!(quota).to_string()))
}

pub async fn account(asked: Asked) -> Result<Response> {
    let (caller, app) = (&asked.caller, &asked.app);
    let user = asked.text("user").unwrap_or(&caller.user);
    if *user != *caller.user && !matches!(caller.role, Role::Admin | Role::Viewer) {
        refuse!(Forbidden, "another user's account needs the role viewer or admin");
    }
    expect_reply!(asked.query(Query::Usage(user.into())).await?, Reply::Usage(usage));
    let account = Account {
        user: user.into(),
        role: (*user == *caller.user).then_some(caller.role),
        quota: if *user == *caller.user {
            caller.quota(&app.registry.quotas())
        } else {
            app.registry.quotas().of(user)
        },
        usage: Usage { waiters: app.traffic.waiters(user), ..usage },
    };
    render::json(StatusCode::OK, &account)
}

pub async fn audit(asked: Asked) -> Result<Response> {
    let since = asked.since()?;
    let max = asked.max()?.unwrap_or(limits::PAGE_ITEMS);
    asked.app.audit.sync().await;
    let page =
        blocking(move || asked.app.audit.read(since, asked.text("user"), asked.text("after"), max)).await?;
    render::json(StatusCode::OK, &page)
}
