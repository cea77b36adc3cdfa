//! Loads the batches after a restart. Each is first a draft, and those that were published are then shown again.

use super::draft::{Draft, Drafts};
use super::publish::show;
use crate::error::{Result, damaged};
use crate::retention::Retention;
use crate::store::{Key, Table, Tx};
use crate::table::{Batch, Header, JobTable, PageInfo, StoredPage, page_key};
use space_model::workflow::Node;
use std::collections::{HashMap, VecDeque};

impl Drafts {
    /// Loads all batches and drafts. Returns the steps of each published workflow.
    pub fn load_batches(
        &mut self,
        table: &mut JobTable,
        retention: &mut Retention,
        tx: &Tx<'_>,
    ) -> Result<HashMap<u64, Vec<Node>>> {
        let mut batches = VecDeque::new();
        tx.committed().each(&Key::new(Table::Batch), |key, header: Header| {
            match key.part(0)? {
                id if header.rare.erasing.is_some() => retention.note_erasing(id, &header),
                id => batches.push_back(Box::new(Batch::new(id, header))),
            }
            Ok(())
        })?;
        // Drafts are large, so each is shown as soon as the pages of a later batch begin.
        let mut steps = HashMap::new();
        let mut latest = None;
        let mut advance_to = |drafts: &mut Self, table: &mut JobTable, id: u64| {
            while let Some(next) = batches.pop_front_if(|batch| batch.id <= id) {
                steps.extend(latest.replace(next.id).and_then(|id| drafts.show_if_published(table, id)));
                drafts.add_draft(table, Draft::new(next, tx));
            }
        };
        retention.each(tx, Table::PageInfo, |id, key, info: PageInfo| {
            advance_to(self, table, id);
            let page = || tx.require::<StoredPage>(&page_key(Table::Page, id, key.part(1)? as usize));
            let steps = if info.has_steps { page()?.page.steps } else { Vec::new() };
            let draft = self.0.get_mut(&id).ok_or_else(|| damaged("a page has no batch"))?;
            table.note_draft_bytes(&mut draft.batch, info.bytes);
            draft.append(info, steps);
            Ok(())
        })?;
        advance_to(self, table, u64::MAX);
        steps.extend(latest.and_then(|id| self.show_if_published(table, id)));
        Ok(steps)
    }

    /// Returns the batch's id and steps if it is a published workflow.
    fn show_if_published(&mut self, table: &mut JobTable, id: u64) -> Option<(u64, Vec<Node>)> {
        let (_, draft) =
            self.0.extract_if(id..=id, |_, draft| draft.batch.header.first_rank.is_some()).next()?;
        Some((id, show(table, draft))).filter(|(_, steps)| !steps.is_empty())
    }
}
