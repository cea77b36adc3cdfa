//! Collects the changes that make a salvaged space usable, and reports what the space has lost.

use crate::error::{Kind, Result};
use crate::store::{Changes, Key, Store, Table, decode, encode};
use roaring::RoaringTreemap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fmt::Display;
use std::io::Write;

const CHANGES_PER_COMMIT: usize = 1024;

pub struct Repair<'a> {
    /// The committed records, without the pending `changes`.
    pub store: &'a dyn Store,
    /// Commits changes to the space.
    pub apply: &'a dyn Fn(Changes) -> Result<()>,
    pub space: &'a str,
    /// The time of the repair, which stands in for times that are lost.
    pub now: jiff::Timestamp,
    pub changes: Changes,
    pub problems: &'a mut Vec<String>,
    /// Receives a line of JSON for each item that is readable but cannot be used.
    pub aside: &'a mut dyn Write,
}

/// Formats numbers as ranges, such as `1-5, 9`.
pub fn runs(numbers: &RoaringTreemap, show: impl Fn(u64) -> String) -> String {
    let mut runs: Vec<(u64, u64)> = Vec::new();
    for number in numbers {
        match runs.last_mut() {
            Some((_, last)) if *last + 1 == number => *last = number,
            _ => runs.push((number, number)),
        }
    }
    let run =
        |(first, last)| if first == last { show(first) } else { format!("{}-{}", show(first), show(last)) };
    runs.into_iter().map(run).collect::<Vec<_>>().join(", ")
}

impl Repair<'_> {
    pub fn get<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        let bytes = self.changes.get(key).cloned().map_or_else(|| self.store.get(key), Ok)?;
        bytes.map(|bytes| decode(&bytes)).transpose()
    }

    fn change(&mut self, key: Key, value: Option<bytes::Bytes>) -> Result<()> {
        self.changes.insert(key, value);
        if self.changes.len() >= CHANGES_PER_COMMIT { self.commit() } else { Ok(()) }
    }

    pub fn put(&mut self, key: Key, record: &impl Serialize) -> Result<()> {
        self.change(key, Some(encode(record)?))
    }

    pub fn delete(&mut self, key: Key) -> Result<()> {
        self.change(key, None)
    }

    pub fn delete_all(&mut self, prefix: &Key) -> Result<()> {
        let store = self.store;
        store.each_raw(prefix, |key, _| self.delete(key.clone()))
    }

    pub fn set(&mut self, setting: &str, value: &impl Serialize) -> Result<()> {
        self.put(Key::new(Table::Setting).name(setting), value)
    }

    /// Raises a counter to at least `least`.
    pub fn raise(&mut self, setting: &str, least: u64) -> Result<()> {
        let count = self.get::<u64>(&Key::new(Table::Setting).name(setting))?;
        self.set(setting, &count.unwrap_or(0).max(least))
    }

    pub fn commit(&mut self) -> Result<()> {
        let changes = std::mem::take(&mut self.changes);
        if changes.is_empty() { Ok(()) } else { (self.apply)(changes) }
    }

    pub fn report(&mut self, problem: impl Display) {
        self.problems.push(format!("in the space {}, {problem}", self.space));
    }

    pub fn set_aside(&mut self, mut thing: serde_json::Value) -> Result<()> {
        thing["space"] = self.space.into();
        writeln!(self.aside, "{thing}")
            .map_err(|error| Kind::Storage.because(format!("cannot set records aside: {error}")))
    }
}
