//! Rebuilds the in-memory state of the jobs from their stored records.

use super::control::PURGED_LAST;
use super::history::Trends;
use super::records::{Bulk, Done, Hidden, Holding, Live, Purged, Reopening, partition};
use super::takers::Held;
use super::webhook_outbox::WebhookOutbox;
use super::{Jobs, POLICY, Timeouts, run, within};
use crate::error::Result;
use crate::files::Grants;
use crate::meters::Meters;
use crate::schedule::{Estimates, Shares, UsageTable, policy};
use crate::space::{Ranks, Space, Token};
use crate::store::{Key, Table, Tx};
use serde::de::DeserializeOwned;
use space_model::job::{Outcome, Status};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

impl Jobs {
    pub fn load(tx: &Tx<'_>, space: &mut Space, terms: Timeouts, meters: Arc<Meters>) -> Result<Self> {
        let mut jobs = Self {
            terms,
            grants: Grants::load(tx)?,
            policy: policy(&tx.setting::<String>(POLICY)?).unwrap_or_default(),
            usage_table: UsageTable::load(tx)?,
            estimates: Estimates::load(tx)?,
            shares: Shares::load(tx)?,
            webhook_outbox: WebhookOutbox::load(tx)?,
            trends: Trends::load(tx)?,
            meters,
            ..Self::default()
        };
        let mut steps = jobs.load_batches(tx)?;
        jobs.each(tx, Table::Reopening, |jobs, id, _, reopening: Reopening| jobs.reopen(tx, id, reopening))?;
        jobs.load_finished(tx, space)?;
        jobs.each(tx, Table::Held, |jobs, _, _, held: Ranks| {
            let held = held & jobs.sets.with(Status::New);
            jobs.sets.place_all(&held, Status::Waiting);
            jobs.sets.held |= held;
            Ok(())
        })?;
        let mut lives = Vec::new();
        for status in [Status::New, Status::Submitted] {
            tx.committed().each(&partition(status), |key, live: Box<Live>| {
                key.part(1).map(|rank| lives.push((rank, live)))
            })?;
        }
        let touched: Ranks = lives.iter().map(|(rank, _)| *rank).collect();
        for (id, ranks) in
            jobs.batches.values().map(|batch| (batch.id, run(batch.ranks()))).collect::<Vec<_>>()
        {
            jobs.build_graph(tx, id, steps.remove(&id).unwrap_or_default())?;
            let new = &ranks & jobs.sets.with(Status::New);
            jobs.batch_mut(id)?.unfinished =
                new.len() + ranks.intersection_len(jobs.sets.with(Status::Waiting));
            jobs.recall_run_times(tx, id, &new)?;
            jobs.enqueue(id, &(new - &touched));
            jobs.retain(id, tx)?;
            jobs.plan(id, tx.now);
        }
        for (owner, purged) in tx.setting::<HashMap<String, u64>>(PURGED_LAST)? {
            jobs.latest.entry(owner).and_modify(|latest| *latest = purged.max(*latest)).or_insert(purged);
        }
        lives.into_iter().try_for_each(|(rank, live)| jobs.load_live(tx, space, rank, live))?;
        Ok(jobs)
    }

    /// Visits a table whose keys start with a batch's id, skipping the batches that are being erased.
    pub(super) fn each<T: DeserializeOwned>(
        &mut self,
        tx: &Tx<'_>,
        table: Table,
        mut visit: impl FnMut(&mut Self, u64, &Key, T) -> Result<()>,
    ) -> Result<()> {
        tx.committed().each(&Key::new(table), |key, record| match key.part(0)? {
            id if self.erasures.contains_key(&id) => Ok(()),
            id => visit(self, id, key, record),
        })
    }

    fn load_finished(&mut self, tx: &Tx<'_>, space: &mut Space) -> Result<()> {
        let erased = self.erasures.values().fold(Ranks::new(), |all, erasure| all | &erasure.ranks);
        tx.committed().each(
            &partition(Status::Done),
            |key, Done(position, outcome, taker, bytes, exception): Done| {
                let rank = key.part(1)?;
                if !erased.contains(rank) {
                    let batch = self.batch_of_mut(rank)?;
                    batch.results = batch.results.max(position);
                    let id = batch.id;
                    if !batch.is_outdated(rank, position) {
                        self.sets.finish(rank, outcome, taker.as_deref(), exception);
                    }
                    self.note_bytes(id, bytes);
                }
                Ok(())
            },
        )?;
        self.each(tx, Table::Bulk, |jobs, id, key, bulk: Bulk| {
            let (batch, first, outcome) = (jobs.batch_mut(id)?, key.part(1)?, bulk.outcome);
            let later = batch.reopenings.iter().filter(|reopening| reopening.position >= first);
            let ranks = later.fold(bulk.ranks.clone(), |ranks, reopening| ranks - &reopening.ranks);
            batch.results = batch.results.max(first + bulk.ranks.len() - 1);
            batch.bulks.insert(first, bulk);
            jobs.sets.finish_all(&ranks, outcome);
            Ok(())
        })?;
        self.each(tx, Table::Purged, |jobs, id, _, purged: Purged| {
            let owner = jobs.batch_mut(id)?.header.owner.clone();
            jobs.sets.remove(&purged.ranks, &owner);
            jobs.untidy.extend((!purged.untidy.is_empty()).then_some(id));
            let batch = jobs.batch_mut(id)?;
            (batch.results, batch.purged) = (batch.results.max(purged.results), purged);
            Ok(())
        })?;
        tx.committed().each(&Key::new(Table::Hidden), |key, (position, lease): Hidden| {
            let rank = key.part(0)?;
            if self.status(rank).is_some() && !self.batch_of(rank)?.is_outdated(rank, position) {
                self.sets.hidden.insert(rank);
                if let Some((secret, term)) = lease {
                    space.leases.grant_single(Token { rank, secret }, term, tx.now);
                    self.done_leases.insert(rank, secret);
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
            let similar_jobs = self.batch(id)?.similar_jobs(first);
            next = within(unfinished, similar_jobs.end() + 1..=u64::MAX).next();
            if let Some(rank) = (run(similar_jobs) & self.sets.ended(Outcome::Succeeded)).max()
                && let Some(seconds) = self.view(tx, rank)?.info.run_seconds
            {
                let (seconds, speed) = (space_model::units::seconds(seconds), self.estimates.usual_speed());
                self.batch_mut(id)?.runtime_stats_mut(rank).run_times.note(seconds.as_secs_f64(), speed);
            }
        }
        Ok(())
    }

    /// Restores a job that has been attempted and is not DONE. Each of its leases starts a fresh term.
    fn load_live(&mut self, tx: &Tx<'_>, space: &mut Space, rank: u64, mut live: Box<Live>) -> Result<()> {
        for run in &mut live.runs {
            run.charge.is_unheard = matches!(run.holding, Holding::Incarnation(..));
            let token = Token { rank, secret: run.secret };
            match &run.holding {
                Holding::Alone(term) => space.leases.grant_single(token, *term, tx.now),
                Holding::Incarnation(incarnation, number) => {
                    let holder = self.takers.join(
                        &run.attempt.taker,
                        (run.by.as_str(), incarnation),
                        &self.terms,
                        tx.now,
                        &mut space.leases,
                    );
                    self.takers
                        .all
                        .entry(holder)
                        .and_modify(|taker| taker.number = taker.number.max(*number));
                    space.leases.grant(token, holder);
                    self.takers.hold(holder, token, Held::default());
                }
            }
        }
        // However the wall clock has jumped, a pause is never longer than it was meant to be.
        let left = live.pause.map(|(until, length)| {
            Duration::try_from(until.duration_since(tx.now.wall)).unwrap_or_default().min(length)
        });
        live.timing.due = left.map(|left| tx.now.monotonic + left);
        live.timing.avoid_until = tx.now.monotonic + left.unwrap_or_default() + self.terms.lease;
        // The evidence against the taker is not stored, so a job that was waiting for another taker simply runs again.
        live.doubted = live.doubted.take().filter(|_| live.pause.is_some());
        live.watch(tx.now);
        self.index(rank, live).map(drop)
    }
}
