//! Reads all that is stored of the jobs, to find damage before somebody needs the data.

use super::Jobs;
use super::batch::StoredPage;
use super::records::{Checkpoint, Finished};
use crate::error::{Result, damaged};
use crate::store::{Key, Table, Tx};
use space_model::job::{Attempt, Content, Status};
use space_model::spec::{JobSpec, Source};

impl Jobs {
    #[cfg(test)]
    pub fn snapshot(&mut self, tx: &Tx<'_>) -> Result<Vec<(space_model::job::JobInfo, bool)>> {
        let (views, _) = self.list(tx, None, Default::default(), None, space_model::limits::PAGE_ITEMS)?;
        let is_ready = |rank| self.ready.queues().any(|(queue, ranks)| !queue.spare && ranks.contains(rank));
        Ok(views.into_iter().map(|view| (view.info, is_ready(view.rank))).collect())
    }

    /// Tells `needs` each stored file that a job depends on.
    pub fn audit(&mut self, tx: &Tx<'_>, needs: &mut dyn FnMut(Source)) -> Result<()> {
        self.each(tx, Table::Page, |_, _, _, StoredPage { page, .. }| {
            let inputs =
                |spec: &JobSpec| spec.inputs.iter().map(|input| input.source.clone()).collect::<Vec<_>>();
            let own = page.jobs.iter().flat_map(|spec| spec.alternatives().chain([spec])).flat_map(inputs);
            // A value that is a bare hash may be a user's text. With a mode, it was made for an input.
            let swept = page.values.iter().filter(|value| value.contains(':')).cloned();
            own.chain(swept).filter_map(|source| source.parse().ok()).for_each(&mut *needs);
            Ok(())
        })?;
        tx.committed().each(&Key::new(Table::Attempt), |_, _: Attempt| Ok(()))?;
        tx.committed().each(&Key::new(Table::Checkpoint), |_, checkpoint: Checkpoint| {
            checkpoint.files.into_values().map(Content::source).for_each(&mut *needs);
            Ok(())
        })?;
        self.each(tx, Table::Result, |_, _, _, finished: Finished| {
            finished
                .result
                .contents()
                .filter(|content| content.hash.is_some())
                .for_each(|content| needs(content.clone().source()));
            Ok(())
        })?;
        for batch in self.batches.values() {
            for page in 0..batch.extents.len() {
                tx.bytes(&super::batch::page_key(Table::Page, batch.id, page))?
                    .ok_or_else(|| damaged(format_args!("page {page} of batch {} is missing", batch.id)))?;
            }
        }
        let in_bulk = self.batches.values().flat_map(|batch| batch.bulks.values());
        let ran = in_bulk.fold(self.sets.with(Status::Done).clone(), |ranks, bulk| ranks - &bulk.ranks);
        ran.iter().try_for_each(|rank| self.view(tx, rank).map(drop))
    }
}
