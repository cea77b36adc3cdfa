//! Parks and answers the takers' exchanges. One exchange can speak for several takers.

use super::{Context, Pending, Reply, StateMachine};
use crate::error::Result;
use crate::jobs::ReportOutcome;
use crate::space::Holder;
use crate::store::Tx;
use space_model::wire::{ExchangeReply, Orders, Report};

impl StateMachine {
    pub(super) fn exchange(
        &mut self,
        tx: &mut Tx<'_>,
        mut context: Context,
        reports: Vec<Report>,
        relay: Option<String>,
    ) -> Result<()> {
        self.jobs.admit_takers(&context.caller.user, &reports)?;
        let mut may_wait = context.deadline > tx.now.monotonic;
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
            holders.iter().filter_map(|holder| self.jobs.heartbeat(*holder)).min().unwrap_or_default();
        context.deadline = context.deadline.min(tx.now.monotonic + heartbeat);
        let (ticket, deadline) = (context.ticket, context.deadline);
        self.park(context, Pending::Exchange(holders.clone()), true, None)?;
        for holder in holders {
            self.jobs.set_waiting(holder, ticket, true);
            self.jobs.note_reply(holder, deadline);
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
        holders.iter().for_each(|holder| self.jobs.note_reply(*holder, tx.now.monotonic));
        self.reply_with(tx, context, takers)
    }

    fn reply_with(&mut self, tx: &mut Tx<'_>, context: Context, takers: Vec<Orders>) -> Result<()> {
        let reply = ExchangeReply { takers, lease_seconds: self.jobs.terms.lease.as_secs_f64() };
        self.answer(tx, context, Ok(Reply::Orders(reply)))
    }
}
