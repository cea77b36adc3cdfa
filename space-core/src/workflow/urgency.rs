//! Orders a workflow's ready jobs by the longest path from their start to the workflow's end (HEFT's upward rank).

use crate::estimates::Estimates;
use crate::table::{JobTable, Step};
use crate::tuples::Rank;
use std::cmp::Reverse;

/// The seconds assumed for a step whose run time is unknown.
const UNKNOWN: f64 = 1.0;

/// Urgencies are recomputed once one run time has been learned for every this many steps, which bounds the cost.
const STEPS_PER_NEW_RUN_TIME: usize = 16;

fn seconds_of(estimates: &Estimates, step: &Step) -> f64 {
    let known = step.runtime_stats.run_times.mean().or(step.node.estimate_seconds);
    let learned = || estimates.mean_of(&step.runtime_stats.task);
    if step.vertex.jobs.is_empty() {
        0.0
    } else {
        known.or_else(learned).or(step.node.time_seconds).unwrap_or(UNKNOWN)
    }
}

pub fn rank_steps(table: &mut JobTable, estimates: &Estimates, batch: u64) {
    let Some(graph) = table.graph(batch).filter(|graph| graph.is_workflow) else { return };
    let own: Vec<u64> = graph.steps.iter().map(|step| (seconds_of(estimates, step) * 1e6) as u64).collect();
    let Some(graph) = table.graph_mut(batch) else { return };
    for position in (0..graph.order.len()).rev() {
        let number = graph.order[position] as usize;
        graph.steps[number].urgency = own[number].saturating_add(graph.path_after(&graph.steps[number]));
    }
    for steps in graph.ready.values_mut() {
        *steps = steps
            .iter()
            .map(|(_, number)| (Reverse(graph.steps[*number as usize].urgency), *number))
            .collect();
    }
    graph.news = 0;
}

/// Notes that a job's run time was learned.
pub fn note_run_time(table: &mut JobTable, estimates: &Estimates, batch: u64, rank: Rank) {
    let Some(graph) = table.graph_mut(batch) else { return };
    // Only a step's first runs count, since they change its estimate most.
    graph.news +=
        usize::from(graph.step_at(rank).is_some_and(|step| step.runtime_stats.run_times.has_few_runs()));
    if graph.news > 0 && graph.news * STEPS_PER_NEW_RUN_TIME >= graph.steps.len() {
        rank_steps(table, estimates, batch);
    }
}
