//! Generates random workflows, and works out by brute force which stored jobs their edges allow to start.

use fastrand::Rng;
use space_model::job::{JobInfo, Outcome};
use space_model::spec::{Action, JobSpec, Rule};
use space_model::workflow::{CompiledStep, Edge, Node, Repeat, Step, When, Workflow};
use std::collections::BTreeMap;

/// The name of the exception that the jobs' rules raise.
const EXCEPTION: &str = "odd";

pub fn when(random: &mut Rng) -> When {
    let rare =
        [When::Failure, When::Always, When::Exception(EXCEPTION.into()), When::Without(EXCEPTION.into())];
    rare.get(random.usize(..9)).cloned().unwrap_or_default()
}

pub fn workflow(random: &mut Rng, job: fn(&mut Rng) -> JobSpec) -> Vec<CompiledStep> {
    loop {
        let mut workflow = Workflow::new();
        for number in 0..random.usize(2..7) {
            let (name, mut spec) = (format!("s{number}"), job(random));
            let parent = |random: &mut Rng| format!("s{}", random.usize(..number.max(1)));
            let mut rule = Rule::new(EXCEPTION, if random.bool() { Action::Succeed } else { Action::Retry });
            rule.exit_codes = vec![1];
            if random.u8(..3) == 0 && !spec.recovery.at_most_once {
                (spec.recovery.rules, spec.recovery.retries) = (vec![rule], None);
            }
            let kind = if number == 0 { 0 } else { random.u8(..10) };
            spec.sweep.retain(|_| kind < 3);
            let step = Step::new(&name, spec);
            let step = match kind {
                3 | 4 => step.after_each(&parent(random), when(random)),
                5 => step.each_line(&parent(random), "stdout"),
                6 => step.repeat(Repeat::rounds(3).until(when(random))),
                7 => {
                    workflow = workflow.step(Step::first_of(name, [parent(random), parent(random)]));
                    continue;
                }
                _ => step,
            };
            let mut step = (0..random.usize(..=number.min(2)))
                .fold(step, |step, _| step.after(&parent(random), when(random)));
            if number > 0 && random.bool() {
                step = step.input(&parent(random), "stdout", "in");
            }
            workflow = workflow.step(step);
        }
        // A step may wait for a later one.
        random.shuffle(&mut workflow.steps);
        if let Ok(stages) = workflow.compile() {
            return stages;
        }
    }
}

/// What an edge allows. The verdict of several edges is their minimum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Never,
    Pending,
    Open,
}

fn verdict(when: &When, jobs: &[&JobInfo]) -> Verdict {
    let any = |test: &dyn Fn(&JobInfo) -> bool| jobs.iter().any(|job| test(job));
    let raised = any(&|job| job.exception.as_deref() == when.exception() && job.exception.is_some());
    let holds = match when {
        When::Success | When::Without(_) if any(&|job| job.outcome.is_some() && !job.succeeded()) => false,
        _ if any(&|job| job.outcome.is_none()) => return Verdict::Pending,
        When::Failure => any(&|job| job.outcome == Some(Outcome::Failed)),
        When::Exception(_) => raised,
        _ => !raised,
    };
    if holds { Verdict::Open } else { Verdict::Never }
}

/// What one batch waits for.
#[derive(Clone, Default)]
pub struct Edges {
    pub steps: Vec<Node>,
    /// Edges to batches that are not workflows. The flag is true for `after_each`.
    pub after: Vec<(Edge, bool)>,
}

/// One batch's edges, and all stored jobs by their batch.
pub struct Oracle<'a> {
    pub edges: &'a Edges,
    pub batch: u64,
    pub stored: &'a BTreeMap<u64, Vec<&'a JobInfo>>,
}

pub fn is_listing(job: &JobInfo) -> bool {
    job.name.as_ref().is_some_and(|name| name.starts_with("fan-out"))
}

impl<'a> Oracle<'a> {
    fn node(&self, name: &str) -> &Node {
        self.edges.steps.iter().find(|node| node.name == name).unwrap()
    }

    pub fn jobs(&self, step: &str) -> Vec<&'a JobInfo> {
        let jobs = self.stored[&self.batch].iter().filter(|job| job.step.as_deref() == Some(step));
        jobs.filter(|job| !(is_listing(job) && job.succeeded())).copied().collect()
    }

    fn of_step(&self, edge: &Edge) -> Verdict {
        let (node, jobs) = (self.node(&edge.from), self.jobs(&edge.from));
        let each = |when: When| {
            node.first_of.iter().map(move |option| self.of_step(&Edge::new(&option.from, when.clone())))
        };
        let is_over = each(When::Always).all(|over| over == Verdict::Open);
        let options = node.first_of.iter().map(|option| (self.of_step(option), option));
        let winner = options.clone().find(|(verdict, _)| *verdict == Verdict::Open).map(|(_, option)| option);
        let failed =
            node.first_of.iter().zip(each(When::Failure)).rfind(|(_, failed)| *failed == Verdict::Open);
        let like = |option: &Edge| self.of_step(&Edge::new(&option.from, edge.when.clone()));
        let needs_success = matches!(edge.when, When::Success | When::Without(_));
        // A step with no jobs has succeeded once it may start, and is skipped once it never will.
        let ended = match (winner, options.map(|(verdict, _)| verdict).max()) {
            (Some(option), _) => return like(option),
            (_, None) if !jobs.is_empty() => return verdict(&edge.when, &jobs),
            (_, None) => self.of_edges(node, None),
            (_, Some(Verdict::Never)) if needs_success => Verdict::Never,
            _ if !is_over => Verdict::Pending,
            _ if let Some((option, _)) = failed => return like(option),
            _ => Verdict::Never,
        };
        match ended {
            Verdict::Pending => ended,
            _ if edge.when == When::Always => Verdict::Open,
            _ if needs_success => ended,
            _ => Verdict::Never,
        }
    }

    /// The option of a first-of that all paths from this step lead to, if there is exactly one.
    fn branch<'s>(&'s self, step: &'s str) -> Option<&'s str> {
        let children = self.edges.steps.iter().filter(|node| node.edges().any(|edge| edge.from == step));
        if children.clone().any(|child| !child.first_of.is_empty()) {
            return Some(step);
        }
        let branches: Vec<_> = children.map(|child| self.branch(&child.name)).collect();
        branches.first().copied().flatten().filter(|first| branches.iter().all(|other| *other == Some(first)))
    }

    fn is_beaten(&self, step: &str) -> bool {
        if let Some(option) =
            self.branch(step).filter(|option| *option != step && self.node(step).first_of.is_empty())
        {
            return self.is_beaten(option)
                && self.of_step(&Edge::new(option, When::Success)) != Verdict::Open;
        }
        let choices =
            self.edges.steps.iter().filter(|node| node.first_of.iter().any(|option| option.from == step));
        choices.into_iter().any(|choice| {
            choice.first_of.iter().any(|option| self.of_step(option) == Verdict::Open)
                || self.is_beaten(&choice.name)
        })
    }

    fn of_batches(&self, job: Option<&JobInfo>) -> impl Iterator<Item = Verdict> {
        self.edges.after.iter().map(move |(edge, is_each)| {
            let jobs = &self.stored[&edge.from.parse().unwrap()][..];
            verdict(
                &edge.when,
                job.filter(|_| *is_each).map_or(jobs, |job| &jobs[job.index as usize - 1..][..1]),
            )
        })
    }

    fn of_edges(&self, node: &Node, job: Option<&JobInfo>) -> Verdict {
        let each = node.after_each.iter().filter_map(|edge| {
            let (job, theirs) = (job?, self.jobs(&edge.from));
            if is_listing(job) {
                return Some(
                    theirs
                        .iter()
                        .find(|job| is_listing(job))
                        .map_or(Verdict::Open, |listing| verdict(&When::Success, &[listing])),
                );
            }
            let place = self.jobs(&node.name).iter().position(|other| other.id == job.id).unwrap();
            Some(verdict(&edge.when, &theirs[place..=place]))
        });
        let whole = node.after.iter().map(|edge| self.of_step(edge));
        whole.chain(each).chain(self.of_batches(job)).min().unwrap_or(Verdict::Open)
    }

    pub fn of_job(&self, job: &JobInfo) -> Verdict {
        match &job.step {
            Some(step) if self.is_beaten(step) => Verdict::Never,
            Some(step) => self.of_edges(self.node(step), Some(job)),
            None => self.of_batches(Some(job)).min().unwrap_or(Verdict::Open),
        }
    }
}
