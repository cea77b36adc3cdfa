//! Maps records to sled's rows. A row's key is the space's number followed by the record's key.
//!
//! Small job records share a row with their [neighbours](crate::bundles). A long value is split into pieces, since
//! sled reads and writes a whole leaf to access any one row.

use super::handle::{Handle, LEAF_FANOUT};
use super::rows::Rows;
use crate::bundles::{Bundle, Scan, Unreadable, first_of_bundle, first_row};
use crate::{Key, Limit};
use bytes::Bytes;
use std::io;
use std::ops::Range;

/// Flag bits in a key's space number. They mark large records stored outside their bundle, and pieces of long values.
pub const APART: u32 = 1 << 31;
pub const PIECES: u32 = 1 << 30;
const PIECE_BYTES: usize = 32 << 10;
/// A row that starts with this byte holds only the number of its value's pieces. No MessagePack or UTF-8 starts with it.
pub const IN_PIECES: u8 = 0xc1;

/// A cache of recently read bundles, whose leaves are too large to stay in sled's own cache.
pub type Recent = lru::LruCache<Vec<u8>, Bundle>;
pub const RECENT: std::num::NonZero<usize> = std::num::NonZero::new(256).unwrap();

pub type Change<'a> = (u32, &'a Key, Option<&'a Bytes>);

impl From<Unreadable> for io::Error {
    fn from(unreadable: Unreadable) -> Self {
        Self::new(io::ErrorKind::InvalidData, unreadable)
    }
}

fn own_key(space: u32, key: &Key) -> Vec<u8> {
    [&space.to_be_bytes(), key.as_bytes()].concat()
}

fn piece_key(space: u32, key: &Key, number: u32) -> Vec<u8> {
    [&(space | PIECES).to_be_bytes(), key.as_bytes(), &number.to_be_bytes()].concat()
}

fn bundle_key(space: u32, key: &Key) -> Option<Vec<u8>> {
    first_of_bundle(key).map(|first| own_key(space, &first))
}

fn count_pieces(row: &[u8]) -> Option<u32> {
    row.strip_prefix(&[IN_PIECES])?.try_into().ok().map(u32::from_be_bytes)
}

/// Splits changes that are in key order into runs whose keys would share a bundle.
pub fn neighbours<'a>(changes: &'a [Change<'a>]) -> impl Iterator<Item = &'a [Change<'a>]> {
    fn place<'a>((space, key, _): &Change<'a>) -> (u32, Option<(&'a [u8], u8)>) {
        (*space, key.as_bytes().split_last().map(|(last, start)| (start, last >> 4)))
    }
    changes.chunk_by(|a, b| place(a) == place(b))
}

pub struct Records<'a>(pub &'a dyn Rows);

impl Records<'_> {
    fn missing(&self) -> io::Result<Option<Bytes>> {
        let error = || io::Error::new(io::ErrorKind::InvalidData, "a part of a large record is missing");
        self.0.is_lenient().then_some(None).ok_or_else(error)
    }

    /// The value of an unbundled record. If it is in pieces, they are read and joined.
    fn value(&self, space: u32, key: &Key, row: Bytes) -> io::Result<Option<Bytes>> {
        let Some(count) = count_pieces(&row) else { return Ok(Some(row)) };
        let mut value = Vec::with_capacity(count as usize * PIECE_BYTES);
        for number in 0..count {
            let Some(piece) = self.0.row(&piece_key(space, key, number))? else { return self.missing() };
            value.extend_from_slice(&piece);
        }
        Ok(Some(value.into()))
    }

    fn apart(&self, space: u32, key: &Key) -> io::Result<Option<Bytes>> {
        let row = self.0.row(&own_key(space | APART, key))?;
        row.map_or_else(|| self.missing(), |row| self.value(space | APART, key, row))
    }

    fn bundle(&self, key: &[u8]) -> io::Result<Bundle> {
        Ok(Bundle::read(self.0.row(key)?)?)
    }

    pub fn get(&self, space: u32, key: &Key, recent: &mut Recent) -> io::Result<Option<Bytes>> {
        let Some(bundle) = bundle_key(space, key) else {
            return self.0.row(&own_key(space, key))?.map_or(Ok(None), |row| self.value(space, key, row));
        };
        recent
            .try_get_or_insert(bundle.clone(), || self.bundle(&bundle))?
            .get(key, |key| self.apart(space, key))
    }

    pub fn scan(&self, space: u32, keys: Range<&Key>, limit: Limit) -> io::Result<Vec<(Key, Bytes)>> {
        let (first, end) = (own_key(space, &first_row(keys.start)), own_key(space, keys.end));
        let mut scan = Scan::new(keys, limit);
        self.0.each_from(&first, &mut |key, row| {
            if *key >= *end {
                return Ok(false);
            }
            let (key, row) = (Key::from_bytes(&key[size_of_val(&space)..]), Bytes::copy_from_slice(row));
            let row = if first_of_bundle(&key).is_some() { Some(row) } else { self.value(space, &key, row)? };
            row.map(|row| scan.add_row((key, row), |key| self.apart(space, key))).transpose()?;
            Ok(scan.wanted() > 0)
        })?;
        Ok(scan.records)
    }
}

/// Writes records, and estimates what that costs in memory and on disk.
pub struct Writer<'a> {
    pub handle: &'a Handle,
    /// Called for each changed row, with its key and the sizes of its old and new value.
    pub written: &'a mut dyn FnMut(Vec<u8>, usize, usize),
    /// The size of the largest row, old or new, that the current group of neighbours has changed so far.
    pub longest: usize,
    /// An upper estimate of what the next flush writes.
    pub unflushed: u64,
}

impl Writer<'_> {
    /// Returns the number of pieces of the row's previous value.
    fn set_row(&mut self, key: Vec<u8>, value: Option<&[u8]>) -> io::Result<u32> {
        let old = self.handle.set(&key, value)?;
        if old.is_some() || value.is_some() {
            let [old, new] = [old.as_deref(), value].map(|value| value.map_or(0, <[u8]>::len));
            self.longest = self.longest.max(key.len() + old.max(new));
            self.unflushed += new as u64;
            (self.written)(key, old, new);
        }
        Ok(old.as_deref().and_then(count_pieces).unwrap_or(0))
    }

    fn set_value(&mut self, space: u32, key: &Key, value: Option<&[u8]>) -> io::Result<()> {
        let long = value.filter(|value| value.len() > PIECE_BYTES || value.first() == Some(&IN_PIECES));
        let pieces = long.unwrap_or_default().chunks(PIECE_BYTES);
        let count = u32::try_from(pieces.len()).map_err(io::Error::other)?;
        let head = long.map(|_| [&[IN_PIECES][..], &count.to_be_bytes()].concat());
        let old_count = self.set_row(own_key(space, key), head.as_deref().or(value))?;
        let mut pieces = (0..).zip(pieces.map(Some)).chain((count..old_count).map(|number| (number, None)));
        pieces.try_for_each(|(number, piece)| self.set_row(piece_key(space, key, number), piece).map(drop))
    }

    /// Applies one run of [`neighbours`].
    pub fn apply(&mut self, changes: &[Change<'_>]) -> io::Result<()> {
        let Some((space, key, _)) = changes.first().copied() else { return Ok(()) };
        if let Some(first) = bundle_key(space, key) {
            let mut bundle = Records(self.handle).bundle(&first)?;
            for (_, key, value) in changes {
                if let Some(large) = bundle.set(key, *value) {
                    self.set_value(space | APART, key, large.as_deref())?;
                }
            }
            self.set_row(first, bundle.row(space).as_deref())?;
        } else {
            for (_, key, value) in changes {
                self.set_value(space, key, value.map(|value| &value[..]))?;
            }
        }
        // sled rewrites the whole leaf, so count the other rows in it too.
        self.unflushed += (LEAF_FANOUT * std::mem::take(&mut self.longest)) as u64;
        Ok(())
    }
}
