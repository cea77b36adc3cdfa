//! Writes --joblog in GNU parallel's format, and reads it for --resume.

use super::{Ended, printer};
use crate::failure::{ErrorContext, Result, usage};
use crate::parallel::Options;
use crate::parallel::input::Job;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

const HEADER: &str = "Seq\tHost\tStarttime\tJobRuntime\tSend\tReceive\tExitval\tSignal\tCommand\n";
/// More than the longest command and the columns before it.
const LINE_BYTES: u64 = 1 << 20;

/// The file, and whether a `+` asks to append to it.
fn path(options: &Options) -> Option<(&Path, bool)> {
    let name = options.joblog.as_ref()?.as_os_str().as_bytes();
    Some((OsStr::from_bytes(name.strip_prefix(b"+").unwrap_or(name)).as_ref(), name.starts_with(b"+")))
}

fn resumes(options: &Options) -> bool {
    options.resume || options.resume_failed
}

/// The numbers of the jobs that need not run again, a bit for each.
#[derive(Default)]
pub struct Finished(HashMap<u64, u64>);

/// A line's job, and whether that succeeded.
fn parse(line: &[u8]) -> Option<(u64, bool)> {
    let columns: Vec<_> = line.splitn(9, |byte| *byte == b'\t').collect();
    let [number, _, _, _, _, _, code, signal, _] = columns[..] else { return None };
    Some((str::from_utf8(number).ok()?.parse().ok()?, code == b"0" && signal == b"0"))
}

impl Finished {
    /// Also removes a last line that a crash has cut off, so that the next one does not continue it.
    pub fn read(options: &Options) -> Result<Self> {
        let mut finished = Self::default();
        let Some((path, _)) = path(options).filter(|_| resumes(options)) else { return Ok(finished) };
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
                Some((_, false)) if options.resume_failed => {}
                Some((number, _)) => *finished.0.entry(number / 64).or_default() |= 1 << (number % 64),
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

    pub fn contains(&self, number: u64) -> bool {
        self.0.get(&(number / 64)).is_some_and(|bits| bits >> (number % 64) & 1 == 1)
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
        let keeps = appends || resumes(options);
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
        // The format has NUL in place of a command's newlines.
        line.extend(job.command.iter().map(|byte| if *byte == b'\n' { 0 } else { *byte }));
        line.push(b'\n');
        self.write(&line)
    }
}
