//! Charges attempts to their owner's fair share and their batch's budget, and learns run times from them.

use crate::error::Result;
use crate::jobs::Jobs;
use crate::jobs::batch::Batch;
use crate::jobs::ready::QueueKey;
use crate::jobs::records::{Live, Run, is_default};
use crate::jobs::takers::Taker;
use crate::schedule::{End, Turn, Use};
use crate::space::{Holder, Rank};
use crate::store::{Now, Tx};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use space_model::job::{Attempt, Cause, JobResult};
use space_model::spec::{JobSpec, Needs};
use space_model::units;

/// The seconds first charged for an attempt of unknown length. Without this, one user would get all of an idle taker.
const UNKNOWN: f64 = 60.0;
const MOST_CORES: u64 = 1 << 30;

/// The accounting data of an attempt, such as its cores and price.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Charge {
    /// The number of cores minus one.
    more_cores: u64,
    /// The price of one second on all its cores.
    rate: f64,
    /// The part of its batch's budget that is set aside for it.
    pub pledge: f64,
    /// The name of its site. None if the taker is its own site.
    site: Option<Box<str>>,
    /// When it left its site's queue.
    pub since: Option<Timestamp>,
    /// The seconds that were charged when its lease lapsed.
    paid: Option<f64>,
    #[serde(skip)]
    expected: f64,
    /// It waits in a batch system's queue until it is reported as started.
    #[serde(skip_serializing_if = "is_default")]
    pub is_queued: bool,
    /// Its taker has not reported since the server started, and may have died at the same time as the server.
    #[serde(skip)]
    pub is_unheard: bool,
}

impl Charge {
    pub fn is_plain(&self) -> bool {
        *self == Self { expected: self.expected, is_unheard: self.is_unheard, ..Self::default() }
    }

    pub fn for_plain_take(spec: &JobSpec) -> Self {
        let more_cores = u64::from(spec.cpus.unwrap_or(1)).clamp(1, MOST_CORES) - 1;
        Self { more_cores, expected: UNKNOWN, ..Self::default() }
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

impl Taker {
    /// The price of one second of a job with these requirements.
    pub fn rate(&self, needs: &Needs) -> f64 {
        self.offer.as_ref().map_or(0.0, |offer| offer.price * needs.cores(offer) as f64 / 3600.0)
    }
}

impl Jobs {
    pub(in crate::jobs) fn weight(&self, owner: &str) -> f64 {
        self.quotas.of(owner).weight.unwrap_or(1).max(1) as f64
    }

    pub(in crate::jobs) fn turn(&self, owner: &str, now: Now) -> Turn {
        if self.policy.shares() {
            self.shares.turn(owner, self.weight(owner), now.wall)
        } else {
            Turn::default()
        }
    }

    pub(super) fn note_turn(&mut self, rank: Rank) {
        if let Some(batch) = self.batches.at_mut(rank) {
            self.shares.note_start(&batch.header.owner);
        }
    }

    pub(super) fn new_charge(&self, taker: &Taker, queue: &QueueKey, rank: Rank, now: Now) -> Option<Charge> {
        let (offer, batch, needs) = (taker.offer.as_ref()?, self.find_batch(rank)?, &queue.needs);
        Some(Charge {
            more_cores: needs.cores(offer).clamp(1, MOST_CORES) - 1,
            rate: taker.rate(needs),
            pledge: self.check_goal(taker, batch, rank, needs, now).unwrap_or(0.0),
            site: offer
                .site
                .as_deref()
                .map(|site| site[..site.floor_char_boundary(space_model::limits::NAME_BYTES)].into()),
            expected: self
                .estimate(taker, batch.runtime_stats(rank), needs.time)
                .map_or(UNKNOWN, |estimate| estimate.mean),
            is_queued: taker.has_queue(),
            ..Charge::default()
        })
    }

    /// Adds a job's running attempts to the budget and fair share in use, or removes them if `sign` is -1.
    pub(super) fn count_runs(&mut self, rank: Rank, live: &Live, sign: i64) {
        for Run { charge, attempt, by, .. } in &live.runs {
            let Some(batch) = self.batches.at_mut(rank) else { return };
            batch.pledged += i128::from(sign) * (charge.pledge * 1e6).ceil() as i128;
            // A job on its owner's own taker takes nothing from other users, so it does not count for fair share.
            if by.as_str() != batch.header.owner {
                let cores = sign * (charge.more_cores + 1) as i64;
                self.shares.hold(&batch.header.owner, cores, attempt.taken, charge.expected);
            }
        }
    }

    /// Charges an attempt that has ended. If it is revived and ends again, only the additional time is charged.
    pub(in crate::jobs) fn charge(&mut self, rank: Rank, run: &mut Run, result: &JobResult, now: Now) {
        let Some(batch) = self.batches.at_mut(rank) else { return };
        let end = match result.cause {
            // The job was only prefetched or queued. Had it started, its taker would soon have reported that.
            Some(Cause::Released | Cause::Cancelled | Cause::Superseded | Cause::Lost) if !run.started => {
                return;
            }
            Some(Cause::Released | Cause::Cancelled | Cause::Superseded) => End::Stopped,
            Some(cause) if cause.is_own() && batch.runtime_stats(rank).run_times.mean().is_none() => {
                End::FailedAnywhere
            }
            Some(_) => End::Failed,
            None => End::Succeeded,
        };
        let all = result
            .run_seconds
            .map_or_else(|| run.elapsed(now), |seconds| units::seconds(seconds).as_secs_f64());
        let (paid, charge) = (run.charge.paid.replace(all), &run.charge);
        let seconds = all - paid.unwrap_or(0.0);
        let used = Use {
            core_seconds: seconds * (charge.more_cores + 1) as f64,
            cost: seconds * charge.rate,
            is_new: paid.is_none(),
            end,
        };
        if used.is_new {
            self.meters.note_attempt(result.cause, all);
        }
        self.usage_table.add(&batch.header.owner, charge.site(&run.attempt.taker), &used, now.wall);
        if run.by.as_str() != batch.header.owner {
            self.shares.charge(&batch.header.owner, used.core_seconds.max(0.0), now.wall);
        }
        if charge.rate > 0.0 {
            batch.header.cost += used.cost;
            self.unsaved_costs.insert(batch.id);
            self.ready.changed |= charge.pledge > 0.0;
        }
    }

    pub(super) fn learn(&mut self, rank: Rank, holder: Option<Holder>, seconds: f64) {
        let Some(batch) = self.batches.at_mut(rank) else { return };
        let taker = holder.and_then(|holder| self.takers.all.get(&holder));
        let (processor, seconds) = (
            taker.map(|taker| taker.processor.clone()).unwrap_or_default(),
            units::seconds(seconds).as_secs_f64(),
        );
        let (id, runtime_stats) = (batch.id, batch.runtime_stats_mut(rank));
        if let Some((other, its)) = &runtime_stats.latest_run {
            self.estimates.compare([(&processor, seconds), (other, *its)]);
        }
        self.estimates.learn(&runtime_stats.task, &processor, seconds);
        runtime_stats.run_times.note(seconds, self.estimates.speed(&processor));
        runtime_stats.latest_run = Some((processor, seconds));
        self.note_run_time(id, rank);
    }

    /// Stores this round's costs, estimates, shares and usage, in one write for all its attempts.
    pub fn save_accounting(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        for batch in std::mem::take(&mut self.unsaved_costs).iter().filter_map(|id| self.batches.get(id)) {
            tx.put(Batch::key(batch.id), &batch.header)?;
        }
        self.estimates.save(tx)?;
        self.shares.save(tx)?;
        self.usage_table.save(tx)
    }
}
