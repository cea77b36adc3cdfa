//! What must happen before sled opens its files.

use super::lost_byte::{self, Completed};
use super::metadata;
use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

/// How long opening is retried after a transient error.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Retries while sled's background thread still holds the lock, or connections have used up the file descriptors.
pub fn retry<T>(mut open: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    let passes = |error: &io::Error| {
        start.elapsed() < TIMEOUT
            && (error.kind() == io::ErrorKind::WouldBlock || error.to_string().contains("(os error 24)"))
    };
    loop {
        match open() {
            Err(error) if passes(&error) => std::thread::sleep(Duration::from_millis(2)),
            opened => return opened,
        }
    }
}

/// Checks sled's files, and makes them safe for it to open. `completed` has the leaves that sled has cut, if they are known.
pub fn prepare(folder: &Path, completed: Option<&[Completed]>) -> io::Result<()> {
    let lock = match File::open(folder.join("metadata")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        lock => lock?,
    };
    // This is sled's own lock. Its background thread may still compact a log after sled is closed, which removes files.
    lock.try_lock()?;
    let prepared =
        metadata::check(folder).and_then(|()| metadata::prepare(folder)).and_then(|()| match completed {
            Some(completed) => lost_byte::store(folder, completed),
            None => lost_byte::store(folder, &lost_byte::complete_all(folder)?),
        });
    // Closing would not be enough while a child process that is being started shares the descriptor.
    lock.unlock().and(prepared)
}
