//! Where records and headers end, for --pipe and --pipepart.

use super::rows::regex;
use crate::failure::Result;
use crate::parallel::{Options, units};
use memchr::memmem;
use regex::bytes::Regex;

pub struct Records {
    /// The end of one record and the start of the next.
    pub separator: Vec<u8>,
    end_bytes: usize,
}

impl Records {
    pub fn new(options: &Options) -> Self {
        let [start, end] =
            [&options.recstart, &options.recend].map(|text| text.as_deref().map(units::unescape));
        let end = end.unwrap_or_else(|| if start.is_some() { Vec::new() } else { b"\n".into() });
        Self { end_bytes: end.len(), separator: [end, start.unwrap_or_default()].concat() }
    }

    /// The first border between two records whose separator starts at `from` or later.
    pub fn next_border(&self, bytes: &[u8], from: usize) -> Option<usize> {
        Some(from + memmem::find(bytes.get(from..)?, &self.separator)? + self.end_bytes)
    }

    /// The end of the record that starts at `start`, searching from `from` at the earliest.
    pub fn end_of(&self, bytes: &[u8], start: usize, from: usize) -> Option<usize> {
        self.next_border(bytes, from.max(start + usize::from(self.end_bytes == 0)))
    }

    pub fn last_border(&self, bytes: &[u8]) -> Option<usize> {
        Some(memmem::rfind(bytes, &self.separator)? + self.end_bytes).filter(|border| *border > 0)
    }
}

pub enum Header {
    Lines(usize),
    Matching(Regex),
}

impl Header {
    /// How much of the input a pattern is matched against.
    const SEARCHED_BYTES: usize = 1 << 20;

    pub fn new(options: &Options) -> Result<Self> {
        Ok(match options.header.as_deref().unwrap_or("0") {
            ":" => Self::Lines(1),
            text => match text.parse() {
                Ok(lines) => Self::Lines(lines),
                Err(_) => Self::Matching(regex("--header", &format!("^(?:{text})"))?),
            },
        })
    }

    /// The header's length, or None if more input is needed to tell. An input that ends within the header has none.
    pub fn length(&self, start: &[u8], is_whole: bool) -> Option<usize> {
        match self {
            Self::Lines(0) => Some(0),
            Self::Lines(lines) => {
                let end = memchr::memchr_iter(b'\n', start).nth(lines - 1);
                end.map(|end| end + 1).or(is_whole.then_some(0))
            }
            Self::Matching(pattern) => {
                let end = pattern.find(start).map_or(0, |found| found.end());
                (is_whole || start.len() >= Self::SEARCHED_BYTES.max(2 * end)).then_some(end)
            }
        }
    }
}
