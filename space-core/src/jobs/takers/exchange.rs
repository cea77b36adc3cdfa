//! Applies the takers' reports, which carry results and show that a taker is alive.

use super::{Held, Taker};
use crate::caller::Caller;
use crate::error::{Result, refuse};
use crate::jobs::Jobs;
use crate::jobs::history::Remark;
use crate::jobs::ready::QueueKey;
use crate::space::{Holder, Space, Ticket, Token};
use crate::store::Tx;
use space_model::job::Cause;
use space_model::spec::Resources;
use space_model::text::excerpt;
use space_model::wire::{Finished, Report, Role, Started, Stop, TakerState};
use space_model::{limits, units};
use std::collections::BTreeSet;
use std::time::Duration;

/// What became of one taker's report.
pub enum ReportOutcome {
    /// The report is out of date, or the taker must first list the leases that it holds.
    Ignored,
    Left,
    Present(Holder),
}

impl Jobs {
    /// Refuses more takers than a user may have, before anything changes.
    pub fn admit_takers(&self, user: &str, reports: &[Report]) -> Result<()> {
        let new =
            reports.iter().filter(|report| self.takers.find(user, &report.incarnation).is_none()).count();
        if new > 0 && self.takers.count_of(user) + new > limits::USER_TAKERS {
            refuse!(OverQuota, "{user} has {} takers in this space, which is the limit", limits::USER_TAKERS);
        }
        Ok(())
    }

    /// Applies a taker's report. Also returns the ticket of its previous exchange, if that is still parked.
    pub fn apply_report(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        caller: &Caller,
        report: Report,
        relay: Option<&str>,
    ) -> Result<(ReportOutcome, Option<Ticket>)> {
        let holder = self.takers.join(
            &report.name,
            (&caller.user, &report.incarnation),
            &self.terms,
            tx.now,
            &mut space.leases,
        );
        if matches!(report.state, TakerState::Draining | TakerState::Leaving) {
            self.note_pilot_leaving(holder, tx.now);
        }
        let Some(taker) = self.takers.all.get_mut(&holder).filter(|taker| report.number > taker.number)
        else {
            return Ok((ReportOutcome::Ignored, None));
        };
        space.leases.renew(holder, None, tx.now);
        (taker.number, taker.last_seen) = (report.number, tx.now.monotonic);
        (taker.only_for, taker.relay) = (caller.serves.clone(), relay.map(String::from));
        taker.detector.note_report(tx.now.monotonic, &self.terms);
        if taker.offer.is_none() && (report.offer.is_none() || report.holding.is_none()) {
            return Ok((ReportOutcome::Ignored, None));
        }
        if let Some(reason) = report.reason.as_deref().filter(|_| report.state != taker.state) {
            tracing::warn!(taker = report.name, reason = %excerpt(reason), "a taker has set itself aside");
            Remark::on_taker("taker-set-aside", taker).because(Some(reason)).log(space)?;
        }
        // Jobs may have waited for this taker, and others must now have them.
        self.ready.changed |= report.state != taker.state;
        taker.state = report.state;
        taker.reason = report.reason.map(|reason| reason[..reason.floor_char_boundary(1000)].into());
        taker.site_queue.note(report.pending);
        if let Some(offer) = report.offer {
            let is_new = taker.offer.is_none();
            if is_new {
                tracing::info!(
                    taker = report.name,
                    user = &*caller.user,
                    cpus = offer.resources.cpus,
                    "a taker joined"
                );
            }
            taker.leaves = offer.seconds_left.map(|seconds| tx.now.monotonic + units::seconds(seconds));
            // A pilot that joins changes what its site should ask for.
            self.ready.changed |= is_new && offer.site.is_some();
            taker.selection.set_template(offer.template.as_deref());
            if offer.queue.is_some() || offer.wants_demand() {
                self.takers.sites.insert(holder);
            }
            // Other takers may have left jobs to this one because of its earlier forecast.
            self.ready.changed |= taker.note_forecast(&offer, tx.now);
            if *taker.processor.kind != offer.cpu_type {
                taker.processor.kind = offer.cpu_type.as_str().into();
            }
            taker.processor.stated_speed = offer.speed;
            // Other takers may have left it jobs, or a site may now want pilots for them.
            self.ready.changed |=
                taker.offer.as_ref().is_some_and(|earlier| earlier.folders != offer.folders);
            taker.offer = Some(offer);
            is_new.then(|| Remark::on_taker("taker-joined", taker).log(space)).transpose()?;
            is_new.then(|| self.note_pilot_joining(holder, tx.now));
        }
        let superseded = self.takers.set_parked(holder, None);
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
            if holds(space, token) {
                let owner = self.batch_of(token.rank)?.header.owner.clone();
                self.takers.all.entry(holder).and_modify(|taker| *taker.done.entry(owner).or_default() += 1);
                self.end_attempt(tx, space, token, result, false)?;
            } else if self.owner(token.rank).is_some_and(|owner| caller.is_taker() || caller.sees(owner)) {
                self.add_late_outputs(tx, token, result)?;
            }
        }
        for token in report.returned.iter().filter_map(|lease| Token::parse(lease)) {
            self.takers.remove_held(holder, token);
            if holds(space, token) {
                self.give_up(tx, space, token, Cause::Released)?;
            }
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
        if !queued {
            self.sets.running.insert(token.rank);
            self.takers.all.entry(holder).and_modify(|taker| taker.note_running(token, tx.now));
        }
        space.arrived(token.rank, None);
        let now = tx.now.wall;
        self.amend(tx, token, |run| {
            if run.charge.is_queued && !queued && !run.started {
                run.charge.since = Some(now);
            }
            (run.started, run.attempt.site_job_id) =
                (run.started || !queued, Some(site_job_id).filter(|id| !id.is_empty()));
            Ok(())
        })
    }

    /// Asks the takers with this name to stop, and returns how many there are.
    pub fn stop_takers(&mut self, caller: &Caller, name: &str, stop: Stop) -> Result<u64> {
        let named =
            self.takers.all.values_mut().filter(|taker| taker.name == name && taker.is_seen_by(caller));
        let (own, others): (Vec<_>, Vec<_>) =
            named.partition(|taker| caller.role == Role::Admin || taker.user == caller.user);
        match (own.len(), others.first()) {
            (0, None) => {
                refuse!(NotFound, "no taker is named {:?}; `space takers` lists them", excerpt(name))
            }
            (0, Some(other)) => refuse!(
                Forbidden,
                "{name} is a taker of {}, and only they or an admin can stop it",
                other.user
            ),
            (count, _) => {
                for taker in own {
                    taker.stop = taker.stop.max(Some((stop, false)));
                    self.takers.urgent.extend(taker.parked);
                }
                self.ready.changed = true;
                Ok(count as u64)
            }
        }
    }

    /// Brings our view of a taker in line with its own, after a reply may have been lost.
    fn resync(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        holder: Holder,
        holding: BTreeSet<Token>,
    ) -> Result<()> {
        let Some(taker) = self.takers.all.get_mut(&holder) else { return Ok(()) };
        let (believed, offer) = (std::mem::take(&mut taker.held), taker.offer.clone().unwrap_or_default());
        let (own, user) = (taker.holding(), taker.user.clone());
        (taker.used, taker.short_work, taker.long_jobs, taker.ends) = Default::default();
        (taker.stop, taker.selection.told) = (taker.stop.map(|(stop, _)| (stop, false)), None);
        let waited = std::mem::take(&mut taker.backlog.waiting);
        for token in believed.into_keys().filter(|token| !holding.contains(token)) {
            if space.leases.holder(token) == Some(holder) {
                self.give_up(tx, space, token, Cause::Released)?;
            }
        }
        let mut stale = 0;
        for token in holding {
            match space.leases.holder(token) {
                Some(current) if current == holder => {}
                // The taker has found this lease's result in the spool of a taker that died, so it takes over the lease.
                Some(earlier) if self.takers.all.get(&earlier).is_some_and(|taker| taker.user == user) => {
                    self.takers.remove_held(earlier, token);
                    space.leases.end(token);
                    space.leases.grant(token, holder);
                    self.amend(tx, token, |run| {
                        run.holding = own.0.clone();
                        Ok(())
                    })?;
                }
                None if self.revive(tx, space, token, own.clone())? => space.leases.grant(token, holder),
                _ => {
                    self.takers.order_end(holder, token);
                    stale += 1;
                    if stale > limits::STALE_LEASES {
                        continue;
                    }
                }
            }
            let runs = self.live.get_mut(&token.rank).into_iter().flat_map(|live| &mut live.runs);
            runs.filter(|run| run.secret == token.secret).for_each(|run| run.charge.is_unheard = false);
            let needs = match self.live.get(&token.rank).and_then(|live| live.course.needs.clone()) {
                Some(needs) => Some(needs),
                None if self.status(token.rank).is_none() => None,
                None => Some(self.describe(tx, token.rank, None)?.spec.needs().into()),
            };
            let unknown = Resources { cpus: offer.queue.is_none().into(), ..Resources::default() };
            let claim = needs.as_ref().map_or(unknown, |needs| needs.claim(&offer));
            self.takers.hold(
                holder,
                token,
                Held { claim, expected: None, limit: needs.as_ref().and_then(|needs| needs.time) },
            );
            let is_waiting = offer.queue.is_some() && self.run_of(token).is_some_and(|run| !run.started);
            if let Some((needs, owner)) = needs.zip(self.owner(token.rank)).filter(|_| is_waiting) {
                let queue = QueueKey { spare: false, owner: owner.into(), needs };
                let since = waited.get(&token).map_or(tx.now.monotonic, |waiting| waiting.since);
                self.takers.all.entry(holder).and_modify(|taker| taker.note_waiting(token, &queue, since));
            }
        }
        Ok(())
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
            space.leases.close(holder).into_iter().partition(|token| self.status(token.rank).is_some());
        match self.takers.remove(holder) {
            Some(taker) if cause == Cause::Lost => {
                tracing::warn!(taker = taker.name, jobs = jobs.len(), "a taker was lost");
                Remark::on_taker("taker-lost", &taker).log(space)?;
            }
            Some(taker) => {
                tracing::info!(taker = taker.name, "a taker left");
                Remark::on_taker("taker-left", &taker).log(space)?;
                self.fail_outlasting(tx, space, &taker)?;
            }
            None => {}
        }
        if cause == Cause::Lost {
            self.meters.lapsed_leases.inc_by((jobs.len() + others.len()) as u64);
        }
        self.ready.changed = true;
        jobs.into_iter().try_for_each(|token| self.release(tx, space, token, cause))?;
        Ok(others)
    }

    /// How long a taker's exchange may wait.
    pub fn heartbeat(&self, holder: Holder) -> Option<Duration> {
        self.takers.all.get(&holder).map(|taker| taker.detector.period(&self.terms))
    }

    /// Records when the reply to a taker is sent, since its next report is expected right after that.
    pub fn note_reply(&mut self, holder: Holder, leaves: Duration) {
        self.takers.all.entry(holder).and_modify(|taker| taker.detector.note_reply(leaves, &self.terms));
    }

    /// Postpones the suspicion of all takers, because the server could receive no reports for this long.
    pub fn postpone_suspicion(&mut self, absence: Duration) {
        self.takers.all.values_mut().for_each(|taker| taker.detector.postpone(absence));
    }

    /// Asks a taker to send a job's output while the job runs.
    pub fn follow(&mut self, holder: Holder, token: Token) {
        if let Some(taker) = self.takers.all.get_mut(&holder) {
            taker.follows.insert(token);
            self.takers.urgent.extend(taker.parked);
        }
    }

    /// Marks a taker's exchange as parked. Without `waiting` it clears the mark, but only if `ticket` is still the parked one.
    pub fn set_waiting(&mut self, holder: Holder, ticket: Ticket, waiting: bool) {
        if waiting || self.takers.parked.contains(&(ticket, holder)) {
            self.takers.set_parked(holder, waiting.then_some(ticket));
        }
        let is_idle = |taker: &Taker| taker.held.is_empty() && !taker.has_queue();
        if waiting && !self.takers.sites.is_empty() && self.takers.all.get(&holder).is_some_and(is_idle) {
            self.tell_slow_sites();
        }
    }
}
