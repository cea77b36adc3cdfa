//! Reduces a failure to one line, by which it can be compared with others.

use space_model::job::{Cause, JobResult};
use space_model::spec::Bindings;

const LINE_BYTES: usize = 200;

/// What the C library and common clients say when a server, a network or a file system fails them.
const SHARED: [&str; 24] = [
    "connection refused",
    "connection reset",
    "connection timed out",
    "could not connect",
    "couldn't connect",
    "can't connect",
    "failed to connect",
    "unable to connect",
    "network is unreachable",
    "no route to host",
    "name resolution",
    "could not resolve host",
    "service unavailable",
    "bad gateway",
    "gateway time",
    "too many connections",
    "license server",
    "licence server",
    "stale file handle",
    "transport endpoint",
    "input/output error",
    "read-only file system",
    "no space left on device",
    "disk quota exceeded",
];

/// Programs also name their licence server when all is well, so that needs one of these words in its line.
const TROUBLE: [&str; 9] =
    ["not", "n't", "no ", "unable", "unavailable", "unreachable", "down", "fail", "error"];

#[derive(Debug, Clone, PartialEq)]
pub struct ErrorText {
    /// As the job or its taker wrote it.
    pub line: String,
    /// The same without what differs from job to job.
    pub likeness: String,
    /// It comes from the job's standard error, and is not just its exit code.
    pub is_specific: bool,
    /// It names a kind of trouble that lies outside the job.
    pub is_external: bool,
}

impl ErrorText {
    pub fn is_full_disk(&self) -> bool {
        ["no space left on device", "disk quota exceeded"].contains(&&*self.likeness)
    }

    pub fn of(result: &JobResult, bindings: &Bindings) -> Self {
        let said = result
            .stderr_tail()
            .filter(|_| matches!(result.cause, Some(Cause::Exit | Cause::Signal)))
            .unwrap_or_default();
        let reason = result.bare_reason();
        // A warning far above the end did not end the job.
        let mut last =
            said.lines().map(str::trim).filter(|line| !line.is_empty()).rev().take(3).chain([reason]);
        let external = last.clone().find_map(|line| {
            let lower = line.to_lowercase();
            let is_trouble = |phrase: &&str| {
                !phrase.starts_with("licen") || TROUBLE.iter().any(|word| lower.contains(word))
            };
            SHARED
                .into_iter()
                .filter(is_trouble)
                .find(|phrase| lower.contains(phrase))
                .map(|phrase| (line, phrase))
        });
        let line = external.map(|(line, _)| line).or(last.next()).unwrap_or_default();
        let likeness = match external {
            Some((_, phrase)) => phrase.into(),
            None if said.is_empty() && result.cause == Some(Cause::Exit) => line.into(),
            None => {
                let values = bindings.visible().map(|(_, value)| value).filter(|value| value.len() > 2);
                let masked = values.fold(line.to_owned(), |line, value| line.replacen(value, "", 4));
                masked.chars().filter(|c| !c.is_ascii_digit()).take(LINE_BYTES).collect()
            }
        };
        let line = line[..line.floor_char_boundary(LINE_BYTES)].into();
        Self { line, likeness, is_specific: !said.is_empty(), is_external: external.is_some() }
    }
}
