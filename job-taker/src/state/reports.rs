//! Decides when to send a report to the server, builds it, and applies the reply.

use super::{TakerCore, Undelivered};
use space_model::job::{Cause, JobResult};
use space_model::limits;
use space_model::wire::{Demand, FileOrders, FolderQuestion, Orders, Report, Started, Stop, TakerState};
use std::time::Duration;

/// A job's start is reported after this delay, so that a shorter job is reported only once.
const ANNOUNCE: Duration = Duration::from_millis(150);
/// While prefetched jobs keep the cores busy, results are batched for this long.
const BATCH_DELAY: Duration = Duration::from_millis(30);
/// After a job that was shorter than this, a poll waits so long for the next job's result, which would replace it.
const BRIEF: Duration = Duration::from_millis(5);
/// A demand that keeps changing is asked for at most this often.
const DEMAND: Duration = Duration::from_millis(400);

/// What a reply asks of the taker besides running jobs.
#[derive(Default)]
pub struct ReplyActions {
    pub notices: Vec<String>,
    pub remedies: Vec<String>,
    pub end: Vec<String>,
    pub follow: Vec<String>,
    pub recall: Vec<String>,
    pub folders: Vec<FolderQuestion>,
    pub demand: Option<Vec<Demand>>,
    pub stop: Option<Stop>,
    pub files: FileOrders,
    /// Leases whose results can leave the spool.
    pub delivered: Vec<String>,
    /// The server has acknowledged that the taker is leaving.
    pub left: bool,
}

impl TakerCore {
    /// Applies the reply to an exchange. None means that all exchanges in flight must be abandoned.
    pub fn apply_reply(&mut self, orders: Orders, had_updates: bool, now: Duration) -> Option<ReplyActions> {
        if orders.resync {
            self.require_resync();
            return None;
        }
        let was_brief = |result: &Undelivered| {
            result.finished.result.run_seconds.is_some_and(|seconds| seconds < BRIEF.as_secs_f64())
        };
        if had_updates && !orders.jobs.is_empty() && self.finished.front().is_some_and(was_brief) {
            self.quiet_until = self.quiet_until.max(now + BRIEF);
        }
        self.queue.extend(orders.jobs.into_iter().map(|assignment| (assignment, now)));
        orders.end.iter().for_each(|lease| self.withdraw(lease));
        let delivered = if had_updates { self.acknowledged() } else { Vec::new() };
        let left = had_updates && self.reported_state == TakerState::Leaving;
        let Orders { end, follow, recall, folders, notices, demand, stop, files, remedies, .. } = orders;
        if files.is_saved {
            self.files.note_saved();
        }
        if demand.is_some() {
            self.quiet_until = now + DEMAND;
        }
        Some(ReplyActions {
            end,
            follow,
            recall,
            folders,
            notices,
            demand,
            stop,
            files,
            remedies,
            delivered,
            left,
        })
    }

    /// Drops a job that has not started.
    fn withdraw(&mut self, lease: &str) {
        let position = self.queue.iter().position(|(assignment, _)| assignment.lease == lease);
        self.returned.extend(
            position.and_then(|position| self.queue.remove(position)).map(|(assignment, _)| assignment.lease),
        );
    }

    /// When the next exchange is due. `polling` is true if a long poll is already waiting at the server.
    pub fn next_exchange(&self, polling: bool) -> Option<Duration> {
        if self.sent.is_some() {
            return None;
        }
        // Once half of the prefetched jobs are done, the next ones are fetched while the other half runs.
        let well_stocked = self.queue.len() > self.finished.len().max(self.offer.resources.cpus as usize);
        let urgent = self.resync
            || self.shown_state() != self.reported_state
            || self.has_changed
            || !self.returned.is_empty()
            || !self.started.is_empty()
            || !self.files.is_empty();
        let due = [
            urgent.then_some(Duration::ZERO),
            self.finished
                .front()
                .map(|result| if well_stocked { result.since + BATCH_DELAY } else { Duration::ZERO }),
            self.running
                .values()
                .filter_map(|running| running.unannounced)
                .map(|(_, since)| since + ANNOUNCE)
                .min(),
            // While short jobs keep finishing, their results trigger exchanges, so the next poll can wait.
            (!polling)
                .then(|| if self.queue.is_empty() { self.quiet_until } else { self.last_sent + ANNOUNCE }),
        ];
        due.into_iter().flatten().min()
    }

    /// Builds the next report, and tells whether it has updates. One without is a long poll, which a later report may overtake.
    pub fn report(&mut self, now: Duration) -> (Report, bool) {
        for (lease, running) in &mut self.running {
            let announced = running.unannounced.take_if(|(_, since)| *since + ANNOUNCE <= now);
            self.started.extend(announced.map(|(pid, _)| Started {
                lease: lease.clone(),
                site_job_id: pid.to_string(),
                queued: false,
            }));
        }
        let has_files = !self.files.is_empty();
        let mut weight = 0;
        let finished = self.finished.iter().map(|result| &result.finished).take_while(|finished| {
            let fits = weight < self.report_weight;
            weight += finished.result.weight();
            fits
        });
        let queued = self.queue.iter().map(|(assignment, _)| &assignment.lease);
        let holding = queued
            .chain(self.running.keys())
            .chain(self.finished.iter().map(|result| &result.finished.lease));
        (self.number, self.last_sent) = (self.number + 1, now);
        let mut report = Report {
            name: self.name.clone(),
            incarnation: self.incarnation.clone(),
            number: self.number,
            state: self.shown_state(),
            reason: self.fault.clone().or(self.closed_reason().map(String::from)).or(self.notice.clone()),
            pending: self.pending.clone(),
            predecessors: if self.resync { self.predecessors.clone() } else { Vec::new() },
            offer: None,
            holding: self.resync.then(|| holding.cloned().collect()),
            started: self.started.clone(),
            finished: finished.cloned().collect(),
            returned: self.returned.clone(),
            files: self.files.take(),
            ..Report::default()
        };
        self.health.tell(&mut report, self.resync);
        // Do not report `Leaving` yet. The server would take back the jobs whose results did not fit into this report.
        if report.state == TakerState::Leaving && report.finished.len() < self.finished.len() {
            report.state = TakerState::Draining;
        }
        let counts = (report.started.len(), report.finished.len(), report.returned.len());
        let has_changed = std::mem::take(&mut self.has_changed);
        let has_updates = self.resync
            || has_changed
            || has_files
            || self.shown_state() != self.reported_state
            || counts != (0, 0, 0);
        // The free disk changes, so the offer goes with each poll too.
        report.offer = (self.resync || has_changed || !has_updates).then(|| self.offer.clone());
        (self.sent, self.resync, self.reported_state) = (has_updates.then_some(counts), false, report.state);
        (report, has_updates)
    }

    /// Drops the updates that the server has acknowledged. Returns the leases whose results can leave the spool.
    pub(super) fn acknowledged(&mut self) -> Vec<String> {
        let (started, finished, returned) = self.sent.take().unwrap_or_default();
        self.report_weight = limits::PAGE_BYTES.min(self.report_weight + self.report_weight.div_ceil(16));
        self.started.drain(..started);
        self.returned.drain(..returned);
        self.predecessors.clear();
        self.health.note_acknowledged();
        self.finished
            .drain(..finished)
            .filter(|result| result.spooled)
            .map(|result| result.finished.lease)
            .collect()
    }

    /// Handles a report that was refused as too large, perhaps by a proxy. Later reports are smaller, and a result that is
    /// refused on its own is replaced by a failure that says so.
    pub fn refused(&mut self, refusal: &str) {
        match (self.sent, self.finished.front_mut()) {
            (Some((_, 1, _)), Some(Undelivered { finished, .. })) => {
                finished.result =
                    JobResult::failure(Cause::Output, format!("its result cannot be delivered: {refusal}"));
            }
            (Some((_, 2.., _)), _) => self.report_weight = self.report_weight.div_ceil(4),
            _ => {}
        }
    }

    /// Abandons all exchanges in flight after one has failed. The next report resynchronizes with the server.
    pub fn require_resync(&mut self) {
        (self.sent, self.resync) = (None, true);
    }
}
