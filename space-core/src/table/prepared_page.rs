//! Prepares the pages of a batch for storing. That needs no state, so it is done outside the state machine.

use super::pages::StoredPage;
use super::records::is_default;
use crate::error::Result;
use crate::files::{Mention, mentions};
use crate::store::encode;
use crate::tuples::digest;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use space_model::job::Written;
use space_model::page::{Page, PagePacker};
use space_model::spec::{Goal, JobSpec, Needs};
use space_model::workflow::Node;
use std::sync::Arc;

#[derive(Serialize, Deserialize)]
pub struct PageInfo {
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
    /// The values that the batch had before the append which brought this page. Its descriptions count from there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_value: u64,
}

impl PageInfo {
    pub fn jobs(&self) -> u64 {
        self.runs.iter().map(|(_, count)| count).sum()
    }
}

/// A page that is ready to be stored. It is prepared outside the state machine.
pub struct PreparedPage {
    pub bytes: Bytes,
    pub info: PageInfo,
    pub values_needed: u64,
    pub placeholders: usize,
    pub task_type: Option<String>,
    /// For each job that was written as a tuple, the JobID that its writer gave it, if any.
    pub names: Vec<Option<String>>,
    pub steps: Vec<Node>,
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
                first_value: 0,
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

    pub fn jobs(&self) -> u64 {
        self.info.jobs()
    }
}
