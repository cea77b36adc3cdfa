//! Carries out the `--split-…` options: it writes a file's pieces to a folder, and names them.

use super::compression::{Reader, unpacked, unpacked_name};
use super::context::{Context, Input, input_name};
use super::options::{Sweep, Sweeps};
use super::reading::read_ahead;
use super::sources::FileValue;
use super::splitter::{Layout, Records, Splitter, UNWRITABLE};
use crate::error::{ErrorContext, Result};
use space_model::{invalid, limits};
use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};

/// One `--split-… FILE:N`.
#[derive(Clone)]
pub struct Split {
    pub path: PathBuf,
    pub layout: Layout,
}

/// A file that has been split whole.
pub struct Summary {
    pub split: Split,
    pub records: u64,
    /// A file with the name of each FASTQ read on a line, if the sources are linked.
    pub read_names: Option<PathBuf>,
}

fn is_nameless(path: &Path) -> bool {
    path == Path::new("-") || ["/dev/fd", "/dev/stdin", "/proc"].iter().any(|start| path.starts_with(start))
}

impl Split {
    pub fn parse(option: Sweep, text: &str, sweeps: &Sweeps) -> Result<Self> {
        let (records, header) = match option {
            Sweep::SplitFasta => (Records::Fasta, 0),
            Sweep::SplitFastq => (Records::Fastq, 0),
            _ => (Records::Lines, sweeps.header.unwrap_or(0)),
        };
        let Some((path, size @ 1..)) = text
            .rsplit_once(':')
            .and_then(|(path, size)| Some((PathBuf::from(path), size.parse::<u64>().ok()?)))
        else {
            invalid!("\"{text}\" must name a file and the records in each piece, as in queries.fa:100");
        };
        let separators: &[u8] = match unpacked_name(&path).extension() {
            Some(ending) if ending.eq_ignore_ascii_case("csv") => b",;\t",
            Some(ending) if ending.eq_ignore_ascii_case("tsv") => b"\t",
            _ if is_nameless(&path) => b",;\t",
            _ => b"",
        };
        let is_unsure = is_nameless(&path) && header == 0;
        Ok(Self { path, layout: Layout { records, size, header, separators, is_unsure } })
    }

    fn splitter(&self, text: Reader) -> Result<Splitter<Reader>> {
        Splitter::new(text, &input_name(&self.path), self.layout)
    }

    /// The piece's name for jobs. `total` is None for a pipe, whose first pieces may be needed before the last is known. Its
    /// numbers are as wide as the highest possible one, so that they too sort in order.
    fn name(&self, number: u64, total: Option<u64>) -> String {
        let path = match self.layout.records {
            _ if !is_nameless(&self.path) => unpacked_name(&self.path),
            Records::Lines => Path::new("piece"),
            Records::Fasta => Path::new("piece.fa"),
            Records::Fastq => Path::new("piece.fq"),
        };
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let ending =
            path.extension().map(|ending| format!(".{}", ending.to_string_lossy())).unwrap_or_default();
        let width = total.unwrap_or(limits::JOBS_PER_BATCH).to_string().len();
        format!("{stem}-{number:0width$}{ending}")
    }

    /// Writes the piece with this number into `folder`, if there is one more.
    fn write_piece(
        &self,
        splitter: &mut Splitter<Reader>,
        folder: &Path,
        number: u64,
    ) -> Result<Option<PathBuf>> {
        let path = folder.join(number.to_string());
        if !splitter.write_piece(&mut BufWriter::new(File::create(&path).within(UNWRITABLE)?))? {
            return Ok(None);
        } else if number > limits::JOBS_PER_BATCH {
            invalid!(
                "{} passes the limit of {} jobs in a batch; make the pieces larger",
                input_name(&self.path),
                limits::JOBS_PER_BATCH
            );
        }
        Ok(Some(path))
    }

    /// Counts a pipe's lines first, so that too many are refused before the slow work of creating a file for each piece.
    fn counted(&self, mut text: Reader) -> Result<Reader> {
        let (Layout { records, size, header, .. }, name) = (self.layout, input_name(&self.path));
        let most = size.saturating_mul(limits::JOBS_PER_BATCH).saturating_add(header);
        // With larger pieces, the data that can be read ahead is too short to exceed the job limit.
        if records != Records::Lines || most >= limits::STREAM_BYTES / 2 {
            return Ok(text);
        }
        let mut lines = 0;
        let count = |chunk: &[u8]| {
            lines += chunk.iter().filter(|byte| **byte == b'\n').count() as u64;
            if lines > most {
                invalid!("{name} passes the limit of {} jobs in a batch; split it", limits::JOBS_PER_BATCH);
            }
            Ok(())
        };
        let (start, length) = read_ahead(&mut text, (&name, limits::STREAM_BYTES), count)?;
        Ok(if length < limits::STREAM_BYTES { Box::new(start) } else { Box::new(start.chain(text)) })
    }

    /// Writes a pipe's pieces into `folder`, and passes each on as soon as it is complete, until `each` returns false.
    pub fn each_piece(
        &self,
        folder: &Path,
        context: &Context,
        each: impl Fn(FileValue) -> bool,
    ) -> Result<()> {
        let text =
            unpacked(Box::new(context.input(&self.path)?), &self.path).within(input_name(&self.path))?;
        let (mut splitter, mut number) = (self.splitter(text)?, 1);
        while let Some(path) = self.write_piece(&mut splitter, folder, number)?
            && each(FileValue { name: self.name(number, None), path })
        {
            number += 1;
        }
        Ok(())
    }

    /// Writes all pieces into `folder`.
    pub fn whole(
        self,
        folder: &Path,
        is_linked: bool,
        context: &Context,
    ) -> Result<(Vec<FileValue>, Summary)> {
        let input = context.input(&self.path)?;
        let is_pipe = matches!(input, Input::Stream(_));
        let text = unpacked(Box::new(input), &self.path).within(input_name(&self.path))?;
        let mut splitter = self.splitter(if is_pipe { self.counted(text)? } else { text })?;
        let read_names = (is_linked && self.layout.records == Records::Fastq).then(|| folder.join("names"));
        if let Some(path) = &read_names {
            splitter.read_names = Box::new(BufWriter::new(File::create(path).within(UNWRITABLE)?));
        }
        let mut paths = Vec::new();
        while let Some(path) = self.write_piece(&mut splitter, folder, paths.len() as u64 + 1)? {
            paths.push(path);
        }
        splitter.read_names.flush().within(UNWRITABLE)?;
        let total = (!is_pipe && self.path != Path::new("-")).then_some(paths.len() as u64);
        let pieces =
            (1..).zip(paths).map(|(number, path)| FileValue { name: self.name(number, total), path });
        Ok((pieces.collect(), Summary { split: self, records: splitter.count, read_names }))
    }
}
