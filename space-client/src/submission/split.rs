//! Cuts a file into pieces of whole records, in constant memory. Nothing is decoded, so the pieces, joined,
//! are the file's bytes.

use super::context::{Context, Input, input_name};
use super::reading::read_ahead;
use crate::error::{ErrorContext, Result};
use space_model::{invalid, limits};
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Cursor, Read, Write};
use std::path::{Path, PathBuf};

/// A longer line is copied in parts.
const LINE_PART: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Records {
    Lines,
    Fasta,
}

/// Returns a buffered reader. Refuses a file that is compressed, is UTF-16, or has lines that end in a bare CR.
fn lines_of<'a>(mut file: impl Read + 'a, name: &str) -> Result<impl BufRead + 'a> {
    let mut start = Vec::new();
    file.by_ref().take(LINE_PART).read_to_end(&mut start).within(name)?;
    let zeros = start.iter().filter(|byte| **byte == 0).count();
    // Ignore the end, where an editor may have added one LF to a file with CR line ends.
    let lines = start.trim_ascii_end();
    if start.starts_with(&[0x1f, 0x8b]) {
        invalid!(
            "{name} is compressed; unpack it first, or pipe it in: zcat FILE | space submit …, with - for the file"
        );
    } else if space_model::text::is_utf16(&start, None) || zeros > start.len() / 3 {
        invalid!(
            "{name} is UTF-16 or no text, so it cannot be cut at its lines; convert it: iconv -f UTF-16 -t UTF-8"
        );
    } else if lines.contains(&b'\r') && !lines.contains(&b'\n') {
        invalid!("the lines of {name} end in a bare CR; convert them: tr '\\r' '\\n'");
    }
    Ok(BufReader::new(Cursor::new(start).chain(file)))
}

/// Opens the input. A pipe's lines are counted first, so that too many are refused before the slow work of creating a file for
/// each piece.
fn open(path: &Path, records: Records, size: u64, context: &Context) -> Result<Box<dyn Read>> {
    let (mut input, name) = (context.input(path)?, input_name(path));
    let most = size.saturating_mul(limits::JOBS_PER_BATCH);
    // With larger pieces, the data that can be read ahead is too short to exceed the job limit.
    if records != Records::Lines || most >= limits::STREAM_BYTES / 2 || matches!(input, Input::File(_)) {
        return Ok(Box::new(input));
    }
    let mut lines = 0;
    let count = |chunk: &[u8]| {
        lines += chunk.iter().filter(|byte| **byte == b'\n').count() as u64;
        if lines > most {
            invalid!("{name} passes the limit of {} jobs in a batch; split it", limits::JOBS_PER_BATCH);
        }
        Ok(())
    };
    let (start, length) = read_ahead(&mut input, (&name, limits::STREAM_BYTES), count)?;
    Ok(if length < limits::STREAM_BYTES { Box::new(start) } else { Box::new(start.chain(input)) })
}

/// Writes pieces of `size` records each, and returns the total number of records. `name` is the file's name in messages.
pub fn cut<Piece: Write>(
    (file, name): (impl Read, &str),
    (records, size): (Records, u64),
    mut new_piece: impl FnMut() -> io::Result<Piece>,
) -> Result<u64> {
    let unwritable = "a piece cannot be written to the temporary folder";
    let (mut text, mut part) = (lines_of(file, name)?, Vec::new());
    let (mut piece, mut count, mut number) = (new_piece().within(unwritable)?, 0, 0u64);
    loop {
        let starts_line = part.last().is_none_or(|last| *last == b'\n');
        part.clear();
        if text.by_ref().take(LINE_PART).read_until(b'\n', &mut part).within(name)? == 0 {
            return piece.flush().within(unwritable).map(|()| count);
        }
        number += u64::from(starts_line);
        // Concatenated files can have a byte order mark at the start of each part.
        let line = part.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&part);
        if starts_line && (records == Records::Lines || line.starts_with(b">")) {
            if count / size >= limits::JOBS_PER_BATCH {
                invalid!(
                    "{name} passes the limit of {} jobs in a batch; make the pieces larger",
                    limits::JOBS_PER_BATCH
                );
            } else if count > 0 && count % size == 0 {
                piece.flush().within(unwritable)?;
                piece = new_piece().within(unwritable)?;
            }
            count += 1;
        } else if starts_line && count == 0 && !line.trim_ascii().is_empty() && !line.starts_with(b";") {
            invalid!(
                "{name}, line {number}: FASTA starts with a line like >name; for other files, use --split-lines"
            );
        }
        piece.write_all(&part).within(unwritable)?;
    }
}

/// Writes the pieces of `FILE:N` into `folder`, and returns each one's name for jobs and its path.
pub fn split(
    option: &str,
    records: Records,
    folder: &Path,
    context: &Context,
) -> Result<Vec<(String, PathBuf)>> {
    let Some((path, size @ 1..)) =
        option.rsplit_once(':').and_then(|(path, size)| Some((Path::new(path), size.parse::<u64>().ok()?)))
    else {
        invalid!("\"{option}\" must name a file and the records in each piece, as in queries.fa:100");
    };
    let mut pieces = Vec::new();
    let new_piece = || {
        let piece = folder.join(pieces.len().to_string());
        let file = File::create(&piece);
        pieces.push(piece);
        file.map(BufWriter::new)
    };
    if cut((open(path, records, size, context)?, &input_name(path)), (records, size), new_piece)? == 0 {
        return Ok(Vec::new());
    }
    let stem =
        if path == "-" { "piece".into() } else { path.file_stem().unwrap_or_default().to_string_lossy() };
    let ending = path.extension().map(|ending| format!(".{}", ending.to_string_lossy())).unwrap_or_default();
    let width = pieces.len().to_string().len();
    Ok((1..).zip(pieces).map(|(number, path)| (format!("{stem}-{number:0width$}{ending}"), path)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_is_longer_than_a_part_stays_one_line() {
        for length in (LINE_PART - 2..=LINE_PART + 1).chain([2 * LINE_PART - 1]) {
            let (line, folder) = ("A".repeat(length as usize), tempfile::tempdir().unwrap());
            let file = folder.path().join("in.fa");
            std::fs::write(&file, format!("\n>a\r\n{line}>\r\n>b\n{line}")).unwrap();
            let pieces =
                split("in.fa:1", Records::Fasta, folder.path(), &Context::new(folder.path())).unwrap();
            let texts: Vec<_> =
                pieces.iter().map(|(_, path)| std::fs::read_to_string(path).unwrap()).collect();
            assert!(texts == [format!("\n>a\r\n{line}>\r\n"), format!(">b\n{line}")], "{length}");
        }
    }
}
