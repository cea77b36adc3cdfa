//! Labels jobs in messages, and prints and saves their results.

mod body;
mod collector;
mod folder;
mod kept;
mod local_taker;
mod missing;
mod names;
mod part_files;
mod save_errors;
mod saver;
mod stale;
mod step_folders;
mod stored;
mod streams;
mod table;
#[cfg(feature = "local")]
mod withdrawal;

pub use body::{Body, SaveError, run_blocking, wait};
pub use collector::{Collector, EarlyEnd};
pub use folder::{Attributes, Folder, Replace, UMASK};
pub use kept::{await_kept_files, check_not_replaced, intermediate_steps, note_left_at_sites};
pub use local_taker::{LocalRun, LocalTaker, Start};
pub use missing::MissingResults;
pub use names::{Pattern, parse_pattern};
pub use part_files::{create_part_file, remove_part_files, remove_part_files_at_signal};
pub use saver::{Options, Parts, Saver};
pub use stale::check_no_collisions;
pub use step_folders::StepFolders;
pub use stored::{content_of, files_of_tree};
pub use streams::{print_stream, warn_if_cut};
pub use table::print_csv;
#[cfg(feature = "local")]
pub use withdrawal::Withdrawal;

use space_client::JobInfo;
use space_model::spec::Bindings;

/// The names of the files that a job's standard output and error are saved as.
const STREAMS: [&str; 2] = ["stdout", "stderr"];

pub fn bindings(job: &JobInfo) -> Bindings {
    Bindings::new(job.index, job.values.clone().into_iter().collect())
}

fn values(job: &JobInfo) -> String {
    let values = job
        .values
        .iter()
        .map(|(name, value)| if name.is_empty() { value.clone() } else { format!("{name}={value}") });
    values.collect::<Vec<_>>().join(" ")
}

/// A job's step and sweep values, as in `fit dose=2`.
pub fn label(job: &JobInfo) -> String {
    job.step
        .iter()
        .cloned()
        .chain(Some(values(job)).filter(|values| !values.is_empty()))
        .collect::<Vec<_>>()
        .join(" ")
}

/// A job's id, with its step and values if it has any.
pub fn title(job: &JobInfo) -> String {
    match label(job) {
        label if label.is_empty() => job.id.clone(),
        label => format!("{} ({})", job.id, space_model::text::excerpt(&label)),
    }
}
