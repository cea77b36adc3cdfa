//! Finds the files that a glob matches. The `glob` crate's own search is not used, because it panics on a name that is not
//! UTF-8, and matches only folders with a final `**`.

use super::sorted_entries;
use crate::failure::{ErrorContext, Result, usage};
use glob::{MatchOptions, Pattern};
use std::path::{Path, PathBuf};
use walkdir::{DirEntry, WalkDir};

pub fn is_pattern(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Whether it ends in `**`, which means every file below a folder.
pub fn is_whole_folder(pattern: &str) -> bool {
    pattern == "**" || pattern.ends_with("/**")
}

/// The paths that a pattern matches, in order. As in a shell, `*` leaves hidden files out.
pub fn matches(pattern: &str) -> Result<Vec<PathBuf>> {
    Pattern::new(pattern).within(pattern)?;
    let mut paths = vec![PathBuf::from(if pattern.starts_with('/') { "/" } else { "." })];
    let mut parts = pattern.split('/').filter(|part| !part.is_empty()).peekable();
    while let Some(part) = parts.next() {
        let mut found = Vec::new();
        for folder in paths.iter().filter(|path| path.is_dir()) {
            found.extend(match part {
                "**" if parts.peek().is_none() && is_whole_folder(pattern) => files_below(folder)?,
                // A final `**/` leaves out the folder itself, which would include all its subfolders a second time.
                "**" => folders_from(folder, usize::from(parts.peek().is_none()))?,
                _ if is_pattern(part) => entries_like(folder, &Pattern::new(part).within(pattern)?)?,
                _ => Vec::from_iter(Some(folder.join(part)).filter(|path| path.symlink_metadata().is_ok())),
            });
        }
        // Several `**` can reach one path in several ways.
        found.sort();
        found.dedup();
        paths = found;
    }
    paths.retain(|path| !pattern.ends_with('/') || path.is_dir());
    let paths: Vec<PathBuf> =
        paths.iter().map(|path| path.strip_prefix(".").unwrap_or(path).into()).collect();
    if let Some(path) = paths.iter().find(|path| path.to_str().is_none()) {
        usage!("the name of {} is not UTF-8; rename it", path.display());
    }
    Ok(paths)
}

fn entries_like(folder: &Path, pattern: &Pattern) -> Result<Vec<PathBuf>> {
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let mut entries = sorted_entries(folder)?;
    entries.retain(|path| {
        pattern.matches_with(&path.file_name().unwrap_or_default().to_string_lossy(), options)
    });
    Ok(entries)
}

/// All files below a folder, including hidden ones, just as when the folder itself is an input.
fn files_below(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = WalkDir::new(folder).follow_links(true).into_iter();
    let files = entries.filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.file_type().is_dir()));
    files.map(|file| file.map(DirEntry::into_path).within(folder.display())).collect()
}

/// The folders that are not hidden, from this depth on.
fn folders_from(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let is_hidden =
        |entry: &DirEntry| entry.depth() > 0 && entry.file_name().as_encoded_bytes().starts_with(b".");
    let entries = WalkDir::new(folder).follow_links(true).min_depth(depth).into_iter();
    let mut folders = Vec::new();
    for entry in entries.filter_entry(|entry| entry.file_type().is_dir() && !is_hidden(entry)) {
        match entry {
            // A link that is broken or leads in a circle adds no folder.
            Err(error)
                if error.loop_ancestor().is_some() || error.path().is_some_and(|path| !path.exists()) => {}
            entry => folders.push(entry.within(folder.display())?.into_path()),
        }
    }
    Ok(folders)
}
