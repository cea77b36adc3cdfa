//! Writes an MPI hostfile with one line for each process. Torque and Grid Engine tell `mpirun` only about cores, so it would
//! otherwise fill the first node with multi-threaded processes.

/// The hostfile's name in the mailbox.
pub const NAME: &str = "hosts";

/// Converts the batch system's host list. Grid Engine lists each host with the cores that its parallel environment granted, and
/// each `cpus` cores get `per_node` processes. PBS only repeats host names, and each host gets `per_node` processes.
fn lines(granted: &str, per_node: u64, cpus: u64) -> String {
    let mut hosts: Vec<(&str, Option<u64>)> = Vec::new();
    for mut words in granted.lines().map(str::split_whitespace) {
        let Some(host) = words.next() else { continue };
        let cores = words.next().and_then(|cores| cores.parse().ok());
        match hosts.iter_mut().find(|(known, _)| *known == host) {
            Some((_, sum)) => *sum = sum.zip(cores).map(|(sum, cores)| sum + cores),
            None => hosts.push((host, cores)),
        }
    }
    let processes =
        |cores: Option<u64>| cores.map_or(per_node, |cores| (cores * per_node).div_ceil(cpus.max(1)));
    hosts.into_iter().map(|(host, cores)| format!("{host}\n").repeat(processes(cores) as usize)).collect()
}

/// The hostfile for the batch job that this process runs in, if the batch system lists its hosts. This blocks.
pub fn of_this_batch_job(per_node: u64, cpus: u64) -> std::io::Result<Option<String>> {
    let granted = ["PE_HOSTFILE", "PBS_NODEFILE"].into_iter().find_map(std::env::var_os);
    // A job with one slot has no parallel environment.
    let alone = std::env::var_os("SGE_ROOT").map(|_| "localhost".into());
    Ok(granted
        .map(std::fs::read_to_string)
        .transpose()?
        .or(alone)
        .map(|granted| lines(&granted, per_node, cpus)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_gets_the_processes_that_its_cores_are_for() {
        assert_eq!(lines("a\na\na\na\nb\nb\nb\nb\n", 2, 4), "a\na\nb\nb\n");
        assert_eq!(lines("a\na\nb\nb\n", 2, 8), "a\na\nb\nb\n");
        assert_eq!(lines("a 6 all.q@a UNDEFINED\nb 2 all.q@b UNDEFINED\n", 2, 4), "a\na\na\nb\n");
    }
}
