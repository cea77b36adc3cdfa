//! Adds the jobs that a step fans out into to a published batch.

use super::draft::Drafts;
use super::page::{admit_needs, store_page};
use crate::error::{Result, damaged, refuse};
use crate::store::Tx;
use crate::table::{JobTable, PreparedPage, run};
use crate::tuples::Rank;
use std::ops::RangeInclusive;

impl Drafts {
    /// Checks the jobs that a step has fanned out into, before anything changes. `followed` has the job counts of
    /// the steps that it follows job by job.
    pub fn admit_growth(
        &self,
        table: &JobTable,
        id: u64,
        pages: &[PreparedPage],
        followed: Vec<u64>,
    ) -> Result<()> {
        let batch = table.batch(id)?;
        let jobs = batch.admit(pages)? - batch.count();
        if let Some(theirs) = followed.into_iter().find(|theirs| *theirs != jobs) {
            refuse!(Invalid, "it fans out into {jobs} jobs, and follows a step with {theirs} job by job");
        }
        admit_needs(batch.needs.len() + 1, 0)?;
        let (owner, bytes) = (&batch.header.owner, pages.iter().map(PreparedPage::size).sum());
        crate::quota::admit_bytes(owner, table.quotas.of(owner).bytes, table.bytes(owner), bytes)?;
        self.admit_jobs(table, owner, jobs.saturating_sub(1))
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
