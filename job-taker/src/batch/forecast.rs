//! Asks the batch system when a new job would start, so that the space can give jobs to the site that starts them first.

use super::client::BatchClient;
use super::scheduler::{BatchError, Request};
use crate::site::{Forecast, Mode, Site};
use space_model::spec::Resources;
use space_model::units::parse_duration;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::Instant;

/// The poll intervals between two forecasts. A forecast costs the batch scheduler more than a status query.
const POLLS: u32 = 6;

/// Pairs of a core count and the time when a job of up to that size would start. Empty while that is unknown.
pub type Starts = Vec<(u64, Instant)>;

async fn wait(client: &BatchClient, site: &Site, cpus: u64) -> Result<Option<Duration>, BatchError> {
    let request = Request {
        name: "forecast".into(),
        nodes: 1,
        share: Resources { cpus, ..Resources::default() },
        time: if site.mode == Some(Mode::Pilot) { Some(site.pilots.time) } else { site.batch.time },
        options: site.batch.options.clone(),
        ..Request::default()
    };
    match (&site.batch.forecast, client.scheduler.dry_run(&request)) {
        (Forecast::Command(command), _) => {
            let words: Vec<_> =
                command.iter().map(|word| word.replace("{cpus}", &cpus.to_string())).collect();
            parse_duration(&client.call(&words).await?).map(Some).map_err(|error| BatchError::Failed(error.0))
        }
        (Forecast::Own(true), Some(command)) => {
            let printed = client.call(&command).await?;
            let unreadable =
                || format!("the batch system printed {:?}", space_model::text::excerpt(&printed));
            let start =
                client.scheduler.read_forecast(&printed).ok_or_else(|| BatchError::Failed(unreadable()))?;
            Ok(Some(start.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default()))
        }
        _ => Ok(None),
    }
}

/// Gets forecasts for a one-core job and for a whole node.
async fn ask(client: &BatchClient, site: &Site, node: u64) -> Result<Starts, BatchError> {
    let mut starts = Starts::new();
    for cpus in [1].into_iter().chain((node > 1).then_some(node)) {
        starts.extend(wait(client, site, cpus).await?.map(|wait| (cpus, Instant::now() + wait)));
    }
    Ok(starts)
}

/// Keeps the forecast current, if the site wants one.
pub async fn keep(client: Arc<BatchClient>, site: Site, node: u64, starts: watch::Sender<Starts>) {
    if matches!(site.batch.forecast, Forecast::Own(false)) {
        return;
    }
    let mut failure = None;
    loop {
        let answer = ask(&client, &site, node).await.map_err(|error| error.to_string());
        starts.send_replace(answer.clone().unwrap_or_default());
        if let Some(error) = answer.as_ref().err().filter(|error| Some(*error) != failure.as_ref()) {
            tracing::warn!("the site tells no expected start, since its forecast failed: {error}");
        }
        failure = answer.err();
        tokio::time::sleep(site.batch.poll * POLLS).await;
    }
}
