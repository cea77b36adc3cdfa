//! Simulates a cluster that runs its jobs first come, first served, or backfills. A job's first argument is its run time. Cores are
//! counted in thousandths.

use super::Run;
use super::backfill::{Claim, Profile};
use crate::caller::Caller;
use space_model::job::JobResult;
use space_model::spec::{Amount, ExpectedStart, Offer, Queue, Tuned, Tuning, amdahl};
use space_model::units::{LONGEST, seconds};
use space_model::wire::{Assignment, Finished, Report, Started};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// Slurm rounds time limits up to whole minutes.
const MINUTE: u64 = 60_000;
/// A taker's default grace period, which is part of the time that it requests.
const GRACE: Duration = Duration::from_secs(5);

struct Job {
    lease: String,
    id: (u64, u64),
    cpus: u64,
    run: u64,
    /// How long a backfilling site expects it to run.
    limit: u64,
    /// Set if it has a range of processes.
    processes: Option<u64>,
    /// Its tuned request is too small, so it goes back to the space after `run`.
    is_cut: bool,
    #[cfg(test)]
    result: Option<JobResult>,
}

/// Gives the run time and the result of a job that starts at this time.
#[cfg(test)]
pub type Script = std::rc::Rc<dyn Fn(&Assignment, u64) -> (u64, JobResult)>;

/// When cores become free, after all jobs accepted so far have been placed.
#[derive(Default)]
struct Timetable {
    cores: BTreeMap<u64, u64>,
    /// The start of the job placed last. No later job starts before it.
    latest_start: u64,
}

impl Timetable {
    fn book(&mut self, job: &Job, now: u64) {
        let mut missing = job.cpus;
        while missing > 0
            && let Some((time, cores)) = self.cores.pop_first()
        {
            self.latest_start = self.latest_start.max(time).max(now);
            self.cores.extend((cores > missing).then(|| (time, cores - missing)));
            missing = missing.saturating_sub(cores);
        }
        *self.cores.entry(self.latest_start + job.run).or_default() += job.cpus;
    }

    fn starts(&self, now: u64) -> Vec<ExpectedStart> {
        let (mut starts, mut cpus) = (Vec::<ExpectedStart>::new(), 0);
        for (time, cores) in &self.cores {
            let seconds = (*time).max(self.latest_start).saturating_sub(now) as f64 / 1000.0;
            cpus += cores;
            starts.pop_if(|last| last.seconds == seconds);
            starts.push(ExpectedStart { cpus: cpus / 1000, seconds });
        }
        starts
    }
}

#[derive(Default)]
pub struct VirtualSite {
    pub incarnation: String,
    /// The site has told the space which leases it holds.
    pub is_known: bool,
    /// The number of runs that outages have killed.
    pub killed: u64,
    /// With the value n, every nth run fails.
    #[cfg(test)]
    pub fails_each: u64,
    #[cfg(test)]
    pub script: Option<Script>,
    pub reports_load: bool,
    /// Who it reports as, if not as the user that all sites share.
    pub caller: Option<Caller>,
    offer: Offer,
    has_changed: bool,
    speed: f64,
    used: u64,
    queue: VecDeque<Job>,
    /// Keyed by end time and run number. The value has the start time.
    running: BTreeMap<(u64, u64), (u64, Job)>,
    runs: u64,
    backfills: bool,
    /// Kept only by a site that queues and does not backfill.
    timetable: Option<Timetable>,
    news: Report,
}

impl VirtualSite {
    pub fn new(name: &str, mut offer: Offer, speed: f64, queues: bool) -> Self {
        let mut queue = Queue::default();
        (queue.jobs, queue.waiting, queue.patience_seconds) = (u64::MAX, u64::MAX, LONGEST.as_secs_f64());
        offer.queue = offer.queue.or(queues.then_some(queue));
        let timetable =
            queues.then(|| Timetable { cores: [(0, offer.capacity().cores)].into(), latest_start: 0 });
        Self {
            offer,
            speed,
            timetable,
            news: Report { name: name.into(), ..Report::default() },
            ..Self::default()
        }
    }

    /// Makes a site with a queue backfill it. Such a site knows time limits, and not run times.
    pub fn backfilling(mut self) -> Self {
        self.backfills = self.timetable.take().is_some();
        self
    }

    fn profile(&self, now: u64) -> Profile {
        let running = self.running.values().map(|(start, job)| (start + job.limit, job.cpus));
        Profile::new(now, self.offer.capacity().cores.saturating_sub(self.used), running)
    }

    fn claims(&self) -> impl Iterator<Item = Claim> {
        self.queue.iter().map(|job| (job.cpus, job.limit))
    }

    /// When jobs of each size would start, if the site has a queue.
    fn starts(&self, now: u64) -> Option<Vec<ExpectedStart>> {
        let planned = self.backfills.then(|| self.profile(now).starts(self.claims()));
        planned.or_else(|| Some(self.timetable.as_ref()?.starts(now)))
    }

    fn tune(&self, job: &Assignment, now: u64) -> Option<Tuned> {
        let mut tuning = Tuning::new(job, &self.offer, job.spec.requires.time_seconds.map(seconds))?;
        let starts = self.starts(now)?;
        while let Some(tuned) = tuning.next_request() {
            if let Some(start) = starts.iter().find(|start| start.cpus >= tuned.processes) {
                tuning.note_wait(seconds(start.seconds));
            }
        }
        tuning.choice()
    }

    pub fn accept(&mut self, assignment: Assignment, now: u64) {
        let Assignment { id, index, spec, .. } = &assignment;
        let argument = |number: usize| spec.command.arguments.get(number)?.parse::<f64>().ok();
        let mut run = argument(0).unwrap_or(0.0) / self.speed;
        let (mut cpus, mut limit) =
            (spec.requires.cpus.unwrap_or(Amount::ONE), spec.requires.time_seconds.map(seconds));
        let (mut tuned, mut margin) = (None, Duration::ZERO);
        if spec.requires.parallel.is_some() {
            tuned = self.tune(&assignment, now).or_else(|| Tuned::widest(&assignment, &self.offer));
            cpus = Amount::whole(
                spec.needs().with_processes(tuned.map(|tuned| tuned.processes)).cores(&self.offer),
            );
            run *= amdahl(argument(1).unwrap_or(1.0), cpus.rounded_up());
            (limit, margin) = (tuned.and_then(|tuned| tuned.time).or(limit), Tuned::MARGIN + GRACE);
        }
        let (run, milliseconds) = (run.round() as u64, |time: Duration| time.as_millis() as u64);
        let cut = limit
            .map(milliseconds)
            .filter(|limit| *limit < run && tuned.is_some_and(|tuned| tuned.is_reduced()));
        let run = cut.unwrap_or(run);
        #[cfg(test)]
        let (run, result) = self
            .script
            .as_ref()
            .map(|script| script(&assignment, now))
            .map_or((run, None), |(run, result)| (run, Some(result)));
        let job = Job {
            id: (id.split('.').next().and_then(|batch| batch.parse().ok()).unwrap_or(0), *index),
            cpus: cpus.thousandths(),
            run,
            limit: limit.map_or(run, |limit| milliseconds(limit + margin).next_multiple_of(MINUTE).max(run)),
            processes: tuned.map(|tuned| tuned.processes),
            is_cut: cut.is_some(),
            #[cfg(test)]
            result,
            lease: assignment.lease,
        };
        self.enqueue(job, now);
    }

    fn enqueue(&mut self, job: Job, now: u64) {
        if job.cpus > self.offer.capacity().cores {
            return self.news.returned.push(job.lease);
        }
        self.timetable.iter_mut().for_each(|timetable| timetable.book(&job, now));
        self.has_changed |= self.timetable.is_some() || self.backfills;
        self.queue.push_back(job);
    }

    /// Starts the next job if it fits, and returns when it will end.
    pub fn start_next(&mut self, now: u64) -> Option<u64> {
        let job = match self.queue.pop_front_if(|job| self.used + job.cpus <= self.offer.capacity().cores) {
            None if self.backfills && !self.queue.is_empty() => {
                self.queue.remove(self.profile(now).first_to_start(self.claims())?)
            }
            first => first,
        }?;
        let end = now + job.run;
        (self.used, self.runs) = (self.used + job.cpus, self.runs + 1);
        self.news.started.push(Started { lease: job.lease.clone(), ..Started::default() });
        self.running.insert((end, self.runs), (now, job));
        Some(end)
    }

    pub fn end_jobs(&mut self, now: u64, mut record: impl FnMut(Run)) {
        while let Some(entry) = self.running.first_entry().filter(|entry| entry.key().0 <= now) {
            let ((end, _number), (start, job)) = entry.remove_entry();
            self.used -= job.cpus;
            self.has_changed |= self.backfills;
            if job.is_cut {
                self.news.returned.push(job.lease);
                continue;
            }
            let mut result = JobResult::exited(0);
            #[cfg(test)]
            if let Some(scripted) =
                job.result.or(_number.is_multiple_of(self.fails_each).then(|| JobResult::exited(1)))
            {
                result = scripted;
            }
            (result.run_seconds, result.processes) = (Some(job.run as f64 / 1000.0), job.processes);
            self.news.finished.push(Finished { lease: job.lease, result });
            record(Run {
                batch: job.id.0,
                index: job.id.1,
                site: 0,
                cpus: Amount::from_thousandths(job.cpus),
                start,
                end,
            });
        }
    }

    /// Ends a running job on the server's order.
    pub fn kill(&mut self, lease: String) {
        self.used -= self
            .running
            .extract_if(.., |_, (_, job)| job.lease == lease)
            .map(|(_, (_, job))| job.cpus)
            .sum::<u64>();
        self.news.returned.push(lease);
    }

    /// Changes the number of cores. The jobs that started last are killed until the rest fit. They go back to the space, as do
    /// queued jobs that are now too large.
    pub fn resize(&mut self, cpus: u64, now: u64) {
        (self.offer.resources.cpus, self.has_changed) = (cpus, true);
        let cpus = self.offer.capacity().cores;
        while self.used > cpus
            && let Some(latest) = self.running.keys().max_by_key(|(_, number)| *number).copied()
            && let Some((_, job)) = self.running.remove(&latest)
        {
            (self.used, self.killed) = (self.used - job.cpus, self.killed + 1);
            self.news.returned.push(job.lease);
        }
        if let Some(timetable) = &mut self.timetable {
            *timetable = Timetable { cores: [(now, cpus - self.used)].into(), latest_start: now };
            self.running
                .iter()
                .for_each(|((end, _), (_, job))| *timetable.cores.entry(*end).or_default() += job.cpus);
        }
        std::mem::take(&mut self.queue).into_iter().for_each(|job| self.enqueue(job, now));
    }

    pub fn report(&mut self, now: u64) -> Report {
        let next = Report { name: self.news.name.clone(), number: self.news.number + 1, ..Report::default() };
        let mut report = Report {
            number: next.number,
            incarnation: self.incarnation.clone(),
            ..std::mem::replace(&mut self.news, next)
        };
        report.sensors = self.reports_load.then(|| [("load".into(), Some(self.used as f64 / 1000.0))].into());
        if !std::mem::replace(&mut self.is_known, true) {
            let jobs = self.queue.iter().chain(self.running.values().map(|(_, job)| job));
            report.holding = Some(jobs.map(|job| job.lease.clone()).collect());
        }
        if std::mem::take(&mut self.has_changed) || report.holding.is_some() {
            let offer = report.offer.insert(self.offer.clone());
            if let Some((queue, starts)) = offer.queue.as_mut().zip(self.starts(now)) {
                queue.starts = starts;
            }
        }
        report
    }
}
