//! The taker's decisions: which jobs to start or give back, and when to contact the server. It does no I/O, and takes the time as
//! an argument.

mod files;
mod health;
mod reports;
mod room;
mod status;
#[cfg(test)]
mod tests;

pub use status::TakerStatus;

use space_model::job::JobResult;
use space_model::limits;
use space_model::spec::{Amount, Amounts, Offer};
use space_model::wire::{Assignment, Finished, Pending, Started, TakerState};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// A result is spooled after waiting this long. Most are acknowledged sooner, and never touch the disk.
const SPOOL: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Running {
    claim: Amounts,
    items: Vec<Item>,
    /// Its process id and start time, until the server has been told of the start.
    unannounced: Option<(u32, Duration)>,
    at_most_once: bool,
    /// The job is still staging. If another job were queued in the spawner now, it could take this one's cores.
    stages: bool,
}

/// A result that the server has not acknowledged.
struct Undelivered {
    finished: Finished,
    since: Duration,
    spooled: bool,
}

#[derive(Default)]
pub struct TakerCore {
    name: String,
    incarnation: String,
    offer: Offer,
    /// The fingerprints in the offer, the oldest first.
    answers: VecDeque<String>,
    pub state: TakerState,
    /// Why the taker currently cannot run jobs.
    pub fault: Option<String>,
    /// Why the site's policy currently forbids taking jobs.
    closed: Option<String>,
    /// A problem that keeps the taker from starting jobs that it would accept, such as failing submissions.
    notice: Option<String>,
    pending: Vec<Pending>,
    /// Something that the server should hear at once has changed since the last report, such as the offer or a notice.
    has_changed: bool,
    /// No poll (an exchange without updates) is sent before this time.
    quiet_until: Duration,
    /// Dead incarnations whose spools it has taken over.
    pub predecessors: Vec<String>,
    queue: VecDeque<(Assignment, Duration)>,
    running: BTreeMap<String, Running>,
    used: Amounts,
    /// The ids of the GPUs, in the order of the offer.
    gpus: Vec<String>,
    /// The disk that was last offered.
    disk: u64,
    /// The resources that other spaces use or have reserved, if the machine serves several.
    elsewhere: Option<Portion>,
    crowded_out: Option<CrowdedOut>,
    /// Updates stay in these three lists until the server has acknowledged them.
    started: Vec<Started>,
    finished: VecDeque<Undelivered>,
    returned: Vec<String>,
    files: files::FileNews,
    health: health::HealthNews,
    /// How many items of each of those lists are in the exchange in flight.
    sent: Option<(usize, usize, usize)>,
    number: u64,
    last_sent: Duration,
    reported_state: TakerState,
    /// The server's view may differ from ours.
    resync: bool,
    /// No more results are added to a report once it has this many bytes.
    report_weight: usize,
}

impl TakerCore {
    pub fn new(name: String, incarnation: String, offer: Offer, gpus: Vec<String>) -> Self {
        let report_weight = limits::PAGE_BYTES;
        Self { name, incarnation, offer, gpus, resync: true, report_weight, ..Self::default() }
    }

    fn shown_state(&self) -> TakerState {
        if self.state == TakerState::Working && (self.fault.is_some() || self.closed_reason().is_some()) {
            TakerState::SetAside
        } else {
            self.state
        }
    }

    /// Records what the site currently allows.
    pub fn update_admission(
        &mut self,
        closed: Option<String>,
        notice: Option<String>,
        batches: Option<Vec<u64>>,
    ) {
        self.has_changed |= (&closed, &notice, &batches) != (&self.closed, &self.notice, &self.offer.batches);
        (self.closed, self.notice, self.offer.batches) = (closed, notice, batches);
    }

    /// Records in the offer whether a shared folder is visible. The oldest answer may be dropped, and the server asks again if
    /// needed.
    pub fn note_folder(&mut self, fingerprint: String, is_seen: bool) {
        // Keep an earlier yes, since the folder may be closed only to the owner who asked this time.
        let is_seen = is_seen || self.offer.sees(&fingerprint);
        self.has_changed |= self.offer.folders.insert(fingerprint.clone(), is_seen) != Some(is_seen);
        self.answers.retain(|earlier| *earlier != fingerprint);
        self.answers.push_back(fingerprint);
        if self.answers.len() > space_model::limits::FOLDER_ANSWERS {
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

    /// Registers a job whose batch job was submitted by a dead taker.
    pub fn adopt(&mut self, assignment: Assignment) -> Start {
        self.running.insert(
            assignment.lease.clone(),
            Running { at_most_once: assignment.spec.recovery.at_most_once, ..Running::default() },
        );
        let cpus = Amount::whole(assignment.spec.needs().share(&self.offer).cpus);
        Start { cpus, ..Start::plain(assignment) }
    }

    pub fn note_start(&mut self, lease: &str, pid: u32, now: Duration) {
        if let Some(running) = self.running.get_mut(lease) {
            (running.unannounced, running.stages) = (Some((pid, now)), false);
        }
    }

    pub fn note_batch_job(&mut self, started: Started) {
        self.started.push(started);
    }

    /// Gives back a killed job. An at-most-once job is reported as started, even though it may have been killed before its start.
    pub fn note_kill(&mut self, lease: String, now: Duration) {
        if self.running.get(&lease).is_some_and(|running| running.at_most_once) {
            self.started.push(Started { lease: lease.clone(), ..Started::default() });
        }
        self.note_end(lease, None, false, now);
    }

    /// A job without a result goes back to the space. If it has run, that counts as an attempt.
    pub fn note_end(&mut self, lease: String, result: Option<JobResult>, spooled: bool, now: Duration) {
        if let Some(running) = self.running.remove(&lease) {
            self.used.subtract(&running.claim);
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
        self.used.cores.div_ceil(1000).min(self.offer.resources.cpus)
    }

    /// The disk to offer when this much is free. What running jobs have written is a part of what they have booked, so it must
    /// not be taken off twice.
    pub fn bookable_disk(&mut self, free: u64) -> u64 {
        self.disk = self.disk.clamp(free, free.saturating_add(self.used.disk));
        self.disk
    }

    pub fn undelivered(&self) -> usize {
        self.finished.len()
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.running.is_empty() && self.finished.is_empty()
    }

    /// When the next unacknowledged result is due to be spooled.
    pub fn next_spooling(&self) -> Option<Duration> {
        self.finished.iter().find(|result| !result.spooled).map(|result| result.since + SPOOL)
    }

    /// Returns the results that are not yet spooled, and marks them as spooled.
    pub fn unspooled(&mut self) -> impl Iterator<Item = &Finished> {
        self.finished
            .iter_mut()
            .filter_map(|result| (!std::mem::replace(&mut result.spooled, true)).then_some(&result.finished))
    }
}

/// The name of a site's resource, and one of its items.
pub type Item = (String, String);

/// A job to start, with what is its own.
#[derive(Clone)]
pub struct Start {
    pub assignment: Assignment,
    pub cpus: Amount,
    pub memory: u64,
    pub gpus: Vec<String>,
    /// Its parts of each of those GPUs, and the least memory that this comes to, or zero if that is unknown.
    pub gpu_share: (u64, u64),
    pub items: Vec<Item>,
    /// Set if there is no room for it yet: how long it may wait for its cores.
    pub patience: Option<Duration>,
}

impl Start {
    /// With one core and nothing else.
    pub fn plain(assignment: Assignment) -> Self {
        let (gpus, items) = Default::default();
        Self { assignment, cpus: Amount::ONE, memory: 0, gpus, gpu_share: (0, 0), items, patience: None }
    }
}

/// A part of the machine's resources.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Portion {
    pub amounts: Amounts,
    pub items: Vec<Item>,
}

/// A job that was given back because other spaces filled the machine. Its space keeps its place in the queue for resources.
struct CrowdedOut {
    claim: Amounts,
    /// The server is being asked for it again.
    is_asked_for: bool,
    until: Duration,
}
