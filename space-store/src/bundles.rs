//! Groups small job records into shared rows, called bundles. Each job has two small records, and a row in sled or
//! PostgreSQL costs more than all other work for a job. So sixteen consecutive keys share one row, stored under the
//! first. For a large record the bundle lists only the key, and each store keeps the value in a separate row.

use super::{Changes, Key, Limit, Table, pack, unpack};
use bytes::Bytes;
use std::ops::Range;

const BUNDLED: [Table; 2] = [Table::Job, Table::Result];
/// The length of every key in the bundled tables.
const KEY_BYTES: usize = 17;
const LARGE: usize = 1 << 10;

#[derive(Debug, thiserror::Error)]
#[error("a bundle of records cannot be read")]
pub struct Unreadable;

pub fn is_bundled(key: &Key) -> bool {
    BUNDLED.into_iter().any(|table| key.is_in(table))
}

/// The key of the bundle that a record belongs in, if any.
pub fn first_of_bundle(key: &Key) -> Option<Key> {
    let mut bytes = *key.as_bytes().first_chunk::<KEY_BYTES>().filter(|_| is_bundled(key))?;
    bytes[KEY_BYTES - 1] &= 0xf0;
    Some(Key::from_bytes(&bytes))
}

/// The key of the first row that can hold this record or a later one.
pub fn first_row(key: &Key) -> Key {
    first_of_bundle(key).unwrap_or_else(|| key.clone())
}

/// The records of one bundle. A value of `None` marks a large record that is stored separately.
pub struct Bundle(Changes);

impl Bundle {
    /// Decodes a row. A missing row gives an empty bundle.
    pub fn read(row: Option<Bytes>) -> Result<Self, Unreadable> {
        let members = row.map_or(Some(Changes::new()), |row| Some(unpack(row)?.1));
        members.map(Self).ok_or(Unreadable)
    }

    /// Encodes the bundle, or returns `None` if it is empty. The space's number is written but never read.
    pub fn row(&self, space: u32) -> Option<Vec<u8>> {
        (!self.0.is_empty()).then(|| {
            let mut bytes = Vec::new();
            pack(space, &self.0, &mut bytes);
            bytes
        })
    }

    /// Reads a record. `apart` fetches the value of a large one.
    pub fn get<E>(
        &self,
        key: &Key,
        apart: impl FnOnce(&Key) -> Result<Option<Bytes>, E>,
    ) -> Result<Option<Bytes>, E> {
        match self.0.get(key) {
            Some(None) => apart(key),
            member => Ok(member.cloned().flatten()),
        }
    }

    /// Sets or deletes a record. If the separate row for a large value must change too, returns that change.
    pub fn set(&mut self, key: &Key, value: Option<&Bytes>) -> Option<Option<Bytes>> {
        let large = value.filter(|value| value.len() > LARGE);
        let old = match value {
            Some(value) => self.0.insert(key.clone(), large.is_none().then(|| value.clone())),
            None => self.0.remove(key),
        };
        (large.is_some() || old == Some(None)).then(|| large.cloned())
    }

    /// The records whose values are in the bundle itself.
    pub fn into_small(mut self) -> Changes {
        self.0.retain(|_, value| value.is_some());
        self.0
    }
}

/// Collects the first records of a range from rows that arrive in key order.
pub struct Scan<'a> {
    keys: Range<&'a Key>,
    limit: Limit,
    bytes: usize,
    pub records: Vec<(Key, Bytes)>,
}

impl<'a> Scan<'a> {
    pub fn new(keys: Range<&'a Key>, limit: Limit) -> Self {
        Self { keys, limit, bytes: 0, records: Vec::new() }
    }

    /// How many more records the limit allows.
    pub fn wanted(&self) -> usize {
        if self.bytes >= self.limit.bytes { 0 } else { self.limit.records - self.records.len() }
    }

    /// Adds the records in a row. `apart` fetches the value of a large one.
    pub fn add_row<E: From<Unreadable>>(
        &mut self,
        (key, row): (Key, Bytes),
        apart: impl Fn(&Key) -> Result<Option<Bytes>, E>,
    ) -> Result<(), E> {
        let is_bundle = first_of_bundle(&key).is_some();
        let mut add = |(key, value): (Key, Option<Bytes>)| -> Result<(), E> {
            if self.wanted() > 0 && self.keys.contains(&&key) {
                let value = if value.is_some() { value } else { apart(&key)? };
                self.bytes += value.as_ref().map_or(0, Bytes::len);
                self.records.extend(value.map(|value| (key, value)));
            }
            Ok(())
        };
        if is_bundle {
            Bundle::read(Some(row))?.0.into_iter().try_for_each(add)
        } else {
            add((key, Some(row)))
        }
    }
}
