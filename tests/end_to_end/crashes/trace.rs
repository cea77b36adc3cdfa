//! Records a program's calls to the file system with strace, and its replies to requests.

use rustix::process::{Pid, Signal, kill_process};
use std::collections::HashMap;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use test_support::world::Process;

/// Calls that a program has no use for are traced too, so that their use is noticed.
const CALLS: &str = "openat,write,pwrite64,writev,sendto,lseek,ftruncate,fallocate,fsync,fdatasync,?rename,renameat,renameat2,?unlink,unlinkat,?mkdir,mkdirat,?rmdir,?link,linkat,?symlink,symlinkat,copy_file_range,pwritev,sendfile";

/// The arguments with which strace writes a trace that [`read`] understands.
pub fn arguments(trace: &Path) -> Vec<String> {
    let options = format!("-f --seccomp-bpf -qq -y -xx -s 100000000 -e signal=none -e trace={CALLS} -o");
    options.split(' ').map(String::from).chain([trace.display().to_string()]).collect()
}

/// Sends the traced program a signal, and waits until its trace is whole.
pub fn end(strace: &mut Process, signal: Signal) {
    if let Ok(None) = strace.0.try_wait() {
        let children =
            std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", strace.0.id())).unwrap();
        let programs = children.split_whitespace().filter_map(|id| Pid::from_raw(id.parse().ok()?));
        programs.for_each(|program| _ = kill_process(program, signal));
    }
    strace.exit_code();
}

/// Paths are relative to the folder under test.
#[derive(Debug, Clone)]
pub enum Call {
    Open {
        path: PathBuf,
        creates: bool,
        truncates: bool,
        appends: bool,
    },
    MakeFolder(PathBuf),
    /// At an offset, or where the last write or seek has ended.
    Write(PathBuf, Option<usize>, Vec<u8>),
    Seek(PathBuf, usize),
    Resize(PathBuf, usize),
    PunchHole(PathBuf, usize, usize),
    Rename(PathBuf, PathBuf),
    Link(PathBuf, PathBuf),
    /// A link to a file elsewhere, whose bytes nobody has synced.
    Adopt(PathBuf, Vec<u8>),
    Symlink(PathBuf, Vec<u8>),
    Remove(PathBuf),
    /// With the number of calls that have ended while it ran, which it need not cover.
    Sync(PathBuf, usize),
    /// Bytes that go to a socket or to standard error.
    Output(Vec<u8>),
}

impl Call {
    /// What it changes or syncs.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Open { path, .. }
            | Self::MakeFolder(path)
            | Self::Write(path, ..)
            | Self::Seek(path, _)
            | Self::Resize(path, _)
            | Self::PunchHole(path, ..)
            | Self::Rename(_, path)
            | Self::Link(_, path)
            | Self::Adopt(path, _)
            | Self::Symlink(path, _)
            | Self::Remove(path)
            | Self::Sync(path, _) => Some(path),
            Self::Output(_) => None,
        }
    }
}

/// The bytes that strace shows as `\x41\x42`.
fn unescape(text: &str) -> Vec<u8> {
    let (text, mut bytes) = (text.as_bytes(), Vec::with_capacity(text.len() / 4));
    let digit = |digit: u8| if digit < b'a' { digit - b'0' } else { digit - b'a' + 10 };
    let mut at = 0;
    // Most of what a journal writes is zeros, and tests are not optimised.
    let zeros = "\\x00".repeat(256);
    while at + 4 <= text.len() && text[at] == b'\\' {
        if at % 1024 == 0 && text[at..].starts_with(zeros.as_bytes()) {
            bytes.resize(bytes.len() + 256, 0);
            at += 1024;
        } else {
            bytes.push(digit(text[at + 2]) << 4 | digit(text[at + 3]));
            at += 4;
        }
    }
    bytes
}

fn as_path(escaped: &str) -> PathBuf {
    std::ffi::OsString::from_vec(unescape(escaped)).into()
}

/// The path behind a descriptor, as in `5</data/file>`. A file without a name is of no interest.
fn described(argument: &str) -> Option<PathBuf> {
    let path = as_path(argument.split_once('<')?.1);
    (!argument.ends_with("(deleted)")).then_some(path)
}

fn string(argument: &str) -> Vec<u8> {
    unescape(&argument[argument.find('"').map_or(argument.len(), |quote| quote + 1)..])
}

/// `calls_since` have ended since it began.
fn parse(root: &Path, line: &str, calls_since: usize) -> Option<Call> {
    let (name, rest) = line.split_once('(')?;
    let (arguments, result) = rest.rsplit_once("= ")?;
    let count: usize = result.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
    let arguments: Vec<&str> =
        arguments.trim_end().strip_suffix(')')?.split(',').map(str::trim_start).collect();
    let inside = |path: PathBuf| Some(path.strip_prefix(root).ok()?.to_owned());
    let (file, number) =
        (|| inside(described(arguments[0])?), |at: usize| arguments[at].parse::<usize>().unwrap());
    let path = |at: usize| inside(as_path(&arguments[at][1..]));
    let path_at = |at: usize| inside(described(arguments[at])?.join(as_path(&arguments[at + 1][1..])));
    let is_output = || {
        arguments[0].starts_with("2<")
            || described(arguments[0]).is_some_and(|path| path.to_string_lossy().starts_with("socket:"))
    };
    let written = || {
        let strings = arguments[1..]
            .iter()
            .filter(|argument| argument.as_bytes().iter().take(12).any(|byte| *byte == b'"'));
        let mut bytes = strings.map(|argument| string(argument)).collect::<Vec<_>>().concat();
        bytes.truncate(count);
        bytes
    };
    Some(match name {
        "openat" => {
            let has = |flag| arguments[2].contains(flag);
            let path = inside(described(result)?).filter(|_| !has("O_RDONLY"))?;
            Call::Open { path, creates: has("O_CREAT"), truncates: has("O_TRUNC"), appends: has("O_APPEND") }
        }
        "write" | "writev" | "sendto" if is_output() => Call::Output(written()),
        "write" | "writev" => Call::Write(file()?, None, written()),
        "pwrite64" => Call::Write(file()?, Some(number(3)), written()),
        "lseek" => Call::Seek(file()?, count),
        "ftruncate" => Call::Resize(file()?, number(1)),
        "fallocate" if arguments[1].contains("PUNCH_HOLE") => Call::PunchHole(file()?, number(2), number(3)),
        "fallocate" => Call::Resize(file()?, number(2) + number(3)),
        "fsync" | "fdatasync" => Call::Sync(file()?, calls_since),
        "mkdir" => Call::MakeFolder(path(0)?),
        "mkdirat" => Call::MakeFolder(path_at(0)?),
        "unlink" | "rmdir" => Call::Remove(path(0)?),
        "unlinkat" => Call::Remove(path_at(0)?),
        "rename" => Call::Rename(path(0)?, path(1)?),
        "renameat" | "renameat2" => Call::Rename(path_at(0)?, path_at(2)?),
        "link" | "linkat" => {
            let (from, to) = if name == "link" { (path(0), path(1)?) } else { (path_at(0), path_at(2)?) };
            from.map_or_else(
                || Call::Adopt(to.clone(), std::fs::read(root.join(&to)).unwrap()),
                |from| Call::Link(from, to.clone()),
            )
        }
        "symlink" => Call::Symlink(path(1)?, string(arguments[0])),
        "symlinkat" => Call::Symlink(path_at(1)?, string(arguments[0])),
        _ => file().map(|path| panic!("{name} on {} cannot be replayed", path.display()))?,
    })
}

/// The calls that have succeeded on something below `root`, in the order of their ends.
pub fn read(trace: &Path, root: &Path) -> Vec<Call> {
    let (text, mut calls, mut begun) = (std::fs::read_to_string(trace).unwrap(), Vec::new(), HashMap::new());
    for (thread, line) in text.lines().filter_map(|line| line.split_once(' ')) {
        let line = line.trim_start();
        let call = if let Some(start) = line.strip_suffix(" <unfinished ...>") {
            begun.insert(thread, (start, calls.len()));
            None
        } else if let Some((_, end)) = line.strip_prefix("<...").and_then(|line| line.split_once(" resumed>"))
        {
            begun
                .remove(thread)
                .and_then(|(start, before)| parse(root, &format!("{start}{end}"), calls.len() - before))
        } else {
            parse(root, line, 0)
        };
        calls.extend(call);
    }
    calls
}
