//! Starts a loop for each of the taker's spaces, after recovering the results and batch jobs of dead takers.

use super::metrics::Metrics;
use super::setup::TakerSetup;
use super::sharing::{Share, SharedResources};
use super::{MAX_REOPEN_PAUSE, POLL, Taker, admission};
use crate::batch::{self, BatchJob, Cluster};
use crate::executor::Backend;
use crate::os::disk::off_thread;
use crate::site::Admission;
use crate::state::{TakerCore, TakerStatus};
use crate::{Error, Site};
use futures_util::future::BoxFuture;
use futures_util::future::OptionFuture;
use futures_util::stream::BoxStream;
use futures_util::stream::{FuturesOrdered, FuturesUnordered};
use futures_util::{Stream, StreamExt};
use space_client::{Backoff, Client};
use space_model::units;
use space_model::wire::{Finished, Stop};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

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
    let (shared, order, is_shared) =
        (watch::Sender::<SharedResources>::default(), watch::Sender::new(None), clients.len() > 1);
    let stop = |stop: Stop| order.send_modify(|order| *order = Some(stop).max(*order));
    let status: Vec<_> = clients.iter().map(|_| watch::Sender::default()).collect();
    let spaces = clients
        .iter()
        .zip(&status)
        .map(|(client, status)| (client.access().space_name().into(), status.subscribe()));
    let metrics =
        site.metrics_file.clone().map(|file| Metrics { file, taker: site.name(), spaces: spaces.collect() });
    OptionFuture::from(metrics.as_ref().map(Metrics::write)).await.transpose()?;
    let loops = clients.into_iter().zip(status).enumerate().map(|(number, (client, status))| {
        let share = is_shared.then(|| Share::new(number, &shared));
        let stops = futures_util::stream::unfold(order.subscribe(), async |mut order| {
            order.changed().await.ok()?;
            let stop = (*order.borrow())?;
            Some((stop, order))
        });
        // Each space has leases of its own.
        let site = Site { leases: Default::default(), ..site.clone() };
        let running = run_in_space(client, site, stops.boxed(), status, share);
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

/// Runs the loop for one space. It is boxed, since each crate that awaits an `async fn` compiles all its code again.
pub fn run_in_space<'a>(
    client: Client,
    site: Site,
    stops: BoxStream<'a, Stop>,
    status: watch::Sender<TakerStatus>,
    share: Option<Share>,
) -> BoxFuture<'a, Result<(), Error>> {
    Box::pin(set_up_and_work(client, site, stops, status, share))
}

async fn set_up_and_work(
    client: Client,
    site: Site,
    stops: impl Stream<Item = Stop>,
    status: watch::Sender<TakerStatus>,
    share: Option<Share>,
) -> Result<(), Error> {
    let setup = Box::pin(TakerSetup::open(client, site)).await?;
    let route = setup.route()?;
    let TakerSetup {
        name,
        incarnation,
        gpus,
        context,
        cluster,
        relay: _relay,
        site_folder: _site_folder,
        claim: _claim,
    } = setup;
    let (spool, adopter, offer) = (context.spool.clone(), cluster.clone(), context.policy.offer.clone());
    let inherit = move || {
        // Adopt the batch jobs first, so that an error leaves the spools untouched.
        let allocations = adopter.map(|cluster| cluster.inherit()).transpose()?.unwrap_or_default();
        Ok((spool.inherit(), allocations))
    };
    let (recovered, (batch_jobs, pilots)) = off_thread(inherit).await?;
    let (cpus, memory) = (offer.resources.cpus, units::format_size(offer.resources.memory));
    tracing::info!(
        name,
        cpus,
        memory,
        gpus = offer.resources.gpus,
        spooled = recovered.results.len(),
        "started"
    );
    status.send_modify(|status| status.offered_cpus = cpus);
    let (starts, started) = mpsc::unbounded_channel();
    let (demand, admission) =
        (watch::Sender::default(), watch::Sender::new(Admission::measure(&context.site, 0)));
    let fleet_inputs = batch::FleetInputs {
        demand: demand.subscribe(),
        admission: admission.subscribe(),
        status: status.subscribe(),
    };
    let admitting = admission::keep(
        (context.site.clone(), cluster.clone()),
        (status.subscribe(), demand.subscribe()),
        admission.clone(),
    );
    let _admitting = AbortOnDropHandle::new(tokio::spawn(admitting));
    let pilots = cluster.as_ref().filter(|_| offer.has_pilots() || !pilots.is_empty()).map(|cluster| {
        let fleet = batch::Fleet::new(cluster.clone(), &context, route, pilots);
        AbortOnDropHandle::new(tokio::spawn(fleet.manage(fleet_inputs)))
    });
    let (notice, pending, starts_expected) = match cluster.as_deref() {
        Some(Cluster { client, starts, .. }) => {
            (client.notice.subscribe(), client.pending.subscribe(), starts.clone())
        }
        None => (watch::channel(None).1, watch::channel(Vec::new()).1, watch::channel(Vec::new()).1),
    };
    let health = crate::health::Health::of(&context.site).await;
    let disk = super::disk::DiskWatch::start(context.root.clone()).await;
    let mut taker = Taker {
        condition: health.subscribe(),
        health,
        disk,
        core: TakerCore::new(name, incarnation, offer, gpus),
        share,
        notice,
        pending,
        starts_expected,
        cluster,
        pilots,
        status,
        admission: admission.subscribe(),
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
        store: Default::default(),
        starts,
        exchanges: FuturesOrdered::new(),
        lease: 3 * POLL,
        outage: None,
        last_error: String::new(),
        joined: false,
        network_failures: 0,
        token_refused_since: None,
    };
    taker.update_condition();
    taker.core.predecessors = recovered.incarnations;
    for left in batch_jobs {
        let (assignment, batch) = BatchJob::adopt(left, &taker.context.policy);
        if recovered.results.iter().any(|(finished, _)| finished.lease == assignment.lease) {
            batch.discard().await;
        } else {
            tracing::info!(job = assignment.id, "adopting its batch job");
            let start = taker.core.adopt(assignment);
            taker.start(start, Arc::new(batch));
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
