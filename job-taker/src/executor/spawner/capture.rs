//! Collects one output stream: in memory while it is small, then in a file, up to a limit.

use crate::executor::messages::Captured;
use space_client::shared_folders::is_on_network;
use space_model::limits::INLINE_BYTES;
use space_model::units::format_size;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

pub struct Capture {
    /// None once every writer has closed it.
    pub pipe: Option<OwnedFd>,
    path: PathBuf,
    limit: u64,
    /// The whole output, while it is small enough to be sent inline with the result.
    small: Option<Vec<u8>>,
    file: Option<File>,
    pub seen: u64,
    failure: Option<io::Error>,
}

impl Capture {
    pub fn new(pipe: Option<OwnedFd>, path: PathBuf, limit: u64) -> Self {
        Self { pipe, path, limit, small: Some(Vec::new()), file: None, seen: 0, failure: None }
    }

    /// Reads once, and tells whether there may be more.
    pub fn read(&mut self, buffer: &mut [u8]) -> bool {
        let Some(pipe) = &self.pipe else { return false };
        match rustix::io::read(pipe, &mut *buffer) {
            Ok(length @ 1..) => {
                self.write(&buffer[..length]);
                return true;
            }
            Err(rustix::io::Errno::AGAIN) => {}
            _ => self.pipe = None,
        }
        false
    }

    /// Adds bytes to the output, as if the job had written them.
    pub fn write(&mut self, bytes: &[u8]) {
        let room = self.limit.saturating_sub(self.seen).min(bytes.len() as u64);
        self.seen += bytes.len() as u64;
        self.keep(&bytes[..room as usize]);
    }

    fn keep(&mut self, bytes: &[u8]) {
        match &mut self.small {
            Some(small) if small.len() + bytes.len() <= INLINE_BYTES => small.extend_from_slice(bytes),
            _ => {
                self.spill();
                self.small = None;
            }
        }
        if let Some(Err(error)) =
            self.file.as_mut().filter(|_| self.failure.is_none()).map(|file| file.write_all(bytes))
        {
            self.failure = Some(error);
        }
    }

    /// From now on the output goes to its file.
    pub fn spill(&mut self) {
        if let (None, Some(small)) = (&self.file, &self.small) {
            match File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&self.path)
                .and_then(|mut file| file.write_all(small).map(|()| file))
            {
                Ok(file) => self.file = Some(file),
                Err(error) => self.failure = Some(error),
            }
        }
    }

    /// Starts afresh, for a worker's next call.
    pub fn restart(&mut self, path: PathBuf, limit: u64) {
        *self = Self::new(self.pipe.take(), path, limit);
    }

    /// Returns the output, and the error if some of it could not be stored. What comes later is dropped.
    pub fn finish(&mut self, buffer: &mut [u8]) -> (Captured, Option<io::Error>) {
        // Limit the reads, since a process outside the job could hold the pipe and write for ever.
        (0..64).take_while(|_| self.read(buffer)).count();
        let rest = Self::new(self.pipe.take(), PathBuf::new(), 0);
        std::mem::replace(self, rest).into_captured()
    }

    fn into_captured(mut self) -> (Captured, Option<io::Error>) {
        let dropped = self.seen.saturating_sub(self.limit);
        if dropped > 0 {
            self.keep(
                format!(
                    "\n[cut at the taker's limit of {}: {dropped} more bytes were dropped]\n",
                    format_size(self.limit)
                )
                .as_bytes(),
            );
        }
        let Some(small) = self.small else {
            // A file server reports a full disk or quota only when the file is synced.
            let unsent =
                self.file.filter(|_| is_on_network(&self.path)).and_then(|file| file.sync_data().err());
            return (Captured { bytes: None, dropped }, self.failure.or(unsent));
        };
        self.file.map(|_| std::fs::remove_file(&self.path));
        (Captured { bytes: Some(small.into()), dropped }, None)
    }
}
