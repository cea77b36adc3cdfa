//! The cells of a result table.

use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

/// What one job has in one column.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub enum Cell {
    /// Nothing, or JSON's `null`.
    #[default]
    Empty,
    /// Text. A sweep's values are always text.
    Text(String),
    /// A number with the digits that it was written with. It may also be `NaN`, `Infinity` or `-Infinity`.
    Number(String),
    /// JSON's `true` or `false`.
    Bool(bool),
    /// An output of over 1 MiB, or one that is not UTF-8 or has a NUL. Only the last column, `stdout`, has these.
    #[serde(skip)]
    Raw(RawOutput),
}

impl Cell {
    pub(super) fn text(value: Option<impl ToString>) -> Self {
        value.map_or(Self::Empty, |value| Self::Text(value.to_string()))
    }

    pub(super) fn number(value: Option<impl ToString>) -> Self {
        value.map_or(Self::Empty, |value| Self::Number(value.to_string()))
    }
}

/// Reads the bytes of a job's output, without its last newline. A clone reads on its own.
#[derive(Debug, Clone)]
pub struct RawOutput {
    pub(super) file: Arc<File>,
    pub(super) unread: Range<u64>,
}

impl Read for RawOutput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.unread.end - self.unread.start).min(buffer.len() as u64) as usize;
        self.file.read_exact_at(&mut buffer[..wanted], self.unread.start)?;
        self.unread.start += wanted as u64;
        Ok(wanted)
    }
}

pub(super) fn without_last_newline(file: &File, bytes: Range<u64>) -> io::Result<Range<u64>> {
    let mut last = [0];
    if !bytes.is_empty() {
        file.read_exact_at(&mut last, bytes.end - 1)?;
    }
    Ok(bytes.start..bytes.end - u64::from(last == *b"\n"))
}
