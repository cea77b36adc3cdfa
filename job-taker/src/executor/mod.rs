//! Takes one job from its inputs to its result. Its program runs on a [`Backend`]: the spawner, or a batch job.

mod backend;
pub mod checkpoint;
mod command;
mod container;
mod context;
mod control;
mod execution;
mod job;
mod live;
pub mod messages;
mod rounds;
mod rules;
pub mod scripts;
mod services;
pub mod software;
pub mod spawner;
mod threads;
mod undo;

pub use backend::{Backend, Staging};
pub use context::JobContext;
pub use control::{Control, Progress};
pub use job::{AttemptOutcome, Job};
