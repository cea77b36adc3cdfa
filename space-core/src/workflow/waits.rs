//! Manages dependencies between batches, and preserves their effect when jobs are purged.

use super::build::add_dependency;
use super::readiness::{readiness_by_job, state};
use super::review::Reviews;
use crate::caller::Caller;
use crate::error::{Result, refuse};
use crate::store::Tx;
use crate::table::VertexId;
use crate::table::{
    Batch, Condition, GraphPosition, JobTable, Selection, State, Vertex, WHOLE, Wait, count, run,
};
use crate::tuples::{Rank, Ranks};
use space_model::id::Id;
use space_model::limits;
use space_model::workflow::Edge;
use std::collections::BTreeSet;

impl Wait {
    fn parent(&self) -> VertexId {
        (self.batch, GraphPosition::Span(self.span.0, self.span.1))
    }

    fn ranks(&self, parent: &Batch) -> std::ops::RangeInclusive<Rank> {
        if self.span == WHOLE { parent.ranks() } else { self.span.0..=self.span.1 }
    }
}

pub fn find_waits(
    table: &JobTable,
    tx: &Tx<'_>,
    caller: &Caller,
    edges: &[(Edge, bool)],
) -> Result<Vec<Wait>> {
    if edges.len() > limits::PARENTS {
        refuse!(TooLarge, "a batch waits for at most {} IDs; name ranges or whole batches", limits::PARENTS);
    }
    let wait = |(edge, is_each): &(Edge, bool)| {
        let Selection { batch, ranks, is_open } = table.select(tx, caller, &edge.from.parse()?)?;
        let (parent, (first, last)) = (table.batch(batch)?, ranks.clone().into_inner());
        let is_whole = ranks == parent.ranks() && is_open == parent.is_open();
        if is_open && (*is_each || !matches!(table.numbered(tx, caller, &edge.from.parse()?)?, Id::Batch(_)))
        {
            refuse!(
                Conflict,
                "batch {batch} is open, so {} may yet get more jobs; wait for all of it with --after {batch}, or name the jobs that it has",
                edge.from
            );
        }
        let (id, span) = match (parent.index(first), parent.index(last.max(first))) {
            _ if is_whole && !(*is_each && parent.workflow().is_some()) => (batch.to_string(), WHOLE),
            (from, to) if from == to => (format!("{batch}.{from}"), (first, last)),
            (from, to) => (format!("{batch}.{from}-{to}"), (first, last)),
        };
        Ok(Wait { edge: edge.clone(), is_each: *is_each, id, batch, span, is_cut: false })
    };
    edges.iter().map(wait).collect()
}

/// Refuses dependencies that a batch with this many jobs cannot have, before anything changes.
pub fn admit_waits(table: &JobTable, waits: &[Wait], jobs: u64, is_workflow: bool) -> Result<()> {
    for wait @ Wait { id, .. } in waits {
        let parent = table.batch(wait.batch)?;
        let (ranks, spans) = (wait.ranks(parent), parent.graph.iter().flat_map(|graph| graph.spans.values()));
        let theirs = ranks.end() + 1 - ranks.start();
        if count(&parent.details.purged.ranks, &ranks) > 0 {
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

impl Reviews {
    /// Connects a batch's start vertex to the jobs that it waits for.
    pub(super) fn link(&mut self, table: &mut JobTable, id: u64) -> Result<()> {
        for wait in table.batch(id)?.header.rare.waits.clone().into_iter().filter(|wait| !wait.is_cut) {
            let parent = table.batch_mut(wait.batch)?;
            let jobs = wait.ranks(parent);
            parent.graph.get_or_insert_default().spans.entry(wait.span).or_insert_with(|| Vertex::new(jobs));
            self.recount(table, wait.parent());
            let condition = if wait.is_each { Condition::Each } else { Condition::Whole };
            add_dependency(table, (id, GraphPosition::Start), wait.parent(), condition(wait.edge.when));
        }
        self.recount(table, (id, GraphPosition::Start));
        Ok(())
    }

    /// Before jobs are purged, cuts the dependencies on them. Each waiting batch stores which of its jobs can then never start.
    pub fn cut_waits(&mut self, table: &mut JobTable, tx: &mut Tx<'_>, selection: &Selection) -> Result<()> {
        let parent = table.batch(selection.batch)?;
        let is_affected =
            |wait: &Wait| !wait.is_cut && wait.batch == selection.batch && overlaps(wait.span, selection);
        let remain = |wait: &Wait| {
            !(run(wait.ranks(parent)) - run(selection.ranks.clone()) - &parent.details.purged.ranks)
                .is_empty()
        };
        let mut cuts = Vec::new();
        for batch in dependants(table, selection) {
            let (id, mut barred) = (batch.id, Ranks::new());
            for wait in batch.header.rare.waits.iter().filter(|wait| is_affected(wait)) {
                let held_back = held_back(table, batch, wait);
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
            unlink(table, id);
            let header = &mut table.batch_mut(id)?.header;
            header.rare.waits.iter_mut().filter(|wait| is_affected(wait)).for_each(|wait| wait.is_cut = true);
            header.rare.barred |= barred;
            tx.put(Batch::key(id), header)?;
            self.link(table, id)?;
        }
        Ok(())
    }
}

pub fn unlink(table: &mut JobTable, id: u64) {
    let Some(start) = table.vertex_mut((id, GraphPosition::Start)) else { return };
    (start.pending, start.never, start.each) = Default::default();
    for dependency in std::mem::take(&mut start.dependencies) {
        let (Some(graph), GraphPosition::Span(first, last)) =
            (table.graph_mut(dependency.from.0), dependency.from.1)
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
fn dependants<'a>(table: &'a JobTable, selection: &Selection) -> impl Iterator<Item = &'a Batch> {
    let spans = table.graph(selection.batch).into_iter().flat_map(|graph| &graph.spans);
    let spans = spans.filter(|(span, _)| overlaps(**span, selection)).map(|(_, span)| span);
    let children = spans.flat_map(|span| span.children.iter().map(|(child, _)| child).chain(&span.followers));
    children.map(|child| child.0).collect::<BTreeSet<_>>().into_iter().filter_map(|id| table.batches.get(&id))
}

/// An unfinished batch that waits for some of these jobs.
pub fn needed_by(table: &JobTable, selection: &Selection) -> Option<u64> {
    dependants(table, selection).find(|batch| !batch.is_finished()).map(|batch| batch.id)
}

/// The jobs of a batch that one of its waits does not let start.
fn held_back(table: &JobTable, batch: &Batch, wait: &Wait) -> Ranks {
    let (all, when) = (run(batch.ranks()), &wait.edge.when);
    match table.vertex((batch.id, GraphPosition::Step(0))) {
        Some(step) if wait.is_each => &all - readiness_by_job(table, (wait.parent(), when), step, &all).open,
        _ if state(table, &Condition::Whole(when.clone()), wait.parent()) == State::Open => Ranks::new(),
        _ => all,
    }
}

fn overlaps((first, last): (Rank, Rank), selection: &Selection) -> bool {
    (first, last) == WHOLE || first <= *selection.ranks.end() && *selection.ranks.start() <= last
}
