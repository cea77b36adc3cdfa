//! Writes jobs' bytes to our standard output or error, with --tag before each line.

use crate::failure::{Exit, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use std::os::fd::AsFd;

/// Writes without a buffer. `stream` is 0 for standard output and 1 for standard error.
pub fn write(stream: usize, mut bytes: &[u8]) -> Result {
    let (stdout, stderr) = (std::io::stdout(), std::io::stderr());
    let target = if stream == 0 { stdout.as_fd() } else { stderr.as_fd() };
    while !bytes.is_empty() {
        match rustix::io::write(target, bytes) {
            Ok(count) => bytes = &bytes[count..],
            // Another program may have made a shared pipe or terminal non-blocking.
            Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&target, PollFlags::OUT)], None),
            Err(Errno::PIPE) => return Err(Exit::PipeClosed.because("")),
            Err(error) => {
                return Err(Exit::Usage.because(format_args!("the output cannot be written: {error}")));
            }
        }
    }
    Ok(())
}

pub struct Printer<'a> {
    stream: usize,
    tag: Option<&'a [u8]>,
    is_mid_line: bool,
}

impl<'a> Printer<'a> {
    pub fn new(stream: usize, tag: Option<&'a [u8]>) -> Self {
        Self { stream, tag, is_mid_line: false }
    }

    /// A carriage return starts a line too, so that a progress display keeps its tag.
    pub fn print(&mut self, bytes: &[u8]) -> Result {
        let Some(tag) = self.tag else { return write(self.stream, bytes) };
        let (mut tagged, is_end) = (Vec::new(), |byte: &u8| matches!(byte, b'\n' | b'\r'));
        for line in bytes.split_inclusive(is_end) {
            if !self.is_mid_line {
                tagged.extend(tag);
            }
            tagged.extend(line);
            self.is_mid_line = !line.last().is_some_and(is_end);
            if tagged.len() >= 64 << 10 {
                write(self.stream, &tagged)?;
                tagged.clear();
            }
        }
        write(self.stream, &tagged)
    }
}
