//! Requeues jobs that fail in an outage, and ends the hold on their batches. `incidents/outages.rs` explains streaks.

use super::Attempts;
use super::verdict::{SITE_RETRIES, add};
use crate::error::Result;
use crate::incidents::{ErrorText, Streak};
use crate::table::{Live, Run};
use crate::tuples::{Holder, Rank};
use space_model::job::{Cause, JobResult};
use space_model::spec::JobSpec;
use space_model::text::counted;
use space_model::units::format_duration;
use space_model::wire::IncidentCause;
use std::collections::BTreeSet;
use std::time::Duration;

/// A hold lasts this many times as long as its batch has existed, so that a short run is not held for long.
const HOLD_PER_AGE: u32 = 4;
/// The longest hold, in leases. The shortest is a third of one.
const HOLD_LEASES: u32 = 40;
/// A job that may have met an outage waits this long, so that other jobs show whether there is one.
const PAUSE: Duration = Duration::from_secs(1);
/// The most jobs that are searched for one that does well, and the most takers that are counted.
const EXAMINED: usize = 1024;

/// False if the job's owner has ruled out a retry after this failure.
fn may_run_again(spec: &JobSpec, result: &JobResult) -> bool {
    let codes = &spec.recovery.retry_on;
    result
        .status()
        .is_none_or(|code| spec.recovery.retries != Some(0) && (codes.is_empty() || codes.contains(&code)))
}

impl Attempts<'_, '_> {
    /// The node of an attempt that has started during a streak, and has run far longer than the failed ones.
    fn witness(&self, streak: &Streak) -> Option<String> {
        let jobs = streak.groups.iter().flat_map(|group| self.table.live.range(group.clone())).take(EXAMINED);
        let outlasting = jobs.filter(|(_, live)| {
            live.timing.began > streak.since && live.timing.began + streak.patience() < self.tx.now.monotonic
        });
        let runs = outlasting.flat_map(|(rank, live)| live.runs.iter().map(move |run| (*rank, run)));
        // The wait in a batch system's queue does not count.
        let mut running =
            runs.filter(|(_, run)| run.started && run.elapsed(self.tx.now) > streak.patience().as_secs_f64());
        running.find_map(|(rank, run)| {
            let holder = self.space.leases.holder(crate::tuples::Token { rank, secret: run.secret })?;
            Some(self.takers.get(holder)?.node().into())
        })
    }

    /// Takes a streak's failures off the takers' records, so that none is set aside for them.
    fn acquit(&mut self, owner: &str, streak: &Streak) {
        self.takers.acquit(owner, &streak.nodes);
        for first in streak.groups.iter().map(|group| *group.start()) {
            self.table
                .batches
                .at_mut(first)
                .into_iter()
                .for_each(|batch| batch.runtime_stats_mut(first).blame.acquit());
        }
    }

    /// Ends a streak, since a job has done well on this node.
    fn end_streak(&mut self, owner: &str, streak: Streak, node: &str) {
        self.table.ready.changed |= streak.hold.is_some();
        let Some(id) = streak.incident else { return };
        if !streak.is_everywhere && !streak.nodes.contains(node) {
            // The nodes that have failed may be broken, which the jobs' next attempts will show.
            return drop(self.incidents.remove(owner, |record| record.shown.id == id));
        }
        self.acquit(owner, &streak);
        if let Some(record) = self.incidents.find(owner, |record| record.shown.id == id) {
            if std::mem::take(&mut record.shown.open) {
                let time = format_duration(self.tx.now.monotonic.saturating_sub(streak.since));
                record.shown.action = format!("jobs were held back for {time}, until one did well on {node}");
            }
            record.jobs = (streak.jobs, 0);
        }
    }

    pub(super) fn note_success_in_outage(&mut self, holder: Holder, rank: Rank, live: &Live) {
        let Some(owner) = self.table.owner(rank).filter(|owner| !self.incidents.outages.of(owner).is_empty())
        else {
            return;
        };
        let (owner, node) = (owner.to_owned(), self.takers.get(holder).map(|taker| taker.node().to_owned()));
        let is_refuted = |streak: &Streak| streak.covers(rank) && streak.since <= live.timing.began;
        while let Some(streak) = self.incidents.outages.take(&owner, is_refuted) {
            self.end_streak(&owner, streak, node.as_deref().unwrap_or_default());
        }
    }

    /// Looks at a hold of this owner that is due: it ends, or allows a probe.
    pub fn review_hold(&mut self, owner: &str) {
        let now = self.tx.now.monotonic;
        let Some(mut streak) =
            self.incidents.outages.take(owner, |streak| streak.due().is_some_and(|due| due <= now))
        else {
            return;
        };
        if let Some(node) = self.witness(&streak) {
            return self.end_streak(owner, streak, &node);
        }
        let is_over = streak
            .groups
            .iter()
            .all(|group| self.table.unfinished(&crate::table::run(group.clone())).is_empty());
        if streak.hold.take_if(|hold| hold.until <= now || is_over).is_some() {
            streak.is_spent = true;
            if let Some(record) =
                self.incidents.find(owner, |record| Some(record.shown.id) == streak.incident)
            {
                let time = format_duration(now.saturating_sub(streak.since));
                record.shown.action = format!(
                    "jobs were held back for {time} in vain; `space retry` runs those that have failed since"
                );
                record.shown.open = false;
            }
        }
        streak.renew_probe(now);
        self.table.ready.changed = true;
        self.incidents.outages.put(owner, streak);
    }

    /// Adds a failure to its streak. If that is reason to run the job again, it returns the pause before that, and whether the
    /// taker is known to be blameless.
    pub(super) fn note_failure_in_outage(
        &mut self,
        (rank, live): (Rank, &mut Live),
        (holder, run): (Holder, &Run),
        (spec, error): (&JobSpec, &ErrorText),
        result: &mut JobResult,
    ) -> Result<Option<(Duration, bool)>> {
        let may_be_outage =
            matches!(result.cause, Some(Cause::Exit | Cause::Signal | Cause::Start | Cause::Staging))
                && result.exception.is_none()
                && (error.is_external || error.is_specific);
        let Some(taker) = self.takers.get(holder).filter(|_| may_be_outage) else { return Ok(None) };
        let (batch, now, lease) = (self.table.batch_of(rank)?, self.tx.now, self.takers.terms().lease);
        let (owner, stats, node) =
            (batch.header.owner.clone(), batch.runtime_stats(rank), taker.node().to_owned());
        let is_same = |streak: &Streak| streak.likeness == error.likeness;
        // A batch that has never succeeded more likely has a wrong address in it.
        if stats.run_times.mean().is_none()
            && !self
                .incidents
                .outages
                .of(&owner)
                .iter()
                .any(|streak| is_same(streak) && streak.hold.is_some())
        {
            return Ok(None);
        }
        let (id, group, task, job) =
            (batch.id, batch.similar_jobs(rank), stats.task.clone(), batch.job_id(rank));
        let (unlikely, site) = (stats.blame.unlikely_streak(), taker.site().to_owned());
        let age = now.wall.duration_since(batch.header.created).unsigned_abs();
        let earlier = self.incidents.outages.take(&owner, is_same);
        let mut earlier = earlier
            .filter(|streak| streak.hold.is_some() || now.monotonic < streak.latest + HOLD_LEASES * lease);
        if let Some(node) =
            earlier.as_ref().filter(|streak| streak.hold.is_none()).and_then(|streak| self.witness(streak))
        {
            earlier.take().into_iter().for_each(|streak| self.end_streak(&owner, streak, &node));
        }
        let mut streak = earlier.unwrap_or_else(|| Streak {
            likeness: error.likeness.clone(),
            error: error.line.clone(),
            since: now.monotonic,
            ..Streak::default()
        });
        let (is_new, allowed) =
            (streak.jobs.insert(rank), spec.recovery.site_retries.unwrap_or(SITE_RETRIES));
        streak.new_jobs += u64::from(is_new && live.course.rechecks < 2);
        (streak.failures, streak.latest) = (streak.failures + 1, now.monotonic);
        streak.longest = streak.longest.max(space_model::units::seconds(run.elapsed(now)));
        streak.add_group(group);
        streak.tasks.insert(task);
        streak.sites.insert(site);
        let is_new_node = streak.nodes.insert(node);
        // Any other error could as well come from a stretch of bad inputs, unless it hits different programs.
        let is_shared = error.is_external || streak.tasks.len() > 1;
        let begins = is_shared && streak.hold.is_none() && !streak.is_spent && streak.new_jobs >= unlikely;
        if begins {
            streak.begin_hold(
                now.monotonic,
                age.saturating_mul(HOLD_PER_AGE).clamp(lease / 3, HOLD_LEASES * lease),
            );
        }
        if streak.hold.is_some() && !streak.is_everywhere && (begins || is_new_node) {
            let needs = spec.needs();
            let fitting = self.takers.iter().filter(|taker| taker.takes(&owner, &needs, now)).take(EXAMINED);
            let (nodes, sites): (BTreeSet<_>, BTreeSet<_>) =
                fitting.map(|taker| (taker.node(), taker.site())).unzip();
            streak.is_everywhere =
                2 * streak.nodes.len() > nodes.len() && streak.sites.len() >= sites.len().min(2);
            if streak.is_everywhere {
                self.acquit(&owner, &streak);
            }
        }
        if streak.hold.is_some() || streak.incident.is_some() {
            let known = streak.incident;
            let record = self.incidents.entry(
                (&owner, IncidentCause::Outage, &error.likeness),
                |record| Some(record.shown.id) == known,
                now.wall,
            );
            record.add(Some(id), &run.attempt.taker, now.wall);
            record.shown.job.get_or_insert(job);
            record.shown.subject = counted(streak.nodes.len() as u64, "node");
            (record.shown.count, record.shown.error) = (streak.failures, Some(streak.error.clone()));
            if begins {
                record.shown.began =
                    now.wall.saturating_sub(now.monotonic - streak.since).unwrap_or(now.wall);
                record.shown.action = "jobs are held back, and one is tried now and then".into();
                record.shown.open = true;
            }
            streak.incident = Some(record.shown.id);
        }
        let (is_held, is_blameless) = (streak.hold.is_some(), streak.is_everywhere);
        let has_started = run.started || result.status().is_some();
        let is_free_probe = is_held && !is_new && spec.recovery.site_retries.is_none();
        let runs_again = is_shared
            && !streak.is_spent
            && !(spec.recovery.at_most_once && has_started)
            && may_run_again(spec, result)
&& (live.course.rechecks < allowed || is_free_probe)
            // A failure to stage has retries of its own.
            && (is_held || result.cause.is_some_and(Cause::is_own));
        self.incidents.outages.put(&owner, streak);
        if !runs_again {
            return Ok(None);
        }
        live.course.rechecks += u32::from(!is_free_probe);
        live.course.note_taker(&run.attempt.taker, !is_blameless);
        add(result, "that may be an outage, so it runs again");
        Ok(Some((if is_held { Duration::ZERO } else { PAUSE }, is_blameless)))
    }
}
