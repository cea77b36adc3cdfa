//! Unrolls a repeat into a copy of its steps for each round, so that the server runs only acyclic graphs.

use super::compiled::ByteBudget;
use super::outline::too_large;
use super::{CompiledStep, Edge, Node, StepGraph, When, join};
use crate::spec::{Action, Axis, Range};
use crate::{Invalid, invalid, limits};

/// Runs a step, or the steps that lead to it, in rounds.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Repeat {
    /// The maximum number of rounds.
    pub rounds: u32,
    /// The outcome that ends the repeat: success or an exception. If no round has that outcome, the step fails.
    pub until: Option<When>,
    /// The step that each round starts with, if more than one step is repeated.
    pub from: Option<String>,
}

impl Repeat {
    pub fn rounds(rounds: u32) -> Self {
        Self { rounds, until: None, from: None }
    }

    /// Stops after the first round whose last step ends as `when` says: with success, or with an exception.
    pub fn until(self, when: When) -> Self {
        Self { until: Some(when), ..self }
    }

    /// Repeats all steps on the dependency paths from `step` to the step that has this repeat.
    pub fn from(self, step: impl Into<String>) -> Self {
        Self { from: Some(step.into()), ..self }
    }

    /// How the last step must end for another round to follow.
    fn continue_condition(&self) -> When {
        match &self.until {
            Some(When::Exception(name)) => When::Without(name.clone()),
            Some(_) => When::Failure,
            None => When::Success,
        }
    }

    fn check(&self, last: &CompiledStep) -> Result<(), Invalid> {
        let succeeds = |name: &str| {
            last.jobs.iter().all(|job| job.rule(name).is_some_and(|rule| rule.action == Action::Succeed))
        };
        match &self.until {
            _ if !(1..=limits::ROUNDS).contains(&(self.rounds as usize)) => {
                invalid!("a repeat has 1 to {} rounds", limits::ROUNDS)
            }
            _ if !last.node.first_of.is_empty() => invalid!("a repeat ends with a step that has a command"),
            Some(When::Exception(_)) if last.node.sweeps => {
                invalid!("one job decides when a repeat ends; put a step behind the sweep that does")
            }
            Some(When::Exception(name)) if !succeeds(name) => invalid!(
                "it repeats until {name}, so it needs a rule such as on = \"{name}:stdout=DONE:succeed\""
            ),
            None | Some(When::Success | When::Exception(_)) => Ok(()),
            Some(other) => invalid!("a repeat goes on until success or an exception, and not until {other}"),
        }
    }

    /// The repeated steps, which are those on the dependency paths from the first step to `last`, including both.
    fn body(&self, last: usize, node: &Node, outline: &StepGraph) -> Result<Vec<usize>, Invalid> {
        let Some(from) = &self.from else { return Ok(vec![last]) };
        let first = outline.find(node, from)?;
        let (mut follows, mut leads) = (vec![false; outline.order.len()], vec![false; outline.order.len()]);
        (follows[first], leads[last]) = (true, true);
        for step in &outline.order {
            follows[*step] |= outline.parents[*step].iter().any(|parent| follows[*parent]);
        }
        for step in outline.order.iter().rev() {
            outline.parents[*step].iter().for_each(|parent| leads[*parent] |= leads[*step]);
        }
        if !follows[last] {
            invalid!("it repeats from {from}, and does not wait for that step");
        }
        Ok((0..follows.len()).filter(|step| follows[*step] && leads[*step]).collect())
    }
}

fn in_round(name: &str, round: u32) -> String {
    format!("{name}[{round}]")
}

/// Copies one step of a repeat for the given round.
fn copy(stage: &CompiledStep, round: u32, is_inside: &dyn Fn(&str) -> bool) -> CompiledStep {
    let mut stage = stage.clone();
    let Node { name, after, after_each, first_of, inputs, fan, .. } = &mut stage.node;
    let edges = after.iter_mut().chain(after_each).chain(first_of).map(|edge| &mut edge.from);
    let sources = inputs.iter_mut().filter(|flow| !flow.previous).map(|flow| &mut flow.step);
    let names = edges.chain(sources).chain(fan.iter_mut().map(|fan| &mut fan.step)).chain([name]);
    names.filter(|name| is_inside(name)).for_each(|name| *name = in_round(name, round));

    let (carried, mut inputs): (Vec<_>, _) =
        std::mem::take(inputs).into_iter().partition(|flow| flow.previous);
    for mut flow in carried.into_iter().filter(|_| round > 1) {
        let place = join(&[&flow.name]);
        inputs.retain(|other: &super::Flow| place.is_empty() || join(&[&other.name]) != place);
        stage
            .specs_mut()
            .iter_mut()
            .for_each(|job| job.files.inputs.retain(|input| join(&[&input.name]) != place));
        (flow.step, flow.previous) = (in_round(&flow.step, round - 1), false);
        stage.node.after.push(Edge::new(&flow.step, When::Always));
        inputs.push(flow);
    }
    stage.node.inputs = inputs;
    let number = Axis::range("round", Range::new(round.into(), round.into(), 1));
    stage.specs_mut().iter_mut().for_each(|job| job.sweep.push(number.clone()));
    stage
}

/// Copies the steps in `body` for every round, and adds a first-of step that takes the final round's result.
fn rounds(
    stages: &[CompiledStep],
    body: &[usize],
    last: usize,
    repeat: &Repeat,
    is_inside: &dyn Fn(&str) -> bool,
) -> Vec<CompiledStep> {
    let (name, mut unrolled) = (&stages[last].node.name, Vec::new());
    for round in 1..=repeat.rounds {
        for step in body {
            let mut stage = copy(&stages[*step], round, is_inside);
            if round > 1 && stage.node.first_of.is_empty() {
                stage.node.after.push(Edge::new(in_round(name, round - 1), repeat.continue_condition()));
            }
            if *step == last && round == repeat.rounds {
                stage.node.must_raise = repeat.until.as_ref().and_then(When::exception).map(String::from);
            }
            unrolled.push(stage);
        }
    }
    let first = if repeat.until.is_some() { 1 } else { repeat.rounds };
    let ends = (first..=repeat.rounds)
        .map(|round| Edge::new(in_round(name, round), repeat.until.clone().unwrap_or_default()));
    let node = Node { name: name.clone(), first_of: ends.collect(), ..Node::default() };
    unrolled.push(CompiledStep { node, jobs: Vec::new() });
    unrolled
}

/// Replaces the steps of each repeat with its rounds, which go where its last step was.
pub fn unroll(
    stages: Vec<CompiledStep>,
    repeats: &[Option<&Repeat>],
    outline: &StepGraph,
    room: &mut ByteBudget,
) -> Result<Vec<CompiledStep>, Invalid> {
    // Finding the body of each such repeat takes a walk through the whole graph, so their number is limited.
    if repeats.iter().flatten().filter(|repeat| repeat.from.is_some()).count() > limits::MULTI_STEP_REPEATS {
        invalid!("a workflow has at most {} repeats of several steps; split it", limits::MULTI_STEP_REPEATS);
    }
    // `ends` has, for each step, the last step of the repeat that it belongs to.
    let (mut ends, mut bodies, mut steps) = (vec![None; stages.len()], Vec::new(), stages.len());
    for (last, repeat) in repeats.iter().enumerate().filter_map(|(last, repeat)| Some((last, (*repeat)?))) {
        let node = &stages[last].node;
        let body = repeat.check(&stages[last]).and_then(|()| repeat.body(last, node, outline));
        let body = body.map_err(|error| error.within(format_args!("step {}", node.name)))?;
        let mut axes = body.iter().flat_map(|step| stages[*step].specs()).flat_map(|job| &job.sweep);
        if axes.any(|axis| axis.names.iter().any(|name| name == "round")) {
            invalid!("step {}: a repeat has the placeholder {{round}}, so rename that parameter", node.name);
        }
        if let Some(shared) = body.iter().find(|step| ends[**step].replace(last).is_some()) {
            invalid!("step {} belongs to two repeats, which cannot overlap", stages[*shared].node.name);
        }
        steps += body.len() * repeat.rounds as usize;
        if steps > limits::STEPS {
            return Err(too_large());
        }
        body.iter().try_for_each(|step| room.take(stages[*step].weight() * repeat.rounds as usize))?;
        bodies.push((last, repeat, body));
    }
    for (number, CompiledStep { node, .. }) in stages.iter().enumerate() {
        let is_hidden = |parent: &&usize| {
            ends[**parent].is_some_and(|last| last != **parent) && ends[**parent] != ends[number]
        };
        if let Some(parent) = outline.parents[number].iter().find(is_hidden) {
            invalid!(
                "step {} waits for {}, which runs once in each round of a repeat; wait for the repeat's last step, and let that pass on what is needed",
                node.name,
                stages[*parent].node.name
            );
        }
        for flow in node.inputs.iter().filter(|flow| flow.previous) {
            if ends[number].is_none() || ends[outline.find(node, &flow.step)?] != ends[number] {
                invalid!("step {}: previous:{} needs both steps in one repeat", node.name, flow.step);
            }
        }
    }
    let unrolled = bodies.iter().map(|(last, repeat, body)| {
        let is_inside = |name: &str| outline.number(name).is_some_and(|step| ends[step] == Some(*last));
        rounds(&stages, body, *last, repeat, &is_inside)
    });
    let mut unrolled = unrolled.collect::<Vec<_>>().into_iter();
    let each = stages.into_iter().enumerate().flat_map(|(number, stage)| match ends[number] {
        None => vec![stage],
        Some(last) if last == number => unrolled.next().unwrap_or_default(),
        Some(_) => Vec::new(),
    });
    Ok(each.collect())
}
