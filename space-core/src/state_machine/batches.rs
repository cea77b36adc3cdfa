//! Carries out the requests that submit jobs, and those by which an owner controls them.

use super::room::Growth;
use super::{Answer, Context, Request, StateMachine};
use crate::error::refuse;
use crate::history;
use crate::jobs::{Append, PreparedPage, Upload};
use crate::store::Tx;
use crate::table::Opening;
use space_model::id::Id;
use space_model::job::Outcome;
use space_model::spec::Goal;
use space_model::wire::{BatchStatus, Changed, Close, Rerun, Role};

impl Request for Upload {
    type Reply = BatchStatus;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let (caller, size) = (&context.caller, self.pages.iter().map(PreparedPage::size).sum());
        machine.admit_growth(tx, Growth::Data(size))?;
        let room = machine.admit_bytes(&caller.user, size);
        Ok(Some(match machine.jobs.submit(tx, &mut machine.space, caller, self, room)? {
            (batch, Some(_)) => {
                machine.jobs.follow_up(tx, &mut machine.space)?;
                machine
                    .jobs
                    .batch_status(&machine.jobs.table.select(tx, caller, &Id::Batch(batch))?, tx.now)?
            }
            (batch, None) => BatchStatus { batch, owner: caller.user.to_string(), ..BatchStatus::default() },
        }))
    }
}

impl Request for Append {
    type Reply = BatchStatus;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let id = machine.jobs.whole_batch(tx, &context.caller, &self.to)?;
        let owner = &machine.jobs.table.batch(id)?.header.owner;
        if *owner != *context.caller.user {
            refuse!(Forbidden, "the jobs of batch {id} run as {owner}, so only they can append to it");
        }
        // A stream's program tells its jobs apart by their indexes, so it must be alone in appending. It names the batch's
        // creation time, which `space submit --append` does not.
        let opening = machine.jobs.table.batch(id)?.header.rare.opening.unwrap_or_default();
        if opening.is_stream && !opening.is_closed && context.caller.batch_created.is_none() {
            refuse!(
                Conflict,
                "batch {id} takes jobs only from the program that has opened it; submit these as a new batch"
            );
        }
        if let size @ 1.. = self.pages.iter().map(PreparedPage::size).sum() {
            machine.admit_growth(tx, Growth::Data(size))?;
        }
        let added = machine.jobs.append(tx, &mut machine.space, id, (self.key, self.pages))?;
        machine.jobs.follow_up(tx, &mut machine.space)?;
        let status = machine.jobs.batch_status(&machine.jobs.table.batch(id)?.whole(), tx.now)?;
        Ok(Some(BatchStatus { id: (!added.is_empty()).then(|| Id::Range(id, added).to_string()), ..status }))
    }
}

/// Closes an open batch, as failed if there is a reason for that. Closing it again changes nothing, but a stream's
/// owner is told if it was cut short.
pub struct CloseBatch(pub Id, pub Close);

impl Request for CloseBatch {
    type Reply = BatchStatus;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let (id, caller) = (machine.jobs.whole_batch(tx, &context.caller, &self.0)?, &context.caller);
        let owner = &machine.jobs.table.batch(id)?.header.owner;
        if caller.role != Role::Admin && *owner != *caller.user {
            refuse!(
                Forbidden,
                "only {owner} or an admin can declare batch {id} complete; cancelling closes it too"
            );
        }
        let Opening { is_stream, is_cut_short, .. } =
            machine.jobs.table.batch(id)?.header.rare.opening.unwrap_or_default();
        if is_cut_short && self.1.end_of_stream && self.1.failure.is_none() {
            refuse!(Conflict, "batch {id} was cut short, so it may lack jobs; see `space why {id}`");
        }
        let early = || format!("{} closed the batch before its input had ended", caller.user);
        let failure = self.1.failure.or_else(|| (is_stream && !self.1.end_of_stream).then(early));
        machine.jobs.close(tx, &mut machine.space, id, failure.map(|reason| (Outcome::Failed, reason)))?;
        machine.jobs.follow_up(tx, &mut machine.space)?;
        machine.jobs.batch_status(&machine.jobs.table.batch(id)?.whole(), tx.now).map(Some)
    }
}

/// Gives up the batch with this number, whose last part has not come.
pub struct AbandonUpload(pub u64);

impl Request for AbandonUpload {
    type Reply = ();

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        machine.jobs.abandon(tx, &context.caller.user, self.0).map(Some)
    }
}

/// What an owner does to jobs.
pub enum Control {
    Cancel,
    CancelUnstarted,
    Hold,
    Release,
    Rerun(Box<Rerun>),
    Purge,
    SetGoal(Goal),
}

/// Applies a control to a batch, a range or one job.
pub struct ControlJobs(pub Id, pub Control);

impl Request for ControlJobs {
    type Reply = Changed;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let (Self(id, control), caller) = (self, &context.caller);
        let selection = &machine.jobs.table.select_to_change(tx, caller, &id)?;
        let owner = &machine.jobs.table.batch(selection.batch)?.header.owner;
        let is_anothers = caller.role != Role::Admin && *caller.user != *owner;
        match &control {
            Control::Rerun(rerun) if let Some(changes) = &rerun.changes => {
                if is_anothers {
                    refuse!(
                        Forbidden,
                        "these jobs run as {owner}, so only they or an admin can change them; retry them unchanged, or submit your own"
                    );
                }
                machine.admit_bytes(owner, changes.weight() as u64)?;
            }
            Control::Rerun(rerun) if rerun.succeeded && is_anothers => {
                refuse!(Forbidden, "only {owner} or an admin can replace the results of these jobs")
            }
            Control::SetGoal(_) if is_anothers => refuse!(
                Forbidden,
                "{owner} pays for these jobs, so only they or an admin can change their deadline or budget"
            ),
            _ => {}
        }
        let kind = match control {
            Control::Cancel | Control::CancelUnstarted => "cancelled",
            Control::Hold => "held",
            Control::Release => "released",
            Control::Rerun(_) => "retried",
            Control::SetGoal(_) => "goal-changed",
            Control::Purge => "purged",
        };
        let remark = history::remark_on(&machine.jobs.table, kind, selection)?
            .because(Some(&format!("by {}", caller.user)));
        let (jobs, space) = (&mut machine.jobs, &mut machine.space);
        let changed = match control {
            Control::Cancel => jobs.cancel(tx, space, selection, &caller.user),
            Control::CancelUnstarted => jobs.cancel_unstarted(tx, space, selection, &caller.user),
            Control::Hold => jobs.hold(tx, space, selection, true),
            Control::Release => jobs.hold(tx, space, selection, false),
            Control::Rerun(rerun) => jobs.rerun(tx, space, selection, *rerun),
            Control::SetGoal(goal) => jobs.set_goal(tx, selection, &goal),
            Control::Purge => jobs.purge(tx, space, selection),
        }?;
        (changed > 0).then(|| remark.of_jobs(changed).log(space)).transpose()?;
        Ok(Some(Changed { changed }))
    }
}
