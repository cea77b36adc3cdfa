//! A taker's cluster: what its nodes have, and the batch jobs that the taker has there.

use super::client::BatchClient;
use super::folder::{BatchFolder, Purpose, RECORD};
use super::mailbox::Mailbox;
use super::plan::Size;
use super::scheduler::{self, BatchError, Request};
use super::tuner::Tuner;
use super::{Starts, forecast};
use crate::Error;
use crate::error::Context;
use crate::os::disk::remove_tree;
use crate::os::{account, tool};
use crate::site::{Mode, Site};
use crate::staging::Staged;
use crate::stored::fingerprint;
use crate::stored::site_folder::SiteFolder;
use space_client::Stop;
use space_model::spec::{Offer, Queue, Resources, Tuned};
use space_model::wire::Assignment;
use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

/// How long an immediate stop waits for batch jobs to exit by themselves, and then for their cancellation.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);
const CLOSING: Duration = Duration::from_secs(30);
/// The keys of the site file that apply only to the head node.
const HEAD_NODE_KEYS: [&str; 17] = [
    "name",
    "backend",
    "mode",
    "batch",
    "commands",
    "relay_listen",
    "relay_host",
    "metrics_file",
    "log_format",
    "accounts",
    "work",
    "spool",
    "time",
    "cpus",
    "memory",
    "gpus",
    "launcher",
];

/// A job whose batch job was submitted by an earlier taker. The string is the batch job's name.
pub struct AdoptableJob(pub Arc<Cluster>, pub String, pub Box<Assignment>, pub Staged, pub Option<Tuned>);
type Recovered = (Vec<AdoptableJob>, Vec<(String, Size)>);

pub struct Cluster {
    pub client: Arc<BatchClient>,
    /// A warning that says why the nodes' resources could not be detected.
    pub survey_warning: Option<String>,
    pub starts: watch::Receiver<Starts>,
    pub(super) site: Site,
    pub(super) name: String,
    /// Holds a folder for each allocation. The compute nodes must see it.
    pub(super) folder: PathBuf,
    pub(super) program: PathBuf,
    /// The most nodes that a pilot can use.
    pub(super) pilot_nodes: u64,
    pub(super) tuner: Tuner,
    folders: Mutex<HashMap<String, Arc<BatchFolder>>>,
    _serving: AbortOnDropHandle<()>,
    _forecasting: AbortOnDropHandle<()>,
}

/// The most common node size, and the number of nodes with at least as many cores.
fn usual(nodes: &[Resources]) -> Option<(Resources, u64)> {
    let mut counts = HashMap::<Resources, u64>::new();
    nodes.iter().filter(|node| node.cpus > 0).for_each(|node| *counts.entry(*node).or_default() += 1);
    let (usual, _) = counts.into_iter().max_by_key(|(node, count)| (*count, *node))?;
    Some((usual, nodes.iter().filter(|node| node.cpus >= usual.cpus).count() as u64))
}

fn own_program() -> io::Result<PathBuf> {
    let program = std::env::current_exe()
        .context(|error| format!("name job-taker's path as program in [batch]: {error}"))?;
    Ok(if program.ends_with("space") { program.with_file_name("job-taker") } else { program })
}

impl Cluster {
    /// Connects to the batch system, and changes `offer` to describe the compute nodes in place of this machine.
    pub async fn open(
        site: &Site,
        name: &str,
        site_folder: &SiteFolder,
        offer: &mut Offer,
    ) -> Result<Arc<Self>, Error> {
        let (scheduler, batch) = (scheduler::of(site)?, &site.batch);
        site.pilots.check().map_err(Error::site)?;
        let probe = Request::smallest(Vec::new());
        let program = scheduler.submit(&probe).swap_remove(0);
        if tool::find(&program).is_none() {
            return Err(Error::Site(format!(
                "{program} is not found; start the taker on the cluster's head node, with the batch system's commands on PATH"
            )));
        }

        let accounts = match &site.accounts {
            Some(accounts) => accounts.values().cloned().collect::<Vec<_>>().join(","),
            None => {
                account::own_name().ok_or_else(|| io::Error::other("this account has no name; set USER"))?
            }
        };
        let spreads = scheduler.each_node("", &probe).is_some();
        let prefix = format!("j{:06x}", fingerprint(&site_folder.folder.to_string_lossy()) >> 8 & 0xff_ffff);
        let client = Arc::new(BatchClient::new(scheduler, batch.clone(), prefix, accounts));
        let (site, mut longest) = (&mut site.clone(), None);
        let surveyed = match &client.scheduler.survey()[..] {
            commands @ [first, ..] => client.call_all(commands).await.and_then(|printed| {
                longest = client.scheduler.read_longest(&printed);
                usual(&client.scheduler.read_survey(&printed))
                    .ok_or_else(|| BatchError::Failed(format!("{} lists no node in the queue", first[0])))
            }),
            [] => Err(BatchError::Failed("[commands] cannot say".into())),
        };
        longest.into_iter().for_each(|longest| site.pilots.keep_within(longest));
        let survey_warning = surveyed.as_ref().err().filter(|_| site.cpus.is_none());
        let survey_warning = survey_warning.map(|why| format!("the nodes are taken to be like this machine, since {why}; set cpus and memory in the site file"));
        survey_warning.iter().for_each(|survey_warning| tracing::warn!("{survey_warning}"));
        let (node, nodes) = surveyed.unwrap_or((offer.resources, 1));
        offer.resources = Resources {
            cpus: site.cpus.map_or(node.cpus, u64::from),
            memory: site
                .memory
                .or(Some(node.memory).filter(|memory| *memory > 0))
                .unwrap_or(offer.resources.memory),
            gpus: site.gpus.as_ref().map_or(node.gpus, |gpus| gpus.len() as u64),
        };
        let cards = offer.resources.gpus.min(space_model::limits::GPUS_PER_NODE) as usize;
        offer.gpu_memory = site.least_gpu_memory().map(|bytes| vec![bytes; cards]).unwrap_or_default();
        offer.nodes *= batch.max_nodes.map_or(if spreads { nodes } else { 1 }, |nodes| nodes.get().into());
        offer.tags.extend(batch.tags.keys().cloned());
        let mut queue = Queue::default();
        (queue.jobs, queue.waiting) = (batch.max_jobs.get().into(), batch.max_queued.get().into());
        queue.patience_seconds = batch.patience.as_secs_f64();
        queue.pilot_seconds =
            (site.mode == Some(Mode::Pilot)).then(|| site.pilots.longest_job().as_secs_f64());
        let in_pilots = u64::from(site.pilots.max_count.get()) * u64::from(site.pilots.max_nodes.get());
        queue.cpus =
            offer.resources.cpus.saturating_mul(queue.pilot_seconds.map_or(nodes, |_| in_pilots.min(nodes)));
        (offer.queue, offer.prefetch) = (Some(queue), false);
        if site.pilots.max_nodes.get() > 1 && !spreads {
            return Err(Error::site(
                "pilots on several nodes need multi_node_environment in [batch] for Grid Engine, or each_node in [commands]",
            ));
        }
        let (forecasts, starts) = watch::channel(Starts::new());
        let forecasting = forecast::keep(client.clone(), site.clone(), offer.resources.cpus, forecasts);
        Ok(Arc::new(Self {
            _forecasting: AbortOnDropHandle::new(tokio::spawn(forecasting)),
            starts,
            _serving: AbortOnDropHandle::new(tokio::spawn(client.clone().serve())),
            client,
            survey_warning,
            site: site.clone(),
            name: name.into(),
            folder: site_folder.folder.clone(),
            program: batch.program.clone().map_or_else(own_program, Ok)?,
            pilot_nodes: site.pilots.max_nodes.get().into(),
            tuner: Tuner::default(),
            folders: Mutex::default(),
        }))
    }

    fn folders(&self) -> MutexGuard<'_, HashMap<String, Arc<BatchFolder>>> {
        self.folders.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn register(&self, folder: &Arc<BatchFolder>) {
        self.client.follow(&folder.name, None);
        self.folders().insert(folder.name.clone(), folder.clone());
    }

    /// Stops tracking a batch job and removes its folder. If the batch job still exists, it finds no mailbox and exits, and is
    /// cancelled too.
    pub(super) async fn discard(&self, folder: &Arc<BatchFolder>) {
        self.folders().remove(&folder.name);
        self.client.forget(&folder.name);
        folder.remove().await;
    }

    /// The site's options for a batch job whose jobs have these tags.
    pub(super) fn options<'a>(&self, tags: impl IntoIterator<Item = &'a String>) -> Vec<String> {
        let batch = &self.site.batch;
        batch
            .options
            .iter()
            .chain(tags.into_iter().filter_map(|tag| batch.tags.get(tag)).flatten())
            .cloned()
            .collect()
    }

    /// The site file for a compute node: without the head node's keys, and with the overrides from the command line.
    pub(super) fn nodes_site(&self) -> toml::Table {
        let mut table: toml::Table = self.site.text.parse().unwrap_or_default();
        HEAD_NODE_KEYS.iter().for_each(|key| _ = table.remove(*key));
        if let Some(pilots) = table.get_mut("pilots").and_then(toml::Value::as_table_mut) {
            pilots.retain(|key, _| !["min_time", "max_time"].contains(&key));
        }
        table.insert("keep_failed".into(), self.site.keep_failed.into());
        table.extend(self.site.max_output.map(|bytes| ("max_output".into(), format!("{bytes}B").into())));
        for (name, service) in &self.site.services {
            let command = table.get_mut("services").and_then(|all| all.get_mut(name)?.get_mut("command"));
            command.into_iter().for_each(|command| *command = service.command.clone().into());
        }
        table
    }

    /// Finds the batch jobs that an earlier taker has left, so that they can be adopted. This blocks.
    pub fn inherit(self: Arc<Self>) -> io::Result<Recovered> {
        let (mut recovered, mut over) = (Recovered::default(), Vec::new());
        let entries = std::fs::read_dir(&self.folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let entries =
            entries.context(|error| format!("{} cannot be read: {error}", self.folder.display()))?;
        let names = entries.iter().filter_map(|entry| entry.file_name().into_string().ok());
        for name in names.filter(|name| name.starts_with(&self.client.prefix)) {
            let folder = self.folder.join(&name);
            match Mailbox(folder.clone()).get_up_to(RECORD, u64::MAX) {
                Ok(Purpose::Job(job, staged, tuned)) => {
                    recovered.0.push(AdoptableJob(self.clone(), name, job, staged, tuned))
                }
                Ok(Purpose::Pilot(size)) => recovered.1.push((name, size)),
                // Without a record, the batch job was never submitted or has finished.
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => over.push(folder),
                Err(error) => {
                    return Err(io::Error::other(format!(
                        "{} cannot be adopted: {error}; use the version that wrote it, or remove it to cancel its batch job",
                        folder.display()
                    )));
                }
            }
        }
        over.iter().for_each(|folder| _ = remove_tree(folder));
        self.client
            .take_over(recovered.0.iter().map(|job| &job.1).chain(recovered.1.iter().map(|(name, _)| name)));
        Ok(recovered)
    }

    /// Stops all of this taker's batch jobs and waits for them to end, so that no job runs twice at once.
    pub async fn close(&self) {
        let (all, began) = (self.folders().values().cloned().collect::<Vec<_>>(), Instant::now());
        let mut any_runs = false;
        for folder in &all {
            any_runs |= !folder.withdraw().await;
            folder.order(Stop::Now).await;
        }
        let ending = async {
            while self.client.has_submitted() {
                let listing = self.client.query().await;
                let ids = listing.as_ref().map(|listing| {
                    self.client.ours(listing).map(|entry| entry.id.clone()).collect::<Vec<_>>()
                });
                match ids {
                    Ok(ids) if ids.is_empty() => break,
                    Ok(ids) if !any_runs || began.elapsed() > STOP_TIMEOUT => {
                        self.client.cancel_now(ids).await
                    }
                    _ => {}
                }
                tokio::time::sleep((began.elapsed() / 2).max(Duration::from_millis(500))).await;
            }
        };
        if tokio::time::timeout(CLOSING + self.site.grace(), ending).await.is_err() {
            tracing::warn!(
                "batch jobs whose names start with {} may be left; they start nothing more",
                self.client.prefix
            );
        }
        for folder in all {
            self.discard(&folder).await;
        }
    }
}
