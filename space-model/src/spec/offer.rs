//! What a taker has, and allows.

use super::{MOST_MONEY, is_default};
use crate::{Invalid, invalid, limits};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// What running jobs share out among themselves.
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

    /// How many times this fits into a room. None if it is nothing.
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

/// What a taker tells about itself, so that it is handed only what it can run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Offer {
    pub resources: Resources,
    /// Free bytes under its work folder.
    pub disk: Option<u64>,
    pub arch: String,
    pub os: String,
    pub host: String,
    /// Names, each with its version if the site states one.
    pub applications: BTreeMap<String, Option<String>>,
    pub tags: BTreeSet<String>,
    /// The URI schemes that it can stage.
    pub schemes: BTreeSet<String>,
    /// What its version can do that 0.1.0 cannot, such as `bash`.
    #[serde(skip_serializing_if = "is_default")]
    pub features: BTreeSet<String>,
    /// How long it will stay, counted from this message.
    pub seconds_left: Option<f64>,
    /// Jobs that run when `seconds_left` are over go on to their end.
    #[serde(skip_serializing_if = "is_default")]
    pub overtime: bool,
    /// By fingerprint, whether it sees the folders that it was asked about.
    #[serde(skip_serializing_if = "is_default")]
    pub folders: BTreeMap<String, bool>,
    /// Whether it takes short jobs ahead of having room for them.
    pub prefetch: bool,
    /// Its site has said under which accounts the jobs of many owners run. The taker role needs this.
    pub many_owners: bool,
    /// The only owners whose jobs it accepts.
    pub owners: Option<BTreeSet<String>>,
    /// It runs its applications, and no program, setup line or variable of a job's own.
    pub applications_only: bool,
    /// The most that one job may ask for.
    pub job_cpus: Option<u64>,
    pub job_memory: Option<u64>,
    pub job_seconds: Option<f64>,
    /// It starts parallel jobs, on at most this many nodes.
    #[serde(skip_serializing_if = "is_default")]
    pub nodes: u64,
    /// It hands jobs to a batch system. Its `resources` are then those of one node.
    #[serde(skip_serializing_if = "is_default")]
    pub queue: Option<Queue>,
    /// For a pilot, the name of the taker that submitted it.
    #[serde(skip_serializing_if = "is_default")]
    pub site: Option<String>,
    /// Only jobs whose tuples match this.
    #[serde(skip_serializing_if = "is_default")]
    pub template: Option<String>,
    /// Only jobs of these batches, and the first by preference. It is then told the demand.
    #[serde(skip_serializing_if = "is_default")]
    pub batches: Option<Vec<u64>>,
    /// Run times are learned for each type.
    #[serde(skip_serializing_if = "is_default")]
    pub cpu_type: String,
    /// Beside other sites, where 1 is usual. Without it, the speed of its CPU type is learned.
    #[serde(skip_serializing_if = "is_default")]
    pub speed: Option<f64>,
    /// For a core-hour.
    #[serde(skip_serializing_if = "is_default")]
    pub price: f64,
    /// The bytes a second that it gets from the server.
    #[serde(skip_serializing_if = "is_default")]
    pub bandwidth: Option<u64>,
}

/// How a taker uses its batch system.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Queue {
    /// The most jobs that it holds, and the most of those that have not started.
    pub jobs: u64,
    pub waiting: u64,
    /// A job that has waited this long is recalled if another taker could start it.
    pub patience_seconds: f64,
    /// How long its pilots take jobs. With this it is handed only parallel jobs, and told the demand.
    pub pilot_seconds: Option<f64>,
    /// The most cores that it would use at once, if it knows.
    #[serde(skip_serializing_if = "is_default")]
    pub cpus: u64,
    /// When it expects a further job to start, the narrowest first. The last holds for wider ones too.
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
    /// Refuses figures that no choice could be made by.
    pub fn check(&self) -> Result<(), Invalid> {
        if !(0.0..=MOST_MONEY).contains(&self.price) {
            invalid!("a price lies between 0 and {MOST_MONEY}");
        } else if self.speed.is_some_and(|speed| !(0.001..=1000.0).contains(&speed)) {
            invalid!("a speed lies between 0.001 and 1000, where 1 is usual");
        } else if self.bandwidth == Some(0) {
            invalid!("a bandwidth is above zero, as in \"100M\"");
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
