//! Shares one machine's cores, memory and GPUs among several spaces. Each space has its own taker loop, and the loops take turns
//! when the machine is full.

use super::metrics::Metrics;
use super::run_among;
use crate::state::Portion;
use crate::{Error, Site};
use futures_util::future::OptionFuture;
use futures_util::{Stream, StreamExt};
use space_client::{Client, Stop};
use space_model::spec::Resources;
use std::collections::BTreeMap;
use tokio::sync::watch;

#[derive(Default, Clone, PartialEq)]
struct SharedResources {
    used: BTreeMap<usize, Portion>,
    /// The loops that wait for room, in order, and what each waits for.
    line: Vec<(usize, Resources)>,
}

/// One loop's handle to the shared resources. All loops run on one task, so nothing changes between a read and an update.
pub struct Share {
    number: usize,
    shared_resources: watch::Sender<SharedResources>,
    news: watch::Receiver<SharedResources>,
}

impl Share {
    /// The resources that the other loops use, plus those reserved for the loops ahead of this one in the queue.
    pub fn elsewhere(&self) -> Portion {
        let (shared_resources, mut all) = (self.shared_resources.borrow(), Portion::default());
        for (_, used) in shared_resources.used.iter().filter(|(number, _)| **number != self.number) {
            all.resources = all.resources.plus(used.resources);
            all.gpus.extend(used.gpus.iter().cloned());
        }
        let ahead = shared_resources.line.iter().take_while(|(number, _)| *number != self.number);
        Portion { resources: ahead.fold(all.resources, |all, (_, wanted)| all.plus(*wanted)), ..all }
    }

    /// Publishes what this loop uses and wants. A loop that has started a job goes to the back of the queue.
    pub fn note(&mut self, used: Portion, wanted: Option<Resources>, has_started: bool) {
        self.shared_resources.send_if_modified(|shared_resources| {
            let before = shared_resources.clone();
            shared_resources.used.insert(self.number, used);
            shared_resources
                .line
                .retain(|(number, _)| *number != self.number || wanted.is_some() && !has_started);
            match shared_resources.line.iter_mut().find(|(number, _)| *number == self.number).zip(wanted) {
                Some((place, wanted)) => place.1 = wanted,
                None => shared_resources.line.extend(wanted.map(|wanted| (self.number, wanted))),
            }
            *shared_resources != before
        });
        self.news.mark_unchanged();
    }

    pub async fn change(&mut self) {
        self.news.changed().await.ok();
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.note(Portion::default(), None, false);
    }
}

/// Takes and runs jobs until it is stopped. It outlasts any outage of the server.
pub async fn run(client: Client, site: Site, stops: impl Stream<Item = Stop>) -> Result<(), Error> {
    run_in_spaces(vec![client], site, stops).await
}

/// Like [`run`], for the spaces of several clients. If one cannot go on, the others drain.
pub async fn run_in_spaces(
    clients: Vec<Client>,
    site: Site,
    stops: impl Stream<Item = Stop>,
) -> Result<(), Error> {
    if clients.len() > 1 && (site.uses_batch_system() || site.relay_listen.is_some()) {
        return Err(Error::Site(
            "a taker that relays or uses a batch system serves one space; start one for each".into(),
        ));
    }
    let (shared_resources, order, is_shared) =
        (watch::Sender::<SharedResources>::default(), watch::Sender::new(None), clients.len() > 1);
    let stop = |stop: Stop| order.send_modify(|order| *order = Some(stop).max(*order));
    let taker_status: Vec<_> = clients.iter().map(|_| watch::Sender::default()).collect();
    let spaces = clients
        .iter()
        .zip(&taker_status)
        .map(|(client, taker_status)| (client.access().space_name().into(), taker_status.subscribe()));
    let metrics = site.metrics_file.clone().map(|file| Metrics {
        file,
        taker: site.name.clone().unwrap_or_else(crate::host::detect::host),
        spaces: spaces.collect(),
    });
    OptionFuture::from(metrics.as_ref().map(Metrics::write)).await.transpose().map_err(Error::Site)?;
    let loops = clients.into_iter().zip(taker_status).enumerate().map(|(number, (client, taker_status))| {
        let share = is_shared.then(|| Share {
            number,
            shared_resources: shared_resources.clone(),
            news: shared_resources.subscribe(),
        });
        let stops = futures_util::stream::unfold(order.subscribe(), async |mut order| {
            order.changed().await.ok()?;
            let stop = (*order.borrow())?;
            Some((stop, order))
        });
        let running = run_among(client, site.clone(), stops, taker_status, share);
        async { running.await.inspect_err(|_| stop(Stop::Drain)) }
    });
    let running = futures_util::future::join_all(loops);
    let listening = stops.map(stop).chain(futures_util::stream::pending()).count();
    tokio::select! {
        ended = running => ended.into_iter().collect(),
        _ = listening => Ok(()),
        Some(()) = OptionFuture::from(metrics.as_ref().map(Metrics::keep)) => Ok(()),
    }
}
