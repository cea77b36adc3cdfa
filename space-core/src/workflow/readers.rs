//! Follows the files that steps pass on: which jobs read a job's outputs, and which depend on it in any way.

use super::readiness::shifted;
use crate::table::{Condition, Graph, GraphPosition, Step, Vertex, run};
use crate::tuples::Ranks;
use space_model::workflow::{Fan, Over};

/// A step that comes directly after another, or after a first-of step that stands for that one.
pub struct Reader<'a> {
    pub step: &'a Step,
    /// Each of its jobs reads only the job at the same position.
    pub is_each: bool,
    /// What its inputs select.
    pub paths: Vec<&'a str>,
    /// Set if it fans out over the outputs.
    pub fan: Option<&'a Fan>,
}

impl Reader<'_> {
    /// Whether its jobs get any of the files.
    pub fn gets_files(&self) -> bool {
        let is_stream = |path: &&str| matches!(*path, "stdout" | "stderr");
        !self.paths.iter().all(is_stream) || self.fan.is_some_and(|fan| fan.over == Over::Files)
    }

    /// Its jobs that come after these jobs of `source`.
    pub fn jobs_after(&self, source: &Step, jobs: &Ranks) -> Ranks {
        match self.is_each {
            _ if jobs.is_empty() => Ranks::new(),
            true => shifted(jobs, &source.vertex, &self.step.vertex),
            false => run(self.step.vertex.jobs.clone()),
        }
    }
}

/// The steps of the same batch that wait for a vertex, once for each edge, and whether that goes job by job.
fn children(graph: &Graph, batch: u64, vertex: &Vertex) -> Vec<(u32, bool)> {
    let own = |(other, position): &(u64, GraphPosition)| match position {
        GraphPosition::Step(number) if *other == batch => Some(*number),
        _ => None,
    };
    let whole = vertex.children.iter().filter_map(|(child, dependency)| {
        let number = own(child)?;
        let condition = &graph.steps[number as usize].vertex.dependencies[*dependency as usize].condition;
        (!matches!(condition, Condition::Unbeaten | Condition::Listed)).then_some((number, false))
    });
    let is_paired = |number: u32| {
        let child = &graph.steps[number as usize];
        child.is_listed && child.vertex.len() == vertex.len()
    };
    whole.chain(vertex.followers.iter().filter_map(own).map(|number| (number, is_paired(number)))).collect()
}

pub fn readers(graph: &Graph, batch: u64, source: u32) -> Vec<Reader<'_>> {
    let (mut found, mut due, mut seen) = (Vec::new(), vec![source], Ranks::new());
    while let Some(number) = due.pop() {
        let parent = &graph.steps[number as usize];
        let mut children = children(graph, batch, &parent.vertex);
        // An input comes job by job if there is such an edge, whatever other edges there are.
        children.sort_unstable_by_key(|(number, is_each)| (*number, !is_each));
        children.dedup_by_key(|(number, _)| *number);
        for (child, is_each) in children {
            let step = &graph.steps[child as usize];
            if step.vertex.is_choice() {
                let stands_for_it = step.vertex.tally.stands_for.is_none_or(|leaf| leaf == source);
                due.extend((stands_for_it && seen.insert(child.into())).then_some(child));
                continue;
            }
            let flows = step.node.inputs.iter().filter(|flow| flow.step == parent.node.name);
            let fan = step.node.fan.as_deref().filter(|fan| fan.step == parent.node.name);
            found.push(Reader {
                step,
                is_each: is_each && fan.is_none(),
                paths: flows.map(|flow| &*flow.path).collect(),
                fan,
            });
        }
    }
    found
}

/// Those of these jobs of a step whose files one of `consumers` gets. None if no step gets any.
pub fn read_by(graph: &Graph, batch: u64, source: u32, jobs: &Ranks, consumers: &Ranks) -> Option<Ranks> {
    let own = &graph.steps[source as usize].vertex;
    let reading = readers(graph, batch, source).into_iter().filter(Reader::gets_files).map(|reader| {
        let step = &reader.step.vertex;
        match reader.is_each {
            true => shifted(&(shifted(jobs, own, step) & consumers), step, own),
            false if crate::table::count(consumers, &step.jobs) > 0 => jobs.clone(),
            false => Ranks::new(),
        }
    });
    reading.reduce(|all, some| all | some)
}

/// These jobs, and all jobs of their workflow that depend on them.
pub fn with_dependants(graph: &Graph, batch: u64, mut jobs: Ranks) -> Ranks {
    let mut reached = Ranks::new();
    for number in &graph.order {
        let vertex = &graph.steps[*number as usize].vertex;
        let own = run(vertex.jobs.clone()) & &jobs;
        // A step without jobs, such as a first-of, passes the change on.
        if own.is_empty() && !reached.contains((*number).into()) {
            continue;
        }
        for (number, is_each) in children(graph, batch, vertex) {
            let child = &graph.steps[number as usize].vertex;
            jobs |= if is_each { shifted(&own, vertex, child) } else { run(child.jobs.clone()) };
            reached.extend(child.jobs.is_empty().then_some(u64::from(number)));
        }
    }
    jobs
}
