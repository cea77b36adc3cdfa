//! Defines the record of a job that has had an attempt and is not DONE.

use super::ready::QueueKey;
use super::records::{is_default, job_key};
use crate::caller::Name;
use crate::store::{Key, Now};
use crate::tuples::{Holder, Rank};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use space_model::job::{Attempt, JobResult, Status};
use space_model::spec::{Amount, JobSpec, NamedAmounts, Needs};
use std::sync::Arc;
use std::time::Duration;

/// A job straggles once it has run for this long, and for twice the mean of its batch.
pub const STRAGGLING: Duration = Duration::from_secs(1);

/// Who keeps an attempt's lease alive.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Holding {
    /// The exchanges of this incarnation of a taker, starting at the exchange with this number. The number lets a
    /// restarted server recognize a report that is older than the lease.
    Incarnation(String, u64),
    /// The client renews this lease by itself, each time for this term.
    Alone(Duration),
}

/// An attempt that is under way.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    /// The secret of its lease token.
    pub secret: u64,
    pub attempt: Attempt,
    pub holding: Holding,
    /// The user who holds its lease.
    #[serde(default, skip_serializing_if = "Name::is_admin")]
    pub by: Name,
    pub started: bool,
    #[serde(default, skip_serializing_if = "Charge::is_plain")]
    pub charge: Charge,
    /// Outputs that it has uploaded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uploaded: Option<Box<JobResult>>,
    /// The `writes` of the checkpoint that it started from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub earlier_writes: u64,
}

impl Run {
    /// The seconds for which it has occupied its cores.
    pub fn elapsed(&self, now: Now) -> f64 {
        let seconds =
            now.wall.duration_since(self.charge.since.unwrap_or(self.attempt.taken)).as_secs_f64().max(0.0);
        match self.charge {
            Charge { is_queued: true, .. } if !self.started => 0.0,
            Charge { is_unheard: true, .. } => seconds.min(now.monotonic.as_secs_f64()),
            _ => seconds,
        }
    }

    /// What it has cost beyond the amount that was set aside for it.
    pub fn overrun(&self, now: Now) -> f64 {
        (self.charge.rate * self.elapsed(now) - self.charge.pledge).max(0.0)
    }
}

/// The accounting data of an attempt, such as its cores and price.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Charge {
    /// The number of cores minus one.
    pub more_cores: u64,
    /// None if it has one core and nothing else, and in what version 0.1.0 has stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub booking: Option<Box<Booking>>,
    /// The price of one second of all that it has booked.
    pub rate: f64,
    /// The part of its batch's budget that is set aside for it.
    pub pledge: f64,
    /// The name of its site. None if the taker is its own site.
    pub site: Option<Box<str>>,
    /// When it left its site's queue.
    pub since: Option<Timestamp>,
    /// The seconds that were charged when its lease lapsed.
    pub paid: Option<f64>,
    #[serde(skip)]
    pub expected: f64,
    /// It waits in a batch system's queue until it is reported as started.
    #[serde(skip_serializing_if = "is_default")]
    pub is_queued: bool,
    /// Its taker has not reported since the server started, and may have died at the same time as the server.
    #[serde(skip)]
    pub is_unheard: bool,
}

/// What an attempt has booked.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Booking {
    /// On all its nodes.
    pub cores: Amount,
    /// What it counts for in fair shares: the cores that go with its share of the resource that it has most of.
    pub weight: Amount,
    #[serde(skip_serializing_if = "is_default")]
    pub memory: u64,
    /// Set if its memory was learned.
    #[serde(skip_serializing_if = "is_default")]
    pub memory_limit: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub gpus: Vec<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub named: NamedAmounts,
    /// It has what it asked for, on one node, so that can be compared with what its taker measures.
    #[serde(skip_serializing_if = "is_default")]
    pub is_comparable: bool,
}

impl Charge {
    pub fn cores(&self) -> Amount {
        self.booking.as_ref().map_or(Amount::whole(self.more_cores + 1), |booking| booking.cores)
    }

    pub fn weight(&self) -> Amount {
        self.booking.as_ref().map_or(self.cores(), |booking| booking.weight)
    }

    pub fn named(&self) -> &NamedAmounts {
        static NONE: NamedAmounts = NamedAmounts::new();
        self.booking.as_ref().map_or(&NONE, |booking| &booking.named)
    }

    /// If its memory was learned: what it has booked, and its limit.
    pub fn learned_memory(&self) -> Option<(u64, u64)> {
        self.booking.as_ref().and_then(|booking| Some((booking.memory, booking.memory_limit?)))
    }

    pub fn is_plain(&self) -> bool {
        *self == Self { expected: self.expected, is_unheard: self.is_unheard, ..Self::default() }
    }

    /// Copies the site and the number of cores into an attempt's record.
    pub fn tell(&self, attempt: &mut Attempt) {
        attempt.site = self.site.as_deref().map(String::from);
        attempt.cpus = (self.more_cores > 0).then_some(self.more_cores + 1);
    }

    pub fn site<'a>(&'a self, taker: &'a str) -> &'a str {
        self.site.as_deref().unwrap_or(taker)
    }
}

/// The retry counters of a job, and the changes that its failures have made to it. A rerun resets them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RetryState {
    /// Tries that failed by the job's own fault. A try ends with the last of its replicas.
    pub failures: u32,
    /// Replicas of the current try that have failed.
    pub fallen: u32,
    pub site_failures: u32,
    /// Tries that were repeated on another taker, because the first taker may have been at fault.
    pub rechecks: u32,
    pub losses: u32,
    /// The job fails if its taker is lost once more.
    pub last_chance: bool,
    /// The takers where it failed, oldest first, each with whether the site was at fault.
    pub failed_on: Vec<(String, bool)>,
    /// The rule whose alternative it now runs.
    pub alternative: Option<String>,
    /// Limits that were raised after the job exceeded them.
    pub time_seconds: Option<f64>,
    pub memory: Option<u64>,
    /// Set once a taker has run out of time while running it. See [`Needs::least_time`].
    pub least_time: Option<Duration>,
    /// Set once it was about to fill a disk. It prefers takers that have this many bytes free.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub least_disk: Option<u64>,
    /// The sites of the latest pilots where it failed, once for each failure.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failed_sites: Vec<String>,
    /// Its requirements with these changes applied. They replace those that its batch lists for it.
    pub needs: Option<Arc<Needs>>,
}

impl RetryState {
    pub fn changes_description(&self) -> bool {
        self.alternative.is_some()
            || self.time_seconds.is_some()
            || self.memory.is_some()
            || self.least_time.is_some()
    }

    pub fn apply(&self, spec: &mut JobSpec) {
        if let Some(name) = &self.alternative {
            let rule = std::mem::take(&mut spec.recovery.rules).into_iter().find(|rule| rule.name == *name);
            rule.and_then(|rule| rule.alternative).into_iter().for_each(|changes| spec.amend(&changes));
        }
        let mut grown = JobSpec::default();
        (grown.requires.time_seconds, grown.requires.memory) = (self.time_seconds, self.memory);
        grown.requires.auto_memory = spec.requires.auto_memory && self.memory.is_some();
        spec.amend(&grown);
    }

    pub fn note_site(&mut self, site: Option<&str>) {
        self.failed_sites.extend(site.map(String::from));
        self.failed_sites.drain(..self.failed_sites.len().saturating_sub(4));
    }

    /// Whether this taker was blamed for the job's latest failure on it.
    pub fn blames(&self, taker: &str) -> bool {
        self.failed_on.iter().any(|(name, sites_fault)| *sites_fault && name == taker)
    }

    /// The taker's position in `failed_on`, which is higher for a more recent failure.
    pub fn failed_at(&self, taker: &str) -> Option<usize> {
        self.failed_on.iter().position(|(name, _)| name == taker)
    }
}

/// A failure for which the taker may be to blame.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Doubted {
    pub run: Run,
    pub result: JobResult,
    /// Its taker, and when it failed. Both are lost when the space is reloaded.
    #[serde(skip)]
    pub origin: Option<(Holder, Duration)>,
}

/// Times on this server's monotonic clock. They are not stored, since they mean nothing after a reload.
#[derive(Debug, Clone, Default)]
pub struct Timing {
    /// The end of its pause, or else the next check of whether it straggles.
    pub due: Option<Duration>,
    /// The start of its latest attempt.
    pub began: Duration,
    pub straggles: bool,
    /// Until this time it prefers takers on which it has not just failed.
    pub avoid_until: Duration,
    /// When a taker last ran out of time for it, and how many takers with too little time have joined and left since.
    pub outlasted: (Duration, u32),
}

/// A job that has had an attempt and is not DONE.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Live {
    pub attempts: u32,
    pub runs: Vec<Run>,
    /// Attempts whose leases expired. They can be revived until a new attempt replaces them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lapsed: Vec<Run>,
    /// How many replicas it wants besides the first attempt.
    #[serde(skip_serializing_if = "is_default")]
    pub copies: u32,
    /// Whether it gets a second copy when it runs too long.
    #[serde(skip_serializing_if = "is_default")]
    pub may_straggle: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub has_checkpoint: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub course: RetryState,
    /// A failure that is not final yet. With `pause` set the job waits for evidence, and otherwise for another taker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubted: Option<Box<Doubted>>,
    /// The end and the full length of its pause between tries.
    #[serde(skip_serializing_if = "is_default")]
    pub pause: Option<(Timestamp, Duration)>,
    /// The position of the result that it had before a rerun.
    #[serde(skip_serializing_if = "is_default")]
    pub earlier: Option<u64>,
    /// The attempts up to this one have left nothing for the job's undo to take back.
    #[serde(skip_serializing_if = "is_default")]
    pub undone: u32,
    #[serde(skip)]
    pub timing: Timing,
    /// The ready queue that it is in.
    #[serde(skip)]
    pub queue: Option<QueueKey>,
}

impl Live {
    pub fn key(&self, rank: Rank) -> Key {
        job_key(if self.runs.is_empty() { Status::New } else { Status::Submitted }, rank)
    }

    /// The taker that its tuple shows, which is that of the oldest running attempt.
    pub fn taker(&self) -> Option<&str> {
        self.runs.first().map(|run| run.attempt.taker.as_str())
    }

    pub fn pause_for(&mut self, pause: Duration, now: Now) {
        self.pause = Some((now.wall.saturating_add(pause).unwrap_or(Timestamp::MAX), pause));
        self.timing.due = Some(now.monotonic + pause);
    }

    pub fn has_room(&self) -> bool {
        self.runs.len() <= self.copies as usize + usize::from(self.timing.straggles)
    }

    /// Records the start time, and sets the straggler timer if the job asks for it and has a single attempt.
    pub fn watch(&mut self, now: Now) {
        self.timing.began = now.monotonic;
        if self.pause.is_none() {
            self.timing.due = (self.may_straggle && self.runs.len() == 1).then(|| now.monotonic + STRAGGLING);
        }
    }
}
