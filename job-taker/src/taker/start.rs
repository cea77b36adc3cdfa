//! Starts the taker's loop for one space, after recovering the results and batch jobs of dead takers.

use super::admission::{self, Admission};
use super::setup::TakerSetup;
use super::sharing::Share;
use super::{MAX_REOPEN_PAUSE, POLL, Taker, TakerStatus};
use crate::cluster::{self, BatchJob};
use crate::host::disk::off_thread;
use crate::state::TakerCore;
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
    taker_status: watch::Sender<TakerStatus>,
    share: Option<Share>,
) -> Result<(), Error> {
    let setup = Box::pin(TakerSetup::open(client, site)).await.map_err(Error::Site)?;
    let route = setup.route().map_err(Error::Site)?;
    let TakerSetup { name, incarnation, gpus, context, cluster, relay: _relay, home: _home } = setup;
    let (spool, left_by, offer) = (context.spool.clone(), cluster.clone(), context.policy.offer.clone());
    let inherit = move || {
        // Adopt the batch jobs first, so that an error leaves the spools untouched.
        let allocations = left_by.map(|cluster| cluster.inherit()).transpose()?.unwrap_or_default();
        Ok((spool.inherit(), allocations))
    };
    let (recovered, (batch_jobs, pilots)) = off_thread(inherit).await.map_err(Error::Site)?;
    let (cpus, memory) = (offer.resources.cpus, units::format_size(offer.resources.memory));
    tracing::info!(
        name,
        cpus,
        memory,
        gpus = offer.resources.gpus,
        spooled = recovered.results.len(),
        "started"
    );
    taker_status.send_modify(|taker_status| taker_status.offered_cpus = cpus);
    let (starts, started) = mpsc::unbounded_channel();
    let (demand, admission_state) =
        (watch::Sender::default(), watch::Sender::new(Admission::measure(&context.site, 0)));
    let news = cluster::FleetInputs {
        demand: demand.subscribe(),
        admission_state: admission_state.subscribe(),
        taker_status: taker_status.subscribe(),
    };
    let admitting = admission::keep(
        (context.site.clone(), cluster.clone()),
        (taker_status.subscribe(), demand.subscribe()),
        admission_state.clone(),
    );
    let _admitting = AbortOnDropHandle::new(tokio::spawn(admitting));
    let pilots = cluster.as_ref().filter(|_| offer.has_pilots() || !pilots.is_empty()).map(|cluster| {
        let fleet = cluster::Fleet::new(cluster.clone(), &context, route, pilots);
        AbortOnDropHandle::new(tokio::spawn(fleet.manage(news)))
    });
    let mut taker = Taker {
        core: TakerCore::new(name, incarnation, offer, gpus),
        share,
        notice: cluster
            .as_ref()
            .map_or_else(|| watch::channel(None).1, |cluster| cluster.batch_client.notice.subscribe()),
        pending: cluster
            .as_ref()
            .map_or_else(|| watch::channel(Vec::new()).1, |cluster| cluster.batch_client.pending.subscribe()),
        starts_expected: cluster
            .as_ref()
            .map_or_else(|| watch::channel(Vec::new()).1, |cluster| cluster.starts.clone()),
        cluster,
        pilots,
        taker_status,
        admission_state: admission_state.subscribe(),
        demand,
        order: None,
        began: Instant::now(),
        leaves: context.site.time,
        context,
        retired: Vec::new(),
        reopen_backoff: Backoff::up_to(MAX_REOPEN_PAUSE),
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
        network_failures: 0,
        token_refused_since: None,
    };
    taker.update_admission();
    taker.core.predecessors = recovered.incarnations;
    for left in batch_jobs {
        let (assignment, batch) = BatchJob::adopt(left, &taker.context.policy);
        if recovered.results.iter().any(|(finished, _)| finished.lease == assignment.lease) {
            batch.discard().await;
        } else {
            tracing::info!(job = assignment.id, "adopting its batch job");
            let start = taker.core.adopt(assignment);
            taker.start(start, Some(batch));
        }
    }
    for (Finished { lease, result }, has_files) in recovered.results {
        taker.core.inherit(lease.clone());
        if has_files {
            taker.upload(lease, result)
        } else {
            taker.core.note_end(lease, Some(result), true, Duration::ZERO)
        }
    }
    let ended = taker.work(stops, started).await;
    taker.leave().await;
    ended
}
