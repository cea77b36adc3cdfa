//! The list of the services that a space's sites offer, and the choice of the one that a call means.

use super::{CallNeeds, Service};
use crate::spec::JobSpec;
use crate::text::excerpt;
use crate::wire::message;
use crate::{Invalid, invalid};
use std::collections::BTreeSet;

message! {
    /// The services that the caller can use, by name and version.
    pub struct ServiceList {
        pub services: Vec<OfferedService>,
        /// The space was loaded so recently that its sites may not have reconnected yet.
        pub settling: bool,
    }

    /// A service, and where it is offered.
    pub struct OfferedService {
        #[serde(flatten)]
        pub service: Service,
        pub sites: BTreeSet<String>,
        /// The sites that offer the same name and version with another signature.
        pub conflicts: BTreeSet<String>,
    }
}

/// Splits `NAME@VERSION`.
pub fn split_version(title: &str) -> (&str, Option<&str>) {
    title.split_once('@').map_or((title, None), |(name, version)| (name, Some(version)))
}

fn listed(names: impl Iterator<Item = String>) -> String {
    Vec::from_iter(BTreeSet::from_iter(names).into_iter().take(30)).join(", ")
}

impl Service {
    /// Whether the two go by one name and version, but cannot serve each other's calls.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (&self.name, &self.version) == (&other.name, &other.version) && self.signature != other.signature
    }
}

impl ServiceList {
    /// Lists what these sites offer.
    #[doc(hidden)]
    pub fn of<'a>(offers: impl Iterator<Item = (&'a str, &'a Service)>) -> Self {
        let mut by_title = std::collections::BTreeMap::<_, Vec<OfferedService>>::new();
        for (site, service) in offers {
            let namesakes = by_title.entry((&service.name, &service.version)).or_default();
            let is_same =
                |known: &Service| (&known.signature, &known.needs) == (&service.signature, &service.needs);
            match namesakes.iter_mut().find(|known| is_same(&known.service)) {
                Some(known) => _ = known.sites.insert(site.into()),
                None => namesakes.push(OfferedService {
                    service: service.clone(),
                    sites: [site.into()].into(),
                    conflicts: BTreeSet::new(),
                }),
            }
        }
        let with_conflicts = |namesakes: Vec<OfferedService>| {
            let one = |offered: &OfferedService| {
                let others = namesakes.iter().filter(|other| other.service.conflicts_with(&offered.service));
                OfferedService {
                    conflicts: others.flat_map(|other| other.sites.clone()).collect(),
                    ..offered.clone()
                }
            };
            namesakes.iter().map(one).collect::<Vec<_>>()
        };
        Self { settling: false, services: by_title.into_values().flat_map(with_conflicts).collect() }
    }

    /// The service that `NAME` or `NAME@VERSION` means at these sites, or at any. Where the sites' needs differ, it has the largest.
    pub fn find(&self, title: &str, sites: &[String]) -> Result<Service, Invalid> {
        let (name, version) = split_version(title);
        self.find_signed((name, version, ""), sites)
    }

    fn find_signed(&self, wanted: (&str, Option<&str>, &str), sites: &[String]) -> Result<Service, Invalid> {
        let is_there = |offered: &&OfferedService| {
            sites.is_empty() || sites.iter().any(|site| offered.sites.contains(site))
        };
        let there = || self.services.iter().filter(is_there);
        let fitting: Vec<_> = there().filter(|offered| offered.service.serves(wanted)).collect();
        let Some(first) = fitting.first().map(|offered| &offered.service) else {
            let title = wanted.1.map_or(wanted.0.into(), |version| format!("{}@{version}", wanted.0));
            let place = if sites.is_empty() {
                String::new()
            } else {
                format!(" named {}", excerpt(&sites.join(" or ")))
            };
            let known = listed(there().map(|offered| offered.service.title()));
            let fix = if known.is_empty() {
                "start a taker whose site file has it".into()
            } else {
                format!("on offer: {known}")
            };
            invalid!("no connected site{place} offers you the service {}; {fix}", excerpt(&title));
        };
        if fitting.iter().any(|other| other.service.version != first.version) {
            let versions = fitting.iter().map(|other| other.service.title());
            invalid!(
                "several versions of {} are on offer; name one of {}, or choose a site",
                first.name,
                listed(versions)
            );
        } else if fitting.iter().any(|other| other.service.conflicts_with(first)) {
            invalid!(
                "the sites {} offer {} with different signatures; choose a site, or have them give each its own version",
                listed(fitting.iter().flat_map(|other| other.sites.clone())),
                first.title()
            );
        }
        let needs = || fitting.iter().map(|offered| &offered.service.needs);
        let needs = CallNeeds {
            cpus: needs().filter_map(|needs| needs.cpus).max(),
            memory: needs().filter_map(|needs| needs.memory).max(),
            gpus: needs().filter_map(|needs| needs.gpus).max(),
            time_seconds: needs().filter_map(|needs| needs.time_seconds).reduce(f64::max),
        };
        Ok(Service { needs, ..first.clone() })
    }

    /// Completes and checks a description, if it is of calls. With `has_later_values`, a workflow fills in more placeholders.
    #[doc(hidden)]
    pub fn resolve(&self, spec: &mut JobSpec, has_later_values: bool) -> Result<(), Invalid> {
        let Some((name, version, signature)) = spec.called_service() else { return Ok(()) };
        let (name, named_version) = split_version(name);
        let is_namesake = |offered: &OfferedService| {
            offered.service.name == name
                && offered.service.version.as_deref() == version
                && offered.service.signature != signature
        };
        let service =
            match self.find_signed((name, version.or(named_version), signature), &spec.requires.sites) {
                Err(_) if !signature.is_empty() && self.services.iter().any(is_namesake) => {
                    invalid!("the service {} has another signature now; look it up again", excerpt(name))
                }
                // Whoever knew the signature has checked the call, and its site may only be restarting.
                Err(_) if !signature.is_empty() => return Ok(()),
                found => found?,
            };
        service.assign(spec);
        service.check_calls(spec, has_later_values)
    }
}
