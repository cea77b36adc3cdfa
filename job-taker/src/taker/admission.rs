//! Keeps the site's [`Admission`] up to date, and asks the site's plug-in.

use crate::Site;
use crate::batch::Cluster;
use crate::os::host;
use crate::os::tool::{self, ToolError};
use crate::site::Admission;
use crate::state::TakerStatus;
use space_model::wire::Demand;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::Instant;

/// The kernel updates the load average at this interval.
const PERIOD: Duration = Duration::from_secs(5);
const PLUGIN_TIME: Duration = Duration::from_secs(30);

/// Runs the plug-in and returns the batches that it prints. The word `all` stands for every batch in the demand.
pub async fn ask_plugin(
    site: &Site,
    cluster: Option<&Cluster>,
    status: TakerStatus,
    demand: &[Demand],
) -> Result<Vec<u64>, ToolError> {
    let (waiting, running) = match cluster {
        Some(cluster) => cluster.client.counts().await,
        None => (0, status.jobs),
    };
    let work = site.work();
    let disk = tokio::task::spawn_blocking(move || host::free_disk(&work)).await.ok().flatten();
    let question = serde_json::json!({
        "load": host::load(), "free_memory": host::free_memory(), "free_disk": disk, "used_cpus": status.cpus,
        "queue": { "waiting": waiting, "running": running }, "work": demand,
    });
    let answer =
        tool::run(tool::command(&site.plugin), format!("{question}\n").as_bytes(), PLUGIN_TIME).await?;
    let mut batches = Vec::new();
    for word in answer.split_whitespace() {
        let named: Vec<u64> = match word.parse::<u64>() {
            Ok(batch) => demand.iter().map(|group| group.batch).filter(|known| *known == batch).collect(),
            Err(_) if word == "all" => demand.iter().map(|group| group.batch).collect(),
            Err(_) => {
                return Err(ToolError::Failed(format!(
                    "it printed {:?}, which is neither a batch's number nor all",
                    space_model::text::excerpt(word)
                )));
            }
        };
        for batch in named {
            batches.extend(Some(batch).filter(|batch| !batches.contains(batch)));
        }
    }
    Ok(batches)
}

/// Keeps `admission` up to date.
pub async fn keep(
    (site, cluster): (Site, Option<Arc<Cluster>>),
    (status, mut demand): (watch::Receiver<TakerStatus>, watch::Receiver<Option<Vec<Demand>>>),
    admission: watch::Sender<Admission>,
) {
    // The load average lags, so the taker's own load, which is subtracted from it, is smoothed in the same way.
    let (mut own, mut measured) = (0.0f64, Instant::now());
    while site.hours.is_some() || site.max_load.is_some() || !site.plugin.is_empty() {
        let (status, asked) = (*status.borrow(), demand.borrow_and_update().clone().unwrap_or_default());
        let kept = (-std::mem::replace(&mut measured, Instant::now()).elapsed().as_secs_f64() / 60.0).exp();
        own = own * kept + status.cpus as f64 * (1.0 - kept);
        let mut now = Admission::measure(&site, own.round() as u64);
        if now.batches.is_some() && !asked.is_empty() {
            match ask_plugin(&site, cluster.as_deref(), status, &asked).await {
                Ok(batches) => now.batches = Some(batches),
                Err(error) => now.failure = Some(format!("its plug-in failed: {error}")),
            }
        }
        admission.send_replace(now);
        tokio::time::timeout(PERIOD, demand.changed()).await.ok();
    }
}
