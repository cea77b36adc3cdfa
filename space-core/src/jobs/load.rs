//! Rebuilds the in-memory state of the jobs from their stored records.

use super::Jobs;
use crate::accounting::Accounting;
use crate::effect::{BackgroundTask, Effect};
use crate::error::Result;
use crate::files::Grants;
use crate::history::{Digests, Trends, WebhookOutbox};
use crate::intake::{Drafts, Streams};
use crate::meters::Meters;
use crate::retention::{PURGED_LAST, Retention};
use crate::reuse::{self, Reuse};
use crate::scheduler::Plans;
use crate::store::{Key, Table, Tx};
use crate::table::{
    Bulk, Done, Hidden, Holding, JobTable, Live, Purged, Reopening, SpaceLimits, partition, run, within,
};
use crate::takers::{Held, Takers};
use crate::timeouts::Timeouts;
use crate::tuples::{Ranks, Space, Token};
use crate::workflow::Reviews;
use space_model::job::{Outcome, Status};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

impl Jobs {
    pub fn load(tx: &Tx<'_>, space: &mut Space, terms: Timeouts, meters: Arc<Meters>) -> Result<Self> {
        let mut jobs = Self {
            table: JobTable::new(Grants::load(tx)?, SpaceLimits::load(tx, &mut space.leases, terms.lease)?),
            takers: Takers::new(terms),
            drafts: Drafts::default(),
            accounting: Accounting::load(tx, meters)?,
            trends: Trends::load(tx)?,
            incidents: crate::incidents::Incidents::load(tx)?,
            digests: Digests::default(),
            webhook_outbox: WebhookOutbox::load(tx)?,
            streams: Streams::default(),
            plans: Plans::load(tx)?,
            reviews: Reviews::default(),
            retention: Retention::new(terms.retain),
            reuse: Reuse::default(),
            measurer: Default::default(),
            effects: vec![Effect::Run(BackgroundTask::Webhook)],
        };
        jobs.load_jobs(tx, space).map(|()| jobs)
    }

    fn load_jobs(&mut self, tx: &Tx<'_>, space: &mut Space) -> Result<()> {
        let mut steps = self.drafts.load_batches(&mut self.table, &mut self.retention, tx)?;
        self.retention
            .each(tx, Table::Reopening, |id, _, reopening: Reopening| self.table.reopen(tx, id, reopening))?;
        self.load_finished(tx, space)?;
        let deadline = Some(tx.now.monotonic + self.takers.terms().lease);
        self.retention.each(tx, Table::Kept, |id, key, kept| {
            let rank = self.table.batch(id)?.rank(key.part(1)?);
            self.table.kept.index(rank, kept, deadline);
            Ok(())
        })?;
        self.retention
            .each(tx, Table::Keyed, |id, _, keyed| reuse::load_keyed(&mut self.table, id, keyed))?;
        self.retention.each(tx, Table::Held, |_, _, held: Ranks| {
            let held = held & self.table.sets.with(Status::New);
            self.table.sets.place_all(&held, Status::Waiting);
            self.table.sets.held |= held;
            Ok(())
        })?;
        let mut lives = Vec::new();
        for status in [Status::New, Status::Submitted] {
            tx.committed().each(&partition(status), |key, live: Box<Live>| {
                key.part(1).map(|rank| lives.push((rank, live)))
            })?;
        }
        let touched: Ranks = lives.iter().map(|(rank, _)| *rank).collect();
        for id in self.table.batches.values().map(|batch| batch.id).collect::<Vec<_>>() {
            let ranks = run(self.table.batch(id)?.ranks());
            self.reviews.build_graph(
                &mut self.table,
                self.accounting.estimates(),
                tx,
                id,
                steps.remove(&id).unwrap_or_default(),
            )?;
            let new = &ranks & self.table.sets.with(Status::New);
            self.table.batch_mut(id)?.unfinished =
                new.len() + ranks.intersection_len(self.table.sets.with(Status::Waiting));
            self.recall_run_times(tx, id, &new)?;
            self.table.enqueue(id, &(new - &touched));
            self.retention.schedule(&mut self.table, id, tx)?;
            self.table.batches.shrink(id);
            if !self.table.batch(id)?.details.purged.untidy.is_empty() {
                self.retention.note_untidy(id);
            }
            self.renew_stream(id, tx.now);
            self.plan(id, tx);
        }
        for (owner, purged) in tx.setting::<HashMap<String, u64>>(PURGED_LAST)? {
            self.table
                .latest
                .entry(owner)
                .and_modify(|latest| *latest = purged.max(*latest))
                .or_insert(purged);
        }
        lives.into_iter().try_for_each(|(rank, live)| self.load_live(tx, space, rank, live))
    }

    fn load_finished(&mut self, tx: &Tx<'_>, space: &mut Space) -> Result<()> {
        let erased = self.retention.erased_jobs();
        tx.committed().each(
            &partition(Status::Done),
            |key, Done(position, outcome, taker, bytes, exception): Done| {
                let rank = key.part(1)?;
                if !erased.contains(rank) {
                    let batch = self.table.batch_of_mut(rank)?;
                    batch.results = batch.results.max(position);
                    let id = batch.id;
                    if !batch.is_outdated(rank, position) {
                        self.table.sets.finish(rank, outcome, taker.as_deref(), exception);
                    }
                    self.table.note_bytes(id, bytes);
                }
                Ok(())
            },
        )?;
        self.retention.each(tx, Table::Bulk, |id, key, bulk: Bulk| {
            let (batch, first, outcome) = (self.table.batch_mut(id)?, key.part(1)?, bulk.outcome);
            let later = batch.details.reopenings.iter().filter(|reopening| reopening.position >= first);
            let ranks = later.fold(bulk.ranks.clone(), |ranks, reopening| ranks - &reopening.ranks);
            batch.results = batch.results.max(first + bulk.ranks.len() - 1);
            batch.details.bulks.insert(first, bulk);
            self.table.sets.finish_all(&ranks, outcome);
            Ok(())
        })?;
        self.retention.each(tx, Table::Purged, |id, _, purged: Purged| {
            let owner = self.table.batch_mut(id)?.header.owner.clone();
            self.table.sets.remove(&purged.ranks, &owner);

            let batch = self.table.batch_mut(id)?;
            (batch.results, batch.details.purged) = (batch.results.max(purged.results), purged);
            Ok(())
        })?;
        tx.committed().each(&Key::new(Table::Hidden), |key, (position, lease): Hidden| {
            let rank = key.part(0)?;
            if self.table.status(rank).is_some() && !self.table.batch_of(rank)?.is_outdated(rank, position) {
                self.table.sets.hidden.insert(rank);
                if let Some((secret, term)) = lease {
                    space.leases.grant_single(Token { rank, secret }, term, tx.now);
                    self.table.done_leases.insert(rank, secret);
                }
            }
            Ok(())
        })
    }

    /// Seeds the mean run time of each unfinished batch or step from one job that succeeded. If only stragglers
    /// are left, no new success would provide a mean.
    fn recall_run_times(&mut self, tx: &Tx<'_>, id: u64, unfinished: &Ranks) -> Result<()> {
        let mut next = unfinished.min();
        while let Some(first) = next {
            let similar_jobs = self.table.batch(id)?.similar_jobs(first);
            next = within(unfinished, similar_jobs.end() + 1..=u64::MAX).next();
            if let Some(rank) = (run(similar_jobs) & self.table.sets.ended(Outcome::Succeeded)).max()
                && let Some(seconds) = self.table.view(tx, rank)?.info.run_seconds
            {
                let (seconds, speed) =
                    (space_model::units::seconds(seconds), self.accounting.estimates().usual_speed());
                self.table
                    .batch_mut(id)?
                    .runtime_stats_mut(rank)
                    .run_times
                    .note(seconds.as_secs_f64(), speed);
            }
        }
        Ok(())
    }

    /// Restores a job that has been attempted and is not DONE. Each of its leases starts a fresh term.
    fn load_live(&mut self, tx: &Tx<'_>, space: &mut Space, rank: u64, mut live: Box<Live>) -> Result<()> {
        let has_undo = self.table.queue_of(rank, &live).is_ok_and(|queue| queue.needs.has_undo());
        for run in &mut live.runs {
            run.charge.is_unheard = matches!(run.holding, Holding::Incarnation(..));
            let token = Token { rank, secret: run.secret };
            match &run.holding {
                Holding::Alone(term) => space.leases.grant_single(token, *term, tx.now),
                Holding::Incarnation(incarnation, number) => {
                    let holder = self.takers.join(
                        &run.attempt.taker,
                        (run.by.as_str(), incarnation),
                        tx.now,
                        &mut space.leases,
                    );
                    self.takers.update(holder, |taker| taker.number = taker.number.max(*number));
                    space.leases.grant(token, holder);
                    // The rest comes with the taker's next report. These two matter if the job is ended before that.
                    let held = Held { named: run.charge.named().clone(), has_undo, ..Held::default() };
                    self.takers.hold(holder, token, held);
                }
            }
        }
        // However the wall clock has jumped, a pause is never longer than it was meant to be.
        let left = live.pause.map(|(until, length)| {
            Duration::try_from(until.duration_since(tx.now.wall)).unwrap_or_default().min(length)
        });
        live.timing.due = left.map(|left| tx.now.monotonic + left);
        live.timing.avoid_until = tx.now.monotonic + left.unwrap_or_default() + self.takers.terms().lease;
        // The evidence against the taker is not stored, so a job that was waiting for another taker simply runs again.
        live.doubted = live.doubted.take().filter(|_| live.pause.is_some());
        live.watch(tx.now);
        self.accounting.count_runs(&mut self.table, rank, &live, 1);
        self.table.index(rank, live).map(drop)
    }
}
