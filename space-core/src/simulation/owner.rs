//! Simulates the jobs' owner, who submits batches and cancels, holds, releases, retries and purges them. Each request is repeated
//! with the same idempotency key until it is answered.

use super::action::{ControlKind, OwnerAction, includes_succeeded, max_running};
use super::graphs::{self, Edges};
use super::promise::Checker;
use super::{FAULT_PERIOD, LEASE, LIMIT, Message, Sender, Work, World, kept};
use crate::error::Result;
use crate::jobs::{PreparedPage, Upload};
use crate::state_machine::{AnyReply, Control, ControlJobs};
use crate::tuples::Keyed;
use fastrand::Rng;
use space_model::id::Id;
use space_model::page::PagePacker;
use space_model::spec::{Action, Axis, JobSpec, Range, Rule};
use space_model::wire::Rerun;
use space_model::workflow::{CompiledStep, Edge, Node};
use std::collections::VecDeque;
use std::time::Duration;

const ALL: std::ops::RangeInclusive<u64> = 1..=999;

impl OwnerAction {
    fn message(self, number: u64) -> Message {
        let (from, keyed) = (Sender::Owner(number), Some(Keyed::new("admin", &number.to_le_bytes(), &[])));
        match self {
            Self::Submit(specs, Edges { steps, after }, max_fails) => {
                Message::new(from, keyed, Duration::ZERO, move || {
                    let pages =
                        PreparedPage::pack(PagePacker::default(), specs.clone(), steps.clone()).unwrap();
                    let max_running = max_running(&specs);
                    Upload {
                        pages,
                        max_fails,
                        max_running,
                        after: after.clone(),
                        last: true,
                        ..Upload::default()
                    }
                })
            }
            Self::Control(kind, batch, indexes) => Message::new(from, keyed, Duration::ZERO, move || {
                let changes = (indexes.start() % 2 == 0)
                    .then(|| JobSpec::default().time(LEASE * *indexes.end() as u32));
                let control = match kind {
                    ControlKind::Cancel => Control::Cancel,
                    ControlKind::Hold => Control::Hold,
                    ControlKind::Release => Control::Release,
                    ControlKind::Retry => Control::Rerun(Box::new(Rerun {
                        changes,
                        cancelled: true,
                        fresh: batch % 2 == 0,
                        max_fails: None,
                        succeeded: includes_succeeded(batch, &indexes),
                    })),
                    ControlKind::Purge => Control::Purge,
                };
                ControlJobs(Id::Range(batch, indexes.clone()), control)
            }),
        }
    }
}

fn sweep(random: &mut Rng) -> JobSpec {
    let arguments = [["0.002", "0.3", "6"][random.usize(..3)], ["0", "0", "0.4", "1"][random.usize(..4)]];
    let mut spec =
        JobSpec::program("x").args(arguments).sweep(Axis::range("n", Range::new(1, random.i64(1..=8), 1)));
    match random.u8(..8) {
        0 => spec.recovery.at_most_once = true,
        1 => {
            (spec.recovery.replicas, spec.recovery.retries) = (Some(random.u32(2..=3)), Some(random.u32(..2)))
        }
        2 => spec.recovery.duplicate_stragglers = true,
        3 => spec = spec.checkpoint("state").retries(2),
        4 => {
            (spec.recovery.lost_retries, spec.recovery.site_retries) =
                (Some(random.u32(..2)), Some(random.u32(..2)))
        }
        5 => {
            let mut rule = Rule::new("other", Action::Alternative);
            (rule.exit_codes, rule.alternative) =
                (vec![1], Some(Box::new(JobSpec::program("y").args(["0.1", "0.2"]).time(LEASE))));
            spec.recovery.rules.push(rule);
        }
        _ => spec = spec.retries(random.u32(..3)),
    }
    // This follows from the sweep's size, so that it costs no random number.
    match spec.count() {
        jobs @ (3 | 6) => spec.resource(LIMIT.0, jobs as f64 / 4.0),
        _ => spec,
    }
}

fn flatten(steps: Vec<CompiledStep>) -> (Vec<JobSpec>, Vec<Node>) {
    let (jobs, nodes): (Vec<_>, _) = steps.into_iter().map(|step| (step.jobs, step.node)).unzip();
    (jobs.concat(), nodes)
}

/// Sometimes turns the submission into a workflow, and adds edges to some of the `plain` batches, given as (number, job count).
fn add_edges(specs: &mut Vec<JobSpec>, edges: &mut Edges, random: &mut Rng, plain: &[(u64, u64)]) {
    // Some sweeps are larger, because many jobs that end together share one record.
    let sweep = |random: &mut Rng| {
        let mut spec = sweep(random);
        if random.u8(..8) == 0 {
            spec.sweep = vec![Axis::range("n", Range::new(1, 18, 1))];
        }
        spec
    };
    *specs = vec![sweep(random)];
    if random.u8(..3) == 0 {
        (*specs, edges.steps) = flatten(graphs::workflow(random, sweep));
    }
    for (batch, jobs) in plain.iter().filter(|_| random.u8(..3) == 0).collect::<Vec<_>>() {
        let is_each = edges.steps.is_empty() && edges.after.is_empty() && random.bool();
        if is_each {
            specs[0].sweep = vec![Axis::range("n", Range::new(1, *jobs as i64, 1))];
        }
        edges.after.push((Edge::new(batch, graphs::when(random)), is_each));
    }
}

fn submission(random: &mut Rng) -> OwnerAction {
    OwnerAction::Submit(
        vec![sweep(random)],
        Edges::default(),
        (random.u8(..5) == 0).then(|| random.u64(1..4)),
    )
}

pub struct Owner {
    actions: VecDeque<(Duration, OwnerAction)>,
    /// The request number of the first entry in `actions`.
    number: u64,
    sent: Option<Duration>,
}

impl Owner {
    /// Edges use a separate random generator, so that they do not change what a seed does without them.
    pub fn new(world: &mut World, work: Work, mut random: Rng) -> Self {
        let (mut actions, mut batches, mut time) = (VecDeque::new(), 0, Duration::ZERO);
        let mut plain = Vec::new();
        for _ in 0..world.random.usize(2..14) {
            time += world.some_time(FAULT_PERIOD / 3);
            let meddling = [
                ControlKind::Cancel,
                ControlKind::Hold,
                ControlKind::Release,
                ControlKind::Retry,
                ControlKind::Retry,
                ControlKind::Purge,
            ]
            .get(world.random.usize(..9));
            let mut action = match meddling.filter(|_| batches > 0) {
                Some(meddling) => {
                    let first = world.random.u64(1..=3);
                    OwnerAction::Control(
                        *meddling,
                        world.random.u64(1..=batches),
                        first..=world.random.u64(first..12),
                    )
                }
                None => submission(&mut world.random),
            };
            match (&mut action, work) {
                (OwnerAction::Submit(specs, edges, _), Work::Graphs) => {
                    add_edges(specs, edges, &mut random, &plain)
                }
                (OwnerAction::Submit(specs, edges, _), Work::Pipelines) => {
                    (*specs, edges.steps) = flatten(kept::pipeline(&mut random))
                }
                (OwnerAction::Control(.., indexes), Work::Graphs | Work::Pipelines) if random.bool() => {
                    *indexes = ALL
                }
                _ => {}
            }
            match &action {
                OwnerAction::Submit(specs, edges, _) if edges.steps.is_empty() => {
                    plain.push((batches + 1, specs[0].count()))
                }
                OwnerAction::Control(ControlKind::Purge, batch, _) => {
                    plain.retain(|(other, _)| other != batch)
                }
                _ => {}
            }
            batches += u64::from(matches!(action, OwnerAction::Submit(..)));
            actions.push_back((time, action));
        }
        actions.extend(
            (1..=batches).map(|batch| (FAULT_PERIOD, OwnerAction::Control(ControlKind::Release, batch, ALL))),
        );
        Self { actions, number: 0, sent: None }
    }

    pub fn is_finished(&self) -> bool {
        self.actions.is_empty()
    }

    pub fn apply_reply(&mut self, number: u64, reply: Result<AnyReply>, promise: &mut Checker) {
        if number == self.number {
            (self.number, self.sent) = (number + 1, None);
            if let Some((_, OwnerAction::Submit(..))) = self.actions.pop_front() {
                let status = reply.expect("a submission is accepted").into_typed().unwrap();
                promise.note_acknowledgement(&status);
            }
        }
    }

    pub fn step(&mut self, world: &mut World, promise: &mut Checker) -> Option<Duration> {
        let (time, action) = self.actions.front()?.clone();
        let due = self.sent.map_or(time, |sent| sent + LEASE / 4);
        if due > world.now {
            return Some(due);
        } else if self.sent.replace(world.now).is_none() {
            promise.note_action(&action);
        }
        world.send(action.message(self.number));
        Some(world.now + LEASE / 4)
    }
}
