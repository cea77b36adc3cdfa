//! A heartbeat file that shows takers on other machines that a folder is in use. On many shared file systems, locks work only
//! within one machine, or not at all. No clocks are compared.

use crate::os::host;
use std::fs;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const FILE: &str = "heartbeat";
const PERIOD: Duration = Duration::from_secs(5);

/// Rewrites the heartbeat file periodically until it is dropped.
pub struct Heartbeat(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

/// Another taker, on `host`, uses the folder.
#[derive(Debug)]
pub struct InUse {
    pub host: String,
}

impl Heartbeat {
    /// Starts the heartbeat, unless another taker is alive. `is_locked` rules out one on this host. This blocks.
    pub fn start(folder: &Path, is_locked: bool) -> Result<Self, InUse> {
        let (path, host) = (folder.join(FILE), host::name());
        let read = || fs::read_to_string(&path).ok();
        let host_in = |text: &str| text.split(' ').next().unwrap_or_default().to_owned();
        if let Some(last) = read().filter(|last| !is_locked || host_in(last) != host) {
            let began = Instant::now();
            while began.elapsed() < 5 * PERIOD / 2 {
                std::thread::sleep(PERIOD / 20);
                match read() {
                    None => break,
                    Some(now) if now != last && !now.is_empty() => return Err(InUse { host: host_in(&now) }),
                    Some(_) => {}
                }
            }
        }
        let beat = move |path: &Path| _ = fs::write(path, format!("{host} {}\n", uuid::Uuid::new_v4()));
        beat(&path);
        let (sender, dropped) = mpsc::channel();
        let beating = std::thread::Builder::new().spawn(move || {
            while dropped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                beat(&path);
            }
            fs::remove_file(path).ok();
        });
        Ok(Self(beating.ok().map(|thread| (sender, thread))))
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            thread.join().ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_live_taker_is_noticed_without_a_lock() {
        let folder = tempfile::tempdir().unwrap();
        let first = Heartbeat::start(folder.path(), false).unwrap();
        assert_eq!(
            Heartbeat::start(folder.path(), false).err().map(|in_use| in_use.host),
            Some(host::name())
        );
        drop(first);
        assert!(Heartbeat::start(folder.path(), false).is_ok());
    }
}
