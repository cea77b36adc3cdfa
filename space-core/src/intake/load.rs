//! Loads the batches after a restart. Each is first a draft, and those that were published are then shown again.

use super::draft::{Draft, Drafts};
use super::publish::show;
use crate::error::{Result, damaged};
use crate::retention::Retention;
use crate::store::{Key, Table, Tx};
use crate::table::{Batch, Header, JobTable, PageInfo, StoredPage, page_key};
use space_model::workflow::Node;
use std::collections::HashMap;

impl Drafts {
    /// Loads all batches and drafts. Returns the steps of each published workflow.
    pub fn load_batches(
        &mut self,
        table: &mut JobTable,
        retention: &mut Retention,
        tx: &Tx<'_>,
    ) -> Result<HashMap<u64, Vec<Node>>> {
        tx.committed().each(&Key::new(Table::Batch), |key, header: Header| {
            match key.part(0)? {
                id if header.erasing.is_some() => retention.note_erasing(id, &header),
                id => self.add_draft(table, Draft::new(Batch::new(id, header), tx)),
            }
            Ok(())
        })?;
        retention.each(tx, Table::PageInfo, |id, key, info: PageInfo| {
            let page = || tx.require::<StoredPage>(&page_key(Table::Page, id, key.part(1)? as usize));
            let steps = if info.has_steps { page()?.page.steps } else { Vec::new() };
            let draft = self.0.get_mut(&id).ok_or_else(|| damaged("a page has no batch"))?;
            table.note_draft_bytes(&mut draft.batch, info.bytes);
            draft.append(info, steps);
            Ok(())
        })?;
        let published: Vec<_> =
            self.0.extract_if(.., |_, draft| draft.batch.header.first_rank.is_some()).collect();
        Ok(published
            .into_iter()
            .map(|(id, draft)| (id, show(table, draft)))
            .filter(|(_, steps)| !steps.is_empty())
            .collect())
    }
}
