//! Carries out the requests that change state and are answered at once.

use super::{Control, Reply, StateMachine, Write};
use crate::caller::{Caller, Name};
use crate::error::{Kind, Result, refuse};
use crate::jobs::{PreparedPage, Upload};
use crate::space::{Change, Holder, Prepared, Rank, Token};
use crate::store::Tx;
use space_model::id::Id;
use space_model::job::Cause;
use space_model::wire::{BatchStatus, Role};
use std::time::Duration;

impl StateMachine {
    /// `freed` is the number of the caller's tuples that the same step removes, which offsets the quota.
    pub(super) fn write(
        &mut self,
        tx: &mut Tx<'_>,
        caller: &Caller,
        write: Write,
        freed: u64,
    ) -> Result<Vec<Rank>> {
        let Write { documents, jobs, priority, ttl, .. } = write;
        if caller.is_taker() && !documents.is_empty() {
            refuse!(
                Forbidden,
                "the taker role writes no tuples; complete the lease with the job's result alone"
            );
        }
        let sizes = || documents.iter().flatten().map(Prepared::size);
        self.admit_tuples(&caller.user, (sizes().count() as u64).saturating_sub(freed))?;
        self.admit_bytes(&caller.user, sizes().chain(jobs.iter().map(PreparedPage::size)).sum())?;
        let mut next_job = 0;
        // The jobs go first, because only they can be refused.
        if !jobs.is_empty() {
            if ttl.is_some() {
                refuse!(
                    Invalid,
                    "a job has no lifetime; write it without ttl, and cancel it when it is no longer wanted"
                );
            }
            let upload = Upload { priority, pages: jobs, last: true, ..Upload::default() };
            next_job = self.jobs.upload(tx, &mut self.space, caller, upload, Ok(()))?.1.unwrap_or_default();
        }
        let ranks = documents.into_iter().map(|document| match document {
            Some(document) => self.space.write(tx, document, Name::new(&caller.user), priority, ttl),
            None => {
                next_job += 1;
                Ok(next_job - 1)
            }
        });
        ranks.collect()
    }

    /// Checks that the caller may use this lease. A running job's lease is only for its taker or an admin.
    /// Any other lease is for whoever sees its tuple.
    pub(super) fn holder(&self, caller: &Caller, token: Token) -> Result<Holder> {
        let is_theirs = match self.jobs.held_by(token) {
            Some(user) => *user == *caller.user || caller.role == Role::Admin,
            None => !caller.is_taker() && self.sees(caller, token.rank),
        };
        self.space.leases.holder(token).filter(|_| is_theirs).ok_or_else(|| {
            Kind::StaleLease
                .because("this lease is not current: it lapsed, or was released, completed or cancelled")
        })
    }

    fn is_document(&self, token: Token) -> bool {
        self.space.documents.leased().contains(token.rank)
    }

    pub(super) fn renew(
        &mut self,
        tx: &mut Tx<'_>,
        caller: &Caller,
        token: Token,
        term: Option<Duration>,
    ) -> Result<Reply> {
        let holder = self.holder(caller, token)?;
        self.space.leases.renew(holder, term, tx.now);
        match term {
            Some(term) if self.is_document(token) => self.space.documents.set_term(tx, token, term)?,
            Some(term) => self.jobs.set_term(tx, token, term)?,
            None => {}
        }
        Ok(Reply::Done)
    }

    pub(super) fn release(&mut self, tx: &mut Tx<'_>, caller: &Caller, token: Token) -> Result<Reply> {
        self.holder(caller, token)?;
        match self.is_document(token) {
            true => self.space.release(tx, token)?,
            false => self.jobs.release(tx, &mut self.space, token, Cause::Released)?,
        }
        Ok(Reply::Done)
    }

    pub(super) fn complete(
        &mut self,
        tx: &mut Tx<'_>,
        caller: &Caller,
        token: Token,
        mut write: Write,
    ) -> Result<Reply> {
        self.holder(caller, token)?;
        let completion = write.completion.take().map(|completion| *completion);
        self.jobs.admit_completion(tx, (caller, token), completion.as_ref())?;
        let is_own =
            self.space.documents.of(&caller.user).is_some_and(|owned| owned.ranks.contains(token.rank));
        let written = self.write(tx, caller, write, is_own.into())?;
        match self.is_document(token) {
            true => self.space.remove(tx, token.rank, Change::Take)?,
            false => self.jobs.complete(tx, &mut self.space, token, completion)?,
        }
        Ok(Reply::Written(written))
    }

    pub(super) fn upload(&mut self, tx: &mut Tx<'_>, caller: &Caller, upload: Upload) -> Result<Reply> {
        let room = self.admit_bytes(&caller.user, upload.pages.iter().map(PreparedPage::size).sum());
        Ok(Reply::Status(match self.jobs.upload(tx, &mut self.space, caller, upload, room)? {
            (batch, Some(_)) => {
                self.jobs.follow_up(tx, &mut self.space)?;
                self.jobs.batch_status(&self.jobs.select(tx, caller, &Id::Batch(batch))?, tx.now)?
            }
            (batch, None) => BatchStatus { batch, owner: caller.user.to_string(), ..BatchStatus::default() },
        }))
    }

    /// Returns how many jobs it changed.
    pub(super) fn control(
        &mut self,
        tx: &mut Tx<'_>,
        caller: &Caller,
        id: &Id,
        control: Control,
    ) -> Result<u64> {
        let selection = &self.jobs.select(tx, caller, id)?;
        if let Some(owner) = self.jobs.owner(*selection.ranks.start()) {
            let is_anothers = caller.role != Role::Admin && *caller.user != *owner;
            match &control {
                Control::Rerun(rerun) if let Some(changes) = &rerun.changes => {
                    if is_anothers {
                        refuse!(
                            Forbidden,
                            "these jobs run as {owner}, so only they or an admin can change them; retry them unchanged, or submit your own"
                        );
                    }
                    self.admit_bytes(owner, changes.weight() as u64)?;
                }
                Control::SetGoal(_) if is_anothers => refuse!(
                    Forbidden,
                    "{owner} pays for these jobs, so only they or an admin can change their deadline or budget"
                ),
                _ => {}
            }
        }
        let kind = match control {
            Control::Cancel => "cancelled",
            Control::Hold => "held",
            Control::Release => "released",
            Control::Rerun(_) => "retried",
            Control::SetGoal(_) => "goal-changed",
            Control::Purge => "purged",
        };
        let remark = self.jobs.remark(kind, selection)?.because(Some(&format!("by {}", caller.user)));
        let (jobs, space) = (&mut self.jobs, &mut self.space);
        let changed = match control {
            Control::Cancel => jobs.cancel(tx, space, selection, &caller.user),
            Control::Hold => jobs.hold(tx, space, selection, true),
            Control::Release => jobs.hold(tx, space, selection, false),
            Control::Rerun(rerun) => jobs.rerun(tx, space, selection, *rerun),
            Control::SetGoal(goal) => jobs.set_goal(tx, selection, &goal),
            Control::Purge => jobs.purge(tx, space, selection),
        }?;
        (changed > 0).then(|| remark.of_jobs(changed).log(space)).transpose()?;
        Ok(changed)
    }
}
