//! The taker's decisions: what to start, what to give back and when to speak. It does no I/O and
//! takes the time as an argument.

mod reports;
mod room;
#[cfg(test)]
mod tests;

pub use room::{Portion, Start};

use room::CrowdedOut;
use space_model::job::JobResult;
use space_model::limits;
use space_model::spec::{Offer, Resources};
use space_model::wire::{Assignment, Finished, Pending, Started, TakerState};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// Most results are acknowledged sooner than this, and never touch the disk.
const SPOOL: Duration = Duration::from_millis(100);
/// The most folders that an offer tells of.
const ANSWERS: usize = 128;

#[derive(Default)]
struct Running {
    claim: Resources,
    gpus: Vec<String>,
    /// Its process id, until the server has been told, and since when it runs.
    unannounced: Option<(u32, Duration)>,
    at_most_once: bool,
    /// It has yet to reach the spawner, where a job that waits would take its cores.
    stages: bool,
}

/// A result that the server has not acknowledged.
struct Undelivered {
    finished: Finished,
    since: Duration,
    spooled: bool,
}

pub struct TakerCore {
    name: String,
    incarnation: String,
    offer: Offer,
    /// The fingerprints in the offer, the oldest first.
    answers: VecDeque<String>,
    pub state: TakerState,
    /// Why it can run no job for now.
    pub fault: Option<String>,
    /// Why the site's policy lets it take none for now.
    closed: Option<String>,
    /// What keeps it from starting those that it would take.
    notice: Option<String>,
    pending: Vec<Pending>,
    /// The server has yet to hear of a change in these three, or in the offer.
    has_changed: bool,
    /// No exchange without news is sent before this.
    quiet_until: Duration,
    /// Dead incarnations whose spools it has taken over.
    pub predecessors: Vec<String>,
    queue: VecDeque<(Assignment, Duration)>,
    running: BTreeMap<String, Running>,
    used: Resources,
    free_gpus: Vec<String>,
    /// What other spaces have of the machine, if it serves several.
    elsewhere: Option<Portion>,
    crowded_out: Option<CrowdedOut>,
    /// News stays here until the server has acknowledged it.
    started: Vec<Started>,
    finished: VecDeque<Undelivered>,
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

impl TakerCore {
    pub fn new(name: String, incarnation: String, offer: Offer, gpus: Vec<String>) -> Self {
        Self {
            name,
            incarnation,
            offer,
            answers: VecDeque::new(),
            state: TakerState::Working,
            fault: None,
            closed: None,
            notice: None,
            pending: Vec::new(),
            has_changed: false,
            quiet_until: Duration::ZERO,
            predecessors: Vec::new(),
            queue: VecDeque::new(),
            running: BTreeMap::new(),
            used: Resources::default(),
            free_gpus: gpus,
            elsewhere: None,
            crowded_out: None,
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

    fn shown_state(&self) -> TakerState {
        if self.state == TakerState::Working && (self.fault.is_some() || self.closure().is_some()) {
            TakerState::SetAside
        } else {
            self.state
        }
    }

    /// Takes in what the site allows by now.
    pub fn note_terms(&mut self, closed: Option<String>, notice: Option<String>, batches: Option<Vec<u64>>) {
        self.has_changed |= (&closed, &notice, &batches) != (&self.closed, &self.notice, &self.offer.batches);
        (self.closed, self.notice, self.offer.batches) = (closed, notice, batches);
    }

    /// Puts an answer into the offer. One that is dropped for room is asked for again when a job needs it.
    pub fn note_folder(&mut self, fingerprint: String, is_seen: bool) {
        // The folder may be closed only to the owner who has asked now.
        let is_seen = is_seen || self.offer.sees(&fingerprint);
        self.has_changed |= self.offer.folders.insert(fingerprint.clone(), is_seen) != Some(is_seen);
        self.answers.retain(|earlier| *earlier != fingerprint);
        self.answers.push_back(fingerprint);
        if self.answers.len() > ANSWERS {
            self.answers.pop_front().map(|oldest| self.offer.folders.remove(&oldest));
        }
    }

    pub fn note_pending(&mut self, pending: Vec<Pending>) {
        (self.pending, self.has_changed) = (pending, true);
    }

    pub fn note_offer_changed(&mut self) {
        self.has_changed = true;
    }

    /// Holds a lease from a dead taker's spool, until [`Self::note_end`] brings its result.
    pub fn inherit(&mut self, lease: String) {
        self.running.insert(lease, Running { at_most_once: true, ..Running::default() });
    }

    /// Holds a job whose batch job a dead taker has left.
    pub fn adopt(&mut self, assignment: Assignment) -> Start {
        self.running.insert(
            assignment.lease.clone(),
            Running { at_most_once: assignment.spec.at_most_once, ..Running::default() },
        );
        Start {
            cpus: assignment.spec.needs().share(&self.offer).cpus,
            assignment,
            gpus: Vec::new(),
            patience: None,
        }
    }

    pub fn note_start(&mut self, lease: &str, pid: u32, now: Duration) {
        if let Some(running) = self.running.get_mut(lease) {
            (running.unannounced, running.stages) = (Some((pid, now)), false);
        }
    }

    pub fn note_batch_job(&mut self, started: Started) {
        self.started.push(started);
    }

    /// Treats a job as started if it must not run twice, although it may have been killed before it was.
    pub fn note_kill(&mut self, lease: String, now: Duration) {
        if self.running.get(&lease).is_some_and(|running| running.at_most_once) {
            self.started.push(Started { lease: lease.clone(), ..Started::default() });
        }
        self.note_end(lease, None, false, now);
    }

    /// A job without a result goes back to the space. If it has run, that counts as an attempt.
    pub fn note_end(&mut self, lease: String, result: Option<JobResult>, spooled: bool, now: Duration) {
        if let Some(running) = self.running.remove(&lease) {
            self.used = self.used.minus(running.claim);
            self.free_gpus.extend(running.gpus);
            let unannounced = running.unannounced.filter(|_| result.is_none());
            self.started.extend(unannounced.map(|(pid, _)| Started {
                lease: lease.clone(),
                site_job_id: pid.to_string(),
                queued: false,
            }));
        }
        match result {
            Some(result) => self.finished.push_back(Undelivered {
                finished: Finished { lease, result },
                since: now,
                spooled,
            }),
            None => self.returned.push(lease),
        }
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn used_cpus(&self) -> u64 {
        self.used.cpus.min(self.offer.resources.cpus)
    }

    pub fn undelivered(&self) -> usize {
        self.finished.len()
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.running.is_empty() && self.finished.is_empty()
    }

    /// When a result has waited long enough to go into the spool.
    pub fn next_spooling(&self) -> Option<Duration> {
        self.finished.iter().find(|result| !result.spooled).map(|result| result.since + SPOOL)
    }

    /// The results that are not yet in the spool, and are now taken to be.
    pub fn unspooled(&mut self) -> impl Iterator<Item = &Finished> {
        self.finished
            .iter_mut()
            .filter_map(|result| (!std::mem::replace(&mut result.spooled, true)).then_some(&result.finished))
    }
}
