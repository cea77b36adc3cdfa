//! Reads JSDL, including the variants that other systems write, and writes JSDL that conforms to the schema.
//!
//! Every element that could change what a job does is either applied, or named in a warning or an error.

mod application;
mod extensions;
mod functions;
mod recovery;
mod resources;
mod staging;
mod sweep;
mod write;
mod xpath;

pub use crate::xml::namespaces::{CORE, POSIX, SPMD};
pub use write::write;

use crate::spec::{JobSpec, on_file_system};
use crate::xml::Element;
use crate::{Invalid, invalid, text::excerpt};

/// Ignoring one of these elements would change what runs. So one in the wrong place or namespace is an error, not a warning.
const ESSENTIAL: [&str; 8] =
    ["Executable", "Argument", "Arguments", "Environment", "Input", "DataStaging", "Source", "Target"];

/// Whether a document with this root is a `<Workflow>` or a Pegasus DAX, and so not JSDL.
pub fn is_workflow(root: &Element) -> bool {
    matches!(root.local(), "Workflow" | "adag")
}

/// What a JSDL document describes.
#[derive(Debug, Clone, Default)]
pub struct Jobs {
    /// Inputs may still name files beside the document, which a client must upload.
    pub specs: Vec<JobSpec>,
    pub warnings: Vec<String>,
    /// The bytes that sweeps have expanded into so far.
    swept_bytes: usize,
}

/// Whether an element belongs to JSDL or one of its standard extensions. Their namespaces occur under both
/// ggf.org and ogf.org, and with several suffixes.
fn is_standard(element: &Element) -> bool {
    ["http://schemas.ggf.org/jsdl/", "http://schemas.ogf.org/jsdl/"]
        .iter()
        .any(|start| element.name.namespace.starts_with(start))
}

/// The element's local name if it is standard, and "" otherwise.
fn standard_name(element: &Element) -> &str {
    if is_standard(element) { element.local() } else { "" }
}

/// Reads a JobDefinition, or all those inside another system's wrapper.
pub fn read(root: &Element) -> Result<Jobs, Invalid> {
    let mut jobs = Jobs::default();
    jobs.add(root)?;
    Ok(jobs)
}

impl Jobs {
    /// Like [`read`], for one of several parts of a document. Their sweeps share one limit on memory.
    pub fn add(&mut self, root: &Element) -> Result<(), Invalid> {
        if is_workflow(root) {
            invalid!("this is a workflow, which is a batch of its own; submit it alone");
        }
        let mut definitions = Vec::new();
        find_definitions(root, &mut definitions)?;
        if definitions.is_empty() {
            invalid!(
                "there is no JobDefinition in the namespace {CORE}; the root is <{}>",
                excerpt(root.local())
            );
        }
        if standard_name(root) != "JobDefinition" && root.name.namespace != crate::NAMESPACE {
            self.warnings.push(format!(
                "<{}> is not JSDL; only the JobDefinition inside it is read",
                excerpt(root.local())
            ));
        }
        for definition in definitions {
            sweep::expand(definition, self)?;
        }
        Ok(())
    }
}

fn find_definitions<'a>(element: &'a Element, found: &mut Vec<&'a Element>) -> Result<(), Invalid> {
    let repeats = element.local() == "Parametric"
        && element.attribute("count").is_some_and(|count| count.trim() != "1");
    if standard_name(element) == "JobDefinition" {
        found.push(element);
        return Ok(());
    } else if repeats || standard_name(element) == "Sweep" {
        invalid!(
            "<{}> outside a JobDefinition asks for more jobs than the JSDL describes; put a Sweep inside the JobDefinition, or use --range",
            element.local()
        );
    }
    element.children.iter().try_for_each(|child| find_definitions(child, found))
}

/// Reads one JobDefinition, apart from its sweeps.
struct Reader<'a> {
    spec: JobSpec,
    warnings: &'a mut Vec<String>,
    totals: resources::Totals,
}

impl Reader<'_> {
    /// Reads a definition without checking that it makes a complete job.
    fn parts(definition: &Element, warnings: &mut Vec<String>) -> Result<JobSpec, Invalid> {
        let mut reader = Reader { spec: JobSpec::default(), warnings, totals: resources::Totals::default() };
        if definition.all("JobDescription").count() != 1 {
            invalid!("a JobDefinition needs exactly one JobDescription");
        }
        for child in &definition.children {
            match standard_name(child) {
                "JobDescription" => reader.description(child)?,
                "Sweep" => {}
                _ => reader.other(child)?,
            }
        }
        reader.share_totals();
        Ok(reader.spec)
    }

    fn read(definition: &Element, warnings: &mut Vec<String>) -> Result<JobSpec, Invalid> {
        let spec = Reader::parts(definition, warnings)?;
        if !spec.has_program() {
            let application = definition.descendants().filter(|element| element.local() == "Application");
            if let Some(unknown) = application.flat_map(|element| &element.children).find(|child| {
                child.name.namespace != crate::NAMESPACE
                    && !application::PARTS.contains(&standard_name(child))
            }) {
                invalid!(
                    "the job has no program, unless <{}> names it, which is not understood; use POSIXApplication or SPMDApplication",
                    excerpt(unknown.local())
                );
            } else if [&spec.command.stdin, &spec.command.stdout, &spec.command.stderr]
                .iter()
                .any(|stream| stream.is_some())
                || !spec.command.env.is_empty()
            {
                invalid!("the job has streams or variables but no Executable or ApplicationName");
            } else if !spec.command.arguments.is_empty() {
                invalid!("the job has arguments but no Executable or ApplicationName");
            } else if spec.files.inputs.is_empty() && spec.files.outputs.is_empty() {
                invalid!(
                    "the job has nothing to run and nothing to stage; give it an Executable or an ApplicationName"
                );
            }
        }
        Ok(spec)
    }

    fn description(&mut self, description: &Element) -> Result<(), Invalid> {
        if description.all("Application").count() > 1 {
            invalid!("a JobDescription has one Application; write a JobDefinition for each");
        }
        description.children.iter().try_for_each(|child| match standard_name(child) {
            "JobIdentification" => child.children.iter().try_for_each(|label| self.label(label)),
            "Application" => self.application(child),
            "Resources" => child.children.iter().try_for_each(|resource| self.resource(resource)),
            "DataStaging" => self.staging(child),
            _ => self.resource(child),
        })
    }

    fn label(&mut self, label: &Element) -> Result<(), Invalid> {
        match standard_name(label) {
            "JobName" => self.spec.labels.name = text(label),
            "Description" => self.spec.labels.description = text(label),
            "JobAnnotation" => self.spec.labels.annotations.extend(text(label)),
            "JobProject" => self.spec.labels.projects.extend(text(label)),
            _ => self.other(label)?,
        }
        Ok(())
    }

    /// Handles an extension, or an element that is unknown or misplaced.
    fn other(&mut self, element: &Element) -> Result<(), Invalid> {
        if element.name.namespace == crate::NAMESPACE {
            return extensions::read(element, &mut self.spec, self.warnings);
        }
        let says_what_runs = |part: &&Element| {
            ESSENTIAL.contains(&part.local()) && !(part.text().is_empty() && part.children.is_empty())
        };
        if let Some(part) = element.descendants().find(says_what_runs) {
            invalid!(
                "<{}> is not understood here, and the job would run without its {}; check its place and namespace, and use POSIXApplication, SPMDApplication or DataStaging",
                excerpt(element.local()),
                part.local()
            );
        }
        self.warn(format!("<{}> is not understood here and is ignored", excerpt(element.local())));
        Ok(())
    }

    fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) && self.warnings.len() < 100 {
            self.warnings.push(warning);
        }
    }

    /// Returns `path`, placed below `file_system` if one is named, and records that the job uses that file system.
    fn place(&mut self, file_system: Option<&str>, path: &str) -> Result<String, Invalid> {
        let Some(name) = file_system.map(str::trim).filter(|name| !name.is_empty()) else {
            return Ok(path.into());
        };
        if !crate::xml::is_local_name(name) {
            invalid!("\"{}\" is not a valid name for a file system", excerpt(name));
        } else if path.split('/').any(|part| part == "..") {
            invalid!("the path \"{}\" climbs out of the file system {name}", excerpt(path));
        }
        self.spec.files.file_systems.entry(name.into()).or_default();
        Ok(on_file_system(name, path))
    }
}

/// Rejects unknown children. In a sweep, ignoring an element would change which jobs are created.
fn allow_only(parent: &Element, known: &[&str]) -> Result<(), Invalid> {
    match parent.children.iter().find(|child| !known.contains(&child.local())) {
        Some(child) => invalid!(
            "<{}> is not understood in <{}>, which holds {}",
            excerpt(child.local()),
            parent.local(),
            known.join(" and ")
        ),
        None => Ok(()),
    }
}

/// An element's trimmed text, or `None` if that is empty.
fn text(element: &Element) -> Option<String> {
    Some(element.text()).filter(|text| !text.is_empty()).map(String::from)
}

/// Reads a non-negative number. JSDL's numbers are doubles, so even a count may be written `4.0`.
fn number(element: &Element) -> Result<f64, Invalid> {
    match crate::template::number(element.text()) {
        Some(number) if number >= 0.0 => Ok(number),
        _ => invalid!(
            "<{}> needs a number that is not negative, not \"{}\"",
            element.local(),
            excerpt(element.text())
        ),
    }
}

fn boolean(what: &str, text: &str) -> Result<bool, Invalid> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "1" => Ok(true),
        "false" | "0" | "" => Ok(false),
        _ => invalid!("{what} needs true or false, not \"{}\"", excerpt(text)),
    }
}

/// Reads an extension that switches something on. It needs no text for that.
fn flag(element: &Element) -> Result<bool, Invalid> {
    Ok(element.text().is_empty() || boolean(element.local(), element.text())?)
}

#[cfg(test)]
mod tests;
