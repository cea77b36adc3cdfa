//! Collects what a job has made, and sends it to the server or to its targets.

use super::listing::{created, why_unreadable};
use super::{JobPaths, OutputFiles, Staged, StagingContext, Store, packing, resolve};
use crate::error::{Context, JobError};
use crate::os::disk::{link_to_open_file, off_thread};
use crate::transfer::AT_ONCE;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use space_model::job::{Cause, Content, JobResult};
use space_model::limits;
use space_model::spec::{ANSWER_DATA, Bindings, Output, scheme};
use space_model::workflow::OutputSelector;
use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// The most bytes of small files that are sent inline with one job's result.
const INLINE_TOTAL: u64 = 256 << 10;
pub const FOLDER_GONE: &str = "its folder was removed before its files were saved";

/// What was interrupted when a job's leftover background processes were killed.
#[derive(Default, Serialize, Deserialize)]
pub struct Interrupted {
    /// They were still computing or writing.
    pub was_working: bool,
    /// What they had open for writing.
    pub files: Vec<OsString>,
}

impl Interrupted {
    pub fn has(&self, path: &Path) -> bool {
        self.files.iter().any(|file| file == path)
    }

    pub fn reason(file: Option<&str>) -> String {
        let what =
            file.map_or("was still working".into(), |file| format!("still had {file} open for writing"));
        format!(
            "it left a process behind that {what}, and had to be ended; let the job `wait` for its processes, or `kill` those that serve it"
        )
    }
}

/// Removes the unreadable links and folders from `found`, and fails the job with an error about the first one.
async fn drop_unreadable(paths: &JobPaths<'_>, found: &mut OutputFiles, result: &mut JobResult) {
    let unreadable = found.extract_if(.., |name, (_, metadata)| !metadata.is_file() && !name.ends_with('/'));
    let Some((name, (path, metadata))) = unreadable.reduce(|first, _| first) else { return };
    // A path that this site forbids is a staging failure, since another site may allow it. A broken link is the job's fault.
    let explaining = paths.rights.run(move |rights| {
        let is_own = metadata.is_symlink() && rights.allow(&path).is_ok();
        Ok((if is_own { Cause::Output } else { Cause::Staging }, why_unreadable(rights, &path)))
    });
    let (cause, why) = explaining.await.unwrap_or_else(|error| (Cause::Staging, error.to_string()));
    result.fail(
        cause,
        format!(
            "the output {name} cannot be stored: {why}; remove it in the job, or leave it out with --output"
        ),
    );
}

/// Stages a job's outputs out. They go to their target URIs only if the job succeeded. Files that could not be sent go to the
/// server instead, as do a failed job's files, which may show why it failed.
pub async fn stage_out(
    context: &StagingContext,
    paths: &JobPaths<'_>,
    (staged, interrupted): (Staged, &Interrupted),
    result: &mut JobResult,
) -> Result<(), JobError> {
    let (spec, mut outputs) = (paths.spec, Vec::new());
    for output in &spec.files.outputs {
        let mut found = resolve(paths, output).await.unwrap_or_else(|error| {
            result.fail(Cause::Staging, format!("the output {} cannot be staged: {error}", output.name));
            OutputFiles::new()
        });
        drop_unreadable(paths, &mut found, result).await;
        if found.is_empty() {
            result.fail(Cause::Output, format!("the declared output {} is missing", output.name));
        } else if paths.must_be_rewritten(output)
            && found.values().all(|(path, file)| staged.is_untouched(path, file))
        {
            let reason = format!(
                "the declared output {} was there before, and the job has not written it",
                output.name
            );
            result.fail(Cause::Output, reason);
            found.clear();
        }
        outputs.push((output, output.target.as_deref().filter(|target| scheme(target).is_some()), found));
    }
    let (sending, returning): (Vec<_>, Vec<_>) = outputs.into_iter().partition(|(_, uri, _)| uri.is_some());
    let (takes_all, mut to_delete) = (returning.is_empty(), staged.to_delete.clone());
    let mut returning: OutputFiles = returning.into_iter().flat_map(|(.., found)| found).collect();
    let redirected = spec.command.stdout.iter().chain(&spec.command.stderr).map(|name| paths.path(name));
    let redirected: Vec<PathBuf> =
        redirected.chain(spec.command.call.as_ref().map(|_| paths.folder.join(ANSWER_DATA))).collect();
    if takes_all || !redirected.is_empty() {
        let targeted: HashSet<&PathBuf> =
            sending.iter().flat_map(|(.., found)| found.values().map(|(path, _)| path)).collect();
        let elsewhere = |path: &PathBuf| {
            targeted.contains(path) || to_delete.iter().any(|to_delete| path.starts_with(to_delete))
        };
        let mut created = created(paths, staged).await?;
        created.retain(|_, (path, _)| (takes_all || redirected.contains(path)) && !elsewhere(path));
        drop_unreadable(paths, &mut created, result).await;
        returning.append(&mut created);
    }
    let mut all = returning
        .iter()
        .chain(sending.iter().flat_map(|(.., found)| found))
        .filter(|_| !interrupted.files.is_empty());
    if let Some((name, _)) =
        all.find(|(_, (path, _))| path.canonicalize().is_ok_and(|real| interrupted.has(&real)))
    {
        result.fail(Cause::Output, Interrupted::reason(Some(name)));
    }
    // Targets come last, since what is written there cannot be taken back.
    add_to_result(context, paths, returning, result).await;
    // If the folder has been removed meanwhile, the list of its files may be incomplete.
    let folder = paths.folder.to_owned();
    if paths.is_own(&paths.cwd) && paths.rights.run(move |_| folder.metadata()).await.is_err() {
        result.blame_site(Cause::Staging, FOLDER_GONE);
    }
    for (output, uri, found) in sending {
        if result.cause.is_none()
            && let Err(error) = send(context, paths, output, uri.unwrap_or_default(), &found).await
        {
            result.fail(Cause::Staging, format!("the output {} cannot be sent: {error}", output.name));
        }
        if result.cause.is_some() {
            add_to_result(context, paths, found, result).await;
        }
    }
    let made =
        spec.files.outputs.iter().filter(|output| output.delete && output.literal && result.cause.is_none());
    to_delete.extend(made.filter_map(|output| paths.staged(&output.name).ok()));
    // Each of these files is now stored elsewhere, so it can be deleted.
    to_delete.retain(|path| !paths.is_own(path));
    if to_delete.is_empty() {
        return Ok(());
    }
    let removing = paths.rights.run(move |rights| {
        to_delete.iter().for_each(|path| _ = rights.remove(path));
        Ok(())
    });
    Ok(removing.await?)
}

/// Sends an output to its target. A single named file goes to the URI itself, and any other files go below it.
async fn send(
    context: &StagingContext,
    paths: &JobPaths<'_>,
    output: &Output,
    uri: &str,
    found: &OutputFiles,
) -> Result<(), JobError> {
    let root = if output.literal { paths.staged(&output.name)? } else { paths.cwd.clone() };
    for (_, (path, _)) in found.iter().filter(|(name, _)| !name.ends_with('/')) {
        let below = path.strip_prefix(&root).unwrap_or(path);
        context.uris.put(paths, path, uri, below, output.creation).await?;
    }
    Ok(())
}

/// Puts an output into the site's store. If that fails, it goes to the server like any other.
async fn keep(store: &Store, paths: &JobPaths<'_>, path: &Path) -> Option<Content> {
    let (store, owner, lease) = (store.clone(), paths.job.owner.clone(), paths.job.lease.clone());
    let (file, folder) = (paths.open(path).await.ok()?, paths.folder.to_owned());
    let limit = paths.job.keep.as_ref()?.limit;
    let keep = move || {
        if !store.reserve(file.metadata()?.len(), limit)? {
            return Ok(None);
        }
        // A link among the outputs can lead to a file that others change.
        let is_own = std::fs::read_link(link_to_open_file(&file))?.starts_with(folder);
        store.keep((&owner, &lease), file, is_own).map(Some)
    };
    off_thread(keep)
        .await
        .inspect_err(|error| tracing::warn!("an output cannot be kept at this site: {error}"))
        .ok()?
}

/// Adds files to the result. A file that cannot be stored fails the job, but the others are still added.
async fn add_to_result(
    context: &StagingContext,
    paths: &JobPaths<'_>,
    mut found: OutputFiles,
    result: &mut JobResult,
) {
    let to_pack = packing::split_off(&mut found, &result.files);
    if !to_pack.is_empty() {
        let names = (1..).map(|number| format!("files-{number}.tar.zst"));
        let is_free = |name: &String| {
            ![&found, &to_pack].iter().any(|files| files.contains_key(name))
                && !result.files.contains_key(name)
        };
        let name = names.into_iter().find(is_free).unwrap_or_default();
        match Box::pin(packing::pack(context, paths, to_pack)).await {
            Ok((archive, problem)) => {
                result.files.insert(name, archive);
                problem.into_iter().for_each(|reason| result.fail(Cause::Staging, reason));
            }
            Err(error) => result.fail(Cause::Staging, format!("its files cannot be packed: {error}")),
        }
    }
    let deletes = paths.spec.files.inputs.iter().any(|input| input.delete)
        || paths.spec.files.outputs.iter().any(|output| output.delete);
    let (mut room, keeping) = (INLINE_TOTAL, paths.job.keep.as_ref().filter(|_| result.cause.is_none()));
    let mut store_room = keeping.map_or(0, |keeping| keeping.room);
    let excepted = keeping.iter().flat_map(|keeping| &keeping.except);
    let excepted: Vec<_> =
        excepted.filter_map(|path| OutputSelector::new(path, &Bindings::default()).ok()).collect();
    let files = found.into_iter().map(|(name, (path, metadata))| {
        let inline = metadata.len() <= room.min(limits::INLINE_BYTES as u64);
        room -= if inline { metadata.len() } else { 0 };
        let stays_here = !inline
            && metadata.len() <= store_room
            && excepted.iter().all(|path| path.name_of(&name).is_none());
        let store = context.store.as_ref().filter(|_| stays_here && keeping.is_some());
        store_room -= store.map_or(0, |_| metadata.len());
        async move {
            let content = match inline {
                _ if name.ends_with('/') => Ok(Content::inline(Vec::new())),
                true => {
                    let size = metadata.len();
                    paths
                        .rights
                        .run(move |rights| packing::read_exactly(rights.open(&path)?, size))
                        .await
                        .map(Content::inline)
                }
                false
                    if let Some(store) = store
                        && let Some(kept) = keep(store, paths, &path).await =>
                {
                    Ok(kept)
                }
                false => {
                    // With many owners a file is never left in place, since another user could swap it for a link before the
                    // upload.
                    let stays = !deletes && !paths.is_own(&path) && !context.site.serves_many();
                    async { context.spool.stash(&paths.job.lease, paths.open(&path).await?, stays).await }
                        .await
                }
            };
            let mut content =
                content.context(|error| format!("the output {name} cannot be stored: {error}"))?;
            content.mode = Some(metadata.permissions().mode() & 0o777);
            content.modified = packing::modified(&metadata);
            io::Result::Ok((name, content))
        }
    });
    let files: Vec<_> = stream::iter(files.collect::<Vec<_>>()).buffer_unordered(AT_ONCE).collect().await;
    for file in files {
        match file {
            Ok((name, content)) => _ = result.files.insert(name, content),
            Err(error) => result.fail(Cause::Staging, error.to_string()),
        }
    }
    let has_kept = result.files.values().any(|file| file.kept_at.is_some());
    result.store = context.store.as_ref().filter(|_| has_kept).map(|store| store.id.clone());
    if let Err(error) = result.check() {
        result.files.clear();
        result.fail(Cause::Output, error.0);
    }
}
