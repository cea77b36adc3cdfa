//! Finds a job's output files.

use super::{JobPaths, Rights, Staged};
use crate::error::{Context, JobError};
use crate::os::{host, network};
use globset::{GlobBuilder, GlobMatcher};
use space_model::job::file_name;
use space_model::limits;
use space_model::spec::{Output, scheme, split_file_system};
use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

/// Output files, by their names in the result. A folder's name ends in `/`, and it is listed if it is empty or has an unusual
/// mode. A link, or a folder without the `/`, could not be read, and [`why_unreadable`] says why.
pub type OutputFiles = BTreeMap<String, (PathBuf, Metadata)>;

/// Why a link cannot be followed, or a folder not be listed.
pub fn why_unreadable(rights: &Rights, path: &Path) -> String {
    let cause = rights.allow(path).and_then(|()| match path.metadata()?.is_dir() {
        true => fs::read_dir(path).map(|_| "it leads to a folder that it lies in".into()),
        false => Ok("it leads to neither a file nor a folder".into()),
    });
    let cause: String = cause.unwrap_or_else(|error| error.to_string());
    match path.read_link() {
        Ok(target) => format!("it is a link to {} that cannot be followed: {cause}", target.display()),
        Err(_) => format!("it is a folder that cannot be read: {cause}"),
    }
}

struct Walk<'a> {
    rights: &'a Rights,
    /// Whether an entry could be a wanted file or contain one. The arguments are its name and whether it is a link.
    is_wanted: &'a dyn Fn(&Path, bool) -> bool,
    /// The mode that a new folder gets.
    usual_mode: u32,
    /// Another machine may have written the files.
    is_on_network: bool,
    /// The device and inode of each folder above the current one, to detect link cycles.
    above: Vec<(u64, u64)>,
    found: OutputFiles,
}

impl Walk<'_> {
    fn add(&mut self, name: &Path, ending: &str, path: PathBuf, metadata: Metadata) -> io::Result<()> {
        if self.found.len() >= limits::OUTPUTS_PER_JOB {
            return Err(io::Error::other(format!(
                "it left more than {} files; name fewer with --output, or pack them into an archive",
                limits::OUTPUTS_PER_JOB
            )));
        } else if !name.as_os_str().is_empty() {
            self.found.insert(file_name::encode(name.as_os_str()) + ending, (path, metadata));
        }
        Ok(())
    }

    /// Adds a path and everything below it, following links. `own` is the path's metadata without following a link.
    fn visit(&mut self, path: PathBuf, name: &Path, own: Metadata) -> io::Result<()> {
        let metadata = match own.is_file() {
            true => return self.add(name, "", path, own),
            // A named pipe or a socket has no content.
            false if !own.is_dir() && !own.is_symlink() => return Ok(()),
            false => self.rights.allow(&path).and_then(|()| path.metadata()),
        };
        let identity = |folder: &Metadata| (folder.dev(), folder.ino());
        let (folder, entries) = match metadata {
            Ok(file) if file.is_file() => return self.add(name, "", path, file),
            Ok(folder) if folder.is_dir() && !self.above.contains(&identity(&folder)) => {
                let entries = fs::read_dir(&path).and_then(|entries| {
                    let is_real = |entry: &io::Result<fs::DirEntry>| {
                        !self.is_on_network
                            || !entry.as_ref().is_ok_and(|entry| network::is_removed_file(&entry.file_name()))
                    };
                    let described = entries.filter(is_real).map(|entry| {
                        let entry = entry?;
                        self.is_on_network.then(|| network::refresh(&entry.path()));
                        Ok((entry.file_name(), entry.metadata()?))
                    });
                    // A job that still runs may remove a file at any moment.
                    let is_gone = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
                    described
                        .filter(|entry| !entry.as_ref().is_err_and(is_gone))
                        .collect::<io::Result<Vec<_>>>()
                });
                match entries {
                    Ok(entries) => (folder, entries),
                    Err(error) if name.as_os_str().is_empty() => return Err(error),
                    Err(_) => return self.add(name, "", path, own),
                }
            }
            Err(error) if name.as_os_str().is_empty() => return Err(error),
            _ => return self.add(name, "", path, own),
        };
        let is_listed = entries.is_empty() || folder.mode() & 0o777 != self.usual_mode;
        self.above.push(identity(&folder));
        for (entry, own) in entries {
            let name = name.join(&entry);
            if (self.is_wanted)(&name, own.is_symlink()) {
                self.visit(path.join(entry), &name, own)?;
            }
        }
        self.above.pop();
        if is_listed { self.add(name, "/", path, folder) } else { Ok(()) }
    }
}

/// Lists everything at or below `root`, under names that start with `name`.
fn walk(
    rights: &Rights,
    root: PathBuf,
    name: &str,
    is_wanted: &dyn Fn(&Path, bool) -> bool,
) -> io::Result<OutputFiles> {
    let name = file_name::decode(name);
    let name: PathBuf = Path::new(&name).components().filter(|part| *part != Component::CurDir).collect();
    // Check the policy first, so that a job cannot learn whether a forbidden path exists.
    rights.allow(root.parent().unwrap_or(&root)).or_else(|_| rights.allow(&root))?;
    let is_on_network =
        root.ancestors().find(|path| path.exists()).is_some_and(space_client::shared_folders::is_on_network);
    if is_on_network {
        root.ancestors().collect::<Vec<_>>().into_iter().rev().for_each(network::refresh);
    }
    let mut walk = Walk {
        rights,
        is_wanted,
        usual_mode: host::usual_folder_mode(),
        is_on_network,
        above: Vec::new(),
        found: OutputFiles::new(),
    };
    match root.symlink_metadata() {
        Ok(own) => walk.visit(root, &name, own)?,
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {}
        Err(error) => return Err(error),
    }
    Ok(walk.found)
}

fn glob(pattern: &str) -> Result<GlobMatcher, globset::Error> {
    let glob = GlobBuilder::new(pattern).literal_separator(true).backslash_escape(true).build()?;
    Ok(glob.compile_matcher())
}

/// Finds the files of one declared output. A pattern that matches a folder includes everything in it.
pub async fn resolve(paths: &JobPaths<'_>, output: &Output) -> Result<OutputFiles, JobError> {
    let path = paths.staged(&output.name)?;
    if output.literal {
        let name = split_file_system(&output.name).map_or(output.name.as_str(), |(_, path)| path);
        let name =
            output.target.as_deref().filter(|target| scheme(target).is_none()).unwrap_or(name).to_owned();
        return Ok(paths.rights.run(move |rights| walk(rights, path, &name, &|_, _| true)).await?);
    }
    let pattern = output.name.trim_start_matches("./").trim_end_matches('/');
    let (whole, parts) = (glob(pattern).map_err(JobError::invalid)?, pattern.split('/').collect::<Vec<_>>());
    // Only what can match is read, since a shared folder or a linked one can be vast.
    let plain = parts.iter().take_while(|part| !part.contains(['*', '?', '[', '{', '\\'])).count();
    let start = parts[..plain].join("/");
    let fixed = parts.iter().take_while(|part| !part.contains("**")).count();
    let firsts: Option<Vec<GlobMatcher>> =
        (1..=fixed).map(|count| glob(&parts[..count].join("/")).ok()).collect();
    // In a pattern such as `{a/b,c}`, the leading parts are not valid globs on their own, so everything is read.
    let (is_deep, follows_all) = (fixed < parts.len(), firsts.is_none());
    let firsts = firsts.unwrap_or_default();
    let root = paths.cwd.join(file_name::decode(&start)).components().collect();
    let listing = paths.rights.run(move |rights| {
        let matches =
            |name: &Path| name.ancestors().any(|part| !part.as_os_str().is_empty() && whole.is_match(part));
        let is_wanted = |name: &Path, is_link: bool| match firsts.get(name.iter().count() - 1) {
            _ if follows_all || matches(name) => true,
            Some(first) => first.is_match(name),
            // As in Bash, `**` does not search linked folders.
            None => is_deep && !is_link,
        };
        let mut found = walk(rights, root, &start, &is_wanted)?;
        found.retain(|name, (path, metadata)| {
            // Keep unreadable folders and forbidden links, since they may hide matching files.
            let is_closed = || {
                metadata.is_dir() && !name.ends_with('/')
                    || metadata.is_symlink() && rights.allow(path).is_err()
            };
            matches(file_name::decode(name.trim_end_matches('/')).as_ref()) || is_closed()
        });
        Ok(found)
    });
    Ok(listing.await?)
}

/// The files in the job's folder that it created or changed, named relative to its working directory.
pub async fn created(paths: &JobPaths<'_>, staged: Staged) -> io::Result<OutputFiles> {
    let folder = paths.folder.to_owned();
    let all = paths.rights.run(move |rights| {
        let mut all = walk(rights, folder, "", &|_, _| true)?;
        all.retain(|_, (path, metadata)| !staged.is_untouched(path, metadata));
        Ok(all)
    });
    let all = all.await.context(|error| format!("its files cannot be listed: {error}"))?;
    let Some(inner) = paths.cwd.strip_prefix(paths.folder).ok().filter(|inner| *inner != Path::new(""))
    else {
        return Ok(all);
    };
    let inner = file_name::encode(inner.as_os_str()) + "/";
    let clashes = all
        .keys()
        .filter_map(|name| name.strip_prefix(&inner))
        .any(|name| all.contains_key(name) && !name.starts_with(&inner));
    let shorten = |(name, file): (String, _)| match name.strip_prefix(&inner).filter(|_| !clashes) {
        Some("") => None,
        Some(short) => Some((short.to_owned(), file)),
        None => Some((name, file)),
    };
    Ok(all.into_iter().filter_map(shorten).collect())
}
