//! Reads the values of each sweep option. No file is hashed yet, so a mistake in a later option is reported quickly.

use super::context::{Context, input_name};
use super::draft::Draft;
use super::options::{JobOptions, Sweep};
use super::reading::is_workbook;
use super::split::{Split, Summary};
use super::uploads::Uploads;
use super::{braces, lists, ranges, table, workbook};
use crate::Axis;
use crate::error::{ErrorContext, Result};
use space_model::spec::mentions;
use space_model::{invalid, text};
use std::fmt;
use std::path::{Path, PathBuf};

/// A file that one job gets.
pub struct FileValue {
    /// Its name in the job's folder.
    pub name: String,
    pub path: PathBuf,
}

impl FileValue {
    /// Whether its name differs from the path that leads to it here.
    pub fn is_moved(&self) -> bool {
        Path::new(".").join(&self.path) != Path::new(".").join(&self.name)
    }
}

pub enum Values {
    Plain(Axis),
    Files(Vec<FileValue>),
}

/// One sweep option and its values.
pub struct Source {
    pub option: Sweep,
    /// What follows the option.
    pub text: String,
    /// The name of its placeholder, unless its values have names of their own.
    pub name: String,
    pub values: Values,
    pub summary: Option<Summary>,
    /// For a linked `--each-line`, the line that each value is in.
    pub places: Vec<usize>,
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.option, text::excerpt(&self.text))
    }
}

impl Source {
    pub fn len(&self) -> u64 {
        match &self.values {
            Values::Plain(axis) => axis.len(),
            Values::Files(files) => files.len() as u64,
        }
    }

    pub fn files(&self) -> &[FileValue] {
        if let Values::Files(files) = &self.values { files } else { &[] }
    }

    pub fn check_has_values(&self, options: &JobOptions) -> Result<()> {
        let lack = match self.option {
            _ if self.len() > 0 => return Ok(()),
            Sweep::Table => "no row below its header",
            Sweep::EachFile => "no file",
            Sweep::SplitFasta => "no sequence",
            Sweep::SplitFastq => "no read",
            Sweep::SplitLines if options.sweeps.header > Some(0) => "no line below its header",
            Sweep::EachLine if options.sweeps.null => "no value",
            _ => "no line",
        };
        invalid!("{} {} has {lack}, so there is no job to submit", self.option, self.text)
    }
}

/// Whether any of the drafts has a placeholder for the value with this name.
pub fn is_used(name: &str, drafts: &[Draft]) -> bool {
    drafts.iter().flat_map(Draft::texts).any(|text| mentions(text, name))
}

/// Refuses options that would have no effect, or that contradict each other.
pub fn check_options(options: &JobOptions, drafts: &[Draft], context: &Context) -> Result<()> {
    let (sweeps, given) = (&options.sweeps, || options.sweeps.sources.iter());
    let is_list = |(option, text): &(Sweep, String)| {
        *option == Sweep::EachLine || *option == Sweep::EachFile && lists::is_list_of_paths(text, context)
    };
    if sweeps.null && !given().any(is_list) {
        invalid!(
            "--null is for the values of --each-line and --each-file -; give one of those, or leave it out"
        );
    } else if sweeps.header.is_some() && !given().any(|(option, _)| *option == Sweep::SplitLines) {
        invalid!("--header is for the pieces of --split-lines; give that, or leave it out");
    } else if sweeps.link && sweeps.is_empty() {
        invalid!("--link pairs the values of sweep options, such as --each-file; give two, or leave it out");
    } else if sweeps.link && drafts.iter().any(|draft| !draft.spec.sweep.is_empty()) {
        invalid!(
            "--link cannot pair the values of a JSDL file's own sweep; give them as options, or leave it out"
        );
    } else if let Some((option, _)) =
        given().find(|(option, _)| option.splits() && options.each.cwd.is_some())
    {
        invalid!("{option} copies its pieces to the jobs, but with --cwd no file is copied; leave one out");
    }
    Ok(())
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

fn read_table(option: &str, options: &JobOptions, drafts: &[Draft], context: &Context) -> Result<Axis> {
    let params = options.sweeps.sources.iter().filter(|(option, _)| *option == Sweep::Param);
    let params: Vec<&str> = params.filter_map(|(_, value)| value.split('=').next()).collect();
    let is_column =
        |name: &str| is_used(name, drafts) && !params.iter().any(|param| param.eq_ignore_ascii_case(name));
    let table = table_in(option, options.encoding.as_deref(), &is_column, context)?;
    // The command must use a column by name. Otherwise the first row might be data, and its job would be lost.
    let is_position = |name: &str| name.parse().is_ok_and(|number: usize| number <= table.names.len());
    if !table.names.iter().any(|name| is_column(name) && !is_position(name))
        && drafts.iter().any(|draft| braces::first_placeholder(draft).is_some())
    {
        invalid!(
            "{}: the command names no column; the header gives {}. A table needs a header row, and commas, semicolons, tabs or bars between its cells; for a plain list, use --each-line",
            input_name(option.as_ref()),
            braces::listed(&table.names)
        );
    }
    Ok(table)
}

fn read_param(text: &str) -> Result<Axis> {
    match text.split_once('=').filter(|(name, _)| !name.trim().is_empty() && !name.starts_with('#')) {
        Some((name, values)) => Ok(Axis::list(name.trim(), values.split(','))),
        None => invalid!("--param needs a name and values, as in --param seed=1,2,3"),
    }
}

fn read_range(name: &str, text: &str, context: &Context) -> Result<Axis> {
    let axis = ranges::read(name, text).within("--range")?;
    if text.parse::<u64>().is_ok_and(|number| number > 1) {
        context.warn(format_args!("--range {text} is that one number; for {text} jobs, write 1-{text}"));
    }
    Ok(axis)
}

/// Reads all sources, in the order given.
pub fn read(
    options: &JobOptions,
    drafts: &[Draft],
    context: &Context,
    uploads: &mut Uploads,
) -> Result<Vec<Source>> {
    check_options(options, drafts, context)?;
    let is_named = |option: Sweep| matches!(option, Sweep::Param | Sweep::Table);
    let several = options.sweeps.sources.iter().filter(|(option, _)| !is_named(*option)).count() > 1;
    let (mut sources, mut unnamed) = (Vec::new(), 0);
    for (option, text) in options.sweeps.sources.iter().cloned() {
        unnamed += usize::from(!is_named(option));
        let (name, mut summary) = (if several { unnamed.to_string() } else { String::new() }, None);
        let mut places = Vec::new();
        let values = match option {
            Sweep::Range => Values::Plain(read_range(&name, &text, context)?),
            Sweep::Param => Values::Plain(read_param(&text)?),
            Sweep::Table => Values::Plain(read_table(&text, options, drafts, context)?),
            Sweep::EachLine => {
                let mut lines = Vec::new();
                lists::each_value(text.as_ref(), options, context, |place, line| {
                    lines.push(line.to_owned());
                    places.extend(options.sweeps.link.then_some(place));
                })?;
                Values::Plain(Axis::list(&name, lines))
            }
            Sweep::EachFile => Values::Files(lists::each_file(&text, options, context)?),
            Sweep::SplitFasta | Sweep::SplitFastq | Sweep::SplitLines => {
                let split = Split::parse(option, &text, &options.sweeps)?;
                let (pieces, whole) = split.whole(&uploads.scratch()?, options.sweeps.link, context)?;
                summary = Some(whole);
                Values::Files(pieces)
            }
        };
        let source = Source { option, text, name, values, summary, places };
        source.check_has_values(options)?;
        sources.push(source);
    }
    Ok(sources)
}
