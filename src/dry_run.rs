//! Prints the jobs of a submission, for `--dry-run`.

use crate::failure::Result;
use crate::terminal::{Out, PROCESS, note, printable};
use serde_json::json;
use space_client::JobSpec;
use space_client::submission::{JobOptions, Submission, Work};
use space_model::spec::{Bindings, shell_quote, split_file_system};
use space_model::text::counted;
use space_model::workflow::{CompiledStep, Node, StepGraph};
use std::collections::BTreeSet;

/// Reads what the options name, and prints each job.
pub async fn print(options: &JobOptions, out: &mut Out, json: bool) -> Result {
    match Submission::read(options, &PROCESS, None).await?.into_work() {
        Work::Jobs(specs) => show_jobs(out, json, &specs),
        Work::Workflow(workflow) => show_steps(out, json, &workflow.compile()?),
    }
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
    out: &mut Out,
    json: bool,
    index: u64,
    (bindings, job): (Bindings, JobSpec),
    place: Option<StepPosition<'_>>,
) -> Result {
    let arguments: Vec<&str> = job.command.arguments.iter().map(|argument| plain(argument)).collect();
    let (executable, step) =
        (job.command.executable.as_deref().map(plain), place.as_ref().map(|place| place.step));
    if json {
        let values: serde_json::Map<_, _> =
            bindings.visible().map(|(name, value)| (name.into(), value.into())).collect();
        let flows = step.iter().flat_map(|step| &step.inputs).map(|flow| bindings.fill(&flow.name));
        let inputs: Vec<String> =
            flows.chain(job.files.inputs.iter().map(|input| plain(&input.name).into())).collect();
        let outputs: Vec<&str> = job.files.outputs.iter().map(|output| plain(&output.name)).collect();
        let after = place.map(|place| (place.after)()).unwrap_or_default();
        return out.json(&json!({
            "index": index, "executable": executable, "application": job.command.application, "arguments": arguments,
            "after": after, "values": values, "env": job.command.env, "inputs": inputs, "outputs": outputs,
            "step": step.map(|step| &step.name),
        }));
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
    out.line(format_args!("{index}\t{step}{}", printable(&command.join(" "))))
}

fn finish(out: &mut Out, jobs: u64, remark: &str) -> Result {
    out.flush()?;
    note(format_args!("{}{remark}; nothing was submitted", counted(jobs, "job")));
    Ok(())
}

fn show_jobs(out: &mut Out, json: bool, specs: &[JobSpec]) -> Result {
    let mut first = 1;
    for spec in specs {
        spec.jobs(first).try_for_each(|job| show(out, json, job.0.index(), job, None))?;
        first += spec.count();
    }
    finish(out, first - 1, "")
}

/// Prints a workflow's jobs. A step that fans out is printed once, with its placeholders unfilled.
fn show_steps(out: &mut Out, json: bool, stages: &[CompiledStep]) -> Result {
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
                out,
                json,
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
    finish(out, stages.iter().map(|stage| stage.node.jobs).sum(), &remark)
}
