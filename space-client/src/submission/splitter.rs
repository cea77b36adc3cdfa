//! Cuts a text into pieces of whole records, one piece at a time and in constant memory. Nothing is decoded.

use super::compression::compression_of;
use super::fastq::{Fastq, Role, read_name};
use crate::error::{ErrorContext, Result};
use space_model::units::format_size;
use space_model::{invalid, limits};
use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Chain, Cursor, Read, Take, Write};

/// A longer line is copied in parts.
const LINE_PART: usize = 1 << 20;
const MARK: &[u8] = "\u{feff}".as_bytes();
pub const UNWRITABLE: &str = "a piece cannot be written to the temporary folder; set TMPDIR to one with room";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Records {
    Lines,
    Fasta,
    Fastq,
}

/// What goes into each piece.
#[derive(Clone, Copy)]
pub struct Layout {
    pub records: Records,
    /// The number of records.
    pub size: u64,
    /// The number of lines at the start of the file that every piece starts with.
    pub header: u64,
    /// What may separate the cells, if the lines are a table's. A row whose quoted cell spans lines then counts as one line.
    pub separators: &'static [u8],
    /// Nothing says that the lines are a table's. They count as that while all rows have equally many of one separator.
    pub is_unsure: bool,
}

/// Where in a table's cell a byte is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cell {
    Start,
    Plain,
    Quoted,
    AfterQuote,
}

impl Cell {
    /// A quote opens a cell only at its start, so that `5" disk` is plain text.
    fn after(self, byte: u8, separators: &[u8]) -> Self {
        match (self, byte) {
            (Self::Quoted, b'"') => Self::AfterQuote,
            (Self::Quoted, _) | (Self::Start | Self::AfterQuote, b'"') => Self::Quoted,
            _ if byte == b'\n' || separators.contains(&byte) => Self::Start,
            _ => Self::Plain,
        }
    }
}

pub struct Splitter<R> {
    text: BufReader<Chain<Cursor<Vec<u8>>, Take<R>>>,
    /// What was read to see whether blank lines are the last ones. It comes before the rest of `text`.
    ahead: VecDeque<u8>,
    /// The file's name in messages.
    name: String,
    layout: Layout,
    header: Vec<u8>,
    /// The part of a line that was read last, and that line's number.
    part: Vec<u8>,
    line: u64,
    starts_line: bool,
    ends_line: bool,
    /// Like these two for a row, which is a line unless a quoted cell goes on in the next. `row_line` is the row's first line.
    starts_row: bool,
    ends_row: bool,
    row_line: u64,
    cell: Cell,
    /// For each of the layout's separators: how many this row has, and how many all earlier rows had, which is 0 if they differ.
    separator_counts: Vec<(u64, Option<u64>)>,
    /// True if `part` belongs to the next piece.
    is_held: bool,
    has_ended: bool,
    fastq: Fastq,
    /// The number of records so far.
    pub count: u64,
    /// Gets a line with the name of each FASTQ read.
    pub read_names: Box<dyn Write + Send>,
}

/// Why a file that starts with these bytes cannot be cut at its lines.
fn problem(start: &[u8]) -> Option<String> {
    if let Some(name) = compression_of(start) {
        return Some(format!(
            "it is compressed with {name}, and only one layer of gzip, bzip2, xz or zstd is unpacked; unpack it first"
        ));
    }
    let zeros = start.iter().filter(|byte| **byte == 0).count();
    // Ignore the end, where an editor may have added one LF to a file with CR line ends.
    let lines = start.trim_ascii_end();
    let problem = if start.starts_with(b"PK\x03\x04") || start.get(257..262) == Some(b"ustar") && zeros > 0 {
        Some("it is an archive; unpack it, or pipe one of its files in, with - for the file")
    } else if space_model::text::is_utf16(start, None) || zeros > start.len() / 3 {
        Some(
            "it is UTF-16 or no text, so it cannot be cut at its lines; convert it: iconv -f UTF-16 -t UTF-8",
        )
    } else if lines.contains(&b'\r') && !lines.contains(&b'\n') {
        Some("its lines end in a bare CR; convert them: tr '\\r' '\\n'")
    } else {
        None
    };
    problem.map(String::from)
}

/// Reads enough to tell whether the file has lines, but does not wait for a pipe once they look right. Also returns
/// whether the file has ended.
fn read_start(file: &mut impl Read) -> io::Result<(Vec<u8>, bool)> {
    let (mut start, mut length) = (vec![0; LINE_PART], 0);
    loop {
        let added = match file.read(&mut start[length..]) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            added => added?,
        };
        length += added;
        let is_text = start[length - added..length].contains(&b'\n') && problem(&start[..length]).is_none();
        if is_text || added == 0 || length == LINE_PART {
            start.truncate(length);
            return Ok((start, added == 0));
        }
    }
}

impl<R: Read> Splitter<R> {
    /// Reads the header. Refuses a file that is no text, is UTF-16, or has lines that end in a bare CR.
    pub fn new(mut file: R, name: &str, layout: Layout) -> Result<Self> {
        let (start, has_ended) = read_start(&mut file).within(name)?;
        if let Some(problem) = problem(&start) {
            invalid!("{name}: {problem}");
        }
        // A terminal reports its end only once.
        let rest = file.take(if has_ended { 0 } else { u64::MAX });
        let mut splitter = Self {
            text: BufReader::with_capacity(64 << 10, Cursor::new(start).chain(rest)),
            ahead: VecDeque::new(),
            name: name.into(),
            layout,
            header: Vec::new(),
            part: Vec::new(),
            line: 0,
            starts_line: true,
            ends_line: true,
            starts_row: true,
            ends_row: true,
            row_line: 0,
            cell: Cell::Start,
            separator_counts: vec![(0, None); layout.separators.len()],
            is_held: false,
            has_ended: false,
            fastq: Fastq::default(),
            count: 0,
            read_names: Box::new(io::sink()),
        };
        let mut rows = 0;
        while rows < layout.header && splitter.read_part()? {
            rows += u64::from(splitter.ends_row);
            splitter.header.extend_from_slice(&splitter.part);
            if splitter.header.len() > limits::HEADER_BYTES {
                let limit = format_size(limits::HEADER_BYTES as u64);
                invalid!("{name}: its header passes the limit of {limit}; check --header {}", layout.header);
            }
        }
        Ok(splitter)
    }

    /// Returns false at the end of the file.
    fn read_part(&mut self) -> Result<bool> {
        if self.has_ended {
            return Ok(false);
        }
        self.part.clear();
        let text = Read::chain(&mut self.ahead, &mut self.text);
        text.take(LINE_PART as u64).read_until(b'\n', &mut self.part).within(&self.name)?;
        self.has_ended = !self.part.ends_with(b"\n") && self.part.len() < LINE_PART;
        self.starts_line = self.ends_line;
        self.ends_line = self.part.ends_with(b"\n") || self.has_ended;
        let is_line = !(self.starts_line && self.part.is_empty());
        self.line += u64::from(self.starts_line && is_line);
        self.follow_row()?;
        Ok(is_line)
    }

    fn follow_row(&mut self) -> Result<()> {
        let Layout { records, separators, is_unsure, .. } = self.layout;
        self.starts_row = self.ends_row;
        if self.starts_row {
            self.row_line = self.line;
        }
        if records == Records::Lines && !separators.is_empty() {
            let bytes = self.part.strip_prefix(MARK).filter(|_| self.starts_row).unwrap_or(&self.part);
            for byte in bytes {
                self.cell = self.cell.after(*byte, separators);
                if is_unsure && self.cell == Cell::Start {
                    let position = separators.iter().position(|separator| separator == byte);
                    position.into_iter().for_each(|position| self.separator_counts[position].0 += 1);
                }
            }
        }
        self.ends_row = self.ends_line && self.cell != Cell::Quoted;
        if is_unsure && self.ends_row && !self.part.trim_ascii().is_empty() {
            for (count, usual) in &mut self.separator_counts {
                let count = std::mem::take(count);
                *usual = Some(if usual.is_none_or(|usual| usual == count) { count } else { 0 });
            }
            if self.separator_counts.iter().all(|(_, usual)| *usual == Some(0)) {
                self.layout.separators = b"";
            }
        }
        if self.has_ended && !self.ends_row {
            invalid!(
                "{}, line {}: a quoted cell in this row never ends; close it, or if quotes mean nothing in this file, save it under a name that ends in .txt",
                self.name,
                self.row_line
            );
        }
        Ok(())
    }

    /// Whether `part` is a blank line after which there are only blank lines. It looks no further than a part's length.
    fn is_blank_end(&mut self) -> Result<bool> {
        let is_blank = |byte: &u8| b" \r\n".contains(byte);
        if !(self.starts_row && self.ends_row && self.ahead.is_empty() && self.part.iter().all(is_blank)) {
            return Ok(false);
        }
        if !self.has_ended {
            for byte in self.text.by_ref().bytes() {
                let byte = byte.within(&self.name)?;
                self.ahead.push_back(byte);
                if !is_blank(&byte) || self.ahead.len() == LINE_PART {
                    return Ok(false);
                }
            }
        }
        self.has_ended = true;
        Ok(true)
    }

    /// Writes the next piece, and returns as soon as it is complete. Returns false if no record was left.
    pub fn write_piece(&mut self, piece: &mut dyn Write) -> Result<bool> {
        let (Layout { records, size, header, .. }, first) = (self.layout, self.count);
        piece.write_all(&self.header).within(UNWRITABLE)?;
        loop {
            if !std::mem::take(&mut self.is_held) && !self.read_part()? {
                self.fastq.finish().within(format_args!("{}, line {}", self.name, self.line))?;
                break;
            }
            if header > 0 && self.is_blank_end()? {
                break;
            }
            // Concatenated files can have a byte order mark at the start of each part.
            let unmarked = self.part.strip_prefix(MARK).filter(|_| self.starts_line).unwrap_or(&self.part);
            let (bytes, starts_record, ends_record) = match records {
                Records::Lines => (&self.part[..], self.starts_row, self.ends_row),
                Records::Fasta => {
                    let is_name = self.starts_line && unmarked.starts_with(b">");
                    let is_text = !unmarked.trim_ascii().is_empty() && !unmarked.starts_with(b";");
                    if self.starts_line && self.count == 0 && !is_name && is_text {
                        invalid!(
                            "{}, line {}: FASTA starts with a line like >name; for other files, use --split-fastq or --split-lines",
                            self.name,
                            self.line
                        );
                    }
                    (&self.part[..], is_name, false)
                }
                Records::Fastq => {
                    let bytes = if self.fastq.is_between_reads() { unmarked } else { &self.part };
                    let role = self.fastq.add(bytes, self.line, (self.starts_line, self.ends_line));
                    let role = role.within(format_args!("{}, line {}", self.name, self.line))?;
                    if role == Role::ReadStart {
                        let mut write = |bytes| self.read_names.write_all(bytes);
                        write(read_name(bytes)).and_then(|()| write(b"\n")).within(UNWRITABLE)?;
                    }
                    let kept = if role == Role::Gap { &[] } else { bytes };
                    (kept, role == Role::ReadStart, role == Role::ReadEnd)
                }
            };
            if starts_record && self.count - first == size {
                self.is_held = true;
                break;
            }
            self.count += u64::from(starts_record);
            piece.write_all(bytes).within(UNWRITABLE)?;
            // Programs count reads by their line ends, and would miss the last.
            if records == Records::Fastq && ends_record && !bytes.ends_with(b"\n") {
                piece.write_all(b"\n").within(UNWRITABLE)?;
            }
            if ends_record && self.count - first == size {
                break;
            }
        }
        piece.flush().within(UNWRITABLE)?;
        Ok(self.count > first)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces(text: &str, records: Records, size: u64, header: u64) -> Result<Vec<String>> {
        pieces_by(text, Layout { records, size, header, separators: b",", is_unsure: false })
    }

    fn pieces_by(text: &str, layout: Layout) -> Result<Vec<String>> {
        let mut splitter = Splitter::new(text.as_bytes(), "in", layout)?;
        let (mut pieces, mut piece) = (Vec::new(), Vec::new());
        while splitter.write_piece(&mut piece)? {
            pieces.push(String::from_utf8(std::mem::take(&mut piece)).unwrap());
        }
        Ok(pieces)
    }

    #[test]
    fn a_line_that_is_longer_than_a_part_stays_one_line() {
        for length in (LINE_PART - 2..=LINE_PART + 1).chain([2 * LINE_PART - 1]) {
            let line = "A".repeat(length);
            for (records, expected) in [
                (Records::Fasta, [format!("\n>a\r\n{line}>\r\n"), format!(">b\n{line}")]),
                (
                    Records::Fastq,
                    [format!("@a\r\n{line}\r\n+\r\n{line}\r\n"), format!("@b\n{line}\n+\n{line}\n")],
                ),
                (Records::Lines, [format!("{line}\n"), line.clone()]),
            ] {
                assert!(pieces(&expected.concat(), records, 1, 0).unwrap() == expected, "{length}");
            }
        }
    }

    #[test]
    fn the_header_starts_every_piece_and_is_no_record() {
        assert_eq!(pieces("h\ni\n1\n2\n3", Records::Lines, 2, 2).unwrap(), ["h\ni\n1\n2\n", "h\ni\n3"]);
        for text in ["h\ni\n", "h"] {
            assert!(pieces(text, Records::Lines, 2, 2).unwrap().is_empty());
        }
    }

    #[test]
    fn blank_lines_at_the_end_of_a_table_are_no_rows() {
        let split = |text, header| pieces(text, Records::Lines, 1, header).unwrap();
        assert_eq!(split("h\n1\n\n\n 2\n\r\n\n ", 1), ["h\n1\n", "h\n\n", "h\n\n", "h\n 2\n"]);
        assert_eq!(split("1\n\n", 0), ["1\n", "\n"]);
    }

    #[test]
    fn a_row_with_a_quoted_line_end_stays_whole() {
        let (header, rows) =
            ("\u{feff}\"h\ni\",j\n", ["1,\"a\"\"\n\n\"\"b\"\r\n", "2,5\" disk\n", "\"\",\"\n\""]);
        let split = pieces(&[header, &rows.concat()].concat(), Records::Lines, 1, 1).unwrap();
        assert_eq!(split, rows.map(|row| [header, row].concat()));
        let error = pieces("1\n2,\"a\n3\n", Records::Lines, 1, 0).unwrap_err();
        assert!(error.to_string().contains("line 2: a quoted cell"), "{error}");
    }

    #[test]
    fn a_text_without_a_name_is_a_table_while_its_rows_are_alike() {
        let layout =
            Layout { records: Records::Lines, size: 1, header: 0, separators: b",;", is_unsure: true };
        for rows in [["1;2,5\n", "\n", "2;\"a\nb\"\n", "3;4\n"], ["Well, yes\n", "no\n", "\"Go,\n", "home\n"]]
        {
            assert_eq!(pieces_by(&rows.concat(), layout).unwrap(), rows);
        }
    }

    #[test]
    fn reads_end_where_their_qualities_do() {
        let reads =
            ["@a\nAC\n+\n@I\n", "@b x\r\nAC\r\nG\r\n+b\r\n+I\r\n@\r\n", "@empty\n\n+\n\n", "@last\n\n+\n"];
        assert_eq!(pieces(&reads.concat(), Records::Fastq, 1, 0).unwrap(), reads);
        let saved = format!("\u{feff}{0}\n \r\n\u{feff}{1}", reads[0], reads[0].trim_end());
        assert_eq!(pieces(&saved, Records::Fastq, 2, 0).unwrap(), [reads[0].repeat(2)]);
    }

    #[test]
    fn a_bad_read_is_named_with_its_line() {
        for (second, words) in [
            ("@b\nACGT\n+\nII", "line 8: the read of line 5 has 4 bases but 2 qualities"),
            ("@b\nACGT\n+\nII\n@c\nA\n+\nI\n", "line 8: the read of line 5 has 4 bases but 2"),
            ("@b\nA\n+\nII\n", "line 8: the read of line 5 has 1 bases but 2"),
            ("@b\nACGT\n+\n", "line 7: the file ends inside the read of line 5"),
            ("@b", "line 5: the file ends inside"),
            ("@b\nA\nI\n@c\n", "line 8: the read of line 5 has no line that starts with +"),
            ("@b\n+\nI\n", "line 6: the read of line 5 has no line of bases"),
            ("b\nA\n+\nI\n", "line 5: a FASTQ read starts with"),
        ] {
            let error = pieces(&format!("@a\nA\n+\nI\n{second}"), Records::Fastq, 9, 0).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
