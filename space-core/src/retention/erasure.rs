//! Deletes the records of purged jobs, a few in each round, and resumes after a restart.

use super::Retention;
use crate::effect::{BackgroundTask, Effect};
use crate::error::Result;
use crate::store::{Key, Table, Tx, decode};
use crate::table::{
    BY_BATCH, Batch, Done, Finished, Header, JobTable, Keyed, Reusable, attempt_key, checkpoint_key,
    hidden_key, job_key, kept_attempts, name_key, partition, result_key, reuse_key, run,
};
use crate::tuples::{Rank, Ranks};
use serde::Deserialize;
use space_model::job::{Status, Written};
use std::ops::Range;

/// Records that one round deletes. Pages are large, so fewer of them are read at once.
const SLICE: usize = 512;

const PAGES: usize = 16;

/// A removed batch, and the key ranges that may still hold its records.
pub struct Erasure {
    pub ranks: Ranks,
    owner: String,
    spans: Vec<Range<Key>>,
}

impl Erasure {
    pub fn new(id: u64, header: &Header) -> Self {
        let ranks = header
            .first_rank
            .map_or(1..1, |first| first.get()..first.get() + header.rare.erasing.unwrap_or(0));
        let by_rank = [Table::Attempt, Table::Checkpoint, Table::Hidden]
            .map(Key::new)
            .into_iter()
            .chain([partition(Status::Done)]);
        let span =
            |table: Key, numbers: Range<u64>| table.clone().number(numbers.start)..table.number(numbers.end);
        let spans = BY_BATCH.into_iter().map(|table| span(Key::new(table), id..id + 1));
        Self {
            spans: spans.chain(by_rank.map(|table| span(table, ranks.clone()))).collect(),
            ranks: run(ranks.start..=ranks.end - 1),
            owner: header.owner.clone(),
        }
    }
}

#[derive(Deserialize)]
struct Names {
    #[serde(default)]
    written: Vec<Written>,
}

impl Retention {
    /// Frees a batch's idempotency key at once, and schedules its records for deletion.
    pub fn erase(&mut self, table: &mut JobTable, tx: &mut Tx<'_>, mut batch: Batch) -> Result<()> {
        batch.header.rare.key.take().map(|key| table.by_key.remove(&(batch.header.owner.clone(), key)));
        table.release_bytes(&batch);
        self.unschedule(&batch);
        self.untidy.remove(&batch.id);
        batch.header.rare.erasing = Some(batch.count());
        self.note_erasing(batch.id, &batch.header);
        tx.put(Batch::key(batch.id), &batch.header)
    }

    pub fn note_erasing(&mut self, id: u64, header: &Header) {
        self.erasures.insert(id, Erasure::new(id, header));
    }

    /// Schedules the deletion of the purged jobs of a batch that stays.
    pub fn note_untidy(&mut self, id: u64) {
        self.untidy.insert(id);
    }

    /// The jobs of removed batches, whose records may still be in the store.
    pub fn erased_jobs(&self) -> Ranks {
        self.erasures.values().fold(Ranks::new(), |all, erasure| all | &erasure.ranks)
    }

    pub fn is_cleanup_done(&self) -> bool {
        self.erasures.is_empty() && self.untidy.is_empty()
    }

    /// Deletes a limited number of records. It sees only committed data, so it must run first in its round.
    pub fn clean_up(
        &mut self,
        table: &mut JobTable,
        tx: &mut Tx<'_>,
        effects: &mut Vec<Effect>,
    ) -> Result<()> {
        let mut room = SLICE;
        while room > 0
            && let Some((id, mut erasure)) = self.erasures.pop_first()
        {
            while room > 0
                && let Some(span) = erasure.spans.pop()
            {
                let (spent, rest) = self.delete_some(tx, span, &erasure, room)?;
                room = room.saturating_sub(spent);
                erasure.spans.extend(rest);
            }
            if erasure.spans.is_empty() {
                tx.delete(Batch::key(id));
                effects.push(Effect::Run(BackgroundTask::FileCollection));
            } else {
                self.erasures.insert(id, erasure);
            }
        }
        self.untidy.pop_first().map_or(Ok(()), |id| self.clean_up_jobs(table, tx, effects, id))
    }

    /// Deletes records from a key range. Returns the amount of work done, and what is left of the range.
    fn delete_some(
        &self,
        tx: &mut Tx<'_>,
        span: Range<Key>,
        Erasure { ranks, owner, .. }: &Erasure,
        room: usize,
    ) -> Result<(usize, Option<Range<Key>>)> {
        let (is_page, store) = (span.start.is_in(Table::Page), tx.committed());
        let (is_keyed, mut entries) = (span.start.is_in(Table::Keyed), 0);
        let most = if is_page || is_keyed { PAGES } else { room };
        let records = store.scan(&span, most)?;
        for (key, value) in &records {
            let written = if is_page { decode::<Names>(value)?.written } else { Vec::new() };
            for name in written.iter().filter_map(|written| written.id.as_deref()) {
                let name = name_key(name, owner);
                // A later job may have the name by now.
                if tx.get::<Rank>(&name)?.is_some_and(|rank| ranks.contains(rank)) {
                    tx.delete(name);
                }
            }
            for entry in
                if is_keyed { decode::<Keyed>(value)?.keys } else { Vec::new() }.into_iter().map(reuse_key)
            {
                entries += 1;
                // The entry may name a later job by now.
                if tx.get(&entry)?.is_some_and(|Reusable(rank, ..)| ranks.contains(rank)) {
                    tx.delete(entry);
                }
            }
            tx.delete(key.clone());
        }
        let rest = records.get(most - 1).map(|(last, _)| last.clone().successor()..span.end);
        Ok((1 + entries + records.len() * if is_page { 8 } else { 1 }, rest))
    }

    /// Deletes some records of purged jobs in a batch that was purged only in part.
    fn clean_up_jobs(
        &mut self,
        table: &mut JobTable,
        tx: &mut Tx<'_>,
        effects: &mut Vec<Effect>,
        id: u64,
    ) -> Result<()> {
        let purged = &mut table.batch_mut(id)?.details.purged;
        let (first, last) = purged.untidy.min().zip(purged.untidy.max()).unwrap_or_default();
        let records = tx
            .committed()
            .scan(&(job_key(Status::Done, first)..job_key(Status::Done, last + 1)), SLICE / 4)?;
        for (key, value) in &records {
            let rank = key.part(1)?;
            let mut next = Some(decode::<Done>(value)?.0).filter(|_| purged.untidy.contains(rank));
            while let Some(position) = next {
                let finished: Finished = tx.require(&result_key(id, position))?;
                let own = [result_key(id, position), key.clone(), checkpoint_key(rank), hidden_key(rank)];
                let attempts = kept_attempts(finished.attempts).map(|number| attempt_key(rank, number));
                own.into_iter().chain(attempts).for_each(|key| tx.delete(key));
                next = finished.earlier;
            }
        }
        purged.untidy.remove_range(..=records.get(SLICE / 4 - 1).map_or(Ok(last), |(key, _)| key.part(1))?);
        tx.put(Key::new(Table::Purged).number(id), purged)?;
        if purged.untidy.is_empty() {
            effects.push(Effect::Run(BackgroundTask::FileCollection));
        } else {
            self.untidy.insert(id);
        }
        Ok(())
    }
}
