//! Finds a job's processes in `/proc`, and signals them.
//!
//! The few fields that are needed are parsed by hand. `procfs-core` 0.18 rejects the `status` of a process whose name is not
//! UTF-8, so a job could hide its user and its memory by renaming itself. It also takes 15 µs for that file where a search takes
//! under 2, and the spawner's only thread reads it ten times a second for each process with a memory limit.

use super::spawn;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

/// `PF_FORKNOEXEC` among a process's flags.
const FORKED_WITHOUT_EXEC: i64 = 0x40;

pub struct Stat {
    pub name: String,
    /// The process is running, or waiting for a core or the disk.
    pub is_running: bool,
    /// It has not executed a program since it was forked.
    pub is_forked: bool,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    pub threads: u64,
    pub resident: u64,
    /// The CPU time of the process and of the children that it has waited for.
    pub cpu: Duration,
}

impl Stat {
    /// Whether the process is in the session or process group of the job whose first process is `first`.
    pub fn is_led_by(&self, first: i32) -> bool {
        self.session == first || self.group == first
    }
}

pub fn stat(pid: i32) -> Option<Stat> {
    let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    // The program's name is in parentheses, and may contain any character.
    let (name, fields) = text.split_once(" (")?.1.rsplit_once(") ")?;
    let fields: Vec<&str> = fields.split(' ').collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<i64>().ok();
    let resident = field(24)? as u64 * rustix::param::page_size() as u64;
    let ticks = (14..=17).map(field).sum::<Option<i64>>()?;
    let cpu = Duration::from_millis(ticks as u64 * 1000 / rustix::param::clock_ticks_per_second());
    Some(Stat {
        name: name.into(),
        is_running: matches!(fields[0], "R" | "D"),
        is_forked: field(9)? & FORKED_WITHOUT_EXEC != 0,
        cpu,
        parent: field(4)? as i32,
        group: field(5)? as i32,
        session: field(6)? as i32,
        threads: field(20)? as u64,
        resident,
    })
}

/// The stats of those processes that still exist.
pub fn stats(pids: &[i32]) -> Vec<(i32, Stat)> {
    pids.iter().filter_map(|pid| Some((*pid, stat(*pid)?))).collect()
}

/// The bytes that a process and the children that it has waited for have written, to anything.
pub fn bytes_written(pid: i32) -> Option<u64> {
    let counts = fs::read_to_string(format!("/proc/{pid}/io")).ok()?;
    counts.lines().find_map(|line| line.strip_prefix("wchar: "))?.parse().ok()
}

pub fn first_argument(pid: i32) -> Option<String> {
    fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?.split('\0').nth(1).map(String::from)
}

pub fn has_argument(pid: i32, argument: &str) -> bool {
    fs::read(format!("/proc/{pid}/cmdline"))
        .is_ok_and(|words| words.split(|byte| *byte == 0).any(|word| word == argument.as_bytes()))
}

pub fn all() -> impl Iterator<Item = i32> {
    numbered("/proc")
}

pub fn threads(pid: i32) -> impl Iterator<Item = i32> {
    numbered(&format!("/proc/{pid}/task"))
}

/// The links in `/proc` to what a process has open for writing.
pub fn open_for_writing(pid: i32) -> impl Iterator<Item = std::path::PathBuf> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    // A link's own permissions tell how the file was opened.
    links.filter(|link| link.metadata().is_ok_and(|link| link.mode() & 0o200 != 0)).map(|link| link.path())
}

fn numbered(folder: &str) -> impl Iterator<Item = i32> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn listed_children(pid: i32, thread: i32) -> Option<Vec<i32>> {
    let list = fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).ok()?;
    Some(numbers(&list))
}

fn numbers(list: &str) -> Vec<i32> {
    list.split_whitespace().filter_map(|number| number.parse().ok()).collect()
}

/// For kernels that keep no list of children.
fn searched_children(pid: i32) -> Vec<i32> {
    numbered("/proc").filter(|other| stat(*other).is_some_and(|stat| stat.parent == pid)).collect()
}

/// The spawner's children. As a subreaper, it has the orphans of all jobs among them.
pub struct Children(Option<fs::File>);

impl Children {
    /// The list stays open, since it is read after every job.
    pub fn new() -> Self {
        Self(fs::File::open("/proc/thread-self/children").ok())
    }

    pub fn list(&self) -> Vec<i32> {
        let (own, mut list) = (std::process::id() as i32, [0; 2048]);
        match self.0.as_ref().and_then(|file| file.read_at(&mut list, 0).ok()) {
            Some(length) if length < list.len() => numbers(&String::from_utf8_lossy(&list[..length])),
            _ => listed_children(own, own).unwrap_or_else(|| searched_children(own)),
        }
    }
}

/// These processes and all below them.
pub fn with_descendants(mut all: Vec<i32>) -> Vec<i32> {
    let mut next = 0;
    while let Some(&pid) = all.get(next) {
        let listed: Option<Vec<Vec<i32>>> =
            numbered(&format!("/proc/{pid}/task")).map(|thread| listed_children(pid, thread)).collect();
        all.extend(listed.map_or_else(|| searched_children(pid), |lists| lists.concat()));
        next += 1;
    }
    all
}

/// What tells a file from all others. An inode's number is unique only on its device.
#[derive(Debug, Clone, Copy)]
pub struct FileId {
    /// None if the file was seen on another machine, which numbers its devices differently.
    pub device: Option<u64>,
    pub inode: u64,
}

impl FileId {
    pub fn of(file: &fs::Metadata) -> Self {
        Self { device: Some(file.dev()), inode: file.ino() }
    }

    pub fn may_be(&self, other: &Self) -> bool {
        self.inode == other.inode && self.device.zip(other.device).is_none_or(|(one, other)| one == other)
    }
}

/// The regular files that a job's processes have open for writing.
pub fn files_being_written(first: u32) -> Vec<FileId> {
    let first = first as i32;
    // The job's orphaned processes are now children of the spawner, so search there too.
    let siblings = stat(first).map(|first| with_descendants(vec![first.parent])).unwrap_or_default();
    let in_session = siblings.into_iter().filter(|pid| stat(*pid).is_some_and(|stat| stat.is_led_by(first)));
    let processes =
        in_session.chain(with_descendants(vec![first])).collect::<std::collections::BTreeSet<_>>();
    processes
        .into_iter()
        .flat_map(open_for_writing)
        .filter_map(|link| link.metadata().ok())
        .filter(fs::Metadata::is_file)
        .map(|file| FileId::of(&file))
        .collect()
}

/// A process's real user.
pub fn user(pid: i32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix("Uid:"))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

/// An environment variable of a process, as it was when the process started.
pub fn variable(pid: i32, name: &str) -> Option<Vec<u8>> {
    find_variable(&fs::read(format!("/proc/{pid}/environ")).ok()?, name)
}

fn find_variable(env: &[u8], name: &str) -> Option<Vec<u8>> {
    env.split(|byte| *byte == 0)
        .find_map(|variable| variable.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
        .map(Vec::from)
}

/// Kills the job processes whose working directory is below `folder`, including any that they start meanwhile.
pub fn kill_all_in(folder: &std::path::Path) {
    let is_inside =
        |pid: &i32| fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd.starts_with(folder));
    // A process has an empty environment during `exec`, so that counts as a job. A user's shell never has an empty one.
    let is_a_jobs = |pid: &i32| {
        fs::read(format!("/proc/{pid}/environ"))
            .is_ok_and(|env| env.is_empty() || find_variable(&env, "SPACE_JOB_ID").is_some())
    };
    let mut killed = std::collections::HashSet::new();
    loop {
        let before = killed.len();
        let found = numbered("/proc").filter(is_inside).filter(is_a_jobs);
        found.filter(|pid| killed.insert(*pid)).for_each(|pid| signal(pid, Signal::KILL));
        if killed.len() == before {
            return;
        }
    }
}

/// Sends a signal. Errors are ignored, since the process may have exited meanwhile.
pub fn signal(pid: i32, signal: Signal) {
    Pid::from_raw(pid).map(|pid| kill_process(pid, signal));
}

pub fn signal_group(group: i32, signal: Signal) {
    Pid::from_raw(group).map(|group| kill_process_group(group, signal));
}

/// The running program. This path works even after its file has been replaced.
pub const OWN_PROGRAM: &str = "/proc/self/exe";

/// Kills and reaps all processes below this one.
pub fn kill_descendants() {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        std::iter::from_fn(spawn::reap).for_each(drop);
        let all = with_descendants(Children::new().list());
        if all.is_empty() || Instant::now() > deadline {
            return;
        }
        all.into_iter().for_each(|pid| signal(pid, Signal::KILL));
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_being_written_is_told_from_the_same_inode_on_another_device() {
        let (file, (_reader, pipe)) = (tempfile::tempfile().unwrap(), std::io::pipe().unwrap());
        let pipe = fs::File::from(std::os::fd::OwnedFd::from(pipe));
        let (written, open) =
            (FileId::of(&file.metadata().unwrap()), files_being_written(std::process::id()));
        let is_open = |file: FileId| open.iter().any(|open| open.may_be(&file));
        assert!(is_open(written));
        assert!(is_open(FileId { device: None, ..written }));
        assert!(!is_open(FileId { device: Some(u64::MAX), ..written }));
        assert!(!is_open(FileId::of(&pipe.metadata().unwrap())));
    }
}
