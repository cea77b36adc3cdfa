//! Measures the memory that a job's processes use together, and never more than that.

use super::process_tree::Stat;
use std::collections::HashMap;
use std::{fs, io};

/// Bytes under a key such as `Pss_Anon`, in a file of `/proc`.
fn bytes(text: &str, key: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

fn status(pid: i32) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).unwrap_or_default()).into()
}

/// Pages of mapped files do not count, since the kernel takes them back when it needs them.
fn share(pid: i32, rollup: &io::Result<String>, sharers: u64) -> u64 {
    let resident = |text: &str| Some(bytes(text, "RssAnon")? + bytes(text, "RssShmem")?);
    match rollup {
        Ok(rollup) => match bytes(rollup, "Pss_Anon").zip(bytes(rollup, "Pss_Shmem")) {
            Some((anonymous, shared)) => anonymous + shared,
            // Kernels before 5.3 do not tell the kinds apart here.
            None => bytes(rollup, "Pss").min(resident(&status(pid))).unwrap_or(0),
        },
        // The process has ended, and so has no such figures, or it hides how much of its memory it shares.
        Err(_) => resident(&status(pid)).unwrap_or(0) / sharers,
    }
}

/// Each process's memory, with a shared page divided among those that share it.
fn shares(processes: &[(i32, Stat)]) -> Vec<u64> {
    let read = |(pid, _): &(i32, Stat)| (*pid, fs::read_to_string(format!("/proc/{pid}/smaps_rollup")));
    let rollups: HashMap<i32, io::Result<String>> = processes.iter().map(read).collect();
    let hidden = rollups.values().filter(|rollup| rollup.is_err()).count() as u64;
    let text = |pid: &i32| rollups.get(pid)?.as_ref().ok();
    let of = |(pid, stat): &(i32, Stat)| match text(pid) {
        // After `vfork`, a child reports the very memory of its parent.
        Some(own) if text(&stat.parent) == Some(own) && stat.is_forked => 0,
        _ => share(*pid, &rollups[pid], hidden),
    };
    processes.iter().map(of).collect()
}

/// Processes are read one after another, and a process's share grows when another ends meanwhile. The lower
/// of two readings leaves out the one that has ended, or else what the others have got from it.
pub fn used(processes: &[(i32, Stat)]) -> u64 {
    shares(processes).into_iter().zip(shares(processes)).map(|(first, second)| first.min(second)).sum()
}

/// How much of a process's resident memory could come to be pages of files.
pub fn mapped(pid: i32) -> u64 {
    let status = status(pid);
    let of = |key| bytes(&status, key).unwrap_or(0);
    of("VmSize").saturating_sub(of("VmData") + of("VmStk"))
}
