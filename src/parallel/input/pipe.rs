//! Splits standard input into blocks of whole records, for --pipe.

use super::Block;
use super::records::{Header, Records};
use crate::failure::{ErrorContext, Result, usage};
use crate::parallel::buffer::Buffer;
use crate::parallel::{Options, units};
use std::io::{self, BufRead, Read};
use std::sync::Arc;

const INPUT: &str = "standard input";

pub struct Pipe {
    records: Records,
    header_rule: Header,
    header: Option<Arc<[u8]>>,
    size: u64,
    records_for_a_job: Option<u64>,
    /// What has been read. The bytes before `start` have gone to jobs.
    bytes: Vec<u8>,
    start: usize,
    has_ended: bool,
}

impl Pipe {
    pub fn new(options: &Options) -> Result<Self> {
        let (records, records_for_a_job) =
            (Records::new(options), options.most_for_a_job().filter(|most| *most > 0));
        let size = match options.block {
            None => 1 << 20,
            Some(units::Block::Bytes(size)) => size,
            Some(units::Block::ForEachSlot(_)) => {
                usage!("a negative --block needs a file's size; use --pipepart -a FILE")
            }
        };
        if records.separator.is_empty() && records_for_a_job.is_some() {
            usage!(
                "records cannot be counted without --recstart or --recend; use --block for a number of bytes"
            );
        }
        // A larger pipe lets its writer go on while we start a job. Standard input may be no pipe, so this may fail.
        rustix::pipe::fcntl_setpipe_size(io::stdin(), 1 << 20).ok();
        let header_rule = Header::new(options)?;
        Ok(Self {
            records,
            header_rule,
            header: None,
            size,
            records_for_a_job,
            bytes: Vec::new(),
            start: 0,
            has_ended: false,
        })
    }

    pub fn next(&mut self) -> Result<Option<Block>> {
        let header = match &self.header {
            Some(header) => header.clone(),
            None => self.read_header()?,
        };
        let body = match self.records_for_a_job {
            Some(count) => self.by_count(count)?,
            None => self.by_size()?,
        };
        Ok((!body.is_empty()).then_some(Block { header, body: Buffer::Memory(body) }))
    }

    /// Reads what has arrived, without waiting for more.
    fn read_some(&mut self) -> Result {
        let mut input = io::stdin().lock();
        let more = input.fill_buf().within(INPUT)?;
        let count = more.len();
        self.bytes.try_reserve(count).within("a record of standard input does not fit into memory")?;
        self.bytes.extend(more);
        input.consume(count);
        self.has_ended = count == 0;
        Ok(())
    }

    fn read_header(&mut self) -> Result<Arc<[u8]>> {
        loop {
            match self.header_rule.length(&self.bytes, self.has_ended) {
                Some(length) => return Ok(self.header.insert(self.bytes.drain(..length).collect()).clone()),
                None => self.read_some()?,
            }
        }
    }

    fn by_size(&mut self) -> Result<Vec<u8>> {
        loop {
            let missing = self.size.saturating_sub(self.bytes.len() as u64);
            if !self.has_ended {
                self.bytes.reserve_exact(missing.min(16 << 20) as usize);
                let count = io::stdin().lock().take(missing).read_to_end(&mut self.bytes).within(INPUT)?;
                self.has_ended = (count as u64) < missing;
            }
            let Some(block) = self.bytes.get(..self.size as usize) else {
                return Ok(std::mem::take(&mut self.bytes));
            };
            match self.records.last_border(block) {
                Some(border) => {
                    let rest = self.bytes.split_off(border);
                    return Ok(std::mem::replace(&mut self.bytes, rest));
                }
                // GNU parallel grows its blocks in these steps, so the same steps give the same blocks.
                None => self.size = (self.size as f64 * 1.3 + 1.0).ceil() as u64,
            }
        }
    }

    fn by_count(&mut self, mut count: u64) -> Result<Vec<u8>> {
        if self.start > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
        let (mut end, mut searched) = (self.start, 0);
        while count > 0 {
            match self.records.end_of(&self.bytes, end, searched) {
                Some(border) => (end, count) = (border, count - 1),
                None if self.has_ended => (end, count) = (self.bytes.len(), 0),
                None => {
                    searched = self.bytes.len().saturating_sub(self.records.separator.len());
                    self.read_some()?;
                }
            }
        }
        Ok(self.bytes[std::mem::replace(&mut self.start, end)..end].into())
    }
}
