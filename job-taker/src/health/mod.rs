//! Watches the machine with sensors, and mends it with the site's remedies. The loops of all its spaces share this.

mod remedies;
mod sensors;

use crate::Site;
use crate::os::tool;
use space_model::spec::Readings;
use space_model::wire::RemedyRun;
use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError};
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

/// What the sensors and remedies ask of the taker's loops.
#[derive(Clone, Default)]
pub struct Condition {
    pub readings: Readings,
    /// Why it takes no jobs.
    pub closed: Option<String>,
    pub must_drain: bool,
    /// The latest runs of remedies.
    pub runs: Vec<RemedyRun>,
}

struct Shared {
    site: Site,
    condition: watch::Sender<Condition>,
    /// Raising the round has all sensors read at once. Each sensor says for which round it has last been read.
    round: watch::Sender<u64>,
    read_for: watch::Sender<BTreeMap<String, u64>>,
}

impl Shared {
    fn new(site: &Site) -> Self {
        let (condition, round, read_for) = Default::default();
        Self { site: site.clone(), condition, round, read_for }
    }

    fn command(&self, words: &[String]) -> tokio::process::Command {
        let mut command = tool::command(words);
        self.site.command_folder.iter().for_each(|folder| _ = command.current_dir(folder));
        command
    }
}

pub struct Health {
    condition: watch::Receiver<Condition>,
    has_begun: watch::Receiver<bool>,
    requests: mpsc::Sender<String>,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

impl Health {
    /// Returns once the remedies' conditions have been looked at, so that no job goes to a machine that they would set aside.
    pub async fn of(site: &Site) -> Arc<Self> {
        let health = {
            let mut known = site.health.lock().unwrap_or_else(PoisonError::into_inner);
            let health = known.upgrade().unwrap_or_else(|| Arc::new(Self::start(site)));
            *known = Arc::downgrade(&health);
            health
        };
        health.has_begun.clone().wait_for(|has_begun| *has_begun).await.ok();
        health
    }

    fn start(site: &Site) -> Self {
        let shared = Arc::new(Shared::new(site));
        let (requests, requested) = mpsc::channel(space_model::limits::REMEDIES);
        let (begin, has_begun) = watch::channel(site.remedies.is_empty());
        let mut tasks = sensors::start(&shared);
        tasks.push(AbortOnDropHandle::new(tokio::spawn(remedies::apply(shared.clone(), begin, requested))));
        Self { condition: shared.condition.subscribe(), has_begun, requests, _tasks: tasks }
    }

    pub fn subscribe(&self) -> watch::Receiver<Condition> {
        self.condition.clone()
    }

    /// A name that the site file lacks is ignored.
    pub fn request(&self, remedy: String) {
        self.requests.try_send(remedy).ok();
    }
}

/// For `job-taker check`: each of the site's own sensors with its reading.
pub async fn try_sensors(site: &Site) -> Vec<(String, Result<f64, String>)> {
    let (shared, mut all) = (Shared::new(site), Vec::new());
    for (name, sensor) in &site.sensors {
        all.push((name.clone(), sensors::ask(&shared, sensor).await));
    }
    all
}
