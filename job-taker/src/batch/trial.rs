//! Submits the largest batch jobs that a site file allows, and finds the setting that causes a refusal.

use super::Cluster;
use super::allocation::Allocation;
use super::mailbox::NodeTask;
use super::scheduler::{BatchError, End, Refusal, Request};
use crate::Error;
use crate::os::account::Account;
use crate::site::Mode;
use space_model::spec::Resources;
use space_model::units::{format_duration, format_size};
use std::sync::Arc;
use std::time::Duration;

/// Submits a batch job that does nothing. Returns None if it starts, or the pending reason if it only waits its turn. A dry run
/// is not enough: Slurm's ignores a partition's time limit and the limits that only hold a job back.
async fn try_one(
    cluster: &Arc<Cluster>,
    account: Option<&Account>,
    request: &Request,
) -> Result<Option<String>, BatchError> {
    let dry = cluster.client.dry_run(request, account).await.and_then(Result::err);
    let allocation = Allocation::new(cluster, None, account);
    let trying = async {
        allocation.folder.create(&[]).await?;
        allocation.submit(request.clone(), (String::new(), NodeTask::Trial(request.share))).await?;
        // A dry run also fails when nodes are only drained, so its error is used only to explain a real refusal.
        let explained = |why: Refusal| match dry {
            Some(BatchError::Refused(dry)) => format!("{why} ({dry})").as_str().into(),
            _ => why,
        };
        let ran = async {
            while allocation.folder.look().await.exit_files().is_empty() {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        };
        let waiting = tokio::select! {
            waited = allocation.ordinary_wait(request) => match waited {
                Ok(reason) => Some(reason),
                Err(End::Unstarted(why)) => return Err(explained(why).into()),
                Err(_) => None,
            },
            why = allocation.held_by_limit() => return Err(why.into()),
            () = ran => None,
        };
        allocation.folder.node_error().await.map_or(Ok(waiting), Err)
    };
    let outcome = trying.await;
    allocation.cancel();
    allocation.discard().await;
    outcome
}

/// Returns a summary of what was tried, or an error with each setting that asks for too much. `node` is what the taker offers.
pub async fn try_sizes(
    cluster: &Arc<Cluster>,
    account: Option<&Account>,
    node: Resources,
) -> Result<String, Error> {
    let site = &cluster.site;
    let (time, time_key, nodes, nodes_key) = match site.mode {
        Some(Mode::Pilot) => {
            let key =
                if site.pilots.max_time.is_some() { "max_time in [pilots]" } else { "time in [pilots]" };
            (Some(site.pilots.longest()), key, cluster.pilot_nodes, "max_nodes in [pilots]")
        }
        _ => (
            site.batch.time,
            "time in [batch]",
            site.batch.max_nodes.map_or(1, |nodes| nodes.get().into()),
            "max_nodes in [batch]",
        ),
    };
    let least = Request::smallest(cluster.options([]));
    let largest = Request { nodes, share: node, time: time.or(least.time), ..least.clone() };
    let with = |share| Request { share, ..least.clone() };
    let parts = [
        (
            largest.time.map(format_duration).unwrap_or_default(),
            time_key,
            Request { time: largest.time, ..least.clone() },
        ),
        (format!("{} cores", node.cpus), "cpus", with(Resources { cpus: node.cpus, ..least.share })),
        (format_size(node.memory), "memory", with(Resources { memory: node.memory, ..least.share })),
        (format!("{} GPUs", node.gpus), "gpus", with(Resources { gpus: node.gpus, ..least.share })),
        (format!("{nodes} nodes"), nodes_key, Request { nodes, ..least.clone() }),
    ];
    let parts: Vec<_> = parts.into_iter().filter(|(.., request)| *request != least).collect();
    let all = parts.iter().map(|(amount, ..)| amount.as_str()).collect::<Vec<_>>().join(", ");
    let mut faults = Vec::new();
    let mut tried = try_one(cluster, account, &largest).await;
    // Also try without memory. Such jobs get the site's default for each core, which may add up to more.
    if matches!(tried, Ok(None)) && node.memory > 0 {
        tried =
            try_one(cluster, account, &Request { share: Resources { memory: 0, ..node }, ..largest }).await;
    }
    if let Err(together) = &tried {
        // A part that only waits is not cleared: Slurm checks some limits only once it has found free nodes.
        let mut suspects = Vec::new();
        for (amount, key, request) in &parts {
            match try_one(cluster, account, request).await {
                Ok(None) => {}
                Ok(Some(_)) => suspects.push(*key),
                Err(why) => faults.push(format!("a batch job with {amount} is refused: {why}; lower {key}")),
            }
        }
        if faults.is_empty() {
            if suspects.is_empty() {
                suspects.extend(parts.iter().map(|(_, key, _)| *key));
            }
            let keys = suspects.join(" or ");
            faults.push(format!("a batch job with {all} together is refused: {together}; lower {keys}"));
        }
    }
    for tag in site.batch.tags.keys() {
        let refusal = try_one(cluster, account, &Request::smallest(cluster.options([tag]))).await.err();
        faults.extend(refusal.map(|why| {
            format!("a batch job for the tag {tag} is refused: {why}; mend tags.{tag} in [batch]")
        }));
    }
    match tried {
        _ if !faults.is_empty() => Err(Error::Batch(faults.join(". Also, "))),
        Ok(Some(reason)) => Ok(format!("a batch job with {all} is accepted, but has not started: {reason}")),
        _ => Ok(format!("a batch job with {all} has run")),
    }
}
