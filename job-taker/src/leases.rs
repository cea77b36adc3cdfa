//! Tells whether a taker surely still holds its leases in one space.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

/// Until when they last. That is on the wall clock, which goes on while a machine is suspended.
#[derive(Debug, Default)]
pub struct Leases(Mutex<Option<SystemTime>>);

impl Leases {
    /// The server may have renewed the leases a good while before its reply.
    pub fn note_reply(&self, lease: Duration) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = SystemTime::now().checked_add(lease / 2);
    }

    pub fn are_held(&self) -> bool {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) > Some(SystemTime::now())
    }
}
