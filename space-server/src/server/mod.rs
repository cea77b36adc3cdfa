//! Starts a server, and shuts it down gracefully.

mod addresses;

use crate::auth::{Auth, Identity, Issuer, Tokens};
use crate::blocking::blocking;
use crate::cluster::MembershipTask;
use crate::config::Config;
use crate::engine::Signals;
use crate::http::router;
use crate::installation::{self, AdminToken, Folder, Secrets};
use crate::registry::{Registry, System};
use crate::service::{Audit, RateLimiter, Service};
use crate::tasks::Webhooks;
use space_core::error::stopping;
use space_core::error::{Error, Kind, Result, refuse};
use space_core::jobs::Timeouts;
use space_listener::{Listener, Tls, bind};
use space_model::wire::AccessFile;
use space_store::Database;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::watch;

/// How long transfers may go on after the stop was asked for.
const DRAIN: Duration = Duration::from_secs(5);
const SHORTEST_TERM: Duration = Duration::from_secs(1);

/// A server that has loaded its spaces and listens.
pub struct Server {
    service: Arc<Service>,
    http: Listener,
    listener: TcpListener,
    address: SocketAddr,
    access: AccessFile,
    alarm: watch::Receiver<Option<Error>>,
    folder: Arc<Folder>,
    membership_task: Option<MembershipTask>,
}

impl Server {
    /// Opens the data folder, loads its spaces, and writes the access file.
    pub async fn start(config: Config) -> Result<Self> {
        blocking(move || Self::open(config)).await
    }

    fn open(config: Config) -> Result<Self> {
        if config.store.is_none() && config.advertise.is_some() {
            refuse!(
                Invalid,
                "--advertise is for servers that share a database; add --store, or leave it out"
            );
        } else if config.store.is_none() && config.secret_file.is_some() {
            refuse!(Invalid, "--secret-file is for a store in a database; add --store, or leave it out");
        } else if config
            .lease
            .min(config.term)
            .min(config.detect)
            .min(config.stall)
            .min(config.retain.unwrap_or(SHORTEST_TERM))
            < SHORTEST_TERM
        {
            refuse!(
                Invalid,
                "a lease, a term, the time to detect a dead taker or a stall, and retention must each be at least a second"
            );
        }
        let folder = if config.store.is_some() { Folder::without_store } else { Folder::open }(&config.data)?;
        let folder = Arc::new(folder);
        let cannot_listen = |error| {
            Kind::Conflict.because(format!(
                "cannot listen on {}: {error}; choose another address with --listen",
                config.listen
            ))
        };
        let listener = bind(config.listen).map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        let database = installation::database(&config, &folder)?;
        let mut blob_store = installation::blob_store(&config, &database)?;
        let shared = if let Database::Postgres(postgres) = &database { Some(postgres.clone()) } else { None };
        let secrets =
            shared.clone().map(|postgres| Secrets::open(postgres, &config.secret_file())).transpose()?;
        let (access, tls) = config.access_and_tls(&folder, address, secrets.as_ref())?;
        let wants_new_token = folder.access_was_removed()?;
        let advertised = config.advertised(address, tls.is_some())?;
        if shared.is_some() {
            blob_store.server.clone_from(&advertised);
        }
        let url = access.url.split(',').next().unwrap_or_default().trim_end_matches('/').into();
        let issuer = config.oidc.clone().map(|oidc| Issuer::new(oidc, access.ca.as_deref())).transpose()?;
        let webhooks = Webhooks::new(&config.webhook_hosts, access.ca.clone())?;
        let (raise, alarm) = watch::channel(None);
        let terms = Timeouts {
            lease: config.lease,
            detection: config.detect,
            between_mistakes: config.mistake_every,
            retain: config.retain,
        };
        let signals = Signals { alarm: raise, background_tasks: Arc::default(), quotas: Default::default() };
        let tokens = Arc::new(Tokens::new(access.token.clone()));
        let auth = Auth {
            tokens,
            sessions: Arc::default(),
            issuer,
            certificates: config.client_certificates.clone(),
        };
        let system = System::load(database.clone(), signals.clone(), Box::new(auth.observer()))?;
        let registry = Arc::new(Registry::new(database, blob_store, system, url, terms, signals)?);
        let audit = Audit::open(folder.path("audit"), config.audit_retain)?;
        let admin_token = Arc::new(AdminToken::new(auth.tokens.clone(), &folder, access, secrets));
        let membership_task = match &shared {
            None => registry.start_all().map(|()| None)?,
            Some(postgres) => {
                let pin = tls.as_ref().map(Tls::pin);
                Some(MembershipTask::start(
                    registry.clone(),
                    admin_token.clone(),
                    postgres.clone(),
                    (advertised, config.term),
                    Box::new(move || pin.as_ref()?()),
                )?)
            }
        };
        if wants_new_token {
            admin_token.replace(&registry.system, &Identity::default(), None)?;
        }
        let access = admin_token.publish()?;
        // This must follow writing the access file. Otherwise an interrupted first start would look as if
        // that file had been removed.
        shared.iter().try_for_each(|postgres| folder.note_database(postgres.name()))?;
        let service = Arc::new(Service {
            registry,
            cluster: membership_task.as_ref().map(|task| task.cluster.clone()),
            stopping: Default::default(),
            auth,
            admin_token,
            rate_limiter: RateLimiter::new(),
            webhooks,
            audit,
        });
        let http = Listener { tls, router: router(service.clone(), &config), stall: config.stall };
        tracing::info!(url = access.url, data = %config.data.display(), "listening");
        Ok(Self { service, http, listener, address, access, alarm, folder, membership_task })
    }

    /// The calls that users can make, for a front end in this process. Workflows and webhooks advance only during
    /// [`Self::serve`].
    pub fn service(&self) -> Arc<Service> {
        self.service.clone()
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> &str {
        &self.access.url
    }

    /// The admin's token, as it was at the start.
    pub fn token(&self) -> &str {
        &self.access.token
    }

    /// Serves until `stop` completes or the store fails for good. Waiting requests are answered first, then
    /// transfers get a few seconds, and the spaces stop last.
    pub async fn serve(self, stop: impl Future<Output = ()>) -> Result<()> {
        let Self { service, http, listener, mut alarm, folder, membership_task, .. } = self;
        let (drain, draining) = tokio::sync::oneshot::channel::<()>();
        let mut serving = tokio::spawn(http.serve(listener, async { drop(draining.await) }));
        tokio::select! {
            () = stop => tracing::info!("stopping"),
            _ = alarm.changed() => {}
            () = crate::tasks::run(&service.registry, &service.webhooks) => {}
        }
        drop(drain);
        service.stopping.cancel();
        service.registry.close(&stopping());
        membership_task.iter().for_each(MembershipTask::leave);
        if tokio::time::timeout(DRAIN, &mut serving).await.is_err() {
            serving.abort();
        }
        service.audit.sync().await;
        if let Some(error) = alarm.borrow().clone() {
            return Err(error);
        }
        let close = move || {
            membership_task.into_iter().for_each(MembershipTask::end);
            service.registry.stop_all();
            service.registry.database.close();
        };
        tokio::task::spawn_blocking(close).await.ok();
        drop(folder);
        Ok(())
    }
}
