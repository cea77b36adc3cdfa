//! Waits for the async client without the interpreter's lock, so that other threads run and Ctrl-C is heard.

use pyo3::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use tokio::runtime::{Builder, Handle};

mod python {
    pyo3::import_exception!(jobspace.errors, Error);
}

/// How often a waiting thread runs Python's signal handlers.
const SIGNAL_CHECK: Duration = Duration::from_millis(100);

pub fn to_python(error: impl Into<space_client::Error>) -> PyErr {
    let error = error.into();
    python::Error::new_err((error.to_string(), error.status(), error.is_transient()))
}

fn invalid(error: impl ToString) -> PyErr {
    to_python(space_client::Error::Invalid(error.to_string()))
}

pub fn to_json(message: &impl Serialize) -> PyResult<String> {
    serde_json::to_string(message).map_err(invalid)
}

pub fn from_json<T: DeserializeOwned>(text: &str) -> PyResult<T> {
    serde_json::from_str(text).map_err(invalid)
}

/// The runtime of one process. A child of `fork` has none of its threads, and so needs its own.
#[derive(Clone)]
pub struct Runtime {
    process: u32,
    handle: Handle,
}

impl Runtime {
    pub fn current() -> PyResult<Self> {
        static CURRENT: Mutex<Option<Runtime>> = Mutex::new(None);
        let (mut current, process) =
            (CURRENT.lock().unwrap_or_else(PoisonError::into_inner), std::process::id());
        if let Some(runtime) = current.as_ref().filter(|runtime| runtime.process == process) {
            return Ok(runtime.clone());
        }
        let runtime =
            Builder::new_multi_thread().worker_threads(1).thread_name("jobspace").enable_all().build()?;
        let handle = Box::leak(Box::new(runtime)).handle().clone();
        Ok(current.insert(Self { process, handle }).clone())
    }

    /// An exception from a signal handler drops `work`.
    pub fn wait<T: Send>(
        &self,
        py: Python<'_>,
        work: impl Future<Output = space_client::Result<T>> + Send,
    ) -> PyResult<T> {
        if self.process != std::process::id() {
            return Err(invalid(
                "this connection belongs to the process that has forked; make a new one here",
            ));
        }
        let mut work = Box::pin(work);
        loop {
            let slice = async { tokio::time::timeout(SIGNAL_CHECK, &mut work).await };
            match py.detach(|| self.handle.block_on(slice)) {
                Ok(done) => return done.map_err(to_python),
                Err(_) => py.check_signals()?,
            }
        }
    }

    /// Like [`Self::wait`], for work that reads files on its thread and so must have one of its own.
    pub fn wait_apart<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl AsyncFnOnce() -> space_client::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let ((mut done, outcome), handle) = (tokio::sync::oneshot::channel(), self.handle.clone());
        std::thread::Builder::new().stack_size(8 << 20).spawn(move || {
            handle.block_on(async {
                tokio::select! {
                    biased;
                    () = done.closed() => {}
                    outcome = work() => drop(done.send(outcome)),
                }
            })
        })?;
        self.wait(py, async { outcome.await.map_err(|error| space_client::Error::Local(error.to_string()))? })
    }
}
