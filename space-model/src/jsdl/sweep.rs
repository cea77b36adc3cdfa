//! Reads JSDL parameter sweeps. If all swept texts can hold placeholders, a sweep becomes one description
//! plus its values. Otherwise it is expanded into one description for each job.

use super::xpath::{self, TextRange};
use super::{Jobs, Reader, functions, standard_name};
use crate::spec::{Axis, JobSpec, Values, locate, split_file_system};
use crate::xml::Element;
use crate::{Invalid, invalid, limits, text::excerpt};
use std::rc::Rc;

/// The most descriptions that one document may expand into.
const DESCRIPTIONS: u64 = 100_000;
/// The most bytes that a document's expanded descriptions and listed values may take together.
const EXPANDED_BYTES: usize = 256 << 20;
const PLAIN_TEXTS: [&str; 10] = [
    "JobName",
    "Executable",
    "Argument",
    "Input",
    "Output",
    "Error",
    "WorkingDirectory",
    "Environment",
    "FileName",
    "URI",
];

enum Parameter {
    Node(TextRange),
    Token { file: String, token: String },
}

/// One Sweep. Its assignments advance together, as the columns of `axis`.
struct Sweep {
    columns: Rc<Vec<Vec<Parameter>>>,
    axis: Axis,
    nested: Vec<Sweep>,
}

/// A Cartesian product of axes, with the parameters that each of their columns is assigned to.
#[derive(Clone, Default)]
struct Product {
    axes: Vec<Axis>,
    columns: Vec<Rc<Vec<Vec<Parameter>>>>,
}

struct Expansion<'a> {
    definition: &'a Element,
    /// FileSweep tokens, each with the value that it gets if no sweep assigns one.
    defaults: Vec<(Parameter, String)>,
    assignments: usize,
    /// The memory that the FileSweeps take, in which each token counts once for each file.
    token_bytes: usize,
    /// What counts against [`EXPANDED_BYTES`], with the document's earlier definitions.
    bytes: usize,
}

pub fn expand(definition: &Element, jobs: &mut Jobs) -> Result<(), Invalid> {
    let mut expansion = Expansion {
        definition,
        defaults: Vec::new(),
        assignments: 0,
        token_bytes: 0,
        bytes: jobs.swept_bytes,
    };
    let sweeps = expansion.sweeps(definition)?;
    let count = count(&sweeps);
    if count > limits::JOBS_PER_BATCH {
        invalid!(
            "the sweep makes {count} jobs and the limit for a batch is {}; split it",
            limits::JOBS_PER_BATCH
        );
    }
    if sweeps.is_empty() {
        jobs.specs.push(Reader::read(definition, &mut jobs.warnings)?);
        return Ok(());
    }
    let mut template = definition.clone();
    for sweep in template.children.iter_mut().filter(|child| standard_name(child) == "Sweep") {
        sweep.children.clear();
    }
    sweeps.iter().try_for_each(|sweep| expansion.walk(sweep, &Product::default(), &template, jobs))?;
    jobs.swept_bytes = expansion.bytes;
    Ok(())
}

fn count(sweeps: &[Sweep]) -> u64 {
    let each = |sweep: &Sweep| {
        sweep.axis.len().saturating_mul(if sweep.nested.is_empty() { 1 } else { count(&sweep.nested) })
    };
    sweeps.iter().map(each).fold(0, u64::saturating_add)
}

/// The memory that an axis's listed values take.
fn listed_bytes(axis: &Axis) -> usize {
    let Values::List(cells) = &axis.values else { return 0 };
    cells.iter().map(|cell| size_of::<String>() + cell.len()).sum()
}

/// The memory that a copy of each text and attribute below an element takes.
fn text_bytes(root: &Element) -> usize {
    let texts = root.descendants().flat_map(|element| {
        element.attributes.iter().map(|attribute| attribute.value.len()).chain([element.text().len()])
    });
    texts.filter(|length| *length > 0).map(|length| size_of::<String>() + length).sum()
}

impl Expansion<'_> {
    fn spend(&mut self, bytes: usize) -> Result<(), Invalid> {
        self.bytes += bytes;
        if self.bytes > EXPANDED_BYTES {
            invalid!("this sweep's descriptions pass the limit of {EXPANDED_BYTES} bytes; split it");
        }
        Ok(())
    }

    fn sweeps(&mut self, parent: &Element) -> Result<Vec<Sweep>, Invalid> {
        parent
            .children
            .iter()
            .filter(|child| standard_name(child) == "Sweep")
            .map(|sweep| self.sweep(sweep))
            .collect()
    }

    fn sweep(&mut self, sweep: &Element) -> Result<Sweep, Invalid> {
        super::allow_only(sweep, &["Assignment", "Sweep"])?;
        let (columns, mut axes): (Vec<_>, Vec<_>) = sweep
            .all("Assignment")
            .map(|assignment| self.assignment(assignment))
            .collect::<Result<_, _>>()?;
        let Some(rows) = axes.first().map(Axis::len) else {
            invalid!("a Sweep needs an Assignment");
        };
        if let Some(other) = axes.iter().find(|axis| axis.len() != rows) {
            invalid!(
                "the Assignments of one Sweep advance together, but one has {rows} values and another {}",
                other.len()
            );
        }
        let axis = if axes.len() == 1 {
            axes.remove(0)
        } else if rows.saturating_mul(axes.len() as u64) > 50 * DESCRIPTIONS {
            invalid!("Assignments that advance together have at most {} values in all", 50 * DESCRIPTIONS);
        } else {
            let cells =
                (0..rows).flat_map(|number| axes.iter().flat_map(move |axis| axis.listed_row(number)));
            let table =
                Axis::table(axes.iter().flat_map(|axis| axis.names.clone()).collect(), cells.collect());
            self.spend(listed_bytes(&table).saturating_sub(axes.iter().map(listed_bytes).sum()))?;
            table
        };
        Ok(Sweep { columns: Rc::new(columns), axis, nested: self.sweeps(sweep)? })
    }

    fn assignment(&mut self, assignment: &Element) -> Result<(Vec<Parameter>, Axis), Invalid> {
        self.assignments += 1;
        if self.assignments > 8 * limits::AXES {
            invalid!("a document has at most {} Assignments", 8 * limits::AXES);
        }
        let (mut parameters, mut values) = (Vec::new(), None);
        for child in &assignment.children {
            match standard_name(child) {
                "DocumentNode" => parameters.push(Parameter::Node(xpath::find(child, self.definition)?)),
                "FileSweep" => self.file_sweep(child, &mut parameters)?,
                _ => match functions::read(child, &format!("sweep{}", self.assignments))? {
                    Some(axis) if values.is_none() => values = Some(axis),
                    _ => invalid!(
                        "<{}> is not understood in an Assignment, which has DocumentNode or FileSweep and one of Values, LoopInteger and LoopDouble",
                        excerpt(child.local())
                    ),
                },
            }
        }
        match values {
            Some(axis) if !parameters.is_empty() => {
                self.spend(listed_bytes(&axis)).map(|()| (parameters, axis))
            }
            _ => invalid!("an Assignment needs a parameter and a function"),
        }
    }

    fn file_sweep(&mut self, sweep: &Element, parameters: &mut Vec<Parameter>) -> Result<(), Invalid> {
        super::allow_only(sweep, &["TemplateFile", "FileToken"])?;
        for file in sweep.all("TemplateFile") {
            for token in sweep.all("FileToken") {
                let (Some(file), Some(text)) =
                    (file.child_text("FileName"), token.attribute("value").filter(|text| !text.is_empty()))
                else {
                    invalid!(
                        "a FileSweep needs a FileName in each TemplateFile and a value on each FileToken"
                    );
                };
                let default = token.attribute("assignDefault");
                self.token_bytes +=
                    size_of::<Parameter>() + file.len() + text.len() + default.map_or(0, str::len);
                if self.token_bytes > limits::FILLED_BYTES {
                    invalid!(
                        "the FileSweeps' tokens, counted once for each file, pass the limit of {} bytes",
                        limits::FILLED_BYTES
                    );
                }
                let parameter = || Parameter::Token { file: file.into(), token: text.into() };
                parameters.push(parameter());
                self.defaults.extend(default.map(|default| (parameter(), default.into())));
            }
        }
        Ok(())
    }

    fn walk(
        &mut self,
        sweep: &Sweep,
        outer: &Product,
        template: &Element,
        jobs: &mut Jobs,
    ) -> Result<(), Invalid> {
        let with = |axis: Axis| {
            let mut product = outer.clone();
            product.axes.push(axis);
            product.columns.push(sweep.columns.clone());
            product
        };
        let product = with(sweep.axis.clone());
        match &sweep.nested[..] {
            [] => self.describe(&product, template, jobs),
            [nested] => self.walk(nested, &product, template, jobs),
            // The outer values are then not bounded by the number of jobs, so going through them might never end.
            siblings if count(siblings) == 0 => Ok(()),
            // Sibling sweeps run one after the other for each outer value, which a single product cannot express.
            siblings => (0..size(&product)).try_for_each(|position| {
                let rows = product.axes.iter().zip(locate(&product.axes, position));
                let axes = rows
                    .map(|(axis, number)| Axis::table(axis.names.clone(), axis.listed_row(number)))
                    .collect();
                let step = Product { axes, columns: product.columns.clone() };
                siblings.iter().try_for_each(|nested| self.walk(nested, &step, template, jobs))
            }),
        }
    }

    fn describe(&mut self, product: &Product, template: &Element, jobs: &mut Jobs) -> Result<(), Invalid> {
        let columns: Vec<&Vec<Parameter>> =
            product.columns.iter().flat_map(|columns| columns.iter()).collect();
        let places: Vec<&TextRange> = columns
            .iter()
            .copied()
            .flatten()
            .filter_map(|parameter| match parameter {
                Parameter::Node(place) => Some(place),
                Parameter::Token { .. } => None,
            })
            .collect();
        if let Some((_, place)) = places
            .iter()
            .enumerate()
            .find(|(number, place)| places[..*number].iter().any(|other| other.overlaps(place)))
        {
            invalid!("two Assignments rewrite the same text of <{}>", place.element(template).local());
        }
        let with_placeholders = places.iter().all(|place| takes_placeholder(place, template))
            && !template.descendants().any(|element| looks_like_placeholder(&element.content));
        let descriptions = if with_placeholders { 1 } else { size(product) };
        if jobs.specs.len() as u64 + descriptions > DESCRIPTIONS {
            invalid!(
                "this sweep needs more than the limit of {DESCRIPTIONS} separate descriptions; sweep only arguments, variables and file names, or split it"
            );
        }
        // A description's weight leaves out some of its texts, such as tags and tokens.
        let least_bytes = text_bytes(template) + self.token_bytes;
        for position in 0..descriptions {
            let values: Vec<String> = match with_placeholders {
                true => product
                    .axes
                    .iter()
                    .flat_map(|axis| &axis.names)
                    .map(|name| format!("{{{name}}}"))
                    .collect(),
                false => product
                    .axes
                    .iter()
                    .zip(locate(&product.axes, position))
                    .flat_map(|(axis, number)| axis.listed_row(number))
                    .collect(),
            };
            let assigned = columns
                .iter()
                .zip(&values)
                .flat_map(|(parameters, value)| parameters.iter().map(move |parameter| (parameter, value)));
            let mut spec = self.apply(assigned, template, &mut jobs.warnings)?;
            if with_placeholders {
                spec.sweep = product.axes.clone();
            } else if !spec.texts().any(looks_like_placeholder) {
                // Add a sweep of one row, so that users can see which values the job has.
                spec.sweep = vec![Axis::table(
                    product.axes.iter().flat_map(|axis| axis.names.clone()).collect(),
                    values,
                )];
            }
            self.spend(spec.size_with_values().max(least_bytes))?;
            jobs.specs.push(spec);
        }
        Ok(())
    }

    fn apply<'v>(
        &'v self,
        assigned: impl Iterator<Item = (&'v Parameter, &'v String)>,
        template: &Element,
        warnings: &mut Vec<String>,
    ) -> Result<JobSpec, Invalid> {
        let (mut edits, mut tokens, mut bytes) = (Vec::new(), Vec::new(), 0);
        for (parameter, value) in
            self.defaults.iter().map(|(parameter, value)| (parameter, value)).chain(assigned)
        {
            bytes += value.len();
            if bytes > limits::FILLED_BYTES {
                invalid!(
                    "the values of one job pass the limit of {} bytes; pass long values as files",
                    limits::FILLED_BYTES
                );
            }
            match parameter {
                Parameter::Node(place) => edits.push((place, value)),
                Parameter::Token { file, token } => tokens.push((file, token, value)),
            }
        }
        edits.sort_by_key(|(place, _)| std::cmp::Reverse((place.bytes.start, place.bytes.end)));
        let mut definition = template.clone();
        for (place, value) in edits {
            place.replace(&mut definition, value);
        }
        let mut spec = Reader::read(&definition, warnings)?;
        for (file, token, value) in tokens {
            let named = |name: &str| split_file_system(name).map_or(name, |(_, path)| path) == file;
            let Some(input) = spec.files.inputs.iter_mut().rfind(|input| named(&input.name)) else {
                invalid!(
                    "the TemplateFile \"{}\" is not staged in; add a DataStaging with a Source for it",
                    excerpt(file)
                );
            };
            input.replace.insert(token.clone(), value.clone());
        }
        Ok(spec)
    }
}

fn size(product: &Product) -> u64 {
    product.axes.iter().map(Axis::len).fold(1, u64::saturating_mul)
}

fn takes_placeholder(place: &TextRange, template: &Element) -> bool {
    let before = &place.text(template)[..place.bytes.start];
    let name = standard_name(place.element(template));
    // In a URI, only text after the first slash can be a placeholder, since the scheme decides where the job can run.
    !place.is_attribute()
        && PLAIN_TEXTS.contains(&name)
        && !before.ends_with(['$', '{'])
        && (name != "URI" || before.contains('/'))
}

/// Whether the text has braces that we would take for a placeholder. In JSDL they are literal, and must stay so.
fn looks_like_placeholder(text: &str) -> bool {
    ["{}", "{.", "{/", "{#", "{sweep"].iter().any(|start| text.to_lowercase().contains(start))
}
