//! Adds pages to a batch, and checks the limits that apply to all its pages together.

use crate::error::{Result, refuse};
use crate::store::{Table, Tx};
use crate::table::{Batch, Extent, JobTable, PageInfo, PreparedPage, page_key};
use space_model::limits;
use space_model::wire::ADMIN;

impl Batch {
    pub fn extend(&mut self, info: &PageInfo) {
        let jobs = self.count() + info.jobs();
        let values = self.values() + info.values;
        self.extents.push(Extent { jobs, values, digest: info.digest, first_value: info.first_value });
        if info.longest_value > self.details.longest_value {
            self.details.longest_value = info.longest_value;
        }
    }

    /// Refuses pages whose jobs or values would break a limit. Returns how many jobs the batch would have with them.
    pub fn admit(&self, pages: &[PreparedPage]) -> Result<u64> {
        let (mut jobs, mut values, mut longest) = (self.count(), self.values(), self.details.longest_value);
        for page in pages {
            longest = longest.max(page.info.longest_value);
            (jobs, values) = (jobs + page.jobs(), values + page.info.values);
            if page.placeholders * longest > limits::FILLED_BYTES {
                refuse!(
                    TooLarge,
                    "with a value of {longest} bytes in each of {} braces, a job could pass the limit of {} bytes; pass long values as files",
                    page.placeholders,
                    limits::FILLED_BYTES
                );
            } else if page.values_needed.saturating_add(page.info.first_value) > values {
                refuse!(Invalid, "a sweep refers to values that no earlier page holds");
            }
        }
        if jobs > limits::JOBS_PER_BATCH {
            refuse!(TooLarge, "the batch passes the limit of {} jobs; split it", limits::JOBS_PER_BATCH);
        }
        Ok(jobs)
    }
}

pub fn admit_needs(different: usize, changes: usize) -> Result<()> {
    if different > limits::NEEDS_PER_BATCH || changes > limits::NEEDS_CHANGES {
        refuse!(
            TooLarge,
            "a batch has at most {} different requirements, which change at most {} times from job to job; round them up to a few sizes",
            limits::NEEDS_PER_BATCH,
            limits::NEEDS_CHANGES
        );
    }
    Ok(())
}

/// Queues are limited because each exchange of a taker looks at every queue.
pub fn admit_queue(table: &JobTable, owner: &str) -> Result<()> {
    let queues = || table.ready.queues_of(Some(&owner.into())).count();
    if owner != ADMIN
        && table.ready.queues().len() >= limits::NEEDS_PER_BATCH
        && queues() >= limits::NEEDS_PER_BATCH
    {
        refuse!(
            OverQuota,
            "the queued jobs of {owner} have {} different requirements, which is the limit; wait for some to start",
            limits::NEEDS_PER_BATCH
        );
    }
    Ok(())
}

pub fn store_page(tx: &mut Tx<'_>, batch: &Batch, page: &PreparedPage) -> Result<()> {
    tx.put_bytes(page_key(Table::Page, batch.id, batch.extents.len()), page.bytes.clone());
    tx.put(page_key(Table::PageInfo, batch.id, batch.extents.len()), &page.info)
}
