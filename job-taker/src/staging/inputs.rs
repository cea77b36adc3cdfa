//! Stages a job's input files in.

use super::uris::Fetched;
use super::{AT_ONCE, Cached, JobPaths, Rights, Staged, packing};
use crate::host::account::make_folder;
use crate::host::disk::off_thread;
use crate::job::context::JobContext;
use futures_util::{StreamExt, TryStreamExt, stream};
use space_model::id::check_inside;
use space_model::job::file_name;
use space_model::limits;
use space_model::spec::{Creation, Input, Source, Tree, TreeEntry};
use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const TEMPLATE_BYTES: u64 = 32 << 20;

pub async fn stage_in(context: &JobContext, places: &JobPaths<'_>) -> Result<Staged, String> {
    allow_destinations(context, places).await?;
    let mut staged = stage_inputs(context, places).await?;
    // Record the outputs that already exist in a shared folder, so that an old file is not taken for this job's output.
    for output in places.spec.outputs.iter().filter(|output| places.must_be_rewritten(output)) {
        staged.add(Box::pin(super::resolve(places, output)).await.unwrap_or_default());
    }
    Ok(staged)
}

async fn stage_inputs(context: &JobContext, places: &JobPaths<'_>) -> Result<Staged, String> {
    if places.spec.inputs.is_empty() {
        return Ok(Staged::default());
    }
    let (folder, account) = (places.folder.to_owned(), places.rights.account.clone());
    off_thread(move || {
        make_folder(&folder, account.as_ref())
            .map_err(|error| format!("its folder cannot be created: {error}"))
    })
    .await?;
    let staging = async {
        let mut doomed = Vec::new();
        // One after another, since a later input may add to an earlier one.
        for input in &places.spec.inputs {
            let placed = stage(context, places, input)
                .await
                .map_err(|error| format!("the input {} cannot be staged: {error}", input.name))?;
            doomed.extend(placed.filter(|_| input.delete));
        }
        Ok::<_, String>(doomed)
    };
    let doomed = staging.await;
    context.cache.trim().await;
    let doomed = doomed?;
    let program = crate::job::command::executable(places.spec)
        .map(|program| places.path(program))
        .filter(|path| places.is_own(path));
    let folder = places.folder.to_owned();
    let noting = places.rights.run(move |_| {
        // A URI carries no permissions, and a program that was staged is meant to run.
        if let Some((program, metadata)) =
            program.and_then(|program| fs::metadata(&program).ok().map(|metadata| (program, metadata)))
        {
            fs::set_permissions(program, Permissions::from_mode(metadata.permissions().mode() | 0o100)).ok();
        }
        Staged::note(&folder, doomed)
    });
    noting.await.map_err(|error| format!("its folder cannot be read: {error}"))
}

/// Refuses a job before it runs if the site does not allow its redirections or output targets.
async fn allow_destinations(context: &JobContext, places: &JobPaths<'_>) -> Result<(), String> {
    let spec = places.spec;
    for name in spec.stdin.iter().chain(&spec.stdout).chain(&spec.stderr).filter(|name| *name != "/dev/null")
    {
        let path = places.path(name);
        if !places.is_own(&path) && places.is_own(&places.cwd) && Path::new(&places.text(name)).is_relative()
        {
            return Err(format!("the name {name} leads out of the job's folder"));
        } else if !places.is_own(&path) {
            places.allow(&path).await?;
        }
    }
    for target in spec
        .outputs
        .iter()
        .filter_map(|output| output.target.as_deref())
        .filter(|target| space_model::spec::scheme(target).is_some())
    {
        context.uris.allow(places, target).await?;
    }
    Ok(())
}

/// Stages one input. Returns its path, or None if the path keeps content that was there before.
async fn stage(
    context: &JobContext,
    places: &JobPaths<'_>,
    input: &Input,
) -> Result<Option<PathBuf>, String> {
    let path = places.staged(&input.name)?;
    let (looked_at, is_own) = (path.clone(), places.is_own(&path));
    let before = match is_own && input.creation != Creation::Keep {
        true => None,
        false => {
            places
                .rights
                .run(move |rights| rights.allow(&looked_at).map(|()| fs::metadata(looked_at).ok()))
                .await?
        }
    };
    if input.creation == Creation::Keep && before.is_some() {
        return Ok(None);
    }
    let existed = before.is_some_and(|metadata| metadata.is_dir() || input.creation == Creation::Append);
    match input.source.parse().map_err(|error: space_model::Invalid| error.0)? {
        Source::Tree { hash } => stage_tree(context, places, &hash, &path).await?,
        Source::Packed { hash, selection } => {
            Box::pin(packing::unpack(context, places, &hash, &selection)).await?
        }
        source => stage_file(context, places, source, path.clone(), input).await?,
    }
    Ok(Some(path).filter(|_| !existed))
}

async fn stage_tree(
    context: &JobContext,
    places: &JobPaths<'_>,
    hash: &str,
    root: &Path,
) -> Result<(), String> {
    let read = |list: Arc<Cached>| {
        off_thread(move || {
            let tree = list.read(limits::TREE_BYTES).and_then(|json| Ok(serde_json::from_slice(&json)?));
            tree.map_err(|error| format!("its list of files cannot be read: {error}"))
        })
    };
    let client = context.client.for_lease(&places.job.lease);
    let tree: Tree = context.cache.with(&client, (&places.job.owner, hash), read).await?;
    let (mut files, mut folders) = (Vec::new(), vec![(root.to_owned(), None)]);
    for (name, entry) in tree {
        check_inside(&name).map_err(|error| error.0)?;
        match entry {
            TreeEntry::Folder(mode) => folders.push((root.join(file_name::decode(&name)), Some(mode))),
            TreeEntry::File(source) => match source.parse() {
                Ok(source @ (Source::File { .. } | Source::Inline { .. })) => {
                    files.push((source, root.join(file_name::decode(&name))))
                }
                _ => return Err(format!("{name} in its list of files is no stored file")),
            },
        }
    }
    let plain = Input::default();
    stream::iter(files)
        .map(|(source, path)| stage_file(context, places, source, path, &plain))
        .buffer_unordered(AT_ONCE)
        .try_collect::<()>()
        .await?;
    let finish = |rights: &Rights, (path, mode): (PathBuf, Option<u32>)| {
        rights.allow(&path)?;
        fs::create_dir_all(&path)?;
        mode.map_or(Ok(()), |mode| fs::set_permissions(&path, Permissions::from_mode(mode & 0o777)))
    };
    // Innermost folders first, since setting a folder's mode may make it read-only.
    places
        .rights
        .run(move |rights| folders.into_iter().rev().try_for_each(|folder| finish(rights, folder)))
        .await
}

async fn stage_file(
    context: &JobContext,
    places: &JobPaths<'_>,
    source: Source,
    path: PathBuf,
    input: &Input,
) -> Result<(), String> {
    let (append, replace) = (input.creation == Creation::Append, input.replace.clone());
    let (content, mode): (Content, _) = match source {
        Source::Inline { bytes, mode } => (Content::Bytes(bytes), mode),
        Source::File { hash, mode } => {
            let put = |cached: Arc<Cached>| {
                let (path, replace) = (path.clone(), replace.clone());
                async move {
                    let content = off_thread(move || {
                        let file = cached.open().map_err(|error| error.to_string())?;
                        Ok(Content::Cached(cached, file))
                    });
                    let content: Content = content.await?;
                    places
                        .rights
                        .run(move |rights| place(rights, content, &path, mode, append, &replace))
                        .await
                }
            };
            let client = context.client.for_lease(&places.job.lease);
            return context.cache.with(&client, (&places.job.owner, &hash), put).await;
        }
        Source::Uri(uri) => match context.uris.get(places, &uri, &context.root).await? {
            Fetched::File(file) => (Content::File(file), None),
            Fetched::Path(from, scratch) => {
                let rights = scratch
                    .iter()
                    .fold(places.rights.clone(), |rights, folder| rights.with_folder(folder.path()));
                let copied =
                    rights.run(move |rights| copy_tree(rights, &from, &path, append, &replace)).await;
                return off_thread(move || {
                    scratch.map_or(Ok(()), tempfile::TempDir::close).map_err(|error| error.to_string())
                })
                .await
                .and(copied);
            }
        },
        _ => return Err("this taker does not know its kind of source".into()),
    };
    places.rights.run(move |rights| place(rights, content, &path, mode, append, &replace)).await
}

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
