//! Workflows: steps whose jobs wait for those of other steps, and get their outputs.

mod compile;
mod compiled;
mod dax;
mod edge;
mod flow;
mod node;
mod outline;
mod repeat;
#[cfg(test)]
mod tests;
mod xml;

pub use compiled::CompiledStep;
pub use edge::{Edge, When};
pub use flow::{Fan, Flow, OutputSelector, Over, Selection, join};
pub use node::{Keep, Node, stem};
pub use outline::StepGraph;
pub use repeat::Repeat;

use crate::Invalid;
use crate::spec::JobSpec;
use crate::xml::{Document, Element};
use std::time::Duration;

/// Steps that are submitted as one batch.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Workflow {
    pub steps: Vec<Step>,
}

/// One job or a sweep, and what it waits for.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Step {
    pub name: String,
    pub jobs: Vec<JobSpec>,
    pub after: Vec<Edge>,
    pub after_each: Vec<Edge>,
    pub first_of: Vec<Edge>,
    #[doc(hidden)]
    pub inputs: Vec<Flow>,
    #[doc(hidden)]
    pub fan: Option<Fan>,
    pub estimate: Option<Duration>,
    pub repeat: Option<Repeat>,
    pub keep: Keep,
}

impl Workflow {
    /// The attributes of `<Workflow>`, which are options of its batch.
    #[doc(hidden)]
    pub const ATTRIBUTES: [&str; 7] =
        ["name", "key", "priority", "max_fails", "max_running", "webhook", "after"];

    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a step. Its jobs are numbered after those of the earlier steps, but it may also wait for later steps.
    pub fn step(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// Whether a document with this root is a `<Workflow>` or a Pegasus DAX.
    #[doc(hidden)]
    pub fn is_one(root: &Element) -> bool {
        crate::jsdl::is_workflow(root)
    }

    /// Reads a `<Workflow>` or a DAX, and also returns the warnings.
    #[doc(hidden)]
    pub fn read(document: &Document) -> Result<(Self, Vec<String>), Invalid> {
        if document.root().local() == "adag" { dax::read(document) } else { xml::read(document.root()) }
    }
}

impl Step {
    pub fn new(name: impl Into<String>, job: JobSpec) -> Self {
        Self { name: name.into(), jobs: vec![job], ..Self::default() }
    }

    /// A step that runs nothing itself. It takes the result of the first of these steps to succeed, and stops the others.
    pub fn first_of(name: impl Into<String>, steps: impl IntoIterator<Item: ToString>) -> Self {
        let first_of = steps.into_iter().map(|step| Edge::new(step, When::Success)).collect();
        Self { name: name.into(), first_of, ..Self::default() }
    }

    /// Waits until all jobs of `step` have ended as `when` says.
    pub fn after(mut self, step: &str, when: When) -> Self {
        self.after.push(Edge::new(step, when));
        self
    }

    /// Each job waits for the job at the same position in `step`. If this step has no sweep, it inherits that step's.
    pub fn after_each(mut self, step: &str, when: When) -> Self {
        self.after_each.push(Edge::new(step, when));
        self
    }

    /// Stages in outputs of `step`, and waits for its success unless there is already an edge to it. An empty
    /// `path` selects all outputs, and an empty `name` gives the default name.
    pub fn input(mut self, step: &str, path: &str, name: &str) -> Self {
        self.inputs.push(Flow::new(step, path, name));
        self
    }

    /// In a repeat, stages in outputs that `step` made in the previous round.
    pub fn previous_input(mut self, step: &str, path: &str, name: &str) -> Self {
        self.inputs.push(Flow { previous: true, ..Flow::new(step, path, name) });
        self
    }

    /// Runs one job for each line of an output of `step`, with the line as `{}`.
    pub fn each_line(self, step: &str, path: &str) -> Self {
        Self { fan: Some(Fan::new(step, path, Over::Lines)), ..self }
    }

    /// Runs one job for each output of `step` that matches a pattern. The file is staged in, and `{}` is its name.
    pub fn each_file(self, step: &str, pattern: &str) -> Self {
        Self { fan: Some(Fan::new(step, pattern, Over::Files)), ..self }
    }

    /// How long each of its jobs is expected to run.
    pub fn estimate(self, time: Duration) -> Self {
        Self { estimate: Some(time), ..self }
    }

    /// Where its jobs' files are stored.
    pub fn keep(self, keep: Keep) -> Self {
        Self { keep, ..self }
    }

    /// Runs the step in rounds. `{round}` is the round's number.
    pub fn repeat(self, repeat: Repeat) -> Self {
        Self { repeat: Some(repeat), ..self }
    }
}
