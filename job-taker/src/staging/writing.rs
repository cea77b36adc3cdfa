//! Writes one file or copies a folder, within the path policy.

use super::{Cached, Rights};
use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const TEMPLATE_BYTES: u64 = 32 << 20;

pub enum Content<R = File> {
    Bytes(Vec<u8>),
    Stream(R),
    File(File),
    Cached(Arc<Cached>, File),
}

/// Copies a file or a whole folder. Symbolic links are followed, so the copy has none.
pub fn copy_tree(
    rights: &Rights,
    from: &Path,
    to: &Path,
    append: bool,
    replace: &BTreeMap<String, String>,
) -> io::Result<()> {
    rights.allow(from)?;
    for entry in walkdir::WalkDir::new(from).follow_links(true) {
        let entry = entry?;
        let path: PathBuf =
            to.join(entry.path().strip_prefix(from).map_err(io::Error::other)?).components().collect();
        let metadata = entry.metadata()?;
        if metadata.is_dir() {
            rights.allow(entry.path()).and_then(|()| rights.allow(&path))?;
            fs::create_dir_all(path)?;
        } else if metadata.is_file() {
            place(
                rights,
                Content::Stream(rights.open(entry.path())?),
                &path,
                Some(metadata.permissions().mode()),
                append,
                replace,
            )?;
        } else {
            return Err(io::Error::other(format!(
                "{} is neither a file nor a folder",
                entry.path().display()
            )));
        }
    }
    Ok(())
}

/// Writes an input to `path`. A file is replaced atomically, since other jobs may read it on a shared file system.
pub fn place(
    rights: &Rights,
    content: Content<impl Read>,
    path: &Path,
    mode: Option<u32>,
    append: bool,
    replace: &BTreeMap<String, String>,
) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    // An append follows a link at the path, while a replacement writes into the link's folder. So check both.
    rights.allow(path).and_then(|()| if path.is_symlink() { rights.allow(folder) } else { Ok(()) })?;
    fs::create_dir_all(folder)?;
    let content = match content {
        // Verify a copy first, since an append cannot be undone, and a file with replaced tokens cannot be verified.
        Content::Cached(cached, source) if append || !replace.is_empty() => {
            let mut copy = tempfile::tempfile_in(folder).or_else(|_| tempfile::tempfile())?;
            cached.copy(&source, &mut copy)?;
            Content::File(copy)
        }
        content => content,
    };
    let write = |file: &mut File| {
        if replace.is_empty() {
            // Between two files, `io::copy` lets the kernel copy, or share the blocks where it can.
            return match content {
                Content::Bytes(bytes) => io::Write::write_all(file, &bytes),
                Content::Stream(mut source) => io::copy(&mut source, file).map(drop),
                Content::File(mut source) => io::copy(&mut source, file).map(drop),
                Content::Cached(cached, source) => cached.copy(&source, file),
            };
        }
        let mut text = Vec::new();
        match content {
            Content::Bytes(bytes) => text = bytes,
            Content::Stream(source) => _ = source.take(TEMPLATE_BYTES + 1).read_to_end(&mut text)?,
            Content::File(source) => _ = source.take(TEMPLATE_BYTES + 1).read_to_end(&mut text)?,
            Content::Cached(cached, _) => text = cached.read(TEMPLATE_BYTES as usize)?,
        }
        if text.len() as u64 > TEMPLATE_BYTES {
            return Err(io::Error::other(format!(
                "tokens are replaced only in files of at most {TEMPLATE_BYTES} bytes"
            )));
        }
        // The longest token wins, so that $V10 is not read as $V1.
        let tokens = aho_corasick::AhoCorasick::builder()
            .match_kind(aho_corasick::MatchKind::LeftmostLongest)
            .build(replace.keys());
        io::Write::write_all(
            file,
            &tokens
                .map_err(io::Error::other)?
                .replace_all_bytes(&text, &replace.values().collect::<Vec<_>>()),
        )
    };
    if append {
        return write(&mut File::options().create(true).append(true).open(path)?);
    }
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    write(file.as_file_mut())?;
    file.as_file().set_permissions(Permissions::from_mode(mode.unwrap_or(0o644) & 0o777))?;
    file.persist(path).map(drop).map_err(|error| error.error)
}
