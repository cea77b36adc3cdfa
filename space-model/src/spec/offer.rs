//! A taker's offer, which states the resources that it has and the jobs that it accepts.

use super::{Amount, MAX_MONEY, check_resource_name, is_default};
use crate::{Invalid, invalid, limits};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// The size of a machine, or of what a batch system gives out on one node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[cfg_attr(not(feature = "programs"), non_exhaustive)]
pub struct Resources {
    pub cpus: u64,
    /// Bytes.
    pub memory: u64,
    pub gpus: u64,
}

impl Resources {
    fn combine(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        Self {
            cpus: by(self.cpus, other.cpus),
            memory: by(self.memory, other.memory),
            gpus: by(self.gpus, other.gpus),
        }
    }

    #[doc(hidden)]
    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    #[doc(hidden)]
    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    /// How many times these resources fit into `room`, or `None` if they are all zero.
    #[doc(hidden)]
    pub fn count_in(self, room: Self) -> Option<u64> {
        let parts = [(room.cpus, self.cpus), (room.memory, self.memory), (room.gpus, self.gpus)];
        parts.into_iter().filter_map(|(room, part)| room.checked_div(part)).min()
    }

    #[doc(hidden)]
    pub fn within(self, room: Self) -> bool {
        self.minus(room) == Self::default()
    }
}

/// A taker's description of itself, so that it is handed only jobs that it can run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Offer {
    pub resources: Resources,
    /// The bytes under its work folder that jobs can book.
    pub disk: Option<u64>,
    /// The memory of each GPU in bytes, or zero if that is unknown.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_memory: Vec<u64>,
    /// The named resources that are counted.
    #[serde(skip_serializing_if = "is_default")]
    pub counts: BTreeMap<String, Amount>,
    /// The named resources whose items are handed out one by one.
    #[serde(skip_serializing_if = "is_default")]
    pub items: BTreeMap<String, Vec<String>>,
    /// The programs that it may run containers and build environments with, the preferred first.
    #[serde(skip_serializing_if = "is_default")]
    pub runtimes: Vec<String>,
    /// The names of the space's limits, which any taker's jobs can draw on. The server fills this in.
    #[doc(hidden)]
    #[serde(skip)]
    pub space_limits: std::sync::Arc<BTreeSet<String>>,
    pub arch: String,
    pub os: String,
    pub host: String,
    /// Application names, each with its version if the site states one.
    pub applications: BTreeMap<String, Option<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub services: Vec<crate::service::Service>,
    pub tags: BTreeSet<String>,
    /// The URI schemes that it can stage.
    pub schemes: BTreeSet<String>,
    /// The features that the taker has beyond those of version 0.1.0, such as `bash`.
    #[serde(skip_serializing_if = "is_default")]
    pub features: BTreeSet<String>,
    /// How long the taker will keep running, counted from this message.
    pub seconds_left: Option<f64>,
    /// Jobs that are still running when `seconds_left` runs out are allowed to finish.
    #[serde(skip_serializing_if = "is_default")]
    pub overtime: bool,
    /// A pilot that got less time than usual because of estimates. It gets no at-most-once job without a time limit.
    #[serde(skip_serializing_if = "is_default")]
    pub shortened: bool,
    /// Whether the taker sees each shared folder that it was asked about, by fingerprint.
    #[serde(skip_serializing_if = "is_default")]
    pub folders: BTreeMap<String, bool>,
    /// Whether the taker accepts short jobs before it has room for them.
    pub prefetch: bool,
    /// The site has configured the accounts under which different owners' jobs run. The taker role requires this.
    pub many_owners: bool,
    /// The only owners whose jobs it accepts.
    pub owners: Option<BTreeSet<String>>,
    /// The taker runs only its configured applications, and no job with its own program, setup lines or variables.
    pub applications_only: bool,
    /// The most that one job may ask for.
    pub job_cpus: Option<u64>,
    pub job_memory: Option<u64>,
    pub job_seconds: Option<f64>,
    /// The most nodes that a parallel job can get. Zero means that the taker starts no parallel jobs.
    #[serde(skip_serializing_if = "is_default")]
    pub nodes: u64,
    /// Set if the taker submits jobs to a batch system. `resources` then describes one node.
    #[serde(skip_serializing_if = "is_default")]
    pub queue: Option<Queue>,
    /// For a pilot, the name of the taker that submitted it.
    #[serde(skip_serializing_if = "is_default")]
    pub site: Option<String>,
    /// The taker accepts only jobs whose tuples match this template.
    #[serde(skip_serializing_if = "is_default")]
    pub template: Option<String>,
    /// The taker accepts only jobs of these batches, and prefers those listed first. The server then sends it the `demand`.
    #[serde(skip_serializing_if = "is_default")]
    pub batches: Option<Vec<u64>>,
    /// The server learns run times separately for each CPU type.
    #[serde(skip_serializing_if = "is_default")]
    pub cpu_type: String,
    /// The speed relative to other sites, where 1 is normal. If it is not set, the server learns the speed of the CPU type.
    #[serde(skip_serializing_if = "is_default")]
    pub speed: Option<f64>,
    /// The price of a core-hour.
    #[serde(skip_serializing_if = "is_default")]
    pub price: f64,
    /// The prices of an hour of other resources: `gpus`, a GiB of `memory` or `disk`, and named ones.
    #[serde(skip_serializing_if = "is_default")]
    pub prices: BTreeMap<String, f64>,
    /// The rate of its link to the server in bytes per second, until that is measured.
    #[serde(skip_serializing_if = "is_default")]
    pub bandwidth: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub link: Link,
    /// Where it can keep outputs.
    #[serde(skip_serializing_if = "is_default")]
    pub store: Option<SiteStore>,
    /// The names of the remedies that it can be asked for.
    #[serde(skip_serializing_if = "is_default")]
    pub remedies: Vec<String>,
    /// Its sensors' readings, and the latest of any of its pilots. The server fills these in.
    #[doc(hidden)]
    #[serde(skip)]
    pub readings: std::sync::Arc<super::Readings>,
    #[doc(hidden)]
    #[serde(skip)]
    pub pilot_readings: Option<std::sync::Arc<super::Readings>>,
}

/// What a taker has measured of its link to the server. The rates are in bytes per second, for all transfers together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[cfg_attr(not(feature = "programs"), non_exhaustive)]
pub struct Link {
    #[serde(skip_serializing_if = "is_default")]
    pub download_rate: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub upload_rate: Option<u64>,
    /// The transfers that are under way.
    pub downloads: u32,
    pub uploads: u32,
}

/// A folder in which a site keeps outputs. A head node and its pilots share one.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
pub struct SiteStore {
    /// Random, and shown to nobody, so that only the takers that can read the folder know it.
    pub id: String,
    /// The most bytes that it may hold. Set by the one taker that sends and removes its files.
    #[serde(skip_serializing_if = "is_default")]
    pub limit: Option<u64>,
}

/// How a taker uses its batch system.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Queue {
    /// The most jobs that the taker holds (`jobs`), and the most of those that have not started (`waiting`).
    pub jobs: u64,
    pub waiting: u64,
    /// A job that has waited this long is recalled if another taker could start it.
    pub patience_seconds: f64,
    /// How long each pilot takes jobs. If this is set, the taker itself gets only parallel jobs, and is sent the `demand`.
    pub pilot_seconds: Option<f64>,
    /// The most cores that the taker would use at once, or zero if that is unknown.
    #[serde(skip_serializing_if = "is_default")]
    pub cpus: u64,
    /// The expected start of one more job, by ascending number of cores. The last entry also applies to larger jobs.
    #[serde(skip_serializing_if = "is_default")]
    pub starts: Vec<ExpectedStart>,
}

/// A job of at most this many cores would start this long after the message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
pub struct ExpectedStart {
    pub cpus: u64,
    pub seconds: f64,
}

impl Offer {
    /// Rejects values that the scheduler could not work with.
    pub fn check(&self) -> Result<(), Invalid> {
        let is_known =
            |name: &&String| matches!(&***name, "gpus" | "memory" | "disk") || self.named(name).is_some();
        self.counts.keys().chain(self.items.keys()).try_for_each(|name| check_resource_name(name))?;
        for service in &self.services {
            let name = crate::text::excerpt(&service.name);
            service.check().map_err(|error| error.within(format_args!("the service {name}")))?;
        }
        if !self.prices.values().chain([&self.price]).all(|price| (0.0..=MAX_MONEY).contains(price)) {
            invalid!("a price lies between 0 and {MAX_MONEY}");
        } else if let Some(name) = self.prices.keys().find(|name| !is_known(name)) {
            invalid!(
                "{} can have no price; gpus, memory, disk and those under [resources] can",
                crate::text::excerpt(name)
            );
        } else if self.counts.len() + self.items.len() > limits::RESOURCE_NAMES {
            invalid!("a site lists at most {} resources", limits::RESOURCE_NAMES);
        } else if self.speed.is_some_and(|speed| !(0.001..=1000.0).contains(&speed)) {
            invalid!("a speed lies between 0.001 and 1000, where 1 is usual");
        } else if self.bandwidth == Some(0) {
            invalid!("a bandwidth is above zero, as in \"100M\"");
        } else if self.store.as_ref().is_some_and(|store| store.id.len() > limits::NAME_BYTES) {
            invalid!("a store's id has at most {} bytes", limits::NAME_BYTES);
        } else if self.cpu_type.len() > limits::NAME_BYTES {
            invalid!("a cpu_type has at most {} bytes", limits::NAME_BYTES);
        }
        Ok(())
    }

    pub fn has_pilots(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.pilot_seconds.is_some())
    }

    pub fn wants_demand(&self) -> bool {
        self.has_pilots() || self.batches.is_some()
    }

    pub fn sees(&self, fingerprint: &str) -> bool {
        self.folders.get(fingerprint) == Some(&true)
    }

    pub fn accepts(&self, owner: &str) -> bool {
        self.owners.as_ref().is_none_or(|owners| owners.contains(owner))
    }
}
