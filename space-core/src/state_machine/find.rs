//! Implements read, take and count: first a search, then a wait if nothing matched.

use super::room::Growth;
use super::{Answer, Body, Class, Context, Found, Matches, Pending, Reply, Request, StateMachine};
use crate::caller::Caller;
use crate::error::{Result, refuse};
use crate::jobs::Jobs;
use crate::store::Tx;
use crate::tuples::{Change, Documents, Rank, Search};
use space_model::job::Status;
use space_model::limits;
use space_model::template::Template;
use space_model::wire::Explanation;
use std::sync::Arc;
use std::time::Duration;

/// Reads the best matches of a template, and waits for the first.
pub struct Read {
    pub template: Arc<Template>,
    pub after: Option<Rank>,
    pub max: usize,
}

impl Request for Read {
    type Reply = Matches;
    const CLASS: Class = Class::Read;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let Self { template, after, max } = self;
        machine.find(tx, context.clone(), Find { verb: Verb::Read, template, after, max }).map(|()| None)
    }
}

/// Takes the best matches of a template, and waits for the first.
pub struct Take {
    pub template: Arc<Template>,
    pub max: usize,
    pub lease: Option<Duration>,
    /// The name recorded on the jobs that the caller takes.
    pub taker: Option<String>,
}

impl Request for Take {
    type Reply = Matches;
    const CLASS: Class = Class::Take;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let Self { template, max, lease, taker } = self;
        machine.admit_growth(tx, Growth::Take)?;
        let find = Find { verb: Verb::Take { lease, taker }, template, after: None, max };
        machine.find(tx, context.clone(), find).map(|()| None)
    }
}

#[derive(Debug)]
pub struct Counted {
    pub count: u64,
    pub explanation: Explanation,
}

impl Reply for Counted {}

/// Counts the matches of a template.
pub struct Count(pub Arc<Template>);

impl Request for Count {
    type Reply = Counted;
    const CLASS: Class = Class::Read;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let find = Find { verb: Verb::Count, template: self.0, after: None, max: 1 };
        machine.find(tx, context.clone(), find).map(|()| None)
    }
}

enum Verb {
    Read,
    Count,
    Take { lease: Option<Duration>, taker: Option<String> },
}

/// A read, take or count that is under way.
pub(super) struct Find {
    verb: Verb,
    pub template: Arc<Template>,
    pub after: Option<Rank>,
    pub max: usize,
}

impl Find {
    pub fn takes(&self) -> bool {
        matches!(self.verb, Verb::Take { .. })
    }
}

/// Whether a job can be read or, with `takes`, taken. One that is with a taker, WAITING or held back by a quota can only be read.
fn job_is_open(jobs: &Jobs, rank: Rank, takes: bool) -> bool {
    jobs.table.is_visible(rank)
        && (!takes || jobs.table.status(rank) == Some(Status::Done) || jobs.table.may_start(rank))
}

/// Whether the caller sees this tuple. The taker role sees the NEW jobs of all owners, and nothing else.
pub(super) fn sees(documents: &Documents, jobs: &Jobs, caller: &Caller, rank: Rank) -> bool {
    match caller.only() {
        None => true,
        Some(_) if caller.is_taker() => jobs.table.status(rank) == Some(Status::New),
        Some(owner) => {
            jobs.table.owner(rank) == Some(owner)
                || documents.of(owner).is_some_and(|owned| owned.ranks.contains(rank))
        }
    }
}

impl StateMachine {
    pub(super) fn sees(&self, caller: &Caller, rank: Rank) -> bool {
        sees(&self.space.documents, &self.jobs, caller, rank)
    }

    fn find(&mut self, tx: &mut Tx<'_>, context: Context, find: Find) -> Result<()> {
        if let Verb::Take { taker: Some(name), .. } = &find.verb {
            self.jobs.takers.admit_name(&context.caller, name)?;
        }
        let jobs = self.jobs.table.candidates(tx, &context.caller, &find.template, find.takes())?;
        let max = if matches!(find.verb, Verb::Count) { u64::MAX } else { find.max as u64 };
        let documents = (&self.space.documents, context.caller.only());
        let search = Search::new(find.template.clone(), find.after, max, documents, jobs, tx);
        self.advance(tx, context, find, search)
    }

    /// Makes the next few waiters search again, after too many jobs arrived to offer them one by one. A waiter keeps waiting
    /// until a scan slot is free, so none is refused.
    pub(super) fn recheck(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        for _ in 0..super::PER_ROUND.min(limits::SCANS.saturating_sub(self.space.scans.len())) {
            let Some(ticket) = self.rechecks.pop_front() else { break };
            if self.space.waiters.contains(ticket)
                && let Some((context, Pending::Find(find))) = self.unpark(ticket)
            {
                self.find(tx, context.clone(), find).or_else(|error| self.answer(tx, context, Err(error)))?;
            }
        }
        self.settle(tx)
    }

    /// Runs one slice of the next search. No user gets two slices in a row while another user's search waits.
    pub(super) fn scan(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        let is_anothers = |ticket| {
            self.parking.get(ticket).is_none_or(|(context, _)| context.caller.user != self.scanned_for)
        };
        let next = self.space.scans.iter().position(|(ticket, _)| is_anothers(*ticket));
        if let Some((ticket, search)) = self.space.scans.remove(next.unwrap_or(0))
            && let Some((context, Pending::Find(find))) = self.unpark(ticket)
        {
            self.scanned_for = context.caller.user.clone();
            self.advance(tx, context.clone(), find, search)
                .or_else(|error| self.answer(tx, context, Err(error)))?;
        }
        self.settle(tx)
    }

    fn advance(&mut self, tx: &mut Tx<'_>, context: Context, find: Find, mut search: Search) -> Result<()> {
        let (ticket, takes) = (context.ticket, find.takes());
        let job = |rank| {
            (job_is_open(&self.jobs, rank, takes)
                && sees(&self.space.documents, &self.jobs, &context.caller, rank))
            .then(|| self.jobs.table.view(tx, rank)?.tuple_for(&context.caller, &self.url))
            .transpose()
        };
        if !search.advance(&self.space.documents, tx, job)? {
            if self.space.scans.len() >= limits::SCANS {
                refuse!(
                    Busy,
                    "{} searches are scanning this space, which is its limit; add an index for them",
                    limits::SCANS
                );
            }
            self.park(context, Pending::Find(find), false, None)?;
            self.space.scans.push_back((ticket, search));
            return Ok(());
        }
        let (ranks, explanation) = search.finish();
        if matches!(find.verb, Verb::Count) {
            self.reply_to::<Count>(tx, context, Counted { count: ranks.len(), explanation })
        } else if ranks.is_empty() && context.may_wait(tx) {
            let template = find.template.clone();
            self.park(context, Pending::Find(find), true, None)?;
            self.space.waiters.add(ticket, &template, takes);
            Ok(())
        } else {
            self.deliver(tx, context, &find, ranks.iter().take(find.max).collect(), explanation)
        }
    }

    pub(super) fn deliver(
        &mut self,
        tx: &mut Tx<'_>,
        context: Context,
        find: &Find,
        ranks: Vec<Rank>,
        explanation: Explanation,
    ) -> Result<()> {
        let (mut found, mut weight) = (Vec::new(), 0);
        for rank in ranks {
            let is_document = self.space.documents.sketch(rank).is_some();
            // Taking the previous jobs may have used up the quota of this job's owner.
            if !is_document && !job_is_open(&self.jobs, rank, find.takes()) {
                continue;
            }
            let mut to_run = None;
            let lease = match &find.verb {
                Verb::Take { lease: Some(term), .. } if is_document => {
                    Some((self.space.lease(tx, rank, *term)?, *term))
                }
                Verb::Take { .. } if is_document => {
                    self.space.remove(tx, rank, Change::Take).map(|()| None)?
                }
                Verb::Take { lease, taker } => {
                    let taker = (&context.caller, taker.as_deref());
                    let Some((lease, spec)) =
                        self.jobs.attempts(tx, &mut self.space).take(rank, taker, *lease)?
                    else {
                        continue;
                    };
                    to_run = spec;
                    lease
                }
                Verb::Read | Verb::Count => None,
            };
            let body = if is_document {
                Body::Text(Documents::text(tx, rank)?)
            } else {
                let mut view = self.jobs.table.view(tx, rank)?;
                if to_run.is_none() {
                    view.restrict_to(&context.caller);
                }
                view.to_run = to_run.filter(|spec| *spec != view.spec).map(Box::new);
                Body::Job(Box::new(view))
            };
            weight += body.weight();
            found.push(Found { rank, lease: lease.map(|(token, term)| (token.to_string(), term)), body });
            if weight >= limits::PAGE_BYTES {
                break;
            }
        }
        self.reply_to::<Read>(tx, context, Matches { found, explanation })
    }

    pub(super) fn is_open(&self, tx: &Tx<'_>, rank: Rank, takes: bool) -> bool {
        match self.space.documents.sketch(rank) {
            Some(_) => !self.space.documents.has_expired(rank, tx.now.monotonic),
            None => job_is_open(&self.jobs, rank, takes),
        }
    }
}
