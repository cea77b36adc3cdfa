//! Parses the command line of `job-taker`, and runs the taker or one of its verbs.

use super::logging::{self, LogFormat};
use super::start::{HELP_WIDTH, run_and_exit};
use crate::connect::Connect;
use crate::failure::{ErrorContext, Exit, Result, usage};
use crate::signals;
use crate::terminal::{Out, note, printable};
use clap::{Parser, Subcommand};
use futures_util::StreamExt;
use job_taker::{Site, Stop};
use space_client::{Access, Client, Error};
use space_model::units::{parse_duration, parse_size};
use std::path::PathBuf;
use std::time::Duration;

/// Takes jobs from a space and runs them, on this machine or through its batch system
///
/// The first SIGTERM or Ctrl-C lets the running jobs finish, or hands them back with their checkpoints; the
/// second gives all back at once.
#[derive(Parser)]
#[command(name = "job-taker", version, max_term_width = HELP_WIDTH, args_override_self = true)]
#[command(
    after_help = "Exit status: 0 success; 1 a check failed; 2 bad usage or input; 3 the server was unreachable or refused."
)]
pub(super) struct Options {
    #[command(subcommand)]
    task: Option<TakerVerb>,
    /// The site's name, which --site matches [default: the host's]
    #[arg(long, global = true)]
    name: Option<String>,
    /// The number of cores to offer, which may exceed the real ones [default: all]
    #[arg(long, global = true, value_name = "N")]
    cpus: Option<u32>,
    /// The memory to offer [default: all]
    #[arg(long, global = true, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// Tags that jobs can ask for, in addition to those in the site file
    #[arg(long, global = true, value_name = "TAG,…", value_delimiter = ',')]
    tag: Vec<String>,
    /// The folder that holds the jobs' folders [default: the temporary folder]
    #[arg(long, global = true, value_name = "DIR")]
    work: Option<PathBuf>,
    /// The folder where results wait for the server, also across a reboot [default: $XDG_STATE_HOME/job-taker]
    #[arg(long, global = true, value_name = "DIR")]
    spool: Option<PathBuf>,
    /// Exit after this long, and start no job whose time limit would not fit
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse_duration)]
    time: Option<Duration>,
    /// Fail a job that prints more than this on either stream [default: a quarter of the free disk, at least 1G]
    #[arg(long, global = true, value_name = "SIZE", value_parser = parse_size)]
    max_output: Option<u64>,
    /// Keep the folders of failed jobs, in "failed" under the work folder
    #[arg(long, global = true)]
    keep_failed: bool,
    /// Let other takers reach the server through this one, at HOST:PORT
    #[arg(long, global = true, value_name = "ADDRESS")]
    relay_listen: Option<String>,
    /// Reach the server through the relay that has logged this URL, and directly if the relay fails
    #[arg(long, global = true, value_name = "URL,…")]
    via: Option<String>,
    /// Keep this file up to date with metrics for Prometheus, as node_exporter's textfile collector reads them
    #[arg(long, global = true, value_name = "FILE")]
    metrics_file: Option<PathBuf>,
    /// How the log is written [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// The site file; options on the command line override it
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    connect: Connect,
}

#[derive(Subcommand)]
enum TakerVerb {
    /// Find this machine's batch system, and write a commented site file
    Init {
        /// The file to write, or - for standard output [default: --config, else site.toml]
        file: Option<PathBuf>,
    },
    /// Try the server, the folders and a real test job, and say what is wrong
    Check {
        /// Give up on the test job after this long
        #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "10m")]
        timeout: Duration,
    },
    /// What the scripts of a taker's batch jobs run
    #[command(hide = true)]
    Inside { mailbox: PathBuf, id: String, slots: Option<u32> },
}

impl Options {
    fn site(self) -> Result<Site> {
        let mut site = self.config.as_deref().map(Site::read).transpose()?.unwrap_or_default();
        site.name = self.name.or(site.name);
        site.cpus = self.cpus.or(site.cpus);
        site.memory = self.memory.or(site.memory);
        site.work = self.work.or(site.work);
        site.spool = self.spool.or(site.spool);
        site.time = self.time.or(site.time);
        site.max_output = self.max_output.or(site.max_output);
        site.relay_listen = self.relay_listen.or(site.relay_listen);
        site.metrics_file = self.metrics_file.or(site.metrics_file);
        site.keep_failed |= self.keep_failed;
        site.tags.extend(self.tag);
        Ok(site)
    }
}

fn find_server(connect: &Connect) -> Result<Access> {
    connect.access_within(Duration::from_secs(3)).map_err(|error| match error {
        Error::NoServer(error) => Exit::Server.because(format_args!(
            "{error}\nStart a server with `space-server`, or name one with --access FILE"
        )),
        error => error.into(),
    })
}

/// Splits an `Access` that names several spaces, as in `a,b`, into one per space.
fn spaces(access: &Access) -> Vec<Access> {
    let names: std::collections::BTreeSet<_> = access.space_name().split(',').map(str::trim).collect();
    names.into_iter().map(|name| access.clone().space(name)).collect()
}

async fn init(file: PathBuf) -> Result {
    let (text, found) = job_taker::site_file().await;
    if file.as_os_str() == "-" {
        let mut out = Out::default();
        return out.line(text.trim_end()).and_then(|()| out.flush());
    } else if file.symlink_metadata().is_ok() {
        usage!("{} exists; name another file, or remove it", file.display());
    }
    std::fs::write(&file, text).within(file.display())?;
    note(format_args!(
        "wrote {0} for {1}; try it with `job-taker check --config {0}`",
        file.display(),
        found.unwrap_or("this machine alone")
    ));
    Ok(())
}

async fn check(client: space_client::Result<Client>, site: Site, timeout: Duration) -> Result {
    let (mut interruptions, mut out, mut exit) = (signals::interruptions()?, Out::default(), None);
    let print = |finding: job_taker::Finding| {
        let (verdict, text) = finding
            .outcome
            .as_ref()
            .map_or_else(|error| ("FAILED", error.to_string()), |text| ("ok", text.clone()));
        out.line(printable(&format!("{verdict:7}{}: {text}", finding.subject)))
            .and_then(|()| out.flush())
            .ok();
        let failure = match finding.subject {
            "server" => Exit::Server,
            "site" => Exit::Usage,
            _ => Exit::Failed,
        };
        exit = exit.or(finding.outcome.is_err().then_some(failure));
    };
    job_taker::check(client, site, (timeout, async { _ = interruptions.next().await }), print).await;
    exit.map_or(Ok(()), |exit| Err(exit.because("")))
}

/// Runs `job-taker`.
pub fn main() -> ! {
    job_taker::serve_if_spawner();
    crate::slurm::run_if_invoked();
    let mut options = Options::parse();
    let (task, connect, via) = (options.task.take(), options.connect.clone(), options.via.take());
    let (config, format) = (options.config.clone(), options.log_format);
    // For `init`, --config names a file that is yet to be written.
    let site =
        if matches!(task, Some(TakerVerb::Init { .. })) { Ok(Site::default()) } else { options.site() };
    let format = format.or(site.as_ref().is_ok_and(Site::logs_json).then_some(LogFormat::Json));
    logging::start(matches!(task, None | Some(TakerVerb::Inside { .. })), format.filter(|_| task.is_none()));
    let client = |access: Access| Client::new(via.iter().fold(access, |access, relay| access.via(relay)));
    run_and_exit("job-taker", false, async {
        match task {
            Some(TakerVerb::Init { file }) => {
                init(file.or(config).unwrap_or_else(|| "site.toml".into())).await
            }
            Some(TakerVerb::Check { timeout }) => {
                if config.is_none() && std::path::Path::new("site.toml").exists() {
                    crate::terminal::warn("site.toml is not read; to check it, add --config site.toml");
                }
                let (site, each) = (site?, connect.access().map(|access| spaces(&access)));
                for access in
                    each.map_or_else(|error| vec![Err(error)], |each| each.into_iter().map(Ok).collect())
                {
                    check(access.and_then(client), site.clone(), timeout).await?;
                }
                Ok(())
            }
            Some(TakerVerb::Inside { mailbox, id, slots }) => {
                Ok(job_taker::run_in_batch_job(&mailbox, &id, slots, signals::interruptions()?).await?)
            }
            None => {
                let (site, access) = (site?, find_server(&connect)?);
                let clients = spaces(&access).into_iter().map(client).collect::<space_client::Result<_>>()?;
                let stops = signals::interruptions()?
                    .enumerate()
                    .map(|(earlier, ())| if earlier == 0 { Stop::Drain } else { Stop::Now });
                Ok(job_taker::run_in_spaces(clients, site, stops).await?)
            }
        }
    })
}
