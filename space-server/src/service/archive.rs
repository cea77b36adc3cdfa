//! Streams a batch's results as one ZIP file: a table, and each job's streams and files.

use super::admission::Authorized;
use super::downloads::{Chunks, Download};
use super::permission::can;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use serde_json::value::RawValue;
use space_core::error::{Error, Kind, Result, refuse};
use space_core::jobs::Filter;
use space_model::id::Id;
use space_model::job::{Content, JobInfo};
use space_model::limits;
use space_model::spreadsheet::{as_text, quoted};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};
use tokio::sync::mpsc;
use zip::write::{SimpleFileOptions, StreamWriter};

/// The most columns for values, and again for the keys of outputs.
const COLUMNS: usize = 1_000;
/// The list of a ZIP file's entries stays in memory until its end.
const ENTRIES: usize = 5 * limits::PORTAL_JOBS;
/// A longer output is only in its own file.
const TABLED_BYTES: u64 = 1 << 20;
const PIECE: usize = 64 << 10;

/// What the ZIP writer has written, until it is sent.
#[derive(Clone, Default)]
struct Written(Arc<Mutex<Vec<u8>>>);

impl Write for Written {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Written {
    /// Sends the bytes if there are at least this many.
    async fn send(&self, least: usize, to: &mpsc::Sender<io::Result<Vec<u8>>>) -> io::Result<()> {
        let bytes = {
            let mut bytes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            if bytes.len() < least {
                return Ok(());
            }
            std::mem::take(&mut *bytes)
        };
        to.send(Ok(bytes)).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// The keys and values of an output that is one JSON object. Numbers keep their digits.
fn keys(job: &JobInfo) -> BTreeMap<String, String> {
    let output = job.stdout.as_ref().and_then(|stdout| stdout.data.as_ref());
    let pairs: BTreeMap<String, &RawValue> =
        output.and_then(|bytes| serde_json::from_slice(bytes).ok()).unwrap_or_default();
    let text =
        |value: &RawValue| serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned());
    pairs.into_iter().map(|(key, value)| (key, text(value))).collect()
}

fn record(cells: impl Iterator<Item = String>) -> String {
    Vec::from_iter(cells.map(as_text).map(quoted)).join(",") + "\r\n"
}

#[derive(Default)]
struct Columns {
    values: BTreeSet<String>,
    keys: BTreeSet<String>,
}

impl Columns {
    const OWN: [&str; 4] = ["job", "outcome", "reason", "stdout"];

    fn header(&self) -> String {
        let values =
            self.values.iter().map(|name| if name.is_empty() { "value".into() } else { name.clone() });
        let is_taken = |key: &str| self.values.contains(key) || Self::OWN.contains(&key);
        let keys =
            self.keys.iter().map(|key| if is_taken(key) { format!("stdout.{key}") } else { key.clone() });
        let [job, rest @ ..] = Self::OWN.map(String::from);
        record([job].into_iter().chain(values).chain(keys).chain(rest))
    }

    fn row(&self, job: &JobInfo) -> String {
        let (keys, has_output) = (keys(job), job.stdout.as_ref().is_some_and(|stdout| stdout.size > 0));
        let values = self.values.iter().map(|name| job.values.get(name).cloned().unwrap_or_default());
        let is_long = job.stdout.as_ref().is_some_and(|stdout| stdout.size > TABLED_BYTES);
        let absent = if is_long { "(see its stdout)" } else { "" };
        let outputs = self.keys.iter().map(|key| keys.get(key).cloned().unwrap_or_else(|| absent.into()));
        let outcome = job.outcome.map_or(job.status.to_string(), |outcome| outcome.to_string());
        let file = if has_output { format!("{}.stdout.txt", job.index) } else { String::new() };
        let rest = [outcome, job.reason.clone().unwrap_or_default(), file];
        record([job.id.clone()].into_iter().chain(values).chain(outputs).chain(rest))
    }
}

/// Windows takes a backslash for a separator.
fn entry_name(name: &str) -> String {
    name.replace('\\', "%5C")
}

struct Archive {
    zip: zip::ZipWriter<StreamWriter<Written>>,
    written: Written,
    to: mpsc::Sender<io::Result<Vec<u8>>>,
}

impl Archive {
    fn begin(&mut self, name: String, size: u64, mode: Option<u32>) -> io::Result<()> {
        let options =
            SimpleFileOptions::default().large_file(size >= 1 << 31).unix_permissions(mode.unwrap_or(0o644));
        Ok(self.zip.start_file(entry_name(&name), options)?)
    }

    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.zip.write_all(bytes)?;
        self.written.send(PIECE, &self.to).await
    }
}

impl Authorized<can::View> {
    fn all_jobs(&self, batch: u64) -> BoxStream<'_, Result<JobInfo>> {
        let pages = futures_util::stream::try_unfold(Some(None), move |after| async move {
            let Some(after) = after else { return Ok::<_, Error>(None) };
            let mut page =
                self.jobs(Some(Id::Batch(batch)), Filter::default(), after, Some(limits::PAGE_ITEMS)).await?;
            let next = page.next.take().map(|next| next.parse()).transpose()?.map(Some);
            Ok(Some((
                futures_util::stream::iter(page.jobs.into_iter().map(|job| Ok::<_, Error>(job.info))),
                next,
            )))
        });
        pages.try_flatten().boxed()
    }

    /// The jobs, each with its standard output if that may be an answer.
    fn with_answers(&self, batch: u64) -> BoxStream<'_, Result<JobInfo>> {
        let complete = move |mut job: JobInfo| async move {
            let is_stored = |stdout: &&mut Content| stdout.data.is_none() && stdout.size <= TABLED_BYTES;
            if let Some(stdout) = job.stdout.as_mut().filter(is_stored) {
                stdout.data = Some(
                    Download::of_content(self.space()?.files.clone(), stdout.clone()).await?.whole().await?,
                );
            }
            Ok(job)
        };
        self.all_jobs(batch).and_then(complete).boxed()
    }

    async fn add(&self, archive: &mut Archive, name: String, content: Content) -> io::Result<()> {
        archive.begin(name, content.size, content.mode)?;
        let read = async {
            // A download that has begun cannot be repeated, so it waits for as long as its client does.
            while let Err(error) = self.await_outputs([&content].into_iter()).await {
                if error.kind != Kind::InTransit || archive.to.is_closed() {
                    return Err(error);
                }
            }
            Download::of_content(self.space()?.files.clone(), content).await?.read(0..u64::MAX).await
        };
        match read.await.map_err(io::Error::other)? {
            Chunks::Whole(bytes) => archive.write(&bytes).await,
            Chunks::Stream(mut chunks) => {
                while let Some(chunk) = chunks.try_next().await? {
                    archive.write(&chunk).await?;
                }
                Ok(())
            }
        }
    }

    async fn fill(&self, batch: u64, columns: Columns, mut archive: Archive) -> io::Result<()> {
        archive.begin("results.csv".into(), u64::MAX, None)?;
        // With the byte order mark, Excel reads it as UTF-8.
        archive.write(format!("\u{feff}{}", columns.header()).as_bytes()).await?;
        let mut jobs = self.with_answers(batch).map_err(io::Error::other);
        while let Some(job) = jobs.try_next().await? {
            archive.write(columns.row(&job).as_bytes()).await?;
        }
        let mut jobs = self.all_jobs(batch).map_err(io::Error::other);
        while let Some(JobInfo { index, stdout, stderr, files, .. }) = jobs.try_next().await? {
            for (stream, content) in [("stdout", stdout), ("stderr", stderr)] {
                if let Some(content) = content.filter(|content| content.size > 0) {
                    self.add(&mut archive, format!("{index}.{stream}.txt"), content).await?;
                }
            }
            for (name, content) in files {
                match format!("{index}/{name}") {
                    folder if folder.ends_with('/') => {
                        archive.zip.add_directory(entry_name(&folder), SimpleFileOptions::default())?
                    }
                    file => self.add(&mut archive, file, content).await?,
                }
            }
        }
        archive.zip.finish()?;
        archive.written.send(0, &archive.to).await
    }

    /// Returns the batch's number too. If a file cannot be read, the stream ends with an error.
    pub async fn archive(self, id: Id) -> Result<(u64, BoxStream<'static, io::Result<Vec<u8>>>)> {
        let (status, mut columns, mut entries) = (self.status_now(id).await?, Columns::default(), 0);
        let (batch, is_small) = (status.batch, status.jobs <= limits::PORTAL_JOBS as u64);
        let mut jobs = self.with_answers(batch);
        while is_small && let Some(job) = jobs.try_next().await? {
            columns.keys.extend(keys(&job).into_keys().take(COLUMNS.saturating_sub(columns.keys.len())));
            columns.values.extend(job.values.into_keys().take(COLUMNS.saturating_sub(columns.values.len())));
            entries += 2 + job.files.len();
        }
        drop(jobs);
        if !is_small || entries > ENTRIES {
            refuse!(
                TooLarge,
                "batch {batch} has too many jobs or files for one download; use `space fetch {batch} --into DIR`"
            );
        }
        let ((to, mut pieces), written) = (mpsc::channel(1), Written::default());
        let archive = Archive { zip: zip::ZipWriter::new_stream(written.clone()), written, to: to.clone() };
        tokio::spawn(async move {
            if let Err(error) = self.fill(batch, columns, archive).await {
                to.send(Err(error)).await.ok();
            }
        });
        Ok((batch, futures_util::stream::poll_fn(move |context| pieces.poll_recv(context)).boxed()))
    }
}
