//! Hands a stream of the client to Python a page at a time.

use crate::waiting::{Runtime, to_json};
use futures_util::{StreamExt, TryStreamExt};
use pyo3::prelude::*;
use serde::Serialize;
use space_client::{Error, Items as Stream};
use space_model::{limits, units};
use tokio::sync::Mutex;

type Page = Box<dyn FnOnce() -> PyResult<String> + Send>;

#[pyclass(frozen, module = "jobspace._native")]
pub struct Items {
    runtime: Runtime,
    pages: Mutex<Stream<Page>>,
}

impl Items {
    pub fn new<T: Serialize + Send + 'static>(runtime: &Runtime, items: Stream<T>) -> Self {
        let pages = items.ready_chunks(limits::PAGE_ITEMS).flat_map(|items| {
            // The items before an error are delivered first.
            let (mut page, mut failure) = (Vec::new(), None::<Error>);
            for item in items {
                match item {
                    Ok(item) => page.push(item),
                    Err(error) => failure = Some(error),
                }
            }
            futures_util::stream::iter(
                [Ok(Box::new(move || to_json(&page)) as Page)].into_iter().chain(failure.map(Err)),
            )
        });
        Self { runtime: runtime.clone(), pages: Mutex::new(Box::pin(pages.fuse())) }
    }
}

#[pymethods]
impl Items {
    /// A JSON list, which is empty if nothing has come in time. None at the end.
    fn next_page(&self, py: Python<'_>, seconds: f64) -> PyResult<Option<String>> {
        let next = async { self.pages.lock().await.try_next().await };
        let timely = async { tokio::time::timeout(units::seconds(seconds), next).await.ok().transpose() };
        match self.runtime.wait(py, timely)? {
            Some(page) => page.map(|page| page()).transpose(),
            None => Ok(Some("[]".into())),
        }
    }
}
