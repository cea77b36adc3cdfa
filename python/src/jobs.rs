//! Hands a stream of jobs to Python a page at a time.

use crate::waiting::{Runtime, to_json};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use space_client::{JobInfo, Result};
use space_model::spec::ANSWER;
use space_model::{limits, units};
use tokio::sync::Mutex;

#[pyclass(frozen, module = "jobspace._native")]
pub struct Jobs {
    runtime: Runtime,
    pages: Mutex<BoxStream<'static, Result<Vec<JobInfo>>>>,
}

#[derive(serde::Deserialize)]
struct Answer<'a> {
    pickle: &'a str,
}

/// The pickle of a call that has succeeded and has left nothing else.
fn only_value(job: &JobInfo) -> Option<Vec<u8>> {
    let is_plain = job.succeeded() && job.exit_code == Some(0) && job.files.len() == 1;
    let answer =
        job.files.get(ANSWER).filter(|_| is_plain && job.stdout.is_none() && job.stderr.is_none())?;
    BASE64_STANDARD.decode(serde_json::from_slice::<Answer<'_>>(answer.data.as_ref()?).ok()?.pickle).ok()
}

impl Jobs {
    pub fn new(runtime: &Runtime, jobs: space_client::Items<JobInfo>) -> Self {
        // The jobs before an error are delivered first.
        let pages = jobs.try_ready_chunks(limits::PAGE_ITEMS).map(|page| match page {
            Ok(jobs) => vec![Ok(jobs)],
            Err(cut) => vec![Ok(cut.0), Err(cut.1)],
        });
        Self {
            runtime: runtime.clone(),
            pages: pages.flat_map(futures_util::stream::iter).fuse().boxed().into(),
        }
    }

    fn next(&self, py: Python<'_>, seconds: f64) -> PyResult<Option<Vec<JobInfo>>> {
        let next = async { self.pages.lock().await.try_next().await };
        let timely = async {
            tokio::time::timeout(units::seconds(seconds), next).await.unwrap_or(Ok(Some(Vec::new())))
        };
        self.runtime.wait(py, timely)
    }
}

#[pymethods]
impl Jobs {
    /// A JSON list, which is empty if nothing has come in time. None at the end.
    fn next_page(&self, py: Python<'_>, seconds: f64) -> PyResult<Option<String>> {
        self.next(py, seconds)?.map(|page| to_json(&page)).transpose()
    }

    /// The same for a service's calls, each as its index and either its short answer or, if that is not all, itself as JSON.
    fn next_answers(&self, py: Python<'_>, seconds: f64) -> PyResult<Option<Vec<(u64, bool, String)>>> {
        let call = |job: JobInfo| match job.stdout.as_ref().and_then(|stdout| stdout.data.as_ref()) {
            Some(answer) if job.succeeded() => Ok((job.index, true, String::from_utf8_lossy(answer).into())),
            _ => Ok((job.index, false, to_json(&job)?)),
        };
        self.next(py, seconds)?.map(|page| page.into_iter().map(call).collect()).transpose()
    }

    /// The same for calls, each as its name, its index, and either its pickled value or all of it as JSON.
    fn next_calls(&self, py: Python<'_>, seconds: f64) -> PyResult<Option<Vec<Py<PyAny>>>> {
        let call = |job: JobInfo| match only_value(&job) {
            Some(value) => (job.name.unwrap_or_default(), job.index, value).into_py_any(py),
            None => (job.name.clone().unwrap_or_default(), job.index, to_json(&job)?).into_py_any(py),
        };
        self.next(py, seconds)?.map(|page| page.into_iter().map(call).collect()).transpose()
    }
}
