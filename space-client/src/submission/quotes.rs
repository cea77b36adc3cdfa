//! Asks the server for the ways to run a submission, without submitting it.

use super::{Submission, Work};
use crate::transport::Call;
use crate::{Client, JobSpec, Result};
use space_model::wire::{JobGroup, Quote, QuoteList, QuoteRequest};
use space_model::{invalid, limits};

/// Adds jobs to the group of those with the same task type and needs.
fn add(groups: &mut Vec<JobGroup>, spec: &JobSpec, task: &str, estimate_seconds: Option<f64>) -> Result<()> {
    let is_alike = |group: &&mut JobGroup| group.task == task && group.spec.needs() == spec.needs();
    if let Some(group) = groups.iter_mut().find(is_alike) {
        group.jobs += spec.count();
        return Ok(());
    } else if groups.len() >= limits::QUOTED_GROUPS {
        invalid!("a quote is for at most {} kinds of jobs; ask for a part of them", limits::QUOTED_GROUPS);
    }
    let mut group = JobGroup::default();
    (group.spec, group.jobs, group.task, group.estimate_seconds) =
        (spec.clone(), spec.count(), task.into(), estimate_seconds);
    (group.spec.sweep, group.spec.hints.effort) = (Vec::new(), None);
    groups.push(group);
    Ok(())
}

impl Submission {
    /// The ways to run the jobs, those that meet their goal first. Nothing is submitted or uploaded.
    pub async fn quote(mut self, client: &Client) -> Result<Vec<Quote>> {
        let goal = self.work.specs().iter().find_map(|spec| spec.goal()).unwrap_or_default();
        let max_running = self.batch.batch.given_max_running();
        let mut request = message!(QuoteRequest { goal, max_running });
        match &self.work {
            Work::Jobs(specs) => {
                // The server learns a batch's run times under the task type of its first job.
                let task = specs.first().map(JobSpec::task_type).unwrap_or_default();
                specs.iter().try_for_each(|spec| add(&mut request.groups, spec, task, None))?;
            }
            Work::Workflow(workflow) => {
                for step in workflow.clone().compile()? {
                    if step.node.fan.is_some() {
                        invalid!(
                            "step {} fans out, so the number of its jobs is not known, and there is no quote",
                            step.node.name
                        );
                    }
                    step.jobs.iter().try_for_each(|spec| {
                        add(&mut request.groups, spec, &step.node.task, step.node.estimate_seconds)
                    })?;
                }
            }
        }
        client.ask(Call::post(&["quotes"]).json(&request)?).await.map(|list: QuoteList| list.quotes)
    }
}
