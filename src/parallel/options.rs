//! The options of `space parallel`, and which of them go together.

use super::halt::Halt;
use super::units::{self, Block, Slots, Timeout};
use crate::failure::{Result, usage};
use clap::Args;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Args)]
#[command(
    args_override_self = true,
    override_usage = "space parallel [OPTIONS] [COMMAND]... [::: VALUE... | :::+ VALUE... | :::: FILE... | ::::+ FILE...]...",
    after_help = "Exit status: the number of failed jobs, and 101 for more than 100; 255 for any other error."
)]
pub struct Options {
    /// Shell code, in which `{}` `{.}` `{/}` `{//}` `{/.}` `{#}` `{%}` `{1}` and `{name}` are replaced. Without one of them, the value is appended
    #[arg(value_name = "COMMAND")]
    pub(super) words: Vec<OsString>,
    /// Run the jobs through the server, on takers that see this folder
    #[arg(long)]
    pub(super) remote: bool,
    /// Print the commands, and run nothing
    #[arg(long)]
    pub(super) dry_run: bool,

    /// Read values from this file, like `::::`; `-` is standard input
    #[arg(short, long, value_name = "FILE", help_heading = "Values")]
    pub(super) arg_file: Vec<OsString>,
    /// Values end in NUL
    #[arg(short = '0', long, help_heading = "Values")]
    pub(super) null: bool,
    /// Values end in this text, which may have escapes such as `\t`
    #[arg(short, long, value_name = "TEXT", help_heading = "Values")]
    pub(super) delimiter: Option<OsString>,
    /// Pair the sources value by value, repeating the shorter ones
    #[arg(long, alias = "xapply", help_heading = "Values")]
    pub(super) link: bool,
    /// Split each value into columns, and trim them
    #[arg(short = 'C', long, value_name = "REGEX", help_heading = "Values")]
    pub(super) colsep: Option<String>,
    /// With `:`, each source's first value names it. With --pipe: the lines, or the match, that head every block
    #[arg(long, value_name = ":|N|REGEX", help_heading = "Values")]
    pub(super) header: Option<String>,
    /// Give each job up to N values
    #[arg(short = 'n', long, value_name = "N", value_parser = units::size, help_heading = "Values")]
    pub(super) max_args: Option<u64>,
    /// Like -n, but repeat the word around `{}` for each value. With --pipe: N records for each job
    #[arg(short = 'N', long, value_name = "N", value_parser = units::size, help_heading = "Values")]
    pub(super) max_replace_args: Option<u64>,
    /// Give each job as many values as fit, and share the last ones among the slots
    #[arg(short = 'm', help_heading = "Values")]
    pub(super) many: bool,
    /// Like -m, but repeat the word around `{}` for each value
    #[arg(short = 'X', help_heading = "Values")]
    pub(super) many_in_context: bool,
    /// Replace this text instead of `{}`
    #[arg(short = 'I', value_name = "TEXT", help_heading = "Values")]
    pub(super) placeholder: Option<OsString>,
    /// Quote the command's words, so that the shell does not interpret them
    #[arg(short, long, help_heading = "Values")]
    pub(super) quote: bool,

    /// Split standard input into blocks, and give each job one as its standard input
    #[arg(long, alias = "spreadstdin", help_heading = "Blocks")]
    pub(super) pipe: bool,
    /// Like --pipe, for the files of -a or `::::`, which the jobs read at the same time
    #[arg(long, help_heading = "Blocks")]
    pub(super) pipepart: bool,
    /// The size of a block. With --pipepart, -N makes N blocks for each slot [default: 1M; with --pipepart -10]
    #[arg(long, alias = "block-size", value_name = "SIZE", value_parser = units::block, help_heading = "Blocks")]
    pub(super) block: Option<Block>,
    /// The text that starts a record
    #[arg(long, value_name = "TEXT", help_heading = "Blocks")]
    pub(super) recstart: Option<OsString>,
    /// The text that ends a record [default: a newline, unless --recstart is given]
    #[arg(long, value_name = "TEXT", help_heading = "Blocks")]
    pub(super) recend: Option<OsString>,

    /// Jobs at once: N, or +N, -N or N% of the cores; 0 is as many as possible [default: 100%; with --remote 0]
    #[arg(short, long, short_alias = 'P', alias = "max-procs", value_name = "N", value_parser = units::slots, help_heading = "Running")]
    pub(super) jobs: Option<Slots>,
    /// Try a failing job N times in all; 0 is for ever
    #[arg(long, value_name = "N", help_heading = "Running")]
    pub(super) retries: Option<u32>,
    /// End a job after this many seconds, such as 90 or 1m30s, or after N% of the median run time
    #[arg(long, value_name = "TIME", value_parser = units::timeout, help_heading = "Running")]
    pub(super) timeout: Option<Timeout>,
    /// When to stop: `now` or `soon`, a comma, and `fail`, `success` or `done` with `=N` or `=N%` [default: never]
    #[arg(long, alias = "halt-on-error", value_name = "WHEN", value_parser = Halt::parse, help_heading = "Running")]
    pub(super) halt: Option<Halt>,
    /// Leave this many seconds between two starts
    #[arg(long, value_name = "TIME", value_parser = units::duration, help_heading = "Running")]
    pub(super) delay: Option<Duration>,
    /// Start a job only while fewer processes run on this machine; written like --jobs
    #[arg(long, value_name = "N", value_parser = units::slots, help_heading = "Running")]
    pub(super) load: Option<Slots>,
    /// Start a job only while this much memory is free, and end the youngest when less than half of it is
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = "Running")]
    pub(super) memfree: Option<u64>,

    /// Print in the order of the values, not as the jobs end
    #[arg(short, long, help_heading = "Output")]
    pub(super) keep_order: bool,
    /// Put the job's values and a tab before each line
    #[arg(long, help_heading = "Output")]
    pub(super) tag: bool,
    /// Print each line as soon as it is complete
    #[arg(long, aliases = ["lb", "line-buffered"], help_heading = "Output")]
    pub(super) line_buffer: bool,
    /// Let the jobs write directly, so that their output mixes
    #[arg(short, long, help_heading = "Output")]
    pub(super) ungroup: bool,
    /// Save each job's output below this folder instead of printing it, or under this name if it has replacement strings
    #[arg(long, aliases = ["res", "result"], value_name = "NAME", help_heading = "Output")]
    pub(super) results: Option<OsString>,
    /// Write a line for each finished job; +FILE appends
    #[arg(long, alias = "jl", value_name = "FILE", help_heading = "Output")]
    pub(super) joblog: Option<PathBuf>,
    /// Leave out the jobs that --joblog or --results already has
    #[arg(long, help_heading = "Output")]
    pub(super) resume: bool,
    /// Leave out the jobs that have succeeded according to --joblog
    #[arg(long, help_heading = "Output")]
    pub(super) resume_failed: bool,
    /// Show a progress bar. All values are read first
    #[arg(long, help_heading = "Output")]
    pub(super) bar: bool,
    /// Show the time that is left. All values are read first
    #[arg(long, help_heading = "Output")]
    pub(super) eta: bool,
    /// Show how many jobs run and have ended
    #[arg(long, help_heading = "Output")]
    pub(super) progress: bool,
}

impl Options {
    pub(super) fn has_blocks(&self) -> bool {
        self.pipe || self.pipepart
    }

    /// The most rows of values, or records, that a job gets.
    pub(super) fn most_for_a_job(&self) -> Option<u64> {
        self.max_replace_args.or(self.max_args)
    }

    /// Whether a job's number stands for other input when the number of slots changes.
    pub(super) fn splits_by_slots(&self) -> bool {
        match self.has_blocks() {
            true => self.pipepart && !matches!(self.block, Some(Block::Bytes(_))),
            false => self.many || self.many_in_context,
        }
    }

    pub(super) fn resumes(&self) -> bool {
        self.resume || self.resume_failed
    }

    /// Whether all jobs are made once before the first one runs, to count them or to compare them with the joblog.
    pub(super) fn needs_total(&self) -> bool {
        self.bar
            || self.eta
            || self.halt.is_some_and(|halt| halt.is_relative())
            || self.resumes() && self.splits_by_slots()
    }

    pub(super) fn check(&self) -> Result {
        if self.resume_failed && self.joblog.is_none() {
            usage!("--resume-failed needs --joblog FILE, which records which jobs have failed");
        } else if self.resume && self.joblog.is_none() && self.results.is_none() {
            usage!("--resume needs --joblog FILE or --results DIR, which record the finished jobs");
        } else if self.resume && self.joblog.is_none() && self.pipepart && self.splits_by_slots() {
            usage!(
                "--results does not record where --pipepart split; give --block SIZE or --joblog FILE to resume"
            );
        } else if self.placeholder.as_ref().is_some_and(|text| text.is_empty()) {
            usage!("-I needs a text to replace, such as -I @");
        } else if self.pipepart && self.most_for_a_job().is_some() {
            usage!("--pipepart cannot count records for -n or -N; use --block, or --pipe");
        } else if self.pipe && !self.pipepart && self.halt.is_some_and(|halt| halt.is_relative()) {
            usage!("with --pipe the number of jobs is unknown; give --halt a count instead of a percentage");
        }
        if self.remote { self.check_remote() } else { Ok(()) }
    }

    fn check_remote(&self) -> Result {
        let refused = [
            (self.ungroup, "--ungroup", "`space cat --follow` shows a running job's output"),
            (self.line_buffer, "--line-buffer", "`space cat --follow` shows a running job's output"),
            (self.load.is_some(), "--load", "takers start only as many jobs as they have cores"),
            (self.memfree.is_some(), "--memfree", "`space run --memory SIZE` reserves memory"),
            (self.delay.is_some(), "--delay", "-j N limits the jobs that run at once"),
            (self.retries == Some(0), "--retries 0", "give a number of tries"),
            (matches!(self.timeout, Some(Timeout::OfMedian(_))), "--timeout N%", "give a time"),
            (
                self.jobs.is_some_and(|slots| !matches!(slots, Slots::Exactly(_))),
                "-j relative to the cores",
                "give the number for all takers together, or leave it out",
            ),
        ];
        match refused.into_iter().find(|(is_given, ..)| *is_given) {
            Some((_, option, instead)) => usage!("{option} cannot hold with --remote; {instead}"),
            None => Ok(()),
        }
    }
}
