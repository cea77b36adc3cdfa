//! Cuts a file into pieces of whole records, in constant memory. The pieces have Unix line ends
//! and no blank lines, however the file was saved.

use crate::failure::{Result, Within, usage};
use crate::input::{LineCount, is_stream, read_ahead, read_stream};
use crate::terminal::{input_name, open_input, warn};
use space_model::limits;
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

/// A reader of the file's text. Only UTF-16 and bare carriage returns make it read all at once, up to a limit.
fn text_of<'a>(mut file: impl Read + 'a, name: &str) -> Result<Box<dyn BufRead + 'a>> {
    let mut start = Vec::new();
    file.by_ref().take(64 << 10).read_to_end(&mut start).within(name)?;
    if start.starts_with(&[0x1f, 0x8b]) {
        usage!(
            "{name} is compressed; unpack it first, or pipe it in: zcat FILE | space submit --split-fasta -:N …"
        );
    } else if start.contains(&0) || start.contains(&b'\r') && !start.contains(&b'\n') {
        let bytes = read_stream(Cursor::new(start).chain(file), name, |_| Ok(()))?;
        let text = space_model::text::decode(&bytes, None).within(name)?;
        let text = if text.contains('\n') { text.into_owned() } else { text.replace('\r', "\n") };
        return Ok(Box::new(Cursor::new(text)));
    }
    Ok(Box::new(BufReader::new(Cursor::new(start).chain(file))))
}

/// Reads a line or the next part of one, and tells whether the line goes on. No part ends within CR LF.
fn read_part(text: &mut impl BufRead, part: &mut Vec<u8>) -> io::Result<bool> {
    part.clear();
    let is_full = text.by_ref().take(LINE_PART).read_until(b'\n', part)? as u64 == LINE_PART;
    if is_full && part.ends_with(b"\r") {
        text.take(1).read_to_end(part)?;
    }
    Ok(is_full && !part.ends_with(b"\n"))
}

fn without_end(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// Lines from a pipe are counted ahead, since making a file for each piece takes far longer than that.
fn open(path: &Path, records: Records, size: u64) -> Result<Box<dyn Read>> {
    let (mut input, name) = (open_input(path)?, input_name(path));
    let most = size.saturating_mul(limits::JOBS_PER_BATCH);
    // A line has at least two bytes, so larger pieces cannot pass the limit within what is read ahead.
    if records != Records::Lines || most >= limits::STREAM_BYTES / 2 || !is_stream(path) {
        return Ok(input);
    }
    let mut lines = LineCount::up_to(most);
    let count = |chunk: &[u8]| lines.add(chunk).map_err(|failure| failure.within(&name));
    let (start, length) = read_ahead(&mut input, (&name, limits::STREAM_BYTES), count)?;
    Ok(if length < limits::STREAM_BYTES { Box::new(start) } else { Box::new(start.chain(input)) })
}

/// Writes each `size` records to a piece of their own. `name` is what messages call the file.
pub fn cut<Piece: Write>(
    (file, name): (impl Read, &str),
    (records, size): (Records, u64),
    mut new_piece: impl FnMut() -> io::Result<Piece>,
    warn: &dyn Fn(String),
) -> Result {
    let unwritable = "a piece cannot be written to the temporary folder";
    let (mut piece, mut count, mut blank, mut warned) = (None::<Piece>, 0, None, false);
    let (mut text, mut part) = (text_of(file, name)?, Vec::new());
    for number in 1u64.. {
        let mut goes_on = read_part(&mut text, &mut part).within(name)?;
        if part.is_empty() {
            break;
        }
        let line = without_end(&part);
        // Files that were joined can have a byte order mark at the start of each.
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        if line.trim_ascii().is_empty() && !goes_on || records == Records::Fasta && line.starts_with(b";") {
            if goes_on {
                text.skip_until(b'\n').within(name)?;
            }
            blank = blank.or(Some(number).filter(|_| count > 0 && records == Records::Lines));
            continue;
        } else if let Some(number) = blank.filter(|_| !std::mem::replace(&mut warned, true)) {
            warn(format!(
                "{name}, line {number}: blank lines are dropped, which shifts records that have a fixed number of lines"
            ));
        }
        if records == Records::Lines || line.starts_with(b">") {
            if count / size >= limits::JOBS_PER_BATCH {
                usage!(
                    "{name} passes the limit of {} jobs in a batch; make the pieces larger",
                    limits::JOBS_PER_BATCH
                );
            } else if count % size == 0 {
                let full = piece.replace(new_piece().within(unwritable)?);
                full.map_or(Ok(()), |mut full| full.flush()).within(unwritable)?;
            }
            count += 1;
        }
        let Some(piece) = &mut piece else {
            usage!(
                "{name}, line {number}: FASTA starts with a line like >name; for other files, use --split-lines"
            )
        };
        piece.write_all(line).within(unwritable)?;
        while goes_on {
            goes_on = read_part(&mut text, &mut part).within(name)?;
            piece.write_all(without_end(&part)).within(unwritable)?;
        }
        piece.write_all(b"\n").within(unwritable)?;
    }
    piece.map_or(Ok(()), |mut last| last.flush()).within(unwritable)
}

/// Writes the pieces of `FILE:N` into `folder`, and returns each one's name for jobs and its path.
pub fn split(option: &str, records: Records, folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let Some((path, size @ 1..)) =
        option.rsplit_once(':').and_then(|(path, size)| Some((Path::new(path), size.parse::<u64>().ok()?)))
    else {
        usage!("\"{option}\" must name a file and the records in each piece, as in queries.fa:100");
    };
    let mut pieces = Vec::new();
    let new_piece = || {
        let piece = folder.join(pieces.len().to_string());
        let file = File::create(&piece);
        pieces.push(piece);
        file.map(BufWriter::new)
    };
    cut((open(path, records, size)?, &input_name(path)), (records, size), new_piece, &warn)?;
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
            std::fs::write(&file, format!(">a\r\n{line}\r\n;{line}\n>b\n{line}")).unwrap();
            let pieces = split(&format!("{}:1", file.display()), Records::Fasta, folder.path()).unwrap();
            let texts: Vec<_> =
                pieces.iter().map(|(_, path)| std::fs::read_to_string(path).unwrap()).collect();
            assert!(texts == [format!(">a\n{line}\n"), format!(">b\n{line}\n")], "{length}");
        }
    }
}
