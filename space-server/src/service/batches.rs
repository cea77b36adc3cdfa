//! Submits batches, and reports on them.

use super::Submission;
use super::admission::{Admission, Authorized, Idempotency};
use super::input::page_size;
use super::permission::can;
use crate::blobs::{Hold, stored_inputs};
use crate::blocking::{blocking, blocking_if_large};
use space_core::error::{Result, refuse};
use space_core::jobs::{Append, BatchFilter, PreparedPage, Upload};
use space_core::state_machine::{
    AbandonUpload, CloseBatch, ExplainWaiting, GetStatus, ListBatches, ListSteps,
};
use space_core::tuples::check_priority;
use space_model::id::{Id, check_name};
use space_model::limits;
use space_model::page::Page;
use space_model::wire::{BatchList, BatchStatus, Close, Part, StepList, Summaries, SummaryQuery, Why};
use std::collections::BTreeSet;

impl Admission {
    /// Packs a whole batch into one part, after checking its calls of services. Returns the warnings too.
    pub async fn pack(&self, mut submission: Submission) -> Result<(Part, Vec<String>)> {
        let calls =
            submission.all_specs().map(|(spec, _)| &spec.command).filter(|command| command.service.is_some());
        let called = Vec::from_iter(BTreeSet::from_iter(
            calls.map(|command| command.application.as_deref().unwrap_or_default()),
        ));
        let services =
            if called.is_empty() { Default::default() } else { self.services_with(&called, &[]).await? };
        blocking(move || {
            submission.all_specs().try_for_each(|(spec, fans_out)| services.resolve(spec, fans_out))?;
            submission.into_part()
        })
        .await
    }

    async fn submit_part(&self, part: Part, once: Idempotency<'_>) -> Result<BatchStatus> {
        let Part {
            batch,
            key,
            name,
            priority,
            max_fails,
            max_running,
            open,
            stream,
            dry_run,
            has_result_inputs,
            held,
            reserved_numbers,
            webhook,
            after,
            after_each,
            first_page,
            pages,
            last,
        } = part;
        key.as_deref().map(|key| check_name("key", key)).transpose()?;
        name.as_deref().map(|name| check_name("batch's name", name)).transpose()?;
        webhook.as_deref().map(|url| self.service.webhooks.allow(url)).transpose()?;
        if max_running == Some(0) {
            refuse!(Invalid, "max_running is at least 1; to keep jobs from starting, hold them");
        }
        if reserved_numbers > limits::ARRAY_TASKS {
            refuse!(TooLarge, "a batch reserves at most {} numbers", limits::ARRAY_TASKS);
        }
        if dry_run && (key.is_some() || name.is_some() || webhook.is_some() || open || stream) {
            refuse!(Invalid, "a dry run has no key, name or webhook, and is not open");
        }
        let (pages, holds) = self.prepare(pages, dry_run).await?;
        let after = after.into_iter().map(|edge| (edge, false));
        let upload = Upload {
            batch,
            key,
            name,
            priority: check_priority(priority)?,
            max_fails: max_fails.map(|most| most.max(1)),
            max_running,
            open,
            stream,
            dry_run,
            has_result_inputs,
            held,
            reserved_numbers,
            webhook,
            after: after.chain(after_each.into_iter().map(|edge| (edge, true))).collect(),
            first_page: first_page as usize,
            pages,
            last,
        };
        self.commit(self.keyed(&once)?, upload, holds).await
    }

    /// Checks pages and their input files, and keeps those files until the holds are dropped.
    async fn prepare(&self, pages: Vec<Page>, is_dry_run: bool) -> Result<(Vec<PreparedPage>, Vec<Hold>)> {
        let weight = pages.iter().map(|page| page.weight()).sum();
        if weight > 2 * limits::BODY_BYTES {
            refuse!(
                TooLarge,
                "these jobs are too many for one request; submit them with `space submit`, which sends them in parts"
            );
        }
        let inputs =
            stored_inputs(pages.iter().flat_map(Page::all_specs), pages.iter().flat_map(Page::all_values));
        let pages: Vec<_> = blocking_if_large(weight, || {
            pages.into_iter().map(|page| PreparedPage::new(page, Vec::new())).collect()
        })
        .await?;
        if is_dry_run {
            return Ok((pages, Vec::new()));
        }
        let mut holds = self.hold_files(pages.iter().flat_map(PreparedPage::mentions))?;
        self.check_inputs(&self.caller.user, inputs, &mut holds).await?;
        Ok((pages, holds))
    }
}

impl Authorized<can::Submit> {
    /// Submits a whole batch.
    pub async fn submit(&self, part: Part, once: Idempotency<'_>) -> Result<BatchStatus> {
        self.submit_part(Part { batch: None, last: true, ..part }, once).await
    }
}

impl Authorized<can::Change> {
    /// Submits a part of a batch, and publishes the batch with its last part.
    pub async fn submit(&self, part: Part, once: Idempotency<'_>) -> Result<BatchStatus> {
        self.submit_part(part, once).await
    }

    /// Adds the jobs of a part to an open batch, all or none. Of the part's settings, only a key applies.
    pub async fn append(&self, to: Id, mut part: Part, once: Idempotency<'_>) -> Result<BatchStatus> {
        let (key, pages) = (part.key.take(), std::mem::take(&mut part.pages));
        if part != (Part { last: part.last, ..Part::default() }) {
            refuse!(
                Invalid,
                "an append has only jobs and a key; the name and the other settings are those of the batch"
            );
        }
        key.as_deref().map(|key| check_name("key", key)).transpose()?;
        let (pages, holds) = self.prepare(pages, false).await?;
        self.commit(self.keyed(&once)?, Append { to, key, pages }, holds).await
    }

    pub async fn close(&self, id: Id, how: Close, once: Idempotency<'_>) -> Result<BatchStatus> {
        self.send(self.keyed(&once)?, CloseBatch(id, how)).await
    }

    /// Gives up a batch whose last part has not come.
    pub async fn abandon(&self, id: Id, once: Idempotency<'_>) -> Result<()> {
        let Id::Batch(batch) = id else { refuse!(Invalid, "an upload is named by its batch's number") };
        self.send(self.keyed(&once)?, AbandonUpload(batch)).await
    }
}

impl Authorized<can::View> {
    pub async fn batches(&self, filter: BatchFilter) -> Result<BatchList> {
        self.ask(ListBatches(BatchFilter { max: page_size(Some(filter.max))?, ..filter })).await
    }

    pub async fn summaries(&self, query: SummaryQuery) -> Result<Summaries> {
        self.ask(query).await
    }

    /// Waits until the jobs are DONE, and returns how far they have come.
    pub async fn batch_status(&self, id: Id) -> Result<BatchStatus> {
        self.ask(GetStatus(id)).await
    }

    /// Explains why jobs have not started.
    pub async fn why(&self, id: Id) -> Result<Why> {
        self.ask(ExplainWaiting(id)).await
    }

    pub async fn steps(&self, of: Id, after: usize, max: Option<usize>) -> Result<StepList> {
        self.ask(ListSteps { of, after, max: page_size(max)? }).await
    }
}
