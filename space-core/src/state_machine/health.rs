//! Carries out the requests about sensors, remedies, incidents and quotes.

use super::{Answer, Context, Reply, Request, StateMachine};
use crate::store::Tx;
use space_model::wire::{Changed, IncidentList, QuoteList, QuoteRequest, SensorHistory};

impl Reply for IncidentList {}
impl Reply for QuoteList {}
impl Reply for SensorHistory {}

pub struct ListIncidents;

impl Request for ListIncidents {
    type Reply = IncidentList;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let lease = machine.jobs.takers.terms().lease;
        Ok(Some(IncidentList { incidents: machine.jobs.incidents.list(&context.caller, lease, tx.now) }))
    }
}

/// Has the name of a taker.
pub struct GetSensorHistory(pub String);

impl Request for GetSensorHistory {
    type Reply = SensorHistory;

    fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        machine.jobs.takers.sensor_history(&context.caller, &self.0).map(Some)
    }
}

pub struct RequestRemedy {
    pub taker: String,
    pub remedy: String,
}

impl Request for RequestRemedy {
    type Reply = Changed;

    fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        Ok(Some(Changed {
            changed: machine.jobs.takers.request_remedy(&context.caller, &self.taker, &self.remedy)?,
        }))
    }
}

pub struct GetQuotes(pub QuoteRequest);

impl Request for GetQuotes {
    type Reply = QuoteList;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let (jobs, owner) = (&machine.jobs, &context.caller.user);
        Ok(Some(QuoteList { quotes: jobs.scheduler().quote(&jobs.incidents, owner, self.0, tx.now)? }))
    }
}

#[cfg(test)]
impl StateMachine {
    pub fn takers(&self) -> &crate::takers::Takers {
        &self.jobs.takers
    }
}
