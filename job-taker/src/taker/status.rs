//! How a taker is doing, for what runs beside its loop.

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct TakerStatus {
    pub has_joined: bool,
    /// The jobs that it holds, their cores, and all that it has ever been handed.
    pub jobs: usize,
    pub cpus: u64,
    pub taken: u64,
    pub is_draining: bool,
    pub is_connected: bool,
    pub has_fault: bool,
    /// Those of its jobs that have ended.
    pub undelivered: usize,
    pub offered_cpus: u64,
    pub succeeded: u64,
    pub failed: u64,
}
