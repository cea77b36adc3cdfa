//! Defines the options that give a sweep its values.

use clap::{Arg, ArgAction, ArgMatches, Command};
use std::fmt;

/// An option that makes one job for each of its values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sweep {
    /// `--range FIRST-LAST[:STEP],…`
    Range,
    /// `--each-line FILE`
    EachLine,
    /// `--each-file GLOB`, or `-` for a list of paths
    EachFile,
    /// `--split-fasta FILE:N`
    SplitFasta,
    /// `--split-fastq FILE:N`
    SplitFastq,
    /// `--split-lines FILE:N`
    SplitLines,
    /// `--param NAME=A,B,C`
    Param,
    /// `--table FILE`
    Table,
}

const OPTIONS: [(Sweep, &str, &str, &str); 8] = [
    (
        Sweep::Range,
        "range",
        "FIRST-LAST[:STEP],…",
        "One job for each number, as {}: 1-100, 1,2,7-10 or 0.1-0.5:0.1",
    ),
    (Sweep::EachLine, "each-line", "FILE", "One job for each line, as {}; - reads standard input"),
    (
        Sweep::EachFile,
        "each-file",
        "GLOB",
        "One job for each file, as {}; the file is copied to the job. Quote the pattern; - reads paths from standard input",
    ),
    (
        Sweep::SplitFasta,
        "split-fasta",
        "FILE:N",
        "One job for each piece of N sequences, as {} or else standard input",
    ),
    (
        Sweep::SplitFastq,
        "split-fastq",
        "FILE:N",
        "One job for each piece of N reads, as {} or else standard input",
    ),
    (
        Sweep::SplitLines,
        "split-lines",
        "FILE:N",
        "One job for each piece of N lines, as {} or else standard input",
    ),
    (Sweep::Param, "param", "NAME=A,B,C", "One job for each value, as {NAME}"),
    (
        Sweep::Table,
        "table",
        "FILE",
        "One job for each row of a CSV file or workbook, with each column as {NAME}",
    ),
];

impl Sweep {
    pub(crate) fn splits(self) -> bool {
        matches!(self, Self::SplitFasta | Self::SplitFastq | Self::SplitLines)
    }
}

impl fmt::Display for Sweep {
    /// Writes the option's name, such as `--each-line`.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        OPTIONS
            .iter()
            .filter(|(sweep, ..)| sweep == self)
            .try_for_each(|(_, name, ..)| write!(out, "--{name}"))
    }
}

/// The sweep options and their values in the order given. Several multiply, and the last changes fastest.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Sweeps {
    pub(crate) sources: Vec<(Sweep, String)>,
    /// `--link`: the sources are paired value by value, and not multiplied.
    pub link: bool,
    /// `--null`: the values of `--each-line` and `--each-file -` end in NUL.
    pub null: bool,
    /// `--header N`: this many lines start every piece of `--split-lines`.
    pub header: Option<u64>,
}

impl Sweeps {
    /// Adds a sweep. `value` is what the option takes, as in `push(Sweep::Range, "1-100")`.
    pub fn push(&mut self, sweep: Sweep, value: impl Into<String>) {
        self.sources.push((sweep, value.into()));
    }

    /// Whether there is no sweep.
    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }
}

// A derived parser would lose the order of different options.
impl clap::Args for Sweeps {
    fn augment_args(command: Command) -> Command {
        let heading = "Sweeps (several give a job for each combination)";
        let option = |(sweep, name, value, help): (Sweep, _, _, &'static str)| {
            Arg::new(name)
                .long(name)
                .value_name(value)
                .help(help)
                .help_heading(heading)
                .action(ArgAction::Append)
                .allow_hyphen_values(sweep == Sweep::Range || sweep.splits())
        };
        let other = |name: &'static str, help: &'static str| {
            Arg::new(name).long(name).help(help).help_heading(heading)
        };
        command.args(OPTIONS.map(option)).args([
            other("link", "Pair the sources value by value, instead of a job for each combination")
                .action(ArgAction::SetTrue),
            other("null", "The values of --each-line and --each-file - end in NUL, as from find -print0")
                .action(ArgAction::SetTrue),
            other("header", "With --split-lines, start every piece with the file's first N lines")
                .value_name("N")
                .value_parser(clap::value_parser!(u64)),
        ])
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Sweeps {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = std::collections::BTreeMap::new();
        for (sweep, name, ..) in OPTIONS {
            let values =
                matches.get_many::<String>(name).into_iter().flatten().map(|value| (sweep, value.clone()));
            given.extend(matches.indices_of(name).into_iter().flatten().zip(values));
        }
        Ok(Self {
            sources: given.into_values().collect(),
            link: matches.get_flag("link"),
            null: matches.get_flag("null"),
            header: matches.get_one("header").copied(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|sources| *self = sources)
    }
}
