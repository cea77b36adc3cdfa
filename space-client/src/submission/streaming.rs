//! Submits a sweep's jobs while its pipe still flows. The values go into an open batch part by part, and each part takes the same
//! steps as a whole sweep, so a job is the same either way.

use super::context::Context;
use super::draft::Draft;
use super::environments::{self, ActiveEnvironments};
use super::options::{JobOptions, Sweep};
use super::pipe::Pipe;
use super::sources::{self, Source};
use super::split::Split;
use super::uploads::Uploads;
use super::{Submission, Work, jobs};
use crate::error::Result;
use crate::{BatchStatus, Client, JobSpec, OpenBatch, Values};
use futures_util::future::BoxFuture;
use space_model::invalid;
use space_model::text::counted;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::sleep;

/// A pipe that ends within this time of its first value, and within this weight, is submitted whole.
const AT_ONCE: (Duration, usize) = (Duration::from_millis(100), 16 << 20);
/// How long a part waits for more values, and its weight. That is about a thousand short values.
const PART: (Duration, usize) = (Duration::from_millis(10), 128 << 10);
/// Ctrl-C also ends the program that writes the pipe, which looks like the end of the input. This gives the caller time to see
/// the signal before the batch is closed as complete.
const END_DELAY: Duration = Duration::from_millis(100);
/// The pipe is not read while this many jobs wait for a taker. Fewer may wait if their inputs would pass `QUEUED_BYTES`.
const QUEUED_JOBS: std::ops::RangeInclusive<u64> = 16..=10_000;
const QUEUED_BYTES: u64 = 1 << 30;
const QUEUE_POLL: Duration = Duration::from_millis(100);

/// Whether the only sweep of the only description reads a pipe, and no option needs to know all jobs first.
pub fn is_possible(options: &JobOptions, drafts: &[Draft], context: &Context) -> bool {
    let ([(option, text)], [draft]) = (&options.sweeps.sources[..], drafts) else { return false };
    let is_pipe = match option {
        Sweep::EachLine | Sweep::EachFile => context.is_pipe(text.as_ref()),
        _ => {
            option.splits()
                && Split::parse(*option, text, &options.sweeps)
                    .is_ok_and(|split| context.is_pipe(&split.path))
        }
    };
    // All calls are checked before any is queued.
    let is_pipe = is_pipe && draft.spec.command.service.is_none();
    let mut spec = draft.spec.clone();
    options.goal.apply(&mut spec);
    let needs_all =
        options.key.is_some() || !options.after_each.is_empty() || spec.goal != Default::default();
    // Whether a job's index counts for reuse depends on the files of all jobs.
    let reuses = options.each.reuse || spec.caching.reuse;
    is_pipe && spec.sweep.is_empty() && !needs_all && !reuses && !options.open && options.append.is_none()
}

/// A pipe whose first values have become a submission's jobs, and what is needed to make jobs of the others.
pub struct Rest {
    pipe: Pipe,
    /// The description before it gets its values.
    draft: Draft,
    options: JobOptions,
    /// It has no notices, since the first part has given them.
    context: Context,
}

/// Waits for the pipe's first values, and adds them to the draft. There is no rest if the pipe has ended at once.
pub async fn read_first_part(
    mut drafts: Vec<Draft>,
    options: &JobOptions,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<(Vec<Draft>, Option<Rest>)> {
    jobs::apply_settings(&mut drafts[0], options, context)?;
    sources::check_options(options, &drafts, context)?;
    let (option, text) = &options.sweeps.sources[0];
    let mut pipe = Pipe::open(*option, text, options, context)?;
    pipe.collect(AT_ONCE.0, AT_ONCE.1).await;
    let (source, rest) = if pipe.end.take().transpose()?.is_some() {
        let source = pipe.take(usize::MAX);
        uploads.keep(pipe.into_folder());
        (source, None)
    } else {
        uploads.limit_to_one_request();
        let (draft, context) = (drafts[0].clone(), context.clone().on_notice(drop));
        (pipe.take(PART.1), Some(Rest { pipe, draft, options: options.clone(), context }))
    };
    source.check_has_values(options)?;
    Ok((jobs::add_sweeps(drafts, vec![source], options, context, uploads).await?, rest))
}

impl Rest {
    /// Takes over what was decided for the first part: the environments, and the alternatives with their files.
    fn follow(&mut self, first: &JobSpec) {
        let spec = &mut self.draft.spec;
        spec.requires.shared_folders.clone_from(&first.requires.shared_folders);
        spec.command.activate.clone_from(&first.command.activate);
        spec.recovery.rules.clone_from(&first.recovery.rules);
        self.options.each.recovery.alternative.clear();
    }

    async fn spec_for(&self, source: Source, first_index: u64, uploads: &mut Uploads) -> Result<JobSpec> {
        let Self { options, context, .. } = self;
        let mut drafts =
            jobs::add_sweeps(vec![self.draft.clone()], vec![source], options, context, uploads).await?;
        let spec = jobs::resolve_one(drafts.remove(0), first_index, &options.each, context, uploads).await?;
        jobs::check_sizes([&spec])?;
        Ok(spec)
    }
}

/// Adds the rest of a pipe to its batch. For a submission that was whole, it does nothing.
///
/// If it is dropped before the pipe's end, the server closes the batch as failed once the batch's lease has run out.
#[derive(Default)]
pub struct Feed(Option<Stream>);

struct Stream {
    rest: Rest,
    client: Client,
    batch: OpenBatch,
    /// The first part's uploads, which include the inputs that all jobs have.
    first_uploads: Arc<Uploads>,
    jobs: u64,
    /// At least as many as the jobs that wait for a taker.
    queued: u64,
    most_queued: u64,
}

impl Stream {
    async fn append(&mut self, spec: JobSpec, uploaded_bytes: u64) -> Result<()> {
        let (count, bytes) = (spec.count(), uploaded_bytes + spec.size_with_values() as u64);
        self.batch.append([spec]).await?;
        (self.jobs, self.queued) = (self.jobs + count, self.queued + count);
        self.most_queued = (QUEUED_BYTES * count / bytes).clamp(*QUEUED_JOBS.start(), *QUEUED_JOBS.end());
        Ok(())
    }

    async fn wait_for_room(&mut self) -> Result<()> {
        while self.queued >= self.most_queued {
            let status = self.client.status(self.batch.status().batch).await?;
            self.queued = status.jobs.saturating_sub(status.done + status.submitted);
            if self.queued >= self.most_queued {
                sleep(QUEUE_POLL).await;
            }
        }
        Ok(())
    }

    /// Returns once the pipe has ended, and all its values are jobs.
    async fn append_all(&mut self) -> Result<()> {
        loop {
            self.wait_for_room().await?;
            let pipe = &mut self.rest.pipe;
            let had_ended = pipe.end.is_some();
            pipe.collect(PART.0, PART.1).await;
            if pipe.end.is_some() && !had_ended {
                sleep(END_DELAY).await;
            }
            if pipe.is_empty()
                && let Some(end) = pipe.end.take()
            {
                return end;
            }
            let source = pipe.take(PART.1);
            let pieces = source.files().iter().filter(|_| source.option.splits());
            let pieces: Vec<PathBuf> = pieces.map(|piece| piece.path.clone()).collect();
            let mut uploads = Uploads::after(self.first_uploads.clone());
            uploads.limit_to_one_request();
            let spec = self.rest.spec_for(source, self.jobs + 1, &mut uploads).await?;
            uploads.send(&self.client).await?;
            self.append(spec, uploads.bytes).await?;
            // Whatever is left goes with the folder.
            pieces.iter().for_each(|piece| _ = std::fs::remove_file(piece));
        }
    }

    async fn fail(self, cause: impl std::fmt::Display) -> Result<()> {
        let reason = format!("the input is incomplete after {}: {cause}", counted(self.jobs, "job"));
        self.batch.fail(reason).await.map(drop)
    }
}

impl Feed {
    /// Whether a part of the pipe has still to be added.
    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }

    /// Adds jobs until the pipe ends, and closes the batch. If the input is broken or a part is refused, it closes the batch as
    /// failed, with a last job that gives the reason. So an error means only that the batch could not be closed.
    pub fn run(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            let Some(stream) = &mut self.0 else { return Ok(()) };
            match (stream.append_all().await, self.0.take()) {
                (Ok(()), Some(stream)) => match stream.batch.close().await {
                    // It was cut short, and its last job says why.
                    Err(error) if error.status() == Some(409) => Ok(()),
                    closed => closed.map(drop),
                },
                (Err(error), Some(stream)) => stream.fail(error).await,
                (_, None) => Ok(()),
            }
        })
    }

    /// Closes the batch as failed unless the whole pipe has been added.
    pub async fn stop(self, cause: &str) -> Result<()> {
        let Some(stream) = self.0 else { return Ok(()) };
        stream.fail(cause).await
    }
}

impl Submission {
    /// Like [`Self::read`], but if the only sweep reads a pipe that does not end at once, it returns with the first values.
    /// [`Self::start`] then goes on with the others. Options that need all jobs first, such as a key, make it read the whole pipe.
    pub fn read_streaming<'a>(
        options: &'a JobOptions,
        context: &'a Context,
        client: &'a Client,
    ) -> BoxFuture<'a, Result<Self>> {
        Box::pin(Self::read_into(options, context, Uploads::new(Some(client.clone())), true))
    }

    /// Like [`Self::read_streaming`], for `--local`.
    pub fn read_local_streaming<'a>(
        options: &'a JobOptions,
        context: &'a Context,
    ) -> BoxFuture<'a, Result<Self>> {
        Box::pin(Self::read_for_local(options, context, true))
    }

    /// Whether its pipe still flows, so that it has only the first of its jobs.
    pub fn is_stream(&self) -> bool {
        self.rest.is_some()
    }

    /// Completes a batch whose stream was interrupted after `known` jobs: appends this submission's jobs after those, and closes
    /// the batch. The submission must have read the whole pipe.
    pub fn complete_stream(mut self, client: &Client, batch: u64, known: u64) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let client = &client.following(&client.status(batch).await?);
            self.uploads.send(client).await?;
            let mut specs = self.work.specs();
            let [spec] = &mut specs[..] else { invalid!("a stream has one command") };
            // Any other axis has a single row, which holds texts that all jobs have.
            let count = spec.count();
            let position = spec.sweep.iter().position(|axis| axis.len() == count);
            let Some((position, Values::List(cells))) = position.map(|position| {
                (position, std::mem::replace(&mut spec.sweep[position].values, Values::List(Vec::new())))
            }) else {
                invalid!("a stream's jobs come from one list")
            };
            let mut rows = cells.chunks(spec.sweep[position].names.len()).skip(known as usize).peekable();
            while rows.peek().is_some() {
                let (mut part, mut weight) = (Vec::new(), 0);
                while let Some(row) = rows.next_if(|_| weight < 8 * PART.1) {
                    weight += row.iter().map(|cell| cell.len() + 3).sum::<usize>();
                    part.extend_from_slice(row);
                }
                spec.sweep[position].values = Values::List(part);
                client.append(batch, None, [spec.clone()]).await?;
            }
            client.close_with(batch.into(), None, true).await.map(drop)
        })
    }

    /// Submits the jobs that have been read. If their pipe still flows, the batch is open until [`Feed::run`] has ended.
    pub fn start(mut self, client: &Client) -> BoxFuture<'_, Result<(BatchStatus, Feed)>> {
        Box::pin(async move {
            let (Some(mut rest), Work::Jobs(specs)) = (self.rest.take(), &mut self.work) else {
                return Ok((self.submit_whole(client).await?, Feed(None)));
            };
            let mut first = specs.remove(0);
            self.uploads.send(client).await?;
            if !self.is_local {
                add_environments(&mut first, client, &self.context).await?;
            }
            rest.follow(&first);
            let batch = client.stream(&self.batch.batch).await?;
            let number = batch.status().batch;
            let (client, bytes) =
                (client.following(batch.status()).with_patience(Duration::MAX), self.uploads.bytes);
            let first_uploads = Arc::new(self.uploads);
            let mut stream =
                Stream { rest, client, batch, first_uploads, jobs: 0, queued: 0, most_queued: 0 };
            if let Err(error) = stream.append(first, bytes).await {
                stream.fail(&error).await.ok();
                return Err(error);
            }
            Ok((stream.client.status(number).await?, Feed(Some(stream))))
        })
    }
}

async fn add_environments(spec: &mut JobSpec, client: &Client, context: &Context) -> Result<()> {
    environments::fingerprint_shared_folders(vec![spec], client, context).await?;
    let Some(active) = ActiveEnvironments::find(std::iter::once(&*spec))? else { return Ok(()) };
    let is_seen = active.is_seen(&[spec], client).await?;
    if is_seen {
        active.apply(spec);
    }
    active.announce(is_seen, context);
    Ok(())
}
