//! Builds a batch's dependency graph, when the batch is published and after a restart.

use super::readiness::state;
use super::review::Reviews;
use super::urgency::rank_steps;
use crate::error::Result;
use crate::error::damaged;
use crate::estimates::Estimates;
use crate::store::Tx;
use crate::table::{
    Batch, Condition, Dependency, Graph, GraphPosition, JobTable, RuntimeStats, State, Step, Vertex, VertexId,
};
use space_model::workflow::{Keep, Node, StepGraph, When};
use std::collections::HashSet;

impl Graph {
    pub fn new(batch: &Batch, nodes: Vec<Node>, outline: &StepGraph, is_workflow: bool) -> Self {
        let (mut graph, mut first) = (Self { is_workflow, ..Self::default() }, batch.rank(1));
        graph.order = outline.order.iter().map(|step| *step as u32).collect();
        for (number, node) in (0..).zip(nodes) {
            let each: HashSet<&str> = node.after_each.iter().map(|edge| &*edge.from).collect();
            let source = |name: &str| Some((outline.number(name)? as u32, each.contains(name)));
            graph.keeps |= node.keep == Keep::Site;
            graph.by_first_rank.extend((node.jobs > 0).then_some((first, number)));
            let runtime_stats = RuntimeStats::new(
                crate::table::task_name(&batch.header.owner, &node.task),
                node.estimate_seconds,
            );
            first += node.jobs;
            graph.steps.push(Step {
                vertex: Vertex::new(first - node.jobs..=first - 1),
                is_listed: node.fan.is_none(),
                sources: node.inputs.iter().filter_map(|flow| source(&flow.step)).collect(),
                runtime_stats,
                urgency: 0,
                node,
            });
        }
        graph
    }

    /// Lists the dependencies between its steps as (child, parent, condition).
    fn dependencies(&self, outline: &StepGraph) -> Vec<(u32, u32, Condition)> {
        let mut dependencies = Vec::new();
        for ((child, Step { node, .. }), parents) in (0..).zip(&self.steps).zip(&outline.parents) {
            let mut parents = parents.iter().map(|parent| *parent as u32);
            for (edge, parent) in node.after.iter().zip(parents.by_ref()) {
                dependencies.push((child, parent, Condition::Whole(edge.when.clone())));
            }
            for (edge, parent) in node.after_each.iter().zip(parents.by_ref()) {
                dependencies.push((child, parent, Condition::Each(edge.when.clone())));
                dependencies.extend(node.fan.is_some().then_some((child, parent, Condition::Listed)));
            }
            for (edge, parent) in node.first_of.iter().zip(parents) {
                dependencies.push((child, parent, Condition::FirstOf(edge.when.clone())));
                dependencies.push((parent, child, Condition::Unbeaten));
            }
        }
        let branches = outline.branches(|step| !self.steps[step].node.first_of.is_empty()).into_iter();
        dependencies.extend(branches.map(|(step, option)| (step as u32, option as u32, Condition::Unbeaten)));
        dependencies
    }
}

pub fn add_dependency(table: &mut JobTable, child: VertexId, from: VertexId, condition: Condition) {
    let state = state(table, &condition, from);
    let is_each = matches!(condition, Condition::Each(_));
    let Some(vertex) = table.vertex_mut(child) else { return };
    let number = vertex.dependencies.len() as u32;
    vertex.dependencies.push(Dependency { from, condition, state: State::Open });
    vertex.each.extend(is_each.then_some(number));
    vertex.set(number, state);
    match table.vertex_mut(from) {
        // A batch that follows another job by job has a single step, and that step holds its jobs.
        Some(parent) if is_each && child.1 == GraphPosition::Start => {
            parent.followers.push((child.0, GraphPosition::Step(0)))
        }
        Some(parent) if is_each => parent.followers.push(child),
        Some(parent) => parent.children.push((child, number)),
        None => {}
    }
}

impl Reviews {
    /// Builds a batch's graph, if it needs one, and blocks the jobs that must wait. No job may be in a queue yet.
    pub fn build_graph(
        &mut self,
        table: &mut JobTable,
        estimates: &Estimates,
        tx: &Tx<'_>,
        id: u64,
        mut nodes: Vec<Node>,
    ) -> Result<()> {
        let (batch, is_workflow) = (table.batch(id)?, !nodes.is_empty());
        let waits = !batch.header.rare.waits.is_empty();
        if !is_workflow && !waits {
            return Ok(());
        } else if !is_workflow {
            nodes.push(Node::default());
            nodes[0].jobs = batch.count();
        }
        let outline = StepGraph::new(&nodes.iter().collect::<Vec<_>>()).map_err(damaged)?;
        let mut graph = Graph::new(batch, nodes, &outline, is_workflow);
        graph.load_feeds(tx, batch)?;
        let (dependencies, step) = (graph.dependencies(&outline), |number| (id, GraphPosition::Step(number)));
        let handles = |condition: &Condition| match condition {
            Condition::Whole(when) | Condition::Each(when) => {
                matches!(when, When::Failure | When::NoSuccess | When::Exception(_))
            }
            other => matches!(other, Condition::FirstOf(_)),
        };
        let beatable = dependencies
            .iter()
            .filter(|dependency| matches!(dependency.2, Condition::Unbeaten))
            .map(|dependency| dependency.0);
        let guarded: HashSet<u32> = dependencies
            .iter()
            .filter(|dependency| handles(&dependency.2))
            .map(|dependency| dependency.1)
            .chain(beatable)
            .collect();
        graph.guarded = graph.order.iter().rev().filter(|step| guarded.contains(step)).copied().collect();
        let order = graph.order.clone();
        table.batch_mut(id)?.graph = Some(Box::new(graph));
        self.link(table, id)?;
        for number in order.iter().filter(|_| waits) {
            add_dependency(table, step(*number), (id, GraphPosition::Start), Condition::Whole(When::Success));
        }
        dependencies.into_iter().for_each(|(child, parent, condition)| {
            add_dependency(table, step(child), step(parent), condition)
        });
        // The second pass runs in reverse, because losing a first-of race propagates from children to parents.
        order.iter().chain(order.iter().rev()).for_each(|number| _ = self.recount(table, step(*number)));
        order.into_iter().for_each(|number| self.block_new(table, step(number)));
        rank_steps(table, estimates, id);
        Ok(())
    }
}
