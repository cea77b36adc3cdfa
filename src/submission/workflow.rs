//! Reads a workflow file in TOML or XML, and resolves its steps' inputs.

use super::steps::{self, ParsedStep};
use super::templates::{self, Draft, LaterValues};
use super::{JobOptions, Uploads};
use crate::failure::{ErrorContext, Result, usage};
use crate::input::read_checked;
use crate::terminal::{input_name, warn};
use space_client::Workflow;
use space_model::limits;
use space_model::units::format_size;
use space_model::workflow::Over;
use space_model::xml::Document;
use std::path::{Path, PathBuf};

/// The contents of the only file on the command line, which may be a workflow.
pub enum Contents {
    Toml(Vec<u8>),
    Xml(Document),
}

fn is_named_toml(file: &Path) -> bool {
    file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml"))
}

fn has_steps(text: &str) -> bool {
    !text.trim_start().starts_with('<') && text.contains("[step")
}

impl Contents {
    /// Only TOML may exceed the request size limit, so any other file is refused as soon as it does.
    pub fn read(file: &Path) -> Result<Self> {
        let mut start = (!is_named_toml(file)).then(Vec::new);
        let bytes = read_checked(file, |chunk| {
            start.iter_mut().for_each(|start| start.extend_from_slice(chunk));
            // Dropping NUL bytes makes this test work for UTF-16 too.
            let is_toml = |start: &[u8]| {
                has_steps(&String::from_utf8_lossy(start).replace(['\0', '\u{feff}', '\u{fffd}'], ""))
            };
            if start.take_if(|start| start.len() > limits::BODY_BYTES).is_some_and(|start| !is_toml(&start)) {
                let limit = format_size(limits::BODY_BYTES as u64);
                usage!("it passes the limit of {limit} for an XML file; split it, or use a sweep");
            }
            Ok(())
        })?;
        Self::new(file, bytes)
    }

    pub fn new(file: &Path, bytes: Vec<u8>) -> Result<Self> {
        let text =
            || space_model::text::decode(&bytes, None).unwrap_or_else(|_| String::from_utf8_lossy(&bytes));
        if is_named_toml(file) || has_steps(&text()) {
            return Ok(Self::Toml(bytes));
        }
        super::templates::document(file, &bytes).map(Self::Xml)
    }

    pub fn is_workflow(&self) -> bool {
        !matches!(self, Self::Xml(document) if !Workflow::is_one(document.root()))
    }
}

/// A guard that changes the current folder to a file's folder, so that relative paths in the file resolve from there.
struct CurrentDirGuard(PathBuf);

impl CurrentDirGuard {
    fn enter(file: &Path) -> Result<Option<Self>> {
        let Some(folder) = file.parent().filter(|folder| !folder.as_os_str().is_empty()) else {
            return Ok(None);
        };
        // A pipe, as in <(make-workflow), has no folder.
        if file.starts_with("/dev") || !file.is_file() {
            return Ok(None);
        }
        let here = std::env::current_dir().within("the current folder")?;
        std::env::set_current_dir(folder).within(folder.display())?;
        Ok(Some(Self(here)))
    }
}

impl Drop for CurrentDirGuard {
    fn drop(&mut self) {
        std::env::set_current_dir(&self.0).ok();
    }
}

async fn from_toml(written: Vec<ParsedStep>, origin: &str, uploads: &mut Uploads) -> Result<Workflow> {
    let (mut workflow, mut rest) = (Workflow::new(), Vec::new());
    for ParsedStep { mut step, options } in written {
        let mut drafts = Vec::new();
        if let Some(options) = &options {
            let lines = step.fan.iter_mut().filter(|fan| fan.over == Over::Lines);
            lines.for_each(|fan| fan.encoding.clone_from(&options.encoding));
            let read = async { super::with_sources(templates::read(options)?, options, uploads).await };
            drafts =
                read.await.map_err(|failure| failure.within(format_args!("{origin}: step {}", step.name)))?;
        }
        step.jobs = drafts.iter_mut().map(|draft| std::mem::take(&mut draft.spec)).collect();
        workflow.steps.push(step);
        rest.push((drafts, options.map(|options| Box::new(options.each))));
    }
    // Inherit the sweeps first, since an input's name may use the values of the parent step.
    workflow.inherit_sweeps().within(origin)?;
    let repeats = workflow.steps.iter().any(|step| step.repeat.is_some());
    for (step, (mut drafts, settings)) in workflow.steps.iter_mut().zip(rest) {
        let later_values = match step.fan {
            Some(_) => LaterValues::Certain,
            None if repeats => LaterValues::Possible,
            None => LaterValues::None,
        };
        drafts.iter_mut().for_each(|draft| draft.later_values = later_values);
        drafts.iter_mut().zip(step.jobs.drain(..)).for_each(|(draft, spec)| draft.spec = spec);
        if let Some(settings) = settings {
            let resolved = super::resolve(drafts, &settings, uploads).await;
            step.jobs =
                resolved.map_err(|failure| failure.within(format_args!("{origin}: step {}", step.name)))?;
        }
    }
    Ok(workflow)
}

async fn from_xml(document: &Document, origin: &str, uploads: &mut Uploads) -> Result<Workflow> {
    let (mut workflow, warnings) = Workflow::read(document).within(origin)?;
    warnings.iter().for_each(|warning| warn(format_args!("{origin}: {warning}")));
    for job in workflow.steps.iter_mut().flat_map(|step| &mut step.jobs) {
        let mut draft = Draft::of_jsdl(std::mem::take(job), Path::new(""), origin);
        super::inputs::resolve(&mut draft, 1, uploads).await?;
        super::folding::fold_inputs(&mut draft.spec, uploads).await?;
        *job = draft.spec;
    }
    Ok(workflow)
}

/// Reads a workflow, and also returns the file's batch-wide options.
pub async fn read(
    file: &Path,
    contents: Contents,
    encoding: Option<&String>,
    uploads: &mut Uploads,
) -> Result<(Workflow, JobOptions)> {
    let (origin, _beside) = (&*input_name(file), CurrentDirGuard::enter(file)?);
    match contents {
        Contents::Toml(bytes) => {
            let (options, mut written) = steps::read(&bytes, origin)?;
            for options in written.iter_mut().filter_map(|step| step.options.as_mut()) {
                options.encoding = encoding.cloned().or(options.encoding.take());
            }
            Ok((from_toml(written, origin, uploads).await?, options))
        }
        Contents::Xml(document) => {
            let options = JobOptions::of_attributes(document.root()).within(origin)?;
            Ok((from_xml(&document, origin, uploads).await?, options))
        }
    }
}
