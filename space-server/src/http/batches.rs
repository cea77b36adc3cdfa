//! Submits batches, and reports on them.

use super::access_log::with_audit_detail;
use super::json;
use super::{RequestContext, blocking_if_large, files, render};
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::{Map, Value};
use space_core::error::{Result, refuse};
use space_core::jobs::{BatchFilter, PreparedPage, Upload};
use space_core::space::check_priority;
use space_core::state_machine::*;
use space_model::id::{Id, check_name};
use space_model::spec::{JobSpec, Page, PagePacker};
use space_model::wire::{BatchStatus, Part, Why};
use space_model::workflow::{Edge, Node, Workflow};
use space_model::xml::{Document, Element};
use space_model::{Invalid, jsdl, limits};

/// The keys of a JSON body that apply to the whole batch.
pub const OWN_KEYS: [&str; 7] = ["key", "name", "priority", "max_fails", "webhook", "after", "after_each"];

/// A whole batch in one body.
#[derive(Default)]
struct Submission {
    part: Part,
    specs: Vec<JobSpec>,
    steps: Vec<Node>,
    warnings: Vec<String>,
}

/// `key` is the description's path in the body, such as `jobs[2]`, for error messages.
pub fn spec_from_json(key: &str, mut fields: Map<String, Value>) -> Result<JobSpec> {
    let command_key = format!("{key}.command");
    let command: Option<Vec<String>> =
        json::from_value(command_key.trim_start_matches('.'), fields.remove("command"))?;
    let mut spec: JobSpec = json::from_value(key, fields)?;
    if let Some((program, arguments)) = command.as_deref().and_then(<[String]>::split_first) {
        if spec.executable.is_some() || !spec.arguments.is_empty() {
            refuse!(Invalid, "\"command\" is the executable with its arguments; give either it or those");
        }
        (spec.executable, spec.arguments) = (Some(program.clone()), arguments.into());
    }
    Ok(spec)
}

/// Reads one job's description, or a list of them under `jobs`, together with the batch's own keys.
fn from_json(bytes: &[u8]) -> Result<Submission> {
    let mut fields: Map<String, Value> = json::from_bytes(bytes)?;
    let own = OWN_KEYS.into_iter().filter_map(|key| fields.remove_entry(key));
    let part = json::from_value("", Value::Object(own.collect()))?;
    let specs = match fields.remove("jobs") {
        Some(jobs) if fields.is_empty() => {
            let jobs = json::from_value::<Vec<Map<String, Value>>>("jobs", jobs)?.into_iter().enumerate();
            jobs.map(|(number, job)| spec_from_json(&format!("jobs[{number}]"), job))
                .collect::<Result<_>>()?
        }
        Some(_) => refuse!(Invalid, "beside \"jobs\", a batch has only {}", OWN_KEYS.join(", ")),
        None => vec![spec_from_json("", fields)?],
    };
    Ok(Submission { part, specs, ..Submission::default() })
}

fn number<T: std::str::FromStr>(element: &Element, name: &str) -> Result<Option<T>, Invalid> {
    let read = |text: &str| {
        text.trim()
            .parse()
            .map_err(|_| Invalid(format!("the {name} \"{text}\" is not a fitting whole number")))
    };
    element.attribute(name).map(read).transpose()
}

/// Parses IDs that are separated by commas or spaces.
fn edges(text: Option<&str>) -> Result<Vec<Edge>, Invalid> {
    text.unwrap_or_default().split([',', ' ']).filter(|edge| !edge.is_empty()).map(str::parse).collect()
}

/// Reads a JSDL document, several inside `<Batch>`, or a workflow.
fn from_xml(bytes: &[u8]) -> Result<Submission> {
    let document = Document::read_large(bytes)?;
    let (root, mut submission) = (document.root(), Submission::default());
    let is_batch = root.local() == "Batch";
    if is_batch || root.local() == "Workflow" {
        submission.part.after = edges(root.attribute("after"))?;
        submission.part.after_each = edges(root.attribute("after_each"))?;
        submission.part.priority = number(root, "priority")?.unwrap_or(0);
        submission.part.max_fails = number(root, "max_fails")?;
        submission.part.webhook = root.attribute("webhook").map(String::from);
        (submission.part.key, submission.part.name) =
            (root.attribute("key").map(String::from), root.attribute("name").map(String::from));
    }
    if Workflow::is_one(root) {
        let (workflow, warnings) = Workflow::read(&document)?;
        for stage in workflow.compile_within(2 * limits::BODY_BYTES)? {
            submission.specs.extend(stage.jobs);
            submission.steps.push(stage.node);
        }
        return Ok(Submission { warnings, ..submission });
    }
    for (number, definition) in
        (1..).zip(if is_batch { &root.children[..] } else { std::slice::from_ref(root) })
    {
        let jobs = jsdl::read(definition)
            .map_err(|error| if is_batch { error.within(format_args!("job {number}")) } else { error })?;
        submission.specs.extend(jobs.specs);
        submission.warnings.extend(jobs.warnings);
    }
    submission.warnings.sort();
    submission.warnings.dedup();
    Ok(submission)
}

pub async fn submit(mut context: RequestContext) -> Result<Response> {
    let is_json = context.sends_json();
    let bytes = if is_json {
        context.body(limits::BODY_BYTES).await?
    } else {
        context.xml(limits::BODY_BYTES).await?
    };
    // Even a small body goes to a blocking thread, since a few bytes can describe a sweep that is slow to read.
    let (mut part, warnings) = super::blocking(move || {
        let Submission { part, specs, steps, warnings } =
            if is_json { from_json(&bytes) } else { from_xml(&bytes) }?;
        let mut packer = PagePacker::default();
        specs.into_iter().try_for_each(|spec| packer.push(spec))?;
        steps.into_iter().for_each(|step| packer.push_step(step));
        Ok((Part { pages: packer.finish(), last: true, ..part }, warnings))
    })
    .await?;
    part.key = context.get("key")?.or(part.key);
    part.name = context.get("name")?.or(part.name);
    part.priority = context.get("priority")?.unwrap_or(part.priority);
    part.max_fails = context.get("max_fails")?.or(part.max_fails);
    part.after.extend(edges(context.text("after"))?);
    part.after_each.extend(edges(context.text("after_each"))?);
    let status = BatchStatus { warnings, ..upload(&context, part).await? };
    let mut response = render::message(&context, StatusCode::CREATED, "BatchStatus", &status)?;
    render::add_header(
        &mut response,
        "location",
        &format!("{}/batches/{}", context.space()?.url, status.batch),
    );
    Ok(with_audit_detail(response, format!("batch {}, jobs: {}", status.batch, status.jobs)))
}

pub async fn part(mut context: RequestContext) -> Result<Response> {
    let part: Part = context.json().await?;
    let status = if part.last { StatusCode::CREATED } else { StatusCode::ACCEPTED };
    let batch = upload(&context, part).await?;
    let jobs = if status == StatusCode::CREATED { format!(", jobs: {}", batch.jobs) } else { String::new() };
    Ok(with_audit_detail(render::json(status, &batch)?, format!("batch {}{jobs}", batch.batch)))
}

async fn upload(context: &RequestContext, part: Part) -> Result<BatchStatus> {
    let Part { batch, key, name, priority, max_fails, webhook, after, after_each, first_page, pages, last } =
        part;
    key.as_deref().map(|key| check_name("key", key)).transpose()?;
    name.as_deref().map(|name| check_name("batch's name", name)).transpose()?;
    webhook.as_deref().map(|url| context.app.webhooks.allow(url)).transpose()?;
    let weight = pages.iter().map(|page| page.weight()).sum();
    if weight > 2 * limits::BODY_BYTES {
        refuse!(
            TooLarge,
            "these jobs are too many for one request; submit them with `space submit`, which sends them in parts"
        );
    }
    let values = pages.iter().flat_map(Page::all_values);
    files::check_inputs(context, &context.caller.user, pages.iter().flat_map(Page::all_specs), values)
        .await?;
    let large_inputs = if batch.is_none() { files::large_inputs(context, &pages).await? } else { Vec::new() };
    let pages = blocking_if_large(weight, || {
        pages.into_iter().map(|page| PreparedPage::new(page, Vec::new())).collect()
    })
    .await?;
    let upload = Upload {
        batch,
        key,
        name,
        priority: check_priority(priority)?,
        max_fails: max_fails.map(|most| most.max(1)),
        webhook,
        after: after
            .into_iter()
            .map(|edge| (edge, false))
            .chain(after_each.into_iter().map(|edge| (edge, true)))
            .collect(),
        first_page: first_page as usize,
        pages,
        last,
        large_inputs,
    };
    let status = context.change(upload).await?;
    Ok(status)
}

pub async fn abandon(context: RequestContext) -> Result<Response> {
    let Id::Batch(batch) = context.id()? else {
        refuse!(Invalid, "an upload is named by its batch's number")
    };
    context.change(AbandonUpload(batch)).await?;
    render::no_content()
}

pub async fn list(context: RequestContext) -> Result<Response> {
    let newest_first = match context.text("order") {
        None | Some("oldest") => false,
        Some("newest") => true,
        Some(_) => refuse!(Invalid, "order is either oldest or newest"),
    };
    let query = ListBatches(BatchFilter {
        after: context.get("after")?,
        newest_first,
        only_unfinished: context.flag("unfinished"),
        max: context.max()?.unwrap_or(limits::PAGE_ITEMS),
    });
    let list = context.query(query).await?;
    render::message(&context, StatusCode::OK, "Batches", &list)
}

/// The reply's status: 202 if the caller asked to wait and the wait ran out first, otherwise 200.
pub fn waited(context: &RequestContext, done: bool) -> StatusCode {
    if done || context.text("wait").is_none() { StatusCode::OK } else { StatusCode::ACCEPTED }
}

pub async fn status(context: RequestContext) -> Result<Response> {
    let status = context.query(GetStatus(context.id()?)).await?;
    render::message(&context, waited(&context, status.is_done()), "BatchStatus", &status)
}

pub async fn why(context: RequestContext) -> Result<Response> {
    let Why { groups } = context.query(ExplainWaiting(context.id()?)).await?;
    render::message(&context, StatusCode::OK, "Why", &Why { groups })
}

pub async fn steps(context: RequestContext) -> Result<Response> {
    let (after, max) = (context.get("after")?.unwrap_or(0), context.max()?.unwrap_or(limits::PAGE_ITEMS));
    let list = context.query(ListSteps { of: context.id()?, after, max }).await?;
    render::message(&context, StatusCode::OK, "Steps", &list)
}
