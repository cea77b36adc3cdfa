//! Chooses the job that a taker gets next.

use super::Scheduler;
use super::forecast::SHORTEST;
use crate::accounting::Turn;
use crate::store::Now;
use crate::table::{Batch, Condition, QueueKey, within};
use crate::takers::{Held, Taker};
use crate::tuples::{Rank, Ranks, priority_of};
use smallvec::SmallVec;
use space_model::job::Outcome;
use space_model::spec::{Amounts, Offer};
use space_model::units;
use std::cell::LazyCell;
use std::ops::RangeInclusive;
use std::time::Duration;

/// The amount of work that is prefetched for each core. It covers many round trips to the server.
const PREFETCH: Duration = Duration::from_millis(80);

/// Longer jobs are not prefetched, since they could wait at the taker until it gives them back.
const SHORT: Duration = Duration::from_millis(150);

/// The most jobs of a queue that are skipped for one taker, in addition to the number of jobs that it holds.
const PASSED_OVER: usize = 1024;

/// How strongly a job is kept from a taker that it fits.
#[derive(PartialEq)]
enum Rejection {
    /// Another taker is preferred, but this one gets the job if the queue has no other for it.
    Mild,
    Firm,
}

/// The first job of a queue that a taker may have.
struct Head<'q> {
    queue: &'q QueueKey,
    rank: Rank,
    preference: Option<usize>,
    turn: Turn,
    has_room: bool,
}

pub enum Choice<'q> {
    Start(&'q QueueKey, Rank),
    Reserve(&'q QueueKey, Rank),
    /// The taker's next job is left to a better taker, which is about to get it.
    Defer,
}

impl Scheduler<'_> {
    /// Whether a taker fits a job and wants it, and the job's goal allows that.
    pub fn would_take(&self, taker: &Taker, queue: &QueueKey, rank: Rank, now: Now) -> bool {
        taker.takes(&queue.owner, &queue.needs, now)
            && self.preference(taker, rank).is_some()
            && self
                .table
                .find_batch(rank)
                .is_some_and(|batch| self.check_goal(taker, batch, rank, &queue.needs, now).is_ok())
    }

    /// After a quarantine a taker gets one job as a probe, and further ones only as its probes keep running.
    fn awaits_probe(&self, taker: &Taker, owner: &str, now: Now) -> bool {
        let Some(aside) = taker.aside.get(owner).filter(|aside| aside.times > 0) else { return false };
        let own = taker.held.keys().filter(|token| self.table.owner(token.rank) == Some(owner));
        let starts = own.filter_map(|token| Some(self.table.live.get(&token.rank)?.timing.began));
        let is_recent = |began: &Duration| *began + self.takers.terms().lease / 4 > now.monotonic;
        let (recent, lasting): (Vec<_>, Vec<_>) =
            starts.filter(|began| *began >= aside.until).partition(is_recent);
        recent.len() > lasting.len()
    }

    fn rejection(&self, taker: &Taker, rank: Rank, queue: &QueueKey, now: Now) -> Option<Rejection> {
        // An undo must not begin while the attempt before it, or that one's own undo, still runs.
        if queue.needs.has_undo() && self.table.space_limits.ending_within(&(rank..=rank)).next().is_some() {
            return Some(Rejection::Firm);
        }
        let live = self.table.live.get(&rank)?;
        let runs_on = |taker: &Taker| live.runs.iter().any(|run| run.attempt.taker == taker.name);
        // Jobs that were lost together never share a taker on their last try. So only the job that kills its taker fails.
        let is_suspect = |rank| self.table.live.get(&rank).is_some_and(|live| live.course.last_chance);
        if runs_on(taker) || live.course.last_chance && taker.held.keys().any(|token| is_suspect(token.rank))
        {
            return Some(Rejection::Firm);
        }
        let any_other = |is_better: &dyn Fn(&Taker) -> bool| {
            self.takers
                .iter()
                .any(|other| is_better(other) && !runs_on(other) && self.would_take(other, queue, rank, now))
        };
        // A job that has failed through no fault of its own avoids takers like the one that failed it.
        let is_doubtful = |taker: &Taker| {
            taker.free_disk() < live.course.least_disk
                || live.course.rechecks > 0
                    && (taker.records.get(&*queue.owner).is_some_and(|record| record.failures > 0)
                        || live.course.failed_sites.iter().filter(|site| *site == taker.site()).count() > 1)
        };
        if is_doubtful(taker)
            && any_other(&|other| !is_doubtful(other) && live.course.failed_at(&other.name).is_none())
        {
            return Some(Rejection::Firm);
        }
        // A probe should be a job that has not failed yet, in case the fault lies with those that have.
        let is_held = self
            .outages
            .holding(&queue.owner, rank, taker.node())
            .is_some_and(|streak| streak.jobs.contains(rank));
        let Some(here) = live.course.failed_at(&taker.name) else {
            return is_held.then_some(Rejection::Mild);
        };
        if live.doubted.is_some() {
            return Some(Rejection::Firm);
        }
        let some_other = |failed: &dyn Fn(Option<usize>) -> bool| {
            any_other(&|other| failed(live.course.failed_at(&other.name)))
        };
        if live.course.failed_on[here].1 && some_other(&|failed| failed.is_none()) {
            return Some(Rejection::Firm);
        }
        (is_held || now.monotonic < live.timing.avoid_until && some_other(&|failed| failed < Some(here)))
            .then_some(Rejection::Mild)
    }

    /// Whether a suspension, the batch's goal or a limit keeps a job from a taker. That also applies to the rest of its batch or step.
    fn is_excluded(&self, taker: &Taker, batch: &Batch, queue: &QueueKey, rank: Rank, now: Now) -> bool {
        batch.room() == 0
            || batch.keeping().is_some() && self.table.sizes.unmeasured.contains(rank)
            || self.follows_ending_job(batch, rank)
            || self.exhausted_limit(queue, rank, now).is_some()
            || batch.runtime_stats(rank).blame.doubts(taker.holder, now.monotonic)
            || self.outages.forbids(&queue.owner, rank, taker.node())
            || self.awaits_probe(taker, &queue.owner, now)
            || self.check_goal(taker, batch, rank, &queue.needs, now).is_err()
    }

    /// Whether the job waits for one that was cancelled and whose processes still run. Those may be saving what it will read.
    fn follows_ending_job(&self, batch: &Batch, rank: Rank) -> bool {
        let (limits, cancelled) = (&self.table.space_limits, self.table.sets.ended(Outcome::Cancelled));
        let graph = batch.graph.as_ref().filter(|_| limits.ending_within(&(0..=Rank::MAX)).next().is_some());
        let vertices = graph
            .into_iter()
            .flat_map(|graph| graph.step_at(rank).map(|step| &step.vertex).into_iter().chain([&graph.start]));
        vertices
            .flat_map(|vertex| &vertex.dependencies)
            .filter(|dependency| matches!(dependency.condition, Condition::Whole(_) | Condition::Each(_)))
            .filter_map(|dependency| self.table.vertex(dependency.from))
            .any(|parent| limits.ending_within(&parent.jobs).any(|rank| cancelled.contains(rank)))
    }

    /// Whether a taker may run a job, leaving aside whether it has room now.
    pub(super) fn may_have(&self, taker: &Taker, queue: &QueueKey, rank: Rank, now: Now) -> bool {
        taker.takes(&queue.owner, &queue.needs, now)
            && self.table.exhausted_quota(&queue.owner).is_none()
            && self.preference(taker, rank).is_some()
            && self
                .table
                .find_batch(rank)
                .is_some_and(|batch| !self.is_excluded(taker, batch, queue, rank, now))
            && self.rejection(taker, rank, queue, now).is_none()
            && !self.stays_with_inputs(taker, queue, rank, now)
    }

    /// The last of the jobs that are held back with this one. If that succeeds, the others have only met a stretch of bad inputs.
    fn far_probe(
        &self,
        taker: &Taker,
        queue: &QueueKey,
        (ready, rank): (&Ranks, Rank),
        now: Now,
    ) -> Option<Rank> {
        let streak = self.outages.holding(&queue.owner, rank, taker.node())?;
        let group = streak.groups.iter().find(|group| group.contains(&rank))?;
        let mut last = ready.iter();
        last.advance_back_to(*group.end());
        last.rev()
            .take_while(|other| *other >= rank)
            .take(PASSED_OVER)
            .find(|last| self.may_have(taker, queue, *last, now))
    }

    fn head(&self, taker: &Taker, queue: &QueueKey, now: Now) -> Option<Rank> {
        let (selected, mut second_best) = (&*self.selected(taker, queue)?, None);
        let mut next = 0;
        let batches = std::iter::from_fn(|| {
            let batch = self.table.find_batch(within(selected, next..=Rank::MAX).next()?)?;
            next = batch.ranks().end() + 1;
            Some(batch)
        });
        let runs = batches.flat_map(|batch| in_turn(batch, queue, selected).map(move |jobs| (batch, jobs)));
        let ranks = runs.take(PASSED_OVER).flat_map(|(batch, jobs)| {
            self.in_order((taker, queue), (batch, jobs), selected, now)
                .take_while(move |rank| !self.is_excluded(taker, batch, queue, *rank, now))
        });
        for rank in ranks.take(PASSED_OVER + taker.held.len()) {
            match self.rejection(taker, rank, queue, now) {
                None => return self.far_probe(taker, queue, (selected, rank), now).or(Some(rank)),
                Some(Rejection::Mild) => second_best = second_best.or(Some(rank)),
                Some(Rejection::Firm) => {}
            }
        }
        second_best
    }

    /// The first job of each queue, sorted by the site's preference, the owner's fair share, priority, age and urgency.
    fn heads<'q>(
        &self,
        taker: &Taker,
        offer: &Offer,
        fitting: &'q [QueueKey],
        now: Now,
    ) -> SmallVec<[Head<'q>; 2]> {
        let (has_one_owner, mut latest) = (fitting.iter().all(|queue| queue.owner == fitting[0].owner), None);
        let free = taker.free();
        let allowed = fitting.iter().filter(|queue| self.table.exhausted_quota(&queue.owner).is_none());
        let heads = allowed.filter_map(|queue| {
            let rank = self.head(taker, queue, now)?;
            if !has_one_owner && latest.is_none_or(|(owner, _)| owner != &queue.owner) {
                latest = Some((&queue.owner, self.turn(&queue.owner, now)));
            }
            let (turn, has_room) = (
                latest.map(|(_, turn)| turn).unwrap_or_default(),
                self.sized(offer, &queue.needs, rank).has_room(offer, &free),
            );
            Some(Head { queue, rank, preference: self.preference(taker, rank), turn, has_room })
        });
        let mut heads: SmallVec<_> = heads.collect();
        heads.sort_unstable_by_key(|head: &Head<'_>| {
            (
                head.queue.spare,
                head.preference,
                head.turn,
                self.table.find_batch(head.rank).map(|batch| batch.turn_of(head.rank)),
            )
        });
        heads
    }

    /// Picks the first job that fits beside the taker's reservation, or else one that the taker may prefetch.
    pub fn choose<'q>(
        &self,
        taker: &Taker,
        fitting: &'q [QueueKey],
        prefetch: bool,
        now: Now,
    ) -> Option<Choice<'q>> {
        let offer = taker.offer.as_ref().filter(|_| !taker.is_queue_full())?;
        let (heads, reservation) = (self.heads(taker, offer, fitting, now), self.reservation(taker, now));
        // A job overrides a reservation only if the site prefers it, or it has the same owner and a higher priority.
        let is_free = |head: &Head<'_>| {
            reservation.is_none_or(|reserved| {
                let preference = self.preference(taker, reserved.rank);
                let is_more_urgent = head.queue.owner == reserved.queue.owner
                    && priority_of(head.rank) > priority_of(reserved.rank);
                !head.queue.spare
                    && (head.preference < preference || head.preference == preference && is_more_urgent)
            })
        };
        let is_reserved =
            |head: &&Head<'_>| reservation.is_some_and(|reserved| reserved.queue == *head.queue);
        let due = heads.iter().filter(|head| head.has_room).find(is_reserved);
        if let Some(head) = due.filter(|_| !heads.iter().any(|head| head.has_room && is_free(head))) {
            return Some(Choice::Start(head.queue, head.rank));
        }
        let gap = LazyCell::new(|| self.gap(taker, now));
        for (position, head) in heads.iter().enumerate().filter(|(_, head)| head.has_room) {
            for passed in heads[..position]
                .iter()
                .filter(|passed| !passed.has_room && !passed.queue.spare && is_free(passed))
            {
                let is_older =
                    (passed.preference, passed.turn, false) == (head.preference, head.turn, head.queue.spare);
                let ranks = (passed.rank, if is_older { head.rank.max(passed.rank) } else { Rank::MAX });
                let wanted = self.unreserved(taker, passed.queue, ranks, now);
                if let Some(rank) = wanted.filter(|rank| {
                    is_free(&Head { rank: *rank, preference: self.preference(taker, *rank), ..*passed })
                }) {
                    return Some(Choice::Reserve(passed.queue, rank));
                }
            }
            let fits = is_free(head)
                || gap.as_ref().is_none_or(|gap| self.fits_into(gap, taker, head.queue, head.rank));
            if fits && !self.starts_sooner_elsewhere(taker, head.queue, head.rank, now) {
                let defers = self.has_better_taker(taker, head.queue, head.rank, now);
                return Some(if defers { Choice::Defer } else { Choice::Start(head.queue, head.rank) });
            }
        }
        let first = heads.first().filter(|head| prefetch && !head.has_room && reservation.is_none())?;
        self.may_prefetch(taker, offer, first)?.then_some(Choice::Start(first.queue, first.rank))
    }

    pub fn held(&self, queue: &QueueKey, rank: Rank, claim: Amounts) -> Held {
        let mean = self.table.mean_seconds(rank);
        let expected = mean.map(|seconds| units::seconds(seconds.max(SHORTEST))).filter(|mean| *mean < SHORT);
        Held {
            claim,
            named: queue.needs.named.clone(),
            expected,
            limit: queue.needs.time,
            has_undo: queue.needs.has_undo(),
        }
    }

    fn may_prefetch(
        &self,
        taker: &Taker,
        offer: &Offer,
        &Head { queue, rank, .. }: &Head<'_>,
    ) -> Option<bool> {
        let needs = &queue.needs;
        // A job that waits at a taker would keep a licence idle, and nobody knows which GPU will be free for it.
        let is_scarce = !needs.named.is_empty() || needs.cards() > 0 && offer.resources.gpus > 1;
        if !offer.prefetch || queue.spare || needs.at_most_once || is_scarce {
            return None;
        }
        let held = self.held(queue, rank, self.sized(offer, needs, rank).claim(offer, &taker.free()));
        // Add one job's length, since the jobs that are running do not count as prefetched.
        let most = (PREFETCH + held.expected?).as_secs_f64() * offer.resources.cpus as f64;
        let is_stocked = taker.long_jobs > 0 || (taker.short_work + held.work()?).as_secs_f64() > most;
        // Towards the end of a queue each taker holds less, so that all finish together.
        let share = self.table.ready.get(queue)?.len() / self.takers.iter().len() as u64;
        Some(!is_stocked && taker.held.len() as u64 <= share)
    }

    pub fn fitting(&self, taker: &Taker, now: Now) -> Vec<QueueKey> {
        self.table
            .ready
            .queues_of(taker.only_for.as_ref())
            .map(|(queue, _)| queue)
            .filter(|queue| taker.takes(&queue.owner, &queue.needs, now))
            .cloned()
            .collect()
    }
}

/// A batch's ranges of jobs, in the order in which they leave a queue. Each range starts with a member of `ranks`.
pub fn in_turn<'a>(
    batch: &'a Batch,
    queue: &QueueKey,
    ranks: &'a Ranks,
) -> impl Iterator<Item = RangeInclusive<Rank>> + use<'a> {
    let steps = batch.workflow().map(|graph| graph.in_turn(queue));
    let whole = steps.is_none().then(|| batch.ranks());
    let runs = steps.into_iter().flatten().chain(whole);
    runs.filter_map(|jobs| Some(within(ranks, jobs.clone()).next()?..=*jobs.end()))
}
