//! What an attempt counts for in its owner's share and its batch's budget, and what is learned from its end.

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

/// What an attempt of unknown length counts for at first. Without it, one user would get all of an idle taker.
const UNKNOWN: f64 = 60.0;
const MOST_CORES: u64 = 1 << 30;

/// The terms that an attempt was started on.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Charge {
    /// Beside the first.
    more_cores: u64,
    /// For a second of all its cores.
    rate: f64,
    /// What is set aside for it of its batch's budget.
    pub pledge: f64,
    /// Set unless that is its taker.
    site: Option<Box<str>>,
    /// When it left its site's queue.
    pub since: Option<Timestamp>,
    /// The seconds that were charged when its lease lapsed.
    paid: Option<f64>,
    #[serde(skip)]
    expected: f64,
    /// It waits in a queue until it has started.
    #[serde(skip_serializing_if = "is_default")]
    pub is_queued: bool,
    /// Its taker has not been heard since the server started, and may have died with it.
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

    /// Copies into an attempt's story where it runs, and on how many cores.
    pub fn tell(&self, attempt: &mut Attempt) {
        attempt.site = self.site.as_deref().map(String::from);
        attempt.cpus = (self.more_cores > 0).then_some(self.more_cores + 1);
    }

    pub fn site<'a>(&'a self, taker: &'a str) -> &'a str {
        self.site.as_deref().unwrap_or(taker)
    }
}

impl Run {
    /// The seconds that it has had its cores.
    pub fn elapsed(&self, now: Now) -> f64 {
        let seconds =
            now.wall.duration_since(self.charge.since.unwrap_or(self.attempt.taken)).as_secs_f64().max(0.0);
        match self.charge {
            Charge { is_queued: true, .. } if !self.started => 0.0,
            Charge { is_unheard: true, .. } => seconds.min(now.monotonic.as_secs_f64()),
            _ => seconds,
        }
    }

    /// What it has cost beyond its pledge.
    pub fn overrun(&self, now: Now) -> f64 {
        (self.charge.rate * self.elapsed(now) - self.charge.pledge).max(0.0)
    }
}

impl Taker {
    /// What a second of such a job costs.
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

    pub(super) fn quote(&self, taker: &Taker, queue: &QueueKey, rank: Rank, now: Now) -> Option<Charge> {
        let (offer, batch, needs) = (taker.offer.as_ref()?, self.find_batch(rank)?, &queue.needs);
        Some(Charge {
            more_cores: needs.cores(offer).clamp(1, MOST_CORES) - 1,
            rate: taker.rate(needs),
            pledge: self.afford(taker, batch, rank, needs, now).unwrap_or(0.0),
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

    /// Counts a job's attempts as under way, or with the sign -1 no longer.
    pub(super) fn count_runs(&mut self, rank: Rank, live: &Live, sign: i64) {
        for Run { charge, attempt, by, .. } in &live.runs {
            let Some(batch) = self.batches.at_mut(rank) else { return };
            batch.pledged += i128::from(sign) * (charge.pledge * 1e6).ceil() as i128;
            // A user's own takers take nothing from the others.
            if by.as_str() != batch.header.owner {
                let cores = sign * (charge.more_cores + 1) as i64;
                self.shares.hold(&batch.header.owner, cores, attempt.taken, charge.expected);
            }
        }
    }

    /// Books an attempt that has ended. One that is revived is booked again, for the rest.
    pub(in crate::jobs) fn charge(&mut self, rank: Rank, run: &mut Run, result: &JobResult, now: Now) {
        let Some(batch) = self.batches.at_mut(rank) else { return };
        let end = match result.cause {
            // It was only prefetched or queued, since a taker soon tells of each job that it starts.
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
        let (id, runtime_stats) = (batch.id, batch.experience_mut(rank));
        if let Some((other, its)) = &runtime_stats.latest_run {
            self.estimates.compare([(&processor, seconds), (other, *its)]);
        }
        self.estimates.learn(&runtime_stats.task, &processor, seconds);
        runtime_stats.run_times.note(seconds, self.estimates.speed(&processor));
        runtime_stats.latest_run = Some((processor, seconds));
        self.note_run_time(id, rank);
    }

    /// Stores what the round has booked and learned, once for all its attempts.
    pub fn save_books(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        for batch in std::mem::take(&mut self.unsaved_costs).iter().filter_map(|id| self.batches.get(id)) {
            tx.put(Batch::key(batch.id), &batch.header)?;
        }
        self.estimates.save(tx)?;
        self.shares.save(tx)?;
        self.usage_table.save(tx)
    }
}
