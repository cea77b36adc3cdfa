//! The axes of a sweep, and the values that each of its jobs gets.

use super::{Bindings, JobSpec, is_default};
use crate::{Invalid, invalid, limits, text::excerpt};
use serde::{Deserialize, Serialize};
use std::convert::Infallible;
use std::str::FromStr;

/// One source of values: a table with a column for each name, and a job for each row.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Axis {
    /// The column names. The empty name is `{}`. A name that starts with `#` is hidden from a job's listed values.
    pub names: Vec<String>,
    pub values: Values,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Values {
    Range(Range),
    /// The cells, row after row.
    List(Vec<String>),
    /// The cells are `count` values stored in the batch's pages, starting at index `first`, counted from 0.
    #[doc(hidden)]
    Paged {
        first: u64,
        count: u64,
    },
}

/// Whole numbers from `start` to `end`, both included.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Range {
    pub start: i64,
    pub end: i64,
    pub step: i64,
    /// Each number is padded with leading zeros to this many characters.
    #[serde(default, skip_serializing_if = "is_default")]
    pub width: u8,
}

impl Range {
    pub fn new(start: i64, end: i64, step: i64) -> Self {
        Self { start, end, step, width: 0 }
    }

    pub fn count(&self) -> u64 {
        let (span, step) = (i128::from(self.end) - i128::from(self.start), i128::from(self.step));
        if step == 0 || span.signum() == -step.signum() {
            return 0;
        }
        u64::try_from(span / step + 1).unwrap_or(u64::MAX)
    }

    #[doc(hidden)]
    pub fn nth(&self, position: u64) -> i128 {
        i128::from(self.start) + i128::from(position) * i128::from(self.step)
    }
}

impl FromStr for Range {
    type Err = Invalid;

    /// Reads `1-100`, `0-100:5`, `001-100` or `-5-5`.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let read = || {
            let (bounds, step) = text.trim().split_once(':').unwrap_or((text.trim(), "1"));
            let dash = 1 + bounds.get(1..)?.find('-')?;
            let (start, end) = (&bounds[..dash], &bounds[dash + 1..]);
            let width =
                if start.starts_with('0') && start.len() > 1 { u8::try_from(start.len()).ok()? } else { 0 };
            Some(Self { start: start.parse().ok()?, end: end.parse().ok()?, step: step.parse().ok()?, width })
        };
        match read() {
            None => invalid!("\"{text}\" is not a range; write FIRST-LAST or FIRST-LAST:STEP, as in 1-100"),
            Some(range) if range.count() == 0 => {
                invalid!("the range {text} never reaches its end; to count down, write 100-1:-1")
            }
            Some(range) => Ok(range),
        }
    }
}

impl Axis {
    /// The numbers of a range, as `{name}`, or as `{}` if the name is empty.
    pub fn range(name: impl Into<String>, range: Range) -> Self {
        Self { names: vec![name.into()], values: Values::Range(range) }
    }

    /// The listed values, as `{name}`, or as `{}` if the name is empty.
    pub fn list(name: impl Into<String>, values: impl IntoIterator<Item: Into<String>>) -> Self {
        Self::table(vec![name.into()], values.into_iter().map(Into::into).collect())
    }

    /// A table whose cells are given row after row.
    pub fn table(names: Vec<String>, cells: Vec<String>) -> Self {
        Self { names, values: Values::List(cells) }
    }

    /// A copy without the hidden columns, whose names start with `#`.
    pub(crate) fn visible(&self) -> Self {
        let Values::List(cells) = &self.values else { return self.clone() };
        let is_visible = |name: &&String| !name.starts_with('#');
        let cells = cells.iter().zip(self.names.iter().cycle()).filter(|(_, name)| is_visible(name));
        let names = self.names.iter().filter(is_visible).cloned().collect();
        Self::table(names, cells.map(|(cell, _)| cell.clone()).collect())
    }

    fn cells(&self) -> u64 {
        match &self.values {
            Values::Range(range) => range.count(),
            Values::List(cells) => cells.len() as u64,
            Values::Paged { count, .. } => *count,
        }
    }

    /// The number of rows.
    pub fn len(&self) -> u64 {
        self.cells().checked_div(self.names.len() as u64).unwrap_or(0)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The cells of one row. `paged` fetches a value from the batch's pages by its index.
    #[doc(hidden)]
    pub fn row<E>(
        &self,
        row: u64,
        paged: &mut impl FnMut(u64) -> Result<String, E>,
    ) -> Result<Vec<String>, E> {
        let width = self.names.len() as u64;
        let cell = |cell: u64| match &self.values {
            Values::Range(range) => Ok(format!("{:01$}", range.nth(cell), usize::from(range.width))),
            Values::List(cells) => Ok(cells.get(cell as usize).cloned().unwrap_or_default()),
            Values::Paged { first, .. } => paged(first.saturating_add(cell)),
        };
        (row * width..(row + 1) * width).map(cell).collect()
    }

    /// A dummy value for looking up placeholders in a part of `sweep`. It keeps `{}` from standing for that part's only value,
    /// unless the whole sweep has only one.
    #[doc(hidden)]
    pub fn dummy_value(sweep: &[Self]) -> Option<(String, String)> {
        let visible = sweep.iter().flat_map(|axis| &axis.names).filter(|name| !name.starts_with('#'));
        (visible.count() != 1).then(|| ("\0".into(), String::new()))
    }

    /// The cells of one row of an axis whose values are not paged.
    #[doc(hidden)]
    pub fn listed_row(&self, row: u64) -> Vec<String> {
        let Ok(cells) = self.row::<Infallible>(row, &mut |_| Ok(String::new()));
        cells
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        if self.names.is_empty() || !self.cells().is_multiple_of(self.names.len() as u64) {
            invalid!("a sweep's source needs a name, and a value for every name in every row");
        }
        if let Some(name) =
            self.names.iter().find(|name| name.contains(['{', '}']) || name.len() > limits::NAME_BYTES)
        {
            invalid!("\"{}\" cannot name a value; leave out braces and keep it short", excerpt(name));
        }
        match &self.values {
            Values::Range(range) if range.step == 0 => invalid!("a range's step cannot be 0"),
            Values::List(cells) => check_values(cells),
            _ => Ok(()),
        }
    }
}

pub(crate) fn check_values(values: &[String]) -> Result<(), Invalid> {
    match values.iter().find(|value| value.contains('\0') || value.len() > limits::SPEC_BYTES) {
        Some(value) => invalid!(
            "the value {:?} holds a NUL character or passes the limit of {} bytes",
            excerpt(value),
            limits::SPEC_BYTES
        ),
        None => Ok(()),
    }
}

/// The row of each axis for the job at `position` of a sweep, counted from 0.
pub fn locate(axes: &[Axis], mut position: u64) -> Vec<u64> {
    let mut rows = vec![0; axes.len()];
    for (row, axis) in rows.iter_mut().zip(axes).rev() {
        let length = axis.len().max(1);
        (position, *row) = (position / length, position % length);
    }
    rows
}

impl JobSpec {
    /// The values that are listed in the description itself, and not stored in pages.
    #[doc(hidden)]
    pub fn listed_values(&self) -> impl Iterator<Item = &String> {
        self.sweep
            .iter()
            .flat_map(|axis| if let Values::List(cells) = &axis.values { &cells[..] } else { &[] })
    }

    #[doc(hidden)]
    pub fn size_with_values(&self) -> usize {
        self.weight() + self.listed_values().map(|value| value.len() + 3).sum::<usize>()
    }

    /// The values of the job at `position` in the sweep, counted from 0. `index` is that job's number in its batch.
    #[doc(hidden)]
    pub fn bindings<E>(
        &self,
        position: u64,
        index: u64,
        paged: &mut impl FnMut(u64) -> Result<String, E>,
    ) -> Result<Bindings, E> {
        let mut values = Vec::new();
        for (axis, row) in self.sweep.iter().zip(locate(&self.sweep, position)) {
            values.extend(axis.names.iter().cloned().zip(axis.row(row, paged)?));
        }
        Ok(Bindings::new(index, values))
    }

    /// Expands a description into its jobs, numbered from `first_index`. Its values must not be paged.
    #[doc(hidden)]
    pub fn jobs(&self, first_index: u64) -> impl Iterator<Item = (Bindings, JobSpec)> {
        let shape =
            Self { sweep: self.sweep.iter().map(|_| Axis::table(vec![], vec![])).collect(), ..self.clone() };
        (0..self.count()).map(move |position| {
            let Ok(bindings) =
                self.bindings::<Infallible>(position, first_index + position, &mut |_| Ok(String::new()));
            let job = shape.bind(&bindings);
            (bindings, job)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arguments(spec: JobSpec) -> Vec<String> {
        spec.jobs(1).map(|(_, job)| job.command.arguments.join(" ")).collect()
    }

    #[test]
    fn ranges() {
        let values = |text: &str| {
            arguments(JobSpec::program("x").arg("{}").sweep(Axis::range("", text.parse().unwrap())))
        };
        assert_eq!(values("1-10:4"), ["1", "5", "9"]);
        assert_eq!(values("-1-1"), ["-1", "0", "1"]);
        assert_eq!(values("2--1:-2"), ["2", "0"]);
        assert_eq!(values("09-10"), ["09", "10"]);
        for text in ["", "5", "5-1", "1-5:0", "a-b", "é-1"] {
            assert!(text.parse::<Range>().is_err(), "{text}");
        }
    }

    #[test]
    fn axes_multiply_and_the_last_changes_fastest() {
        let table = Axis::table(vec!["a".into(), "b".into()], ["1", "2", "3", "4"].map(String::from).into());
        let spec = JobSpec::program("x").arg("{#}:{a}{b}{c}").sweep(table).sweep(Axis::list("c", ["x", "y"]));
        assert_eq!(arguments(spec), ["1:12x", "2:12y", "3:34x", "4:34y"]);
    }

    #[test]
    fn a_sweep_is_counted_before_it_is_expanded() {
        let huge = |name| Axis::range(name, Range::new(i64::MIN, i64::MAX, 1));
        let error = JobSpec::program("x").sweep(huge("a")).sweep(huge("b")).check().unwrap_err();
        assert!(error.0.contains("limit"), "{error}");
    }
}
