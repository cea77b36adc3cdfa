//! Runs a real server on a store of `--local`, and a real taker beside it, inside the command's own process.

use super::stores::Store;
use crate::failure::{ErrorContext, Exit, Result};
use crate::results::LocalTaker;
use job_taker::{Site, Stop};
use space_client::{Access, Client};
use space_server::service::Service;
use space_server::{Config, Server};
use std::sync::Arc;
use tokio::sync::{oneshot, watch};

/// A server that runs in this process.
pub struct LocalServer {
    pub access: Access,
    pub token: String,
    pub client: Client,
    pub service: Arc<Service>,
}

/// Starts a server on the store, runs `work`, and stops the server.
pub async fn with_server<T>(store: &Store, work: impl AsyncFnOnce(&LocalServer) -> Result<T>) -> Result<T> {
    let mut config = Config::new(Store::data(&store.path));
    config.listen.set_port(0);
    // The lease must survive a sleeping laptop or a suspended command. No other taker could take over the jobs anyway.
    config.lease = std::time::Duration::from_secs(365 * 86_400);
    let failure = |error| Exit::Server.because(error);
    let server = Server::start(config).await.map_err(failure)?;
    let access = Access::new(server.url(), server.token());
    let local = LocalServer {
        client: Client::new(access.clone())?,
        access,
        token: server.token().into(),
        service: server.service(),
    };
    // Jobs that were running when an earlier command was killed have died with it.
    local.service.release_all().await.map_err(failure)?;
    let (stop, stops) = oneshot::channel::<()>();
    let mut serving = tokio::spawn(server.serve(async { drop(stops.await) }));
    let outcome = tokio::select! {
        outcome = work(&local) => outcome,
        Ok(Err(error)) = &mut serving => Err(failure(error)),
    };
    drop((stop, local));
    if !serving.is_finished() {
        serving.await.ok();
    }
    outcome
}

/// Starts a taker, runs `work`, and stops the taker.
pub async fn with_taker<T>(
    client: &Client,
    (mut site, store): (Site, &Store),
    work: impl AsyncFnOnce(LocalTaker) -> Result<T>,
) -> Result<T> {
    // The spool can be temporary, because a later taker runs again what this one has not delivered.
    let spool = tempfile::Builder::new()
        .prefix("space-local-")
        .tempdir()
        .within("no temporary folder can be made")?;
    site.name.get_or_insert_with(|| "local".into());
    site.spool.get_or_insert_with(|| spool.path().into());
    site.has_no_successor = true;
    [spool.path(), &store.path].into_iter().for_each(|folder| site.protect(folder));
    site.pass_env.push("*".into());

    let ((stop, mut stopped), (is_alive, alive)) = (watch::channel(false), watch::channel(()));
    let taker = LocalTaker { stop, alive };
    let stops = Box::pin(futures_util::stream::once(async move {
        stopped.changed().await.ok();
        Stop::Now
    }));
    let taking = job_taker::run(client.clone(), site, stops);
    let taking = tokio::spawn(async move {
        let _is_alive = is_alive;
        taking.await
    });
    let outcome = work(taker.clone()).await;
    let has_failed = taker.alive.has_changed().is_err();
    taker.stop();
    match taking.await {
        Ok(Err(error)) if has_failed => Err(error.into()),
        _ => outcome,
    }
}
