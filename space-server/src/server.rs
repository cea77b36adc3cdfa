//! Starts a server, and stops it in order.

use crate::engine::{Signals, stopping};
use crate::error::{Error, Kind, Result, refuse};
use crate::folder::Folder;
use crate::http::{App, blocking, router};
use crate::jobs::Terms;
use crate::registry::Registry;
use crate::store::Database;
use axum::serve::ListenerExt;
use space_model::limits;
use space_model::wire::AccessFile;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{Semaphore, watch};

/// How long transfers may go on after the stop was asked for.
const DRAIN: Duration = Duration::from_secs(5);
const SHORTEST_TERM: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
    pub data: PathBuf,
    pub listen: SocketAddr,
    /// How long a silent taker keeps its jobs.
    pub lease: Duration,
    /// How soon a dead taker is to be suspected. It is at most half the lease.
    pub detect: Duration,
    /// How seldom a live taker is to be suspected.
    pub mistake_every: Duration,
    /// How long a batch is kept after its last job. None keeps it until it is purged.
    pub retain: Option<Duration>,
    /// The address that clients use, if it is not the one listened on.
    pub url: Option<String>,
    /// The folder for large outputs and inputs, if it is not under `data`.
    pub files: Option<PathBuf>,
}

impl Config {
    pub fn new(data: impl Into<PathBuf>) -> Self {
        let Terms { lease, detection, between_mistakes, retain } = Terms::default();
        Self {
            data: data.into(),
            listen: ([127, 0, 0, 1], 7878).into(),
            lease,
            detect: detection,
            mistake_every: between_mistakes,
            retain,
            url: None,
            files: None,
        }
    }

    pub(crate) fn files(&self) -> PathBuf {
        self.files.clone().unwrap_or_else(|| self.data.join("files"))
    }
}

/// A server that has loaded its spaces and listens.
pub struct Server {
    app: Arc<App>,
    listener: TcpListener,
    address: SocketAddr,
    access: AccessFile,
    alarm: watch::Receiver<Option<Error>>,
    folder: Folder,
}

fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    // After a restart all takers come back at once.
    socket.listen(8192)
}

impl Server {
    /// Opens the data folder, loads its spaces, and writes the access file.
    pub async fn start(config: Config) -> Result<Self> {
        if config.lease.min(config.detect).min(config.retain.unwrap_or(SHORTEST_TERM)) < SHORTEST_TERM {
            refuse!(
                Invalid,
                "a lease, the time to detect a dead taker, and retention must each be at least a second"
            );
        }
        let folder = Folder::open(&config.data)?;
        let cannot_listen = |error| {
            Kind::Conflict.because(format!(
                "cannot listen on {}: {error}; choose another address with --listen",
                config.listen
            ))
        };
        let listener = bind(config.listen).map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        if !address.ip().is_loopback() {
            tracing::warn!(
                "{address} is served without TLS, so tokens and jobs cross the network in the clear"
            );
        }
        let url = match &config.url {
            Some(url) => url.trim_end_matches('/').into(),
            None if address.ip().is_unspecified() => {
                format!("http://{}:{}", rustix::system::uname().nodename().to_string_lossy(), address.port())
            }
            None => format!("http://{address}"),
        };
        let access = AccessFile { url: url.clone(), token: folder.token()? };
        let (raise, alarm) = watch::channel(None);
        let (database, files) = (folder.database(), config.files());
        let terms = Terms {
            lease: config.lease,
            detection: config.detect,
            between_mistakes: config.mistake_every,
            retain: config.retain,
        };
        let signals = Signals { alarm: raise, garbage: Arc::default() };
        let registry =
            blocking(move || Registry::load(Database::open(&database)?, files, url, terms, signals)).await?;
        folder.publish_access(&access)?;
        tracing::info!(url = access.url, data = %config.data.display(), "listening");
        Ok(Self {
            app: Arc::new(App {
                registry,
                token: access.token.clone(),
                bodies: Semaphore::new(limits::BODIES_BYTES).into(),
                reports: Semaphore::new(limits::BODIES_BYTES).into(),
            }),
            listener,
            address,
            access,
            alarm,
            folder,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> &str {
        &self.access.url
    }

    pub fn token(&self) -> &str {
        &self.access.token
    }

    /// Serves until `stop` completes or the store fails for good. Waiting requests are answered first, then
    /// transfers get a few seconds, and the spaces stop last.
    pub async fn serve(self, stop: impl Future<Output = ()>) -> Result<()> {
        let Self { app, listener, mut alarm, folder, .. } = self;
        let (drain, draining) = tokio::sync::oneshot::channel::<()>();
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        // A bare router would be built anew for each connection.
        let serving = axum::serve(listener, router(app.clone()).into_make_service())
            .with_graceful_shutdown(async { drop(draining.await) });
        let mut serving = tokio::spawn(serving.into_future());
        tokio::select! {
            () = stop => tracing::info!("stopping"),
            _ = alarm.changed() => {}
            () = crate::collector::run(&app) => {}
        }
        drop(drain);
        app.registry.close(&stopping());
        if tokio::time::timeout(DRAIN, &mut serving).await.is_err() {
            serving.abort();
        }
        if let Some(error) = alarm.borrow().clone() {
            return Err(error);
        }
        for space in app.registry.all() {
            space.engine.stop().await;
        }
        tokio::task::spawn_blocking(move || app.registry.database.close()).await.ok();
        drop(folder);
        Ok(())
    }
}
