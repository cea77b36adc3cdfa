//! Defines the options of a submission. The command line, workflow files and [`JobOptions::parse`] share one parser.

mod goal;
mod recovery;
mod settings;
mod sweeps;

pub use goal::GoalOptions;
pub use recovery::Recovery;
pub use settings::{Memory, Settings};
pub use sweeps::{Sweep, Sweeps};

use super::context::Context;
use crate::error::{ErrorContext, Result};
use crate::{BatchOptions, Edge, Id, Invalid, Workflow};
use clap::builder::RangedI64ValueParser;
use clap::{Args, Command, FromArgMatches};
use space_model::id::check_name;
use space_model::invalid;
use space_model::limits::PRIORITY;
use space_model::spec::mentions;
use space_model::xml::Element;
use std::path::{Path, PathBuf};

// clap would take a plain doc comment, here and on the structs within, for the description of a verb.
#[doc = concat!("What to submit. The fields are the options of `space submit`.")]
#[derive(Args, Debug, Clone, Default)]
#[non_exhaustive]
pub struct JobOptions {
    /// A workflow file, JSDL files or folders of them, or - for standard input
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// The program and its arguments, started without a shell
    #[arg(last = true, value_name = "PROGRAM")]
    pub command: Vec<String>,
    /// Run the words after -- as shell code, for pipes and redirections; placeholders need no quotes
    #[arg(long)]
    pub shell: bool,
    /// Run the site's application of this name; the words after -- are its arguments
    #[arg(long, value_name = "NAME", conflicts_with_all = ["shell", "commands", "files"])]
    pub app: Option<String>,
    /// Call the service of this name; the words after -- are its arguments, as NAME=VALUE
    #[arg(long, value_name = "NAME[@VERSION]", conflicts_with_all = ["shell", "commands", "files", "app"])]
    pub service: Option<String>,
    /// One job for each line of shell code in this file
    #[arg(long, value_name = "FILE")]
    pub commands: Option<PathBuf>,
    /// The encoding of lists and tables that are neither UTF-8 nor marked by a byte order mark
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    pub encoding: Option<String>,
    /// Make the submission safe to repeat: the same jobs with this key give the existing batch
    #[arg(long)]
    pub key: Option<String>,
    /// A label for the batch
    #[arg(long)]
    pub name: Option<String>,
    /// From -1000 to 1000; higher runs first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = priority())]
    pub priority: Option<i16>,
    /// Start once all these jobs have succeeded. WHEN can instead be failure, always, or the name of a rule
    #[arg(long, value_name = "ID[:WHEN],…", value_delimiter = ',')]
    pub after: Vec<Edge>,
    /// Like --after, but the first job waits only for the first of those, and so on
    #[arg(long, value_name = "ID[:WHEN],…", value_delimiter = ',')]
    pub after_each: Vec<Edge>,
    /// Run at most this many of the jobs at once, over all takers
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub max_running: Option<u64>,
    /// Whether the batch takes more jobs, as with `space submit --open`. It may then have none yet.
    #[arg(skip)]
    pub open: bool,
    /// The open batch that gets the jobs, as with `space submit --append`.
    #[arg(skip)]
    pub append: Option<Id>,
    /// Have the server post the batch's status to this URL once all its jobs are DONE
    #[arg(long, value_name = "URL")]
    pub webhook: Option<String>,

    /// The deadline and budget.
    #[command(flatten)]
    pub goal: GoalOptions,
    /// The values that jobs are made for.
    #[command(flatten)]
    pub sweeps: Sweeps,
    /// What each job gets and needs.
    #[command(flatten)]
    pub each: Settings,
    /// Once this many jobs have failed, end the others as SKIPPED
    #[arg(long, value_name = "N", help_heading = "On failure")]
    pub max_fails: Option<u64>,
}

fn encoding(name: &str) -> Result<String, Invalid> {
    space_model::text::encoding(name.as_bytes()).map(|_| name.into())
}

/// The cause of a parser's error, without its advice on usage.
pub(super) fn summary(error: &clap::Error) -> String {
    let text = error.render().to_string();
    text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default().trim().into()
}

/// The parser for the priority of a batch or a tuple.
pub fn priority() -> RangedI64ValueParser<i16> {
    RangedI64ValueParser::new().range(-i64::from(PRIORITY)..=i64::from(PRIORITY))
}

impl JobOptions {
    /// Parses the words that would follow `space submit`, such as `["--range", "1-9", "--", "factor", "{}"]`.
    pub fn parse(words: impl IntoIterator<Item: Into<String>>) -> Result<Self> {
        Ok(Self::parse_with(&mut Self::parser(), words.into_iter().map(Into::into))
            .map_err(|error| Invalid(summary(&error)))?)
    }

    pub(super) fn parser() -> Command {
        Self::augment_args(Command::new("Workflow").no_binary_name(true).disable_help_flag(true))
    }

    pub(super) fn parse_with(
        parser: &mut Command,
        words: impl IntoIterator<Item = String>,
    ) -> Result<Self, clap::Error> {
        Self::from_arg_matches_mut(&mut parser.try_get_matches_from_mut(words)?)
    }

    /// Parses the batch options from the attributes of a `<Workflow>` root element.
    pub(super) fn of_attributes(root: &Element) -> Result<Self, Invalid> {
        let names = Workflow::ATTRIBUTES.into_iter().filter(|_| root.local() == "Workflow");
        let arguments = names.filter_map(|name| {
            let value = root.attribute(name)?.trim();
            let value = if name == "after" {
                value.split_whitespace().collect::<Vec<_>>().join(",")
            } else {
                value.into()
            };
            Some(format!("--{}={value}", name.replace('_', "-")))
        });
        Self::parse_with(&mut Self::parser(), arguments).map_err(|error| Invalid(error.to_string()))
    }

    /// Whether nothing says what to run.
    pub(super) fn has_no_jobs(&self) -> bool {
        self.files.is_empty()
            && self.command.is_empty()
            && self.commands.is_none()
            && self.app.is_none()
            && self.service.is_none()
            && self.sweeps.is_empty()
    }

    /// Refuses what cannot go with `append`.
    pub(super) fn check_append(&self) -> Result<(), Invalid> {
        let of_batch = [
            ("--open", self.open),
            ("--name", self.name.is_some()),
            ("--priority", self.priority.is_some()),
            ("--after", !self.after.is_empty()),
            ("--after-each", !self.after_each.is_empty()),
            ("--max-running", self.max_running.is_some()),
            ("--max-fails", self.max_fails.is_some()),
            ("--webhook", self.webhook.is_some()),
        ];
        let by_index = |input: &&String| mentions(input, "#");
        match (of_batch.into_iter().find(|(_, is_given)| *is_given), self.each.input.iter().find(by_index)) {
            _ if self.append.is_none() => Ok(()),
            (Some((option, _)), _) => {
                invalid!("{option} holds for a whole batch, so it cannot go with --append")
            }
            (_, Some(input)) => invalid!(
                "--input {input}: an appended job gets its index only on the server; name the file by a value, as with --range"
            ),
            _ => Ok(()),
        }
    }

    /// The only file to submit, if nothing else was given. Only such a file can be a workflow.
    pub(super) fn lone_file(&self, context: &Context) -> Option<&Path> {
        let [file] = &self.files[..] else { return None };
        let is_alone =
            self.command.is_empty() && self.commands.is_none() && !self.shell && self.app.is_none();
        (is_alone
            && (file == Path::new("-") || context.locate(file).metadata().is_ok_and(|found| !found.is_dir())))
        .then_some(file)
    }

    /// Adds these options to `batch`, overriding what it already has.
    pub(super) fn batch(&self, mut batch: BatchOptions, context: &Context) -> Result<BatchOptions> {
        self.key.iter().try_for_each(|key| check_name("key", key))?;
        self.name.iter().try_for_each(|name| check_name("batch's name", name))?;
        batch = self.key.iter().fold(batch, BatchOptions::key);
        batch = self.name.iter().fold(batch, BatchOptions::name);
        batch = self.priority.into_iter().fold(batch, BatchOptions::priority);
        batch = self.max_fails.into_iter().fold(batch, BatchOptions::max_fails);
        batch = self.max_running.into_iter().fold(batch, BatchOptions::max_running);
        batch = if self.open { batch.open() } else { batch };
        batch = self.webhook.iter().fold(batch, BatchOptions::webhook);
        for edge in self.after.iter().chain(&self.after_each) {
            let is_like = |name: &&str| {
                ["fail", "succe", "alway"].iter().any(|start| name.to_lowercase().starts_with(start))
            };
            if let Some(name) = edge.when.exception().filter(is_like) {
                context.warn(format_args!(
                    "{edge} waits for an exception named {name}; the outcomes are success, failure and always"
                ));
            }
        }
        for edge in &self.after {
            batch = batch.after(edge.from.parse::<Id>().within("--after")?, edge.when.clone());
        }
        for edge in &self.after_each {
            batch = batch.after_each(edge.from.parse::<Id>().within("--after-each")?, edge.when.clone());
        }
        Ok(batch)
    }
}
