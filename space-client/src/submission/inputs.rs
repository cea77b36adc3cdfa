//! Resolves each input of a job to a source that takers can fetch.

use super::context::Context;
use super::draft::{Draft, LaterValues, UnresolvedInput};
use super::input_source::{source, staged_name};
use super::patterns::{self, is_whole_folder};
use super::uploads::Uploads;
use super::{environments, software, swept_inputs};
use crate::{Axis, JobSpec, Result};
use space_model::invalid;
use space_model::spec::{Input, braced, scheme};
use space_model::text::is_pattern;
use std::path::{Path, PathBuf};

/// The folder before a pattern's first wildcard, such as `data` for `data/*/a.fa`.
fn base_of(pattern: &str) -> &Path {
    let mut folders = Path::new(pattern).ancestors().skip(1);
    folders.find(|folder| !is_pattern(&folder.to_string_lossy())).unwrap_or(Path::new(""))
}

/// The names and paths of what a pattern matches, in order.
pub fn expand(pattern: &str, context: &Context) -> Result<Vec<(String, PathBuf)>> {
    let paths = if context.locate(pattern).exists() {
        vec![pattern.into()]
    } else {
        patterns::matches(pattern, context)?
    };
    if paths.is_empty() {
        invalid!("no file matches {pattern}");
    }
    paths.into_iter().map(|path| Ok((staged_name(&path, base_of(pattern))?, path))).collect()
}

pub fn add_unresolved(draft: &mut Draft, name: String, text: String, found_as: Option<String>) {
    draft.unresolved.push((
        draft.spec.files.inputs.len(),
        UnresolvedInput { text, beside: None, found_as, resolved: Default::default() },
    ));
    draft.spec.files.inputs.push(Input::new(name, ""));
}

/// Adds one `--input PATH[=NAME]`. An input without a name gets one when it is resolved.
pub fn add(draft: &mut Draft, option: &str, context: &Context) -> Result<()> {
    // The last `=` of a URI's query belongs to the query, unless another follows.
    let in_query = scheme(option).is_some()
        && option.contains('?')
        && option.rsplit(['?', '&']).next().is_some_and(|last| last.matches('=').count() < 2);
    // As in k=1/x.txt, where the `=` is part of a folder's name.
    let in_path = |(text, name): &(&str, &str)| {
        name.contains('/')
            && !context.locate(text).exists()
            && !is_pattern(text)
            && !text.contains(['{', ':'])
    };
    let (text, name) = option
        .rsplit_once('=')
        .filter(|parts| !in_query && !in_path(parts) && !context.locate(option).exists())
        .unwrap_or((option, ""));
    if !is_pattern(text) || text.contains(['{', ':']) || context.locate(text).exists() {
        let last =
            Path::new(text).file_name().filter(|_| name.ends_with('/') && context.locate(text).is_file());
        add_unresolved(
            draft,
            format!("{name}{}", last.unwrap_or_default().to_string_lossy()),
            text.into(),
            None,
        );
        return Ok(());
    }
    let folder = if name.is_empty() { String::new() } else { format!("{}/", name.trim_end_matches('/')) };
    let base = base_of(text);
    for (own_name, path) in expand(text, context)? {
        let found_as = match name {
            "" => own_name,
            _ if is_whole_folder(text) => {
                let below = path.strip_prefix(base.strip_prefix(".").unwrap_or(base));
                below.map_or(own_name, |below| below.to_string_lossy().into())
            }
            _ => path.file_name().unwrap_or_default().to_string_lossy().into(),
        };
        add_unresolved(draft, format!("{folder}{found_as}"), path.to_string_lossy().into(), Some(found_as));
    }
    Ok(())
}

fn is_here_for_some_value(program: &str, context: &Context) -> bool {
    let any_value = |(position, part)| if position % 2 == 1 { "*".into() } else { patterns::escape(part) };
    let pattern: String = program.split(['{', '}']).enumerate().map(any_value).collect();
    program.contains('{') && patterns::may_match(&pattern, context)
}

/// Whether the inputs of these names bring `path` into a job's folder.
fn is_staged<'a>(path: &str, mut names: impl Iterator<Item = &'a str>) -> bool {
    names.any(|name| Path::new(path.trim_start_matches("./")).starts_with(name.trim_start_matches("./")))
}

/// Stages a program that is named by a relative path, and returns what the job calls it.
pub fn add_program(draft: &mut Draft, program: &str, context: &Context) -> String {
    let path = Path::new(program);
    let Some(name) = staged_name(path, path).ok().filter(|_| {
        program.contains('/') && path.is_relative() && !program.starts_with('{') && program != "./{}"
    }) else {
        return program.into();
    };
    let names =
        draft.unresolved.iter().map(|(number, wanted)| match &*draft.spec.files.inputs[*number].name {
            "" => &wanted.text,
            given => given,
        });
    match (
        is_staged(&name, names),
        context.locate(path).is_file() || is_here_for_some_value(program, context),
    ) {
        (true, _) => {}
        (false, true) => add_unresolved(draft, name.clone(), program.into(), None),
        (false, false) if context.has_step_inputs => {}
        (false, false) => context.warn(format_args!("there is no file {program} here to copy to the job")),
    }
    if program.contains("..") { format!("./{name}") } else { program.into() }
}

/// A job runs in a fresh folder, where `python3 fit.py` finds no script. In `grep -f words | wc -l`, nothing even fails.
pub fn warn_of_unstaged(command: &[String], spec: &JobSpec, context: &Context) {
    const WORDS_CHECKED: usize = 100;
    let is_staged = |word: &str| {
        is_staged(word, spec.files.inputs.iter().map(|input| &*input.name))
            || environments::environment_of(word, context).is_some()
    };
    let words =
        command.iter().flat_map(|word| word.split(|c: char| c.is_whitespace() || "()<;|&'\"".contains(c)));
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).take(WORDS_CHECKED).collect();
    let is_output = |at: usize| {
        at > 0
            && (words[at - 1].ends_with('>')
                || words[at - 1].trim_start_matches("--").starts_with("out")
                || words[at - 1] == "-o")
    };
    let may_be_needed =
        |at: &usize| spec.command.cwd.is_none() && !context.has_step_inputs && !is_output(*at);
    let mut words = (0..words.len()).filter(may_be_needed).map(|at| words[at]);
    if let Some(word) =
        words.find(|word| Path::new(word).is_relative() && context.locate(word).is_file() && !is_staged(word))
    {
        let fix = if command[0] == word { format!("write ./{word}") } else { format!("add --input {word}") };
        context.warn(format_args!(
            "{word} is a file here that is not copied to the job; if the job needs it, {fix}"
        ));
    }
}

/// Keeps braces in globbed file names and in passed-on variables from being expanded as placeholders. Each such text becomes a
/// hidden sweep value, because values are not expanded again.
pub fn protect_braces(draft: &mut Draft) -> Result<()> {
    let has_values = !draft.spec.sweep.is_empty() || draft.later_values == LaterValues::Certain;
    let (mut names, mut values) = (Vec::new(), Vec::new());
    for (number, wanted) in &draft.unresolved {
        let name = &mut draft.spec.files.inputs[*number].name;
        let found_as = wanted.found_as.as_ref().filter(|found_as| braced(found_as).next().is_some());
        let Some((folder, found_as)) = found_as.and_then(|end| Some((name.strip_suffix(end)?, end))) else {
            continue;
        };
        if has_values {
            *name = format!("{folder}{{#found{number}}}");
            names.push(format!("#found{number}"));
            values.push(found_as.clone());
        } else if draft.later_values == LaterValues::Possible {
            invalid!(
                "the braces in the name of {} could be taken for a placeholder here; give its folder as the input, or rename it",
                wanted.text
            );
        }
    }
    for (number, variable) in draft.passed_on.drain(..).enumerate().filter(|_| has_values) {
        if let Some(value) =
            draft.spec.command.env.get_mut(&variable).filter(|value| braced(value).next().is_some())
        {
            values.push(std::mem::replace(value, format!("{{#variable{number}}}")));
            names.push(format!("#variable{number}"));
        }
    }
    draft.spec.sweep.extend((!names.is_empty()).then(|| Axis::table(names, values)));
    Ok(())
}

/// Resolves all inputs of a draft. `first_index` is the index of its first job in the batch.
pub async fn resolve(
    draft: &mut Draft,
    first_index: u64,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<()> {
    protect_braces(draft)?;
    let (spec, mut named_by_us) = (&mut draft.spec, Vec::new());
    for (number, wanted) in &draft.unresolved {
        let unnamed = spec.files.inputs[*number].name.is_empty();
        if let Some(axes) = wanted.template().and_then(|text| swept_inputs::mentioned_axes(&spec.sweep, text))
        {
            swept_inputs::resolve(spec, (*number, wanted), axes, first_index, context, uploads).await?;
            named_by_us.extend(unnamed.then_some((*number, &*wanted.text)));
            continue;
        }
        let (source, name) = match wanted.resolved.get() {
            Some(resolved) => resolved.clone(),
            None => source(&wanted.text, wanted.beside.as_deref(), false, context, uploads).await?,
        };
        wanted.resolved.get_or_init(|| (source.clone(), name.clone()));
        spec.files.inputs[*number].source = source;
        spec.files.inputs[*number].name =
            if unnamed { name? } else { spec.files.inputs[*number].name.clone() };
    }
    swept_inputs::name_staged_files(spec, &named_by_us);
    swept_inputs::drop_origins(spec);
    software::resolve(spec, context, uploads).await
}
