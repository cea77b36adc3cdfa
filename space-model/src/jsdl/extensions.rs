//! Reads and writes our extensions to JSDL, which are elements in the namespace `urn:jobspace:1`.

use super::{flag, number, recovery, text};
use crate::spec::{JobSpec, Limit, Output};
use crate::xml::Element;
use crate::{Invalid, NAMESPACE, invalid, text::excerpt};

pub fn read(element: &Element, spec: &mut JobSpec, warnings: &mut Vec<String>) -> Result<(), Invalid> {
    match (element.local(), element.attribute("arch")) {
        ("Reuse", _) => spec.caching.reuse = flag(element)?,
        ("IgnoresIndex", _) => spec.caching.ignores_index = flag(element)?,
        ("ReuseScope", _) => spec.caching.reuse_scope = text(element),
        ("Call", _) => spec.command.call = Some(element.text().into()),
        ("Service", _) => spec.command.service = Some(element.text().into()),
        ("GPUs", _) => spec.requires.gpus = Some(element.text().parse()?),
        ("CPUs", _) => spec.requires.cpus = Some(element.text().parse()?),
        ("GPUMemory", _) => spec.requires.gpu_memory = Some(number(element)? as u64),
        ("DiskLimit", _) => _ = spec.requires.limits.insert(Limit::Disk, number(element)? as u64),
        ("AutoMemory", _) => spec.requires.auto_memory = flag(element)?,
        ("Resource", _) => {
            let name = element.attribute("name").unwrap_or_default().trim().to_ascii_lowercase();
            spec.requires.resources.insert(name, text(element).as_deref().unwrap_or("1").parse()?);
        }
        ("Effort", _) => spec.hints.effort = text(element),
        ("Rank", _) => spec.hints.rank = text(element),
        ("Require", _) => spec.hints.require = text(element),
        ("Image", _) => spec.command.image = text(element),
        ("EnvironmentFile", _) => spec.command.environment = text(element),
        ("MaxProcesses", _) => {
            spec.requires.parallel.get_or_insert_default().max_processes = Some(number(element)? as u32)
        }
        ("Deadline", _) => spec.goal.deadline = text(element),
        ("Probability", _) => spec.goal.probability = Some(number(element)?),
        ("Budget", _) => spec.goal.budget = Some(number(element)?),
        ("Tag", _) => spec.requires.tags.extend(text(element)),
        ("Site", _) => spec.requires.sites.extend(text(element)),
        ("Scheme", _) => spec.requires.schemes.extend(text(element)),
        ("Setup", _) => spec.command.setup.extend(text(element)),
        ("Activate", _) => spec.command.activate.extend(text(element)),
        ("SharedFolder", _) => {
            let fingerprint = element.attribute("fingerprint").unwrap_or_default().trim();
            spec.requires.shared_folders.extend(text(element).map(|path| (path, fingerprint.into())))
        }
        ("Output", _) => spec.files.outputs.extend(text(element).map(Output::matching)),
        ("Architecture", _) => spec.requires.arch = text(element),
        ("OperatingSystem", _) => spec.requires.os = text(element),
        ("Executable", Some(arch)) => {
            drop(spec.command.executables.insert(arch.trim().into(), element.text().into()))
        }
        _ if recovery::read(element, spec, warnings)? => {}
        (other, _) => invalid!(
            "<{}> is not an extension in {NAMESPACE}; there are CPUs, GPUs, GPUMemory, DiskLimit, AutoMemory, Effort, Rank, Require, Resource with the attribute name, Image, EnvironmentFile, MaxProcesses, Deadline, Probability, Budget, Tag, Site, Scheme, Setup, Activate, Call, Service, SharedFolder, Reuse, IgnoresIndex, ReuseScope, Output, Architecture, OperatingSystem, Executable with the attribute arch, {}",
            excerpt(other),
            recovery::NAMES
        ),
    }
    Ok(())
}

/// `arch` and `os` are given only if JSDL's own enumerations do not have them.
pub fn write(spec: &JobSpec, arch: Option<&String>, os: Option<&String>) -> Vec<Element> {
    let element = |local, text: &String| Element::new(NAMESPACE, local).with_text(text);
    let lists = [
        ("Tag", &spec.requires.tags),
        ("Site", &spec.requires.sites),
        ("Scheme", &spec.requires.schemes),
        ("Setup", &spec.command.setup),
        ("Activate", &spec.command.activate),
    ];
    let mut elements: Vec<Element> =
        lists.iter().flat_map(|(local, texts)| texts.iter().map(|text| element(local, text))).collect();
    let (requires, most) =
        (&spec.requires, spec.requires.parallel.as_ref().and_then(|parallel| parallel.max_processes));
    let single = [
        ("GPUs", requires.gpus.map(|gpus| gpus.to_string())),
        ("MaxProcesses", most.map(|most| most.to_string())),
        ("CPUs", requires.cpus.filter(|cpus| !cpus.is_whole()).map(|cpus| cpus.to_string())),
        ("GPUMemory", requires.gpu_memory.map(|bytes| bytes.to_string())),
        ("DiskLimit", requires.limits.get(&Limit::Disk).map(u64::to_string)),
        ("AutoMemory", requires.auto_memory.then(|| "true".into())),
        ("Effort", spec.hints.effort.clone()),
        ("Rank", spec.hints.rank.clone()),
        ("Require", spec.hints.require.clone()),
        ("Image", spec.command.image.clone()),
        ("EnvironmentFile", spec.command.environment.clone()),
    ];
    elements.extend(single.into_iter().filter_map(|(local, text)| Some(element(local, &text?))));
    let named = requires.resources.iter();
    elements.extend(
        named.map(|(name, amount)| element("Resource", &amount.to_string()).with_attribute("name", name)),
    );
    elements.extend(
        spec.files
            .outputs
            .iter()
            .filter(|output| !output.literal && output.target.is_none())
            .map(|output| element("Output", &output.name)),
    );
    elements.extend(spec.command.call.iter().map(|call| element("Call", call)));
    elements.extend(spec.command.service.iter().map(|signature| element("Service", signature)));
    elements.extend(spec.goal.deadline.iter().map(|deadline| element("Deadline", deadline)));
    elements
        .extend(spec.goal.probability.map(|probability| element("Probability", &probability.to_string())));
    elements.extend(spec.goal.budget.map(|budget| element("Budget", &budget.to_string())));
    let flags = [("Reuse", spec.caching.reuse), ("IgnoresIndex", spec.caching.ignores_index)];
    elements.extend(
        flags.into_iter().filter(|(_, is_set)| *is_set).map(|(local, _)| element(local, &"true".into())),
    );
    elements.extend(spec.caching.reuse_scope.iter().map(|scope| element("ReuseScope", scope)));
    elements.extend(arch.map(|arch| element("Architecture", arch)));
    elements.extend(os.map(|os| element("OperatingSystem", os)));
    elements.extend(
        spec.command
            .executables
            .iter()
            .map(|(arch, path)| element("Executable", path).with_attribute("arch", arch)),
    );
    elements.extend(
        spec.requires.shared_folders.iter().map(|(path, fingerprint)| {
            element("SharedFolder", path).with_attribute("fingerprint", fingerprint)
        }),
    );
    elements.extend(recovery::write(spec));
    elements
}
