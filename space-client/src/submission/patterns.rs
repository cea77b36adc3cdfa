//! Finds the files that a glob matches. It goes through the pattern name by name, and so opens only folders that can hold a match.

use super::context::Context;
use crate::Invalid;
use crate::error::{ErrorContext, Result};
use globset::GlobBuilder;
use regex::bytes::{Captures, Regex};
use space_model::invalid;
use space_model::text::is_pattern;
use std::path::{Path, PathBuf};
use walkdir::{DirEntry, WalkDir};

/// Whether it ends in `**`, which means every file below a folder.
pub fn is_whole_folder(pattern: &str) -> bool {
    pattern == "**" || pattern.ends_with("/**")
}

pub fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// The pattern that matches only `text`.
pub fn escape(text: &str) -> String {
    text.chars().map(|c| if "*?[".contains(c) { format!("[{c}]") } else { c.into() }).collect()
}

/// Compiles the pattern for one name. Braces and backslashes stand for themselves.
fn compile(part: &str) -> Result<Regex, Invalid> {
    if part.contains("**") {
        invalid!("** stands alone between slashes, as in data/**/*.fa; within a name, write *");
    }
    let escaped = part.replace('\\', r"\\").replace('{', r"\{").replace('}', r"\}");
    let glob = GlobBuilder::new(&escaped).backslash_escape(true).build();
    let glob = glob.map_err(|error| Invalid(error.kind().to_string()))?;
    // globset matches bytes, so neither `?` nor `[äö]` would match `ä`. Its expression is turned into one over characters.
    let unescape = |found: &Captures<'_>| {
        let byte = u8::from_str_radix(&String::from_utf8_lossy(&found[0][2..]), 16);
        byte.map_or_else(|_| found[0].to_vec(), |byte| vec![byte])
    };
    let by_bytes = glob.regex().replacen("(?-u)", "(?s)", 1);
    let by_characters = Regex::new(r"\\\\|\\x[0-9a-f]{2}").and_then(|escapes| {
        Regex::new(&String::from_utf8_lossy(&escapes.replace_all(by_bytes.as_bytes(), unescape)))
    });
    by_characters.map_err(|error| Invalid(error.to_string()))
}

/// The paths that a pattern matches, in order. As in a shell, `*` leaves hidden files out.
pub fn matches(pattern: &str, context: &Context) -> Result<Vec<PathBuf>> {
    let paths = search(pattern, false, context)?;
    if let Some(path) = paths.iter().find(|path| path.to_str().is_none()) {
        invalid!("the name of {} is not UTF-8; rename it", path.display());
    }
    Ok(paths)
}

/// Whether a pattern may match any path, hidden or not. A folder that cannot be read may hold one.
pub fn may_match(pattern: &str, context: &Context) -> bool {
    !search(pattern, true, context).is_ok_and(|paths| paths.is_empty())
}

fn search(pattern: &str, with_hidden: bool, context: &Context) -> Result<Vec<PathBuf>> {
    let mut paths = vec![PathBuf::from(if pattern.starts_with('/') { "/" } else { "." })];
    let mut parts = pattern.split('/').filter(|part| !part.is_empty()).peekable();
    while let Some(part) = parts.next() {
        let names = (part != "**" && is_pattern(part)).then(|| compile(part)).transpose().within(pattern)?;
        let mut found = Vec::new();
        for folder in paths.iter().filter(|path| context.locate(path).is_dir()) {
            found.extend(match (part, &names) {
                ("**", _) if parts.peek().is_none() && is_whole_folder(pattern) => {
                    files_below(folder, context)?
                }
                // A final `**/` leaves out the folder itself, which would include all its subfolders a second time.
                ("**", _) => folders_from(folder, usize::from(parts.peek().is_none()), context)?,
                (_, Some(names)) => {
                    let mut entries = sorted_entries(folder, context)?;
                    entries.retain(|path| {
                        let name = path.file_name().unwrap_or_default().to_string_lossy();
                        (with_hidden || part.starts_with('.') || !is_hidden(path))
                            && names.is_match(name.as_bytes())
                    });
                    entries
                }
                _ => Vec::from_iter(
                    Some(folder.join(part)).filter(|path| context.locate(path).symlink_metadata().is_ok()),
                ),
            });
        }
        // Several `**` can reach one path in several ways.
        found.sort();
        found.dedup();
        paths = found;
    }
    paths.retain(|path| !pattern.ends_with('/') || context.locate(path).is_dir());
    Ok(paths.iter().map(|path| path.strip_prefix(".").unwrap_or(path).into()).collect())
}

/// The paths of a folder's entries, in order. Each starts with `folder`.
pub fn sorted_entries(folder: &Path, context: &Context) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(context.locate(folder))
        .and_then(|entries| entries.map(|entry| Ok(folder.join(entry?.file_name()))).collect());
    let mut entries: Vec<PathBuf> = entries.within(folder.display())?;
    entries.sort();
    Ok(entries)
}

/// The path of an entry that a walk from `folder` has found, starting with `folder` as the user wrote it.
fn as_written(entry: &DirEntry, folder: &Path, context: &Context) -> PathBuf {
    let mut path = folder.to_owned();
    path.extend(entry.path().strip_prefix(context.locate(folder)).unwrap_or(entry.path()));
    path
}

/// All files below a folder, including hidden ones, just as when the folder itself is an input.
fn files_below(folder: &Path, context: &Context) -> Result<Vec<PathBuf>> {
    let entries = WalkDir::new(context.locate(folder)).follow_links(true).into_iter();
    let files = entries.filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.file_type().is_dir()));
    files.map(|file| Ok(as_written(&file.within(folder.display())?, folder, context))).collect()
}

/// The folders that are not hidden, from this depth on.
fn folders_from(folder: &Path, depth: usize, context: &Context) -> Result<Vec<PathBuf>> {
    let is_visible = |entry: &DirEntry| entry.depth() == 0 || !is_hidden(entry.path());
    let entries = WalkDir::new(context.locate(folder)).follow_links(true).min_depth(depth).into_iter();
    let mut folders = Vec::new();
    for entry in entries.filter_entry(|entry| entry.file_type().is_dir() && is_visible(entry)) {
        match entry {
            // A link that is broken or leads in a circle adds no folder.
            Err(error)
                if error.loop_ancestor().is_some() || error.path().is_some_and(|path| !path.exists()) => {}
            entry => folders.push(as_written(&entry.within(folder.display())?, folder, context)),
        }
    }
    Ok(folders)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::ffi::OsStrExt;

    #[test]
    fn patterns_match_characters_and_leave_hidden_names_out() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join(".in[1]");
        for name in ["a.fa", "ä.fa", "{a,b}.x", r"\xe4.x", ".env", "d/b.fa", "d/.h/c.fa"] {
            std::fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
            std::fs::write(folder.join(name), "").unwrap();
        }
        std::fs::write(folder.join(std::ffi::OsStr::from_bytes(b"\xff_")), "").unwrap();
        std::os::unix::fs::symlink("d", folder.join("link")).unwrap();
        let found = |pattern| {
            let paths = matches(pattern, &Context::new(&folder)).map_err(|error| error.to_string());
            paths.map(|paths| paths.iter().map(|path| path.to_str().unwrap()).collect::<Vec<_>>().join(" "))
        };
        for (pattern, paths) in [
            ("?.fa", "a.fa ä.fa"),
            ("[äö].*", "ä.fa"),
            ("[!a].fa", "ä.fa"),
            ("{a,b}*", "{a,b}.x"),
            (r"\xe4*", r"\xe4.x"),
            ("*.*", r"\xe4.x a.fa {a,b}.x ä.fa"),
            (".e*", ".env"),
            ("**/*.fa", "a.fa d/b.fa link/b.fa ä.fa"),
            ("d/**", "d/.h/c.fa d/b.fa"),
            ("**/", "d link"),
        ] {
            assert_eq!(found(pattern).as_deref(), Ok(paths), "{pattern}");
        }
        assert!(
            may_match("d/*/c.fa", &Context::new(&folder)) && !may_match("d/*/b.fa", &Context::new(&folder))
        );
        for (pattern, cause) in [("*_", "not UTF-8"), ("a**", "alone"), ("none/[a", "unclosed")] {
            assert!(found(pattern).unwrap_err().contains(cause), "{pattern}");
        }
    }
}
