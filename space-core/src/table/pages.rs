//! Reads a job's description from its batch's stored pages, through a cache.

use super::batch::{Batch, Extent};
use super::live::RetryState;
use crate::error::{Result, damaged, refuse};
use crate::store::{Key, Table, Tx, decode};
use crate::tuples::Rank;
use bytes::Bytes;
use lru::LruCache;
use serde::{Deserialize, Serialize};
use space_model::job::Written;
use space_model::limits;
use space_model::page::Page;
use space_model::spec::{Bindings, JobSpec, Values};
use std::num::NonZero;
use std::sync::Arc;

const CACHED_PAGES: NonZero<usize> = NonZero::new(64).unwrap();

const PAGES_AHEAD: usize = 16;
const PAGES_BEHIND: usize = 8;

#[derive(Serialize, Deserialize)]
pub struct StoredPage {
    pub page: Page,
    /// For jobs that were written as tuples, one for each description.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub written: Vec<Written>,
}

pub fn page_key(table: Table, batch: u64, page: usize) -> Key {
    Key::new(table).number(batch).number(page as u64)
}

/// One job's description, with its sweep's values filled in.
pub struct Description {
    pub spec: JobSpec,
    pub bindings: Bindings,
    pub written: Option<Written>,
}

struct DecodedPage {
    stored: StoredPage,
    /// Each description is one job, so a job's description is found without counting.
    is_flat: bool,
}

/// A cache of recently read pages.
pub struct Pages {
    decoded: LruCache<(u64, usize), Arc<DecodedPage>>,
    /// Pages that were read ahead. To get one page, the store has to unpack many of its neighbours anyway.
    ahead: Vec<(Key, Bytes)>,
}

impl Default for Pages {
    fn default() -> Self {
        Self { decoded: LruCache::new(CACHED_PAGES), ahead: Vec::new() }
    }
}

impl Batch {
    /// Finds item `position` of the batch, where `end` selects jobs or values. Returns its page and its offset in that page.
    fn locate(&self, position: u64, end: fn(&Extent) -> u64) -> (usize, u64) {
        let page = self.extents.partition_point(|extent| end(extent) <= position);
        (page, position - page.checked_sub(1).map_or(0, |previous| end(&self.extents[previous])))
    }
}

impl Pages {
    fn get(&mut self, tx: &Tx<'_>, batch: u64, page: usize) -> Result<Arc<DecodedPage>> {
        if let Some(decoded) = self.decoded.get(&(batch, page)) {
            return Ok(decoded.clone());
        }
        // Jobs mostly start in order. Freeing the pages behind them soon lets the next one reuse memory that is still cached.
        page.checked_sub(PAGES_BEHIND)
            .filter(|_| self.decoded.contains(&(batch, page - 1)))
            .map(|passed| self.decoded.pop(&(batch, passed)));
        let key = page_key(Table::Page, batch, page);
        let find = |ahead: &[(Key, Bytes)]| {
            ahead.iter().find(|(other, _)| *other == key).map(|(_, bytes)| decode(bytes))
        };
        if page > 0
            && self.decoded.contains(&(batch, page - 1))
            && self.ahead.iter().all(|(other, _)| *other != key)
        {
            self.ahead =
                tx.committed().scan(&(key.clone()..page_key(Table::Page, batch + 1, 0)), PAGES_AHEAD)?;
        }
        let stored: StoredPage = find(&self.ahead).unwrap_or_else(|| tx.require(&key))?;
        let decoded =
            Arc::new(DecodedPage { is_flat: stored.page.jobs.iter().all(|spec| spec.count() == 1), stored });
        self.decoded.put((batch, page), decoded.clone());
        Ok(decoded)
    }

    /// All of a batch's descriptions, with their values listed in them again.
    pub fn descriptions(&mut self, tx: &Tx<'_>, batch: &Batch) -> Result<Vec<JobSpec>> {
        let (mut values, mut specs, mut weight) = (Vec::new(), Vec::new(), 0);
        let mut admit = |bytes: usize| {
            weight += bytes;
            if weight > limits::BODY_BYTES {
                refuse!(
                    TooLarge,
                    "batch {} is too large for one request; submit it again with `space submit`",
                    batch.id
                );
            }
            Ok(())
        };
        for (page, extent) in batch.extents.iter().enumerate() {
            let stored = &self.get(tx, batch.id, page)?.stored;
            admit(stored.page.weight())?;
            values.extend_from_slice(&stored.page.values);
            for mut spec in stored.page.jobs.iter().cloned() {
                for axis in &mut spec.sweep {
                    let Values::Paged { first, count } = axis.values else { continue };
                    let cells =
                        values.iter().skip((extent.first_value + first) as usize).take(count as usize);
                    admit(cells.clone().map(|cell| cell.len() + 3).sum())?;
                    axis.values = Values::List(cells.cloned().collect());
                }
                specs.push(spec);
            }
        }
        Ok(specs)
    }

    /// Builds a job's description. With `course`, it includes the changes from earlier failures, so it is what the
    /// next attempt runs.
    pub fn describe(
        &mut self,
        tx: &Tx<'_>,
        batch: &Batch,
        rank: Rank,
        course: Option<&RetryState>,
    ) -> Result<Description> {
        let index = batch.index(rank);
        let (page, mut position) = batch.locate(index - 1, |extent| extent.jobs);
        let (decoded, first_value) = (self.get(tx, batch.id, page)?, batch.extents[page].first_value);
        let (stored, skipped) =
            (&decoded.stored, if decoded.is_flat { std::mem::take(&mut position) } else { 0 });
        for (number, spec) in stored.page.jobs.iter().enumerate().skip(skipped as usize) {
            if let Some(rest) = position.checked_sub(spec.count()) {
                position = rest;
                continue;
            }
            let in_step = rank + 1 - batch.similar_jobs(rank).start();
            let bindings = spec.bindings(position, in_step, &mut |value| {
                let (page, position) = batch.locate(first_value + value, |extent| extent.values);
                self.get(tx, batch.id, page)?
                    .stored
                    .page
                    .values
                    .get(position as usize)
                    .cloned()
                    .ok_or_else(|| damaged("a sweep's value is missing"))
            })?;
            let bindings = bindings.predating_escapes(!batch.header.has_escapes);
            let mut written = stored.written.get(number).cloned();
            let mut changes =
                batch.reopenings_of(rank, 0).filter_map(|reopening| reopening.changes.as_deref()).peekable();
            if changes.peek().is_none() && course.is_none_or(|course| !course.changes_description()) {
                return Ok(Description { spec: spec.bind(&bindings), bindings, written });
            }
            let mut spec = spec.clone();
            changes.for_each(|changes| spec.amend(changes));
            course.into_iter().for_each(|course| course.apply(&mut spec));
            spec = spec.bind(&bindings);
            spec.drop_replaced_inputs();
            written.iter_mut().for_each(|written| written.jsdl.clear());
            return Ok(Description { spec, bindings, written });
        }
        Err(damaged("a job's description is missing"))
    }
}
