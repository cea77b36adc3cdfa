//! Applies a job's own rules to its exit status and output, and keeps the end of its standard error.

use space_model::job::{JobResult, end_of};
use space_model::limits;
use space_model::spec::undo::UNDO_FAILED;
use space_model::spec::{JobSpec, Rule};
use std::fs::File;
use std::io::{self, BufRead, Read, Seek};

/// A longer line is searched in pieces.
const LINE_BYTES: u64 = 1 << 20;
const OVERLAP_BYTES: usize = 64 << 10;

/// Where one of a job's output streams is stored.
pub enum Written {
    Bytes(bytes::Bytes),
    /// None if it is not a regular file that may be read.
    File(Option<File>),
}

impl Written {
    fn open(&self) -> Option<&File> {
        let Self::File(Some(file)) = self else { return None };
        (&*file).rewind().ok().map(|()| file)
    }

    fn has_line(&self, pattern: &str) -> Option<bool> {
        let (regex, mut line) = (Rule::compile(pattern).ok()?, Vec::new());
        let mut lines: Box<dyn BufRead> = match self {
            Self::Bytes(bytes) => Box::new(&bytes[..]),
            Self::File(_) => Box::new(io::BufReader::new(self.open()?)),
        };
        while lines.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line).ok()? > 0 {
            let text = line.strip_suffix(b"\n").unwrap_or(&line);
            if regex.is_match(text.strip_suffix(b"\r").unwrap_or(text)) {
                return Some(true);
            }
            // The pieces of a long line overlap, so that a match across their boundary is found.
            let kept = if line.ends_with(b"\n") { 0 } else { OVERLAP_BYTES };
            line.drain(..line.len().saturating_sub(kept));
        }
        Some(false)
    }

    /// The last line, if that says that an undo has kept the program from starting.
    pub fn failed_undo(&self) -> Option<String> {
        let end = if let Self::Bytes(bytes) = self { end_of(bytes) } else { self.end() };
        end?.lines().last().filter(|line| line.starts_with(UNDO_FAILED)).map(String::from)
    }

    fn end(&self) -> Option<String> {
        let (mut file, mut end, length) = (self.open()?, Vec::new(), 2 * limits::STDERR_END_BYTES as u64);
        file.seek(io::SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(length))).ok()?;
        file.take(length).read_to_end(&mut end).ok()?;
        end_of(&end)
    }
}

/// This blocks if a stream is in a file.
pub fn judge(spec: &JobSpec, result: &mut JobResult, [stdout, stderr]: &[Written; 2]) {
    spec.judge(result, |rule| {
        [(&rule.stdout, stdout), (&rule.stderr, stderr)].into_iter().all(|(pattern, stream)| {
            pattern.as_ref().is_none_or(|pattern| stream.has_line(pattern) == Some(true))
        })
    });
    if result.cause.is_some() {
        result.stderr_end = stderr.end();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_match_is_found_where_a_long_line_is_cut() {
        let line = " ".repeat(LINE_BYTES as usize - 1) + "NaN";
        assert_eq!(Written::Bytes(line.into_bytes().into()).has_line("NaN"), Some(true));
    }
}
