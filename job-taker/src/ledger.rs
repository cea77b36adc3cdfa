//! The taker's decisions: what to start, what to give back and when to speak. It does no I/O and
//! takes the time as an argument.

use space_model::job::{Cause, JobResult};
use space_model::limits;
use space_model::spec::{Offer, Resources};
use space_model::wire::{Assignment, Finished, Report, Started, TakerState};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// A prefetched job that has waited this long may as well go to another taker.
const GIVE_BACK: Duration = Duration::from_millis(200);
/// A job that ends sooner than this is reported only once.
const ANNOUNCE: Duration = Duration::from_millis(150);
/// While prefetched jobs keep the cores busy, results wait this long for company.
const GATHER: Duration = Duration::from_millis(10);

struct Running {
    claim: Resources,
    gpus: Vec<String>,
    /// Its process id, until the server has been told, and since when it runs.
    unannounced: Option<(u32, Duration)>,
}

/// A job to start, with the GPUs that are its own.
pub struct Start {
    pub assignment: Assignment,
    pub cpus: u64,
    pub gpus: Vec<String>,
}

pub struct Ledger {
    name: String,
    incarnation: String,
    offer: Offer,
    pub state: TakerState,
    queue: VecDeque<(Assignment, Duration)>,
    running: BTreeMap<String, Running>,
    used: Resources,
    free_gpus: Vec<String>,
    /// News stays here until the server has acknowledged it.
    started: Vec<Started>,
    finished: VecDeque<(Finished, Duration)>,
    returned: Vec<String>,
    /// How much of each kind of news the exchange under way carries.
    sent: Option<(usize, usize, usize)>,
    number: u64,
    last_sent: Duration,
    reported_state: TakerState,
    /// The server's view may differ from ours.
    resync: bool,
    /// A report takes no further result once it weighs this much.
    report_weight: usize,
}

impl Ledger {
    pub fn new(name: String, incarnation: String, offer: Offer, gpus: Vec<String>) -> Self {
        Self {
            name,
            incarnation,
            offer,
            state: TakerState::Working,
            queue: VecDeque::new(),
            running: BTreeMap::new(),
            used: Resources::default(),
            free_gpus: gpus,
            started: Vec::new(),
            finished: VecDeque::new(),
            returned: Vec::new(),
            sent: None,
            number: 0,
            last_sent: Duration::ZERO,
            reported_state: TakerState::Working,
            resync: true,
            report_weight: limits::PAGE_BYTES,
        }
    }

    pub fn receive(&mut self, assignment: Assignment, now: Duration) {
        self.queue.push_back((assignment, now));
    }

    /// The next job that there is room for. Those that have waited too long go back.
    pub fn next_start(&mut self, now: Duration) -> Option<Start> {
        while let Some((assignment, since)) = self.queue.pop_front() {
            let claim = assignment.spec.needs().claim(&self.offer);
            let working = self.state == TakerState::Working;
            if working && claim.within(self.offer.resources.minus(self.used)) {
                let gpus: Vec<String> =
                    self.free_gpus.drain(..self.free_gpus.len().min(claim.gpus as usize)).collect();
                self.used = self.used.plus(claim);
                self.running.insert(
                    assignment.lease.clone(),
                    Running { claim, gpus: gpus.clone(), unannounced: None },
                );
                return Some(Start { assignment, cpus: claim.cpus, gpus });
            } else if working && now < since + GIVE_BACK {
                self.queue.push_front((assignment, since));
                break;
            }
            self.returned.push(assignment.lease);
        }
        None
    }

    pub fn note_start(&mut self, lease: &str, pid: u32, now: Duration) {
        if let Some(running) = self.running.get_mut(lease) {
            running.unannounced = Some((pid, now));
        }
    }

    /// A job without a result goes back to the space. If it has run, that counts as an attempt.
    pub fn note_end(&mut self, lease: String, result: Option<JobResult>, now: Duration) {
        if let Some(running) = self.running.remove(&lease) {
            self.used = self.used.minus(running.claim);
            self.free_gpus.extend(running.gpus);
            let unannounced = running.unannounced.filter(|_| result.is_none());
            self.started.extend(
                unannounced.map(|(pid, _)| Started { lease: lease.clone(), site_id: pid.to_string() }),
            );
        }
        match result {
            Some(result) => self.finished.push_back((Finished { lease, result }, now)),
            None => self.returned.push(lease),
        }
    }

    /// Drops a job that has not started.
    pub fn withdraw(&mut self, lease: &str) {
        let position = self.queue.iter().position(|(assignment, _)| assignment.lease == lease);
        self.returned.extend(
            position.and_then(|position| self.queue.remove(position)).map(|(assignment, _)| assignment.lease),
        );
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn undelivered(&self) -> usize {
        self.finished.len()
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.running.is_empty() && self.finished.is_empty()
    }

    /// When the next queued job is given back.
    pub fn next_give_back(&self) -> Option<Duration> {
        self.queue.front().map(|(_, since)| *since + GIVE_BACK)
    }

    /// When the next exchange is due. `polling` says that one without news is waiting at the server.
    pub fn next_exchange(&self, polling: bool) -> Option<Duration> {
        if self.sent.is_some() {
            return None;
        }
        let well_stocked = self.queue.len() as u64 > 2 * self.offer.resources.cpus;
        let urgent = self.resync || self.state != self.reported_state || !self.returned.is_empty();
        let due = [
            urgent.then_some(Duration::ZERO),
            self.finished
                .front()
                .map(|(_, since)| if well_stocked { *since + GATHER } else { Duration::ZERO }),
            self.running
                .values()
                .filter_map(|running| running.unannounced)
                .map(|(_, since)| since + ANNOUNCE)
                .min(),
            // While short jobs come and go, their results keep the conversation going.
            (!polling)
                .then(|| if self.queue.is_empty() { Duration::ZERO } else { self.last_sent + ANNOUNCE }),
        ];
        due.into_iter().flatten().min()
    }

    /// The next report, and whether it has news. One without may wait at the server, and be
    /// overtaken by the next.
    pub fn report(&mut self, now: Duration) -> (Report, bool) {
        for (lease, running) in &mut self.running {
            let announced = running.unannounced.take_if(|(_, since)| *since + ANNOUNCE <= now);
            self.started
                .extend(announced.map(|(pid, _)| Started { lease: lease.clone(), site_id: pid.to_string() }));
        }
        let mut weight = 0;
        let finished = self.finished.iter().map(|(finished, _)| finished).take_while(|finished| {
            let fits = weight < self.report_weight;
            weight += finished.result.weight();
            fits
        });
        let queued = self.queue.iter().map(|(assignment, _)| &assignment.lease);
        let holding = queued
            .chain(self.running.keys())
            .chain(self.finished.iter().map(|(finished, _)| &finished.lease));
        (self.number, self.last_sent) = (self.number + 1, now);
        let mut report = Report {
            name: self.name.clone(),
            incarnation: self.incarnation.clone(),
            number: self.number,
            state: self.state,
            offer: None,
            holding: self.resync.then(|| holding.cloned().collect()),
            started: self.started.clone(),
            finished: finished.cloned().collect(),
            returned: self.returned.clone(),
        };
        // Leaving would give back the jobs whose results did not fit.
        if report.state == TakerState::Leaving && report.finished.len() < self.finished.len() {
            report.state = TakerState::Draining;
        }
        let counts = (report.started.len(), report.finished.len(), report.returned.len());
        let has_news = self.resync || self.state != self.reported_state || counts != (0, 0, 0);
        // The free disk changes, so the offer goes with each poll too.
        report.offer = (self.resync || !has_news).then(|| self.offer.clone());
        (self.sent, self.resync, self.reported_state) = (has_news.then_some(counts), false, report.state);
        (report, has_news)
    }

    /// The exchange with news was answered. Tells whether that was the last.
    pub fn acknowledged(&mut self) -> bool {
        let (started, finished, returned) = self.sent.take().unwrap_or_default();
        self.report_weight = limits::PAGE_BYTES.min(self.report_weight + self.report_weight.div_ceil(16));
        self.started.drain(..started);
        self.finished.drain(..finished);
        self.returned.drain(..returned);
        self.reported_state == TakerState::Leaving
    }

    /// The exchange under way was refused for its size, perhaps by a proxy. Reports get
    /// smaller, and a result that is refused on its own becomes a failure that says so.
    pub fn refused(&mut self, refusal: &str) {
        match (self.sent, self.finished.front_mut()) {
            (Some((_, 1, _)), Some((finished, _))) => {
                finished.result = JobResult::default();
                finished.result.fail(Cause::Staging, format!("its result cannot be delivered: {refusal}"));
            }
            (Some((_, 2.., _)), _) => self.report_weight = self.report_weight.div_ceil(4),
            _ => {}
        }
    }

    /// An exchange failed, and all that were under way are given up.
    pub fn lost_touch(&mut self) {
        (self.sent, self.resync) = (None, true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use space_model::spec::JobSpec;

    const NOW: Duration = Duration::from_secs(1);

    fn ledger(cpus: u64, gpus: &[&str], jobs: &[(&str, JobSpec)]) -> Ledger {
        let mut offer = Offer::default();
        offer.resources = Resources { cpus, memory: 100, gpus: gpus.len() as u64 };
        let mut ledger =
            Ledger::new("t".into(), "i".into(), offer, gpus.iter().map(|id| (*id).into()).collect());
        for (lease, spec) in jobs {
            ledger.receive(
                Assignment { lease: (*lease).into(), spec: spec.clone(), ..Assignment::default() },
                NOW,
            );
        }
        ledger
    }

    fn starts(ledger: &mut Ledger, now: Duration) -> Vec<(String, Vec<String>)> {
        std::iter::from_fn(|| ledger.next_start(now))
            .map(|start| (start.assignment.lease, start.gpus))
            .collect()
    }

    #[test]
    fn jobs_never_share_what_they_claim() {
        let mut gpu = JobSpec::program("x");
        gpu.gpus = Some(1);
        let mut ledger = ledger(8, &["3", "5"], &[("a", gpu.clone()), ("b", gpu.clone()), ("c", gpu)]);
        assert_eq!(
            starts(&mut ledger, NOW),
            [("a".into(), vec!["3".into()]), ("b".into(), vec!["5".into()])]
        );
        ledger.note_end("b".into(), None, NOW);
        assert_eq!(starts(&mut ledger, NOW), [("c".into(), vec!["5".into()])]);
    }

    #[test]
    fn a_job_that_waits_too_long_goes_back() {
        let mut ledger = ledger(1, &[], &[("a", JobSpec::program("x")), ("b", JobSpec::program("x"))]);
        assert_eq!(starts(&mut ledger, NOW).len(), 1);
        let due = ledger.next_give_back().unwrap();
        assert_eq!(starts(&mut ledger, due), []);
        assert_eq!(ledger.report(due).0.returned, ["b"]);
    }

    #[test]
    fn a_result_is_repeated_until_it_is_acknowledged() {
        let mut ledger = ledger(2, &[], &[("a", JobSpec::program("x")), ("b", JobSpec::program("x"))]);
        starts(&mut ledger, NOW);
        ledger.note_end("a".into(), Some(JobResult::default()), NOW);
        assert_eq!(ledger.report(NOW).0.finished.len(), 1);
        ledger.lost_touch();
        let (again, _) = ledger.report(NOW);
        assert_eq!((again.finished.len(), again.holding), (1, Some(vec!["b".into(), "a".into()])));
        ledger.note_end("b".into(), Some(JobResult::default()), NOW);
        ledger.acknowledged();
        let (next, _) = ledger.report(NOW);
        assert_eq!((next.finished[0].lease.as_str(), next.finished.len(), next.holding), ("b", 1, None));
    }

    #[test]
    fn a_result_that_is_refused_cannot_hold_up_the_others() {
        let mut ledger = ledger(2, &[], &[]);
        ["large", "small"]
            .into_iter()
            .for_each(|lease| ledger.note_end(lease.into(), Some(JobResult::default()), NOW));
        let alone = std::iter::repeat_with(|| {
            let (report, _) = ledger.report(NOW);
            ledger.refused("too large");
            ledger.lost_touch();
            report.finished
        });
        let failed = alone.take(20).find(|finished| finished[0].result.cause.is_some()).unwrap();
        assert_eq!((failed.len(), ledger.finished[1].0.result.cause), (1, None));
    }
}
