//! The connection to a space: submitting, files and tuples.

use crate::batch::{Batch, Template};
use crate::waiting::{Runtime, from_json, to_json, to_python};
use futures_util::TryStreamExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use space_client::submission::{self, Context, JobOptions, Notice};
use space_client::{Access, BatchStatus, Client, Content, Id, Profiles, Query, WriteOptions};
use space_model::job::archive;
use space_model::units::seconds;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

#[pyclass(frozen, module = "jobspace._native")]
#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    pub runtime: Runtime,
    pub access: Arc<Access>,
}

/// Runs `work` in a context for this folder, and logs its notices.
fn with_context<T>(
    py: Python<'_>,
    folder: PathBuf,
    work: impl FnOnce(Context) -> PyResult<T>,
) -> PyResult<T> {
    let (sender, notices) = mpsc::channel();
    let outcome = work(Context::new(folder).on_notice(move |notice| drop(sender.send(notice))));
    for Notice::Warning(text) | Notice::Note(text) in notices.try_iter() {
        py.import("jobspace.errors")?.call_method1("warn", (text,))?;
    }
    outcome
}

#[pymethods]
impl Connection {
    /// `patience` is how many seconds a request is retried during an outage.
    #[new]
    #[pyo3(signature = (server, file, profile, space, patience=None))]
    fn new(
        server: Option<(String, String)>,
        file: Option<PathBuf>,
        profile: Option<&str>,
        space: Option<String>,
        patience: Option<f64>,
    ) -> PyResult<Self> {
        let access = match (server, file, profile) {
            (Some((url, token)), ..) => Ok(Access::new(url, token)),
            (_, Some(file), _) => Access::from_file(file),
            (.., Some(name)) => Profiles::of_user().and_then(|profiles| profiles.get(name)),
            _ => Access::discover(),
        };
        let access =
            space.into_iter().fold(access.map_err(to_python)?.with_trust_from_environment(), Access::space);
        let client = Client::new(access.clone()).map_err(to_python)?;
        let client = patience.map(seconds).into_iter().fold(client, Client::with_patience);
        Ok(Self { client, runtime: Runtime::current()?, access: access.into() })
    }

    /// This process's variables, without credentials and what describes this machine.
    fn inherited_variables(&self) -> Vec<(String, String)> {
        self.access.inherited_variables()
    }

    /// `words` are the arguments of `space submit`.
    fn submit(
        &self,
        py: Python<'_>,
        words: Vec<String>,
        folder: PathBuf,
        stdin: Option<Vec<u8>>,
        open: bool,
        append: Option<String>,
    ) -> PyResult<Batch> {
        let (mut options, client) = (JobOptions::parse(words).map_err(to_python)?, self.client.clone());
        (options.open, options.append) = (open, append.map(|id| id.parse()).transpose().map_err(to_python)?);
        let status = with_context(py, folder, |context| {
            let context = stdin.map(io::Cursor::new).into_iter().fold(context, Context::stdin);
            self.runtime.wait_apart(py, async move || client.submit_from(&options, &context).await)
        })?;
        Ok(Batch::new(self, &status, None))
    }

    fn template(&self, py: Python<'_>, words: Vec<String>, folder: PathBuf) -> PyResult<Template> {
        let (options, client) = (JobOptions::parse(words).map_err(to_python)?, self.client.clone());
        let template = with_context(py, folder, |context| {
            self.runtime
                .wait_apart(py, async move || submission::Template::read(&options, &context, &client).await)
        })?;
        Ok(Template { connection: self.clone(), template })
    }

    fn batch(&self, py: Python<'_>, id: &str) -> PyResult<Batch> {
        let id = self.runtime.wait(py, self.client.resolve(id.parse().map_err(to_python)?))?;
        let Id::Batch(_) = id else {
            return Err(to_python(space_client::Invalid(format!(
                "{id} is not a whole batch; name one, such as 12"
            ))));
        };
        Ok(Batch::new(self, &self.runtime.wait(py, self.client.status(id))?, None))
    }

    /// All batches, or the caller's own of this name.
    fn batches(&self, py: Python<'_>, name: Option<&str>) -> PyResult<Vec<Batch>> {
        let listed = name.map_or_else(|| self.client.batches(), |name| self.client.batches_named(name));
        let listed: Vec<BatchStatus> = self.runtime.wait(py, listed.try_collect())?;
        Ok(listed.iter().map(|status| Batch::new(self, status, None)).collect())
    }

    fn takers(&self, py: Python<'_>) -> PyResult<String> {
        to_json(&self.runtime.wait(py, self.client.takers())?)
    }

    fn services(&self, py: Python<'_>) -> PyResult<String> {
        to_json(&self.runtime.wait(py, self.client.services())?)
    }

    fn missing_files(&self, py: Python<'_>, hashes: Vec<String>) -> PyResult<Vec<String>> {
        self.runtime.wait(py, self.client.missing_files(hashes))
    }

    fn put_bytes(&self, py: Python<'_>, bytes: PyBackedBytes) -> PyResult<()> {
        self.runtime.wait(py, self.client.put_bytes(bytes::Bytes::from_owner(bytes))).map(drop)
    }

    /// Unlike `put_bytes`, this resumes a broken transfer.
    fn put_file(&self, py: Python<'_>, path: PathBuf, hash: &str) -> PyResult<()> {
        self.runtime.wait(py, self.client.upload(&path, Some(hash))).map(drop)
    }

    fn read<'py>(&self, py: Python<'py>, content: &str) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.runtime.wait(py, self.client.bytes(Some(&from_json(content)?)))?))
    }

    fn download(&self, py: Python<'_>, content: &str, path: PathBuf) -> PyResult<()> {
        let (content, mut file) =
            (from_json::<Content>(content)?, tokio::fs::File::from_std(File::create(path)?));
        self.runtime.wait(py, async {
            self.client.copy(Some(&content), &mut file).await?;
            let flushed = tokio::io::AsyncWriteExt::flush(&mut file).await;
            flushed.map_err(|error| space_client::Error::Local(format!("cannot write the download: {error}")))
        })
    }

    /// Writes the bytes of an archive's members to one file, one after another. Returns their names, modes and sizes.
    #[staticmethod]
    fn unpack(py: Python<'_>, packed: PathBuf, into: PathBuf) -> PyResult<Vec<(String, u32, u64)>> {
        let unpack = || {
            let (mut sink, mut members) = (File::create(into)?, Vec::new());
            archive::read(File::open(packed)?, |member, bytes| {
                members.push((member.name, member.mode, io::copy(bytes, &mut sink)?));
                io::Result::Ok(())
            })?;
            io::Result::Ok(members)
        };
        Ok(py.detach(unpack)?)
    }

    /// The relative path that a name in a job's result stands for.
    #[staticmethod]
    fn path_of(name: &str) -> PyResult<OsString> {
        space_model::id::check_inside(name).map_err(to_python)?;
        Ok(space_model::job::file_name::decode(name))
    }

    fn write_tuples(
        &self,
        py: Python<'_>,
        documents: Vec<String>,
        ttl: Option<f64>,
        priority: i16,
    ) -> PyResult<Vec<String>> {
        let options =
            ttl.map(seconds).into_iter().fold(WriteOptions::default().priority(priority), WriteOptions::ttl);
        self.runtime.wait(py, self.client.write_all(documents, options))
    }

    fn find_tuples(
        &self,
        py: Python<'_>,
        template: &str,
        takes: bool,
        wait: f64,
        max: usize,
    ) -> PyResult<Vec<String>> {
        let query = Query::new(template).wait(seconds(wait)).max(max);
        let found = match takes {
            true => self.runtime.wait(py, self.client.take(&query)),
            false => self.runtime.wait(py, self.client.read(&query)),
        };
        Ok(found?.into_iter().map(|tuple| tuple.xml).collect())
    }

    fn count_tuples(&self, py: Python<'_>, template: &str) -> PyResult<u64> {
        self.runtime.wait(py, self.client.count(&Query::new(template)))
    }
}
