//! Implements the plain tuple space verbs for jobs: take, release and complete.

use super::Attempts;
use crate::caller::{Caller, Name};
use crate::error::{Result, refuse};
use crate::table::{Hidden, Holding, Note, hidden_key};
use crate::tuples::{Change, Rank, Token};
use space_model::job::{Cause, Completion, JobResult, Status};
use space_model::spec::JobSpec;
use std::time::Duration;

/// The result of a plain take: its lease, and the description to run if the job was NEW.
pub type Taken = (Option<(Token, Duration)>, Option<JobSpec>);

impl Attempts<'_, '_> {
    /// Takes a job. A NEW job is always leased, and a DONE job is only hidden from templates. None if the job could not start.
    pub fn take(
        &mut self,
        rank: Rank,
        (caller, taker): (&Caller, Option<&str>),
        mut term: Option<Duration>,
    ) -> Result<Option<Taken>> {
        let (token, mut spec) = (self.space.leases.mint(rank), None);
        if self.table.status(rank) == Some(Status::New) {
            let holding =
                (Holding::Alone(*term.get_or_insert(self.takers.terms().lease)), Name::new(&caller.user));
            let started = self.start(token, (taker.unwrap_or(&caller.user), holding), None)?;
            let Some((_, description)) = started else { return Ok(None) };
            spec = Some(description.spec);
        } else {
            self.hide(rank, term.map(|term| (token.secret, term)))?;
        }
        term.into_iter().for_each(|term| self.space.leases.grant_single(token, term, self.tx.now));
        Ok(Some((term.map(|term| (token, term)), spec)))
    }

    fn hide(&mut self, rank: Rank, lease: Option<(u64, Duration)>) -> Result<()> {
        let (batch, position) = self.table.position(self.tx, rank)?;
        let hidden: Hidden = (position, lease);
        self.tx.put(hidden_key(rank), &hidden)?;
        self.table.sets.hidden.insert(rank);
        self.table.done_leases.remove(&rank);
        self.table.done_leases.extend(lease.map(|(secret, _)| (rank, secret)));
        self.space.departed(rank);
        Note::Results(batch, position).log(
            self.space,
            if lease.is_some() { Change::Lease } else { Change::Take },
            1,
        )
    }

    /// Ends a lease on a job without a result.
    pub fn release(&mut self, token: Token, cause: Cause) -> Result<()> {
        if self.table.done_leases.get(&token.rank) != Some(&token.secret) {
            self.revoke(token);
            return self.give_up(token, cause);
        }
        self.table.end_done_leases(self.space, &[token.rank].into());
        self.tx.delete(hidden_key(token.rank));
        self.table.sets.hidden.remove(token.rank);
        self.space.arrived(token.rank, None);
        let (batch, position) = self.table.position(self.tx, token.rank)?;
        Note::Results(batch, position).log(self.space, Change::Release, 1)
    }

    pub fn set_term(&mut self, token: Token, term: Duration) -> Result<()> {
        if self.table.status(token.rank) == Some(Status::Done) {
            let hidden: Hidden = (self.table.position(self.tx, token.rank)?.1, Some((token.secret, term)));
            return self.tx.put(hidden_key(token.rank), &hidden);
        }
        self.table.amend(self.tx, token, |run| {
            if let Holding::Alone(old) = &mut run.holding {
                *old = term;
            }
            Ok(())
        })
    }

    /// Refuses a completion that does not suit the leased tuple, before anything changes.
    pub fn admit_completion(
        &self,
        (caller, token): (&Caller, Token),
        completion: Option<&Completion>,
    ) -> Result<()> {
        let (taker, completion) = match (self.table.run_of(token), completion) {
            (Some(run), Some(completion)) => (&run.attempt.taker, completion),
            (Some(_), None) => refuse!(
                Invalid,
                "a job is completed with its result: {{\"exit_code\":0}} as JSON, or a <Job> with Status DONE"
            ),
            (None, Some(_)) => refuse!(Invalid, "this lease is not on a running job, so it takes no result"),
            (None, None) => return Ok(()),
        };
        completion
            .taker
            .iter()
            .filter(|name| *name != taker)
            .try_for_each(|name| self.takers.admit_name(caller, name))?;
        if let Some(named) = &completion.job {
            let id = self.table.view(self.tx, token.rank)?.info.id;
            if *named != id {
                refuse!(Invalid, "this lease is on job {id}, and cannot finish another");
            }
        }
        Ok(())
    }

    pub fn complete(&mut self, token: Token, completion: Option<Completion>) -> Result<()> {
        self.revoke(token);
        let Some(Completion { taker, result, .. }) = completion else {
            return self.hide(token.rank, None);
        };
        if let Some(name) = taker
            && let Some(mut live) = self.detach_record(token.rank)
        {
            live.runs
                .iter_mut()
                .filter(|run| run.secret == token.secret)
                .for_each(|run| run.attempt.taker.clone_from(&name));
            self.attach_record(token.rank, live)?;
        }
        self.end_attempt(token, result, false)
    }

    /// Keeps outputs that a running job has uploaded, for its result.
    pub fn attach(&mut self, token: Token, outputs: JobResult) -> Result<()> {
        if self.table.run_of(token).is_none() {
            refuse!(Invalid, "this lease is not on a running job, so it takes no output");
        }
        self.table.amend(self.tx, token, |run| {
            let mut all = run.uploaded.as_deref().cloned().unwrap_or_else(|| JobResult::exited(0));
            (all.stdout, all.stderr) = (outputs.stdout.or(all.stdout), outputs.stderr.or(all.stderr));
            all.files.extend(outputs.files);
            all.check()?;
            run.uploaded = Some(Box::new(all));
            Ok(())
        })
    }
}
