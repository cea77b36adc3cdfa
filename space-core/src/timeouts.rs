//! Defines the timeouts that an operator can set.

use std::time::Duration;

/// The timeouts that the operator can set.
#[derive(Debug, Clone, Copy)]
pub struct Timeouts {
    /// How long a taker's leases outlive its last exchange.
    pub lease: Duration,
    /// The failure detector's targets: the time to suspect a dead taker, and the mean time between false suspicions.
    pub detection: Duration,
    pub between_mistakes: Duration,
    /// How long a batch is kept after its last job has finished.
    pub retain: Option<Duration>,
}

impl Default for Timeouts {
    fn default() -> Self {
        let [lease, detection, between_mistakes] = [120, 30, 3600].map(Duration::from_secs);
        Self { lease, detection, between_mistakes, retain: None }
    }
}
