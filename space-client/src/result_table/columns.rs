//! Collects the columns that a table's rows need, and gives each a name of its own.

use super::row::{FACTS, Output, Row};
use super::{Cell, RawOutput};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::sync::Arc;

/// The most keys that become columns, and their total length. Jobs that each print keys of their own would otherwise make a
/// table that grows with the square of their number.
const KEYS: usize = 10_000;
const KEY_BYTES: usize = 1 << 20;

const STDOUT: &str = "stdout";

#[derive(Default)]
pub struct Columns {
    with_stdout: bool,
    values: BTreeSet<String>,
    /// The outputs' keys, numbered in the order in which they first came.
    keys: HashMap<String, usize>,
    key_bytes: usize,
    has_plain_output: bool,
}

impl Columns {
    pub fn new(with_stdout: bool) -> Self {
        Self { with_stdout, ..Self::default() }
    }

    /// Numbers an object's keys. Returns None if there is no room for its new ones.
    pub fn place(&mut self, pairs: Vec<(String, Cell)>) -> Option<Vec<(usize, Cell)>> {
        let new = pairs.iter().map(|(key, _)| key).filter(|key| !self.keys.contains_key(*key));
        let bytes = self.key_bytes + new.clone().map(String::len).sum::<usize>();
        if self.keys.len() + new.count() > KEYS || bytes > KEY_BYTES {
            return None;
        }
        self.key_bytes = bytes;
        let numbered = pairs.into_iter().map(|(key, cell)| {
            let next = self.keys.len();
            (*self.keys.entry(key).or_insert(next), cell)
        });
        Some(numbered.collect())
    }

    pub fn add(&mut self, row: &Row) {
        self.values.extend(row.values.keys().cloned());
        self.has_plain_output |= matches!(row.output, Output::Text(_) | Output::Raw(_));
    }

    fn has_stdout(&self) -> bool {
        self.with_stdout && (self.has_plain_output || self.keys.is_empty())
    }

    pub fn names(&self) -> Vec<String> {
        let facts = FACTS.map(|(name, _)| name.to_owned());
        let mut taken: HashSet<String> = facts.iter().cloned().chain(["id".into()]).collect();
        taken.extend(self.with_stdout.then(|| STDOUT.into()));
        let values = self.values.iter().map(|name| if name.is_empty() { "value" } else { name }).collect();
        let values = distinct(values, &mut taken, |name| format!("{{{name}}}"));
        let mut keys: Vec<&str> = self.keys.keys().map(String::as_str).collect();
        keys.sort_by_key(|key| self.keys[*key]);
        let keys = distinct(keys, &mut taken, |key| format!("{STDOUT}.{key}"));
        let stdout = self.has_stdout().then(|| STDOUT.into());
        ["id".into()].into_iter().chain(values).chain(facts).chain(keys).chain(stdout).collect()
    }

    pub fn cells(&self, mut row: Row, raw: Option<&Arc<File>>) -> Vec<Cell> {
        let mut cells = vec![Cell::Text(row.id)];
        cells.extend(self.values.iter().map(|name| row.values.remove(name).map_or(Cell::Empty, Cell::Text)));
        cells.append(&mut row.facts);
        let (mut keyed, mut stdout) = (vec![Cell::Empty; self.keys.len()], Cell::Empty);
        match (row.output, raw) {
            (Output::Object(pairs), _) => pairs.into_iter().for_each(|(key, cell)| keyed[key] = cell),
            (Output::Text(text), _) => stdout = Cell::Text(text),
            (Output::Raw(unread), Some(file)) => stdout = Cell::Raw(RawOutput { file: file.clone(), unread }),
            _ => {}
        }
        cells.append(&mut keyed);
        cells.extend(self.has_stdout().then_some(stdout));
        cells
    }
}

/// Each name that is free stays as it is. Only then are the others renamed, so that they cannot displace one of those.
fn distinct(names: Vec<&str>, taken: &mut HashSet<String>, rename: impl Fn(&str) -> String) -> Vec<String> {
    let names: Vec<_> = names.into_iter().map(|name| (name.to_owned(), taken.insert(name.into()))).collect();
    let settled = names.into_iter().map(|(mut name, mut is_free)| {
        while !is_free {
            name = rename(&name);
            is_free = taken.insert(name.clone());
        }
        name
    });
    settled.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(keys: impl IntoIterator<Item: Into<String>>) -> Vec<(String, Cell)> {
        keys.into_iter().map(|key| (key.into(), Cell::Empty)).collect()
    }

    #[test]
    fn no_two_columns_have_the_same_name() {
        let mut columns = Columns::new(true);
        columns.values = ["", "value", "stdout", "n"].map(String::from).into();
        columns.place(pairs(["n", "stdout.n", "id", "stdout", "free"])).unwrap();
        let names = columns.names();
        assert_eq!(names[..5], ["id", "value", "n", "{stdout}", "{value}"]);
        assert_eq!(names[18..], ["stdout.stdout.n", "stdout.n", "stdout.id", "stdout.stdout", "free"]);
    }

    #[test]
    fn an_object_whose_keys_have_no_room_takes_none() {
        let mut columns = Columns::new(true);
        assert!(columns.place(pairs((1..KEYS).map(|key| key.to_string()))).is_some());
        assert!(columns.place(pairs(["a", "b"])).is_none());
        assert!(columns.place(pairs(["k".repeat(KEY_BYTES)])).is_none());
        assert!(columns.place(pairs(["7", "c"])).is_some());
        assert_eq!(columns.names().last().unwrap(), "c");
    }
}
