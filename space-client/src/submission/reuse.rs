//! Tells the server which jobs may reuse a result that was made under another index. Only the client can read their scripts.

use super::uploads::Uploads;
use crate::{JobSpec, Source};
use space_model::spec::{INDEX_VARIABLES, Input, TreeEntry};
use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Larger files count as data, unless they are executable.
const SCRIPT_BYTES: u64 = 1 << 20;
const PROGRAM_BYTES: u64 = 256 << 20;

fn file_names_index(path: &Path) -> bool {
    let is_code = path.metadata().is_ok_and(|file| {
        let is_executable = file.permissions().mode() & 0o111 != 0;
        file.is_file() && file.len() <= if is_executable { PROGRAM_BYTES } else { SCRIPT_BYTES }
    });
    is_code
        && std::fs::read(path).is_ok_and(|bytes| {
            INDEX_VARIABLES.iter().any(|name| memchr::memmem::find(&bytes, name.as_bytes()).is_some())
        })
}

/// Reads each uploaded file at most once.
struct Scripts<'a> {
    uploads: &'a Uploads,
    known: HashMap<String, bool>,
}

impl Scripts<'_> {
    fn names_index(&mut self, source: &str) -> bool {
        // Inline files are checked by the server, for each job alone.
        let Some(source) = source.parse::<Source>().ok().filter(|source| source.hash().is_some()) else {
            return false;
        };
        let hash = source.hash().unwrap_or_default();
        if let Some(known) = self.known.get(hash) {
            return *known;
        }
        let names = match source {
            Source::Tree { .. } => {
                self.uploads.tree(hash).unwrap_or_default().values().any(|entry| match entry {
                    TreeEntry::File(member) => self.names_index(member),
                    TreeEntry::Folder(_) => false,
                })
            }
            _ => self.uploads.path_of(hash).is_some_and(file_names_index),
        };
        self.known.insert(hash.into(), names);
        names
    }
}

/// Sets `ignores_index` in the descriptions that ask for reuse, unless one of their files names the index. A file on this
/// machine that the command names by its absolute path is read too. The server sees no such file, so the name goes into `reuse_scope`.
pub fn note_scripts<'a>(specs: impl IntoIterator<Item = &'a mut JobSpec>, uploads: &Uploads) {
    let mut scripts = Scripts { uploads, known: HashMap::new() };
    for spec in specs.into_iter().filter(|spec| spec.caching.reuse) {
        let is_staged = (spec.files.inputs.iter().map(|input| &input.source).chain(spec.listed_values()))
            .any(|source| !source.starts_with("data:") && scripts.names_index(source));
        let command =
            spec.command.executable.iter().chain(&spec.command.arguments).chain(&spec.command.setup);
        let mut words =
            command.flat_map(|text| text.split(|c: char| c.is_whitespace() || "()<>;|&'\"".contains(c)));
        let is_in_place = words.any(|word| {
            word.starts_with('/') && !word.starts_with("/proc/") && file_names_index(word.as_ref())
        });
        // A file that only the server has, such as named data, cannot be read here.
        let is_unread = |input: &&Input| {
            input
                .source
                .parse::<Source>()
                .is_ok_and(|source| source.hash().is_some_and(|hash| uploads.path_of(hash).is_none()))
        };
        let may_run_unread = spec.files.inputs.iter().filter(is_unread).any(|input| spec.may_run(input));
        spec.caching.ignores_index = !is_staged && !may_run_unread;
        if is_in_place {
            spec.caching.reuse_scope.get_or_insert_default().push_str(INDEX_VARIABLES[0]);
        }
    }
}
