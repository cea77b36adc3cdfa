//! Runs one round: first timers, then the new requests, then the parked ones.

use super::room::Growth;
use super::{AnyReply, Call, PER_ROUND, RESTORED, RESTORED_AT, StateMachine};
use crate::effect::{BackgroundTask, Effect};
use crate::error::{Error, Result};
use crate::jobs::{Jobs, Topic, Walk};
use crate::store::{Changes, Tx};
use crate::tuples::{Budget, Change, Holder, Ticket};
use crate::workflow;
use space_model::job::Cause;
use std::time::Duration;

pub enum Input {
    Call(Box<Call>),
    /// The caller of this request has gone.
    HangUp(Ticket),
    /// Refuses all parked requests with this error, and any later ones that would wait.
    Close(Error),
}

pub struct Round {
    pub changes: Changes,
    /// They may be sent once the changes are committed.
    pub replies: Vec<(Ticket, Result<AnyReply>)>,
    /// The background tasks that have work once the changes are committed.
    pub tasks: Vec<BackgroundTask>,
}

impl StateMachine {
    /// Inputs are pulled one at a time, each after the previous one was applied, so a driver can end the round after a time
    /// limit. After an error the state must be reloaded.
    pub fn round(&mut self, mut tx: Tx<'_>, inputs: impl IntoIterator<Item = Input>) -> Result<Round> {
        self.begin(&mut tx)?;
        for input in inputs {
            match input {
                Input::Call(call) => self.apply(&mut tx, *call)?,
                Input::HangUp(ticket) => self.hang_up(ticket),
                Input::Close(refusal) => self.close(refusal),
            }
        }
        self.end(&mut tx)?;
        let mut tasks =
            Vec::from_iter(workflow::has_io_task(&self.jobs.table).then_some(BackgroundTask::WorkflowIo));
        for effect in self.jobs.effects.drain(..) {
            if let Effect::Run(task) = effect
                && !tasks.contains(&task)
            {
                tasks.push(task);
            }
        }
        Ok(Round { changes: tx.into_changes(), replies: std::mem::take(&mut self.replies), tasks })
    }

    /// When the machine next needs a round without any request. Zero means at once.
    pub fn next_round(&self) -> Option<Duration> {
        if self.restored
            || !self.woken.is_empty()
            || !self.rechecks.is_empty()
            || !self.space.scans.is_empty()
            || self.space.documents.is_building()
            || self.jobs.has_lookups() && !self.room.is_refusing()
        {
            return Some(Duration::ZERO);
        }
        let deadlines = [
            self.parking.next_deadline().map(|(deadline, _)| deadline),
            self.space.leases.next_to_lapse().map(|(deadline, _)| deadline),
            self.space.documents.next_to_expire().map(|(deadline, _)| deadline),
            self.space.log.next_trim(),
            self.idempotency_cache.next_trim(),
            self.jobs.next_tick(),
            self.room.next_check(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Handles what is due by now: timers, expired tuples, lapsed leases and trimming. This comes before the requests, so that
    /// they find the space as it is at this time.
    fn begin(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        let now = tx.now.monotonic;
        self.check_disk_room(tx);
        self.jobs.tick(tx, &mut self.space)?;
        if std::mem::take(&mut self.restored) {
            self.release_all(tx)?;
            self.jobs.recover_after_restore(tx, &mut self.space)?;
            self.restored_at = Some(tx.now.wall);
            tx.set(RESTORED_AT, &self.restored_at)?;
            tx.set(RESTORED, &false)?;
        }
        for _ in 0..16 * PER_ROUND {
            let Some((_, rank)) =
                self.space.documents.next_to_expire().filter(|(deadline, _)| *deadline <= now)
            else {
                break;
            };
            self.space.remove(tx, rank, Change::Expire)?;
        }
        for _ in 0..PER_ROUND {
            let Some((_, holder)) =
                self.space.leases.next_to_lapse().filter(|(deadline, _)| *deadline <= now)
            else {
                break;
            };
            self.end_leases(tx, holder, Cause::Lost)?;
        }
        if self.space.log.next_trim().is_some_and(|due| due <= now) {
            self.space.log.trim(tx)?;
        }
        if self.idempotency_cache.next_trim().is_some_and(|due| due <= now) {
            self.idempotency_cache.trim(tx);
        }
        self.settle(tx)
    }

    /// Ends every lease, as if its holder had given it back.
    pub(super) fn release_all(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        while let Some((_, holder)) = self.space.leases.next_to_lapse() {
            self.end_leases(tx, holder, Cause::Released)?;
        }
        Ok(())
    }

    fn end_leases(&mut self, tx: &mut Tx<'_>, holder: Holder, cause: Cause) -> Result<()> {
        let others = self.jobs.drop_holder(tx, &mut self.space, holder, cause)?;
        others.into_iter().try_for_each(|token| self.space.release(tx, token))
    }

    /// Serves takers and parked requests, and does a slice of background work. This comes after the requests, so that a job
    /// can be handed out in the commit that submits it or frees its core.
    fn end(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        // Finished jobs may have brought an owner below their quota, which lets waiting takes and takers have more.
        self.review_quotas();
        // Jobs that find no result to reuse enter their queues here, in time to be handed out below.
        if self.jobs.has_lookups() && self.admit_growth(tx, Growth::Data(Jobs::LOOKUP_BYTES)).is_ok() {
            self.jobs.look_up(tx, &mut self.space)?;
            self.settle(tx)?;
        }
        self.recheck(tx)?;
        self.scan(tx)?;
        self.space.documents.build(tx, &mut Budget::slice())?;
        self.jobs.measure(tx)?;
        let mut walk = Walk::default();
        self.jobs.review_demand(&mut walk, tx.now);
        while let Some(ticket) = self.jobs.next_to_answer(&mut walk, tx.now) {
            self.resume(tx, ticket)?;
        }
        // Handing out jobs changes their Status, so the queries that wait for such changes are woken only now.
        self.wake_parked();
        for _ in 0..PER_ROUND {
            let due = || {
                self.parking
                    .next_deadline()
                    .filter(|(deadline, _)| *deadline <= tx.now.monotonic)
                    .map(|(_, ticket)| ticket)
            };
            let Some(ticket) = due().or_else(|| self.woken.pop_front()) else { break };
            self.resume(tx, ticket)?;
        }
        // The steps above have changed jobs in their turn.
        self.offer_arrivals(tx)?;
        self.review_quotas();
        // These write what the whole round has added up, once. The log is sealed last, since the others add events to it.
        self.jobs.announce_finished(tx, &mut self.space)?;
        self.jobs.table.space_limits.save(tx)?;
        self.jobs.incidents.save(tx)?;
        self.jobs.accounting.save(&self.jobs.table, tx)?;
        if self.space.log.seal(tx)? {
            self.jobs.effects.push(Effect::Wake(Topic::Log..=Topic::Log));
        }
        self.wake_parked();
        Ok(())
    }

    /// Wakes the parked requests that the jobs' effects ask for. Those for background tasks stay for the driver.
    fn wake_parked(&mut self) {
        self.jobs.effects.retain(|effect| match effect {
            Effect::Wake(topics) => {
                self.woken.extend(self.parking.wake(topics.clone()));
                false
            }
            Effect::Run(_) => true,
        });
    }
}
