//! One batch, and the template of an executor's calls.

use crate::connection::Connection;
use crate::jobs::Jobs;
use crate::waiting::{from_json, to_json, to_python};
use futures_util::{StreamExt, TryStreamExt};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use space_client::result_table::Cell;
use space_client::{BatchStatus, Id, JobFilter, JobSpec, OpenBatch, submission};
use space_model::units;
use std::io::Read;
use tokio::sync::Mutex;

/// The first and last index of some jobs, or None for the whole batch.
type Span = Option<(u64, u64)>;

#[pyclass(frozen, module = "jobspace._native")]
pub struct Batch {
    connection: Connection,
    #[pyo3(get)]
    number: u64,
    /// Renews the lease of a stream that this process has opened.
    stream: Mutex<Option<OpenBatch>>,
}

impl Batch {
    /// Its calls fail if a restore from a backup gives its number to another batch.
    pub fn new(connection: &Connection, status: &BatchStatus, stream: Option<OpenBatch>) -> Self {
        let connection = Connection { client: connection.client.following(status), ..connection.clone() };
        Self { connection, number: status.batch, stream: stream.into() }
    }

    fn id(&self, span: Span) -> Id {
        span.map_or(Id::Batch(self.number), |(first, last)| Id::Range(self.number, first..=last))
    }
}

#[pymethods]
impl Batch {
    /// Waits this long for the jobs to be DONE.
    fn status(&self, py: Python<'_>, span: Span, seconds: f64) -> PyResult<String> {
        let Connection { client, runtime, .. } = &self.connection;
        to_json(&runtime.wait(py, client.status_within(self.id(span), units::seconds(seconds)))?)
    }

    fn why(&self, py: Python<'_>, span: Span) -> PyResult<String> {
        let Connection { client, runtime, .. } = &self.connection;
        to_json(&runtime.wait(py, client.why(self.id(span)))?)
    }

    /// Returns how many jobs it has changed.
    fn change(&self, py: Python<'_>, verb: &str, span: Span) -> PyResult<u64> {
        let (Connection { client, runtime, .. }, id) = (&self.connection, self.id(span));
        match verb {
            "cancel" => runtime.wait(py, client.cancel(id)),
            "cancel_unstarted" => runtime.wait(py, client.cancel_unstarted(id)),
            "hold" => runtime.wait(py, client.hold(id)),
            "release" => runtime.wait(py, client.release_held(id)),
            "purge" => runtime.wait(py, client.purge(id)),
            _ => Err(PyValueError::new_err(format!("{verb} is no change to a batch"))),
        }
    }

    /// Returns the index of the last job.
    fn append(&self, py: Python<'_>, key: &str, jobs: &str) -> PyResult<u64> {
        let (Connection { client, runtime, .. }, jobs) = (&self.connection, from_json::<Vec<JobSpec>>(jobs)?);
        let added = runtime.wait(py, client.append(self.number, Some(key), jobs))?.id;
        match added.unwrap_or_default().parse().map_err(to_python)? {
            Id::Job(_, index) => Ok(index),
            Id::Range(_, indexes) => Ok(*indexes.end()),
            other => Err(PyValueError::new_err(format!("the server has named the new jobs {other}"))),
        }
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Connection { client, runtime, .. } = &self.connection;
        runtime.wait(py, async {
            match self.stream.lock().await.take() {
                Some(stream) => stream.close().await.map(drop),
                None => client.close(self.number).await.map(drop),
            }
        })
    }

    /// The jobs as they are now.
    fn jobs(&self, span: Span) -> Jobs {
        let mut filter = JobFilter::default();
        filter.within = Some(self.id(span));
        Jobs::new(&self.connection.runtime, self.connection.client.jobs(&filter))
    }

    fn results(&self, is_ordered: bool, after: u64) -> Jobs {
        let Connection { client, runtime, .. } = &self.connection;
        let results = if is_ordered {
            client.results_in_order(self.number, after)
        } else {
            client.results(self.number, after)
        };
        Jobs::new(runtime, results.map_ok(|finished| finished.job).boxed())
    }

    /// The columns' names, and the rows.
    fn table(&self, py: Python<'_>) -> PyResult<(Vec<String>, Vec<Row>)> {
        let (client, number) = (self.connection.client.clone(), self.number);
        let table = self.connection.runtime.wait_apart(py, async move || client.table(number).await)?;
        let columns = table.columns();
        let cells = |row: space_client::Result<Vec<Cell>>| {
            py.check_signals()?;
            row.map_err(to_python)?.into_iter().map(|cell| to_object(py, cell)).collect()
        };
        Ok((columns, table.map(cells).collect::<PyResult<_>>()?))
    }
}

type Row = Vec<Py<PyAny>>;

fn to_object(py: Python<'_>, cell: Cell) -> PyResult<Py<PyAny>> {
    use pyo3::IntoPyObjectExt;
    use pyo3::types::{PyFloat, PyInt};
    match cell {
        Cell::Empty => Ok(py.None()),
        Cell::Text(text) => text.into_py_any(py),
        Cell::Bool(value) => value.into_py_any(py),
        Cell::Number(digits) => {
            let is_whole = digits.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
            let kind = if is_whole { py.get_type::<PyInt>() } else { py.get_type::<PyFloat>() };
            kind.call1((digits,)).map(Bound::unbind)
        }
        Cell::Raw(mut output) => {
            let mut bytes = Vec::new();
            output.read_to_end(&mut bytes)?;
            String::from_utf8(bytes)
                .map_or_else(|error| error.as_bytes().into_py_any(py), |text| text.into_py_any(py))
        }
    }
}

#[pyclass(frozen, module = "jobspace._native")]
pub struct Template {
    pub connection: Connection,
    pub template: submission::Template,
}

#[pymethods]
impl Template {
    fn job(&self) -> PyResult<String> {
        to_json(&self.template.job)
    }

    fn open(&self, py: Python<'_>) -> PyResult<Batch> {
        let stream = self.connection.runtime.wait(py, self.template.open(&self.connection.client))?;
        Ok(Batch::new(&self.connection, &stream.status().clone(), Some(stream)))
    }

    fn in_environment(&self, py: Python<'_>, prefix: &str, program: &str) -> PyResult<String> {
        let Connection { client, runtime, .. } = &self.connection;
        to_json(&runtime.wait(py, self.template.in_environment(prefix, program, client))?)
    }
}
