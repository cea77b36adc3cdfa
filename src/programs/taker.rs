//! `job-taker`

use crate::connect::Connect;
use crate::failure::{Exit, Result};
use clap::Parser;
use futures_util::StreamExt;
use job_taker::{Site, Stop};
use space_client::{Access, Client, Error};
use space_model::units::{parse_duration, parse_size};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// A server that was started a moment ago has yet to write its access file.
const HEAD_START: Duration = Duration::from_secs(3);

/// Takes jobs from a space and runs them on this machine
///
/// The first SIGTERM or Ctrl-C lets the running jobs finish, or hands them back with their checkpoints; the
/// second gives all back at once.
#[derive(Parser)]
#[command(name = "job-taker", version)]
struct Options {
    /// The name that jobs show as their ServerID [default: the host's]
    #[arg(long)]
    name: Option<String>,
    /// The cores to hand out, which may exceed the real ones [default: all]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// The memory to hand out [default: all]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// A tag that jobs can ask for; can be repeated
    #[arg(long)]
    tag: Vec<String>,
    /// The folder under which jobs get theirs [default: the temporary folder]
    #[arg(long, value_name = "DIR")]
    work: Option<PathBuf>,
    /// The folder where results wait for the server, also across a restart [default: the work folder]
    #[arg(long, value_name = "DIR")]
    spool: Option<PathBuf>,
    /// Leave after this long, and start no job whose time limit would not fit
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    time: Option<Duration>,
    /// Cut each of a job's two streams after this many bytes [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_output: Option<u64>,
    /// Keep the folders of failed jobs, in "failed" under the work folder
    #[arg(long)]
    keep_failed: bool,
    /// The site file; flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    connect: Connect,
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
        site.keep_failed |= self.keep_failed;
        site.tags.extend(self.tag);
        Ok(site)
    }
}

async fn find_server(connect: &Connect) -> Result<Access> {
    let start = Instant::now();
    loop {
        match connect.access() {
            Err(Error::NoServer(_)) if start.elapsed() < HEAD_START => {
                tokio::time::sleep(Duration::from_millis(50)).await
            }
            Err(Error::NoServer(error)) => {
                return Err(Exit::Server.because(format_args!(
                    "{error}\nStart a server with `space-server`, or name one with --access FILE"
                )));
            }
            access => return Ok(access?),
        }
    }
}

pub fn main() -> ! {
    job_taker::serve_if_spawner();
    let options = Options::parse();
    super::start_logging(true);
    super::finish("job-taker", false, async {
        let (connect, site) = (options.connect.clone(), options.site()?);
        let client = Client::new(find_server(&connect).await?)?;
        let stops = super::interruptions()?
            .enumerate()
            .map(|(earlier, ())| if earlier == 0 { Stop::Drain } else { Stop::Now });
        Ok(job_taker::run(client, site, stops).await?)
    })
}
