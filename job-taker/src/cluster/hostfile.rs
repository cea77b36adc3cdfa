//! Lists a host for each process of a parallel job. Torque and Grid Engine tell `mpirun` only of cores, so it
//! would fill the first node with processes that each have several threads.

use std::path::{Path, PathBuf};

/// In the mailbox.
pub const NAME: &str = "hosts";

/// For the job with this folder.
pub fn path(folder: &Path) -> PathBuf {
    folder.with_file_name(super::allocation::MAILBOX).join(NAME)
}

/// `granted` has a line for each core, or for each host with its number of cores. Each `per_node` processes need `cpus`.
fn lines(granted: &str, per_node: u64, cpus: u64) -> String {
    let mut hosts: Vec<(&str, u64)> = Vec::new();
    for mut words in granted.lines().map(str::split_whitespace) {
        let Some(host) = words.next() else { continue };
        let cores = words.next().and_then(|cores| cores.parse().ok()).unwrap_or(1);
        match hosts.iter_mut().find(|(known, _)| *known == host) {
            Some((_, sum)) => *sum += cores,
            None => hosts.push((host, cores)),
        }
    }
    let repeat = |(host, cores): (&str, u64)| {
        format!("{host}\n").repeat((cores * per_node).div_ceil(cpus.max(1)) as usize)
    };
    hosts.into_iter().map(repeat).collect()
}

/// For the batch job that this process runs in. This blocks.
pub fn of_this_batch_job(per_node: u64, cpus: u64) -> std::io::Result<String> {
    let granted = ["PE_HOSTFILE", "PBS_NODEFILE"].into_iter().find_map(std::env::var_os);
    let alone = || Ok(format!("localhost {cpus}"));
    Ok(lines(&granted.map_or_else(alone, std::fs::read_to_string)?, per_node, cpus))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_gets_the_processes_that_its_cores_are_for() {
        assert_eq!(lines("a\na\na\na\nb\nb\nb\nb\n", 2, 4), "a\na\nb\nb\n");
        assert_eq!(lines("a 6 all.q@a UNDEFINED\nb 2 all.q@b UNDEFINED\n", 2, 4), "a\na\na\nb\n");
    }
}
