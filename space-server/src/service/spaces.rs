//! Creates, lists, describes and deletes spaces.

use super::admission::{Admission, Authorized, Idempotency};
use super::permission::can;
use crate::registry::NamedSpace;
use space_core::caller::Caller;
use space_core::error::{Result, refuse};
use space_core::scheduler::policy;
use space_core::state_machine::{GetInfo, GetUsageReport, SetHints, SetPolicy};
use space_core::tuples::Documents;
use space_model::wire::{Hints, Role, SpaceInfo, UsageReport};
use std::time::Duration;

/// What is `None` stays as it is.
#[derive(Default)]
pub struct SpaceSettings {
    pub hints: Option<Hints>,
    pub shared: Option<bool>,
    pub policy: Option<String>,
}

/// Adds what the state machine does not know of its space.
fn named(space: &NamedSpace, info: SpaceInfo) -> SpaceInfo {
    SpaceInfo { name: space.name.clone(), shared: space.sharing().is_some(), ..info }
}

impl Admission {
    fn reading_role(&self, space: &str) -> Option<Role> {
        self.identity.roles.in_space(space).filter(|role| *role != Role::Taker)
    }

    /// For a call outside any space: the caller in this space, if they may read it.
    pub(super) fn reader_of(&self, space: &NamedSpace) -> Option<Caller> {
        Some(Caller::new(
            self.caller.user.clone(),
            self.reading_role(&space.name)?,
            space.sharing().is_some(),
        ))
    }
}

impl Authorized<can::Browse> {
    /// The names of the spaces that the caller may read, on whichever server they run.
    pub fn space_names(&self) -> Vec<String> {
        let spaces = self.service.registry.system.spaces();
        spaces.numbers.keys().filter(|name| self.reading_role(name).is_some()).cloned().collect()
    }

    /// Describes one of [`Self::space_names`] that runs on this server.
    pub async fn describe_space(&self, name: &str) -> Result<SpaceInfo> {
        let space = self.reading_role(name).map(|_| self.service.registry.get(name)).transpose()?;
        let Some((caller, space)) = space.and_then(|space| Some((self.reader_of(&space)?, space))) else {
            refuse!(Forbidden, "this needs the role viewer, user or admin in that space")
        };
        Ok(named(&space, space.engine.call(caller, None, Duration::ZERO, GetInfo).await?))
    }
}

impl Authorized<can::View> {
    pub async fn space_info(&self) -> Result<SpaceInfo> {
        Ok(named(&*self.space()?, self.ask(GetInfo).await?))
    }

    pub async fn usage_report(&self) -> Result<UsageReport> {
        self.ask(GetUsageReport).await
    }
}

impl Authorized<can::ManageSpace> {
    /// Creates the space unless it exists or the settings are invalid, and returns whether it did. It may come to run on
    /// another server, so applying the settings is left to [`Self::configure_space`] there.
    pub async fn create_space(&self, settings: &SpaceSettings) -> Result<bool> {
        settings.hints.as_ref().map(Documents::check_hints).transpose()?;
        settings.policy.as_deref().map(policy).transpose()?;
        let name = self.space_name.clone();
        self.blocking(move |service| service.registry.create(&name)).await
    }

    pub async fn configure_space(&self, settings: SpaceSettings, once: Idempotency<'_>) -> Result<SpaceInfo> {
        let (space, name) = (self.space()?, self.space_name.clone());
        if let Some(shared) = settings.shared {
            self.blocking(move |service| service.registry.share(&name, shared)).await?;
        }
        if let Some(name) = settings.policy {
            self.ask(SetPolicy(policy(&name)?)).await?;
        }
        let info = match settings.hints {
            Some(hints) => self.send(self.keyed(&once)?, SetHints(hints)).await?,
            None => self.ask(GetInfo).await?,
        };
        Ok(named(&space, info))
    }

    pub async fn delete_space(&self, once: Idempotency<'_>) -> Result<()> {
        let (name, keyed) = (self.space_name.clone(), self.keyed(&once)?);
        self.blocking(move |service| service.registry.delete(&name, keyed)).await
    }
}
