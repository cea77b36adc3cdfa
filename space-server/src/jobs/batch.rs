//! A batch, and the way from a job's index to its description.

use super::records::Bulk;
use crate::error::{Result, damaged};
use crate::space::Rank;
use crate::store::{Key, Table, Tx};
use jiff::Timestamp;
use lru::LruCache;
use serde::{Deserialize, Serialize};
use space_model::job::Written;
use space_model::spec::{Bindings, JobSpec, Page};
use std::collections::BTreeMap;
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::sync::Arc;

const CACHED_PAGES: NonZero<usize> = NonZero::new(128).unwrap();

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    pub owner: String,
    pub name: Option<String>,
    pub key: Option<String>,
    pub priority: i16,
    pub created: Timestamp,
    /// Set by the commit that publishes the batch.
    pub first_rank: Option<Rank>,
}

/// The jobs and values of a page and all pages before it, and a hash of the page.
pub struct Extent {
    pub jobs: u64,
    pub values: u64,
    pub digest: [u64; 2],
}

pub struct Batch {
    pub id: u64,
    pub header: Header,
    pub extents: Vec<Extent>,
    /// The position of the latest result.
    pub results: u64,
    /// By the position of their first job.
    pub bulks: BTreeMap<u64, Bulk>,
    /// A moving mean of run times, which decides whether its jobs are prefetched.
    pub mean_seconds: Option<f64>,
}

impl Batch {
    pub fn new(id: u64, header: Header) -> Self {
        Self { id, header, extents: Vec::new(), results: 0, bulks: BTreeMap::new(), mean_seconds: None }
    }

    pub fn key(id: u64) -> Key {
        Key::new(Table::Batch).number(id)
    }

    pub fn count(&self) -> u64 {
        self.extents.last().map_or(0, |extent| extent.jobs)
    }

    pub fn values(&self) -> u64 {
        self.extents.last().map_or(0, |extent| extent.values)
    }

    fn first_rank(&self) -> Rank {
        self.header.first_rank.unwrap_or(1)
    }

    pub fn rank(&self, index: u64) -> Rank {
        self.first_rank() + index - 1
    }

    pub fn index(&self, rank: Rank) -> u64 {
        rank - self.first_rank() + 1
    }

    pub fn ranks(&self) -> RangeInclusive<Rank> {
        self.first_rank()..=self.rank(self.count())
    }

    /// The page that holds item `position` of those that `end` counts, and the item's place in it.
    fn locate(&self, position: u64, end: fn(&Extent) -> u64) -> (usize, u64) {
        let page = self.extents.partition_point(|extent| end(extent) <= position);
        (page, position - page.checked_sub(1).map_or(0, |previous| end(&self.extents[previous])))
    }
}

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

/// The pages that were read last.
pub struct Pages(LruCache<(u64, usize), Arc<StoredPage>>);

impl Pages {
    pub fn new() -> Self {
        Self(LruCache::new(CACHED_PAGES))
    }

    fn get(&mut self, tx: &Tx<'_>, batch: u64, page: usize) -> Result<Arc<StoredPage>> {
        self.0
            .try_get_or_insert((batch, page), || {
                tx.require(&page_key(Table::Page, batch, page)).map(Arc::new)
            })
            .cloned()
    }

    pub fn describe(&mut self, tx: &Tx<'_>, batch: &Batch, index: u64) -> Result<Description> {
        let (page, mut position) = batch.locate(index - 1, |extent| extent.jobs);
        let stored = self.get(tx, batch.id, page)?;
        for (number, spec) in stored.page.jobs.iter().enumerate() {
            if let Some(rest) = position.checked_sub(spec.count()) {
                position = rest;
                continue;
            }
            let bindings = spec.bindings(position, index, &mut |value| {
                let (page, position) = batch.locate(value, |extent| extent.values);
                self.get(tx, batch.id, page)?
                    .page
                    .values
                    .get(position as usize)
                    .cloned()
                    .ok_or_else(|| damaged("a sweep's value is missing"))
            })?;
            return Ok(Description {
                spec: spec.bind(&bindings),
                bindings,
                written: stored.written.get(number).cloned(),
            });
        }
        Err(damaged("a job's description is missing"))
    }
}
