//! Splits files into parts of whole records, for --pipepart. Only the bytes around the borders are read here.

use super::records::{Header, Records};
use super::{Block, source};
use crate::failure::{ErrorContext, Result, usage};
use crate::parallel::buffer::Buffer;
use crate::parallel::{Options, units};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::sync::Arc;

const SEARCH_BYTES: u64 = 64 << 10;

struct Opened {
    file: Arc<File>,
    length: u64,
    header: Arc<[u8]>,
    position: u64,
}

pub struct Parts {
    paths: Vec<OsString>,
    records: Records,
    header: Header,
    size: u64,
    /// The position in `paths`, and that file once it is open.
    index: usize,
    opened: Option<Opened>,
}

fn open(path: &OsStr) -> Result<(File, u64)> {
    let kind = (path != "-")
        .then(|| std::fs::metadata(path))
        .transpose()
        .within(path.display())?
        .map(|found| found.file_type());
    if !kind.is_some_and(|kind| kind.is_file() || kind.is_block_device()) {
        usage!("{}: --pipepart needs a plain file; use --pipe for a stream", path.display());
    }
    let mut file = source::open(path)?;
    let length = file.seek(SeekFrom::End(0)).within(path.display())?;
    Ok((file, length))
}

impl Opened {
    fn read(&self, start: u64, most: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; most.min(self.length - start) as usize];
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(bytes)
    }

    fn read_header(&mut self, rule: &Header) -> io::Result<()> {
        let mut most = SEARCH_BYTES;
        loop {
            let start = self.read(0, most)?;
            if let Some(length) = rule.length(&start, most >= self.length) {
                (self.header, self.position) = (start[..length].into(), length as u64);
                return Ok(());
            }
            most *= 2;
        }
    }

    fn border_from(&self, mut position: u64, records: &Records) -> io::Result<u64> {
        while position < self.length {
            let bytes = self.read(position, SEARCH_BYTES + records.separator.len() as u64)?;
            match records.next_border(&bytes, 0) {
                Some(border) => return Ok(position + border as u64),
                None => position += SEARCH_BYTES,
            }
        }
        Ok(self.length)
    }
}

impl Parts {
    pub fn new(paths: Vec<OsString>, options: &Options, slots: usize) -> Result<Self> {
        let total: u64 = paths.iter().map(|path| Ok(open(path)?.1)).sum::<Result<_>>()?;
        let size = match options.block.unwrap_or(units::Block::ForEachSlot(10)) {
            units::Block::Bytes(size) => size,
            units::Block::ForEachSlot(parts) => 1 + total / parts.saturating_mul(slots as u64),
        };
        Ok(Self {
            paths,
            records: Records::new(options),
            header: Header::new(options)?,
            size,
            index: 0,
            opened: None,
        })
    }

    pub fn rewind(&mut self) {
        self.index = 0;
    }

    pub fn next(&mut self) -> Result<Option<Block>> {
        while let Some(path) = self.paths.get(self.index) {
            match &mut self.opened {
                None => {
                    let (file, length) = open(path)?;
                    let opened = Opened { file: Arc::new(file), length, header: Arc::default(), position: 0 };
                    self.opened.insert(opened).read_header(&self.header).within(path.display())?;
                }
                Some(opened) if opened.position < opened.length => {
                    let start = opened.position;
                    opened.position = opened
                        .border_from(start.saturating_add(self.size), &self.records)
                        .within(path.display())?;
                    let body = Buffer::File(opened.file.clone(), start..opened.position);
                    return Ok(Some(Block { header: opened.header.clone(), body }));
                }
                Some(_) => (self.index, self.opened) = (self.index + 1, None),
            }
        }
        Ok(None)
    }
}
