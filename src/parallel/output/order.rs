//! Prints each job's output in one piece, and with -k in order.

use super::joblog::Joblog;
use super::printer::Printer;
use super::{Ended, Meter};
use crate::failure::Result;
use crate::parallel::Options;
use crate::parallel::buffer::{Buffer, temporary_failure};
use crate::parallel::input::Job;
use std::collections::BTreeMap;

/// With -k, no job starts while the output that waits for an earlier job takes this much memory.
const WAITING_BYTES: u64 = 32 << 20;

/// Lines of a running job whose turn has not come.
struct Early {
    tag: Option<Vec<u8>>,
    streams: [Buffer; 2],
}

/// Jobs are known here by their turn, which counts the started jobs from 0.
pub struct Output {
    keeps_order: bool,
    turn: u64,
    waiting: BTreeMap<u64, (Job, Ended)>,
    early: BTreeMap<u64, Early>,
    waiting_bytes: u64,
    waiting_files: usize,
    joblog: Option<Joblog>,
    pub meter: Meter,
}

/// The memory and the open files that a waiting job takes.
fn cost(job: &Job, ended: &Ended) -> (u64, usize) {
    let (files, in_memory): (Vec<_>, Vec<_>) =
        ended.streams.iter().partition(|stream| matches!(stream, Buffer::File(..)));
    (512 + 2 * job.command.len() as u64 + in_memory.into_iter().map(Buffer::len).sum::<u64>(), files.len())
}

impl Output {
    pub fn new(options: &Options) -> Result<Self> {
        Ok(Self {
            keeps_order: options.keep_order,
            turn: 0,
            waiting: BTreeMap::new(),
            early: BTreeMap::new(),
            waiting_bytes: 0,
            waiting_files: 0,
            joblog: Joblog::open(options)?,
            meter: Meter::new(options),
        })
    }

    pub fn has_room(&self, spare_files: usize) -> bool {
        self.waiting_bytes < WAITING_BYTES
            && self.waiting_files + 2 * self.early.len().min(self.waiting.len()) <= spare_files
    }

    fn print(&mut self, stream: usize, tag: Option<&[u8]>, bytes: &Buffer) -> Result {
        if bytes.len() > 0 {
            self.meter.clear();
        }
        let mut printer = Printer::new(stream, tag);
        bytes.for_each(|piece| printer.print(piece))
    }

    /// Takes whole lines of a running job.
    pub fn lines(&mut self, turn: u64, job: &Job, stream: usize, lines: &Buffer) -> Result {
        if !self.keeps_order || turn == self.turn {
            return self.print(stream, job.tag.as_deref(), lines);
        }
        let early = self
            .early
            .entry(turn)
            .or_insert_with(|| Early { tag: job.tag.clone(), streams: Default::default() });
        lines.for_each(|piece| early.streams[stream].append(piece).map_err(temporary_failure))
    }

    pub fn ended(&mut self, turn: u64, job: Job, ended: Ended) -> Result {
        if !self.keeps_order {
            return self.conclude(&job, &ended);
        }
        let (bytes, files) = cost(&job, &ended);
        (self.waiting_bytes, self.waiting_files) = (self.waiting_bytes + bytes, self.waiting_files + files);
        self.waiting.insert(turn, (job, ended));
        self.print_in_order()
    }

    fn print_in_order(&mut self) -> Result {
        loop {
            if let Some(Early { tag, streams }) = self.early.remove(&self.turn) {
                (0..2).try_for_each(|stream| self.print(stream, tag.as_deref(), &streams[stream]))?;
            }
            let Some((job, ended)) = self.waiting.remove(&self.turn) else { return Ok(()) };
            let (bytes, files) = cost(&job, &ended);
            (self.waiting_bytes, self.waiting_files) =
                (self.waiting_bytes - bytes, self.waiting_files - files);
            self.turn += 1;
            self.conclude(&job, &ended)?;
        }
    }

    /// Prints the jobs that wait for one that will never end.
    pub fn print_rest(&mut self) -> Result {
        while let Some(turn) = self.waiting.keys().next() {
            self.turn = *turn;
            self.print_in_order()?;
        }
        Ok(())
    }

    /// A job is logged only after it is printed, so that --resume never leaves out one whose output was lost.
    fn conclude(&mut self, job: &Job, ended: &Ended) -> Result {
        (0..2).try_for_each(|stream| self.print(stream, job.tag.as_deref(), &ended.streams[stream]))?;
        self.joblog.iter_mut().filter(|_| !ended.is_cancelled).try_for_each(|joblog| joblog.add(job, ended))
    }
}
