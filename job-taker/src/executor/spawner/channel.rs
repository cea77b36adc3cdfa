//! A worker's standard input and output: one line of JSON goes in for each call, and one comes out.

use crate::executor::messages::Call;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use serde::{Deserialize, Serialize};
use space_model::job::{Cause, Content, JobResult};
use space_model::limits::{ANSWER_BYTES, INLINE_BYTES};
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
    /// The most bytes of an answer.
    limit: usize,
    /// The process is told that no second request follows, and its answer ends when it does.
    is_for_one_call: bool,
    /// It had written something before it came to read the latest request.
    is_ahead: bool,
    /// A service's answers do not name their calls. So from its second request on, it gets the first byte alone: what it
    /// writes before it has read that belongs to an earlier call.
    has_probes: bool,
    is_probing: bool,
}

fn has_bytes(pipe: &Option<OwnedFd>) -> bool {
    pipe.as_ref().is_some_and(|pipe| rustix::io::ioctl_fionread(pipe).is_ok_and(|bytes| bytes > 0))
}

impl Channel {
    /// Returns the worker's ends too.
    pub fn open(call: &Call) -> io::Result<(Self, [OwnedFd; 2])> {
        let ((input, requests), (answers, output)) =
            (pipe_with(PipeFlags::CLOEXEC)?, pipe_with(PipeFlags::CLOEXEC)?);
        [&requests, &answers]
            .into_iter()
            .try_for_each(|ours| rustix::fs::fcntl_setfl(ours, OFlags::NONBLOCK))?;
        if call.service.as_ref().is_some_and(|service| service.idle.is_some()) {
            // A pipe of one page is full with one byte, so reading that byte wakes us.
            rustix::pipe::fcntl_setpipe_size(&requests, 1)?;
        }
        let (requests, answers) = (Some(requests), Some(answers));
        let limit = if call.service.is_some() { ANSWER_BYTES } else { INLINE_BYTES };
        let is_for_one_call = call.service.as_ref().is_some_and(|service| service.idle.is_none());
        let (unsent, received) = Default::default();
        Ok((
            Self {
                requests,
                answers,
                unsent,
                received,
                limit,
                is_for_one_call,
                is_ahead: false,
                has_probes: false,
                is_probing: false,
            },
            [input, output],
        ))
    }

    pub fn ask(&mut self, call: &Call, folder: &Path, cwd: &Path) -> io::Result<()> {
        let mut line = match call.service {
            Some(_) => call.text.clone().into(),
            None => serde_json::to_vec(&Request { call: &call.text, folder, cwd, env: &call.env })?,
        };
        line.push(b'\n');
        self.unsent = line.into();
        if let Some(pipe) = self.requests.as_ref().filter(|_| self.has_probes) {
            self.is_probing = true;
            self.is_ahead = rustix::io::write(pipe, &self.unsent.split_to(1)).is_err();
        }
        self.has_probes = call.service.is_some();
        self.send();
        Ok(())
    }

    /// Writes as much of the request as the pipe takes.
    pub fn send(&mut self) {
        if self.is_probing && has_bytes(&self.requests) {
            return;
        } else if std::mem::take(&mut self.is_probing) {
            self.is_ahead |= !self.received.is_empty() || has_bytes(&self.answers);
        }
        while let Some(pipe) = self.requests.as_ref().filter(|_| !self.unsent.is_empty()) {
            match rustix::io::write(pipe, &self.unsent) {
                Ok(length) => drop(self.unsent.split_to(length)),
                Err(Errno::AGAIN) => break,
                Err(_) => self.requests = None,
            }
        }
        if self.is_for_one_call && self.unsent.is_empty() {
            self.requests = None;
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Whether what it has written cannot be an answer to the latest request, since it had not read that.
    pub fn is_ahead(&self) -> bool {
        self.is_ahead || self.is_probing
    }

    /// Reads once, and tells whether there may be more.
    fn read(&mut self, buffer: &mut [u8]) -> bool {
        match self.answers.as_ref().map(|pipe| rustix::io::read(pipe, &mut *buffer)) {
            Some(Ok(length @ 1..)) => {
                self.received.extend_from_slice(&buffer[..length]);
                return true;
            }
            Some(Err(Errno::AGAIN)) => {}
            _ => self.answers = None,
        }
        false
    }

    /// Reads once. Returns the answer once there is a whole line, or the reason if the worker has broken the protocol.
    pub fn receive(&mut self, buffer: &mut [u8]) -> Option<Result<Vec<u8>, String>> {
        let known = self.received.len();
        self.read(buffer);
        if self.received.len() > self.limit {
            self.received = Vec::new();
            return Some(Err(format!("its worker's answer passes the limit of {} bytes", self.limit)));
        } else if self.is_for_one_call || !self.received[known..].contains(&b'\n') {
            return None;
        }
        let line = std::mem::take(&mut self.received);
        let is_in_turn = line.starts_with(b"{") && line.ends_with(b"\n") && !self.has_unsent();
        Some(if is_in_turn { Ok(line) } else { Err(not_an_answer(&line)) })
    }

    /// All that a process for one call has written, once it has exited.
    pub fn last_answer(&mut self, buffer: &mut [u8]) -> Option<Vec<u8>> {
        while self.is_for_one_call && self.received.len() <= self.limit && self.read(buffer) {}
        self.is_for_one_call.then(|| std::mem::take(&mut self.received))
    }
}

pub fn not_an_answer(line: &[u8]) -> String {
    let said = String::from_utf8_lossy(line.trim_ascii_end());
    format!(
        "its worker has answered {:?}, which is not one JSON object; other text belongs on standard error",
        excerpt(&said)
    )
}

/// The result of a call that is not to a service.
pub fn result_of(line: Vec<u8>) -> Result<JobResult, String> {
    let Answer { error } = serde_json::from_slice(&line).map_err(|_| not_an_answer(&line))?;
    let mut result = JobResult::exited(error.is_some().into());
    error.into_iter().for_each(|reason| result.fail(Cause::Exit, reason));
    result.files.insert(ANSWER.into(), Content::inline(line));
    Ok(result)
}
