//! The key-value store below each space. It only reads a key, scans a range, and commits changes atomically.

mod bundles;
mod database;
mod keys;
mod local;
pub mod memory;
mod packing;
mod postgres;
mod tx;

pub use database::{Database, Guard};
pub use keys::{Key, Table};
pub use local::{Local, Loss, Thresholds};
pub use packing::{pack, unpack};
pub use postgres::{HeartbeatConnection, Member, Membership, Postgres, Purpose, StoredSecret};
pub use tx::{Now, Tx};

use crate::error::{Error, Kind, Result, damaged};
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::ops::Range;

/// The version of the record format in backups and in PostgreSQL.
pub const FORMAT: u32 = 1;

/// The error for data in a format that this version cannot read.
pub fn other_format(what: impl std::fmt::Display, format: &str, latest: u32) -> Error {
    Kind::Conflict.because(format!(
        "{what} has format {}, and this server reads up to format {latest}; nothing was changed, so use the version that wrote it, or a later one",
        space_model::text::excerpt(format)
    ))
}

/// Keys with their new values. `None` deletes the key.
pub type Changes = BTreeMap<Key, Option<Bytes>>;

/// Limits a scan. The record that reaches either limit is the last one returned.
#[derive(Debug, Clone, Copy)]
pub struct Limit {
    pub records: usize,
    pub bytes: usize,
}

impl Limit {
    /// The page size for iterating over a range of any length.
    pub const SOME: Self = Self { records: 256, bytes: 1 << 20 };

    pub fn is_reached(self, records: usize, bytes: usize) -> bool {
        records >= self.records || bytes >= self.bytes
    }
}

/// Whether the store's disk has space for a given number of bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Room {
    Plenty,
    /// The bytes fit, but little space is left.
    Low,
    Lacking,
}

/// The records of one space.
pub trait Store: Send {
    fn get(&self, key: &Key) -> Result<Option<Bytes>>;

    fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>> {
        keys.iter().map(|key| self.get(key)).collect()
    }

    /// The first records of a range, in key order.
    fn scan_up_to(&self, keys: &Range<Key>, limit: Limit) -> Result<Vec<(Key, Bytes)>>;

    fn scan(&self, keys: &Range<Key>, records: usize) -> Result<Vec<(Key, Bytes)>> {
        self.scan_up_to(keys, Limit { records, bytes: usize::MAX })
    }

    /// Whether this many more bytes fit. A store that is short of space tries to free some first.
    fn room(&self, _wanted: u64) -> Room {
        Room::Plenty
    }

    /// Whether a read would now have to wait for other work.
    fn is_busy(&self) -> bool {
        false
    }

    /// Starts a new epoch, so that no earlier owner can commit again.
    fn claim(&self) -> Result<u64>;

    /// Fails if a later epoch has begun. Only stores that other processes can claim need to check.
    fn confirm(&self, _epoch: u64) -> Result<()> {
        Ok(())
    }

    /// Applies all of the changes or none. They are on disk when this returns.
    fn commit(&self, epoch: u64, changes: Changes) -> Result<()>;
}

impl dyn Store + '_ {
    /// Visits the committed records whose keys start with `prefix`.
    pub fn each<T: DeserializeOwned>(
        &self,
        prefix: &Key,
        mut visit: impl FnMut(&Key, T) -> Result<()>,
    ) -> Result<()> {
        self.each_raw(prefix, |key, value| visit(key, decode(value)?))
    }

    pub fn each_raw(&self, prefix: &Key, visit: impl FnMut(&Key, &Bytes) -> Result<()>) -> Result<()> {
        self.each_in(prefix.clone().all(), visit)
    }

    pub fn each_in(
        &self,
        mut keys: Range<Key>,
        mut visit: impl FnMut(&Key, &Bytes) -> Result<()>,
    ) -> Result<()> {
        while let records @ [.., (last, _)] = &self.scan_up_to(&keys, Limit::SOME)?[..] {
            keys.start = last.clone().successor();
            records.iter().try_for_each(|(key, value)| visit(key, value))?;
        }
        Ok(())
    }
}

/// Records are MessagePack with named fields, so that a later version can add fields.
pub fn encode(record: &impl Serialize) -> Result<Bytes> {
    // Most records fit in this buffer. The copy has no spare capacity, since it stays in memory until the next merge.
    let mut bytes = Vec::with_capacity(512);
    match rmp_serde::encode::write_named(&mut bytes, record) {
        Ok(()) => Ok(Bytes::copy_from_slice(&bytes)),
        Err(error) => Err(Kind::Damaged.because(format!("a record cannot be encoded: {error}"))),
    }
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(|error| damaged(format_args!("a record cannot be read ({error})")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn conforms(store: &dyn Store) {
        let key = |number| Key::new(Table::Body).number(number);
        let epoch = store.claim().unwrap();
        store.commit(epoch, (0..1000).map(|n| (key(n), encode(&n).ok())).collect()).unwrap();
        store.commit(epoch, [(key(1), None), (Key::new(Table::Result), encode(&0).ok())].into()).unwrap();
        assert_eq!(store.get(&key(1)).unwrap(), None);

        let mut seen: Vec<u64> = Vec::new();
        store
            .each(&Key::new(Table::Body), |_, number| {
                seen.push(number);
                Ok(())
            })
            .unwrap();
        assert_eq!(seen, (0..1000).filter(|n| *n != 1).collect::<Vec<_>>());

        assert!(store.claim().unwrap() > epoch);
        assert!(store.commit(epoch, [(key(2), None)].into()).is_err());
        assert!(store.get(&key(2)).unwrap().is_some());
    }

    /// Writes and deletes random ranges of small and large records, in a bundled table and in an unbundled one.
    fn agrees_with_memory(database: &Postgres) {
        assert!(database.take(1, None).unwrap());
        let store = database.owned_space(1);
        let (random, model, epoch) =
            (&mut fastrand::Rng::with_seed(1), memory::MemoryStore::default(), store.claim().unwrap());
        let key = |number: u64| {
            Key::new(if number < 100 { Table::Page } else { Table::Result }).number(1).number(number)
        };
        for _ in 0..200 {
            let (first, length) = (random.u64(..400), random.choice([0, 10, 10, 2000]).unwrap());
            let value = (length > 0).then(|| Bytes::from(vec![random.u8(..); length]));
            let changes: Changes =
                (first..first + random.u64(1..40)).map(|number| (key(number), value.clone())).collect();
            model.commit(0, changes.clone()).and(store.commit(epoch, changes)).unwrap();
            let (from, limit) = (key(random.u64(..440)), random.usize(1..50));
            assert_eq!(store.get(&from).unwrap(), model.get(&from).unwrap());
            let keys = if random.bool() { from } else { from.successor() }..key(random.u64(440..500));
            let limit = Limit { records: limit, bytes: random.choice([100, 5000, usize::MAX]).unwrap() };
            assert_eq!(store.scan_up_to(&keys, limit).unwrap(), model.scan_up_to(&keys, limit).unwrap());
        }
        let (copy, all) = (memory::MemoryStore::default(), key(0)..key(500));
        database.copy(|_, changes| copy.commit(0, changes)).unwrap();
        assert_eq!(copy.scan(&all, 999).unwrap(), model.scan(&all, 999).unwrap());
    }

    #[test]
    fn memory_conforms() {
        conforms(&memory::MemoryStore::default());
    }

    #[test]
    fn sled_conforms_and_keeps_spaces_apart() {
        let folder = Local::temporary();
        let database = Local::open(folder.path(), Thresholds::new(1, 1).into()).unwrap();
        conforms(&database.space(2));
        assert_eq!(database.space(1).scan(&Key::EMPTY.all(), 10).unwrap(), []);
    }

    #[test]
    #[ignore = "needs PostgreSQL"]
    fn postgres_conforms_and_only_the_latest_owner_commits() {
        let server = crate::conformance::postgres::Postgres::shared();
        let url = server.new_database();
        let [first, second] = [(); 2].map(|()| Postgres::open(&url).unwrap());
        assert!(
            first.take(2, None).unwrap() && first.take(3, None).unwrap() && !second.take(2, None).unwrap()
        );
        conforms(&first.space(2));
        conforms(&*Database::Postgres(first.clone()).owned_space(3));
        agrees_with_memory(&Postgres::open(&server.new_database()).unwrap());
        assert_eq!(first.space(1).scan(&Key::EMPTY.all(), 10).unwrap(), []);

        let (store, key) = (first.space(2), Key::new(Table::Data));
        let epoch = store.claim().unwrap();
        assert!(second.space(2).claim().is_err() && store.confirm(epoch).is_ok());
        assert!(second.take(2, Some(&first.id)).unwrap());
        let late = [
            store.commit(epoch, [(key.clone(), Some("v".into()))].into()),
            store.confirm(epoch),
            store.claim().map(drop),
        ];
        assert_eq!(
            (late.map(|late| late.unwrap_err().kind), store.get(&key).unwrap()),
            ([Kind::Fenced; 3], None)
        );
    }
}
