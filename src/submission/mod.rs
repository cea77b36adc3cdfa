//! Turns what the user typed into descriptions of jobs, and submits them.

mod braces;
mod environments;
mod folding;
mod fuzzing;
mod goal;
mod inputs;
mod listing;
mod options;
mod patterns;
mod recovery;
mod settings;
mod sources;
mod split;
mod steps;
mod swept_inputs;
mod table;
mod templates;
mod uploads;
mod workbook;
mod workflow;
mod working_folder;

pub use fuzzing::read_as_sweep_source;
pub use goal::GoalOptions;
pub use inputs::result_reference;
pub use options::{JobOptions, priority};
pub use settings::Settings;
pub use templates::{is_job_file, sorted_entries};
pub use uploads::Uploads;

use crate::failure::{ErrorContext, Result, usage};
use crate::terminal::{Out, input_name};
use environments::ActiveEnvironments;
use space_client::{BatchOptions, BatchStatus, Client, JobSpec, Workflow};
use space_model::limits;
use std::path::Path;
use templates::{Draft, LaterValues};
use workflow::Contents;

#[derive(Clone)]
enum Work {
    Jobs(Vec<JobSpec>),
    Workflow(Workflow),
}

impl Work {
    fn specs(&mut self) -> Vec<&mut JobSpec> {
        match self {
            Self::Jobs(specs) => specs.iter_mut().collect(),
            Self::Workflow(workflow) => workflow.steps.iter_mut().flat_map(|step| &mut step.jobs).collect(),
        }
    }

    async fn submit(self, batch: &BatchOptions, client: &Client) -> space_client::Result<BatchStatus> {
        match self {
            Self::Jobs(specs) => client.submit_with(batch, specs).await,
            Self::Workflow(workflow) => client.submit_workflow(batch, workflow).await,
        }
    }

    /// Submits the jobs. They run in the user's active virtualenv or conda environment if a taker sees it.
    async fn submit_from_shell(mut self, batch: &BatchOptions, client: &Client) -> Result<BatchStatus> {
        environments::fingerprint_shared_folders(self.specs(), client).await?;
        let specs: Vec<&JobSpec> = self.specs().into_iter().map(|spec| &*spec).collect();
        let Some(active) = ActiveEnvironments::find(specs.iter().copied())? else {
            return Ok(self.submit(batch, client).await?);
        };
        let is_seen = active.is_seen(&specs, client).await?;
        let submit = async |mut work: Self, is_used: bool| {
            work.specs().into_iter().filter(|_| is_used).for_each(|spec| active.apply(spec));
            work.submit(batch, client).await.inspect(|_| active.tell(is_used))
        };
        let spare = batch.has_key().then(|| self.clone());
        Ok(match (submit(self, is_seen).await, spare) {
            // The key's first use may have decided the other way, with other takers connected. Try that variant.
            (Err(error), Some(spare)) if error.status() == Some(409) => submit(spare, !is_seen).await?,
            (submitted, _) => submitted?,
        })
    }
}

/// Jobs that have been read and checked, and the files that they need.
pub struct Submission {
    work: Work,
    uploads: Uploads,
    batch: BatchOptions,
    is_local: bool,
}

async fn read_changes(settings: &Settings, mut draft: Draft, uploads: &mut Uploads) -> Result<JobSpec> {
    draft.later_values = LaterValues::Possible;
    settings.apply(&mut draft)?;
    draft.quote_code();
    working_folder::make_absolute(&mut draft)?;
    inputs::resolve(&mut draft, 1, uploads).await?;
    recovery::add_alternatives(settings, &mut draft, uploads).await?;
    folding::fold_inputs(&mut draft.spec, uploads).await?;
    draft.spec.check_changes()?;
    Ok(draft.spec)
}

/// Builds the changes that `retry` applies to jobs, and uploads the files that they name.
pub async fn changes(
    settings: &Settings,
    command: &[String],
    shell: bool,
    client: &Client,
) -> Result<JobSpec> {
    let draft =
        command.split_first().map(|(program, arguments)| templates::command(program, arguments, shell));
    let mut uploads = Uploads::new(Some(client.clone()));
    let mut changes = read_changes(settings, draft.unwrap_or_default(), &mut uploads).await?;
    environments::fingerprint_shared_folders([&mut changes], client).await?;
    uploads.send(client).await?;
    Ok(changes)
}

/// Applies the command line's settings and sweeps to the drafts.
async fn with_sources(
    mut drafts: Vec<Draft>,
    options: &JobOptions,
    uploads: &mut Uploads,
) -> Result<Vec<Draft>> {
    drafts.iter_mut().try_for_each(|draft| options.each.apply(draft))?;
    drafts.iter_mut().for_each(|draft| options.goal.apply(&mut draft.spec));
    let copies = std::iter::repeat_n(sources::read(options, &drafts, uploads).await?, drafts.len());
    let mut jobs = 0u64;
    for (draft, sources) in drafts.iter_mut().zip(copies) {
        sources.add_to(draft)?;
        draft.check()?;
        jobs += draft.spec.count();
        if jobs > limits::JOBS_PER_BATCH {
            usage!("the batch passes the limit of {} jobs; split it", limits::JOBS_PER_BATCH);
        }
    }
    Ok(drafts)
}

/// Resolves the drafts' inputs, checks the drafts, and returns the finished descriptions.
async fn resolve(drafts: Vec<Draft>, settings: &Settings, uploads: &mut Uploads) -> Result<Vec<JobSpec>> {
    let (mut specs, mut jobs) = (Vec::new(), 0);
    for mut draft in drafts {
        draft.quote_code();
        braces::check(&mut draft)?;
        working_folder::make_absolute(&mut draft)?;
        inputs::resolve(&mut draft, jobs + 1, uploads).await?;
        recovery::add_alternatives(settings, &mut draft, uploads).await?;
        draft.spec.check().within(&draft.origin)?;
        folding::fold_inputs(&mut draft.spec, uploads).await?;
        jobs += draft.spec.count();
        specs.push(draft.spec);
    }
    Ok(specs)
}

/// Checks the size limits early. Submitting checks them too, but only after all files have been uploaded.
fn check_sizes<'a>(specs: impl IntoIterator<Item = &'a JobSpec>) -> Result {
    let mut longest = 0;
    for spec in specs {
        spec.check_spec_size()?;
        if spec.sweep.is_empty() || spec.count() == 0 {
            continue;
        }
        longest = spec.listed_values().map(String::len).fold(longest, usize::max);
        let braces = spec.max_placeholders();
        if braces * longest > limits::FILLED_BYTES {
            usage!(
                "with a value of {longest} bytes in each of {braces} braces, a job could pass the limit of {} bytes; pass long values as files",
                limits::FILLED_BYTES
            );
        }
    }
    Ok(())
}

/// Parses a workflow, or returns None if the bytes are not one. Its input files are only checked for existence.
pub async fn workflow_in(file: &Path, bytes: Vec<u8>) -> Result<Option<Workflow>> {
    workflow_of(file, Contents::new(file, bytes)?).await
}

async fn workflow_of(file: &Path, contents: Contents) -> Result<Option<Workflow>> {
    if !contents.is_workflow() {
        return Ok(None);
    }
    Ok(Some(workflow::read(file, contents, None, &mut Uploads::new(None)).await?.0))
}

pub async fn read_workflow(file: &Path) -> Result<Workflow> {
    match workflow_of(file, Contents::read(file)?).await? {
        Some(workflow) => Ok(workflow),
        None => {
            usage!("{} is no workflow: neither TOML with [[step]], <Workflow> nor a DAX", input_name(file))
        }
    }
}

impl Submission {
    /// Reads everything before anything is sent, so one bad file stops it all. Without a client
    /// this is a dry run, and files are only checked to exist.
    pub async fn read(options: &JobOptions, client: Option<&Client>) -> Result<Self> {
        let mut uploads = Uploads::new(client.cloned());
        let drafts = match options.lone_file() {
            Some(file) => match Contents::read(file)? {
                Contents::Xml(document) if !Workflow::is_one(document.root()) => {
                    templates::definitions_in(file, &document)?
                }
                contents => return Self::of_workflow(options, file, contents, uploads).await,
            },
            None => templates::read(options)?,
        };
        let drafts = with_sources(drafts, options, &mut uploads).await?;
        let specs = resolve(drafts, &options.each, &mut uploads).await?;
        check_sizes(&specs)?;
        if specs.iter().all(|spec| spec.count() == 0) {
            usage!("the sweep has no values, so there is no job to submit");
        }
        specs.first().into_iter().for_each(|spec| inputs::warn_of_unstaged(&options.command, spec));
        Ok(Self {
            work: Work::Jobs(specs),
            uploads,
            batch: options.batch(BatchOptions::default())?,
            is_local: false,
        })
    }

    /// Reads a workflow. Options on the command line override those in the file, in every step.
    async fn of_workflow(
        options: &JobOptions,
        file: &Path,
        contents: Contents,
        mut uploads: Uploads,
    ) -> Result<Self> {
        if !options.sources.is_empty() {
            usage!("a workflow's sweeps belong to its steps; put this one into {}", input_name(file));
        }
        let changes = read_changes(&options.each, Draft::default(), &mut uploads).await?;
        let (mut workflow, written) =
            workflow::read(file, contents, options.encoding.as_ref(), &mut uploads).await?;
        for job in workflow.steps.iter_mut().flat_map(|step| &mut step.jobs) {
            job.amend(&changes);
            [&written.goal, &options.goal].into_iter().for_each(|goal| goal.apply(job));
        }
        let stages = workflow.clone().compile().within(input_name(file))?;
        check_sizes(stages.iter().flat_map(|stage| &stage.jobs))
            .map_err(|failure| failure.within(input_name(file)))?;
        let batch = options.batch(written.batch(BatchOptions::default())?)?;
        Ok(Self { work: Work::Workflow(workflow), uploads, batch, is_local: false })
    }

    /// Adapts the submission to `--local`, whose taker shares the user's folders and variables.
    pub fn local(mut self) -> Self {
        environments::clear_shared_folders(self.work.specs());
        Self { is_local: true, ..self }
    }

    /// Empty for a workflow, whose jobs get their indexes as it runs.
    pub fn specs(&self) -> &[JobSpec] {
        match &self.work {
            Work::Jobs(specs) => specs,
            Work::Workflow(_) => &[],
        }
    }

    pub async fn submit(self, client: &Client) -> Result<BatchStatus> {
        self.uploads.send(client).await?;
        match self.is_local {
            true => Ok(self.work.submit(&self.batch, client).await?),
            false => self.work.submit_from_shell(&self.batch, client).await,
        }
    }

    /// Prints each job, for `--dry-run`.
    pub fn show(self, out: &mut Out, json: bool) -> Result {
        match self.work {
            Work::Jobs(specs) => listing::show_jobs(out, json, &specs),
            Work::Workflow(workflow) => listing::show_steps(out, json, &workflow.compile()?),
        }
    }
}
