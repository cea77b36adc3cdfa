//! Reads the values of the sweep options, and turns them into axes.

use super::context::{Context, input_name};
use super::draft::{Draft, Origins};
use super::input_source::staged_name;
use super::inputs::expand;
use super::options::{JobOptions, Sweep};
use super::patterns::{is_hidden, sorted_entries};
use super::reading::is_workbook;
use super::split::{self, Records};
use super::uploads::Uploads;
use super::{braces, table, workbook};
use crate::Axis;
use crate::error::{ErrorContext, Result};
use space_model::spec::{Bindings, Input, mentions};
use space_model::{invalid, text};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The axes that the options give, and the inputs that stage their files.
#[derive(Clone, Default)]
pub struct SweepAxes {
    axes: Vec<Axis>,
    inputs: Vec<Input>,
    /// The names of the values that are pieces of a file.
    pieces: Vec<String>,
    origins: Arc<Origins>,
}

impl SweepAxes {
    pub fn add_to(self, draft: &mut Draft) -> Result<()> {
        draft.has_own_values &= self.axes.is_empty();
        draft.origins = self.origins;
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
        let named = |name: &str| spec.sweep.iter().any(|axis| axis.names[0] == name);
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
        name: &str,
        files: Vec<(String, PathBuf)>,
        context: &Context,
        uploads: &mut Uploads,
    ) -> Result<()> {
        let source = format!("#file{name}");
        let mut cells = Vec::with_capacity(2 * files.len());
        for (value, path) in files {
            // A program would take a leading dash for an option.
            let value = if value.starts_with('-') { format!("./{value}") } else { value };
            cells.extend([value, uploads.add_one_of_many(&path, context).await?]);
        }
        self.inputs.push(Input::new(format!("{{{name}}}"), format!("{{{source}}}")));
        self.axes.push(Axis::table(vec![name.into(), source], cells));
        Ok(())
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

/// The rows of `FILE`, or of `WORKBOOK:SHEET`.
fn table_in(
    option: &str,
    encoding: Option<&str>,
    is_column: &dyn Fn(&str) -> bool,
    context: &Context,
) -> Result<Axis> {
    let with_sheet = option
        .rsplit_once(':')
        .filter(|(file, _)| !context.locate(option).exists() && context.locate(file).is_file());
    let (path, sheet) =
        with_sheet.map_or((Path::new(option), None), |(file, sheet)| (Path::new(file), Some(sheet)));
    let bytes = context.read_table(path, table::HEADER_ROWS, encoding)?;
    let note = |warning| context.warn(format_args!("{}: {warning}", input_name(path)));
    let table = match sheet {
        _ if is_workbook(&bytes) => workbook::read(&bytes, sheet, is_column, &note),
        Some(sheet) => invalid!("{} is not a workbook, so it has no sheet {sheet}", input_name(path)),
        None => text::decode_list(&bytes, encoding).and_then(|text| table::read(&text, is_column, &note)),
    };
    table.within(input_name(path))
}

pub async fn read(
    options: &JobOptions,
    drafts: &[Draft],
    context: &Context,
    uploads: &mut Uploads,
) -> Result<SweepAxes> {
    let is_named = |option: &Sweep| matches!(option, Sweep::Param | Sweep::Table);
    let several = options.sweeps.0.iter().filter(|(option, _)| !is_named(option)).count() > 1;
    let used = |name: &str| drafts.iter().flat_map(Draft::texts).any(|text| mentions(text, name));
    let (encoding, params) =
        (options.encoding.as_deref(), options.sweeps.0.iter().filter(|(option, _)| *option == Sweep::Param));
    let params: Vec<&str> = params.filter_map(|(_, value)| value.split('=').next()).collect();
    let (mut swept, mut unnamed) = (SweepAxes::default(), 0);
    for (option, value) in &options.sweeps.0 {
        unnamed += usize::from(!is_named(option));
        let name = if several { unnamed.to_string() } else { String::new() };
        let path = Path::new(value);
        match *option {
            Sweep::Range => {
                swept.axes.push(Axis::range(name, value.parse::<crate::Range>().within("--range")?))
            }
            Sweep::EachLine => {
                let bytes = context.read_list(path, encoding)?;
                let text = text::decode_list(&bytes, encoding).within(input_name(path))?;
                swept.axes.push(Axis::list(name, text::lines(&text).map(|(_, line)| line)));
            }
            Sweep::Param => match value
                .split_once('=')
                .filter(|(name, _)| !name.trim().is_empty() && !name.starts_with('#'))
            {
                Some((name, values)) => swept.axes.push(Axis::list(name.trim(), values.split(','))),
                None => invalid!("--param needs a name and values, as in --param seed=1,2,3"),
            },
            Sweep::Table => {
                let is_column =
                    |name: &str| used(name) && !params.iter().any(|param| param.eq_ignore_ascii_case(name));
                let table = table_in(value, encoding, &is_column, context)?;
                // The command must use a column by name. Otherwise the first row might be data, and its job would be lost.
                let is_position =
                    |name: &str| name.parse().is_ok_and(|number: usize| number <= table.names.len());
                if !table.names.iter().any(|name| is_column(name) && !is_position(name))
                    && drafts.iter().any(|draft| braces::first_placeholder(draft).is_some())
                {
                    invalid!(
                        "{}: the command names no column; the header gives {}. A table needs a header row, and commas, semicolons, tabs or bars between its cells; for a plain list, use --each-line",
                        input_name(path),
                        braces::listed(&table.names)
                    );
                }
                swept.axes.push(table);
            }
            Sweep::EachFile if let Some(cwd) = &options.each.cwd => {
                // If the jobs run in another folder, the paths must be absolute.
                let here = context.real_folder().within("the current folder")?;
                let start = if context.locate(cwd).canonicalize().is_ok_and(|cwd| cwd == here) {
                    PathBuf::new()
                } else {
                    here
                };
                let paths = each_file(value, context)?.into_iter().map(|(_, path)| start.join(path));
                swept.axes.push(Axis::list(name, paths.map(|path| path.to_string_lossy().into_owned())));
            }
            Sweep::EachFile => {
                let files = each_file(value, context)?;
                let moved = files
                    .iter()
                    .filter(|(value, path)| !Path::new(".").join(path).eq(&Path::new(".").join(value)));
                let origins =
                    moved.map(|(value, path)| ((name.clone(), value.clone()), path.to_string_lossy().into()));
                Arc::make_mut(&mut swept.origins).extend(origins);
                swept.stage(&name, files, context, uploads).await?
            }
            Sweep::SplitFasta | Sweep::SplitLines if options.each.cwd.is_some() => {
                invalid!(
                    "{option} copies its pieces to the jobs, but with --cwd no file is copied; leave one out"
                )
            }
            Sweep::SplitFasta | Sweep::SplitLines => {
                let pieces = split::split(
                    value,
                    if *option == Sweep::SplitFasta { Records::Fasta } else { Records::Lines },
                    &uploads.scratch()?,
                    context,
                )?;
                swept.stage(&name, pieces, context, uploads).await?;
                swept.pieces.push(name);
            }
        }
        if swept.axes.last().is_some_and(Axis::is_empty) {
            let lack = match *option {
                Sweep::Table => "no row below its header",
                Sweep::EachFile => "no file",
                Sweep::SplitFasta => "no sequence",
                _ => "no line",
            };
            invalid!("{option} {value} has {lack}, so there is no job to submit");
        }
        let lone = options.sweeps.0.len() == 1 && swept.axes[0].names.len() == 1;
        if let Some(axis) = swept.axes.last().filter(|_| {
            matches!(*option, Sweep::EachLine | Sweep::EachFile | Sweep::Param | Sweep::Table)
                && !(lone && used(""))
        }) && !axis.names.iter().any(|name| used(name))
        {
            let visible = axis.names.iter().filter(|name| !name.starts_with('#'));
            let placeholders: Vec<String> = visible.map(|name| format!("{{{name}}}")).collect();
            context.warn(format_args!(
                "the values of {option} are not used; write {} where they belong",
                placeholders.join(" or ")
            ));
        }
    }
    Ok(swept)
}

/// The names and paths of the files that a pattern matches, or of those in a folder.
fn each_file(pattern: &str, context: &Context) -> Result<Vec<(String, PathBuf)>> {
    if !context.locate(pattern).is_dir() {
        return expand(pattern, context);
    }
    let entries = sorted_entries(pattern.as_ref(), context)?.into_iter().filter(|path| !is_hidden(path));
    entries.map(|path| Ok((staged_name(&path, pattern.as_ref())?, path))).collect()
}
