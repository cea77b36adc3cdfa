//! The requests that change nothing. One that has nothing to say yet waits for a topic.

use super::{Body, Context, Machine, Pending, Query, Reply, Seen};
use crate::error::{Result, refuse};
use crate::jobs::Topic;
use crate::space::{Budget, Documents, Event, Sketch};
use crate::store::Tx;
use space_model::id::Id;
use space_model::job::{JOB, NAMESPACE};
use space_model::template::Template;
use space_model::wire::SpaceInfo;

impl Machine {
    pub(super) fn query(&mut self, tx: &mut Tx<'_>, context: Context, mut query: Query) -> Result<()> {
        let may_wait = context.deadline > tx.now.monotonic;
        match self.evaluate(tx, &context.caller, &mut query, may_wait)? {
            Ok(reply) => self.answer(tx, context, Ok(reply)),
            Err(topic) => self.park(context, Pending::Query(query), true, Some(topic)),
        }
    }

    /// The reply, or the topic to wait for.
    fn evaluate(
        &mut self,
        tx: &Tx<'_>,
        caller: &str,
        query: &mut Query,
        may_wait: bool,
    ) -> Result<Result<Reply, Topic>> {
        let select = |id: &Id| self.jobs.select(tx, caller, id);
        Ok(Ok(match query {
            Query::Info => Reply::Info(self.info()),
            Query::Events { after: None, .. } => Reply::Events(Vec::new(), self.space.log.last_id()),
            Query::Events { template, after: Some(after) } => {
                let events = self.events(tx, template, after)?;
                if may_wait && events.is_empty() && *after == self.space.log.last_id() {
                    return Ok(Err(Topic::Log));
                }
                Reply::Events(events, *after)
            }
            Query::Status(id) => {
                let selection = select(id)?;
                // While the caller waits, "last" must not come to mean a later batch.
                if *id == Id::Last {
                    *id = Id::Batch(selection.batch);
                }
                match self.jobs.last_unfinished(&selection) {
                    Some(rank) if may_wait => return Ok(Err(Topic::Job(rank))),
                    _ => Reply::Status(self.jobs.batch_status(&selection, tx.now)?),
                }
            }
            Query::Batches { after, max } => Reply::Batches(self.jobs.list_batches(*after, *max, tx.now)?),
            Query::Job(id) => {
                let selection = select(id)?;
                if selection.ranks.start() != selection.ranks.end() {
                    refuse!(Invalid, "{id} is not one job; name one, such as {}.1", selection.batch);
                }
                match self.jobs.last_unfinished(&selection) {
                    Some(rank) if may_wait => return Ok(Err(Topic::Job(rank))),
                    _ => Reply::Jobs(vec![self.jobs.view(tx, *selection.ranks.start())?], false),
                }
            }
            Query::Jobs { within, filter, after, max } => {
                let after = after.as_ref().map(select).transpose()?.map(|selection| *selection.ranks.end());
                let within = within.as_ref().map(select).transpose()?;
                let (jobs, more) = self.jobs.list(tx, within, *filter, after, *max)?;
                Reply::Jobs(jobs, more)
            }
            Query::Results { of, order, after, max } => {
                let selection = select(of)?;
                if *of == Id::Last {
                    *of = Id::Batch(selection.batch);
                }
                let page = self.jobs.results(tx, &selection, *order, *after, *max)?;
                if may_wait && page.cursor == *after && !page.complete {
                    return Ok(Err(page.topic));
                }
                Reply::Results(page)
            }
            Query::Why(id) => Reply::Why(self.jobs.why(&select(id)?, tx.now)),
            Query::Takers => Reply::Takers(self.jobs.list_takers(tx.now)),
            Query::Data => Reply::Data(self.data.values().cloned().collect()),
        }))
    }

    pub(super) fn info(&self) -> SpaceInfo {
        let (documents, (jobs, visible_jobs)) = (&self.space.documents, self.jobs.counts());
        SpaceInfo {
            name: String::new(),
            tuples: documents.len() + visible_jobs,
            leased: documents.leased().len(),
            jobs,
            waiters: self.parking.len() as u64,
            partitions: documents.hint_infos(true),
            indexes: documents.hint_infos(false),
        }
    }

    /// The matching events in a slice of the log. `after` moves on to the last one looked at.
    fn events(&mut self, tx: &Tx<'_>, template: &Template, after: &mut u64) -> Result<Vec<Seen>> {
        let (wanted, wants_jobs) = (Sketch::wanted_by(template), template.admits_root(NAMESPACE, JOB));
        let (mut seen, mut budget) = (Vec::new(), Budget::slices(8));
        while let Some((mut before, events)) = self.space.log.read(tx, *after)? {
            budget.spend(20 + 4 * events.len());
            for event in events {
                let last = before + event.count();
                while *after < last {
                    let found = match &event {
                        Event::Document(change, rank, sketch, size) if sketch.covers(&wanted) => {
                            budget.spend_on_text(*size);
                            let document = Documents::read(tx, *rank)?;
                            template
                                .matches(document.root())
                                .then(|| (*change, *rank, Body::Text(document.text().into())))
                        }
                        Event::Others(change, _, note) if wants_jobs => {
                            match self.jobs.view_noted(tx, note, *after - before)? {
                                Some(job) => {
                                    budget.spend_on_text(job.weight() + note.len());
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
                    seen.extend(found.map(|(change, rank, body)| Seen { id: *after, change, rank, body }));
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
