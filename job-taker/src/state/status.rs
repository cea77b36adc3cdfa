//! A snapshot of a taker's state, for the tasks that run beside its loop.

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct TakerStatus {
    pub has_joined: bool,
    /// The jobs that it holds, their cores, and the number of jobs that it has ever started.
    pub jobs: usize,
    pub cpus: u64,
    pub taken: u64,
    pub is_draining: bool,
    pub is_connected: bool,
    pub has_fault: bool,
    /// Finished jobs whose results the server has not acknowledged.
    pub undelivered: usize,
    pub offered_cpus: u64,
    pub succeeded: u64,
    pub failed: u64,
}
