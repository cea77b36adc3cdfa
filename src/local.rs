//! Implements `--local`, which runs a real server and a real taker inside the command's own process.

use crate::failure::{ErrorContext, Exit, Result};
use crate::results::LocalTaker;
use job_taker::{Site, Stop};
use space_client::{Access, Client};
use space_server::{Config, Server};
use std::path::Path;
use tokio::sync::{oneshot, watch};

/// Starts a server and a taker, runs `work`, then stops both and removes their folder. The taker starts only after `prepare`,
/// so that bad input is reported at once. `site_file` and `cpus` configure the taker.
pub async fn with_local<P, T>(
    site_file: Option<&Path>,
    cpus: Option<u32>,
    prepare: impl AsyncFnOnce(&Client) -> Result<P>,
    work: impl AsyncFnOnce(&Client, P, LocalTaker) -> Result<T>,
) -> Result<T> {
    let mut site = site_file.map(Site::read).transpose()?.unwrap_or_default();
    site.cpus = cpus.or(site.cpus);
    let folder = tempfile::Builder::new()
        .prefix("space-local-")
        .tempdir()
        .within("no temporary folder can be made")?;
    let mut config = Config::new(folder.path().join("data"));
    config.listen.set_port(0);
    // The lease must survive a sleeping laptop or a suspended command. No other taker could take over the jobs anyway.
    config.lease = std::time::Duration::from_secs(365 * 86_400);
    let server = Server::start(config).await.map_err(|error| Exit::Server.because(error))?;
    let client = Client::new(Access::new(server.url(), server.token()))?;
    site.name.get_or_insert_with(|| "local".into());
    // The spool can be temporary, because this server will be gone before a later taker could deliver from it.
    site.spool.get_or_insert_with(|| folder.path().into());
    site.has_no_successor = true;
    site.protect(folder.path());
    site.pass_env.push("*".into());

    let (stop_server, server_stops) = oneshot::channel::<()>();
    let ((stop, mut stopped), (is_alive, alive)) = (watch::channel(false), watch::channel(()));
    let taker = LocalTaker { stop, alive };
    let mut serving = tokio::spawn(server.serve(async { drop(server_stops.await) }));
    let stops = Box::pin(futures_util::stream::once(async move {
        stopped.changed().await.ok();
        Stop::Now
    }));
    let outcome = async {
        let prepared = prepare(&client).await?;
        let taking = job_taker::run(client.clone(), site, stops);
        let taking = tokio::spawn(async move {
            let _is_alive = is_alive;
            taking.await
        });
        let outcome = tokio::select! {
            outcome = work(&client, prepared, taker.clone()) => outcome,
            Ok(Err(error)) = &mut serving => Err(Exit::Server.because(error)),
        };
        let has_failed = taker.alive.has_changed().is_err();
        taker.stop();
        match taking.await {
            Ok(Err(error)) if has_failed => Err(error.into()),
            _ => outcome,
        }
    };
    let outcome = outcome.await;
    drop(stop_server);
    if !serving.is_finished() {
        serving.await.ok();
    }
    outcome
}
