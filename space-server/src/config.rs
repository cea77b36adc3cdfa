//! Defines a server's settings.

use crate::auth::{ClientCertificates, Oidc};
use space_core::jobs::Timeouts;
use space_store::Thresholds;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
    pub data: PathBuf,
    pub listen: SocketAddr,
    /// How long a silent taker keeps its jobs.
    pub lease: Duration,
    /// The target time for suspecting a dead taker. It is at most half the lease.
    pub detect: Duration,
    /// The target time between false suspicions of a live taker.
    pub mistake_every: Duration,
    /// How long a batch is kept after its last job. None keeps it until it is purged.
    pub retain: Option<Duration>,
    /// The address that clients use, if it is not the one listened on, or several separated by commas.
    pub url: Option<String>,
    /// The folder or `s3:` URL for large outputs and inputs, if they are not under `data`.
    pub files: Option<PathBuf>,
    /// The URL of a PostgreSQL database, if the store is not under `data`.
    pub store: Option<String>,
    /// The key file that encrypts the secrets in that database, if it is not under `data`.
    pub secret_file: Option<PathBuf>,
    /// Where that database's other servers reach this one, if not at the address listened on.
    pub advertise: Option<String>,
    /// How long the other servers wait for a silent server before they take over its spaces.
    pub term: Duration,
    /// Speak TLS also on loopback, or behind a proxy.
    pub tls: bool,
    /// The files of the certificate and its key. Without them, the server makes its own.
    pub tls_files: Option<[PathBuf; 2]>,
    /// A proxy in front terminates TLS, so the server need not use it.
    pub behind_proxy: bool,
    /// The site's certificate authorities. They are copied into access files, and trusted for the OpenID Connect issuer.
    pub ca: Option<PathBuf>,
    pub oidc: Option<Oidc>,
    pub client_certificates: Option<ClientCertificates>,
    /// How long a connection may make no progress.
    pub stall: Duration,
    /// How long each day's audit log is kept.
    pub audit_retain: Duration,
    /// The hosts that webhooks may call: `HOST`, `HOST:PORT` or `*.DOMAIN`.
    pub webhook_hosts: Vec<String>,
    /// The thresholds of the store in the data folder. `None` reads them from the environment.
    pub(crate) thresholds: Option<Arc<Thresholds>>,
}

impl Config {
    pub fn new(data: impl Into<PathBuf>) -> Self {
        let Timeouts { lease, detection, between_mistakes, retain } = Timeouts::default();
        Self {
            data: data.into(),
            listen: ([127, 0, 0, 1], 7878).into(),
            lease,
            detect: detection,
            mistake_every: between_mistakes,
            retain,
            url: None,
            files: None,
            store: None,
            secret_file: None,
            advertise: None,
            term: Duration::from_secs(3),
            tls: false,
            tls_files: None,
            behind_proxy: false,
            ca: None,
            oidc: None,
            client_certificates: None,
            stall: Duration::from_secs(30),
            audit_retain: Duration::from_secs(90 * 86_400),
            webhook_hosts: Vec::new(),
            thresholds: None,
        }
    }

    pub(crate) fn thresholds(&self) -> space_core::error::Result<Arc<Thresholds>> {
        self.thresholds.clone().map_or_else(|| Thresholds::from_environment().map(Arc::new), Ok)
    }

    pub fn secret_file(&self) -> PathBuf {
        self.secret_file.clone().unwrap_or_else(|| self.data.join("secret"))
    }

    pub(crate) fn files(&self) -> PathBuf {
        self.files.clone().unwrap_or_else(|| self.data.join("files"))
    }
}
