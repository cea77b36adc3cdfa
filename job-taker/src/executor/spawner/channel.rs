//! A worker's standard input and output: one line of JSON goes in for each call, and one comes out.

use crate::executor::messages::Call;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use serde::{Deserialize, Serialize};
use space_model::job::{Cause, Content, JobResult};
use space_model::limits::INLINE_BYTES;
use space_model::spec::ANSWER;
use space_model::text::excerpt;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

#[derive(Serialize)]
struct Request<'a> {
    call: &'a str,
    folder: &'a Path,
    cwd: &'a Path,
    env: &'a BTreeMap<String, String>,
}

/// The part of an answer that the taker reads.
#[derive(Deserialize)]
struct Answer {
    error: Option<String>,
}

pub struct Channel {
    /// Each is None once it is closed.
    pub requests: Option<OwnedFd>,
    pub answers: Option<OwnedFd>,
    unsent: bytes::Bytes,
    received: Vec<u8>,
}

impl Channel {
    /// Returns the worker's ends too.
    pub fn open() -> io::Result<(Self, [OwnedFd; 2])> {
        let ((input, requests), (answers, output)) =
            (pipe_with(PipeFlags::CLOEXEC)?, pipe_with(PipeFlags::CLOEXEC)?);
        [&requests, &answers]
            .into_iter()
            .try_for_each(|ours| rustix::fs::fcntl_setfl(ours, OFlags::NONBLOCK))?;
        let (requests, answers) = (Some(requests), Some(answers));
        Ok((Self { requests, answers, unsent: Default::default(), received: Vec::new() }, [input, output]))
    }

    pub fn ask(&mut self, call: &Call, folder: &Path, cwd: &Path) -> io::Result<()> {
        let mut line = serde_json::to_vec(&Request { call: &call.text, folder, cwd, env: &call.env })?;
        line.push(b'\n');
        self.unsent = line.into();
        self.send();
        Ok(())
    }

    /// Writes as much of the request as the pipe takes.
    pub fn send(&mut self) {
        while let Some(pipe) = self.requests.as_ref().filter(|_| !self.unsent.is_empty()) {
            match rustix::io::write(pipe, &self.unsent) {
                Ok(length) => drop(self.unsent.split_to(length)),
                Err(Errno::AGAIN) => break,
                Err(_) => self.requests = None,
            }
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Reads once. Returns the call's result once there is a whole line, or the reason if the worker has broken the protocol.
    pub fn receive(&mut self, buffer: &mut [u8]) -> Option<Result<JobResult, String>> {
        match rustix::io::read(self.answers.as_ref()?, &mut *buffer) {
            Ok(length @ 1..) => self.received.extend_from_slice(&buffer[..length]),
            Err(Errno::AGAIN) => return None,
            _ => self.answers = None,
        }
        if self.received.len() <= INLINE_BYTES && !self.received.contains(&b'\n') {
            return None;
        }
        let line = std::mem::take(&mut self.received);
        if line.len() > INLINE_BYTES {
            return Some(Err(format!("its worker's answer passes the limit of {INLINE_BYTES} bytes")));
        }
        let is_in_turn = line.starts_with(b"{") && line.ends_with(b"\n") && !self.has_unsent();
        let Some(Answer { error }) = serde_json::from_slice(&line).ok().filter(|_| is_in_turn) else {
            let said = String::from_utf8_lossy(line.trim_ascii_end());
            return Some(Err(format!(
                "its worker has answered {:?}, which is not one JSON object",
                excerpt(&said)
            )));
        };
        let mut result = JobResult::exited(error.is_some().into());
        error.into_iter().for_each(|reason| result.fail(Cause::Exit, reason));
        result.files.insert(ANSWER.into(), Content::inline(line));
        Some(Ok(result))
    }
}
