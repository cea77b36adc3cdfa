//! Workflows: steps whose jobs wait for those of other steps, and get their outputs.

mod compile;
mod dax;
mod edge;
mod flow;
mod node;
mod outline;
mod repeat;
#[cfg(test)]
mod tests;
mod xml;

pub use compile::Stage;
pub use edge::{Edge, When};
pub use flow::{Fan, Flow, Over, Pick, Selection, join};
pub use node::{Node, stem};
pub use outline::Outline;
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
}

impl Workflow {
    pub fn new() -> Self {
        Self::default()
    }

    /// Its jobs are numbered behind those of the steps before it. It may wait for later ones.
    pub fn step(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// Whether a document with this root is a `<Workflow>` or a Pegasus DAX.
    #[doc(hidden)]
    pub fn is_one(root: &Element) -> bool {
        matches!(root.local(), "Workflow" | "adag")
    }

    /// Reads either, and returns warnings too.
    #[doc(hidden)]
    pub fn read(document: &Document) -> Result<(Self, Vec<String>), Invalid> {
        if document.root().local() == "adag" { dax::read(document) } else { xml::read(document.root()) }
    }
}

impl Step {
    pub fn new(name: impl Into<String>, job: JobSpec) -> Self {
        Self { name: name.into(), jobs: vec![job], ..Self::default() }
    }

    /// Runs nothing itself. It stands for the first of these steps to succeed, and ends the others.
    pub fn first_of(name: impl Into<String>, steps: impl IntoIterator<Item: ToString>) -> Self {
        let first_of = steps.into_iter().map(|step| Edge::new(step, When::Success)).collect();
        Self { name: name.into(), first_of, ..Self::default() }
    }

    /// Waits until all jobs of that step have ended so.
    pub fn after(mut self, step: &str, when: When) -> Self {
        self.after.push(Edge::new(step, when));
        self
    }

    /// Each job waits for the one in the same place of that step. Without a sweep it gets that step's.
    pub fn after_each(mut self, step: &str, when: When) -> Self {
        self.after_each.push(Edge::new(step, when));
        self
    }

    /// Stages in outputs of that step, and waits for its success unless it has another edge to it.
    /// An empty `path` takes all, and an empty `name` is the usual one.
    pub fn input(mut self, step: &str, path: &str, name: &str) -> Self {
        self.inputs.push(Flow::new(step, path, name));
        self
    }

    /// In a repeat, stages in outputs that this step made in the round before.
    pub fn previous_input(mut self, step: &str, path: &str, name: &str) -> Self {
        self.inputs.push(Flow { previous: true, ..Flow::new(step, path, name) });
        self
    }

    /// One job for each line of an output of that step, as `{}`.
    pub fn each_line(self, step: &str, path: &str) -> Self {
        Self { fan: Some(Fan::new(step, path, Over::Lines)), ..self }
    }

    /// One job for each output of that step that matches a pattern, staged in as `{}`.
    pub fn each_file(self, step: &str, pattern: &str) -> Self {
        Self { fan: Some(Fan::new(step, pattern, Over::Files)), ..self }
    }

    /// How long each of its jobs is expected to run.
    pub fn estimate(self, time: Duration) -> Self {
        Self { estimate: Some(time), ..self }
    }

    /// Runs it in rounds, which are numbered as `{round}`.
    pub fn repeat(self, repeat: Repeat) -> Self {
        Self { repeat: Some(repeat), ..self }
    }
}
