//! Implements the plain tuple space verbs for jobs: take, release and complete.

use crate::caller::{Caller, Name};
use crate::error::{Result, refuse};
use crate::jobs::Jobs;
use crate::jobs::records::{Hidden, Holding, Note, hidden_key};
use crate::space::{Change, Rank, Ranks, Space, Token};
use crate::store::Tx;
use space_model::job::{Cause, Completion, JobResult, Status};
use space_model::spec::JobSpec;
use std::time::Duration;

/// The result of a plain take: its lease, and the description to run if the job was NEW.
pub type Taken = (Option<(Token, Duration)>, Option<JobSpec>);

impl Jobs {
    /// Takes a job. A NEW job is always leased, and a DONE job is only hidden from templates. None if the job could not start.
    pub fn take(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        rank: Rank,
        (caller, taker): (&Caller, Option<&str>),
        mut term: Option<Duration>,
    ) -> Result<Option<Taken>> {
        let (token, mut spec) = (space.leases.mint(rank), None);
        if self.status(rank) == Some(Status::New) {
            let holding = (Holding::Alone(*term.get_or_insert(self.terms.lease)), Name::new(&caller.user));
            let started = self.start(tx, space, token, (taker.unwrap_or(&caller.user), holding), None)?;
            let Some((_, description)) = started else { return Ok(None) };
            spec = Some(description.spec);
        } else {
            self.hide(tx, space, rank, term.map(|term| (token.secret, term)))?;
        }
        term.into_iter().for_each(|term| space.leases.grant_single(token, term, tx.now));
        Ok(Some((term.map(|term| (token, term)), spec)))
    }

    fn hide(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        rank: Rank,
        lease: Option<(u64, Duration)>,
    ) -> Result<()> {
        let (batch, position) = self.position(tx, rank)?;
        let hidden: Hidden = (position, lease);
        tx.put(hidden_key(rank), &hidden)?;
        self.sets.hidden.insert(rank);
        self.done_leases.remove(&rank);
        self.done_leases.extend(lease.map(|(secret, _)| (rank, secret)));
        space.departed(rank);
        Self::log(
            space,
            if lease.is_some() { Change::Lease } else { Change::Take },
            1,
            &Note::Results(batch, position),
        )
    }

    /// Ends the leases on these DONE jobs.
    pub(in crate::jobs) fn end_done_leases(&mut self, space: &mut Space, ranks: &Ranks) {
        let Some((first, last)) = ranks.min().zip(ranks.max()) else { return };
        let leased = self.done_leases.extract_if(first..=last, |rank, _| ranks.contains(*rank));
        leased.for_each(|(rank, secret)| space.leases.end(Token { rank, secret }));
    }

    /// Ends a lease on a job without a result.
    pub fn release(&mut self, tx: &mut Tx<'_>, space: &mut Space, token: Token, cause: Cause) -> Result<()> {
        if self.done_leases.get(&token.rank) != Some(&token.secret) {
            self.revoke(space, token);
            return self.give_up(tx, space, token, cause);
        }
        self.end_done_leases(space, &[token.rank].into());
        tx.delete(hidden_key(token.rank));
        self.sets.hidden.remove(token.rank);
        space.arrived(token.rank, None);
        let (batch, position) = self.position(tx, token.rank)?;
        Self::log(space, Change::Release, 1, &Note::Results(batch, position))
    }

    pub fn set_term(&mut self, tx: &mut Tx<'_>, token: Token, term: Duration) -> Result<()> {
        if self.status(token.rank) == Some(Status::Done) {
            let hidden: Hidden = (self.position(tx, token.rank)?.1, Some((token.secret, term)));
            return tx.put(hidden_key(token.rank), &hidden);
        }
        self.amend(tx, token, |run| {
            if let Holding::Alone(old) = &mut run.holding {
                *old = term;
            }
            Ok(())
        })
    }

    /// Refuses a completion that does not suit the leased tuple, before anything changes.
    pub fn admit_completion(
        &mut self,
        tx: &Tx<'_>,
        (caller, token): (&Caller, Token),
        completion: Option<&Completion>,
    ) -> Result<()> {
        let (taker, completion) = match (self.run_of(token), completion) {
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
            .try_for_each(|name| self.admit_taker_name(caller, name))?;
        if let Some(named) = &completion.job {
            let id = self.view(tx, token.rank)?.info.id;
            if *named != id {
                refuse!(Invalid, "this lease is on job {id}, and cannot finish another");
            }
        }
        Ok(())
    }

    /// The user who holds the lease on a running job.
    pub fn held_by(&self, token: Token) -> Option<&str> {
        self.run_of(token).map(|run| run.by.as_str())
    }

    /// Refuses the name of a connected taker, so that nobody can pass a result off as that taker's.
    pub fn admit_taker_name(&self, caller: &Caller, name: &str) -> Result<()> {
        if self
            .takers
            .all
            .values()
            .any(|taker| taker.name == name && (caller.is_taker() || taker.is_seen_by(caller)))
        {
            refuse!(Conflict, "\"{name}\" is the name of a connected taker; use another");
        }
        Ok(())
    }

    pub fn complete(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        token: Token,
        completion: Option<Completion>,
    ) -> Result<()> {
        self.revoke(space, token);
        let Some(Completion { taker, result, .. }) = completion else {
            return self.hide(tx, space, token.rank, None);
        };
        if let Some(name) = taker
            && let Some(mut live) = self.unindex(token.rank)
        {
            live.runs
                .iter_mut()
                .filter(|run| run.secret == token.secret)
                .for_each(|run| run.attempt.taker.clone_from(&name));
            self.index(token.rank, live)?;
        }
        self.end_attempt(tx, space, token, result, false)
    }

    /// Keeps outputs that a running job has uploaded, for its result.
    pub fn attach(&mut self, tx: &mut Tx<'_>, token: Token, outputs: JobResult) -> Result<()> {
        if self.run_of(token).is_none() {
            refuse!(Invalid, "this lease is not on a running job, so it takes no output");
        }
        self.amend(tx, token, |run| {
            let mut all = run.uploaded.as_deref().cloned().unwrap_or_else(|| JobResult::exited(0));
            (all.stdout, all.stderr) = (outputs.stdout.or(all.stdout), outputs.stderr.or(all.stderr));
            all.files.extend(outputs.files);
            all.check()?;
            run.uploaded = Some(Box::new(all));
            Ok(())
        })
    }
}
