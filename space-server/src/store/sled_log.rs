//! Checks sled's log before sled reads it. sled takes the first bad frame for the log's end, so
//! damage in the middle would silently undo every later commit, and opening would make that final.

use std::io;
use std::path::{Path, PathBuf};

/// The size of the valid frame at the start of `bytes`: six bytes of length and two of their
/// checksum, the content, and a checksum of all that.
fn frame(bytes: &[u8]) -> Option<usize> {
    let head = bytes
        .first_chunk::<8>()
        .filter(|head| head[6..] == (crc32fast::hash(&head[..6]) as u16).to_le_bytes())?;
    let end = 8 + usize::try_from(u64::from_le_bytes(*head) & 0xffff_ffff_ffff).ok()?;
    let recorded = u32::from_le_bytes(*bytes.get(end..)?.first_chunk()?);
    (crc32fast::hash(&bytes[..end]) ^ 0xaf == recorded).then_some(end + 4)
}

/// A log with a good frame behind a bad one, and where the damage starts. A bad end alone is what
/// a crash during a commit leaves, and that commit was never acknowledged.
pub fn find_damage(database: &Path) -> io::Result<Option<(PathBuf, usize)>> {
    for entry in std::fs::read_dir(database.join("metadata")).into_iter().flatten() {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(b"log_") {
            let (bytes, mut good) = (std::fs::read(entry.path())?, 0);
            while let Some(size) = frame(&bytes[good..]) {
                good += size;
            }
            if (good..bytes.len()).any(|start| frame(&bytes[start..]).is_some()) {
                return Ok(Some((entry.path(), good)));
            }
        }
    }
    Ok(None)
}
