//! Checks a workflow's dependency graph and sorts it topologically.

use super::{Edge, Node, When};
use crate::{Invalid, invalid, limits, text::excerpt};
use std::collections::{HashMap, HashSet};

/// The most steps of a cycle that an error message lists.
const CYCLE_STEPS_SHOWN: usize = 20;

/// A workflow's dependency graph. Steps are numbered from 0, in the order given.
pub struct StepGraph {
    numbers: HashMap<String, usize>,
    /// For each step, the parent step of each of its edges.
    pub parents: Vec<Vec<usize>>,
    /// A topological order, in which each step comes after its parents.
    pub order: Vec<usize>,
}

impl StepGraph {
    pub fn check_size(nodes: &[&Node]) -> Result<(), Invalid> {
        let edges: usize = nodes.iter().map(|node| node.edges().count() + node.inputs.len()).sum();
        if nodes.len() > limits::STEPS || edges > limits::EDGES { Err(too_large()) } else { Ok(()) }
    }

    /// Refuses clashing names, unknown steps and cycles.
    pub fn new(nodes: &[&Node]) -> Result<Self, Invalid> {
        Self::check_size(nodes)?;
        let mut outline = Self { numbers: HashMap::new(), parents: Vec::new(), order: Vec::new() };
        for (number, node) in nodes.iter().enumerate() {
            if outline.numbers.insert(node.name.clone(), number).is_some() {
                invalid!("two steps are named {}; rename one", excerpt(&node.name));
            }
        }
        for node in nodes {
            let parents =
                node.edges().map(|edge| outline.find(node, &edge.from)).collect::<Result<_, _>>()?;
            outline.parents.push(parents);
        }
        outline.sort(nodes)?;
        Ok(outline)
    }

    pub fn number(&self, name: &str) -> Option<usize> {
        self.numbers.get(name).copied()
    }

    pub(super) fn find(&self, asker: &Node, name: &str) -> Result<usize, Invalid> {
        self.number(name).ok_or_else(|| {
            Invalid(format!(
                "step {} names the step {}, and there is none of that name",
                excerpt(&asker.name),
                excerpt(name)
            ))
        })
    }

    /// Sorts the steps by an iterative depth-first search. If there is a cycle, the stack holds it for the error message.
    fn sort(&mut self, nodes: &[&Node]) -> Result<(), Invalid> {
        let (mut entered, mut left) = (vec![false; nodes.len()], vec![false; nodes.len()]);
        for first in 0..nodes.len() {
            let mut path = Vec::from_iter((!entered[first]).then(|| (first, self.parents[first].iter())));
            while let Some((step, parents)) = path.last_mut() {
                entered[*step] = true;
                match parents.find(|parent| !left[**parent]).copied() {
                    Some(parent) if entered[parent] => {
                        let steps = path.iter().map(|(step, _)| *step).skip_while(|step| *step != parent);
                        return Err(cycle(steps.map(|step| &*nodes[step].name).collect()));
                    }
                    Some(parent) => path.push((parent, self.parents[parent].iter())),
                    None => {
                        left[*step] = true;
                        self.order.extend(path.pop().map(|(step, _)| step));
                    }
                }
            }
        }
        Ok(())
    }

    /// Finds the steps that only a single option of a first-of needs, and returns them as (step, option) pairs.
    pub fn branches(&self, is_choice: impl Fn(usize) -> bool) -> Vec<(usize, usize)> {
        let mut is_option = vec![false; self.order.len()];
        let choices = self.order.iter().filter(|step| is_choice(**step));
        choices.flat_map(|choice| &self.parents[*choice]).for_each(|option| is_option[*option] = true);
        // In `leads_to`, `Some(None)` means that the step's children do not all lead to the same option.
        let (mut leads_to, mut branches) = (vec![None::<Option<usize>>; self.order.len()], Vec::new());
        for step in self.order.iter().rev().copied() {
            let option = if is_option[step] { Some(step) } else { leads_to[step].flatten() };
            branches.extend(option.filter(|option| *option != step).map(|option| (step, option)));
            for parent in &self.parents[step] {
                leads_to[*parent] =
                    Some(option.filter(|_| leads_to[*parent].is_none_or(|other| other == option)));
            }
        }
        branches.retain(|(step, _)| !is_choice(*step));
        branches
    }

    /// Rejects edges and inputs that could never be satisfied.
    pub fn check(&self, nodes: &[&Node]) -> Result<(), Invalid> {
        nodes.iter().try_for_each(|node| {
            self.check_step(nodes, node).map_err(|error| error.within(format_args!("step {}", node.name)))
        })
    }

    fn check_step(&self, nodes: &[&Node], node: &Node) -> Result<(), Invalid> {
        for edge in &node.after_each {
            let parent = nodes[self.find(node, &edge.from)?];
            let source = |node: &Node| node.fan.as_ref().map(|fan| (fan.step.clone(), fan.path.clone()));
            if !parent.first_of.is_empty() {
                invalid!(
                    "{} stands for one of several steps, so write after and not after-each",
                    parent.name
                );
            } else if source(parent) != source(node) {
                invalid!(
                    "it follows {} job by job, and only one of them fans out over these outputs; leave out its own sweep, and it gets that one",
                    parent.name
                );
            } else if parent.jobs != node.jobs {
                invalid!(
                    "it follows {} job by job, but has {} jobs and that has {}; leave out its own sweep, and it gets that one",
                    parent.name,
                    node.jobs,
                    parent.jobs
                );
            }
        }
        let is_decisive = |edge: &&Edge| matches!(edge.when, When::Success | When::Exception(_));
        if let Some(edge) = node.first_of.iter().find(|edge| !is_decisive(edge)) {
            invalid!("first-of goes on with a success, so it cannot name {edge}");
        }
        let awaited: HashSet<&str> = node.edges().map(|edge| &*edge.from).collect();
        if let Some(flow) = node.inputs.iter().find(|flow| !awaited.contains(&*flow.step)) {
            invalid!("it has an input from {}, and does not wait for that step", excerpt(&flow.step));
        }
        let is_sure = |step: &str| node.after.contains(&Edge::new(step, When::Success));
        if let Some(fan) = node.fan.as_ref().filter(|fan| !is_sure(&fan.step)) {
            invalid!(
                "it fans out over the outputs of {}, and does not wait for its success",
                excerpt(&fan.step)
            );
        }
        Ok(())
    }
}

pub(super) fn too_large() -> Invalid {
    Invalid(format!(
        "a workflow has at most {} steps and {} edges and inputs, with every round of a repeat; make sweeps of steps that are alike",
        limits::STEPS,
        limits::EDGES
    ))
}

/// The error for a cycle, in which each of `steps` waits for the next, and the last for the first.
fn cycle(mut steps: Vec<&str>) -> Invalid {
    steps[1..].reverse();
    let (first, length) = (steps[0], steps.len());
    let rest = if length > CYCLE_STEPS_SHOWN {
        format!(" -> {} more", length - CYCLE_STEPS_SHOWN)
    } else {
        String::new()
    };
    steps.truncate(CYCLE_STEPS_SHOWN);
    Invalid(format!(
        "these steps wait for each other in a cycle, so none could start: {}{rest} -> {first}; remove one of the edges",
        steps.join(" -> ")
    ))
}
