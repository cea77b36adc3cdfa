//! Sets and lists the counts that hold for the whole space.

use super::{Answer, Context, Reply, Request, StateMachine};
use crate::error::{Result, refuse};
use crate::store::Tx;
use space_model::spec::Amount;
use space_model::wire::{LimitList, Report};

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

impl StateMachine {
    /// Refuses a new taker that lists a limit's name as its own resource, since jobs that want that would run anywhere.
    pub(super) fn refuse_names_of_limits(&self, user: &str, report: &Report) -> Result<()> {
        let Some(offer) = report.offer.as_ref().filter(|offer| offer.site.is_none()) else { return Ok(()) };
        let is_new = self.jobs.takers.find(user, &report.incarnation).is_none()
            && report.holding.as_ref().is_none_or(|leases| leases.is_empty());
        let mut names = self.jobs.table.space_limits.names().iter();
        if let Some(name) = names.find(|name| is_new && offer.named(name).is_some()) {
            refuse!(
                Conflict,
                "{name} is a limit of the space, so its jobs run on any taker; rename it under [resources], or have an admin run `space limit rm {name}`"
            );
        }
        Ok(())
    }
}
