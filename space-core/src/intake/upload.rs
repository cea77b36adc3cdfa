//! Accepts the parts of a batch's upload. Any part may be sent twice.

use super::draft::{Draft, Drafts};
use super::page::{admit_queue, store_page};
use crate::caller::Caller;
use crate::error::{Result, damaged, refuse};
use crate::store::Tx;
use crate::table::{Batch, Header, JobTable, Opening, PreparedPage, RareFields, Sparse};
use crate::tuples::Space;
use crate::workflow;
use space_model::limits;
use space_model::workflow::{Edge, Node};
use std::collections::HashSet;
use std::sync::Arc;

#[derive(Default)]
pub struct Upload {
    pub batch: Option<u64>,
    pub key: Option<String>,
    pub name: Option<String>,
    pub priority: i16,
    pub max_fails: Option<u64>,
    pub max_running: Option<u64>,
    pub open: bool,
    pub stream: bool,
    pub dry_run: bool,
    pub has_result_inputs: bool,
    pub held: bool,
    pub reserved_numbers: u64,
    pub webhook: Option<String>,
    /// The dependencies on other batches, each with whether it goes job by job.
    pub after: Vec<(Edge, bool)>,
    pub first_page: usize,
    pub pages: Vec<PreparedPage>,
    pub last: bool,
}

/// Checks an upload against the pages that its batch already has. Returns how many of its pages are repeats.
fn overlap(batch: &Batch, upload: &Upload) -> Result<usize> {
    let uploaded = batch.header.rare.uploaded_pages.unwrap_or(batch.extents.len());
    let Some(known) = batch.extents.get(upload.first_page..uploaded) else {
        refuse!(Conflict, "batch {} has {} pages, so the next part starts there", batch.id, uploaded);
    };
    let published = batch.header.first_rank.is_some();
    let waits = batch.header.rare.waits.iter().map(|wait| (&wait.edge, &wait.is_each));
    let differs = known.iter().zip(&upload.pages).any(|(extent, page)| extent.digest != page.info.digest)
        || published && upload.pages.len() > known.len()
        || upload.last && upload.pages.len() < known.len()
        || upload.batch.is_none() && !upload.after.iter().map(|(edge, is_each)| (edge, is_each)).eq(waits)
        || upload.batch.is_none()
            && (upload.priority, upload.name.as_deref(), upload.max_fails, &upload.webhook)
                != (
                    batch.header.priority,
                    batch.header.name.as_deref(),
                    batch.header.rare.max_fails,
                    &batch.header.rare.webhook,
                )
        || upload.batch.is_none()
            && (upload.max_running, upload.open || upload.stream)
                != (batch.header.rare.max_running, batch.header.rare.opening.is_some());
    if differs {
        let key =
            batch.header.rare.key.as_ref().map_or(String::new(), |key| format!(" under the key \"{key}\""));
        refuse!(
            Conflict,
            "batch {} was submitted{key} with other jobs; submit the same again, or use another key",
            batch.id
        );
    }
    Ok(known.len().min(upload.pages.len()))
}

/// Refuses written jobs whose own JobIDs are in use, before anything changes.
fn admit_names(table: &JobTable, tx: &Tx<'_>, caller: &Caller, pages: &[PreparedPage]) -> Result<()> {
    let mut seen = HashSet::new();
    for name in pages.iter().flat_map(|page| &page.names).flatten() {
        if !seen.insert(name) || !table.named(tx, caller, name)?.is_empty() {
            refuse!(Conflict, "the JobID \"{name}\" is in use; choose another");
        }
    }
    Ok(())
}

impl Drafts {
    /// Refuses a new batch if its owner has too many drafts, queues or queued jobs, before anything changes.
    fn admit_batch(&self, table: &JobTable, owner: &str, upload: &Upload) -> Result<()> {
        if !upload.last && self.of(owner).count() >= limits::USER_DRAFTS {
            refuse!(
                TooLarge,
                "{owner} has {} unfinished uploads of batches, which is the limit; finish or abandon some",
                limits::USER_DRAFTS
            );
        }
        admit_queue(table, owner)?;
        self.admit_jobs(table, owner, upload.pages.iter().map(PreparedPage::jobs).sum())
    }

    /// Stores the next part of a batch. Returns the batch's id, and its steps if this part has published it.
    pub fn upload(
        &mut self,
        table: &mut JobTable,
        tx: &mut Tx<'_>,
        space: &mut Space,
        caller: &Caller,
        mut upload: Upload,
        room: Result<()>,
    ) -> Result<(u64, Option<Vec<Node>>)> {
        let owner = &*caller.user;
        let keyed = || table.by_key.get(&(owner.into(), upload.key.clone()?)).copied();
        let known = upload.batch.or_else(keyed);
        if let Some(batch) =
            known.and_then(|id| table.batches.get(&id)).filter(|batch| batch.header.owner == owner)
        {
            overlap(batch, &upload)?;
            return Ok((batch.id, None));
        }
        admit_names(table, tx, caller, &upload.pages)?;
        // The input files of a dry run's parts have not been checked, so those must never enter another batch.
        if upload.dry_run
            && known.and_then(|id| self.0.get(&id)).is_some_and(|draft| !draft.batch.header.is_dry_run)
        {
            refuse!(Invalid, "either all parts of a batch are a dry run, or none");
        }
        if known.is_none() && (upload.open || upload.stream) && !space.sequence.has_plenty() {
            refuse!(
                TooLarge,
                "this space has had as many open batches as it can; submit whole batches, or use another space"
            );
        }
        let id = match known {
            Some(id) => id,
            None => room.clone().and_then(|()| self.open(table, tx, caller, &upload))?,
        };
        let Some(draft) = self.0.get(&id).filter(|draft| draft.batch.header.owner == owner) else {
            refuse!(NotFound, "no upload of batch {id} is under way; submit it again");
        };
        let pages = upload.pages.split_off(overlap(&draft.batch, &upload)?);
        draft.admit(table, &pages, upload.last)?;
        if !pages.is_empty() {
            let (most, jobs) = (table.quotas.of(owner).queued, pages.iter().map(PreparedPage::jobs).sum());
            // This batch alone exceeds the quota, so the error must not advise waiting.
            crate::quota::admit(owner, "queued jobs", most, || 0, draft.batch.count() + jobs, "")?;
            room.and_then(|()| self.admit_jobs(table, owner, jobs))?;
        }

        let draft = self.0.get_mut(&id).ok_or_else(|| damaged("an upload is missing"))?;
        table.note_draft_bytes(&mut draft.batch, pages.iter().map(PreparedPage::size).sum());
        draft.deadline = tx.now.monotonic + limits::DRAFT_LIFE;
        let mut names = Vec::new();
        for page in pages {
            store_page(tx, &draft.batch, &page)?;
            let header = &mut draft.batch.header;
            if let Some(task_type) = page.task_type.filter(|_| header.task.is_empty()) {
                header.task = crate::table::task_name(owner, &task_type).into();
            }
            draft.append(page.info, page.steps);
            names.extend(page.names);
        }
        Ok((id, upload.last.then(|| self.publish(table, tx, space, id, &names)).transpose()?))
    }

    fn open(
        &mut self,
        table: &mut JobTable,
        tx: &mut Tx<'_>,
        caller: &Caller,
        upload: &Upload,
    ) -> Result<u64> {
        let (id, owner) = (tx.setting::<u64>("batches")? + 1, &*caller.user);
        let rare = RareFields {
            key: upload.key.clone(),
            max_fails: upload.max_fails,
            max_running: upload.max_running,
            opening: (upload.open || upload.stream)
                .then(|| Opening { is_stream: upload.stream, ..Opening::default() }),
            webhook: upload.webhook.clone(),

            waits: workflow::find_waits(table, tx, caller, &upload.after)?,
            ..RareFields::default()
        };
        let header = Header {
            owner: owner.into(),
            name: upload.name.as_deref().map(Box::from),
            priority: upload.priority,
            created: tx.now.wall,
            first_rank: None,
            is_dry_run: upload.dry_run,
            has_result_inputs: upload.has_result_inputs,
            finished: None,
            task: Arc::default(),
            has_escapes: true,
            utilisation: Default::default(),
            rare: Sparse::new(rare),
        };
        let draft = Draft::new(Batch::new(id, header).into(), tx);
        overlap(&draft.batch, upload)?;
        draft.admit(table, &upload.pages, upload.last)?;
        self.admit_batch(table, owner, upload)?;
        tx.set("batches", &(id + upload.reserved_numbers))?;
        tx.put(Batch::key(id), &draft.batch.header)?;
        self.add_draft(table, draft);
        Ok(id)
    }
}
