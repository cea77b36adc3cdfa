//! Passes the outputs of earlier steps to the jobs of later ones.
//!
//! A single job's outputs are added to a description when it is handed out. Reading a whole sweep's results, or a file, is an I/O
//! task that runs outside the state machine. Meanwhile the jobs that need it are NEW but in no queue.

use super::{Graph, GraphPosition, Step, VertexId, WHOLE};
use crate::error::{Result, damaged};
use crate::files::archives;
use crate::jobs::attempts::Ending;
use crate::jobs::batch::Batch;
use crate::jobs::pages::Description;
use crate::jobs::{Jobs, PreparedPage};
use crate::space::{Rank, Space};
use crate::store::{Key, Table, Tx};
use serde::{Deserialize, Serialize};
use space_model::job::{Cause, JobResult, Outcome, Status};
use space_model::limits;
use space_model::spec::{Input, Source};
use space_model::wire::StoredFile;
use space_model::workflow::{Fan, OutputSelector, Selection, join};
use std::collections::{HashMap, HashSet};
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
    fn leaf(&self, number: u32) -> Option<(u32, &Step)> {
        let vertex = &self.steps.get(number as usize)?.vertex;
        let leaf = if vertex.is_choice() { vertex.tally.stands_for? } else { number };
        Some((leaf, self.steps.get(leaf as usize)?))
    }

    /// The sources of the gathered folders, which stored records refer to.
    pub fn gathered(&self) -> impl Iterator<Item = &str> {
        self.gathered.values().filter_map(|source| source.as_deref().ok())
    }
}

impl Jobs {
    /// The next I/O task that must be done before a step's jobs can be handed out.
    pub(super) fn pending_io_task(&self, id: VertexId) -> Option<IoTask> {
        let (batch, step, GraphPosition::Step(number)) = (self.batches.get(&id.0)?, self.step(id)?, id.1)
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
            reopenings: batch.reopenings.len(),
        };
        if let Some(fan) = step.node.fan.as_ref().filter(|_| !step.is_listed) {
            let is_source = |dependency: &&super::Dependency| {
                self.step(dependency.from).is_some_and(|parent| parent.node.name == fan.step)
            };
            let GraphPosition::Step(source) = step.vertex.dependencies.iter().find(is_source)?.from.1 else {
                return None;
            };
            return Some(io_task(
                graph.leaf(source)?.1,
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

    pub fn has_io_task(&self) -> bool {
        !self.sets.awaiting_inputs.is_empty()
            && !self.sets.awaiting_inputs.is_disjoint(self.sets.with(Status::New))
    }

    pub fn next_io_task(&mut self, tx: &mut Tx<'_>, space: &mut Space) -> Result<Option<IoTask>> {
        self.follow_up(tx, space)?;
        while let Some(rank) = (&self.sets.awaiting_inputs & self.sets.with(Status::New)).min() {
            let batch = self.batch_of(rank)?;
            let number = batch.workflow().and_then(|graph| graph.step_number(rank));
            let id = (batch.id, GraphPosition::Step(number.ok_or_else(|| damaged("a job has no step"))?));
            if let Some(io_task) = self.pending_io_task(id) {
                return Ok(Some(io_task));
            }
            self.review_whole(id);
            self.follow_up(tx, space)?;
        }
        Ok(None)
    }

    /// Applies the result of an I/O task, unless the batch has changed so that the result is out of date.
    pub fn feed(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        io_task: IoTask,
        io_result: IoResult,
    ) -> Result<()> {
        let IoTask { batch: id, step, path, .. } = io_task;
        let Some(batch) = self.batches.get(&id).filter(|batch| batch.reopenings.len() == io_task.reopenings)
        else {
            return Ok(());
        };
        let source = match (io_task.io_kind, io_result) {
            (IoKind::List(_, values), _) if values != batch.values() => return Ok(()),
            (IoKind::List(..), IoResult::Failed(reason)) => {
                return self.end_listing(tx, space, id, step, Err(reason));
            }
            (_, IoResult::Listed(pages)) => return self.end_listing(tx, space, id, step, Ok(pages)),
            (_, IoResult::Failed(reason)) => Err(reason),
            (_, IoResult::Gathered(StoredFile { hash, size })) => {
                self.grants.add(tx, &hash, size, &batch.header.owner)?;
                Ok(format!("tree:{hash}"))
            }
        };
        tx.put(feed_key(id, step, Some(&path)), &Feed::Gathered(path.clone(), source.clone()))?;
        self.graph_mut(id).map(|graph| graph.gathered.insert((step, path), source));
        Ok(())
    }

    /// Adds the jobs that a step has fanned out into, and ends the step's placeholder job.
    fn end_listing(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        batch: u64,
        number: u32,
        pages: Result<Vec<PreparedPage>, String>,
    ) -> Result<()> {
        let id = (batch, GraphPosition::Step(number));
        let listing = self.step(id).filter(|step| !step.is_listed).map(|step| *step.vertex.jobs.start());
        let Some(listing) = listing.filter(|rank| self.status(*rank) == Some(Status::New)) else {
            return Ok(());
        };
        let admitted =
            pages.and_then(|pages| match self.admit_growth(batch, &pages, self.followed_length(id)) {
                Ok(()) => Ok(pages),
                Err(refusal) => Err(refusal.detail),
            });
        let (outcome, result) = match admitted {
            Err(reason) => (Outcome::Failed, JobResult::failure(Cause::Staging, reason)),
            Ok(pages) => {
                let jobs = self.grow(tx, batch, pages)?;
                let grown = self.batch_mut(batch)?;
                let (all, indexes) = (grown.ranks(), grown.index(*jobs.start())..=grown.count());
                tx.put(feed_key(batch, number, None), &Feed::Listed(indexes))?;
                let graph = grown.graph.get_or_insert_default();
                graph.set_listed(number, jobs.clone());
                graph.spans.entry(WHOLE).and_modify(|span| span.jobs = all);
                let ranks = crate::jobs::run(jobs);
                let blocked = self.update_blocked(id, &ranks) & &self.sets.blocked;
                self.sets.place_all(&blocked, Status::Waiting);
                self.announce_new_jobs(space, batch, ranks)?;
                self.review_whole(id);
                (Outcome::Succeeded, JobResult::exited(0))
            }
        };
        let live = self.take_record(tx, listing, None)?;
        self.finish(tx, space, listing, live, Ending { outcome, run: None, result })
    }

    /// The number of jobs in each step that this one follows job by job.
    fn followed_length(&self, id: VertexId) -> Vec<u64> {
        let dependencies = self.vertex(id).into_iter().flat_map(|vertex| {
            vertex.each.iter().map(|dependency| &vertex.dependencies[*dependency as usize])
        });
        dependencies.filter_map(|dependency| Some(self.vertex(dependency.from)?.len())).collect()
    }

    /// Drops the gathered outputs of a step, because its results are about to change.
    pub(super) fn forget_gathered(&mut self, tx: &mut Tx<'_>, (batch, place): VertexId) {
        let gathered = self.graph_mut(batch).into_iter().flat_map(|graph| {
            graph.gathered.extract_if(move |(step, _), _| GraphPosition::Step(*step) == place)
        });
        gathered.for_each(|((step, path), _)| tx.delete(feed_key(batch, step, Some(&path))));
    }

    /// Adds the outputs of earlier steps to a job's inputs. The inner error is why it cannot run.
    pub(in crate::jobs) fn add_step_inputs(
        &mut self,
        tx: &Tx<'_>,
        rank: Rank,
        Description { spec, bindings, .. }: &mut Description,
    ) -> Result<Result<(), String>> {
        let batch = self.batch_of(rank)?;
        let Some((graph, step)) =
            batch.workflow().zip(batch.step_at(rank)).filter(|(_, step)| !step.sources.is_empty())
        else {
            return Ok(Ok(()));
        };
        // A retry may have replaced one of these inputs with an input of the job's own.
        let own: HashSet<String> = spec.inputs.iter().map(|input| join(&[&input.name])).collect();
        let (mut inputs, mut of_one_job) = (Vec::new(), Vec::new());
        for (flow, (source, is_each)) in step.node.inputs.iter().zip(&step.sources) {
            let Some((leaf, Step { node, vertex, .. })) = graph.leaf(*source) else { continue };
            let name = bindings.fill(&flow.name);
            if own.contains(&join(&[&name])) {
                continue;
            }
            // A step that can stand for either a sweep or a single job uses the sweep's folder layout for both.
            let is_as_sweep = graph.steps.get(*source as usize).is_some_and(|source| source.node.sweeps);
            let name = match OutputSelector::new(&flow.path, bindings) {
                Ok(pick) if is_as_sweep && !node.sweeps => join(&[&name, "1", pick.base()]),
                _ => name,
            };
            match graph.gathered.get(&(leaf, flow.path.clone())) {
                _ if *is_each => {
                    of_one_job.push((vertex.counterpart(&step.vertex, rank), name, flow.clone()))
                }
                _ if !node.sweeps => of_one_job
                    .extend(vertex.jobs.clone().take(1).map(|rank| (rank, name.clone(), flow.clone()))),
                Some(Ok(_)) if join(&[&name]).is_empty() => {
                    return Ok(Err(format!(
                        "the outputs of the sweep {} need a folder; give them a name",
                        node.name
                    )));
                }
                Some(Ok(source)) => inputs.push(Input::new(name, source)),
                Some(Err(reason)) => return Ok(Err(reason.clone())),
                None => return Ok(Err(format!("step {} is being run again", node.name))),
            }
        }
        let (mut weight, mut packed) = (spec.weight(), Vec::new());
        for (parent, name, flow) in of_one_job {
            let job = self.view(tx, parent)?.info;
            let (is_due, id) = (job.succeeded() && !flow.optional, job.id.clone());
            let pick = match OutputSelector::new(&flow.path, bindings) {
                Ok(pick) => pick,
                Err(error) => return Ok(Err(error.0)),
            };
            let archives: Vec<String> = archives(&job).map(String::from).collect();
            let picked = pick.from(job);
            let missing = (picked.is_empty() && is_due).then(|| {
                format!("job {id} of step {} has no output {}", flow.step, bindings.fill(&flow.path))
            });
            if let Some(reason) = missing.clone().filter(|_| archives.is_empty()) {
                return Ok(Err(reason));
            }
            // Only the taker can look into an archive. That is not needed if the path names one file that the result lists.
            for hash in archives.into_iter().filter(|_| !picked.contains_key("")) {
                let selection = Selection::new(&pick, name.clone(), missing.clone());
                let selection = serde_json::to_string(&selection).map_err(damaged)?;
                let label = format!("{} from job {id}", packed.len() + 1);
                packed.push(Input::new(label, Source::Packed { hash, selection }.to_string()));
            }
            for (below, content) in picked {
                let input = Input::new(pick.destination(&name, &below), content.source().to_string());
                weight += input.name.len() + input.source.len();
                inputs.push(input);
            }
            if weight > 2 * limits::PAGE_BYTES {
                return Ok(Err("its inputs from other steps are too many; pack them into an archive".into()));
            }
        }
        let mut sources = HashMap::new();
        let clash = inputs.iter().find(|input| {
            sources.insert(&input.name, &input.source).is_some_and(|other| *other != input.source)
        });
        if let Some(Input { name, .. }) = clash {
            return Ok(Err(format!(
                "two different outputs would both be its input {name}; give each step's a folder with =NAME"
            )));
        }
        spec.inputs.splice(..0, inputs.into_iter().chain(packed));
        spec.drop_replaced_inputs();
        Ok(Ok(()))
    }
}
