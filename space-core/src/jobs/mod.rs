//! Joins the parts that make up the jobs of a space, and carries out the changes that concern several of them.
//!
//! Each part owns its state, and is lent the one [`JobTable`]. `intake` publishes a batch, `workflow` tracks its dependencies,
//! `scheduler` picks one of the `takers` for each job, and `attempts` follows the job to its result. `accounting` charges for it,
//! `history` reports on it, and `retention` removes it.

mod append;
mod audit;
mod dispatch;
mod exchange;
mod goals;
mod hold;
mod kept;
mod load;
mod lookups;
mod measure;
mod purge;
mod remake;
mod rerun;
mod salvage;
mod status;
mod steps;
mod summaries;

pub use crate::effect::Topic;
pub use crate::history::{Failure, PendingWebhook, Wanted};
pub use crate::intake::Upload;
pub use crate::table::{Filter, JobView, Order, PreparedPage, ResultPage};
pub use crate::timeouts::Timeouts;
pub use crate::workflow::{IoKind, IoResult, IoTask};
pub use append::Append;
pub use dispatch::Walk;
pub use exchange::ReportOutcome;
pub use kept::Whereabouts;
pub use salvage::{fail_jobs_without_outputs, repair_batches};
pub use status::BatchFilter;

use crate::accounting::Accounting;
use crate::attempts::Attempts;
use crate::caller::Caller;
use crate::effect::Effect;
use crate::error::Result;
use crate::history::{Digests, Trends, WebhookOutbox};
use crate::incidents::Incidents;
use crate::intake::{Drafts, Streams};
use crate::retention::Retention;
use crate::reuse::Reuse;
use crate::scheduler::Policy;
use crate::scheduler::{Plans, Scheduler};
use crate::store::Tx;
use crate::table::{JobTable, run};
use crate::takers::Takers;
use crate::tuples::{Rank, Space};
use crate::workflow::Reviews;
use std::time::Duration;

/// The most timers and expired batches that one round handles.
const PER_ROUND: usize = 256;

pub struct Jobs {
    pub table: JobTable,
    pub takers: Takers,
    pub drafts: Drafts,
    pub accounting: Accounting,
    pub incidents: Incidents,
    pub trends: Trends,
    pub digests: Digests,
    pub webhook_outbox: WebhookOutbox,
    streams: Streams,
    plans: Plans,
    reviews: Reviews,
    retention: Retention,
    reuse: Reuse,
    measurer: measure::Measurer,
    /// What this round has asked for so far.
    pub effects: Vec<Effect>,
}

impl Jobs {
    pub fn scheduler(&self) -> Scheduler<'_> {
        Scheduler {
            table: &self.table,
            takers: &self.takers,
            accounting: &self.accounting,
            plans: &self.plans,
            outages: &self.incidents.outages,
        }
    }

    pub fn attempts<'a, 't>(&'a mut self, tx: &'a mut Tx<'t>, space: &'a mut Space) -> Attempts<'a, 't> {
        let Self {
            table,
            takers,
            accounting,
            incidents,
            plans,
            reviews,
            retention,
            digests,
            webhook_outbox,
            effects,
            ..
        } = self;
        Attempts {
            tx,
            space,
            table,
            takers,
            accounting,
            incidents,
            plans,
            reviews,
            retention,
            digests,
            webhook_outbox,
            effects,
        }
    }

    /// When [`Self::tick`] next has something to do.
    pub fn next_tick(&self) -> Option<Duration> {
        let timers = [
            self.table.timers.first().copied(),
            self.retention.next_due(),
            self.plans.next_due(),
            self.streams.next_due(),
        ];
        let timers = timers.into_iter().flatten().map(|(due, _)| due);
        let is_idle = self.retention.is_cleanup_done()
            && self.reviews.is_idle()
            && self.table.sizes.unmeasured.is_empty()
            && !self.table.kept.is_review_due;
        timers
            .chain(self.drafts.next_deadline())
            .chain(self.table.kept.next_deadline())
            .chain(self.incidents.outages.next_due().map(|(due, _)| due))
            .chain((!is_idle).then_some(Duration::ZERO))
            .min()
    }

    /// Does the work that is due, such as timers, retention and cleanup. It must run before anything else in its
    /// round changes a job.
    pub fn tick(&mut self, tx: &mut Tx<'_>, space: &mut Space) -> Result<()> {
        self.trends.record(&self.table, &self.accounting, tx, &space.log)?;
        self.retention.clean_up(&mut self.table, tx, &mut self.effects)?;
        self.reviews.begin_round();
        self.measurer = Default::default();
        self.table.kept.check_deadlines(tx.now.monotonic);
        if let Some(batch) = self.drafts.remove_stale(tx.now) {
            self.retention.erase(&mut self.table, tx, batch)?;
        }
        self.review_plans(tx);
        let now = tx.now.monotonic;
        let due = |next: Option<(Duration, u64)>| next.filter(|(due, _)| *due <= now).map(|(_, which)| which);
        for _ in 0..PER_ROUND {
            if let Some(rank) = due(self.table.timers.first().copied()) {
                self.attempts(tx, space).wake(rank)?;
            } else if let Some((_, owner)) = self.incidents.outages.next_due().filter(|(due, _)| *due <= now)
            {
                let owner = owner.to_owned();
                self.attempts(tx, space).review_hold(&owner);
            } else if let Some(batch) = due(self.retention.next_due()) {
                self.expire(tx, space, batch)?;
            } else if let Some(batch) = due(self.streams.next_due()) {
                self.close_abandoned(tx, space, batch)?;
            } else {
                break;
            }
        }
        Ok(())
    }

    /// Accepts the next part of a batch. Returns the batch's id, and its first rank once it is published. `room`
    /// is the result of the check for storage space. Its error applies only if the part has new pages.
    pub fn submit(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        caller: &Caller,
        upload: Upload,
        room: Result<()>,
    ) -> Result<(u64, Option<Rank>)> {
        let is_held = upload.held;
        let (id, steps) = self.drafts.upload(&mut self.table, tx, space, caller, upload, room)?;
        if let Some(steps) = steps {
            self.reviews.build_graph(&mut self.table, self.accounting.estimates(), tx, id, steps)?;
            let ranks = run(self.table.batch(id)?.ranks());
            self.attempts(tx, space).announce_new_jobs(id, ranks)?;
            if is_held {
                self.hold(tx, space, &self.table.batch(id)?.whole(), true)?;
            }
            self.attempts(tx, space).count_finished(id, 0)?;
            self.renew_stream(id, tx.now);
            self.plan(id, tx);
        }
        Ok((id, self.table.batches.get(&id).map(|batch| batch.first_rank())))
    }

    /// Whether the records of all purged jobs have been deleted.
    pub fn is_cleanup_done(&self) -> bool {
        self.retention.is_cleanup_done()
    }

    /// Whether some changes of jobs have not reached their dependants yet.
    #[cfg(test)]
    pub fn is_following_up(&self) -> bool {
        !self.reviews.is_idle()
    }

    pub fn set_policy(&mut self, tx: &mut Tx<'_>, policy: &'static dyn Policy) -> Result<()> {
        self.table.ready.changed = true;
        self.plans.set_policy(tx, policy)
    }

    /// Gives up an unfinished upload.
    pub fn abandon(&mut self, tx: &mut Tx<'_>, owner: &str, id: u64) -> Result<()> {
        let batch = self.drafts.remove(owner, id)?;
        self.retention.erase(&mut self.table, tx, batch)
    }
}
