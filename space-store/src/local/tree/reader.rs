//! Reads sled's files directly, because sled writes whenever it opens them and does not validate their structure.

use super::leaf::Leaf;
use super::metadata::Metadata;
use super::rows::{Rows, Visitor};
use super::slabs::Slot;
use bytes::Bytes;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Limits the cache of recently read leaves.
const CACHE_BYTES: usize = 4 << 20;
const CACHED_LEAVES: usize = 32;

pub struct Reader {
    folder: PathBuf,
    /// The first key of each key range, and the slot of its leaf, or `None` if the leaf is lost.
    leaves: Vec<(Box<[u8]>, Option<Slot>)>,
    /// If true, a damaged tree is read as far as possible. Otherwise damage is an error.
    is_lenient: bool,
    cache: RefCell<VecDeque<(usize, Arc<Leaf>)>>,
}

fn invalid(damage: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, damage)
}

impl Reader {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let Metadata { leaves, damage, .. } = Metadata::read(folder)?;
        if let Some(damage) = damage.into_iter().next() {
            return Err(invalid(damage));
        } else if leaves.first().is_some_and(|(low, ..)| !low.is_empty()) {
            return Err(invalid(format!("{} lacks the first leaf", folder.join("metadata").display())));
        }
        let leaves = leaves.into_iter().map(|(low, slot, _)| (low, Some(slot))).collect();
        Ok(Self { folder: folder.into(), leaves, is_lenient: false, cache: RefCell::default() })
    }

    /// A reader for salvage, which reads the given leaves and tolerates gaps.
    pub fn lenient(folder: &Path, leaves: Vec<(Box<[u8]>, Option<Slot>)>) -> Self {
        Self { folder: folder.into(), leaves, is_lenient: true, cache: RefCell::default() }
    }

    /// The number of the leaf where a key belongs.
    fn locate(&self, key: &[u8]) -> usize {
        self.leaves.partition_point(|(low, _)| **low <= *key).saturating_sub(1)
    }

    fn read(&self, number: usize) -> io::Result<Leaf> {
        let Some((low, Some(slot))) = self.leaves.get(number) else { return Ok(Leaf::default()) };
        let (mut leaf, high) = (slot.read(&self.folder)?, self.leaves.get(number + 1).map(|(low, _)| &**low));
        if self.is_lenient {
            leaf.rows.retain(|(key, _)| high.is_none_or(|high| **key < *high));
        } else if leaf.low != **low || leaf.high.as_deref() != high {
            return Err(invalid(format!(
                "{} is not the leaf that {} places there",
                slot.show(&self.folder),
                self.folder.join("metadata").display()
            )));
        }
        Ok(leaf)
    }

    fn leaf(&self, number: usize) -> io::Result<Arc<Leaf>> {
        let mut cache = self.cache.borrow_mut();
        let cached = cache.iter().position(|(other, _)| *other == number).and_then(|at| cache.remove(at));
        let leaf = cached.map_or_else(|| self.read(number).map(Arc::new), |(_, leaf)| Ok(leaf))?;
        while cache.len() >= CACHED_LEAVES
            || cache.iter().map(|(_, leaf)| leaf.size).sum::<usize>() > CACHE_BYTES
        {
            cache.pop_back();
        }
        cache.push_front((number, leaf.clone()));
        Ok(leaf)
    }

    /// Fails if the leaf with this key, or one beside it, is damaged.
    pub fn check_around(&self, key: &[u8]) -> io::Result<()> {
        let number = self.locate(key);
        [number, number + 1, number.saturating_sub(1)].into_iter().try_for_each(|at| self.read(at).map(drop))
    }
}

impl Rows for Reader {
    fn row(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        let leaf = self.leaf(self.locate(key))?;
        Ok(leaf.rows.iter().find(|(other, _)| other == key).map(|(_, value)| Bytes::copy_from_slice(value)))
    }

    fn each_from(&self, first: &[u8], visit: &mut Visitor<'_>) -> io::Result<()> {
        for number in self.locate(first)..self.leaves.len() {
            for (key, value) in self.leaf(number)?.rows.iter().filter(|(key, _)| **key >= *first) {
                if !visit(key, value)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn is_lenient(&self) -> bool {
        self.is_lenient
    }
}
