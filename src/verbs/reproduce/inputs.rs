//! Writes a job's inputs into a folder, as its taker would. This code blocks.

use crate::failure::{ErrorContext, Exit, Failure, Result, usage};
use crate::results::{
    Attributes, Body, Folder, Replace, SaveError, content_of, create_part_file, files_of_tree, wait,
};
use aho_corasick::{AhoCorasick, MatchKind};
use space_client::{Client, Content, Creation, Input, JobSpec, Source};
use space_model::id::check_inside;
use space_model::job::archive;
use space_model::spec::startup::executable;
use space_model::workflow::Selection;
use std::fs::{self, File, Permissions};
use std::io::{self, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

/// Inputs from URIs are left out: they are for a site to fetch, with its own network and credentials.
pub fn write(client: &Client, spec: &JobSpec, root: PathBuf) -> Result {
    fs::create_dir_all(&root).within(root.display())?;
    let mut folder = Folder::new(root);
    // One after another, since a later input may add to an earlier one.
    for input in &spec.files.inputs {
        write_input(client, &mut folder, input).map_err(|failure| {
            failure
                .exit
                .because(format_args!("the input {} cannot be written: {}", input.name, failure.message))
        })?;
    }
    // A program that was staged is meant to run.
    if let Some(program) =
        executable(spec).filter(|name| check_inside(name).is_ok()).map(|name| folder.path(name))
        && let Ok(file) = program.metadata()
    {
        let mode = Permissions::from_mode(file.permissions().mode() | 0o100);
        fs::set_permissions(&program, mode).within(program.display())?;
    }
    folder.finish_folders();
    Ok(())
}

fn failure(error: SaveError) -> Failure {
    match error {
        SaveError::Differs(why) | SaveError::Unwritable(why) => Exit::Usage.because(why),
        SaveError::Lost(why) => Exit::Server.because(why),
        SaveError::Server(error) => error.into(),
    }
}

/// The folder was empty at first, so this can replace only one of the job's earlier inputs.
fn save(folder: &mut Folder, name: &str, body: Body<'_>, mode: Option<u32>) -> Result {
    folder.save(name, body, Attributes { mode, modified: None }, Replace::Files).map_err(failure)
}

fn write_input(client: &Client, folder: &mut Folder, input: &Input) -> Result {
    check_inside(&input.name)?;
    let (name, is_there) = (input.name.trim_end_matches('/'), folder.path(&input.name).exists());
    let is_changed = !input.replace.is_empty() || is_there && input.creation == Creation::Append;
    match input.source.parse()? {
        _ if is_there && input.creation == Creation::Keep => Ok(()),
        Source::Uri(uri) if is_changed || is_there => {
            usage!(
                "the job changes it with {uri}, which only a taker fetches; run the job again with `space retry`"
            )
        }
        Source::Uri(_) => Ok(()),
        Source::Tree { hash } => {
            save(folder, &format!("{name}/"), Body::Bytes(b""), None)?;
            wait(files_of_tree(client, hash))?.iter().try_for_each(|(below, content)| {
                save(folder, &format!("{name}/{below}"), Body::of(client, content), content.mode)
            })
        }
        Source::Packed { hash, selection } => unpack(client, folder, &hash, &selection),
        source if is_changed => write_changed(client, folder, input, &content_of(source)?),
        source => {
            let content = content_of(source)?;
            save(folder, name, Body::of(client, &content), content.mode)
        }
    }
}

fn download(folder: &Folder, body: Body<'_>) -> Result<File> {
    let mut copy = tempfile::tempfile_in(&folder.root).within(folder.root.display())?;
    body.write(&copy, &folder.root).map_err(failure)?;
    copy.rewind().map(|()| copy).within(folder.root.display())
}

/// Writes a file whose tokens are replaced, or that is appended to an earlier input.
fn write_changed(client: &Client, folder: &mut Folder, input: &Input, content: &Content) -> Result {
    let (path, mut new) = (folder.path(&input.name), download(folder, Body::of(client, content))?);
    // The longest token wins, so that $V10 is not read as $V1.
    let tokens = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(input.replace.keys());
    let (tokens, values) = (tokens.within("its tokens")?, Vec::from_iter(input.replace.values()));
    let mut mode = content.mode;
    let mut join = || {
        let mut whole = create_part_file(&folder.root, 0o600)?;
        if input.creation == Creation::Append && path.exists() {
            mode = Some(path.metadata()?.permissions().mode());
            io::copy(&mut File::open(&path)?, &mut whole)?;
        }
        if input.replace.is_empty() {
            return io::copy(&mut new, &mut whole).map(|_| whole);
        }
        let mut text = Vec::new();
        io::copy(&mut new, &mut text)?;
        io::Write::write_all(&mut whole, &tokens.replace_all_bytes(&text, &values)).map(|()| whole)
    };
    let whole = join().within(path.display())?;
    save(folder, &input.name, Body::File(whole.path()), mode)
}

/// Writes the selected files of an earlier job's archive.
fn unpack(client: &Client, folder: &mut Folder, hash: &str, selection: &str) -> Result {
    let selection: Selection = serde_json::from_str(selection).within("its selection of files")?;
    let (pick, mut is_empty) = (selection.pick()?, true);
    let packed = download(folder, Body::Stored(client, hash, None))?;
    let unpacked = archive::read(packed, |member, bytes| {
        let Some(picked) = pick.name_of(&member.name) else { return Ok(()) };
        let mut copy = create_part_file(&folder.root, 0o600)?;
        io::copy(bytes, &mut copy)?;
        is_empty = false;
        let attributes = Attributes { mode: Some(member.mode), modified: None };
        let name = pick.destination(&selection.input, &picked);
        let saved = folder.save(&name, Body::File(copy.path()), attributes, Replace::Nothing);
        saved.map_err(|error| io::Error::other(failure(error).message))
    });
    unpacked.within("its archive")?;
    selection.if_empty.filter(|_| is_empty).map_or(Ok(()), |reason| Err(Exit::Usage.because(reason)))
}
