//! Records what really happened in the simulation, and checks each commit against it.

use super::action::{ControlKind, OwnerAction, includes_succeeded, max_running};
use super::graphs::{Edges, Oracle, Verdict, is_listing};
use super::kept::Files;
use crate::table::Redo;
use space_model::job::{Cause, JobInfo, JobResult, Outcome, Status};
use space_model::spec::{JobSpec, Source};
use space_model::wire::{Assignment, BatchStatus};
use space_model::workflow::{Edge, Keep, When};
use std::collections::BTreeMap;

#[derive(Default)]
struct Job {
    spec: JobSpec,
    may_be_skipped: bool,
    /// The job has edges, or belongs to a workflow.
    depends: bool,
    /// A commit has shown that its parents let it start.
    was_free: bool,
    /// As of the last commit.
    known: Option<JobInfo>,
    acknowledged: bool,
    control_requests: Vec<ControlKind>,
    /// How often it was seen to run again after a result.
    reruns: usize,
    /// A retry of succeeded jobs may have reached it.
    may_lose_success: bool,
    /// Its workflow keeps files at sites, so the server may run it again by itself.
    may_be_remade: bool,
    /// Each start of its program, by lease: the taker, and the exit code once there is one.
    runs: BTreeMap<String, (usize, Option<i32>)>,
}

pub struct Checker {
    /// No faults are injected, except jumps of the wall clock.
    is_fault_free: bool,
    /// For each batch, its edges.
    batches: Vec<Edges>,
    max_running: Vec<Option<u64>>,
    /// Whether succeeded jobs have been retried in any batch.
    has_retried_succeeded: bool,
    control_requests: Vec<(ControlKind, u64)>,
    jobs: BTreeMap<String, Job>,
    by_lease: BTreeMap<String, String>,
    pub seen: BTreeMap<String, u64>,
}

impl Job {
    fn asked(&self, kind: ControlKind) -> usize {
        if kind == ControlKind::Retry && self.may_be_remade {
            return u16::MAX.into();
        }
        self.control_requests.iter().filter(|other| **other == kind).count()
    }

    fn check_result(&self, job: &JobInfo) {
        let run =
            job.stdout.as_ref().and_then(|stdout| self.runs.get(str::from_utf8(stdout.data.as_ref()?).ok()?));
        let is_true =
            run.is_some_and(|(taker, code)| *code == job.exit_code && job.taker == Some(format!("t{taker}")));
        let failures = self.runs.values().filter(|(_, code)| *code == Some(1)).count() as u32;
        let ended_so =
            |cause| job.history.iter().filter(|attempt| attempt.cause == Some(cause)).count() as u32;
        let is_right = match (job.outcome.unwrap(), job.cause) {
            (Outcome::Succeeded, _) if is_listing(job) => job.attempts == 0,
            (Outcome::Succeeded, _) => is_true && (job.exit_code == Some(0) || job.exception.is_some()),
            (Outcome::Cancelled, _) => self.asked(ControlKind::Cancel) > 0,
            (Outcome::Skipped, _) => self.may_be_skipped || self.depends,
            (_, Some(Cause::Exception)) => {
                is_true && job.step.as_ref().is_some_and(|step| step.ends_with("[3]"))
            }
            (_, Some(Cause::Exit)) => is_true && failures > self.spec.recovery.retries.unwrap_or(0),
            (_, Some(Cause::Start)) => {
                self.spec.recovery.at_most_once
                    || ended_so(Cause::Start) > self.spec.recovery.site_retries.unwrap_or(3)
            }
            (_, Some(Cause::Lost)) => {
                self.spec.recovery.at_most_once
                    || ended_so(Cause::Lost) > self.spec.recovery.lost_retries.unwrap_or(5)
            }
            (_, cause) => self.spec.recovery.at_most_once && cause == Some(Cause::Released),
        };
        assert!(is_right || job.attempts as usize > job.history.len(), "this result is wrong: {job:#?}");
    }

    /// Checks the job's new state, and returns whether it has just got a result.
    fn check(&mut self, job: JobInfo) -> bool {
        let verdict =
            |job: &JobInfo| (job.outcome, job.exit_code, job.taker.clone(), job.attempts, job.reason.clone());
        let earlier = self.known.as_ref().filter(|known| known.status == Status::Done).map(verdict);
        let is_new = earlier.as_ref() != Some(&verdict(&job));
        if earlier.is_some() && is_new {
            self.reruns += 1;
            let was_asked = self.reruns <= self.asked(ControlKind::Retry)
                && earlier
                    .as_ref()
                    .is_some_and(|earlier| earlier.0 != Some(Outcome::Succeeded) || self.may_lose_success);
            assert!(was_asked, "the result {earlier:?} has changed: {job:#?}");
        }
        let mut takers: Vec<_> = job
            .history
            .iter()
            .filter(|attempt| attempt.ended.is_none())
            .map(|attempt| &attempt.taker)
            .collect();
        let most = self.spec.recovery.replicas.unwrap_or(1) as usize
            + usize::from(self.spec.recovery.duplicate_stragglers);
        assert!(takers.len() <= most && takers.is_empty() != (job.status == Status::Submitted), "{job:#?}");
        takers.sort();
        assert!(takers.windows(2).all(|pair| pair[0] != pair[1]), "two replicas share a taker: {job:#?}");
        assert!(self.runs.len() <= job.attempts as usize, "it ran more often than it says: {job:#?}");
        let finished = job.status == Status::Done && is_new;
        if finished {
            self.check_result(&job);
        }
        self.known = Some(job);
        finished
    }
}

impl Checker {
    pub fn new(is_fault_free: bool) -> Self {
        Self {
            is_fault_free,
            batches: Vec::new(),
            max_running: Vec::new(),
            has_retried_succeeded: false,
            control_requests: Vec::new(),
            jobs: BTreeMap::new(),
            by_lease: BTreeMap::new(),
            seen: BTreeMap::new(),
        }
    }

    pub fn count(&mut self, what: impl Into<String>) {
        *self.seen.entry(what.into()).or_default() += 1;
    }

    pub fn note_action(&mut self, action: &OwnerAction) {
        match action {
            OwnerAction::Submit(specs, edges, max_fails) => {
                self.batches.push(edges.clone());
                self.max_running.push(max_running(specs));
                let (may_be_skipped, depends) =
                    (max_fails.is_some(), !edges.steps.is_empty() || !edges.after.is_empty());
                let may_be_remade = edges.steps.iter().any(|step| step.keep == Keep::Site);
                let specs = specs.iter().flat_map(|spec| std::iter::repeat_n(spec, spec.count() as usize));
                let jobs = specs.map(|spec| Job {
                    spec: spec.clone(),
                    may_be_skipped,
                    depends,
                    may_be_remade,
                    may_lose_success: may_be_remade,
                    ..Job::default()
                });
                self.jobs.extend((1..).map(|index| format!("{}.{index}", self.batches.len())).zip(jobs));
            }
            OwnerAction::Control(kind, batch, indexes) => {
                self.control_requests.push((*kind, *batch));
                // A step that takes inputs whatever the outcome runs again with their source.
                let is_always = |edge: &Edge| edge.when == When::Always;
                let mut steps =
                    self.batches.get(*batch as usize - 1).into_iter().flat_map(|edges| &edges.steps);
                let has_reader = steps.any(|step| !step.inputs.is_empty() && step.edges().any(is_always));
                let succeeded =
                    *kind == ControlKind::Retry && (has_reader || includes_succeeded(*batch, indexes));
                self.has_retried_succeeded |= succeeded;
                let ask = |job: &mut Job| {
                    job.control_requests.push(*kind);
                    job.may_lose_success |= succeeded;
                };
                if *kind == ControlKind::Retry {
                    self.jobs.values_mut().filter(|job| job.depends).for_each(ask);
                }
                for index in indexes.clone() {
                    self.jobs.entry(format!("{batch}.{index}")).and_modify(ask);
                }
            }
        }
    }

    pub fn note_acknowledgement(&mut self, status: &BatchStatus) {
        assert_eq!(status.batch, self.batches.len() as u64, "a batch was submitted twice");
        for index in 1..=status.jobs {
            let job = self.jobs.get_mut(&format!("{}.{index}", status.batch)).unwrap();
            assert!(job.known.is_some(), "a job was acknowledged before it was committed");
            job.acknowledged = true;
        }
    }

    pub fn note_start(&mut self, assignment: &Assignment, taker: usize) {
        let job = self.jobs.get_mut(&assignment.id).unwrap();
        assert!(job.runs.insert(assignment.lease.clone(), (taker, None)).is_none(), "one attempt ran twice");
        assert!(
            !job.spec.recovery.at_most_once || job.runs.len() <= 1 + job.asked(ControlKind::Retry),
            "job {} ran twice",
            assignment.id
        );
        let own = Source::Inline { bytes: assignment.id.clone().into(), mode: None }.to_string();
        let (states, flows): (Vec<_>, Vec<_>) =
            assignment.spec.files.inputs.iter().partition(|input| input.name == "state");
        assert!(states.iter().all(|input| input.source == own), "another job's checkpoint");
        // After a retry, the job may have been unblocked and blocked again within one commit.
        assert!(
            job.was_free || job.asked(ControlKind::Retry) > 0,
            "job {} started before its parents' results were durable",
            assignment.id
        );
        self.by_lease.insert(assignment.lease.clone(), assignment.id.clone());
        flows.iter().for_each(|_| self.count("inputs from other steps"));
        self.count(if states.is_empty() { "runs from the start" } else { "runs from a checkpoint" });
    }

    pub fn note_end(&mut self, lease: &str, result: &JobResult) {
        let run = self.by_lease.get(lease).and_then(|id| self.jobs.get_mut(id)?.runs.get_mut(lease));
        run.into_iter().for_each(|(_, code)| *code = result.exit_code);
    }

    /// Registers a job that a fan-out has created. It inherits all control requests made for its batch so far.
    fn note_fanned(&mut self, info: &JobInfo) {
        let step = self.batches[info.batch as usize - 1]
            .steps
            .iter()
            .find(|node| Some(&node.name) == info.step.as_ref());
        let Some(fan) = step.and_then(|node| node.fan.as_ref()).filter(|_| !self.jobs.contains_key(&info.id))
        else {
            return;
        };
        let asked = self
            .control_requests
            .iter()
            .filter(|(kind, batch)| *batch == info.batch || *kind == ControlKind::Retry);
        let (spec, control_requests) = (fan.job.clone(), asked.map(|(kind, _)| *kind).collect());
        let may_be_skipped = self.jobs[&format!("{}.1", info.batch)].may_be_skipped;
        self.jobs.insert(
            info.id.clone(),
            Job {
                spec,
                control_requests,
                may_be_skipped,
                may_lose_success: self.has_retried_succeeded,
                depends: true,
                acknowledged: true,
                ..Job::default()
            },
        );
        self.count("jobs that were fanned out");
    }

    /// Compares each job's Status with what its edges allow. Jobs affected by a purge are skipped, since the outcomes are gone.
    fn check_edges(&mut self, all: &[JobInfo], is_following_up: bool, files: &Files) {
        let mut stored = BTreeMap::<u64, Vec<&JobInfo>>::new();
        all.iter().for_each(|job| stored.entry(job.batch).or_default().push(job));
        let is_purged = |batch: u64| self.control_requests.contains(&(ControlKind::Purge, batch));
        for info in all {
            let (edges, job) = (&self.batches[info.batch as usize - 1], self.jobs.get_mut(&info.id).unwrap());
            if is_purged(info.batch)
                || edges.after.iter().any(|(edge, _)| is_purged(edge.from.parse().unwrap()))
            {
                job.was_free = true;
                continue;
            } else if is_listing(info) && info.succeeded() {
                continue;
            }
            if job.may_be_remade {
                files.check(info, &edges.steps, &stored[&info.batch]);
            }
            let verdict = Oracle { edges, batch: info.batch, stored: &stored }.of_job(info);
            let was_retried = job.asked(ControlKind::Retry) > 0;
            let is_right = match (verdict, info.status) {
                _ if is_following_up => true,
                (Verdict::Open, Status::Waiting) => info.attempts > 0 || job.asked(ControlKind::Hold) > 0,
                (Verdict::Pending, Status::Submitted) => was_retried,
                (Verdict::Pending, Status::New) => false,
                (Verdict::Never, status) => status == Status::Done,
                _ => info.outcome != Some(Outcome::Skipped) || job.may_be_skipped,
            };
            assert!(
                is_right,
                "its edges say {verdict:?}: {info:#?} of {:#?} after {:?}",
                edges.steps, edges.after
            );
            job.was_free |= verdict == Verdict::Open
                || info.reason.as_ref().is_some_and(|reason| reason.ends_with("came first"));
        }
    }

    fn check_limits(&mut self, all: &[JobInfo]) {
        let drawn = |job: &JobInfo| {
            let each = self.jobs.get(&job.id)?.spec.requires.resources.get(super::LIMIT.0)?.as_f64();
            Some(each * job.history.iter().filter(|attempt| attempt.ended.is_none()).count() as f64)
        };
        let drawn: f64 = all.iter().filter_map(drawn).sum();
        assert!(drawn <= super::LIMIT.1, "attempts have drawn {drawn} on the space's limit");
        if drawn == super::LIMIT.1 {
            self.count("commits with the space at its limit");
        }
        for (batch, most) in (1..).zip(self.max_running.clone()) {
            let attempts = all.iter().filter(|job| job.batch == batch).flat_map(|job| &job.history);
            let running = attempts.filter(|attempt| attempt.ended.is_none()).count() as u64;
            assert!(most.is_none_or(|most| running <= most), "batch {batch} runs {running} attempts");
            if most == Some(running) {
                self.count("commits with a batch at its limit");
            }
        }
    }

    /// `stored` are all jobs after a commit.
    pub fn check(&mut self, stored: Vec<JobInfo>, is_following_up: bool, files: &Files) {
        stored.iter().for_each(|info| self.note_fanned(info));
        self.check_edges(&stored, is_following_up, files);
        self.check_limits(&stored);
        let mut stored: BTreeMap<_, _> = stored.into_iter().map(|job| (job.id.clone(), job)).collect();
        let mut ends = Vec::new();
        for (id, job) in &mut self.jobs {
            let Some(info) = stored.remove(id) else {
                let was_purged = job.asked(ControlKind::Purge) > 0;
                assert!(job.known.is_none() || was_purged, "job {id} is lost");
                // It may have finished in the commit that purged it.
                job.known.iter_mut().for_each(|known| {
                    (known.status, known.outcome) = (Status::Done, Some(Outcome::Succeeded))
                });
                continue;
            };
            let lost = info.history.iter().any(|attempt| {
                attempt.cause == Some(Cause::Lost) && attempt.reason != Redo::LostFiles.as_result().reason
            });
            assert!(!(self.is_fault_free && lost), "a healthy taker lost its lease: {info:#?}");
            let end = (info.outcome, info.cause);
            ends.extend(job.check(info).then_some(end));
        }
        assert!(stored.is_empty(), "nobody submitted {stored:?}");
        for (outcome, cause) in ends {
            self.count(format!(
                "results: {}{}",
                outcome.unwrap(),
                cause
                    .filter(|_| outcome == Some(Outcome::Failed))
                    .map(|cause| format!(" ({cause:?})"))
                    .unwrap_or_default()
            ));
        }
    }

    pub fn known(&self, batch: u64, index: u64) -> Option<&JobInfo> {
        self.jobs.get(&format!("{batch}.{index}"))?.known.as_ref()
    }

    /// The jobs whose outputs the owner must be able to download.
    pub fn downloadable(&self) -> impl Iterator<Item = &JobInfo> {
        let known = self.jobs.values().filter_map(|job| job.known.as_ref());
        known.filter(|job| !self.control_requests.contains(&(ControlKind::Purge, job.batch)))
    }

    /// Counts the attempts whose results the server has given up.
    pub fn count_remakes(&mut self) {
        let attempts = self.downloadable().flat_map(|job| &job.history);
        for reason in attempts.filter_map(|attempt| attempt.reason.clone()).collect::<Vec<_>>() {
            for (redo, what) in [(Redo::LostFiles, "lost"), (Redo::ChangedInput, "changed")] {
                if redo.as_result().reason.as_ref() == Some(&reason) {
                    self.count(format!("jobs run again for a {what} file"));
                }
            }
        }
    }

    pub fn unfinished(&self) -> Vec<&JobInfo> {
        self.jobs
            .values()
            .filter_map(|job| job.known.as_ref())
            .filter(|job| job.status != Status::Done)
            .collect()
    }

    pub fn is_fulfilled(&self) -> bool {
        self.jobs.values().all(|job| job.acknowledged) && self.unfinished().is_empty()
    }
}
