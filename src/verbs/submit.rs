//! Implements `space submit`, which submits jobs once or watches a folder for JSDL files.

use super::Context;
use super::short_help::{self, HelpFlags};
use crate::dry_run::{self, Place};
use crate::failure::{ErrorContext, Exit, Result, usage};
use crate::terminal::{PROCESS, note, warn};
use clap::Args;
use space_client::submission::{JobOptions, Submission, is_job_file};
use space_client::{Client, Id, hash_file};
use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// How often a watched folder is polled. File notifications are not used, since they fail on network file systems.
const POLL_INTERVAL: Duration = Duration::from_millis(300);

const RETRY_POLLS: u64 = 10;

#[derive(Args)]
#[command(after_help = short_help::PLACEHOLDERS)]
pub struct Submit {
    /// Keep running, and submit each JSDL file that appears in this folder as a batch
    #[arg(long, value_name = "DIR", conflicts_with_all = ["files", "command", "commands", "app", "shell", "key", "dry_run"])]
    watch: Option<PathBuf>,
    /// Let the batch take more jobs while it runs, until `space close`; it may have none yet
    #[arg(long, conflicts_with = "watch")]
    open: bool,
    /// Add the jobs to this open batch; with --key, repeating that adds nothing
    #[arg(long, value_name = "ID")]
    append: Option<Id>,
    /// Print the jobs instead of submitting them; with --reuse, say which would run and why
    #[arg(long)]
    dry_run: bool,
    /// Submit nothing, and print the ways to run the jobs, each with its finish, probability and cost
    #[arg(long, conflicts_with_all = ["watch", "open", "append", "dry_run"])]
    quote: bool,
    #[command(flatten)]
    help: HelpFlags,
    #[command(flatten)]
    jobs: JobOptions,
}

impl Submit {
    pub async fn run(mut self, context: &mut Context) -> Result {
        (self.jobs.open, self.jobs.append) = (self.open, self.append);
        if self.help.summary {
            return context.out.line(short_help::of_submit());
        } else if self.quote {
            return crate::quotes::print(&self.jobs, context).await;
        } else if self.dry_run {
            return dry_run::print(&self.jobs, Place::Server, context).await;
        }
        let client = match context.connect.client() {
            Ok(client) => client,
            // If the input is bad too, report that, since it is more useful than the connection error.
            Err(error) if self.watch.is_none() => {
                Submission::read(&self.jobs, &PROCESS, None).await?;
                return Err(error.into());
            }
            Err(error) => return Err(error.into()),
        };
        match &self.watch {
            Some(folder) => watch(folder, &self.jobs, &client, context).await,
            None => submit(&self.jobs, &client, context).await,
        }
    }
}

pub(super) async fn submit(options: &JobOptions, client: &Client, context: &mut Context) -> Result {
    let status = client.submit_from(options, &PROCESS).await?;
    crate::progress::warn_of_goal(&status);
    if context.json { context.out.json(&status) } else { context.out.line(status.batch) }?;
    context.out.flush()
}

/// Submits each job file in the folder once it has stopped changing. The batch's key comes from the file's name and contents,
/// so restarting the watch submits nothing twice.
async fn watch(folder: &Path, options: &JobOptions, client: &Client, context: &mut Context) -> Result {
    if !folder.is_dir() {
        usage!("{} is not a folder to watch", folder.display());
    }
    let folder = folder.canonicalize().within(folder.display())?;
    client.info().await?;
    note(format_args!("watching {} for .jsdl and .xml files", folder.display()));
    let mut seen: HashMap<PathBuf, WatchedFile> = HashMap::new();
    loop {
        let mut earlier = std::mem::take(&mut seen);
        let paths =
            std::fs::read_dir(&folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let paths: BTreeSet<PathBuf> = paths.within(folder.display())?;
        for path in paths.into_iter().filter(|path| is_job_file(path)) {
            let Some(state) =
                std::fs::metadata(&path).ok().map(|metadata| (metadata.len(), metadata.modified().ok()))
            else {
                continue;
            };
            let mut file = earlier.remove(&path).filter(|file| file.state == state).unwrap_or(WatchedFile {
                state,
                polls: 0,
                submitted: false,
                problem: String::new(),
            });
            // A failed submission is retried periodically, since its input files may not have arrived yet.
            if !file.submitted && file.polls % RETRY_POLLS == 1 && state.0 > 0 {
                match submit_found(&path, options, client, context).await {
                    Ok(()) => file.submitted = true,
                    Err(failure) if failure.exit == Exit::PipeClosed => return Err(failure),
                    Err(failure) if failure.message == file.problem => {}
                    Err(failure) => {
                        warn(format_args!("{} is not submitted: {}", path.display(), failure.message));
                        file.problem = failure.message;
                    }
                }
            }
            file.polls += 1;
            seen.insert(path, file);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// A file in a watched folder.
struct WatchedFile {
    /// The file's size and modification time. `polls` counts the polls for which they have not changed.
    state: (u64, Option<SystemTime>),
    polls: u64,
    submitted: bool,
    problem: String,
}

async fn submit_found(path: &Path, options: &JobOptions, client: &Client, context: &mut Context) -> Result {
    let (mut options, place) =
        (options.clone(), space_model::template::Path::ROOT.holding(&path.to_string_lossy()));
    options.files = vec![path.into()];
    options.key = Some(format!("watch:{place:016x}:{}", hash_file(path).await?.hash));
    submit(&options, client, context).await
}
