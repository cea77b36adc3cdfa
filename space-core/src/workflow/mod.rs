//! Tracks dependencies between jobs: the steps of a workflow, and batches that wait for other batches. It says which jobs may
//! start and which never will, and `jobs/steps.rs` acts on that.
//!
//! Which jobs are blocked is not stored. It is derived from the graph and the jobs' outcomes, by the same code as after a restart.

mod as_run;
mod build;
mod dependants;
mod explain;
mod handling;
mod inputs;
mod io_task;
mod readers;
mod readiness;
mod remaking;
mod review;
mod tally;
mod urgency;
mod waits;

pub use as_run::describe_as_run;
pub use dependants::{all_dependants, partial_readers};
pub use explain::{list_steps, why_blocked};
pub use handling::{count_failed, count_handled, has_succeeded, worth_retrying};
pub use inputs::add_step_inputs;
pub use io_task::{
    IoKind, IoResult, IoTask, Listing, followed_length, has_io_task, keep_io_result, listed_jobs,
    pending_io_task, set_listed,
};
pub use readers::{read_by, readers, with_dependants};
pub use readiness::readiness;
pub use remaking::{consumers_of, is_beaten, outdated_by, to_remake};
pub use review::{Review, Reviews};
pub use urgency::note_run_time;
pub use waits::{admit_waits, find_waits, needed_by, unlink};
