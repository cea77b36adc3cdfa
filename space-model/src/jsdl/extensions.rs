//! Reads and writes our extensions to JSDL, which are elements in the namespace `urn:jobspace:1`.

use super::{number, recovery, text};
use crate::spec::{JobSpec, Output};
use crate::xml::Element;
use crate::{Invalid, NAMESPACE, invalid, text::excerpt};

pub fn read(element: &Element, spec: &mut JobSpec, warnings: &mut Vec<String>) -> Result<(), Invalid> {
    match (element.local(), element.attribute("arch")) {
        ("GPUs", _) => spec.gpus = Some(number(element)? as u32),
        ("MaxProcesses", _) => {
            spec.parallel.get_or_insert_default().max_processes = Some(number(element)? as u32)
        }
        ("Deadline", _) => spec.deadline = text(element),
        ("Probability", _) => spec.probability = Some(number(element)?),
        ("Budget", _) => spec.budget = Some(number(element)?),
        ("Tag", _) => spec.tags.extend(text(element)),
        ("Site", _) => spec.sites.extend(text(element)),
        ("Scheme", _) => spec.schemes.extend(text(element)),
        ("Setup", _) => spec.setup.extend(text(element)),
        ("Activate", _) => spec.activate.extend(text(element)),
        ("SharedFolder", _) => {
            let fingerprint = element.attribute("fingerprint").unwrap_or_default().trim();
            spec.shared_folders.extend(text(element).map(|path| (path, fingerprint.into())))
        }
        ("Output", _) => spec.outputs.extend(text(element).map(Output::matching)),
        ("Architecture", _) => spec.arch = text(element),
        ("OperatingSystem", _) => spec.os = text(element),
        ("Executable", Some(arch)) => {
            drop(spec.executables.insert(arch.trim().into(), element.text().into()))
        }
        _ if recovery::read(element, spec, warnings)? => {}
        (other, _) => invalid!(
            "<{}> is no extension in {NAMESPACE}; there are GPUs, MaxProcesses, Deadline, Probability, Budget, Tag, Site, Scheme, Setup, Activate, SharedFolder, Output, Architecture, OperatingSystem, Executable with the attribute arch, {}",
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
        ("Tag", &spec.tags),
        ("Site", &spec.sites),
        ("Scheme", &spec.schemes),
        ("Setup", &spec.setup),
        ("Activate", &spec.activate),
    ];
    let mut elements: Vec<Element> =
        lists.iter().flat_map(|(local, texts)| texts.iter().map(|text| element(local, text))).collect();
    let counts = [
        ("GPUs", spec.gpus),
        ("MaxProcesses", spec.parallel.as_ref().and_then(|parallel| parallel.max_processes)),
    ];
    elements
        .extend(counts.into_iter().filter_map(|(local, count)| Some(element(local, &count?.to_string()))));
    elements.extend(
        spec.outputs
            .iter()
            .filter(|output| !output.literal && output.target.is_none())
            .map(|output| element("Output", &output.name)),
    );
    elements.extend(spec.deadline.iter().map(|deadline| element("Deadline", deadline)));
    elements.extend(spec.probability.map(|probability| element("Probability", &probability.to_string())));
    elements.extend(spec.budget.map(|budget| element("Budget", &budget.to_string())));
    elements.extend(arch.map(|arch| element("Architecture", arch)));
    elements.extend(os.map(|os| element("OperatingSystem", os)));
    elements.extend(
        spec.executables.iter().map(|(arch, path)| element("Executable", path).with_attribute("arch", arch)),
    );
    elements.extend(
        spec.shared_folders.iter().map(|(path, fingerprint)| {
            element("SharedFolder", path).with_attribute("fingerprint", fingerprint)
        }),
    );
    elements.extend(recovery::write(spec));
    elements
}
