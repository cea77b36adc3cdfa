//! Bytes that are kept in memory while they are few, and otherwise in a temporary file.

use crate::failure::{Exit, Failure};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

const IN_MEMORY_BYTES: u64 = 64 << 10;
const READ_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub enum Buffer {
    Memory(Vec<u8>),
    File(Arc<File>, Range<u64>),
}

impl Default for Buffer {
    fn default() -> Self {
        Self::Memory(Vec::new())
    }
}

/// The error for a temporary file that cannot be made, written or read.
pub fn temporary_failure(error: io::Error) -> Failure {
    Exit::Usage.because(format_args!(
        "a temporary file in {} failed: {error}; make room there, or set TMPDIR to another folder",
        std::env::temp_dir().display()
    ))
}

impl Buffer {
    /// What the file holds now. A small one is read, so that it can be closed.
    pub fn of_file(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        if length > IN_MEMORY_BYTES {
            return Ok(Self::File(Arc::new(file), 0..length));
        }
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, 0)?;
        Ok(Self::Memory(bytes))
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(_, range) => range.end - range.start,
        }
    }

    pub fn append(&mut self, more: &[u8]) -> io::Result<()> {
        match self {
            Self::Memory(bytes) if (bytes.len() + more.len()) as u64 <= IN_MEMORY_BYTES => bytes.extend(more),
            Self::Memory(bytes) => {
                let mut file = tempfile::tempfile()?;
                file.write_all(bytes)?;
                *self = Self::File(Arc::new(file), 0..bytes.len() as u64);
                self.append(more)?;
            }
            Self::File(file, range) => {
                file.write_all_at(more, range.end)?;
                range.end += more.len() as u64;
            }
        }
        Ok(())
    }

    pub fn reader(&self) -> Box<dyn BufRead + Send + '_> {
        match self {
            Self::Memory(bytes) => Box::new(&bytes[..]),
            Self::File(..) => self.clone().into_reader(),
        }
    }

    pub fn into_reader(self) -> Box<dyn BufRead + Send> {
        match self {
            Self::Memory(bytes) => Box::new(io::Cursor::new(bytes)),
            Self::File(file, range) => Box::new(BufReader::with_capacity(READ_BYTES, Part { file, range })),
        }
    }

    /// Passes the bytes on, a piece at a time.
    pub fn for_each(&self, mut each: impl FnMut(&[u8]) -> Result<(), Failure>) -> Result<(), Failure> {
        let mut reader = self.reader();
        loop {
            let piece = reader.fill_buf().map_err(temporary_failure)?;
            if piece.is_empty() {
                return Ok(());
            }
            each(piece)?;
            let length = piece.len();
            reader.consume(length);
        }
    }
}

/// Reads by position, since other threads and the jobs share the file's offset.
struct Part {
    file: Arc<File>,
    range: Range<u64>,
}

impl Read for Part {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.range.end - self.range.start).min(into.len() as u64) as usize;
        let count = self.file.read_at(&mut into[..wanted], self.range.start)?;
        if count == 0 && wanted > 0 {
            return Err(io::Error::other("the file became shorter while it was read"));
        }
        self.range.start += count as u64;
        Ok(count)
    }
}
