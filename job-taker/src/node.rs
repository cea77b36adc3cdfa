//! The code that runs inside a batch job on a compute node: one job, a pilot, or a test.

use crate::batch::mailbox::{
    ACCESS, BUSY, INSTRUCTIONS_FILE, Instructions, JOINED, LACKING, LEFT, Mailbox, NodeTask, ORDER, OUTCOME,
    Outcome, STREAMS, WORKED, WRITING,
};
use crate::batch::scheduler::slurm;
use crate::batch::{RUN, builds, extension, hostfile};
use crate::error::Context;
use crate::executor::messages::{Ended, Launch, Update};
use crate::executor::spawner::{Settings, Spawner};
use crate::executor::{Backend, scripts};
use crate::os::disk::off_thread;
use crate::os::gpus::{Gpus, Reservation};
use crate::os::{host, tool};
use crate::site::Lifetime;
use crate::staging::fingerprint;
use crate::state::TakerStatus;
use crate::taker::run_in_space;
use crate::{Error, Site};
use futures_util::{FutureExt, Stream, StreamExt, stream};
use space_client::{Access, Backoff, Client, Stop};
use space_model::job::{Cause, JobResult};
use space_model::spec::Resources;
use space_model::units::format_size;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a pilot tries to reach the server before it gives its nodes up.
const JOINING: Duration = Duration::from_secs(60);
const ASKING: Duration = Duration::from_secs(20);
const OUTCOME_RETRY_TIME: Duration = Duration::from_secs(1800);
const NO_ROUTE: &str =
    "if the compute nodes have no route to the server, start their taker with --relay-listen";

async fn with_mailbox<T: Send + 'static>(
    mailbox: &Mailbox,
    work: impl FnOnce(&Mailbox) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let mailbox = mailbox.clone();
    off_thread(move || {
        work(&mailbox).context(|error| format!("the folder {} cannot be used: {error}", mailbox.0.display()))
    })
    .await
}

/// Reads the head node's stop order, if there is one. A removed mailbox counts as an order to stop now.
async fn order(mailbox: &Mailbox) -> Option<Stop> {
    let read = |mailbox: &Mailbox| match mailbox.look() {
        Ok(listing) if listing.has(ORDER) => mailbox.get(ORDER).map(Some),
        Ok(listing) => Ok((!listing.has(INSTRUCTIONS_FILE)).then_some(Stop::Now)),
        Err(error) => {
            Ok(matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle)
                .then_some(Stop::Now))
        }
    };
    with_mailbox(mailbox, read).await.ok().flatten()
}

/// Runs the task in this batch job's mailbox. `id` is the batch job's id, and `cpus` overrides the requested number of cores on
/// this node. Each item of `signals` means that the batch job is being terminated.
pub async fn run_in_batch_job(
    mailbox: &Path,
    id: &str,
    cpus: Option<u32>,
    signals: impl Stream<Item = ()> + Send + Unpin,
) -> Result<(), Error> {
    let (mailbox, claimed) = (Mailbox(mailbox.into()), id.to_owned());
    let (instructions, first): (Instructions, _) = with_mailbox(&mailbox, move |mailbox| {
        Ok((mailbox.get(INSTRUCTIONS_FILE)?, mailbox.claim(&claimed)?))
    })
    .await?;
    // All nodes of a pilot claim with the same id, and may go on. A job runs only once, even if the batch system restarts it.
    if first.is_some_and(|first| first != id || matches!(instructions.task, NodeTask::Job { .. })) {
        tracing::info!("this batch job was withdrawn, or has run before");
        return Ok(());
    }
    let node = std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| host::name());
    let done = match (Site::parse(&instructions.site), instructions.task) {
        (Err(error), _) => Err(error),
        (Ok(site), NodeTask::Job { launch, has_checkpoints, shared_folders, gpus, per_node }) => {
            let cpus = launch.cpus.rounded_up();
            let preparing = with_mailbox(&mailbox, move |mailbox| {
                if let Some(per_node) = per_node
                    && let Some(hosts) = hostfile::of_this_batch_job(per_node, cpus)?
                {
                    mailbox.write(hostfile::NAME, hosts)?;
                }
                let seen = fingerprint::check_all(&shared_folders);
                Ok(seen.and_then(|()| check_resources(Resources { gpus, ..Resources::default() })))
            });
            return match preparing.await.flatten() {
                Ok((devices, _reservation)) => {
                    run_job(
                        &mailbox,
                        &Site { devices: Some(devices), ..site },
                        (*launch, has_checkpoints),
                        signals,
                    )
                    .await
                }
                Err(reason) => {
                    let ended = Ended::unstarted(JobResult::failure(Cause::Start, reason.to_string()), true);
                    write_outcome(&mailbox, Outcome { ended, was_interrupted: false }).await
                }
            }
            .map_err(Error::Host);
        }
        (Ok(site), NodeTask::Pilot { of, share, protected_paths, is_shortened, may_extend }) => {
            let share = Resources { cpus: cpus.map_or(share.cpus, u64::from), ..share };
            let name = format!(
                "{}.{}.{}",
                &of[..of.floor_char_boundary(100)],
                id.split('.').next().unwrap_or(id),
                node
            );
            match off_thread(move || check_resources(share)).await {
                Ok((devices, _reservation)) => {
                    let site = Site { head_node_paths: protected_paths, devices: Some(devices), ..site };
                    let mut site = as_pilot(site, name, of, share);
                    site.head_node = Some(builds::connect(mailbox.clone()));
                    site.pilots.is_shortened = is_shortened;
                    site.pilots.lifetime = may_extend.then(|| Lifetime::new(site.pilots.life()).into());
                    let (_resources, lifetime) = (site.lock_resources(), site.pilots.lifetime.clone());
                    tokio::select! {
                        ran = run_pilot(&mailbox, site, signals) => ran,
                        never = extension::ask(&mailbox, &node, lifetime) => match never {},
                    }
                }
                Err(lack) => Err(lack.into()),
            }
        }
        (Ok(_), NodeTask::Reach) => reach(&mailbox).await,
        (Ok(_), NodeTask::Trial(share)) => {
            off_thread(move || check_resources(share).map(drop)).await.map_err(Error::Host)
        }
    };
    let exit_message = done.as_ref().err().map(ToString::to_string).unwrap_or_default();
    with_mailbox(&mailbox, move |mailbox| {
        mailbox.write(&format!("{LEFT}.{node}.{}", std::process::id()), exit_message)
    })
    .await
    .ok();
    done
}

/// Checks that this node has the requested memory and GPUs, and returns the batch job's GPUs. This blocks.
fn check_resources(share: Resources) -> io::Result<(Gpus, Reservation)> {
    // Allow for 10% less, since the kernel reserves some of the memory that a batch system counts.
    match host::memory() {
        memory if memory < share.memory - share.memory / 10 => Err(io::Error::other(format!(
            "{LACKING} {} of the {} of memory that it asked for; set memory in the site file",
            format_size(memory),
            format_size(share.memory)
        ))),
        _ => Gpus::of_batch_job(share.gpus).context(|lack| format!("{LACKING} {lack}")),
    }
}

async fn run_job(
    mailbox: &Mailbox,
    site: &Site,
    (launch, has_checkpoints): (Launch, bool),
    mut signals: impl Stream<Item = ()> + Send + Unpin,
) -> io::Result<()> {
    let (site, share) = (site.clone(), Resources { cpus: launch.cpus.rounded_up(), ..Resources::default() });
    let preparing = with_mailbox(mailbox, move |mailbox| {
        let root = mailbox.0.join(STREAMS);
        std::fs::create_dir_all(&root)?;
        // The mailbox is on a shared disk, which is no place for temporary files.
        Ok(Settings { keeps_root: true, ..Settings::new(&site, (root, Path::new("/tmp")), share) })
    });
    let settings = preparing.await?;
    let spawner = Spawner::start(&settings).await?;
    let (epilogue, mut updates) = (launch.epilogue.clone(), spawner.launch(launch));
    let (mut was_interrupted, mut process, mut written) = (false, None, Vec::new());
    let mut ended = loop {
        tokio::select! {
            biased;
            Some(()) = signals.next() => was_interrupted = true,
            update = updates.recv() => match update.ok_or_else(|| io::Error::other("the process that starts jobs was killed"))? {
                Update::Ended(ended) => break *ended,
                Update::Started(first) => {
                    spawner.spill(RUN);
                    process = Some(first);
                }
                _ => {}
            },
            () = sleep(POLL_INTERVAL) => {}
        }
        if was_interrupted || order(mailbox).await.is_some() {
            spawner.stop(RUN);
        }
        // The head node copies no checkpoint while one of its files is open.
        let open = process
            .filter(|_| has_checkpoints)
            .into_iter()
            .flat_map(|process| spawner.being_written(process));
        let now: Vec<u64> = open.map(|file| file.inode).collect();
        if std::mem::replace(&mut written, now.clone()) != now {
            with_mailbox(mailbox, move |mailbox| mailbox.put(WRITING, &now)).await.ok();
        }
    };
    // A batch system signals the job and this process one after the other, so wait briefly for our own signal.
    if ended.result.cause.is_none() && ended.result.status() != Some(0) {
        let wait = if ended.result.status() == Some(128 + libc::SIGTERM) {
            2 * POLL_INTERVAL
        } else {
            POLL_INTERVAL / 10
        };
        was_interrupted |= timeout(wait, signals.next()).await.is_ok();
    }
    was_interrupted |= signals.next().now_or_never().is_some();
    if !was_interrupted && is_preempted().await {
        (ended.result.cause, ended.result.reason) =
            (Some(Cause::Lost), Some("its batch job was pre-empted".into()));
    }
    if let Some(epilogue) = epilogue {
        scripts::run_epilogue(&spawner, *epilogue, &ended.result).await;
    }
    spawner.close().await;
    write_outcome(mailbox, Outcome { ended, was_interrupted }).await
}

async fn is_preempted() -> bool {
    let Ok(id) = std::env::var("SLURM_JOB_ID") else { return false };
    let printed = tool::run(tool::command(&slurm::ask_preemption(&id)), b"", ASKING).await;
    printed.is_ok_and(|printed| slurm::read_preemption(&printed))
}

/// Writes the outcome. A job without one counts as lost, so this retries while the shared disk is full or failing.
async fn write_outcome(mailbox: &Mailbox, outcome: Outcome) -> io::Result<()> {
    let (outcome, began, mut backoff) =
        (Arc::new(outcome), Instant::now(), Backoff::up_to(20 * POLL_INTERVAL));
    loop {
        let outcome = outcome.clone();
        match with_mailbox(mailbox, move |mailbox| mailbox.put(OUTCOME, &*outcome)).await {
            Err(error) if began.elapsed() < OUTCOME_RETRY_TIME && order(mailbox).await.is_none() => {
                tracing::warn!("{error}; trying again");
                sleep(backoff.pause()).await;
            }
            done => return done,
        }
    }
}

fn as_pilot(mut site: Site, name: String, of: String, share: Resources) -> Site {
    (site.name, site.pilot_of, site.work, site.time) =
        (Some(name), Some(of), site.pilots.work.clone(), Some(site.pilots.life()));
    (site.cpus, site.memory) = (share.cpus.try_into().ok(), Some(share.memory));
    site.gpu_memory = Vec::from_iter(site.least_gpu_memory());
    site
}

fn client(mailbox: &Mailbox) -> Result<Client, Error> {
    Ok(Access::from_file(mailbox.0.join(ACCESS)).and_then(Client::new)?)
}

async fn reach(mailbox: &Mailbox) -> Result<(), Error> {
    let asked = client(mailbox)?.missing_files(vec!["0".repeat(64)]).await;
    asked.map(drop).map_err(|error| {
        if error.is_transient() { Error::Site(format!("{error}; {NO_ROUTE}")) } else { error.into() }
    })
}

/// Reports this node's status to the head node and to the pilot's other nodes, through the mailbox.
struct NodeMonitor {
    mailbox: Mailbox,
    status: watch::Receiver<TakerStatus>,
    idle: Duration,
    shown: TakerStatus,
    /// When any node last had a job, and the content of the `busy` file at that time.
    busy: (Instant, Option<String>),
    is_draining: bool,
}

impl NodeMonitor {
    /// Waits for a stop order or the idle timeout. Nodes drain together, since the allocation holds all until the last one exits.
    async fn next_stop(&mut self) -> Stop {
        loop {
            sleep(POLL_INTERVAL.max(self.idle / 30).min(4 * POLL_INTERVAL)).await;
            let (now, before) = (*self.status.borrow(), self.shown);
            let is_busy = now.jobs > 0 || now.taken != before.taken;
            let markers = [
                (JOINED, now.has_joined && !before.has_joined),
                (WORKED, now.taken > 0 && before.taken == 0),
            ];
            let writing = with_mailbox(&self.mailbox, move |mailbox| {
                markers
                    .into_iter()
                    .filter(|(_, is_new)| *is_new)
                    .try_for_each(|(name, _)| mailbox.write(name, ""))?;
                is_busy
                    .then(|| std::fs::write(mailbox.0.join(BUSY), uuid::Uuid::new_v4().to_string()))
                    .transpose()?;
                Ok(mailbox.end_of(BUSY))
            });
            let busy_mark =
                writing.await.inspect(|_| self.shown = now).unwrap_or_else(|_| self.busy.1.clone());
            if is_busy || busy_mark != self.busy.1 || !before.has_joined {
                self.busy = (Instant::now(), busy_mark);
            }
            match order(&self.mailbox).await {
                Some(Stop::Now) => return Stop::Now,
                order
                    if (order.is_some() || self.busy.0.elapsed() >= self.idle)
                        && !std::mem::replace(&mut self.is_draining, true) =>
                {
                    return Stop::Drain;
                }
                _ => {}
            }
        }
    }
}

async fn run_pilot(
    mailbox: &Mailbox,
    site: Site,
    signals: impl Stream<Item = ()> + Send,
) -> Result<(), Error> {
    let (began, patience) = (Instant::now(), JOINING.min(site.pilots.life()).min(2 * site.pilots.idle));
    while let Err(error) = reach(mailbox).await {
        if began.elapsed() > patience || order(mailbox).await.is_some() {
            return Err(error);
        }
        sleep(POLL_INTERVAL).await;
    }
    let site = Site { time: site.time.map(|time| time.saturating_sub(began.elapsed())), ..site };
    let (status, watched) = watch::channel(TakerStatus::default());
    let (idle, busy) = (site.pilots.idle, (Instant::now(), None));
    let monitor = NodeMonitor {
        mailbox: mailbox.clone(),
        status: watched.clone(),
        idle,
        shown: TakerStatus::default(),
        busy,
        is_draining: false,
    };
    let stops = stream::unfold(monitor, async |mut monitor| Some((monitor.next_stop().await, monitor)));
    let ran = run_in_space(
        client(mailbox)?,
        site,
        stream::select(signals.map(|()| Stop::Now), stops).boxed(),
        status,
        None,
    )
    .await;
    if watched.borrow().taken > 0 {
        with_mailbox(mailbox, |mailbox| mailbox.write(WORKED, "")).await.ok();
    }
    ran
}
