//! Reads what is left of a damaged tree.

use super::metadata::Metadata;
use super::reader::Reader;
use super::records::{APART, PIECES, Records, Rows};
use super::slabs::Slot;
use super::{failure, merged};
use crate::error::Result;
use crate::store::{Changes, Key, Limit};
use std::collections::BTreeMap;
use std::io;
use std::path::Path;

type RowKey = Box<[u8]>;

/// A part of a store that cannot be read.
pub struct Loss {
    /// Names the file.
    pub cause: String,
    /// The first and the last place that its records can have had, if that is known: a space, and a table's letter.
    pub keys: Option<[(u32, u8); 2]>,
}

/// Keys that are cut short stand for the lowest place with that start.
fn place(key: &[u8]) -> (u32, u8) {
    let byte = |at: usize| key.get(at).copied().unwrap_or(0);
    (u32::from_be_bytes([0, 1, 2, 3].map(byte)), byte(4))
}

impl Loss {
    fn between(cause: String, low: &[u8], high: Option<&[u8]>) -> Self {
        let (first, last) = (place(low), high.map_or((u32::MAX, u8::MAX), place));
        let (kind, space) =
            (|(space, _)| space & (APART | PIECES), |(space, table)| (space & !(APART | PIECES), table));
        Self { cause, keys: (kind(first) == kind(last)).then(|| [space(first), space(last)]) }
    }
}

/// A leaf that can be read.
struct Found {
    slot: Slot,
    high: Option<RowKey>,
    /// The metadata names it. Otherwise it may be an outdated copy.
    is_listed: bool,
    version: u64,
}

/// The best leaf for each lowest key, and why the others that the metadata names cannot be read.
fn find_leaves(
    folder: &Path,
    metadata: Metadata,
    losses: &mut Vec<Loss>,
) -> io::Result<(BTreeMap<RowKey, Found>, BTreeMap<RowKey, String>)> {
    let (mut found, mut unreadable) = (BTreeMap::<RowKey, Found>::new(), BTreeMap::new());
    // Without all of the metadata, the most changed copy of each leaf is the best guess.
    for slot in Slot::all(folder).take_while(|_| !metadata.damage.is_empty()) {
        let Ok(leaf) = slot.read(folder) else { continue };
        if found.get(&*leaf.low).is_none_or(|other| other.version < leaf.version) {
            let high = leaf.high.as_deref().map(RowKey::from);
            found.insert(
                RowKey::from(&*leaf.low),
                Found { slot, high, is_listed: false, version: leaf.version },
            );
        }
    }
    for (low, slot) in metadata.leaves {
        match slot.read(folder) {
            Ok(leaf) if leaf.low == *low => {
                let high = leaf.high.as_deref().map(RowKey::from);
                found.insert(low, Found { slot, high, is_listed: true, version: leaf.version });
            }
            Ok(_) => drop(unreadable.insert(low, format!("{} holds another leaf", slot.show(folder)))),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                drop(unreadable.insert(low, error.to_string()))
            }
            Err(error) => return Err(error),
        }
    }
    let guessed =
        |damage| format!("{damage}; the leaves were searched for without it, so some may be outdated");
    losses.extend(metadata.damage.into_iter().map(|damage| Loss { cause: guessed(damage), keys: None }));
    Ok((found, unreadable))
}

/// Follows the leaves from the lowest key on: each names the key where the next starts.
fn chain(folder: &Path, metadata: Metadata, losses: &mut Vec<Loss>) -> io::Result<Reader> {
    let (found, unreadable) = find_leaves(folder, metadata, losses)?;
    let (mut leaves, mut next) = (Vec::new(), (found.len() + unreadable.len() > 0).then(RowKey::default));
    while let Some(low) = next {
        let mut later =
            found.range::<RowKey, _>((std::ops::Bound::Excluded(&low), std::ops::Bound::Unbounded));
        if let Some(leaf) = found.get(&low) {
            // A leaf that the metadata names wins over an older one that covers its keys too.
            let within = later.take_while(|(key, _)| leaf.high.as_ref().is_none_or(|high| *key < high));
            let listed = within.filter(|(_, other)| other.is_listed).map(|(key, _)| key.clone()).next();
            if listed.is_some() && leaf.is_listed {
                let cause = format!("{} is an outdated leaf", leaf.slot.show(folder));
                losses.push(Loss::between(cause, &low, listed.as_deref()));
            }
            next = listed.or_else(|| leaf.high.clone()).filter(|high| *high > low);
            leaves.push((low, Some(leaf.slot)));
        } else {
            next = later.next().map(|(key, _)| key.clone());
            let cause = unreadable.get(&low).cloned();
            let cause =
                cause.unwrap_or_else(|| format!("a leaf is missing in {}", folder.join("slabs").display()));
            losses.push(Loss::between(cause, &low, next.as_deref()));
            leaves.push((low, None));
        }
    }
    Ok(Reader::lenient(folder, leaves))
}

/// A log that was cut short or removed looks whole, and names old leaves. It shows in that the tree ends before the
/// journal starts, while the slabs have a later end.
fn best_reader(folder: &Path, journal_start: u64) -> io::Result<(Reader, Vec<Loss>)> {
    let mut losses = Vec::new();
    let listed = chain(folder, Metadata::read(folder)?, &mut losses)?;
    if merged(&listed)?.unwrap_or(0) < journal_start {
        let damage = vec![format!("the end of {} is missing", folder.join("metadata").display())];
        let mut losses = Vec::new();
        let searched = chain(folder, Metadata { damage, ..Metadata::default() }, &mut losses)?;
        if merged(&searched)?.is_some_and(|end| end >= journal_start) {
            return Ok((searched, losses));
        }
    }
    Ok((listed, losses))
}

/// The lowest number from `first` on that a space with records has.
fn next_space(rows: &dyn Rows, first: u32) -> io::Result<Option<u32>> {
    let mut space = None;
    rows.each_from(&first.to_be_bytes(), &mut |key, _| {
        space = Some(place(key).0).filter(|space| *space < PIECES);
        Ok(false)
    })?;
    Ok(space)
}

/// Shows the records that can be read. Returns the journal's position that they reach, if that is known.
pub fn read(
    folder: &Path,
    journal_start: Option<u64>,
    mut visit: impl FnMut(u32, Changes) -> Result<()>,
) -> Result<(Option<u64>, Vec<Loss>)> {
    let (failure, mut first) = (|error| failure(folder, &error), 0);
    let (reader, losses) = best_reader(folder, journal_start.unwrap_or(0)).map_err(failure)?;
    while let Some(space) = next_space(&reader, first).map_err(failure)? {
        let mut keys = Key::EMPTY.all();
        while let records @ [.., (last, _)] =
            &Records(&reader).scan(space, &keys.start..&keys.end, Limit::SOME).map_err(failure)?[..]
        {
            keys.start = last.clone().successor();
            visit(space, records.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect())?;
        }
        first = space + 1;
    }
    // An undamaged tree without the position has had no whole merge.
    let position = merged(&reader).map_err(failure)?.or(losses.is_empty().then_some(0));
    Ok((position, losses))
}
