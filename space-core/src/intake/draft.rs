//! Holds drafts: batches that are not published yet.

use super::page::admit_needs;
use crate::error::{Result, refuse};
use crate::quota;
use crate::store::{Now, Tx};
use crate::table::{Batch, JobTable, PageInfo, PreparedPage};
use crate::tuples::Ranks;
use crate::workflow;
use space_model::job::Status;
use space_model::limits;
use space_model::spec::{Goal, Needs};
use space_model::workflow::{Node, StepGraph};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub struct Draft {
    pub batch: Box<Batch>,
    pub needs: BTreeSet<Arc<Needs>>,
    pub runs: Vec<(Arc<Needs>, u64)>,
    pub goal: Option<Goal>,
    pub steps: Vec<Node>,
    pub deadline: Duration,
}

#[derive(Default)]
pub struct Drafts(pub BTreeMap<u64, Draft>);

impl Drafts {
    pub fn of(&self, owner: &str) -> impl Iterator<Item = &Batch> {
        self.0.values().map(|draft| &*draft.batch).filter(move |batch| batch.header.owner == owner)
    }

    pub(super) fn add_draft(&mut self, table: &mut JobTable, draft: Draft) {
        let Batch { id, header, .. } = &*draft.batch;
        table.by_key.extend(header.rare.key.clone().map(|key| ((header.owner.clone(), key), *id)));
        self.0.insert(*id, draft);
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.0.values().map(|draft| draft.deadline).min()
    }

    /// Removes a draft whose upload was given up.
    pub fn remove_stale(&mut self, now: Now) -> Option<Batch> {
        self.0
            .extract_if(.., |_, draft| draft.deadline <= now.monotonic)
            .next()
            .map(|(_, draft)| *draft.batch)
    }

    /// The owner's jobs that are not DONE, including those still being uploaded.
    pub fn queued(&self, table: &JobTable, owner: &str) -> u64 {
        let drafted: u64 = self.of(owner).map(|batch| batch.count()).sum();
        drafted + table.sets.of(owner).map_or(0, Ranks::len) - table.count_of(owner, Status::Done)
    }

    pub fn admit_jobs(&self, table: &JobTable, owner: &str, more: u64) -> Result<()> {
        let relief = "wait for some to finish, or cancel them";
        quota::admit(
            owner,
            "queued jobs",
            table.quotas.of(owner).queued,
            || self.queued(table, owner),
            more,
            relief,
        )
    }

    pub fn remove(&mut self, owner: &str, id: u64) -> Result<Batch> {
        let Some((_, draft)) =
            self.0.extract_if(id..=id, |_, draft| draft.batch.header.owner == owner).next()
        else {
            refuse!(NotFound, "no upload of batch {id} is under way");
        };
        Ok(*draft.batch)
    }
}

impl Draft {
    pub fn new(batch: Box<Batch>, tx: &Tx<'_>) -> Self {
        Self {
            batch,
            needs: BTreeSet::new(),
            runs: Vec::new(),
            goal: None,
            steps: Vec::new(),
            deadline: tx.now.monotonic + limits::DRAFT_LIFE,
        }
    }

    pub fn append(&mut self, info: PageInfo, steps: Vec<Node>) {
        self.batch.extend(&info);
        self.steps.extend(steps);
        self.goal = self.goal.take().or(info.goal);
        for (needs, count) in info.runs {
            match self.runs.last_mut() {
                Some((last, run)) if *last == needs => *run += count,
                _ => {
                    let needs = self.needs.get(&needs).cloned().unwrap_or(needs);
                    self.needs.insert(needs.clone());
                    self.runs.push((needs, count));
                }
            }
        }
    }

    /// Refuses pages that would break a limit, or leave a batch that cannot run, before anything changes.
    pub fn admit(&self, table: &JobTable, pages: &[PreparedPage], last: bool) -> Result<()> {
        pages.iter().try_fold(self.goal.clone(), |goal, page| Goal::agree(goal, page.info.goal.as_ref()))?;
        let count = self.batch.admit(pages)?;
        let needs = pages.iter().flat_map(|page| &page.info.runs).map(|(needs, _)| needs);
        let new_needs: BTreeSet<_> = needs.filter(|needs| !self.needs.contains(*needs)).collect();
        let changes: usize = pages.iter().map(|page| page.info.runs.len().saturating_sub(1)).sum();
        admit_needs(self.needs.len() + new_needs.len(), self.runs.len() + changes)?;
        let steps: Vec<&Node> = self.steps.iter().chain(pages.iter().flat_map(|page| &page.steps)).collect();
        StepGraph::check_size(&steps)?;
        if self.batch.is_open() && !steps.is_empty() {
            refuse!(Invalid, "a workflow cannot be open, since an appended job would belong to no step");
        } else if self.batch.is_open() && self.batch.header.rare.waits.iter().any(|wait| wait.is_each) {
            refuse!(
                Invalid,
                "an open batch cannot follow another job by job; wait for all of it with --after"
            );
        }
        if last && !steps.is_empty() {
            StepGraph::new(&steps)?.check(&steps)?;
            if steps.iter().try_fold(0u64, |sum, step| sum.checked_add(step.jobs)) != Some(count) {
                refuse!(Invalid, "the steps do not have the {count} jobs that the pages have");
            }
        }
        if last {
            workflow::admit_waits(table, &self.batch.header.rare.waits, count, !steps.is_empty())
        } else {
            Ok(())
        }
    }
}
