//! Prints the jobs of a submission, for `--dry-run`.

mod reuse;

pub use reuse::Place;

use crate::failure::{Result, usage};
use crate::terminal::{Out, PROCESS, note, printable};
use crate::verbs::Context;
use reuse::Verdicts;
use serde_json::json;
use space_client::JobSpec;
use space_client::submission::{JobOptions, Submission, Work};
use space_model::spec::{Bindings, shell_quote, split_file_system};
use space_model::text::counted;
use space_model::workflow::{CompiledStep, Node, StepGraph};
use std::collections::BTreeSet;

/// Reads what the options name, and prints each job. If jobs ask for reuse, the place where they would run says which of them
/// would get a result.
pub async fn print(options: &JobOptions, place: Place<'_>, context: &mut Context) -> Result {
    let mut read = None;
    // A workflow can ask for reuse itself. It is read again then, with the contents of its inputs.
    if !options.each.reuse {
        // Only the server knows a service's signature.
        let client = options.service.as_ref().map(|_| context.connect.client()).transpose()?;
        read = Some(Submission::read(options, &PROCESS, client.as_ref()).await?);
    }
    let is_from_pipe = options.files.iter().any(|file| !file.is_file() && !file.is_dir());
    let (work, verdicts) = match read {
        Some(read) if !read.reuses() => (read.into_work(), Verdicts::default()),
        Some(_) if is_from_pipe => {
            usage!("a workflow that asks for reuse is read twice for a dry run; save it to a file")
        }
        _ => reuse::ask(options, place, &context.connect).await?,
    };
    let printer = &mut Printer { out: &mut context.out, json: context.json, verdicts };
    match work {
        Work::Jobs(specs) => show_jobs(printer, &specs),
        Work::Workflow(workflow) => show_steps(printer, &workflow.compile()?),
    }
}

struct Printer<'a> {
    out: &'a mut Out,
    json: bool,
    verdicts: Verdicts,
}

/// Strips the JSDL file system marker from a path, which leaves the path as the user wrote it.
fn plain(text: &str) -> &str {
    split_file_system(text).map_or(text, |(_, path)| path)
}

/// A job's place in a workflow.
struct StepPosition<'a> {
    step: &'a Node,
    /// The indexes of the jobs that it waits for.
    after: &'a dyn Fn() -> BTreeSet<u64>,
}

fn show(
    Printer { out, json, verdicts }: &mut Printer<'_>,
    index: u64,
    (bindings, job): (Bindings, JobSpec),
    place: Option<StepPosition<'_>>,
) -> Result {
    let arguments: Vec<&str> = job.command.arguments.iter().map(|argument| plain(argument)).collect();
    let (executable, step) =
        (job.command.executable.as_deref().map(plain), place.as_ref().map(|place| place.step));
    let verdict = verdicts.of(index, step.filter(|step| step.fan.is_some()).map(|step| &*step.name));
    if *json {
        let values: serde_json::Map<_, _> =
            bindings.visible().map(|(name, value)| (name.into(), value.into())).collect();
        let flows = step.iter().flat_map(|step| &step.inputs).map(|flow| bindings.fill(&flow.name));
        let inputs: Vec<String> =
            flows.chain(job.files.inputs.iter().map(|input| plain(&input.name).into())).collect();
        let outputs: Vec<&str> = job.files.outputs.iter().map(|output| plain(&output.name)).collect();
        let after = place.map(|place| (place.after)()).unwrap_or_default();
        let mut job = json!({
            "index": index, "executable": executable, "application": job.command.application, "arguments": arguments,
            "after": after, "values": values, "env": job.command.env, "inputs": inputs, "outputs": outputs,
            "step": step.map(|step| &step.name),
        });
        if let Some(verdict) = verdict {
            (job["reused"], job["why"]) = (verdict.is_reused.into(), verdict.why.into());
        }
        return out.json(&job);
    }
    let variables = job.command.env.iter().map(|(name, value)| format!("{name}={}", shell_quote(value)));
    let words = job
        .command
        .bash
        .then_some("bash")
        .or(executable)
        .or(job.command.application.as_deref())
        .into_iter()
        .chain(arguments);
    let command: Vec<_> = variables.chain(words.map(|word| shell_quote(word).into_owned())).collect();
    let step = step.map(|step| format!("{}\t", printable(&step.name))).unwrap_or_default();
    let why = verdict.map(|verdict| format!("\t# {}", printable(&verdict.why))).unwrap_or_default();
    out.line(format_args!("{index}\t{step}{}{why}", printable(&command.join(" "))))
}

fn finish(printer: &mut Printer<'_>, jobs: u64, remark: &str) -> Result {
    printer.out.flush()?;
    note(format_args!(
        "{}{remark}; {}nothing was submitted",
        counted(jobs, "job"),
        printer.verdicts.summary()
    ));
    Ok(())
}

fn show_jobs(printer: &mut Printer<'_>, specs: &[JobSpec]) -> Result {
    let mut first = 1;
    for spec in specs {
        spec.jobs(first).try_for_each(|job| show(printer, job.0.index(), job, None))?;
        first += spec.count();
    }
    finish(printer, first - 1, "")
}

/// Prints a workflow's jobs. A step that fans out is printed once, with its placeholders unfilled.
fn show_steps(printer: &mut Printer<'_>, stages: &[CompiledStep]) -> Result {
    let outline = StepGraph::new(&stages.iter().map(|stage| &stage.node).collect::<Vec<_>>())?;
    let firsts: Vec<u64> =
        stages.iter().scan(1, |next, stage| Some(std::mem::replace(next, *next + stage.node.jobs))).collect();
    for (number, CompiledStep { node, jobs }) in stages.iter().enumerate() {
        let (whole, each) = outline.parents[number].split_at(node.after.len());
        let waits_for = |position: u64| {
            let (mut steps, mut seen) = (whole.to_vec(), BTreeSet::new());
            let mut after: BTreeSet<u64> = each.iter().map(|parent| firsts[*parent] + position).collect();
            while let Some(step) = steps.pop() {
                after.extend(firsts[step]..firsts[step] + stages[step].node.jobs);
                steps.extend(
                    outline.parents[step]
                        .iter()
                        .filter(|parent| stages[step].node.jobs == 0 && seen.insert(**parent)),
                );
            }
            after
        };
        let unlisted = node.fan.iter().map(|fan| (Bindings::default(), fan.job.clone()));
        let mut first = 1;
        let listed = jobs.iter().filter(|_| node.fan.is_none()).flat_map(|spec| {
            first += spec.count();
            spec.jobs(first - spec.count())
        });
        for (position, job) in (0..).zip(unlisted.chain(listed)) {
            show(
                printer,
                firsts[number] + position,
                job,
                Some(StepPosition { step: node, after: &|| waits_for(position) }),
            )?;
        }
    }
    let fans = stages.iter().any(|stage| stage.node.fan.is_some());
    let remark = format!(
        " in {}{}",
        counted(stages.len() as u64, "step"),
        if fans { ", before they fan out" } else { "" }
    );
    finish(printer, stages.iter().map(|stage| stage.node.jobs).sum(), &remark)
}
