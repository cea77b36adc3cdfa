//! Measures a lower bound of the memory that a job's processes use together.

use super::processes::Stat;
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

/// One process's share of memory. Pages of mapped files do not count, since the kernel can reclaim them.
fn share(pid: i32, rollup: &io::Result<String>, sharers: u64) -> u64 {
    let resident = |text: &str| Some(bytes(text, "RssAnon")? + bytes(text, "RssShmem")?);
    match rollup {
        Ok(rollup) => match bytes(rollup, "Pss_Anon").zip(bytes(rollup, "Pss_Shmem")) {
            Some((anonymous, shared)) => anonymous + shared,
            // Kernels before 5.3 do not split `Pss` into anonymous, shared and file pages.
            None => bytes(rollup, "Pss").min(resident(&status(pid))).unwrap_or(0),
        },
        // `smaps_rollup` is unreadable if the process has ended or hides it. Assume that all such processes share their memory.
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
        // After `vfork`, a child reports its parent's memory, which must not count twice.
        Some(own) if text(&stat.parent) == Some(own) && stat.is_forked => 0,
        _ => share(*pid, &rollups[pid], hidden),
    };
    processes.iter().map(of).collect()
}

/// The total memory of these processes. They are read one by one, and when one exits meanwhile, the others' shares grow. Taking
/// the lower of two readings for each process avoids counting those pages twice.
pub fn used(processes: &[(i32, Stat)]) -> u64 {
    shares(processes).into_iter().zip(shares(processes)).map(|(first, second)| first.min(second)).sum()
}

/// An upper bound of how much of a process's resident memory can be pages of files.
pub fn mapped(pid: i32) -> u64 {
    let status = status(pid);
    let of = |key| bytes(&status, key).unwrap_or(0);
    of("VmSize").saturating_sub(of("VmData") + of("VmStk"))
}
