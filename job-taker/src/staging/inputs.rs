//! Stages a job's input files in.

use super::spares::Copy;
use super::uris::Fetched;
use super::url_cache::Downloaded;
use super::writing::{Content, copy_tree, place};
use super::{Cached, JobPaths, Origin, Rights, Staged, StagingContext, executable, packing};
use crate::error::{Context, JobError};
use crate::os::account::make_folder;
use crate::os::disk::off_thread;
use crate::transfer::AT_ONCE;
use futures_util::{StreamExt, TryStreamExt, stream};
use space_model::id::check_inside;
use space_model::job::file_name;
use space_model::limits;
use space_model::spec::{Creation, Input, Source, Tree, TreeEntry};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError};

pub async fn stage_in(context: &StagingContext, paths: &JobPaths<'_>) -> Result<Staged, JobError> {
    allow_destinations(context, paths).await?;
    let mut staged = stage_inputs(context, paths).await?;
    // Record the outputs that already exist in a shared folder, so that an old file is not taken for this job's output.
    for output in paths.spec.files.outputs.iter().filter(|output| paths.must_be_rewritten(output)) {
        staged.add(Box::pin(super::resolve(paths, output)).await.unwrap_or_default().into_values());
    }
    Ok(staged)
}

async fn stage_inputs(context: &StagingContext, paths: &JobPaths<'_>) -> Result<Staged, JobError> {
    if context.own_inputs(paths.spec).next().is_none() {
        return Ok(Staged::default());
    }
    let (folder, account) = (paths.folder.to_owned(), paths.rights.account.clone());
    off_thread(move || {
        make_folder(&folder, account.as_ref())
            .context(|error| format!("its folder cannot be created: {error}"))
    })
    .await?;
    let staging = async {
        let mut to_delete = Vec::new();
        // One after another, since a later input may add to an earlier one.
        for input in context.own_inputs(paths.spec) {
            let placed = stage(context, paths, input)
                .await
                .context(|error| format!("the input {} cannot be staged: {error}", input.name))?;
            to_delete.extend(placed.filter(|_| input.delete));
        }
        Ok::<_, JobError>(to_delete)
    };
    let to_delete = staging.await;
    context.trim().await;
    let to_delete = to_delete?;
    let program = executable(paths.spec).map(|program| paths.path(program)).filter(|path| paths.is_own(path));
    let folder = paths.folder.to_owned();
    let noting = paths.rights.run(move |_| {
        // A URI carries no permissions, and a program that was staged is meant to run.
        if let Some((program, metadata)) =
            program.and_then(|program| fs::metadata(&program).ok().map(|metadata| (program, metadata)))
        {
            fs::set_permissions(program, Permissions::from_mode(metadata.permissions().mode() | 0o100)).ok();
        }
        Staged::note(&folder, to_delete)
    });
    Ok(noting.await.context(|error| format!("its folder cannot be read: {error}"))?)
}

/// Refuses a job before it runs if the site does not allow its redirections or output targets.
async fn allow_destinations(context: &StagingContext, paths: &JobPaths<'_>) -> Result<(), JobError> {
    let spec = paths.spec;
    for name in spec
        .command
        .stdin
        .iter()
        .chain(&spec.command.stdout)
        .chain(&spec.command.stderr)
        .filter(|name| *name != "/dev/null")
    {
        let path = paths.path(name);
        if !paths.is_own(&path) && paths.is_own(&paths.cwd) && Path::new(&paths.text(name)).is_relative() {
            return Err(JobError::invalid(format!("the name {name} leads out of the job's folder")));
        } else if !paths.is_own(&path) {
            paths.allow(&path).await?;
        }
    }
    for target in spec
        .files
        .outputs
        .iter()
        .filter_map(|output| output.target.as_deref())
        .filter(|target| space_model::spec::scheme(target).is_some())
    {
        context.uris.allow(paths, target).await?;
    }
    Ok(())
}

/// Stages one input. Returns its path, or None if the path keeps content that was there before.
async fn stage(
    context: &StagingContext,
    paths: &JobPaths<'_>,
    input: &Input,
) -> Result<Option<PathBuf>, JobError> {
    let path = paths.staged(&input.name)?;
    let (looked_at, is_own) = (path.clone(), paths.is_own(&path));
    let before = match is_own && input.creation != Creation::Keep {
        true => None,
        false => {
            paths
                .rights
                .run(move |rights| rights.allow(&looked_at).map(|()| fs::metadata(looked_at).ok()))
                .await?
        }
    };
    if input.creation == Creation::Keep && before.is_some() {
        return Ok(None);
    }
    let existed = before.is_some_and(|metadata| metadata.is_dir() || input.creation == Creation::Append);
    match input.source.parse()? {
        Source::Tree { hash } => stage_tree(context, paths, &hash, &path).await?,
        Source::Packed { hash, selection } => {
            Box::pin(packing::unpack(context, paths, &hash, &selection)).await?
        }
        source => stage_file(context, paths, source, path.clone(), input).await?,
    }
    Ok(Some(path).filter(|_| !existed))
}

async fn stage_tree(
    context: &StagingContext,
    paths: &JobPaths<'_>,
    hash: &str,
    root: &Path,
) -> Result<(), JobError> {
    let read = |list: Arc<Cached>| {
        off_thread(move || {
            let tree = list.read(limits::TREE_BYTES).and_then(|json| Ok(serde_json::from_slice(&json)?));
            tree.context(|error| format!("its list of files cannot be read: {error}"))
        })
    };
    let client = context.client.for_lease(&paths.job.lease);
    let tree: Tree = context.cache.with(Origin::Space(&client), (&paths.job.owner, hash), read).await?;
    let (mut files, mut folders) = (Vec::new(), vec![(root.to_owned(), None)]);
    for (name, entry) in tree {
        check_inside(&name)?;
        match entry {
            TreeEntry::Folder(mode) => folders.push((root.join(file_name::decode(&name)), Some(mode))),
            TreeEntry::File(source) => match source.parse() {
                Ok(source @ (Source::File { .. } | Source::Inline { .. })) => {
                    files.push((source, root.join(file_name::decode(&name))))
                }
                _ => return Err(JobError::invalid(format!("{name} in its list of files is no stored file"))),
            },
        }
    }
    let plain = Input::default();
    stream::iter(files)
        .map(|(source, path)| stage_file(context, paths, source, path, &plain))
        .buffer_unordered(AT_ONCE)
        .try_collect::<()>()
        .await?;
    let finish = |rights: &Rights, (path, mode): (PathBuf, Option<u32>)| {
        rights.allow(&path)?;
        fs::create_dir_all(&path)?;
        mode.map_or(Ok(()), |mode| fs::set_permissions(&path, Permissions::from_mode(mode & 0o777)))
    };
    // Innermost folders first, since setting a folder's mode may make it read-only.
    paths
        .rights
        .run(move |rights| folders.into_iter().rev().try_for_each(|folder| finish(rights, folder)))
        .await?;
    Ok(())
}

/// Gives a job its own copy of a file in the cache.
async fn stage_cached(
    context: &StagingContext,
    paths: &JobPaths<'_>,
    (origin, hash): (Origin<'_>, &str),
    (path, mode): (&Path, Option<u32>),
    input: &Input,
) -> Result<(), JobError> {
    let append = input.creation == Creation::Append;
    // The taker moves no file in or out of a folder that another account can change.
    let may_pass_on =
        !append && input.replace.is_empty() && paths.is_own(path) && paths.rights.account.is_none();
    let put = |cached: Arc<Cached>| {
        let (path, replace, spares) = (path.to_owned(), input.replace.clone(), context.spares.clone());
        async move {
            let own = cached.clone();
            let source = off_thread(move || own.open()).await?;
            let copy = paths.rights.run(move |rights| {
                if !(may_pass_on && spares.hand_out(&cached, &path, mode.unwrap_or(0o644))) {
                    place(rights, <Content>::Cached(cached.clone(), source), &path, mode, append, &replace)?;
                }
                Ok(may_pass_on.then(|| Copy::new(&cached, &path)).flatten())
            });
            let copy = copy.await?;
            paths.copies.lock().unwrap_or_else(PoisonError::into_inner).extend(copy);
            Ok(())
        }
    };
    context.cache.with(origin, (&paths.job.owner, hash), put).await
}

/// Saves the large inputs of a job that has ended for the next one.
pub async fn take_back_copies(context: &StagingContext, paths: &JobPaths<'_>) {
    let copies = std::mem::take(&mut *paths.copies.lock().unwrap_or_else(PoisonError::into_inner));
    if !copies.is_empty() {
        let (spares, folder) = (context.spares.clone(), paths.folder.to_owned());
        tokio::task::spawn_blocking(move || spares.take_back(copies, &folder)).await.ok();
        context.trim().await;
    }
}

/// Fetches a URI. None if its cached copy has been staged. If that is damaged, or another job has replaced it meanwhile, it is
/// fetched anew.
async fn fetch(
    context: &StagingContext,
    paths: &JobPaths<'_>,
    uri: &str,
    path: &Path,
    input: &Input,
) -> Result<Option<Fetched>, JobError> {
    let fetched = context.uris.get(paths, uri, &context.root, false).await?;
    let Fetched::Web(Downloaded::Cached(cached, hash)) = &fetched else { return Ok(Some(fetched)) };
    match stage_cached(context, paths, (Origin::File(cached), hash), (path, None), input).await {
        Err(JobError::Transfer(_)) => context.uris.get(paths, uri, &context.root, true).await.map(Some),
        staged => staged.map(|()| None),
    }
}

async fn stage_file(
    context: &StagingContext,
    paths: &JobPaths<'_>,
    source: Source,
    path: PathBuf,
    input: &Input,
) -> Result<(), JobError> {
    let (append, replace) = (input.creation == Creation::Append, input.replace.clone());
    let (content, mode): (Content, _) = match source {
        Source::Inline { bytes, mode } => (Content::Bytes(bytes), mode),
        Source::File { hash, mode } => {
            let client = context.client.for_lease(&paths.job.lease);
            return stage_cached(context, paths, (Origin::Space(&client), &hash), (&path, mode), input).await;
        }
        Source::Uri(uri) => match Box::pin(fetch(context, paths, &uri, &path, input)).await? {
            None => return Ok(()),
            Some(Fetched::Web(Downloaded::Cached(cached, hash))) => {
                return stage_cached(context, paths, (Origin::File(&cached), &hash), (&path, None), input)
                    .await;
            }
            Some(Fetched::Web(Downloaded::Uncached(file))) => (Content::File(file), None),
            Some(Fetched::Path(from, scratch)) => {
                let rights = scratch
                    .iter()
                    .fold(paths.rights.clone(), |rights, folder| rights.with_folder(folder.path()));
                let copied =
                    rights.run(move |rights| copy_tree(rights, &from, &path, append, &replace)).await;
                return Ok(off_thread(move || scratch.map_or(Ok(()), tempfile::TempDir::close))
                    .await
                    .and(copied)?);
            }
        },
        _ => return Err(JobError::NotAllowed("this taker does not know its kind of source".into())),
    };
    Ok(paths.rights.run(move |rights| place(rights, content, &path, mode, append, &replace)).await?)
}
