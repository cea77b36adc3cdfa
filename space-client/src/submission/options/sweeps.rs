//! Defines the options that give a sweep its values.

use clap::{Arg, ArgAction, ArgMatches, Command};
use std::fmt;

/// An option that makes one job for each of its values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sweep {
    /// `--range FIRST-LAST[:STEP]`
    Range,
    /// `--each-line FILE`
    EachLine,
    /// `--each-file GLOB`
    EachFile,
    /// `--split-fasta FILE:N`
    SplitFasta,
    /// `--split-lines FILE:N`
    SplitLines,
    /// `--param NAME=A,B,C`
    Param,
    /// `--table FILE`
    Table,
}

const OPTIONS: [(Sweep, &str, &str, &str); 7] = [
    (Sweep::Range, "range", "FIRST-LAST[:STEP]", "One job for each number, as {}"),
    (Sweep::EachLine, "each-line", "FILE", "One job for each line, as {}; - reads standard input"),
    (
        Sweep::EachFile,
        "each-file",
        "GLOB",
        "One job for each file, as {}; the file is copied to the job. Quote the pattern",
    ),
    (
        Sweep::SplitFasta,
        "split-fasta",
        "FILE:N",
        "One job for each piece of N sequences, as {} or else standard input",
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
#[derive(Debug, Clone, Default)]
pub struct Sweeps(pub(crate) Vec<(Sweep, String)>);

impl Sweeps {
    /// Adds a sweep. `value` is what the option takes, as in `push(Sweep::Range, "1-100")`.
    pub fn push(&mut self, sweep: Sweep, value: impl Into<String>) {
        self.0.push((sweep, value.into()));
    }

    /// Whether there is no sweep.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

// A derived parser would lose the order of different options.
impl clap::Args for Sweeps {
    fn augment_args(command: Command) -> Command {
        let heading = "Sweeps (several give a job for each combination)";
        let option = |(sweep, name, value, help)| {
            Arg::new(name)
                .long(name)
                .value_name(value)
                .help(help)
                .help_heading(heading)
                .action(ArgAction::Append)
                .allow_hyphen_values(matches!(sweep, Sweep::Range | Sweep::SplitFasta | Sweep::SplitLines))
        };
        command.args(OPTIONS.map(option))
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
        Ok(Self(given.into_values().collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|sources| *self = sources)
    }
}
