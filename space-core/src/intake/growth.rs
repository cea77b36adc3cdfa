//! Adds jobs to a published batch: those that are appended, or that a step fans out into.

use super::draft::Drafts;
use super::page::{admit_needs, admit_queue, store_page};
use crate::error::{Result, damaged};
use crate::store::Tx;
use crate::table::{JobTable, PreparedPage, run};
use crate::tuples::Rank;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;

impl Drafts {
    /// Checks pages that are to be added, before anything changes. They take the place of `replaced` queued jobs. Returns the
    /// number of their jobs.
    pub fn admit_growth(
        &self,
        table: &JobTable,
        id: u64,
        pages: &[PreparedPage],
        replaced: u64,
    ) -> Result<u64> {
        let batch = table.batch(id)?;
        let jobs = batch.admit(pages)? - batch.count();
        let mut needs: BTreeSet<_> =
            pages.iter().flat_map(|page| &page.info.runs).map(|(needs, _)| needs).collect();
        batch.needs().for_each(|(known, _)| _ = needs.remove(known));
        admit_needs(batch.needs().count() + needs.len(), 0)?;
        let (owner, bytes) = (&batch.header.owner, pages.iter().map(PreparedPage::size).sum());
        (!needs.is_empty()).then(|| admit_queue(table, owner)).transpose()?;
        crate::quota::admit_bytes(owner, table.quotas.of(owner).bytes, table.bytes(owner), bytes)?;
        self.admit_jobs(table, owner, jobs.saturating_sub(replaced)).map(|()| jobs)
    }
}

/// Adds pages to a published batch, and returns their jobs, which are NEW and in no queue.
pub fn grow(
    table: &mut JobTable,
    tx: &mut Tx<'_>,
    id: u64,
    pages: Vec<PreparedPage>,
) -> Result<RangeInclusive<Rank>> {
    table.note_bytes(id, pages.iter().map(PreparedPage::size).sum());
    let batch = table.batches.get_mut(&id).ok_or_else(|| damaged("a step has no batch"))?;
    let (first, before) = (batch.rank(batch.count() + 1), batch.count());
    for page in pages {
        store_page(tx, batch, &page)?;
        let mut next = batch.rank(batch.count() + 1);
        batch.extend(&page.info);
        for (needs, count) in page.info.runs {
            batch.add_needs(needs, run(next..=next + count - 1));
            next += count;
        }
    }
    batch.unfinished += batch.count() - before;
    let jobs = first..=batch.rank(batch.count());
    table.sets.add(jobs.clone(), &batch.header.owner);
    Ok(jobs)
}
