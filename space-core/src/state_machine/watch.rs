//! Finds the changes in the event log that match a watcher's template.

use super::{Answer, Body, Context, Reply, Request, StateMachine};
use crate::caller::Caller;
use crate::error::Result;
use crate::jobs::Topic;
use crate::store::Tx;
use crate::tuples::{BloomFilter, Budget, Change, Documents, Event, Rank, TupleId};
use space_model::job::{JOB, NAMESPACE};
use space_model::template::Template;
use space_model::wire;
use std::sync::Arc;

/// A change of one tuple.
#[derive(Debug, Clone)]
pub struct TupleEvent {
    pub id: u64,
    pub change: Change,
    pub rank: Rank,
    pub body: Body,
}

impl TupleEvent {
    pub fn event(&self, space_url: &str) -> Result<wire::Event> {
        Ok(wire::Event {
            id: self.id,
            kind: self.change.word().into(),
            tuple: TupleId(self.rank).to_string(),
            xml: self.body.xml(space_url)?,
        })
    }
}

#[derive(Debug)]
pub struct EventPage {
    pub events: Vec<TupleEvent>,
    /// The id after which the next request continues.
    pub after: u64,
}

impl Reply for EventPage {}

/// Asks for the changes that match a template, and waits for the first.
pub struct ReadEvents {
    pub template: Arc<Template>,
    /// Without it, only the id of the latest event is wanted.
    pub after: Option<u64>,
}

impl Request for ReadEvents {
    type Reply = EventPage;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let Some(mut after) = self.after else {
            return Ok(Some(EventPage { events: Vec::new(), after: machine.space.log.last_id() }));
        };
        let events = machine.events(tx, &context.caller, &self.template, &mut after)?;
        if context.may_wait(tx) && events.is_empty() && after == machine.space.log.last_id() {
            return machine.retry_on(Topic::Log, context, Self { after: Some(after), ..self });
        }
        Ok(Some(EventPage { events, after }))
    }
}

impl StateMachine {
    /// The matching events in a slice of the log. `after` is advanced to the last event examined.
    fn events(
        &mut self,
        tx: &Tx<'_>,
        caller: &Caller,
        template: &Template,
        after: &mut u64,
    ) -> Result<Vec<TupleEvent>> {
        let (wanted, wants_jobs) = (BloomFilter::wanted_by(template), template.admits_root(NAMESPACE, JOB));
        let (mut seen, mut budget) = (Vec::new(), Budget::slices(8));
        while let Some((mut before, events)) = self.space.log.read(tx, *after)? {
            budget.spend(20 + 4 * events.len());
            for event in events {
                let last = before + event.count();
                while *after < last {
                    let found = match &event {
                        Event::Document(change, rank, sketch, size, owner)
                            if sketch.covers(&wanted) && caller.sees(owner.as_str()) =>
                        {
                            budget.spend_on_text(*size);
                            let document = Documents::read(tx, *rank)?;
                            template
                                .matches(document.root())
                                .then(|| (*change, *rank, Body::Text(document.text().into())))
                        }
                        Event::Others(change, _, note) if wants_jobs => {
                            match self.jobs.table.view_noted(tx, note, *after - before)? {
                                // All jobs of one event belong to one batch, so the rest are hidden from this caller too.
                                Some(job) if !caller.sees(&job.info.owner) => {
                                    budget.spend_on_text(job.weight() + note.len());
                                    *after = last - 1;
                                    None
                                }
                                Some(mut job) => {
                                    budget.spend_on_text(job.weight() + note.len());
                                    job.restrict_to(caller);
                                    template
                                        .matches(&job.tuple(&self.url)?)
                                        .then(|| (*change, job.rank, Body::Job(Box::new(job))))
                                }
                                None => None,
                            }
                        }
                        _ => {
                            *after = last - 1;
                            None
                        }
                    };
                    *after += 1;
                    seen.extend(found.map(|(change, rank, body)| TupleEvent {
                        id: *after,
                        change,
                        rank,
                        body,
                    }));
                    if !budget.spend(1) {
                        return Ok(seen);
                    }
                }
                before = last;
            }
        }
        Ok(seen)
    }
}
