//! Turns the sources of a sweep into axes, and into the inputs that stage their files.

use super::context::Context;
use super::draft::Draft;
use super::linking;
use super::options::{JobOptions, Sweep};
use super::sources::{FileValue, Source, Values, is_used};
use super::swept_inputs::ORIGIN;
use super::uploads::Uploads;
use crate::Axis;
use crate::error::{ErrorContext, Result};
use space_model::invalid;
use space_model::spec::{Bindings, Input, mentions};
use std::collections::HashMap;
use std::path::PathBuf;

/// The axes that the options give, and the inputs that stage their files.
#[derive(Clone, Default)]
pub struct SweepAxes {
    axes: Vec<Axis>,
    inputs: Vec<Input>,
    /// The names of the values that are pieces of a file.
    pieces: Vec<String>,
}

impl SweepAxes {
    pub async fn new(
        mut sources: Vec<Source>,
        options: &JobOptions,
        drafts: &[Draft],
        context: &Context,
        uploads: &mut Uploads,
    ) -> Result<Self> {
        if options.sweeps.link {
            linking::check(&mut sources, options.sweeps.null, context)?;
        }
        sources.iter().for_each(|source| warn_if_unused(source, sources.len() == 1, drafts, context));
        if options.each.cwd.is_none() {
            keep_files_apart(&mut sources);
        }
        let mut swept = Self::default();
        for Source { option, name, values, .. } in sources {
            match (values, &options.each.cwd) {
                (Values::Plain(axis), _) => swept.axes.push(axis),
                (Values::Files(files), Some(cwd)) => swept.axes.push(in_place(name, files, cwd, context)?),
                (Values::Files(files), None) => swept.stage(option, name, files, context, uploads).await?,
            }
        }
        if options.sweeps.link && swept.axes.len() > 1 {
            swept.axes = vec![linking::join(&swept.axes)];
        }
        Ok(swept)
    }

    pub fn add_to(self, draft: &mut Draft) -> Result<()> {
        draft.has_own_values &= self.axes.is_empty();
        let spec = &mut draft.spec;
        let unnamed: Vec<_> = self.pieces.iter().filter(|name| !names_file(spec, name)).collect();
        match unnamed[..] {
            [] => {}
            [name] => _ = spec.command.stdin.get_or_insert_with(|| format!("{{{name}}}")),
            [one, other, ..] => invalid!(
                "only one piece can be a job's standard input; write {{{one}}} or {{{other}}} where its file belongs"
            ),
        }
        spec.sweep.splice(..0, self.axes);
        spec.files.inputs.extend(self.inputs);
        let named = |wanted: &str| spec.sweep.iter().flat_map(|axis| &axis.names).any(|name| name == wanted);
        if named("2") && named("1") && spec.texts().any(|text| mentions(text, "")) {
            invalid!(
                "several sources give {{}} its value; call them {{1}}, {{2}} and so on, in the order typed"
            );
        }
        Ok(())
    }

    /// Adds an axis with one value per file. Each job gets its file staged in, with the value as its name.
    async fn stage(
        &mut self,
        option: Sweep,
        name: String,
        files: Vec<FileValue>,
        context: &Context,
        uploads: &mut Uploads,
    ) -> Result<()> {
        let source = format!("#file{name}");
        let has_origins = !option.splits() && files.iter().any(FileValue::is_moved);
        let mut cells = Vec::with_capacity(2 * files.len());
        for file in files {
            // A program would take a leading dash for an option.
            let value =
                if file.name.starts_with('-') { format!("./{}", file.name) } else { file.name.clone() };
            let origin = has_origins
                .then(|| if file.is_moved() { file.path.to_string_lossy().into() } else { value.clone() });
            cells.extend(
                [value, uploads.add_one_of_many(&file.path, context).await?].into_iter().chain(origin),
            );
        }
        self.inputs.push(Input::new(format!("{{{name}}}"), format!("{{{source}}}")));
        let origin = has_origins.then(|| format!("{ORIGIN}{name}"));
        self.axes.push(Axis::table([name.clone(), source].into_iter().chain(origin).collect(), cells));
        self.pieces.extend(option.splits().then_some(name));
        Ok(())
    }
}

/// The paths of files that are not copied. If the jobs run in another folder, they must be absolute.
fn in_place(name: String, files: Vec<FileValue>, cwd: &str, context: &Context) -> Result<Axis> {
    let here = context.real_folder().within("the current folder")?;
    let is_here = context.locate(cwd).canonicalize().is_ok_and(|cwd| cwd == here);
    let start = if is_here { PathBuf::new() } else { here };
    Ok(Axis::list(name, files.iter().map(|file| start.join(&file.path).to_string_lossy().into_owned())))
}

/// If two sources would give different files one name, as `../before/a.fq` and `../after/a.fq`, their files go into folders
/// named after their placeholders: `1/a.fq` and `2/a.fq`. A file that keeps its own path stays.
fn keep_files_apart(sources: &mut [Source]) {
    let collide = |one: &Source, other: &Source| {
        // Two equal options give equal pieces, though in different temporary files.
        if other.files().is_empty() || (one.option, &one.text) == (other.option, &other.text) {
            return false;
        }
        let paths: HashMap<_, _> = one.files().iter().map(|file| (&file.name, &file.path)).collect();
        other.files().iter().any(|file| paths.get(&file.name).is_some_and(|path| **path != file.path))
    };
    let collides: Vec<bool> =
        sources.iter().map(|one| sources.iter().any(|other| collide(one, other))).collect();
    for (source, _) in sources.iter_mut().zip(collides).filter(|(_, collides)| *collides) {
        let Values::Files(files) = &mut source.values else { continue };
        for file in files.iter_mut().filter(|file| file.is_moved()) {
            file.name = format!("{}/{}", source.name, file.name);
        }
    }
}

fn warn_if_unused(source: &Source, is_only: bool, drafts: &[Draft], context: &Context) {
    let names = match &source.values {
        _ if source.option == Sweep::Range || source.option.splits() => return,
        Values::Plain(axis) => &axis.names[..],
        Values::Files(_) => std::slice::from_ref(&source.name),
    };
    if !(is_only && names.len() == 1 && is_used("", drafts) || names.iter().any(|name| is_used(name, drafts)))
    {
        let placeholders: Vec<String> = names.iter().map(|name| format!("{{{name}}}")).collect();
        context.warn(format_args!(
            "the values of {} are not used; write {} where they belong",
            source.option,
            placeholders.join(" or ")
        ));
    }
}

/// Whether the job uses the file's full name through a placeholder. A part such as `{/.}`, or a derived name such as `{}.out`,
/// does not count.
fn names_file(spec: &crate::JobSpec, name: &str) -> bool {
    let file = "\0.\0";
    let bindings = Bindings::new(0, vec![(name.into(), file.into()), ("\0".into(), String::new())]);
    let texts = spec.command.arguments.iter().chain(&spec.command.setup).chain(spec.command.env.values());
    let ends_name = |rest: &str| !rest.starts_with(|c: char| c.is_alphanumeric() || "._-".contains(c));
    texts
        .chain(&spec.command.executable)
        .chain(&spec.command.stdin)
        .any(|text| bindings.fill(text).split(file).skip(1).any(ends_name))
}
