//! Turns a taker's work into batch jobs: one for each job, or pilots that are takers themselves.

mod allocation;
pub mod builds;
mod client;
mod cluster;
mod direct;
pub mod extension;
mod fleet;
mod folder;
mod forecast;
pub mod hostfile;
pub mod mailbox;
mod pilot;
mod plan;
mod refusals;
pub mod scheduler;
mod submitter;
mod trial;
mod tuner;

pub use client::Notice;
pub use cluster::{AdoptableJob, Cluster};
pub use direct::{BatchJob, RUN, backend_for};
pub use fleet::{Fleet, FleetInputs};
pub use forecast::Starts;
pub use pilot::try_reach;
pub use trial::try_sizes;
