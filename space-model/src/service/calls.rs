//! Makes descriptions from the arguments of calls, checks the calls of a sweep, and finds a job's arguments again.

use super::{Field, Service, Type, complete, split_argument};
use crate::spec::{Axis, Bindings, Input, JobSpec, Source, Values, braced, locate, scheme};
use crate::text::excerpt;
use crate::{Invalid, invalid};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeSet;

/// The arguments of one call, or its answer.
pub type Arguments = serde_json::Map<String, Value>;

/// One argument is checked for at most this many combinations of ranges, and the last. The taker checks the others.
const CHECKED: u64 = 10_000;
/// A long text is checked for fewer, so that all of them together have about this many bytes.
const CHECKED_BYTES: u64 = 1 << 28;

/// The value of an argument of the type `file`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileArgument {
    /// The file's name as the program sees it.
    pub name: String,
    pub source: String,
}

impl FileArgument {
    /// Reads the object, or a bare source, whose last part is then the name if it has one.
    pub fn of(value: &Value) -> Result<Self, Invalid> {
        let Some(source) = value.as_str() else {
            return Self::deserialize(value).map_err(|_| {
                Invalid(format!(
                    "{} is neither a file's source nor an object with name and source",
                    excerpt(&value.to_string())
                ))
            });
        };
        let is_named = source.contains('/') && !source.starts_with("data:")
            || source.starts_with("data:") && !source.contains(',');
        let path = source.split(['?', '#']).next().filter(|_| is_named).unwrap_or_default();
        let name = path.trim_end_matches('/').rsplit(['/', ':']).next().unwrap_or_default();
        Ok(Self { name: name.into(), source: source.into() })
    }
}

impl From<FileArgument> for Value {
    fn from(FileArgument { name, source }: FileArgument) -> Self {
        serde_json::json!({ "name": name, "source": source })
    }
}

fn items(value: &mut Value) -> &mut [Value] {
    match value {
        Value::Array(items) => items,
        value => std::slice::from_mut(value),
    }
}

impl Field {
    /// Where a file of this argument goes in the job's folder. `position` counts the items of a list from 1.
    #[doc(hidden)]
    pub fn place(&self, position: usize, file: &str) -> String {
        let last =
            file.trim_end_matches('/').rsplit('/').next().filter(|last| !matches!(*last, "" | "." | ".."));
        let (folder, last) = (&self.name, last.unwrap_or(&self.name));
        if self.list { format!("{folder}/{position}/{last}") } else { format!("{folder}/{last}") }
    }

    /// The files that a value of this field names. An empty text stands for no file.
    #[doc(hidden)]
    pub fn files<'a>(&self, value: &'a mut Value) -> impl Iterator<Item = &'a mut Value> + use<'a> {
        let is_file = self.kind == Type::File;
        items(value).iter_mut().filter(move |item| is_file && *item != "")
    }
}

impl Service {
    /// The values among these arguments that are files, each with its argument's name.
    #[doc(hidden)]
    pub fn files<'a>(&'a self, arguments: &'a mut Arguments) -> Vec<(&'a str, &'a mut Value)> {
        let known = arguments
            .iter_mut()
            .filter_map(|(name, value)| Some((self.inputs.iter().find(|field| field.name == *name)?, value)));
        known.flat_map(|(field, value)| field.files(value).map(|file| (&*field.name, file))).collect()
    }

    /// Checks one call. Returns the text of each input in their order, and after those the name and source of each file.
    #[doc(hidden)]
    pub fn cells(&self, mut arguments: Arguments) -> Result<Vec<String>, Invalid> {
        let mut files = Vec::new();
        arguments.retain(|_, value| !value.is_null());
        for field in &self.inputs {
            let within = |error: Invalid| error.within(format_args!("the argument {}", field.name));
            let values = arguments.get_mut(&field.name).into_iter().flat_map(|value| field.files(value));
            for (value, position) in values.zip(1..) {
                let file = FileArgument::of(value).map_err(within)?;
                file.source.parse::<Source>().map_err(within)?;
                let place = field.place(position, &file.name);
                *value = place.as_str().into();
                files.extend([place, file.source]);
            }
        }
        let checked = complete((&self.inputs, "argument"), arguments, Field::check)?;
        let cells: Vec<_> = self.inputs.iter().map(|field| Field::text_of(&checked[&field.name])).collect();
        for (field, cell) in self.inputs.iter().zip(&cells) {
            crate::spec::check_values(std::slice::from_ref(cell))
                .map_err(|error| error.within(format_args!("the argument {}", field.name)))?;
        }
        Ok([cells, files].concat())
    }

    /// Describes calls, given the [`Self::cells`] of each. All arguments are a sweep's values, so none is taken for a placeholder.
    #[doc(hidden)]
    pub fn describe(&self, calls: Vec<Vec<String>>, settings: &JobSpec) -> Vec<JobSpec> {
        let mut specs: Vec<JobSpec> = Vec::new();
        for cells in calls {
            let is_alike = |axis: &&mut Axis| axis.names.len() == cells.len();
            if specs.last_mut().and_then(|spec| spec.sweep.last_mut()).filter(is_alike).is_none() {
                specs.push(self.without_rows((cells.len() - self.inputs.len()) / 2, settings));
            }
            let Some(spec) = specs.last_mut() else { continue };
            for scheme in
                cells[self.inputs.len()..].iter().skip(1).step_by(2).filter_map(|source| scheme(source))
            {
                if !spec.requires.schemes.contains(&scheme) {
                    spec.requires.schemes.push(scheme);
                }
            }
            if let Some(Axis { values: Values::List(all), .. }) = spec.sweep.last_mut() {
                all.extend(cells);
            }
        }
        specs
    }

    fn without_rows(&self, files: usize, settings: &JobSpec) -> JobSpec {
        let mut spec = settings.clone();
        self.assign(&mut spec);
        let mut names: Vec<_> = self.inputs.iter().map(|field| field.name.clone()).collect();
        spec.command.arguments = names.iter().map(|name| format!("{name}={{{name}}}")).collect();
        for number in 0..files {
            spec.files.inputs.push(Input::new(format!("{{#name{number}}}"), format!("{{#source{number}}}")));
            names.extend([format!("#name{number}"), format!("#source{number}")]);
        }
        spec.sweep = Vec::from_iter((!names.is_empty()).then(|| Axis::table(names, Vec::new())));
        spec
    }

    /// Checks the arguments of all calls of a description. Each is checked only against the sources that it has placeholders of.
    #[doc(hidden)]
    pub fn check_calls(&self, spec: &JobSpec, has_later_values: bool) -> Result<(), Invalid> {
        spec.check_service_call()?;
        let is_final =
            |text: &str| spec.sweep.is_empty() && !has_later_values || braced(text).next().is_none();
        self.read_some(&spec.command.arguments, is_final)?;
        for word in spec.command.arguments.iter().filter(|_| !spec.sweep.is_empty()) {
            let (name, text) = split_argument(word)?;
            let field = self.input(name)?;
            if is_final(text) || field.kind == Type::String && field.choices.is_empty() && !field.list {
                continue;
            }
            let is_whole = braced(text).next().is_some_and(|(_, name)| name.len() + 2 == text.len());
            if field.kind == Type::String && field.list && !is_whole {
                invalid!(
                    "the argument {name}: a value's commas or quotes would change the list around it; sweep over whole lists"
                );
            }
            for_each_value(spec, text, |text| match has_later_values && braced(text).next().is_some() {
                true => Ok(()),
                false => field
                    .parse(text)
                    .map(drop)
                    .map_err(|error| error.within(format_args!("the argument {name}"))),
            })?;
        }
        Ok(())
    }
}

/// Fills a text with each combination of the values that it depends on.
fn for_each_value(
    spec: &JobSpec,
    text: &str,
    check: impl Fn(&str) -> Result<(), Invalid>,
) -> Result<(), Invalid> {
    let dummy = Axis::dummy_value(&spec.sweep);
    let is_used = |axis: &&Axis| {
        let marks = axis.names.iter().map(|name| (name.clone(), "\0".into()));
        Bindings::new(0, marks.chain(dummy.clone()).collect()).fill(text).contains('\0')
    };
    let axes: Vec<Axis> = spec.sweep.iter().filter(is_used).cloned().collect();
    let rows = axes.iter().fold(1u64, |rows, axis| rows.saturating_mul(axis.len()));
    let listed = axes.iter().filter(|axis| matches!(axis.values, Values::List(_))).map(Axis::len).max();
    let first = rows.min(CHECKED.max(listed.unwrap_or(0))).min(CHECKED_BYTES / (text.len() as u64 + 1));
    for position in (0..first).chain((first < rows).then(|| rows - 1)) {
        let mut values = Vec::from_iter(dummy.clone());
        for (axis, row) in axes.iter().zip(locate(&axes, position)) {
            values.extend(axis.names.iter().cloned().zip(axis.listed_row(row)));
        }
        check(&Bindings::new(position + 1, values).fill(text))?;
    }
    Ok(())
}

/// A call's arguments as texts, and its files as [`FileArgument`]s. None if the job has other inputs too, or is no call.
#[doc(hidden)]
pub fn arguments_of(job: &JobSpec) -> Option<Arguments> {
    job.command.service.as_ref()?;
    let (mut arguments, mut used) = (Arguments::new(), BTreeSet::new());
    let mut file = |name: &str| {
        let input = job.files.inputs.iter().find(|input| input.name == name)?;
        used.insert(&input.name);
        Some(Value::from(FileArgument {
            name: name.rsplit('/').next()?.into(),
            source: input.source.clone(),
        }))
    };
    for word in &job.command.arguments {
        let (name, text) = split_argument(word).ok()?;
        let files = serde_json::from_str::<Vec<String>>(text).ok().filter(|names| !names.is_empty());
        let files = files.and_then(|names| names.iter().map(|name| file(name)).collect());
        arguments.insert(name.into(), files.or_else(|| file(text)).unwrap_or_else(|| text.into()));
    }
    (used.len() == job.files.inputs.len()).then_some(arguments)
}
