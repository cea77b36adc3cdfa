//! Cuts a file into pieces of whole records, in constant memory. The pieces have Unix line ends
//! and no blank lines, however the file was saved.

use crate::failure::{Result, Within, usage};
use crate::terminal::{input_name, open_input, warn};
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Cursor, Read, Write};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Records {
    Lines,
    Fasta,
}

/// A reader of the file's text. Only UTF-16 and bare carriage returns make it read all at once.
fn open(path: &Path) -> Result<Box<dyn BufRead>> {
    let (mut file, mut start, name) = (open_input(path)?, Vec::new(), input_name(path));
    file.by_ref().take(64 << 10).read_to_end(&mut start).within(&name)?;
    if start.starts_with(&[0x1f, 0x8b]) {
        usage!(
            "{name} is compressed; unpack it first, or pipe it in: zcat FILE | space submit --split-fasta -:N …"
        );
    } else if start.contains(&0) || start.contains(&b'\r') && !start.contains(&b'\n') {
        file.read_to_end(&mut start).within(&name)?;
        let text = space_model::text::decode(&start, None).within(&name)?;
        let text = if text.contains('\n') { text.into_owned() } else { text.replace('\r', "\n") };
        return Ok(Box::new(Cursor::new(text)));
    }

    Ok(Box::new(BufReader::new(Cursor::new(start).chain(file))))
}

/// Writes the pieces of `FILE:N` into `folder`, and returns each one's name for jobs and its path.
pub fn split(option: &str, records: Records, folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let Some((path, size @ 1..)) =
        option.rsplit_once(':').and_then(|(path, size)| Some((Path::new(path), size.parse::<u64>().ok()?)))
    else {
        usage!("\"{option}\" must name a file and the records in each piece, as in queries.fa:100");
    };
    let (name, unwritable) = (input_name(path), "a piece cannot be written to the temporary folder");
    let (mut pieces, mut piece, mut count) = (Vec::new(), None::<BufWriter<File>>, 0);
    let (mut blank, mut warned) = (None, false);
    for (number, line) in (1u64..).zip(open(path)?.split(b'\n')) {
        let line = line.within(&name)?;
        let line = line.strip_suffix(b"\r").unwrap_or(&line);
        // Files that were joined can have a byte order mark at the start of each.
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        if line.trim_ascii().is_empty() || records == Records::Fasta && line.starts_with(b";") {
            blank = blank.or(Some(number).filter(|_| count > 0 && records == Records::Lines));
            continue;
        } else if let Some(number) = blank.filter(|_| !std::mem::replace(&mut warned, true)) {
            warn(format_args!(
                "{name}, line {number}: blank lines are dropped, which shifts records that have a fixed number of lines"
            ));
        }
        if records == Records::Lines || line.starts_with(b">") {
            if count % size == 0 {
                let path = folder.join(pieces.len().to_string());
                piece
                    .replace(BufWriter::new(File::create(&path).within(unwritable)?))
                    .map(|mut full| full.flush())
                    .transpose()
                    .within(unwritable)?;
                pieces.push(path);
            }
            count += 1;
        }
        let Some(piece) = &mut piece else {
            usage!(
                "{name}, line {number}: FASTA starts with a line like >name; for other files, use --split-lines"
            )
        };
        piece.write_all(line).and_then(|()| piece.write_all(b"\n")).within(unwritable)?;
    }
    piece.map(|mut last| last.flush()).transpose().within(unwritable)?;
    let stem =
        if path == "-" { "piece".into() } else { path.file_stem().unwrap_or_default().to_string_lossy() };
    let ending = path.extension().map(|ending| format!(".{}", ending.to_string_lossy())).unwrap_or_default();
    let width = pieces.len().to_string().len();
    Ok((1..).zip(pieces).map(|(number, path)| (format!("{stem}-{number:0width$}{ending}"), path)).collect())
}
