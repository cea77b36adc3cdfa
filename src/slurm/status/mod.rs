//! The commands that show and control jobs: `squeue`, `sacct`, `scancel`, `scontrol`, `sinfo` and `sacctmgr`.

mod cluster;
mod columns;
mod jobs;
mod query;
mod sacct;
mod sacctmgr;
mod scancel;
mod scontrol;
mod sinfo;
mod squeue;

pub use cluster::Cluster;
pub use query::{Query, select};
pub use {
    sacct::sacct, sacctmgr::sacctmgr, scancel::scancel, scontrol::scontrol, sinfo::sinfo, squeue::squeue,
};

use jiff::{SignedDuration, Timestamp};

/// How long `squeue` and `scontrol` list a job after its end. It is Slurm's default.
const MIN_JOB_AGE: SignedDuration = SignedDuration::from_secs(300);

fn oldest_listed() -> Timestamp {
    Timestamp::now() - MIN_JOB_AGE
}

/// There is only one cluster.
const CLUSTERS: &str = "M:clusters= cluster>clusters= local federation v:verbose";
