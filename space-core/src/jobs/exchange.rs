//! Applies the takers' reports, which carry results and show that a taker is alive.

use super::Jobs;
use crate::caller::Caller;
use crate::error::Result;
use crate::store::Tx;
use crate::table::QueueKey;
use crate::takers::Held;
use crate::tuples::{Holder, Space, Ticket, Token};
use space_model::job::{Cause, JobResult};
use space_model::limits;
use space_model::spec::{Amounts, Needs, Offer};
use space_model::wire::{Finished, KeptFile, Report, Started, TakerState};
use std::collections::BTreeSet;

/// What became of one taker's report.
pub enum ReportOutcome {
    /// The report is out of date, or the taker must first list the leases that it holds.
    Ignored,
    Left,
    Present(Holder),
}

fn kept_files(lease: &str, result: &JobResult) -> Vec<KeptFile> {
    let hashes =
        result.files.values().filter(|file| file.kept_at.is_some()).filter_map(|file| file.hash.clone());
    hashes.map(|hash| KeptFile { hash, lease: lease.into() }).collect()
}

impl Jobs {
    /// Applies a taker's report. Also returns the ticket of its previous exchange, if that is still parked.
    pub fn apply_report(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        caller: &Caller,
        mut report: Report,
        relay: Option<&str>,
    ) -> Result<(ReportOutcome, Option<Ticket>)> {
        let holder =
            self.takers.join(&report.name, (&caller.user, &report.incarnation), tx.now, &mut space.leases);
        let is_new = self.takers.get(holder).is_some_and(|taker| taker.offer.is_none());
        if !self.takers.note_report(&mut self.table, space, holder, (caller, relay), &mut report, tx.now)? {
            return Ok((ReportOutcome::Ignored, None));
        }
        let superseded = self.takers.set_parked(holder, None);
        if is_new {
            self.attempts(tx, space).inherit_quarantines(holder)?;
        }
        for run in report.remedies.drain(..).take(limits::REMEDIES) {
            if let Some(taker) =
                self.takers.get_mut(holder).filter(|taker| taker.sensors.latest_remedy < run.number)
            {
                taker.sensors.latest_remedy = run.number;
                self.incidents.note_remedy(taker, run, tx.now.wall);
            }
        }
        let files = (std::mem::take(&mut report.files), report.holding.is_some());
        if let Some(holding) = &report.holding {
            let leases = holding
                .iter()
                .chain(&report.returned)
                .chain(report.finished.iter().map(|finished| &finished.lease));
            self.resync(tx, space, holder, leases.filter_map(|lease| Token::parse(lease)).collect())?;
            for dead in report.predecessors.iter().filter(|dead| **dead != report.incarnation) {
                self.takers
                    .find(&caller.user, dead)
                    .map(|dead| self.drop_holder(tx, space, dead, Cause::Lost))
                    .transpose()?;
            }
        }
        let holds = |space: &Space, token| space.leases.holder(token) == Some(holder);
        for started in report.started {
            if let Some(token) = Token::parse(&started.lease).filter(|token| holds(space, *token)) {
                self.note_start(tx, space, (holder, token), started)?;
            }
        }
        for Finished { lease, result } in report.finished {
            let Some(token) = Token::parse(&lease) else { continue };
            self.takers.remove_held(holder, token);
            let kept = result.store.clone().map(|store| (store, kept_files(&lease, &result)));
            self.table.space_limits.note_ended(token);
            if holds(space, token) {
                let owner = self.table.batch_of(token.rank)?.header.owner.clone();
                self.takers.update(holder, |taker| *taker.done.entry(owner).or_default() += 1);
                self.attempts(tx, space).end_attempt(token, result, false)?;
            } else if self
                .table
                .owner(token.rank)
                .is_some_and(|owner| caller.is_taker() || caller.sees(owner))
            {
                self.attempts(tx, space).add_late_outputs(token, result)?;
            }
            kept.into_iter().for_each(|(store, files)| self.remove_unknown(&store, files));
        }
        for token in report.returned.iter().filter_map(|lease| Token::parse(lease)) {
            self.takers.remove_held(holder, token);
            self.table.space_limits.note_ended(token);
            if holds(space, token) {
                self.attempts(tx, space).give_up(token, Cause::Released)?;
            }
        }
        self.note_files(tx, space, holder, files)?;
        if let Some(hog) = report.disk_hog
            && let Some(token) = Token::parse(&hog.lease).filter(|token| holds(space, *token))
        {
            self.attempts(tx, space).move_off_full_disk(holder, token, hog)?;
        }
        if report.state == TakerState::Leaving {
            self.drop_holder(tx, space, holder, Cause::Released)?;
            return Ok((ReportOutcome::Left, superseded));
        }
        Ok((ReportOutcome::Present(holder), superseded))
    }

    fn note_start(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        (holder, token): (Holder, Token),
        started: Started,
    ) -> Result<()> {
        let Started { mut site_job_id, queued, .. } = started;
        site_job_id.truncate(site_job_id.floor_char_boundary(limits::NAME_BYTES));
        self.takers.update(holder, |taker| _ = taker.cached.downloads.remove(&token));
        if !queued {
            self.table.sets.running.insert(token.rank);
            self.takers.update(holder, |taker| taker.note_running(token, tx.now));
        }
        space.arrived(token.rank, None);
        let now = tx.now.wall;
        self.table.amend(tx, token, |run| {
            if run.charge.is_queued && !queued && !run.started {
                run.charge.since = Some(now);
            }
            (run.started, run.attempt.site_job_id) =
                (run.started || !queued, Some(site_job_id).filter(|id| !id.is_empty()));
            Ok(())
        })
    }

    /// Brings our view of a taker in line with its own, after a reply may have been lost.
    fn resync(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        holder: Holder,
        holding: BTreeSet<Token>,
    ) -> Result<()> {
        let Some(taker) = self.takers.get_mut(holder) else { return Ok(()) };
        let (believed, offer) = (std::mem::take(&mut taker.held), taker.offer.clone().unwrap_or_default());
        let (own, user) = (taker.holding(), taker.user.clone());
        (taker.used, taker.short_work, taker.long_jobs, taker.ends, taker.cached.downloads) =
            Default::default();
        (taker.stop, taker.selection.told) = (taker.stop.map(|(stop, _)| (stop, false)), None);
        let waited = std::mem::take(&mut taker.backlog.waiting);
        self.table.space_limits.note_all_ended(holder);
        for token in believed.into_keys().filter(|token| !holding.contains(token)) {
            if space.leases.holder(token) == Some(holder) {
                self.attempts(tx, space).give_up(token, Cause::Released)?;
            }
        }
        let mut stale = 0;
        for token in holding {
            let mut is_stale = false;
            match space.leases.holder(token) {
                Some(current) if current == holder => {}
                // The taker has found this lease's result in the spool of a taker that died, so it takes over the lease.
                Some(earlier) if self.takers.get(earlier).is_some_and(|taker| taker.user == user) => {
                    self.takers.remove_held(earlier, token);
                    space.leases.end(token);
                    space.leases.grant(token, holder);
                    self.table.amend(tx, token, |run| {
                        run.holding = own.0.clone();
                        Ok(())
                    })?;
                }
                None if self.attempts(tx, space).revive(token, own.clone())? => {
                    space.leases.grant(token, holder)
                }
                _ => {
                    (is_stale, stale) = (true, stale + 1);
                    if stale > limits::STALE_LEASES {
                        self.takers.order_end(&mut self.table, holder, token);
                        continue;
                    }
                }
            }
            let runs = self.table.live.get_mut(&token.rank).into_iter().flat_map(|live| &mut live.runs);
            runs.filter(|run| run.secret == token.secret).for_each(|run| run.charge.is_unheard = false);
            let needs = match self.table.live.get(&token.rank).and_then(|live| live.course.needs.clone()) {
                Some(needs) => Some(needs),
                None if self.table.status(token.rank).is_none() => None,
                None => Some(self.table.describe(tx, token.rank, None)?.spec.needs().into()),
            };
            let held = self.held_after_resync(holder, token, needs.as_deref(), &offer);
            self.takers.hold(holder, token, held);
            if is_stale {
                self.takers.order_end(&mut self.table, holder, token);
            }
            let is_waiting =
                offer.queue.is_some() && self.table.run_of(token).is_some_and(|run| !run.started);
            if let Some((needs, owner)) = needs.zip(self.table.owner(token.rank)).filter(|_| is_waiting) {
                let queue = QueueKey { spare: false, owner: owner.into(), needs };
                let since = waited.get(&token).map_or(tx.now.monotonic, |waiting| waiting.since);
                self.takers.update(holder, |taker| taker.note_waiting(token, &queue, since));
            }
        }
        Ok(())
    }

    /// `needs` is None for a job that has been purged.
    fn held_after_resync(&self, holder: Holder, token: Token, needs: Option<&Needs>, offer: &Offer) -> Held {
        let (Some(needs), Some(taker)) = (needs, self.takers.get(holder)) else {
            return Held {
                claim: Amounts::new(if offer.queue.is_none() { 1000 } else { 0 }, 0, 0),
                ..Held::default()
            };
        };
        let booking = self.table.run_of(token).and_then(|run| run.charge.booking.as_deref());
        let booking = booking.filter(|_| offer.queue.is_none());
        let on_its_gpus = booking.and_then(|booking| needs.booking_on(offer, &booking.gpus));
        let mut claim = on_its_gpus.unwrap_or_else(|| needs.claim(offer, &taker.free()));
        claim.memory = booking.map_or(claim.memory, |booking| booking.memory);
        Held {
            claim,
            named: needs.named.clone(),
            expected: None,
            limit: needs.time,
            has_undo: needs.has_undo(),
        }
    }

    /// Ends all of a holder's leases on jobs, and returns its other leases.
    pub fn drop_holder(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        holder: Holder,
        cause: Cause,
    ) -> Result<Vec<Token>> {
        let (jobs, others): (Vec<Token>, _) =
            space.leases.close(holder).into_iter().partition(|token| self.table.status(token.rank).is_some());
        self.table.space_limits.note_all_ended(holder);
        let managed = self.takers.store_managed_by(holder).map(String::from);
        let taker = self.takers.remove(holder);
        managed.iter().for_each(|store| self.note_absence(store, cause == Cause::Lost, tx));
        match taker {
            Some(taker) if cause == Cause::Lost => {
                tracing::warn!(taker = taker.name, jobs = jobs.len(), "a taker was lost");
                taker.remark("taker-lost").log(space)?;
            }
            Some(taker) => {
                tracing::info!(taker = taker.name, "a taker left");
                taker.remark("taker-left").log(space)?;
                self.attempts(tx, space).fail_outlasting(&taker)?;
            }
            None => {}
        }
        if cause == Cause::Lost {
            self.accounting.meters().lapsed_leases.inc_by((jobs.len() + others.len()) as u64);
        }
        self.table.ready.changed = true;
        jobs.into_iter().try_for_each(|token| self.attempts(tx, space).release(token, cause))?;
        Ok(others)
    }
}
