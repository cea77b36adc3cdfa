//! A job's requirements, and how they are matched against a taker's offer.

use super::parallel::Shape;
use super::{
    Amount, Feature, JobSpec, Offer, Runtime, SharedFolders, Software, TakerExpression, is_default, scheme,
};
use crate::service::{CallNeeds, Service};
use crate::text::{counted, names_host};
use crate::units::{self, format_duration, format_size};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

pub type NamedAmounts = BTreeMap<String, Amount>;

/// What a job asks for on each node.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub cpus: Amount,
    pub memory: u64,
    pub gpus: Amount,
}

/// Everything about a job that decides where it can run. Jobs with equal needs share a queue.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Needs {
    pub resources: Request,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) disk: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) gpu_memory: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub named: NamedAmounts,
    /// The memory in `resources` is zero, unless an attempt has needed more than was learned.
    #[serde(skip_serializing_if = "is_default")]
    pub auto_memory: bool,
    #[serde(skip_serializing_if = "is_default")]
    software: Option<Software>,
    #[serde(skip_serializing_if = "is_default")]
    pub exclusive: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub at_most_once: bool,
    /// The job gets an earlier job's result if there is one, and enters a queue only if there is none.
    #[serde(skip_serializing_if = "is_default")]
    pub reuse: bool,
    /// The job has an effort or inputs, so the server measures it once it is ready.
    #[serde(skip_serializing_if = "is_default")]
    pub has_size: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub has_checkpoints: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub rank: Option<TakerExpression>,
    #[serde(skip_serializing_if = "is_default")]
    require: Option<TakerExpression>,
    /// The job has its own program, setup lines, variables or environments, any of which can run arbitrary code.
    #[serde(skip_serializing_if = "is_default")]
    own_code: bool,
    /// Set if the job needs several nodes or a launcher.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) shape: Option<Shape>,
    #[serde(skip_serializing_if = "is_default")]
    pub time: Option<Duration>,
    /// The least time that a taker must have left, set after the job has outlasted an earlier taker. It does not limit the job.
    #[serde(skip_serializing_if = "is_default")]
    pub least_time: Option<Duration>,
    #[serde(skip_serializing_if = "is_default")]
    application: Option<(String, Option<String>)>,
    /// Set if the application is a service: its signature.
    #[serde(skip_serializing_if = "is_default")]
    service: Option<Box<str>>,
    #[serde(skip_serializing_if = "is_default")]
    arches: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    os: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub tags: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    sites: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    hosts: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    excluded_hosts: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub shared_folders: SharedFolders,
    #[serde(skip_serializing_if = "is_default")]
    schemes: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    features: BTreeSet<Feature>,
}

/// Normalizes an architecture's name, so that `amd64` becomes `x86_64`.
pub fn canonical_arch(name: &str) -> String {
    match name.to_lowercase().as_str() {
        "amd64" | "x64" => "x86_64".into(),
        "arm64" => "aarch64".into(),
        "x86_32" | "i386" | "i686" => "x86".into(),
        "ppc64" | "ppc64le" => "powerpc64".into(),
        other => other.into(),
    }
}

impl JobSpec {
    #[doc(hidden)]
    pub fn needs(&self) -> Needs {
        let sources = self.files.inputs.iter().map(|input| input.source.as_str());
        let uris = sources.chain(self.files.outputs.iter().filter_map(|output| output.target.as_deref()));
        let by_name = self.command.executable.is_none() && self.command.executables.is_empty();
        let only_arches = self
            .command
            .executables
            .keys()
            .filter(|_| self.command.executable.is_none() || self.requires.arch.is_some());
        let hosts = || self.requires.hosts.iter();
        Needs {
            resources: Request {
                cpus: self.requires.cpus.unwrap_or(Amount::ONE),
                memory: self.requires.memory.unwrap_or(0),
                gpus: self.requires.gpus.unwrap_or_default(),
            },
            gpu_memory: self.requires.gpu_memory.unwrap_or(0),
            named: self.requires.resources.clone(),
            auto_memory: self.requires.auto_memory,
            software: self.software(),
            disk: self.requires.disk.unwrap_or(0),
            exclusive: self.requires.exclusive,
            at_most_once: self.recovery.at_most_once,
            reuse: self.caching.reuse,
            has_size: self.has_size(),
            has_checkpoints: !self.recovery.checkpoint.is_empty(),
            rank: self.hints.rank.clone().map(Into::into),
            require: self.hints.require.clone().map(Into::into),
            own_code: !by_name
                || !self.command.setup.is_empty()
                || self.recovery.undo.is_some()
                || !self.command.env.is_empty()
                || !self.command.activate.is_empty()
                || self.software().is_some()
                || self.command.call.is_some(),
            shape: Shape::of(self),
            time: self.requires.time_seconds.map(units::seconds),
            least_time: None,
            application: self
                .command
                .application
                .clone()
                .filter(|_| by_name)
                .map(|name| (name, self.command.application_version.clone())),
            service: self.command.service.as_deref().map(Box::from),
            arches: self.requires.arch.iter().chain(only_arches).map(|arch| canonical_arch(arch)).collect(),
            os: self.requires.os.as_deref().map(str::to_lowercase),
            tags: self.requires.tags.clone(),
            sites: self.requires.sites.clone(),
            hosts: hosts().filter(|host| !host.starts_with('!')).cloned().collect(),
            excluded_hosts: hosts().filter_map(|host| host.strip_prefix('!')).map(String::from).collect(),
            shared_folders: self.requires.shared_folders.clone(),
            schemes: uris.filter_map(scheme).chain(self.requires.schemes.iter().cloned()).collect(),
            features: self.features(),
        }
    }
}

/// Something that a job needs and a taker does not have.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum UnmetRequirement<'a> {
    Count(u64, &'static str),
    Bytes(u64, &'static str),
    Time(Duration),
    /// Like `Time`, but even a new pilot of the site would not have that much.
    PilotTime(Duration),
    Launcher,
    /// The site submits each job to a batch system, where no taker could do this for it.
    Pilots(&'static str),
    /// So many GPUs with at least this much memory each.
    GpuMemory(u64, u64),
    /// So much of a named resource. The flag says whether the site lists it at all.
    Resource(&'a str, Amount, bool),
    /// One of these.
    Runtime(&'static [Runtime]),
    Feature(Feature),
    /// A condition, and the taker's readings in it.
    Readings(&'a str, String),
    /// The site's policy forbids this, or allows less of it.
    Permission(String),
    Application(&'a str, Option<&'a str>),
    /// The flag says whether the taker has it with another signature.
    Service(&'a str, Option<&'a str>, bool),
    Named(&'static str, &'a str),
    OneOf(&'static str, &'a [String]),
}

impl fmt::Display for UnmetRequirement<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Count(count, what) => f.write_str(&counted(count, what)),
            Self::Bytes(bytes, what) => write!(f, "{} of {what}", format_size(bytes)),
            Self::Time(time) => write!(f, "{} of time left", format_duration(time)),
            Self::PilotTime(time) => {
                write!(f, "{} of time left in a new pilot (its `pilots.time`)", format_duration(time))
            }
            Self::Launcher => f.write_str("a launcher for parallel jobs"),
            Self::Pilots(purpose) => write!(f, "pilots {purpose} (`mode = \"pilot\"`)"),
            Self::GpuMemory(1, bytes) => write!(f, "a GPU that is known to have {}", format_size(bytes)),
            Self::GpuMemory(count, bytes) => {
                write!(f, "{count} GPUs that are known to have {}", format_size(bytes))
            }
            Self::Resource(name, amount, true) => write!(f, "{amount} of {name}"),
            Self::Resource(name, ..) => {
                write!(f, "the resource {name} (list it under `[resources]`, or use `space limit set`)")
            }
            Self::Runtime(any) => {
                let names: Vec<_> = any.iter().map(|runtime| runtime.name()).collect();
                write!(f, "{} among its `runtimes`", names.join(" or "))
            }
            Self::Feature(feature) => write!(f, "the feature {} (upgrade its job-taker)", feature.name()),
            Self::Readings(condition, ref readings) => {
                write!(f, "what the job requires, {condition} ({readings})")
            }
            Self::Permission(ref what) => write!(f, "its site's permission for {what}"),
            Self::Application(name, None) => write!(f, "the application {name}"),
            Self::Application(name, Some(version)) => write!(f, "the application {name} {version}"),
            Self::Service(name, version, differs) => {
                let version = version.map(|version| format!("@{version}")).unwrap_or_default();
                let which = if differs { " with the signature that it had at the call" } else { "" };
                write!(f, "the service {name}{version}{which}")
            }
            Self::Named(what, name) => write!(f, "the {what} {name}"),
            Self::OneOf(what, names) => write!(f, "the {what} {}", names.join(" or ")),
        }
    }
}

impl Needs {
    pub fn has_undo(&self) -> bool {
        self.features.contains(&Feature::Undo)
    }

    pub fn is_parallel(&self) -> bool {
        self.shape.is_some()
    }

    /// The runtimes of which the taker must have one for the job's image or environment.
    fn runtimes(&self, offer: &Offer) -> Option<&'static [Runtime]> {
        Some(self.software?.runtimes(self.is_parallel() || offer.queue.is_some() && !offer.has_pilots()))
    }

    /// The taker's first runtime that can provide the job's image or environment.
    pub fn runtime(&self, offer: &Offer) -> Option<Runtime> {
        let any = self.runtimes(offer)?;
        offer.runtimes.iter().find_map(|name| any.iter().find(|runtime| runtime.name() == name)).copied()
    }

    /// For a call of a service, that service as the taker offers it.
    pub fn service<'o>(&self, offer: &'o Offer) -> Option<&'o Service> {
        let (signature, (name, version)) = (self.service.as_deref()?, self.application.as_ref()?);
        offer.services.iter().find(|service| service.serves((name, version.as_deref(), signature)))
    }

    fn lacks_application(&self, offer: &Offer) -> Option<UnmetRequirement<'_>> {
        let (name, version) = self.application.as_ref()?;
        if let Some(CallNeeds { cpus, memory, gpus, .. }) = self.service(offer).map(|service| &service.needs)
        {
            let asked = self.resources;
            let is_short = *cpus > Some(asked.cpus)
                || *gpus > Some(asked.gpus)
                || *memory > Some(asked.memory) && !self.auto_memory;
            return is_short.then(|| {
                UnmetRequirement::Permission("a call that asks for less than its service needs".into())
            });
        } else if self.service.is_some() {
            let differs = offer.services.iter().any(|service| service.serves((name, version.as_deref(), "")));
            return Some(UnmetRequirement::Service(name, version.as_deref(), differs));
        }
        let is_other =
            |offered: &Option<String>| offered.is_some() && version.is_some() && offered != version;
        offer
            .applications
            .get(name)
            .is_none_or(is_other)
            .then_some(UnmetRequirement::Application(name, version.as_deref()))
    }

    fn lacks_resources<'a>(&'a self, offer: &Offer) -> impl Iterator<Item = UnmetRequirement<'a>> {
        let is_direct = offer.queue.is_some() && !self.is_for_pilots(offer);
        self.named.iter().filter_map(move |(name, wanted)| match offer.named(name) {
            Some(_) if is_direct => Some(UnmetRequirement::Pilots("to share out its `[resources]`")),
            Some(has) => (*wanted > has).then_some(UnmetRequirement::Resource(name, *wanted, true)),
            None => (!offer.space_limits.contains(name))
                .then_some(UnmetRequirement::Resource(name, *wanted, false)),
        })
    }

    /// Whether a taker with this offer would leave the job to its pilots.
    pub fn is_for_pilots(&self, offer: &Offer) -> bool {
        self.shape.is_none() && offer.has_pilots()
    }

    /// The requirements that keep a taker from running the job even when it is idle.
    pub fn lacks<'a>(
        &'a self,
        taker: &str,
        offer: &Offer,
        time_left: Option<Duration>,
    ) -> impl Iterator<Item = UnmetRequirement<'a>> {
        let (cpus, memory, has) =
            (self.wanted_cpus(offer).rounded_up(), self.resources.memory, offer.resources);
        let large_cards = || offer.cards().filter_map(|card| self.parts_of(offer, card)).count() as u64;
        let in_a_pilot =
            offer.queue.as_ref().and_then(|queue| queue.pilot_seconds).filter(|_| self.shape.is_none());
        let time = self.time.max(self.least_time.filter(|_| !offer.overtime));
        let time_left = time_left.into_iter().chain(in_a_pilot.map(units::seconds)).min();
        let none_of = |what, names: &'a [String], fits: &dyn Fn(&str) -> bool| {
            (!names.is_empty() && !names.iter().any(|name| fits(name)))
                .then_some(UnmetRequirement::OneOf(what, names))
        };
        let is_host = |host: &str| offer.queue.is_none() && names_host(host, &offer.host);
        let longest = offer.job_seconds.map(units::seconds);
        let forbidden = [
            (offer.shortened && self.at_most_once && self.time.is_none())
                .then(|| "an at-most-once job without a time limit in a shortened pilot".into()),
            (self.own_code && offer.applications_only)
                .then(|| "a job's own program, setup or variables".into()),
            offer
                .job_cpus
                .filter(|most| self.share(offer).cpus > *most)
                .map(|most| format!("more cores than {most}")),
            offer
                .job_memory
                .filter(|most| memory > *most)
                .map(|most| format!("more memory than {}", format_size(most))),
            longest
                .filter(|most| self.time > Some(*most))
                .map(|most| format!("more time than {}", format_duration(most))),
        ];
        let forbidden = forbidden.into_iter().flatten().map(UnmetRequirement::Permission);
        let single = [
            (cpus > has.cpus).then_some(UnmetRequirement::Count(cpus, "core")),
            match self.cards() {
                cards if cards > has.gpus => Some(UnmetRequirement::Count(cards, "GPU")),
                cards => (cards > 0 && cards > large_cards())
                    .then_some(UnmetRequirement::GpuMemory(cards, self.gpu_memory)),
            },
            self.runtimes(offer).filter(|_| self.runtime(offer).is_none()).map(UnmetRequirement::Runtime),
            (memory > has.memory).then_some(UnmetRequirement::Bytes(memory, "memory")),
            offer
                .disk
                .is_some_and(|free| self.disk > free)
                .then_some(UnmetRequirement::Bytes(self.disk, "free disk")),
            time.filter(|time| time_left.is_some_and(|left| *time > left)).map(|time| {
                if in_a_pilot.is_some_and(|seconds| time > units::seconds(seconds)) {
                    UnmetRequirement::PilotTime(time)
                } else {
                    UnmetRequirement::Time(time)
                }
            }),
            self.layout(offer).filter(|layout| layout.nodes > offer.nodes).map(|layout| {
                if offer.nodes == 0 {
                    UnmetRequirement::Launcher
                } else {
                    UnmetRequirement::Count(layout.nodes, "node")
                }
            }),
            (self.features.contains(&Feature::Calls) && offer.queue.is_some() && !offer.has_pilots())
                .then_some(UnmetRequirement::Pilots("to run calls in")),
            self.lacks_application(offer),
            (self.require.as_ref())
                .filter(|condition| !condition.admits(offer, self.is_for_pilots(offer)))
                .map(|condition| UnmetRequirement::Readings(condition.text(), condition.explain(offer))),
            self.os
                .as_deref()
                .filter(|os| *os != offer.os)
                .map(|os| UnmetRequirement::Named("operating system", os)),
            none_of("architecture", &self.arches, &|arch| runs_on(arch, &offer.arch)),
            none_of("site name", &self.sites, &|site| site == taker || offer.site.as_deref() == Some(site)),
            none_of("host name", &self.hosts, &is_host),
            // Pilots know their hosts, but a job that is submitted by itself could land anywhere.
            (self.excluded_hosts.iter())
                .find(|host| is_host(host) || offer.queue.is_some() && !self.is_for_pilots(offer))
                .map(|host| UnmetRequirement::Named("certainty of a host other than", host)),
        ];
        let tags = self
            .tags
            .iter()
            .filter(|tag| !offer.tags.contains(*tag))
            .map(|tag| UnmetRequirement::Named("tag", tag));
        let unseen = self.shared_folders.iter().filter(|(_, fingerprint)| !offer.sees(fingerprint));
        let tags = tags.chain(unseen.map(|(path, _)| UnmetRequirement::Named("submitter's folder", path)));
        let schemes = self
            .schemes
            .iter()
            .filter(|scheme| !offer.schemes.contains(*scheme))
            .map(|scheme| UnmetRequirement::Named("staging scheme", scheme));
        let features = self.features.iter().filter(|feature| !offer.features.contains(feature.name()));
        let features = features.copied().map(UnmetRequirement::Feature);
        let single = single.into_iter().flatten().chain(self.lacks_resources(offer));
        single.chain(forbidden).chain(tags).chain(schemes).chain(features)
    }
}

/// Whether a job for `wanted` can run on `arch`. JSDL names processor families, so `x86` includes `x86_64`.
pub fn runs_on(wanted: &str, arch: &str) -> bool {
    wanted == arch
        || matches!((wanted, arch), ("x86", "x86_64") | ("arm", "aarch64") | ("powerpc", "powerpc64"))
}
