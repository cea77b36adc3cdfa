//! Collects what a job has made, and sends it to the server or to its targets.

use super::{AT_ONCE, Places, Staged};
use crate::job::workshop::Workshop;
use futures_util::{StreamExt, stream};
use globset::GlobBuilder;
use space_model::job::{Cause, Content, JobResult};
use space_model::limits;
use space_model::spec::{Output, scheme, split_file_system};
use std::collections::{BTreeMap, HashSet};
use std::fs::Metadata;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// The small files of one job that travel with its result weigh at most this much.
const INLINE_TOTAL: u64 = 256 << 10;

/// Files by the names that they come back under. An empty folder's name ends in `/`, and any other
/// folder is one that cannot be read.
pub type Found = BTreeMap<String, (PathBuf, Metadata)>;

/// Everything at or below `root`, named from `name` on. A link counts as what it leads to, but
/// only if that lies within `bounds`.
fn walk(root: &Path, name: &Path, bounds: &Path) -> Result<Found, String> {
    let inside = |path: &Path| {
        bounds.canonicalize().and_then(|bounds| Ok(path.canonicalize()?.starts_with(bounds))).unwrap_or(false)
    };
    let mut found = Found::new();
    if !inside(root) {
        return Ok(found);
    }
    let name_of = |path: &Path| {
        let name = name.join(path.strip_prefix(root).unwrap_or(path));
        let name: PathBuf = name.components().filter(|part| *part != std::path::Component::CurDir).collect();
        name.to_str()
            .map_or_else(|| name.as_os_str().as_encoded_bytes().escape_ascii().to_string(), String::from)
    };
    let closed_folder = |error: walkdir::Error| {
        let is_denied = error.io_error().is_some_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
        let above = error.path().filter(|_| is_denied).into_iter().flat_map(Path::ancestors);
        let mut above = above.take_while(|path| *path != root);
        let folder = above.find_map(|path| Some((name_of(path), (path.to_owned(), path.metadata().ok()?))));
        folder.ok_or_else(|| format!("its files cannot be read: {error}"))
    };
    // One in a circle, or one that leads nowhere or outside.
    let is_stray_link = |error: &walkdir::Error| {
        error.loop_ancestor().is_some() || error.path().is_none_or(|path| !inside(path))
    };
    let entries = walkdir::WalkDir::new(root).follow_links(true).into_iter();
    for entry in entries.filter_entry(|entry| !entry.path_is_symlink() || inside(entry.path())) {
        if entry.as_ref().is_err_and(is_stray_link) {
            continue;
        }
        let (metadata, entry) = match entry.and_then(|entry| Ok((entry.metadata()?, entry))) {
            Ok(read) => read,
            Err(error) => {
                found.extend([closed_folder(error)?]);
                continue;
            }
        };
        let mut name = name_of(entry.path());
        let is_empty = || std::fs::read_dir(entry.path()).is_ok_and(|mut entries| entries.next().is_none());
        if metadata.is_dir() && !name.is_empty() && is_empty() {
            name.push('/');
        } else if !metadata.is_file() {
            continue;
        }
        found.insert(name, (entry.into_path(), metadata));
    }
    Ok(found)
}

async fn find(places: &Places<'_>, root: PathBuf, name: &str, bounds: &Path) -> Result<Found, String> {
    let (name, bounds) = (PathBuf::from(name), bounds.to_owned());
    places.rights.run(move |_| walk(&root, &name, &bounds).map_err(io::Error::other)).await
}

/// What one declared output stands for. A pattern that matches a folder takes all in it.
pub async fn resolve(places: &Places<'_>, output: &Output) -> Result<Found, String> {
    let path = places.staged(&output.name)?;
    let outer = if output.literal { path.parent().unwrap_or(&path) } else { &places.cwd };
    let bounds =
        if places.is_own(&path) { places.folder } else { places.allow(&path).await.map(|()| outer)? };
    if output.literal {
        let name = split_file_system(&output.name).map_or(output.name.as_str(), |(_, path)| path);
        let name = output.target.as_deref().filter(|target| scheme(target).is_none()).unwrap_or(name);
        return find(places, path.clone(), name, bounds).await;
    }
    let pattern = output.name.trim_start_matches("./").trim_end_matches('/');
    let glob = GlobBuilder::new(pattern)
        .literal_separator(true)
        .backslash_escape(true)
        .build()
        .map_err(|error| error.to_string())?
        .compile_matcher();
    let matches = |name: &str| {
        Path::new(name.trim_end_matches('/'))
            .ancestors()
            .any(|part| !part.as_os_str().is_empty() && glob.is_match(part))
    };
    // Only what lies below the pattern's plain start is read, since a shared folder can be vast.
    let start = pattern
        .split('/')
        .take_while(|part| !part.contains(['*', '?', '[', '{', '\\']))
        .collect::<Vec<_>>()
        .join("/");
    let mut found = find(places, places.cwd.join(&start).components().collect(), &start, bounds).await?;
    found.retain(|name, _| matches(name));
    Ok(found)
}

/// The job's own files that it created or changed, named from its working directory on.
async fn created(places: &Places<'_>, staged: Staged) -> Result<Found, String> {
    let folder = places.folder.to_owned();
    let all = places.rights.run(move |_| {
        let mut all = walk(&folder, Path::new(""), &folder).map_err(io::Error::other)?;
        all.retain(|_, (path, metadata)| !staged.is_untouched(path, metadata));
        Ok(all)
    });
    let inner = places
        .cwd
        .strip_prefix(places.folder)
        .map(|inner| format!("{}/", inner.display()))
        .unwrap_or_default();
    let (within, beside): (Found, Found) =
        all.await?.into_iter().partition(|(name, _)| name.starts_with(&inner));
    let shortened: Found = within
        .iter()
        .map(|(name, file)| (name[inner.len()..].to_owned(), file.clone()))
        .filter(|(name, _)| !name.is_empty())
        .collect();
    let clashes = shortened.keys().any(|name| beside.contains_key(name));
    Ok(beside.into_iter().chain(if clashes { within } else { shortened }).collect())
}

/// Only a success goes to its targets. Whatever does not arrive at one comes back instead, as do
/// a failed job's files, which may show why it failed.
pub async fn stage_out(
    workshop: &Workshop,
    places: &Places<'_>,
    staged: Staged,
    result: &mut JobResult,
) -> Result<(), String> {
    let (spec, mut outputs) = (places.spec, Vec::new());
    for output in &spec.outputs {
        let found = resolve(places, output).await.unwrap_or_else(|error| {
            result.fail(Cause::Staging, format!("the output {} cannot be staged: {error}", output.name));
            Found::new()
        });
        if found.is_empty() {
            result.fail(
                Cause::Output,
                format!("the declared output {} is missing, or is a link that leads outside", output.name),
            );
        }
        outputs.push((output, output.target.as_deref().filter(|target| scheme(target).is_some()), found));
    }
    let (sending, returning): (Vec<_>, Vec<_>) = outputs.into_iter().partition(|(_, uri, _)| uri.is_some());
    let (takes_all, mut doomed) = (returning.is_empty(), staged.doomed.clone());
    let mut returning: Found = returning.into_iter().flat_map(|(.., found)| found).collect();
    let redirected: Vec<PathBuf> =
        spec.stdout.iter().chain(&spec.stderr).map(|name| places.path(name)).collect();
    if takes_all || !redirected.is_empty() {
        let targeted: HashSet<&PathBuf> =
            sending.iter().flat_map(|(.., found)| found.values().map(|(path, _)| path)).collect();
        let elsewhere =
            |path: &PathBuf| targeted.contains(path) || doomed.iter().any(|doomed| path.starts_with(doomed));
        let created = created(places, staged).await?.into_iter();
        returning.extend(
            created.filter(|(_, (path, _))| (takes_all || redirected.contains(path)) && !elsewhere(path)),
        );
    }
    // Targets come last, since what is written there cannot be taken back.
    bring_back(workshop, places, returning, result).await;
    for (output, uri, found) in sending {
        if result.cause.is_none()
            && let Err(error) = send(workshop, places, output, uri.unwrap_or_default(), &found).await
        {
            result.fail(Cause::Staging, format!("the output {} cannot be sent: {error}", output.name));
        }
        if result.cause.is_some() {
            bring_back(workshop, places, found, result).await;
        }
    }
    let made = spec.outputs.iter().filter(|output| output.delete && output.literal && result.cause.is_none());
    doomed.extend(made.filter_map(|output| places.staged(&output.name).ok()));
    // Each of these is now safe somewhere else.
    doomed.retain(|path| !places.is_own(path));
    if doomed.is_empty() {
        return Ok(());
    }
    let removing = places.rights.run(move |rights| {
        doomed.iter().for_each(|path| _ = rights.remove(path));
        Ok(())
    });
    removing.await
}

/// One named file goes to the target itself, and anything else below it.
async fn send(
    workshop: &Workshop,
    places: &Places<'_>,
    output: &Output,
    uri: &str,
    found: &Found,
) -> Result<(), String> {
    let root = if output.literal { places.staged(&output.name)? } else { places.cwd.clone() };
    for (_, (path, _)) in found.iter().filter(|(name, _)| !name.ends_with('/')) {
        let below = path.strip_prefix(&root).unwrap_or(path);
        workshop.uris.put(places, path, uri, below, output.creation).await?;
    }
    Ok(())
}

/// A file that cannot be stored fails the job, and the others still come back.
async fn bring_back(workshop: &Workshop, places: &Places<'_>, found: Found, result: &mut JobResult) {
    if found.len() > limits::FILES_PER_JOB {
        let reason = format!(
            "it made {} files, and at most {} come back; name fewer with --output, or pack them into an archive",
            found.len(),
            limits::FILES_PER_JOB
        );
        result.fail(Cause::Output, reason);
        return;
    }
    let deletes = places.spec.inputs.iter().any(|input| input.delete)
        || places.spec.outputs.iter().any(|output| output.delete);
    let mut room = INLINE_TOTAL;
    let files = found.into_iter().map(|(name, (path, metadata))| {
        let inline = metadata.len() <= room.min(limits::INLINE_BYTES as u64);
        room -= if inline { metadata.len() } else { 0 };
        async move {
            let content = match inline {
                _ if name.ends_with('/') => Ok(Content::inline(Vec::new())),
                _ if metadata.is_dir() => Err("it is a folder that cannot be read".into()),
                true => {
                    let reading = places.rights.run(move |rights| {
                        let mut bytes = Vec::new();
                        rights
                            .open(&path)?
                            .take(limits::INLINE_BYTES as u64)
                            .read_to_end(&mut bytes)
                            .map(|_| bytes)
                    });
                    reading.await.map(Content::inline)
                }
                false => {
                    // A stranger could put a link in its place before it is uploaded.
                    let stays = !deletes && !places.is_own(&path) && !workshop.site.serves_many();
                    async { workshop.spool.stash(&places.job.lease, places.open(&path).await?, stays).await }
                        .await
                }
            };
            let mut content =
                content.map_err(|error| format!("the output {name} cannot be stored: {error}"))?;
            content.mode = Some(metadata.permissions().mode() & 0o777);
            Ok::<_, String>((name, content))
        }
    });
    let files: Vec<_> = stream::iter(files.collect::<Vec<_>>()).buffer_unordered(AT_ONCE).collect().await;
    for file in files {
        match file {
            Ok((name, content)) => _ = result.files.insert(name, content),
            Err(reason) => result.fail(Cause::Staging, reason),
        }
    }
    if let Err(error) = result.check() {
        result.files.clear();
        result.fail(Cause::Output, error.0);
    }
}
