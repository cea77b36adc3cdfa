//! Prepares the pages of a batch, and checks the limits that apply to all its pages together.

use crate::error::{Result, refuse};
use crate::files::{Mention, mentions};
use crate::jobs::batch::{Batch, Extent};
use crate::jobs::pages::{StoredPage, page_key};
use crate::jobs::records::is_default;
use crate::space::digest;
use crate::store::{Table, Tx, encode};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use space_model::job::Written;
use space_model::limits;
use space_model::spec::{Goal, JobSpec, Needs, Page, PagePacker};
use space_model::workflow::Node;
use std::sync::Arc;

#[derive(Serialize, Deserialize)]
pub(in crate::jobs) struct PageInfo {
    pub values: u64,
    pub bytes: u64,
    pub digest: [u64; 2],
    pub longest_value: usize,
    /// The requirements of its jobs, run-length encoded.
    pub runs: Vec<(Arc<Needs>, u64)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub goal: Option<Goal>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_steps: bool,
}

impl PageInfo {
    pub(in crate::jobs) fn jobs(&self) -> u64 {
        self.runs.iter().map(|(_, count)| count).sum()
    }
}

/// A page that is ready to be stored. It is prepared outside the state machine.
pub struct PreparedPage {
    pub(super) bytes: Bytes,
    pub(super) info: PageInfo,
    pub(super) values_needed: u64,
    pub(super) placeholders: usize,
    pub(super) task_type: Option<String>,
    /// For each job that was written as a tuple, the JobID that its writer gave it, if any.
    pub(super) names: Vec<Option<String>>,
    pub(super) steps: Vec<Node>,
}

impl PreparedPage {
    pub fn new(page: Page, written: Vec<Written>) -> Result<Self> {
        page.check()?;
        let mut runs: Vec<(Arc<Needs>, u64)> = Vec::new();
        let (mut goal, task_type) = (None, page.jobs.first().map(|spec| spec.task_type().into()));
        for spec in &page.jobs {
            goal = Goal::agree(goal, spec.goal().as_ref())?;
            let needs = spec.needs();
            match runs.last_mut() {
                Some((last, count)) if **last == needs => *count += spec.count(),
                _ => runs.push((Arc::new(needs), spec.count())),
            }
        }
        let (values, values_needed) = (page.values.len() as u64, page.values_needed());
        let (longest_value, placeholders) = (page.longest_value(), page.max_placeholders());
        let names = written.iter().map(|written| written.id.clone()).collect();
        let steps = page.steps.clone();
        let bytes = encode(&StoredPage { page, written })?;
        Ok(Self {
            info: PageInfo {
                values,
                bytes: bytes.len() as u64,
                digest: digest(&[&bytes]),
                longest_value,
                runs,
                goal,
                has_steps: !steps.is_empty(),
            },
            steps,
            task_type,
            bytes,
            placeholders,
            values_needed,
            names,
        })
    }

    pub fn pack(
        mut packer: PagePacker,
        jobs: impl IntoIterator<Item = JobSpec>,
        steps: Vec<Node>,
    ) -> Result<Vec<Self>> {
        jobs.into_iter().try_for_each(|job| packer.push(job))?;
        steps.into_iter().for_each(|step| packer.push_step(step));
        packer.finish().into_iter().map(|page| Self::new(page, Vec::new())).collect()
    }

    /// The stored files that the page may name.
    pub fn mentions(&self) -> impl Iterator<Item = Mention> {
        mentions(&self.bytes)
    }

    pub fn size(&self) -> u64 {
        self.info.bytes
    }

    pub(super) fn jobs(&self) -> u64 {
        self.info.jobs()
    }
}

impl Batch {
    pub(super) fn extend(&mut self, info: &PageInfo) {
        let jobs = self.count() + info.jobs();
        self.extents.push(Extent { jobs, values: self.values() + info.values, digest: info.digest });
        self.longest_value = self.longest_value.max(info.longest_value);
    }

    /// Refuses pages whose jobs or values would break a limit. Returns how many jobs the batch would have with them.
    pub(super) fn admit(&self, pages: &[PreparedPage]) -> Result<u64> {
        let (mut jobs, mut values, mut longest) = (self.count(), self.values(), self.longest_value);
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
            } else if page.values_needed > values {
                refuse!(Invalid, "a sweep refers to values that no earlier page holds");
            }
        }
        if jobs > limits::JOBS_PER_BATCH {
            refuse!(TooLarge, "the batch passes the limit of {} jobs; split it", limits::JOBS_PER_BATCH);
        }
        Ok(jobs)
    }
}

pub(super) fn admit_needs(different: usize, changes: usize) -> Result<()> {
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

pub(super) fn store_page(tx: &mut Tx<'_>, batch: &Batch, page: &PreparedPage) -> Result<()> {
    tx.put_bytes(page_key(Table::Page, batch.id, batch.extents.len()), page.bytes.clone());
    tx.put(page_key(Table::PageInfo, batch.id, batch.extents.len()), &page.info)
}
