//! The names that takers share with the Slurm front, which is our own set of Slurm's commands.

pub const COMMANDS: [&str; 8] =
    ["sbatch", "squeue", "sacct", "scancel", "scontrol", "sinfo", "srun", "sacctmgr"];

/// A file in each folder that holds the front's commands.
pub const MARKER: &str = ".jobspace-slurm";

/// With this variable set, the front's commands run those of the real Slurm.
pub const USE_REAL: &str = "SPACE_REAL_SLURM";

/// The application of the front's jobs. A taker runs it by starting its own program with [`RUN_SCRIPT`].
pub const APPLICATION: &str = "SlurmScript";
pub const RUN_SCRIPT: &str = "--run-slurm-script";
