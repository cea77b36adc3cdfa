//! What the taker's loop and a running job tell each other.

use space_model::wire::Started;

/// The taker's requests to a running job.
#[derive(Debug, Clone, Copy, Default)]
pub struct Control {
    /// The job's run number, which names its folder.
    pub run: u64,
    pub end: bool,
    pub follow: bool,
    /// If the job has checkpoint files, save them and give it back, so that it continues elsewhere.
    pub hand_back: bool,
    /// Give the job back if it has not started.
    pub recall: bool,
}

/// Events to report to the server before the job ends.
pub enum Progress {
    Process(String, u32),
    Batch(Started),
}
