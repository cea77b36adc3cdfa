//! The thresholds for merging and for reopening sled, and counters of both. Tests lower the thresholds to reach them sooner.

use space_core::error::{Result, refuse};
use std::sync::atomic::AtomicU64;

/// The environment variable that sets the two thresholds in bytes, as in `4096,16384`.
const VARIABLE: &str = "SPACE_TEST_THRESHOLDS";

#[derive(Debug, Default)]
pub struct Thresholds {
    /// A merge starts once the journal has grown by this much.
    pub merge_bytes: AtomicU64,
    /// sled is opened again once the leaves that it has written take this much memory.
    pub reopen_bytes: AtomicU64,
    pub merges: AtomicU64,
    pub trims: AtomicU64,
    pub reopenings: AtomicU64,
}

impl Thresholds {
    pub fn new(merge_bytes: u64, reopen_bytes: u64) -> Self {
        Self { merge_bytes: merge_bytes.into(), reopen_bytes: reopen_bytes.into(), ..Self::default() }
    }

    pub fn from_environment() -> Result<Self> {
        let Ok(text) = std::env::var(VARIABLE) else { return Ok(Self::new(8 << 20, 16 << 20)) };
        match text.split_once(',').map(|(merge, reopen)| (merge.parse(), reopen.parse())) {
            Some((Ok(merge @ 1..), Ok(reopen))) => Ok(Self::new(merge, reopen)),
            _ => refuse!(
                Invalid,
                "{VARIABLE} takes two numbers of bytes, as in 4096,16384; correct or unset it"
            ),
        }
    }
}

#[cfg(any(test, feature = "testing"))]
impl Thresholds {
    /// The merges, trims and reopenings so far.
    pub fn counts(&self) -> [u64; 3] {
        [&self.merges, &self.trims, &self.reopenings]
            .map(|count| count.load(std::sync::atomic::Ordering::Relaxed))
    }

    /// Asserts that the store has merged, trimmed and reopened, waiting for a running merge if needed.
    #[track_caller]
    pub fn assert_reached(&self) {
        let start = std::time::Instant::now();
        while self.counts().contains(&0) {
            assert!(
                start.elapsed().as_secs() < 60,
                "the store has not merged, trimmed and reopened: {self:?}"
            );
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }

    /// Raises each threshold whenever it was reached, so that a test of any size reaches it a few times.
    pub fn adapt(&self) {
        let ([merges, _, reopenings], order) = (self.counts(), std::sync::atomic::Ordering::Relaxed);
        self.merge_bytes.store(1 << merges.min(23), order);
        self.reopen_bytes.store(1 << (14 * reopenings).min(24), order);
    }
}
