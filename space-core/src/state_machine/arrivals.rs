//! Offers new and changed tuples ("arrivals") to the running searches, and answers the waiting requests that they match.

use super::find::sees;
use super::{Pending, StateMachine};
use crate::error::Result;
use crate::jobs::JobView;
use crate::store::Tx;
use crate::tuples::{Arrival, Documents, Rank, Ticket};
use space_model::job::JOB;
use space_model::wire::Explanation;
use space_model::xml::Element;
use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

impl StateMachine {
    /// Processes all consequences of the changes so far.
    pub(super) fn settle(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        self.jobs.follow_up(tx, &mut self.space)?;
        self.offer_arrivals(tx)
    }

    /// Offers all arrivals to the searches and waiters. It loops, because taking a job changes it and so is a new arrival.
    pub(super) fn offer_arrivals(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        while !self.space.arrivals.is_empty() {
            let mut restart = false;
            for arrival in std::mem::take(&mut self.space.arrivals) {
                match arrival {
                    Arrival::One(rank, tree) => self.show(tx, rank, tree)?,
                    Arrival::Many(ranks) => {
                        for (ticket, search) in &mut self.space.scans {
                            // These jobs are all of one batch, so the first one decides whether the caller sees them.
                            let is_seen = self.parking.get(*ticket).zip(ranks.min()).is_some_and(
                                |((context, _), rank)| {
                                    context.caller.is_taker()
                                        || sees(&self.space.documents, &self.jobs, &context.caller, rank)
                                },
                            );
                            if is_seen && search.template().may_have_root(JOB) {
                                search.reconsider(&ranks);
                            }
                        }
                        restart = true;
                    }
                }
            }
            self.serve_waiters(tx)?;
            if restart {
                self.rechecks = self.space.waiters.for_root(JOB).into();
            }
        }
        Ok(())
    }

    fn show(&mut self, tx: &Tx<'_>, rank: Rank, tree: Option<Element>) -> Result<()> {
        let wants_jobs = || {
            self.space.waiters.may_want_root(JOB)
                || self.space.scans.iter().any(|(_, search)| search.template().may_have_root(JOB))
        };
        // For a job with secrets: the redacted tree that other users see, and the job's owner.
        let mut public = None;
        let tree = match tree {
            _ if !self.is_open(tx, rank, false) => return Ok(()),
            Some(tree) => tree,
            None if self.space.documents.sketch(rank).is_some() => Documents::read(tx, rank)?.into_root(),
            None if wants_jobs() => {
                let mut view = self.jobs.table.view(tx, rank)?;
                let tree = view.tuple(&self.url)?;
                if view.has_secrets() {
                    view.hide_secrets();
                    public = Some((view.tuple(&self.url)?, view.info.owner));
                }
                tree
            }
            None => return Ok(()),
        };
        self.space.waiters.offer(rank, &tree);
        public.iter().for_each(|(tree, _)| self.space.waiters.offer(rank, tree));
        let can_be_taken = self.is_open(tx, rank, true);
        for (ticket, search) in &mut self.space.scans {
            if let Some((context, Pending::Find(find))) = self.parking.get(*ticket)
                && (can_be_taken || !find.takes())
                && sees(&self.space.documents, &self.jobs, &context.caller, rank)
            {
                let public = public.as_ref().filter(|(_, owner)| !context.caller.sees_env(owner));
                search.consider(rank, public.map_or(&tree, |(tree, _)| tree));
            }
        }
        Ok(())
    }

    /// Answers every waiting read that has a match, then the waiting takes in the order that they came.
    fn serve_waiters(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        let mut hits = self.space.waiters.take_hits();
        for hits in &hits {
            for ticket in self.space.waiters.reads(hits) {
                self.serve(tx, ticket, &hits.ranks)?;
            }
        }
        let oldest = hits
            .iter()
            .enumerate()
            .filter_map(|(group, hits)| Some(Reverse((self.space.waiters.next_take(hits, None)?, group))));
        let mut takes: BinaryHeap<_> = oldest.collect();
        // A job that one take has turned SUBMITTED or hidden is not available to the next.
        while let Some(Reverse((ticket, group))) = takes.pop() {
            let hits = &mut hits[group];
            while hits.ranks.first().is_some_and(|rank| !self.is_open(tx, *rank, true)) {
                hits.ranks.pop_first();
            }
            if !hits.ranks.is_empty() {
                takes.extend(
                    self.space.waiters.next_take(hits, Some(ticket)).map(|next| Reverse((next, group))),
                );
                self.serve(tx, ticket, &hits.ranks)?;
            }
        }
        Ok(())
    }

    fn serve(&mut self, tx: &mut Tx<'_>, ticket: Ticket, hits: &BTreeSet<Rank>) -> Result<()> {
        let Some((context, Pending::Find(find))) = self.parking.get(ticket) else { return Ok(()) };
        let mut ranks = Vec::new();
        for &rank in hits.range(find.after.map_or(0, |after| after + 1)..) {
            if ranks.len() == find.max {
                break;
            } else if !self.sees(&context.caller, rank) || !self.is_open(tx, rank, find.takes()) {
                continue;
            }
            // Waiters with the same template share their matches, but a job's secrets are hidden from some.
            // So match it again as this caller sees it.
            let job = self.space.documents.sketch(rank).is_none().then(|| self.jobs.table.view(tx, rank));
            let own = job
                .transpose()?
                .filter(JobView::has_secrets)
                .map(|job| job.tuple_for(&context.caller, &self.url));
            if own.transpose()?.is_none_or(|tree| find.template.matches(&tree)) {
                ranks.push(rank);
            }
        }
        if !ranks.is_empty()
            && let Some((context, Pending::Find(find))) = self.unpark(ticket)
        {
            self.deliver(tx, context, &find, ranks, Explanation::default())?;
        }
        Ok(())
    }
}
