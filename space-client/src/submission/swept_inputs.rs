//! Resolves inputs whose paths contain placeholders and so differ from job to job, as with a sample sheet.

use super::context::Context;
use super::draft::UnresolvedInput;
use super::input_source::{source, staged_name};
use super::uploads::Uploads;
use crate::{Axis, JobSpec, Result};
use space_model::invalid;
use space_model::spec::{Bindings, Values, braced, locate, scheme};
use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::path::Path;

/// The maximum number of value combinations of the axes that one input's placeholders span.
const MAX_ROWS: u64 = 5_000_000;

/// The start of the name of a column that holds the paths here of `--each-file`'s files. The value's own name follows.
pub const ORIGIN: &str = "#origin";

/// Removes the [`ORIGIN`] columns, which mean nothing on another machine.
pub fn drop_origins(spec: &mut JobSpec) {
    for axis in spec.sweep.iter_mut().filter(|axis| axis.names.iter().any(|name| name.starts_with(ORIGIN))) {
        let Values::List(cells) = &mut axis.values else { continue };
        let mut names = axis.names.iter().cycle();
        cells.retain(|_| names.next().is_some_and(|name| !name.starts_with(ORIGIN)));
        axis.names.retain(|name| !name.starts_with(ORIGIN));
    }
}

/// The range of axes from the first to the last that `text` refers to. An escaped placeholder counts too.
pub fn mentioned_axes(sweep: &[Axis], text: &str) -> Option<Range<usize>> {
    let dummy = Axis::dummy_value(sweep);
    let mentioned = |axis: &Axis| {
        let marks = axis.names.iter().map(|name| (name.clone(), "\0".into()));
        Bindings::new(0, marks.chain(dummy.clone()).collect()).fill(text) != text
    };
    Some(sweep.iter().position(mentioned)?..sweep.iter().rposition(mentioned)? + 1)
}

/// Whether an empty cell stands where the file's name belongs, as in `{r2}`, `raw/{r2}` and `{r2}.bai`.
fn names_no_file(text: &str, row: &[(String, String)], path: &str, context: &Context) -> bool {
    if !row.iter().any(|(_, value)| value.is_empty()) {
        return false;
    }
    let mark =
        |(name, value): &(String, String)| (name.clone(), if value.is_empty() { "\0" } else { value }.into());
    let marked = Bindings::new(0, row.iter().map(mark).collect()).fill(text);
    let last = marked.rsplit('/').next().unwrap_or_default();
    last == "\0" || last.starts_with('\0') && !path.contains("://") && !context.locate(path).exists()
}

/// Resolves a path such as `{}.bai`, which starts with a file of `--each-file`, against that file's real location. The sweep
/// value itself is only the file's name in the job's folder.
fn beside_origin(text: &str, index: u64, row: &[(String, String)]) -> Option<String> {
    let (_, first) = braced(text).next().filter(|(at, _)| *at == 0)?;
    let origin = |(name, value): &(String, String)| {
        let origin = row.iter().find(|(column, _)| column.strip_prefix(ORIGIN) == Some(name));
        (name.clone(), origin.map_or(value, |(_, path)| path).clone())
    };
    row.iter().find(|(column, _)| column.starts_with(ORIGIN))?;
    let start = Bindings::new(index, row.iter().map(origin).collect()).lookup(first)?.into_owned();
    Some(start + &Bindings::new(index, row.to_vec()).fill(&text[first.len() + 2..]))
}

/// Resolves an input for each row of the axes that it depends on, and merges those axes into one table. The source becomes a
/// hidden column of it, and so does the name unless the user gave one.
pub async fn resolve(
    spec: &mut JobSpec,
    (number, wanted): (usize, &UnresolvedInput),
    span: Range<usize>,
    first_index: u64,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<()> {
    let (beside, unnamed) = (wanted.beside.as_deref(), spec.files.inputs[number].name.is_empty());
    let axes: Vec<Axis> = spec.sweep.drain(span.clone()).collect();
    let rows: u64 = axes.iter().map(Axis::len).product();
    if rows > MAX_ROWS {
        invalid!("the input {} names {rows} files, and the limit is {MAX_ROWS}", wanted.text);
    }
    let mut names: Vec<String> = axes.iter().flat_map(|axis| axis.names.clone()).collect();
    let (mut cells, mut schemes) = (Vec::new(), BTreeSet::new());
    for position in 0..rows {
        let row = axes.iter().zip(locate(&axes, position)).flat_map(|(axis, row)| axis.listed_row(row));
        let row: Vec<_> = names.iter().cloned().zip(row).collect();
        let text = Bindings::new(first_index + position, row.clone()).fill_uri(&wanted.text);
        let (source, name) = match beside_origin(&wanted.text, first_index + position, &row) {
            _ if names_no_file(&wanted.text, &row, &text, context) => (String::new(), Ok(String::new())),
            Some(path) if path != text => (
                source(&path, None, true, context, uploads).await?.0,
                staged_name(text.as_ref(), text.as_ref()),
            ),
            _ => source(&text, beside, true, context, uploads).await?,
        };
        schemes.extend(scheme(&source));
        let values = row.into_iter().map(|(_, value)| value);
        cells.extend(values.chain([source]).chain(unnamed.then_some(name).transpose()?));
    }
    let input = &mut spec.files.inputs[number];
    names.push(format!("#source{number}"));
    input.source = format!("{{#source{number}}}");
    if unnamed {
        names.push(format!("#name{number}"));
        input.name = format!("{{#name{number}}}");
    }
    spec.requires.schemes.extend(schemes);
    spec.sweep.insert(span.start, Axis::table(names, cells));
    Ok(())
}

/// An input whose path starts with a table cell. `cell` and `name` are column numbers in its axis.
struct FromCell {
    cell: usize,
    /// The column with the file's name in the job's folder.
    name: usize,
    /// The cell is the whole path.
    is_whole: bool,
}

impl FromCell {
    fn find(names: &[String], number: usize, text: &str) -> Option<Self> {
        let name = names.iter().position(|name| *name == format!("#name{number}"))?;
        let (_, placeholder) = braced(text).next().filter(|(at, _)| *at == 0)?;
        let columns = names.iter().cloned().zip((0..).map(|column: usize| column.to_string()));
        let cell = Bindings::new(0, columns.collect()).get(placeholder)?.parse().ok()?;
        Some(Self { cell, name, is_whole: text.len() == placeholder.len() + 2 })
    }

    /// Whether the staged name differs from the path in the cell, as it does for a file outside the submitting folder.
    fn has_moved(&self, row: &[String]) -> bool {
        let (cell, name) = (row[self.cell].trim_start_matches("./"), &row[self.name]);
        !name.is_empty() && Path::new(cell) != Path::new(name) && (self.is_whole || !name.starts_with(cell))
    }
}

/// The first component of a name, which is its top-level entry in the job's folder.
fn top(name: &str) -> String {
    name.trim_start_matches("./").split('/').next().unwrap_or_default().into()
}

fn name_columns(axis: &Axis) -> impl Iterator<Item = usize> {
    (0..axis.names.len()).filter(|column| {
        // The value of --each-file is a staged name too. Its column comes just before its hidden `#file` column.
        axis.names[*column].starts_with("#name")
            || axis.names.get(column + 1).is_some_and(|next| next.starts_with("#file"))
    })
}

/// The top-level names that inputs use, except those from the axis at `position`.
fn taken_by_others(spec: &JobSpec, position: usize) -> HashSet<String> {
    let mut taken: HashSet<String> = spec.files.inputs.iter().map(|input| top(&input.name)).collect();
    for (_, axis) in spec.sweep.iter().enumerate().filter(|(other, _)| *other != position) {
        let Values::List(cells) = &axis.values else { continue };
        for column in name_columns(axis) {
            taken.extend(cells.iter().skip(column).step_by(axis.names.len()).map(|name| top(name)));
        }
    }
    taken
}

/// With `--input {reads}`, makes `{reads}` the name of the staged file: `../raw/a.fq` becomes `a.fq`. If another
/// input has that name, it becomes `reads/a.fq`. `inputs` are the numbers and paths of those without a given name.
pub fn name_staged_files(spec: &mut JobSpec, inputs: &[(usize, &str)]) {
    for position in 0..spec.sweep.len() {
        let axis = &spec.sweep[position];
        let files: Vec<_> =
            inputs.iter().filter_map(|(number, text)| FromCell::find(&axis.names, *number, text)).collect();
        if files.is_empty() {
            continue;
        }
        let (others, columns) = (taken_by_others(spec, position), Vec::from_iter(name_columns(axis)));
        let Axis { names, values: Values::List(cells), .. } = &mut spec.sweep[position] else { continue };
        for row in cells.chunks_mut(names.len()) {
            let moved: Vec<_> = files.iter().filter(|file| file.has_moved(row)).collect();
            let kept = columns.iter().filter(|column| moved.iter().all(|file| file.name != **column));
            let mut taken: HashSet<String> = kept.map(|column| top(&row[*column])).collect();
            let mut collides = |file: &FromCell| {
                let name = top(&row[file.name]);
                others.contains(&name) || !taken.insert(name)
            };
            // An index such as `{reads}.bai` goes into the same folder as its file.
            let crowded: Vec<usize> =
                moved.iter().filter(|file| collides(file)).map(|file| file.cell).collect();
            for file in &moved {
                if crowded.contains(&file.cell) {
                    let folder = names[file.cell].replace(|c: char| !c.is_alphanumeric(), "_");
                    row[file.name] =
                        format!("{}/{}", if folder.is_empty() { "input" } else { &folder }, row[file.name]);
                }
                if file.is_whole {
                    // A program would take a leading dash for an option.
                    let start = if row[file.name].starts_with('-') { "./" } else { "" };
                    row[file.cell] = format!("{start}{}", row[file.name]);
                }
            }
        }
    }
}
