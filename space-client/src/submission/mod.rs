//! Turns the options of `space submit` into jobs, and submits them with their files: sweeps, tables, workflows and staging.
//!
//! ```no_run
//! use space_client::blocking::Client;
//! use space_client::submission::{Context, JobOptions, Sweep};
//!
//! # fn main() -> space_client::Result<()> {
//! let mut options = JobOptions::parse(["--time", "20m", "--", "./dock.sh", "{}"])?;
//! options.sweeps.push(Sweep::EachFile, "ligands/*.pdbqt");
//! options.each.input.push("receptor.pdbqt".into());
//! let context = Context::new("/data/screen").on_notice(|notice| eprintln!("{notice:?}"));
//! let batch = Client::discover()?.submit_from(&options, &context)?.batch;
//! # Ok(())
//! # }
//! ```
//!
//! The folder, standard input and warnings all go through the [`Context`], so threads can submit from several folders at once.
//! Variables do come from the process: those that `--env NAME` passes on, and those that name an active virtualenv or conda
//! environment. Files are read on the calling thread.

mod braces;
mod compression;
mod context;
mod definitions;
mod draft;
mod environments;
mod fastq;
mod folding;
mod fuzzing;
mod images;
mod input_source;
mod inputs;
mod jobs;
mod linking;
mod lists;
mod options;
mod pairing;
mod patterns;
mod pipe;
mod quotes;
mod ranges;
mod reading;
mod registry;
mod requirement_files;
mod reuse;
mod services;
mod settings;
mod software;
mod sources;
mod split;
mod splitter;
mod steps;
mod streaming;
mod sweeps;
mod swept_inputs;
mod table;
mod template;
mod uploads;
mod workbook;
mod workflow;
mod working_folder;

pub use context::{Context, Notice, input_name};
pub use definitions::is_job_file;
pub use fuzzing::read_as_sweep_source;
pub use input_source::result_reference;
pub use options::{GoalOptions, JobOptions, Recovery, Settings, Sweep, Sweeps, priority};
pub use reading::read_stream;
pub(crate) use services::resolve_files;
pub use streaming::Feed;
pub use template::Template;
pub use uploads::Uploads;
pub use workflow::{read_workflow, workflow_in};

use crate::error::{ErrorContext, Result};
use crate::{BatchOptions, BatchStatus, Client, Id, JobSpec, Workflow};
use draft::Draft;
use environments::ActiveEnvironments;
use futures_util::future::BoxFuture;
use space_model::invalid;
use std::path::Path;
use workflow::Contents;

/// What a submission consists of.
#[derive(Clone)]
pub enum Work {
    /// Descriptions, each of which may stand for a sweep of many jobs.
    Jobs(Vec<JobSpec>),
    /// Steps that depend on each other.
    Workflow(Workflow),
}

impl Work {
    /// The descriptions of all jobs, in every step.
    pub fn specs(&mut self) -> Vec<&mut JobSpec> {
        match self {
            Self::Jobs(specs) => specs.iter_mut().collect(),
            Self::Workflow(workflow) => workflow.steps.iter_mut().flat_map(|step| &mut step.jobs).collect(),
        }
    }

    async fn submit(self, Target { batch, append }: &Target, client: &Client) -> Result<BatchStatus> {
        match (self, append) {
            (Self::Jobs(specs), Some(id)) => client.append(id.clone(), batch.given_key(), specs).await,
            (Self::Jobs(specs), None) => client.submit_with(batch, specs).await,
            (Self::Workflow(workflow), _) => client.submit_workflow(batch, workflow).await,
        }
    }

    /// Submits the jobs. They run in the user's active virtualenv or conda environment if a taker sees it.
    async fn submit_with_environments(
        mut self,
        batch: &Target,
        client: &Client,
        context: &Context,
    ) -> Result<BatchStatus> {
        environments::fingerprint_shared_folders(self.specs(), client, context).await?;
        let specs: Vec<&JobSpec> = self.specs().into_iter().map(|spec| &*spec).collect();
        let Some(active) = ActiveEnvironments::find(specs.iter().copied())? else {
            return self.submit(batch, client).await;
        };
        let is_seen = active.is_seen(&specs, client).await?;
        let spare = batch.batch.given_key().is_some().then(|| self.clone());
        let (submitted, is_used) =
            match (self.in_environment(&active, is_seen).submit(batch, client).await, spare) {
                // The key's first use may have decided the other way, with other takers connected. Try that variant.
                (Err(error), Some(spare)) if error.status() == Some(409) => {
                    (spare.in_environment(&active, !is_seen).submit(batch, client).await?, !is_seen)
                }
                (submitted, _) => (submitted?, is_seen),
            };
        active.announce(is_used, context);
        Ok(submitted)
    }

    fn in_environment(mut self, active: &ActiveEnvironments, is_used: bool) -> Self {
        self.specs().into_iter().filter(|_| is_used).for_each(|spec| active.apply(spec));
        self
    }
}

/// The batch that jobs go into: a new one, or with `append` an open one.
struct Target {
    batch: BatchOptions,
    append: Option<Id>,
}

/// Jobs that have been read and checked, and the files that they need.
pub struct Submission {
    work: Work,
    uploads: Uploads,
    batch: Target,
    context: Context,
    is_local: bool,
    /// The pipe that further jobs come from, if it still flows.
    rest: Option<streaming::Rest>,
}

/// Builds the changes that [`Client::retry`] applies to jobs, and uploads the files that they name.
pub async fn changes(
    settings: &Settings,
    command: &[String],
    shell: bool,
    context: &Context,
    client: &Client,
) -> Result<JobSpec> {
    let draft = command
        .split_first()
        .map(|(program, arguments)| definitions::command(program, arguments, shell, context));
    let mut uploads = Uploads::new(Some(client.clone()));
    let mut changes =
        jobs::resolve_changes(settings, draft.unwrap_or_default(), context, &mut uploads).await?;
    environments::fingerprint_shared_folders(vec![&mut changes], client, context).await?;
    uploads.send(client).await?;
    Ok(changes)
}

impl Submission {
    /// Reads everything before anything is sent, so one bad file stops it all. Without a client
    /// this is a dry run, and files are only checked to exist.
    pub fn read<'a>(
        options: &'a JobOptions,
        context: &'a Context,
        client: Option<&'a Client>,
    ) -> BoxFuture<'a, Result<Self>> {
        // Unless it is boxed, each crate that awaits this compiles all of submission again.
        Box::pin(Self::read_into(options, context, Uploads::new(client.cloned()), false))
    }

    /// Like [`Self::read`], for `--local`, whose server has not started yet and whose taker shares the user's folders and variables.
    pub fn read_local<'a>(options: &'a JobOptions, context: &'a Context) -> BoxFuture<'a, Result<Self>> {
        Box::pin(Self::read_for_local(options, context, false))
    }

    async fn read_for_local(options: &JobOptions, context: &Context, may_stream: bool) -> Result<Self> {
        let mut read = Self::read_into(options, context, Uploads::for_new_server(), may_stream).await?;
        environments::clear_shared_folders(read.work.specs());
        Ok(Self { is_local: true, ..read })
    }

    async fn read_into(
        options: &JobOptions,
        context: &Context,
        uploads: Uploads,
        may_stream: bool,
    ) -> Result<Self> {
        let mut read = Self::read_jobs(options, context, uploads, may_stream).await?;
        reuse::note_scripts(read.work.specs(), &read.uploads);
        read.batch.batch.has_result_inputs = read.uploads.has_results;
        Ok(read)
    }

    async fn read_jobs(
        options: &JobOptions,
        context: &Context,
        mut uploads: Uploads,
        may_stream: bool,
    ) -> Result<Self> {
        options.check_append()?;
        if options.append.is_some() {
            uploads.limit_to_one_request();
        }
        let is_empty = options.open && options.has_no_jobs();
        let drafts = match options.lone_file(context) {
            None if is_empty => {
                settings::check_unused(options, context)?;
                Vec::new()
            }
            Some(file) => match Contents::read(file, context)? {
                Contents::Xml(document) if !Workflow::is_one(document.root()) => {
                    definitions::from_jsdl(file, &document, context)?
                }
                contents => return Self::of_workflow(options, file, contents, context, uploads).await,
            },
            None => definitions::read(options, context)?,
        };
        let (drafts, rest) = match may_stream && streaming::is_possible(options, &drafts, context) {
            true => streaming::read_first_part(drafts, options, context, &mut uploads).await?,
            false => (jobs::apply_options(drafts, options, context, &mut uploads).await?, None),
        };
        let specs = jobs::resolve(drafts, &options.each, context, &mut uploads).await?;
        jobs::check_sizes(&specs)?;
        if specs.iter().all(|spec| spec.count() == 0) && !is_empty {
            invalid!("the sweep has no values, so there is no job to submit");
        }
        specs
            .first()
            .filter(|_| options.service.is_none())
            .into_iter()
            .for_each(|spec| inputs::warn_of_unstaged(&options.command, spec, context));
        Ok(Self {
            work: Work::Jobs(specs),
            uploads,
            batch: Target {
                batch: options.batch(BatchOptions::default(), context)?,
                append: options.append.clone(),
            },
            context: context.clone(),
            is_local: false,
            rest,
        })
    }

    /// Reads a workflow. The caller's options override those in the file, in every step.
    async fn of_workflow(
        options: &JobOptions,
        file: &Path,
        contents: Contents,
        context: &Context,
        mut uploads: Uploads,
    ) -> Result<Self> {
        if options.open || options.append.is_some() {
            invalid!(
                "{} is a workflow, which is submitted whole and cannot be open or appended",
                input_name(file)
            );
        } else if options.sweeps != Sweeps::default() {
            invalid!("a workflow's sweeps belong to its steps; put this one into {}", input_name(file));
        }
        let changes = jobs::resolve_changes(&options.each, Draft::default(), context, &mut uploads).await?;
        let (mut workflow, written) =
            workflow::read(file, contents, options.encoding.as_ref(), context, &mut uploads).await?;
        for job in workflow.steps.iter_mut().flat_map(|step| &mut step.jobs) {
            job.amend(&changes);
            [&written.goal, &options.goal].into_iter().for_each(|goal| goal.apply(job));
        }
        let stages = workflow.clone().compile().within(input_name(file))?;
        jobs::check_sizes(stages.iter().flat_map(|stage| &stage.jobs)).within(input_name(file))?;
        let batch = options.batch(written.batch(BatchOptions::default(), context)?, context)?;
        let batch = Target { batch, append: None };
        Ok(Self {
            work: Work::Workflow(workflow),
            uploads,
            batch,
            context: context.clone(),
            is_local: false,
            rest: None,
        })
    }

    /// The jobs, to look at or to change before they are submitted.
    pub fn work_mut(&mut self) -> &mut Work {
        &mut self.work
    }

    /// The key from the options or from the workflow's file.
    pub fn key(&self) -> Option<&str> {
        self.batch.batch.given_key()
    }

    /// Whether any job asks for reuse.
    pub fn reuses(&self) -> bool {
        match &self.work {
            Work::Jobs(specs) => specs.iter().any(|spec| spec.caching.reuse),
            Work::Workflow(workflow) => {
                workflow.steps.iter().flat_map(|step| &step.jobs).any(|spec| spec.caching.reuse)
            }
        }
    }

    /// Empty for a workflow, whose jobs get their indexes as it runs.
    pub fn specs(&self) -> &[JobSpec] {
        match &self.work {
            Work::Jobs(specs) => specs,
            Work::Workflow(_) => &[],
        }
    }

    /// The names of a workflow's steps.
    pub fn step_names(&self) -> Vec<&str> {
        match &self.work {
            Work::Jobs(_) => Vec::new(),
            Work::Workflow(workflow) => workflow.steps.iter().map(|step| &*step.name).collect(),
        }
    }

    /// Gives up the jobs without submitting them, as for a dry run.
    pub fn into_work(self) -> Work {
        self.work
    }

    /// Uploads the files that the server lacks, and submits the jobs as one batch. It refuses a dry run.
    pub async fn submit(self, client: &Client) -> Result<BatchStatus> {
        let (status, mut feed) = self.start(client).await?;
        if !feed.is_open() {
            return Ok(status);
        }
        feed.run().await?;
        client.status(status.batch).await
    }

    async fn submit_whole(self, client: &Client) -> Result<BatchStatus> {
        if self.uploads.is_dry() {
            invalid!(
                "a dry run has not read its input files, so it cannot be submitted; read it with a client"
            );
        }
        self.uploads.send(client).await?;
        self.send_jobs(client).await
    }

    /// Has the server find the jobs that would reuse a result, in a hidden batch of which no job runs. No file is uploaded.
    /// Once that batch is DONE, its other jobs are SKIPPED and say why they would run. Purge it after reading that.
    pub async fn submit_dry_run(mut self, client: &Client) -> Result<BatchStatus> {
        self.batch = Target { batch: BatchOptions::dry_run(), append: None };
        self.send_jobs(client).await
    }

    async fn send_jobs(self, client: &Client) -> Result<BatchStatus> {
        match self.is_local {
            true => self.work.submit(&self.batch, client).await,
            false => self.work.submit_with_environments(&self.batch, client, &self.context).await,
        }
    }
}

impl Client {
    /// Does what `space submit` does with these options: [`Submission::read`], and then [`Submission::submit`].
    pub async fn submit_from(&self, options: &JobOptions, context: &Context) -> Result<BatchStatus> {
        Submission::read(options, context, Some(self)).await?.submit(self).await
    }
}
