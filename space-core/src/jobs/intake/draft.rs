//! Holds drafts: batches that are not published yet. After a restart, every batch is first loaded as a draft.

use super::page::{PageInfo, PreparedPage, admit_needs};
use crate::error::{Result, damaged, refuse};
use crate::jobs::Jobs;
use crate::jobs::batch::{Batch, Header};
use crate::jobs::control::Erasure;
use crate::jobs::pages::{StoredPage, page_key};
use crate::store::{Key, Table, Tx};
use space_model::limits;
use space_model::spec::{Goal, Needs};
use space_model::workflow::{Node, StepGraph};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

pub(super) struct Draft {
    pub batch: Batch,
    pub needs: BTreeSet<Arc<Needs>>,
    pub runs: Vec<(Arc<Needs>, u64)>,
    pub goal: Option<Goal>,
    pub steps: Vec<Node>,
    pub deadline: Duration,
}

#[derive(Default)]
pub struct Drafts(pub(super) BTreeMap<u64, Draft>);

impl Drafts {
    pub fn of(&self, owner: &str) -> impl Iterator<Item = &Batch> {
        self.0.values().map(|draft| &draft.batch).filter(move |batch| batch.header.owner == owner)
    }

    pub fn batch_mut(&mut self, id: u64) -> Option<&mut Batch> {
        self.0.get_mut(&id).map(|draft| &mut draft.batch)
    }
}

impl Draft {
    pub(super) fn new(batch: Batch, tx: &Tx<'_>) -> Self {
        Self {
            batch,
            needs: BTreeSet::new(),
            runs: Vec::new(),
            goal: None,
            steps: Vec::new(),
            deadline: tx.now.monotonic + limits::DRAFT_LIFE,
        }
    }

    pub(super) fn append(&mut self, info: PageInfo, steps: Vec<Node>) {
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
    pub(super) fn admit(&self, jobs: &Jobs, pages: &[PreparedPage], last: bool) -> Result<()> {
        pages.iter().try_fold(self.goal.clone(), |goal, page| Goal::agree(goal, page.info.goal.as_ref()))?;
        let count = self.batch.admit(pages)?;
        let needs = pages.iter().flat_map(|page| &page.info.runs).map(|(needs, _)| needs);
        let new_needs: BTreeSet<_> = needs.filter(|needs| !self.needs.contains(*needs)).collect();
        let changes: usize = pages.iter().map(|page| page.info.runs.len().saturating_sub(1)).sum();
        admit_needs(self.needs.len() + new_needs.len(), self.runs.len() + changes)?;
        let steps: Vec<&Node> = self.steps.iter().chain(pages.iter().flat_map(|page| &page.steps)).collect();
        StepGraph::check_size(&steps)?;
        if last && !steps.is_empty() {
            StepGraph::new(&steps)?.check(&steps)?;
            if steps.iter().try_fold(0u64, |sum, step| sum.checked_add(step.jobs)) != Some(count) {
                refuse!(Invalid, "the steps do not have the {count} jobs that the pages have");
            }
        }
        if last { jobs.admit_waits(&self.batch.header.waits, count, !steps.is_empty()) } else { Ok(()) }
    }
}

impl Jobs {
    /// Loads all batches and drafts. Returns the steps of each published workflow.
    pub(in crate::jobs) fn load_batches(&mut self, tx: &Tx<'_>) -> Result<HashMap<u64, Vec<Node>>> {
        tx.committed().each(&Key::new(Table::Batch), |key, header: Header| {
            match key.part(0)? {
                id if header.erasing.is_some() => drop(self.erasures.insert(id, Erasure::new(id, &header))),
                id => self.add_draft(Draft::new(Batch::new(id, header), tx)),
            }
            Ok(())
        })?;
        self.each(tx, Table::PageInfo, |jobs, id, key, info: PageInfo| {
            let page = || tx.require::<StoredPage>(&page_key(Table::Page, id, key.part(1)? as usize));
            let steps = if info.has_steps { page()?.page.steps } else { Vec::new() };
            jobs.note_bytes(id, info.bytes);
            jobs.drafts
                .0
                .get_mut(&id)
                .map(|draft| draft.append(info, steps))
                .ok_or_else(|| damaged("a page has no batch"))
        })?;
        let published: Vec<_> =
            self.drafts.0.extract_if(.., |_, draft| draft.batch.header.first_rank.is_some()).collect();
        Ok(published
            .into_iter()
            .map(|(id, draft)| (id, self.show(draft)))
            .filter(|(_, steps)| !steps.is_empty())
            .collect())
    }

    pub(super) fn add_draft(&mut self, draft: Draft) {
        let Batch { id, header, .. } = &draft.batch;
        self.by_key.extend(header.key.clone().map(|key| ((header.owner.clone(), key), *id)));
        self.drafts.0.insert(*id, draft);
    }

    /// Gives up an unfinished upload.
    pub fn abandon(&mut self, tx: &mut Tx<'_>, owner: &str, id: u64) -> Result<()> {
        let Some((_, draft)) =
            self.drafts.0.extract_if(id..=id, |_, draft| draft.batch.header.owner == owner).next()
        else {
            refuse!(NotFound, "no upload of batch {id} is under way");
        };
        self.erase(tx, draft.batch)
    }

    pub(in crate::jobs) fn next_draft_deadline(&self) -> Option<Duration> {
        self.drafts.0.values().map(|draft| draft.deadline).min()
    }

    pub(in crate::jobs) fn drop_stale_draft(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        let now = tx.now.monotonic;
        let stale = self.drafts.0.extract_if(.., |_, draft| draft.deadline <= now).next();
        stale.map_or(Ok(()), |(_, draft)| self.erase(tx, draft.batch))
    }
}
