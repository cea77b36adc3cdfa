use super::Context;
use crate::failure::{Exit, Result, Within, usage};
use crate::submission::{JobOptions, Submission, is_job_file, sorted_entries};
use crate::terminal::{note, warn};
use clap::Args;
use space_client::{Client, hash_file};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// A folder is polled, because notifications do not work on network file systems.
const LOOK: Duration = Duration::from_millis(300);

#[derive(Args)]
pub struct Submit {
    /// Keep submitting the JSDL files that appear in this folder, each once, as a batch each
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["files", "command", "commands", "key", "dry_run"])]
    watch: Option<PathBuf>,
    #[command(flatten)]
    jobs: JobOptions,
}

impl Submit {
    pub async fn run(self, context: &mut Context) -> Result {
        if self.jobs.dry_run {
            return Submission::read(&self.jobs, None).await?.show(context);
        }
        let client = match context.connect.client() {
            Ok(client) => client,
            // Bad input is the more useful thing to hear of.
            Err(error) if self.watch.is_none() => {
                return Submission::read(&self.jobs, None).await.and(Err(error.into()));
            }
            Err(error) => return Err(error.into()),
        };
        match &self.watch {
            Some(folder) => watch(folder, &self.jobs, &client, context).await,
            None => submit(&self.jobs, &client, context).await,
        }
    }
}

async fn submit(options: &JobOptions, client: &Client, context: &mut Context) -> Result {
    let status = Submission::read(options, Some(client)).await?.submit(client).await?;
    if context.json { context.out.json(&status) } else { context.out.line(status.batch) }?;
    context.out.flush()
}

/// A file is taken once it has stopped changing. Its key is made of its name and content, so a
/// watch that is started again submits nothing twice.
async fn watch(folder: &Path, options: &JobOptions, client: &Client, context: &mut Context) -> Result {
    if !folder.is_dir() {
        usage!("{} is not a folder to watch", folder.display());
    }
    let folder = folder.canonicalize().within(folder.display())?;
    client.info().await?;
    note(format_args!("watching {} for .jsdl and .xml files", folder.display()));
    let mut seen: HashMap<PathBuf, ((u64, Option<SystemTime>), bool)> = HashMap::new();
    loop {
        let mut earlier = std::mem::take(&mut seen);
        for path in sorted_entries(&folder)?.into_iter().filter(|path| is_job_file(path)) {
            let Some(state) =
                std::fs::metadata(&path).ok().map(|metadata| (metadata.len(), metadata.modified().ok()))
            else {
                continue;
            };
            let settled = match earlier.remove(&path).filter(|(before, _)| *before == state && state.0 > 0) {
                Some((_, false)) => submit_found(&path, options, client, context).await?,
                known => known.is_some(),
            };
            seen.insert(path, (state, settled));
        }
        tokio::time::sleep(LOOK).await;
    }
}

/// Tells whether the file is dealt with until it changes.
async fn submit_found(
    path: &Path,
    options: &JobOptions,
    client: &Client,
    context: &mut Context,
) -> Result<bool> {
    let Ok(file) = hash_file(path).await.inspect_err(|error| warn(error)) else { return Ok(true) };
    let mut options = options.clone();
    options.files = vec![path.into()];
    options.key = Some(format!(
        "watch:{:016x}:{}",
        space_model::template::Path::ROOT.holding(&path.to_string_lossy()),
        file.hash
    ));
    match submit(&options, client, context).await {
        Ok(()) => Ok(true),
        Err(failure) if failure.exit == Exit::PipeClosed => Err(failure),
        Err(failure) => {
            warn(format_args!("{} is not submitted: {}", path.display(), failure.message));
            Ok(failure.exit == Exit::Usage || client.info().await.is_ok())
        }
    }
}
