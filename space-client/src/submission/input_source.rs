//! Finds the source of one input, and its name in the job's folder.

use super::context::Context;
use super::uploads::Uploads;
use crate::{Id, Result};
use space_model::invalid;
use space_model::spec::scheme;
use std::path::{Component, Path, PathBuf};

/// An input's name in the job's folder. `db/a.fa` keeps its path, so that a command works there as it does here. A path outside
/// the submitting folder is taken relative to `base`, or else `/data/a.fa` becomes `a.fa`.
pub fn staged_name(path: &Path, base: &Path) -> Result<String> {
    let inside =
        |path: &Path| path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    let name = [Some(path), path.strip_prefix(base).ok(), path.file_name().map(Path::new)]
        .into_iter()
        .flatten()
        .find(|name| inside(name) && name.file_name().is_some());
    match name.map(|name| {
        name.components()
            .filter(|part| *part != Component::CurDir)
            .collect::<PathBuf>()
            .into_os_string()
            .into_string()
    }) {
        Some(Ok(name)) => Ok(name),
        Some(Err(_)) => invalid!("the name of {} is not UTF-8; rename it", path.display()),
        None => invalid!(
            "{0} needs a name in the job's folder, as in --input {0}=NAME; for all that it holds, write '{0}/*'",
            path.display()
        ),
    }
}

/// Parses the `12.7/out.txt` of `job:12.7/out.txt` into the job ID and the optional path.
pub fn result_reference(text: &str) -> Result<(Id, Option<&str>)> {
    let (id, path) = text.split_once('/').map_or((text, None), |(id, path)| (id, Some(path)));
    Ok((id.parse()?, path))
}

/// Resolves an input without placeholders. Returns its source, and its default name in the job's folder.
pub async fn source(
    text: &str,
    beside: Option<&Path>,
    one_of_many: bool,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<(String, Result<String>)> {
    let last_part = |text: &str| {
        let name = text
            .split(['?', '#'])
            .next()
            .and_then(|path| path.trim_end_matches('/').rsplit(['/', ':']).next());
        staged_name(name.unwrap_or_default().as_ref(), Path::new(""))
    };
    let path = beside.map_or(text.into(), |folder| folder.join(text));
    let exists = || context.locate(&path).exists();
    let source = match (text.split_once(':').filter(|_| !exists()), beside) {
        (Some(("job", result)), None) => {
            let (id, file) = result_reference(result)?;
            let name =
                if matches!(id, Id::Job(..) | Id::Named(_)) { last_part(text) } else { Ok(id.to_string()) };
            return Ok((uploads.result(id, file).await?, name));
        }
        (Some(("data", name)), None) if !name.contains(',') => uploads.named(name).await?,
        (Some((start, _)), _)
            if start == "data" || scheme(text).is_some() && (text.contains(":/") || beside.is_some()) =>
        {
            text.into()
        }
        // Another system's JSDL often names files that only its author has.
        (_, Some(_)) if uploads.is_dry() && !exists() => {
            context.warn(format_args!("the input {} does not exist", path.display()));
            "data:,".into()
        }
        _ if one_of_many => {
            return Ok((uploads.add_one_of_many(&path, context).await?, staged_name(&path, &path)));
        }
        _ => return Ok((uploads.add(&path, context).await?.to_string(), staged_name(&path, &path))),
    };
    Ok((source, last_part(text)))
}
