//! Reads the values of one source: the words after `:::`, a file, or standard input.

use crate::failure::{ErrorContext, Result, usage};
use crate::parallel::buffer::{Buffer, temporary_failure};
use crate::parallel::template::Value;
use space_client::shared_folders::MARKER;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Far more than fits into a command. The limit keeps an input without delimiters from filling the memory.
const VALUE_BYTES: u64 = 16 << 20;

pub enum Origin {
    Words(Vec<OsString>),
    File(OsString),
}

/// Splits the words after the options into the command and the sources. With each source comes whether it is linked to the one
/// before.
pub fn split(words: &[OsString]) -> (&[OsString], Vec<(Origin, bool)>) {
    let is_separator = |word: &OsString| [":::", ":::+", "::::", "::::+"].iter().any(|own| word == own);
    let (command, rest) = words.split_at(words.iter().position(is_separator).unwrap_or(words.len()));
    let mut origins = Vec::new();
    for group in rest.chunk_by(|_, next| !is_separator(next)) {
        let (separator, words) = (group[0].as_bytes(), &group[1..]);
        let is_linked = separator.ends_with(b"+");
        if separator.starts_with(b"::::") {
            origins.extend(words.iter().map(|path| (Origin::File(path.clone()), is_linked)));
        } else {
            origins.push((Origin::Words(words.into()), is_linked));
        }
    }
    (command, origins)
}

pub struct Source {
    name: String,
    reader: Box<dyn BufRead + Send>,
    delimiter: Vec<u8>,
    count: u64,
    /// The values so far, each after its length, if they will be needed again.
    record: Option<Buffer>,
    is_replaying: bool,
}

impl Source {
    pub fn open(origin: &Origin, delimiter: &[u8]) -> Result<Self> {
        let (name, reader): (String, Box<dyn BufRead + Send>) = match origin {
            Origin::Words(words) => {
                let bytes: Vec<u8> =
                    words.iter().flat_map(|word| [word.as_bytes(), delimiter].concat()).collect();
                (":::".into(), Box::new(io::Cursor::new(bytes)))
            }
            Origin::File(path) if path == "-" => {
                ("standard input".into(), Box::new(BufReader::new(io::stdin())))
            }
            Origin::File(path) => (path.display().to_string(), Box::new(BufReader::new(open(path)?))),
        };
        Ok(Self { name, reader, delimiter: delimiter.into(), count: 0, record: None, is_replaying: false })
    }

    /// Keeps the values from here on, for [`Self::rewind`].
    pub fn record(&mut self) {
        self.record = Some(Buffer::default());
    }

    /// Starts again, with the values that have been recorded.
    pub fn rewind(&mut self) {
        self.reader = self.record.clone().unwrap_or_default().into_reader();
        self.is_replaying = true;
    }

    pub fn next(&mut self) -> Result<Option<Value>> {
        if self.is_replaying {
            return self.replay().map_err(temporary_failure);
        }
        let mut value = self.read()?;
        // `find` and `ls -A` list the file that we leave for takers, and jobs must neither read nor move it.
        while value.as_ref().is_some_and(|value| Path::new(OsStr::from_bytes(value)).ends_with(MARKER)) {
            value = self.read()?;
        }
        if let (Some(record), Some(value)) = (&mut self.record, &value) {
            record.append(&[&value.len().to_ne_bytes()[..], value].concat()).map_err(temporary_failure)?;
        }
        Ok(value)
    }

    fn replay(&mut self) -> io::Result<Option<Value>> {
        if self.reader.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut length = 0usize.to_ne_bytes();
        self.reader.read_exact(&mut length)?;
        let mut value = vec![0; usize::from_ne_bytes(length)];
        self.reader.read_exact(&mut value)?;
        Ok(Some(value))
    }

    fn read(&mut self) -> Result<Option<Value>> {
        let (name, last) = (&self.name, self.delimiter.last().copied().unwrap_or_default());
        let (mut value, mut reader) = (Vec::new(), self.reader.by_ref().take(VALUE_BYTES));
        while reader.read_until(last, &mut value).within(name)? > 0 && !value.ends_with(&self.delimiter) {}
        self.count += 1;
        if reader.limit() == 0 {
            usage!(
                "{name}: value {} is too long for a command; to give it to a job as input, use --pipe",
                self.count
            );
        } else if value.ends_with(&self.delimiter) {
            value.truncate(value.len() - self.delimiter.len());
        } else {
            // A terminal would be read again after its end.
            self.reader = Box::new(io::empty());
            if value.is_empty() {
                return Ok(None);
            }
        }
        if value.contains(&0) {
            usage!(
                "{name}: value {} has a NUL byte, which no command can hold; if NUL ends the values, use -0",
                self.count
            );
        }
        Ok(Some(value))
    }
}

pub fn open(path: &OsStr) -> Result<File> {
    File::open(path).within(path.display())
}
