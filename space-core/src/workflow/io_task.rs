//! Plans the I/O tasks of workflows, and keeps their results. Reading a whole sweep's results, or the file that a step fans out
//! over, is done outside the state machine. Meanwhile the jobs that need it are NEW but in no queue.

use crate::error::{Result, damaged};
use crate::store::{Key, Table, Tx};
use crate::table::{Batch, Graph, GraphPosition, JobTable, PreparedPage, Step, VertexId, WHOLE};
use crate::tuples::Rank;
use serde::{Deserialize, Serialize};
use space_model::job::Status;
use space_model::wire::StoredFile;
use space_model::workflow::Fan;
use std::ops::RangeInclusive;

/// I/O on the results of some jobs, to be done outside the state machine.
#[derive(Debug, Clone)]
pub struct IoTask {
    pub batch: u64,
    pub indexes: RangeInclusive<u64>,
    /// Whether the source step is a sweep. Each job's outputs then get their own folder.
    pub is_sweep: bool,
    pub path: String,
    pub io_kind: IoKind,
    /// The step under which the task's result is stored.
    step: u32,
    /// The batch's number of reopenings. The result is discarded if that has changed meanwhile.
    reopenings: usize,
}

#[derive(Debug, Clone)]
pub enum IoKind {
    /// Store a listing of the outputs as a folder.
    Gather,
    /// Build the pages of this fan-out. Its values are numbered after the given number of values that the batch already has.
    List(Box<Fan>, u64),
}

pub enum IoResult {
    Gathered(StoredFile),
    Listed(Vec<PreparedPage>),
    Failed(String),
}

/// The jobs that a step has fanned out into, or why it could not.
pub struct Listing {
    pub batch: u64,
    pub step: u32,
    pub pages: Result<Vec<PreparedPage>, String>,
}

#[derive(Serialize, Deserialize)]
enum Feed {
    /// The indexes of the jobs that the step has fanned out into.
    Listed(RangeInclusive<u64>),
    Gathered(String, Result<String, String>),
}

/// How many jobs the steps of a batch have fanned out into.
pub fn listed_jobs(store: &dyn crate::store::Store, batch: u64) -> Result<u64> {
    let mut count = 0;
    store.each(&Key::new(Table::Feed).number(batch), |_, feed| {
        count += if let Feed::Listed(jobs) = feed { jobs.count() as u64 } else { 0 };
        Ok(())
    })?;
    Ok(count)
}

fn feed_key(batch: u64, step: u32, gathered: Option<&str>) -> Key {
    let key = Key::new(Table::Feed).number(batch).number(step.into());
    gathered.into_iter().fold(key, |key, path| key.name("/").name(path))
}

impl Graph {
    fn set_listed(&mut self, number: u32, jobs: RangeInclusive<Rank>) {
        let step = &mut self.steps[number as usize];
        self.by_first_rank.remove(step.vertex.jobs.start());
        self.by_first_rank.extend((!jobs.is_empty()).then_some((*jobs.start(), number)));
        (step.is_listed, step.vertex.jobs) = (true, jobs);
    }

    pub(super) fn load_feeds(&mut self, tx: &Tx<'_>, batch: &Batch) -> Result<()> {
        tx.committed().each(&Key::new(Table::Feed).number(batch.id), |key, feed| {
            let number = key.part(1).and_then(|number| u32::try_from(number).map_err(damaged))?;
            match feed {
                _ if number as usize >= self.steps.len() => return Err(damaged("a record has no step")),
                Feed::Listed(jobs) => {
                    self.set_listed(number, batch.rank(*jobs.start())..=batch.rank(*jobs.end()))
                }
                Feed::Gathered(path, source) => drop(self.gathered.insert((number, path), source)),
            }
            Ok(())
        })
    }

    /// The step that provides this step's outputs: itself, or the option that a first-of step stands for. None if
    /// a first-of step stands for no option.
    pub(super) fn leaf(&self, number: u32) -> Option<(u32, &Step)> {
        let vertex = &self.steps.get(number as usize)?.vertex;
        let leaf = if vertex.is_choice() { vertex.tally.stands_for? } else { number };
        Some((leaf, self.steps.get(leaf as usize)?))
    }

    /// The step over whose outputs this one fans out.
    pub(super) fn fanned_from(&self, step: &Step) -> Option<&Step> {
        let name = &step.node.fan.as_ref()?.step;
        let number = step.vertex.dependencies.iter().find_map(|dependency| match dependency.from.1 {
            GraphPosition::Step(number) if self.steps[number as usize].node.name == *name => Some(number),
            _ => None,
        })?;
        Some(self.leaf(number)?.1)
    }

    /// The jobs whose outputs were gathered into the folder with this hash.
    pub fn gathered_from(&self, hash: &str) -> Option<RangeInclusive<Rank>> {
        let is_it =
            |source: &Result<String, String>| source.as_ref().is_ok_and(|source| source.ends_with(hash));
        let ((step, _), _) = self.gathered.iter().find(|(_, source)| is_it(source))?;
        Some(self.steps.get(*step as usize)?.vertex.jobs.clone())
    }

    /// The sources of the gathered folders, which stored records refer to.
    pub fn gathered(&self) -> impl Iterator<Item = &str> {
        self.gathered.values().filter_map(|source| source.as_deref().ok())
    }
}

/// The next I/O task that must be done before a step's jobs can be handed out.
pub fn pending_io_task(table: &JobTable, id: VertexId) -> Option<IoTask> {
    let (batch, step, GraphPosition::Step(number)) = (table.batches.get(&id.0)?, table.step(id)?, id.1)
    else {
        return None;
    };
    let graph = batch.workflow()?;
    let io_task = |source: &Step, path: &str, io_kind, step| IoTask {
        batch: batch.id,
        indexes: batch.index(*source.vertex.jobs.start())..=batch.index(source.vertex.jobs.end() + 1) - 1,
        is_sweep: source.node.sweeps,
        path: path.into(),
        io_kind,
        step,
        reopenings: batch.details.reopenings.len(),
    };
    if let Some(fan) = step.node.fan.as_ref().filter(|_| !step.is_listed) {
        return Some(io_task(
            graph.fanned_from(step)?,
            &fan.path,
            IoKind::List(fan.clone(), batch.values()),
            number,
        ));
    }
    step.node.inputs.iter().zip(&step.sources).find_map(|(flow, (source, is_each))| {
        let (leaf, source) = graph.leaf(*source).filter(|(_, source)| source.node.sweeps && !is_each)?;
        let is_lacking = !graph.gathered.contains_key(&(leaf, flow.path.clone()));
        is_lacking.then(|| io_task(source, &flow.path, IoKind::Gather, leaf))
    })
}

pub fn has_io_task(table: &JobTable) -> bool {
    !table.sets.awaiting_inputs.is_empty()
        && !table.sets.awaiting_inputs.is_disjoint(table.sets.with(Status::New))
}

/// The number of jobs in each step that this one follows job by job.
pub fn followed_length(table: &JobTable, id: VertexId) -> Vec<u64> {
    let dependencies = table
        .vertex(id)
        .into_iter()
        .flat_map(|vertex| vertex.each.iter().map(|dependency| &vertex.dependencies[*dependency as usize]));
    dependencies.filter_map(|dependency| Some(table.vertex(dependency.from)?.len())).collect()
}

/// Drops the gathered outputs of a step, because its results are about to change.
pub fn forget_gathered(table: &mut JobTable, tx: &mut Tx<'_>, (batch, place): VertexId) {
    let gathered = table
        .graph_mut(batch)
        .into_iter()
        .flat_map(|graph| graph.gathered.extract_if(move |(step, _), _| GraphPosition::Step(*step) == place));
    gathered.for_each(|((step, path), _)| tx.delete(feed_key(batch, step, Some(&path))));
}

/// Stores gathered outputs, or returns the jobs of a fan-out for the caller to add. A result that is out of date is dropped.
pub fn keep_io_result(
    table: &mut JobTable,
    tx: &mut Tx<'_>,

    io_task: IoTask,
    io_result: IoResult,
) -> Result<Option<Listing>> {
    let IoTask { batch: id, step, path, .. } = io_task;
    let Some(batch) =
        table.batches.get(&id).filter(|batch| batch.details.reopenings.len() == io_task.reopenings)
    else {
        return Ok(None);
    };
    let source = match (io_task.io_kind, io_result) {
        (IoKind::List(_, values), _) if values != batch.values() => return Ok(None),
        (IoKind::List(..), IoResult::Failed(reason)) => {
            return Ok(Some(Listing { batch: id, step, pages: Err(reason) }));
        }
        (_, IoResult::Listed(pages)) => return Ok(Some(Listing { batch: id, step, pages: Ok(pages) })),
        (_, IoResult::Failed(reason)) => Err(reason),
        (_, IoResult::Gathered(StoredFile { hash, size })) => {
            table.grants.add(tx, &hash, size, &batch.header.owner)?;
            Ok(format!("tree:{hash}"))
        }
    };
    tx.put(feed_key(id, step, Some(&path)), &Feed::Gathered(path.clone(), source.clone()))?;
    table.graph_mut(id).map(|graph| graph.gathered.insert((step, path), source));
    Ok(None)
}

/// Puts the jobs that a step has fanned out into in the place of its placeholder.
pub fn set_listed(
    table: &mut JobTable,
    tx: &mut Tx<'_>,
    batch: u64,
    number: u32,
    jobs: RangeInclusive<Rank>,
) -> Result<()> {
    let grown = table.batch_mut(batch)?;
    let (all, indexes) = (grown.ranks(), grown.index(*jobs.start())..=grown.count());
    let graph = grown.graph.get_or_insert_default();
    graph.set_listed(number, jobs);
    graph.spans.entry(WHOLE).and_modify(|span| span.jobs = all);
    tx.put(feed_key(batch, number, None), &Feed::Listed(indexes))
}
