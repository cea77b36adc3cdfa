//! Collects what a job has made, and sends it to the server or to its targets.

use super::{AT_ONCE, Places, Staged, off_thread, upload};
use crate::job::Workshop;
use futures_util::{StreamExt, TryStreamExt, stream};
use globset::GlobBuilder;
use space_model::job::{Cause, Content, JobResult};
use space_model::limits;
use space_model::spec::{Output, scheme, split_file_system};
use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// The small files of one job that travel with its result weigh at most this much.
const INLINE_TOTAL: u64 = 256 << 10;

/// Files by the names that they come back under. An empty folder's name ends in `/`.
type Found = BTreeMap<String, (PathBuf, Metadata)>;

/// Everything at or below `root`, named from `name` on. A link counts as the file that it leads
/// to, but only if that lies within `bounds`.
fn walk(root: &Path, name: &Path, bounds: &Path) -> Result<Found, String> {
    let inside = |path: &Path| {
        bounds.canonicalize().and_then(|bounds| Ok(path.canonicalize()?.starts_with(bounds))).unwrap_or(false)
    };
    let mut found = Found::new();
    if !inside(root) {
        return Ok(found);
    }
    for entry in walkdir::WalkDir::new(root) {
        let entry = entry.map_err(|error| format!("its files cannot be read: {error}"))?;
        let Some(metadata) =
            std::fs::metadata(entry.path()).ok().filter(|_| !entry.path_is_symlink() || inside(entry.path()))
        else {
            continue;
        };
        let name: PathBuf = name
            .join(entry.path().strip_prefix(root).unwrap_or(entry.path()))
            .components()
            .filter(|part| *part != std::path::Component::CurDir)
            .collect();
        let mut name = name
            .to_str()
            .map_or_else(|| name.as_os_str().as_encoded_bytes().escape_ascii().to_string(), String::from);
        if metadata.is_dir()
            && !name.is_empty()
            && std::fs::read_dir(entry.path()).is_ok_and(|mut entries| entries.next().is_none())
        {
            name.push('/');
        } else if !metadata.is_file() {
            continue;
        }
        found.insert(name, (entry.into_path(), metadata));
    }
    Ok(found)
}

async fn find(root: PathBuf, name: &str, bounds: &Path) -> Result<Found, String> {
    let (name, bounds) = (PathBuf::from(name), bounds.to_owned());
    off_thread(move || walk(&root, &name, &bounds)).await
}

/// What one declared output stands for. A pattern that matches a folder takes all in it.
async fn resolve(
    workshop: &Workshop,
    places: &Places<'_>,
    output: &Output,
    all: &mut Option<Found>,
) -> Result<Found, String> {
    let path = places.staged(&output.name)?;
    let outer = if output.literal { path.parent().unwrap_or(&path) } else { &places.cwd };
    let bounds = if places.is_own(&path) {
        places.folder
    } else {
        workshop.uris.allow_path(&path).await.map(|()| outer)?
    };
    if output.literal {
        let name = split_file_system(&output.name).map_or(output.name.as_str(), |(_, path)| path);
        let name = output.target.as_deref().filter(|target| scheme(target).is_none()).unwrap_or(name);
        return find(path.clone(), name, bounds).await;
    }
    let pattern = output.name.trim_start_matches("./").trim_end_matches('/');
    let glob = GlobBuilder::new(pattern)
        .literal_separator(true)
        .backslash_escape(true)
        .build()
        .map_err(|error| error.to_string())?
        .compile_matcher();
    let all = match all {
        Some(all) => all,
        None => all.insert(find(places.cwd.clone(), "", bounds).await?),
    };
    let matches = |name: &str| {
        Path::new(name.trim_end_matches('/'))
            .ancestors()
            .any(|part| !part.as_os_str().is_empty() && glob.is_match(part))
    };
    Ok(all
        .iter()
        .filter(|(name, _)| matches(name))
        .map(|(name, file)| (name.clone(), file.clone()))
        .collect())
}

/// A failed job's files come back too, since they may show why; only a success goes to targets.
pub async fn stage_out(
    workshop: &Workshop,
    places: &Places<'_>,
    staged: Staged,
    result: &mut JobResult,
) -> Result<(), String> {
    let spec = places.spec;
    let (mut returning, mut sending, mut all) = (Found::new(), Vec::new(), None);
    let uri = |output: &'_ Output| output.target.clone().filter(|target| scheme(target).is_some());
    for output in &spec.outputs {
        let found = resolve(workshop, places, output, &mut all)
            .await
            .map_err(|error| format!("the output {} cannot be staged: {error}", output.name))?;
        if found.is_empty() {
            result.fail(
                Cause::Output,
                format!("the declared output {} is missing, or is a link that leads outside", output.name),
            );
        }
        match uri(output) {
            Some(uri) => sending.push((output, uri, found)),
            None => returning.extend(found),
        }
    }
    let deleted: Vec<PathBuf> = {
        let inputs = spec.inputs.iter().filter(|input| input.delete).map(|input| &input.name);
        inputs
            .chain(spec.outputs.iter().filter(|output| output.delete).map(|output| &output.name))
            .filter_map(|name| places.staged(name).ok())
            .collect()
    };
    let redirected: Vec<PathBuf> =
        spec.stdout.iter().chain(&spec.stderr).map(|name| places.path(name)).collect();
    let takes_all = spec.outputs.iter().all(|output| uri(output).is_some());
    if takes_all || !redirected.is_empty() {
        let root = if places.is_own(&places.cwd) { &places.cwd } else { places.folder };
        let elsewhere = |path: &PathBuf| {
            result.cause.is_none()
                && (deleted.contains(path)
                    || sending.iter().any(|(.., found)| found.values().any(|(sent, _)| sent == path)))
        };
        let wanted = |path: &PathBuf, metadata: &Metadata| {
            (takes_all && !staged.is_untouched(path, metadata) || redirected.contains(path))
                && !elsewhere(path)
        };
        returning.extend(
            find(root.into(), "", places.folder)
                .await?
                .into_iter()
                .filter(|(_, (path, metadata))| wanted(path, metadata)),
        );
    }
    bring_back(workshop, returning, result).await?;
    for (output, uri, found) in sending.into_iter().filter(|_| result.cause.is_none()) {
        send(workshop, places, output, &uri, found)
            .await
            .map_err(|error| format!("the output {} cannot be sent: {error}", output.name))?;
    }
    for path in deleted.into_iter().filter(|path| !places.is_own(path)) {
        tokio::fs::remove_file(path).await.ok();
    }
    Ok(())
}

/// One named file goes to the target itself, and anything else below it.
async fn send(
    workshop: &Workshop,
    places: &Places<'_>,
    output: &Output,
    uri: &str,
    found: Found,
) -> Result<(), String> {
    let root = if output.literal { places.staged(&output.name)? } else { places.cwd.clone() };
    for (path, _) in found.into_values().filter(|(_, metadata)| metadata.is_file()) {
        let below = path.strip_prefix(&root).unwrap_or(&path);
        workshop.uris.put(&path, uri, below, output.creation).await?;
    }
    Ok(())
}

async fn bring_back(workshop: &Workshop, found: Found, result: &mut JobResult) -> Result<(), String> {
    if found.len() > limits::FILES_PER_JOB {
        return Err(format!(
            "it made {} files, and at most {} come back; name fewer with --output, or pack them into an archive",
            found.len(),
            limits::FILES_PER_JOB
        ));
    }
    let mut room = INLINE_TOTAL;
    let files = found.into_iter().map(|(name, (path, metadata))| {
        let inline = metadata.len() <= room.min(limits::INLINE_BYTES as u64);
        room -= if inline { metadata.len() } else { 0 };
        async move {
            let content = match inline {
                _ if metadata.is_dir() => Ok(Content::inline(Vec::new())),
                true => tokio::fs::read(&path).await.map(Content::inline).map_err(|error| error.to_string()),
                false => upload(&workshop.client, &path).await,
            };
            let mut content =
                content.map_err(|error| format!("the output {name} cannot be stored: {error}"))?;
            content.mode = Some(metadata.permissions().mode() & 0o777);
            Ok::<_, String>((name, content))
        }
    });
    result.files = stream::iter(files.collect::<Vec<_>>()).buffer_unordered(AT_ONCE).try_collect().await?;
    result.check().map_err(|error| {
        result.files.clear();
        error.0
    })
}
