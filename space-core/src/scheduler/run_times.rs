//! Estimates the run time of one job, or of the jobs of a batch that are still waiting, allowing for their sizes.

use super::Scheduler;
use crate::estimates::{Basis, Effort, Estimate};
use crate::table::RuntimeStats;
use crate::takers::Taker;
use crate::tuples::{Holder, Rank};
use space_model::job::Status;
use space_model::spec::JobSpec;
use space_model::units;
use space_model::wire::Width;
use std::time::Duration;

impl Scheduler<'_> {
    pub(super) fn estimate_for(
        &self,
        taker: &Taker,
        (kind, effort): (&RuntimeStats, Option<Effort>),
        limit: Option<Duration>,
    ) -> Option<Estimate> {
        let (estimates, has_run) = (self.accounting.estimates(), kind.run_times.mean().is_some());
        let by_size = |effort: Effort| match &kind.by_size {
            Some(fit) => {
                Estimate::by_size(fit, effort.amount, estimates.speed(&taker.processor), Basis::Batch)
            }
            None => estimates.expect_by_size(&kind.task, effort, &taker.processor),
        };
        let learned = (kind.declared_seconds.filter(|_| !has_run).map(Estimate::declared))
            .or_else(|| by_size(effort?))
            .or_else(|| estimates.expect(&kind.run_times, &kind.task, &taker.processor));
        let Some(limit) = limit.map(|limit| limit.as_secs_f64()) else { return learned };
        let of_its_kind = learned.filter(|estimate| estimate.basis < Basis::Limit);
        Some(of_its_kind.map_or(Estimate::of_limit(limit), |estimate| estimate.within(limit)))
    }

    /// How long a job with this time limit would take on a taker.
    pub(super) fn estimate(&self, taker: &Taker, rank: Rank, limit: Option<Duration>) -> Option<Estimate> {
        self.estimate_for(taker, (self.table.runtime_stats(rank)?, self.table.effort(rank)), limit)
    }

    /// Like `estimate`, for cases where too low a guess does harm. It prefers the time limit to anything but the
    /// batch's own runs.
    pub(super) fn cautious_estimate(
        &self,
        taker: &Taker,
        rank: Rank,
        limit: Option<Duration>,
    ) -> Option<Estimate> {
        let estimate = self.estimate(taker, rank, limit)?;
        let limit = limit.filter(|_| estimate.basis != Basis::Batch);
        Some(limit.map_or(estimate, |limit| Estimate::of_limit(limit.as_secs_f64())))
    }

    /// For each size among the waiting jobs of this one's batch or step, the largest first: their number and their estimate.
    fn estimates_by_size(
        &self,
        taker: &Taker,
        rank: Rank,
        limit: Option<Duration>,
    ) -> impl Iterator<Item = (f64, Estimate)> {
        let known = self.table.runtime_stats(rank).zip(self.table.effort(rank));
        let group = self.table.sized_jobs(rank).filter(|group| group.classes().len() > 1);
        group.into_iter().flat_map(|group| group.classes()).filter_map(move |(amount, ranks)| {
            let count = ranks.intersection_len(self.table.sets.with(Status::New));
            let (kind, effort) = known.filter(|_| count > 0)?;
            Some((count as f64, self.estimate_for(taker, (kind, Some(Effort { amount, ..effort })), limit)?))
        })
    }

    /// The mean over the waiting jobs of this one's batch or step.
    pub(super) fn mean_estimate(
        &self,
        taker: &Taker,
        rank: Rank,
        limit: Option<Duration>,
    ) -> Option<Estimate> {
        let mean = self.estimates_by_size(taker, rank, limit).reduce(|(count, all), (more, next)| {
            let blend = |all: f64, next: f64| (all * count + next * more) / (count + more);
            (
                count + more,
                Estimate { mean: blend(all.mean, next.mean), spread: blend(all.spread, next.spread), ..all },
            )
        });
        mean.map(|(_, estimate)| estimate).or_else(|| self.estimate(taker, rank, limit))
    }

    pub(super) fn longest_estimate(
        &self,
        taker: &Taker,
        rank: Rank,
        limit: Option<Duration>,
    ) -> Option<Estimate> {
        let longest = self.estimates_by_size(taker, rank, limit).next();
        longest.map(|(_, estimate)| estimate).or_else(|| self.estimate(taker, rank, limit))
    }

    /// What a batch system's taker or a pilot is told of a job's run time: a bound, and the time at each known width.
    pub fn expectations(&self, holder: Holder, rank: Rank, spec: &JobSpec) -> (Option<f64>, Vec<Width>) {
        let is_at_cluster = |taker: &&Taker| taker.has_queue() || taker.site() != taker.name;
        let Some(taker) = self.takers.get(holder).filter(is_at_cluster) else { return (None, Vec::new()) };
        let estimate = self.estimate(taker, rank, spec.requires.time_seconds.map(units::seconds));
        let has_range =
            spec.requires.parallel.as_ref().is_some_and(|parallel| parallel.max_processes.is_some());
        let widths = self.table.runtime_stats(rank).filter(|_| has_range).map(|kind| {
            self.accounting.estimates().widths(&kind.task, self.table.effort(rank), &taker.processor)
        });
        (
            estimate.filter(|estimate| estimate.basis < Basis::Limit).map(|estimate| estimate.upper()),
            widths.unwrap_or_default(),
        )
    }
}
