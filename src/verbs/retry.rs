//! Implements `space retry`, which runs failed and skipped jobs again, optionally with changes.

use super::Context;
use crate::failure::Result;
use crate::ids::{Ids, jobs};
use crate::terminal::{PROCESS, note, printable, warn};
use clap::Args;
use futures_util::{StreamExt, TryStreamExt};
use space_client::submission::{Settings, Uploads, changes};
use space_client::{Client, Id, JobSpec, Outcome, Rerun, Source};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The maximum number of failed jobs whose inputs are compared with the local files.
const MAX_COMPARED_JOBS: usize = 100;

#[derive(Args)]
pub struct Retry {
    #[command(flatten)]
    ids: Ids,
    /// Another program and its arguments, which can use the sweep's placeholders
    #[arg(last = true, value_name = "PROGRAM")]
    command: Vec<String>,
    /// Run the words after -- as shell code
    #[arg(long, requires = "command")]
    shell: bool,
    /// Run the cancelled jobs again too
    #[arg(long)]
    cancelled: bool,
    /// Run the succeeded jobs again too, and all that depends on them
    #[arg(long)]
    succeeded: bool,
    /// Start from the beginning, and not from their checkpoints
    #[arg(long)]
    fresh: bool,
    /// The batch's new limit on failed jobs
    #[arg(long, value_name = "N")]
    max_fails: Option<u64>,
    #[command(flatten)]
    settings: Settings,
}

/// Whether a file or folder here differs from what was staged.
async fn differs(path: &Path, source: &str, client: &Client) -> Option<bool> {
    match source.parse().ok()? {
        Source::Inline { bytes, .. } => {
            Some(path.metadata().ok()?.len() != bytes.len() as u64 || std::fs::read(path).ok()? != bytes)
        }
        source => Some(
            source.hash()? != Uploads::new(Some(client.clone())).add(path, &PROCESS).await.ok()?.hash()?,
        ),
    }
}

/// Warns of local files that changed since they were staged, and of `--input` changes that may be mistakes. For example, a
/// sweep's file belongs to one job, but a change applies to all retried jobs.
async fn warn_of_edits(client: &Client, ids: Vec<Id>, changes: &JobSpec) -> Result {
    let normal = |name: &str| Path::new(".").join(name).components().collect::<PathBuf>();
    // Maps each input name of the failed jobs to the input, the first job that has it, and the number of jobs that do.
    let (mut inputs, mut compared) = (BTreeMap::new(), 0);
    let mut failed = jobs(client, Some(ids), Some(Outcome::Failed)).take(MAX_COMPARED_JOBS);
    while let Some(job) = failed.try_next().await? {
        compared += 1;
        for input in client.spec(Id::Job(job.batch, job.index)).await?.files.inputs {
            inputs.entry(normal(&input.name)).or_insert((input, job.id.clone(), 0)).2 += 1;
        }
    }
    for given in changes.files.inputs.iter().filter(|input| !changes.is_software(input)) {
        let name = printable(&given.name);
        match inputs.remove(&normal(&given.name)) {
            None if compared > 0 && !changes.has_program() => warn(format_args!(
                "{name} replaces no input and is added; to replace one, write --input {name}=NAME"
            )),
            Some((_, job, count)) if count < compared => {
                warn(format_args!("{name} was an input of only some jobs, such as {job}, and now all get it"))
            }
            _ => {}
        }
    }
    for (path, (input, job, count)) in inputs {
        if path.exists() && differs(&path, &input.source, client).await == Some(true) {
            let name = printable(&input.name);
            let fix = match count < compared {
                true => format!(
                    "job {job} gets the old one; for the new one, retry that job alone with --input {name}"
                ),
                false => format!("the jobs get the old one; for the new one, add --input {name}"),
            };
            warn(format_args!("{name} has changed since it was staged, and {fix}"));
        }
    }
    Ok(())
}

impl Retry {
    pub async fn run(self, context: &mut Context) -> Result {
        let client = context.connect.client()?;
        let ids = self.ids.required(&client).await?;
        let changes = changes(&self.settings, &self.command, self.shell, &PROCESS, &client).await?;
        warn_of_edits(&client, ids.clone(), &changes).await?;
        let changes = Some(changes).filter(|changes| *changes != JobSpec::default());
        let (rerun, mut changed) = (
            Rerun {
                changes,
                cancelled: self.cancelled,
                succeeded: self.succeeded,
                fresh: self.fresh,
                max_fails: self.max_fails,
            },
            0,
        );
        for id in &ids {
            changed += client.retry(id.clone(), &rerun).await?;
        }
        super::control::report(context, changed, "queued again")?;
        if changed == 0 {
            note(why_none(&client, &ids, self.cancelled).await?);
        }
        Ok(())
    }
}

/// Why none of these jobs was queued again.
async fn why_none(client: &Client, ids: &[Id], with_cancelled: bool) -> Result<&'static str> {
    let (mut cancelled, mut handled, mut stuck, mut unfinished) = (false, false, false, false);
    for id in ids {
        let status = client.status(id.clone()).await?;
        cancelled |= status.cancelled > 0 && !with_cancelled;
        handled |= status.failed > 0 && status.handled > 0 && matches!(id, Id::Batch(_));
        stuck |= status.succeeded < status.done;
        unfinished |= !status.is_done();
    }
    Ok(match () {
        _ if cancelled => "only failed and skipped jobs run again; for cancelled ones add --cancelled",
        _ if handled => "the workflow has handled its failures; to run one again, name it with --step",
        _ if stuck => {
            "jobs run again only once what they depend on allows it, and the rest of a broken input never does; see `space why`"
        }
        _ if unfinished => "only failed and skipped jobs run again, and none of these has failed so far",
        _ => {
            "only failed and skipped jobs run again, and all of these have succeeded; for those add --succeeded"
        }
    })
}
