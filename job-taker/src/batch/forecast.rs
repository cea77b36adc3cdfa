//! Asks the batch system when a new job would start, so that the space can give jobs to the site that starts them first.

use super::client::BatchClient;
use super::scheduler::{BatchError, Request};
use crate::os::account::Account;
use crate::site::{Forecast, Mode, Site};
use space_model::spec::Resources;
use space_model::units::parse_duration;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::Instant;

/// The poll intervals between two forecasts. A forecast costs the batch scheduler more than a status query.
const POLLS: u32 = 6;
/// What a site's command is told for a request without a time limit.
const NO_LIMIT: Duration = Duration::from_secs(86_400);

/// Pairs of a core count and the time when a job of up to that size would start. Empty while that is unknown.
pub type Starts = Vec<(u64, Instant)>;

/// How long this request would wait, by the site's command or else by the batch system's dry run. None if there is neither.
pub async fn wait(
    client: &BatchClient,
    site: &Site,
    request: &Request,
    account: Option<&Account>,
) -> Result<Option<Duration>, BatchError> {
    if let Forecast::Command(command) = &site.batch.forecast {
        let values = [
            ("cpus", request.share.cpus.saturating_mul(request.nodes)),
            ("nodes", request.nodes),
            ("seconds", request.time.unwrap_or(NO_LIMIT).as_secs()),
        ];
        let fill = |word: &String| {
            values.iter().fold(word.clone(), |word, (name, value)| {
                word.replace(&format!("{{{name}}}"), &value.to_string())
            })
        };
        let printed = client.call(&command.iter().map(fill).collect::<Vec<_>>()).await?;
        return parse_duration(&printed).map(Some).map_err(|error| BatchError::Failed(error.0));
    }
    let Some(printed) = client.dry_run(request, account).await.transpose()? else { return Ok(None) };
    let unreadable = || format!("the batch system printed {:?}", space_model::text::excerpt(&printed));
    let start = client.scheduler.read_forecast(&printed).ok_or_else(|| BatchError::Failed(unreadable()))?;
    Ok(Some(start.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default()))
}

/// Gets forecasts for a one-core job and for a whole node.
async fn ask(client: &BatchClient, site: &Site, node: u64) -> Result<Starts, BatchError> {
    let mut starts = Starts::new();
    for cpus in [1].into_iter().chain((node > 1).then_some(node)) {
        let request = Request {
            nodes: 1,
            share: Resources { cpus, ..Resources::default() },
            time: if site.mode == Some(Mode::Pilot) { Some(site.pilots.time) } else { site.batch.time },
            options: site.batch.options.clone(),
            ..Request::default()
        };
        starts.extend(wait(client, site, &request, None).await?.map(|wait| (cpus, Instant::now() + wait)));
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
