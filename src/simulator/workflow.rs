//! Converts a workflow for the simulator, in which every job succeeds and takes its declared time.

use super::reading::milliseconds;
use crate::failure::{ErrorContext, Result, usage};
use crate::terminal::warn;
use space_client::{Amount, Edge, When};
use space_core::replay::{Job, Run};
use space_model::text::counted;
use space_model::workflow::{CompiledStep, Node, StepGraph, stem};
use std::collections::HashMap;

/// The run time in seconds of a step that declares none.
const UNKNOWN: f64 = 1.0;
const MOST_JOBS: u64 = 10_000_000;

pub struct Workflow {
    pub steps: Vec<Node>,
    outline: StepGraph,
}

/// Removes the steps that run only after a failure. Keeps the first option of a `first-of`, and all rounds of a repeat.
fn without_failure_branches(mut stages: Vec<CompiledStep>) -> Result<Vec<CompiledStep>> {
    let outline = StepGraph::new(&stages.iter().map(|stage| &stage.node).collect::<Vec<_>>())?;
    let mut runs = vec![true; stages.len()];
    for number in outline.order.iter().copied() {
        let node = &mut stages[number].node;
        let will_run =
            |edge: &Edge, runs: &[bool]| outline.number(&edge.from).is_some_and(|parent| runs[parent]);
        if node.first_of.is_empty() {
            let holds =
                |edge: &Edge| matches!(edge.when, When::Success | When::Without(_)) && will_run(edge, &runs);
            runs[number] = node.edges().all(|edge| edge.when == When::Always || holds(edge));
            continue;
        }
        let mut options: Vec<Edge> = node.first_of.drain(..).filter(|edge| will_run(edge, &runs)).collect();
        let is_repeat = options.iter().any(|edge| edge.when != When::Success);
        let chosen = if is_repeat || options.is_empty() { options.pop() } else { Some(options.remove(0)) };
        for other in options.iter().filter(|_| !is_repeat).filter_map(|edge| outline.number(&edge.from)) {
            runs[other] = false;
        }
        runs[number] = chosen.is_some();
        node.after.extend(chosen);
    }
    let is_kept = |edge: &Edge| outline.number(&edge.from).is_some_and(|parent| runs[parent]);
    for CompiledStep { node, .. } in &mut stages {
        for edges in [&mut node.after, &mut node.after_each] {
            *edges =
                edges.drain(..).filter(is_kept).map(|edge| Edge::new(edge.from, When::Success)).collect();
        }
        (node.inputs, node.must_raise) = Default::default();
    }
    Ok(stages.into_iter().zip(runs).filter(|(_, runs)| *runs).map(|(stage, _)| stage).collect())
}

impl Workflow {
    /// Builds the workflow, and returns it with its jobs.
    pub fn new(stages: Vec<CompiledStep>) -> Result<(Self, Vec<Job>)> {
        let (mut steps, mut jobs, mut tasks) = (Vec::new(), Vec::new(), HashMap::new());
        let (mut untimed, mut fanned) = (0, 0);
        for CompiledStep { mut node, jobs: specs } in without_failure_branches(stages)? {
            if jobs.len() as u64 + node.jobs > MOST_JOBS {
                usage!("a workflow is simulated with at most {MOST_JOBS} jobs");
            }
            let seconds = node.estimate_seconds.or(node.time_seconds);
            let run = milliseconds(seconds.unwrap_or(UNKNOWN), "its run time")
                .within(format_args!("step {}", node.name))?;
            let (fan, kinds) = (node.fan.take(), tasks.len() as i64);
            untimed += u64::from(seconds.is_none() && node.jobs > 0);
            fanned += u64::from(fan.is_some());
            let task = *tasks.entry(stem(&node.name).to_owned()).or_insert(kinds);
            for spec in &specs {
                let cpus = fan.as_ref().map_or(spec, |fan| &fan.job).requires.cpus.unwrap_or(Amount::ONE);
                jobs.extend((0..spec.count()).map(|_| Job {
                    submit: 0,
                    run,
                    limit: None,
                    cpus,
                    user: 0,
                    task,
                    range: None,
                }));
            }
            steps.push(node);
        }
        for (count, what) in [
            (untimed, "without estimate or time, taken to run for 1s"),
            (fanned, "that would fan out, taken as one job"),
        ] {
            (count > 0).then(|| warn(format_args!("{} {what}", counted(count, "step"))));
        }
        let outline = StepGraph::new(&steps.iter().collect::<Vec<_>>())?;
        Ok((Self { steps, outline }, jobs))
    }

    /// The time at which each job's parents have all ended. `end(job, ready)` gives a job's end from its ready time.
    pub fn ready_times(&self, end: impl Fn(usize, u64) -> u64) -> Vec<u64> {
        let firsts: Vec<usize> = self
            .steps
            .iter()
            .scan(0, |next, step| Some(std::mem::replace(next, *next + step.jobs as usize)))
            .collect();
        let mut ready = vec![0; self.steps.iter().map(|step| step.jobs as usize).sum()];
        let mut ends = vec![0; self.steps.len()];
        for number in self.outline.order.iter().copied() {
            let (whole, each) = self.outline.parents[number].split_at(self.steps[number].after.len());
            let opens = whole.iter().map(|parent| ends[*parent]).max().unwrap_or(0);
            ends[number] = opens;
            for position in 0..self.steps[number].jobs as usize {
                let theirs =
                    each.iter().map(|parent| firsts[*parent] + position).map(|job| end(job, ready[job]));
                let (job, time) = (firsts[number] + position, theirs.fold(opens, u64::max));
                (ready[job], ends[number]) = (time, ends[number].max(end(job, time)));
            }
        }
        ready
    }

    /// The jobs as if each had been submitted when it became ready in this replay.
    pub fn as_released(&self, jobs: &[Job], runs: &[Run]) -> Vec<Job> {
        let ready = self.ready_times(|job, _| runs[job].end);
        jobs.iter().zip(ready).map(|(job, submit)| Job { submit, ..*job }).collect()
    }
}
