//! What runs on a taker: a submitted script, and its `srun` steps.

mod folder;
mod interactive;
mod processes;
mod script;
mod srun;
mod streams;
mod variables;

pub use folder::JobFolder;
pub use script::run_script;
pub use srun::srun;

use rustix::process::Resource;

/// The limits that a job takes over from its submitter.
pub const LIMITS: [Resource; 3] = [Resource::Stack, Resource::Nofile, Resource::Core];
