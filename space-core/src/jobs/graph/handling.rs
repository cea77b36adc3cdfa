//! Works out which failures a workflow has handled, and so which jobs a retry should run.

use super::readiness::shifted;
use super::{Condition, Graph, GraphPosition, Vertex};
use crate::jobs::batch::Batch;
use crate::jobs::{Jobs, Selection, count, run};
use crate::space::Ranks;
use space_model::job::Outcome;
use space_model::workflow::When;
use std::collections::HashSet;

impl Jobs {
    fn ended_among(&self, jobs: &Ranks, outcomes: &[Outcome]) -> Ranks {
        outcomes.iter().fold(Ranks::new(), |all, outcome| all | (jobs & self.sets.ended(*outcome)))
    }

    /// The failed or cancelled jobs that another step has handled. That step must have succeeded, or be handled itself.
    fn handled(&self, batch: u64, graph: &Graph) -> Ranks {
        let (mut handled, mut made_up) = (Ranks::new(), HashSet::new());
        for number in &graph.guarded {
            let (id, step) = ((batch, GraphPosition::Step(*number)), &graph.steps[*number as usize].vertex);
            let jobs = run(self.jobs_of(id));
            let mut open = self.ended_among(&jobs, &[Outcome::Failed, Outcome::Cancelled]);
            if open.is_empty() {
                continue;
            }
            let is_for = |when: &When| match when {
                When::Failure => &jobs & self.sets.ended(Outcome::Failed),
                When::Exception(name) => {
                    self.sets.raised(name).map(|raised| &jobs & raised).unwrap_or_default()
                }
                _ => Ranks::new(),
            };
            let all = open.clone();
            if step.beaten > 0 {
                open.clear();
            }
            for (child, dependency) in &step.children {
                let Some(vertex) = graph.vertex(child.1) else { continue };
                if vertex.tally.is_over && !vertex.tally.has_non_success || made_up.contains(&child.1) {
                    match &vertex.dependencies[*dependency as usize].condition {
                        Condition::Whole(when) => open -= is_for(when),
                        Condition::FirstOf(_) => open.clear(),
                        _ => {}
                    }
                }
            }
            for child in &step.followers {
                let Some(vertex) = graph.vertex(child.1).filter(|vertex| vertex.len() == step.len()) else {
                    continue;
                };
                let own = run(vertex.jobs.clone());
                let good =
                    shifted(&((&own & self.sets.ended(Outcome::Succeeded)) | (own & &handled)), vertex, step);
                for (_, when) in self.followed(*child).filter(|(parent, _)| *parent == id) {
                    open -= is_for(when) & &good;
                }
            }
            made_up.extend(open.is_empty().then_some(id.1));
            handled |= all - open;
        }
        handled
    }

    /// Whether some jobs were skipped only because a dependency of the whole workflow was not met.
    fn is_stranded(&self, batch: u64, graph: &Graph) -> bool {
        let has_stranded = |(number, step): (u32, &super::Step)| {
            let mut skipped = run(step.vertex.jobs.clone()) & self.sets.ended(Outcome::Skipped);
            for parent in self.followed((batch, GraphPosition::Step(number))) {
                skipped -= self.readiness_by_job(parent, &step.vertex, &skipped).never;
            }
            step.vertex.never <= 1 && step.vertex.beaten == 0 && !skipped.is_empty()
        };
        graph.start.tally.has_non_success && (0..).zip(&graph.steps).any(has_stranded)
    }

    /// The jobs that keep a workflow from succeeding. Skipped jobs count only if there is an unhandled failure, or
    /// a dependency on another batch was not met.
    pub(super) fn faults(&self, batch: &Batch) -> Ranks {
        // A workflow can be purged in part only after it has succeeded.
        let Some(graph) = batch.workflow().filter(|_| batch.purged.ranks.is_empty()) else {
            return Ranks::new();
        };
        let all = run(batch.ranks());
        let mut faults = self.ended_among(&all, &[Outcome::Failed, Outcome::Cancelled]);
        if !faults.is_empty() {
            faults -= self.handled(batch.id, graph);
        }
        if !faults.is_empty() || self.is_stranded(batch.id, graph) || !batch.header.barred.is_empty() {
            faults |= all & self.sets.ended(Outcome::Skipped);
        }
        faults
    }

    pub(in crate::jobs) fn has_succeeded(&self, workflow: &Batch) -> bool {
        workflow.unfinished == 0 && self.faults(workflow).is_empty()
    }

    /// How many of the selected jobs did not succeed and do not count against their workflow.
    pub(in crate::jobs) fn count_handled(&self, batch: &Batch, selection: &Selection) -> u64 {
        let ended = [Outcome::Failed, Outcome::Cancelled, Outcome::Skipped];
        match batch
            .workflow()
            .map(|_| ended.map(|outcome| count(self.sets.ended(outcome), &selection.ranks)).iter().sum())
        {
            Some(all @ 1..) => all - count(&self.faults(batch), &selection.ranks),
            _ => 0,
        }
    }

    /// Counts the failed jobs for a batch's `max_fails`, leaving out steps whose failure another step may handle.
    pub(in crate::jobs) fn count_failed(&self, batch: &Batch) -> u64 {
        let failed = |jobs: &_| count(self.sets.ended(Outcome::Failed), jobs);
        let guarded = batch.workflow().into_iter().flat_map(|graph| {
            graph.guarded.iter().map(|number| failed(&graph.steps[*number as usize].vertex.jobs))
        });
        failed(&batch.ranks()) - guarded.sum::<u64>()
    }

    /// Filters the jobs to retry. It drops those that would be skipped again and, for a whole workflow, the handled failures.
    /// Jobs that were skipped because of the retried ones are reopened later, by `revive_dependants`.
    pub(in crate::jobs) fn worth_retrying(
        &self,
        batch: &Batch,
        selection: &Selection,
        mut ranks: Ranks,
    ) -> Ranks {
        let Some(graph) = batch.graph.as_deref() else { return ranks };
        if graph.is_workflow && selection.ranks == batch.ranks() {
            ranks &= self.faults(batch);
        }
        for number in graph.steps_within(&selection.ranks) {
            let Vertex { jobs, beaten, .. } = &graph.steps[number as usize].vertex;
            if *beaten > 0 {
                ranks.remove_range(jobs.clone());
            } else if count(self.sets.ended(Outcome::Skipped), jobs) > 0 {
                let skipped = run(jobs.clone()) & self.sets.ended(Outcome::Skipped);
                ranks -= self.readiness((batch.id, GraphPosition::Step(number)), &skipped).never;
            }
        }
        ranks
    }
}
