//! One row for each job, with its values, outcome, times and output: the table that `space jobs --csv --stdout` prints.
//!
//! ```no_run
//! use space_client::blocking::Client;
//!
//! # fn main() -> space_client::Result<()> {
//! let table = Client::discover()?.table(12)?;
//! println!("{:?}", table.columns());
//! for row in table {
//!     println!("{:?}", row?);
//! }
//! # Ok(())
//! # }
//! ```

mod cell;
mod columns;
mod flat_object;
mod row;

pub use cell::{Cell, RawOutput};

use crate::error::{ErrorContext, Result};
use crate::{Client, Id, Items, JobFilter, JobInfo};
use columns::Columns;
use futures_util::TryStreamExt;
use row::{Output, Row};
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::sync::Arc;
use tempfile::SpooledTempFile;

/// The rows move from memory to a temporary file once they take this many bytes.
const ROWS_IN_MEMORY: usize = 1 << 20;
/// A longer output goes straight to a temporary file, and is not examined.
const OUTPUT_IN_MEMORY: u64 = 1 << 20;
const SPOOL: &str = "the table cannot be kept in a temporary file; set TMPDIR to a folder with room";

/// The jobs' rows, in the order in which the jobs were listed. Each has a [`Cell`] for each of [`Self::columns`].
///
/// The columns are known only after the last job, so the rows wait in a temporary file, and memory does not grow with them.
pub struct ResultTable {
    columns: Columns,
    rows: io::Lines<BufReader<SpooledTempFile>>,
    /// The outputs that are long or not text, one after another.
    raw: Option<Arc<File>>,
    cut: Vec<String>,
}

impl ResultTable {
    /// The most jobs that [`Self::cut_outputs`] names.
    const CUT_NAMED: usize = 10;

    /// Reads all of `jobs`. With `with_stdout`, their standard output is a part of their rows.
    pub async fn read(client: &Client, mut jobs: Items<JobInfo>, with_stdout: bool) -> Result<Self> {
        let (mut columns, mut raw, mut cut) = (Columns::new(with_stdout), None, Vec::new());
        let mut rows = BufWriter::new(SpooledTempFile::new(ROWS_IN_MEMORY));
        while let Some(job) = jobs.try_next().await? {
            let mut output = Output::None;
            if let Some(stdout) = job.stdout.as_ref().filter(|_| with_stdout) {
                let read = read_output(client, stdout, &mut columns, &mut raw).await;
                output = read.within(format_args!("the output of job {}", job.id))?;
                cut.extend((stdout.dropped > 0 && cut.len() < Self::CUT_NAMED).then(|| job.id.clone()));
            }
            let row = Row::new(job, output);
            columns.add(&row);
            let written = serde_json::to_writer(&mut rows, &row).map_err(io::Error::from);
            written.and_then(|()| rows.write_all(b"\n")).within(SPOOL)?;
        }
        let mut rows = rows.into_inner().map_err(io::IntoInnerError::into_error).within(SPOOL)?;
        rows.rewind().within(SPOOL)?;
        Ok(Self { columns, rows: BufReader::new(rows).lines(), raw, cut })
    }

    /// The columns' names, which all differ.
    pub fn columns(&self) -> Vec<String> {
        self.columns.names()
    }

    /// The first few jobs whose output was cut at their taker's limit.
    pub fn cut_outputs(&self) -> &[String] {
        &self.cut
    }
}

impl Iterator for ResultTable {
    type Item = Result<Vec<Cell>>;

    fn next(&mut self) -> Option<Self::Item> {
        let row = self.rows.next()?.and_then(|line| Ok(serde_json::from_str(&line)?));
        Some(row.map(|row| self.columns.cells(row, self.raw.as_ref())).within(SPOOL))
    }
}

async fn read_output(
    client: &Client,
    stdout: &crate::Content,
    columns: &mut Columns,
    raw: &mut Option<Arc<File>>,
) -> Result<Output> {
    let bytes = if stdout.size <= OUTPUT_IN_MEMORY { Some(client.bytes(Some(stdout)).await?) } else { None };
    if let Some(text) = bytes.as_deref().and_then(|bytes| str::from_utf8(bytes).ok())
        && !text.contains('\0')
    {
        return Ok(match flat_object::parse(text).and_then(|pairs| columns.place(pairs)) {
            Some(cells) => Output::Object(cells),
            None => Output::Text(text.strip_suffix('\n').unwrap_or(text).into()),
        });
    }
    let mut file: &File = match raw {
        Some(file) => file,
        none => none.insert(Arc::new(tempfile::tempfile().within(SPOOL)?)),
    };
    let start = file.stream_position().within(SPOOL)?;
    match bytes {
        Some(bytes) => file.write_all(&bytes).within(SPOOL)?,
        None => {
            client.copy(Some(stdout), &mut tokio::fs::File::from_std(file.try_clone().within(SPOOL)?)).await?
        }
    }
    cell::without_last_newline(file, start..file.stream_position().within(SPOOL)?)
        .map(Output::Raw)
        .within(SPOOL)
}

impl Client {
    /// The table of a batch, a range or one job as it is now, with the jobs' standard output.
    pub async fn table(&self, id: impl Into<Id>) -> Result<ResultTable> {
        let filter = JobFilter { within: Some(id.into()), ..JobFilter::default() };
        ResultTable::read(self, self.jobs(&filter), true).await
    }
}
