//! Lets an attempt leave its files at its site, records those that it has left, and ends attempts whose inputs are gone.

use super::Attempts;
use crate::error::Result;
use crate::table::{Finished, Kept, Live, Redo, checkpoint_key, record_attempt, result_key, run};
use crate::tuples::{Holder, Rank, Ranks, Token};
use crate::workflow;
use space_model::job::{Cause, JobResult, Outcome};
use space_model::limits;
use space_model::spec::JobSpec;
use space_model::wire::Keeping;
use space_model::workflow::Over;

/// After this many losses a job's files go to the server, so that a site which always loses them cannot hold it up for ever.
const LOSSES: usize = 2;

impl Attempts<'_, '_> {
    /// What a taker may keep of a job's files.
    pub fn keeping(&self, holder: Holder, rank: Rank, spec: &JobSpec) -> Option<Keeping> {
        let batch = self.table.find_batch(rank).filter(|batch| batch.keeps(rank))?;
        let (graph, store) = (batch.workflow()?, self.takers.get(holder)?.store()?);
        let number = graph.step_number(rank)?;
        let losses = batch.reopenings_of(rank, 0).filter(|again| again.redo == Some(Redo::LostFiles)).count();
        let is_only_for_download = || {
            let unfinished = self.table.unfinished(&run(batch.ranks()));
            workflow::read_by(graph, batch.id, number, &[rank].into(), &unfinished)
                .is_none_or(|read| read.is_empty())
        };
        // The last round of a repeat may yet be failed by the server, and a failed job's files must come back.
        if spec.recovery.at_most_once
            || batch.must_raise(rank).is_some()
            || self.table.kept.count() >= limits::KEPT_FILES
            || losses >= LOSSES
            || losses > 0 && is_only_for_download()
        {
            return None;
        }
        let used = self.table.kept.stores.get(store).map_or(0, |store| store.bytes);
        let limit = self.takers.store_limit(store)?;
        let room = limit.checked_sub(used)?;
        let fans = workflow::readers(graph, batch.id, number).into_iter().filter_map(|reader| reader.fan);
        Some(Keeping {
            room,
            limit,
            except: fans.filter(|fan| fan.over == Over::Lines).map(|fan| fan.path.clone()).collect(),
        })
    }

    /// Fails a success that cannot stand, and otherwise notes the jobs that have used an earlier result which differs.
    pub(super) fn check_success(&mut self, rank: Rank, live: &Live, result: &mut JobResult) -> Result<()> {
        let batch = self.table.batch_of(rank)?;
        if result.store.is_some() && !batch.keeps(rank) {
            result.fail(Cause::Staging, "its taker has kept files that were to go to the server");
        }
        if result.cause.is_none() { self.note_outdated(rank, live, result) } else { Ok(()) }
    }

    /// Notes the jobs that have used an earlier result which differs from this one.
    pub(super) fn note_outdated(&mut self, rank: Rank, live: &Live, result: &mut JobResult) -> Result<()> {
        if live.earlier.is_some() {
            match workflow::outdated_by(self.table, self.tx, (rank, live.earlier), result)? {
                Ok(ranks) if ranks.is_empty() => {}
                Ok(ranks) => {
                    *self.reviews.outdated.entry(self.table.batch_of(rank)?.id).or_default() |= ranks
                }
                Err(reason) => result.fail(Cause::Output, reason),
            }
        }
        Ok(())
    }

    /// Replaces the record of what a site keeps of a job, which is about to get this result.
    pub(super) fn record_kept(
        &mut self,
        rank: Rank,
        secret: Option<u64>,
        outcome: Outcome,
        result: &mut JobResult,
    ) -> Result<()> {
        self.remove_kept(rank);
        let Some(store) = result.store.take() else { return Ok(()) };
        let Some(secret) = secret.filter(|_| outcome == Outcome::Succeeded) else {
            result.files.retain(|_, file| file.kept_at.is_none());
            return Ok(());
        };
        let files = result
            .files
            .values()
            .filter_map(|file| Some((file.kept_at.as_ref()?, file.hash.clone()?, file.size)));
        let Some((site, ..)) = files.clone().next() else { return Ok(()) };
        let (site, files) = (site.clone(), files.map(|(_, hash, size)| (hash, (size, false))).collect());
        let lease = Token { rank, secret }.to_string();
        self.add_kept(rank, Kept { store: store.into(), site, lease, files, is_lost: false })
    }

    pub fn add_kept(&mut self, rank: Rank, kept: Kept) -> Result<()> {
        let (batch, is_absent) = (self.table.batch_of(rank)?, self.takers.manager_of(&kept.store).is_none());
        self.tx.put(Kept::key(batch.id, batch.index(rank)), &kept)?;
        // A manager that is about to leave has to save these too.
        self.takers.wake_manager_if_saving(&kept.store);
        self.table.kept.index(
            rank,
            kept,
            is_absent.then(|| self.tx.now.monotonic + self.takers.terms().lease),
        );
        Ok(())
    }

    /// Has a site remove a job's files, unless another result has them too. Returns the record that they had.
    pub fn remove_kept(&mut self, rank: Rank) -> Option<Kept> {
        self.table.kept.get(rank)?;
        let kept = self.table.kept.remove(self.tx, self.table.batches.at(rank)?, rank)?;
        let files = kept.files.keys().map(|hash| kept.file(hash));
        self.takers
            .order_removal(&kept.store, files.filter(|file| !self.table.kept.holds(&kept.store, file)));
        Some(kept)
    }

    /// For jobs whose results are purged or replaced.
    pub fn release_kept(&mut self, ranks: &Ranks) {
        self.table.kept.among(ranks).into_iter().for_each(|rank| drop(self.remove_kept(rank)));
    }

    /// Enters the attempt whose result the server has given up into the job's history, before the next one starts.
    pub(super) fn record_redo(&mut self, rank: Rank, live: &Live) -> Result<()> {
        let Some(position) = live.earlier else { return Ok(()) };
        let batch = self.table.batch_of(rank)?;
        let reopening = batch.reopenings_of(rank, 0).find(|again| again.position >= position);
        let Some(redo) = reopening.and_then(|again| again.redo) else { return Ok(()) };
        match self.tx.require(&result_key(batch.id, position))? {
            Finished { outcome: Outcome::Succeeded, last: Some((attempt, _)), .. }
                if attempt.number == live.attempts =>
            {
                record_attempt(self.tx, rank, &attempt, &redo.as_result())
            }
            _ => Ok(()),
        }
    }

    /// Ends attempts of unfinished jobs, at no cost in retries. After a loss those are the ones that still wait for their
    /// inputs. After a change, all that the jobs have done so far is void.
    pub fn abort(&mut self, mut ranks: Ranks, redo: Redo) -> Result<()> {
        let is_void = redo == Redo::ChangedInput;
        let result = match redo {
            Redo::ChangedInput => redo.as_result(),
            Redo::LostFiles => {
                JobResult::failure(Cause::Superseded, "an input was lost at its site, and is made again")
            }
        };
        for rank in self.table.split_off_touched(&mut ranks) {
            let mut live = self.take_record(rank, None)?;
            for run in live.runs.extract_if(.., |run| is_void || !run.started).collect::<Vec<_>>() {
                self.stop_run(rank, run, &result)?;
            }
            live.lapsed.retain(|run| run.started && !is_void);
            if is_void {
                self.tx.delete(checkpoint_key(rank));
                *live = Live { attempts: live.attempts, earlier: live.earlier, ..Live::default() };
            } else if live.runs.is_empty() && live.pause.is_none() && live.doubted.is_none() {
                (live.timing.due, live.timing.straggles) = (None, false);
            }
            self.place(rank, live)?;
        }
        Ok(())
    }
}
