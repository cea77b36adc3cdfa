//! Sets and lists the counts that hold for the whole space.

use super::{Answer, Context, Reply, Request, StateMachine};
use crate::error::refuse;
use crate::store::Tx;
use space_model::spec::Amount;
use space_model::wire::LimitList;

impl Reply for LimitList {}

pub struct ListLimits;

impl Request for ListLimits {
    type Reply = LimitList;

    fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        Ok(Some(LimitList { limits: machine.jobs.table.space_limits.list() }))
    }
}

/// Sets the limit of this name, or removes it.
pub struct SetLimit(pub String, pub Option<Amount>);

impl Request for SetLimit {
    type Reply = ();

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        let (Self(name, amount), jobs) = (self, &mut machine.jobs);
        let is_new = amount.is_some() && jobs.table.space_limits.most(&name).is_none();
        let mut listing =
            jobs.takers.iter().filter(|taker| taker.offer.iter().any(|offer| offer.named(&name).is_some()));
        if let Some(taker) = listing.find(|_| is_new) {
            refuse!(
                Conflict,
                "{} lists {name} under [resources], and with a limit of that name its jobs would also run on takers without it; choose another name",
                taker.name
            );
        }
        drop(listing);
        jobs.table.space_limits.set(tx, name, amount)?;
        jobs.takers.note_limits(jobs.table.space_limits.names());
        Ok(Some(()))
    }
}
