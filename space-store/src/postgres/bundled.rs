//! Stores the records of one space in PostgreSQL rows, grouping small ones into [bundles](crate::bundles).

use crate::bundles::{Bundle, Scan, Unreadable, first_of_bundle, first_row, is_bundled};
use crate::{Changes, Key, Limit, Store};
use bytes::Bytes;
use space_core::error::{Error, Result, damaged};
use std::ops::Range;

/// The key prefix of a large record that is stored outside its bundle. It sorts after all tables.
const APART: &[u8] = b"~";

pub struct Bundled<S>(pub S);

fn apart(key: &Key) -> Key {
    Key::from_bytes(&[APART, key.as_bytes()].concat())
}

impl From<Unreadable> for Error {
    fn from(unreadable: Unreadable) -> Self {
        damaged(unreadable)
    }
}

/// The records whose values are stored in this row.
pub fn records_in(key: Key, value: Bytes) -> Result<Changes> {
    Ok(match key.as_bytes().strip_prefix(APART) {
        Some(own) => [(Key::from_bytes(own), Some(value))].into(),
        None if first_of_bundle(&key).is_none() => [(key, Some(value))].into(),
        None => Bundle::read(Some(value))?.into_small(),
    })
}

impl<S: Store> Bundled<S> {
    /// Reads a large record. If the reader is not the owner, the record may have been deleted since its bundle was read.
    fn apart(&self, key: &Key) -> Result<Option<Bytes>> {
        self.0.get(&apart(key))
    }
}

impl<S: Store> Store for Bundled<S> {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        let Some(first) = first_of_bundle(key) else { return self.0.get(key) };
        Bundle::read(self.0.get(&first)?)?.get(key, |key| self.apart(key))
    }

    fn scan_up_to(&self, keys: &Range<Key>, limit: Limit) -> Result<Vec<(Key, Bytes)>> {
        let mut rows = first_row(&keys.start)..keys.end.clone().min(Key::from_bytes(APART));
        let mut scan = Scan::new(&keys.start..&keys.end, limit);
        while scan.wanted() > 0 {
            // A bundle holds several records, so fewer rows are needed.
            let most = if is_bundled(&rows.start) { scan.wanted().div_ceil(8) + 1 } else { scan.wanted() };
            let most = Limit { records: most, ..limit };
            let found = self.0.scan_up_to(&rows, most)?;
            let is_cut = most.is_reached(found.len(), found.iter().map(|(_, row)| row.len()).sum());
            let next = found.last().filter(|_| is_cut).map(|(last, _)| last.clone().successor());
            found.into_iter().try_for_each(|row| scan.add_row(row, |key| self.apart(key)))?;
            let Some(next) = next else { break };
            rows.start = next;
        }
        Ok(scan.records)
    }

    fn is_busy(&self) -> bool {
        self.0.is_busy()
    }

    fn claim(&self) -> Result<u64> {
        self.0.claim()
    }

    fn confirm(&self, epoch: u64) -> Result<()> {
        self.0.confirm(epoch)
    }

    /// Reads, changes and rewrites the bundles. Only the holder of the epoch writes, so they cannot change in between.
    fn commit(&self, epoch: u64, changes: Changes) -> Result<()> {
        let mut firsts: Vec<Key> = changes.keys().filter_map(first_of_bundle).collect();
        firsts.dedup();
        let bundles = self.0.get_many(&firsts)?.into_iter().map(Bundle::read);
        let (mut bundles, mut rows) = (bundles.collect::<Result<Vec<_>, _>>()?, Changes::new());
        for (key, value) in changes {
            match first_of_bundle(&key).and_then(|first| firsts.binary_search(&first).ok()) {
                Some(place) => {
                    rows.extend(bundles[place].set(&key, value.as_ref()).map(|large| (apart(&key), large)))
                }
                None => drop(rows.insert(key, value)),
            }
        }
        // Copy the row to drop its spare capacity, since the cache keeps it.
        let row = |bundle: &Bundle| bundle.row(0).as_deref().map(Bytes::copy_from_slice);
        rows.extend(firsts.into_iter().zip(bundles.iter().map(row)));
        self.0.commit(epoch, rows)
    }
}
