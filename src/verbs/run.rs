use super::{CHUNK, Context};
use crate::failure::{Exit, Result, Within, verdict};
use crate::local::with_local;
use crate::progress::Progress;
use crate::results::{Saver, parse_pattern, print_stream, title};
use crate::signals::interruptions;
use crate::submission::{JobOptions, Submission};
use crate::terminal::{Out, counted, note};
use clap::Args;
use futures_util::StreamExt;
use job_taker::Site;
use space_client::{Client, Id, JobInfo, Stream};
use space_model::units::format_duration;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

const STUCK: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct Run {
    /// Run a server and a taker inside this command; jobs inherit your environment
    #[arg(long)]
    local: bool,
    /// With --local, the cores that its taker hands out [default: all]
    #[arg(short = 'j', long, value_name = "N", requires = "local")]
    local_cpus: Option<u32>,
    /// With --local, a site file for the taker
    #[arg(long, value_name = "FILE", requires = "local")]
    config: Option<PathBuf>,
    /// Save outputs and files in this folder [default: files only, in a new folder here]
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
    /// Name what is saved by the jobs' values, as in '{/.}/{file}'
    #[arg(long = "as", value_name = "PATTERN", value_parser = parse_pattern)]
    pattern: Option<String>,
    /// Put the job's id before each line of output
    #[arg(long)]
    label: bool,
    #[command(flatten)]
    jobs: JobOptions,
}

impl Run {
    pub async fn run(self, context: &mut Context) -> Result {
        // Reading may block on a terminal, where Ctrl-C must keep its usual effect.
        let read = async |client: &Client| {
            Submission::read(&self.jobs, Some(client))
                .await
                .map(|read| if self.local { read.local() } else { read })
        };
        if self.jobs.dry_run {
            return Submission::read(&self.jobs, None).await?.show(&mut context.out, context.json);
        } else if !self.local {
            let client = &context.connect.client()?;
            return self.until_interrupted(client, read(client).await?, context).await;
        }
        let mut site = self.config.as_deref().map(Site::read).transpose()?.unwrap_or_default();
        site.cpus = self.local_cpus.or(site.cpus);
        with_local(site, read, async |client, read| self.until_interrupted(client, read, context).await).await
    }

    async fn until_interrupted(
        &self,
        client: &Client,
        submission: Submission,
        context: &mut Context,
    ) -> Result {
        self.into.iter().try_for_each(|folder| std::fs::create_dir_all(folder).within(folder.display()))?;
        let (mut interruptions, batch, local) = (interruptions()?, Arc::new(OnceLock::new()), self.local);
        let (known, (interrupt, interrupted)) = (batch.clone(), tokio::sync::oneshot::channel());
        tokio::spawn(async move {
            interruptions.next().await;
            let message = fate(local, known.get());
            interrupt.send(message.clone()).ok();
            // The command stops in order, unless it is stuck writing to a pipe that nobody reads.
            tokio::time::sleep(STUCK).await;
            std::io::Write::write_all(&mut std::io::stderr(), format!("space: {message}\n").as_bytes()).ok();
            std::process::exit(Exit::Interrupted as i32);
        });
        tokio::select! {
            outcome = self.submit_and_follow(submission, client, &batch, context) => outcome,
            Ok(message) = interrupted => Err(Exit::Interrupted.because(message)),
        }
    }

    async fn submit_and_follow(
        &self,
        submission: Submission,
        client: &Client,
        batch: &OnceLock<u64>,
        context: &mut Context,
    ) -> Result {
        let start = Instant::now();
        let submitted = submission.submit(client).await?;
        batch.set(submitted.batch).ok();
        let client = &client.following(&submitted).with_patience(Duration::MAX);
        let (id, mut progress) = (Id::Batch(submitted.batch), Progress::new(submitted.jobs));
        let (status, saver) = tokio::try_join!(
            progress.follow(client, &id, self.local),
            self.deliver(client, submitted.batch, context)
        )?;
        drop(progress);
        let name = if self.local { String::new() } else { format!("batch {}, ", status.batch) };
        let saved = saver.as_ref().map(|saver| {
            format!(
                "; {} in {}",
                counted(saver.folder.written + saver.folder.unchanged, "file"),
                saver.folder.root.display()
            )
        });
        note(format_args!(
            "{name}{} in {}{}",
            status.summary(),
            format_duration(start.elapsed()),
            saved.unwrap_or_default()
        ));
        saver.iter().try_for_each(Saver::verdict)?;
        verdict(status.is_success())
    }

    /// Prints and saves the results in job order, as they come.
    async fn deliver(&self, client: &Client, batch: u64, context: &mut Context) -> Result<Option<Saver>> {
        let mut saver = self.into.clone().map(|root| Saver::new(root, self.pattern.clone()));
        let (mut results, mut errors) =
            (client.results_in_order(batch, 0).ready_chunks(CHUNK), Out::stderr());
        while let Some(results) = results.next().await {
            for finished in results {
                let job = finished?.job;
                if saver.is_none() && !job.files.is_empty() {
                    saver = Some(Saver::new(new_folder(batch)?, self.pattern.clone()));
                }
                if let Some(saver) = &mut saver {
                    saver.save(client, &job, self.into.is_some()).await?;
                }
                if context.json {
                    context.out.json(&job)
                } else {
                    self.print(client, &job, &mut context.out, &mut errors).await
                }?;
            }
            context.out.flush()?;
        }
        Ok(saver)
    }

    async fn print(&self, client: &Client, job: &JobInfo, out: &mut Out, errors: &mut Out) -> Result {
        print_stream(client, job, Stream::Stdout, self.label, out).await?;
        // The bar would overwrite an unfinished line.
        if job.stdout.is_some() && std::io::stdout().is_terminal() {
            out.end_line()?;
        }
        if job.stderr.is_some() || job.outcome == Some(space_client::Outcome::Failed) {
            out.flush()?;
            print_stream(client, job, Stream::Stderr, self.label, errors).await?;
            errors.end_line().and_then(|()| errors.flush())?;
        }
        if let Some(reason) =
            job.reason.as_ref().filter(|_| job.outcome == Some(space_client::Outcome::Failed))
        {
            note(format_args!("job {} failed: {reason}", title(job)));
        }
        Ok(())
    }
}

/// A folder here that did not exist before.
fn new_folder(batch: u64) -> Result<PathBuf> {
    let mut number = 1;
    loop {
        let folder = PathBuf::from(if number == 1 {
            format!("results-{batch}")
        } else {
            format!("results-{batch}-{number}")
        });
        match std::fs::create_dir(&folder) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => number += 1,
            created => {
                return created
                    .within(format_args!("{} (choose a place with --into)", folder.display()))
                    .map(|()| folder);
            }
        }
    }
}

/// What becomes of the jobs when the command is interrupted.
fn fate(local: bool, batch: Option<&u64>) -> String {
    match batch {
        _ if local => "interrupted; with --local, the running jobs are stopped and the others dropped".into(),
        Some(batch) => format!(
            "interrupted; the jobs keep running as batch {batch}. Follow them with `space wait {batch}`, or stop them with `space cancel {batch}`"
        ),
        None => "interrupted while submitting; `space status` shows whether the batch was submitted".into(),
    }
}
