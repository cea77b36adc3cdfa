//! Carries out the requests that the holder of a lease makes.

use super::room::Growth;
use super::write::Write;
use super::{Answer, Class, Context, Reply, Request, StateMachine, Written};
use crate::attempts;
use crate::caller::Caller;
use crate::error::{Kind, Result, refuse};
use crate::store::Tx;
use crate::tuples::{Change, Holder, Token};
use space_model::job::{Cause, JobResult};
use space_model::spec::JobSpec;
use space_model::wire::{Checkpoint, Role};
use std::time::Duration;

impl StateMachine {
    /// Checks that the caller may use this lease. A running job's lease is only for its taker or an admin.
    /// Any other lease is for whoever sees its tuple.
    fn holder(&self, caller: &Caller, token: Token) -> Result<Holder> {
        let is_theirs = match self.jobs.table.held_by(token) {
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
}

/// Starts a fresh term, of a new length if one is given.
pub struct Renew(pub Token, pub Option<Duration>);

impl Request for Renew {
    type Reply = ();
    const CLASS: Class = Class::Heartbeat;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let Self(token, term) = self;
        let holder = machine.holder(&context.caller, token)?;
        machine.space.leases.renew(holder, term, tx.now);
        match term {
            Some(term) if machine.is_document(token) => machine.space.documents.set_term(tx, token, term)?,
            Some(term) => machine.jobs.attempts(tx, &mut machine.space).set_term(token, term)?,
            None => {}
        }
        Ok(Some(()))
    }
}

/// Puts the leased tuple or job back.
pub struct Release(pub Token);

impl Request for Release {
    type Reply = ();

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let Self(token) = self;
        machine.holder(&context.caller, token)?;
        match machine.is_document(token) {
            true => machine.space.release(tx, token)?,
            false => machine.jobs.attempts(tx, &mut machine.space).release(token, Cause::Released)?,
        }
        Ok(Some(()))
    }
}

/// Removes the leased tuple or finishes the job, and writes tuples in the same step.
pub struct Complete(pub Token, pub Write);

impl Request for Complete {
    type Reply = Written;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let (Self(token, mut write), caller) = (self, &context.caller);
        machine.admit_growth(tx, Growth::Results(write.size()))?;
        machine.holder(caller, token)?;
        let completion = write.completion.take().map(|completion| *completion);
        machine
            .jobs
            .attempts(tx, &mut machine.space)
            .admit_completion((caller, token), completion.as_ref())?;
        let is_own =
            machine.space.documents.of(&caller.user).is_some_and(|owned| owned.ranks.contains(token.rank));
        let written = machine.write(tx, caller, write, is_own.into())?;
        match machine.is_document(token) {
            true => machine.space.remove(tx, token.rank, Change::Take)?,
            false => machine.jobs.attempts(tx, &mut machine.space).complete(token, completion)?,
        }
        Ok(Some(Written(written)))
    }
}

/// Adds outputs to the running job with this lease.
pub struct AttachOutputs(pub Token, pub JobResult);

impl Request for AttachOutputs {
    type Reply = ();

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let Self(token, outputs) = self;
        machine.admit_growth(tx, Growth::Results(outputs.weight() as u64))?;
        machine.holder(&context.caller, token)?;
        machine.jobs.attempts(tx, &mut machine.space).attach(token, outputs).map(Some)
    }
}

/// Replaces the restart files of the running job with this lease.
pub struct SaveCheckpoint(pub Token, pub Checkpoint);

impl Request for SaveCheckpoint {
    type Reply = ();

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let Self(token, checkpoint) = self;
        machine.admit_growth(tx, Growth::Data(0))?;
        machine.holder(&context.caller, token)?;
        machine.jobs.attempts(tx, &mut machine.space).keep_checkpoint(token, checkpoint).map(Some)
    }
}

/// Asks the taker to upload the live output of the running job with this lease.
pub struct FollowOutput(pub Token);

impl Request for FollowOutput {
    type Reply = ();

    fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        if let Some(holder) = machine.space.leases.holder(self.0) {
            machine.jobs.takers.follow(holder, self.0);
        }
        Ok(Some(()))
    }
}

#[derive(Debug)]
pub struct LeasedJob {
    pub owner: String,
    /// The description that the attempt was given.
    pub spec: JobSpec,
}

impl Reply for LeasedJob {}

/// Asks for the running job on which the caller holds this lease.
pub struct GetLeasedJob(pub Token);

impl Request for GetLeasedJob {
    type Reply = LeasedJob;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let Self(token) = self;
        machine.holder(&context.caller, token)?;
        let Some((spec, owner)) =
            attempts::assigned(&machine.jobs.table, tx, token)?.zip(machine.jobs.table.owner(token.rank))
        else {
            refuse!(StaleLease, "this lease is not on a running job");
        };
        Ok(Some(LeasedJob { owner: owner.into(), spec }))
    }
}
