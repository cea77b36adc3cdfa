//! Combines the sources' values into rows: every combination, or linked value by value.

use super::source::{Origin, Source};
use crate::failure::{Exit, Result, usage};
use crate::parallel::template::Value;
use crate::parallel::{Options, units};
use regex::bytes::{Regex, RegexBuilder};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

pub struct Rows {
    sources: Vec<Source>,
    /// The sources that advance together.
    groups: Vec<Range<usize>>,
    /// Whether shorter sources are repeated, as with --link.
    repeats: bool,
    /// One value of each source. It is empty before the first row.
    current: Vec<Value>,
    has_ended: Vec<bool>,
    is_finished: bool,
    separator: Option<Regex>,
    trims: bool,
    /// The columns' names, from --header.
    pub names: Vec<Value>,
}

pub fn regex(option: &str, pattern: &str) -> Result<Regex> {
    RegexBuilder::new(pattern).unicode(false).build().map_err(|error| {
        Exit::Usage.because(format_args!(
            "{option} needs a regular expression without look-around or back-references: {error}"
        ))
    })
}

/// Splits as Perl does: groups in the separator become columns, and an empty match makes no empty column.
fn split(separator: &Regex, value: &[u8], columns: &mut Vec<Value>) {
    let mut start = 0;
    for found in separator.captures_iter(value) {
        let whole = found.get_match();
        if whole.end() > start {
            columns.push(value[start..whole.start()].into());
            columns.extend(
                found.iter().skip(1).map(|group| group.map_or(&[][..], |group| group.as_bytes()).into()),
            );
            start = whole.end();
        }
    }
    columns.push(value[start..].into());
}

impl Rows {
    pub fn open(origins: &[(Origin, bool)], options: &Options) -> Result<Self> {
        let delimiter = match &options.delimiter {
            Some(text) if text.is_empty() => {
                usage!("--delimiter needs a text; for paragraphs, write '\\n\\n'")
            }
            Some(text) => units::unescape(text),
            None => vec![if options.null { 0 } else { b'\n' }],
        };
        if origins.iter().filter(|(origin, _)| matches!(origin, Origin::File(path) if path == "-")).count()
            > 1
        {
            usage!("standard input can be only one of the sources; save it to a file, and name that");
        }
        let names_files = options.header.as_deref() == Some("0");
        let separator =
            options.colsep.as_deref().or(options.header.as_ref().filter(|_| !names_files).map(|_| "\t"));
        let mut rows = Self {
            sources: Vec::new(),
            groups: Vec::new(),
            repeats: options.link,
            current: Vec::new(),
            has_ended: vec![false; origins.len()],
            is_finished: false,
            separator: separator.map(|pattern| regex("--colsep", pattern)).transpose()?,
            trims: options.colsep.is_some(),
            names: Vec::new(),
        };
        for (index, (origin, is_linked)) in origins.iter().enumerate() {
            let mut source = Source::open(origin, &delimiter)?;
            match (origin, &rows.separator) {
                (Origin::File(path), _) if names_files => rows.names.push(path.as_bytes().into()),
                (Origin::Words(_), _) if names_files => rows.names.push((index + 1).to_string().into()),
                (_, Some(separator)) if options.header.is_some() => {
                    let line = source.next()?.unwrap_or_default();
                    split(separator, line.strip_suffix(b"\r").unwrap_or(&line), &mut rows.names);
                }
                _ => {}
            }
            match rows.groups.last_mut().filter(|_| *is_linked || options.link) {
                Some(group) => group.end += 1,
                None => rows.groups.push(index..index + 1),
            }
            if rows.groups.len() > 1 || options.link && origins.len() > 1 || options.needs_total() {
                source.record();
            }
            rows.sources.push(source);
        }
        Ok(rows)
    }

    /// Starts again, after all rows were read to count them.
    pub fn rewind(&mut self) {
        self.sources.iter_mut().for_each(Source::rewind);
        self.current.clear();
        self.is_finished = false;
    }

    pub fn next(&mut self) -> Result<Option<Vec<Value>>> {
        self.is_finished = self.is_finished || !self.advance()?;
        if self.is_finished {
            return Ok(None);
        }
        let Some(separator) = &self.separator else { return Ok(Some(self.current.clone())) };
        let mut columns = Vec::new();
        self.current.iter().for_each(|value| split(separator, value, &mut columns));
        if self.trims {
            columns.iter_mut().for_each(|column| *column = column.trim_ascii().into());
        }
        Ok(Some(columns))
    }

    fn advance(&mut self) -> Result<bool> {
        if self.current.is_empty() {
            // An empty source counts as one empty value, unless all are empty.
            for (source, has_ended) in self.sources.iter_mut().zip(&mut self.has_ended) {
                let value = source.next()?;
                *has_ended = value.is_none();
                self.current.push(value.unwrap_or_default());
            }
            return Ok(self.has_ended.contains(&false));
        } else if self.repeats {
            for index in 0..self.sources.len() {
                if !self.step(index)? {
                    self.has_ended[index] = true;
                    self.restart(index)?;
                }
            }
            return Ok(self.has_ended.contains(&false));
        }
        for position in (0..self.groups.len()).rev() {
            let mut has_values = true;
            for index in self.groups[position].clone() {
                has_values = has_values && self.step(index)?;
            }
            if has_values {
                (self.groups[position].end..self.sources.len()).try_for_each(|index| self.restart(index))?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn step(&mut self, index: usize) -> Result<bool> {
        Ok(self.sources[index].next()?.map(|value| self.current[index] = value).is_some())
    }

    fn restart(&mut self, index: usize) -> Result {
        self.sources[index].rewind();
        self.step(index).map(drop)
    }
}
