//! Moves bytes through a job's pipes without blocking: its block in, and with --line-buffer its lines out.

use crate::failure::{ErrorContext, Result};
use crate::parallel::buffer::{Buffer, temporary_failure};
use crate::parallel::input::Block;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use std::io::BufRead;
use std::os::fd::OwnedFd;
use std::process::Child;

const FAILED: &str = "a job's pipe failed";
const READ_BYTES: u64 = 64 << 10;

pub struct Pipes<'a> {
    input: Option<(OwnedFd, Box<dyn BufRead + 'a>)>,
    outputs: [Option<OwnedFd>; 2],
    /// What has come since each stream's last complete line.
    pub unfinished: [Buffer; 2],
    /// The bytes of standard output so far.
    pub received: u64,
}

impl<'a> Pipes<'a> {
    pub fn of(child: &mut Child, block: Option<&'a Block>, slot: usize) -> Result<Self> {
        let input = child.stdin.take().map(OwnedFd::from).zip(block.map(Block::reader));
        if let Some((pipe, _)) = &input {
            ioctl_fionbio(pipe, true).within(FAILED)?;
            // A larger pipe saves switches between us and the job, but a user may have only a few.
            if slot <= 16 && block.is_some_and(|block| block.len() > READ_BYTES) {
                rustix::pipe::fcntl_setpipe_size(pipe, 1 << 20).ok();
            }
        }
        let outputs = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
        outputs.iter().flatten().try_for_each(|pipe| ioctl_fionbio(pipe, true)).within(FAILED)?;
        Ok(Self { input, outputs, unfinished: Default::default(), received: 0 })
    }

    pub fn to_poll(&self) -> impl Iterator<Item = PollFd<'_>> {
        let input = self.input.iter().map(|(pipe, _)| PollFd::new(pipe, PollFlags::OUT));
        input.chain(self.outputs.iter().flatten().map(|pipe| PollFd::new(pipe, PollFlags::IN)))
    }

    pub fn feed(&mut self) -> Result {
        let Some((pipe, reader)) = &mut self.input else { return Ok(()) };
        let bytes = reader.fill_buf().within("a job's input cannot be read")?;
        match rustix::io::write(pipe, bytes) {
            // A job need not read all of its input.
            Ok(0) | Err(Errno::PIPE) => self.input = None,
            Ok(count) => reader.consume(count),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => return Err(error).within(FAILED),
        }
        Ok(())
    }

    /// Reads what the pipes hold now, and passes on complete lines. So after the job's end this gets all of its output, and
    /// does not wait for processes that it left behind.
    pub fn collect(&mut self, mut lines: impl FnMut(usize, &Buffer) -> Result) -> Result {
        for stream in 0..2 {
            let Some(pipe) = &self.outputs[stream] else { continue };
            let mut bytes = vec![0; ioctl_fionread(pipe).within(FAILED)?.max(1) as usize];
            match rustix::io::read(pipe, &mut bytes[..]) {
                Ok(0) => self.outputs[stream] = None,
                Ok(count) => {
                    self.received += if stream == 0 { count as u64 } else { 0 };
                    let end = memchr::memrchr2(b'\n', b'\r', &bytes[..count]).map_or(0, |last| last + 1);
                    let unfinished = &mut self.unfinished[stream];
                    if end > 0 {
                        unfinished.append(&bytes[..end]).map_err(temporary_failure)?;
                        lines(stream, &std::mem::take(unfinished))?;
                    }
                    unfinished.append(&bytes[end..count]).map_err(temporary_failure)?;
                }
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(error) => return Err(error).within(FAILED),
            }
        }
        Ok(())
    }
}
