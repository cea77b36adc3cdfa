//! Holds a step as it is submitted, and bounds how far compiling may grow a workflow.

use super::{Node, join};
use crate::spec::JobSpec;
use crate::{Invalid, invalid, text::excerpt};
use std::collections::HashSet;

/// A step with its jobs, ready to be sent.
#[derive(Debug, Clone, PartialEq)]
pub struct CompiledStep {
    pub node: Node,
    pub jobs: Vec<JobSpec>,
}

impl CompiledStep {
    pub(super) fn weight(&self) -> usize {
        self.node.weight() + self.jobs.iter().map(JobSpec::size_with_values).sum::<usize>()
    }

    /// The descriptions that the step runs. For a fan-out, this is the one that runs for each value.
    pub fn specs_mut(&mut self) -> &mut [JobSpec] {
        self.node.fan.as_mut().map_or(&mut self.jobs, |fan| std::slice::from_mut(&mut fan.job))
    }

    pub(super) fn specs(&self) -> &[JobSpec] {
        self.node.fan.as_ref().map_or(&self.jobs, |fan| std::slice::from_ref(&fan.job))
    }

    /// Rejects two inputs of the same name. An input from the previous round may share its name with another
    /// input, which is then used only in the first round.
    pub(super) fn check_input_names(&self) -> Result<(), Invalid> {
        let own =
            self.specs().iter().flat_map(|job| &job.files.inputs).map(|input| (join(&[&input.name]), false));
        let mut taken: HashSet<_> = own.collect();
        for flow in &self.node.inputs {
            let name = join(&[&flow.name]);
            if !name.is_empty() && !taken.insert((name, flow.previous)) {
                invalid!(
                    "two different inputs are named {}; rename one, as in step:{}/{}=NAME",
                    excerpt(&flow.name),
                    flow.step,
                    flow.path
                );
            }
        }
        Ok(())
    }
}

/// The remaining byte budget for copies of inherited sweeps and of repeated steps.
pub(super) struct ByteBudget(pub usize);

impl ByteBudget {
    pub(super) fn take(&mut self, bytes: usize) -> Result<(), Invalid> {
        let Some(left) = self.0.checked_sub(bytes) else {
            invalid!(
                "with all rounds and inherited sweeps, the workflow is too large for one request; submit it with `space submit`, which sends it in parts"
            );
        };
        self.0 = left;
        Ok(())
    }
}
