//! Serializes changes in the format that the journal, bundles and backups share.

use super::{Changes, Key};
use bytes::{Buf, BufMut, Bytes};

/// Stands in for the value's length to mark a deletion.
const DELETED: u32 = u32::MAX;

pub fn packed_size(changes: &Changes) -> usize {
    let size = |(key, value): (&Key, &Option<Bytes>)| {
        8 + key.as_bytes().len() + value.as_ref().map_or(0, Bytes::len)
    };
    4 + changes.iter().map(size).sum::<usize>()
}

/// Appends the space's number and then, for each change, the key's length, the value's length, the key and the value.
pub fn pack(space: u32, changes: &Changes, bytes: &mut Vec<u8>) {
    bytes.reserve(packed_size(changes));
    bytes.put_u32_le(space);
    for (key, value) in changes {
        bytes.put_u32_le(key.as_bytes().len() as u32);
        bytes.put_u32_le(value.as_ref().map_or(DELETED, |value| value.len() as u32));
        bytes.put_slice(key.as_bytes());
        bytes.put_slice(value.as_deref().unwrap_or_default());
    }
}

pub fn unpack(mut bytes: Bytes) -> Option<(u32, Changes)> {
    let (space, mut changes) = (bytes.try_get_u32_le().ok()?, Changes::new());
    while !bytes.is_empty() {
        let (key, value) = (bytes.try_get_u32_le().ok()?, bytes.try_get_u32_le().ok()?);
        let mut take =
            |length: u32| (bytes.len() >= length as usize).then(|| bytes.split_to(length as usize));
        changes
            .insert(Key::from_bytes(&take(key)?), if value == DELETED { None } else { Some(take(value)?) });
    }
    Some((space, changes))
}
