//! Answers the read-only requests. One that has no answer yet is parked until its topic is signalled.

use super::{Body, Context, Pending, Query, Reply, Seen, StateMachine};
use crate::caller::Caller;
use crate::error::{Result, refuse};
use crate::jobs::{ResultPage, Topic};
use crate::space::{BloomFilter, Budget, Documents, Event};
use crate::store::Tx;
use space_model::id::Id;
use space_model::job::{JOB, NAMESPACE};
use space_model::template::Template;
use space_model::wire::SpaceInfo;

impl StateMachine {
    pub(super) fn query(&mut self, tx: &mut Tx<'_>, context: Context, mut query: Query) -> Result<()> {
        let may_wait = context.deadline > tx.now.monotonic;
        match self.evaluate(tx, &context.caller, &mut query, may_wait)? {
            Ok(mut reply) => {
                if let Reply::Jobs(jobs, _) | Reply::Results(ResultPage { jobs, .. }) = &mut reply {
                    jobs.iter_mut().for_each(|job| job.restrict_to(&context.caller));
                }
                self.answer(tx, context, Ok(reply))
            }
            Err(topic) => self.park(context, Pending::Query(query), true, Some(topic)),
        }
    }

    /// The reply, or the topic to wait for.
    fn evaluate(
        &mut self,
        tx: &Tx<'_>,
        caller: &Caller,
        query: &mut Query,
        may_wait: bool,
    ) -> Result<Result<Reply, Topic>> {
        let select = |id: &Id| self.jobs.select(tx, caller, id);
        Ok(Ok(match query {
            Query::Info => Reply::Info(self.info(caller)),
            Query::Events { after: None, .. } => Reply::Events(Vec::new(), self.space.log.last_id()),
            Query::Events { template, after: Some(after) } => {
                let events = self.events(tx, caller, template, after)?;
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
                    _ => Reply::Status(self.jobs.batch_forecast(&selection, tx.now)?),
                }
            }
            Query::Batches(filter) => Reply::Batches(self.jobs.list_batches(caller, *filter, tx.now)?),
            Query::History(wanted, of) => {
                // A batch's events outlive it, so its number is accepted even after a purge.
                wanted.batch = match of.take() {
                    Some(Id::Batch(batch)) => Some(batch),
                    Some(id) => Some(select(&id)?.batch),
                    None => wanted.batch,
                };
                let history = self.jobs.list_events(tx, &self.space.log, caller, wanted)?;
                if may_wait && history.events.is_empty() && history.complete && !history.missed {
                    wanted.after = history.cursor;
                    return Ok(Err(Topic::Log));
                }
                Reply::History(history)
            }
            Query::Trend(span) => Reply::Trend(self.jobs.trend(caller.only(), *span, tx.now.wall)),
            Query::Failures(id) => {
                let selection = select(id)?;
                Reply::Failures(self.jobs.failures(tx, &selection)?)
            }
            Query::Timeline(id) => {
                let batch = select(id)?.batch;
                Reply::Timeline(self.jobs.timeline(tx, batch)?)
            }
            Query::Depths => Reply::Depths(self.jobs.depths(caller.only())),
            Query::Job(id) => {
                let selection = select(id)?;
                if selection.ranks.start() != selection.ranks.end() {
                    refuse!(Invalid, "{id} is not one job; name one, such as {}.1", selection.batch);
                }
                match self.jobs.last_unfinished(&selection) {
                    Some(rank) if may_wait => return Ok(Err(Topic::Job(rank))),
                    _ => Reply::Jobs(vec![self.jobs.view(tx, *selection.ranks.start())?], None),
                }
            }
            Query::Jobs { within, filter, after, max } => {
                let after = after.as_ref().map(select).transpose()?.map(|selection| *selection.ranks.end());
                let within = within.as_ref().map(select).transpose()?;
                let (jobs, next) = self.jobs.list(tx, (caller.only(), within), filter, after, *max)?;
                Reply::Jobs(jobs, next)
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
            Query::Steps { of, after, max } => {
                Reply::Steps(self.jobs.list_steps(&select(of)?, *after, *max)?)
            }
            Query::Takers => Reply::Takers(self.jobs.list_takers(caller, tx.now)),
            Query::Data(None) => Reply::Data(self.data.list(caller).cloned().collect()),
            Query::Data(Some(name)) => Reply::Data(vec![self.data.get(caller, name)?.clone()]),
            Query::Usage(user) => Reply::Usage(self.usage(user)),
            Query::UsageReport => Reply::UsageReport(self.jobs.usage_table.report(caller.only())),
            Query::Leased(token) => {
                self.holder(caller, *token)?;
                let Some((spec, owner)) = self.jobs.assigned(tx, *token)?.zip(self.jobs.owner(token.rank))
                else {
                    refuse!(StaleLease, "this lease is not on a running job");
                };
                Reply::Leased(owner.into(), Box::new(spec))
            }
        }))
    }

    pub(super) fn info(&self, caller: &Caller) -> SpaceInfo {
        let (documents, (jobs, visible_jobs)) = (&self.space.documents, self.jobs.counts(caller.only()));
        let mut info = SpaceInfo {
            tuples: documents.len(),
            leased: documents.leased().len(),
            jobs,
            policy: self.jobs.policy.name().into(),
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

    /// The matching events in a slice of the log. `after` is advanced to the last event examined.
    fn events(
        &mut self,
        tx: &Tx<'_>,
        caller: &Caller,
        template: &Template,
        after: &mut u64,
    ) -> Result<Vec<Seen>> {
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
                            match self.jobs.view_noted(tx, note, *after - before)? {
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
