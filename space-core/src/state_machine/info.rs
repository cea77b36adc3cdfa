//! Describes the space as a whole, and changes its hints and its scheduling policy.

use super::{Answer, Context, Request, StateMachine};
use crate::caller::Caller;
use crate::scheduler::Policy;
use crate::store::Tx;
use space_model::wire::{Hints, SpaceInfo};

pub struct GetInfo;

impl Request for GetInfo {
    type Reply = SpaceInfo;

    fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        Ok(Some(machine.info(&context.caller)))
    }
}

pub struct SetHints(pub Hints);

impl Request for SetHints {
    type Reply = SpaceInfo;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        machine.space.documents.set_hints(tx, &self.0)?;
        Ok(Some(machine.info(&context.caller)))
    }
}

pub struct SetPolicy(pub &'static dyn Policy);

impl Request for SetPolicy {
    type Reply = ();

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        machine.jobs.set_policy(tx, self.0).map(Some)
    }
}

impl StateMachine {
    fn info(&self, caller: &Caller) -> SpaceInfo {
        let (documents, (jobs, visible_jobs)) =
            (&self.space.documents, self.jobs.table.counts(caller.only()));
        let mut info = SpaceInfo {
            tuples: documents.len(),
            leased: documents.leased().len(),
            jobs,
            policy: self.jobs.scheduler().plans.policy().name().into(),
            waiters: self.parking.len() as u64,
            partitions: documents.hint_infos(true),
            indexes: documents.hint_infos(false),
            ..SpaceInfo::default()
        };
        if let Some(owner) = caller.only() {
            let own = documents.of(owner).map(|owned| &owned.ranks);
            info.leased = own.map_or(0, |ranks| ranks.intersection_len(documents.leased()));
            info.tuples = own.map_or(0, |ranks| ranks.len()) - info.leased;
            info.waiters =
                self.parking.requests().filter(|(context, _)| *context.caller.user == *owner).count() as u64;
            // An index holds the values of all owners, so a caller who sees only their own gets no statistics.
            for hint in info.partitions.iter_mut().chain(&mut info.indexes) {
                (hint.values, hint.counts) = Default::default();
            }
        }
        SpaceInfo { tuples: info.tuples + visible_jobs, ..info }
    }
}
