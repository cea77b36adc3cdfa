//! Reads a workflow file in TOML or XML, and resolves its steps' inputs.

use super::context::{Context, input_name};
use super::draft::{Draft, LaterValues};
use super::options::JobOptions;
use super::steps::{self, ParsedStep};
use super::uploads::Uploads;
use super::{definitions, folding, inputs, jobs};
use crate::Workflow;
use crate::error::{ErrorContext, Result};
use space_model::units::format_size;
use space_model::workflow::{Flow, Over};
use space_model::xml::Document;
use space_model::{invalid, limits};
use std::path::Path;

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
    pub fn read(file: &Path, context: &Context) -> Result<Self> {
        let mut start = (!is_named_toml(file)).then(Vec::new);
        let bytes = context.read_checked(file, |chunk| {
            start.iter_mut().for_each(|start| start.extend_from_slice(chunk));
            // Dropping NUL bytes makes this test work for UTF-16 too.
            let is_toml = |start: &[u8]| {
                has_steps(&String::from_utf8_lossy(start).replace(['\0', '\u{feff}', '\u{fffd}'], ""))
            };
            if start.take_if(|start| start.len() > limits::BODY_BYTES).is_some_and(|start| !is_toml(&start)) {
                let limit = format_size(limits::BODY_BYTES as u64);
                invalid!("it passes the limit of {limit} for an XML file; split it, or use a sweep");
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
        definitions::document(file, &bytes).map(Self::Xml)
    }

    pub fn is_workflow(&self) -> bool {
        !matches!(self, Self::Xml(document) if !Workflow::is_one(document.root()))
    }
}

/// Relative paths in a workflow start from its file's folder. A pipe, as in `<(make-workflow)`, has none.
fn context_of(file: &Path, context: &Context) -> Context {
    let has_folder = !file.starts_with("/dev") && context.locate(file).is_file();
    file.parent().filter(|_| has_folder).map_or_else(|| context.clone(), |folder| context.in_folder(folder))
}

async fn from_toml(
    written: Vec<ParsedStep>,
    origin: &str,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<Workflow> {
    let (mut workflow, mut rest) = (Workflow::new(), Vec::new());
    for ParsedStep { mut step, mut options } in written {
        let mut drafts: Vec<Draft> = Vec::new();
        if let Some(options) = &mut options {
            if let Some(fan) = step.fan.as_mut().filter(|fan| fan.over == Over::Lines) {
                (fan.encoding, fan.null) =
                    (options.encoding.clone(), std::mem::take(&mut options.sweeps.null));
            }
            let options = &*options;
            let mut context = context.clone();
            context.has_step_inputs = !step.inputs.is_empty();
            let read = async {
                if step.fan.is_some() && options.sweeps.link {
                    invalid!(
                        "link cannot pair the values from an earlier step, whose number is not known yet; name the partner by the value, as in input = \"step:NAME/{{.}}.bai\""
                    );
                }
                let drafts =
                    jobs::apply_options(definitions::read(options, &context)?, options, &context, uploads)
                        .await?;
                let mut names =
                    drafts.iter().flat_map(|draft| &draft.spec.sweep).flat_map(|axis| &axis.names);
                if step.fan.is_some() && names.any(String::is_empty) {
                    invalid!(
                        "{{}} is the value from the earlier step, so its other values need names; use param or table for them"
                    );
                }
                Result::<_>::Ok(drafts)
            };
            drafts = read.await.within(format_args!("{origin}: step {}", step.name))?;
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
        let named = |flow: &Flow| if flow.name.is_empty() { &flow.path } else { &flow.name }.clone();
        for draft in &mut drafts {
            (draft.later_values, draft.step_inputs) = (later_values, step.inputs.iter().map(named).collect());
        }
        drafts.iter_mut().zip(step.jobs.drain(..)).for_each(|(draft, spec)| draft.spec = spec);
        if let Some(settings) = settings {
            let resolved = jobs::resolve(drafts, &settings, context, uploads).await;
            step.jobs = resolved.within(format_args!("{origin}: step {}", step.name))?;
        }
    }
    Ok(workflow)
}

async fn from_xml(
    document: &Document,
    origin: &str,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<Workflow> {
    let (mut workflow, warnings) = Workflow::read(document).within(origin)?;
    warnings.iter().for_each(|warning| context.warn(format_args!("{origin}: {warning}")));
    for job in workflow.steps.iter_mut().flat_map(|step| &mut step.jobs) {
        let mut draft = Draft::of_jsdl(std::mem::take(job), Path::new(""), origin, context);
        inputs::resolve(&mut draft, 1, context, uploads).await?;
        folding::fold_inputs(&mut draft.spec, uploads).await?;
        *job = draft.spec;
    }
    Ok(workflow)
}

/// Reads a workflow, and also returns the file's batch-wide options.
pub async fn read(
    file: &Path,
    contents: Contents,
    encoding: Option<&String>,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<(Workflow, JobOptions)> {
    let (origin, context) = (&*input_name(file), &context_of(file, context));
    match contents {
        Contents::Toml(bytes) => {
            let (options, mut written) = steps::read(&bytes, origin)?;
            for options in written.iter_mut().filter_map(|step| step.options.as_mut()) {
                options.encoding = encoding.cloned().or(options.encoding.take());
            }
            Ok((from_toml(written, origin, context, uploads).await?, options))
        }
        Contents::Xml(document) => {
            let options = JobOptions::of_attributes(document.root()).within(origin)?;
            Ok((from_xml(&document, origin, context, uploads).await?, options))
        }
    }
}

/// Parses a workflow, or returns None if the bytes are not one. Its input files are only checked for existence.
pub async fn workflow_in(file: &Path, bytes: Vec<u8>, context: &Context) -> Result<Option<Workflow>> {
    workflow_of(file, Contents::new(file, bytes)?, context).await
}

async fn workflow_of(file: &Path, contents: Contents, context: &Context) -> Result<Option<Workflow>> {
    if !contents.is_workflow() {
        return Ok(None);
    }
    Ok(Some(read(file, contents, None, context, &mut Uploads::new(None)).await?.0))
}

/// Reads a workflow from its file. Its input files are only checked for existence.
pub async fn read_workflow(file: &Path, context: &Context) -> Result<Workflow> {
    match workflow_of(file, Contents::read(file, context)?, context).await? {
        Some(workflow) => Ok(workflow),
        None => {
            invalid!(
                "{} is not a workflow: neither TOML with [[step]], <Workflow> nor a DAX",
                input_name(file)
            )
        }
    }
}
