//! Decides how many rows of values each job gets, for -n, -N, -m and -X.

use super::rows::Rows;
use crate::failure::Result;
use crate::parallel::Options;
use crate::parallel::template::{Filling, Template, Value};
use std::collections::VecDeque;

/// Half of what Linux allows in one argument, which leaves room for a command that quotes its values again.
const COMMAND_BYTES: usize = 64_000;

pub struct Grouping {
    rows: Rows,
    read_ahead: VecDeque<Vec<Value>>,
    most: Option<u64>,
    /// The slots among which the last job's rows are shared.
    shares: u64,
    /// The rows for each job, once that sharing has begun.
    share: Option<u64>,
}

impl Grouping {
    pub fn new(rows: Rows, options: &Options, slots: usize) -> Self {
        let fills = options.many || options.many_in_context;
        let most = options.most_for_a_job().or((!fills).then_some(1));
        Self {
            rows,
            read_ahead: VecDeque::new(),
            most,
            shares: if fills { slots as u64 } else { 1 },
            share: None,
        }
    }

    pub fn rewind(&mut self) {
        self.rows.rewind();
        self.share = None;
    }

    fn next_row(&mut self) -> Result<Option<Vec<Value>>> {
        self.read_ahead.pop_front().map_or_else(|| self.rows.next(), |row| Ok(Some(row)))
    }

    /// The next job's rows.
    pub fn next(&mut self, command: &Template) -> Result<Option<Vec<Vec<Value>>>> {
        let Some(first) = self.next_row()? else { return Ok(None) };
        let most = match self.share.or(self.most) {
            Some(0) => return Ok(Some(Vec::new())),
            Some(1) => return Ok(Some(vec![first])),
            most => most.unwrap_or(u64::MAX),
        };
        let length_of = |values: &[Value]| command.fill(Filling { values, number: 1, slot: 1 }).len();
        let (mut length, mut rows) = (length_of(&first), vec![first]);
        while (rows.len() as u64) < most
            && let Some(row) = self.next_row()?
        {
            length += (length_of(&[&row[..], &row[..]].concat()).saturating_sub(length_of(&row))).max(1);
            if length > COMMAND_BYTES {
                self.read_ahead.push_front(row);
                break;
            }
            rows.push(row);
        }
        if self.shares > 1 && self.share.is_none() {
            match self.next_row()? {
                Some(row) => self.read_ahead.push_front(row),
                None => {
                    let share = (rows.len() as u64).div_ceil(self.shares);
                    self.read_ahead.extend(rows.drain(share as usize..));
                    self.share = Some(share);
                }
            }
        }
        Ok(Some(rows))
    }
}
