//! Reads every stored record of the jobs, to find damage before somebody needs the data.

use super::Jobs;
use crate::error::{Result, damaged};
use crate::files::{Mention, stored_inputs};
use crate::history::Digest;
use crate::store::{Key, Table, Tx};
use crate::table::{Checkpoint, Finished, Graph, StoredPage, page_key};
use space_model::job::{Attempt, Content, Status};

fn stored(content: &Content) -> Option<Mention> {
    content.hash.clone().map(|hash| Mention { hash, is_tree: false })
}

impl Jobs {
    #[cfg(test)]
    pub fn snapshot(&self, tx: &Tx<'_>) -> Result<Vec<(space_model::job::JobInfo, bool)>> {
        let (views, _) =
            self.table.list(tx, (None, None), &Default::default(), None, space_model::limits::PAGE_ITEMS)?;
        let is_ready =
            |rank| self.table.ready.queues().any(|(queue, ranks)| !queue.spare && ranks.contains(rank));
        Ok(views.into_iter().map(|view| (view.info, is_ready(view.rank))).collect())
    }

    /// Calls `needs` with each stored file that a job depends on.
    pub fn audit(&self, tx: &Tx<'_>, needs: &mut dyn FnMut(Mention)) -> Result<()> {
        self.retention.each(tx, Table::Page, |_, _, StoredPage { page, .. }| {
            stored_inputs(page.all_specs(), page.all_values()).into_iter().for_each(&mut *needs);
            Ok(())
        })?;
        self.retention.each(tx, Table::Digest, |_, _, _: Digest| Ok(()))?;
        tx.committed().each(&Key::new(Table::Attempt), |_, _: Attempt| Ok(()))?;
        tx.committed().each(&Key::new(Table::Checkpoint), |_, checkpoint: Checkpoint| {
            checkpoint.files.values().filter_map(stored).for_each(&mut *needs);
            Ok(())
        })?;
        self.retention.each(tx, Table::Result, |_, _, finished: Finished| {
            finished.result.contents().filter_map(stored).for_each(&mut *needs);
            Ok(())
        })?;
        for batch in self.table.batches.values() {
            let folders = batch.workflow().into_iter().flat_map(Graph::gathered);
            folders.filter_map(|source| Mention::of(&source.parse().ok()?)).for_each(&mut *needs);
            for page in 0..batch.extents.len() {
                tx.bytes(&page_key(Table::Page, batch.id, page))?
                    .ok_or_else(|| damaged(format_args!("page {page} of batch {} is missing", batch.id)))?;
            }
        }
        let in_bulk = self.table.batches.values().flat_map(|batch| batch.details.bulks.values());
        let ran = in_bulk.fold(self.table.sets.with(Status::Done).clone(), |ranks, bulk| ranks - &bulk.ranks);
        ran.iter().try_for_each(|rank| self.table.view(tx, rank).map(drop))
    }
}
