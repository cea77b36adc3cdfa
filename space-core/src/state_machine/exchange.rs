//! Parks and answers the takers' exchanges, and carries out the other requests about takers.

use super::room::Growth;
use super::{Answer, Class, Context, Pending, Reply, Request, StateMachine};
use crate::error::Result;
use crate::jobs::ReportOutcome;
use crate::store::Tx;
use crate::tuples::Holder;
use space_model::service::ServiceList;
use space_model::spec::SharedFolders;
use space_model::wire::{Changed, ExchangeReply, FolderSightings, Orders, Report, Stop, TakerList};

/// Takers try again at least this often while their server is down, so by then they are back.
const RECONNECTION: std::time::Duration = std::time::Duration::from_secs(10);

impl Reply for ExchangeReply {}
impl Reply for ServiceList {}
impl Reply for TakerList {}

/// Brings the reports of one or more takers, and waits for orders for them.
pub struct Exchange {
    pub reports: Vec<Report>,
    /// The name of the relay that they came through.
    pub relay: Option<String>,
}

impl Request for Exchange {
    type Reply = ExchangeReply;
    const CLASS: Class = Class::Heartbeat;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let results = self.reports.iter().flat_map(|report| &report.finished);
        if let Some(bytes) =
            results.map(|finished| finished.result.weight() as u64).reduce(|all, one| all + one)
        {
            machine.admit_growth(tx, Growth::Reports(bytes, &self.reports))?;
        }
        machine.exchange(tx, context.clone(), self).map(|()| None)
    }
}

pub struct ListTakers;

impl Request for ListTakers {
    type Reply = TakerList;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        Ok(Some(TakerList { takers: machine.jobs.takers.list(&machine.jobs.table, &context.caller, tx.now) }))
    }
}

pub struct ListServices;

impl Request for ListServices {
    type Reply = ServiceList;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let mut list = machine.jobs.takers.services(&context.caller);
        list.settling = machine.was_used && tx.now.monotonic < RECONNECTION;
        Ok(Some(list))
    }
}

/// Tells the takers of this name to leave.
pub struct StopTakers(pub String, pub Stop);

impl Request for StopTakers {
    type Reply = Changed;

    fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        Ok(Some(Changed {
            changed: machine.jobs.takers.stop(&mut machine.jobs.table, &context.caller, &self.0, self.1)?,
        }))
    }
}

/// Asks which takers see some folders of the caller's.
pub struct CheckFolders(pub SharedFolders);

impl Request for CheckFolders {
    type Reply = FolderSightings;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        Ok(Some(machine.jobs.takers.check_folders(&context.caller.user, &self.0, tx.now)))
    }
}

impl StateMachine {
    fn exchange(&mut self, tx: &mut Tx<'_>, mut context: Context, exchange: Exchange) -> Result<()> {
        let Exchange { reports, relay } = exchange;
        self.jobs.takers.admit(&context.caller.user, &reports)?;
        reports.iter().try_for_each(|report| self.refuse_names_of_limits(&context.caller.user, report))?;
        let mut may_wait = context.may_wait(tx);
        let (mut holders, mut takers) = (Vec::new(), Vec::new());
        for report in reports {
            let has_results = !report.finished.is_empty();
            let (heard, superseded) =
                self.jobs.apply_report(tx, &mut self.space, &context.caller, report, relay.as_deref())?;
            if let Some((earlier, Pending::Exchange(holders))) =
                superseded.and_then(|ticket| self.unpark(ticket))
            {
                self.reply_with(tx, earlier, vec![Orders::default(); holders.len()])?;
            }
            // Let waiting reads and takes see a returned job before this taker can be given it again.
            self.settle(tx)?;
            let orders = match heard {
                ReportOutcome::Ignored => Orders { resync: true, ..Orders::default() },
                ReportOutcome::Left => Orders::default(),
                ReportOutcome::Present(holder) => {
                    holders.push(holder);
                    self.jobs.orders(tx, &mut self.space, holder, has_results)?
                }
            };
            may_wait &= !has_results && orders == Orders::default();
            takers.push(orders);
        }
        if !may_wait || holders.len() < takers.len() {
            return self.reply_with(tx, context, takers);
        }
        let heartbeat =
            holders.iter().filter_map(|holder| self.jobs.takers.heartbeat(*holder)).min().unwrap_or_default();
        context.deadline = context.deadline.min(tx.now.monotonic + heartbeat);
        let (ticket, deadline) = (context.ticket, context.deadline);
        self.park(context, Pending::Exchange(holders.clone()), true, None)?;
        for holder in holders {
            self.jobs.takers.set_waiting(holder, ticket, true);
            self.jobs.takers.note_reply(holder, deadline);
        }
        Ok(())
    }

    pub(super) fn answer_exchange(
        &mut self,
        tx: &mut Tx<'_>,
        context: Context,
        holders: &[Holder],
    ) -> Result<()> {
        let takers = holders
            .iter()
            .map(|holder| self.jobs.orders(tx, &mut self.space, *holder, false))
            .collect::<Result<_>>()?;
        holders.iter().for_each(|holder| self.jobs.takers.note_reply(*holder, tx.now.monotonic));
        self.reply_with(tx, context, takers)
    }

    fn reply_with(&mut self, tx: &mut Tx<'_>, context: Context, takers: Vec<Orders>) -> Result<()> {
        let reply = ExchangeReply { takers, lease_seconds: self.jobs.takers.terms().lease.as_secs_f64() };
        self.reply_to::<Exchange>(tx, context, reply)
    }
}
