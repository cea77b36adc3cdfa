//! Implements `space run`, which submits jobs, shows their progress, and prints and saves their results.

use super::Context;
use super::short_help::{self, HelpFlags};
use crate::dry_run::{self, Place};
use crate::failure::{ErrorContext, Exit, Result, verdict};
use crate::progress::Progress;
use crate::results::{
    Collector, EarlyEnd, LocalRun, LocalTaker, Options, Pattern, Saver, Start, StepFolders,
    check_no_collisions, check_not_replaced, intermediate_steps, parse_pattern, print_csv, print_stream,
    remove_part_files, run_blocking, title,
};
use crate::signals::interruptions;
use crate::terminal::{Out, PROCESS, last_failure, note};
use clap::Args;
use futures_util::future::{OptionFuture, pending};
use futures_util::{Stream as Items, StreamExt};
use space_client::submission::{JobOptions, Submission};
use space_client::{Client, Id, JobInfo, Stream};
use space_model::text::counted;
use space_model::units::format_duration;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use tokio::sync::{mpsc, oneshot, watch};

/// How long an interrupted command waits for a pipe or a server that does not answer.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Args)]
#[command(after_help = short_help::PLACEHOLDERS)]
pub struct Run {
    /// Run the jobs on this machine, with no server; they inherit your environment
    #[arg(long)]
    local: bool,
    /// With --local, the number of cores to use [default: all]
    #[arg(short = 'j', long, value_name = "N", requires = "local")]
    local_cpus: Option<u32>,
    /// With --local, a site file for the taker
    #[arg(long, value_name = "FILE", requires = "local")]
    config: Option<PathBuf>,
    /// With --local, go on with this command's unfinished run in this folder; only jobs that have not succeeded run
    #[arg(long, requires = "local", conflicts_with = "dry_run")]
    resume: bool,
    /// Save each job's files, stdout and stderr in DIR/INDEX, or for a workflow in DIR/STEP [default: only files, in a new folder results-BATCH]
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
    /// Name the saved files after the jobs' values: '{/.}' is a folder for each job, '{file}' one folder for all
    #[arg(long = "as", value_name = "PATTERN", value_parser = parse_pattern)]
    pattern: Option<String>,
    /// Replace existing files; other files in the jobs' folders are moved to a hidden folder
    #[arg(long, requires = "into")]
    overwrite: bool,
    /// Put the job's id before each line of output
    #[arg(long)]
    label: bool,
    /// Print one table at the end, with each job's values, outcome, times and output; one flat JSON object becomes columns
    #[arg(long, conflicts_with = "label")]
    csv: bool,
    /// Print the jobs instead of submitting them; with --reuse, say which would run and why
    #[arg(long)]
    pub(super) dry_run: bool,
    #[command(flatten)]
    pub(super) help: HelpFlags,
    #[command(flatten)]
    pub(super) jobs: JobOptions,
}

impl Run {
    pub async fn run(self, context: &mut Context) -> Result {
        if self.help.summary {
            return context.out.line(short_help::of_run());
        } else if self.csv && context.json {
            return Err(Exit::Usage.because("give either --csv or --json"));
        } else if self.dry_run {
            let place = if self.local { Place::Local(self.config.as_deref()) } else { Place::Server };
            return dry_run::print(&self.jobs, place, context).await;
        } else if self.local {
            return self.run_locally(context).await;
        }
        let client = &context.connect.client()?;
        // Read the input before installing signal handlers: it may block on a terminal, where Ctrl-C must still work.
        let submission = Submission::read_streaming(&self.jobs, &PROCESS, client).await?;
        self.submit_and_follow(client, Start::New(submission), None, context).await
    }

    #[cfg(feature = "local")]
    async fn run_locally(&self, context: &mut Context) -> Result {
        let options = crate::local::Options {
            jobs: &self.jobs,
            site_file: self.config.as_deref(),
            cpus: self.local_cpus,
            into: self.into.as_deref(),
            pattern: self.pattern.as_deref(),
            resume: self.resume,
        };
        let work = async |client: &Client, jobs, run: LocalRun<'_>| {
            self.submit_and_follow(client, jobs, Some(run), context).await
        };
        crate::local::run(options, work).await
    }

    #[cfg(not(feature = "local"))]
    async fn run_locally(&self, _: &mut Context) -> Result {
        Err(crate::failure::needs_local_feature("--local"))
    }

    /// Creates the `--into` folder, and refuses one that is not writable.
    fn create_into(&self) -> Result {
        self.into.iter().try_for_each(|root| {
            std::fs::create_dir_all(root)
                .and_then(|()| tempfile::tempfile_in(root))
                .map(drop)
                .within(root.display())
        })
    }

    /// Refuses an `--into` folder that is not writable, or in which the results are certain to collide with other files.
    fn check_into(&self, pattern: &Pattern, submission: &Submission) -> Result {
        let Some(root) = &self.into else { return Ok(()) };
        self.create_into()?;
        // If the jobs may have run before, the folder may hold their own results.
        if self.overwrite || submission.key().is_some() || submission.reuses() {
            return Ok(());
        }
        check_no_collisions(root, pattern, submission)
    }

    async fn submit_and_follow(
        &self,
        client: &Client,
        jobs: Start,
        local: Option<LocalRun<'_>>,
        context: &mut Context,
    ) -> Result {
        let (start, pattern) = (Instant::now(), Pattern::new(self.pattern.clone()));
        let (taker, on_submitted) = local.map(|local| (local.taker, local.on_submitted)).unzip();
        match &jobs {
            Start::New(submission) => self.check_into(&pattern, submission)?,
            #[cfg(feature = "local")]
            Start::Resumed(_) => self.create_into()?,
        }
        let (batch, (end, mut early_end)) = (Arc::new(OnceLock::new()), watch::channel(None));
        let (is_saving, saving) = oneshot::channel::<()>();
        let server = (!self.local).then(|| client.clone());
        tokio::spawn(watch_signals(interruptions()?, end.clone(), saving, server, batch.clone()));
        let interrupted = || Exit::Interrupted.because(interruption_message(self.local, batch.get()));
        let submitting = async {
            match jobs {
                Start::New(submission) => submission.start(client).await,
                #[cfg(feature = "local")]
                Start::Resumed(status) => Ok((status, Default::default())),
            }
        };
        let (submitted, mut feed) = tokio::select! {
            submitted = submitting => submitted?,
            _ = early_end.wait_for(Option::is_some) => return Err(interrupted()),
        };
        batch.set(submitted.batch).ok();
        if let Some(on_submitted) = on_submitted {
            on_submitted(&submitted).await?;
        }
        let client = &client.following(&submitted).with_patience(Duration::MAX);
        let (printed, (printer, mut to_print)) = (Arc::new(AtomicU64::new(0)), mpsc::channel(1));
        // Under --local nothing is left at a site.
        let intermediate = if submitted.keeps && !self.local {
            Some(intermediate_steps(client, submitted.batch).await?)
        } else {
            None
        };
        let collector = Collector {
            client: client.clone(),
            intermediate_steps: intermediate.clone(),
            batch: submitted.batch,
            into: self.into.clone(),
            options: Options {
                steps: (submitted.steps > 0 && pattern.is_default).then(|| StepFolders::new(submitted.batch)),
                pattern,
                overwrite: self.overwrite,
                many_jobs: submitted.jobs > 1 || submitted.steps > 0 || submitted.open,
                many_batches: false,
                is_only_copy: self.local,
                is_part: false,
                withdraws: false,
            },
            taker: taker.clone(),
            early_end: early_end.clone(),
            printed: printed.clone(),
        };
        let collecting = tokio::spawn(run_blocking(move || {
            let _is_saving = is_saving;
            Ok(collector.run(printer))
        }));
        let (id, mut progress) = (Id::Batch(submitted.batch), Progress::new(submitted.jobs));
        let printing = self.print_all(client, submitted.batch, &mut to_print, &printed, context);
        let followed = tokio::select! {
            biased;
            _ = early_end.wait_for(Option::is_some) => Err(interrupted()),
            both = async { tokio::try_join!(progress.follow(client, &id, self.local), printing) } => both,
            Err(error) = feed.run() => Err(error.into()),
            Some(()) = OptionFuture::from(taker.as_ref().map(LocalTaker::ended)) => {
                Err(Exit::Server.because("the taker has ended before the jobs"))
            }
        };
        // At a signal the collector hangs up, and the printing may notice that first.
        let followed =
            followed.map_err(|failure| if end.borrow().is_some() { interrupted() } else { failure });
        if let Err(failure) = &followed {
            let why =
                if failure.exit == Exit::PipeClosed { EarlyEnd::PipeClosed } else { EarlyEnd::Interrupted };
            end.send_modify(|end| *end = end.or(Some(why)));
        }
        drop((progress, to_print));
        if followed.is_err() && feed.is_open() && !self.local {
            note("the rest of the input is not read, so the batch closes as failed");
            // If this does not get through, the server closes the batch when its lease runs out.
            tokio::time::timeout(SHUTDOWN_TIMEOUT, feed.stop("`space run` has ended early")).await.ok();
        }
        let (collected, collecting) = collecting.await.within("the results cannot be saved")??;
        let saved = collected.saver.as_ref().map(|Saver { folder, .. }| {
            format!("{} in {}", counted(folder.written + folder.unchanged, "file"), folder.root.display())
        });
        let save_errors = || collected.saver.iter().try_for_each(Saver::verdict);
        match collecting.and(followed) {
            Ok((status, ())) => {
                let name = if self.local { String::new() } else { format!("batch {}, ", status.batch) };
                let saved = saved.map(|saved| format!("; {saved}")).unwrap_or_default();
                note(format_args!(
                    "{name}{} in {}{saved}",
                    status.summary(),
                    format_duration(start.elapsed())
                ));
                status.advice.iter().for_each(note);
                intermediate.iter().for_each(|steps| crate::results::note_left_at_sites(status.batch, steps));
                let is_whole = collected.read.check_unchanged(std::slice::from_ref(&status));
                let mut ended = (save_errors().and(is_whole).and(verdict(status.is_success())), Ok(()));
                if let Some(before) = &collected.before {
                    ended.1 = check_not_replaced(client, before).await.and(verdict(before.is_success()));
                }
                last_failure(ended.0, ended.1)
            }
            Err(failure) => {
                if self.csv
                    && self.local
                    && failure.exit == Exit::Interrupted
                    && printed.load(Ordering::Relaxed) == 0
                {
                    let table = async { print_csv(client.table(submitted.batch).await?, &mut context.out) };
                    table.await.unwrap_or_else(|failure| note(failure.message));
                }
                saved.iter().for_each(|saved| note(format_args!("the finished jobs have left {saved}")));
                last_failure(save_errors(), Err(failure))
            }
        }
    }

    /// Prints the results in job order, as they are saved. An empty list marks the end.
    async fn print_all(
        &self,
        client: &Client,
        batch: u64,
        saved: &mut mpsc::Receiver<Vec<JobInfo>>,
        printed: &AtomicU64,
        context: &mut Context,
    ) -> Result {
        let (mut errors, mut through) = (Out::stderr(), 0);
        loop {
            // A closed channel means that the collector has failed. Its error is reported, so this one has no message.
            let jobs = saved.recv().await.ok_or_else(|| Exit::Server.because(""))?;
            let Some(last) = jobs.last() else { break };
            for job in &jobs {
                if context.json {
                    context.out.json(job)
                } else {
                    self.print(client, job, &mut context.out, &mut errors).await
                }?;
            }
            context.out.flush()?;
            through = last.index;
            // Until the table is out, no output counts as printed, so that an interruption saves it all.
            printed.store(if self.csv { 0 } else { through }, Ordering::Relaxed);
        }
        if self.csv {
            print_csv(client.table(batch).await?, &mut context.out)?;
            printed.store(through, Ordering::Relaxed);
            if client.status(batch).await?.purged > 0 {
                return Err(Exit::Server.because("the table leaves out jobs that someone has purged"));
            }
        }
        Ok(())
    }

    async fn print(&self, client: &Client, job: &JobInfo, out: &mut Out, errors: &mut Out) -> Result {
        if !self.csv {
            print_stream(client, job, Stream::Stdout, self.label, out).await?;
        }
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

/// Starts an orderly shutdown at the first signal, and forces an exit if that hangs, as on a pipe that nobody reads. With
/// `--local` the results have no other copy, so `saving` always finishes first. With a remote `server`, a second signal or an
/// outage forces the exit at once.
async fn watch_signals(
    mut signals: impl Items<Item = ()> + Unpin,
    end: watch::Sender<Option<EarlyEnd>>,
    saving: oneshot::Receiver<()>,
    server: Option<Client>,
    batch: Arc<OnceLock<u64>>,
) {
    signals.next().await;
    end.send_replace(Some(EarlyEnd::Interrupted));
    let outage = async {
        let Some((server, batch)) = server.as_ref().zip(batch.get()) else { return pending().await };
        while let Ok(Ok(_)) = tokio::time::timeout(SHUTDOWN_TIMEOUT, server.status(*batch)).await {
            tokio::time::sleep(SHUTDOWN_TIMEOUT).await;
        }
    };
    tokio::select! {
        _ = saving => tokio::time::sleep(SHUTDOWN_TIMEOUT).await,
        _ = signals.next(), if server.is_some() => {}
        () = outage => {}
    }
    // Standard error may be the pipe that is stuck.
    let advice = if server.is_none() { "\nto go on, add --resume to this command" } else { "" };
    let message = format!("space: {}{advice}\n", interruption_message(server.is_none(), batch.get()));
    let telling = tokio::task::spawn_blocking(move || std::io::stderr().write_all(message.as_bytes()));
    tokio::time::timeout(Duration::from_secs(1), telling).await.ok();
    // The disk may be stuck too.
    tokio::time::timeout(Duration::from_secs(1), tokio::task::spawn_blocking(remove_part_files)).await.ok();
    std::process::exit(Exit::Interrupted as i32);
}

/// The message that tells the user what happens to the jobs after an interruption.
fn interruption_message(local: bool, batch: Option<&u64>) -> String {
    match batch {
        _ if local => "interrupted; what had finished is saved, and the running jobs are stopped".into(),
        Some(batch) => format!(
            "interrupted; the jobs keep running as batch {batch}. Follow them with `space wait {batch}`, or stop them with `space cancel {batch}`"
        ),
        None => "interrupted while submitting; `space status` shows whether the batch was submitted".into(),
    }
}
