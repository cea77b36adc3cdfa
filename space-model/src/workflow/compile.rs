//! Compiles a workflow as users write it into the nodes and jobs that are submitted as a batch.

use super::Keep;
use super::compiled::{ByteBudget, CompiledStep};
use super::{Edge, Fan, Node, Over, Step, StepGraph, When, Workflow, repeat, stem};
use crate::spec::{Axis, JobSpec};
use crate::{Invalid, invalid, limits, text::excerpt};
use std::collections::HashSet;

/// The name of the stand-in job in which the server lists the values that a step fans out over.
const LISTING: &str = "fan-out";

impl Step {
    /// The step's node, including the edges that its inputs and its fan-out imply.
    fn node(&self) -> Node {
        let mut node = Node { name: self.name.clone(), keep: self.keep, ..Node::default() };
        (node.after, node.after_each) = (self.after.clone(), self.after_each.clone());
        (node.first_of, node.inputs) = (self.first_of.clone(), self.inputs.clone());
        let mut awaited: HashSet<&str> =
            self.after.iter().chain(&self.after_each).map(|edge| &*edge.from).collect();
        let sources = self.inputs.iter().filter(|flow| !flow.previous).map(|flow| &*flow.step);
        node.after
            .extend(sources.filter(|step| awaited.insert(step)).map(|step| Edge::new(step, When::Success)));
        let listed = self.fan.as_ref().map(|fan| Edge::new(&fan.step, When::Success));
        node.after.extend(listed.filter(|edge| !node.after.contains(edge)));
        node
    }

    fn sweeps(&self) -> bool {
        self.fan.is_some() || self.jobs.len() > 1 || self.jobs.iter().any(|job| !job.sweep.is_empty())
    }

    fn stage(&self) -> Result<CompiledStep, Invalid> {
        let (mut node, mut jobs) = (self.node(), self.jobs.clone());
        if jobs.is_empty() && self.first_of.is_empty() {
            invalid!("it has nothing to run; give it a command");
        }
        let stages = !self.inputs.is_empty() || self.fan.as_ref().is_some_and(|fan| fan.over == Over::Files);
        for job in &mut jobs {
            if stages && job.command.cwd.is_some() {
                invalid!(
                    "it gets files from another step, which would overwrite those in its cwd; leave one out"
                );
            }
            job.check()?;
            job.labels.name.get_or_insert_with(|| self.name.clone());
        }
        // Steps whose names differ only in trailing digits, such as fit1 and fit2, share their run-time statistics.
        let kind = stem(&self.name).trim_end_matches(|c: char| c.is_ascii_digit());
        node.task = jobs.first().map(|job| format!("{}/{kind}", job.task_type())).unwrap_or_default();
        node.time_seconds = jobs.first().and_then(|job| job.requires.time_seconds);
        (node.estimate_seconds, node.sweeps) = (self.estimate.map(|time| time.as_secs_f64()), self.sweeps());
        if let Some(fan) = &self.fan {
            let Ok([job]) = <[JobSpec; 1]>::try_from(jobs) else {
                invalid!("a step that fans out has one command");
            };
            node.fan = Some(Box::new(Fan { job, ..fan.clone() }));
            jobs = vec![JobSpec::application(LISTING).name(format!("{LISTING} of {}", self.name))];
        }
        node.jobs = jobs.iter().fold(0, |count, job| count.saturating_add(job.count()));
        Ok(CompiledStep { node, jobs })
    }
}

fn step_graph_of(stages: &[CompiledStep]) -> Result<StepGraph, Invalid> {
    StepGraph::new(&stages.iter().map(|stage| &stage.node).collect::<Vec<_>>())
}

/// Rejects an edge that waits for an exception which no rule of the parent step defines.
fn check_exceptions(stages: &[CompiledStep], outline: &StepGraph) -> Result<(), Invalid> {
    for (stage, parents) in stages.iter().zip(&outline.parents) {
        for (edge, parent) in stage.node.edges().zip(parents.iter().map(|parent| &stages[*parent])) {
            let mut specs = parent.specs().iter().flat_map(|job| job.alternatives().chain([job]));
            if let Some(name) = edge.when.exception()
                && parent.node.first_of.is_empty()
                && !specs.any(|job| job.rule(name).is_some())
            {
                invalid!(
                    "step {} waits for {edge}, and {} has no exception of that name; write failure or always, or give it a rule such as on = \"{name}:exit=3:fail\"",
                    stage.node.name,
                    edge.from
                );
            }
        }
    }
    Ok(())
}

/// Rejects an at-most-once job that would have to run again if kept files were lost.
fn check_kept(stages: &[CompiledStep], outline: &StepGraph) -> Result<(), Invalid> {
    let mut keeping: Vec<Option<&str>> = vec![None; stages.len()];
    for number in outline.order.iter().copied() {
        let stage = &stages[number];
        let own =
            (stage.node.keep == Keep::Site && stage.node.first_of.is_empty()).then_some(&*stage.node.name);
        keeping[number] = own.or_else(|| outline.parents[number].iter().find_map(|parent| keeping[*parent]));
        if let Some(source) = keeping[number]
            && stage.specs().iter().any(|job| job.recovery.at_most_once)
        {
            invalid!(
                "step {} runs at most once, but may have to run again if the files that {source} keeps at a site are lost; leave out at-most-once or keep",
                stage.node.name
            );
        }
    }
    Ok(())
}

/// Gives unnamed inputs their default names, which depend on whether they come from one job or from many.
fn name_inputs(stages: &mut [CompiledStep], outline: &StepGraph) -> Result<(), Invalid> {
    for number in &outline.order {
        let has_sweep = outline.parents[*number].iter().any(|parent| stages[*parent].node.sweeps);
        stages[*number].node.sweeps |= has_sweep && !stages[*number].node.first_of.is_empty();
    }
    for number in 0..stages.len() {
        let mut flows = std::mem::take(&mut stages[number].node.inputs);
        let node = &stages[number].node;
        for flow in &mut flows {
            let is_each = !flow.previous && node.after_each.iter().any(|edge| edge.from == flow.step);
            let from_many = stages[outline.find(node, &flow.step)?].node.sweeps && !is_each;
            if from_many && flow.path.contains('{') {
                invalid!(
                    "step {}: the input {} comes from all jobs of {}, so it cannot have a placeholder; use a pattern, or after-each",
                    node.name,
                    excerpt(&flow.path),
                    flow.step
                );
            } else if flow.name.is_empty() {
                flow.name = flow.default_name(from_many);
            }
        }
        let stage = &mut stages[number];
        stage.node.inputs = flows;
        stage.check_input_names().map_err(|error| error.within(format_args!("step {}", stage.node.name)))?;
    }
    Ok(())
}

impl Workflow {
    /// Copies a parent's sweep to each step that follows it with after-each and has no sweep of its own.
    #[doc(hidden)]
    pub fn inherit_sweeps(&mut self) -> Result<(), Invalid> {
        self.inherit_within(&mut ByteBudget(usize::MAX))
    }

    fn inherit_within(&mut self, room: &mut ByteBudget) -> Result<(), Invalid> {
        let nodes: Vec<Node> = self.steps.iter().map(Step::node).collect();
        let outline = StepGraph::new(&nodes.iter().collect::<Vec<_>>())?;
        for number in &outline.order {
            let followed = self.steps[*number].after_each.first().and_then(|edge| outline.number(&edge.from));
            let Some(parent) = followed.map(|parent| &self.steps[parent]) else { continue };
            let (false, [swept]) = (self.steps[*number].sweeps(), &parent.jobs[..]) else { continue };
            room.take(swept.size_with_values())?;
            let axes: Vec<Axis> = swept.sweep.iter().map(Axis::visible).collect();
            let names = |over| if over == Over::Files { Over::Names } else { over };
            self.steps[*number].fan = parent.fan.as_ref().map(|fan| Fan {
                encoding: fan.encoding.clone(),
                null: fan.null,
                ..Fan::new(&fan.step, &fan.path, names(fan.over))
            });
            self.steps[*number].jobs.iter_mut().for_each(|job| job.sweep.clone_from(&axes));
        }
        Ok(())
    }

    /// Compiles the workflow, and rejects anything that could not run as it is written.
    #[doc(hidden)]
    pub fn compile(self) -> Result<Vec<CompiledStep>, Invalid> {
        self.compile_within(usize::MAX)
    }

    /// Like [`Self::compile`], but inherited sweeps and unrolled repeats may add at most `bytes`.
    #[doc(hidden)]
    pub fn compile_within(mut self, bytes: usize) -> Result<Vec<CompiledStep>, Invalid> {
        let room = &mut ByteBudget(bytes);
        if self.steps.is_empty() {
            invalid!("the workflow has no steps");
        }
        self.inherit_within(room)?;
        let stages = self.steps.iter().map(|step| {
            step.stage().map_err(|error| error.within(format_args!("step {}", excerpt(&step.name))))
        });
        let mut stages: Vec<CompiledStep> = stages.collect::<Result<_, _>>()?;
        let outline = step_graph_of(&stages)?;
        check_exceptions(&stages, &outline)?;
        name_inputs(&mut stages, &outline)?;
        stages.iter().try_for_each(|stage| stage.node.check())?;
        let repeats: Vec<_> = self.steps.iter().map(|step| step.repeat.as_ref()).collect();
        let stages = repeat::unroll(stages, &repeats, &outline, room)?;
        let nodes: Vec<&Node> = stages.iter().map(|stage| &stage.node).collect();
        let outline = StepGraph::new(&nodes)?;
        outline.check(&nodes)?;
        check_kept(&stages, &outline)?;
        if nodes.iter().fold(0u64, |jobs, node| jobs.saturating_add(node.jobs)) > limits::JOBS_PER_BATCH {
            invalid!("the workflow passes the limit of {} jobs; split it", limits::JOBS_PER_BATCH);
        }
        Ok(stages)
    }
}
