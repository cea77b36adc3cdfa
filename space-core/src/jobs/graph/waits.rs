//! Manages dependencies between batches, and preserves their effect when jobs are purged.

use super::{Condition, GraphPosition, State, Vertex, VertexId, WHOLE};
use crate::caller::Caller;
use crate::error::{Result, refuse};
use crate::jobs::batch::Batch;
use crate::jobs::{Jobs, Selection, count, run};
use crate::space::{Rank, Ranks};
use crate::store::Tx;
use serde::{Deserialize, Serialize};
use space_model::limits;
use space_model::workflow::Edge;
use std::collections::BTreeSet;

/// Jobs of another batch that a batch waits for.
#[derive(Clone, Serialize, Deserialize)]
pub struct Wait {
    /// The dependency as it was submitted.
    pub edge: Edge,
    pub is_each: bool,
    /// The same jobs as a numeric ID, such as `7` or `7.1-10`.
    pub id: String,
    batch: u64,
    span: (Rank, Rank),
    /// Some of these jobs were purged. `Header::barred` then says which waiting jobs can never start.
    #[serde(default)]
    is_cut: bool,
}

impl Wait {
    /// Cuts the dependency if its batch no longer exists. Returns true if this call has cut it.
    pub fn cut_unless(&mut self, exists: impl Fn(u64) -> bool) -> bool {
        !exists(self.batch) && !std::mem::replace(&mut self.is_cut, true)
    }

    fn parent(&self) -> VertexId {
        (self.batch, GraphPosition::Span(self.span.0, self.span.1))
    }

    fn ranks(&self, parent: &Batch) -> std::ops::RangeInclusive<Rank> {
        if self.span == WHOLE { parent.ranks() } else { self.span.0..=self.span.1 }
    }
}

impl Jobs {
    pub(in crate::jobs) fn find_waits(
        &self,
        tx: &Tx<'_>,
        caller: &Caller,
        edges: &[(Edge, bool)],
    ) -> Result<Vec<Wait>> {
        if edges.len() > limits::PARENTS {
            refuse!(
                TooLarge,
                "a batch waits for at most {} IDs; name ranges or whole batches",
                limits::PARENTS
            );
        }
        let wait = |(edge, is_each): &(Edge, bool)| {
            let Selection { batch, ranks } = self.select(tx, caller, &edge.from.parse()?)?;
            let (parent, (first, last)) = (self.batch(batch)?, ranks.clone().into_inner());
            let (id, span) = match (parent.index(first), parent.index(last.max(first))) {
                _ if ranks == parent.ranks() && !(*is_each && parent.workflow().is_some()) => {
                    (batch.to_string(), WHOLE)
                }
                (from, to) if from == to => (format!("{batch}.{from}"), (first, last)),
                (from, to) => (format!("{batch}.{from}-{to}"), (first, last)),
            };
            Ok(Wait { edge: edge.clone(), is_each: *is_each, id, batch, span, is_cut: false })
        };
        edges.iter().map(wait).collect()
    }

    /// Refuses dependencies that a batch with this many jobs cannot have, before anything changes.
    pub(in crate::jobs) fn admit_waits(&self, waits: &[Wait], jobs: u64, is_workflow: bool) -> Result<()> {
        for wait @ Wait { id, .. } in waits {
            let parent = self.batch(wait.batch)?;
            let (ranks, spans) =
                (wait.ranks(parent), parent.graph.iter().flat_map(|graph| graph.spans.values()));
            let theirs = ranks.end() + 1 - ranks.start();
            if count(&parent.purged.ranks, &ranks) > 0 {
                refuse!(Conflict, "jobs of {id} were purged, so nothing can wait for them; name the others");
            } else if wait.is_each && is_workflow {
                refuse!(Invalid, "a workflow cannot follow {id} job by job; let it wait for all of it");
            } else if wait.is_each && theirs != jobs {
                refuse!(
                    Invalid,
                    "to follow {id} job by job, this batch needs as many jobs, which is {theirs}, and it has {jobs}; give it the same sweep, or wait for all with --after"
                );
            } else if spans.map(|span| span.children.len() + span.followers.len()).sum::<usize>()
                >= limits::DEPENDANTS
            {
                refuse!(
                    TooLarge,
                    "{} batches wait for batch {}, which is the limit; submit them as one, with --after-each",
                    limits::DEPENDANTS,
                    wait.batch
                );
            }
        }
        Ok(())
    }

    /// Connects a batch's start vertex to the jobs that it waits for.
    pub(super) fn link(&mut self, id: u64) -> Result<()> {
        for wait in self.batch(id)?.header.waits.clone().into_iter().filter(|wait| !wait.is_cut) {
            let parent = self.batch_mut(wait.batch)?;
            let jobs = wait.ranks(parent);
            parent.graph.get_or_insert_default().spans.entry(wait.span).or_insert_with(|| Vertex::new(jobs));
            self.recount(wait.parent());
            let condition = if wait.is_each { Condition::Each } else { Condition::Whole };
            self.add_dependency((id, GraphPosition::Start), wait.parent(), condition(wait.edge.when));
        }
        self.recount((id, GraphPosition::Start));
        Ok(())
    }

    pub(in crate::jobs) fn unlink(&mut self, id: u64) {
        let Some(start) = self.vertex_mut((id, GraphPosition::Start)) else { return };
        (start.pending, start.never, start.each) = Default::default();
        for dependency in std::mem::take(&mut start.dependencies) {
            let (Some(graph), GraphPosition::Span(first, last)) =
                (self.graph_mut(dependency.from.0), dependency.from.1)
            else {
                continue;
            };
            let Some(span) = graph.spans.get_mut(&(first, last)) else { continue };
            span.children.retain(|(child, _)| child.0 != id);
            span.followers.retain(|child| child.0 != id);
            if span.children.is_empty() && span.followers.is_empty() {
                graph.spans.remove(&(first, last));
            }
        }
    }

    /// The batches that wait for some of these jobs.
    fn dependants(&self, selection: &Selection) -> impl Iterator<Item = &Batch> {
        let spans = self.graph(selection.batch).into_iter().flat_map(|graph| &graph.spans);
        let spans = spans.filter(|(span, _)| overlaps(**span, selection)).map(|(_, span)| span);
        let children =
            spans.flat_map(|span| span.children.iter().map(|(child, _)| child).chain(&span.followers));
        children
            .map(|child| child.0)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .filter_map(|id| self.batches.get(&id))
    }

    /// An unfinished batch that waits for some of these jobs.
    pub(in crate::jobs) fn needed_by(&self, selection: &Selection) -> Option<u64> {
        self.dependants(selection).find(|batch| batch.unfinished > 0).map(|batch| batch.id)
    }

    /// The jobs of a batch that one of its waits does not let start.
    fn held_back(&self, batch: &Batch, wait: &Wait) -> Ranks {
        let (all, when) = (run(batch.ranks()), &wait.edge.when);
        match self.vertex((batch.id, GraphPosition::Step(0))) {
            Some(step) if wait.is_each => {
                &all - self.readiness_by_job((wait.parent(), when), step, &all).open
            }
            _ if self.state(&Condition::Whole(when.clone()), wait.parent()) == State::Open => Ranks::new(),
            _ => all,
        }
    }

    /// Before jobs are purged, cuts the dependencies on them. Each waiting batch stores which of its jobs can then never start.
    pub(in crate::jobs) fn cut_waits(&mut self, tx: &mut Tx<'_>, selection: &Selection) -> Result<()> {
        let parent = self.batch(selection.batch)?;
        let is_affected =
            |wait: &Wait| !wait.is_cut && wait.batch == selection.batch && overlaps(wait.span, selection);
        let remain = |wait: &Wait| {
            !(run(wait.ranks(parent)) - run(selection.ranks.clone()) - &parent.purged.ranks).is_empty()
        };
        let mut cuts = Vec::new();
        for batch in self.dependants(selection) {
            let (id, mut barred) = (batch.id, Ranks::new());
            for wait in batch.header.waits.iter().filter(|wait| is_affected(wait)) {
                let held_back = self.held_back(batch, wait);
                if remain(wait) && !held_back.is_empty() {
                    refuse!(
                        Conflict,
                        "batch {id} could still run if {0} were retried, so nothing was purged; purge all of {0}, or batch {id} first",
                        wait.id
                    );
                }
                barred |= held_back;
            }
            cuts.push((id, barred));
        }
        for (id, barred) in cuts {
            self.unlink(id);
            let header = &mut self.batch_mut(id)?.header;
            header.waits.iter_mut().filter(|wait| is_affected(wait)).for_each(|wait| wait.is_cut = true);
            header.barred |= barred;
            tx.put(Batch::key(id), header)?;
            self.link(id)?;
        }
        Ok(())
    }
}

fn overlaps((first, last): (Rank, Rank), selection: &Selection) -> bool {
    (first, last) == WHOLE || first <= *selection.ranks.end() && *selection.ranks.start() <= last
}
