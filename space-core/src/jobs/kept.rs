//! Looks after the files that sites keep: it has them sent when they are needed, and removed when they are not.

use super::Jobs;
use crate::caller::Caller;
use crate::error::Result;
use crate::files::{Entry, catalogue};
use crate::store::Tx;
use crate::table::{Kept, run, within};
use crate::tuples::{Holder, Rank, Ranks, Space, Token};
use crate::workflow;
use space_model::job::Outcome;
use space_model::limits;
use space_model::wire::{FileOrders, FileReport, KeptFile, Role};
use std::collections::BTreeSet;

/// The most jobs that one exchange examines to make room in a store.
const EXAMINED: usize = 256;

/// Where a file is that the server may lack.
#[derive(Debug, Clone, PartialEq)]
pub enum Whereabouts {
    /// It is on the server, if anywhere.
    Server,
    /// It is on its way, as this says.
    Coming(String),
    Lost(String),
}

impl Jobs {
    /// Has a kept file sent to the server, or made again. `owner` is set for a taker, which asks for one of that owner's jobs.
    pub fn want_file(&mut self, caller: &Caller, owner: Option<&str>, hash: &str) -> Whereabouts {
        let (table, kept) = (&self.table, &self.table.kept);
        let is_theirs = |other: &str| owner.map_or(caller.sees(other), |owner| owner == other);
        let lacking = kept
            .with_file(hash, 0)
            .filter(|(rank, kept)| kept.lacks(hash) && table.owner(*rank).is_some_and(is_theirs));
        let is_reopened = |rank| !table.sets.ended(Outcome::Succeeded).contains(rank);
        // A job of another batch that makes the file again may be held up, so each batch that has lost it gets one to do so.
        let lacking: Vec<_> = lacking.collect();
        let batch_of = |rank| table.find_batch(rank).map(|batch| batch.id);
        let remaking: BTreeSet<_> =
            lacking.iter().filter(|(rank, _)| is_reopened(*rank)).map(|(rank, _)| batch_of(*rank)).collect();
        let best = lacking.into_iter().min_by_key(|(rank, _)| match kept.is_lost(*rank) {
            false => 0,
            true if is_reopened(*rank) => 2,
            true if caller.role != Role::Viewer
                && !remaking.contains(&batch_of(*rank))
                && self.may_remake(*rank) =>
            {
                1
            }
            true => 3,
        });
        let Some(((rank, record), batch)) = best.and_then(|best| Some((best, table.find_batch(best.0)?)))
        else {
            return Whereabouts::Server;
        };
        let (job, site, store, file) =
            (batch.job_id(rank), record.site.clone(), record.store.clone(), record.file(hash));
        if !kept.is_lost(rank) {
            if self.table.kept.want(&store, [file]) {
                self.takers.wake_manager(&store);
            }
            return Whereabouts::Coming(format!("a file of job {job} is on its way from {site}"));
        } else if !is_reopened(rank) {
            if caller.role == Role::Viewer {
                return Whereabouts::Lost(format!(
                    "it was lost at {site}; job {job} runs again when its owner fetches it"
                ));
            } else if !self.may_remake(rank) {
                return Whereabouts::Lost(format!(
                    "it was lost at {site}, and job {job} cannot run again; submit its workflow anew"
                ));
            }
            self.table.kept.asked_for.insert(rank);
            self.table.kept.is_review_due = true;
        }
        Whereabouts::Coming(format!("the files of job {job} were lost at {site}, so it runs again"))
    }

    fn may_remake(&self, rank: Rank) -> bool {
        let batch = self.table.find_batch(rank);
        batch.is_some_and(|batch| self.admit_reopening(batch.id).is_ok() && !workflow::is_beaten(batch, rank))
    }

    /// Applies what a store's manager reports. After a resync, it is told again what to send.
    pub(super) fn note_files(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        holder: Holder,
        (report, is_resync): (FileReport, bool),
    ) -> Result<()> {
        let Some(id) = self.takers.store_managed_by(holder).map(String::from) else { return Ok(()) };
        self.takers
            .update(holder, |taker| taker.is_saving = report.is_saving || taker.is_saving && !is_resync);
        if let Some(store) = self.table.kept.stores.get_mut(&*id) {
            (store.deadline, store.is_gone) = (None, false);
            if is_resync {
                store.untold.clone_from(&store.wanted);
            }
        }
        for file in &report.sent {
            let lacks = |rank: &Rank| self.table.kept.get(*rank).is_some_and(|kept| kept.lacks(&file.hash));
            let owner =
                self.table.kept.holders(&id, file).find(lacks).and_then(|rank| self.table.owner(rank));
            let Some(owner) = owner.map(String::from) else { continue };
            let ranks = self.table.kept.with_file(&file.hash, 0).map(|(rank, _)| rank);
            for rank in ranks.filter(|rank| self.table.owner(*rank) == Some(&owner)).collect::<Vec<_>>() {
                let Some(batch) = self.table.batches.at(rank) else { continue };
                self.table.kept.note_saved(tx, batch, rank, &file.hash)?;
            }
            let size = tx.get::<Entry>(&catalogue::key(&file.hash))?.map_or(0, |entry| entry.size);
            self.table.grants.add(tx, &file.hash, size, &owner)?;
        }
        for rank in
            report.missing.iter().flat_map(|file| self.table.kept.holders(&id, file)).collect::<Ranks>()
        {
            self.give_up_files(tx, space, rank)?;
        }
        self.remove_unknown(&id, report.kept);
        Ok(())
    }

    /// Has a store remove those of these files that no result has, and that no attempt may still report.
    pub(super) fn remove_unknown(&mut self, store: &str, files: Vec<KeptFile>) {
        let is_under_way = |file: &KeptFile| {
            let live =
                Token::parse(&file.lease).and_then(|token| Some((token, self.table.live.get(&token.rank)?)));
            live.is_some_and(|(token, live)| {
                live.runs.iter().chain(&live.lapsed).any(|run| run.secret == token.secret)
            })
        };
        if !files.is_empty() {
            let unknown =
                files.into_iter().filter(|file| !self.table.kept.holds(store, file) && !is_under_way(file));
            self.takers.order_removal(store, unknown);
        }
    }

    /// Takes a job's files out of their store. Those that the server lacks are then lost.
    fn give_up_files(&mut self, tx: &mut Tx<'_>, space: &mut Space, rank: Rank) -> Result<()> {
        let mut attempts = self.attempts(tx, space);
        let lost = attempts.remove_kept(rank).filter(|kept| kept.unsaved().next().is_some());
        lost.map_or(Ok(()), |kept| attempts.add_kept(rank, Kept { is_lost: true, ..kept }))
    }

    /// Splits jobs into those whose files an unfinished job gets, and those whose files may be wanted later: they are final
    /// results, or a job that gets them has not succeeded.
    fn still_needed(&self, mut jobs: Ranks) -> (Ranks, Ranks) {
        let (mut now, mut later) = (Ranks::new(), Ranks::new());
        while let Some(batch) = jobs.min().and_then(|rank| self.table.find_batch(rank)) {
            let (all, own) = (run(batch.ranks()), run(batch.ranks()) & &jobs);
            jobs -= &own;
            let (unfinished, unsuccessful) =
                (self.table.unfinished(&all), all - self.table.sets.ended(Outcome::Succeeded));
            let Some((graph, (first, last))) = batch.workflow().zip(own.min().zip(own.max())) else {
                continue;
            };
            for number in graph.steps_within(&(first..=last)) {
                let own = run(graph.steps[number as usize].vertex.jobs.clone()) & &own;
                let read_by = |consumers| workflow::read_by(graph, batch.id, number, &own, consumers);
                now |= read_by(&unfinished).unwrap_or_default();
                later |= read_by(&unsuccessful).unwrap_or_else(|| own.clone());
            }
        }
        later -= &now;
        (now, later)
    }

    fn want_all(&mut self, store: &str, jobs: &Ranks) {
        let files: Vec<_> =
            jobs.iter().filter_map(|rank| self.table.kept.get(rank)).flat_map(Kept::unsaved).collect();
        self.table.kept.want(store, files);
    }

    /// Once a store is three quarters full, the files go that no unfinished job gets. Those that may be wanted later go to the
    /// server first.
    fn make_room(&mut self, tx: &mut Tx<'_>, space: &mut Space, id: &str) -> Result<()> {
        let most = self.takers.store_limit(id).unwrap_or(u64::MAX) / 4 * 3;
        let Some(store) = self.table.kept.stores.get_mut(id).filter(|store| store.bytes > most) else {
            return Ok(());
        };
        let jobs: Ranks = within(&store.jobs, store.cursor..=Rank::MAX).take(EXAMINED).collect();
        store.cursor = jobs.max().filter(|_| jobs.len() == EXAMINED as u64).map_or(0, |last| last + 1);
        let mut excess = store.bytes - most;
        let (now, later) = self.still_needed(jobs.clone());
        let to_save = later & &self.table.kept.unsaved;
        for rank in (jobs - now - &to_save).into_iter().chain(&to_save) {
            let Some(kept) = self.table.kept.get(rank).filter(|_| excess > 0) else { continue };
            excess = excess.saturating_sub(kept.bytes());
            let is_being_sent =
                |file| self.table.kept.stores.get(id).is_some_and(|store| store.wanted.contains(&file));
            if to_save.contains(rank) {
                self.want_all(id, &[rank].into());
            } else if !kept.unsaved().any(is_being_sent) {
                self.give_up_files(tx, space, rank)?;
            }
        }
        Ok(())
    }

    /// What a store's manager is to send and remove.
    pub(super) fn file_orders(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        holder: Holder,
    ) -> Result<FileOrders> {
        let mut orders = FileOrders { is_saved: true, ..FileOrders::default() };
        let Some(taker) = self.takers.get(holder) else { return Ok(FileOrders::default()) };
        let (is_saving, id) = (taker.is_saving, self.takers.store_managed_by(holder));
        if let Some(id) = id.and_then(|id| self.table.kept.stores.get_key_value(id)).map(|(id, _)| id.clone())
        {
            self.make_room(tx, space, &id)?;
            if let Some(store) =
                self.table.kept.stores.get(&id).filter(|store| is_saving && store.wanted.is_empty())
            {
                let (now, later) = self.still_needed(&store.jobs & &self.table.kept.unsaved);
                self.want_all(&id, &(now | later));
            }
            if let Some(store) = self.table.kept.stores.get_mut(&id) {
                orders.send = std::iter::from_fn(|| store.untold.pop_first())
                    .take(limits::FILES_PER_EXCHANGE)
                    .collect();
                orders.is_saved = store.wanted.is_empty();
            }
        }
        self.takers.update(holder, |taker| {
            orders.remove =
                taker.removals.split_off(taker.removals.len().saturating_sub(limits::FILES_PER_EXCHANGE));
            orders.is_saved &= is_saving && taker.removals.is_empty();
            taker.is_saving &= !orders.is_saved;
        });
        Ok(orders)
    }

    /// Starts the wait for a store whose manager has gone. One that was lost has been silent for a lease already.
    pub(super) fn note_absence(&mut self, id: &str, was_lost: bool, tx: &Tx<'_>) {
        let patience = if was_lost { Default::default() } else { self.takers.terms().lease };
        let Some(store) = self.table.kept.stores.get_mut(id).filter(|store| !store.is_gone) else { return };
        match self.takers.manager_of(id) {
            Some(_) => store.untold.clone_from(&store.wanted),
            None => store.deadline = store.deadline.or(Some(tx.now.monotonic + patience)),
        }
    }
}
