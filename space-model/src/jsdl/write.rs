//! Writes one job as JSDL, in the order that the schema demands.

use super::application::LIMITS;
use super::staging::{CREATION_FLAGS, STORED};
use super::{CORE, POSIX, SPMD, extensions, recovery};
use crate::spec::{Creation, JobSpec, scheme, split_file_system};
use crate::xml::{Element, XML_NAMESPACE};

const ARCHITECTURES: [&str; 9] =
    ["sparc", "powerpc", "x86", "x86_32", "x86_64", "parisc", "mips", "ia64", "arm"];
const SYSTEMS: [&str; 6] = ["LINUX", "MACOS", "FreeBSD", "AIX", "Solaris", "WINNT"];

/// Percent-encodes the characters that people type into a URI but that are not allowed there.
fn valid_uri(uri: &str) -> String {
    // Brackets are allowed only before the path, for an IPv6 address.
    let path_start = uri
        .find("://")
        .map_or(0, |scheme| uri[scheme + 3..].find('/').map_or(uri.len(), |host| scheme + 3 + host));
    let escapes = |at: usize| {
        uri.as_bytes().get(at + 1..at + 3).is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
    };
    let mut valid = String::with_capacity(uri.len());
    for (at, byte) in uri.bytes().enumerate() {
        let allowed = match byte {
            b'%' => escapes(at),
            b'[' | b']' => at < path_start,
            b'#' => !uri[..at].contains('#'),
            _ => byte.is_ascii_alphanumeric() || b"-._~:/?@!$&'()*+,;=".contains(&byte),
        };
        if allowed {
            valid.push(byte.into())
        } else {
            valid.push_str(percent_encoding::percent_encode_byte(byte))
        }
    }
    valid
}

fn core(local: &str, text: impl AsRef<str>) -> Element {
    Element::new(CORE, local).with_text(text)
}

/// An element with these children, or `None` if there are no children.
fn group(
    namespace: &'static str,
    local: &str,
    children: impl IntoIterator<Item = Element>,
) -> Option<Element> {
    Some(Element::new(namespace, local).with_children(children))
        .filter(|element| !element.children.is_empty())
}

fn amount(local: &str, kind: &str, amount: Option<impl ToString>) -> Option<Element> {
    group(CORE, local, amount.map(|amount| core(kind, amount.to_string())))
}

/// Writes one job as a JobDefinition. If the job is part of a sweep, its values must already be bound.
pub fn write(spec: &JobSpec) -> Element {
    let labels = spec
        .labels
        .name
        .iter()
        .map(|name| core("JobName", name))
        .chain(spec.labels.description.iter().map(|text| core("Description", text)))
        .chain(spec.labels.annotations.iter().map(|text| core("JobAnnotation", text)))
        .chain(spec.labels.projects.iter().map(|text| core("JobProject", text)));
    let arch =
        spec.requires.arch.as_ref().and_then(|arch| ARCHITECTURES.into_iter().find(|known| known == arch));
    let os = spec
        .requires
        .os
        .as_ref()
        .and_then(|os| SYSTEMS.into_iter().find(|known| known.eq_ignore_ascii_case(os)));
    let description =
        Element::new(CORE, "JobDescription")
            .with_children(group(CORE, "JobIdentification", labels))
            .with_children(application(spec))
            .with_children(resources(spec, arch, os))
            .with_children(staging(spec))
            .with_children(extensions::write(
                spec,
                spec.requires.arch.as_ref().filter(|_| arch.is_none()),
                spec.requires.os.as_ref().filter(|_| os.is_none()),
            ))
            .with_children(spec.recovery.rules.iter().map(|rule| {
                recovery::write_rule(rule).with_children(rule.alternative.as_deref().map(write))
            }));
    Element::new(CORE, "JobDefinition").with_child(description)
}

fn application(spec: &JobSpec) -> Option<Element> {
    let posix = |local, text: &String| {
        let element =
            match split_file_system(text).filter(|(name, _)| spec.files.file_systems.contains_key(*name)) {
                Some((name, path)) => {
                    Element::new(POSIX, local).with_text(path).with_attribute("filesystemName", name)
                }
                None => Element::new(POSIX, local).with_text(text),
            };
        if element.text() == element.content {
            element
        } else {
            element.with_attribute_in(XML_NAMESPACE, "space", "preserve")
        }
    };
    let paths = [
        ("Input", &spec.command.stdin),
        ("Output", &spec.command.stdout),
        ("Error", &spec.command.stderr),
        ("WorkingDirectory", &spec.command.cwd),
    ];
    let program = spec
        .command
        .executable
        .iter()
        .map(|path| posix("Executable", path))
        .chain(spec.command.arguments.iter().map(|argument| posix("Argument", argument)))
        .chain(paths.iter().filter_map(|(local, path)| Some(posix(local, path.as_ref()?))))
        .chain(
            spec.command
                .env
                .iter()
                .map(|(name, value)| posix("Environment", value).with_attribute("name", name)),
        );
    let limits =
        spec.requires
            .time_seconds
            .map(|seconds| posix("WallTimeLimit", &seconds.ceil().to_string()))
            .into_iter()
            .chain(LIMITS.iter().filter_map(|(local, limit)| {
                Some(posix(local, &spec.requires.limits.get(limit)?.to_string()))
            }));
    let parts = match &spec.requires.parallel {
        None => [group(POSIX, "POSIXApplication", program.chain(limits)), None],
        Some(parallel) => {
            let shape = [
                ("NumberOfProcesses", parallel.processes),
                ("ProcessesPerHost", parallel.processes_per_node),
                ("ThreadsPerProcess", parallel.threads),
            ];
            let shape = shape
                .into_iter()
                .filter_map(|(local, count)| Some(Element::new(SPMD, local).with_text(count?.to_string())));
            let variation = Element::new(SPMD, "SPMDVariation").with_text(&parallel.variation);
            [
                group(SPMD, "SPMDApplication", program.chain(shape).chain([variation])),
                group(POSIX, "POSIXApplication", limits),
            ]
        }
    };
    let names = [
        ("ApplicationName", &spec.command.application),
        ("ApplicationVersion", &spec.command.application_version),
    ];
    let names = names.into_iter().filter_map(|(local, text)| Some(core(local, text.as_ref()?)));
    group(CORE, "Application", names.chain(parts.into_iter().flatten()))
}

fn resources(spec: &JobSpec, arch: Option<&str>, os: Option<&str>) -> Option<Element> {
    let hosts = group(CORE, "CandidateHosts", spec.requires.hosts.iter().map(|host| core("HostName", host)));
    let file_systems = spec.files.file_systems.iter().map(|(name, file_system)| {
        let mount_point = file_system.mount_point.iter().map(|folder| core("MountPoint", folder));
        Element::new(CORE, "FileSystem").with_attribute("name", name).with_children(mount_point)
    });
    let rest = [
        spec.requires.exclusive.then(|| core("ExclusiveExecution", "true")),
        group(CORE, "OperatingSystem", amount("OperatingSystemType", "OperatingSystemName", os)),
        amount("CPUArchitecture", "CPUArchitectureName", arch),
        amount("IndividualCPUCount", "Exact", spec.requires.cpus.filter(|cpus| cpus.is_whole())),
        amount("IndividualPhysicalMemory", "LowerBoundedRange", spec.requires.memory),
        amount("IndividualDiskSpace", "LowerBoundedRange", spec.requires.disk),
        amount("TotalResourceCount", "Exact", spec.requires.nodes),
    ];
    group(CORE, "Resources", hosts.into_iter().chain(file_systems).chain(rest.into_iter().flatten()))
}

fn staging(spec: &JobSpec) -> impl Iterator<Item = Element> {
    let entry = |name: &str, creation: Creation, delete: bool, end: &str, uri: Option<&str>| {
        let (file_system, path) =
            split_file_system(name).map_or((None, name), |(file_system, path)| (Some(file_system), path));
        let flag = CREATION_FLAGS
            .iter()
            .find(|(_, known)| *known == creation)
            .map(|(flag, _)| core("CreationFlag", flag));
        Element::new(CORE, "DataStaging")
            .with_child(core("FileName", path))
            .with_children(file_system.map(|name| core("FilesystemName", name)))
            .with_children(flag)
            .with_children(delete.then(|| core("DeleteOnTermination", "true")))
            .with_children(amount(end, "URI", uri.map(valid_uri)))
    };
    let inputs = spec.files.inputs.iter().map(move |input| {
        let is_uri = scheme(&input.source).is_some() || input.source.starts_with("data:");
        let uri = format!("{}{}", if is_uri { "" } else { STORED }, input.source);
        let replacements = input.replace.iter().map(|(text, with)| {
            Element::new(crate::NAMESPACE, "Replace").with_attribute("text", text).with_text(with)
        });
        entry(&input.name, input.creation, input.delete, "Source", Some(&uri)).with_children(replacements)
    });
    let outputs = spec.files.outputs.iter().filter(|output| output.literal || output.target.is_some());
    inputs.chain(outputs.map(move |output| {
        entry(&output.name, output.creation, output.delete, "Target", output.target.as_deref())
    }))
}
