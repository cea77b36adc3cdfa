//! The resources and runtimes that a site lists.

use super::units::text_of;
use crate::Site;
use crate::os::lock::Lock;
use crate::os::tool;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use space_model::spec::{Amount, Offer, Runtime};
use std::collections::BTreeSet;
use xxhash_rust::xxh3::xxh3_128;

#[derive(Debug, Clone)]
pub enum Listed {
    Count(Amount),
    Items(Vec<String>),
}

impl<'de> Deserialize<'de> for Listed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = toml::Value::deserialize(deserializer)?;
        let Some(items) = value.as_array() else {
            return text_of(&value).parse().map(Self::Count).map_err(D::Error::custom);
        };
        let (items, mut seen) = (items.iter().map(text_of).collect::<Vec<_>>(), BTreeSet::new());
        match items.iter().find(|item| item.is_empty() || item.contains([',', '\0']) || !seen.insert(*item)) {
            Some(item) => {
                Err(D::Error::custom(format!("the item {item:?} is empty, has a comma or is listed twice")))
            }
            None => Ok(Self::Items(items)),
        }
    }
}

/// Docker's program is installed on many machines whose users may not use its daemon.
fn is_usable(runtime: &Runtime) -> bool {
    let has_daemon = || {
        let address = std::env::var("DOCKER_HOST").unwrap_or_else(|_| "unix:///var/run/docker.sock".into());
        address
            .strip_prefix("unix://")
            .is_some_and(|path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok())
    };
    tool::find(runtime.name()).is_some() && (*runtime != Runtime::Docker || has_daemon())
}

impl Site {
    pub(crate) fn runtimes(&self) -> Vec<Runtime> {
        match &self.runtimes {
            _ if self.applications_only => Vec::new(),
            Some(listed) => listed.clone(),
            None if self.serves_many() => Vec::new(),
            None => Runtime::ALL.into_iter().filter(is_usable).collect(),
        }
    }

    /// Adds what is listed under `[resources]`, and the prices.
    pub(crate) fn list_resources(&self, offer: &mut Offer) {
        for (name, listed) in &self.resources {
            match listed {
                Listed::Count(count) => _ = offer.counts.insert(name.clone(), *count),
                Listed::Items(items) => _ = offer.items.insert(name.clone(), items.clone()),
            }
        }
        let is_priced = |name: &String| {
            self.pilot_of.is_none()
                || space_model::spec::check_resource_name(name).is_err()
                || self.resources.contains_key(name)
        };
        offer.prices = self.prices.clone().into_iter().filter(|(name, _)| is_priced(name)).collect();
    }

    /// The memory of the GPU at this position, if the site file states it.
    pub(crate) fn stated_gpu_memory(&self, position: usize) -> Option<u64> {
        self.gpu_memory.get(position).or(self.gpu_memory.last()).copied()
    }

    /// What a batch job can count on, since the batch system chooses its cards.
    pub(crate) fn least_gpu_memory(&self) -> Option<u64> {
        self.gpu_memory.iter().min().copied()
    }

    /// Each node has what `[resources]` lists only once. So a pilot drops what another pilot of its site holds on this node.
    pub(crate) fn lock_resources(&mut self) -> Vec<Lock> {
        let (site, mut locks) = (self.pilot_of.clone().unwrap_or_default(), Vec::new());
        self.resources.retain(|name, _| {
            let lock =
                Lock::take(&format!("resource-{:032x}", xxh3_128(format!("{site}/{name}").as_bytes())));
            lock.map(|lock| locks.push(lock)).is_some()
        });
        locks
    }
}
