//! Reads the files that users name, and standard input. Every reader has a size limit, so endless input is refused before it
//! uses up the memory.

use super::compression::check_not_compressed;
use super::context::{Context, Input, input_name};
use crate::error::{ErrorContext, Result};
use space_model::units::format_size;
use space_model::{invalid, limits, text};
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use tempfile::SpooledTempFile;

const CHUNK: u64 = 256 << 10;
/// Piped input beyond this size is buffered in a temporary file until it ends.
const IN_MEMORY: usize = 32 << 20;
const SPOOL_ERROR: &str = "the temporary folder cannot hold the input; save it to a file, and name that";

impl Context {
    /// Reads a file, or standard input for `-`, of at most `limit` bytes. `what` and `fix` go into the error message.
    pub fn read_up_to(&self, path: &Path, limit: usize, what: &str, fix: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.input(path)?.take(limit as u64 + 1).read_to_end(&mut bytes).within(input_name(path))?;
        if bytes.len() > limit {
            invalid!(
                "{} passes the limit of {} for {what}; {fix}",
                input_name(path),
                format_size(limit as u64)
            );
        }
        Ok(bytes)
    }

    /// Reads a file of any size. `check` sees each chunk first, and can refuse the file before it is loaded into memory.
    pub fn read_checked(&self, path: &Path, mut check: impl FnMut(&[u8]) -> Result<()>) -> Result<Vec<u8>> {
        let (name, input) = (input_name(path), self.input(path)?);
        let mut check = |chunk: &[u8]| check(chunk).within(&name);
        let Input::File(mut file) = input else { return read_stream(input, &name, check) };
        let (start, mut bytes) = (file.stream_position().within(&name)?, Vec::new());
        let length = each_chunk(&file, &name, &mut check)?;
        file.seek(io::SeekFrom::Start(start)).within(&name)?;
        bytes.try_reserve_exact(length as usize).map_err(io::Error::other).within(&name)?;
        file.take(length).read_to_end(&mut bytes).within(&name)?;
        Ok(bytes)
    }

    /// Reads a text file with one line per job. `encoding` is the value of `--encoding`.
    pub fn read_list(&self, path: &Path, encoding: Option<&str>) -> Result<Vec<u8>> {
        let mut lines = LineCount::up_to(limits::JOBS_PER_BATCH, encoding);
        self.read_checked(path, |chunk| lines.add(chunk).and_then(|()| lines.check_text(chunk)))
    }

    /// Reads a list whose values end in NUL.
    pub(super) fn read_null_list(&self, path: &Path, encoding: Option<&str>) -> Result<Vec<u8>> {
        let mut values = LineCount { ending: 0, ..LineCount::up_to(limits::JOBS_PER_BATCH, encoding) };
        self.read_checked(path, |chunk| values.add(chunk))
    }

    /// Reads a workbook, or a text table with one row per job after at most `header_rows` header rows.
    pub(super) fn read_table(
        &self,
        path: &Path,
        header_rows: usize,
        encoding: Option<&str>,
    ) -> Result<Vec<u8>> {
        let mut lines = LineCount::up_to(limits::JOBS_PER_BATCH + header_rows as u64, encoding);
        let (mut has_quotes, mut is_binary) = (false, None);
        self.read_checked(path, |chunk| {
            if *is_binary.get_or_insert_with(|| is_workbook(chunk)) {
                return Ok(());
            }
            // A quoted cell can span several lines, so lines no longer count as jobs once a quote is seen.
            has_quotes = has_quotes || chunk.contains(&b'"');
            if has_quotes {
                lines.count = 0;
            }
            lines.add(chunk).and_then(|()| lines.check_text(chunk))
        })
    }
}

/// Passes the input to `each` chunk by chunk, and returns the number of bytes.
fn each_chunk(mut input: impl Read, name: &str, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<u64> {
    let (mut chunk, mut length) = (Vec::new(), 0);
    loop {
        input.by_ref().take(CHUNK).read_to_end(&mut chunk).within(name)?;
        each(&chunk)?;
        length += chunk.len() as u64;
        // A short chunk means end of file. Do not read again, because a terminal reports that only once.
        if (chunk.len() as u64) < CHUNK {
            return Ok(length);
        }
        chunk.clear();
    }
}

/// Buffers up to `length` bytes of a stream, so that they can be read again.
pub fn read_ahead(
    input: impl Read,
    (name, length): (&str, u64),
    mut check: impl FnMut(&[u8]) -> Result<()>,
) -> Result<(SpooledTempFile, u64)> {
    let mut kept = SpooledTempFile::new(IN_MEMORY);
    let length = each_chunk(input.take(length), name, |chunk| {
        check(chunk)?;
        kept.write_all(chunk).within(SPOOL_ERROR)
    })?;
    kept.rewind().within(SPOOL_ERROR)?;
    Ok((kept, length))
}

/// Reads a whole stream of unknown length, up to the limit for streams. `name` is its name in messages.
pub fn read_stream(input: impl Read, name: &str, check: impl FnMut(&[u8]) -> Result<()>) -> Result<Vec<u8>> {
    let (mut kept, length) = read_ahead(input, (name, limits::STREAM_BYTES + 1), check)?;
    if length > limits::STREAM_BYTES {
        let limit = format_size(limits::STREAM_BYTES);
        invalid!(
            "{name} passes the limit of {limit} for a stream; save it as a plain UTF-8 file, and name that"
        );
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length as usize).map_err(io::Error::other).within(name)?;
    kept.read_to_end(&mut bytes).within(SPOOL_ERROR)?;
    Ok(bytes)
}

/// Whether these first bytes are those of a ZIP archive (.xlsx, .ods) or of a compound file (.xls).
pub fn is_workbook(start: &[u8]) -> bool {
    start.starts_with(b"PK\x03\x04") || start.starts_with(b"\xd0\xcf\x11\xe0")
}

/// Counts only the lines that are certain to become jobs, so it never refuses valid input. The exact count is checked after the
/// text is decoded.
struct LineCount<'a> {
    encoding: Option<&'a str>,
    ending: u8,
    most: u64,
    count: u64,
    is_at_start: bool,
    /// Known after the first chunk.
    is_utf16: Option<bool>,
}

impl<'a> LineCount<'a> {
    fn up_to(most: u64, encoding: Option<&'a str>) -> Self {
        Self { encoding, ending: b'\n', most, count: 0, is_at_start: true, is_utf16: None }
    }

    fn add(&mut self, chunk: &[u8]) -> Result<()> {
        if self.is_utf16.is_none() {
            check_not_compressed(chunk)?;
        }
        if *self.is_utf16.get_or_insert_with(|| text::is_utf16(chunk, self.encoding)) {
            return Ok(());
        }
        let mut rest = chunk;
        while let [byte, tail @ ..] = rest {
            // Not a blank, a comment or an empty cell.
            if self.is_at_start && matches!(*byte, b'!'..=b'~') && !matches!(*byte, b'#' | b',' | b';' | b'|')
            {
                self.count += 1;
            }
            (self.is_at_start, rest) = (*byte == self.ending, tail);
        }
        if self.count > self.most {
            invalid!("it passes the limit of {} jobs in a batch; split it", limits::JOBS_PER_BATCH);
        }
        Ok(())
    }

    /// Refuses a binary file early, because one that was named by mistake may not fit into memory.
    fn check_text(&self, chunk: &[u8]) -> Result<()> {
        match self.is_utf16 == Some(false) && chunk.contains(&0) {
            true => invalid!("{}", space_model::list::NUL_IN_TEXT),
            false => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lines_that_make_jobs_count_wherever_the_chunks_end() {
        let text = b"one\r\n\n  \n# note\n,,\ntwo\nthree";
        for size in 1..text.len() {
            let count = |most| {
                let mut lines = LineCount::up_to(most, None);
                text.chunks(size).try_for_each(|chunk| lines.add(chunk)).is_ok()
            };
            assert_eq!([count(2), count(3)], [false, true]);
        }
    }
}
