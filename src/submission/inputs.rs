//! Resolves each input of a job to a source that takers can fetch.

use super::patterns::{self, is_pattern, is_whole_folder};
use super::templates::{Draft, LaterValues};
use super::{Uploads, swept_inputs};
use crate::failure::{Result, usage};
use crate::terminal::warn;
use space_client::{Axis, Id, JobSpec};
use space_model::spec::{Input, braced, scheme};
use std::path::{Component, Path, PathBuf};

/// What the user gave for an input. It may hold placeholders.
pub struct UnresolvedInput {
    pub text: String,
    /// For a path in a JSDL file, that file's folder.
    pub beside: Option<PathBuf>,
    /// For a path found by a glob, the end of the input's name that comes from this path. Braces in both are literal.
    found_as: Option<String>,
}

impl UnresolvedInput {
    pub fn beside_jsdl(folder: &Path, path: &str) -> Self {
        Self { text: path.into(), beside: Some(folder.into()), found_as: None }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The text, unless a glob found it, in which case its braces are not placeholders.
    pub fn template(&self) -> Option<&str> {
        self.found_as.is_none().then_some(&self.text)
    }
}

/// An input's name in the job's folder. `db/a.fa` keeps its path, so that a command works there as it does here. A path outside
/// the current folder is taken relative to `base`, or else `/data/a.fa` becomes `a.fa`.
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
        Some(Err(_)) => usage!("the name of {} is not UTF-8; rename it", path.display()),
        None => usage!(
            "{0} needs a name in the job's folder, as in --input {0}=NAME; for all that it holds, write '{0}/*'",
            path.display()
        ),
    }
}

/// The folder before a pattern's first wildcard, such as `data` for `data/*/a.fa`.
fn base_of(pattern: &str) -> &Path {
    let mut folders = Path::new(pattern).ancestors().skip(1);
    folders.find(|folder| !is_pattern(&folder.to_string_lossy())).unwrap_or(Path::new(""))
}

/// The names and paths of what a pattern matches, in order.
pub fn expand(pattern: &str) -> Result<Vec<(String, PathBuf)>> {
    let paths = if Path::new(pattern).exists() { vec![pattern.into()] } else { patterns::matches(pattern)? };
    if paths.is_empty() {
        usage!("no file matches {pattern}");
    }
    paths.into_iter().map(|path| Ok((staged_name(&path, base_of(pattern))?, path))).collect()
}

fn want(draft: &mut Draft, name: String, text: String, found_as: Option<String>) {
    draft.wanted.push((draft.spec.inputs.len(), UnresolvedInput { text, beside: None, found_as }));
    draft.spec.inputs.push(Input::new(name, ""));
}

/// Adds one `--input PATH[=NAME]`. An input without a name gets one when it is resolved.
pub fn add(draft: &mut Draft, option: &str) -> Result {
    // The last `=` of a URI's query belongs to the query, unless another follows.
    let in_query = scheme(option).is_some()
        && option.contains('?')
        && option.rsplit(['?', '&']).next().is_some_and(|last| last.matches('=').count() < 2);
    // As in k=1/x.txt, where the `=` is part of a folder's name.
    let in_path = |(text, name): &(&str, &str)| {
        name.contains('/') && !Path::new(text).exists() && !is_pattern(text) && !text.contains(['{', ':'])
    };
    let (text, name) = option
        .rsplit_once('=')
        .filter(|parts| !in_query && !in_path(parts) && !Path::new(option).exists())
        .unwrap_or((option, ""));
    if !is_pattern(text) || text.contains(['{', ':']) || Path::new(text).exists() {
        let last = Path::new(text).file_name().filter(|_| name.ends_with('/') && Path::new(text).is_file());
        want(draft, format!("{name}{}", last.unwrap_or_default().to_string_lossy()), text.into(), None);
        return Ok(());
    }
    let folder = if name.is_empty() { String::new() } else { format!("{}/", name.trim_end_matches('/')) };
    let base = base_of(text);
    for (own_name, path) in expand(text)? {
        let found_as = match name {
            "" => own_name,
            _ if is_whole_folder(text) => {
                let below = path.strip_prefix(base.strip_prefix(".").unwrap_or(base));
                below.map_or(own_name, |below| below.to_string_lossy().into())
            }
            _ => path.file_name().unwrap_or_default().to_string_lossy().into(),
        };
        want(draft, format!("{folder}{found_as}"), path.to_string_lossy().into(), Some(found_as));
    }
    Ok(())
}

fn is_here_for_some_value(program: &str) -> bool {
    let any_value =
        |(position, part)| if position % 2 == 1 { "*".into() } else { glob::Pattern::escape(part) };
    let pattern: String = program.split(['{', '}']).enumerate().map(any_value).collect();
    program.contains('{') && glob::glob(&pattern).is_ok_and(|mut paths| paths.next().is_some())
}

/// Whether the inputs of these names bring `path` into a job's folder.
fn is_staged<'a>(path: &str, mut names: impl Iterator<Item = &'a str>) -> bool {
    names.any(|name| Path::new(path.trim_start_matches("./")).starts_with(name.trim_start_matches("./")))
}

/// Stages a program that is named by a relative path, and returns what the job calls it.
pub fn add_program(draft: &mut Draft, program: &str) -> String {
    let path = Path::new(program);
    let Some(name) = staged_name(path, path).ok().filter(|_| {
        program.contains('/') && path.is_relative() && !program.starts_with('{') && program != "./{}"
    }) else {
        return program.into();
    };
    let names = draft.wanted.iter().map(|(number, wanted)| match &*draft.spec.inputs[*number].name {
        "" => wanted.text(),
        given => given,
    });
    match (is_staged(&name, names), path.is_file() || is_here_for_some_value(program)) {
        (true, _) => {}
        (false, true) => want(draft, name.clone(), program.into(), None),
        (false, false) => warn(format_args!("there is no file {program} here to stage in")),
    }
    if program.contains("..") { format!("./{name}") } else { program.into() }
}

/// A job runs in a fresh folder, where `python3 fit.py` finds no script.
pub fn warn_of_unstaged(command: &[String], spec: &JobSpec) {
    let is_staged = |word: &str| {
        is_staged(word, spec.inputs.iter().map(|input| &*input.name))
            || super::environments::environment_of(word).is_some()
    };
    let mut words =
        command.iter().flat_map(|word| word.split_whitespace()).take(2).filter(|_| spec.cwd.is_none());
    if let Some(word) =
        words.find(|word| Path::new(word).is_relative() && Path::new(word).is_file() && !is_staged(word))
    {
        let fix = if command[0] == word { format!("write ./{word}") } else { format!("add --input {word}") };
        warn(format_args!("{word} is a file here that is not staged in; if the job needs it, {fix}"));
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
    let source = match (text.split_once(':').filter(|_| !path.exists()), beside) {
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
        (_, Some(_)) if uploads.is_dry() && !path.exists() => {
            warn(format_args!("the input {} does not exist", path.display()));
            "data:,".into()
        }
        _ if one_of_many => return Ok((uploads.add_one_of_many(&path).await?, staged_name(&path, &path))),
        _ => return Ok((uploads.add(&path).await?.to_string(), staged_name(&path, &path))),
    };
    Ok((source, last_part(text)))
}

/// Keeps braces in globbed file names and in passed-on variables from being expanded as placeholders. Each such text becomes a
/// hidden sweep value, because values are not expanded again.
pub fn protect_braces(draft: &mut Draft) -> Result {
    let has_values = !draft.spec.sweep.is_empty() || draft.later_values == LaterValues::Certain;
    let (mut names, mut values) = (Vec::new(), Vec::new());
    for (number, wanted) in &draft.wanted {
        let name = &mut draft.spec.inputs[*number].name;
        let found_as = wanted.found_as.as_ref().filter(|found_as| braced(found_as).next().is_some());
        let Some((folder, found_as)) = found_as.and_then(|end| Some((name.strip_suffix(end)?, end))) else {
            continue;
        };
        if has_values {
            *name = format!("{folder}{{#found{number}}}");
            names.push(format!("#found{number}"));
            values.push(found_as.clone());
        } else if draft.later_values == LaterValues::Possible {
            usage!(
                "the braces in the name of {} could be taken for a placeholder here; give its folder as the input, or rename it",
                wanted.text
            );
        }
    }
    for (number, variable) in draft.passed_on.drain(..).enumerate().filter(|_| has_values) {
        if let Some(value) = draft.spec.env.get_mut(&variable).filter(|value| braced(value).next().is_some())
        {
            values.push(std::mem::replace(value, format!("{{#variable{number}}}")));
            names.push(format!("#variable{number}"));
        }
    }
    draft.spec.sweep.extend((!names.is_empty()).then(|| Axis::table(names, values)));
    Ok(())
}

/// Resolves all inputs of a draft. `first_index` is the index of its first job in the batch.
pub async fn resolve(draft: &mut Draft, first_index: u64, uploads: &mut Uploads) -> Result {
    protect_braces(draft)?;
    let (spec, mut named_by_us) = (&mut draft.spec, Vec::new());
    for (number, wanted) in &draft.wanted {
        let unnamed = spec.inputs[*number].name.is_empty();
        if let Some(axes) = wanted.template().and_then(|text| swept_inputs::mentioned_axes(&spec.sweep, text))
        {
            swept_inputs::resolve(spec, (*number, wanted), axes, (first_index, &draft.origins), uploads)
                .await?;
            named_by_us.extend(unnamed.then_some((*number, wanted.text())));
            continue;
        }
        let (source, name) = source(&wanted.text, wanted.beside.as_deref(), false, uploads).await?;
        spec.inputs[*number].source = source;
        spec.inputs[*number].name = if unnamed { name? } else { spec.inputs[*number].name.clone() };
    }
    swept_inputs::name_staged_files(spec, &named_by_us);
    Ok(())
}
