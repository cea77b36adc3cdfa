//! Creates, inspects and deletes spaces.

use crate::transport::Call;
use crate::{Client, Result};
use reqwest::Method;
use space_model::wire::{Hints, SiteUsage, SpaceInfo, SpaceList, UsageReport};

impl Client {
    /// All spaces of the server.
    pub async fn spaces(&self) -> Result<Vec<SpaceInfo>> {
        self.ask(Call::get(&["", "spaces"])).await.map(|list: SpaceList| list.spaces)
    }

    /// This space's hints and counts.
    pub async fn info(&self) -> Result<SpaceInfo> {
        self.ask(Call::get(&[])).await
    }

    /// Creates this space unless it exists, and replaces its hints if some are given.
    pub async fn create_space(&self, hints: Option<&Hints>) -> Result<SpaceInfo> {
        self.ask(Call::new(Method::PUT, &[]).keyed().json(&hints)?).await
    }

    /// Sets whether users can see and change each other's jobs, tuples and files. Creates the space if it is missing.
    pub async fn share_space(&self, shared: bool) -> Result<SpaceInfo> {
        self.ask(Call::new(Method::PUT, &[]).with("shared", Some(shared))).await
    }

    /// Sets this space's scheduling policy. Creates the space if it is missing.
    pub async fn set_policy(&self, name: &str) -> Result<SpaceInfo> {
        self.ask(Call::new(Method::PUT, &[]).with("policy", Some(name))).await
    }

    /// The resources used by finished attempts, for each user and site that the caller may see.
    pub async fn usage(&self) -> Result<Vec<SiteUsage>> {
        self.ask(Call::get(&["usage"])).await.map(|report: UsageReport| report.usage)
    }

    /// Deletes this space with all that it holds.
    pub async fn delete_space(&self) -> Result<()> {
        self.send(Call::new(Method::DELETE, &[]).keyed()).await.map(drop)
    }
}
