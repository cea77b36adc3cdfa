//! Writes --joblog in GNU parallel's format, and reads it for --resume.

use super::{Ended, printer};
use crate::failure::{ErrorContext, Result, usage};
use crate::parallel::Options;
use crate::parallel::input::{Block, Job};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;
use xxhash_rust::xxh3::xxh3_64;

const HEADER: &str = "Seq\tHost\tStarttime\tJobRuntime\tSend\tReceive\tExitval\tSignal\tCommand\n";
/// More than the longest command and the columns before it.
const LINE_BYTES: u64 = 1 << 20;

/// The file, and whether a `+` asks to append to it.
fn path(options: &Options) -> Option<(&Path, bool)> {
    let name = options.joblog.as_ref()?.as_os_str().as_bytes();
    Some((OsStr::from_bytes(name.strip_prefix(b"+").unwrap_or(name)).as_ref(), name.starts_with(b"+")))
}

#[derive(Default)]
pub struct Finished {
    /// The numbers of the jobs that need not run again, a bit for each.
    numbers: HashMap<u64, u64>,
    /// If the split depends on the slots, what each logged job got: the size of its block, or the hash of its command.
    shares: HashMap<u64, u64>,
}

struct Line<'a> {
    number: u64,
    has_succeeded: bool,
    sent: u64,
    command: &'a [u8],
}

fn parse(line: &[u8]) -> Option<Line<'_>> {
    let columns: Vec<_> = line.strip_suffix(b"\n")?.splitn(9, |byte| *byte == b'\t').collect();
    let [number, _, _, _, sent, _, code, signal, command] = columns[..] else { return None };
    let whole = |column| str::from_utf8(column).ok()?.parse().ok();
    let has_succeeded = code == b"0" && signal == b"0";
    Some(Line { number: whole(number)?, has_succeeded, sent: whole(sent).unwrap_or(0), command })
}

/// The format has NUL in place of a command's newlines.
fn as_logged(command: &[u8]) -> Vec<u8> {
    command.iter().map(|byte| if *byte == b'\n' { 0 } else { *byte }).collect()
}

impl Finished {
    /// Also removes a last line that a crash has cut off, so that the next one does not continue it.
    pub fn read(options: &Options) -> Result<Self> {
        let mut finished = Self::default();
        let Some((path, _)) = path(options).filter(|_| options.resumes()) else { return Ok(finished) };
        let mut reader = match File::open(path) {
            _ if path == "-" => {
                usage!("--resume cannot read a joblog from standard output; give --joblog a file")
            }
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(finished),
            opened => BufReader::new(opened.within(path.display())?),
        };
        let (mut line, mut whole_bytes) = (Vec::new(), 0);
        for line_number in 1u64.. {
            line.clear();
            let length =
                reader.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line).within(path.display())? as u64;
            let is_cut_off = !line.ends_with(b"\n") && length < LINE_BYTES;
            if is_cut_off && (line_number > 1 || HEADER.as_bytes().starts_with(&line)) {
                if length > 0 && !options.dry_run {
                    File::options()
                        .write(true)
                        .open(path)
                        .and_then(|file| file.set_len(whole_bytes))
                        .within(path.display())?;
                }
                break;
            }
            match parse(&line) {
                Some(line) => finished.add(&line, options),
                None if line == HEADER.as_bytes() => {}
                None => usage!(
                    "{}: line {line_number} is no line of a joblog; remove it, or name another file",
                    path.display()
                ),
            }
            whole_bytes += length;
        }
        Ok(finished)
    }

    fn add(&mut self, line: &Line, options: &Options) {
        if line.has_succeeded || !options.resume_failed {
            *self.numbers.entry(line.number / 64).or_default() |= 1 << (line.number % 64);
        }
        let share = if options.pipepart { line.sent } else { xxh3_64(line.command) };
        // GNU parallel logs no size for a part.
        if options.splits_by_slots() && share > 0 {
            self.shares.insert(line.number, share);
        }
    }

    /// Refuses a job that had other input when it was logged, since resuming would then lose or repeat some of the input.
    pub fn check_share(&self, number: u64, block: Option<&Block>, command: impl Fn() -> Vec<u8>) -> Result {
        let share = || block.map_or_else(|| xxh3_64(&as_logged(&command())), Block::len);
        if self.shares.get(&number).is_some_and(|logged| *logged != share()) {
            usage!(
                "job {number} is not the one in the joblog, and the input is shared out by the number of slots; resume with the same -j, input and command, or start anew without --resume"
            );
        }
        Ok(())
    }

    pub fn contains(&self, number: u64) -> bool {
        self.numbers.get(&(number / 64)).is_some_and(|bits| bits >> (number % 64) & 1 == 1)
    }
}

pub struct Joblog {
    path: PathBuf,
    /// None for standard output.
    file: Option<File>,
}

impl Joblog {
    pub fn open(options: &Options) -> Result<Option<Self>> {
        let Some((path, appends)) = path(options) else { return Ok(None) };
        let keeps = appends || options.resumes();
        let open = || File::options().create(true).write(true).append(keeps).truncate(!keeps).open(path);
        let file = (path != "-").then(open).transpose().within(path.display())?;
        let is_empty =
            file.as_ref().is_none_or(|file| file.metadata().is_ok_and(|metadata| metadata.len() == 0));
        let mut joblog = Self { path: path.into(), file };
        if is_empty && !appends {
            joblog.write(HEADER.as_bytes())?;
        }
        Ok(Some(joblog))
    }

    fn write(&mut self, line: &[u8]) -> Result {
        match &mut self.file {
            Some(file) => file.write_all(line).within(self.path.display()),
            None => printer::write(0, line),
        }
    }

    pub fn add(&mut self, job: &Job, ended: &Ended) -> Result {
        let Ended { host, sent, received, code, signal, .. } = ended;
        let started = ended.started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let (number, time) = (job.number, ended.time.as_secs_f64());
        let mut line =
            format!("{number}\t{host}\t{started:.3}\t{time:10.3}\t{sent}\t{received}\t{code}\t{signal}\t")
                .into_bytes();
        line.extend(as_logged(&job.command));
        line.push(b'\n');
        self.write(&line)
    }
}
