//! Sets a taker's loop up for one space, with what dead takers have left to it.

use super::admission::{self, Terms};
use super::premises::Premises;
use super::sharing::Share;
use super::{MENDING, POLL, Taker, Vitals};
use crate::cluster::{self, BatchJob};
use crate::ledger::Ledger;
use crate::machine::disk::off_thread;
use crate::{Error, Site};
use futures_util::Stream;
use futures_util::stream::{FuturesOrdered, FuturesUnordered};
use space_client::{Backoff, Client};
use space_model::units;
use space_model::wire::{Finished, Stop};
use std::collections::{HashMap, HashSet};
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

pub async fn run_among(
    client: Client,
    site: Site,
    stops: impl Stream<Item = Stop>,
    vitals: watch::Sender<Vitals>,
    share: Option<Share>,
) -> Result<(), Error> {
    let premises = Box::pin(Premises::open(client, site)).await.map_err(Error::Site)?;
    let route = premises.route().map_err(Error::Site)?;
    let Premises { name, incarnation, gpus, workshop, cluster, relay: _relay, home: _home } = premises;
    let (spool, left_by, offer) = (workshop.spool.clone(), cluster.clone(), workshop.policy.offer.clone());
    let inherit = move || {
        // This comes first, so that a refusal leaves the spools where they are.
        let allocations = left_by.map(|cluster| cluster.inherit()).transpose()?.unwrap_or_default();
        Ok((spool.inherit(), allocations))
    };
    let (legacy, (batch_jobs, pilots)) = off_thread(inherit).await.map_err(Error::Site)?;
    let (cpus, memory) = (offer.resources.cpus, units::format_size(offer.resources.memory));
    tracing::info!(
        name,
        cpus,
        memory,
        gpus = offer.resources.gpus,
        spooled = legacy.results.len(),
        "started"
    );
    vitals.send_modify(|vitals| vitals.offered_cpus = cpus);
    let (starts, started) = mpsc::unbounded_channel();
    let (demand, terms) = (watch::Sender::default(), watch::Sender::new(Terms::measure(&workshop.site, 0)));
    let news =
        cluster::News { demand: demand.subscribe(), terms: terms.subscribe(), vitals: vitals.subscribe() };
    let admitting = admission::keep(
        (workshop.site.clone(), cluster.clone()),
        (vitals.subscribe(), demand.subscribe()),
        terms.clone(),
    );
    let _admitting = AbortOnDropHandle::new(tokio::spawn(admitting));
    let pilots = cluster.as_ref().filter(|_| offer.has_pilots() || !pilots.is_empty()).map(|cluster| {
        let fleet = cluster::Fleet::new(cluster.clone(), &workshop, route, pilots);
        AbortOnDropHandle::new(tokio::spawn(fleet.manage(news)))
    });
    let mut taker = Taker {
        ledger: Ledger::new(name, incarnation, offer, gpus),
        share,
        notice: cluster
            .as_ref()
            .map_or_else(|| watch::channel(None).1, |cluster| cluster.desk.notice.subscribe()),
        pending: cluster
            .as_ref()
            .map_or_else(|| watch::channel(Vec::new()).1, |cluster| cluster.desk.pending.subscribe()),
        starts_expected: cluster
            .as_ref()
            .map_or_else(|| watch::channel(Vec::new()).1, |cluster| cluster.starts.clone()),
        cluster,
        pilots,
        vitals,
        terms: terms.subscribe(),
        demand,
        order: None,
        began: Instant::now(),
        leaves: workshop.site.time,
        workshop,
        retired: Vec::new(),
        mending: Backoff::up_to(MENDING),
        runs: 0,
        tasks: FuturesUnordered::new(),
        controls: HashMap::new(),
        movable: HashSet::new(),
        uploading: HashSet::new(),
        starts,
        exchanges: FuturesOrdered::new(),
        lease: 3 * POLL,
        outage: None,
        last_error: String::new(),
        joined: false,
        closed_ways: 0,
        shut_out: None,
    };
    taker.note_terms();
    taker.ledger.predecessors = legacy.incarnations;
    for left in batch_jobs {
        let (assignment, batch) = BatchJob::adopt(left, &taker.workshop.policy);
        if legacy.results.iter().any(|(finished, _)| finished.lease == assignment.lease) {
            batch.discard().await;
        } else {
            tracing::info!(job = assignment.id, "adopting its batch job");
            let start = taker.ledger.adopt(assignment);
            taker.start(start, Some(batch));
        }
    }
    for (Finished { lease, result }, has_files) in legacy.results {
        taker.ledger.inherit(lease.clone());
        if has_files {
            taker.upload(lease, result)
        } else {
            taker.ledger.note_end(lease, Some(result), true, Duration::ZERO)
        }
    }
    let ended = taker.work(stops, started).await;
    taker.leave().await;
    ended
}
