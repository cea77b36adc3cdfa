//! Generates a starter site file for this machine.

use crate::os::tool;
use std::time::Duration;

const LOCAL: &str = r#"# No batch system was found on PATH, so jobs run on this machine.
# On a cluster's head node, name it: slurm, sge, pbs, torque or commands.
#backend = "slurm"
#mode = "pilot"

# What to hand out. By default it is all that the machine has.
#cpus = 8
#memory = "16G"
"#;

const CLUSTER: &str = r#"# "pilot" asks for allocations that each run many jobs. "direct" makes a batch job of each job.
mode = "pilot"

# What one node has. By default the batch system is asked.
#cpus = 8
#memory = "16G"

# A folder that the compute nodes see too. By default it is jobspace-work in your home.
#work = "/scratch/me/jobspace"

# For compute nodes that have no route to the server.
#relay_listen = "0.0.0.0:7879"
"#;

const POLICY: &str = r#"
# With a token of the taker role it runs many owners' jobs. Say that they share this account, or
# start it as root with a table [accounts] of owners and their accounts.
#shared_account = true

# What jobs can ask for with --tag.
#tags = ["licence-gaussian"]

# Shell code before each job, which inherits its exports, and after it.
#prologue = "module load vina"
#epilogue = "rm -f core.*"

# When it takes jobs.
#hours = ["Mon-Fri 18:00-08:00", "Sat-Sun"]
#max_load = 2.0
# For batches with a deadline or a budget: what a core-hour costs here.
#price = 0.05
"#;

const TABLES: &str = r#"
[batch]
# The partition or queue, and further options for each submission.
#queue = "short"
#options = ["--account=chemistry"]
# The most batch jobs of single jobs that wait, and the most in all.
#max_queued = 10
#max_jobs = 200

[pilots]
# The most pilots, the most nodes and the time of each, and how long one stays without work.
#max_count = 4
#max_nodes = 1
#time = "1h"
#idle = "30s"
"#;

async fn batch_system() -> Option<&'static str> {
    let has = |program| tool::find(program).is_some();
    let version =
        || tool::run(tool::command(&["qsub".into(), "--version".into()]), b"", Duration::from_secs(10));
    Some(match () {
        // Check for Slurm first, since it ships a `qsub` for PBS users.
        () if has("sbatch") => "slurm",
        () if !has("qsub") => return None,
        () if has("qconf") => "sge",
        () if version().await.is_ok_and(|printed| printed.contains("pbs_version")) => "pbs",
        () => "torque",
    })
}

fn text(backend: Option<&str>, has_mpi: bool) -> String {
    let (start, tables) = backend
        .map_or((LOCAL.into(), ""), |backend| (format!("backend = \"{backend}\"\n\n{CLUSTER}"), TABLES));
    let launcher = format!(
        "{}launcher = [\"mpirun\", \"-np\", \"{{processes}}\"]",
        if has_mpi && backend.is_none() { "" } else { "#" }
    );
    format!(
        "# Try this file with `job-taker check --config FILE`.\n\n{start}\n# What starts the processes of a parallel job.\n{launcher}\n{POLICY}{tables}"
    )
}

/// A commented site file, and the batch system that was found for it.
pub async fn site_file() -> (String, Option<&'static str>) {
    let backend = batch_system().await;
    (text(backend, tool::find("mpirun").is_some()), backend)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_valid_with_and_without_its_examples() {
        for backend in [None, Some("slurm"), Some("sge"), Some("pbs"), Some("torque")] {
            let text = text(backend, true);
            let opened: Vec<_> = text
                .lines()
                .map(|line| line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line))
                .collect();
            assert_eq!(crate::Site::parse(&text).unwrap().uses_batch_system(), backend.is_some());
            assert!(crate::Site::parse(&opened.join("\n")).unwrap().hours.is_some());
        }
    }
}
