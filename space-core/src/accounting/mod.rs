//! Charges attempts to their owner's fair share and their batch's budget, and learns run times from them.

mod shares;
mod usage_table;

pub use shares::{Shares, Turn};
pub use usage_table::{Risk, UsageTable};

use crate::error::Result;
use crate::estimates::{Estimates, Processor};
use crate::meters::Meters;
use crate::store::{Now, Tx};
use crate::table::{Batch, JobTable, Live, Run};
use crate::tuples::Rank;
use space_model::job::{Cause, JobResult};
use space_model::units;
use std::collections::BTreeSet;
use std::sync::Arc;
use usage_table::{End, Use};

pub struct Accounting {
    estimates: Estimates,
    shares: Shares,
    usage_table: UsageTable,
    meters: Arc<Meters>,
    /// Batches whose stored cost or utilisation is out of date.
    unsaved_headers: BTreeSet<u64>,
}

impl Accounting {
    pub fn load(tx: &Tx<'_>, meters: Arc<Meters>) -> Result<Self> {
        let (estimates, shares, usage_table) =
            (Estimates::load(tx)?, Shares::load(tx)?, UsageTable::load(tx)?);
        Ok(Self { estimates, shares, usage_table, meters, unsaved_headers: BTreeSet::new() })
    }

    pub fn estimates(&self) -> &Estimates {
        &self.estimates
    }

    pub fn shares(&self) -> &Shares {
        &self.shares
    }

    pub fn usage_table(&self) -> &UsageTable {
        &self.usage_table
    }

    pub fn meters(&self) -> &Meters {
        &self.meters
    }

    pub fn note_start(&mut self, table: &JobTable, rank: Rank) {
        if let Some(batch) = table.find_batch(rank) {
            self.shares.note_start(&batch.header.owner);
        }
    }

    /// Adds a job's running attempts to the budget and fair share in use, or removes them if `sign` is -1.
    pub fn count_runs(&mut self, table: &mut JobTable, rank: Rank, live: &Live, sign: i64) {
        for Run { charge, attempt, by, .. } in &live.runs {
            let Some(batch) = table.batches.at_mut(rank) else { return };
            if charge.pledge > 0.0 {
                batch.details.pledged += i128::from(sign) * (charge.pledge * 1e6).ceil() as i128;
            }
            // A job on its owner's own taker takes nothing from other users, so it does not count for fair share.
            if by.as_str() != batch.header.owner {
                let cores = sign * charge.weight().thousandths() as i64;
                self.shares.hold(&batch.header.owner, cores, attempt.taken, charge.expected);
            }
        }
    }

    /// Charges an attempt that has ended. If it is revived and ends again, only the additional time is charged.
    pub fn charge(&mut self, table: &mut JobTable, rank: Rank, run: &mut Run, result: &JobResult, now: Now) {
        let effort = table.effort(rank).map(|effort| effort.amount);
        let Some(batch) = table.batches.at_mut(rank) else { return };
        let end = match result.cause {
            // The job was only prefetched or queued. Had it started, its taker would soon have reported that.
            Some(Cause::Released | Cause::Cancelled | Cause::Superseded | Cause::Lost) if !run.started => {
                return;
            }
            Some(Cause::Released | Cause::Cancelled | Cause::Superseded) => End::Stopped,
            Some(cause) if cause.is_own() && batch.runtime_stats(rank).run_times.mean().is_none() => {
                End::FailedAnywhere
            }
            Some(Cause::Lost | Cause::Signal) => End::Interrupted(result.run_seconds.is_none()),
            Some(_) => End::Failed,
            None => End::Succeeded,
        };
        let all = result
            .run_seconds
            .map_or_else(|| run.elapsed(now), |seconds| units::seconds(seconds).as_secs_f64());
        let (paid, charge) = (run.charge.paid.replace(all), &run.charge);
        let seconds = all - paid.unwrap_or(0.0);
        let used = Use {
            seconds,
            core_seconds: seconds * charge.cores().as_f64(),
            cost: seconds * charge.rate,
            is_new: paid.is_none(),
            end,
        };
        if used.is_new {
            self.meters.note_attempt(result.cause, all);
        }
        self.usage_table.add(&batch.header.owner, charge.site(&run.attempt.taker), &used, now.wall);
        if run.by.as_str() != batch.header.owner {
            self.shares.charge(&batch.header.owner, seconds.max(0.0) * charge.weight().as_f64(), now.wall);
        }
        if let Some(((_, limit), peak)) =
            charge.learned_memory().zip(result.peak_memory).filter(|_| result.cause.is_none())
        {
            batch.runtime_stats_mut(rank).peaks.note(peak, limit, effort);
            table.ready.changed = true;
        }
        if charge.booking.as_ref().is_some_and(|booking| batch.header.utilisation.note(booking, result)) {
            self.unsaved_headers.insert(batch.id);
        }
        if charge.rate > 0.0 {
            batch.header.rare.cost += used.cost;
            self.unsaved_headers.insert(batch.id);
            table.ready.changed |= charge.pledge > 0.0;
        }
    }

    /// `processes` is set for a job with a range of them.
    pub fn learn(
        &mut self,
        table: &mut JobTable,
        rank: Rank,
        (processor, processes): (Processor, Option<u64>),
        seconds: f64,
    ) {
        let effort = table.effort(rank);
        let Some(batch) = table.batches.at_mut(rank) else { return };
        let (seconds, amount) = (units::seconds(seconds).as_secs_f64(), effort.map(|effort| effort.amount));
        let stats = batch.runtime_stats_mut(rank);
        if let Some((other, its_seconds, its_amount)) = &stats.latest_run {
            // A larger job must not make its processor look slow.
            let ratio = stats.mean_for(amount).zip(stats.mean_for(*its_amount)).map(|(own, its)| own / its);
            let scaled = its_seconds * ratio.filter(|ratio| ratio.is_normal()).unwrap_or(1.0);
            self.estimates.compare([(&processor, seconds), (other, scaled)]);
        }
        self.estimates.learn(&stats.task, &processor, (effort, processes), seconds);
        let speed = self.estimates.speed(&processor);
        stats.run_times.note(seconds, speed);
        if let Some(amount) = amount {
            stats.by_size.get_or_insert_default().note(amount, seconds * speed);
        }
        stats.latest_run = Some((processor, seconds, amount));
    }

    /// Stores this round's costs, estimates, shares and usage, in one write for all its attempts.
    pub fn save(&mut self, table: &JobTable, tx: &mut Tx<'_>) -> Result<()> {
        for batch in std::mem::take(&mut self.unsaved_headers).iter().filter_map(|id| table.batches.get(id)) {
            tx.put(Batch::key(batch.id), &batch.header)?;
        }
        self.estimates.save(tx)?;
        self.shares.save(tx)?;
        self.usage_table.save(tx)
    }
}
