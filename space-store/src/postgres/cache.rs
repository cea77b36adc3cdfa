//! Caches records for a space's owner, which saves most round trips to PostgreSQL. This is safe because nobody else
//! writes during the owner's epoch.

use crate::bundles::is_bundled;
use crate::{Changes, Key, Store};
use bytes::Bytes;
use lru::LruCache;
use space_core::error::Result;
use std::cell::RefCell;
use std::ops::Range;

const BYTES: usize = 16 << 20;
/// How many bundles a cache miss fetches, since listing jobs or results reads them in order.
const AHEAD: usize = 16;

struct Records {
    known: LruCache<Key, Option<Bytes>>,
    bytes: usize,
}

pub struct Cached<S> {
    store: S,
    records: RefCell<Records>,
}

impl Records {
    fn empty() -> Self {
        Self { known: LruCache::unbounded(), bytes: 0 }
    }

    fn note(&mut self, key: Key, value: Option<Bytes>) {
        let weight = |value: &Option<Bytes>| 128 + value.as_ref().map_or(0, Bytes::len);
        self.bytes += weight(&value);
        self.bytes -= self.known.put(key, value).as_ref().map_or(0, weight);
        while self.bytes > BYTES
            && let Some((_, value)) = self.known.pop_lru()
        {
            self.bytes -= weight(&value);
        }
    }
}

impl<S> Cached<S> {
    pub fn new(store: S) -> Self {
        Self { store, records: Records::empty().into() }
    }
}

impl<S: Store> Store for Cached<S> {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        let mut records = self.records.borrow_mut();
        if let Some(value) = records.known.get(key) {
            return Ok(value.clone());
        }
        let value = match is_bundled(key) {
            false => self.store.get(key)?,
            true => {
                let table = Key::from_bytes(&key.as_bytes()[..1]);
                let following = self.store.scan(&(key.clone()..table.all().end), AHEAD)?;
                let own = following.first().filter(|(first, _)| first == key).map(|(_, value)| value.clone());
                following.into_iter().for_each(|(key, value)| records.note(key, Some(value)));
                own
            }
        };
        records.note(key.clone(), value.clone());
        Ok(value)
    }

    fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>> {
        let mut records = self.records.borrow_mut();
        let known: Vec<_> = keys.iter().map(|key| records.known.get(key).cloned()).collect();
        let lacking =
            keys.iter().zip(&known).filter(|(_, value)| value.is_none()).map(|(key, _)| key.clone());
        let mut fetched = self.store.get_many(&Vec::from_iter(lacking))?.into_iter();
        Ok(known.into_iter().map(|value| value.or_else(|| fetched.next()).flatten()).collect())
    }

    fn scan_up_to(&self, keys: &Range<Key>, limit: crate::Limit) -> Result<Vec<(Key, Bytes)>> {
        self.store.scan_up_to(keys, limit)
    }

    fn is_busy(&self) -> bool {
        self.store.is_busy()
    }

    fn claim(&self) -> Result<u64> {
        self.records.replace(Records::empty());
        self.store.claim()
    }

    fn confirm(&self, epoch: u64) -> Result<()> {
        self.store.confirm(epoch)
    }

    fn commit(&self, epoch: u64, changes: Changes) -> Result<()> {
        let mut records = self.records.replace(Records::empty());
        self.store.commit(epoch, changes.clone())?;
        changes.into_iter().for_each(|(key, value)| records.note(key, value));
        self.records.replace(records);
        Ok(())
    }
}
