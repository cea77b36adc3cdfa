//! Reads what is left of a damaged tree.

use super::errors::failure;
use super::merged;
use super::metadata::Metadata;
use super::reader::Reader;
use super::records::{APART, PIECES, Records};
use super::rows::Rows;
use super::slabs::Slot;
use crate::{Changes, Key, Limit};
use space_core::error::Result;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;

type RowKey = Box<[u8]>;

/// A part of a store that cannot be read.
pub struct Loss {
    /// Describes the damage, and names the file.
    pub cause: String,
    /// The first and last possible location of the lost records, if known. Each is a space's number and a table's letter.
    pub keys: Option<[(u32, u8); 2]>,
}

/// The space's number and the table's letter in a row's key. A shorter key is padded with zeros.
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
    /// Whether the metadata lists it. If not, it may be an outdated copy.
    is_listed: bool,
    version: u64,
}

/// Returns the best readable leaf for each lowest key, and the error for each listed leaf that cannot be read.
fn find_leaves(
    folder: &Path,
    metadata: Metadata,
    losses: &mut Vec<Loss>,
) -> io::Result<(BTreeMap<RowKey, Found>, BTreeMap<RowKey, String>)> {
    let (mut found, mut unreadable) = (BTreeMap::<RowKey, Found>::new(), BTreeMap::new());
    // If the metadata is damaged, search all slots. The copy of a leaf with the highest version is the best guess.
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
    for (low, slot, _) in metadata.leaves {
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

/// Links the leaves into a reader, starting at the lowest key. Each leaf holds the key at which the next one starts.
fn chain(folder: &Path, metadata: Metadata, losses: &mut Vec<Loss>) -> io::Result<Reader> {
    let (found, unreadable) = find_leaves(folder, metadata, losses)?;
    let (mut leaves, mut next) = (Vec::new(), (found.len() + unreadable.len() > 0).then(RowKey::default));
    while let Some(low) = next {
        let mut later =
            found.range::<RowKey, _>((std::ops::Bound::Excluded(&low), std::ops::Bound::Unbounded));
        if let Some(leaf) = found.get(&low) {
            // A leaf that the metadata lists wins over an older one whose range overlaps it.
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

/// Follows the metadata, or searches all slots if the metadata is outdated. A truncated or removed metadata log looks
/// intact, but lists old leaves. The sign is that the listed tree ends before the journal starts, while the slabs reach
/// it.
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

/// The lowest number of a space that has records, from `first` on.
fn next_space(rows: &dyn Rows, first: u32) -> io::Result<Option<u32>> {
    let mut space = None;
    rows.each_from(&first.to_be_bytes(), &mut |key, _| {
        space = Some(place(key).0).filter(|space| *space < PIECES);
        Ok(false)
    })?;
    Ok(space)
}

/// Visits the readable records. Returns the journal position that they reach, if known, and the losses.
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
    // An undamaged tree without a stored position has never completed a merge, so its position is 0.
    let position = merged(&reader).map_err(failure)?.or(losses.is_empty().then_some(0));
    Ok((position, losses))
}
