//! Reads the resource requirements of a JSDL document.

use super::{Reader, boolean, number, standard_name, text};
use crate::spec::Limit;
use crate::xml::Element;
use crate::{Invalid, invalid};

/// Amounts for the whole job. They are divided among its nodes once the whole definition has been read.
#[derive(Default)]
pub struct Totals {
    cpus: Option<u64>,
    memory: Option<u64>,
    disk: Option<u64>,
}

/// The smallest and largest whole number that a RangeValue allows.
struct Bounds {
    least: u64,
    most: Option<u64>,
}

/// Reads a RangeValue, which is the union of its parts. Values below `floor` are ignored.
fn bounds(range: &Element, floor: u64) -> Result<Option<Bounds>, Invalid> {
    let exclusive =
        |bound: &Element| boolean("exclusiveBound", bound.attribute("exclusiveBound").unwrap_or_default());
    let lower = |bound: &Element| {
        Ok::<_, Invalid>(if exclusive(bound)? { number(bound)?.floor() + 1.0 } else { number(bound)?.ceil() })
    };
    let upper = |bound: &Element| {
        Ok::<_, Invalid>(if exclusive(bound)? { number(bound)?.ceil() - 1.0 } else { number(bound)?.floor() })
    };
    let mut parts = Vec::new();
    if !range.text().is_empty() {
        parts.push((number(range)?.ceil(), number(range)?.ceil()));
    }
    for part in range.children.iter().filter(|part| !part.text().is_empty() || !part.children.is_empty()) {
        parts.push(match (part.local().to_ascii_lowercase().as_str(), part.child("LowerBound"), part.child("UpperBound")) {
            ("exact", ..) => {
                let epsilon = part.attribute("epsilon").and_then(|text| crate::template::number(text.trim())).unwrap_or(0.0).abs();
                let least = (number(part)? - epsilon).ceil();
                (least, (number(part)? + epsilon).floor().max(least))
            }
            ("lowerboundedrange", ..) => (lower(part)?, f64::INFINITY),
            ("upperboundedrange", ..) => (0.0, upper(part)?),
            ("range", Some(low), Some(high)) => (lower(low)?, upper(high)?),
            _ => invalid!("<{}> in <{}> is no Exact, LowerBoundedRange, UpperBoundedRange, or Range with both bounds", part.local(), range.local()),
        });
    }
    if parts.is_empty() {
        return Ok(None);
    }
    let usable =
        parts.iter().map(|(low, high)| (low.max(floor as f64), *high)).filter(|(low, high)| low <= high);
    match usable.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))) {
        Some((least, most)) => {
            Ok(Some(Bounds { least: least as u64, most: most.is_finite().then_some(most as u64) }))
        }
        None => invalid!("<{}> admits no whole number of {floor} or more", range.local()),
    }
}

fn least(range: &Element, floor: u64) -> Result<Option<u64>, Invalid> {
    Ok(bounds(range, floor)?.map(|bounds| bounds.least).filter(|least| *least > 0))
}

fn count(amount: u64) -> u32 {
    amount.try_into().unwrap_or(u32::MAX)
}

impl Reader<'_> {
    pub(super) fn resource(&mut self, resource: &Element) -> Result<(), Invalid> {
        let named =
            |local: &str| resource.descendants().find(|element| element.local() == local).and_then(text);
        if matches!(standard_name(resource), "CandidateHosts" | "OperatingSystem" | "CPUArchitecture") {
            let known = [
                "HostName",
                "OperatingSystemName",
                "OperatingSystemVersion",
                "CPUArchitectureName",
                "Description",
            ];
            if let Some(stray) = resource
                .descendants()
                .find(|element| !element.text().is_empty() && !known.contains(&element.local()))
            {
                invalid!(
                    "the text in <{}> is not understood; a host, system or processor is named in HostName, OperatingSystemName or CPUArchitectureName",
                    stray.local()
                );
            }
        }
        match standard_name(resource) {
            "CandidateHosts" => self.spec.requires.hosts.extend(resource.all("HostName").filter_map(text)),
            "FileSystem" => self.file_system(resource)?,
            "ExclusiveExecution" => {
                self.spec.requires.exclusive = boolean("<ExclusiveExecution>", resource.text())?
            }
            "OperatingSystem" => {
                self.spec.requires.os = named("OperatingSystemName")
                    .filter(|name| !matches!(name.as_str(), "other" | "Unknown" | "Not_Applicable"));
                if named("OperatingSystemVersion").is_some() {
                    self.warn("<OperatingSystemVersion> is not matched; use a tag that the sites set".into());
                }
            }
            "CPUArchitecture" => {
                self.spec.requires.arch = named("CPUArchitectureName").filter(|name| name != "other")
            }
            "IndividualCPUCount" => {
                self.spec.requires.cpus = least(resource, 1)?.map(|cpus| count(cpus).into())
            }
            "TotalResourceCount" => self.spec.requires.nodes = least(resource, 1)?.map(count),
            "IndividualPhysicalMemory" => self.spec.requires.memory = least(resource, 0)?,
            "IndividualDiskSpace" => {
                self.spec.requires.disk = self.spec.requires.disk.max(least(resource, 0)?)
            }
            "TotalCPUCount" => self.totals.cpus = least(resource, 1)?,
            "TotalPhysicalMemory" => self.totals.memory = least(resource, 0)?,
            "TotalDiskSpace" => self.totals.disk = least(resource, 0)?,
            "IndividualCPUTime" | "TotalCPUTime" => self.apply_upper_bound(Limit::CpuSeconds, resource)?,
            "IndividualVirtualMemory" | "TotalVirtualMemory" => {
                self.apply_upper_bound(Limit::VirtualMemory, resource)?
            }
            name @ ("IndividualCPUSpeed" | "IndividualNetworkBandwidth") => {
                self.warn(format!("<{name}> is not matched; use a tag that the sites set"));
            }
            _ => self.other(resource)?,
        }
        Ok(())
    }

    /// Turns a range into a limit. CPU time and virtual memory are not reserved, so only the upper bound has an effect.
    fn apply_upper_bound(&mut self, limit: Limit, range: &Element) -> Result<(), Invalid> {
        if let Some(most) = bounds(range, 1)?.and_then(|bounds| bounds.most) {
            let lowest = self.spec.requires.limits.entry(limit).or_insert(most);
            *lowest = most.min(*lowest);
        }
        Ok(())
    }

    fn file_system(&mut self, file_system: &Element) -> Result<(), Invalid> {
        let Some(name) =
            file_system.attribute("name").map(str::trim).filter(|name| crate::xml::is_local_name(name))
        else {
            invalid!("<FileSystem> needs the attribute name, without spaces");
        };
        let mut mount_point = None;
        for child in &file_system.children {
            match standard_name(child) {
                "MountPoint" => mount_point = text(child),
                "DiskSpace" => self.spec.requires.disk = self.spec.requires.disk.max(least(child, 0)?),
                "FileSystemType" | "Description" => {}
                "MountSource" if child.text().is_empty() => {}
                _ => self.other(child)?,
            }
        }
        self.spec.files.file_systems.entry(name.into()).or_default().mount_point = mount_point;
        Ok(())
    }

    pub(super) fn share_totals(&mut self) {
        let Self { spec, totals, .. } = self;
        if let (None, Some(total), Some(each)) = (spec.requires.nodes, totals.cpus, spec.requires.cpus) {
            spec.requires.nodes =
                Some(count(total.div_ceil(each.rounded_up().max(1)))).filter(|nodes| *nodes > 1);
        }
        let share =
            |total: Option<u64>| total.map(|total| total.div_ceil(spec.requires.nodes.unwrap_or(1).into()));
        spec.requires.cpus = spec.requires.cpus.max(share(totals.cpus).map(|cpus| count(cpus).into()));
        spec.requires.memory = spec.requires.memory.max(share(totals.memory));
        spec.requires.disk = spec.requires.disk.max(share(totals.disk));
    }
}
