//! Measures the link to the server from the transfers that jobs need anyway.

use space_model::spec::Link;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

/// A smaller transfer shows the latency more than the rate.
const LEAST_BYTES: u64 = 256 << 10;
/// The rate is that of about so many seconds of transfers.
const WINDOW: f64 = 30.0;

#[derive(Debug, Default)]
struct State {
    active: u32,
    /// A clock that runs as many times slower as there are transfers, and when it was last read. Each transfer so counts only
    /// its share of the time, and the rate is that of the whole link.
    shared_seconds: f64,
    read: Option<Instant>,
    bytes: f64,
    seconds: f64,
}

impl State {
    fn read_clock(&mut self, now: Instant) -> f64 {
        if let Some(earlier) = self.read.replace(now).filter(|_| self.active > 0) {
            self.shared_seconds += now.duration_since(earlier).as_secs_f64() / f64::from(self.active);
        }
        self.shared_seconds
    }

    fn begin(&mut self, now: Instant) -> f64 {
        let began = self.read_clock(now);
        self.active += 1;
        began
    }

    fn end(&mut self, began: f64, bytes: u64, now: Instant) {
        let seconds = self.read_clock(now) - began;
        self.active -= 1;
        if bytes >= LEAST_BYTES {
            let kept = ((WINDOW - seconds).max(0.0) / self.seconds).min(1.0);
            (self.bytes, self.seconds) = (self.bytes * kept + bytes as f64, self.seconds * kept + seconds);
        }
    }

    fn rate(&self) -> Option<u64> {
        (self.seconds > 0.0).then(|| (self.bytes / self.seconds) as u64)
    }
}

/// Measures one direction.
#[derive(Debug, Default)]
pub struct Meter(Mutex<State>);

impl Meter {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn begin(&self) -> Transfer<'_> {
        Transfer { meter: self, began: self.state().begin(Instant::now()), bytes: 0 }
    }
}

/// A transfer that is under way. It counts for the rate only if it is finished.
pub struct Transfer<'a> {
    meter: &'a Meter,
    began: f64,
    bytes: u64,
}

impl Transfer<'_> {
    pub fn finish(mut self, bytes: u64) {
        self.bytes = bytes;
    }
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        self.meter.state().end(self.began, self.bytes, Instant::now());
    }
}

#[derive(Debug, Default)]
pub struct Meters {
    pub down: Meter,
    pub up: Meter,
}

impl Meters {
    pub fn link(&self) -> Link {
        let (down, up) = (self.down.state(), self.up.state());
        Link {
            download_rate: down.rate(),
            upload_rate: up.rate(),
            downloads: down.active,
            uploads: up.active,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn the_rate_is_that_of_the_link_however_many_transfers_share_it() {
        let (mut state, start) = (State::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        // At 10 MB/s, a transfer of 10 MB runs beside one of 50 MB.
        let (large, small) = (state.begin(at(0)), state.begin(at(0)));
        state.end(small, 10_000_000, at(2));
        assert_eq!(state.rate(), Some(10_000_000));
        state.end(large, 50_000_000, at(6));
        assert_eq!(state.rate(), Some(10_000_000));
        let slow = state.begin(at(100));
        state.end(slow, 60_000_000, at(160));
        assert_eq!(state.rate(), Some(1_000_000));
    }
}
