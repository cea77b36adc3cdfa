//! Makes jobs of the sources, one at a time, so that the first can run while the input still flows.

mod grouping;
mod parts;
mod pipe;
mod records;
mod rows;
mod source;

use super::Options;
use super::buffer::Buffer;
use super::output::{Finished, Results};
use super::shell::Shell;
use super::template::{Filling, Template, Value};
use crate::failure::{Result, usage};
use grouping::Grouping;
use parts::Parts;
use pipe::Pipe;
use source::Origin;
use std::io::{BufRead, Read};
use std::sync::Arc;

/// What Linux allows in one argument, here the shell's.
const COMMAND_BYTES: usize = (128 << 10) - 1;

/// A job's standard input.
pub struct Block {
    header: Arc<[u8]>,
    body: Buffer,
}

impl Block {
    pub fn len(&self) -> u64 {
        self.header.len() as u64 + self.body.len()
    }

    pub fn reader(&self) -> Box<dyn BufRead + '_> {
        Box::new(self.header.chain(self.body.reader()))
    }
}

pub struct Job {
    /// From 1. Jobs that --resume leaves out are counted too.
    pub number: u64,
    pub command: Vec<u8>,
    /// The values with spaces between them, and a tab, if --tag is given.
    pub tag: Option<Vec<u8>>,
    pub stdin: Option<Block>,
    pub results: Option<super::output::Place>,
}

enum Maker {
    Values(Box<Grouping>),
    Pipe(Pipe),
    Parts(Parts),
}

pub struct Jobs {
    maker: Maker,
    command: Template,
    results: Option<Results>,
    /// The jobs to leave out according to --joblog.
    finished: Finished,
    resumes_by_results: bool,
    tags: bool,
    number: u64,
    /// How many jobs will run, if that is needed and can be known.
    pub total: Option<u64>,
}

impl Jobs {
    /// This reads all of the input if an option needs the number of jobs.
    pub fn open(options: &Options, shell: &Shell, slots: usize) -> Result<Self> {
        let (command, listed) = source::split(&options.words);
        let named = options.arg_file.iter().map(|path| (Origin::File(path.clone()), false));
        let mut origins: Vec<_> = named.chain(listed).collect();
        let mut names = Vec::new();
        let maker = if options.has_blocks() && command.is_empty() {
            usage!("--pipe and --pipepart need a command that reads the blocks, such as `wc -l`");
        } else if options.pipepart {
            let path = |(origin, _)| if let Origin::File(path) = origin { Some(path) } else { None };
            match origins.into_iter().map(path).collect::<Option<Vec<_>>>() {
                Some(paths) if !paths.is_empty() => Maker::Parts(Parts::new(paths, options, slots)?),
                _ => {
                    usage!("--pipepart splits files and takes no values; name them with -a FILE or :::: FILE")
                }
            }
        } else if options.pipe && !origins.is_empty() {
            usage!("--pipe splits standard input and takes no values; for a file, use --pipepart -a FILE");
        } else if options.pipe {
            Maker::Pipe(Pipe::new(options)?)
        } else {
            if origins.is_empty() {
                origins.push((Origin::File("-".into()), false));
                if std::io::IsTerminal::is_terminal(&std::io::stdin()) {
                    super::say(
                        "reading values from the terminal; end them with Ctrl-D, or give them after :::",
                    );
                }
            }
            // A command that will be refused should not first wait for a header.
            Template::plain(command, options, &[])?;
            let rows = rows::Rows::open(&origins, options)?;
            names.clone_from(&rows.names);
            Maker::Values(Box::new(Grouping::new(rows, options, slots)))
        };
        let mut jobs = Self {
            maker,
            command: Template::command(command, options, &names, shell.quoting())?,
            results: Results::new(options, names)?,
            finished: Finished::read(options)?,
            resumes_by_results: options.resume && options.joblog.is_none(),
            tags: options.tag,
            number: 0,
            total: None,
        };
        if options.needs_total() && !matches!(jobs.maker, Maker::Pipe(_)) {
            jobs.count()?;
        }
        Ok(jobs)
    }

    fn count(&mut self) -> Result {
        let mut total = 0;
        while self.next(1)?.is_some() {
            total += 1;
        }
        match &mut self.maker {
            Maker::Values(grouping) => grouping.rewind(),
            Maker::Parts(parts) => parts.rewind(),
            Maker::Pipe(_) => {}
        }
        (self.number, self.total) = (0, Some(total));
        Ok(())
    }

    /// The next job, to run in this slot.
    pub fn next(&mut self, slot: usize) -> Result<Option<Job>> {
        loop {
            let made: Option<(Vec<Vec<Value>>, _)> = match &mut self.maker {
                Maker::Values(grouping) => grouping.next(&self.command)?.map(|rows| (rows, None)),
                Maker::Pipe(pipe) => pipe.next()?.map(|block| (Vec::new(), Some(block))),
                Maker::Parts(parts) => parts.next()?.map(|block| (Vec::new(), Some(block))),
            };
            let Some((rows, stdin)) = made else { return Ok(None) };
            self.number += 1;
            // GNU parallel fills in one empty value with --pipe, and none with --pipepart.
            let values = if matches!(self.maker, Maker::Pipe(_)) { vec![Vec::new()] } else { rows.concat() };
            let filling = Filling { values: &values, number: self.number, slot };
            self.finished.check_share(self.number, stdin.as_ref(), || self.command.fill(filling))?;
            if self.finished.contains(self.number) {
                continue;
            }
            let results = self.results.as_ref().map(|results| results.place(&rows, filling));
            if self.resumes_by_results && results.as_ref().is_some_and(|place| place.is_complete()) {
                continue;
            }
            let command = self.command.fill(filling);
            if command.len() > COMMAND_BYTES {
                usage!(
                    "the command of job {} has {} bytes, and the limit is {COMMAND_BYTES}; pass large data in a file, or with --pipe",
                    self.number,
                    command.len()
                );
            }
            let tag = self.tags.then(|| [values.join(&b' '), vec![b'\t']].concat());
            return Ok(Some(Job { number: self.number, command, tag, stdin, results }));
        }
    }
}
