//! An in-memory store for running the state machine alone, in tests and when replaying a trace.

use super::{Changes, Key, Limit, Store};
use crate::error::{Result, refuse};
use bytes::Bytes;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

#[derive(Default)]
pub struct MemoryStore {
    records: RefCell<BTreeMap<Key, Bytes>>,
    epoch: Cell<u64>,
}

impl Store for MemoryStore {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        Ok(self.records.borrow().get(key).cloned())
    }

    fn scan_up_to(&self, keys: &std::ops::Range<Key>, limit: Limit) -> Result<Vec<(Key, Bytes)>> {
        let (mut records, mut bytes) = (Vec::new(), 0);
        for (key, value) in self.records.borrow().range(keys.clone()) {
            if limit.is_reached(records.len(), bytes) {
                break;
            }
            bytes += value.len();
            records.push((key.clone(), value.clone()));
        }
        Ok(records)
    }

    fn claim(&self) -> Result<u64> {
        self.epoch.update(|epoch| epoch + 1);
        Ok(self.epoch.get())
    }

    fn commit(&self, epoch: u64, changes: Changes) -> Result<()> {
        if epoch != self.epoch.get() {
            refuse!(Storage, "the space has another owner");
        }
        let mut records = self.records.borrow_mut();
        for (key, change) in changes {
            match change {
                Some(value) => records.insert(key, value),
                None => records.remove(&key),
            };
        }
        Ok(())
    }
}
