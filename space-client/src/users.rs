//! Manages tokens and quotas, and reads the audit log.

use crate::transport::Call;
use crate::{Client, Items, Result};

use reqwest::Method;
use space_model::id::check_plain_name;
use space_model::wire::{Account, AuditEntry, AuditPage, NewToken, Quota, Quotas, TokenInfo, TokenList};
use std::time::Duration;

impl Client {
    /// The role, quota and usage in this space of the caller, or of another user.
    pub async fn account(&self, user: Option<&str>) -> Result<Account> {
        self.ask(Call::get(&["account"]).with("user", user)).await
    }

    /// Creates a token, whose secret appears only in this reply. This and the calls below are for admins of all spaces.
    pub async fn create_token(&self, token: &NewToken) -> Result<TokenInfo> {
        self.ask(Call::post(&["", "tokens"]).keyed().json(token)?).await
    }

    /// All tokens but the server's own.
    pub async fn tokens(&self) -> Result<Vec<TokenInfo>> {
        self.ask(Call::get(&["", "tokens"])).await.map(|list: TokenList| list.tokens)
    }

    /// Revokes a token, and aborts its requests in progress.
    pub async fn revoke_token(&self, name: &str) -> Result<()> {
        check_plain_name("token's name", name)?;
        self.send(Call::new(Method::DELETE, &["", "tokens", name]).keyed()).await.map(drop)
    }

    /// Replaces the token in the servers' `access.toml`, and revokes all pilots' tokens. The reply has the new token.
    pub async fn replace_admin_token(&self) -> Result<TokenInfo> {
        self.ask(Call::post(&["", "admin-token"]).keyed()).await
    }

    /// The quotas that are set.
    pub async fn quotas(&self) -> Result<Quotas> {
        self.ask(Call::get(&["", "quotas"])).await
    }

    /// Replaces a user's quota, or with `*` that of all users.
    pub async fn set_quota(&self, user: &str, quota: &Quota) -> Result<()> {
        self.send(Call::new(Method::PUT, &["", "quotas", user]).json(quota)?).await.map(drop)
    }

    /// Streams the audit log, oldest first. `since` limits how far back it starts.
    pub fn audit(&self, since: Option<Duration>, user: Option<&str>) -> Items<AuditEntry> {
        let (client, call) =
            (self.clone(), Call::get(&["", "audit"]).duration("since", since).with("user", user));
        crate::batches::paged(None, move |after: Option<String>| {
            let (client, call) = (client.clone(), call.clone());
            async move {
                let page: AuditPage = client.ask(call.with("after", after)).await?;
                Ok((page.entries, page.next.map(Some)))
            }
        })
    }
}
