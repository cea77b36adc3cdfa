//! Parks requests that have to wait, and resumes them.

use super::find::Read;
use super::{Answer, Context, Matches, Pending, Request, StateMachine};
use crate::error::{Error, Result, refuse};
use crate::jobs::Topic;
use crate::store::Tx;
use crate::tuples::Ticket;
use space_model::limits;

impl StateMachine {
    /// Parks a request until its topic is signalled or, if it is `timed`, until its deadline.
    pub(super) fn park(
        &mut self,
        context: Context,
        pending: Pending,
        timed: bool,
        topic: Option<Topic>,
    ) -> Result<()> {
        // The limit on takers bounds their exchanges, so that many takers leave others room to wait.
        let is_exchange = matches!(pending, Pending::Exchange(_));
        if let Some(refusal) = &self.closing {
            return Err(refusal.clone());
        } else if !is_exchange && self.parking.len() - self.parked_exchanges >= limits::WAITERS {
            refuse!(
                Busy,
                "{} requests are waiting in this space, which is its limit; try again later",
                limits::WAITERS
            );
        }
        self.parked_exchanges += usize::from(is_exchange);
        self.parked_keys.extend(context.keyed.map(|keyed| (keyed.key, context.ticket)));
        let (ticket, deadline) = (context.ticket, timed.then_some(context.deadline));
        self.parking.park(ticket, (context, pending), deadline, topic);
        Ok(())
    }

    /// Parks a read-only request, to be applied again when the topic is signalled or its deadline has passed.
    pub(super) fn retry_on<R: Request>(&mut self, topic: Topic, context: &Context, request: R) -> Answer<R> {
        self.park(context.clone(), Pending::Retry(Box::new(request)), true, Some(topic)).map(|()| None)
    }

    pub(super) fn unpark(&mut self, ticket: Ticket) -> Option<(Context, Pending)> {
        let (context, pending) = self.parking.unpark(ticket)?;
        context.keyed.map(|keyed| self.parked_keys.remove(&keyed.key));
        match &pending {
            Pending::Find(_) => self.space.waiters.remove(ticket),
            Pending::Exchange(holders) => {
                self.parked_exchanges -= 1;
                holders.iter().for_each(|holder| self.jobs.takers.set_waiting(*holder, ticket, false))
            }
            Pending::Retry(_) => {}
        }
        Some((context, pending))
    }

    /// Resumes a parked request whose topic was signalled or whose deadline has passed.
    pub(super) fn resume(&mut self, tx: &mut Tx<'_>, ticket: Ticket) -> Result<()> {
        let Some((context, pending)) = self.unpark(ticket) else { return Ok(()) };
        let outcome = match pending {
            Pending::Find(_) => self.reply_to::<Read>(tx, context.clone(), Matches::default()),
            Pending::Retry(request) => request.run(self, tx, &context),
            Pending::Exchange(holders) => self.answer_exchange(tx, context.clone(), &holders),
        };
        outcome.or_else(|error| self.answer(tx, context, Err(error)))
    }

    /// Forgets a request whose caller has gone.
    pub(super) fn hang_up(&mut self, ticket: Ticket) {
        if self.unpark(ticket).is_some() {
            self.space.scans.retain(|(scanning, _)| *scanning != ticket);
        }
    }

    /// Answers every parked request with this refusal, and refuses to park any more.
    pub(super) fn close(&mut self, refusal: Error) {
        for ticket in self.parking.tickets() {
            self.hang_up(ticket);
            self.replies.push((ticket, Err(refusal.clone())));
        }
        self.closing = Some(refusal);
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Call, Exchange, Input, Settings};
    use super::*;
    use crate::caller::Caller;
    use crate::store::{Now, memory::MemoryStore};
    use space_model::wire::Report;
    use std::time::Duration;

    struct Wait;

    impl Request for Wait {
        type Reply = ();

        fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, context: &Context) -> Answer<Self> {
            machine.retry_on(Topic::Job(0), context, self)
        }
    }

    fn call(ticket: Ticket, request: impl Request) -> Input {
        Input::Call(Call::new(ticket, Caller::admin(), None, Duration::from_secs(9), request).into())
    }

    fn poll(ticket: Ticket) -> Input {
        let (name, incarnation) = (ticket.to_string(), ticket.to_string());
        let (offer, holding) = (Some(Default::default()), Some(Vec::new()));
        let report = Report { name, incarnation, number: 1, offer, holding, ..Report::default() };
        call(ticket, Exchange { reports: vec![report], relay: None })
    }

    #[test]
    fn takers_and_other_waiting_requests_leave_each_other_room() {
        let (store, most) = (MemoryStore::default(), limits::WAITERS as Ticket);
        let tx = || Tx::new(&store, Now::default());
        let mut machine = StateMachine::load(&tx(), &Settings::default(), [0; 32]).unwrap();
        let waits = (1..=most + 1).map(|ticket| call(ticket, Wait));
        let inputs = [poll(0)].into_iter().chain(waits).chain([poll(most + 2)]);
        let replies = machine.round(tx(), inputs).unwrap().replies;
        let answered: Vec<_> = replies.iter().map(|(ticket, reply)| (*ticket, reply.is_ok())).collect();
        assert_eq!(answered, [(most + 1, false)]);
    }
}
