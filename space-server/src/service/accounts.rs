//! Manages tokens, browser sessions and quotas, and reads accounts and the audit log.

use super::admission::{Authorized, Idempotency};
use super::input::{page_size, start_of};
use super::permission::can;
use crate::auth::{Secret, check_user};
use space_core::error::{Result, refuse};
use space_core::state_machine::GetUsage;
use space_model::wire::{
    ADMIN, Account, AuditPage, EVERY, NewPilotToken, NewToken, Quota, Quotas, Role, SignIn, TokenInfo,
    TokenList, Usage,
};
use std::sync::Arc;
use std::time::Duration;

impl Authorized<can::ManageServer> {
    pub async fn create_token(&self, new: NewToken, once: Idempotency<'_>) -> Result<TokenInfo> {
        let request = self.keyed(&once)?.zip(once.key.map(Vec::from));
        self.blocking(|service| service.auth.tokens.create(&service.registry.system, new, request)).await
    }

    pub async fn tokens(&self) -> Result<TokenList> {
        self.blocking(|service| Ok(TokenList { tokens: service.auth.tokens.list() })).await
    }

    pub async fn revoke_token(&self, name: String, once: Idempotency<'_>) -> Result<()> {
        let keyed = self.keyed(&once)?;
        self.blocking(move |service| service.auth.tokens.revoke(&service.registry.system, &name, keyed)).await
    }

    /// This may end the caller's own admission, and must be answered all the same.
    pub async fn replace_admin_token(&self, once: Idempotency<'_>) -> Result<TokenInfo> {
        let (identity, keyed) = (self.identity.clone(), self.keyed(&once)?);
        let token = self
            .blocking(move |service| service.admin_token.replace(&service.registry.system, &identity, keyed));
        Ok(TokenInfo {
            token: Some(token.await?),
            name: ADMIN.into(),
            user: ADMIN.into(),
            roles: [(EVERY.into(), Role::Admin)].into(),
            created: jiff::Timestamp::now(),
            expires: None,
        })
    }

    pub fn quotas(&self) -> Arc<Quotas> {
        self.service.registry.quotas()
    }

    /// Replaces a user's quota, or with `*` that of all.
    pub async fn set_quota(&self, user: String, quota: Quota) -> Result<()> {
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
        self.blocking(move |service| service.registry.system.set_quota(&user, quota)).await?;
        self.service.registry.all().iter().for_each(|space| space.engine.wake());
        Ok(())
    }

    pub async fn audit_log(
        &self,
        since: Option<Duration>,
        user: Option<String>,
        after: Option<String>,
        max: Option<usize>,
    ) -> Result<AuditPage> {
        let (since, max) = (start_of(since)?, page_size(max)?);
        self.service.audit.sync().await;
        self.blocking(move |service| service.audit.read(since, user.as_deref(), after.as_deref(), max)).await
    }
}

impl Authorized<can::ViewAccount> {
    /// This user's account, or the caller's own.
    pub async fn account(&self, user: Option<&str>) -> Result<Account> {
        let (caller, quotas) = (&self.caller, self.service.registry.quotas());
        let user = user.unwrap_or(&caller.user);
        let is_own = *user == *caller.user;
        if !is_own && !matches!(caller.role, Role::Admin | Role::Viewer) {
            refuse!(Forbidden, "another user's account needs the role viewer or admin");
        }
        let usage = self.ask(GetUsage(user.into())).await?;
        Ok(Account {
            user: user.into(),
            role: is_own.then_some(caller.role),
            quota: if is_own { caller.quota(&quotas) } else { quotas.of(user) },
            usage: Usage { waiters: self.service.rate_limiter.waiters(user), ..usage },
        })
    }
}

impl Authorized<can::Take> {
    /// Makes a short-lived token that can only run jobs.
    pub fn pilot_token(&self, new: NewPilotToken) -> Result<TokenInfo> {
        self.service.auth.tokens.for_pilot((&self.identity, &self.caller), &self.space()?.name, new)
    }
}

impl Authorized<can::UseToken> {
    /// Makes a code that signs one browser in as the caller.
    pub async fn invite_browser(&self) -> Result<SignIn> {
        let identity = self.identity.clone();
        self.blocking(move |service| service.auth.sessions.invite(&service.registry.system, &identity)).await
    }
}

impl Authorized<can::Connect> {
    /// Uses up a code, and returns the new session's secret, the page's proof and the user.
    pub async fn sign_in(&self, code: String) -> Result<(Secret, String, String)> {
        self.blocking(move |service| {
            service.auth.sessions.start(&service.registry.system, &service.auth.tokens, &code)
        })
        .await
    }
}

impl Authorized<can::Browse> {
    pub async fn sign_out(&self, secret: Secret) -> Result<()> {
        self.blocking(move |service| service.auth.sessions.end(&service.registry.system, &secret)).await
    }
}
