//! The records that list a space's stored files. They are part of the space's commits, so only its owner can change them.
//!
//! Each copy of a file in the blob store has a name that is never reused. So if a former owner deletes a copy late, it
//! deletes one that no record names, even if the same bytes have been stored again since.

use crate::error::Result;
use crate::store::{Key, Table, Tx};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// A random id that distinguishes this copy from other copies of the same bytes.
    pub copy: u64,
    pub size: u64,
    /// When the file was pinned, which keeps it from garbage collection until a request uses it.
    pub pinned: Option<Timestamp>,
    /// For a folder's listing, the bytes of all files in that folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub members: Option<u64>,
}

#[derive(Debug, Clone, Copy)]
pub enum Edit {
    /// Adds a pinned entry. An existing entry is replaced if its copy is `over`, and otherwise only pinned.
    Add {
        copy: u64,
        size: u64,
        over: Option<u64>,
    },
    Pin,
    Unpin,
    /// Sets `members`.
    Members(u64),
    /// Removes the entry if it still refers to this copy.
    Remove(u64),
}

pub fn key(hash: &str) -> Key {
    Key::new(Table::File).name(hash)
}

/// The name of a copy in the blob store.
pub fn name(space: u32, hash: &str, copy: u64) -> String {
    format!("{space}/{}/{hash}.{copy:016x}", hash.get(..2).unwrap_or_default())
}

/// Parses a name made by [`name`] into the hash and the copy's id.
pub fn read_name(name: &str) -> Option<(&str, u64)> {
    let (hash, copy) = name.rsplit('/').next()?.split_once('.')?;
    space_model::id::is_hash(hash).then_some(hash).zip(u64::from_str_radix(copy, 16).ok())
}

/// Applies the edits, and returns each entry as it is afterwards.
pub fn apply(tx: &mut Tx<'_>, edits: Vec<(String, Edit)>) -> Result<Vec<Option<Entry>>> {
    let pinned = Some(tx.now.wall);
    let apply = |(hash, edit): (String, Edit)| {
        let before: Option<Entry> = tx.get(&key(&hash))?;
        let after = match edit {
            Edit::Add { copy, size, over } if before.is_none_or(|entry| Some(entry.copy) == over) => {
                Some(Entry { copy, size, pinned, members: None })
            }
            Edit::Add { .. } | Edit::Pin => before.map(|entry| Entry { pinned, ..entry }),
            Edit::Unpin => before.map(|entry| Entry { pinned: None, ..entry }),
            Edit::Members(bytes) => before.map(|entry| Entry { members: Some(bytes), ..entry }),
            Edit::Remove(copy) => before.filter(|entry| entry.copy != copy),
        };
        match &after {
            _ if after == before => {}
            Some(entry) => tx.put(key(&hash), entry)?,
            None => tx.delete(key(&hash)),
        }
        Ok(after)
    };
    edits.into_iter().map(apply).collect()
}
