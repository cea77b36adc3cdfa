//! Reads a workflow in TOML. Its keys become the options of `space submit`, and are parsed as those are.

use super::options::{self, JobOptions};
use crate::{Error, Result};
use crate::{Repeat, Step};
use clap::Command;
use space_model::units::parse_duration;
use space_model::workflow::Keep;
use space_model::workflow::{Fan, Over};
use space_model::{Invalid, invalid, text};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// The options that apply to a whole batch. Inside a step only `name` and `after` are allowed, and refer to that step.
const OF_BATCH: [&str; 10] = [
    "name",
    "key",
    "priority",
    "deadline",
    "probability",
    "budget",
    "max-fails",
    "max-running",
    "webhook",
    "after",
];
/// The options that say what a step runs. They cannot be given at the top of the file as defaults.
const OF_ONE_STEP: [&str; 16] = [
    "app",
    "service",
    "commands",
    "shell",
    "after-each",
    "range",
    "each-line",
    "each-file",
    "split-fasta",
    "split-fastq",
    "split-lines",
    "param",
    "table",
    "link",
    "null",
    "header",
];
/// The keys of a step that are not options of `space submit`.
const OWN_KEYS: [&str; 8] =
    ["command", "jsdl", "first-of", "estimate", "keep", "repeat", "until", "repeat-from"];

/// A parsed step whose options have not been turned into jobs yet. A `first-of` step has no options.
pub struct ParsedStep {
    pub step: Step,
    pub options: Option<JobOptions>,
}

struct Reader<'a> {
    text: &'a str,
    origin: &'a str,
    parser: Command,
    /// The default for all steps.
    keep: Keep,
}

fn word(value: &DeValue<'_>) -> Result<String, Invalid> {
    Ok(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => number.to_string(),
        DeValue::Float(number) => number.to_string(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Datetime(time) => time.to_string(),
        _ => invalid!("a text or a number belongs here, or a list of them"),
    })
}

fn in_order<'t, 'i>(table: &'t DeTable<'i>) -> Vec<(&'t str, &'t Spanned<DeValue<'i>>, usize)> {
    let mut entries: Vec<_> =
        table.iter().map(|(key, value)| (&**key.get_ref(), value, key.span().start)).collect();
    entries.sort_by_key(|(.., start)| *start);
    entries
}

/// Converts a TOML value to option values. An array repeats the option, and a table gives NAME=VALUE pairs.
fn words(value: &DeValue<'_>) -> Result<Vec<String>, Invalid> {
    match value {
        DeValue::Array(items) => items.iter().map(|item| word(item.get_ref())).collect(),
        DeValue::Table(table) => {
            let pair = |(name, value, _): (&str, &Spanned<DeValue<'_>>, _)| {
                let values = words(value.get_ref())?;
                if values.is_empty() {
                    invalid!("{name} has no values");
                } else if value.get_ref().is_array() && values.iter().any(|value| value.contains(',')) {
                    invalid!(
                        "a value of {name} has a comma, which would cut it in two; use table or each-line"
                    );
                }
                Ok(format!("{name}={}", values.join(",")))
            };
            in_order(table).into_iter().map(pair).collect()
        }
        value => Ok(vec![word(value)?]),
    }
}

/// The step and the path in `step:NAME/PATH`.
fn output<'a>(text: &'a str, scheme: &str) -> Option<(&'a str, &'a str)> {
    let rest = text.strip_prefix(scheme)?;
    Some(rest.split_once('/').unwrap_or((rest, "")))
}

/// If the value refers to another step's outputs, as in `step:NAME/PATH`, adds it to `step` and returns true.
fn add_step_reference(step: &mut Step, key: &str, value: &str) -> Result<bool, Invalid> {
    let (source, name) = value.rsplit_once('=').filter(|_| key == "input").unwrap_or((value, ""));
    match (key, output(source, "step:"), output(source, "previous:")) {
        ("input", Some((from, path)), _) => *step = std::mem::take(step).input(from, path, name),
        ("input", _, Some((from, path))) => *step = std::mem::take(step).previous_input(from, path, name),
        ("each-line" | "each-file", Some(_), _) if step.fan.is_some() => {
            invalid!("a step fans out over the outputs of one step")
        }
        ("each-line", Some((from, path)), _) => step.fan = Some(Fan::new(from, path, Over::Lines)),
        ("each-file", Some((from, path)), _) => step.fan = Some(Fan::new(from, path, Over::Files)),
        ("split-fasta" | "split-fastq" | "split-lines" | "table" | "commands", Some(_), _) => invalid!(
            "it reads a file here; let that step write the pieces or lines, and name those in each-file or each-line"
        ),
        _ => return Ok(false),
    }
    Ok(true)
}

/// If a call's argument is `step:STEP/PATH`, makes that an input in `folder`, and returns its name. Any other stays as it is.
fn pass_step_output(step: &mut Step, folder: &str, value: &str) -> String {
    let Some((from, path)) = output(value, "step:") else { return value.into() };
    let last = path.rsplit('/').next().filter(|last| !last.is_empty() && !text::is_pattern(last));
    let place = format!("{folder}/{}", last.unwrap_or(from));
    *step = std::mem::take(step).input(from, path, &place);
    place
}

/// The `NAME=VALUE` of a call, from a table or a list of them. A list as a value becomes JSON, so its items stay as they are.
fn call_arguments(step: &mut Step, command: &DeValue<'_>) -> Result<Vec<String>, Invalid> {
    let DeValue::Table(table) = command else {
        let argument = |word: &String| {
            let (name, value) = space_model::service::split_argument(word)?;
            Ok(format!("{name}={}", pass_step_output(step, name, value)))
        };
        return words(command)?.iter().map(argument).collect();
    };
    let mut all = Vec::new();
    for (name, value, _) in in_order(table) {
        let DeValue::Array(items) = value.get_ref() else {
            all.push(format!("{name}={}", pass_step_output(step, name, &word(value.get_ref())?)));
            continue;
        };
        let item = |(item, number): (&Spanned<DeValue<'_>>, usize)| match item.get_ref() {
            DeValue::String(text) => {
                Ok(serde_json::Value::from(pass_step_output(step, &format!("{name}/{number}"), text))
                    .to_string())
            }
            other => Ok(word(other)?.trim_start_matches('+').into()),
        };
        let items: Vec<String> = items.iter().zip(1..).map(item).collect::<Result<_, Invalid>>()?;
        all.push(format!("{name}=[{}]", items.join(",")));
    }
    Ok(all)
}

impl Reader<'_> {
    fn problem(&self, at: usize, problem: impl std::fmt::Display) -> Error {
        Error::Invalid(format!("{}, {}: {problem}", self.origin, text::place(self.text, at)))
    }

    fn add_option(&self, arguments: &mut Vec<String>, key: &str, value: String) -> Result<(), Invalid> {
        let options = || self.parser.get_arguments();
        match options().find(|option| option.get_long() == Some(key)) {
            Some(option) if option.get_action().takes_values() => arguments.push(format!("--{key}={value}")),
            Some(_) if value == "true" => arguments.push(format!("--{key}")),
            Some(_) if value == "false" => arguments.retain(|given| given.strip_prefix("--") != Some(key)),
            Some(_) => invalid!("it is true or false"),
            None => {
                let known = options().filter_map(|option| option.get_long()).chain(OWN_KEYS).chain(["step"]);
                let close =
                    known.map(|known| (strsim::jaro(known, key), known)).max_by(|a, b| a.0.total_cmp(&b.0));
                let hint = close
                    .filter(|(likeness, _)| *likeness > 0.8)
                    .map(|(_, known)| format!("; did you mean {known}?"));
                invalid!(
                    "there is no such key{}",
                    hint.unwrap_or(format!(
                        "; a step has the long options of `space submit`, and {}",
                        OWN_KEYS.join(", ")
                    ))
                );
            }
        }
        Ok(())
    }

    fn parse(&mut self, arguments: Vec<String>) -> Result<JobOptions, Invalid> {
        JobOptions::parse_with(&mut self.parser, arguments)
            .map_err(|error| Invalid(options::summary(&error).replace("'--", "'")))
    }

    fn step(&mut self, table: &DeTable<'_>, at: usize, defaults: &[String]) -> Result<ParsedStep> {
        let (mut step, mut arguments, mut command) =
            (Step::default().keep(self.keep), defaults.to_vec(), Vec::new());
        let (mut rounds, mut until, mut from) = (None, None, None);
        let has = |key: &str| table.keys().any(|given| given.get_ref() == key);
        for (key, value, at) in in_order(table) {
            if key == "command" && has("service") {
                command = call_arguments(&mut step, value.get_ref())
                    .map_err(|error| self.problem(at, error.within(key)))?;
                continue;
            }
            let mut add = |word: String| {
                match key {
                    "name" => step.name = word,
                    "after" => step.after.push(word.parse()?),
                    "after-each" => step.after_each.push(word.parse()?),
                    "first-of" => step.first_of.push(word.parse()?),
                    "estimate" => step.estimate = Some(parse_duration(&word)?),
                    "keep" => step.keep = word.parse()?,
                    "repeat" => {
                        rounds = Some(
                            word.parse().map_err(|_| Invalid("it is the most rounds, as in 10".into()))?,
                        )
                    }
                    "until" => until = Some(word.parse()?),
                    "repeat-from" => from = Some(word),
                    "jsdl" => arguments.push(if word.starts_with('-') { format!("./{word}") } else { word }),
                    "command" => command.push(word),
                    _ if OF_BATCH.contains(&key) => {
                        invalid!("it holds for the whole workflow; put it above the first step")
                    }
                    _ if add_step_reference(&mut step, key, &word)? => {}
                    _ => self.add_option(&mut arguments, key, word)?,
                }
                Ok(())
            };
            let added = words(value.get_ref()).and_then(|words| words.into_iter().try_for_each(&mut add));
            added.map_err(|error| self.problem(at, error.within(key)))?;
        }
        let is_code = table.iter().any(|(key, value)| key.get_ref() == "command" && value.get_ref().is_str());
        let runs = ["command", "jsdl", "app", "service", "commands"].into_iter().any(has);
        step.repeat = rounds.map(|rounds| {
            let repeat = until.into_iter().fold(Repeat::rounds(rounds), Repeat::until);
            from.into_iter().fold(repeat, Repeat::from)
        });
        let problem = match (step.name.is_empty(), step.first_of.is_empty()) {
            (true, _) => Some("it needs a name"),
            (_, true) if !runs => Some("it has nothing to run; give it a command"),
            (_, false) if table.len() > 2 => {
                Some("with first-of it only stands for another step, so it has no further keys")
            }
            _ if step.repeat.is_none() && (has("until") || has("repeat-from")) => {
                Some("give the most rounds, as in repeat = 10")
            }
            _ if is_code && has("app") => Some("with app, the command is the list of its arguments"),
            _ if is_code && has("service") => Some("with service, the command is a table of its arguments"),
            _ => None,
        };

        arguments.extend(is_code.then(|| "--shell".into()));
        arguments.extend((!command.is_empty()).then(|| "--".into()).into_iter().chain(command));
        let options = problem.map_or_else(
            || runs.then(|| self.parse(arguments)).transpose(),
            |problem| Err(Invalid(problem.into())),
        );
        let options =
            options.map_err(|error| self.problem(at, error.within(format!("step {}", step.name).trim())))?;
        Ok(ParsedStep { step, options })
    }
}

/// Returns the options above the first step, and the steps.
pub fn read(bytes: &[u8], origin: &str) -> Result<(JobOptions, Vec<ParsedStep>)> {
    let text = &*text::decode(bytes, None).map_err(|error| error.within(origin))?;
    let text = &if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") };
    let mut reader =
        Reader { text, origin, parser: JobOptions::parser().args_override_self(true), keep: Keep::Server };
    let document = DeTable::parse(text).map_err(|error| {
        reader.problem(
            error.span().map_or(0, |span| span.start),
            format_args!("this is not TOML: {}", error.message()),
        )
    })?;
    let (mut of_batch, mut defaults, mut tables) = (Vec::new(), Vec::new(), &[][..]);
    for (key, value, at) in in_order(document.get_ref()) {
        let arguments = if OF_BATCH.contains(&key) { &mut of_batch } else { &mut defaults };
        let added = match (key, value.get_ref()) {
            ("step", DeValue::Array(steps)) => {
                tables = steps;
                continue;
            }
            ("keep", value) => word(value).and_then(|word| word.parse()).map(|keep| reader.keep = keep),
            ("step" | "steps", _) => Err(Invalid("start each step with [[step]], and give it a name".into())),
            _ if OF_ONE_STEP.contains(&key) || OWN_KEYS.contains(&key) => {
                Err(Invalid("it belongs to a step; put it below [[step]]".into()))
            }
            (_, value) => words(value).and_then(|words| {
                words.into_iter().try_for_each(|word| match word.starts_with("step:") && key == "input" {
                    true => invalid!("an input from a step belongs to the steps that need it"),
                    false => reader.add_option(arguments, key, word),
                })
            }),
        };
        added.map_err(|error| reader.problem(at, error.within(key)))?;
    }
    let options =
        reader.parse([of_batch, defaults.clone()].concat()).map_err(|error| error.within(origin))?;
    let steps = tables.iter().map(|table| match table.get_ref() {
        DeValue::Table(step) => reader.step(step, table.span().start, &defaults),
        _ => Err(reader.problem(table.span().start, "start each step with [[step]]")),
    });
    Ok((options, steps.collect::<Result<_>>()?))
}
